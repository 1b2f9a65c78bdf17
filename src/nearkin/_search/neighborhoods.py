"""Variable-length neighbor lists, concatenated as in a CSR sparse matrix."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from nearkin._runtime.jit import jit_inline, kernel
from nearkin._runtime.parallel import run_parallel_chunks
from nearkin._search.matrix import to_unsigned

_RESULTS_PER_CHUNK = 1 << 17
_MIN_GROUP_SIZE, _MAX_GROUPED_LENGTH = 200, 32
_MIN_RADIX_BITS, _MAX_RADIX_BITS = 4, 11
"""The range of digit sizes in the radix sort."""


@dataclass(frozen=True)
class Neighborhoods:
    """Neighbor lists in CSR form: those of query `query_indices[i]` are at `offsets[i] : offsets[i + 1]`."""

    query_indices: np.ndarray
    offsets: np.ndarray
    distances: np.ndarray
    indices: np.ndarray

    @property
    def counts(self) -> np.ndarray:
        """The number of neighbors of each query."""
        return np.diff(self.offsets)

    def split_by_query(self, values: np.ndarray) -> list[np.ndarray]:
        """Split `values`, which is aligned with `indices`, into one array for each query."""
        counts, starts = self.counts, self.offsets[:-1]
        # Segments of a common length are gathered as the rows of one matrix, which is faster than slicing each.
        common_lengths = np.flatnonzero(np.bincount(counts)[: _MAX_GROUPED_LENGTH + 1] >= _MIN_GROUP_SIZE)
        is_sliced = ~np.isin(counts, common_lengths, kind="table")
        spans = zip(starts[is_sliced].tolist(), self.offsets[1:][is_sliced].tolist(), strict=True)
        # One iterator for each common length, and a last one for the other segments.
        iterators = np.empty(_MAX_GROUPED_LENGTH + 2, object)
        iterators[-1] = iter([values[start:stop] for start, stop in spans])
        for count in common_lengths.tolist():
            iterators[count] = iter(sliding_window_view(values, count)[starts[counts == count]])
        return list(map(next, iterators[np.where(is_sliced, -1, counts)].tolist()))


def compress_results(
    query_indices: np.ndarray,
    distances: np.ndarray,
    indices: np.ndarray,
    result_rows: np.ndarray,
    *,
    sort_by_index: bool,
    skip_self: bool,
    n_jobs: int | None,
) -> Neighborhoods:
    """Convert the rows `result_rows` of padded (n_queries, k) search results to `Neighborhoods`.

    Each of those rows of `indices` must end in -1. `sort_by_index` sorts each query's neighbors by row index, and
    `skip_self` omits the neighbor whose index equals the query's entry in `query_indices`.
    """
    query_indices, chunk_size = query_indices[result_rows], 1 + _RESULTS_PER_CHUNK // indices.shape[1]
    excluded_indices = query_indices if skip_self else np.full(len(result_rows), -1)
    offsets = np.zeros(len(result_rows) + 1, np.int64)
    _compute_offsets(indices, result_rows, excluded_indices, offsets)
    neighborhoods = Neighborhoods(query_indices, offsets, np.empty(offsets[-1]), np.empty(offsets[-1], np.int64))

    def flatten_chunk(start: int, stop: int) -> None:
        chunk_arrays = result_rows[start:stop], excluded_indices[start:stop], offsets[start:stop]
        scratch = np.empty((2, indices.shape[1]), np.int64), np.empty(1 << _MAX_RADIX_BITS, np.int64)
        _flatten_results(
            distances, indices, *chunk_arrays, sort_by_index, neighborhoods.distances, neighborhoods.indices, *scratch
        )

    run_parallel_chunks(flatten_chunk, len(result_rows), chunk_size, n_jobs)
    return neighborhoods


def concatenate_neighborhoods(
    batches: Iterable[Neighborhoods], *, with_distances: bool, n_jobs: int | None
) -> Neighborhoods:
    """Combine `batches`, which together cover every query once, into one `Neighborhoods` in query order.

    Without `with_distances`, `distances` is empty, which halves the memory.
    """
    pending_batches = [batch if with_distances else replace(batch, distances=np.empty(0)) for batch in batches]
    if len(pending_batches) == 1:  # The queries within a batch are already in order.
        return pending_batches[0]
    counts = concatenate_in_query_order(
        [batch.query_indices for batch in pending_batches], [batch.counts for batch in pending_batches]
    )
    offsets = np.append(0, counts.cumsum())
    distances, indices = np.empty(offsets[-1] if with_distances else 0), np.empty(offsets[-1], np.int64)

    def copy_batch(start: int, stop: int) -> None:
        batch = pending_batches.pop()  # Popped, so that it is freed once it is copied.
        _copy_segments(batch.offsets, batch.indices, offsets[batch.query_indices], indices)
        if with_distances:
            _copy_segments(batch.offsets, batch.distances, offsets[batch.query_indices], distances)

    run_parallel_chunks(copy_batch, len(pending_batches), 1, n_jobs)
    return Neighborhoods(np.arange(len(counts)), offsets, distances, indices)


def concatenate_in_query_order(query_indices: list[np.ndarray], results: list[np.ndarray]) -> np.ndarray:
    """Return one array in which each batch of `results` is at the rows given by its `query_indices`."""
    combined = np.empty((sum(map(len, query_indices)), *results[0].shape[1:]), results[0].dtype)
    for batch_indices, batch_results in zip(query_indices, results, strict=True):
        combined[batch_indices] = batch_results
    return combined


@kernel(allocates=False)
def _compute_offsets(
    indices: np.ndarray, result_rows: np.ndarray, excluded_indices: np.ndarray, offsets: np.ndarray
) -> None:
    """Fill the CSR `offsets[1:]` by counting each result row's indices before -1, except its excluded index."""
    for i in range(len(result_rows)):
        row_indices, count, column = indices[result_rows[i]], 0, 0
        while row_indices[to_unsigned(column)] >= 0:
            count += row_indices[to_unsigned(column)] != excluded_indices[i]
            column += 1
        offsets[i + 1] = offsets[i] + count


