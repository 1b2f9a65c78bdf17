"""Predictions preserve the mean of skewed targets, and are robust to a few target outliers."""

import numpy as np
import polars as pl
import pytest
from command import run_cli
from marks import mark_slow
from models import compute_coverage, compute_rmse

import nearkin
from nearkin import KNeighborsRegressor, NearkinRegressor
from nearkin._core.target_outliers import describe_nominal_targets

SKEWED_DISTRIBUTIONS = {
    "mostly zero": lambda rng, x: np.exp(0.5 * x + rng.normal(size=len(x))) * (rng.random(len(x)) < 0.06),
    "log-normal": lambda rng, x: np.exp(0.5 * x + 1.5 * rng.normal(size=len(x))),
    "Pareto": lambda rng, x: np.exp(0.3 * x) * rng.pareto(1.8, len(x)),
    "rare losses": lambda rng, x: 0.3 * x - 40 * rng.exponential(size=len(x)) * (rng.random(len(x)) < 0.05),
}


def make_prices(row_count, seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(row_count, 3))
    return X, (200_000 * np.exp(0.3 * X[:, 0] + 0.1 * X[:, 1] + 0.1 * rng.normal(size=row_count))).round()


@pytest.mark.parametrize("estimator_type", [mark_slow(NearkinRegressor), KNeighborsRegressor])
@pytest.mark.parametrize("distribution", SKEWED_DISTRIBUTIONS)
def test_predictions_preserve_the_mean_of_skewed_targets(distribution, estimator_type):
    rng = np.random.default_rng(0)
    X, queries = rng.normal(size=(2, 3000, 4))
    y = SKEWED_DISTRIBUTIONS[distribution](rng, X[:, 0])
    model = estimator_type().fit(X, y)
    assert model.predict(queries).mean() == pytest.approx(y.mean(), rel=0.08)
    assert model.summary()["suspect_rows"] == []


@pytest.mark.parametrize("distribution", SKEWED_DISTRIBUTIONS)
def test_heavy_tail_is_rarely_reported_as_outliers(distribution):
    rng = np.random.default_rng(0)
    tables = ((X, SKEWED_DISTRIBUTIONS[distribution](rng, X[:, 0])) for X in rng.normal(size=(150, 500, 1)))
    assert sum(len(KNeighborsRegressor().fit(X, y).model_.target_outliers) > 0 for X, y in tables) <= 2


@pytest.mark.parametrize(
    "typos",
    [
        {7: 1000 * 210_000},
        mark_slow({7: 9_999_999}),
        mark_slow({7: 999_999}),
        mark_slow({7: -9_999_999}),
        mark_slow({3: 2e8, 7: 9_999_999, 90: 4e8}),
    ],
)
def test_target_outliers_are_reported_and_barely_affect_the_model(typos, tmp_path):
    (X, y), (queries, y_true) = make_prices(500, 0), make_prices(1000, 1)
    clean_rmse = compute_rmse(NearkinRegressor().fit(X, y).predict(queries), y_true)
    y[list(typos)] = list(typos.values())
    NearkinRegressor().fit(X, y).save(tmp_path / "model")
    model = nearkin.load(tmp_path / "model")
    summary = model.summary()
    assert summary["suspect_rows"] == list(typos)
    assert all(f"{row} (" in summary["notes"][0] for row in typos)
    assert compute_rmse(model.predict(queries), y_true) < 1.05 * clean_rmse
    assert summary["error"]["rmse"] < 1.15 * clean_rmse
    assert 0.85 < compute_coverage(model, queries, y_true) < 0.95
    assert model.predict(None)[7] == pytest.approx(make_prices(500, 0)[1][7], rel=0.4)
    assert not set(typos) & set(model.explain(X[7:8]).to_frame()["row"])
    assert model.remove(list(typos)).summary()["notes"] == []


@pytest.mark.parametrize("row_count", [30, mark_slow(50), mark_slow(100)])
def test_outlier_is_detected_in_small_tables(row_count):
    detected_count = 0
    for seed in range(40):
        X, y = make_prices(row_count, seed)
        y[7] *= 1000
        detected_count += KNeighborsRegressor().fit(X, y).summary()["suspect_rows"] == [7]
    assert detected_count >= 38


@pytest.mark.slow
def test_added_outlier_is_excluded_from_predictions():
    (X, y), (queries, y_true) = make_prices(500, 0), make_prices(1000, 1)
    model = NearkinRegressor().fit(X, y)
    clean_rmse = compute_rmse(model.predict(queries), y_true)
    assert model.add(X[:1] + 0.1, y[:1] * 1000).summary()["suspect_rows"] == [500]
    assert compute_rmse(model.add(X[1:3] + 0.1, y[1:3]).predict(queries), y_true) < 1.05 * clean_rmse


