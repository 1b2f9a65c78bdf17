"""Estimators accept the parsing parameters, and issue the command's notes as warnings."""

import warnings

import numpy as np
import pandas as pd
import polars as pl
import pytest
from command import run_cli

import nearkin
from nearkin import KNeighborsRegressor, NearkinError, NearkinWarning

AREAS = [str(500 + 10 * index) for index in range(40)]
PRICES = np.arange(40) * 1.5


def test_note_is_issued_as_a_warning_and_kept_in_the_summary(tmp_path):
    with pytest.warns(NearkinWarning, match="'DAVIS' and 'Davis' are read as one label") as records:
        model = KNeighborsRegressor(1).fit({"town": ["Davis", "DAVIS", "Galt", "Davis"] * 10}, PRICES)
    assert (records[0].filename, records[0].message.column) == (__file__, "town")
    assert model.summary()["notes"][0].column == "town"
    model.save(tmp_path / "model")
    assert str(records[0].message) in nearkin.load(tmp_path / "model").summary()["notes"]
    assert not any("DAVIS" in note for note in model.remove([1]).summary()["notes"])


def test_clean_table_issues_no_warning():
    with warnings.catch_warnings(action="error"):
        KNeighborsRegressor(1).fit(pd.Series(PRICES, name="area"), PRICES).predict({"area": "12"})


def test_invalid_cells_are_missing_at_fit_and_at_prediction(tmp_path):
    X, y = {"area": ["ask", *AREAS[1:]], "beds": np.arange(40) % 3}, [*map(str, PRICES[:-1]), "sold"]
    with pytest.raises(NearkinError) as error:
        KNeighborsRegressor(1).fit(X, y)
    assert [(item.row, item.column) for item in error.value.errors] == [(0, "area"), (39, "target")]
    with pytest.warns(NearkinWarning, match="Read as missing: 1 cell") as records:
        KNeighborsRegressor(1, invalid="missing").fit(X, y).save(tmp_path / "model")
    assert [record.message.column for record in records] == ["area", "target"]
    model = nearkin.load(tmp_path / "model")
    assert (model.invalid, model.summary()["rows"]) == ("missing", 39)
    with pytest.warns(NearkinWarning):
        assert model.evaluate(X, y).to_dict()["rows"] == 39
    with pytest.warns(NearkinWarning, match="'1 - 2' is not a number"):
        assert model.predict({"area": "1 - 2", "beds": 1}) == model.predict({"area": None, "beds": 1})


def test_date_format_applies_to_a_frame():
    days = pd.date_range("2024-01-01", periods=40)
    model = KNeighborsRegressor(1, date_format={"sold": "%d%m%Y"}).fit(
        {"sold": days.strftime("%d%m%Y").astype(int)}, PRICES
    )
    assert model.predict({"sold": ["02022024", "2024-01-03"]}).tolist() == [PRICES[32], PRICES[2]]


def test_cli_stores_parsing_parameters_and_prints_each_note_once(tmp_path):
    sold = pd.date_range("2024-01-01", periods=40).strftime("%d%m%Y").tolist()
    pl.DataFrame({"area": ["ask", *AREAS[1:]], "sold": sold, "price": PRICES}).write_csv(path := tmp_path / "t.csv")
    options = "--date-format", "sold=%d%m%Y", "--invalid", "missing"
    outcome = run_cli("fit", path, "--target", "price", "-k", 1, *options, "-o", tmp_path / "model")
    assert (outcome.err.count("Read as missing"), outcome.out.count("Read as missing")) == (1, 0)
    model = nearkin.load(tmp_path / "model")
    assert (model.date_format, model.invalid) == ({"sold": "%d%m%Y"}, "missing")
    assert model.summary()["notes"][0].startswith("t.csv, line 2, column 'area'")
    assert "Read as missing: 1 cell" in run_cli("predict", tmp_path / "model", path).err
    assert "'ask' is not a number" in run_cli("predict", tmp_path / "model", path, "--invalid", "raise").error
