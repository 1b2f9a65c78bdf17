"""Forecasts of simulated series, against their generating processes and the seasonal naive forecast."""

import numpy as np
import pandas as pd
import pytest
from series import fit_matrix, fit_series, fit_shops, get_matrices, make_shop_sales

TIMES = np.arange(72)


@pytest.mark.parametrize(
    "values",
    [
        5 + 2.0 * TIMES,
        10 - 3.0 * TIMES,
        np.full(72, 4.0),
        100 + 2 * TIMES + 20 * np.sin(TIMES * np.pi / 6),
        (100 + 2 * TIMES) * (1 + 0.3 * np.sin(TIMES * np.pi / 6)),
    ],
    ids=["rising", "falling", "constant", "additive", "multiplicative"],
)
def test_noiseless_series_are_continued_beyond_their_range(values):
    prediction, _, _ = get_matrices(fit_series(TIMES[:60], values[:60], horizon=12, season_length=12))
    assert prediction[0] == pytest.approx(values[60:], rel=0.01)


def test_a_falling_series_that_is_never_negative_stops_at_zero():
    prediction, lower, _ = get_matrices(fit_series(TIMES[:20], 102 - 5.0 * TIMES[:20], horizon=4))
    assert prediction[0] == pytest.approx([2, 0, 0, 0], abs=0.1)
    assert lower.min() == 0


def test_a_new_series_takes_the_season_of_the_others():
    sales = make_shop_sales(20, 54)
    is_future, is_new = sales["month"] >= "2022-01-01", sales["shop"] < "S005"
    prediction, _, _ = get_matrices(fit_shops(sales[~is_future & (~is_new | (sales["month"] >= "2021-10-01"))]))
    actual = sales["sales"].to_numpy().reshape(20, 54)[:5]
    naive_error = np.abs(actual[:, 47:48] / actual[:, 48:] - 1).mean()
    assert np.abs(prediction[:5] / actual[:, 48:] - 1).mean() < 0.4 * naive_error


def test_intermittent_sales_are_forecast_by_their_mean():
    rng = np.random.default_rng(0)
    rates = rng.uniform(0.1, 0.6, (60, 1))
    prediction, _, _ = get_matrices(fit_matrix(rng.poisson(rates, (60, 50)), 4))
    assert prediction.mean() == pytest.approx(rates.mean(), rel=0.15)


def test_a_closed_day_is_forecast_as_closed():
    days = pd.date_range("2021-01-04", periods=77, freq="D")
    means = 50.0 * (days.day_of_week < 6)
    prediction, _, _ = get_matrices(fit_series(days[:70], np.random.default_rng(0).poisson(means[:70]), horizon=7))
    assert prediction[0, 6] < 1
    assert prediction[0, :6] == pytest.approx(means[70:76], rel=0.2)


@pytest.mark.slow
def test_hourly_series_has_a_daily_and_a_weekly_season():
    hours = pd.date_range("2021-01-04", periods=168 * 6, freq="h")
    means = np.array((100 + 40 * np.sin(hours.hour * np.pi / 12)) * np.where(hours.day_of_week < 5, 1, 0.5))
    values = means * np.random.default_rng(0).lognormal(0, 0.1, len(means))
    prediction, _, _ = get_matrices(fit_series(hours[:-168], values[:-168], horizon=168))
    assert np.abs(prediction[0] - means[-168:]).mean() < 0.6 * np.abs(values[-336:-168] - means[-168:]).mean()


@pytest.mark.slow
def test_many_shops_beat_the_naive_forecast_with_a_true_error_and_coverage():
    sales = make_shop_sales(300, 66)
    model = fit_shops(sales[sales["month"] < "2023-01-01"])
    (prediction, lower, upper), history = get_matrices(model), sales["sales"].to_numpy().reshape(300, 66)
    actual = history[:, 60:]
    assert np.abs(prediction / actual - 1).mean() < 0.7 * np.abs(history[:, 48:54] / actual - 1).mean()
    assert ((lower <= actual) & (actual <= upper)).mean(axis=0) == pytest.approx([0.9] * 6, abs=0.05)
    assert model.summary()["mae"] == pytest.approx(np.abs(prediction - actual).mean(), rel=0.3)


@pytest.mark.slow
@pytest.mark.parametrize("length", [8, 40])
def test_intervals_of_single_series_cover(length):
    rng = np.random.default_rng(0)
    values = 100 + rng.normal(size=(120, length + 4)).cumsum(axis=1) + rng.normal(size=(120, length + 4))
    _, lower, upper = np.hstack([get_matrices(fit_matrix(row[None, :length], 4)) for row in values])
    assert 0.85 < ((lower <= values[:, length:]) & (values[:, length:] <= upper)).mean() < 0.97
