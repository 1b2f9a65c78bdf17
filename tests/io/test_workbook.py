import datetime as dt
import zipfile

import polars as pl
import pytest
import xlsxwriter

from nearkin import NearkinError, read_table
from nearkin._io.read import open_table
from nearkin._io.write import write_table


@pytest.fixture
def write_workbook(tmp_path):
    def write_rows(rows, formats=(), merged=(), corner=(0, 0), **options):
        """Write `rows` and return the path. `formats` has one number format per column; a tuple is a formula result."""
        with xlsxwriter.Workbook(tmp_path / "table.xlsx", options) as workbook:
            sheet = workbook.add_worksheet()
            styles = {
                index: workbook.add_format({"num_format": number_format}) for index, number_format in enumerate(formats)
            }
            for cells in merged:
                sheet.merge_range(cells, "")
            for row_index, row in enumerate(rows, corner[0]):
                for index, cell in enumerate(row):
                    if isinstance(cell, tuple):
                        sheet.write_formula(row_index, index + corner[1], "=A1", None, *cell)
                    else:
                        sheet.write(row_index, index + corner[1], cell, styles.get(index))
        return tmp_path / "table.xlsx"

    return write_rows


def test_cells_keep_their_types(write_workbook):
    columns = {
        "General": [1.125, 2.375, None],
        "0": [1, 20, 300],
        "0%": [0.4, 0.05, 1.0],
        "@": [True, False, None],
        "dd/mm/yy": [dt.date(2024, 2, 1), dt.date(1950, 3, 4), None],
        "yyyy-mm-dd hh:mm": [dt.datetime(2024, 2, 1), dt.datetime(2024, 2, 1, 18, 30), None],
        "hh:mm": [dt.time(0), dt.time(9, 30), dt.time(18)],
        "[h]:mm": [dt.timedelta(hours=hours) for hours in (0.5, 30, -2)],
        "h:mm": [dt.timedelta(hours=hours) for hours in (8, 24, 30)],
    }
    expected = pl.DataFrame(dict(zip("abcdefghi", columns.values(), strict=True)))
    table = open_table(write_workbook([expected.columns, *expected.rows()], columns))
    assert (table.values.schema, table.values.rows()) == (expected.schema, expected.rows())


def test_text_in_another_column_does_not_change_number_parsing(write_workbook):
    table = read_table(write_workbook([["mass", "typed"], [1.125, "1,5"], [2.375, "2,25"]]))
    assert table.rows() == [(1.125, 1.5), (2.375, 2.25)]


def test_mixed_column_keeps_both_types_and_is_written_as_text(write_workbook, tmp_path):
    table = open_table(write_workbook([["a", "b"], [1.125, 1], ["3,5", 2], [True, 3], [2, 4]]))
    assert table.values["a"].struct.unnest().rows() == [(1.125, None), (None, "3,5"), (None, "true"), (2, None)]
    assert table.display_frame["a"].to_list() == ["1.125", "3,5", "true", "2"]
    assert [chunk.values["a"].dtype for chunk in table.iter_chunks(2)] == [table.values["a"].dtype] * 2
    for name in "out.csv", "out.parquet", "out.xlsx":
        write_table([table.display_frame], tmp_path / name)
        assert open_table(tmp_path / name).display_frame["a"].to_list() == table.display_frame["a"].to_list()


@pytest.mark.parametrize("error", ["#NAME?", "#DIV/0!", "#N/A", "#SPILL!", "#CALC!"])
def test_formula_error_is_a_missing_value(write_workbook, error, tmp_path):
    path = write_workbook([["a", "b", "c"], [1.5, "x", 1], [(error,), (error,), 2], [(2.5,), "y", 7]])
    # XlsxWriter marks only the older errors as errors, where Excel marks them all.
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(tmp_path / "excel.xlsx", "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name).replace(b't="str"', b't="e"'))
    for workbook_path in path, tmp_path / "excel.xlsx":
        assert read_table(workbook_path).rows() == [(1.5, "x", 1), (None, None, 2), (2.5, "y", 7)]
        assert open_table(workbook_path).display_frame["a"][1] == error


def test_vertically_merged_cell_fills_each_row(write_workbook):
    rows = [["Sales"], ["town", "size"], [None, "area", "beds"], ["a", 1, 5], [None, 2, 6], [None, 4, 7], ["b", 9, 8]]
    table = read_table(write_workbook(rows, merged=["A1:C1", "A2:A3", "B2:C2", "A4:A6"]))
    assert table.to_dict(as_series=False) == {"town": list("aaab"), "area": [1, 2, 4, 9], "beds": [5, 6, 7, 8]}


def test_notes_around_the_table_are_skipped(write_workbook):
    body = [[f"n{index}", f"k{index % 3}", 1.125 * index] for index in range(12)]
    rows = [["Report"], [], ["name", "kind", "v"], *body, ["Summa", None, 74.25], ["See"], [None, None, "over"]]
    rows[5] = [*rows[5], None, "check this one"]
    path = write_workbook(rows, corner=(120, 2))
    assert read_table(path).rows() == list(map(tuple, body))
    assert open_table(path).line_numbers[0] == 124
    assert read_table(path, cells="$D$123:$E$125").rows() == [("k0", 0), ("k1", 1.125)]
    assert read_table(path, skip=122).shape == (12, 3)


def test_error_suggests_a_range_in_sheet_coordinates(write_workbook):
    rows = [["a", "b"], ["x", 1], ["y", 5], [], ["town", "people"], ["z", 3]]
    with pytest.raises(NearkinError, match="cells='C2:D4'"):
        read_table(write_workbook(rows, corner=(1, 2)))


def test_single_column_keeps_its_empty_rows(write_workbook):
    assert read_table(write_workbook([["x"], [1], [], [2]]))["x"].to_list() == [1, None, 2]


def test_empty_sheet_is_rejected(write_workbook):
    with pytest.raises(NearkinError, match="is empty"):
        read_table(write_workbook([]))


@pytest.mark.parametrize("number_format", ["hh:mm", "[h]:mm"])
def test_durations_in_the_1904_date_system(write_workbook, number_format):
    path = write_workbook([["a", "b"], [0.25, 1], [1, 2], [1.5, 4]], [number_format], date_1904=True)
    assert read_table(path)["a"].to_list() == [dt.timedelta(hours=hours) for hours in (6, 24, 36)]


def test_only_values_on_the_selected_sheet_count_towards_the_size_limit(tmp_path):
    with xlsxwriter.Workbook(path := tmp_path / "table.xlsx") as workbook:
        formatted, stray = workbook.add_worksheet("formatted"), workbook.add_worksheet("stray")
        for sheet in formatted, stray:
            for index, row in enumerate([["a", "b"], [1, 2], [3, 5]]):
                sheet.write_row(index, 0, row)
        formatted.write_blank("XFD1048576", None, workbook.add_format({"bold": True}))
        stray.write("J300000", "x")
    assert read_table(path).shape == read_table(path, sheet="stray", cells="A1:B3").shape == (2, 2)
    with pytest.raises(NearkinError, match="column J and row 300000, which is past the limit"):
        read_table(path, sheet="stray")


def test_shared_string_counts_towards_the_size_limit_once_per_cell(write_workbook):
    assert read_table(write_workbook([["a", "b"], *[[1, "word " * 6000]] * 20])).height == 20
    with pytest.raises(NearkinError, match="past the limit"):
        read_table(write_workbook([["a", "b"], *[[1, "word " * 6000]] * 2000]))
