import csv
import datetime as dt
import sys
import zipfile
from decimal import Decimal
from xml.etree import ElementTree

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from nearkin import NearkinError, read_table
from nearkin._io.read import open_table
from nearkin._io.write import write_table

TABLE = pl.DataFrame(
    {
        "text": ["a,b", 'say "hi"', None, "Zürich"],
        "code": ["01067", "10115", "10115", None],
        "number": [1.5, -2.25, None, 1e-9],
        "day": [dt.date(2024, 1, 2)] * 4,
    }
)
FORMULAS = ["=1+1", "+cmd|x", "-2+3", "@SUM(A1)", " =1", "\t=1", "-1e1+A1", "-A1", "+b2 c", "-1e1+2", "-TRUE"]
FORMULAS += ["@A:A", "-Sheet!x", '+x&"a"', "-1-2", "--1", "=a", "-a\n=1", "-ve;=1"]
SPREADSHEET_NAMESPACE = "{http://schemas.openxmlformats.org/spreadsheetml/2006/main}"


def round_trip_xlsx(series, directory):
    """Write `series` to a workbook and return its data cells, as floats or strings, parsed from the raw XML."""
    write_table([pl.DataFrame({"a": series})], directory / "out.xlsx")
    sheet = ElementTree.fromstring(zipfile.ZipFile(directory / "out.xlsx").read("xl/worksheets/sheet1.xml"))
    cells = list(sheet.iter(f"{SPREADSHEET_NAMESPACE}c"))[1:]
    return [(str if cell.get("t") == "inlineStr" else float)("".join(cell.itertext())) for cell in cells]


def round_trip_csv(series, directory):
    write_table([pl.DataFrame({"a": series})], directory / "out.csv")
    with open(directory / "out.csv", newline="", encoding="utf-8") as file:
        return [cell for (cell,) in csv.reader(file)][1:]


@pytest.mark.parametrize("suffix", ["csv", "tsv", "csv.gz", "parquet", "xlsx"])
def test_chunks_are_read_back_as_one_table(tmp_path, suffix):
    write_table([TABLE[:1], TABLE[1:]], tmp_path / f"out.{suffix}")
    assert_frame_equal(read_table(tmp_path / f"out.{suffix}"), TABLE)


def test_csv_escapes_formulas_but_not_numbers(tmp_path):
    numbers = ["-5", "+1.5e-3", "-1.234,5", "-$4", "-3 %", "-1:30:00", "-"]
    with pytest.warns(UserWarning, match="leading apostrophe"):
        write_table([pl.DataFrame({"=name": FORMULAS + numbers})], tmp_path / "out.csv")
    with open(tmp_path / "out.csv", newline="") as file:
        assert [cell for (cell,) in csv.reader(file)] == [f"'{text}" for text in ["=name", *FORMULAS]] + numbers


@pytest.mark.parametrize("round_trip", [round_trip_csv, round_trip_xlsx])
def test_labels_that_only_start_like_a_formula_are_not_escaped(round_trip, tmp_path):
    labels = ["-ve", "+ve", "+/-", "++", "--", "- none -", "-5 to 0", "-20°C", "+ve/-ve", "@home", "-négatif"]
    assert round_trip(labels, tmp_path) == labels


def test_workbook_text_is_not_interpreted_as_markup(tmp_path):
    texts = ["<r><t>a</t></r>", "<r>&</r>", "<r></r></is><f>1+1</f><is><r></r>"]
    assert round_trip_xlsx(texts, tmp_path) == texts


def make_mixed_column(typed, text):
    return pl.DataFrame({"typed": [typed, None], "text": [None, text]}).to_struct()


TYPED_CASES = {  # (values, expected worksheet cells, expected CSV cells)
    "dates": (
        [dt.date(1850, 3, 4), dt.date(1900, 1, 1), dt.date(1900, 3, 1), dt.date(2024, 1, 2)],
        ["1850-03-04", "1900-01-01", 61, 45293],
        ["1850-03-04", "1900-01-01", "1900-03-01", "2024-01-02"],
    ),
    "datetimes": (
        [dt.datetime(1899, 12, 31, 6), dt.datetime(2024, 1, 2, 18), dt.datetime(2024, 1, 2, 0, 0, 0, 7)],
        ["1899-12-31 06:00:00", 45293.75, "2024-01-02 00:00:00.000007"],
        ["1899-12-31T06:00:00.000000", "2024-01-02T18:00:00.000000", "2024-01-02T00:00:00.000007"],
    ),
    "zoned": (
        pl.Series([dt.datetime(2024, 7, 2, 18)]).dt.replace_time_zone("Europe/Berlin"),
        ["2024-07-02 18:00:00+02:00"],
        ["2024-07-02T18:00:00.000000+0200"],
    ),
    "times": (
        [dt.time(18), dt.time(0, 0, 13, 500_000)],
        [0.75, 13.5 / 86400],
        ["18:00:00", "00:00:13.500"],
    ),
    "durations": (
        [
            dt.timedelta(hours=36),
            dt.timedelta(0),
            dt.timedelta(seconds=-90.25),
            dt.timedelta(seconds=10, microseconds=10),
        ],
        [1.5, 0, "-0:01:30.25", "0:00:10.00001"],
        ["36:00:00", "0:00:00", "-0:01:30.25", "0:00:10.00001"],
    ),
    "integers": ([10**15 - 1, -3], [10**15 - 1, -3], ["999999999999999", "-3"]),
    "large integers": ([2**53 + 1, 3], ["9007199254740993", "3"], ["9007199254740993", "3"]),
    "floats": ([0.1 + 0.2, float("inf")], [0.1 + 0.2, "inf"], ["0.30000000000000004", "inf"]),
    "float32": (pl.Series([0.1], dtype=pl.Float32), [0.1], ["0.1"]),
    "decimals": ([Decimal("1.125")], [1.125], ["1.125"]),
    "mixed dates": (make_mixed_column(dt.date(2024, 1, 2), "soon"), [45293, "soon"], ["2024-01-02", "soon"]),
    "mixed numbers": (make_mixed_column(1.125, "1,5"), [1.125, "1,5"], ["1.125", "1,5"]),
}


