import numpy as np
import polars as pl
import pytest
from data import get_shared_path
from models import ESTIMATORS, REGRESSORS, get_fitted_model, make_mixed_table, predict_outputs

import nearkin
from nearkin import KNeighborsClassifier, KNeighborsRegressor, NearkinError


@pytest.mark.parametrize("ties", ["share", "first"])
@pytest.mark.parametrize("seed", range(6))
def test_condensed_classifier_is_consistent_on_training_rows(seed, ties):
    rng = np.random.default_rng(seed)
    labels = rng.integers(3, size=150)
    X = (rng.normal(size=(150, 2)) + 2.5 * labels[:, None]).round(seed % 3)
    model = KNeighborsClassifier(1 + seed // 3 * 4, ties=ties).fit(X, labels)
    condensed = model.condense()
    has_conflicting_label = ((X[:, None] == X).all(axis=2) & (labels[:, None] != labels)).any(axis=1)
    assert (condensed.predict(X) == labels)[~has_conflicting_label].all()
    assert condensed.summary()["rows"] < 75 < model.summary()["rows"]
    assert condensed.n_neighbors == condensed.n_neighbors_ == 1
    assert (condensed.kneighbors(X)[0][:, 0] == np.linalg.norm(X - X[condensed.kneighbors(X)[1][:, 0]], axis=1)).all()


def test_editing_removes_mislabelled_rows():
    rng = np.random.default_rng(0)
    X, queries = rng.uniform(-1, 1, (2, 1000, 2))
    model = KNeighborsClassifier(1).fit(X, (X[:, 0] > 0) ^ (rng.random(1000) < 0.1))
    unedited, edited = model.condense(), model.condense(edit=True)
    assert edited.summary()["rows"] < unedited.summary()["rows"] / 3
    assert edited.score(queries, queries[:, 0] > 0) > 0.94 > unedited.score(queries, queries[:, 0] > 0)
    assert unedited.summary()["error"]["accuracy"] < 0.85  # Its training accuracy is 100%.


def test_pen_digits_condense_to_a_tenth_of_the_rows():
    table = pl.read_csv(get_shared_path("tables/pendigits.csv"))
    train, test = table[:7494], table[7494:]
    model = KNeighborsClassifier(1).fit(train.drop("digit"), train["digit"])
    condensed = model.condense()
    assert condensed.summary()["rows"] <= 749
    assert condensed.score(test, test["digit"]) >= model.score(test, test["digit"]) - 0.02
    assert condensed.score(train, train["digit"]) == 1


@pytest.mark.slow
def test_condensed_regressor_stays_within_the_tolerance():
    rng = np.random.default_rng(0)
    X = rng.uniform(size=(9000, 2))
    y = np.sin(6 * X[:, 0]) + X[:, 1] + rng.normal(0, 0.3, 9000)
    model = KNeighborsRegressor(15).fit(X[:4000], y[:4000])
    models = [model, model.condense(), model.condense(tolerance=0.2)]
    errors = [np.sqrt(np.mean((estimator.predict(X[4000:]) - y[4000:]) ** 2)) for estimator in models]
    row_counts = [estimator.summary()["rows"] for estimator in models]
    assert row_counts[0] > 2 * row_counts[1] > 4 * row_counts[2]
    assert errors[1] < 1.04 * errors[0]
    assert errors[2] < 1.25 * errors[0]
    lower, upper = models[2].predict_interval(X[4000:]).T
    assert np.mean((lower < y[4000:]) & (y[4000:] < upper)) == pytest.approx(0.9, abs=0.04)


@pytest.mark.parametrize(
    "name",
    [
        name if name.startswith(("classic", "tuned")) else pytest.param(name, marks=pytest.mark.slow)
        for name in ESTIMATORS
    ],
)
def test_every_model_condenses_without_changing_the_original(name, tmp_path):
    model, queries = get_fitted_model(name), make_mixed_table(20, 1)[0]
    expected = predict_outputs(model, queries)
    model.condense(tolerance=0.2).save(tmp_path / "model")
    condensed = nearkin.load(tmp_path / "model")
    assert type(condensed) is type(model)
    assert condensed.summary()["rows"] < 340
    assert (predict_outputs(model, queries) == expected).all()
    frame = condensed.explain(queries).to_frame()
    assert frame["target"].to_list() == make_mixed_table(400)[1 if name in REGRESSORS else 2][frame["row"]].tolist()


def test_invalid_condense_requests_are_rejected():
    model = KNeighborsRegressor(1).fit([[0], [1], [2]], [0, 1, 2])
    with pytest.raises(NearkinError, match="tolerance"):
        model.condense(tolerance=-1)
    with pytest.raises(NearkinError, match="classic classifiers"):
        model.condense(edit=True)
    with pytest.raises(NearkinError, match="too few rows"):
        KNeighborsRegressor(1).fit([[0]], [0]).condense()
