"""Comparisons with scikit-learn, on tables large enough to use every search strategy."""

import doctest
import pickle
import sys
import warnings

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import sklearn.impute
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from sklearn import neighbors as sklearn_neighbors
from sklearn.utils.estimator_checks import check_estimator

from nearkin import neighbors as nearkin_neighbors

rng = np.random.default_rng(0)
MIXING = rng.normal(size=(5, 5))
COVARIANCE = MIXING @ MIXING.T
METRICS = [
    *({"metric": name} for name in ("l1", "l2", "cityblock", "chebyshev", "cosine", "sqeuclidean", "correlation")),
    *({"p": p} for p in (1, 2, 3, 1.5, np.inf)),
    *({"p": p, "metric_params": {"w": np.array([2, 0, 1, 0.5, 7])}} for p in (1, 2, 3)),
    {"metric": "seuclidean", "metric_params": {"V": np.array([2, 1e-3, 1, 0.5, 70])}},
    {"metric": "mahalanobis", "metric_params": {"VI": np.linalg.inv(COVARIANCE)}},
    {"metric": "mahalanobis", "metric_params": {"V": COVARIANCE}},
    {"metric": "mahalanobis", "metric_params": {"VI": MIXING[:, :3] @ MIXING[:, :3].T}},
    {"metric": "haversine"},
]


def make_table(row_count=2000, column_count=5, seed=1):
    return np.random.default_rng(seed).normal(size=(row_count, column_count))


def make_estimator_pair(name, **options):
    return getattr(nearkin_neighbors, name)(**options), getattr(sklearn_neighbors, name)(**options)


def assert_same_graph(graph, expected):
    assert type(graph) is type(expected)
    assert (graph.shape, graph.dtype) == (expected.shape, expected.dtype)
    graph, expected = graph.sorted_indices(), expected.sorted_indices()
    assert_array_equal(graph.indptr, expected.indptr)
    assert_array_equal(graph.indices, expected.indices)
    assert_allclose(graph.data, expected.data, rtol=1e-7, atol=1e-12)


@pytest.mark.parametrize("options", METRICS, ids=lambda options: str(options.get("metric", options.get("p"))))
def test_each_metric_uses_the_engine_and_matches_scikit_learn(options):
    X = make_table(1200, 2) / 3 if options.get("metric") == "haversine" else make_table(1200)
    X, queries = X[:1000], X[1000:]
    model, oracle = (estimator.fit(X) for estimator in make_estimator_pair("NearestNeighbors", **options))
    assert model._engine is not None
    assert (model.effective_metric_, model._fit_method) == (oracle.effective_metric_, oracle._fit_method)
    for query_rows in queries, None:
        (distances, indices), (expected, expected_indices) = model.kneighbors(query_rows), oracle.kneighbors(query_rows)
        assert_array_equal(indices, expected_indices)
        assert_allclose(distances, expected, rtol=1e-7, atol=1e-12)
        radius = 1.01 * np.median(expected[:, -1])
        assert_same_graph(
            *(estimator.radius_neighbors_graph(query_rows, radius, "distance") for estimator in (model, oracle))
        )
    assert not model.kneighbors(X[7:8], 1)[0].any()


