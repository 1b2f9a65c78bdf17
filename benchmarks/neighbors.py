"""Time `nearkin.neighbors` beside scikit-learn, both on all cores. Usage: neighbors.py [TABLE | handed-back ...]

A TABLE is the name of a public table, or DISTRIBUTION:ROWS:COLUMNS for synthetic rows from search_data.py.
"handed-back" selects the inputs for which nearkin falls back to scikit-learn. Each time covers the fit and the queries.
"same" is the fraction of the results that equal scikit-learn's; tied distances lower it.
"""

import sys
import warnings
from collections import defaultdict
from functools import partial
from types import SimpleNamespace

import numpy as np
import scipy.sparse
import sklearn.impute
import sklearn.neighbors
from search_data import TABLES_DIRECTORY, generate_rows, load_table_rows
from timing import compute_geometric_mean, format_duration, measure_best_time

import nearkin.neighbors

DEFAULT_TABLES = [
    "magic",
    "letter",
    "covertype_15k",
    "protein",
    "clustered:100000:8",
    "uniform:1000000:3",
    "handed-back",
]
SKLEARN = SimpleNamespace(**vars(sklearn.neighbors), KNNImputer=sklearn.impute.KNNImputer)
MAX_QUERIES = 100_000
MEDIAN_NEIGHBOR_COUNT = 30
"""The search radius is chosen so that the median row has this many neighbours."""
PAIRS_TO_IMPUTE = 100_000_000
"""Imputed rows times stored rows. scikit-learn would take hours to impute all of a large table."""


def make_tasks(X):
    """Return (group, name, task) tuples. A task takes a library and its `n_jobs`, and returns an array to compare."""
    rng = np.random.default_rng(0)
    query_count = min(len(X) // 4, MAX_QUERIES)
    targets = X @ rng.normal(size=(X.shape[1], 4)) + rng.normal(size=(len(X), 4))
    labels = np.digitize(targets, np.quantile(targets, [0.2, 0.4, 0.6, 0.8]))
    kth_distances = nearkin.NeighborIndex(X).query(X[:500], MEDIAN_NEIGHBOR_COUNT + 1)[0][:, -1]
    radius = 1.0001 * np.median(kth_distances)
    incomplete_X = np.where(rng.random(X.shape) < 0.1, np.nan, X)

    def build_kneighbors_graph(library, n_jobs):
        return library.kneighbors_graph(X, 15, mode="distance", n_jobs=n_jobs).sum(axis=1)

    def build_radius_graph(library, n_jobs):
        return library.radius_neighbors_graph(X, radius, mode="distance", n_jobs=n_jobs).sum(axis=1)

    def compute_outlier_factors(library, n_jobs):
        return library.LocalOutlierFactor(n_jobs=n_jobs).fit(X).negative_outlier_factor_

    def fit_predict(name, y, library, n_jobs, **options):
        model = getattr(library, name)(n_jobs=n_jobs, **options)
        return model.fit(X[query_count:], y[query_count:]).predict(X[:query_count])

    def impute_missing(library, n_jobs):
        return library.KNNImputer().fit(incomplete_X).transform(incomplete_X[: PAIRS_TO_IMPUTE // len(X)])

    fit_predict_radius = partial(fit_predict, radius=radius)
    return [
        ("graphs", "kneighbors_graph", build_kneighbors_graph),
        ("graphs", "radius_neighbors_graph", build_radius_graph),
        ("LOF", "LocalOutlierFactor", compute_outlier_factors),
        (
            "radius models",
            "classifier",
            partial(fit_predict_radius, "RadiusNeighborsClassifier", labels[:, 0], outlier_label=0),
        ),
        ("radius models", "regressor", partial(fit_predict_radius, "RadiusNeighborsRegressor", targets[:, 0])),
        ("several targets", "classifier", partial(fit_predict, "KNeighborsClassifier", labels)),
        ("several targets", "regressor", partial(fit_predict, "KNeighborsRegressor", targets)),
        ("KNNImputer", "a tenth missing", impute_missing),
    ]


def make_fallback_tasks():
    """Return tasks like those of `make_tasks`, for inputs that nearkin delegates to scikit-learn."""
    X = generate_rows("gaussian", 10_000, 10)
    cases = {
        "sparse": (scipy.sparse.random(10_000, 2000, density=0.005, format="csr", random_state=0), 3000, "cosine"),
        "precomputed": (sklearn.metrics.pairwise_distances(X[:5000]), 5000, "precomputed"),
        "canberra": (X, 3000, "canberra"),
        "a function": (X, 10, lambda a, b: abs(a - b).sum()),
    }

    def find_neighbors(rows, query_count, metric, library, n_jobs):
        return library.NearestNeighbors(metric=metric, n_jobs=n_jobs).fit(rows).kneighbors(rows[:query_count])[0]

    return [("handed back", name, partial(find_neighbors, *case)) for name, case in cases.items()]


def time_task(task, time_budget):
    """Return the best time of `task` in seconds, and its first result."""
    results = []
    return measure_best_time(lambda: results.append(task()), repeats=3, time_budget=time_budget), results[0]


def main(tables):
    warnings.simplefilter("ignore")
    for column_count in 3, 40:  # Compile, or load, the kernels of every search strategy.
        for *_, task in make_tasks(generate_rows("gaussian", 10_000, column_count)):
            task(nearkin.neighbors, None)
    ratios = defaultdict(list)
    for table in tables:
        data_name, *shape = table.split(":")
        if table == "handed-back":
            tasks = make_fallback_tasks()
        elif shape or TABLES_DIRECTORY.exists():
            tasks = make_tasks(generate_rows(data_name, *map(int, shape)) if shape else load_table_rows(data_name))
        else:
            print(f"{table}: skipped, as {TABLES_DIRECTORY} is absent")
            continue
        for group, name, task in tasks:
            time_budget = 2.0 if group == "handed back" else 0.5
            nearkin_seconds, actual = time_task(partial(task, nearkin.neighbors, None), time_budget)
            sklearn_seconds, expected = time_task(partial(task, SKLEARN, -1), time_budget)
            match_fraction = np.isclose(actual, expected, rtol=1e-6, atol=1e-6, equal_nan=True).mean()
            ratios[group].append(sklearn_seconds / nearkin_seconds)
            times = (
                f"{format_duration(nearkin_seconds):>9} {format_duration(sklearn_seconds):>9} "
                f"{sklearn_seconds / nearkin_seconds:7.2f}x"
            )
            print(f"{table:20} {group + ': ' + name:34} {times}  same {match_fraction:.1%}", flush=True)
    print()
    native_ratios = [
        ratio for group, group_ratios in ratios.items() if group != "handed back" for ratio in group_ratios
    ]
    for group, group_ratios in (ratios | {"all but handed back": native_ratios}).items():
        if group_ratios:
            print(
                f"{group:20} {compute_geometric_mean(group_ratios):7.2f}x in geometric mean, "
                f"{min(group_ratios):.2f}x at worst"
            )


if __name__ == "__main__":
    main(sys.argv[1:] or DEFAULT_TABLES)
