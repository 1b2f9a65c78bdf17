"""Mixins that precede scikit-learn's classes in the MRO and replace their search.

Each method handles the valid, supported cases and delegates the rest to scikit-learn, so that errors are scikit-learn's
own. For that, the estimator keeps scikit-learn's private state (`_fit_X`, `_y`, `_fit_method`, `_tree`) exactly as
scikit-learn's `_fit` leaves it.
"""

from collections.abc import Iterator
from copy import copy
from functools import cached_property
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.sparse import csr_array, csr_matrix, issparse
from sklearn import get_config
from sklearn.base import BaseEstimator
from sklearn.neighbors import VALID_METRICS, BallTree, KDTree
from sklearn.utils.validation import validate_data

from nearkin._search.neighborhoods import Neighborhoods, concatenate_neighborhoods
from nearkin.neighbors._metrics import METRICS, translate_metric
from nearkin.neighbors._search import SearchEngine

if TYPE_CHECKING:
    _Estimator = Any
else:
    _Estimator = object

_MAX_TREE_COLUMNS = 15
_MIN_PARALLEL_PAIRS = 5_000_000
"""Query-row pairs. joblib has an overhead of 10 ms or more for running anything on threads."""


class EngineMixin(_Estimator):
    """The base mixin, which fits a `SearchEngine` instead of scikit-learn's tree if the input and metric allow it."""

    _engine: SearchEngine | None = None
    """None before `fit`, and if the search is delegated to scikit-learn."""
    algorithm: str

    def _fit(self, X: Any, y: Any = None) -> Any:
        self._engine = None
        is_array = not issparse(X) and not isinstance(X, BaseEstimator | KDTree | BallTree)
        if is_array and self.metric in METRICS and self.algorithm in ("auto", *self._list_valid_algorithms()):
            # With "brute", scikit-learn validates and stores the data, but builds no tree.
            algorithm, self.algorithm = self.algorithm, "brute"
            try:
                super()._fit(X, y)
            finally:
                self.algorithm = algorithm
            self._engine = self._create_engine()
        if self._engine is None:
            return super()._fit(X, y)
        self._fit_method = self._resolve_fit_method()
        if self._fit_method != "brute":
            del self._tree
        return self

    def _create_engine(self) -> SearchEngine | None:
        """Return an engine for the fitted rows, or None if they are sparse or the metric does not support them."""
        if issparse(self._fit_X):  # From a frame of sparse columns.
            return None
        metric = translate_metric(self.effective_metric_, self.effective_metric_params_, self._fit_X)
        if metric is None:
            return None
        points = metric.transform_rows(self._fit_X)
        return None if points is None else SearchEngine(metric, points, self.n_jobs)

    def _list_valid_algorithms(self) -> list[str]:
        """Return the algorithms that scikit-learn accepts for this metric, in its order of preference."""
        parameters = {"p": self.p} | (self.metric_params or {}) if self.metric == "minkowski" else {}
        if isinstance(p := parameters.get("p"), Real) and p < 1:
            return ["brute"]
        algorithms = ("kd_tree", "ball_tree", "brute") if parameters.get("w") is None else ("ball_tree", "brute")
        return [algorithm for algorithm in algorithms if self.metric in VALID_METRICS[algorithm]]

    def _resolve_fit_method(self) -> str:
        """Return the `_fit_method` that scikit-learn would choose.

        It determines how a delegated query behaves: for example, a tree rejects a sparse one.
        """
        if self.algorithm != "auto":
            return self.algorithm
        row_count, column_count = self._fit_X.shape
        is_high_dimensional = column_count > _MAX_TREE_COLUMNS
        is_large_k = self.n_neighbors is not None and self.n_neighbors >= row_count // 2
        return "brute" if is_high_dimensional or is_large_k else self._list_valid_algorithms()[0]

    @cached_property
    def _tree(self) -> Any:
        """scikit-learn's tree, built only when a delegated call needs it."""
        tree_class = KDTree if self._fit_method == "kd_tree" else BallTree
        return tree_class(self._fit_X, self.leaf_size, metric=self.effective_metric_, **self.effective_metric_params_)

    def _prepare_search(self, X: Any) -> tuple[SearchEngine | None, np.ndarray | None]:
        """Validate `X`, and return the engine and the transformed queries (None if `X` is None).

        The engine is None if the search must be delegated to scikit-learn. It is recreated if `n_jobs` has changed.
        """
        engine = self._engine
        if engine is None or issparse(X):
            return None, None
        if engine.n_jobs != self.n_jobs:
            self._engine = engine = SearchEngine(engine.metric, engine.rows, self.n_jobs)
        if X is None:
            return engine, None
        rows = validate_data(self, X, accept_sparse="csr", reset=False, order="C")
        queries = None if issparse(rows) else engine.metric.transform_rows(rows)
        return None if queries is None else engine, queries

    def _with_all_cores(self, X: Any) -> Any:
        """Return a copy with `n_jobs=-1` if `n_jobs` is None and threads would help scikit-learn on `X`; else self."""
        row_count = getattr(self, "n_samples_fit_", 0)
        shape: Any = (row_count,) if X is None else (len(X),) if isinstance(X, list) else getattr(X, "shape", ())
        is_large = bool(shape) and shape[0] * row_count >= _MIN_PARALLEL_PAIRS
        if self.n_jobs is not None or not is_large or callable(self.metric):
            return self
        return copy(self).set_params(n_jobs=-1)

    def __getstate__(self) -> dict[str, Any]:
        """Return the state with the engine replaced by a flag, so that a pickle holds the rows only once."""
        return super().__getstate__() | {"_engine": self._engine is not None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._engine = self._create_engine() if state["_engine"] else None


class KNeighborsMixin(EngineMixin):
    """The mixin that replaces `kneighbors`."""

    def kneighbors(self, X: Any = None, n_neighbors: int | None = None, return_distance: bool = True) -> Any:
        if (results := self._find_nearest(X, n_neighbors)) is not None:
            return results if return_distance else results[1]
        return super(KNeighborsMixin, self._with_all_cores(X)).kneighbors(X, n_neighbors, return_distance)

    def _find_nearest(self, X: Any, n_neighbors: int | None = None) -> tuple[np.ndarray, np.ndarray] | None:
        """Return the (n_queries, k) distances and indices, or None if the call must be delegated to scikit-learn."""
        k = self.n_neighbors if n_neighbors is None else n_neighbors
        if self._engine is None or not isinstance(k, Integral) or not 1 <= int(k) <= self.n_samples_fit_ - (X is None):
            return None
        engine, queries = self._prepare_search(X)
        return None if engine is None else engine.find_nearest(queries, int(k))


class RadiusMixin(EngineMixin):
    """The mixin that replaces `radius_neighbors` and `radius_neighbors_graph`."""

    def radius_neighbors(
        self, X: Any = None, radius: Any = None, return_distance: bool = True, sort_results: bool = False
    ) -> Any:
        is_valid = return_distance or not sort_results
        if not is_valid or (batches := self._find_radius_neighbors(X, radius, sort_by_distance=sort_results)) is None:
            sklearn_estimator: Any = super(RadiusMixin, self._with_all_cores(X))
            return sklearn_estimator.radius_neighbors(X, radius, return_distance, sort_results)
        neighborhoods = concatenate_neighborhoods(batches, with_distances=return_distance, n_jobs=self.n_jobs)
        indices = np.fromiter(neighborhoods.split_by_query(neighborhoods.indices), object)
        return (
            (np.fromiter(neighborhoods.split_by_query(neighborhoods.distances), object), indices)
            if return_distance
            else indices
        )

    def radius_neighbors_graph(
        self, X: Any = None, radius: Any = None, mode: str = "connectivity", sort_results: bool = False
    ) -> Any:
        is_valid, sort_by_distance = mode in ("connectivity", "distance"), sort_results and mode == "distance"
        if (
            not is_valid
            or (batches := self._find_radius_neighbors(X, radius, sort_by_distance=sort_by_distance)) is None
        ):
            return super().radius_neighbors_graph(X, radius, mode, sort_results)
        neighborhoods = concatenate_neighborhoods(batches, with_distances=mode == "distance", n_jobs=self.n_jobs)
        values = neighborhoods.distances if mode == "distance" else np.ones(len(neighborhoods.indices))
        matrix_class = csr_array if get_config().get("sparse_interface") == "sparray" else csr_matrix
        return matrix_class(
            (values, neighborhoods.indices, neighborhoods.offsets),
            shape=(len(neighborhoods.query_indices), self.n_samples_fit_),
        )

    def _find_radius_neighbors(
        self, X: Any, radius: Any = None, *, sort_by_distance: bool = False
    ) -> Iterator[Neighborhoods] | None:
        """Return batches of the neighbors within `radius`, or None if the call must be delegated to scikit-learn."""
        engine, queries = self._prepare_search(X)
        if engine is None:
            return None
        query_count = len(engine.rows if queries is None else queries)
        radii = np.asarray(self.radius if radius is None else radius)
        if radii.dtype.kind not in "iuf" or radii.shape not in ((), (query_count,)) or not (radii >= 0).all():
            return None
        return engine.iter_within_radius(
            queries, np.full(query_count, radii, np.float64), sort_by_distance=sort_by_distance
        )