@pytest.mark.parametrize("column_count", [2, pytest.param(40, marks=pytest.mark.slow)])
@pytest.mark.parametrize("repeat_count", [1, 20])
def test_radius_search_is_complete_under_varying_density(column_count, repeat_count):
    """A dense cluster overflows the result buffer sized for typical queries, and duplicate rows are deduplicated."""
    X = np.vstack([make_table(1800 // repeat_count, column_count), 0.01 * make_table(40, column_count, 2)]).repeat(
        repeat_count, axis=0
    )
    X = np.random.default_rng(3).permutation(
        np.vstack([X, np.zeros((60, column_count)) + 0.001 * make_table(60, column_count, 4)])
    )
    distance_matrix = cdist(X, X)
    radius = 1.0001 * np.quantile(distance_matrix[distance_matrix > 0.5 * (column_count > 2)], 0.002)
    model = nearkin_neighbors.NearestNeighbors(radius=radius).fit(X)
    for query_rows in X, None:
        by_row, nearest_first = (
            model.radius_neighbors(query_rows),
            model.radius_neighbors(query_rows, sort_results=True),
        )
        for query, oracle_distances in enumerate(distance_matrix):
            expected = np.flatnonzero((oracle_distances <= radius) & ((query_rows is X) | (np.arange(len(X)) != query)))
            assert by_row[1][query].tolist() == expected.tolist()
            assert (
                nearest_first[1][query].tolist() == expected[oracle_distances[expected].argsort(kind="stable")].tolist()
            )
        assert_allclose(np.concatenate(by_row[0]), np.concatenate(list(map(np.take, distance_matrix, by_row[1]))))


def test_squared_distances_between_integers_are_exact():
    X = np.random.default_rng(0).integers(0, 9, (300, 3))
    graph = nearkin_neighbors.radius_neighbors_graph(X, 13, mode="distance", metric="sqeuclidean").toarray()
    distance_matrix = cdist(X, X, "sqeuclidean")
    assert_array_equal(graph, np.where(distance_matrix <= 13, distance_matrix, 0))


@pytest.mark.filterwarnings("ignore:One or more samples", "ignore:Outlier label")
@pytest.mark.parametrize("weights", ["uniform", "distance", lambda distances: 1 / (1 + distances)])
@pytest.mark.parametrize("output_shape", [(), (3,)])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("KNeighborsClassifier", {"n_neighbors": 4}),
        ("KNeighborsRegressor", {}),
        ("RadiusNeighborsClassifier", {"radius": 0.4, "outlier_label": 20}),
        ("RadiusNeighborsClassifier", {"radius": 0.4, "outlier_label": -1}),
        ("RadiusNeighborsRegressor", {"radius": 0.4}),
    ],
)
def test_predictions_match_scikit_learn(name, options, output_shape, weights):
    X = make_table(1500, 3)
    queries = np.vstack([make_table(500, 3, 2), X[:20]])
    y = 10 * np.random.default_rng(0).integers(1, 5, (len(X), *output_shape))
    y = y.astype(np.float32) if "Regressor" in name else y
    model, oracle = (estimator.fit(X, y) for estimator in make_estimator_pair(name, weights=weights, **options))
    predictions, expected = model.predict(queries), oracle.predict(queries)
    assert_allclose(predictions, expected, rtol=1e-6)
    assert (predictions.dtype, predictions.shape) == (expected.dtype, expected.shape)
    if "Classifier" in name:
        assert_allclose(model.predict_proba(None), oracle.predict_proba(None))


def test_query_without_neighbors_predicts_nan_for_integer_targets():
    model = nearkin_neighbors.RadiusNeighborsRegressor().fit([[0], [1]], [1, 2])
    with pytest.warns(UserWarning, match="no neighbors"):
        assert_array_equal(model.predict([[0.5], [9]]), [1.5, np.nan])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_outlier_scores_match_scikit_learn(dtype):
    X, queries = make_table(8000, 3).astype(dtype), make_table(9, 3, 2).astype(dtype)
    model, oracle = (estimator.fit(X) for estimator in make_estimator_pair("LocalOutlierFactor", novelty=True))
    assert_allclose(model.negative_outlier_factor_, oracle.negative_outlier_factor_, rtol=1e-6, strict=True)
    assert_allclose(model.score_samples(queries), oracle.score_samples(queries), rtol=1e-6, strict=True)


@pytest.mark.parametrize("interface", ["spmatrix", "sparray"])
@pytest.mark.parametrize("mode", ["connectivity", "distance"])
def test_graphs_match_scikit_learn(mode, interface):
    settings = {"sparse_interface": interface} if "sparse_interface" in sklearn.get_config() else {}
    with sklearn.config_context(**settings):
        for name, k_or_radius in ("kneighbors_graph", 7), ("radius_neighbors_graph", 1.0):
            graphs = (
                getattr(library, name)(make_table(), k_or_radius, mode=mode, include_self="auto")
                for library in (nearkin_neighbors, sklearn_neighbors)
            )
            assert_same_graph(*graphs)


def capture_outcome(library, options, X, call):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            result = np.concatenate(call(library.NearestNeighbors(**options).fit(X))[0]).round(9).tolist()
        except (ValueError, TypeError, np.linalg.LinAlgError) as error:
            result = type(error), str(error)
    return repr(result), {str(warning.message) for warning in caught}


SMALL_TABLE = make_table(40, 2)
FRAME = pd.DataFrame(SMALL_TABLE, columns=["a", "b"])


