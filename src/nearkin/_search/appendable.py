"""Arrays and searchers that can be extended by a few rows without copying or reindexing the existing ones."""

from copy import copy
from typing import Self

import numpy as np

from nearkin._search.merge import merge_top_k
from nearkin._search.metrics.distance import Distance
from nearkin._search.protocol import NeighborSearch
from nearkin._search.searcher import create_any_searcher
from nearkin._serialization import FloatArray, IntArray


class _GrowableBuffer(np.ndarray):
    """An array with spare capacity. Only the view of its first `used_count` rows may grow into the remainder."""

    used_count: int


def copy_with_capacity(values: np.ndarray) -> np.ndarray:
    """Return a copy of `values` with spare capacity for `append_rows`.

    The operating system commits no memory for the spare capacity until it is written.
    """
    return append_rows(values[:0], values)


def append_rows(values: np.ndarray, new_values: np.ndarray) -> np.ndarray:
    """Return `values` followed by `new_values` along axis 0, in amortized O(len(new_values)) time.

    `values` is unchanged, but shares memory with the result if its buffer has enough spare capacity.
    """
    total_count, buffer = len(values) + len(new_values), _find_buffer(values)
    if buffer is None or total_count > len(buffer):
        buffer = _GrowableBuffer((total_count + total_count // 8 + 16, *values.shape[1:]), values.dtype)
        buffer[: len(values)] = values
    buffer[len(values) : total_count], buffer.used_count = new_values, total_count
    return np.asarray(buffer)[:total_count]


def _find_buffer(values: np.ndarray) -> _GrowableBuffer | None:
    """Return the `_GrowableBuffer` whose used rows are exactly `values`, or None if there is none."""
    base = values.base
    while isinstance(base, np.ndarray) and not isinstance(base, _GrowableBuffer):
        base = base.base
    if not isinstance(base, _GrowableBuffer) or not values.flags.c_contiguous:
        return None
    is_used_part = values.shape == (base.used_count, *base.shape[1:]) and values.dtype == base.dtype
    return base if is_used_part and values.ctypes.data == base.ctypes.data else None


class AppendableSearcher(NeighborSearch):
    """A searcher that supports appending rows, by the logarithmic method (Bentley-Saxe).

    It keeps one searcher for each contiguous block of rows. Each block is at most 1/8 the size of the previous one.
    """

    def __init__(self, distance: Distance, algorithm: str, n_jobs: int | None) -> None:
        self._distance, self._algorithm, self._n_jobs = distance, algorithm, n_jobs
        self._blocks: list[tuple[int, NeighborSearch]] = []  # (index of the first row, searcher)
        self.rows = np.empty((0, len(distance.terms)))

    def with_rows(self, rows: np.ndarray, times: FloatArray | None, groups: IntArray | None) -> Self:
        """Return a searcher over `rows`, of which `self.rows` must be a prefix. This searcher is unchanged.

        `times` and `groups` have one entry for each of `rows`. Only the new rows and small trailing blocks are indexed.
        """
        start, blocks = len(self.rows), list(self._blocks)
        if start == len(rows):
            return self
        while blocks and 8 * (len(rows) - start) > start - blocks[-1][0]:
            start, _ = blocks.pop()
        searcher = create_any_searcher(
            rows[start:],
            self._distance,
            algorithm=self._algorithm,
            n_jobs=self._n_jobs,
            times=None if times is None else times[start:].copy(),
            groups=None if groups is None else groups[start:],
        )
        extended = copy(self)
        extended._blocks, extended.rows = [*blocks, (start, searcher)], rows
        return extended

    def prepare_index(self, k: int) -> None:
        self._blocks[0][1].prepare_index(k)

    def find_nearest(
        self,
        queries: np.ndarray,
        k: int,
        *,
        before_times: np.ndarray | None = None,
        excluded_groups: np.ndarray | None = None,
        radius: np.ndarray | None = None,
    ) -> tuple[FloatArray, IntArray]:
        block_results = []
        for start, searcher in self._blocks:
            distances, indices = searcher.find_nearest(
                queries, k, before_times=before_times, excluded_groups=excluded_groups, radius=radius
            )
            block_results.append((distances, np.where(indices < 0, -1, indices + start) if start else indices))
        return merge_top_k(block_results, k) if len(block_results) > 1 else block_results[0]
