"""An adapter from the exact search to scikit-learn's units and conventions."""

from collections.abc import Iterator

import numpy as np

from nearkin._runtime.jit import noalloc_kernel
from nearkin._search.neighborhoods import Neighborhoods
from nearkin._search.radius import iter_radius_neighbors
from nearkin._search.searcher import create_searcher
from nearkin.neighbors._metrics import SklearnMetric


class SearchEngine:
    """Exact search under a `SklearnMetric`. Rows and queries are outputs of `metric.transform_rows`.

    If `queries` is None, each stored row is a query, and is excluded from its own neighbors.
    """

    def __init__(self, metric: SklearnMetric, rows: np.ndarray, n_jobs: int | None) -> None:
        self.metric, self.rows, self.n_jobs = metric, rows, n_jobs
        self._searcher = create_searcher(rows, metric.distance, n_jobs=n_jobs)

    def find_nearest(self, queries: np.ndarray | None, k: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the distances and indices, each (n_queries, k), of each query's `k` nearest rows."""
        if queries is None:
            flat_results = [array.ravel() for array in self._searcher.find_nearest(self.rows, k + 1)]
            _remove_self_matches(*flat_results, k)
            distances, indices = (array[: len(self.rows) * k].reshape(-1, k) for array in flat_results)
        else:
            distances, indices = self._searcher.find_nearest(queries, k)
        return _square_distances(distances) if self.metric.is_squared else distances, indices

    def iter_within_radius(
        self, queries: np.ndarray | None, radius: np.ndarray, *, sort_by_distance: bool
    ) -> Iterator[Neighborhoods]:
        """Yield batches of the rows within `radius` (n_queries,), sorted by distance or else by row index."""
        query_rows = self.rows if queries is None else queries
        search_radius = np.sqrt(radius) if self.metric.is_squared else radius
        batches = iter_radius_neighbors(
            self._searcher,
            query_rows,
            search_radius,
            sort_by_distance=sort_by_distance,
            skip_self=queries is None,
            n_jobs=self.n_jobs,
        )
        for batch in batches:
            if self.metric.is_squared:  # Rounding must not make a distance exceed the radius.
                batch.distances[:] = np.minimum(
                    _square_distances(batch.distances), radius[batch.query_indices].repeat(batch.counts)
                )
            yield batch


def _square_distances(distances: np.ndarray) -> np.ndarray:
    """Return `distances` squared, such that the square root of an integer gives exactly that integer."""
    squares = distances * distances
    integers = np.rint(squares)
    return np.where(np.sqrt(integers) == distances, integers, squares)


@noalloc_kernel
def _remove_self_matches(distances: np.ndarray, indices: np.ndarray, k: int) -> None:
    """Compact flat (n_rows, k + 1) self-query results to (n_rows, k), in place, by removing each row's own index.

    If the row's duplicates displaced it from its own results, the first neighbor is removed, as in scikit-learn.
    """
    for row in range(len(indices) // (k + 1)):
        start, dropped_rank = row * (k + 1), 0
        while dropped_rank <= k and indices[start + dropped_rank] != row:
            dropped_rank += 1
        dropped_rank %= k + 1
        for i in range(k):
            source, target = np.uint64(start + i + (i >= dropped_rank)), np.uint64(row * k + i)
            distances[target], indices[target] = distances[source], indices[source]
