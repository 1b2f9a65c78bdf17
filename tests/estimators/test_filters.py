"""Filtered neighbors, checked against an oracle that tests each condition on every stored row."""

import numpy as np
import pandas as pd
import pytest
from filter_oracle import compute_allowed_mask, make_filter_table, make_random_filter
from marks import mark_slow

from nearkin import Filter, KNeighborsClassifier, KNeighborsRegressor, NearkinClassifier, NearkinError, NearkinRegressor
from nearkin._store.filtering import filtered_search

OPTIONS = {"location": ("lat", "lon"), "cyclic": {"hour": 24}}
# Constants of `filtered_search` that force each search strategy.
STRATEGY_CONSTANTS = {
    "automatic": {},
    "blocks": {"MIN_PASS_RATE": 2, "MIN_BLOCK_PAIRS": 1, "MIN_BLOCK_QUERIES": 1, "ROWS_PER_RESULT": 0},
    "unfiltered index": {"MIN_PASS_RATE": 0, "PILOT_QUERY_COUNT": 4},
}


@pytest.mark.parametrize("strategy", STRATEGY_CONSTANTS)
@pytest.mark.parametrize("seed", range(4))
def test_filtered_neighbors_are_the_nearest_allowed_rows(seed, strategy, monkeypatch):
    for name, value in STRATEGY_CONSTANTS[strategy].items():
        monkeypatch.setattr(filtered_search, name, value)
    rng = np.random.default_rng(seed)
    (X, y), (queries, _) = make_filter_table(300, rng), make_filter_table(25, rng)
    parameters = {"scale": "standard", "time": "sold_on" if seed == 3 else None, "n_jobs": 1, **OPTIONS}
    model = KNeighborsRegressor(4, ties="first" if seed == 2 else "share", **parameters).fit(X[:240], y[:240])
    model.predict(queries, among=Filter(same=["zip"]))  # Fills the filter cache, which `add` must invalidate.
    model.add(X[240:], y[240:], refit=False)
    X_query = None if seed == 1 else queries
    distances, row_ids = model.kneighbors(X_query, len(X) - (X_query is None))
    for among in [Filter(same=["zip"]), *(make_random_filter(rng, len(X)) for _ in range(12))]:
        allowed_by_row_id = compute_allowed_mask(X, X if X_query is None else X_query, among)
        allowed = np.take_along_axis(allowed_by_row_id, row_ids, 1) & (row_ids >= 0)
        ranks = np.argsort(~allowed, axis=1, kind="stable")[:, :6]
        is_found = np.take_along_axis(allowed, ranks, 1)
        actual = model.kneighbors(X_query, 6, among=among)
        assert np.array_equal(actual[0], np.where(is_found, np.take_along_axis(distances, ranks, 1), np.inf)), among
        assert np.array_equal(actual[1], np.where(is_found, np.take_along_axis(row_ids, ranks, 1), -1)), among
        if X_query is not None and seed != 2:
            expected = [
                compute_tie_shared_mean(*query_results, y)
                for query_results in zip(distances, row_ids, allowed, strict=True)
            ]
            np.testing.assert_allclose(model.predict(X_query, among=among), expected, rtol=1e-9, err_msg=repr(among))


def compute_tie_shared_mean(distances, row_ids, allowed, y, k=4):
    """Return the mean target of the `k` nearest allowed rows; rows tied at rank `k` share the remaining weight."""
    distances, targets = distances[allowed], y[row_ids[allowed]]
    if len(targets) <= k:
        return targets.mean() if len(targets) else np.nan
    tied = np.isclose(distances, distances[k - 1], rtol=1e-9, atol=0)
    inside = (distances < distances[k - 1]) & ~tied
    return (targets[inside].sum() + targets[tied].mean() * (k - inside.sum())) / k


@pytest.fixture(scope="module")
def table():
    return make_filter_table(400, np.random.default_rng(5))


@pytest.fixture(scope="module")
def learned_model(table):
    return NearkinRegressor(n_jobs=1, **OPTIONS).fit(*table)


