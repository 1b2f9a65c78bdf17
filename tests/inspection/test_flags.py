"""Flags on queries that are outside the training distribution."""

import numpy as np
import polars as pl
import pytest
from data import EXAMPLES
from marks import mark_learned_slow
from models import ESTIMATORS, REGRESSORS, get_fitted_model, make_mixed_table

from nearkin import KNeighborsRegressor


@pytest.mark.parametrize("name", ESTIMATORS)
def test_in_distribution_rows_are_rarely_flagged(name):
    assert np.mean([bool(flags) for flags in get_fitted_model(name).flags(make_mixed_table(500, 1)[0])]) < 0.06


@pytest.mark.parametrize("name", mark_learned_slow(REGRESSORS))
def test_distant_location_and_unseen_category_are_flagged(name):
    homes = pl.read_csv(EXAMPLES / "sacramento.csv")
    model = REGRESSORS[name](location=("latitude", "longitude")).fit(homes.drop("price"), homes["price"])
    (miami_flags,) = model.flags(homes[:1].with_columns(latitude=25.76, longitude=-80.19))
    assert miami_flags[0].startswith("latitude = 25.76 is outside the training range (38.24")
    assert miami_flags[1].startswith("longitude = -80.19 is outside the training range (-121.5")
    assert any("unusually far" in flag and "latitude, longitude = 25.76, -80.19" in flag for flag in miami_flags)
    assert any("cannot leave the range" in flag for flag in miami_flags) == isinstance(model, KNeighborsRegressor)
    assert model.flags(homes[:2].with_columns(zip=pl.Series(["z33101", "z95823"]), sqft=pl.col("sqft") + 1)) == [
        ["zip = 'z33101' is a category not seen in training"],
        [],
    ]


def test_longitude_range_may_span_the_antimeridian():
    query = make_mixed_table(3, missing_fraction=0)[0].with_columns(lon=pl.Series([179.9, -179.9, 170]))
    flags = get_fitted_model("classic regressor").flags(query)
    assert [any(flag.startswith("lon = ") for flag in query_flags) for query_flags in flags] == [False, False, True]


def test_distant_query_within_every_column_range_is_flagged():
    x = np.linspace(0, 100, 200)
    model = KNeighborsRegressor().fit(np.c_[x, x], x)
    ((flag,), inlier_flags) = model.flags([[90, 10], [50, 50]])
    assert flag.startswith("unusually far from every training row")
    assert inlier_flags == []


def test_mostly_missing_row_is_flagged():
    X = np.random.default_rng(0).normal(size=(100, 3))
    flags = KNeighborsRegressor().fit(X, X[:, 0]).flags([[np.nan, 0, np.nan]])[0]
    assert "mostly missing: 2 of 3 columns have no value (x0, x2)" in flags


def test_category_seen_only_without_a_target_is_unseen():
    table = pl.DataFrame({"kind": list("aabbcc"), "size": [1.5, 2, 1.5, 2, 1.5, 2]})
    model = KNeighborsRegressor(1).fit(table, [1, 2, np.nan, np.nan, 3, 4])
    assert model.flags(table[2])[0][0] == "kind = 'b' is a category not seen in training"


def test_out_of_range_flags_are_truncated_for_a_wide_row():
    X = np.random.default_rng(0).random((50, 30))
    flags = KNeighborsRegressor().fit(X, X[:, 0]).flags(X[:1] + 5)[0]
    assert flags[5] == "25 more columns are outside the training range"
