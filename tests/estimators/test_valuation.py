"""A comparables valuation moves smoothly, uses distinct properties, and adjusts for the date."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from data import EXAMPLES

from nearkin import Filter, NearkinClassifier, NearkinRegressor


def split_sacramento():
    table = pd.read_csv(EXAMPLES / "sacramento.csv").sample(frac=1, random_state=0).reset_index(drop=True)
    prices = table.pop("price").to_numpy()
    return table[:699], prices[:699], table[699:], prices[699:]


@cache
def get_sacramento_model():
    return NearkinRegressor(comparables=5, location=("latitude", "longitude")).fit(*split_sacramento()[:2])


def make_sales(parcel_count, sales_per_parcel, seed=0):
    """Return (X, prices). A parcel's sales share a premium that no feature explains, and prices rise by 20 a day."""
    rng = np.random.default_rng(seed)
    parcels = np.repeat(np.arange(parcel_count), sales_per_parcel)
    sizes, ages, premiums = (
        values[parcels] for values in rng.uniform([800, 0, 0], [3000, 80, 40e3], (parcel_count, 3)).T
    )
    days = rng.integers(0, 700, len(parcels)).astype(float)
    table = pd.DataFrame(
        {"parcel": [f"P{seed}-{parcel}" for parcel in parcels], "sqft": sizes, "age": ages, "day": days}
    )
    return table, 50e3 + 80 * sizes - 300 * ages + premiums + 20 * days + rng.normal(0, 1000, len(parcels))


@cache
def get_resale_model():
    return NearkinRegressor(comparables=5, id="parcel", time="day").fit(*make_sales(90, 2))


@pytest.mark.slow
@pytest.mark.parametrize("empty_columns", [[], ["zip", "beds"]])
def test_one_more_square_foot_changes_no_valuation_by_one_percent(empty_columns):
    queries = split_sacramento()[2].assign(**dict.fromkeys(empty_columns))[: 30 if empty_columns else None]
    values = np.array(
        [get_sacramento_model().predict(queries.assign(sqft=queries["sqft"] + step)) for step in range(40)]
    )
    assert np.abs(values[1:] / values[:-1] - 1).max() < 0.01


@pytest.mark.slow
def test_sacramento_valuations_are_accurate_with_small_steady_adjustments():
    (table, prices, queries, true_prices), model = split_sacramento(), get_sacramento_model()
    full_model = NearkinRegressor(location=("latitude", "longitude")).fit(table, prices)
    error, full_error = (np.sqrt(np.mean((each.predict(queries) - true_prices) ** 2)) for each in (model, full_model))
    assert error < 1.05 * full_error
    frame = model.explain(queries).to_frame()
    assert (frame["gross_adjustment"] > 0.25 * frame["target"]).mean() < 0.07
    assert np.mean(model.predict(queries.assign(baths=queries["baths"] + 1)) < model.predict(queries)) < 0.2
    values = [
        model.explain(queries[:1], changes={"sqft": size}).queries[0].values[0] for size in range(1000, 2100, 100)
    ]
    rates = np.diff(values) / 100
    assert rates.min() > 0
    assert np.abs(np.diff(np.log(rates))).max() < 0.15


def test_comparables_are_distinct_properties_other_than_the_subject():
    (table, _), model = make_sales(90, 2), get_resale_model()
    for queries in None, table.assign(day=800.0):
        frame = model.explain(queries).to_frame().to_pandas()
        assert not frame.duplicated(["query", "id"]).any()
        assert (frame["id"].to_numpy() != table["parcel"].to_numpy()[frame["query"]]).all()
    assert (frame.groupby("query").size() == 5).all()
    assert frame.groupby("query")["row"].apply(set).tolist() == list(map(set, model.kneighbors(queries)[1]))
    weighted_means = (frame["weight"] * frame["adjusted"]).groupby(frame["query"]).sum()
    assert model.predict(queries) == pytest.approx(weighted_means.to_numpy())


def test_query_without_a_label_may_use_any_property():
    model, query = get_resale_model(), make_sales(90, 2)[0][:1].assign(day=800.0)
    own_interval = model.predict_interval(query)
    for unlabelled in query.drop(columns="parcel"), query.assign(parcel=""):
        assert "P0-0" in model.explain(unlabelled).to_frame()["id"]
        assert (model.predict_interval(unlabelled) != own_interval).all()  # The cached prediction is not reused.


def test_query_without_a_date_is_valued_as_of_the_latest_sale():
    (table, _), model, queries = make_sales(90, 2), get_resale_model(), make_sales(5, 1, seed=1)[0]
    expected = model.predict(queries.assign(day=table["day"].max()))
    assert model.predict(queries.assign(day=np.nan)) == pytest.approx(expected)


