"""The training step of a learned metric: its loss against NumPy, and its gradients against finite differences."""

import numpy as np
import pytest
from models import COLUMN_OPTIONS, make_mixed_table

from nearkin._core.settings import LearnedSettings
from nearkin._core.training_data import TrainingData
from nearkin._methods.learned import split_gams
from nearkin._methods.learned.fit_context import FitContext
from nearkin._methods.learned.metric import fitting
from nearkin._methods.learned.metric.fitting import KERNEL_HYPERPARAMETERS, KRIGING_HYPERPARAMETERS, MetricTrainer
from nearkin._methods.learned.metric.step.runner import LOSS
from nearkin._methods.learned.training_sample import LearningSet
from nearkin._schema.schema import TableOptions
from nearkin._schema.target import infer_target
from nearkin._store.records import UNBOUNDED
from nearkin._store.unique_rows import TOTAL_WEIGHT, Neighbors
from nearkin._training.fit import encode_training_table

ROW_COUNT = 300
for_each_weighting = pytest.mark.parametrize(
    "hyperparameters", [KRIGING_HYPERPARAMETERS, KERNEL_HYPERPARAMETERS], ids=["kriging", "kernel"]
)


def create_trainer(link, hyperparameters, monkeypatch, *, has_many_classes=False):
    """Return a trainer with perturbed parameters, and a runner that never changes them, on a table with a vector."""
    monkeypatch.setattr(split_gams, "get_candidate_links", lambda *_: [link])
    monkeypatch.setattr(fitting, "HUBER_THRESHOLD", np.inf)  # Finite differences would move the robust weights.
    rng, (table, y, labels) = np.random.default_rng(0), make_mixed_table(ROW_COUNT)
    vectors = rng.normal(size=(ROW_COUNT, 6)) + ((y - y.mean()) / y.std())[:, None]
    table = {name: table[name] for name in table.columns}
    table["vector"] = [None if row % 11 == 0 else list(vector) for row, vector in enumerate(vectors)]
    table["shop"] = [f"shop {code}" for code in rng.integers(90, size=ROW_COUNT)]
    labels = np.char.add("class ", (y.argsort().argsort() // 15).astype(str)) if has_many_classes else labels
    encoded = encode_training_table(table, LearnedSettings(), TableOptions(**COLUMN_OPTIONS))
    target = infer_target(labels if link == "softmax" else y, None)
    training = TrainingData.from_encoded(encoded, *target, rng.uniform(0.5, 2, ROW_COUNT))
    learning_set = LearningSet.from_training(training, UNBOUNDED, 0)
    gams = split_gams.fit_split_gams(training, learning_set)
    metric_data = FitContext(training, training.store, learning_set, gams, True, 0).metric_data
    assert metric_data.step_table[1].dense_count > 1
    assert metric_data.step_table[1].high_cardinality_count == 1
    trainer = MetricTrainer(metric_data, None, gams.final, hyperparameters, [0])
    for values in trainer.parameters.values():
        values += 0.03 * rng.normal(size=values.shape)
    trainer.parameters["log_kernel_params"] += 1.5  # away from the optimum, where the gradient is too small to check
    runner = trainer.create_runner(step_count=10**6)
    runner.state.adam.learning_rates[:] = 0
    return trainer, runner


def compute_loss(runner, gam, block):
    runner.run_steps(gam, block)
    return runner.state.progress[LOSS]


@for_each_weighting
@pytest.mark.parametrize("link", ["identity", "log", "softmax"])
def test_gradients_match_finite_differences(link, hyperparameters, monkeypatch):
    trainer, runner = create_trainer(link, hyperparameters, monkeypatch)
    rng, batch = np.random.default_rng(1), next(trainer.iter_blocks(runner))
    loss = compute_loss(runner, *batch)
    gradients = {name: gradient.copy() for name, gradient in runner.state.gradients._asdict().items() if gradient.size}

    assert gradients.keys() == {name for name, values in trainer.parameters.items() if values.size}
    for name, gradient in gradients.items():
        values, gradient_norm = trainer.parameters[name], np.linalg.norm(gradient)
        initial_values = values.copy()
        # A step along the gradient checks its norm; steps in random directions check its direction.
        for direction in gradient, *rng.normal(size=(3, *values.shape)):
            step, losses = 0.01 * direction / np.linalg.norm(direction), []
            for sign in 1, -1:
                values[...] = initial_values + sign * step
                losses.append(compute_loss(runner, *batch))
            actual, expected = (losses[0] - losses[1]) / 2, np.sum(gradient * step)
            assert actual == pytest.approx(expected, rel=0.02, abs=1e-4 * gradient_norm + 3e-7 * loss), name
        values[...] = initial_values
        assert gradient_norm > 1e-4 * loss, name


@for_each_weighting
@pytest.mark.parametrize(
    ("link", "has_many_classes"), [("identity", False), ("log", False), ("softmax", False), ("softmax", True)]
)
def test_step_loss_matches_the_built_metric(link, has_many_classes, hyperparameters, monkeypatch):
    trainer, runner = create_trainer(link, hyperparameters, monkeypatch, has_many_classes=has_many_classes)
    metric_data, (split_gam, block) = trainer.metric_data, next(trainer.iter_blocks(runner))
    block.neighbor_weights[::3, 5:] = 0  # padding
    block.pair_rows[::3, 5:] = block.pair_rows[::3, -1:]
    metric = trainer.build_metric(metric_data.gams[0])
    knot_positions = metric_data.layout.basis.knot_positions.take(trainer.unique_row_indices)
    points, gam = knot_positions.sum_terms(metric.coordinate_table), metric.gam
    np.testing.assert_allclose(runner.compute_points(split_gam), points, atol=1e-5 * np.abs(points).max())

    query_rows, neighbor_rows = block.pair_rows[:, -1], block.pair_rows[:, :-1]
    stats = np.zeros((*neighbor_rows.shape, 4))
    stats[:, :, TOTAL_WEIGHT], is_padding = block.neighbor_weights, block.neighbor_weights == 0
    distances = np.linalg.norm(points[neighbor_rows] - points[query_rows, None], axis=2).astype(np.float64)
    neighbors = Neighbors(np.where(is_padding, np.inf, distances), np.where(is_padding, -1, neighbor_rows), stats)
    weights = metric.compute_weights(points[query_rows], points, neighbors, weight_unit=1.0)
    if link == "softmax":
        targets = np.eye(metric_data.class_count)[block.pair_targets.astype(int)]
    else:
        used_positions = knot_positions.take(np.unique(block.pair_rows))
        effect_sums, targets = used_positions.sum_terms(gam.effects), block.pair_targets[:, :, None]
        target_mean = metric_data.gams[0].predict_mean(used_positions).mean()
        gam = gam.calibrate_intercept(effect_sums, np.ones(len(effect_sums)), target_mean)
    residuals = (targets - gam.predict_mean(knot_positions)[block.pair_rows]) / trainer.error_scale
    errors = np.einsum("qn,qno->qo", weights, residuals[:, :-1]) - residuals[:, -1]
    expected = np.average((errors**2).sum(axis=1), weights=block.query_weights)
    assert compute_loss(runner, split_gam, block) == pytest.approx(expected, rel=1e-3)
