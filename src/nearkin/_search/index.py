"""`NeighborIndex`, the public interface of the exact search."""

import os
import threading
from numbers import Integral
from typing import Any, Self

import numpy as np

from nearkin._archive import write_archive
from nearkin._errors import NearkinError, check_choice
from nearkin._runtime.jit import noalloc_kernel
from nearkin._search.appendable import AppendableSearcher, append_rows
from nearkin._search.inner_product import MAX_MAGNITUDE
from nearkin._search.input_validation import (
    MAX_ROWS,
    check_finite,
    check_locations,
    check_magnitudes,
    copy_and_validate,
    read_numeric_input,
    read_stored_rows,
)
from nearkin._search.metrics.distance import METRICS, Distance
from nearkin._search.neighborhoods import concatenate_neighborhoods
from nearkin._search.planner import ALGORITHMS
from nearkin._search.protocol import NeighborSearch
from nearkin._search.radius import iter_radius_neighbors
from nearkin._search.searcher import create_any_searcher
from nearkin._serialization import State, require_valid_entry

INDEX_KIND = "index"
"""The "kind" entry of a saved index."""

_UNSHIFTED_METRICS = "cosine", "inner_product"
"""These depend on the origin, and rounding a large integer changes them only in the last digit."""
_ADD_LOCK = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_ADD_LOCK.acquire, after_in_parent=_ADD_LOCK.release, after_in_child=_ADD_LOCK.release)


