"""Simulated time series for the forecasting tests."""

import numpy as np
import pandas as pd

from nearkin import NearkinForecaster


def make_shop_sales(shop_count=12, month_count=48, seed=0):
    """Return monthly sales with a shared season, and each shop's own size, growth and drift."""
    rng, months = np.random.default_rng(seed), np.arange(month_count)
    logs = rng.normal(5, 1, (shop_count, 1)) + rng.normal(0.003, 0.003, (shop_count, 1)) * months
    logs += rng.normal(0, 0.02, logs.shape).cumsum(axis=1) + rng.normal(0, 0.05, logs.shape)
    return pd.DataFrame(
        {
            "shop": np.repeat([f"S{index:03}" for index in range(shop_count)], month_count),
            "month": np.tile(pd.date_range("2018-01-01", periods=month_count, freq="MS"), shop_count),
            "sales": (np.exp(logs) * (1 + 0.4 * np.sin(months * np.pi / 6))).ravel(),
        }
    )


def fit_shops(sales, horizon=6, **parameters):
    model = NearkinForecaster(horizon, time="month", series="shop", **parameters)
    return model.fit(sales[["shop", "month"]], sales["sales"])


def fit_series(times, values, horizon=3, **parameters):
    return NearkinForecaster(horizon, time="time", **parameters).fit(pd.DataFrame({"time": times}), values)


def fit_matrix(values, horizon, **parameters):
    """Fit one series for each row of `values`, at the times 0, 1, 2 and so on."""
    series_indices, times = np.indices(values.shape).reshape(2, -1)
    model = NearkinForecaster(horizon, time="time", series="series", **parameters)
    return model.fit({"series": series_indices, "time": times}, values.ravel())


def get_matrices(model, coverage=0.9):
    """Return the predictions and the lower and upper bounds, each of shape (n_series, horizon)."""
    forecast = model.predict(coverage)
    return [forecast[name].to_numpy().reshape(-1, model.horizon) for name in ("prediction", "lower", "upper")]
