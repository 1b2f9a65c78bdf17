"""The tasks of a step that work on its queries: weights, errors, and their gradients for each pair.

A query's error is the sum over its pairs of `weight * (target - GAM prediction)`, where its own pair has weight -1.
"""

import numpy as np

from nearkin._methods.learned.metric.kriging import (
    JITTER,
    LANE_COUNT,
    NUGGET,
    PADDING_NOISE_VARIANCE,
    SMOOTHNESS,
    KrigingWorkspace,
    solve_kriging_systems,
)
from nearkin._methods.learned.metric.step.arrays import PairBuffers, QueryBlock, RowBuffers, StepSettings
from nearkin._methods.learned.metric.step.kriging_gradients import (
    DISTANCE_EPSILON,
    compute_pair_coefficients,
    compute_point_gradient,
    solve_adjoint_systems,
)
from nearkin._methods.learned.metric.step.vectors import add_scaled, fill_zeros, sum_products
from nearkin._runtime.jit import jit_callee
from nearkin._runtime.simd import fma, load, reduce_sum, splat, store
from nearkin._serialization import FloatArray

MIN_SIMILARITY_EXPONENT = -50.0  # Smaller weights would make float32 gradients subnormal, which is slow.


@jit_callee
def differentiate_queries(
    batch: QueryBlock,
    group: int,
    settings: StepSettings,
    is_regression: bool,
    kernel_params: np.ndarray,
    rows: RowBuffers,
    pairs: PairBuffers,
    workspace: KrigingWorkspace,
    scratch: np.ndarray,
) -> None:
    """Fill `pairs`, except `loss_factors`, for the `LANE_COUNT` queries of `group` in `batch`.

    `workspace` and `scratch`, `(2, at least n_neighbors + 1 and n_dimensions + UNROLL_FACTOR, LANE_COUNT)` float32,
    belong to the calling thread.
    """
    values, slots, weights, sample_weights = rows.values, pairs.slots, pairs.weights, batch.neighbor_weights
    start, stop = group * LANE_COUNT, min((group + 1) * LANE_COUNT, len(sample_weights))
    n_neighbors, width, grad_params = sample_weights.shape[1], values.shape[1], pairs.grad_kernel_params[group]
    fill_zeros(grad_params, 0, grad_params.size)
    for query in range(start, stop):
        for rank in range(n_neighbors + 1):
            slots[query, rank] = rows.row_slots[np.uint64(batch.pair_rows[query, rank])]
        weights[query, n_neighbors] = -1
    adjoint, grad_point = scratch[0], scratch[1]

    if settings.uses_kriging:
        for query in range(start, stop):
            max_weight = 0.0
            for rank in range(n_neighbors):
                max_weight = max(max_weight, sample_weights[query, rank])
            unit_noise = kernel_params[NUGGET] + JITTER * max_weight  # as in `compute_noise_variances`
            for rank in range(n_neighbors):
                noise_variance = unit_noise / sample_weights[query, rank]
                pairs.noise_variances[query, rank] = min(noise_variance, PADDING_NOISE_VARIANCE)
            for column in range(0, pairs.grad_points.shape[1], LANE_COUNT):
                point = load(values, slots[query, n_neighbors] * width + column, LANE_COUNT)
                store(pairs.query_points, query * width + column, point)
        solve_kriging_systems(
            pairs.query_points, values, slots[:stop], pairs.noise_variances, kernel_params, start, workspace
        )
        fill_zeros(adjoint, 0, adjoint.size)

    for query in range(start, stop):
        lane, inverse_effective_size = query - start, 0.0
        if settings.uses_kriging:
            for rank in range(n_neighbors):
                weights[query, rank] = workspace.weights[rank, lane] if sample_weights[query, rank] else 0.0
        else:
            inverse_effective_size = _compute_kernel_weights(
                sample_weights[query], query, kernel_params[0], values, pairs
            )
        _compute_errors(batch.pair_targets[query], query, is_regression, settings.error_scale, rows, pairs)
        if settings.uses_kriging:
            for rank in range(n_neighbors):
                adjoint[rank, lane] = -pairs.grad_weights[query, rank] if sample_weights[query, rank] else 0.0
        else:
            grad_params[0, lane] = _differentiate_kernel_weights(
                sample_weights[query], query, kernel_params[0], inverse_effective_size, values, pairs
            )

    if settings.uses_kriging:
        solve_adjoint_systems(workspace, n_neighbors, adjoint)
        compute_pair_coefficients(workspace, adjoint, n_neighbors, kernel_params, grad_params)
        for rank in range(n_neighbors + 1):
            compute_point_gradient(workspace, rank, n_neighbors, grad_point)
            for lane in range(stop - start):
                query = start + lane
                grad_pair = pairs.grad_points[query * (n_neighbors + 1) + rank]
                for axis in range(workspace.points.shape[1]):
                    grad_pair[axis] = grad_point[axis, lane]
                if rank < n_neighbors:
                    grad_noise = adjoint[rank, lane] * weights[query, rank]
                    grad_params[NUGGET, lane] += grad_noise / max(sample_weights[query, rank], 1e-20)


