"""Tests against published results and recorded reference errors, on data sets that come with a package."""

import numpy as np
import pytest
from data import ROOT, get_shared_path
from sklearn.datasets import load_digits, load_iris
from sklearn.model_selection import train_test_split

from nearkin import KNeighborsClassifier, NearkinClassifier, NearkinRegressor


def test_digits_accuracy_matches_the_published_value():
    """scikit-learn's "Digits Classification Exercise" prints "KNN score: 0.961111"."""
    X, y = load_digits(return_X_y=True)
    train_count = int(0.9 * len(y))
    model = KNeighborsClassifier(5).fit(X[:train_count], y[:train_count])
    assert round(model.score(X[train_count:], y[train_count:]), 6) == 0.961111


def test_iris_accuracy_matches_the_published_value():
    """The example in the docstring of scikit-learn's NeighborhoodComponentsAnalysis, before it learns a metric."""
    X, y = load_iris(return_X_y=True)
    X_train, X_test, y_train, y_test = train_test_split(X, y, stratify=y, test_size=0.7, random_state=42)
    assert round(KNeighborsClassifier(3).fit(X_train, y_train).score(X_test, y_test), 6) == 0.933333


def test_learned_model_error_is_below_catboosts_in_geometric_mean(monkeypatch):
    """Uses the first tables of the accuracy benchmark that are small enough to fit quickly."""
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    import protocol

    ratios = []
    for name in ("swiss_labor", "credit_card", "carseats", "grinnell_houses"):
        problem = protocol.load_problem(name)
        model = (NearkinRegressor if problem.is_regression else NearkinClassifier)()
        error = problem.compute_error(problem.predict(model.fit(problem.train, problem.train_targets)))
        ratios.append(error / protocol.load_manifest()[name]["reference_error"]["catboost"])
    assert np.exp(np.mean(np.log(ratios))) < 1, ratios


@pytest.mark.parametrize(("ci", "expected_exception"), [("true", pytest.fail.Exception), ("", pytest.skip.Exception)])
def test_absent_data_fails_in_ci_and_is_skipped_elsewhere(ci, expected_exception, monkeypatch):
    monkeypatch.setenv("CI", ci)
    with pytest.raises((pytest.fail.Exception, pytest.skip.Exception), match="needs") as exception_info:
        get_shared_path("no such table.csv")
    assert exception_info.type is expected_exception
