"""Parsing decisions that apply to a whole column, their errors, and the parameters that override them."""

import datetime
import json
import warnings
from dataclasses import replace

import numpy as np
import pandas as pd
import polars as pl
import pytest

from nearkin import NearkinError, NearkinWarning, read_table
from nearkin._io import decoding
from nearkin._io.file_options import FileOptions
from nearkin._io.read import open_chunks, open_table
from nearkin._schema.inference import infer_schema
from nearkin._schema.schema import Schema, TableOptions
from nearkin._schema.target import infer_target


@pytest.fixture
def write_csv(tmp_path):
    def write_columns(**columns):
        pl.DataFrame({name: list(cells) for name, cells in columns.items()}).with_row_index("n").write_csv(
            tmp_path / "t.csv"
        )
        return tmp_path / "t.csv"

    return write_columns


def fit_schema(cells, **options):
    """Return the schema inferred for one column, after a JSON round trip as in a model file."""
    return Schema.from_dict(
        json.loads(json.dumps(infer_schema({"a": cells}, TableOptions(**options)).schema.to_dict()))
    )


def decode_cells(schema, cells):
    encoded = schema.encode({"a": cells})
    return encoded.schema.columns[0].decode(encoded.features[:, 0])


@pytest.mark.parametrize(
    ("training_cell", "first_cell", "last_cell", "parameter"),
    [
        ("13/01/2024", "03/08/2024", "03/15/2024", "date_order"),
        ("13/01/2024", "25/08/2024", "03/15/2024", "date_order"),
        ("1.5", "2.5", "2,5", "decimal"),
        ("1.5", "1.234", "1.234,5", "decimal"),
        ("1.5", "2,5", "2.5", "decimal"),
        ("5", "$5", "€5", None),
    ],
)
def test_later_chunk_with_a_conflicting_format_is_rejected(
    write_csv, monkeypatch, training_cell, first_cell, last_cell, parameter
):
    monkeypatch.setattr(decoding, "BLOCK_BYTES", 1000)
    schema, chunks = (
        fit_schema([training_cell]),
        list(open_chunks(write_csv(a=[first_cell] * 1000 + [last_cell] * 1000))),
    )
    schema.encode(chunks[0])
    with pytest.raises(NearkinError) as error:
        list(map(schema.encode, chunks))
    assert (error.value.row, error.value.column, error.value.parameter) == (1000, "a", parameter)


