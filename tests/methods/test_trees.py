"""The gradient-boosted trees in the learned model's ensemble."""

from functools import cache
from itertools import product

import numpy as np
import polars as pl
import pytest
from models import compute_rmse, make_step_table, predict_outputs

from nearkin import NearkinClassifier, NearkinRegressor, load
from nearkin._methods.learned import split_trees
from nearkin._methods.learned.boosting import tree_growth
from nearkin._methods.learned.boosting.fitting import LEARNING_RATE
from nearkin._methods.learned.boosting.trees import TREE_DEPTH

TARGET_TRANSFORMS = {
    "additive": lambda y: y,
    "multiplicative": lambda y: np.exp(y / 3),
    "two classes": lambda y: y > 12,
    "three classes": lambda y: np.digitize(y, [12, 14.2]),
}
TARGET_CASES = [
    name if name in ("additive", "three classes") else pytest.param(name, marks=pytest.mark.slow)
    for name in TARGET_TRANSFORMS
]


@cache
def get_fitted_model(name):
    table, y = make_step_table(700)
    table = table.with_columns(d=pl.when(pl.col("d") > 0.05).then("d"))
    model = (NearkinClassifier if "classes" in name else NearkinRegressor)().fit(table, TARGET_TRANSFORMS[name](y))
    assert model.model_.predictor.trees
    return model


@pytest.mark.slow
def test_trees_reduce_the_error_on_interactions(monkeypatch):
    table, y = make_step_table(1000, seed=1)
    monkeypatch.setattr(split_trees, "MIN_ROWS", np.inf)
    model_without_trees = NearkinRegressor().fit(*make_step_table(700))
    monkeypatch.undo()
    assert compute_rmse(get_fitted_model("additive").predict(table), y) < 0.9 * compute_rmse(
        model_without_trees.predict(table), y
    )


@pytest.mark.slow
def test_smooth_target_gets_no_trees():
    X = np.random.default_rng(0).uniform(-2, 2, (500, 3))
    assert not NearkinRegressor().fit(X, np.sin(X[:, 0] * X[:, 1]) + X[:, 2]).model_.predictor.trees


@pytest.mark.parametrize("name", TARGET_CASES)
def test_weighted_adjusted_neighbors_sum_to_the_prediction(name):
    queries = make_step_table(5, seed=2)[0].with_columns(kind=pl.Series(["flat", "house", None, "castle", "barn"]))
    for query, expected in zip(
        get_fitted_model(name).explain(queries).to_dict()["queries"],
        predict_outputs(get_fitted_model(name), queries),
        strict=True,
    ):
        adjusted = [neighbor["adjusted"] for neighbor in query["neighbours"]]
        adjusted = [list(value.values()) if isinstance(value, dict) else [value] for value in adjusted]
        np.testing.assert_allclose(
            [neighbor["weight"] for neighbor in query["neighbours"]] @ np.array(adjusted),
            expected,
            rtol=1e-6,
            atol=1e-9,
        )


@pytest.mark.parametrize("name", TARGET_CASES)
def test_column_with_equal_values_gets_no_adjustment(name):
    model = get_fitted_model(name).model_
    features, (trees,) = model.rows.features[:50].copy(), model.predictor.trees
    features[:, 1] = features[0, 1]
    query_rows, neighbor_rows = (
        model.predictor.knots.locate_rows(features[:1]),
        model.predictor.knots.locate_rows(features),
    )
    contributions = trees.compute_term_contributions(query_rows, neighbor_rows)
    assert not contributions[:, 1].any()
    assert contributions[:, 0].any()
    np.testing.assert_allclose(
        contributions.sum(axis=1), trees.predict_mean(query_rows) - trees.predict_mean(neighbor_rows), atol=1e-9
    )


def test_predict_mean_matches_a_reference_traversal():
    model = get_fitted_model("three classes").model_
    (trees,), located = model.predictor.trees, model.predictor.knots.locate_rows(model.rows.features[:37])
    exceeds_threshold = located.evaluate_terms(trees.rank_table)[:, trees.split_terms, 0] > trees.thresholds
    leaves = trees.leaf_values[np.arange(len(trees.leaf_values)), exceeds_threshold @ 2 ** np.arange(TREE_DEPTH)]
    np.testing.assert_allclose(
        trees.predict_mean(located), trees.base_model.predict_from_effect_sums(leaves.sum(axis=1, dtype=float))
    )


def test_each_split_has_the_maximum_gain():
    rng, row_count, penalty = np.random.default_rng(0), 500, 2.0
    bin_counts = np.array([2, 7, 64, 20])
    bins = (rng.random((4, row_count)) * bin_counts[:, None]).astype(np.uint8)
    gradients, hessians = rng.normal(size=row_count) + bins[0] * bins[1], rng.uniform(0.5, 2, row_count)
    candidates = np.tile(np.arange(4), (1, TREE_DEPTH, 1))
    random_inputs = tree_growth.TreeRandomInputs(
        np.ones((1, row_count), bool), np.ones((1, 1)), candidates, np.zeros(candidates.shape)
    )
    trees = tree_growth.build_trees(
        bins, bin_counts, gradients[None].copy(), hessians, penalty, LEARNING_RATE, random_inputs
    )

    def compute_newton_steps(leaves):
        return np.bincount(leaves, gradients, 2**TREE_DEPTH) / (np.bincount(leaves, hessians, 2**TREE_DEPTH) + penalty)

    leaves = np.zeros(row_count, int)
    for depth, selected_split in enumerate(trees.splits[0].tolist()):
        splits = [
            (term, threshold) for term, threshold in product(range(4), range(63)) if threshold < bin_counts[term] - 1
        ]
        leaves_by_split = {
            (term, threshold): leaves + 2**depth * (bins[term] > threshold) for term, threshold in splits
        }
        gains = {
            split: gradients @ compute_newton_steps(split_leaves)[split_leaves]
            for split, split_leaves in leaves_by_split.items()
        }
        assert gains[tuple(selected_split)] == pytest.approx(max(gains.values()), rel=1e-5)
        leaves = leaves_by_split[tuple(selected_split)]
    np.testing.assert_allclose(trees.raw_updates[0], LEARNING_RATE * compute_newton_steps(leaves).clip(-3, 3)[leaves])


def test_stored_rows_are_predicted_by_out_of_fold_trees(tmp_path):
    get_fitted_model("additive").save(tmp_path / "model")
    model, (table, y) = load(tmp_path / "model"), make_step_table(3000, seed=3)
    assert np.array_equal(model.predict(table), get_fitted_model("additive").predict(table))
    assert compute_rmse(model.predict(None), make_step_table(700)[1]) > 0.9 * compute_rmse(model.predict(table), y)


def test_adjust_false_fits_no_trees():
    assert not NearkinRegressor(adjust=False).fit(*make_step_table(300)).model_.predictor.trees


@pytest.mark.slow
def test_fold_with_identical_training_rows_still_predicts(tmp_path):
    table, y = make_step_table(900)
    day = np.maximum(np.arange(900) - 160, 0)  # The first fold trains on day 0 alone.
    table = table[np.where(day > 0, np.arange(900), 0)].with_columns(day=day)
    NearkinRegressor(time="day").fit(table, y).save(tmp_path / "model")
    model = load(tmp_path / "model")
    fold_predictors = model.model_.cross_fit.predictors[:2]
    assert [len(predictor.trees[0].leaf_values) > 0 for predictor in fold_predictors] == [False, True]
    assert np.isfinite(model.predict(None)[161:]).all()
