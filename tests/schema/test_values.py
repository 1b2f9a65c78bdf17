"""Parsing of text cells into numbers, dates, durations, booleans and categories."""

import datetime
import json
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from nearkin import NearkinError
from nearkin._schema.describe import describe_sentinels
from nearkin._schema.inference import infer_schema
from nearkin._schema.schema import Schema, TableOptions
from nearkin._table.frames import to_table
from nearkin._table.table import ParseOptions

nan = np.nan


def infer_column(*cells, **other_columns):
    encoded = infer_schema(pl.DataFrame({"a": cells, **other_columns}), TableOptions(columns=["a"]))
    return encoded.schema.columns[0], encoded.features[:, 0]


def round_trip_cells(*cells, **other_columns):
    column, values = infer_column(*cells, **other_columns)
    return column.decode(values)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1", " 2.5 ", "-3e2", "+4", ".5", "6."], [1, 2.5, -300, 4, 0.5, 6]),
        (["1,234.5", "12", "1,234,567"], [1234.5, 12, 1234567]),
        (["1.234,5", "12", "0,25"], [1234.5, 12, 0.25]),
        (["1\xa0234,5", "12 345", "1'000"], [1234.5, 12345, 1000]),
        (["12,34,567", "1,000"], [1234567, 1000]),
        (["$1,200", "$3", "-$4", "$-5", "($6)", " $ -  "], [1200, 3, -4, -5, -6, 0]),
        (["12,50 €", "3 €"], [12.5, 3]),
        (["51.9%", "7 %"], [0.519, 0.07]),
        (["\u22125", "(2.5)", "3-"], [-5, -2.5, -3]),
        (["39.1 mm", "40 mm", ""], [39.1, 40, nan]),
        (["1", "?", "n/a", "NA", "-", "None", "NaN", "#DIV/0!", None], [1] + [nan] * 8),
        (["1.234", "2.345"], [1.234, 2.345]),
        (["1.234", "800"], [1.234, 800]),
        (["0.250", "65.000", "800"], [0.25, 65, 800]),
        (["65.000", "800"], [65000, 800]),
        (["65,000", "800"], [65000, 800]),
        (["1.234.567", "1.234"], [1234567, 1234]),
        (["01", "02", "12"], [1, 2, 12]),
        (["NaN", "25.000", "800"], [nan, 25000, 800]),
        (["120 sq ft", "1,300 sqft", "90 Sq. Ft.", "NaN"], [120, 1300, 90, nan]),
        (["1 lb", "2lbs", "3 lbs"], [1, 2, 3]),
        (["12 €/m²", "13,5 €/m²"], [12, 13.5]),
        (["$1200/mo", "$950 /mo"], [1200, 950]),
        (["€101K", "€1.2M", "€0"], [101_000, 1_200_000, 0]),
        (["1.2K", "950", "3M"], [1200, 950, 3_000_000]),
        (["300K", "280K"], [300, 280]),
        (["1\xa0sq\xa0ft", "\uff12\uff0e\uff15 sq ft"], [1, 2.5]),
        (["12 m2", "13 m²"], [12, 13]),
        (["5m", "12m"], [5, 12]),
        (["(5%)", "0", "12,5 %"], [-0.05, 0, 0.125]),
    ],
)
def test_numbers_are_parsed(cells, expected):
    column, actual = infer_column(*cells)
    assert column.type_name == "number"
    assert_array_equal(actual, expected)


def test_other_columns_determine_the_decimal_mark():
    assert round_trip_cells("25.461", "28.972", b=["27,3", "1"]) == [25461, 28972]
    assert round_trip_cells("25,461", "28,972", b=["27,3", "1"]) == [25.461, 28.972]
    assert round_trip_cells("25,461", "28,972", b=["27.3", "1"]) == [25461, 28972]