@pytest.mark.parametrize("row_count", [4, pytest.param(6000, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("usual_format", "other_format"),
    [("USD {}", "JPY {}"), ("{} EUR", "{} GBP"), ("${}", "C${}"), ("{} kr", "{} €"), ("${}", "{}%")],
)
def test_mixed_currencies_are_rejected_at_fit_and_in_queries(usual_format, other_format, row_count):
    cells = [usual_format.format(100 + index) for index in range(row_count)]
    with pytest.raises(NearkinError, match=f"Row {row_count}, .*another currency"):
        infer_schema({"a": [*cells, other_format.format(7)]})
    with pytest.raises(NearkinError, match="Row 0"):
        fit_schema(cells).encode({"a": [other_format.format(index) for index in range(row_count)]})
    assert decode_cells(fit_schema(cells), ["5", usual_format.format(6)]) == [5, 6]


def test_currency_code_and_symbol_are_equivalent():
    assert decode_cells(fit_schema(["USD 5", "$6", "US$7"]), ["8 USD"]) == [8]


@pytest.mark.parametrize("labels", [["mW", "MW", "kW"], ["mPa", "MPa", "bar"], ["Mb", "MB", "GB"]])
def test_case_sensitive_labels_stay_distinct(labels):
    assert decode_cells(fit_schema(labels * 3), labels) == labels


def test_query_label_that_differs_in_significant_case_is_unseen():
    assert decode_cells(fit_schema(["mW", "kW", "Off"] * 3), ["MW", "OFF"]) == ["MW", "Off"]


def test_schema_without_keeps_case_ignores_case():
    state = fit_schema(["MW", "kW"] * 3).to_dict()
    del state["columns"][0]["keeps_case"], state["invalid"]
    assert decode_cells(Schema.from_dict(state), ["mW"]) == ["MW"]


def test_none_is_a_label_among_codes_and_missing_among_amounts(write_csv):
    path = write_csv(codes=["none", "1", "2"] * 10, amounts=["None", *map(str, range(29))])
    with pytest.warns(NearkinWarning, match="'none' is a label"):
        table = read_table(path)
    assert (table["codes"][:3].to_list(), table["amounts"][:2].to_list()) == (["none", "1", "2"], [None, 0])
    assert read_table(path, missing="none")["codes"][:3].to_list() == [None, 1, 2]
    for task in None, "classification":
        assert infer_target(open_table(path).get_column("codes"), task)[0].classes.tolist() == ["1", "2", "none"]


def test_all_invalid_cells_are_reported_in_one_error(write_csv):
    numbers = list(map(str, range(100)))
    path = write_csv(a=[*numbers, "x", "3", "y"], b=["2024-01-01"] * 101 + ["soon", ""])
    with pytest.raises(NearkinError, match=r"line 102.*'x'.*line 104, 'y'.*\n.*line 103.*'soon'") as error:
        read_table(path)
    assert [(cell_error.row, cell_error.column) for cell_error in error.value.errors] == [(100, "a"), (101, "b")]


@pytest.mark.parametrize("valid_format", ["{}", "{} kg", "2024-01-{:02}", "{}:30", "{}h 5m"])
@pytest.mark.parametrize("invalid_count", [1, 30])
def test_invalid_missing_reads_invalid_cells_as_null(write_csv, valid_format, invalid_count):
    cells = [valid_format.format(1 + index % 20) for index in range(60)]
    path = write_csv(a=cells + [f"{index} - {index + 50}" for index in range(invalid_count)])
    with pytest.warns(NearkinWarning, match=f"line 62.*Read as missing: {invalid_count} cell") as records:
        values = read_table(path, invalid="missing")["a"]
    assert (records[0].message.row, records[0].message.column) == (60, "a")
    assert values.to_list() == read_table(write_csv(a=cells))["a"].to_list() + [None] * invalid_count


def test_invalid_cells_of_all_chunks_are_counted_in_one_note(write_csv, monkeypatch):
    monkeypatch.setattr(decoding, "BLOCK_BYTES", 1000)
    schema = fit_schema([1.5])
    for chunk in open_chunks(write_csv(a=["1.5", "ask"] * 500), FileOptions(invalid="missing")):
        assert np.isnan(schema.encode(chunk).features).any()
    (note,) = chunk.notes
    assert note.endswith("line 3, column 'a': 'ask' is not a number. Read as missing: 500 cells.")


def test_invalid_missing_keeps_mixed_codes_as_categories(write_csv):
    assert read_table(write_csv(a=["1", "2", "3+"] * 9), invalid="missing")["a"].null_count() == 0


@pytest.mark.parametrize("cells", [["01022024", "15032024"], [1022024, 15032024]])
def test_date_format_is_applied_and_stored(write_csv, cells):
    formats, path = {"A": "%d%m%Y"}, write_csv(a=cells)
    assert read_table(path, date_format=formats)["a"].to_list() == [
        datetime.date(2024, 2, 1),
        datetime.date(2024, 3, 15),
    ]
    schema = infer_schema(open_table(path, FileOptions(date_format=formats)).drop_columns("n")).schema
    schema = Schema.from_dict(json.loads(json.dumps(schema.to_dict())))
    assert decode_cells(schema, [2032024, "2024-03-04"]) == ["2024-03-02", "2024-03-04"]
    with pytest.raises(NearkinError, match="'32012024' is not a date in the format %d%m%Y"):
        schema.encode({"a": ["32012024"]})


@pytest.mark.parametrize(
    "options", [{"date_format": "%Y"}, {"date_format": {"b": "%Y"}}, {"invalid": "drop"}, {"last_year": "soon"}]
)
def test_invalid_option_error_names_the_parameter(write_csv, options):
    with pytest.raises(NearkinError) as error:
        read_table(write_csv(a=[1]), **options)
    assert {error.value.parameter} == set(options)


@pytest.mark.parametrize(
    ("cells", "time", "expected"),
    [
        ([20240229, 20231231, None], None, ["2024-02-29", "2023-12-31", None]),
        (["20240229", "20231231.0"], None, ["2024-02-29", "2023-12-31"]),
        ([20230229, 20231231], None, None),
        ([202401, 202312], None, None),
        ([202401, 202312], "a", ["2024-01-01", "2023-12-01"]),
        ([202401, 202352], "a", None),
        ([2024.0, 2024.083, 2024.25, 2024.92], "a", ["2024-01-01", "2024-02-01", "2024-04-01", "2024-12-01"]),
        ([2023.2, 2024], "a", ["2023-03-15", "2024-01-01"]),
        ([2023.2, 2024], None, None),
        ([2023, 2024], "a", None),
    ],
)
def test_numeric_cells_are_detected_as_dates(cells, time, expected):
    schema = fit_schema(cells, time=time)
    assert decode_cells(schema, cells) == (expected or cells)
    assert decode_cells(schema, expected or cells) == (expected or cells)


def test_number_column_accepts_queries_that_read_table_parsed_as_dates(write_csv):
    queries = read_table(write_csv(a=[20240105]))
    assert queries["a"].dtype == pl.Date
    assert fit_schema([20240101, 20240199]).encode(queries).features.tolist() == [[20240105]]


def test_century_of_two_digit_years_is_inferred_or_set_by_last_year(write_csv):
    def read_years(years, **options):
        return read_table(write_csv(a=[f"15/03/{year % 100:02}" for year in years]), **options)["a"].dt.year().to_list()

    with pytest.warns(NearkinWarning, match="is read as 1950"):
        assert read_years(range(1950, 2005)) == list(range(1950, 2005))
    with pytest.raises(NearkinError, match=r"may be in 1955 or in 2055.*last_year="):
        read_years([1955, 1960])
    assert read_years([1955, 1960], last_year=2000) == [1955, 1960]
    assert read_years([1995, 2055], last_year=2068) == [1995, 2055]
    assert read_years([1975, 2030]) == [1975, 2030]
    assert decode_cells(fit_schema(["1940-01-01", "2004-01-01"]), ["15/03/45"]) == ["1945-03-15"]
    released_schema = fit_schema(["1940-01-01"])
    released_schema = replace(released_schema, columns=(replace(released_schema.columns[0], last_year=None),))
    assert decode_cells(released_schema, ["15/03/45"]) == ["2045-03-15"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("2024-03-05 10:00:00 EST", "2024-03-05T15:00:00Z"),
        ("5 Jul 2024 10:00 CEST", "2024-07-05T08:00:00Z"),
        ("Tue Mar 05 10:00:00 PST 2024", "2024-03-05T18:00:00Z"),
        ("2024年3月5日", "2024-03-05"),
        ("2024年03月05日 10:30", "2024-03-05T10:30:00"),
        ("2024年3月5日(火) 9時5分", "2024-03-05T09:05:00"),
        ("2024년 3월", "2024-03-01"),
    ],
)
def test_zone_abbreviations_and_east_asian_dates_are_parsed(text, expected):
    assert decode_cells(fit_schema([text]), [text]) == [expected]


@pytest.mark.parametrize("series_type", [pd.Series, pl.Series])
def test_series_is_read_as_one_column(series_type):
    encoded = infer_schema(series_type(name="power", **{"data" if series_type is pd.Series else "values": [1.5, 2.5]}))
    assert (encoded.schema.input_names, encoded.features.tolist()) == (("power",), [[1.5], [2.5]])
    assert encoded.schema.encode(series_type([3.5])).features.tolist() == [[3.5]]


def test_read_table_warns_only_about_sentinel_values(write_csv):
    with pytest.warns(NearkinWarning, match="-200 is much repeated"):
        read_table(write_csv(a=[*range(30), -200, -200, -200]))
    with warnings.catch_warnings(action="error"):
        read_table(write_csv(a=range(30), b=["x", "y"] * 15))