@kernel(allocates=False)
def _flatten_results(
    distances: np.ndarray,
    indices: np.ndarray,
    result_rows: np.ndarray,
    excluded_indices: np.ndarray,
    offsets: np.ndarray,
    sort_by_index: bool,
    flat_distances: np.ndarray,
    flat_indices: np.ndarray,
    keys: np.ndarray,
    buckets: np.ndarray,
) -> None:
    """Copy the neighbors of `result_rows`, except the excluded ones, to the flat arrays at `offsets`.

    `sort_by_index` sorts each query's neighbors by row index. `keys` and `buckets` are scratch space; a key holds a row
    index in its high 32 bits, and its column in `indices` in the low 32.
    """
    for i in range(len(result_rows)):
        row_indices, row_distances = indices[result_rows[i]], distances[result_rows[i]]
        count = column = row_bits = 0
        while row_indices[to_unsigned(column)] >= 0:
            row = row_indices[to_unsigned(column)]
            keys[0, to_unsigned(count)] = row << 32 | column
            count, column, row_bits = count + (row != excluded_indices[i]), column + 1, row_bits | row
        side = _radix_sort_keys(keys, count, row_bits, buckets) if sort_by_index and count > 1 else 0
        for j in range(count):
            key, target = keys[to_unsigned(side), j], to_unsigned(offsets[i] + j)
            flat_distances[target], flat_indices[target] = row_distances[to_unsigned(key & 0xFFFFFFFF)], key >> 32


@jit_inline
def _radix_sort_keys(keys: np.ndarray, count: int, row_bits: int, buckets: np.ndarray) -> int:
    """Sort the first `count` of `keys[0]` by their high 32 bits (LSD radix sort), with about one bucket per key.

    `row_bits` is the bitwise OR of those high halves. Return the row of `keys`, 0 or 1, that holds the result.
    """
    digit_bits, side, shift = _MIN_RADIX_BITS, 0, 32
    while digit_bits < _MAX_RADIX_BITS and 1 << digit_bits < count:
        digit_bits += 1
    mask = (1 << digit_bits) - 1
    while row_bits:
        source, target = keys[side], keys[1 - side]
        for digit in range(mask + 1):
            buckets[digit] = 0
        for j in range(count):
            buckets[to_unsigned(source[j] >> shift & mask)] += 1
        total = 0
        for digit in range(mask + 1):
            buckets[digit], total = total, total + buckets[digit]
        for j in range(count):
            bucket = to_unsigned(source[j] >> shift & mask)
            target[to_unsigned(buckets[bucket])] = source[j]
            buckets[bucket] += 1
        side, shift, row_bits = 1 - side, shift + digit_bits, row_bits >> digit_bits
    return side


@kernel(allocates=False)
def _copy_segments(source_offsets: np.ndarray, values: np.ndarray, target_offsets: np.ndarray, out: np.ndarray) -> None:
    """Copy each segment `values[source_offsets[i] : source_offsets[i + 1]]` to `out` at `target_offsets[i]`."""
    for i in range(len(target_offsets)):
        for j in range(source_offsets[i + 1] - source_offsets[i]):
            out[to_unsigned(target_offsets[i] + j)] = values[to_unsigned(source_offsets[i] + j)]
