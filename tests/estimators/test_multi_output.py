"""Multi-output targets and neighbor graphs, checked against scikit-learn and against single-target fits."""

import copy

import numpy as np
import pandas as pd
import polars as pl
import pytest
from command import run_cli
from marks import mark_slow
from sklearn import neighbors

import nearkin
from nearkin import KNeighborsClassifier, KNeighborsRegressor, NearkinClassifier, NearkinError, NearkinRegressor

rng = np.random.default_rng(0)
X, QUERIES, Y = rng.normal(size=(80, 3)), rng.normal(size=(20, 3)), rng.normal(size=(80, 2))


@pytest.mark.parametrize("convert_targets", [np.asarray, np.ndarray.tolist, pd.DataFrame, pl.DataFrame])
def test_multi_output_regression_matches_scikit_learn(convert_targets):
    model = KNeighborsRegressor(4, weights="distance", leaf_size=10).fit(X, convert_targets(Y))
    reference = neighbors.KNeighborsRegressor(4, weights="distance").fit(X, Y)
    assert model.predict(QUERIES) == pytest.approx(reference.predict(QUERIES))
    assert model.score(QUERIES, convert_targets(Y[:20])) == pytest.approx(reference.score(QUERIES, Y[:20]))
    expected = reference.set_params(n_neighbors=9).predict(QUERIES)
    assert model.set_params(n_neighbors=9).predict(QUERIES) == pytest.approx(expected)
    assert model.fit(X, Y[:, 0]).predict(QUERIES).shape == (20,)


def test_multi_output_classification_matches_scikit_learn():
    labels = np.where(Y > 0, "up", "down")
    model, reference = KNeighborsClassifier(3).fit(X, labels), neighbors.KNeighborsClassifier(3).fit(X, labels)
    assert model.predict(QUERIES).tolist() == reference.predict(QUERIES).tolist()
    assert np.array(model.predict_proba(QUERIES)) == pytest.approx(np.array(reference.predict_proba(QUERIES)))
    assert np.array_equal(model.classes_, reference.classes_)
    assert model.score(QUERIES, labels[:20]) == (reference.predict(QUERIES) == labels[:20]).all(axis=1).mean()


def test_multi_output_explain_error_refers_to_estimators_attribute():
    model = KNeighborsRegressor().fit(X, Y)
    with pytest.raises(NearkinError, match="estimators_"):
        model.explain(QUERIES)
    assert len(model.estimators_[1].explain(QUERIES)) == 20


@pytest.mark.parametrize("mode", ["connectivity", "distance"])
@pytest.mark.parametrize("queries", [None, QUERIES], ids=["stored", "new"])
def test_kneighbors_graph_matches_scikit_learn(queries, mode):
    model, reference = KNeighborsRegressor(4).fit(X, Y), neighbors.KNeighborsRegressor(4).fit(X, Y)
    expected = reference.kneighbors_graph(queries, mode=mode).toarray()
    assert model.kneighbors_graph(queries, mode=mode).toarray() == pytest.approx(expected)


@pytest.fixture(scope="module", params=[KNeighborsRegressor, mark_slow(NearkinRegressor)])
def fitted_regressors(request):
    """An estimator of two named targets, one with missing values, and an estimator fitted on each target alone."""
    targets = pd.DataFrame({"price": X[:, 0] + Y[:, 0] / 9, "rent": np.where(X[:, 2] > 1, np.nan, X[:, 1])})
    return request.param().fit(X, targets), [request.param().fit(X, targets[name]) for name in targets]


def test_each_target_is_predicted_as_if_fitted_alone(fitted_regressors):
    model, references = fitted_regressors
    for index, reference in enumerate(references):
        assert np.array_equal(model.predict(QUERIES)[:, index], reference.predict(QUERIES))
        assert np.array_equal(model.predict_interval(QUERIES, 0.8)[:, index], reference.predict_interval(QUERIES, 0.8))
    expected = np.mean([reference.score(QUERIES, QUERIES[:, index]) for index, reference in enumerate(references)])
    assert model.score(QUERIES, pl.DataFrame({"rent": QUERIES[:, 1], "price": QUERIES[:, 0]})) == expected
    with pytest.raises(NearkinError, match="some rows lack a target"):
        model.predict(None)


def test_a_flag_names_its_target_unless_all_targets_have_it():
    model = KNeighborsRegressor().fit(
        {"area": range(40)}, pl.DataFrame({"a": range(40), "b": [*range(20), *[None] * 20]})
    )
    assert model.flags({"area": [10.5]}) == [[]]
    assert (
        model.flags({"area": [35.5]})
        == [[f"b: {flag}" for flag in model.estimators_[1].flags({"area": [35.5]})[0]]]
        != [[]]
    )
    assert KNeighborsRegressor().fit(X, Y[:, [0, 0]]).flags([[9, 0, 0]]) == KNeighborsRegressor().fit(X, Y[:, 0]).flags(
        [[9, 0, 0]]
    )


def test_all_targets_are_saved_in_one_file(fitted_regressors, tmp_path):
    model, _ = fitted_regressors
    model.save(tmp_path / "model")
    loaded = nearkin.load(tmp_path / "model")
    assert repr(loaded) == repr(model)
    assert np.array_equal(loaded.predict_interval(QUERIES), model.predict_interval(QUERIES))
    assert "has 2 targets, and opens only in Python" in run_cli("inspect", tmp_path / "model").error


def test_add_updates_every_target_or_none(fitted_regressors):
    model, references = copy.deepcopy(fitted_regressors)
    expected = model.predict(QUERIES)
    for invalid_targets in ([[1, "many"]], [1]):
        with pytest.raises(NearkinError):
            model.add(QUERIES[:1], invalid_targets)
    assert np.array_equal(model.predict(QUERIES), expected)
    model.add(QUERIES, pd.DataFrame({"rent": QUERIES[:, 1], "price": QUERIES[:, 0]}))
    for index, reference in enumerate(references):
        assert np.array_equal(model.predict(X)[:, index], reference.add(QUERIES, QUERIES[:, index]).predict(X))


def test_single_target_methods_refer_to_estimators_attribute(fitted_regressors):
    model, _ = fitted_regressors
    arguments_by_method = {"explain": [X], "reasons": [X], "remove": [[0]]}
    for name in ("explain", "reasons", "remove", "report", "evaluate", "summary", "influence", "condense"):
        with pytest.raises(NearkinError, match=r"needs a single target, but y had 2.*estimators_"):
            getattr(model, name)(*arguments_by_method.get(name, []))


@pytest.mark.parametrize("estimator_class", [KNeighborsClassifier, mark_slow(NearkinClassifier)])
def test_each_classification_target_has_its_own_classes(estimator_class):
    labels = pl.DataFrame({"side": np.where(X[:, 0] > 0, "up", "down"), "size": np.digitize(X[:, 1], [-0.5, 0.5])})
    model, reference = estimator_class().fit(X, labels), estimator_class().fit(X, labels["size"])
    assert [classes.tolist() for classes in model.classes_] == [["down", "up"], [0, 1, 2]]
    assert model.predict(QUERIES)[:, 1].tolist() == reference.predict(QUERIES).tolist()
    assert np.array_equal(model.predict_proba(QUERIES)[1], reference.predict_proba(QUERIES))
    assert np.array_equal(model.predict_set(QUERIES)[1], reference.predict_set(QUERIES))
    assert model.score(X, labels.with_columns(side=None)) == reference.score(X, labels["size"])


def test_rates_require_a_single_target():
    with pytest.raises(NearkinError, match="units of one target"):
        NearkinRegressor(rates={0: 60}).fit(X, Y)
