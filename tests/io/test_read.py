import csv
import datetime
import gzip
import io
import json

import numpy as np
import polars as pl
import pytest
import xlsxwriter
from data import get_shared_path
from polars.testing import assert_frame_equal

from nearkin import NearkinError, read_table
from nearkin._io import decoding, limits
from nearkin._io.file_options import FileOptions
from nearkin._io.read import open_chunks, open_table

RNG = np.random.default_rng(0)
ROW_COUNT = 150  # More than HEAD_LINES, so that both parsers are used.
EXPECTED_TABLE = pl.DataFrame(
    {
        "town": RNG.choice(["Zürich", "Old Town", 'The "Hill", east'], ROW_COUNT),
        "sold": np.datetime64("2023-01-01") + RNG.integers(0, 400, ROW_COUNT),
        "balance": RNG.uniform(-3000, 5000, ROW_COUNT).round(2),
        "zip": RNG.choice(["01067", "10115"], ROW_COUNT),
        "rooms": [None if RNG.random() < 0.1 else int(RNG.integers(1, 6)) for _ in range(ROW_COUNT)],
    }
)


def format_csv(delimiter=",", format_number=str, date_format="%Y-%m-%d", missing="", format_text=str, **dialect):
    buffer = io.StringIO()
    writer = csv.writer(buffer, delimiter=delimiter, **{"lineterminator": "\n"} | dialect)
    writer.writerow(EXPECTED_TABLE.columns)
    for town, sold, balance, code, rooms in EXPECTED_TABLE.rows():
        writer.writerow(
            [
                format_text(town),
                sold.strftime(date_format),
                format_number(balance),
                code,
                missing if rooms is None else rooms,
            ]
        )
    return buffer.getvalue()


def format_german_number(value):
    return f"{value:,.2f}".translate(str.maketrans(",.", ".,"))


def format_csv_with_insertion(inserted_text, line_index=120):
    lines = format_csv().splitlines(keepends=True)
    return "".join([*lines[:line_index], inserted_text, *lines[line_index:]])


