"""The error estimates and notes of `summary()`."""

import json

import numpy as np
import polars as pl
import pytest
from data import EXAMPLES, get_shared_path
from models import ESTIMATORS, get_fitted_model

from nearkin import KNeighborsClassifier, KNeighborsRegressor


@pytest.mark.parametrize("name", ESTIMATORS)
def test_informative_model_beats_the_baseline_and_has_no_notes(name):
    summary = json.loads(json.dumps(get_fitted_model(name).summary(), allow_nan=False))
    score = "brier" if summary["classes"] else "rmse"
    assert summary["error"][score] < 0.85 * summary["baseline"][score]
    assert summary["notes"] == []


def test_error_is_the_leave_one_out_error():
    summary = KNeighborsRegressor(1).fit([[0], [1], [5]], [0, 3, 9]).summary()
    assert summary["error"] == pytest.approx({"rmse": np.sqrt(54 / 3), "mae": 4})
    assert summary["baseline"] == pytest.approx({"rmse": np.sqrt(42 / 3), "mae": 10 / 3})
    assert summary["baseline_guess"] == 4


def test_leaking_column_is_reported_for_regression():
    homes = pl.read_csv(EXAMPLES / "sacramento.csv").with_columns(tax=(pl.col("price") * 0.0125).round())
    notes = KNeighborsRegressor().fit(homes.drop("price"), homes["price"]).summary()["notes"]
    assert [note.split()[1] for note in notes] == ["'tax'"]


@pytest.mark.parametrize(
    ("dataset", "target", "leaking_column"), [("smarket", "Direction", "Today"), ("titanic", "survived", "boat")]
)
def test_leaking_column_is_reported_for_classification(dataset, target, leaking_column):
    table = pl.read_csv(get_shared_path(f"tables/{dataset}.csv"), infer_schema_length=None)
    notes = KNeighborsClassifier(scale="standard").fit(table.drop(target), table[target]).summary()["notes"]
    assert [note.split()[1] for note in notes if "read as categories" not in note] == [repr(leaking_column)]
