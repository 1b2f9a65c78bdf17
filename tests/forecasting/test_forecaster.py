"""`NearkinForecaster`: its invariants, its explanation and its file."""

import json
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from series import fit_matrix, fit_series, fit_shops, get_matrices, make_shop_sales
from sklearn.base import clone
from sklearn.exceptions import NotFittedError

import nearkin
from nearkin import NearkinError, NearkinForecaster
from nearkin._forecasting import backtest, fitting


@pytest.fixture(scope="module")
def sales():
    return make_shop_sales()


@pytest.fixture(scope="module")
def model(sales):
    return fit_shops(sales)


def assert_explanation_adds_up(model, table):
    """Check the explanation against `table`, whose columns are the series, the time and the value."""
    frame, forecast = model.explain().to_frame().to_pandas(), model.predict().to_pandas()
    keys = list(forecast.columns[:2])
    assert np.allclose(frame["value"] + frame.filter(like="adjustment_").sum(axis=1), frame["adjusted"])
    sums = frame.assign(total=frame["weight"] * frame["adjusted"]).groupby(keys)[["total", "weight"]].sum()
    assert np.allclose(sums["total"], forecast["prediction"], rtol=1e-9, atol=1e-9)
    assert np.allclose(sums["weight"], 1)
    assert (frame["weight"] > 0).all()
    values = {(str(key), time): value for key, time, value in table.itertuples(index=False)}
    assert frame["value"].tolist() == list(
        map(values.get, zip(frame["analogue_series"], frame["analogue_time"], strict=True))
    )


def test_forecast_has_a_row_for_each_series_and_future_month(model):
    forecast = model.predict()
    assert forecast.columns == ["shop", "month", "prediction", "lower", "upper"]
    assert forecast["shop"].to_list() == [f"S{index:03}" for index in range(12) for _ in range(6)]
    assert forecast["month"].cast(str).to_list() == [f"2022-0{month}-01" for month in range(1, 7)] * 12
    (prediction, lower, upper), (_, inner_lower, inner_upper) = get_matrices(model), get_matrices(model, 0.5)
    assert (np.diff([lower, inner_lower, prediction, inner_upper, upper], axis=0) > 0).all()


def test_explanation_adds_up_from_real_values(model, sales):
    assert_explanation_adds_up(model, sales)


def test_analogues_of_one_series_do_not_overlap(model):
    spans = model.explain().to_frame().group_by("shop", "analogue_series", "window_start", "window_end")
    spans = spans.agg(pl.col("analogue_time").max()).sort("window_end")
    pair_count = 0
    for _, group in spans.group_by("shop", "analogue_series"):
        assert (group["window_start"][1:] > group["window_end"][:-1]).all()
        assert (group["window_end"][1:] >= group["analogue_time"][:-1]).all()
        pair_count += len(group) - 1
    assert pair_count > 50


@pytest.mark.parametrize("seed", range(12))
def test_ragged_series_give_finite_forecasts_that_add_up(seed):
    """Short, new, ended, constant, sparse and negative series, with missing periods, in shuffled rows."""
    rng = np.random.default_rng(seed)
    parts = [pd.DataFrame({"key": 99, "time": np.arange(4), "value": [3.0, 1, 4, 1]})]
    for key in range(rng.integers(1, 8)):
        count = rng.choice([1, 2, 3, 8, 30])
        kinds = [np.zeros(count), np.full(count, 7.0), rng.poisson(0.4, count), rng.normal(size=count).cumsum()]
        values = [*kinds, np.linspace(9, 0, count), rng.lognormal(10, 3, count)][rng.integers(6)]
        part = pd.DataFrame({"key": key, "time": rng.integers(5) + np.arange(count), "value": values})
        parts.append(part[(rng.random(count) > 0.15) | (np.arange(count) < 3)])
    table = pd.concat(parts).sample(frac=1, random_state=seed)
    model = NearkinForecaster(int(rng.choice([1, 5, 40])), time="time", series="key", season_length=[1, 4][seed % 2])
    model.fit(table[["key", "time"]], table["value"])
    prediction, lower, upper = matrices = get_matrices(model)
    assert np.isfinite(matrices).all()
    assert (lower <= prediction).all()
    assert (prediction <= upper).all()
    assert (lower[table.groupby("key")["value"].min() >= 0] >= 0).all()
    assert_explanation_adds_up(model, table)
    json.dumps([model.summary(), model.explain().to_dict()], allow_nan=False)


def test_row_order_and_thread_count_do_not_change_the_forecast(model, sales, monkeypatch):
    assert fit_shops(sales.sample(frac=1, random_state=0), n_jobs=1).predict().equals(model.predict())
    monkeypatch.setattr(fitting, "BATCH_VALUES", 20)
    assert np.allclose(get_matrices(fit_shops(sales)), get_matrices(model), rtol=1e-5)


def test_forecast_scales_with_the_unit(model, sales):
    scaled = fit_shops(sales.assign(sales=sales["sales"] * 2.0**-40))
    assert np.allclose(np.multiply(get_matrices(scaled), 2.0**40), get_matrices(model), rtol=1e-9)


