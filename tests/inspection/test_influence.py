"""The influence of each stored row on the leave-one-out error."""

import numpy as np
import polars as pl
import pytest
from data import get_shared_path
from marks import mark_learned_slow, mark_slow
from models import REGRESSORS, fit_named_estimator, make_mixed_table

from nearkin import KNeighborsClassifier, KNeighborsRegressor


@pytest.mark.parametrize("estimator_type", [KNeighborsRegressor, KNeighborsClassifier])
def test_influence_is_the_error_increase_without_the_row(estimator_type):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(40, 2)), rng.integers(3, size=40)
    outputs = np.eye(3)[y] if estimator_type is KNeighborsClassifier else y[:, None]
    expected, squared_errors = np.zeros((2, 40))
    for row, neighbor_ids in enumerate(np.linalg.norm(X[:, None] - X, axis=2).argsort()[:, 1:7]):
        squared_errors[row] = ((outputs[neighbor_ids].mean(axis=0) - outputs[row]) ** 2).sum()
        for neighbor_id in neighbor_ids:
            reduced_prediction = outputs[neighbor_ids[neighbor_ids != neighbor_id]].mean(axis=0)
            expected[neighbor_id] += ((reduced_prediction - outputs[row]) ** 2).sum() - squared_errors[row]
    expected -= squared_errors - squared_errors.mean()
    if estimator_type is KNeighborsClassifier:
        # Center each class, and scale it down if its standard deviation exceeds the overall one.
        centered = expected - np.array([expected[y == label].mean() for label in range(3)])[y]
        expected = (
            centered / np.maximum(1, np.array([centered[y == label].std() for label in range(3)]) / centered.std())[y]
        )
    actual = estimator_type(6).fit(X, y).influence()
    assert actual["influence"].is_sorted()
    assert actual.sort("row")["influence"].to_numpy() == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize("name", mark_learned_slow(REGRESSORS))
def test_target_outlier_ranks_first(name):
    table, targets, labels = make_mixed_table(300)
    targets[17] *= 20
    worst = fit_named_estimator(name, table, targets, labels).influence().row(0, named=True)
    assert (worst["row"], worst["target"]) == (17, targets[17])
    assert worst["predicted"] < targets[17] / 3


def test_outlier_among_repeats_ranks_first():
    y = np.r_[np.zeros(50), np.ones(50)]
    y[20] = 9
    assert KNeighborsRegressor().fit(np.repeat([[0], [1]], 50, axis=0), y).influence()["row"][0] == 20


@pytest.mark.parametrize("k", [1, mark_slow("auto")])
def test_corrupted_labels_rank_in_the_worst_decile(k):
    table, rng = pl.read_csv(get_shared_path("tables/letter.csv")), np.random.default_rng(0)
    labels = np.unique(table["letter"], return_inverse=True)[1]
    corrupted_indices = rng.choice(len(table), len(table) // 20, replace=False)
    labels[corrupted_indices] = (labels[corrupted_indices] + rng.integers(1, 26, len(corrupted_indices))) % 26
    worst = KNeighborsClassifier(k).fit(table.drop("letter"), labels).influence()["row"][: len(table) // 10]
    assert np.isin(corrupted_indices, worst).mean() >= 0.8