FILE_VARIANTS = {
    "clean": format_csv(),
    "semicolons and decimal commas": format_csv(";", format_german_number, "%d.%m.%Y"),
    "quoted decimal commas": format_csv(",", format_german_number),
    "tabs": format_csv("\t"),
    "pipes": format_csv("|"),
    "accounting": format_csv(format_number=lambda value: f"(${-value:,.2f})" if value < 0 else f"${value:,.2f}"),
    "day first": format_csv(date_format="%d/%m/%Y"),
    "month first": format_csv(date_format="%m/%d/%y"),
    "question marks": format_csv(missing="?"),
    "all quoted": format_csv(quoting=csv.QUOTE_ALL),
    "spaces after delimiters": format_csv(quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "padded labels": format_csv(format_text=lambda town: f" {town}  "),
    "line breaks in cells": format_csv(format_text=lambda town: town.replace(" ", "\n")),
    "CRLF": format_csv(lineterminator="\r\n"),
    "CR": format_csv(lineterminator="\r"),
    "no last line end": format_csv().rstrip(),
    "trailing delimiters": format_csv().replace("\n", ",\n"),
    "titles": "Sales report,,,,\n# Exported: Monday, by hand\n\n" + format_csv(),
    "Excel's hint": "sep=;\n" + format_csv(";"),
    "groups over the names": "Where,,Money,,\n" + format_csv(),
    "units": format_csv_with_insertion(",,EUR,-,-\n", line_index=1),
    "blank rows": format_csv_with_insertion("\n,,,,\n  \n") + "\n\n,,,,\n",
    "second title and header": format_csv_with_insertion("Second half,,,,\n" + ",".join(EXPECTED_TABLE.columns) + "\n"),
    "footer": format_csv() + "\nSource: the land registry, 2024\nAll rights reserved\n",
    "total": format_csv() + "Total,,12345.6,,300\n",
    "BOM": format_csv().encode("utf-8-sig"),
    "constant formulas": format_csv(format_number='="{}"'.format),
    "padded notice": format_csv_with_insertion(
        '"Under the rules of the service, some records are omitted from this file",,,,\n', line_index=1
    ),
    "gzip": gzip.compress(format_csv().encode()),
}


@pytest.fixture
def write_file(tmp_path):
    def write_content(content, name="table.csv"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return write_content


@pytest.mark.parametrize("content", FILE_VARIANTS.values(), ids=FILE_VARIANTS)
def test_every_file_variant_gives_the_same_table(write_file, content, monkeypatch):
    assert_frame_equal(read_table(write_file(content)), EXPECTED_TABLE, check_exact=True)
    unchunked = open_table(write_file(content))
    monkeypatch.setattr(decoding, "BLOCK_BYTES", 1501)
    chunks = list(open_chunks(write_file(content)))
    assert (
        pl.concat(chunk.display_frame for chunk in chunks)
        .select(pl.all().str.strip_chars())
        .equals(unchunked.display_frame.select(pl.all().str.strip_chars()))
    )
    assert np.concatenate([chunk.line_numbers for chunk in chunks]).tolist() == unchunked.line_numbers.tolist()


def test_chunk_size_is_bounded(write_file, monkeypatch):
    monkeypatch.setattr(decoding, "BLOCK_BYTES", 2000)
    chunks = list(open_chunks(write_file("a,b\n" + "".join(f"{row},x\n" for row in range(10_000)))))
    assert max(chunk.row_count for chunk in chunks) < 1000
    assert all(chunk.display_frame["a"][0] == str(chunk.row_offset) for chunk in chunks)
    assert sum(chunk.row_count for chunk in chunks) == 10_000


def test_parquet_and_excel_round_trip(tmp_path):
    EXPECTED_TABLE.write_parquet(tmp_path / "[a].parquet")
    EXPECTED_TABLE.write_excel(tmp_path / "a.xlsx")
    for name in ("[a].parquet", "a.xlsx"):
        assert_frame_equal(read_table(tmp_path / name), EXPECTED_TABLE, check_exact=True)


def test_parquet_directory_is_read_in_numeric_part_order(tmp_path):
    for name, part in {f"part.{part}.parquet": part for part in range(12)}.items() | {("_draft.parquet", -1)}:
        pl.DataFrame({"part": [part]}).write_parquet(tmp_path / name)
    assert read_table(tmp_path)["part"].to_list() == list(range(12))


def test_workbook_sheet_selection_line_numbers_and_precision(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "a.xlsx") as workbook:
        workbook.add_worksheet("Read me").write(0, 0, "Notes")
        for name, column in ("Data", [1 / 3, 1e-12, 1.234]), ("Bad", [1, 2, "oops"]):
            sheet = workbook.add_worksheet(name)
            sheet.write_column(2, 1, ["x", *column])
            sheet.write_column(2, 2, ["y", "1,5", "2,5", "3"])
    assert read_table(tmp_path / "a.xlsx").rows() == [(1 / 3, 1.5), (1e-12, 2.5), (1.234, 3)]
    with pytest.raises(NearkinError, match=r"'Bad'\), line 6, column 'x'"):
        read_table(tmp_path / "a.xlsx", sheet="bad")
    with pytest.raises(NearkinError, match="Did you mean 'Data'"):
        read_table(tmp_path / "a.xlsx", sheet="Date")


@pytest.mark.parametrize(
    ("content", "names", "row_count"),
    [
        ("1,2\n3,4\n", ["0", "1"], 2),
        ("1.5,x,?\n3,y,4\n", ["0", "1", "2"], 2),
        ("5,6\n", ["0", "1"], 1),
        ("1990,5\n2000,6\n", ["0", "1"], 2),
        ("0,1,2\n5,6,7\n", ["0", "1", "2"], 1),
        ("country,2015,2016\nPeru,1.5,2\n", ["country", "2015", "2016"], 1),
        ("a,b\nx,y\n", ["a", "b"], 1),
        ("a,b\n", ["a", "b"], 0),
        ("a\n1\n\n2\n", ["a"], 3),
        (",a\n0,5\n", ["unnamed_1", "a"], 1),
        ("a,b,\n1,2,3\n", ["a", "b", "unnamed_3"], 1),
        ("a,a,a_2\n1,2,3\n", ["a", "a_3", "a_2"], 1),
        ("^a$,*\n1,2\n", ["^a$", "*"], 1),
        ("Title\n\na;b\n" + "red;\n" * 30, ["a", "b"], 30),
        ("1,2,3,kind\n4,5,6,x\n", ["1", "2", "3", "kind"], 1),
        ("1,2,3\n4,5,6\n", ["0", "1", "2"], 2),
        ("a\n1,5\n2\n3,25\n", ["a"], 3),
        ("a,b,c\nred,,\n", ["a", "b", "c"], 1),
        ("Exported,2024-01-01\n\na,b\n1,2\n3,4\n", ["a", "b"], 2),
        ("kind,b\ntotal,1\npart,2\ntotal,3\n", ["kind", "b"], 3),
        ("quality,b\ngood,1\npoor,2\naverage,3\n", ["quality", "b"], 3),
        ('a,b\n5" nail,1\n6" nail,2\n', ["a", "b"], 2),
    ],
)
def test_header_and_rows_are_detected(write_file, content, names, row_count):
    table = read_table(write_file(content))
    assert (table.columns, table.height) == (names, row_count)


@pytest.mark.parametrize("delimiter", "\t;|")
@pytest.mark.parametrize("title", ["", "Sales, by town\nPrinted today, by hand\n\n"])
def test_detected_delimiter_also_splits_the_header(write_file, delimiter, title):
    rows = [(f"{index} Main St, Davis, CA", index + 0.5) for index in range(40)]
    lines = [f"{address}{delimiter}{price}".replace(".", ",") for address, price in [("address", "price"), *rows]]
    assert read_table(write_file(title + "\n".join(lines))).rows() == rows


def test_separator_inside_list_cells_is_not_the_delimiter(write_file):
    assert read_table(write_file("id,tags\n" + "".join(f"{index},a;b;c\n" for index in range(9)))).columns == [
        "id",
        "tags",
    ]


@pytest.mark.parametrize("delimiter", ",\t")
@pytest.mark.parametrize(("opening", "closing"), [(3, 4), (3, 29), (150, 190)])
def test_stray_quotation_marks_do_not_merge_rows(write_file, delimiter, opening, closing):
    items = [{opening: '"Big monitor', closing: 'TV 32"'}.get(index, f"item {index}") for index in range(200)]
    rows = [("n", "item", "price"), *((index % 7, item, index % 9) for index, item in enumerate(items))]
    path = write_file("".join(delimiter.join(map(str, row)) + "\n" for row in rows))
    with pytest.raises(NearkinError, match=f"line {opening + 2}: a quotation mark joins.*quotes=False"):
        read_table(path)
    assert read_table(path, quotes=False)["item"].to_list() == items
    assert read_table(path, quotes=True).height == 200 - (closing - opening)


@pytest.mark.parametrize("item_format", ["item {}", "{}"])
@pytest.mark.parametrize(("opening", "closing"), [(3, 4), (3, 29), (150, 190)])
def test_stray_quotation_marks_do_not_merge_rows_of_a_single_column(write_file, item_format, opening, closing):
    items = [{opening: '"15', closing: '32"'}.get(index, item_format.format(index)) for index in range(200)]
    path = write_file("".join(f"{item}\n" for item in ["item", *items]))
    with pytest.raises(NearkinError, match=f"line {opening + 2}: a quotation mark joins.*quotes=False"):
        read_table(path)
    assert open_table(path, FileOptions(quotes=False)).display_frame["item"].to_list() == items
    assert open_table(path, FileOptions(quotes=True)).row_count == 200 - (closing - opening)


@pytest.mark.parametrize("cells", [["Good.\nIt works."] * 4, ["Good.\nIt works.", "Fine,\nbut slow.", *["Bad"] * 20]])
def test_multiline_text_in_one_column_is_one_cell(write_file, cells):
    assert read_table(write_file(pl.DataFrame({"review": cells}).write_csv())).height == len(cells)


def test_quoted_two_line_address_is_one_cell(write_file):
    lines = "".join(f'{index},"{index} Main St, Apt 4\nDavis, CA",{index % 3}\n' for index in range(9))
    assert read_table(write_file("n,address,beds\n" + lines)).shape == (9, 3)


def test_comma_delimiter_does_not_imply_a_comma_thousands_separator(write_file):
    for cells, expected in (('"221,900"', '"538,000"'), 221900), (('"1,234"', "567"), 1234):
        assert read_table(write_file(f"a,b\n{cells[0]},1\n{cells[1]},2\n"))["a"][0] == expected
    with pytest.raises(NearkinError, match=r"line 2, column 'a'.*decimal="):
        read_table(write_file('a,b\n"115,311",1\n"119,111",2\n'))


def test_options_override_detection(write_file):
    table = read_table(
        write_file("900 901 902 903\n1.234  01/02/03 -200 5\n2.345 02/02/03 7 6\n".encode("utf-16-le")),
        encoding="utf-16-le",
        delimiter="space",
        decimal=",",
        date_order="ymd",
        missing=-200,
        header=True,
        categorical="903",
    )
    assert table.row(0, named=True) == {"900": 1234, "901": datetime.date(2001, 2, 3), "902": None, "903": "5"}


@pytest.mark.parametrize("line_index", [3, 140])
@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("Old Town,2023-01-01,1,5,10115,2\n", "the row has 6 cells where the table has 5"),
        ("Old Town,2023-01-01,10115,2\n", "the row has 4 cells where the table has 5"),
        ("Old Town,2023-01-01,lots,10115,2\n", "'balance': 'lots' is not a number"),
        ('"Old Town,2023-01-01,1,10115,2\n', "quotation mark"),
        ("Old Town,2023-01-01,1,10115,\0\n", "NUL"),
        (f"{'x' * (limits.MAX_CELL_CHARACTERS + 1)},2023-01-01,1,10115,2\n", "limit of 131,072 characters"),
    ],
    ids=["long", "short", "word", "quote", "NUL", "huge"],
)
def test_malformed_row_error_names_the_line(write_file, row, message, line_index):
    with pytest.raises(NearkinError, match=f"table.csv, line {line_index + 3}[:,] .*{message}"):
        read_table(write_file('"A title\nof two lines"\n' + format_csv_with_insertion(row, line_index)))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"\n , \n", "is empty"),
        (b"a,b\n\x81\x8d,1\n", "encoding="),
        (gzip.compress(format_csv().encode())[:-20], "damaged"),
        (b"a,b,c,d\n" + b"1,2,3\n" * 200, "line 2: the row has 3 cells where the table has 4"),
        (b"a,b\n" + b"1,2,3,4,5\n" * 20, "line 2: the row has 5 cells where line 1 has 2"),
        (b"address\n1 Main St, Davis, CA\n2 Oak St, Davis, CA\n3 Elm St, Galt, CA\n", "line 2: the row has 3 cells"),
        (b"PK\x03\x04 not a workbook", "damaged"),
        (b"PAR1 not Parquet", "as Parquet"),
        (b"," * limits.MAX_COLUMNS + b"a\n", "limit of 25,000"),
        (gzip.compress(b"1,2\n" * (1 << 20)) * 1000, "times its size"),
        (b"a," * 9999 + b"a\n" + b"1\n" * 2000, "the row has 1 cell"),
    ],
    ids=range(12),
)
def test_invalid_file_is_rejected(write_file, content, message):
    with pytest.raises(NearkinError, match=message):
        read_table(write_file(content))