@pytest.mark.parametrize(
    ("cells", "other_columns", "message"),
    [
        (["1,234", "2,345"], {}, r"Row 0, column 'a': '1,234' .* decimal="),
        (["65.000", "8"], {}, "decimal="),
        (["800", "65.000"], {"b": ["1.5", "2"]}, r"Row 1, column 'a': '65.000' .* decimal="),
        (["1.5", "2.5", "3,5"], {}, "Row 2.*'3,5'"),
        (["1", "2", "twelve", "4"], {}, "Row 2, column 'a': 'twelve' is not a number"),
        (["$1", "$2", "€3"], {}, "Row 2.*another currency"),
        (["12%", "13"], {}, "Row 1.*no % sign"),
        (["12B", "13", "14", "15"], {}, "Row 0.*not a number"),
        ([f"{kilos} kg" for kilos in range(20)] + ["300 g"], {}, "Row 20.*'300 g' is not a number"),
        (["2024-01-01 09:00", "2024-01-01 10:00", "2024-01-01 11:00Z"], {}, "Row 2.*has a time zone"),
        (["1", "inf"], {}, "Row 1.*infinity"),
        (["1", "1e999"], {}, "Row 1.*infinity"),
        (["01/02/2024", "03/04/2024"], {}, "Row 0.*date_order="),
        (["13/02/2024", "14/02/2024", "02/15/2024"], {}, "Row 2.*order dmy"),
        (["2024-01-01", "2024-02-30", "2024-01-03"], {}, "Row 1.*'2024-02-30' is not a date"),
    ],
)
def test_ambiguous_or_invalid_cell_is_named_in_the_error(cells, other_columns, message):
    with pytest.raises(NearkinError, match=message):
        infer_column(*cells, **other_columns)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("2024-03-15", "2024-03-15"),
        ("2024/3/15", "2024-03-15"),
        ("15/03/2024", "2024-03-15"),
        ("3/15/24", "2024-03-15"),
        ("05.03.2024", "2024-03-05"),
        ("5 March 2024", "2024-03-05"),
        ("5-Mar-98", "1998-03-05"),
        ("Tuesday, Mar 5th, 2024", "2024-03-05"),
        *[
            (month, "2024-03-01")
            for month in ("2024-03", "2024/3", "03/2024", "Mar-24", "MAR24", "March 2024", "2024M03")
        ],
        *[(quarter, "2024-04-01") for quarter in ("2024Q2", "Q2 2024")],
        *[(day, "2024-03-15") for day in ("15Mar2024", "15MAR24", "2024-Mar-15", "Mar-15-2024")],
        ("15MAR2024:08:30:00", "2024-03-15T08:30:00"),
        ("March 15th, 2024 at 5 pm", "2024-03-15T17:00:00"),
        ("Fri, 15 Mar 2024 08:30:00 GMT", "2024-03-15T08:30:00Z"),
        ("20141013T060000", "2014-10-13T06:00:00"),
        ("2024-03-15 08:30:00", "2024-03-15T08:30:00"),
        ("2024-03-15T08:30:00Z", "2024-03-15T08:30:00Z"),
        ("2024-03-15T08:30:00.25-03:30", "2024-03-15T12:00:00.250Z"),
        ("2024-03-15 08:30:00.250000", "2024-03-15T08:30:00.250"),
        ("2024-03-15T08:30:00+01:00", "2024-03-15T07:30:00Z"),
        ("2024-03-15T08:30:00.500-0330", "2024-03-15T12:00:00.500Z"),
        ("Tue 05.03.2024 18.00.00", "2024-03-05T18:00:00"),
        ("3/15/2024 12:05 AM", "2024-03-15T00:05:00"),
    ],
)
def test_dates_are_parsed(text, expected):
    assert round_trip_cells(text, None) == [expected, None]


def test_date_encoding_is_independent_of_the_format():
    rng = np.random.default_rng(0)
    timestamps = [
        datetime.datetime(1970, 1, 1) + datetime.timedelta(seconds=int(seconds))
        for seconds in rng.integers(-9e8, 3e9, 300)
    ]
    expected = [(timestamp - datetime.datetime(1970, 1, 1)).total_seconds() / 86400 for timestamp in timestamps]
    typed = infer_column(*timestamps)[1]
    assert_allclose(typed, expected, rtol=1e-15)
    for date_format in ("%Y-%m-%d %H:%M:%S", "%d/%m/%Y %H:%M:%S", "%m/%d/%Y %I:%M:%S %p", "%d %b %Y %H:%M:%S"):
        assert_array_equal(infer_column(*(timestamp.strftime(date_format) for timestamp in timestamps))[1], typed)


def test_another_column_determines_the_date_order():
    assert round_trip_cells("01/02/2024", b=["12/31/2024"]) == ["2024-01-02"]


def test_time_of_day_is_cyclic():
    column, hours = infer_column("18.00.00", "6:30", "11:15 pm")
    assert (column.type_name, column.period, hours.tolist()) == ("cyclic", 24, [18, 6.5, 23.25])


