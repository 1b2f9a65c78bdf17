"""High-cardinality categories are learned at any table size, and a steady trend over time is extrapolated."""

import numpy as np
import polars as pl
import pytest
from marks import mark_slow
from models import compute_coverage, compute_rmse

from nearkin import KNeighborsRegressor, NearkinRegressor
from nearkin._core.backtest import LevelSeries
from nearkin._methods.learned import training_sample


@pytest.mark.slow
@pytest.mark.parametrize("max_sample_rows", [50_000, 5000], ids=["all rows sampled", "more rows than the sample"])
def test_effects_of_thousands_of_levels_are_learned(max_sample_rows, monkeypatch):
    monkeypatch.setattr(training_sample, "MAX_SAMPLE_ROWS", max_sample_rows)
    rng = np.random.default_rng(0)
    shop, x = rng.integers(4500, size=25_000), rng.normal(size=25_000)
    y = 2 * rng.normal(size=4500)[shop] + x + 0.3 * rng.normal(size=25_000)
    X = pl.DataFrame({"shop": [f"s{level}" for level in shop], "x": x})
    model = NearkinRegressor().fit(X[:23_000], y[:23_000])
    assert compute_rmse(model.predict(X[23_000:]), y[23_000:]) < 0.45
    assert compute_rmse(model.predict(None), y[:23_000]) > 0.3


def make_sales(rng, months, price_index):
    row_count = 40 * (months[1] - months[0])
    month, size = np.sort(rng.uniform(*months, row_count)), rng.lognormal(0, 0.3, row_count)
    return pl.DataFrame({"month": month, "size": size}), price_index(month) * size * rng.lognormal(0, 0.05, len(size))


@pytest.mark.parametrize("rate", [0.01, mark_slow(-0.01)])
def test_constant_growth_rate_is_extrapolated(rate):
    rng = np.random.default_rng(0)
    (X, y), (queries, y_true) = (
        make_sales(rng, months, lambda month: 200 * (1 + rate) ** month) for months in ((0, 36), (47, 49))
    )
    model = NearkinRegressor(time="month").fit(X, y)
    assert np.mean(model.predict(queries) / y_true) == pytest.approx(1, abs=0.03)
    assert compute_coverage(model, queries, y_true) > 0.8
    assert model.summary()["notes"] == []
    frame = model.explain(queries[:1]).to_frame()
    assert (frame["weight"] * frame["adjusted"]).sum() == pytest.approx(model.predict(queries[:1])[0])
    assert np.sign((frame["weight"] * frame["adjustment_month"]).sum()) == np.sign(rate)


@pytest.mark.parametrize("estimator_type", [NearkinRegressor, KNeighborsRegressor])
def test_intervals_widen_with_the_horizon_and_time_is_not_reported_as_leakage(estimator_type):
    X = pl.DataFrame({"day": np.arange(200.0), "other": np.arange(200) % 3})
    model = estimator_type(time="day").fit(X, 5 + 0.5 * np.arange(200) + np.random.default_rng(0).normal(size=200))
    queries = pl.DataFrame({"day": [201, 230, 300, 1000], "other": 1})
    assert (np.diff(np.diff(model.predict_interval(queries))[:, 0]) > 0).all()
    assert compute_coverage(model, queries, 5 + 0.5 * queries["day"].to_numpy()) == 1
    assert model.summary()["notes"] == []


def test_extrapolation_is_limited_to_the_training_time_span():
    X = np.arange(100.0)[:, None]
    model = NearkinRegressor(time=0).fit(X, 2 * X[:, 0] + np.random.default_rng(0).normal(size=100))
    assert model.predict([[150], [198], [5000]]) == pytest.approx([300, 396, 396], rel=0.03)


@pytest.mark.slow
def test_ended_trend_is_not_extrapolated():
    X = np.arange(150.0)[:, None]
    y = np.minimum(X[:, 0], 90) + np.random.default_rng(0).normal(size=150)
    assert NearkinRegressor(time=0).fit(X, y).predict([[200]]) == pytest.approx(90, abs=3)


@pytest.mark.slow
def test_random_walks_are_rarely_extrapolated_and_are_covered():
    times, horizons, is_extrapolated, is_covered = np.arange(120.0), np.arange(1.0, 41), [], []
    for walk in np.random.default_rng(0).normal(size=(300, 160)).cumsum(axis=1):
        backtest = LevelSeries.from_observations(
            times, walk[:120], np.ones(120), None, is_multiplicative=False
        ).run_backtest(allow_extrapolation=True)
        errors = walk[120:] - walk[119] - backtest.slope * np.minimum(horizons, backtest.extrapolation_horizon)
        is_extrapolated.append(backtest.slope != 0)
        is_covered.append(np.abs(errors) < 1.645 * np.hypot(1, backtest.errors.interpolate_errors(horizons, horizons)))
    assert np.mean(is_extrapolated) < 0.1
    assert np.mean(is_covered) > 0.85
