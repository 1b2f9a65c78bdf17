"""The interface of every exact nearest-neighbor search: in memory, appendable or sharded."""

from abc import abstractmethod
from typing import Any, Protocol

import numpy as np


class NeighborSearch(Protocol):
    """Exact search among stored rows. A subclass must set `rows` and implement `find_nearest`."""

    rows: Any
    """The stored rows, of shape (n_rows, n_columns): a NumPy array, or a Dask array if the search is sharded."""

    @abstractmethod
    def find_nearest(
        self,
        queries: np.ndarray,
        k: int,
        *,
        before_times: np.ndarray | None = None,
        excluded_groups: np.ndarray | None = None,
        radius: np.ndarray | None = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the distances and indices, each (n_queries, k), of the `k` nearest eligible rows of each query.

        Each constraint has shape (n_queries,). A row is eligible if its time is less than `before_times`, its group
        differs from `excluded_groups` and its distance is at most `radius`. Results are sorted by (distance, index),
        and padded with (inf, -1).
        """

    def find_any_within(self, queries: np.ndarray, k: int, *, radius: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Like `find_nearest`, but return any `k` rows within `radius`, in any order."""
        return self.find_nearest(queries, k, radius=radius)

    def prepare_index(self, k: int) -> None:
        """Build ahead of time the index that many queries for `k` neighbors would use. It never changes a result."""
        return