def test_chosen_comparables_all_count():
    query = make_sales(1, 1, seed=1)[0].assign(day=800.0)
    frame = get_resale_model().explain(query, among=Filter(only=[0, 1, 20, 40])).to_frame()
    assert sorted(frame["id"]) == ["P0-0", "P0-10", "P0-20"]
    assert frame["weight"].min() > 0.05


def test_weight_fades_before_a_comparable_is_replaced():
    """Replacements include those of a sale by another sale of the same property."""
    model, query = get_resale_model(), make_sales(1, 1, seed=1)[0].assign(day=800.0)

    def get_weights(sizes):
        frame = model.explain(query.loc[[0] * len(sizes)].assign(sqft=sizes)).to_frame().to_pandas()
        return frame.pivot_table("weight", "query", "row", fill_value=0).to_numpy()

    def find_rows(sizes):
        return np.sort(model.kneighbors(query.loc[[0] * len(sizes)].assign(sqft=sizes))[1], axis=1)

    lows = np.arange(1000.0, 2800, 60)
    highs, low_rows = lows + 60, find_rows(lows)
    for _ in range(14):  # Bisect to the first replacement in each interval.
        is_same = (find_rows(middles := (lows + highs) / 2) == low_rows).all(axis=1)
        lows, highs = np.where(is_same, middles, lows), np.where(is_same, highs, middles)
    assert (find_rows(highs) != low_rows).any(axis=1).sum() > 20
    before, after = np.split(get_weights(np.r_[lows, highs]), 2)
    assert np.abs(after - before).max() < 0.02


@pytest.mark.slow
@pytest.mark.parametrize("adjust", [True, ["sqft"]])
def test_date_is_adjusted_even_if_it_has_no_effect(adjust):
    table, prices = make_sales(150, 1)
    model = NearkinRegressor(comparables=5, time="day", id="parcel", adjust=adjust).fit(
        table, prices - 20 * table["day"]
    )
    (query,) = model.explain(table[:1].assign(day=720.0)).to_dict()["queries"]
    assert "day" in [line["name"] for line in query["grid"] if line["adjustments"] is not None]


@pytest.mark.slow
def test_reported_error_is_that_for_a_property_without_its_own_sales():
    model = NearkinRegressor(comparables=5, id="parcel").fit(*make_sales(200, 2))
    queries, prices = make_sales(600, 1, seed=1)
    error = np.sqrt(np.mean((model.predict(queries) - prices) ** 2))
    assert model.summary()["error"]["rmse"] == pytest.approx(error, rel=0.15)


@pytest.mark.slow
def test_one_comparable_is_the_nearest_row():
    table, prices = make_sales(100, 1)
    model, queries = NearkinRegressor(comparables=1, id="parcel").fit(table, prices), make_sales(30, 1, seed=1)[0]
    frame = model.explain(queries).to_frame()
    assert frame["weight"].to_list() == [1] * 30
    assert frame["row"].to_list() == model.kneighbors(queries, 2)[1][:, 0].tolist()


@pytest.mark.slow
def test_valuation_has_no_step_at_a_repeated_row():
    table, prices = make_sales(120, 3)
    table, prices = table[["sqft", "age"]], prices - 20 * table["day"].to_numpy()
    model, queries = NearkinRegressor(comparables=5).fit(table, prices), table[::3]
    assert np.abs(model.predict(queries) - prices[::3]).mean() < 2000  # The matches have extra weight.
    assert model.predict(queries.assign(sqft=queries["sqft"] + 0.001)) == pytest.approx(
        model.predict(queries), rel=1e-3
    )


@pytest.mark.slow
@pytest.mark.parametrize(("signal", "max_ratio"), [(0, 1.01), (1, 0.95)])
def test_log_loss_is_no_worse_than_the_baseline(signal, max_ratio):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(4000, 3))
    y = (signal * X + rng.gumbel(size=X.shape)).argmax(axis=1)
    model = NearkinClassifier(comparables=5).fit(X[:1000], y[:1000])
    probabilities = model.predict_proba(X[1000:])
    assert -np.log(probabilities[np.arange(3000), y[1000:]]).mean() < max_ratio * np.log(3)
    frame = model.explain(X[1000:1020]).to_frame().to_pandas()
    weighted_means = (frame["weight"] * frame["adjusted_0"]).groupby(frame["query"]).sum()
    assert weighted_means.to_numpy() == pytest.approx(probabilities[:20, 0])
