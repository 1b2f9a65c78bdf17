import tracemalloc

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import impute

from nearkin.neighbors import KNNImputer


def add_missing_values(X, missing_fraction, seed=0):
    return np.where(np.random.default_rng(seed).random(X.shape) < missing_fraction, np.nan, X)


def impute_by_brute_force(X, k):
    """Impute from exact differences, avoiding the cancellation in scikit-learn's dot products. Ties go by row index."""
    imputed = X.copy()
    for row, column in np.argwhere(np.isnan(X)):
        squares = (X - X[row]) ** 2
        shared_counts = np.isfinite(squares).sum(axis=1)
        donors = np.flatnonzero(np.isfinite(X[:, column]) & (shared_counts > 0))
        scores = np.nan_to_num(squares[donors]).cumsum(axis=1)[:, -1] / shared_counts[donors]
        nearest = donors[scores.argsort(kind="stable")[:k]]
        imputed[row, column] = X[nearest, column].mean() if len(nearest) else np.nanmean(X[:, column])
    return imputed


@pytest.mark.parametrize("weights", ["uniform", "distance", lambda distances: 1 / (1 + distances)])
@pytest.mark.parametrize(
    ("row_count", "column_count", "missing_fraction", "k"),
    [(700, 6, 0.1, 5), (300, 70, 0.5, 1), (200, 4, 0.7, 12), (30, 3, 0.4, 100)],
)
def test_imputed_values_match_scikit_learn(row_count, column_count, missing_fraction, k, weights):
    X = add_missing_values(np.random.default_rng(row_count).normal(size=(row_count, column_count)), missing_fraction)
    stored, queries = X[: 2 * row_count // 3], X[row_count // 2 :]
    model, oracle = (
        imputer_class(n_neighbors=k, weights=weights).fit(stored) for imputer_class in (KNNImputer, impute.KNNImputer)
    )
    assert_allclose(model.transform(queries), oracle.transform(queries), rtol=1e-6, atol=1e-9)


@pytest.mark.parametrize(
    "distribution", ["ties", "far", "tiny", "huge", "units", "outliers", "clumps", "sorted", "rare"]
)
def test_rounding_in_the_candidate_filter_never_changes_a_donor(distribution):
    rng = np.random.default_rng(1)
    X = rng.normal(size=(500, 5))
    X = {
        "ties": X.round(),
        "far": X + 1e12,
        "tiny": X * 1e-120,
        "huge": X * 1e120,
        "units": X * [1e-20, 1e-20, 1e-20, 1, 1e20],
        "outliers": np.where(rng.random(X.shape) < 0.1, 1e40 * X, X),
        "clumps": X + 1e7 * rng.integers(-2, 3, (500, 1)),
        "sorted": np.sort(X, axis=0),
        "rare": np.where(np.arange(500)[:, None] < [500, 500, 500, 40, 3], X, np.nan),
    }[distribution]
    X = add_missing_values(X, 0.2)
    assert_allclose(
        KNNImputer(n_neighbors=4).fit_transform(X),
        impute_by_brute_force(X, 4),
        rtol=1e-14 if distribution == "far" else 1e-11,
    )


@pytest.mark.parametrize("keep_empty_features", [False, True])
@pytest.mark.parametrize("missing_values", [np.nan, -1])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_frames_indicators_and_empty_columns_match_scikit_learn(dtype, missing_values, keep_empty_features):
    frame = pd.DataFrame(add_missing_values(np.random.default_rng(0).random((60, 7)), 0.1), columns=list("abcdefg"))
    frame = frame.assign(c=np.nan).fillna(missing_values).astype(dtype).set_axis(range(100, 160))
    original = frame.copy()
    options = {"missing_values": missing_values, "keep_empty_features": keep_empty_features, "add_indicator": True}
    output = "default" if keep_empty_features else "pandas"  # scikit-learn leaves an empty column without a name.
    models = (
        imputer_class(**options).set_output(transform=output) for imputer_class in (KNNImputer, impute.KNNImputer)
    )
    pd.testing.assert_frame_equal(*(pd.DataFrame(model.fit_transform(frame)) for model in models))
    pd.testing.assert_frame_equal(frame, original)


def test_in_place_imputation_does_not_reuse_imputed_values():
    X = add_missing_values(np.random.default_rng(0).normal(size=(3000, 4)), 0.3)
    expected = KNNImputer().fit_transform(X)
    KNNImputer(copy=False).fit_transform(X)
    assert_array_equal(X, expected)


def test_peak_memory_is_a_small_multiple_of_the_table():
    X = add_missing_values(np.random.default_rng(0).normal(size=(12_000, 10)), 0.1)
    model = KNNImputer().fit(X)
    model.transform(X[:50])
    tracemalloc.start()
    model.transform(X)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20 * X.nbytes  # The full distance matrix would take 780 * X.nbytes.
