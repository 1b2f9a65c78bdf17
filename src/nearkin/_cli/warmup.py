"""Small jobs that `nearkin compile` runs to call every Numba kernel, so that each is compiled and cached."""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import numpy as np

import nearkin
from nearkin import neighbors

_METRIC_SETTINGS: list[dict[str, Any]] = [
    *({"metric": name} for name in ("euclidean", "manhattan", "chebyshev", "cosine", "haversine", "dtw")),
    *({"metric": "minkowski", "p": p} for p in (0.5, 3, 2.5)),
]
_ALGORITHMS = ("auto", "kd_tree", "brute")


@dataclass(frozen=True)
class WarmupJob:
    """A named function that is run only to compile the kernels that it calls."""

    name: str
    run: Callable[[], object]


def iter_warmup_jobs() -> Iterator[WarmupJob]:
    """Yield jobs that together call every kernel."""
    for settings in _METRIC_SETTINGS:
        yield WarmupJob(f"{settings['metric']} search", partial(_warm_up_search, settings))
    yield WarmupJob("inner_product search", _warm_up_inner_product)
    yield WarmupJob("int8 search", _warm_up_int8_scan)
    yield WarmupJob("many queries", _warm_up_query_sorting)
    for class_count in (0, 2, 3):
        task = "classifier" if class_count else "regressor"
        yield WarmupJob(f"classic {task}", partial(_warm_up_knn, class_count))
        yield WarmupJob(f"learned {task}", partial(_warm_up_learned, class_count))
    yield WarmupJob("boosted trees", _warm_up_boosted_trees)
    yield WarmupJob("text and vectors", _warm_up_text_and_vectors)
    yield WarmupJob("tables without a target", _warm_up_unsupervised)
    yield WarmupJob("forecasts", _warm_up_forecaster)
    yield WarmupJob("nearkin.neighbors", _warm_up_drop_in_classes)


def run_warmup_job(job: WarmupJob) -> None:
    """Run `job` with user warnings suppressed."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # They would describe the synthetic tables.
        job.run()


def _warm_up_search(settings: dict[str, Any]) -> None:
    """Compile the search kernels for the metric in `settings`.

    The search strategy depends on the dimension count, the dtype, repeated rows, k and the number of queries, so each
    of those is varied.
    """
    rng = np.random.default_rng(0)
    dimension_counts = [2] if settings["metric"] == "haversine" else [2, 3, 8, 40]
    for dimension_count, dtype, algorithm, repeat_count in product(
        dimension_counts, (np.float32, np.float64), _ALGORITHMS, (1, 50)
    ):
        X = np.repeat(rng.random((500 // repeat_count, dimension_count)), repeat_count, axis=0).astype(dtype)
        try:
            index = nearkin.NeighborIndex(X, algorithm=algorithm, **settings)
        except nearkin.NearkinError:
            if algorithm != "kd_tree":  # Some metrics do not support a k-d tree.
                raise
            continue
        for queries in (X[:1], X[:40]):
            distances, _ = index.query(queries, 5)
            index.query(queries, 200)
            index.query_radius(queries, float(distances.max()))
        if dimension_count == 2:
            index.query(None, 1)


def _warm_up_inner_product() -> None:
    """Compile the kernels of the inner product, for each dtype that its rows keep."""
    for dtype in (np.float16, np.float32, np.float64, np.int8, np.uint8):
        X = (100 * np.random.default_rng(0).random((500, 8))).astype(dtype)
        for queries in (X[:1], X[:40]):
            nearkin.NeighborIndex(X, "inner_product").query(queries, 5)


def _warm_up_int8_scan() -> None:
    """Compile the kernels of the int8 scan, which only a large search chooses, and of compact rows that repeat."""
    X = np.random.default_rng(0).standard_normal((40_000, 64), np.float32)
    nearkin.NeighborIndex(X, algorithm="brute").query(X[:1000], 1)
    nearkin.NeighborIndex(X[:1000, :2].astype(np.int8), algorithm="brute").query(None, 1)


def _warm_up_query_sorting() -> None:
    """Compile the kernels that sort a large batch of queries by their location in a large k-d tree."""
    for dtype in (np.float32, np.float64):
        X = np.random.default_rng(0).random((100_000, 3)).astype(dtype)
        nearkin.NeighborIndex(X, algorithm="kd_tree").query(X[:2000], 1)


def _make_table(class_count: int, row_count: int = 240) -> tuple[dict[str, Any], np.ndarray]:
    """Return a synthetic `(X, y)` with numeric, missing, categorical, cyclic, date and location columns.

    `y` has `class_count` classes of equal size, or is continuous if `class_count` is 0.
    """
    rng = np.random.default_rng(0)
    size = rng.random(row_count)
    category = rng.integers(3, size=row_count)
    days = rng.integers(700, size=row_count)
    X = {
        "size": size,
        "age": np.where(rng.random(row_count) < 0.1, np.nan, rng.random(row_count)),
        "kind": np.array(["a", "b", "c"])[category],
        "hour": rng.integers(24, size=row_count),
        "day": np.datetime64("2020-01-01") + days,
        "north": 50 + rng.random(row_count),
        "east": 10 + rng.random(row_count),
    }
    y = 3 * size + category + days / 700 + rng.normal(0, 0.3, row_count)
    return X, (y.argsort().argsort() * class_count // row_count if class_count else y)


_COLUMN_ROLES: dict[str, Any] = {"location": ("north", "east"), "cyclic": {"hour": 24}}


def _warm_up_knn(class_count: int) -> None:
    """Compile the kernels of the classic classifier, or of the classic regressor if `class_count` is 0."""
    estimator_class = nearkin.KNeighborsClassifier if class_count else nearkin.KNeighborsRegressor
    X, y = _make_table(class_count)
    X_numeric = {name: X[name] for name in ("size", "north", "east")}
    for algorithm in _ALGORITHMS:
        _call_model_methods(estimator_class(algorithm=algorithm).fit(X_numeric, y), X_numeric, y)
    for metric in ("euclidean", "manhattan", "chebyshev", "gower"):
        _call_model_methods(estimator_class(metric=metric, weights="distance", **_COLUMN_ROLES).fit(X, y), X, y)
    _call_model_methods(estimator_class(time="day").fit(X, y), X, y)
    estimator_class("auto", weights="auto", scale="auto").fit(X, y).condense()


def _warm_up_learned(class_count: int) -> None:
    """Compile the kernels of the learned classifier, or of the learned regressor if `class_count` is 0."""
    estimator_class = nearkin.NearkinClassifier if class_count else nearkin.NearkinRegressor
    X, y = _make_table(class_count)
    X["label"] = [f"row {index}" for index in range(len(y))]
    for settings in ({}, {"weights": "positive", "time": "day"}, {"comparables": 5}):
        _call_model_methods(estimator_class(**_COLUMN_ROLES, id="label", **settings).fit(X, y), X, y)


def _warm_up_boosted_trees() -> None:
    """Compile the boosted tree kernels, using a target with interactions, without which a fit discards the trees."""
    X = np.random.default_rng(0).random((400, 3))
    y = (X > 0.3).all(axis=1) + X[:, 0] / 10
    for comparables in None, 5:
        nearkin.NearkinRegressor(comparables=comparables).fit(X, y).explain(X[:1]).to_dict()


def _call_model_methods(model: Any, X: dict[str, Any], y: np.ndarray) -> None:
    """Call the fitted estimator's prediction and inspection methods, with and without filters, and add 3 rows to it."""
    last_rows = {name: values[-3:] for name, values in X.items()}
    for among in (None, nearkin.Filter(exclude=[0]), nearkin.Filter(within={"size": 0.1})):
        model.flags(X, among=among)
        model.explain(last_rows, among=among).to_dict()
    model.flags(None)
    model.summary()
    model.influence()
    new_rows = last_rows | ({"label": ["a", "b", "c"]} if "label" in X else {})
    model.add(new_rows, y[-3:], refit=False).predict(last_rows)


