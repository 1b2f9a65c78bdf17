import numpy as np
import pytest
import textbook

from nearkin import KNeighborsClassifier, KNeighborsRegressor, NearkinError


@pytest.mark.parametrize("ties", ["share", "first"])
def test_regression_scores_match_leave_one_out(ties):
    rng = np.random.default_rng(0)
    X, y, weights = rng.integers(5, size=(40, 2)) * 1.0, rng.normal(size=40), rng.uniform(0.2, 3, 40)
    model = KNeighborsRegressor([1, 3, 8], weights="auto", metric="auto", ties=ties).fit(X, y, weights)
    results = model.cv_results_
    assert len(results["params"]) == 30
    for settings, score in zip(results["params"], results["score"], strict=True):
        distances = np.linalg.norm(X[:, None] - X, {"euclidean": 2, "manhattan": 1}[settings["metric"]], axis=2)
        vote_options = (settings["n_neighbors"], settings["weights"], ties)
        errors = [
            textbook.compute_weights(distances[row, others], *vote_options, weights[others]) @ y[others] - y[row]
            for row, others in enumerate(~np.eye(40, dtype=bool))
        ]
        assert score == pytest.approx(np.sqrt(np.average(np.square(errors), weights=weights)))
    assert model.best_params_ == results["params"][results["rank_test_score"].argmin()]
    assert (
        model.predict(X).tolist()
        == KNeighborsRegressor(**model.best_params_, ties=ties).fit(X, y, weights).predict(X).tolist()
    )


@pytest.mark.parametrize("scoring", [None, "accuracy", "balanced_accuracy"])
def test_classification_scores_match_leave_one_out_refits(scoring):
    rng = np.random.default_rng(1)
    X, labels = rng.normal(size=(30, 2)), rng.choice(3, 30, p=[0.5, 0.3, 0.2])
    model = KNeighborsClassifier([2, 4], scoring=scoring, tie_break="next").fit(X, labels)
    for k, score in zip([2, 4], model.cv_results_["score"], strict=True):
        refits = (KNeighborsClassifier(k, tie_break="next").fit(X, labels, np.arange(30) != row) for row in range(30))
        probabilities = np.array([refitted.predict_proba(X[[row]])[0] for row, refitted in enumerate(refits)])
        is_correct = probabilities.argmax(axis=1) == labels
        expected = {
            None: ((probabilities - np.eye(3)[labels]) ** 2).sum(axis=1).mean(),
            "accuracy": is_correct.mean(),
            "balanced_accuracy": np.mean([is_correct[labels == label].mean() for label in range(3)]),
        }
        assert score == pytest.approx(expected[scoring])


def test_scores_are_independent_of_thread_count():
    X = np.random.default_rng(0).integers(40, size=(6000, 3))
    serial, parallel = (
        KNeighborsRegressor("auto", n_jobs=n_jobs).fit(X, X[:, 0] % 7 * 0.1).cv_results_ for n_jobs in (1, 2)
    )
    assert serial["score"].tolist() == parallel["score"].tolist()


def test_reported_error_has_no_selection_bias():
    """On pure noise the best of many settings has an optimistic score; the reported error must not share that bias."""
    best_scores, reported_errors = [], []
    for seed in range(12):
        rng = np.random.default_rng(seed)
        model = KNeighborsRegressor("auto", weights="auto", metric="auto")
        model.fit(rng.normal(size=(40, 4)), rng.normal(size=40))
        best_scores.append(model.cv_results_["score"].min())
        reported_errors.append(model.summary()["error"]["rmse"])
    assert np.mean(reported_errors) > 1.02 * np.mean(best_scores)


def test_tuning_rejects_a_single_row():
    with pytest.raises(NearkinError, match="Nothing can be tuned"):
        KNeighborsRegressor("auto").fit([[1]], [1])
