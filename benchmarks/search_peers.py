"""Other libraries' exact searches, each in its fastest configuration, and a function that times them."""

import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import faiss
import napf
import numpy as np
from pykdtree.kdtree import KDTree
from scipy.spatial import cKDTree
from sklearn.neighbors import NearestNeighbors
from timing import measure_best_time

from nearkin._runtime.parallel import resolve_thread_count

THREAD_COUNT = resolve_thread_count(None)
ESTIMATOR_CLASSES = {"sklearn": NearestNeighbors}
with suppress(ImportError):  # It installs on x86-64 only.
    from sklearnex.neighbors import NearestNeighbors as IntelNeighbors

    ESTIMATOR_CLASSES["intelex"] = IntelNeighbors

SearchFunction = Callable[[np.ndarray], object]


@dataclass(frozen=True)
class QuerySpec:
    """A k-nearest-neighbour query, or a radius query if `radius` is set."""

    metric: str = "euclidean"
    k: int = 10
    radius: float | None = None

    @property
    def p(self) -> int:
        return 1 if self.metric == "manhattan" else 2


def build_scipy_tree(rows: np.ndarray, query_spec: QuerySpec) -> SearchFunction:
    tree = cKDTree(rows, balanced_tree=False)
    if query_spec.radius:
        return lambda queries: tree.query_ball_point(
            queries, query_spec.radius, p=query_spec.p, workers=choose_thread_count(queries)
        )
    return lambda queries: tree.query(queries, query_spec.k, p=query_spec.p, workers=choose_thread_count(queries))[1]


def build_pykdtree(rows: np.ndarray, query_spec: QuerySpec) -> SearchFunction:
    tree = KDTree(rows)
    return lambda queries: tree.query(queries, query_spec.k)[1]


def build_nanoflann(rows: np.ndarray, query_spec: QuerySpec) -> SearchFunction:
    tree = napf.KDT(rows, metric=query_spec.p, nthread=THREAD_COUNT if len(rows) > 5000 else 1)
    if query_spec.radius:
        return lambda queries: tree.radius_search(
            queries, query_spec.radius**query_spec.p, True, choose_thread_count(queries)
        )
    return lambda queries: tree.knn_search(queries, query_spec.k, choose_thread_count(queries))[1]


def build_faiss_flat(rows: np.ndarray, query_spec: QuerySpec) -> SearchFunction:
    index = faiss.IndexFlat(rows.shape[1], faiss.METRIC_L1 if query_spec.p == 1 else faiss.METRIC_L2)
    index.add(rows)
    if query_spec.radius:
        return lambda queries: index.range_search(queries, query_spec.radius**query_spec.p)
    return lambda queries: index.search(queries, query_spec.k)[1]


def build_estimator(estimator_class: type, algorithm: str, rows: np.ndarray, query_spec: QuerySpec) -> SearchFunction:
    model = estimator_class(n_neighbors=query_spec.k, algorithm=algorithm, p=query_spec.p, n_jobs=THREAD_COUNT).fit(
        rows
    )
    if query_spec.radius:
        return lambda queries: model.radius_neighbors(queries, query_spec.radius)
    return lambda queries: model.kneighbors(queries)[1]


def choose_thread_count(queries: np.ndarray) -> int:
    return THREAD_COUNT if queries.size > 500 else 1


def to_euclidean(metric: str, rows: np.ndarray) -> np.ndarray:
    """Map `rows` to unit vectors for the cosine and haversine metrics, and return them unchanged for the others.

    Euclidean distance between the unit vectors gives the same ranking, and every peer is fastest on it.
    """
    if metric == "cosine":
        return rows / np.sqrt(np.einsum("ij,ij->i", rows, rows))[:, None]
    if metric == "haversine":
        latitude, longitude = np.radians(rows).T
        cos_latitude = np.cos(latitude)
        return np.column_stack([cos_latitude * np.cos(longitude), cos_latitude * np.sin(longitude), np.sin(latitude)])
    return rows


def select_peers(
    row_count: int, query_count: int, column_count: int, query_spec: QuerySpec
) -> dict[str, Callable[..., SearchFunction]]:
    """Return the build functions of the peers that support `query_spec` and could be fastest, likeliest first."""
    trees = {"pykdtree": build_pykdtree} if query_spec.p == 2 and not query_spec.radius else {}
    trees |= {"napf": build_nanoflann, "scipy": build_scipy_tree}
    if row_count <= 200_000:  # Above this, their build exceeds the other trees' build + query.
        trees |= {
            f"{name} tree": partial(build_estimator, estimator_class, "kd_tree")
            for name, estimator_class in ESTIMATOR_CLASSES.items()
        }
    brute_force = {
        f"{name} brute": partial(build_estimator, estimator_class, "brute")
        for name, estimator_class in reversed(ESTIMATOR_CLASSES.items())
    }
    brute_force["faiss"] = build_faiss_flat
    if column_count > 64:
        return brute_force
    return (
        brute_force | trees if column_count > 10 else trees | brute_force if row_count * query_count < 1e10 else trees
    )


def time_peers(
    rows: np.ndarray, queries: np.ndarray, query_spec: QuerySpec
) -> tuple[dict[str, tuple[float, float]], np.ndarray]:
    """Return each peer's (build, query) seconds, and the fastest peer's result. Peers slow in a trial are omitted."""
    warnings.simplefilter("ignore")
    times: dict[str, tuple[float, float]] = {}
    results = {}
    for name, build_peer in select_peers(len(rows), len(queries), rows.shape[1], query_spec).items():
        if (
            result := _time_peer(build_peer, rows, queries, query_spec, min(map(sum, times.values()), default=np.inf))
        ) is not None:
            times[name], results[name] = result
    return times, results[min(times, key=lambda name: sum(times[name]))]


def _time_peer(
    build_peer: Callable[..., SearchFunction],
    rows: np.ndarray,
    queries: np.ndarray,
    query_spec: QuerySpec,
    best_seconds: float,
):
    """Return ((build seconds, query seconds), result), or None if a trial extrapolates to over 4 * `best_seconds`."""
    state = {}

    def build_index() -> None:
        state["search"] = build_peer(to_euclidean(query_spec.metric, rows), query_spec)

    def run_query(query_count: int) -> None:
        state["result"] = state["search"](to_euclidean(query_spec.metric, queries[:query_count]))

    time.sleep(0.02)  # Wait for the previous peer's threads to stop spinning.
    build_seconds = measure_best_time(build_index, repeats=5, time_budget=0.1)
    for query_count in len(queries) // 128, len(queries) // 8:
        trial_seconds = measure_best_time(partial(run_query, query_count), time_budget=0.02) if query_count >= 8 else 0
        # A larger batch may be faster per query, but not by a factor of 4.
        if trial_seconds > 0.03 and trial_seconds * len(queries) / query_count > 4 * best_seconds:
            return None
    return (build_seconds, measure_best_time(partial(run_query, len(queries)), repeats=30, time_budget=0.25)), state[
        "result"
    ]
