"""scikit-learn's `KDTree` and `BallTree`, whose queries use nearkin's search."""

from collections.abc import Callable
from functools import cached_property, partial
from numbers import Integral
from typing import Any

import numpy as np
from sklearn import neighbors
from sklearn.utils import check_array

from nearkin._search.neighborhoods import concatenate_neighborhoods
from nearkin.neighbors._metrics import translate_metric
from nearkin.neighbors._search import SearchEngine


def _delegate(name: str) -> property:
    return property(lambda self: getattr(self._sklearn_tree, name), doc=f"scikit-learn's `{name}`.")


class _TreeMixin:
    """Handles the valid, supported queries. The rest goes to scikit-learn's tree, which is built on first use."""

    _sklearn_class: Callable[..., Any]

    def __init__(
        self, data: Any, leaf_size: int = 40, metric: Any = "minkowski", sample_weight: Any = None, **kwargs: Any
    ) -> None:
        self._rows = check_array(data, dtype=np.float64, order="C")
        self._options = {"leaf_size": leaf_size, "metric": metric, **kwargs}
        self._sample_weight = sample_weight
        self._sklearn_class(self._rows[:1], **self._options)  # raises scikit-learn's errors for invalid options
        parameters = {"p": 2} | kwargs if metric == "minkowski" else kwargs
        translated = translate_metric(metric, parameters, self._rows) if isinstance(metric, str) else None
        points = None if translated is None else translated.transform_rows(self._rows)
        self._engine = None if translated is None or points is None else SearchEngine(translated, points, n_jobs=None)

    @cached_property
    def _sklearn_tree(self) -> Any:
        return self._sklearn_class(self._rows, sample_weight=self._sample_weight, **self._options)

    @property
    def data(self) -> memoryview:
        """The training rows."""
        return self._rows.data

    kernel_density, two_point_correlation = _delegate("kernel_density"), _delegate("two_point_correlation")
    get_arrays, get_tree_stats = _delegate("get_arrays"), _delegate("get_tree_stats")
    get_n_calls, reset_n_calls = _delegate("get_n_calls"), _delegate("reset_n_calls")
    sample_weight, sum_weight = _delegate("sample_weight"), _delegate("sum_weight")
    idx_array, node_data, node_bounds = _delegate("idx_array"), _delegate("node_data"), _delegate("node_bounds")

    def query(
        self,
        X: Any,
        k: int = 1,
        return_distance: bool = True,
        dualtree: bool = False,
        breadth_first: bool = False,
        sort_results: bool = True,
    ) -> Any:
        """Return the distances and indices of each query's `k` nearest rows, or the indices alone."""
        queries = self._transform_queries(X)
        if self._engine is None or queries is None or not isinstance(k, Integral) or not 1 <= int(k) <= len(self._rows):
            return self._sklearn_tree.query(X, k, return_distance, dualtree, breadth_first, sort_results)
        distances, indices = self._engine.find_nearest(queries, int(k))
        return (distances, indices) if return_distance else indices

    def query_radius(
        self, X: Any, r: Any, return_distance: bool = False, count_only: bool = False, sort_results: bool = False
    ) -> Any:
        """Return the indices of the rows within `r` of each query, and optionally their distances; or their counts."""
        queries, radii = self._transform_queries(X), np.asarray(r)
        # scikit-learn counts whole nodes without listing their rows.
        is_supported = not count_only and (return_distance or not sort_results) and radii.dtype.kind in "iuf"
        if (
            self._engine is None
            or queries is None
            or not is_supported
            or radii.shape not in ((), (len(queries),))
            or not (radii >= 0).all()
        ):
            return self._sklearn_tree.query_radius(X, r, return_distance, count_only, sort_results)
        radii = np.full(len(queries), radii, np.float64)
        batches = self._engine.iter_within_radius(queries, radii, sort_by_distance=sort_results)
        neighborhoods = concatenate_neighborhoods(batches, with_distances=return_distance, n_jobs=None)
        indices = np.fromiter(neighborhoods.split_by_query(neighborhoods.indices), object)
        if not return_distance:
            return indices
        return indices, np.fromiter(neighborhoods.split_by_query(neighborhoods.distances), object)

    def _transform_queries(self, X: Any) -> np.ndarray | None:
        """Return `X` as the engine's points, or None if the call must be delegated."""
        rows = check_array(X, dtype=np.float64, order="C")
        is_valid = rows.shape[1] == self._rows.shape[1]
        return self._engine.metric.transform_rows(rows) if self._engine and is_valid else None

    def __reduce__(self) -> Any:
        return partial(type(self), sample_weight=self._sample_weight, **self._options), (self._rows,)


class KDTree(_TreeMixin, neighbors.KDTree):
    """scikit-learn's `KDTree`, with `query` and `query_radius` on nearkin's search.

    Examples
    --------
    >>> from nearkin.neighbors import KDTree
    >>> KDTree([[0.0], [3.0], [4.0]]).query([[3.25]], k=2)
    (array([[0.25, 0.75]]), array([[1, 2]]))
    """

    _sklearn_class = neighbors.KDTree


class BallTree(_TreeMixin, neighbors.BallTree):
    """scikit-learn's `BallTree`, with `query` and `query_radius` on nearkin's search.

    Examples
    --------
    >>> from nearkin.neighbors import BallTree
    >>> BallTree([[0.0], [3.0], [4.0]]).query_radius([[3.25]], r=1)[0]
    array([1, 2])
    """

    _sklearn_class = neighbors.BallTree