@jit_callee
def weigh_queries(
    query_weights: FloatArray,
    huber_threshold: float,
    kernel_params: np.ndarray,
    pairs: PairBuffers,
    grad_log_params: FloatArray,
) -> float:
    """Fill `pairs.loss_factors`, add to the kernel parameters' `grad_log_params`, and return the minibatch's loss.

    The loss is a weighted mean of the squared errors, whose pseudo-Huber weights are treated as constants.
    """
    query_count, factors, squared_errors = len(query_weights), pairs.loss_factors, pairs.squared_errors
    mean_loss = total_weight = loss = 0.0
    for query in range(query_count):
        mean_loss += squared_errors[query] * query_weights[query] / query_count
    for query in range(query_count):
        relative_loss = squared_errors[query] * query_weights[query] / (mean_loss + 1e-30)
        factors[query] = query_weights[query] / np.sqrt(1 + relative_loss / huber_threshold)
        total_weight += factors[query]
    for query in range(query_count):
        factors[query] *= 2 / total_weight
        loss += squared_errors[query] * factors[query] / 2
        for index in range(len(kernel_params)):
            derivative = kernel_params[index] * (1.0 - kernel_params[index] if index == SMOOTHNESS else 1.0)
            gradient = pairs.grad_kernel_params[query // LANE_COUNT, index, query % LANE_COUNT]
            grad_log_params[index] += factors[query] * derivative * gradient
    return loss


@jit_callee
def _compute_errors(
    targets: FloatArray, query: int, is_regression: bool, error_scale: float, rows: RowBuffers, pairs: PairBuffers
) -> None:
    """Fill `errors`, `squared_errors` and `grad_weights` of `query`, given its pairs' weights and `targets`."""
    slots, weights, grad_weights = pairs.slots[query], pairs.weights[query], pairs.grad_weights[query]
    errors, values = pairs.errors, rows.values
    width, output_width = values.shape[1], errors.shape[1]
    error_offset, first_output = query * output_width, width - output_width
    if is_regression:
        error = 0.0
        for rank in range(len(slots)):
            grad_weights[rank] = (targets[rank] - rows.means[slots[rank]]) / error_scale
            error += weights[rank] * grad_weights[rank]
        for rank in range(len(slots)):
            grad_weights[rank] *= error
        errors[query, 0], pairs.squared_errors[query] = error, error * error
        return
    fill_zeros(errors, error_offset, output_width)
    for rank in range(len(slots)):
        add_scaled(errors, error_offset, values, slots[rank] * width + first_output, -weights[rank], output_width)
    for rank in range(len(slots)):
        errors[query, int(targets[rank])] += weights[rank]
    for rank in range(len(slots)):
        grad_weights[rank] = errors[query, int(targets[rank])] - sum_products(
            errors, error_offset, values, slots[rank] * width + first_output, output_width
        )
    pairs.squared_errors[query] = sum_products(errors, error_offset, errors, error_offset, output_width)


@jit_callee
def _compute_kernel_weights(
    sample_weights: FloatArray, query: int, pseudo_count: float, values: np.ndarray, pairs: PairBuffers
) -> float:
    """Fill the `distances` and `weights` of `query` as `LearnedMetric.compute_weights` does for the positive kernel.

    Returns the inverse effective sample size of `compute_softmax_weights`.
    """
    slots, weights, distances = pairs.slots[query], pairs.weights[query], pairs.distances[query]
    n_neighbors, width, min_distance = len(sample_weights), values.shape[1], np.inf
    for rank in range(n_neighbors):
        squares = splat(np.float32(0), LANE_COUNT)
        for column in range(0, pairs.grad_points.shape[1], LANE_COUNT):
            differences = load(values, slots[n_neighbors] * width + column, LANE_COUNT) - load(
                values, slots[rank] * width + column, LANE_COUNT
            )
            squares = fma(differences, differences, squares)
        distances[rank] = np.sqrt(reduce_sum(squares)) if sample_weights[rank] else np.inf
        min_distance = min(min_distance, distances[rank])
    total = square_total = 0.0
    for rank in range(n_neighbors):
        similarity = np.exp(max(min_distance - distances[rank], MIN_SIMILARITY_EXPONENT))
        weights[rank] = sample_weights[rank] * similarity
        total += weights[rank]
        square_total += weights[rank] * similarity
    inverse_effective_size = square_total / total / total
    factor = 1 / (total * (1 + pseudo_count * inverse_effective_size))
    for rank in range(n_neighbors):
        weights[rank] *= factor
    return inverse_effective_size


@jit_callee
def _differentiate_kernel_weights(
    sample_weights: FloatArray,
    query: int,
    pseudo_count: float,
    inverse_effective_size: float,
    values: np.ndarray,
    pairs: PairBuffers,
) -> float:
    """Fill `grad_points` for the pairs of `query` from its `grad_weights`, and return the gradient for `pseudo_count`.

    Each weight is its softmax weight divided by `denominator`.
    """
    slots, weights, grad_weights = pairs.slots[query], pairs.weights[query], pairs.grad_weights[query]
    n_neighbors, width, point_width = len(sample_weights), values.shape[1], pairs.grad_points.shape[1]
    denominator, grad_denominator, mean_gradient = 1 + pseudo_count * inverse_effective_size, 0.0, 0.0
    for rank in range(n_neighbors):
        grad_denominator -= grad_weights[rank] * weights[rank] / denominator
    for rank in range(n_neighbors):  # `grad_weights` becomes the gradient for the softmax weights.
        similarity = weights[rank] * denominator / max(sample_weights[rank], 1e-300)
        grad_weights[rank] = grad_weights[rank] / denominator + 2 * pseudo_count * grad_denominator * similarity
        mean_gradient += grad_weights[rank] * weights[rank] * denominator
    for rank in range(n_neighbors):  # Now it becomes the gradient for the distances, divided by them.
        grad_distance = weights[rank] * denominator * (mean_gradient - grad_weights[rank])
        grad_weights[rank] = grad_distance / (pairs.distances[query, rank] + DISTANCE_EPSILON)
    for column in range(0, point_width, LANE_COUNT):
        query_point = load(values, slots[n_neighbors] * width + column, LANE_COUNT)
        grad_query, offset = splat(np.float32(0), LANE_COUNT), query * (n_neighbors + 1) * point_width + column
        for rank in range(n_neighbors):
            grad_neighbor = (load(values, slots[rank] * width + column, LANE_COUNT) - query_point) * grad_weights[rank]
            store(pairs.grad_points, offset + rank * point_width, grad_neighbor)
            grad_query = grad_query - grad_neighbor
        store(pairs.grad_points, offset + n_neighbors * point_width, grad_query)
    return grad_denominator * inverse_effective_size
