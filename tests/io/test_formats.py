"""Space-aligned text, encodings, ARFF, JSON lines and Parquet directories."""

import csv
import datetime
import gzip

import numpy as np
import pandas as pd
import polars as pl
import pytest

from nearkin import NearkinError, read_table
from nearkin._io import decoding
from nearkin._io.formats import parquet
from nearkin._io.read import open_chunks, open_table

ARFF = """% A comment, with commas
@RELATION 'two words'
@attribute\t'floor area'\tREAL
@attribute rooms integer
@attribute zip {10115, 01067, 'São Paulo'} % a remark
@attribute note {'a, b', c, "it's", 'x \\'y\\''}
@attribute sold date "yyyy-MM-dd"
@data
1.125,2.5,01067,'a, b',2024-01-02
% Another
?,3,'São Paulo',c,?
7, 0, 10115, 'x \\'y\\'', '2024-03-04' % A remark
"""


@pytest.fixture
def write_file(tmp_path):
    def write_content(content):
        (tmp_path / "table").write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / "table"

    return write_content


@pytest.mark.parametrize("row_count", [5, 150])
@pytest.mark.parametrize(
    ("header", "row_format"),
    [
        ("", " {:7.2f}  {:4d}  {} "),
        ("x n kind\n", "{} {} {}"),
        ("# Made today, by hand\n   x    n  kind\n", "{:7.2f} {:4d}  {}"),
        ("", '{:<7.2f}  {}\t"{}"'),
    ],
)
def test_space_aligned_columns_are_split(write_file, header, row_format, row_count):
    expected = [(index / 4, 3 * index, "old, red car" if '"' in row_format else "car") for index in range(row_count)]
    assert (
        read_table(write_file(header + "".join(row_format.format(*row) + "\n" for row in expected))).rows() == expected
    )


@pytest.mark.parametrize(
    ("lines", "column_count"),
    [
        (["town name", "Old Town", "New York"], 1),
        (["sale date", "2024-01-02 12:00", "2024-01-03 13:00"], 1),
        (["date of sale", "15 March 2024", "16 March 2024"], 1),
        (["price", "1 234 567", "2 345 678"], 1),
        (["floor area", "120 sqm", "95 sqm"], 1),
        (["address", "12 High Street 4", "7 Low Road 9"], 1),
        (["a b\tc", "1 234\t5", "2 345\t6"], 2),
        (["a, b, c", "1, 2, 3", "4, 5, 6"], 3),
        (["x kind", "1.5 a", "2.5 b"], 2),
        (["1.5\t\t2\t3", "2.5\t4\t5"], 3),
        (["a b", "1,5 2,5", "3,5 4"], 2),
    ],
)
def test_spaces_split_columns_but_not_single_values(write_file, lines, column_count):
    assert read_table(write_file("\n".join(lines))).shape == (2, column_count)


@pytest.mark.parametrize("block_bytes", [40, 1 << 20])
@pytest.mark.parametrize("row_index", [0, 25, 50])
def test_invalid_utf8_error_names_the_line(write_file, row_index, block_bytes, monkeypatch):
    monkeypatch.setattr(decoding, "BLOCK_BYTES", block_bytes)
    lines = ["Zürich,1\n".encode()] * 50
    path = write_file(b"".join([b"town,n\n", *lines[:row_index], "Genève,2\n".encode("cp1252"), *lines[row_index:]]))
    with pytest.raises(NearkinError, match=f"line {row_index + 2}: the file is not UTF-8.*'cp1252'.*'utf-16'") as error:
        read_table(path)
    assert error.value.parameter == "encoding"


@pytest.mark.parametrize("block_bytes", [7, 1 << 20])
@pytest.mark.parametrize(
    ("encoding", "town"),
    [("cp1252", "Genève"), ("cp1250", "Łódź"), ("gbk", "北京"), ("utf-16", "Москва"), ("utf-16-be", "Oslo")],
)
def test_non_utf8_file_requires_the_encoding_option(write_file, encoding, town, block_bytes, monkeypatch):
    monkeypatch.setattr(decoding, "BLOCK_BYTES", block_bytes)
    path = write_file(f"town,n\r\n{town},1\r\n{town},2".encode(encoding))
    with pytest.raises(NearkinError, match="encoding="):
        read_table(path)
    assert read_table(path, encoding=encoding).rows() == [(town, 1), (town, 2)]


def test_arff_default_date_format_and_empty_data_section(write_file):
    header = "@relation r\n@attribute at date\n@attribute kind {a}\n@data\n"
    assert read_table(write_file(header + "2024-01-02T03:04:05,?\n")).rows() == [
        (datetime.datetime(2024, 1, 2, 3, 4, 5), None)
    ]
    assert read_table(write_file(header)).shape == (0, 2)


