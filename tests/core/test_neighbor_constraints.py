"""The constraints that `time` and `group` put on neighbors."""

from datetime import date

import numpy as np
import polars as pl
import pytest
from data import get_shared_path
from marks import mark_learned_slow
from models import CLASSIFIERS, ESTIMATORS, REGRESSORS, fit_named_estimator, make_mixed_table, predict_outputs

from nearkin import KNeighborsRegressor, NearkinError


@pytest.mark.parametrize("algorithm", ["auto", "kd_tree", "brute"])
def test_time_and_group_neighbors_match_brute_force(algorithm):
    sales = pl.read_csv(get_shared_path("tables/king_county.csv.gz"), infer_schema_length=None)
    columns = ["date", "sqft_living", "lat", "long"]
    model = KNeighborsRegressor(scale="standard", time="date", group="id", algorithm=algorithm)
    distances, neighbor_ids = model.fit(sales.select("id", *columns), sales["price"]).kneighbors()
    days = sales["date"].cast(str).str.replace_all("-", "").str.slice(0, 8).str.to_date("%Y%m%d").to_physical()
    X, house_ids = sales.with_columns(date=days).select(columns).to_numpy(), sales["id"].to_numpy()
    assert ((X[neighbor_ids, 0] < X[:, :1]) & (house_ids[neighbor_ids] != house_ids[:, None]))[neighbor_ids >= 0].all()
    resold, earliest = np.flatnonzero(sales["id"].is_duplicated()), np.argsort(X[:, 0])[:100]
    for row_index in [*resold[:100], *earliest, *range(0, len(X), 400)]:
        expected_distances = np.linalg.norm((X - X[row_index]) / X.std(axis=0), axis=1)
        expected_distances[(X[:, 0] >= X[row_index, 0]) | (house_ids == house_ids[row_index])] = np.inf
        assert distances[row_index] == pytest.approx(np.sort(expected_distances)[:5])


@pytest.mark.parametrize("name", mark_learned_slow(ESTIMATORS, keep="learned regressor"))
def test_only_earlier_rows_are_neighbors_and_none_gives_nan(name):
    table, targets, labels = make_mixed_table(300)
    model = fit_named_estimator(name, table, targets, labels, time="sold")
    queries = table.drop_nulls("sold").sort("sold")[[40, 0, 3, 200]]
    frame = model.explain(queries).to_frame()
    assert (table["sold"][frame["row"]] < queries["sold"][frame["query"]]).all()
    assert frame["query"].unique().to_list() == [0, 2, 3]
    assert np.isnan(predict_outputs(model, queries)).any(axis=1).tolist() == [False, True, False, False]
    assert model.flags(queries)[1][0].startswith("no earlier rows to predict from (sold is 2020-01-0")
    assert "There is no prediction" in str(model.explain(queries[1]))
    undated_outputs = predict_outputs(model, queries.with_columns(sold=pl.lit(None, pl.Date)))
    assert (np.isnan(undated_outputs) != name.startswith("comparables")).all()  # Comparables use the latest time.
    assert not any("sold" in flag for flag in model.flags(queries.with_columns(sold=date(2021, 2, 10)))[0])
    if name in CLASSIFIERS:
        with pytest.raises(NearkinError, match="earlier than row 1,"):
            model.predict(queries)
    else:
        assert np.isnan(model.predict_interval(queries)[1]).all()


@pytest.mark.parametrize("name", mark_learned_slow(REGRESSORS))
def test_group_prevents_leakage_within_an_entity(name):
    rng = np.random.default_rng(0)
    entity = np.repeat(np.arange(150), 8)
    X = rng.normal(size=(150, 3))[entity] + rng.normal(0, 0.001, (1200, 3))  # near-duplicates within each entity
    table, y = pl.DataFrame(X).with_columns(house=entity), rng.normal(size=150)[entity]
    ungrouped_summary = REGRESSORS[name]().fit(table.drop("house"), y).summary()
    grouped_model = REGRESSORS[name](group="house").fit(table, y)
    assert ungrouped_summary["error"]["rmse"] < 0.5 * ungrouped_summary["baseline"]["rmse"]
    # With k below the group size, the prediction is one other entity's noise, which is worse than the mean.
    max_error_ratio = {"classic regressor": 1.6, "comparables regressor": 1.25}.get(name, 1.1)
    assert (
        0.97 < grouped_model.summary()["error"]["rmse"] / grouped_model.summary()["baseline"]["rmse"] < max_error_ratio
    )
    assert "Nothing was learned" in " ".join(grouped_model.summary()["notes"])
    assert np.diff(grouped_model.predict_interval(table)).mean() > 2.5
    assert 0 in grouped_model.explain(table[0]).to_frame()["row"]  # `group` does not constrain new queries.


@pytest.mark.parametrize("name", mark_learned_slow(REGRESSORS))
def test_time_prevents_look_ahead_in_the_error_estimate(name):
    walk = np.random.default_rng(0).normal(size=600).cumsum()
    table = pl.DataFrame({"day": np.arange(600) * 1.5})
    unconstrained_rmse, forecast_rmse = (
        REGRESSORS[name](time=time).fit(table, walk).summary()["error"]["rmse"] for time in (None, "day")
    )
    assert unconstrained_rmse < 0.85 < 0.95 < forecast_rmse