@pytest.mark.parametrize(
    ("cells", "labels"),
    [
        (["01067", "10115"], ["01067", "10115"]),
        (["None", "Low", "?", "n/a"], ["None", "Low", None, None]),
        (["NA", "DE", ""], ["NA", "DE", None]),
        (["NA", "male", "female"], [None, "male", "female"]),
        (["not  fire ", "Fire", "fire", " fire", "fire."], ["not fire"] + ["fire"] * 4),
        (["AA", "Aa", "aa"], ["AA", "Aa", "aa"]),
        (["caf\xe9", "caf\xe9", "cafe\u0301", "tea"], ["caf\xe9"] * 3 + ["tea"]),
        (["1", "2", "3+"] * 4, ["1", "2", "3+"] * 4),
        (["1.2.10", "1.3.11"], ["1.2.10", "1.3.11"]),
        (["5 kg", "300 g"], ["5 kg", "300 g"]),
        (["yes", "no"], ["yes", "no"]),
        (["NA", "EMEA"], ["NA", "EMEA"]),
        (["Na", "K"], ["Na", "K"]),
        (["1", "1,000", "2.0", "all", "any", "few"],) * 2,
        (["2010/11", "2011/12", "2012/13"],) * 2,
        ([f"Mar-{day:02}" for day in range(1, 32)],) * 2,
        (["4WD"] * 30 + ["FWD"],) * 2,
    ],
)
def test_category_labels_are_normalized(cells, labels):
    assert infer_column(*cells)[0].type_name == "category"
    assert round_trip_cells(*cells) == labels


def test_booleans_are_parsed():
    assert round_trip_cells("TRUE", "false", "") == [True, False, None]


@pytest.mark.parametrize(
    ("training_cells", "query_cell", "expected"),
    [
        (["65.000", "800"], "66.000", 66000),
        (["65.000", "800"], "900.000", 900000),
        (["65.000", "800"], "66000", 66000),
        (["65.000", "800"], "66000.5", 66000.5),
        (["65.000", "800"], 66.125, 66.125),
        (["1,5", "2,25"], "1,234", 1.234),
        (["1,5", "2,25"], "1.234", 1.234),
        (["150,5", "220,25"], "123.456", 123.456),
        (["500", "900"], "1,200", 1200),
        (["5000", "9000"], "1.200", 1.2),
        (["1.5", "2.5"], "1,200", 1.2),
        (["13/01/2024"], "01/02/2024", "2024-02-01"),
        (["01/13/2024"], "01/02/2024", "2024-01-02"),
        (["01/13/2024"], "14/02/2024", "2024-02-14"),
        (["13/01/2024"], "2024-01-02", "2024-01-02"),
        (["13/01/2024"], datetime.date(2024, 1, 2), "2024-01-02"),
        (["01067", "10115"], 1067, "01067"),
        (["01067", "10115"], "10115.0", "10115"),
        (["Red", "Blue"], " red ", "Red"),
        (["true", "false"], "Yes", True),
        (["3 mm", "4 mm"], "5", 5),
        (["30%", "50%"], 0.4, 0.4),
        (["30%", "50%"], "0.4", 0.4),
        ([0.3, 0.5], "40%", 0.4),
        ([3.0, 5.0], "400%", 4),
        ([30, 50], "40%", 40),
        ([0, 1], "TRUE", 1),
        (["5 min", "9 min"], datetime.timedelta(hours=1), 60),
        (["5 days", "9 days"], "0 days 12:00:00", 0.5),
        (["30:00"], datetime.time(6), "06:00:00"),
        (["3:00"], datetime.timedelta(hours=6), 6),
        (["1,000", "5,000", "all", "any"], 1000, "1,000"),
    ],
)
def test_query_cell_is_parsed_with_the_fitted_column_type(training_cells, query_cell, expected):
    encoded = infer_schema(pl.DataFrame({"a": training_cells})).schema.encode(pl.DataFrame({"a": [query_cell]}))
    assert encoded.schema.columns[0].decode(encoded.features[:, 0]) == [expected]


@pytest.mark.parametrize(
    ("training_cells", "query_cell"),
    [
        (["1", "2"], "abc"),
        (["3 mm", "4 mm"], "5 cm"),
        (["2024-01-01"], "01/02/2024"),
        (["2024-01-01"], 5),
        ([True], "2"),
        (["30%", "50%"], "40"),
        ([3, 4], "5 kg"),
        (["30:00"], "2"),
        (["5 kg"], datetime.timedelta(hours=1)),
        ([3, 4], datetime.time(6)),
    ],
)
def test_query_cell_of_another_type_is_rejected(training_cells, query_cell):
    with pytest.raises(NearkinError, match="Row 0, column 'a'"):
        infer_schema(pl.DataFrame({"a": training_cells})).schema.encode(pl.DataFrame({"a": [query_cell]}))


