"""Filtered predictions of a sharded model, compared with the same estimator on a single machine."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sharding import fit_local_and_sharded, make_tied_table, partition_table

import nearkin
from nearkin import Filter, KNeighborsClassifier, KNeighborsRegressor, NearkinRegressor

pytestmark = pytest.mark.usefixtures("synchronous_scheduler", "small_sample")

FEATURES = ["a", "b", "colour", "day"]
TABLE = make_tied_table(500).fillna({"b": 1.0, "price": 5.0}).assign(lot=[f"L{row}" for row in range(500)])
QUERIES = make_tied_table(30, seed=1)[FEATURES].fillna({"b": 0.0})
FILTERS = [
    Filter(same=["colour"], within={"day": 1}),
    Filter(exclude=[*range(0, 500, 2), "L7"]),
    Filter(only=range(0, 500, 9), values={"b": [0, 1]}, same=["colour"], within={"a": 1, "day": 0}),
]


@pytest.mark.parametrize("among", FILTERS, ids=["same", "exclude", "no eligible row"])
@pytest.mark.parametrize("pooled", [False, True])
def test_filtered_regressor_matches_single_machine_predictions_and_flags(among, pooled, monkeypatch):
    if pooled:  # Repeats are sent as pooled statistics, which must omit excluded rows.
        monkeypatch.setattr("nearkin.distributed._sharded_store.MAX_REPEAT_VALUES", 0)
    columns = ["colour", "day"] if pooled and among.exclude else FEATURES
    single, sharded = fit_local_and_sharded(KNeighborsRegressor(3, columns=columns, id="lot"), TABLE, "price", 3)
    expected = single.predict(QUERIES, among=among)
    assert_allclose(sharded.predict(QUERIES, among=among), expected, 1e-12)
    assert_array_equal(sharded.kneighbors(QUERIES, among=among), single.kneighbors(QUERIES, among=among))
    frame = nearkin.distributed.predict(sharded, partition_table(QUERIES, 2), among=among).compute()
    assert_allclose(frame["prediction"], expected, 1e-12)
    assert np.isnan(expected).any() == (among.only is not None)
    for flags, joined_flags in zip(single.flags(QUERIES, among=among), frame["flags"], strict=True):
        assert all(flag in joined_flags for flag in flags if flag.startswith(("nothing", "only")))


def test_classifier_predicts_no_class_when_no_row_passes_the_filter():
    single, sharded = fit_local_and_sharded(
        KNeighborsClassifier(3, columns=FEATURES, tie_break="next"), TABLE, "kind", 3
    )
    expected = single.predict_proba(QUERIES, among=FILTERS[2])
    frame = nearkin.distributed.predict(sharded, partition_table(QUERIES, 2), among=FILTERS[2]).compute()
    assert_allclose(frame.filter(like="probability"), expected, 1e-12)
    assert_array_equal(frame["prediction"].isna(), np.isnan(expected[:, 0]))


def test_learned_model_applies_the_filter():
    sharded = nearkin.distributed.fit(NearkinRegressor(columns=FEATURES), partition_table(TABLE, 2), "price")
    for query in sharded.explain(QUERIES[:5], among=FILTERS[0]).to_dict()["queries"]:
        assert {neighbor["values"]["colour"] for neighbor in query["neighbours"]} == {query["values"]["colour"]}
    frame = nearkin.distributed.predict(sharded, partition_table(QUERIES, 2), among=FILTERS[0]).compute()
    assert_allclose(frame[["lower", "upper"]], sharded.predict_interval(QUERIES, among=FILTERS[0]), 1e-5)
