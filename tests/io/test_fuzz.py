"""Seeded random input for the parsers. Valid input must be read exactly; other input may raise only NearkinError."""

import contextlib
import csv
import datetime
import io
import random

import numpy as np
import polars as pl
import pytest

from nearkin import NearkinError, read_table
from nearkin._io import decoding
from nearkin._io.formats import delimited
from nearkin._io.read import open_chunks, open_table
from nearkin._schema.inference import infer_schema
from nearkin._schema.target import infer_target

SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 4))]
CELL_FRAGMENTS = [
    *"0129,.-+/: ()%$€eT'",
    "00",
    "000",
    "13",
    "2024",
    "99999",
    "2024-01-02",
    "12:30",
    "Jan",
    "pm",
    "Z",
    "inf",
]
CELL_FRAGMENTS += ["NA", "true", "mm", "x", "\xa0", "\u0663", "\uff11", "\xb2", "\n", "\u2212", "1e308", "0000", "?"]
LINES = ["a,b,c", "1,2,3", "4,5,6", "x,1,y", "", ",,", " ", "Title", "Title,,", "# note", "1,2", "1,2,3,4", "Total,1,2"]
LINES += ['"', '"a\nb",1,2', "a;b", "1,5;2", ",a,b", ",,1", "-,-,-", "\ufeff", "a\tb", ";", "2020,2021,2022", "\r", "é"]


NUMBER_FORMATTERS = [
    "{}".format,
    "{:.8e}".format,
    " {:+,.2f} ".format,
    lambda value: f"{value:,.2f}".translate(str.maketrans(",.", ".,")),
    lambda value: f"{value:,.2f} €".translate(str.maketrans(",.", " ,")),
    lambda value: f"(${-value:,.2f})" if value < 0 else f"${value:,.2f}",
]
DATE_FORMATS = ["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%y", "%d.%m.%Y", "%d %B %Y", "%b %d, %Y"]
TITLES = [
    [],
    [],
    [["Sales"]],
    [["Sales", "", "", ""], []],
    [["# By hand"], ["# Today"]],
    [["Printed", "2024-01-02"], []],
]
FOOTERS = [[], [], [[], []], [["", "", "", ""]], [["Source: an office", "", "", ""]], [[], ["The end"]]]


def make_valid_rows(rng):
    """Return random rows. Days of the month exceed 12, so that the date order is unambiguous."""
    draw_date = lambda: datetime.date(rng.randint(1990, 2030), rng.randint(1, 12), rng.randint(13, 28))  # noqa: E731
    towns = ["Zürich", "Old Town", 'The "Hill", east', "a;b"]
    row_count = rng.choice([3, 8, 40, 130])
    return [
        (rng.choice(towns), draw_date(), rng.randint(-9999, 9999) + 0.25, rng.randrange(9)) for _ in range(row_count)
    ]


@pytest.mark.parametrize("seed", SEEDS)
def test_valid_table_is_read_exactly_in_any_dialect(seed, tmp_path):
    rng, path, names = random.Random(seed), tmp_path / "table.csv", ["town", "sold", "amount", "rooms"]
    for _ in range(15):
        rows, format_number, date_format = make_valid_rows(rng), rng.choice(NUMBER_FORMATTERS), rng.choice(DATE_FORMATS)
        body = [[town, day.strftime(date_format), format_number(amount), rooms] for town, day, amount, rooms in rows]
        body.insert(rng.randint(1, len(body)), rng.choice([[], ["", "", "", ""], names]))
        quoting, line_end = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]), rng.choice(["\n", "\r\n", "\r"])
        encoding = rng.choice(["utf-8", "utf-8-sig", "utf-16", "cp1252"])
        with path.open("w", encoding=encoding, newline="") as file:
            writer = csv.writer(file, delimiter=rng.choice(",;\t|"), quoting=quoting, lineterminator=line_end)
            writer.writerows([*rng.choice(TITLES), names, *body, *rng.choice(FOOTERS)])
        table = read_table(path, encoding=None if encoding.startswith("utf-8") else encoding)
        assert (table.columns, table.rows()) == (names, rows), path.read_bytes()


def write_arff(frame, path):
    header = "@relation r\n@attribute kind {a,b}\n@attribute amount real\n@data\n"
    path.write_text(header + frame.write_csv(include_header=False))