@pytest.mark.parametrize(
    ("options", "X", "queries"),
    [
        ({}, SMALL_TABLE, scipy.sparse.csr_array(SMALL_TABLE)),
        ({"algorithm": "brute"}, SMALL_TABLE, scipy.sparse.csr_array(SMALL_TABLE)),
        ({"algorithm": "kd_tree"}, scipy.sparse.csr_array(SMALL_TABLE), SMALL_TABLE),
        ({}, SMALL_TABLE, [[np.nan, 1]]),
        ({}, SMALL_TABLE, [[1, 2, 3]]),
        ({}, SMALL_TABLE, np.empty((0, 2))),
        ({}, [[np.inf, 1]], SMALL_TABLE),
        ({}, SMALL_TABLE[:3], SMALL_TABLE),
        ({}, FRAME, FRAME[["b", "a"]]),
        ({}, FRAME, SMALL_TABLE),
        ({"p": 0.5}, SMALL_TABLE, SMALL_TABLE),
        ({"p": 0.5, "algorithm": "kd_tree"}, SMALL_TABLE, SMALL_TABLE),
        ({"metric_params": {"w": [1, 2]}, "algorithm": "kd_tree"}, SMALL_TABLE, SMALL_TABLE),
        ({"metric_params": {"w": [1, -2]}}, SMALL_TABLE, SMALL_TABLE),
        ({"metric_params": {"w": [1, 2, 3]}}, SMALL_TABLE, SMALL_TABLE),
        ({"metric": "cosine", "algorithm": "kd_tree"}, SMALL_TABLE, SMALL_TABLE),
        ({"metric": "seuclidean"}, SMALL_TABLE, SMALL_TABLE),
        ({"metric": "mahalanobis"}, SMALL_TABLE, SMALL_TABLE),
        ({"metric": "mahalanobis", "metric_params": {"V": np.ones((2, 2))}}, SMALL_TABLE, SMALL_TABLE),
        ({"metric": "correlation"}, make_table(40, 3), [[1, 1, 1]]),
        ({"metric": "haversine"}, SMALL_TABLE / 9, 50 * SMALL_TABLE),
        ({"metric": "haversine"}, make_table(40, 3), make_table(40, 3)),
        ({"metric": "canberra"}, SMALL_TABLE, SMALL_TABLE),
    ],
)
def test_irregular_input_matches_scikit_learn_result_warning_or_error(options, X, queries):
    for call in lambda model: model.kneighbors(queries), lambda model: model.radius_neighbors(queries, 0.3, True, True):
        assert capture_outcome(nearkin_neighbors, options, X, call) == capture_outcome(
            sklearn_neighbors, options, X, call
        )


def test_large_fallback_search_uses_all_cores():
    model = nearkin_neighbors.NearestNeighbors(metric="canberra").fit(make_table(2500, 2))
    assert (model._with_all_cores(None).n_jobs, model._with_all_cores(SMALL_TABLE).n_jobs, model.n_jobs) == (
        -1,
        None,
        None,
    )
    assert_array_equal(
        model.kneighbors(), sklearn_neighbors.NearestNeighbors(metric="canberra").fit(make_table(2500, 2)).kneighbors()
    )


def test_fitted_estimator_can_be_pickled_refitted_and_passed_to_scikit_learn():
    X, model = make_table(), nearkin_neighbors.NearestNeighbors()
    expected = sklearn_neighbors.NearestNeighbors().fit(X).kneighbors(X[:9])[1]
    pickled = pickle.dumps(model.fit(X))
    assert len(pickled) < 1.1 * X.nbytes
    assert pickle.loads(pickled)._engine is not None
    for estimator in pickle.loads(pickled), sklearn_neighbors.NearestNeighbors().fit(model), model.set_params(n_jobs=1):
        assert_array_equal(estimator.kneighbors(X[:9])[1], expected)
    assert model.fit(scipy.sparse.csr_array(X[:50])).kneighbors(X[:9])[1].max() < 50
    assert_array_equal(
        sklearn_neighbors.NearestNeighbors().fit(model.fit(X[::-1])).kneighbors(X[:9])[1], len(X) - 1 - expected
    )


# The others are scikit-learn's own objects.
OWN_NAMES = [
    name
    for name in nearkin_neighbors.__all__
    if getattr(nearkin_neighbors, name) is not getattr(sklearn_neighbors, name, None)
]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", [name for name in OWN_NAMES if hasattr(getattr(nearkin_neighbors, name), "fit")])
def test_passes_the_same_estimator_checks_as_scikit_learn(name):
    def find_failed_checks(library):
        results = check_estimator(getattr(library, name)(), on_fail=None)
        return {result["check_name"] for result in results if result["status"] == "failed"}

    if failed := find_failed_checks(nearkin_neighbors):
        assert failed <= find_failed_checks(sklearn.impute if name == "KNNImputer" else sklearn_neighbors)


@pytest.mark.parametrize("name", OWN_NAMES)
def test_each_public_name_has_a_passing_doctest(name):
    public_object = getattr(nearkin_neighbors, name)
    (example, *_) = doctest.DocTestFinder(recurse=False).find(
        public_object, module=sys.modules[public_object.__module__]
    )
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted
    assert not failed
