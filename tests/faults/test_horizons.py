"""With `time`, the error estimate and the intervals apply to multi-step forecasts, not only one step ahead."""

from datetime import datetime, timedelta
from functools import partial

import numpy as np
import polars as pl
import pytest
from command import run_cli
from models import compute_coverage, compute_flag_rate, compute_rmse
from sklearn.metrics import roc_auc_score

from nearkin import KNeighborsRegressor, NearkinClassifier, NearkinRegressor
from nearkin._store.forecast_origins import assign_forecast_origins, find_forecast_origins


def make_demand(day_count=70):
    """Return hourly demand with a daily cycle that is weaker at weekends, and autocorrelated noise."""
    rng, hours = np.random.default_rng(0), np.arange(24 * day_count)
    noise = np.convolve(rng.normal(size=len(hours) + 23), np.ones(24) / 24**0.5, "valid")
    demand = 50 + np.where(hours // 24 % 7 < 5, 10, 3) * (1 + np.sin(hours * np.pi / 12)) + noise
    return pl.DataFrame({"time": [datetime(2024, 1, 1) + timedelta(hours=int(hour)) for hour in hours]}), demand


@pytest.mark.parametrize(
    "estimator", [NearkinRegressor, partial(KNeighborsRegressor, "auto")], ids=["learned", "tuned"]
)
def test_reported_error_and_intervals_apply_to_multi_day_forecasts(estimator):
    table, demand = make_demand()
    model = estimator(time="time").fit(table[:-240], demand[:-240])
    summary, error = model.summary(), compute_rmse(model.predict(table[-240:]), demand[-240:])
    assert 0.7 < summary["error"]["rmse"] / error < 1.6  # Ten days contain about ten independent errors.
    assert model.evaluate().to_dict()["scores"]["rmse"]["value"] > 0.7 * error
    assert compute_coverage(model, table[-240:], demand[-240:]) > 0.8
    assert (summary["horizon"], summary["horizon_unit"]) == (pytest.approx(10), "days")
    assert sum(band["rows"] for band in summary["error_by_horizon"]) == summary["error_rows"]
    if estimator is NearkinRegressor:
        assert error < compute_rmse(demand[-240 - 168 : -168], demand[-240:])  # the same hour of the week before


def test_ranking_is_scored_within_periods():
    rng = np.random.default_rng(0)
    months, risk = np.repeat(np.arange(12), 200), rng.normal(size=2400)
    log_odds = np.where(months % 2, 0, -3.5) + 0.8 * risk
    X, y = np.column_stack([months, risk]), rng.random(2400) < 1 / (1 + np.exp(-log_odds))
    model = NearkinClassifier(time=0).fit(X[:2200], y[:2200])
    expected = roc_auc_score(y[2200:], model.predict_proba(X[2200:])[:, 1])
    assert model.summary()["error"]["auc"] == pytest.approx(expected, abs=0.08)
    assert model.evaluate().to_dict()["scores"]["auc"]["value"] == pytest.approx(expected, abs=0.08)
    assert model.summary()["notes"] == []


@pytest.mark.slow
def test_drifting_base_rate_does_not_inflate_auc():
    rng = np.random.default_rng(0)
    months = np.repeat(np.arange(12), 200)
    X, y = np.column_stack([months, rng.normal(size=2400)]), rng.random(2400) < (months + 1) / 14
    assert NearkinClassifier(time=0).fit(X, y).summary()["error"]["auc"] == pytest.approx(0.5, abs=0.06)


def test_only_a_distant_future_time_is_flagged():
    rng = np.random.default_rng(0)
    days, size = np.sort(rng.uniform(0, 4000, 800)), rng.random(800)
    table = pl.DataFrame({"day": days, "year": days // 365, "size": size})
    model = NearkinRegressor(time="day").fit(table[:560], size[:560] + 0.1 * rng.normal(size=560))
    assert compute_flag_rate(model, table[560:]) < 0.1
    flag = model.flags({"day": [9000], "year": [7], "size": [0.5]})[0][0]
    assert "day = 9000 is outside" in flag.replace("9,000", "9000")
    assert "size = 1.5 is outside" in model.flags({"day": [3000], "year": [8], "size": [1.5]})[0][0]


@pytest.mark.parametrize("seed", range(20))
def test_forecast_origin_is_a_stored_time_before_its_rows(seed):
    rng = np.random.default_rng(seed)
    times = rng.integers(rng.integers(1, 30), size=rng.integers(1, 60)).astype(float)
    origins = find_forecast_origins(times)
    assert np.isin(origins, times[times < times.max()]).all()
    assert bool(len(origins)) == (np.ptp(times) > 0)
    expected = [max(origins[origins < time], default=np.nan) for time in times]
    np.testing.assert_array_equal(assign_forecast_origins(times, origins), expected)


def test_cli_prints_the_validated_horizon(tmp_path):
    table, demand = make_demand(60)
    table.with_columns(demand=demand).write_csv(tmp_path / "demand.csv")
    assert (
        "to 10 days ahead"
        in run_cli("fit", tmp_path / "demand.csv", "--target", "demand", "--time", "time", "-k", 3).out
    )