def test_an_empty_value_is_the_same_as_an_absent_row(sales):
    is_missing = (np.arange(len(sales)) % 17 == 3) | (sales["month"] == sales["month"].max())
    with_gaps = fit_shops(sales.assign(sales=sales["sales"].mask(is_missing))).predict()
    assert with_gaps.equals(fit_shops(sales[~is_missing]).predict())


def test_a_series_that_ends_early_learns_nothing_from_later_periods(sales):
    is_late = sales["month"] > "2020-12-01"
    table = sales[~(is_late & (sales["shop"] == "S000"))]
    changed = table.assign(sales=table["sales"] * np.where(is_late[table.index], 5, 1))
    forecast, changed_forecast = fit_shops(table).predict(), fit_shops(changed).predict()
    assert str(forecast["month"][0]) == "2021-01-01"
    assert forecast[:6].equals(changed_forecast[:6])
    assert not forecast[6:].equals(changed_forecast[6:])


def test_backtest_forecasts_learn_nothing_from_after_their_origins(sales, monkeypatch):
    forecast_fold, forecasts = backtest._forecast_fold, []

    def record_fold(known, cases, builder):
        result = forecast_fold(known, cases, builder)
        deviations = np.array(list(result.deviations.values())) * cases.windows.scales[:, None]
        is_early = cases.windows.origins <= (2021 - 1970) * 12  # January 2021
        forecasts[-1].append((cases.windows.baselines + deviations)[:, is_early])
        return result

    monkeypatch.setattr(backtest, "_forecast_fold", record_fold)
    noise = np.random.default_rng(1).uniform(0.1, 9, len(sales))
    for factors in (1, np.where(sales["month"] > "2021-01-01", noise, 1)):
        forecasts.append([])
        fit_shops(sales.assign(sales=sales["sales"] * factors))
    original, changed = (np.concatenate(folds, axis=1) for folds in forecasts)
    assert original.shape[1] > 100
    assert np.allclose(original, changed, rtol=1e-9)


def test_summary_has_the_seasonal_naive_error_by_horizon():
    """Every backtest case of a line with a season has the same naive error: the rise over whole seasons."""
    times = np.arange(60)
    summary = fit_series(times, 3.0 * times + 9 * (times % 4), horizon=6, season_length=4).summary()
    assert [step["naive_mae"] for step in summary["errors_by_horizon"]] == pytest.approx([12] * 4 + [24] * 2)
    assert summary["mae"] < 0.5
    assert summary["beats_naive"]


def test_summary_says_when_the_forecast_is_no_better():
    summary = fit_matrix(np.random.default_rng(0).normal(size=(30, 60)).cumsum(axis=1), 4).summary()
    assert not summary["beats_naive"]
    assert "no better" in summary["verdict"]


def test_several_series_columns_and_reserved_names():
    keys = {"lower": np.repeat([10, 2], 8), "item": np.tile(np.repeat(["b", "a"], 4), 2)}
    model = NearkinForecaster(1, time="t", series=list(keys)).fit(
        keys | {"t": [1, 2, 3, 4] * 4}, np.repeat([1, 2, 3, 4], 4)
    )
    assert model.predict().columns == ["lower_2", "item", "t", "prediction", "lower", "upper"]
    assert [(*row[:3], round(row[3])) for row in model.predict().rows()] == [
        (2, "a", 5, 4),
        (2, "b", 5, 3),
        (10, "a", 5, 2),
        (10, "b", 5, 1),
    ]
    assert model.explain((10, "a")).to_dict()["forecasts"][0]["series"] == "10 / a"


def test_saved_and_pickled_models_are_whole(model, sales, tmp_path):
    model.save(tmp_path / "shops.nearkin")
    for loaded in (nearkin.load(tmp_path / "shops.nearkin"), pickle.loads(pickle.dumps(model))):
        assert loaded.predict(0.8).equals(model.predict(0.8))
        assert loaded.explain().to_frame().equals(model.explain().to_frame())
        assert (loaded.summary(), loaded.get_params()) == (model.summary(), model.get_params())
    assert clone(loaded).fit(sales, sales["sales"]).predict().equals(model.predict())


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"horizon": 0}, "horizon= must"),
        ({"horizon": 2.5}, "horizon= must"),
        ({"horizon": 10**9}, "5,000"),
        ({"season_length": "12"}, "season_length= must"),
        ({"series": "shp"}, "Did you mean 'shop'"),
        ({"series": "month"}, "named twice"),
        ({"random_state": -1}, "random_state"),
    ],
)
def test_invalid_parameters_are_rejected(sales, parameters, message):
    with pytest.raises(NearkinError, match=message):
        NearkinForecaster(time="month", series="shop").set_params(**parameters).fit(sales, sales["sales"])


def test_invalid_calls_are_rejected(model):
    with pytest.raises(NotFittedError):
        NearkinForecaster().predict()
    with pytest.raises(NearkinError, match="coverage"):
        model.predict(90)
    with pytest.raises(NearkinError, match="no series 'S1'"):
        model.explain("S1")
    with pytest.raises(NearkinError, match="two times"):
        fit_series([2020], [1.0])