class NeighborIndex:
    """Exact nearest neighbours among the rows of `X`, which is copied.

    Parameters
    ----------
    X : array-like or data frame of shape (n_rows, n_columns)
        The rows to search among. They must be finite numbers, and are not scaled.
    metric : str, default="euclidean"
        The distance: "euclidean", "manhattan", "chebyshev", "minkowski", "cosine", "inner_product", "haversine" or
        "dtw". "inner_product" is the negated product, so the largest comes first. "haversine" takes latitude and
        longitude in degrees, and gives kilometres. "dtw" is dynamic time warping, with each row as one series.
    p : float, default=2
        The power of "minkowski"; any number above 0.
    window : int or None, default=None
        For "dtw", how many samples apart two matched samples may be. None sets no limit.
    algorithm : {"auto", "kd_tree", "brute"}, default="auto"
        How to search. It affects the speed, never the result.
    n_jobs : int or None, default=None
        The number of threads. None and -1 mean every core that the process may use.

    Attributes
    ----------
    shape : tuple of int
        The number of rows and of columns. `len(index)` is the first.
    metric : str
        The name of the distance.

    Examples
    --------
    >>> from nearkin import NeighborIndex
    >>> index = NeighborIndex([[0, 0], [3, 4], [6, 8]])
    >>> index.shape
    (3, 2)
    >>> distances, indices = index.query([[3, 4]], k=2)
    >>> distances
    array([[0., 5.]])
    >>> indices
    array([[1, 0]])
    """

    _origins: np.ndarray | None = None
    """The value subtracted from each column to keep integers above 2**53 exact; None if there are none."""
    _n_jobs: int | None = None

    def __init__(
        self,
        X: Any,
        metric: str = "euclidean",
        *,
        p: float = 2,
        window: int | None = None,
        algorithm: str = "auto",
        n_jobs: int | None = None,
    ) -> None:
        numeric_input = read_stored_rows(X)
        self._column_names, self._metric, self._n_jobs = numeric_input.column_names, metric, n_jobs
        rows = copy_and_validate(numeric_input, "X", n_jobs)
        self._distance = Distance.from_metric(metric, rows.shape[1], p, window, (*METRICS, "inner_product"))
        self._algorithm = check_choice("algorithm", algorithm, ALGORITHMS)
        self._check_rows(rows, "X", rows.shape[1])
        if numeric_input.rounding_errors is not None and metric not in _UNSHIFTED_METRICS:
            self._origins = numeric_input.compute_origins(shared=metric == "dtw")
            rows = np.ascontiguousarray(numeric_input.to_exact_matrix("X", self._origins))
        self._searcher: NeighborSearch = create_any_searcher(rows, self._distance, algorithm=algorithm, n_jobs=n_jobs)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._searcher.rows.shape

    @property
    def metric(self) -> str:
        return self._metric

    def __len__(self) -> int:
        return len(self._searcher.rows)

    def __repr__(self) -> str:
        return f"NeighborIndex({len(self):,} rows x {self.shape[1]} columns, metric={self.metric!r})"

    def query(self, Q: Any, k: int) -> tuple[np.ndarray, np.ndarray]:
        """Find the `k` stored rows nearest to each query.

        Parameters
        ----------
        Q : array-like or data frame of shape (n_queries, n_columns), or None
            The queries. A frame's columns are matched by name if `X` was a frame. With None, each stored row is a
            query, and leaves out itself but not its duplicates.
        k : int
            The number of neighbours.

        Returns
        -------
        distances : ndarray of float64, of shape (n_queries, k)
            Nearest first. Equally distant rows come in the order of their row numbers.
        indices : ndarray of int64, of shape (n_queries, k)
            The neighbours' row numbers in `X`.

        Examples
        --------
        >>> from nearkin import NeighborIndex
        >>> distances, indices = NeighborIndex([[0], [1], [5]]).query(None, k=1)
        >>> distances.tolist(), indices.tolist()
        ([[1.0], [1.0], [4.0]], [[1], [0], [1]])
        """
        if type(k) is not int and (isinstance(k, bool) or not isinstance(k, Integral)):
            raise NearkinError(f"k must be a whole number, not {k!r}.")
        k, rows = int(k), self._searcher.rows
        if not 1 <= k <= len(rows) - (Q is None):
            available = f"{len(rows) - 1} other rows" if Q is None else f"{len(rows)} rows"
            raise NearkinError(f"k is {k}, but it must be at least 1 and the index holds only {available}.")
        if Q is not None:
            return self._searcher.find_nearest(self._validate_queries(Q), k)
        distances, indices = (array.ravel() for array in self._searcher.find_nearest(rows, k + 1))
        _remove_self_matches(distances, indices, k)
        return distances[: len(rows) * k].reshape(-1, k), indices[: len(rows) * k].reshape(-1, k)

    def query_radius(self, Q: Any, r: Any) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """Find all stored rows within a distance of each query.

        Parameters
        ----------
        Q : array-like or data frame of shape (n_queries, n_columns), or None
            The queries, as for `query`.
        r : float or array-like of shape (n_queries,)
            One radius, or one for each query. A row at exactly this distance is included.

        Returns
        -------
        distances : list of ndarray
            An array for each query, in the order that `query` gives.
        indices : list of ndarray
            The row numbers in `X` that go with them.

        Examples
        --------
        >>> from nearkin import NeighborIndex
        >>> distances, indices = NeighborIndex([[0], [1], [5]]).query_radius([[2], [6]], r=2)
        >>> distances
        [array([1., 2.]), array([1.])]
        >>> indices
        [array([1, 0]), array([2])]
        """
        queries = self._searcher.rows if Q is None else self._validate_queries(Q)
        try:
            radius = np.full(len(queries), np.asarray(r).astype(np.float64, casting="same_kind"))
        except (TypeError, ValueError) as error:
            raise NearkinError(f"r must be a number, or one for each of the {len(queries)} queries.") from error
        if self._metric == "inner_product":
            if np.isnan(radius).any():
                raise NearkinError("r must be a number, not nan.")
        elif not (radius >= 0).all():
            raise NearkinError(f"r must be 0 or more, not {radius.min()}.")
        if not len(queries):
            return [], []
        batches = iter_radius_neighbors(self._searcher, queries, radius, skip_self=Q is None, n_jobs=self._n_jobs)
        neighborhoods = concatenate_neighborhoods(batches, with_distances=True, n_jobs=self._n_jobs)
        return neighborhoods.split_by_query(neighborhoods.distances), neighborhoods.split_by_query(
            neighborhoods.indices
        )

    def add(self, X: Any) -> Self:
        """Append rows, which take the next row numbers. Results equal those of an index built from all rows at once.

        Parameters
        ----------
        X : array-like or data frame of shape (n_new_rows, n_columns)
            The rows, which are copied. If any is invalid, none is added.

        Returns
        -------
        self : NeighborIndex
            This index.

        Examples
        --------
        >>> from nearkin import NeighborIndex
        >>> NeighborIndex([[1, 0]], "inner_product").add([[3, 1]]).query([[2, 1]], k=2)
        (array([[-7., -2.]]), array([[1, 0]]))
        """
        numeric_input = read_stored_rows(X, self._column_names)
        new_rows = numeric_input.matrix
        check_finite(new_rows, "X", numeric_input.column_names)
        self._check_rows(new_rows, "X", self.shape[1])
        if self._metric not in _UNSHIFTED_METRICS:
            new_rows = numeric_input.to_exact_matrix("X", self._origins)
            if self._origins is not None:
                numeric_input.check_exact_shift("X", self._origins)
        if not len(new_rows):
            return self
        with _ADD_LOCK:
            if (row_count := len(self) + len(new_rows)) > MAX_ROWS:
                raise NearkinError(f"An index holds at most {MAX_ROWS:,} rows; adding X would give {row_count:,}.")
            searcher, dtype = self._searcher, self._searcher.rows.dtype
            with np.errstate(all="ignore"):
                if new_rows.dtype != dtype and not np.array_equal(new_rows.astype(dtype), new_rows):
                    dtype = np.result_type(dtype, new_rows.dtype, np.float16)
            rows = append_rows(searcher.rows.astype(dtype, copy=False), new_rows)
            # After a reallocation, the existing blocks would keep the previous buffer in memory.
            if not (isinstance(searcher, AppendableSearcher) and np.may_share_memory(rows, searcher.rows)):
                searcher = AppendableSearcher(self._distance, self._algorithm, self._n_jobs)
            self._searcher = searcher.with_rows(rows, times=None, groups=None)
        return self

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the index to a file that `nearkin.load` opens. It contains no pickle, and is replaced atomically.

        Parameters
        ----------
        path : str or path
            The file to write.

        Examples
        --------
        >>> import tempfile
        >>> import nearkin
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     nearkin.NeighborIndex([[0, 0], [3, 4]]).save(f"{directory}/index.nearkin")
        ...     nearkin.load(f"{directory}/index.nearkin")
        NeighborIndex(2 rows x 2 columns, metric='euclidean')
        """
        for name in self._column_names or ():
            if not isinstance(name, str | int | float):
                raise NearkinError(f"Column name {name!r} cannot be saved. Use strings or numbers as column names.")
        state = {
            "kind": INDEX_KIND,
            "rows": self._searcher.rows,
            "metric": self._metric,
            "p": self._distance.p,
            "window": self._distance.window,
            "algorithm": self._algorithm,
            "n_jobs": self._n_jobs,
            "column_names": self._column_names,
            "origins": self._origins,
        }
        write_archive(state, path)

    def _check_rows(self, rows: np.ndarray, input_name: str, column_count: int) -> None:
        """Raise `NearkinError` unless the finite `rows` have `column_count` columns and are in the metric's domain."""
        if rows.shape[1] != column_count:
            raise NearkinError(f"{input_name} has {rows.shape[1]} columns, but the index was built on {column_count}.")
        if self._metric == "haversine":
            check_locations(rows.astype(np.result_type(rows.dtype, np.float32), copy=False), input_name)
        elif self._metric == "inner_product":
            check_magnitudes(rows, input_name, MAX_MAGNITUDE)

    def _validate_queries(self, Q: Any) -> np.ndarray:
        """Return `Q` as a finite float matrix with the index's columns, minus `_origins`, or raise `NearkinError`."""
        numeric_input = read_numeric_input(Q, "Q", self._column_names)
        queries = numeric_input.matrix
        check_finite(queries, "Q", numeric_input.column_names)
        self._check_rows(queries, "Q", self.shape[1])
        if (numeric_input.rounding_errors is None and self._origins is None) or self._metric in _UNSHIFTED_METRICS:
            return queries
        rows = self._searcher.rows  # A Dask array if the index is sharded.
        return numeric_input.to_exact_matrix("Q", self._origins, rows if isinstance(rows, np.ndarray) else None)


def restore_index(state: State) -> NeighborIndex:
    """Return the index that `NeighborIndex.save` wrote as `state`, after validating every entry."""
    options = {name: state[name] for name in ("metric", "p", "window", "algorithm", "n_jobs")}
    index, column_names, origins = NeighborIndex(state["rows"], **options), state["column_names"], state["origins"]
    require_valid_entry(column_names is None or len(set(column_names)) == index.shape[1], "column_names")
    require_valid_entry(origins is None or (origins.shape == index.shape[1:] and np.isfinite(origins).all()), "origins")
    index._column_names, index._origins = column_names, origins
    return index


@noalloc_kernel
def _remove_self_matches(distances: np.ndarray, indices: np.ndarray, k: int) -> None:
    """Compact flat (n_rows, k + 1) self-query results to (n_rows, k), in place, by removing each row's own index.

    If the row's duplicates displaced it from its own results, the last neighbor is removed instead.
    """
    for row in range(len(indices) // (k + 1)):
        source = row * (k + 1)
        for target in range(row * k, (row + 1) * k):
            source += indices[source] == row
            distances[target], indices[target] = distances[source], indices[source]
            source += 1
