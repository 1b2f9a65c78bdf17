import copy
import pickle
import tempfile
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule
from models import CLASSIFIERS, ESTIMATORS, fit_named_estimator, make_mixed_table, predict_outputs
from sklearn.base import clone

import nearkin
from nearkin import KNeighborsClassifier, KNeighborsRegressor, NearkinError

ROW_STRATEGY = st.tuples(
    st.integers(0, 5), st.sampled_from("pqrs"), st.integers(0, 3), st.sampled_from([0.3, 1.0, 2.0])
)
QUERIES = pl.DataFrame({"x": np.arange(-1, 7, 0.5), "kind": list("pqrz") * 4})


def build_estimator_cases(quick_name):
    """Return a test case for each of ESTIMATORS. Learned and comparables models are slow, except `quick_name`."""
    return [
        name
        if name == quick_name or name.startswith(("classic", "tuned"))
        else pytest.param(name, marks=pytest.mark.slow)
        for name in ESTIMATORS
    ]


class AddAndRemove(RuleBasedStateMachine):
    @initialize(
        estimator_class=st.sampled_from([KNeighborsRegressor, KNeighborsClassifier]),
        weights=st.sampled_from(["uniform", "distance", "triangular"]),
        ties=st.sampled_from(["share", "first"]),
        algorithm=st.sampled_from(["auto", "kd_tree", "brute"]),
        rows=st.lists(ROW_STRATEGY, min_size=25, max_size=80),
    )
    def fit_model(self, estimator_class, weights, ties, algorithm, rows):
        self.model = estimator_class(3, weights=weights, ties=ties, algorithm=algorithm, columns=["x", "kind"])
        self.model.fit(*self.make_fit_arguments(rows))
        self.rows_by_id, self.next_row_id = dict(enumerate(rows)), len(rows)

    def make_fit_arguments(self, rows):
        x, kind, y, weights = zip(*rows, strict=True)
        scale = 0.1 if isinstance(self.model, KNeighborsRegressor) else 1
        return pl.DataFrame({"x": x, "kind": kind}), np.array(y) * scale, weights

    @rule(rows=st.lists(ROW_STRATEGY, min_size=1, max_size=5))
    def add_rows(self, rows):
        self.model.add(*self.make_fit_arguments(rows))
        self.rows_by_id |= dict(enumerate(rows, self.next_row_id))
        self.next_row_id += len(rows)

    @rule(data=st.data())
    def remove_rows(self, data):
        row_ids = data.draw(
            st.sets(st.sampled_from(sorted(self.rows_by_id)), max_size=min(6, len(self.rows_by_id) - 3))
        )
        self.model.remove(row_ids)
        self.rows_by_id = {row_id: row for row_id, row in self.rows_by_id.items() if row_id not in row_ids}

    @rule()
    def save_and_load(self):
        with tempfile.TemporaryDirectory() as directory:
            self.model.save(Path(directory, "model"))
            self.model = nearkin.load(Path(directory, "model"))

    @invariant()
    def check_matches_fresh_fit(self):
        fresh = clone(self.model).fit(*self.make_fit_arguments(self.rows_by_id.values()))
        assert self.model.predict(QUERIES).tolist() == fresh.predict(QUERIES).tolist()
        assert predict_outputs(self.model, QUERIES).tolist() == predict_outputs(fresh, QUERIES).tolist()
        row_ids = np.array(list(self.rows_by_id))
        assert (self.model.kneighbors(QUERIES)[1] == row_ids[fresh.kneighbors(QUERIES)[1]]).all()
        actual, expected = (
            estimator.explain(QUERIES[:3]).to_frame(by_column=False) for estimator in (self.model, fresh)
        )
        assert actual["row"].to_list() == row_ids[expected["row"]].tolist()


TestAddAndRemove = pytest.mark.slow(AddAndRemove.TestCase)
TestAddAndRemove.settings = settings(max_examples=25, stateful_step_count=12, deadline=None, derandomize=True)


def test_removing_a_contiguous_region_updates_predictions():
    X = np.arange(3000.0)[:, None]
    model = KNeighborsRegressor(2).fit(X, X[:, 0])
    assert model.predict([[0]]) == [0.5]
    assert model.remove(range(600)).predict([[0], [2000.4]]).tolist() == [600.5, 2000.5]


@pytest.mark.parametrize("among", [None, nearkin.Filter(exclude=[11])], ids=["unfiltered", "filtered"])
@pytest.mark.parametrize("added_value", [10.0, 10.25], ids=["duplicate row", "new row"])
def test_add_leaves_the_previous_model_unchanged(added_value, among):
    X, queries = np.arange(100.0)[:, None], [[10.0], [10.3]]
    estimator = KNeighborsRegressor(2).fit(X, X[:, 0])
    expected = estimator.predict(queries, among=among).tolist()
    expected_row_ids = estimator.kneighbors(queries, among=among)[1].tolist()
    previous = copy.copy(estimator)
    assert previous.model_ is estimator.model_

    expected_after_add = estimator.add([[added_value]], [90.0]).predict(queries, among=among).tolist()
    assert expected_after_add != expected
    assert previous.predict(queries, among=among).tolist() == expected
    assert previous.kneighbors(queries, among=among)[1].tolist() == expected_row_ids

    # Both models have grown from the same buffers, and neither may overwrite the other's row.
    refitted = KNeighborsRegressor(2).fit(np.r_[X, [[10.5]]], np.r_[X[:, 0], -70.0])
    previous.add([[10.5]], [-70.0])
    assert previous.predict(queries, among=among).tolist() == refitted.predict(queries, among=among).tolist()
    assert estimator.predict(queries, among=among).tolist() == expected_after_add


