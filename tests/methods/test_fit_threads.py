"""A learned fit gives the same model for any number of threads."""

import os

import numpy as np
import polars as pl
import pytest

from nearkin import NearkinClassifier, NearkinRegressor
from nearkin._runtime.lapack import invert_cholesky_factor

WORDS = ["oak", "walnut", "pine", "antique", "broken", "leather", "table", "chair", "desk", "shelf", "bench", "stool"]


def make_table(row_count, seed):
    """Return a table with text, a high-cardinality category and missing values, and its targets."""
    rng = np.random.default_rng(seed)
    words, shops = rng.integers(len(WORDS), size=(row_count, 3)), rng.integers(100, size=row_count)
    width, height = rng.random((2, row_count))
    table = pl.DataFrame(
        {
            "title": [" ".join(WORDS[word] for word in title_words) for title_words in words],
            "shop": [f"s{shop}" for shop in shops],
            "width": np.where(rng.random(row_count) < 0.1, np.nan, width),
            "height": height,
        }
    )
    return table, (words < 3).sum(axis=1) + shops % 3 + 3 * ((width > 0.5) ^ (height > 0.5)) + rng.random(row_count)


@pytest.mark.slow
@pytest.mark.parametrize("estimator", [NearkinRegressor, NearkinClassifier])
def test_predictions_have_the_same_bits_for_any_thread_count(estimator, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(7), raising=False)
    (table, targets), queries = make_table(700, seed=0), make_table(100, seed=1)[0]
    y = targets if estimator is NearkinRegressor else np.digitize(targets, [3, 5])
    results = []
    for n_jobs in 1, 2, 7:
        model = estimator(n_jobs=n_jobs, text=["title"]).fit(table, y)
        predict = model.predict if estimator is NearkinRegressor else model.predict_proba
        results.append(np.concatenate([predict(queries), predict(None)]).tobytes())
    assert results[0] == results[1] == results[2]


def test_inverse_cholesky_factor_matches_numpy():
    sample = np.random.default_rng(0).normal(size=(50, 20))
    matrix = sample.T @ sample
    np.testing.assert_allclose(invert_cholesky_factor(matrix), np.linalg.inv(np.linalg.cholesky(matrix)), atol=1e-12)
    assert (matrix == sample.T @ sample).all()
    assert invert_cholesky_factor(matrix - 40 * np.eye(20)) is None