def test_learned_prediction_uses_only_allowed_rows(table, learned_model):
    rng = np.random.default_rng(6)
    queries, _ = make_filter_table(10, rng)
    for among in (make_random_filter(rng, 400) for _ in range(6)):
        allowed, predicted = compute_allowed_mask(table[0], queries, among), learned_model.predict(queries, among=among)
        assert np.array_equal(np.isnan(predicted), ~allowed.any(axis=1))
        explanations = learned_model.explain(queries, among=among).to_dict()["queries"]
        for query, is_allowed, prediction, neighbor_ids in zip(
            explanations, allowed, predicted, learned_model.kneighbors(queries, among=among)[1], strict=True
        ):
            assert is_allowed[[neighbor["row"] for neighbor in query["neighbours"]]].all()
            assert is_allowed[neighbor_ids[neighbor_ids >= 0]].sum() == min(5, is_allowed.sum())
            if is_allowed.any():
                weighted_sum = sum(neighbor["weight"] * neighbor["adjusted"] for neighbor in query["neighbours"])
                assert weighted_sum == pytest.approx(prediction)


@pytest.mark.slow
def test_filter_applies_to_leave_one_out_queries(table, learned_model):
    among = Filter(same=["zip"], exclude=range(0, 400, 3))
    allowed = compute_allowed_mask(table[0], table[0], among) & ~np.eye(400, dtype=bool)
    for query, is_allowed in zip(
        learned_model.explain(None, among=among).to_dict()["queries"][:40], allowed, strict=False
    ):
        assert is_allowed[[neighbor["row"] for neighbor in query["neighbours"]]].all()
        assert bool(query["neighbours"]) == is_allowed.any()


def test_filter_does_not_affect_the_next_call(table, learned_model):
    queries = table[0][:20].assign(sqft=1234)
    unfiltered, among = learned_model.predict_interval(queries), Filter(only=range(30))
    filtered = learned_model.predict_interval(queries, among=among)
    learned_model.predict(queries, among=among)
    assert np.array_equal(learned_model.predict_interval(queries), unfiltered)
    learned_model.predict(queries)
    assert np.array_equal(learned_model.predict_interval(queries, among=among), filtered)
    assert not np.allclose(filtered, unfiltered)


@pytest.mark.parametrize("among", [Filter(same=["street"]), Filter(within={"noise": 0.002})], ids=repr)
@pytest.mark.parametrize("estimator", [KNeighborsRegressor(), mark_slow(NearkinRegressor())])
def test_intervals_cover_when_the_filter_excludes_the_nearest_rows(estimator, among):
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"x": rng.uniform(0, 30, 3000), "noise": rng.random(3000), "street": rng.integers(200, size=3000)})
    X["street"], y = X["street"].map("street {}".format), np.sin(X["x"]) + rng.normal(0, 0.05, 3000)
    bounds = estimator.set_params(n_jobs=1).fit(X[:1000], y[:1000]).predict_interval(X[1000:], among=among)
    has_prediction = ~np.isnan(bounds[:, 0])
    assert 0.87 <= ((bounds[:, 0] <= y[1000:]) & (y[1000:] <= bounds[:, 1]))[has_prediction].mean() <= 0.95


HOMES = pd.DataFrame(
    {
        "lot": ["A-1", "A-2", "B-1", "B-2", "B-2"],
        "sqft": [900, 1000, 1000, 1500, 0.4],
        "zip": ["north", "south", "south", "north", None],
        "owner": list("vwxyz"),
    }
)
PRICES = np.array([90.0, 100, 120, 150, 10])
HOUSE = pd.DataFrame({"sqft": [1010], "zip": ["north"]})


@pytest.fixture
def homes_model():
    return KNeighborsRegressor(2, id="lot", drop=["owner"]).fit(HOMES, PRICES)