def test_classic_knn_tunes_without_an_outlier_but_predicts_with_it_and_flags_it():
    X, y = make_prices(500, 0)
    clean_model = KNeighborsRegressor("auto").fit(np.delete(X, 7, axis=0), np.delete(y, 7))
    y[7] *= 1000
    model, query = KNeighborsRegressor("auto").fit(X, y), X[7:8] + 0.001
    assert model.n_neighbors_ == clean_model.n_neighbors_
    assert model.predict(query) == pytest.approx(y[model.kneighbors(query)[1]].mean())
    assert "rests on row 7" in model.flags(query)[0][0]
    assert model.summary()["suspect_rows"] == [7]


def test_extreme_targets_explained_by_a_feature_are_not_outliers():
    X, y = make_prices(1000, 0)
    plan = np.where(np.arange(1000) < 6, "enterprise", "basic")
    table, y = pl.DataFrame(X).with_columns(plan=plan), np.where(plan == "enterprise", 200 * y, y)
    assert KNeighborsRegressor().fit(table, y).summary()["suspect_rows"] == []
    X, y = make_prices(1000, 0)
    X[0, 0], y[0] = 300, 200 * y[0]
    assert KNeighborsRegressor().fit(X, y).summary()["suspect_rows"] == []


def test_keep_extremes_disables_outlier_exclusion():
    X, y = make_prices(300, 0)
    y[7] *= 1000
    table = pl.DataFrame(X).with_columns(y=y).write_csv().encode()
    default_summary, keep_extremes_summary = (
        run_cli("fit", "-", "--target", "y", "--json", *options, stdin=table).json
        for options in ([], ["--keep-extremes"])
    )
    assert keep_extremes_summary["baseline_guess"] == pytest.approx(y.mean())
    assert default_summary["baseline_guess"] == pytest.approx(np.delete(y, 7).mean())


def make_claims(large_claims, seed=0, decimals=None):
    rng = np.random.default_rng(seed)
    X, y = rng.normal(size=(1000, 3)), rng.gamma(4, 250, 1000)
    y[: len(large_claims)] = large_claims
    return X, y if decimals is None else y.round(decimals)


@pytest.mark.parametrize(
    ("large_claims", "decimals"),
    [
        (np.random.default_rng(0).uniform(8e4, 25e4, 8), None),
        ([91_234.5, 130_500.1, 4e6], None),
        ([1_310_000.5, 2_100_000.25], None),
        ([100_000, 100_000], 0),
        ([500_000, 500_000], 0),
        ([1_000_000] * 6, 0),
        ([153_217.43], 2),
    ],
    ids=[
        "several",
        "spread out",
        "two",
        "two at a limit",
        "two at a high limit",
        "six at a limit",
        "one without surplus zeros",
    ],
)
def test_plausible_large_targets_are_not_outliers(large_claims, decimals):
    assert KNeighborsRegressor().fit(*make_claims(large_claims, decimals=decimals)).summary()["suspect_rows"] == []


@pytest.mark.slow
def test_large_targets_count_in_predictions_and_errors():
    (X, y), (queries, expected) = (make_claims(np.linspace(8e4, 25e4, 8), seed) for seed in (0, 1))
    model = NearkinRegressor().fit(X, y)
    assert model.predict(queries).mean() == pytest.approx(y.mean(), rel=0.15)
    assert model.summary()["error"]["rmse"] == pytest.approx(compute_rmse(model.predict(queries), expected), rel=0.15)
    evaluation = model.evaluate(queries, expected).to_dict()
    assert evaluation["set_aside"] is None


def test_outlier_is_detected_above_plausible_large_targets():
    X, y = make_claims([*np.linspace(8e4, 25e4, 5), 9_999_999])
    assert KNeighborsRegressor().fit(X, y).summary()["suspect_rows"] == [5]


@pytest.mark.parametrize("estimator_type", [KNeighborsRegressor, mark_slow(NearkinRegressor)])
def test_fit_warns_of_an_outlier(estimator_type):
    X, y = make_prices(200, 0)
    y[7] *= 1000
    with pytest.warns(nearkin.NearkinWarning, match="mistyped in row 7"):
        estimator_type().fit(X, y)


def test_add_warns_of_an_outlier():
    X, y = make_prices(200, 0)
    with pytest.warns(nearkin.NearkinWarning, match="mistyped in row 199"):
        NearkinRegressor().fit(X[:199], y[:199]).add(X[199:], 1000 * y[199:])


@pytest.mark.parametrize("nominal_prices", [[0] * 90, [1] * 30, [0, 1, 10, 100] * 3])
def test_nominal_prices_are_counted(nominal_prices):
    X, y = make_prices(300, 0)
    y[: len(nominal_prices)] = nominal_prices
    with pytest.warns(nearkin.NearkinWarning, match=f"in {len(nominal_prices)} of 300 rows"):
        KNeighborsRegressor().fit(X, y)


@pytest.mark.parametrize("distribution", SKEWED_DISTRIBUTIONS)
@pytest.mark.parametrize("scale", [1, 1e5])
def test_skewed_targets_are_not_nominal(distribution, scale):
    rng = np.random.default_rng(0)
    assert describe_nominal_targets("y", scale * SKEWED_DISTRIBUTIONS[distribution](rng, rng.normal(size=5000))) == []
