"""The classic estimators, checked against a reference implementation and against scikit-learn."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
import textbook
from models import COLUMN_OPTIONS, make_mixed_table
from sklearn import neighbors
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, RobustScaler, StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from nearkin import KNeighborsClassifier, KNeighborsRegressor, NearkinError

WEIGHTINGS = ["uniform", "distance", "triangular", "epanechnikov", "gaussian"]


def make_grid_data(seed, row_count=60):
    """Return the generator, rows and queries on a grid (so with many repeats and ties), and their distance matrix."""
    rng = np.random.default_rng(seed)
    X, queries = rng.integers(4, size=(row_count, 2)) / 2, rng.integers(8, size=(25, 2)) / 4
    return rng, X, queries, np.sqrt(((queries[:, None] - X) ** 2).sum(axis=2))


@pytest.mark.parametrize("ties", ["share", "first"])
@pytest.mark.parametrize("weighting", WEIGHTINGS)
@pytest.mark.parametrize("k", [1, 4, 17, 60])
def test_weighted_predictions_match_the_reference(k, weighting, ties):
    rng, X, queries, distances = make_grid_data(k)
    y, labels, row_weights = rng.normal(size=60), rng.integers(3, size=60), rng.uniform(0.1, 5, 60)
    parameters = {"n_neighbors": k, "weights": weighting, "ties": ties}
    expected = np.array(
        [textbook.compute_weights(query_distances, k, weighting, ties, row_weights) for query_distances in distances]
    )
    assert KNeighborsRegressor(**parameters).fit(X, y, row_weights).predict(queries) == pytest.approx(expected @ y)
    votes = expected @ np.eye(3)[labels] * [1, 3, 0.5]
    classifier = KNeighborsClassifier(**parameters, class_weight={1: 3, 2: 0.5}).fit(X, labels, row_weights)
    assert classifier.predict_proba(queries) == pytest.approx(votes / votes.sum(axis=1, keepdims=True))


@pytest.mark.parametrize("ties", ["share", "first"])
@pytest.mark.parametrize("rule", ["nearest", "next", "weighted"])
@pytest.mark.parametrize("seed", range(8))
def test_tie_breaking_matches_the_reference(seed, rule, ties):
    rng, X, queries, distances = make_grid_data(seed, 24)
    labels, k = rng.integers(2 + seed % 2, size=24), 1 + seed % 4
    model = KNeighborsClassifier(k, tie_break=rule, ties=ties).fit(X, labels)
    expected = [textbook.predict_class(query_distances, labels, k, rule, ties) for query_distances in distances]
    assert model.predict(queries).tolist() == expected
    assert model.predict_proba(queries).sum(axis=1) == pytest.approx(1, abs=1e-14)


def test_unbreakable_tie_selects_the_first_class():
    X = np.repeat(np.arange(300.0), 2)[:, None]
    assert KNeighborsClassifier(2, tie_break="next").fit(X, ["b", "a"] * 300).predict([[7.3]]) == ["a"]


@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "chebyshev", "minkowski", "cosine"])
@pytest.mark.parametrize(
    ("scale", "scaler"),
    [("none", "passthrough"), ("standard", StandardScaler()), ("range", MinMaxScaler()), ("robust", RobustScaler())],
)
def test_results_match_scikit_learn_without_ties(metric, scale, scaler):
    rng = np.random.default_rng(0)
    X, queries = np.split(rng.lognormal(size=(250, 4)) * [1, 10, 0.1, 3], [200])
    parameters = {"metric": metric, "weights": "distance", "p": 3 if metric == "minkowski" else 2}
    model = KNeighborsRegressor(scale=scale, **parameters).fit(X, y := rng.normal(size=200))
    reference = make_pipeline(scaler, neighbors.KNeighborsRegressor(**parameters)).fit(X, y)
    assert model.predict(queries) == pytest.approx(reference.predict(queries))
    for actual, expected in zip(model.kneighbors(), reference[-1].kneighbors(), strict=True):
        assert actual == pytest.approx(expected)
    model = KNeighborsClassifier(scale=scale, **parameters).fit(X, y > 0)
    reference = make_pipeline(scaler, neighbors.KNeighborsClassifier(**parameters)).fit(X, y > 0)
    assert model.predict_proba(queries) == pytest.approx(reference.predict_proba(queries))


@pytest.mark.parametrize("algorithm", ["auto", "kd_tree", "brute"])
@pytest.mark.parametrize("p", [1, 2])
def test_mixed_type_distances_match_the_reference(p, algorithm):
    table, y, _ = make_mixed_table(130, missing_fraction=0.1)
    table = table.with_columns(pl.col("hour").fill_null(23))
    train, queries = table[:120], table[120:].with_columns(pl.col("colour").replace("red", "unseen"))
    weights = {"size": 0.5, "colour": 900, "grade": 30, "garden": 200, "sold": 0.01, "hour": 4, "lat": 0.002}
    model = KNeighborsRegressor(120, p=p, feature_weights=weights, algorithm=algorithm, **COLUMN_OPTIONS).fit(
        train, y[:120]
    )
    train_columns, query_columns = (
        {name: frame[name].to_physical().cast(float).to_numpy() for name in ("size", "grade", "sold")}
        for frame in (train, queries)
    )

    def compute_distance(query_index, row_index):
        query_values, row_values = queries.row(query_index, named=True), train.row(row_index, named=True)
        terms = {
            name: query_values[name] is None or query_values[name] != row_values[name] for name in ("colour", "garden")
        }
        for name, column in train_columns.items():
            terms[name] = textbook.compute_numeric_difference(
                query_columns[name][query_index], column[row_index], column
            )
        hour_difference = query_values["hour"] - row_values["hour"]
        terms["hour"] = min(hour_difference % 24, -hour_difference % 24)
        terms["lat"] = textbook.compute_great_circle_distance(
            (query_values["lat"], query_values["lon"]), (row_values["lat"], row_values["lon"])
        )
        return sum(weights[name] * term**p for name, term in terms.items()) ** (1 / p)

    expected = np.sort(
        [[compute_distance(query_index, row_index) for row_index in range(120)] for query_index in range(10)]
    )
    assert model.kneighbors(queries)[0] == pytest.approx(expected)
    assert model.kneighbors(queries, 3)[0] == pytest.approx(expected[:, :3])


@pytest.mark.parametrize("seed", range(3))
def test_intervals_are_invariant_to_row_order_column_order_and_level_names(seed):
    table, y, _ = make_mixed_table(300, seed)
    table = table.drop("lat", "lon", "sold").with_columns(pl.col("size") // 20)
    order = np.random.default_rng(seed).permutation(250)
    renamed = table.with_columns(pl.col("colour").replace({"red": "aqua", "blue": "zinc"}))[:, ::-1]
    model = KNeighborsRegressor("auto", scale="auto").fit(table[:250], y[:250])
    permuted_model = KNeighborsRegressor("auto", scale="auto").fit(renamed[order], y[order])
    expected = permuted_model.predict_interval(renamed[250:])
    assert model.predict_interval(table[250:]) == pytest.approx(expected, rel=1e-9)


def test_predictions_are_bit_identical_after_shuffling_rows():
    rng, X, queries, _ = make_grid_data(0, 500)
    y, weights, order = rng.normal(size=500), rng.random(500), rng.permutation(500)
    model = KNeighborsRegressor(70).fit(X, y, weights)
    permuted_model = KNeighborsRegressor(70).fit(X[order], y[order], weights[order])
    assert model.predict(queries).tolist() == permuted_model.predict(queries).tolist()


def test_skipped_rows_do_not_shift_row_ids():
    model = KNeighborsRegressor(2).fit([[0], [1], [2], [3], [4]], [np.nan, 10, 20, 30, 40], [1, 1, 0, 1, 1])
    assert model.predict([[0]]) == [20]
    assert model.kneighbors([[0]], return_distance=False).tolist() == [[1, 3]]
    assert model.summary()["skipped_rows"] == {"without a target": 1, "with a weight of zero": 1}


def test_balanced_class_weights_equalize_the_vote():
    model = KNeighborsClassifier(10, class_weight="balanced").fit(np.arange(10)[:, None], [0] * 9 + [1])
    assert model.predict_proba([[3]]) == pytest.approx(np.array([[0.5, 0.5]]))


def test_model_shares_no_memory_with_inputs_or_outputs():
    X, y, weights = np.arange(24.0).reshape(12, 2), np.arange(12.0), np.ones(12)
    model, query = KNeighborsRegressor(2).fit(X, y, weights), X[:3].copy()
    expected = model.predict(query).tolist(), model.predict_interval(query).tolist()
    X[:], y[:], weights[::2], model.predict(query)[:] = 0, 0, 9, 0
    assert (model.predict_interval(query).tolist(), model.predict(query).tolist()) == expected[::-1]
    query += 10
    assert model.predict_interval(query).tolist() != expected[1]


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"n_neighbors": 7}, "k = 7 .* only 6 rows"),
        ({"n_neighbors": range(1, 9)}, "k = 7 .* only 6 rows"),
        ({"n_neighbors": 0}, "whole number from 1"),
        ({"n_neighbors": 2.5}, "whole number from 1"),
        ({"n_neighbors": []}, "empty"),
        ({"weights": "gausian"}, "Did you mean 'gaussian'"),
        ({"metric": "cosine"}, "'b' is of kind category"),
        ({"metric": "haversine"}, "latitude and longitude"),
        ({"scale": "z"}, "Choose from"),
        ({"p": 0}, "p must be"),
        ({"window": 3}, "dtw"),
        ({"scoring": "accuracy"}, "scoring cannot be"),
        ({"feature_weights": {"c": 1}}, "not a feature"),
        ({"feature_weights": [1]}, "each of the 2 columns"),
        ({"feature_weights": [1, -1]}, "0 or more"),
        ({"feature_weights": [0, 0]}, "all 0"),
        ({"n_jobs": 0}, "n_jobs"),
    ],
)
def test_fit_rejects_invalid_parameters(parameters, message):
    table = pd.DataFrame({"a": [3.5, 1, 4, 1, 5, 9], "b": list("xyxyxy")})
    with pytest.raises(NearkinError, match=message):
        KNeighborsRegressor(**parameters).fit(table, np.arange(6.0))


def test_classifier_supports_pipeline_grid_search_and_pickle():
    X = np.random.default_rng(0).normal(size=(150, 3))
    pipeline = make_pipeline(StandardScaler(), KNeighborsClassifier())
    search = GridSearchCV(pipeline, {"kneighborsclassifier__n_neighbors": [5, 120]}).fit(X, X[:, 0] > 0.5)
    assert search.best_params_ == {"kneighborsclassifier__n_neighbors": 5}
    assert (pickle.loads(pickle.dumps(search)).predict_proba(X) == search.predict_proba(X)).all()


@parametrize_with_checks(
    [KNeighborsRegressor(), KNeighborsClassifier()],
    expected_failed_checks=lambda _: {"check_sample_weight_equivalence_on_dense_data": "k counts rows, not weight"},
)
def test_scikit_learn_checks(estimator, check):
    check(estimator)


def test_set_params_takes_effect_without_a_refit():
    X = np.arange(10.0)[:, None]
    model = KNeighborsRegressor(metric="l1", algorithm="ball_tree", weights=None).fit(X, X[:, 0])
    assert model.predict([[0]]) == [2]
    assert model.set_params(n_neighbors=2).predict([[0]]) == [0.5]
    assert model.set_params(weights="distance").predict([[0]]) == [0]


@pytest.mark.parametrize(("scale", "weight"), [(1e200, 1), (1, 1e200), (1, 1e-200)])
def test_fit_rejects_targets_and_weights_that_would_overflow(scale, weight):
    with pytest.raises(NearkinError, match="1e\\+100"):
        KNeighborsRegressor(1).fit([[0], [1]], [0, scale], [weight, weight])
