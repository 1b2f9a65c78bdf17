"""The comparables' tapers, bracketing, tilting and smoothing, and the soft trees of their reference estimate."""

from itertools import product

import numpy as np
import pytest
from models import make_step_table

from nearkin import NearkinRegressor
from nearkin._methods.comparables.reference import predict_soft_trees
from nearkin._methods.comparables.selection import compute_bracketing_scores, select_lowest_scores
from nearkin._methods.comparables.weighting import compute_smoothing, compute_tilted_weights


def compute_row_tapers(points, path, k, deviations=None):
    """Return the taper `(n_steps, n_rows)` of each of `points` for each query on `path`; 0 if it is not selected."""
    all_distances = np.linalg.norm(path[:, None] - points, axis=2)
    order = np.argsort(all_distances, axis=1, kind="stable")
    distances = np.take_along_axis(all_distances, order, 1)
    scores = distances if deviations is None else compute_bracketing_scores(distances, deviations[order], k)
    ranks, tapers = select_lowest_scores(scores, distances, k)
    row_tapers = np.zeros(order.shape)
    np.put_along_axis(row_tapers, np.take_along_axis(order, ranks, 1), tapers, 1)
    return row_tapers


@pytest.mark.parametrize(("k", "max_duplicates", "brackets"), list(product([1, 2, 5], [1, 7], [False, True])))
def test_tapers_are_continuous_along_a_path(k, max_duplicates, brackets):
    rng = np.random.default_rng(k)
    counts = rng.integers(1, max_duplicates + 1, 30)
    points, deviations = np.repeat(rng.random((30, 2)), counts, axis=0), np.repeat(rng.normal(size=30), counts)
    tapers = compute_row_tapers(points, np.linspace([0, 0.1], [1, 0.8], 10_000), k, deviations if brackets else None)
    assert ((tapers > 0).sum(axis=1) == k).all()
    assert (tapers > 0).any(axis=0).sum() > 2 * k  # Rows were replaced.
    # A row that enters or leaves has almost no weight.
    is_replaced = (tapers[1:] > 0) != (tapers[:-1] > 0)
    assert np.maximum(tapers[1:], tapers[:-1])[is_replaced].max() < 0.05
    assert np.abs(np.diff(tapers, axis=0)).max() < 0.05


@pytest.mark.parametrize("distances", [[0, 0, 0, 0, 0], [2, 2, 2, 2, 2], [1, 2, 3, np.inf, np.inf], [1, 2, 3]])
def test_rows_that_nothing_can_displace_have_equal_tapers(distances):
    distances = np.array([distances], float)
    scores = compute_bracketing_scores(distances, np.arange(distances.size)[None] - 1.5, 3)
    ranks, tapers = select_lowest_scores(scores, distances, 3)
    assert ranks.tolist() == [[0, 1, 2]]
    assert tapers.min() == tapers.max() > 0


def test_selection_keeps_the_nearest_row_and_brackets_the_reference():
    rng = np.random.default_rng(0)
    distances = np.sort(1 + rng.random((500, 37)), axis=1)
    deviations = rng.choice([-1, 1], distances.shape, p=[0.25, 0.75]) * rng.uniform(0.5, 2, distances.shape)
    deviations[:, 6] = -1
    ranks, _ = select_lowest_scores(compute_bracketing_scores(distances, deviations, 5), distances, 5)
    assert (deviations[:, :5] > 0).all(axis=1).sum() > 50  # The five nearest would not bracket it.
    assert (ranks[:, 0] == 0).all()
    for side in 1, -1:
        assert (ranks == (side * deviations > 0).argmax(axis=1)[:, None]).any(axis=1).all()


@pytest.mark.parametrize("output_count", [1, 3])
def test_tilted_weights_approach_the_reference_within_their_limit(output_count):
    rng = np.random.default_rng(0)
    priors, targets = rng.uniform(0.5, 1, (300, 6)) * [1, 1, 1, 1, 1, 0], rng.normal(size=(300, 6, output_count))
    reference = np.einsum("qn,qno->qo", rng.dirichlet(np.full(5, 4), 300), targets[:, :5])
    weights = compute_tilted_weights(priors, targets, reference, np.full((300, 1), 3.0))
    assert weights.sum(axis=1) == pytest.approx(1)
    assert ((weights > 0) == (priors > 0)).all()
    errors, prior_errors = (
        np.einsum("qn,qno->qo", candidate / candidate.sum(axis=1, keepdims=True), targets) - reference
        for candidate in (weights, priors)
    )
    assert (errors**2).mean() < 0.05 * (prior_errors**2).mean()
    factors = compute_tilted_weights(priors, targets, reference + 100, np.full((300, 1), 0.5))[:, :5] / priors[:, :5]
    assert 1.5 < (factors.max(axis=1) / factors.min(axis=1)).max() <= np.e + 1e-9


@pytest.mark.parametrize("floor_fraction", [0.25, 0.7, 1])
def test_smoothing_gives_each_class_its_floor(floor_fraction):
    rng = np.random.default_rng(0)
    probabilities, reference = rng.multinomial(5, [0.25] * 4, 500) / 5, rng.dirichlet(np.full(4, 9), 500)
    smoothed = probabilities + compute_smoothing(probabilities, reference, floor_fraction)
    assert smoothed.sum(axis=1) == pytest.approx(1)
    assert (smoothed >= floor_fraction * reference - 1e-12).all()
    is_above_floor = (probabilities >= floor_fraction * reference).all(axis=1)
    assert (smoothed[is_above_floor] == probabilities[is_above_floor]).all()


@pytest.mark.slow
def test_soft_trees_are_the_mean_of_trees_with_jittered_thresholds():
    table, targets = make_step_table(260)
    model = NearkinRegressor(weights="positive").fit(table[:240], targets[:240]).model_
    (trees,), knots, features = model.predictor.trees, model.predictor.knots, model.schema.encode(table[240:]).features
    ranks = knots.locate_rows(features).evaluate_terms(trees.rank_table)[:, :, 0]
    upper = np.clip(0.5 + ranks[:, trees.split_terms] - trees.thresholds, 0, 1)[:, :, None]  # (row, tree, 1, depth)
    is_upper = (np.arange(64)[:, None] >> np.arange(6)) & 1 == 1
    sums = np.einsum("rtl,tlo->ro", np.where(is_upper, upper, 1 - upper).prod(axis=3), trees.leaf_values)
    assert ((upper > 0) & (upper < 1)).any()
    expected = trees.base_model.predict_from_effect_sums(sums)
    np.testing.assert_allclose(predict_soft_trees(trees, knots, features), expected, rtol=1e-4, atol=1e-5)