@pytest.mark.parametrize(
    ("text", "minutes"),
    [
        ("47:23", 2843),
        ("-0:30", -30),
        ("3:45.0", 3.75),
        ("1 day, 2:00:00", 1560),
        ("-1 days +23:00:00", -60),
        ("2 hr 5 min", 125),
        ("1h30", 90),
        ("P1DT2H30M", 1590),
    ],
)
def test_duration_is_encoded_in_days(text, minutes):
    column, days = infer_column(text, "100:00:00")
    assert column.type_name == "number"
    assert days.tolist() == infer_column(datetime.timedelta(minutes=minutes), datetime.timedelta(hours=100))[1].tolist()
    assert days[0] == minutes / 1440
    assert_array_equal(infer_column(*column.decode(days))[1], days)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ([1.125, "3,5", None], [1.125, 3.5, None]),
        ([900, "1,200"], [900, 1200]),
        ([0.4, "40%"], [0.4, 0.4]),
        ([10115, "01067", 10117], ["10115", "01067", "10117"]),
        ([datetime.date(2020, 1, 2), "13/01/2021", nan], ["2020-01-02", "2021-01-13", None]),
        ([datetime.time(9), "18:00"], [9, 18]),
        ([True, "false", "?"], [True, False, None]),
    ],
)
def test_typed_cells_among_text_keep_their_values(cells, expected):
    typed, text = ([cell if isinstance(cell, str) == is_text else None for cell in cells] for is_text in (False, True))
    sheet = pl.DataFrame({"typed": [None if cell != cell else cell for cell in typed], "text": text})
    for X in ({"a": cells}, sheet.to_struct("a").to_frame()):
        encoded = infer_schema(X)
        assert encoded.schema.columns[0].decode(encoded.features[:, 0]) == expected


@pytest.mark.parametrize(
    "format_cell",
    [
        lambda number: f"{number / 100:,.2f}",
        lambda number: f"{number / 100:.2f}".replace(".", ","),
        lambda number: f"{number / 1000:.1f}%",
        lambda number: f"Rs. {number}",
        lambda number: f"{'-' * (number % 2)}${number / 100:,.2f}",
        lambda number: f"{number / 100:,.2f} m²".translate(str.maketrans(",.", ".,")),
        *(
            lambda number, date_format=date_format: (
                datetime.datetime(2000, 1, 1) + datetime.timedelta(seconds=number)
            ).strftime(date_format)
            for date_format in ("%H:%M:%S", "%d/%m/%Y %H:%M", "%m/%d/%y %I:%M %p", "%F %T.%f", "%F %R+02:00", "%FT%TZ")
        ),
    ],
)
def test_long_column_is_parsed_like_its_halves(format_cell):
    """Above 5,000 rows the parsers use fast paths."""
    cells = [format_cell(number) for number in np.random.default_rng(0).integers(0, 10**8, 6000).tolist()]
    cells[7], cells[4000] = "NaN", None
    (column, all_values), halves = infer_column(*cells), [infer_column(*cells[:3000]), infer_column(*cells[3000:])]
    assert column.type_name == halves[0][0].type_name != "category"
    assert_array_equal(all_values, np.concatenate([values for _, values in halves]))
    assert np.isnan(all_values).sum() == 2
    cells[8] = "1 oops"
    with pytest.raises(NearkinError, match=r"Row 8.*oops"):
        infer_column(*cells)


@pytest.mark.parametrize("sentinel", ["9999-12-31", datetime.datetime(9999, 12, 31, 23, 59, 59)])
def test_sentinel_is_reported_and_can_be_missing_per_column(sentinel):
    days = [f"2020-01-{day:02}" for day in range(1, 29)] + [sentinel] * 3
    table = to_table({"ends": days, "a": [-1] * 31, "b": [-1, 2] * 15 + [3]})
    encoded = infer_schema(table)
    (note,) = describe_sentinels(list(zip(encoded.schema.columns, encoded.features.T, strict=True)))
    assert "missing='9999-12-31" in note
    encoded = infer_schema(
        replace(table, parse_options=ParseOptions(missing_by_column=(("Ends", "9999-12-31"), ("b", "-1"))))
    )
    assert np.isnan(encoded.features).sum(axis=0).tolist() == [3, 0, 15]
    stored = Schema.from_dict(json.loads(json.dumps(encoded.schema.to_dict())))
    assert_array_equal(stored.encode(table).features, encoded.features)


def test_format_1_columns_keep_their_parsing_rules():
    fields = {"levels": [], "period": 0.0, "unit": "", "decimal": ".", "size": 0.0, "date_order": None}
    columns = [
        fields | {"name": "share", "kind": "number", "size": 0.5},
        fields | {"name": "when", "kind": "date"},
        fields | {"name": "limit", "kind": "category", "levels": ["1", "5", "none"]},
        fields | {"name": "worked", "kind": "number"},
    ]
    schema = Schema.from_dict({"columns": columns, "inputs": [column["name"] for column in columns], "missing": []})
    when, worked = ["1970-01-02", "1970-01-02T13:00+01:00"], datetime.timedelta(hours=6)
    for loaded_schema in (schema, Schema.from_dict(schema.to_dict())):
        features = loaded_schema.encode(
            {"share": ["40%", "7"], "when": when, "limit": "5,000", "worked": worked}
        ).features
        assert features.tolist() == [[40, 1, 1, 0.25], [7, 1.5, 1, 0.25]]
