"""Lines longer than MAX_CELL_CHARACTERS, as in a gene expression table."""

import numpy as np
import pytest

from nearkin import NearkinError, read_table
from nearkin._io import limits
from nearkin._io.formats import delimited
from nearkin._io.layout.grid import HEAD_LINES

ROW_COUNT = HEAD_LINES + 20


def write_csv(tmp_path, last_row):
    path = tmp_path / "long.csv"
    path.write_text("a,b,c\n" + "".join(f"{row},x,y\n" for row in range(ROW_COUNT)) + last_row + "\n")
    return path


def test_long_line_of_valid_cells_does_not_use_the_csv_module(tmp_path, monkeypatch):
    cell, original_parse, parsed_texts = "z" * 100_000, delimited._DelimitedParser._parse_with_csv_module, []
    monkeypatch.setattr(
        delimited._DelimitedParser,
        "_parse_with_csv_module",
        lambda self, text: parsed_texts.append(text) or original_parse(self, text),
    )
    table = read_table(write_csv(tmp_path, f"{ROW_COUNT},{cell},{cell}"))
    assert np.array_equal(table["a"], np.arange(ROW_COUNT + 1))
    assert table["c"][-1] == cell
    assert not any(cell in text for text in parsed_texts)


def test_cell_over_the_size_limit_is_rejected(tmp_path):
    with pytest.raises(NearkinError, match=f"line {ROW_COUNT + 2}: a cell is past the limit"):
        read_table(write_csv(tmp_path, f"{ROW_COUNT},x,{'z' * (limits.MAX_CELL_CHARACTERS + 1)}"))