@pytest.mark.parametrize("write", [pl.DataFrame.write_ndjson, pl.DataFrame.write_excel, write_arff])
def test_other_formats_round_trip_and_corruption_raises_only_nearkin_error(write, tmp_path):
    rng, path = random.Random(0), tmp_path / "table.xlsx"
    frame = pl.DataFrame({"kind": list("ab") * 5, "amount": [rng.randrange(9000) / 8 for _ in range(10)]})
    write(frame, path)
    assert read_table(path).rows() == frame.rows()
    content, rejected_count = path.read_bytes(), 0
    for _ in range(40):
        offset = rng.randrange(len(content))
        path.write_bytes(
            content[:offset] + rng.randbytes(rng.randrange(3)) + content[offset + rng.choice([1, 2, 9999]) :]
        )
        try:
            read_table(path)
        except NearkinError:
            rejected_count += 1
    assert rejected_count > 10


@pytest.mark.parametrize("seed", SEEDS)
def test_random_cells_are_encoded_consistently_or_rejected(seed):
    rng, accepted_count = random.Random(seed), 0
    for _ in range(40):
        cells = ["".join(rng.choices(CELL_FRAGMENTS, k=rng.randrange(5))) for _ in range(rng.randint(1, 3))]
        X = np.array(rng.choices(cells, k=rng.choice([1, 3, 9])), dtype=object)[:, None]
        with contextlib.suppress(NearkinError):
            infer_target(X, rng.choice([None, "regression", "classification"]))
        try:
            encoded = infer_schema(X)
        except NearkinError:
            continue
        assert not np.isinf(encoded.features).any()
        assert len(encoded.schema.columns[0].decode(encoded.features[:, 0])) == len(X)
        np.testing.assert_array_equal(encoded.schema.encode(X).features, encoded.features, err_msg=repr(cells))
        accepted_count += 1
    assert accepted_count > 25  # A cell that is neither a number nor a date is still a valid label.


@pytest.mark.parametrize("seed", SEEDS)
def test_random_layouts_are_read_consistently_or_rejected(seed, tmp_path):
    rng, path, accepted_count = random.Random(seed), tmp_path / "table.csv", 0
    for _ in range(30):
        lines = [line for line in rng.choices(LINES, k=rng.randint(1, 6)) for _ in range(rng.choice([1, 1, 1, 3, 120]))]
        path.write_bytes("\n".join(lines).encode())
        with contextlib.suppress(NearkinError):
            table = open_table(path)
            assert table.display_frame.shape == (len(table.line_numbers), len(set(table.names)))
            assert read_table(path).shape == table.display_frame.shape
            accepted_count += 1
    assert accepted_count > 10


@pytest.mark.parametrize("seed", SEEDS)
def test_csv_module_output_round_trips(seed, tmp_path, monkeypatch):
    rng, path = random.Random(seed), tmp_path / "table.csv"
    for _ in range(4):
        monkeypatch.setattr(decoding, "BLOCK_BYTES", rng.choice([300, 2000, 1 << 20]))
        monkeypatch.setattr(delimited, "_MIN_BISECT_BYTES", rng.choice([50, 1 << 16]))
        delimiter, special_characters = (
            rng.choice(",;\t|"),
            rng.sample([",", ";", "\t", '"', "\n", " ", "é", "'", "\\"], 3),
        )
        draw_text = lambda: "w" + "".join(rng.choices(special_characters, k=rng.random() < 0.2)) + "z"  # noqa: B023, E731
        rows = [
            [str(row), draw_text(), rng.choice(["", "1.5"]), rng.choice(["", draw_text()])]
            for row in range(rng.randint(1, 250))
        ]
        buffer = io.StringIO()
        csv.writer(buffer, delimiter=delimiter, lineterminator=rng.choice(["\n", "\r\n"])).writerows(
            [list("abcd"), *rows]
        )
        path.write_bytes(buffer.getvalue().encode())
        assert pl.concat(chunk.display_frame for chunk in open_chunks(path)).fill_null("").rows() == list(
            map(tuple, rows)
        )
        line_counts = [1 + "".join(row).count("\n") for row in rows]
        assert open_table(path).line_numbers.tolist() == np.cumsum([2, *line_counts[:-1]]).tolist()