def test_arff_values_types_and_line_numbers(write_file):
    cell_limit = csv.field_size_limit()
    table = read_table(write_file(ARFF))
    assert csv.field_size_limit() == cell_limit
    assert table.to_dict(as_series=False) == {
        "floor area": [1.125, None, 7],
        "rooms": [2.5, 3, 0],
        "zip": ["01067", "São Paulo", "10115"],
        "note": ["a, b", "c", "x 'y'"],
        "sold": [datetime.date(2024, 1, 2), None, datetime.date(2024, 3, 4)],
    }
    assert table["zip"].dtype == pl.Categorical
    assert open_table(write_file(gzip.compress(ARFF.encode()))).line_numbers.tolist() == [9, 11, 12]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("?,3,", "?,3,4,", "line 11: the row does not have one value for each"),
        ("2.5,01067", "2.5,99", "line 9: .* its attribute declares"),
        ("1.125", "big", "line 9: a value is not the number"),
        ("note {", "note string {", "line 6: .* String and relational attributes cannot be read"),
        ("?,3,'São Paulo',c,?", "{1 3}", "line 11: sparse rows cannot be read"),
        ("rooms", "zip", "line 5: an earlier attribute has this name"),
        ("2024-01-02", "2024-13-02", "line 9: .* the date"),
        ("'São Paulo'} %", ",".join("abcdefghijklmnopqrstuvwxyz" * 3), "line 5: an attribute needs"),
        ("@data", "", "not valid ARFF"),
    ],
)
def test_malformed_arff_is_rejected(write_file, old, new, message):
    with pytest.raises(NearkinError, match=message):
        read_table(write_file(ARFF.replace(old, new)))


def test_json_lines_values_and_line_numbers(write_file):
    path = write_file(
        '// A comment\n{"x": 1.125, "ok": true, "at": {"town": "Köln"}, "price": "1,5"}\n\n'
        '{"price": "2,25", "x": 2, "ok": null, "tags": ["a"]}\n{"x": NaN, "ok": false}'
    )
    assert read_table(path).to_dict(as_series=False) == {
        "x": [1.125, 2, None],
        "ok": [True, None, False],
        "at.town": ["Köln", None, None],
        "price": [1.5, 2.25, None],
        "tags": [None, '["a"]', None],
    }
    assert open_table(path).line_numbers.tolist() == [2, 4, 5]


@pytest.mark.parametrize(
    ("content", "message"),
    [('{"a": 1}\n{"a": 2', "line 2: this is not valid JSON"), ('[{"a": 1}]', "line 1: .* one whole object on each")],
)
def test_malformed_json_lines_are_rejected(write_file, content, message):
    with pytest.raises(NearkinError, match=message):
        read_table(write_file(content))


def test_partitioned_directory_keeps_its_partition_columns(tmp_path, monkeypatch):
    row_indices = np.arange(3000)
    frame = pl.DataFrame(
        {
            "x": row_indices,
            "town": np.array(["São Paulo", "a/b", None])[row_indices % 3].tolist(),
            "year": 2020 + row_indices % 2,
        }
    ).with_columns(zip=pl.lit("01067"))
    directory = tmp_path / "owner=me" / "table"
    frame.to_pandas().to_parquet(directory, partition_cols=["town", "year", "zip"])
    assert read_table(directory).sort("x").equals(frame)
    monkeypatch.setattr(parquet, "_CHUNK_CELLS", 1)
    assert pl.concat(chunk.display_frame for chunk in open_chunks(directory)).equals(
        open_table(directory).display_frame
    )


def test_parquet_files_in_a_directory_must_have_the_same_columns(tmp_path):
    pl.DataFrame({"a": [1], "b": [2]}).write_parquet(tmp_path / "1.parquet")
    pl.DataFrame({"b": [0.5], "a": [3]}).write_parquet(tmp_path / "2.parquet")
    assert read_table(tmp_path).rows() == [(1, 2), (3, 0.5)]
    pl.DataFrame({"a": [1]}).write_parquet(tmp_path / "3.parquet")
    with pytest.raises(NearkinError, match=r"3\.parquet lacks 'b'"):
        read_table(tmp_path)


def test_parquet_page_with_a_wrong_checksum_is_rejected(tmp_path, monkeypatch):
    path, uncompressed_options = (
        tmp_path / "a.parquet",
        {"compression": None, "use_dictionary": False, "row_group_size": 1500},
    )
    pd.DataFrame({"x": np.arange(3000.0)}).to_parquet(path, write_page_checksum=True, **uncompressed_options)
    assert read_table(path)["x"].to_list() == list(range(3000))
    path.write_bytes(path.read_bytes().replace(np.float64(2500).tobytes(), np.float64(7).tobytes()))
    monkeypatch.setattr(parquet, "_CHUNK_CELLS", 1)
    for read in read_table, lambda path: list(open_chunks(path)):
        with pytest.raises(NearkinError, match=r"damaged.*checksum"):
            read(path)
    monkeypatch.setattr(parquet, "find_spec", lambda _: None)
    assert "install pyarrow" in open_table(path).notes[0]