@pytest.mark.parametrize(
    ("among", "expected_price", "expected_flag"),
    [
        (Filter(), 110, None),
        (Filter(exclude=[1]), 105, None),
        (Filter(exclude="B-1"), 95, None),
        (Filter(only=["B-2"]), 80, None),
        (Filter(values={"ZIP": "North"}), 120, None),
        (Filter(values={"zip": [None]}), 10, "only 1 row meets the filter, not the 2 wanted"),
        (Filter(only=[]), np.nan, "no row is named by only"),
        (Filter(same="zip", within={"sqft": 50}), np.nan, "no row is within 50 of this sqft (1010), of those that"),
        (Filter(same="sqft", within={"sqft": 50}), np.nan, "no row has the same sqft (1010)"),
    ],
)
def test_filter_gives_the_expected_prediction_and_flag(homes_model, among, expected_price, expected_flag):
    np.testing.assert_equal(homes_model.predict(HOUSE, among=among), [expected_price])
    flags = homes_model.flags(HOUSE, among=among)[0]
    assert expected_flag in flags[0] if expected_flag else not any("only" in flag for flag in flags)


def test_within_tolerates_floating_point_rounding(homes_model):
    assert homes_model.predict(HOUSE.assign(sqft=0.1), among=Filter(within={"sqft": 0.3})) == [10]


def test_unknown_value_warns_with_a_suggestion(homes_model):
    with pytest.warns(UserWarning, match="No stored row has zip = 'nroth'. Did you mean 'north'"):
        assert homes_model.predict(HOUSE, among=Filter(values={"zip": ["nroth", "south"]})) == [110]


@pytest.mark.parametrize(
    ("filter_arguments", "message"),
    [
        ({"same": ["zpi"]}, "same= names 'zpi', which is not a feature. Did you mean 'zip'"),
        ({"values": {"owner": ["v"]}}, r"'owner', which is not a feature \(dropped\)"),
        ({"within": {"zip": 1}}, "no distance apart"),
        ({"within": {"location": 1}}, "no location"),
        ({"within": {"sqft": -1}}, "0 or more"),
        ({"within": ["sqft"]}, "takes a dict"),
        ({"values": {"sqft": ["big"]}}, "must be a number"),
        ({"exclude": [5]}, "no row 5"),
        ({"exclude": [True]}, "whole numbers"),
        ({"only": ["C-1"]}, "no row whose 'lot' is 'C-1'"),
    ],
)
def test_predict_rejects_an_invalid_filter(homes_model, filter_arguments, message):
    with pytest.raises(NearkinError, match=message):
        homes_model.predict(HOUSE, among=Filter(**filter_arguments))


def test_integers_are_row_labels_when_they_cannot_be_row_ids():
    def get_remaining_row_ids(removed):
        model = KNeighborsRegressor(1, id="lot").fit({"lot": [2, 0, 1, 700], "sqft": [1, 2, 3, 4]}, [1, 2, 3, 4])
        return sorted(model.remove(removed).kneighbors({"sqft": [0]}, 4 - len(removed))[1][0])

    assert get_remaining_row_ids([2]) == [0, 1, 3]
    assert get_remaining_row_ids(["2"]) == [1, 2, 3]
    assert get_remaining_row_ids([2, 700]) == [1, 2]


@pytest.mark.parametrize("estimator", [KNeighborsClassifier(2), NearkinClassifier(n_jobs=1)])
def test_classifier_error_names_the_unsatisfied_condition(estimator, table):
    X, y = table
    model, queries = estimator.fit(X[["sqft", "zip"]], y > np.median(y)), pd.DataFrame({"sqft": [900, 900]})
    queries["zip"], among = ["z1", "elsewhere"], Filter(same=["zip"])
    assert np.isnan(model.predict_proba(queries, among=among)).any(axis=1).tolist() == [False, True]
    assert model.predict_set(queries, among=among)[1].all()
    with pytest.raises(NearkinError, match=r"no neighbour for row 1.*no row has the same zip \(elsewhere\)"):
        model.predict(queries, among=among)