def test_adding_duplicates_one_at_a_time_equals_a_fresh_fit():
    """The count of changed unique rows passes MAX_PATCH_FRACTION, and some of them change more than once."""
    rng = np.random.default_rng(0)
    X, y = np.r_[np.arange(200.0), rng.integers(8, size=20)][:, None], rng.normal(size=220)
    estimator, among = KNeighborsRegressor(3).fit(X[:200], y[:200]), nearkin.Filter(exclude=[2])
    estimator.predict(X[:10])
    for row_count in range(201, 221):
        estimator.add(X[row_count - 1 : row_count], y[row_count - 1 : row_count])
        refitted = KNeighborsRegressor(3).fit(X[:row_count], y[:row_count])
        assert estimator.predict(X[:10]).tolist() == refitted.predict(X[:10]).tolist()
        assert estimator.predict(X[:10], among=among).tolist() == refitted.predict(X[:10], among=among).tolist()
        assert estimator.summary()["error"] == pytest.approx(refitted.summary()["error"])


@pytest.mark.parametrize("options", [pytest.param({}, marks=pytest.mark.slow), {"time": "sold"}])
@pytest.mark.parametrize("name", build_estimator_cases("learned regressor"))
def test_every_model_accepts_new_categories_and_classes(name, options, tmp_path):
    model = fit_named_estimator(name, *make_mixed_table(200), **options)
    table, y, labels = make_mixed_table(12, 1, missing_fraction=0)
    table, labels = table.with_columns(colour=pl.lit("pink")), np.full(12, "bargain")
    queries = table.with_columns(pl.col("sold").dt.offset_by("1d"))
    predictions_before = predict_outputs(model, queries)
    model.add(table, labels if name in CLASSIFIERS else y + 500).remove([2, 3])
    assert model.explain(queries).to_frame()["row"].max() == 211
    assert not any("not seen" in flag for flags in model.flags(queries) for flag in flags)
    if name in CLASSIFIERS:
        assert model.classes_.tolist() == ["bargain", "cheap", "dear", "fair"]
        assert predict_outputs(model, queries)[:, 0].mean() > 0.02
    else:
        assert np.nanmean(predict_outputs(model, queries) - predictions_before) > 10
    model.save(tmp_path / "model")
    for restored in (nearkin.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        assert predict_outputs(restored, queries) == pytest.approx(
            predict_outputs(model, queries), nan_ok=True, rel=1e-5
        )
    assert (
        predict_outputs(model.remove(range(200, 212)).add(table[:0], y[:0]), queries).shape == predictions_before.shape
    )


@pytest.mark.parametrize("name", build_estimator_cases("learned classifier"))
def test_removed_rows_are_erased_from_the_model_file(name, tmp_path):
    table, y, labels = make_mixed_table(100)
    table = table.with_columns(owner=pl.format("owner {}.", pl.int_range(100)))
    table[7, "colour"], table[7, "lat"], labels[7] = "secret", -17.123456789, "rare"
    model = fit_named_estimator(name, table, y, labels, id="owner")
    byte_patterns = [b"secret", b"owner 7.", b"rare" if name in CLASSIFIERS else y[7].tobytes()]
    model.save(tmp_path / "model")
    assert all(pattern in (tmp_path / "model").read_bytes() for pattern in byte_patterns)
    model.remove([7]).save(tmp_path / "model")
    assert not any(pattern in (tmp_path / "model").read_bytes() for pattern in byte_patterns)
    assert "not seen" in nearkin.load(tmp_path / "model").flags(table[7])[0][-1]


@pytest.mark.parametrize(
    ("update", "message"),
    [
        (lambda model: model.remove([1, 9]), "holds no row 9"),
        (lambda model: model.remove([-1]), "holds no row -1"),
        (lambda model: model.remove([0.5]), "whole numbers"),
        (lambda model: model.remove([True, False]), "whole numbers"),
        (lambda model: model.remove([0, 1, 2]), "leave 1 rows"),
        (lambda model: model.add([[1], [2]], [1]), "inconsistent"),
        (lambda model: model.add([[np.inf]], [1]), "infini"),
        (lambda model: model.add([[1]], [1], [-1]), "weight"),
    ],
)
def test_rejected_update_leaves_the_model_unchanged(update, message):
    model = KNeighborsRegressor(2).fit([[0], [1], [2], [3]], [0, 1, 2, 3])
    with pytest.raises(NearkinError, match=message):
        update(model)
    assert model.add([[0.9]], [7]).kneighbors([[1]], 5)[1].tolist() == [[1, 4, 0, 2, 3]]
