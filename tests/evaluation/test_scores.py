import numpy as np
import pytest
from scipy import stats
from sklearn import metrics

from nearkin._evaluation.scorecard import Scorecard
from nearkin._store.records import StoredRows


def make_scorecard(predictions, targets, class_count=0, weights=None, groups=None):
    row_count = len(targets)
    weights = np.ones(row_count) if weights is None else weights
    return Scorecard(
        predictions,
        StoredRows(np.zeros((row_count, 1)), targets * 1.0, weights, np.arange(row_count), groups),
        class_count,
    )


def sample_predictions(rng, class_count, row_count=300):
    """Return random predictions and their targets; `class_count` is 0 for regression."""
    if not class_count:
        targets = rng.normal(size=row_count)
        return (targets + rng.normal(0.2, 0.6, row_count))[:, None], targets
    targets = rng.choice(class_count, row_count, p=np.arange(1, class_count + 1) / sum(range(class_count + 1)))
    votes = rng.integers(1, 6, (row_count, class_count)) + 2 * np.eye(class_count)[targets]  # Integers give ties.
    return votes / votes.sum(axis=1, keepdims=True), targets


def test_regression_scores_match_scikit_learn():
    rng = np.random.default_rng(0)
    (predictions, targets), weights = sample_predictions(rng, 0), rng.uniform(0.2, 3, 300)
    oracles = {"rmse": metrics.root_mean_squared_error, "mae": metrics.mean_absolute_error, "r2": metrics.r2_score}
    for name, score in make_scorecard(predictions, targets, weights=weights).summarize_scores().items():
        assert score["value"] == pytest.approx(oracles[name](targets, predictions, sample_weight=weights))


@pytest.mark.parametrize("class_count", [2, 4])
def test_classification_scores_match_scikit_learn(class_count):
    rng = np.random.default_rng(0)
    (predictions, targets), weights = sample_predictions(rng, class_count), rng.uniform(0.2, 3, 300)
    predicted_classes, scorecard = (
        predictions.argmax(axis=1),
        make_scorecard(predictions, targets, class_count, weights),
    )
    expected = {
        "accuracy": metrics.accuracy_score(targets, predicted_classes, sample_weight=weights),
        "balanced_accuracy": metrics.balanced_accuracy_score(targets, predicted_classes, sample_weight=weights),
        "log_loss": metrics.log_loss(targets, predictions, sample_weight=weights),
        "brier": metrics.brier_score_loss(targets, predictions, sample_weight=weights, scale_by_half=False),
        "auc": metrics.roc_auc_score(
            targets, predictions if class_count > 2 else predictions[:, 1], sample_weight=weights, multi_class="ovr"
        ),
    }
    assert {name: score["value"] for name, score in scorecard.summarize_scores().items()} == pytest.approx(expected)
    assert scorecard.compute_confusion_matrix() == metrics.confusion_matrix(targets, predicted_classes).tolist()


@pytest.mark.parametrize("class_count", [0, 3])
def test_standard_errors_match_the_sampling_standard_deviation(class_count):
    rng = np.random.default_rng(1)
    samples = [
        make_scorecard(*sample_predictions(rng, class_count), class_count).summarize_scores() for _ in range(400)
    ]
    for name in samples[0]:
        standard_error = np.mean([sample[name]["standard_error"] for sample in samples])
        assert standard_error == pytest.approx(np.std([sample[name]["value"] for sample in samples]), rel=0.12), name


def test_verdict_matches_a_paired_t_test():
    rng, verdicts = np.random.default_rng(2), set()
    for _ in range(200):
        targets = rng.normal(size=12)
        first, second = (targets[:, None] + rng.normal(0, rng.choice([1, 3]), (12, 1)) for _ in range(2))
        t_test = stats.ttest_rel(abs(first[:, 0] - targets), abs(second[:, 0] - targets))
        expected = "alike" if t_test.pvalue > 0.05 else "better" if t_test.statistic < 0 else "worse"
        assert (
            make_scorecard(first, targets).run_paired_t_test(make_scorecard(second, targets), "mae")["verdict"]
            == expected
        )
        verdicts.add(expected)
    assert len(verdicts) == 3


def test_duplicates_within_a_group_do_not_reduce_the_standard_error():
    predictions, targets = sample_predictions(np.random.default_rng(3), 0, 40)
    row_indices = np.repeat(np.arange(40), 9)
    assert make_scorecard(predictions[row_indices], targets[row_indices], groups=row_indices).summarize_score(
        "rmse"
    ) == pytest.approx(make_scorecard(predictions, targets).summarize_score("rmse"))


def test_undefined_scores_are_none_and_perfect_accuracy_has_a_positive_standard_error():
    assert make_scorecard(np.ones((3, 1)), np.ones(3)).summarize_score("r2") == {"value": None, "standard_error": None}
    one_class = make_scorecard(np.tile([1.0, 0.0], (8, 1)), np.zeros(8), 2)
    assert one_class.summarize_score("auc")["value"] is None
    assert one_class.summarize_score("accuracy") == {"value": 1, "standard_error": 0.1}
