"""Local kriging: Gaussian process weights for predicting a query from its neighbours, which discount redundant ones.

Each query needs a small Cholesky solve. `LANE_COUNT` queries are solved at once, one per SIMD lane, so the last axis of
every workspace array is the lane. The query is appended as a point after its neighbours, so the last row of the
Cholesky factor is the right-hand side after forward substitution.

The covariance at distance r is

    constant_variance + (1 + smoothness * r * u) * u**4 + short_range_variance * v**2
    u = 1 / (1 + r / 4),  v = 1 / (1 + short_range_decay * r)

The constant lets the local mean differ from the GAM. The middle term is a scale mixture of Matern kernels, from order
1/2 to 3/2 as `smoothness` goes from 0 to 1. The short-range term gives near duplicates extra weight.
"""

from typing import NamedTuple, Self

import numpy as np

from nearkin._runtime.jit import jit_callee, noalloc_kernel
from nearkin._runtime.simd import fma, load, maximum, splat, sqrt, store
from nearkin._search.matrix import allocate_aligned_zeros
from nearkin._serialization import FloatArray, IntArray

# Indices into `kernel_params`.
CONSTANT_VARIANCE, SMOOTHNESS, SHORT_RANGE_VARIANCE, SHORT_RANGE_DECAY, NUGGET = range(5)
LANE_COUNT = 16
UNROLL_FACTOR = 4  # independent accumulators per loop
JITTER = 3e-4  # the smallest noise variance that keeps a float32 solve accurate
PADDING_NOISE_VARIANCE = 1e20  # gives a padding neighbour a weight of about 0


class KrigingWorkspace(NamedTuple):
    """Scratch arrays for `LANE_COUNT` queries. `size` has spare rows, so that unrolled loops can overrun."""

    points: np.ndarray  # (size, n_dimensions, LANE_COUNT): each neighbour minus the query; then the query, at 0
    distances: np.ndarray  # (size, size, LANE_COUNT), below the diagonal
    cholesky: np.ndarray  # (size, size, LANE_COUNT): the lower Cholesky factor, with reciprocals on its diagonal
    weights: np.ndarray  # (size, LANE_COUNT)

    @classmethod
    def allocate(cls, n_neighbors: int, dimension_count: int) -> Self:
        size = n_neighbors + 1 + UNROLL_FACTOR
        shapes = (size, dimension_count), (size, size), (size, size), (size,)
        return cls(*(allocate_aligned_zeros((*shape, LANE_COUNT), np.float32) for shape in shapes))


def compute_noise_variances(sample_weights: FloatArray, nugget: float) -> np.ndarray:
    """Return the float32 noise variances `(nugget + jitter) / sample_weights`, of shape `(n_queries, n_neighbors)`.

    The jitter is divided by the weight too, so that coincident rows share a vote in proportion to their weights. A
    weight of 0 gives `PADDING_NOISE_VARIANCE`.
    """
    unit_noise = nugget + JITTER * sample_weights.max(axis=1, keepdims=True)
    return (unit_noise / np.maximum(sample_weights, unit_noise / PADDING_NOISE_VARIANCE)).astype(np.float32)


def compute_kriging_weights(
    query_points: np.ndarray,
    stored_points: np.ndarray,
    indices: IntArray,
    sample_weights: FloatArray,
    kernel_params: FloatArray,
) -> FloatArray:
    """Return the simple kriging weights `(n_queries, n_neighbors)` for the neighbours' residuals from the GAM.

    The points are float32. `indices` selects each query's neighbours from `stored_points`; -1 is padding, with weight
    0. `sample_weights` has the shape of `indices`. Weights may be negative, and need not sum to 1.
    """
    weights = np.empty(indices.shape)
    workspace = KrigingWorkspace.allocate(indices.shape[1], stored_points.shape[1])
    _compute_kriging_weights(
        query_points,
        stored_points,
        indices,
        compute_noise_variances(sample_weights, kernel_params[NUGGET]),
        kernel_params.astype(np.float32),
        workspace,
        weights,
    )
    return weights


@jit_callee
def load_vector(buffer: np.ndarray, index: int):  # type: ignore[no-untyped-def]
    """Return SIMD vector number `index` of `buffer`, viewed as `(-1, LANE_COUNT)`."""
    return load(buffer, index * LANE_COUNT, LANE_COUNT)


@jit_callee
def store_vector(buffer: np.ndarray, index: int, vector) -> None:  # type: ignore[no-untyped-def]
    """Store `vector` as SIMD vector number `index` of `buffer`, viewed as `(-1, LANE_COUNT)`."""
    store(buffer, index * LANE_COUNT, vector)


@jit_callee
def compute_dot_product(left: np.ndarray, left_start: int, right: np.ndarray, right_start: int, count: int):  # type: ignore[no-untyped-def]
    """Return the per-lane dot product of `count` consecutive SIMD vectors of `left` and `right`."""
    even = odd = splat(np.float32(0), LANE_COUNT)
    for i in range(0, count - 1, 2):
        even = fma(load_vector(left, left_start + i), load_vector(right, right_start + i), even)
        odd = fma(load_vector(left, left_start + i + 1), load_vector(right, right_start + i + 1), odd)
    if count & 1:
        even = fma(load_vector(left, left_start + count - 1), load_vector(right, right_start + count - 1), even)
    return even + odd


