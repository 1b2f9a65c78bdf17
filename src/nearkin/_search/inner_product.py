"""Exact maximum inner product search: a float32 matrix product filters the rows, and float64 sums rank the rest.

A float32 product of x and q errs by less than `(n_columns + 8) * 2**-23 * |x| * |q|`, in any order of addition. The
bound is per row, so a few long rows do not weaken the filter for the others.
"""

from contextlib import nullcontext

import numpy as np

from nearkin._runtime.blas_threads import limit_blas_threads
from nearkin._runtime.jit import jit_inline, monomorphic_kernel
from nearkin._runtime.parallel import resolve_thread_count, run_parallel_chunks
from nearkin._runtime.simd import convert, count_trailing_zeros, load, mask_less_equal, reduce_sum, splat, store
from nearkin._search.cpu.top_k import is_nearer
from nearkin._search.matrix import VECTOR_SIZE, FlatMatrix, load_element, load_vector, round_up, to_flat_matrix
from nearkin._search.protocol import NeighborSearch

MAX_MAGNITUDE = 1e150
"""No inner product of values up to this magnitude overflows float64."""

_MIN_NORM, _MAX_NORM = 1e-15, 1e18
"""Adding the first to a norm covers float32 underflow. Above the second, a float32 product may overflow."""
_LANE_COUNT = 16
_MIN_CHUNK_SIZE, _MAX_CHUNK_SIZE = 16, 512
_ELEMENTS_PER_BLOCK = 1 << 19
_MIN_PRODUCTS_TO_LIMIT = 1 << 19
"""BLAS uses one thread for fewer multiplications anyway, and setting its limit would take longer than they do."""