def _warm_up_text_and_vectors() -> None:
    """Compile the kernels for text columns and vector columns."""
    X, y = _make_table(0)
    rng, words = np.random.default_rng(0), [first + second for first in "abcdefgh" for second in ("one", "two")]
    X = {"size": X["size"], "title": [" ".join(rng.choice(words, 3)) for _ in y]}
    X["vector"] = rng.random((len(y), 4)).tolist()
    for estimator_class in (nearkin.KNeighborsRegressor, nearkin.NearkinRegressor):
        _call_model_methods(estimator_class(text=["title"]).fit(X, y), X, y)


def _warm_up_unsupervised() -> None:
    """Compile the kernels of `NearkinNeighbors` and `NearkinImputer`."""
    X, _ = _make_table(0)
    searcher = nearkin.NearkinNeighbors(**_COLUMN_ROLES).fit(X)
    searcher.kneighbors()
    searcher.duplicates()
    searcher.outlier_scores()
    nearkin.NearkinImputer().fit_transform(X)


def _warm_up_forecaster() -> None:
    """Compile the kernels of `NearkinForecaster`, for one series and for many, with no season, one and two."""
    rng = np.random.default_rng(0)
    for series_count, season_length in product((1, 20), ([1], [4], [4, 12])):
        series, periods = np.divmod(np.arange(series_count * 80), 80)
        y = 10 + periods % 4 + rng.random(len(periods))
        model = nearkin.NearkinForecaster(4, time="period", series="series", season_length=season_length)
        model.fit({"series": series, "period": periods}, y).explain(0).to_dict()


def _warm_up_drop_in_classes() -> None:
    """Compile the kernels of the scikit-learn replacements in `nearkin.neighbors`."""
    X, y = _make_table(2)
    X_complete, X_missing = np.column_stack([X["size"], X["north"]]), np.column_stack([X["size"], X["age"]])
    neighbors.KNeighborsClassifier().fit(X_complete, y).predict(X_complete)
    neighbors.RadiusNeighborsRegressor(0.3).fit(X_complete, y).predict(X_complete)
    neighbors.radius_neighbors_graph(
        X_complete, 0.3, mode="distance", metric="mahalanobis", metric_params={"VI": np.eye(2)}
    )
    neighbors.LocalOutlierFactor().fit_predict(X_complete)
    neighbors.KNNImputer().fit_transform(X_missing)
