"""A table gives the same model and predictions for every pair of training and query input formats."""

import csv
import datetime as dt
import itertools

import numpy as np
import pandas as pd
import polars as pl
import pytest
import xlsxwriter
from numpy.testing import assert_allclose, assert_array_equal

from nearkin import KNeighborsClassifier, KNeighborsRegressor, NearkinError, read_table
from nearkin._io.read import open_table

EPOCH = dt.datetime(1970, 1, 1)
COLUMN_TYPES = {
    "amount": "number",
    "count": "number",
    "share": "number",
    "worked": "number",
    "colour": "category",
    "postcode": "category",
    "garden": "boolean",
    "day": "date",
    "moment": "date",
    "at": "cyclic",
    "lat": "latitude",
    "lon": "longitude",
}
SHEET_FORMATS = {"share": "0.0%", "worked": "[h]:mm:ss", "day": "yyyy-mm-dd", "moment": "d/m/yy hh:mm", "at": "hh:mm"}
# How a spreadsheet in a German locale displays each value, and therefore exports it as text.
GERMAN_FORMATTERS = {
    "amount": lambda value: f"{value:,.2f} €".translate(str.maketrans(",.", ".,")),
    "share": lambda value: f"{value * 100:.1f} %".replace(".", ","),
    "worked": lambda value: "{}:{:02}".format(*divmod(value // dt.timedelta(minutes=1), 60)),
    "garden": lambda value: str(value).upper(),
    "day": lambda value: value.strftime("%d%b%Y"),
    "moment": lambda value: value.strftime("%d.%m.%Y %H:%M:%S"),
    "at": lambda value: value.strftime("%I:%M %p"),
}


def make_columns(rng, row_count):
    """Return Python values by column, about 10% missing. The first row is complete and has a duration over a day."""

    def draw_integers(low, high):
        return rng.integers(low, high, row_count).tolist()

    columns = {
        "amount": [value / 100 for value in draw_integers(-(10**6), 10**6)],
        "count": draw_integers(0, 2000),
        "share": [value / 1000 for value in draw_integers(0, 1200)],
        "worked": [dt.timedelta(minutes=value) for value in [2000, *draw_integers(0, 4000)[1:]]],
        "colour": rng.choice(["red", "dark blue", "1,000", "None"], row_count).tolist(),
        "postcode": ["01067", *rng.choice(["01067", "10115", "80331"], row_count - 1).tolist()],
        "garden": [bool(value) for value in draw_integers(0, 2)],
        "day": [EPOCH.date() + dt.timedelta(days=value) for value in draw_integers(-9000, 20_000)],
        "moment": [EPOCH + dt.timedelta(seconds=value) for value in draw_integers(10**9, 2 * 10**9)],
        "at": [dt.time(*divmod(value, 60)) for value in draw_integers(0, 1440)],
        "lat": [value / 16 for value in draw_integers(-1000, 1000)],
        "lon": [value / 16 for value in draw_integers(-2000, 2000)],
    }
    return {
        name: [cells[0], *(None if rng.random() < 0.1 else cell for cell in cells[1:])]
        for name, cells in columns.items()
    }


def to_expected_feature(value):
    """Return the expected feature value of a non-categorical cell."""
    if isinstance(value, dt.time):
        return value.hour + value.minute / 60
    if isinstance(value, dt.date):
        value = pd.Timestamp(value).to_pydatetime() - EPOCH
    return value / dt.timedelta(days=1) if isinstance(value, dt.timedelta) else value


def format_german_cell(name, value):
    return "" if value is None else GERMAN_FORMATTERS.get(name, lambda value: str(value).replace(".", ","))(value)


def write_workbook(path, columns, text_every=None):
    with xlsxwriter.Workbook(path) as workbook:
        sheet = workbook.add_worksheet()
        for column_index, (name, cells) in enumerate(columns.items()):
            style = workbook.add_format({"num_format": SHEET_FORMATS.get(name, "General")})
            sheet.write_string(0, column_index, name)
            for row_index, cell in enumerate(cells, 1):
                if cell is not None:
                    as_text = text_every and row_index % text_every == 0
                    sheet.write(row_index, column_index, format_german_cell(name, cell) if as_text else cell, style)


def make_input_variants(columns, directory):
    directory.mkdir()
    polars, pandas = pl.DataFrame(columns), pd.DataFrame(columns)
    polars.write_parquet(directory / "t.parquet")
    pandas.to_csv(directory / "pandas.csv", index=False, na_rep="NaN")
    with open(directory / "by hand.csv", "w", newline="", encoding="utf-8") as file:
        texts = ([name, *(format_german_cell(name, cell) for cell in cells)] for name, cells in columns.items())
        csv.writer(file, delimiter=";").writerows(zip(*texts, strict=True))
    write_workbook(directory / "typed.xlsx", columns)
    write_workbook(directory / "partly text.xlsx", columns, text_every=3)
    files = sorted(directory.iterdir())
    return (
        {"Polars": polars, "pandas": pandas, "nullable": pandas.convert_dtypes(), "Arrow": polars.to_arrow()}
        | {"dict": columns, "records": polars.to_dicts()}
        | {path.name: open_table(path) for path in files}
        | {f"read_table of {path.name}": read_table(path) for path in files}
    )


@pytest.mark.parametrize("seed", [pytest.param(0, marks=pytest.mark.slow), 1])
def test_every_pair_of_input_formats_gives_the_same_model_and_predictions(seed, tmp_path):
    rng = np.random.default_rng(seed)
    training, y = make_columns(rng, 40), rng.normal(size=40)
    queries = make_input_variants(make_columns(rng, (2, 20)[seed]), tmp_path / "queries")
    expected = None
    for training_format, X in make_input_variants(training, tmp_path / "training").items():
        model = KNeighborsRegressor(3, weights="distance", scale="standard", location=("lat", "lon")).fit(X, y)
        assert model.summary()["columns"] == COLUMN_TYPES, training_format
        for column, feature_values in zip(model.model_.schema.columns, model.model_.rows.features.T, strict=True):
            if column.levels:
                assert column.decode(feature_values) == training[column.name], training_format
            else:
                expected_features = np.array(list(map(to_expected_feature, training[column.name])), dtype=float)
                assert_allclose(
                    feature_values, expected_features, rtol=1e-15, err_msg=f"{column.name} from {training_format}"
                )
        expected = model.predict(queries["dict"]) if expected is None else expected
        for query_format, query in queries.items():
            assert_array_equal(
                model.predict(query), expected, f"training format {training_format}, query format {query_format}"
            )


def test_timezone_aware_times_match_each_other_but_not_naive_times(tmp_path):
    hours = pd.date_range("2024-03-09 12:00", periods=30, freq="h", tz="America/Chicago")  # Spans a DST transition.
    frame = pd.DataFrame({"t": hours, "x": 1})
    frame.to_csv(tmp_path / "t.csv", index=False)
    frame.to_parquet(tmp_path / "t.parquet")
    zoned = [frame, pl.from_pandas(frame), frame.to_dict("records"), frame.assign(t=hours.tz_convert("Asia/Tokyo"))]
    zoned += [read(tmp_path / name) for read in (open_table, read_table) for name in ("t.csv", "t.parquet")]
    local, y = frame.assign(t=hours.tz_localize(None)), np.arange(30.0)
    for X in zoned:
        model = KNeighborsRegressor(1).fit(X, y)
        for query in zoned:
            assert_array_equal(model.predict(query), y)
        with pytest.raises(NearkinError, match="has no time zone"):
            model.predict(local)
        with pytest.raises(NearkinError, match="has a time zone"):
            KNeighborsRegressor(1).fit(local, y).predict(X)


def test_booleans_match_zeros_and_ones_as_features_and_as_classes():
    booleans = np.arange(12) % 3 == 0
    variants = [booleans, booleans * 1, booleans * 1.0, pd.Series(booleans, dtype="boolean"), pl.Series(booleans * 1)]
    texts = [list(map(str, booleans)), list(map(str, booleans * 1))]
    for training_values, query_values in itertools.product(variants + texts, repeat=2):
        assert KNeighborsClassifier(1).fit({"a": training_values}, booleans).score({"a": query_values}, booleans) == 1
    targets = [*variants, pd.DataFrame({"y": booleans}), pd.DataFrame({"y": booleans * 1}, dtype="category")]
    for training_values, test_values in itertools.product([*targets, pl.DataFrame({"y": booleans})], repeat=2):
        model = KNeighborsClassifier(1).fit({"a": booleans}, training_values)
        assert model.score({"a": booleans}, test_values) == 1
        assert model.add({"a": booleans}, test_values).classes_.tolist() == [0, 1]