class InnerProductSearcher(NeighborSearch):
    """Exact search by negated inner product among `rows`, which are not copied and may have any real dtype."""

    rows: np.ndarray

    def __init__(self, rows: np.ndarray, n_jobs: int | None) -> None:
        resolve_thread_count(n_jobs)
        self.rows, self._n_jobs = rows, n_jobs
        self._row_norms = np.zeros(len(rows) + _LANE_COUNT, np.float32)
        self._row_norms[: len(rows)] = _compute_norm_bounds(rows)

    def find_nearest(
        self,
        queries: np.ndarray,
        k: int,
        *,
        before_times: np.ndarray | None = None,
        excluded_groups: np.ndarray | None = None,
        radius: np.ndarray | None = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        if before_times is not None or excluded_groups is not None:
            raise ValueError("before_times and excluded_groups must be None: this search stores no times or groups.")
        if queries.shape[1:] != self.rows.shape[1:]:  # Kernels do not check bounds.
            raise ValueError(f"Expected queries of {self.rows.shape[1]} columns, not of shape {queries.shape}.")
        distances, indices = np.full((len(queries), k), np.inf), np.full((len(queries), k), -1, np.int64)
        if radius is not None:
            distances[:] = np.nextafter(radius, np.inf)[:, None]
        chunk_size = min(max(-(-len(queries) // resolve_thread_count(self._n_jobs)), _MIN_CHUNK_SIZE), _MAX_CHUNK_SIZE)

        def search_chunk(start: int, stop: int) -> None:
            self._search_chunk(queries[start:stop], distances[start:stop], indices[start:stop])

        if len(queries):
            with limit_blas_threads() if len(queries) * self.rows.size >= _MIN_PRODUCTS_TO_LIMIT else nullcontext():
                run_parallel_chunks(search_chunk, len(queries), chunk_size, self._n_jobs)
        distances[indices < 0] = np.inf
        return distances, indices

    def _search_chunk(self, queries: np.ndarray, distances: np.ndarray, indices: np.ndarray) -> None:
        """Fill `distances` and `indices`, (n_queries, k), which initially hold an exclusive distance bound and -1."""
        queries = np.array(queries, np.float64, order="C")
        query_count, column_count = queries.shape
        error_factors = _compute_norm_bounds(queries) * np.float32((column_count + 8) * 2.0**-23)
        error_factors[~queries.any(axis=1)] = 0  # Every row ties for a zero query, so only the first k need ranking.
        block_size = min(round_up(1 + _ELEMENTS_PER_BLOCK // max(query_count, column_count)), len(self.rows))
        products = np.zeros(query_count * block_size + _LANE_COUNT, np.float32)
        with np.errstate(all="ignore"):  # The error bound is infinite wherever float32 overflows.
            float32_queries = queries.astype(np.float32)
            for start in range(0, len(self.rows), block_size):
                block = self.rows[start : start + block_size]
                float32_block = _convert_to_float32(block)
                np.matmul(
                    float32_queries, float32_block.T, out=products[: query_count * len(block)].reshape(query_count, -1)
                )
                exact_block = to_flat_matrix(block if block.dtype == np.float64 else float32_block)
                row_norms = self._row_norms[start:]
                _rank_block(
                    queries, error_factors, exact_block, row_norms, start, len(block), products, distances, indices
                )
        order = np.lexsort((indices, distances))
        distances[:], indices[:] = np.take_along_axis(distances, order, 1), np.take_along_axis(indices, order, 1)


def _convert_to_float32(block: np.ndarray) -> np.ndarray:
    """Return `block` as float32. For float16, a kernel is several times faster than NumPy's cast."""
    if block.dtype != np.float16:
        return block.astype(np.float32, copy=False)
    converted = np.empty(block.shape, np.float32)
    _fill_float32(to_flat_matrix(block), converted.ravel())
    return converted


@monomorphic_kernel
def _fill_float32(matrix: FlatMatrix, out: np.ndarray) -> None:
    for i in range(0, len(out) & -VECTOR_SIZE, VECTOR_SIZE):
        store(out, i, convert(load_vector(matrix, i), np.float32))
    for i in range(len(out) & -VECTOR_SIZE, len(out)):
        out[i] = load_element(matrix, i)


def _compute_norm_bounds(matrix: np.ndarray) -> np.ndarray:
    """Return the float32 L2 norm of each row plus `_MIN_NORM`, or inf if it exceeds `_MAX_NORM`."""
    norms = np.sqrt(np.einsum("ij,ij->i", matrix, matrix, dtype=np.float64))
    return np.where(norms > _MAX_NORM, np.inf, norms + _MIN_NORM).astype(np.float32)


@monomorphic_kernel
def _rank_block(
    queries: np.ndarray,
    error_factors: np.ndarray,
    block: FlatMatrix,
    row_norms: np.ndarray,
    first_row: int,
    row_count: int,
    products: np.ndarray,
    distances: np.ndarray,
    indices: np.ndarray,
) -> None:
    """Push the rows of `block`, which follow all earlier ones, into each query's max-heap in `distances` and `indices`.

    `products` is flat (n_queries, row_count). It and `row_norms` are padded with `_LANE_COUNT` elements.
    """
    for i in range(len(queries)):
        query, heap_distances, heap_indices = queries[i], distances[i], indices[i]
        error_factor = splat(error_factors[i], _LANE_COUNT)
        threshold = _compute_threshold(heap_distances, heap_indices)
        for start in range(0, row_count, _LANE_COUNT):
            errors = load(row_norms, start, _LANE_COUNT) * error_factor
            upper_bounds = load(products, i * row_count + start, _LANE_COUNT) + errors
            # The comparison is negated so that a NaN, from overflow, is a candidate.
            hit_mask = mask_less_equal(upper_bounds, splat(threshold, _LANE_COUNT)) ^ ((1 << _LANE_COUNT) - 1)
            while hit_mask:
                row = start + count_trailing_zeros(hit_mask)
                hit_mask &= hit_mask - 1
                if row < row_count:
                    distance = 0.0 - _compute_inner_product(query, block, row * len(query))
                    if distance < heap_distances[0]:
                        _replace_heap_root(heap_distances, heap_indices, distance, first_row + row)
                        threshold = _compute_threshold(heap_distances, heap_indices)


@jit_inline
def _compute_threshold(heap_distances: np.ndarray, heap_indices: np.ndarray) -> np.float32:
    """Return the finite or -inf product that a row must exceed. A radius of 0 must not round to an exclusive 0."""
    return np.float32(min(-heap_distances[0], 1e38) - (1e-37 if heap_indices[0] < 0 else 0.0))


@jit_inline
def _compute_inner_product(query: np.ndarray, rows: FlatMatrix, start: int) -> float:
    """Return the product of `query` and the row at flat index `start`: eight partial sums, and then the remainder."""
    totals = splat(0.0, VECTOR_SIZE)
    for j in range(0, len(query) & -VECTOR_SIZE, VECTOR_SIZE):
        totals += load_vector(rows, start + j) * load(query, j, VECTOR_SIZE)
    total = reduce_sum(totals)
    for j in range(len(query) & -VECTOR_SIZE, len(query)):
        total += load_element(rows, start + j) * query[j]
    return total


@jit_inline
def _replace_heap_root(distances: np.ndarray, indices: np.ndarray, distance: float, row_index: int) -> None:
    """Replace the root of a max-heap ordered by (distance, index), and sift it down."""
    parent, child = 0, 1
    while child < len(distances):
        if child + 1 < len(distances) and is_nearer(
            distances[child], indices[child], distances[child + 1], indices[child + 1]
        ):
            child += 1
        if not is_nearer(distance, row_index, distances[child], indices[child]):
            break
        distances[parent], indices[parent] = distances[child], indices[child]
        parent, child = child, 2 * child + 1
    distances[parent], indices[parent] = distance, row_index
