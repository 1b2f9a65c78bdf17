"""The fast paths for long columns return the same series as general type inference."""

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

from nearkin import read_table
from nearkin._io import typed_series
from nearkin._table.parsing.standard_forms import parse_standard_format

ROW_COUNT = 17_000
RNG = np.random.default_rng(0)
TIMESTAMPS = np.datetime64("0001-01-01T00:00:00") + RNG.integers(0, 9998 * 365 * 86_400, ROW_COUNT)
COLUMNS = {
    "true": RNG.choice(["true", "false"], ROW_COUNT),
    "TRUE": RNG.choice(["TRUE", "FALSE"], ROW_COUNT),
    "date": TIMESTAMPS.astype("datetime64[D]").astype(str),
    "midnight": TIMESTAMPS.astype("datetime64[D]").astype("datetime64[s]").astype(str),
    "time": np.char.replace(TIMESTAMPS.astype(str), "T", " "),
}


@pytest.mark.parametrize("format_name", COLUMNS)
@pytest.mark.parametrize("null_indices", [[], [0, 9, ROW_COUNT - 1]])
def test_fast_path_matches_general_inference(format_name, null_indices, tmp_path, monkeypatch):
    text = pl.Series(COLUMNS[format_name]).scatter(null_indices, None)
    assert parse_standard_format(text) is not None
    pl.DataFrame({"row": range(ROW_COUNT), "value": text}).write_csv(tmp_path / "t.csv")
    fast_result = read_table(tmp_path / "t.csv")
    monkeypatch.setattr(typed_series, "parse_standard_format", lambda text: None)
    assert_frame_equal(fast_result, read_table(tmp_path / "t.csv"), check_exact=True)


@pytest.mark.parametrize(
    ("format_name", "cell"),
    [
        *(("true", cell) for cell in ("True", "NA", "1")),
        *(("date", cell) for cell in ("2023-02-29", "1900-02-29", "2024-13-01", "2024-00-10", "2024-04-00")),
        *(("date", cell) for cell in ("2024/04/01", "2024-4-1", "2024-04-0:", "0000-01-01", "2024-04-é")),
        *(("time", f"2024-01-01{cell}") for cell in (" 24:00:00", " 10:60:00", " 10:00:60", "T10:00:00")),
    ],
)
def test_one_nonstandard_cell_disables_the_fast_path(format_name, cell):
    assert parse_standard_format(pl.Series(COLUMNS[format_name]).scatter(ROW_COUNT - 2, cell)) is None


def test_missing_markers_among_keys_are_case_insensitive(tmp_path):
    keys = [f"key-{row}" for row in range(ROW_COUNT)]
    pl.DataFrame({"key": [*keys, " N/a", "NuLL", " last "], "y": 1}).write_csv(tmp_path / "t.csv")
    assert read_table(tmp_path / "t.csv")["key"].to_list() == [*keys, None, None, "last"]
