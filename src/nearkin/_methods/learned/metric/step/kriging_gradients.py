"""The backward pass of `solve_kriging_systems`, by the adjoint method.

With weights `w = K^-1 k` and adjoint `a = -K^-1 grad_weights`, the gradient for the covariance of points i and j is
`a_i w_j + a_j w_i`. This also holds for the query, with w = -1 and a = 0.
"""

import numpy as np

from nearkin._methods.learned.metric.kriging import (
    CONSTANT_VARIANCE,
    LANE_COUNT,
    SHORT_RANGE_DECAY,
    SHORT_RANGE_VARIANCE,
    SMOOTHNESS,
    UNROLL_FACTOR,
    KrigingWorkspace,
    compute_dot_product,
    load_vector,
    solve_upper_triangular,
    store_vector,
)
from nearkin._runtime.jit import jit_callee
from nearkin._runtime.simd import fma, splat

DISTANCE_EPSILON = 1e-4  # added to a distance in denominators, since it is not differentiable at 0


@jit_callee
def solve_adjoint_systems(workspace: KrigingWorkspace, n_neighbors: int, adjoint: np.ndarray) -> None:
    """Turn `adjoint` from `-grad_weights` into the vector a, per lane, and set the query's weight to -1."""
    cholesky, size = workspace.cholesky, len(workspace.cholesky)
    store_vector(workspace.weights, n_neighbors, splat(np.float32(-1), LANE_COUNT))
    for i in range(n_neighbors):
        remainder = load_vector(adjoint, i) - compute_dot_product(cholesky, i * size, adjoint, 0, i)
        store_vector(adjoint, i, remainder * load_vector(cholesky, i * size + i))
    solve_upper_triangular(cholesky, n_neighbors, adjoint)


@jit_callee
def compute_pair_coefficients(
    workspace: KrigingWorkspace,
    adjoint: np.ndarray,
    n_neighbors: int,
    kernel_params: np.ndarray,
    grad_kernel_params: np.ndarray,
) -> None:
    """Overwrite each distance r in `workspace.distances` with `(d loss / d r) / r`, symmetrically.

    Also adds to `grad_kernel_params` `(5, LANE_COUNT)` for all parameters except the nugget. `adjoint` is the vector a
    of `solve_adjoint_systems`; u and v are as in the `kriging` module.
    """
    _, distances, _, weights = workspace
    size = len(distances)
    smoothness = kernel_params[SMOOTHNESS]
    short_range_variance = kernel_params[SHORT_RANGE_VARIANCE]
    short_range_decay = kernel_params[SHORT_RANGE_DECAY]
    grad_constant = grad_smoothness = grad_short_variance = grad_short_decay = zero = splat(np.float32(0), LANE_COUNT)
    for i in range(n_neighbors + 1):
        grad_constant += load_vector(adjoint, i) * load_vector(weights, i)
        grad_short_variance += load_vector(adjoint, i) * load_vector(weights, i)
        store_vector(distances, i * size + i, zero)
        for j in range(i):
            grad_covariance = fma(
                load_vector(adjoint, i), load_vector(weights, j), load_vector(weights, i) * load_vector(adjoint, j)
            )
            r = load_vector(distances, i * size + j)
            u, v = 1 / fma(r, 0.25, 1), 1 / fma(r, short_range_decay, 1)
            long_range_factor = grad_covariance * (u * u) * (u * u) * u
            short_range_factor = grad_covariance * v * v * v * (-2 * short_range_variance)
            grad_constant += grad_covariance
            grad_smoothness = fma(long_range_factor, r, grad_smoothness)
            grad_short_variance = fma(grad_covariance * v, v, grad_short_variance)
            grad_short_decay = fma(short_range_factor, r, grad_short_decay)
            coefficient = fma(
                long_range_factor,
                fma(r * u, -1.25 * smoothness, smoothness - 1),
                short_range_factor * short_range_decay,
            ) / (r + DISTANCE_EPSILON)
            store_vector(distances, i * size + j, coefficient)
            store_vector(distances, j * size + i, coefficient)
    store_vector(
        grad_kernel_params, CONSTANT_VARIANCE, load_vector(grad_kernel_params, CONSTANT_VARIANCE) + grad_constant
    )
    store_vector(grad_kernel_params, SMOOTHNESS, load_vector(grad_kernel_params, SMOOTHNESS) + grad_smoothness)
    store_vector(
        grad_kernel_params,
        SHORT_RANGE_VARIANCE,
        load_vector(grad_kernel_params, SHORT_RANGE_VARIANCE) + grad_short_variance,
    )
    store_vector(
        grad_kernel_params, SHORT_RANGE_DECAY, load_vector(grad_kernel_params, SHORT_RANGE_DECAY) + grad_short_decay
    )


@jit_callee
def compute_point_gradient(
    workspace: KrigingWorkspace, point_index: int, n_neighbors: int, grad_point: np.ndarray
) -> None:
    """Fill `grad_point` with the sum over j of `coefficient[i, j] * (point[i] - point[j])`, for i = `point_index`.

    `compute_pair_coefficients` must have stored the coefficients in `workspace.distances`.
    """
    points, coefficients = workspace.points, workspace.distances
    size, dimension_count = points.shape[:2]
    for axis in range(0, dimension_count, UNROLL_FACTOR):
        a = b = c = d = total = splat(np.float32(0), LANE_COUNT)
        for j in range(n_neighbors + 1):
            coefficient, offset = load_vector(coefficients, point_index * size + j), j * dimension_count + axis
            total += coefficient
            a = fma(coefficient, load_vector(points, offset), a)
            b = fma(coefficient, load_vector(points, offset + 1), b)
            c = fma(coefficient, load_vector(points, offset + 2), c)
            d = fma(coefficient, load_vector(points, offset + 3), d)
        offset = point_index * dimension_count + axis
        store_vector(grad_point, axis, total * load_vector(points, offset) - a)
        store_vector(grad_point, axis + 1, total * load_vector(points, offset + 1) - b)
        store_vector(grad_point, axis + 2, total * load_vector(points, offset + 2) - c)
        store_vector(grad_point, axis + 3, total * load_vector(points, offset + 3) - d)