def test_distant_cell_is_rejected_before_the_sheet_is_allocated(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "a.xlsx") as workbook:
        sheet = workbook.add_worksheet()
        sheet.write(0, 0, "a")
        sheet.write(1_000_000, 16_000, "stray")
    with pytest.raises(NearkinError, match="past the limit"):
        read_table(tmp_path / "a.xlsx")


# Files that need options: the error pattern without them (None if there is no error), and the options.
REQUIRED_OPTIONS = {
    "algerian_fires.csv": ("line 171, column 'DC'.*missing=", {"missing": "14.6 9"}),
    "financial_sample_currency.csv": ("column 'Date'.*date_order=", {"date_order": "mdy"}),
    "montreal_bikes.csv": ("line 1: .*encoding=", {"encoding": "cp1252"}),
    "imf_gdp_per_capita.csv": ("encoding=", {"encoding": "cp1252"}),
    "seoul_bikes.csv": ("line 1: .*encoding=", {"encoding": "cp1252"}),
    "acute_inflammations_utf16.data": ("line 1: .*encoding=", {"encoding": "utf-16"}),
    "air_quality.csv": (None, {"missing": -200}),
}


@pytest.mark.parametrize("file_index", range(11))
def test_messy_public_files_match_their_manifest(file_index):
    entry = json.loads(get_shared_path("messy/manifest.json").read_text())[file_index]
    path, (message, options) = (
        get_shared_path(f"messy/{entry['file']}"),
        REQUIRED_OPTIONS.get(entry["file"], (None, {})),
    )
    if message:
        with pytest.raises(NearkinError, match=message):
            read_table(path)
    table = read_table(path, **options)
    assert table.shape == (entry["rows"], entry["columns"])
    assert table[entry["target"]].mean() == pytest.approx(entry["target_mean"], abs=1e-4)
    assert sum(table.null_count().row(0)) == entry["missing_cells"] + (entry["file"] == "algerian_fires.csv")


def test_multi_block_file_is_read_completely_and_late_errors_are_raised(write_file):
    content = b"a,b\n" + b"1234567,x\n" * 1_000_000
    assert read_table(write_file(content)).shape == (1_000_000, 2)
    with pytest.raises(NearkinError, match="line 1000002: the file is not UTF-8"):
        read_table(write_file(content + b"1,\xe9\n"))
