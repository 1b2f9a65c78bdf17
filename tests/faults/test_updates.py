"""An updated model predicts about as well as a refitted one, and its error estimate stays accurate."""

import zipfile
from functools import partial

import numpy as np
import polars as pl
import pytest
from command import run_cli
from marks import mark_slow
from models import compute_coverage, compute_flag_rate, compute_rmse

import nearkin
from nearkin import KNeighborsClassifier, KNeighborsRegressor, NearkinClassifier, NearkinRegressor

make_tuned_regressor = partial(KNeighborsRegressor, "auto", scale="standard")


def make_city_data(row_count, seed, city_names="abcde", noise=0.3, shift=0.0):
    rng = np.random.default_rng(seed)
    city, x = rng.choice(list(city_names), row_count), rng.normal(size=row_count)
    effects = dict(zip("abcdez", [0, 2, -2, 1, -1, 12], strict=True))
    y = np.array([effects[name] for name in city]) + x + shift + noise * rng.normal(size=row_count)
    return pl.DataFrame({"city": city, "x": x}), y


@pytest.mark.slow
@pytest.mark.parametrize("row_count", [2, 40])
def test_added_category_is_learned(row_count):
    model, (queries, y_true) = NearkinRegressor().fit(*make_city_data(1000, 0)), make_city_data(300, 2, "z")
    assert compute_rmse(model.add(*make_city_data(row_count, 1, "z")).predict(queries), y_true) < (
        0.5 if row_count > 2 else 3
    )


def test_unlearned_category_is_flagged_and_gets_a_wide_interval():
    model, (queries, _) = NearkinRegressor().fit(*make_city_data(1000, 0)), make_city_data(5, 2, "z")
    model.add(*make_city_data(3, 1, "z"), refit=False)
    assert all("not been learned" in " ".join(flags) for flags in model.flags(queries))
    assert (
        np.diff(model.predict_interval(queries)).min()
        > 3 * np.diff(model.predict_interval(make_city_data(5, 3)[0])).max()
    )


@pytest.mark.parametrize("model", [mark_slow(NearkinClassifier(class_weight="balanced")), KNeighborsClassifier("auto")])
def test_added_class_is_learned(model):
    rng = np.random.default_rng(0)
    y = rng.integers(3, size=900)
    X, is_initial = rng.normal(size=(900, 3)) + 4 * np.eye(3)[y], (np.arange(900) < 600) & (y > 0)
    added_indices = np.flatnonzero(y == 0)[:30]
    model.fit(X[is_initial], y[is_initial]).add(X[added_indices], y[added_indices])
    assert np.mean(model.predict(X[600:][y[600:] == 0]) == 0) > 0.9


@pytest.mark.parametrize("change", [{"noise": 1.0}, {"shift": 2.0}])
@pytest.mark.parametrize("make_estimator", [mark_slow(NearkinRegressor), make_tuned_regressor])
def test_error_estimate_tracks_drift_in_added_rows(make_estimator, change):
    old, new = make_city_data(600, 0), make_city_data(600, 1, **change)
    model = make_estimator().fit(*old)
    for start in range(0, 600, 20):
        model.add(new[0][start : start + 20], new[1][start : start + 20])
    refitted = make_estimator().fit(pl.concat([old[0], new[0]]), np.r_[old[1], new[1]])
    assert model.summary()["error"]["rmse"] == pytest.approx(refitted.summary()["error"]["rmse"], rel=0.1)
    queries, y_true = make_city_data(500, 2, **change)
    assert compute_rmse(model.predict(queries), y_true) < 1.2 * compute_rmse(refitted.predict(queries), y_true)


@pytest.mark.parametrize("make_estimator", [mark_slow(NearkinRegressor), make_tuned_regressor])
def test_in_distribution_rows_are_added_without_a_refit(make_estimator):
    model = make_estimator().fit(*make_city_data(2000, 0))
    predictor = model.model_.predictor
    for seed in range(1, 21):
        model.add(*make_city_data(10, seed))
    assert model.model_.predictor is predictor


def test_cli_prints_the_refit_reason(tmp_path):
    for name, (X, y) in {"old": make_city_data(500, 0), "new": make_city_data(20, 1, "z")}.items():
        X.with_columns(y=y).write_csv(tmp_path / f"{name}.csv")
    run_cli("fit", tmp_path / "old.csv", "--target", "y", "-o", tmp_path / "model")
    arguments = "update", tmp_path / "model", "--add", tmp_path / "new.csv", "-o", tmp_path / "more"
    assert "fitted again, because a new category matters" in run_cli(*arguments).out
    assert run_cli(*arguments, "--no-refit", "--json").json["added"]["refitted_because"] is None


@pytest.mark.parametrize(
    "make_estimator", [NearkinRegressor, make_tuned_regressor, mark_slow(NearkinClassifier), KNeighborsClassifier]
)
def test_model_file_retains_nothing_of_a_removed_row(make_estimator, tmp_path):
    """Two tables that differ in one row give the same file once it is removed."""
    contents, is_classifier = [], make_estimator in (NearkinClassifier, KNeighborsClassifier)
    for x, target in (0.5, 4.25), (2.5, 5.75):
        X, y = make_city_data(200, 0)
        X = X.with_columns(
            grade=pl.Series(["secret"] + ["low", "high"] * 99 + ["low"], dtype=pl.Enum(["low", "high", "secret"]))
        )
        X[0, "x"], y[0] = x, target
        labels = np.r_[["hidden"], np.where(y[1:] > 0, "up", "down")]
        model = (
            make_estimator(class_weight={"hidden": target, "up": 2, "down": 1}).fit(X, labels)
            if is_classifier
            else make_estimator().fit(X, y)
        )
        model.remove([0]).save(tmp_path / "model")
        with zipfile.ZipFile(tmp_path / "model") as archive:
            contents.append([archive.read(name) for name in archive.namelist()])
    assert contents[0] == contents[1]
    assert b"secret" not in contents[0][0]
    assert b"hidden" not in contents[0][0]


@pytest.mark.parametrize("added_count", [1, 400])
@pytest.mark.parametrize("model", [KNeighborsClassifier(), mark_slow(NearkinClassifier())])
def test_condensed_classifier_reports_an_accurate_error(model, added_count, tmp_path):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(5000, 3))
    y = X[:, 0] + np.sin(2 * X[:, 1]) + 0.3 * rng.normal(size=5000) > 0
    model.fit(X[:1200], y[:1200]).condense().save(tmp_path / "model")
    condensed = nearkin.load(tmp_path / "model")
    assert compute_flag_rate(condensed, X[2000:]) < 0.05
    condensed.add(X[1200 : 1200 + added_count], y[1200 : 1200 + added_count])
    assert condensed.summary()["error"]["accuracy"] == pytest.approx(condensed.score(X[2000:], y[2000:]), abs=0.05)


@pytest.mark.parametrize("make_estimator", [mark_slow(NearkinRegressor), make_tuned_regressor])
def test_condensed_regressor_with_duplicates_flags_few_rows_and_covers(make_estimator):
    (X, y), (queries, y_true) = make_city_data(600, 0), make_city_data(2000, 1)
    condensed = make_estimator().fit(pl.concat([X, X]), np.r_[y, y]).condense(tolerance=0.1)
    assert compute_flag_rate(condensed, queries) < 0.05
    assert 0.85 < compute_coverage(condensed, queries, y_true) < 0.96