@pytest.mark.parametrize(("values", "expected_xlsx", "expected_csv"), TYPED_CASES.values(), ids=TYPED_CASES)
def test_typed_values_are_written_without_loss(values, expected_xlsx, expected_csv, tmp_path):
    assert (round_trip_xlsx(values, tmp_path), round_trip_csv(values, tmp_path)) == (expected_xlsx, expected_csv)
    table = pl.Series(values).to_frame("^a$")
    write_table([table[:1], table[1:]], tmp_path / "out.parquet")
    written, original = (frame.to_series() for frame in (pl.read_parquet(tmp_path / "out.parquet"), table))
    assert written.to_list() == (expected_csv if original.dtype == pl.Struct else original.to_list())


@pytest.mark.parametrize("values", [values for values, *_ in TYPED_CASES.values()], ids=TYPED_CASES)
def test_missing_value_of_any_type_is_an_empty_cell(values, tmp_path):
    column = pl.Series(values).head(1).extend_constant(None, 1)
    assert len(round_trip_xlsx(column, tmp_path)) == 1
    write_table([pl.DataFrame({"a": column, "b": 1})], tmp_path / "out.csv")
    assert (tmp_path / "out.csv").read_text().splitlines()[-1] == ",1"


@pytest.mark.parametrize(
    "texts",
    [["01067", "10115"], ["1.1", "1.10"], ["25.000", "800"], ["0.12345678901234567890", "1"], ["1e999"], ["1e-999"]],
    ids=str,
)
def test_text_that_numeric_conversion_would_change_stays_text_in_a_sheet(texts, tmp_path):
    assert round_trip_xlsx(texts, tmp_path) == texts


def test_plain_numeric_text_becomes_a_number_in_a_sheet(tmp_path):
    texts = ["-1.50", "NA", "nan", "0.30000000000000004", "2e-3"]
    assert round_trip_xlsx(texts, tmp_path) == [-1.5, "NA", "nan", 0.1 + 0.2, 0.002]


@pytest.mark.parametrize(("character", "max_length"), [("x", 32_767), ("😀", 16_383)], ids=["letters", "emoji"])
def test_long_cell_is_written_completely_or_rejected(character, max_length, tmp_path):
    assert round_trip_xlsx([character * max_length], tmp_path) == [character * max_length]
    with pytest.raises(NearkinError, match="column 'a' in the sheet's row 3 is longer"):
        round_trip_xlsx(["", character * (max_length + 1)], tmp_path)


def test_workbook_text_is_not_written_as_a_formula_or_hyperlink(tmp_path):
    write_table([pl.DataFrame({"=name": [*FORMULAS, "{=1}", "mailto:a"], "n": "1.5"})], tmp_path / "out.xlsx")
    sheet = zipfile.ZipFile(tmp_path / "out.xlsx").read("xl/worksheets/sheet1.xml").decode()
    assert "<t>=1+1</t>" in sheet
    assert "<v>1.5</v>" in sheet
    assert "<f" not in sheet
    assert "hyperlink" not in sheet


@pytest.mark.parametrize("suffix", ["csv", "parquet", "xlsx"])
def test_failed_write_leaves_the_existing_file_unchanged(tmp_path, suffix):
    def iter_chunks():
        yield TABLE
        raise NearkinError("a bad row")

    path = tmp_path / f"out.{suffix}"
    path.write_text("old")
    with pytest.raises(NearkinError, match="a bad row"):
        write_table(iter_chunks(), path)
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "old")


@pytest.mark.skipif(sys.platform != "linux", reason="needs a device that is always full")
@pytest.mark.parametrize("suffix", ["csv", "csv.gz", "parquet", "xlsx"])
def test_full_disk_raises_nearkin_error(tmp_path, suffix):
    (tmp_path / f"out.{suffix}").symlink_to("/dev/full")
    with pytest.raises(NearkinError, match=r"Cannot write .*No space left"):
        write_table([TABLE], tmp_path / f"out.{suffix}")


def test_unknown_suffix_and_too_many_rows_are_rejected(tmp_path):
    with pytest.raises(NearkinError, match=r"End its name with \.csv"):
        write_table([TABLE], tmp_path / "out.json")
    with pytest.raises(NearkinError, match="at most 1,048,576 rows"):
        write_table([pl.DataFrame({"a": pl.zeros(1_048_576, eager=True)})], tmp_path / "out.xlsx")


def test_numeric_looking_strings_stay_text_in_a_workbook(tmp_path):
    frame = pl.DataFrame({"lot": ["12E3", "7E2"], "code": ["12", None], "small": ["1e-05", "2.5"]})
    frame.write_csv(tmp_path / "in.csv")
    frame.write_parquet(tmp_path / "in.parquet")
    for name, expected in ("in.csv", ("12E3", 12, 1e-05)), ("in.parquet", frame.row(0)):
        for output in "out.xlsx", "out.parquet", "out.csv":
            write_table([open_table(tmp_path / name).build_output_frame()], tmp_path / output)
        assert open_table(tmp_path / "out.xlsx").values.row(0) == expected
        assert open_table(tmp_path / "out.csv").display_frame.equals(frame)
        assert pl.read_parquet(tmp_path / "out.parquet").equals(frame)
