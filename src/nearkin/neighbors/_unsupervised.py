"""Unsupervised neighbor search, neighbor graphs and the local outlier factor."""

from typing import Any

import numpy as np
from sklearn import neighbors
from sklearn.neighbors import kneighbors_graph as sklearn_kneighbors_graph
from sklearn.neighbors import radius_neighbors_graph as sklearn_radius_neighbors_graph

from nearkin._runtime.parallel import run_parallel_chunks
from nearkin.neighbors._base import KNeighborsMixin, RadiusMixin

_NEIGHBORS_PER_CHUNK = 1 << 17


class NearestNeighbors(KNeighborsMixin, RadiusMixin, neighbors.NearestNeighbors):
    """Find the k nearest rows, or all rows within a radius.

    The parameters, attributes and methods are those of `sklearn.neighbors.NearestNeighbors`, except that
    `n_jobs=None` uses every core.

    Examples
    --------
    >>> from nearkin.neighbors import NearestNeighbors
    >>> search = NearestNeighbors(n_neighbors=2).fit([[0, 0], [3, 4], [6, 8]])
    >>> search.kneighbors([[6, 8]])
    (array([[0., 5.]]), array([[2, 1]]))
    >>> search.radius_neighbors([[0, 0]], radius=5, return_distance=False)[0]
    array([0, 1])
    """


class KNeighborsTransformer(KNeighborsMixin, neighbors.KNeighborsTransformer):
    """Turn rows into a sparse graph of their k nearest rows, for an estimator that takes `metric="precomputed"`.

    The parameters, attributes and methods are those of `sklearn.neighbors.KNeighborsTransformer`, except that
    `n_jobs=None` uses every core.

    Examples
    --------
    >>> from nearkin.neighbors import KNeighborsTransformer
    >>> KNeighborsTransformer(n_neighbors=1).fit_transform([[0], [1], [5]]).toarray()
    array([[0., 1., 0.],
           [1., 0., 0.],
           [0., 4., 0.]])
    """


class RadiusNeighborsTransformer(RadiusMixin, neighbors.RadiusNeighborsTransformer):
    """Turn rows into a sparse graph of the rows within a radius, for an estimator that takes `metric="precomputed"`.

    The parameters, attributes and methods are those of `sklearn.neighbors.RadiusNeighborsTransformer`, except that
    `n_jobs=None` uses every core.

    Examples
    --------
    >>> from sklearn.cluster import DBSCAN
    >>> from nearkin.neighbors import RadiusNeighborsTransformer
    >>> graph = RadiusNeighborsTransformer(radius=1.5).fit_transform([[0], [1], [5], [6], [20]])
    >>> DBSCAN(eps=1.5, min_samples=2, metric="precomputed").fit_predict(graph)
    array([ 0,  0,  1,  1, -1])
    """


class LocalOutlierFactor(KNeighborsMixin, neighbors.LocalOutlierFactor):
    """Find outliers: rows whose local density is much lower than that of their neighbours.

    The parameters, attributes and methods are those of `sklearn.neighbors.LocalOutlierFactor`, except that
    `n_jobs=None` uses every core.

    Examples
    --------
    >>> from nearkin.neighbors import LocalOutlierFactor
    >>> LocalOutlierFactor(n_neighbors=2).fit_predict([[0], [1], [2], [50]])
    array([ 1,  1,  1, -1])
    """

    def _local_reachability_density(self, distances: np.ndarray, indices: np.ndarray) -> np.ndarray:
        """Compute scikit-learn's local reachability density in parallel chunks.

        The serial version would take half as long as the search.
        """
        k_distances = self._distances_fit_X_[:, -1]
        if indices.size > len(k_distances):  # A contiguous copy is several times faster to read.
            k_distances = k_distances.copy()
        densities = np.empty(len(indices), np.result_type(distances, k_distances))

        def compute_chunk(start: int, stop: int) -> None:
            reachability_distances = np.maximum(distances[start:stop], k_distances[indices[start:stop]])
            densities[start:stop] = 1.0 / (reachability_distances.mean(axis=1) + 1e-10)

        run_parallel_chunks(compute_chunk, len(indices), 1 + _NEIGHBORS_PER_CHUNK // indices.shape[1], self.n_jobs)
        return densities


def kneighbors_graph(
    X: Any,
    n_neighbors: int,
    *,
    mode: str = "connectivity",
    metric: Any = "minkowski",
    p: float = 2,
    metric_params: dict[str, Any] | None = None,
    include_self: bool | str = False,
    n_jobs: int | None = None,
) -> Any:
    """Return the graph that links each row to its k nearest rows.

    The parameters are those of `sklearn.neighbors.kneighbors_graph`, except that `n_jobs=None` uses every core.

    Returns
    -------
    graph : sparse matrix of shape (n_rows, n_rows), in CSR format
        `graph[i, j]` is 1, or with `mode="distance"` the distance, if row j is a neighbour of row i.

    Examples
    --------
    >>> from nearkin.neighbors import kneighbors_graph
    >>> kneighbors_graph([[0], [1], [5]], n_neighbors=1).toarray()
    array([[0., 1., 0.],
           [1., 0., 0.],
           [0., 1., 0.]])
    """
    metric_options = {"metric": metric, "p": p, "metric_params": metric_params}
    if not hasattr(X, "kneighbors"):
        X = NearestNeighbors(n_neighbors=n_neighbors, n_jobs=n_jobs, **metric_options).fit(X)
    return sklearn_kneighbors_graph(
        X, n_neighbors, mode=mode, include_self=include_self, n_jobs=n_jobs, **metric_options
    )


def radius_neighbors_graph(
    X: Any,
    radius: float,
    *,
    mode: str = "connectivity",
    metric: Any = "minkowski",
    p: float = 2,
    metric_params: dict[str, Any] | None = None,
    include_self: bool | str = False,
    n_jobs: int | None = None,
) -> Any:
    """Return the graph that links each row to all rows within a radius.

    The parameters are those of `sklearn.neighbors.radius_neighbors_graph`, except that `n_jobs=None` uses every core.

    Returns
    -------
    graph : sparse matrix of shape (n_rows, n_rows), in CSR format
        `graph[i, j]` is 1, or with `mode="distance"` the distance, if row j is a neighbour of row i.

    Examples
    --------
    >>> from nearkin.neighbors import radius_neighbors_graph
    >>> radius_neighbors_graph([[0], [1], [5]], radius=4, mode="distance").toarray()
    array([[0., 1., 0.],
           [1., 0., 4.],
           [0., 4., 0.]])
    """
    metric_options = {"metric": metric, "p": p, "metric_params": metric_params}
    if not hasattr(X, "radius_neighbors"):
        X = NearestNeighbors(radius=radius, n_jobs=n_jobs, **metric_options).fit(X)
    return sklearn_radius_neighbors_graph(
        X, radius, mode=mode, include_self=include_self, n_jobs=n_jobs, **metric_options
    )
