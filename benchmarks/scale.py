"""Measure how the learned model's fit time grows with classes and columns, its prediction time, and its first fit.

    python benchmarks/scale.py            small tables, in about a minute
    python benchmarks/scale.py --full     10,000 rows of up to 1,000 classes; 300 rows of up to 20,000 columns
    python benchmarks/scale.py --first    the first ever fit, with nothing compiled

CatBoost's time is that of a few trees, scaled to its default of 1,000.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from functools import partial

import numpy as np
from catboost import CatBoostClassifier
from sklearn.impute import SimpleImputer
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from timing import format_duration, measure_best_time

from nearkin import NearkinClassifier

TIMED_TREE_COUNT = 5
FIRST_FIT_SCRIPT = """
import time, numpy
start = time.perf_counter()
import sklearn.neighbors
imported = time.perf_counter()
from nearkin import NearkinRegressor
X = numpy.random.default_rng(0).normal(size=(500, 6))
NearkinRegressor().fit(X, X[:, 0] * X[:, 1])
ratio = (time.perf_counter() - imported) / (imported - start)
print(f"The first fit takes {ratio:.1f}x the import of sklearn.neighbors")
"""


def make_clusters(row_count: int, column_count: int, class_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return (X, y) with one Gaussian cluster per class. The centres differ in at most 15 columns."""
    rng = np.random.default_rng(0)
    y, centers = (
        rng.permutation(row_count) % class_count,
        rng.normal(size=(class_count, column_count)) * (np.arange(column_count) < 15),
    )
    return centers[y] + rng.normal(size=(row_count, column_count)), y


def measure_fit_time(model, X: np.ndarray, y: np.ndarray) -> float:
    return measure_best_time(partial(model.fit, X, y), repeats=1)


def measure_class_scaling(row_count: int) -> None:
    times = {
        class_count: measure_fit_time(NearkinClassifier(), *make_clusters(row_count, 20, class_count))
        for class_count in (10, 300, 1000)
    }
    for class_count, seconds in times.items():
        print(
            f"{row_count:,} rows of {class_count:,} classes: "
            f"{format_duration(seconds)}, {seconds / times[10]:.1f}x the time of 10"
        )


def measure_column_scaling(row_count: int, column_counts: tuple[int, ...]) -> None:
    for column_count in column_counts:
        table = make_clusters(row_count, column_count, 2)
        one_tree_seconds, more_trees_seconds = (
            measure_fit_time(CatBoostClassifier(tree_count, verbose=False, allow_writing_files=False), *table)
            for tree_count in (1, 1 + TIMED_TREE_COUNT)
        )
        nearkin_seconds, catboost_seconds = (
            measure_fit_time(NearkinClassifier(), *table),
            one_tree_seconds + (more_trees_seconds - one_tree_seconds) * 999 / TIMED_TREE_COUNT,
        )
        print(
            f"{row_count:,} rows of {column_count:,} columns: {format_duration(nearkin_seconds)}, "
            f"{nearkin_seconds / catboost_seconds:.2f}x CatBoost's time"
        )


def measure_prediction_time(row_count: int) -> None:
    for column_count in 4, 30:
        X, y = make_clusters(row_count + 1000, column_count, 3)
        peer = make_pipeline(SimpleImputer(), StandardScaler(), KNeighborsClassifier(10, weights="distance"))
        nearkin_seconds, peer_seconds = (
            measure_best_time(partial(model.fit(X[:row_count], y[:row_count]).predict_proba, X[row_count:]))
            for model in (NearkinClassifier(), peer)
        )
        print(
            f"Predicting from {row_count:,} rows of {column_count} columns: "
            f"{nearkin_seconds / peer_seconds:.2f}x scikit-learn's time"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--full", action="store_true")
    parser.add_argument("--first", action="store_true")
    options = parser.parse_args()
    if options.first:
        with tempfile.TemporaryDirectory() as cache_directory:
            subprocess.run(
                [sys.executable, "-c", FIRST_FIT_SCRIPT],
                env=os.environ | {"NUMBA_CACHE_DIR": cache_directory},
                check=True,
            )
        return
    NearkinClassifier().fit(*make_clusters(200, 4, 40))  # This loads the kernels.
    measure_prediction_time(7500 if options.full else 2000)
    measure_class_scaling(10_000 if options.full else 2000)
    measure_column_scaling(*((300, (200, 2000, 20_000)) if options.full else (100, (20_000,))))


if __name__ == "__main__":
    main()