@jit_callee
def _compute_pairwise_distances(points: np.ndarray, point_count: int, distances: np.ndarray) -> None:
    """Fill the strict lower triangle of `distances` with the per-lane Euclidean distances among `points`.

    Unrolling may also write a few entries on or above the diagonal.
    """
    size, dimension_count = points.shape[:2]
    for i in range(point_count):
        for j in range(0, i, UNROLL_FACTOR):
            a = b = c = d = splat(np.float32(0), LANE_COUNT)
            for axis in range(dimension_count):
                coordinate, offset = load_vector(points, i * dimension_count + axis), j * dimension_count + axis
                difference = coordinate - load_vector(points, offset)
                a = fma(difference, difference, a)
                difference = coordinate - load_vector(points, offset + dimension_count)
                b = fma(difference, difference, b)
                difference = coordinate - load_vector(points, offset + 2 * dimension_count)
                c = fma(difference, difference, c)
                difference = coordinate - load_vector(points, offset + 3 * dimension_count)
                d = fma(difference, difference, d)
            offset = i * size + j
            store_vector(distances, offset, sqrt(a))
            store_vector(distances, offset + 1, sqrt(b))
            store_vector(distances, offset + 2, sqrt(c))
            store_vector(distances, offset + 3, sqrt(d))


@jit_callee
def solve_upper_triangular(cholesky: np.ndarray, n_neighbors: int, values: np.ndarray) -> None:
    """Solve `L' x = values` in place by back substitution, per lane. `cholesky` is L, with a reciprocal diagonal."""
    size = len(cholesky)
    for i in range(n_neighbors - 1, -1, -1):
        value = load_vector(values, i) * load_vector(cholesky, i * size + i)
        store_vector(values, i, value)
        for j in range(i):
            store_vector(values, j, load_vector(values, j) - value * load_vector(cholesky, i * size + j))


@jit_callee
def solve_kriging_systems(
    query_points: np.ndarray,
    stored_points: np.ndarray,
    indices: IntArray,
    noise_variances: np.ndarray,
    kernel_params: np.ndarray,
    first_query: int,
    workspace: KrigingWorkspace,
) -> None:
    """Fill `workspace`, including the weights, for `LANE_COUNT` queries from `first_query` on.

    Spare lanes repeat the last query. Columns of the points or of `indices` beyond the workspace's are ignored.
    """
    points, distances, cholesky, weights = workspace
    size, n_neighbors = len(cholesky), noise_variances.shape[1]
    for lane in range(LANE_COUNT):
        query = np.uint64(min(first_query + lane, len(indices) - 1))
        for i in range(n_neighbors):
            index = np.uint64(max(indices[query, i], 0))
            cholesky[i, i, lane] = noise_variances[query, i]
            for axis in range(points.shape[1]):
                points[i, axis, lane] = stored_points[index, axis] - query_points[query, axis]
    _compute_pairwise_distances(points, n_neighbors + 1, distances)
    constant_variance = kernel_params[CONSTANT_VARIANCE]
    smoothness = kernel_params[SMOOTHNESS]
    short_range_variance = kernel_params[SHORT_RANGE_VARIANCE]
    short_range_decay = kernel_params[SHORT_RANGE_DECAY]
    for i in range(n_neighbors + 1):
        for offset in range(i * size, i * size + i):
            r = load_vector(distances, offset)
            u, v = 1 / fma(r, 0.25, 1), 1 / fma(r, short_range_decay, 1)
            store_vector(
                cholesky,
                offset,
                fma((u * u) * (u * u), fma(r * smoothness, u, 1), fma(v * short_range_variance, v, constant_variance)),
            )
    for j in range(n_neighbors):
        pivot = (
            (1 + constant_variance + short_range_variance)
            - compute_dot_product(cholesky, j * size, cholesky, j * size, j)
            + load_vector(cholesky, j * size + j)
        )
        reciprocal = 1 / sqrt(maximum(pivot, JITTER / 2))
        store_vector(cholesky, j * size + j, reciprocal)
        for i in range(j + 1, n_neighbors + 1):
            store_vector(
                cholesky,
                i * size + j,
                (load_vector(cholesky, i * size + j) - compute_dot_product(cholesky, i * size, cholesky, j * size, j))
                * reciprocal,
            )
        store_vector(weights, j, load_vector(cholesky, n_neighbors * size + j))
    solve_upper_triangular(cholesky, n_neighbors, weights)


@noalloc_kernel
def _compute_kriging_weights(
    query_points: np.ndarray,
    stored_points: np.ndarray,
    indices: IntArray,
    noise_variances: np.ndarray,
    kernel_params: np.ndarray,
    workspace: KrigingWorkspace,
    out: FloatArray,
) -> None:
    """Fill `out` with the kriging weights, `LANE_COUNT` queries at a time; see `compute_kriging_weights`."""
    for first_query in range(0, len(indices), LANE_COUNT):
        solve_kriging_systems(
            query_points, stored_points, indices, noise_variances, kernel_params, first_query, workspace
        )
        for lane in range(min(LANE_COUNT, len(indices) - first_query)):
            for i in range(indices.shape[1]):
                out[first_query + lane, i] = workspace.weights[i, lane] if indices[first_query + lane, i] >= 0 else 0.0
