"""Coverage, scores and influence with imbalanced classes, and coverage with unequal sample weights."""

from functools import cache

import numpy as np
import polars as pl
import pytest
from command import run_cli
from sklearn.metrics import average_precision_score, roc_auc_score

from nearkin import KNeighborsClassifier, KNeighborsRegressor, NearkinClassifier, NearkinRegressor
from nearkin._core.scores import compute_scores

CLASSIFIER_TYPES = [NearkinClassifier, KNeighborsClassifier]


def make_loans(row_count, seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(row_count, 3))
    return X, np.where(rng.random(row_count) < 1 / (1 + np.exp(3.4 - X[:, 0])), "bad", "good")


@cache
def get_loan_model(estimator_type):
    return (estimator_type() if estimator_type is NearkinClassifier else estimator_type(40)).fit(*make_loans(5000, 0))


@pytest.mark.parametrize(
    ("estimator_type", "informative_coverage"), [(NearkinClassifier, 0.9), (KNeighborsClassifier, 0.8)]
)
def test_sets_cover_each_class(estimator_type, informative_coverage):
    """Sets that always contain both classes cover trivially, so their size is checked at `informative_coverage`.

    Classic kNN gives probability 0 to over 10% of the bad loans, so at 90% coverage every set must contain "bad".
    """
    model, (X, y) = get_loan_model(estimator_type), make_loans(20_000, 1)
    sets = model.predict_set(X)
    assert sets[y == "bad", 0].mean() > 0.86
    assert sets[y == "good", 1].mean() > 0.88
    informative_sets = model.predict_set(X, informative_coverage)
    assert informative_sets[y == "bad", 0].mean() > informative_coverage - 0.04
    assert informative_sets.sum(axis=1).mean() < 1.8


@pytest.mark.parametrize("estimator_type", CLASSIFIER_TYPES)
def test_summary_uses_auc_as_the_primary_score(estimator_type):
    summary = get_loan_model(estimator_type).summary()
    assert summary["chief_score"] == "auc"
    assert summary["error"]["auc"] > 0.65
    assert summary["error"]["average_precision"] > 1.5 * summary["baseline"]["average_precision"]
    assert summary["notes"] == []


@pytest.mark.parametrize("estimator_type", CLASSIFIER_TYPES)
def test_influence_does_not_rank_the_rare_class_as_mislabeled(estimator_type):
    assert (get_loan_model(estimator_type).influence()["target"][:100] == "bad").mean() < 0.3


def test_cli_prints_auc_instead_of_accuracy():
    X, y = make_loans(6000, 0)
    output = run_cli(
        "fit", "-", "--target", "y", "-k", 5, stdin=pl.DataFrame(X).with_columns(y=y).write_csv().encode()
    ).out
    assert "ROC AUC" in output
    assert "Accuracy" not in output
    assert "Nothing was learned" not in output  # At k = 5, AUC beats the baseline although the Brier score does not.


@pytest.mark.parametrize("class_count", [2, 4])
def test_ranking_scores_match_scikit_learn(class_count):
    rng = np.random.default_rng(0)
    probabilities, weights = rng.dirichlet(np.ones(class_count), 300).round(1), rng.uniform(0.5, 2, 300)
    targets = rng.choice(class_count, 300, p=np.arange(class_count, 0, -1) / sum(range(class_count + 1)))
    actual = compute_scores(probabilities, 1.0 * targets, weights, class_count)
    scored_labels = [1] if class_count == 2 else range(class_count)
    for name, reference_score in {"auc": roc_auc_score, "average_precision": average_precision_score}.items():
        expected = [
            reference_score(targets == label, probabilities[:, label], sample_weight=weights) for label in scored_labels
        ]
        assert actual[name] == pytest.approx(np.mean(expected))


@pytest.mark.parametrize("estimator_type", [NearkinRegressor, KNeighborsRegressor])
def test_intervals_reach_weighted_coverage(estimator_type):
    rng = np.random.default_rng(0)
    X, is_noisy = rng.normal(size=(6000, 2)), rng.random(6000) < 0.1
    y, weights = X[:, 0] + rng.normal(size=6000) * np.where(is_noisy, 5, 1), np.where(is_noisy, 9.0, 1.0)
    lower, upper = estimator_type().fit(X[:2000], y[:2000], weights[:2000]).predict_interval(X[2000:]).T
    assert np.average((lower <= y[2000:]) & (y[2000:] <= upper), weights=weights[2000:]) > 0.86
