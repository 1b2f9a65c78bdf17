"""Duplicate records must not bias the error estimate, and rows that are equal by chance are not duplicate records."""

from functools import partial

import numpy as np
import polars as pl
import pytest
from command import run_cli
from marks import mark_slow
from models import compute_coverage, compute_flag_rate, compute_rmse

import nearkin
from nearkin import KNeighborsClassifier, KNeighborsRegressor, NearkinClassifier, NearkinRegressor

REGRESSORS = {
    "learned": NearkinRegressor,
    "tuned": partial(KNeighborsRegressor, "auto"),
    "ties=first": partial(KNeighborsRegressor, 3, ties="first"),
}


def make_noisy_data(row_count, seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(row_count, 3)).round(2)
    return X, X[:, 0] + np.sin(2 * X[:, 1]) + 0.5 * rng.normal(size=row_count)


@pytest.mark.parametrize("duplicate_count", [60, mark_slow(600)], ids=["a tenth", "all"])
@pytest.mark.parametrize("name", REGRESSORS)
def test_duplicates_do_not_bias_the_error_or_the_intervals(name, duplicate_count):
    (X, y), (queries, y_true) = make_noisy_data(600, 0), make_noisy_data(3000, 1)
    row_indices = np.r_[:600, :duplicate_count]
    model = REGRESSORS[name]().fit(X[row_indices], y[row_indices])
    summary = model.summary()
    assert summary["copied_rows"] == duplicate_count
    assert summary["error"]["rmse"] == pytest.approx(compute_rmse(model.predict(queries), y_true), rel=0.1)
    assert 0.86 < compute_coverage(model, queries, y_true) < 0.95
    assert compute_flag_rate(model, queries) < 0.05
    assert compute_rmse(model.predict(None), y[row_indices]) == pytest.approx(summary["error"]["rmse"], rel=0.05)


@pytest.mark.parametrize(
    "model", [mark_slow(NearkinClassifier()), KNeighborsClassifier("auto"), KNeighborsClassifier(1)]
)
def test_duplicated_random_labels_stay_unpredictable(model):
    rng = np.random.default_rng(0)
    row_indices = rng.integers(400, size=1000)  # a bootstrap sample
    summary = model.fit(rng.normal(size=(400, 4))[row_indices], rng.integers(2, size=400)[row_indices]).summary()
    assert summary["error"]["accuracy"] < 0.6
    assert "Nothing was learned" in summary["notes"][0]


def test_oversampled_class_is_scored_on_its_distinct_rows():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(1000, 3)), np.arange(1000) < 50
    row_indices = np.r_[:1000, np.repeat(np.arange(50), 18)]
    assert KNeighborsClassifier().fit(X[row_indices], y[row_indices]).summary()["error"]["auc"] < 0.65


def test_duplicates_of_categorical_rows_are_detected_by_their_targets():
    rng = np.random.default_rng(0)
    shop, y = rng.integers(200, size=600), rng.normal(size=600)
    X = pl.DataFrame({"shop": np.tile(shop, 2).astype(str)})
    assert KNeighborsRegressor(categorical="shop").fit(X, np.tile(y, 2)).summary()["copied_rows"] == 600


@pytest.mark.parametrize("noise", [0, 0.2])
@pytest.mark.parametrize(("column_count", "level_count"), [(1, 300), (3, 3), (6, 3), (8, 3), (12, 2)])
def test_rows_equal_by_chance_are_not_duplicates(column_count, level_count, noise):
    rng = np.random.default_rng(column_count)
    X = rng.integers(level_count, size=(2000, column_count))
    y = (X[:, :2].sum(axis=1) % 2 == 1) ^ (rng.random(2000) < noise)
    assert KNeighborsClassifier().fit(X, y).summary()["copied_rows"] == 0


@pytest.mark.parametrize("level_count", [10, 400])
def test_columns_determined_by_one_category_do_not_imply_duplicates(level_count):
    rng = np.random.default_rng(0)
    levels = rng.integers(level_count, size=2000)
    y = (levels % 2 == 1) ^ (rng.random(2000) < (0.2 if level_count > 10 else 0))
    assert KNeighborsClassifier().fit(rng.normal(size=(level_count, 6))[levels], y).summary()["copied_rows"] == 0


def test_added_duplicates_are_held_out_together():
    X, y = make_noisy_data(600, 0)
    model = KNeighborsRegressor(2).fit(X, y)
    original_rmse = model.summary()["error"]["rmse"]
    assert model.add(X[:100], y[:100]).summary()["copied_rows"] == 100
    assert model.summary()["error"]["rmse"] > 0.97 * original_rmse


def test_compare_and_cli_hold_duplicates_out_together(tmp_path):
    X, y = make_noisy_data(300, 0)
    table = pl.concat([pl.DataFrame(X).with_columns(y=y)] * 2)
    study = nearkin.compare(table, target="y", learned=False).to_dict()
    assert min(model["scores"]["rmse"]["value"] for model in study["models"]) > 0.45
    table.write_csv(tmp_path / "t.csv")
    assert "300 rows repeating another" in run_cli("fit", tmp_path / "t.csv", "--target", "y", "-k", 3).out
