"""The tasks of a step that work on the distinct rows of its minibatch: evaluating the table, and the transpose."""

import numpy as np

from nearkin._methods.learned.gam.link_functions import MAX_EXPONENT
from nearkin._methods.learned.metric.kriging import LANE_COUNT
from nearkin._methods.learned.metric.step.arrays import (
    BLOCK_ROWS,
    LOG,
    PAIR_RANK_BITS,
    SOFTMAX,
    EncodedRows,
    PairBuffers,
    RowBuffers,
    SplitGAM,
)
from nearkin._methods.learned.metric.step.vectors import (
    add_scaled,
    apply_softmax,
    fill_zeros,
    multiply_matrices,
    sum_products,
)
from nearkin._runtime.jit import jit_callee
from nearkin._runtime.simd import fma, load, store
from nearkin._serialization import IntArray


@jit_callee
def assign_slots(pair_rows: IntArray, rows: RowBuffers, pairs: PairBuffers) -> None:
    """Give each distinct row of `pair_rows` a slot, in ascending order, and link the pairs of each row."""
    first_pairs = rows.first_pairs
    for row in range(len(first_pairs)):
        first_pairs[row] = -1
    for query in range(len(pair_rows)):
        for rank in range(pair_rows.shape[1]):
            pair_row = np.uint64(pair_rows[query, rank])
            pairs.next_pairs[query, rank] = first_pairs[pair_row]
            first_pairs[pair_row] = query << PAIR_RANK_BITS | rank
    slot_count = 0
    for row in range(len(first_pairs)):
        rows.row_slots[row], rows.slot_rows[slot_count] = slot_count, row
        slot_count += first_pairs[row] >= 0
    rows.slot_count[0] = slot_count


@jit_callee
def get_chunk_bounds(slot_count: int, chunk: int, chunk_count: int) -> tuple[int, int]:
    """Return the first slot of `chunk` and that of the next, which are multiples of `BLOCK_ROWS`."""
    block_count = (slot_count + BLOCK_ROWS - 1) // BLOCK_ROWS
    return block_count * chunk // chunk_count * BLOCK_ROWS, block_count * (chunk + 1) // chunk_count * BLOCK_ROWS


@jit_callee
def embed_rows(
    encoded: EncodedRows, table: np.ndarray, point_width: int, link: int, start: int, stop: int, rows: RowBuffers
) -> None:
    """Fill `rows.values` for the slots from `start` to `stop`, and `rows.means` before calibration."""
    values, width, dense_count = rows.values, table.shape[1], encoded.dense_count
    multiply_matrices(
        encoded.dense_values,
        rows.slot_rows[start:],
        dense_count,
        rows.dense_indices,
        1,
        table[len(table) - dense_count :],
        values[start:stop],
    )
    stop = min(stop, rows.slot_count[0])
    for column in range(0, width, LANE_COUNT):
        for slot in range(start, stop):
            row, total = np.uint64(rows.slot_rows[slot]), load(values, slot * width + column, LANE_COUNT)
            for term in range(encoded.table_rows.shape[1]):
                offset = encoded.table_rows[row, term] * width + column
                lower = load(table, offset, LANE_COUNT)
                total += fma(load(table, offset + width, LANE_COUNT) - lower, encoded.fractions[row, term], lower)
            store(values, slot * width + column, total)
    for slot in range(start, stop):
        if link == SOFTMAX:
            apply_softmax(values, slot * width + point_width, width - point_width)
        else:
            effect_sum = np.float64(values[slot, point_width])
            rows.means[slot] = np.exp(min(effect_sum, MAX_EXPONENT)) if link == LOG else effect_sum


@jit_callee
def calibrate_means(gam: SplitGAM, intercept: float, rows: RowBuffers) -> None:
    """Turn `rows.means` into predictions with the same mean as `gam.predictions`, as `calibrate_intercept` would.

    The loss down-weights large errors, so a free intercept would drift from a skewed target's mean to its median.
    """
    means, slot_count = rows.means, rows.slot_count[0]
    lower_bound, upper_bound = gam.prediction_bounds[0], gam.prediction_bounds[1]
    factor = gam.target_scale * (np.exp(intercept) if gam.link == LOG else 1.0)
    shift = 0.0 if gam.link == LOG else gam.target_scale * intercept
    target_mean = 0.0
    for slot in range(slot_count):
        target_mean += gam.predictions[np.uint64(rows.slot_rows[slot])]
    target_mean /= slot_count
    for _ in range(4):
        mean = 0.0
        for slot in range(slot_count):
            mean += min(max(factor * means[slot] + shift, lower_bound), upper_bound)
        mean /= slot_count
        if abs(mean - target_mean) <= 1e-9 * gam.target_scale:
            break
        if gam.link == LOG:
            factor *= (target_mean + 1e-300) / (mean + 1e-300)
        else:
            shift += target_mean - mean
    for slot in range(slot_count):
        means[slot] = min(max(factor * means[slot] + shift, lower_bound), upper_bound)


@jit_callee
def scatter_rows(
    encoded: EncodedRows,
    gam: SplitGAM,
    first_shared_row: int,
    error_scale: float,
    start: int,
    stop: int,
    rows: RowBuffers,
    pairs: PairBuffers,
    grad_table: np.ndarray,
) -> None:
    """Fill `rows.grad_values` for the slots from `start` to `stop`, and `grad_table` with their sum by shared row.

    In a regression, the second output column sums the derivative of the predictions in the linear predictor.
    """
    values, grad_values, errors = rows.values, rows.grad_values, pairs.errors
    width, output_width, point_width = values.shape[1], errors.shape[1], pairs.grad_points.shape[1]
    sparse_count, stop = len(gam.effects) - encoded.dense_count - first_shared_row, min(stop, rows.slot_count[0])
    fill_zeros(grad_table, 0, sparse_count * width)
    for slot in range(start, stop):
        row, point_offset, output_offset = np.uint64(rows.slot_rows[slot]), slot * width, slot * width + point_width
        fill_zeros(grad_values, point_offset, width)
        pair = np.int64(rows.first_pairs[row])
        while pair >= 0:
            query, rank = pair >> PAIR_RANK_BITS, pair & ((1 << PAIR_RANK_BITS) - 1)
            factor, pair_offset = pairs.loss_factors[query], (query * pairs.weights.shape[1] + rank) * point_width
            add_scaled(grad_values, point_offset, pairs.grad_points, pair_offset, factor, point_width)
            factor *= -pairs.weights[query, rank]
            add_scaled(grad_values, output_offset, errors, query * output_width, factor, output_width)
            pair = np.int64(pairs.next_pairs[query, rank])
        # The derivative of the inverse link, ignoring the clipping to the prediction bounds.
        if gam.link == SOFTMAX:
            mean_gradient = sum_products(values, output_offset, grad_values, output_offset, output_width)
            for offset in range(output_offset, output_offset + output_width, LANE_COUNT):
                centered = load(grad_values, offset, LANE_COUNT) - mean_gradient
                store(grad_values, offset, centered * load(values, offset, LANE_COUNT))
        else:
            derivative = (rows.means[slot] if gam.link == LOG else gam.target_scale) / error_scale
            grad_values[slot, point_width] *= derivative
            grad_values[slot, point_width + 1] = derivative
    for column in range(0, width, LANE_COUNT):  # The outer loop, so that the table's part in use fits in the L1 cache.
        for slot in range(start, stop):
            row, grad_row = np.uint64(rows.slot_rows[slot]), load(grad_values, slot * width + column, LANE_COUNT)
            for term in range(encoded.high_cardinality_count, encoded.table_rows.shape[1]):
                offset = (encoded.table_rows[row, np.uint64(term)] - first_shared_row) * width + column
                grad_upper = grad_row * encoded.fractions[row, np.uint64(term)]
                store(grad_table, offset, load(grad_table, offset, LANE_COUNT) + (grad_row - grad_upper))
                store(grad_table, offset + width, load(grad_table, offset + width, LANE_COUNT) + grad_upper)
    multiply_matrices(
        encoded.dense_values,
        rows.dense_indices,
        1,
        rows.slot_rows[start:],
        encoded.dense_count,
        grad_values[start:stop],
        grad_table[sparse_count:],
    )


@jit_callee
def scatter_levels(encoded: EncodedRows, term: int, rows: RowBuffers, grad_table: np.ndarray) -> None:
    """Add the gradient of every slot to its level's row of `grad_table`, for the high-cardinality `term`."""
    width = grad_table.shape[1]
    for slot in range(rows.slot_count[0]):
        offset = encoded.table_rows[rows.slot_rows[slot], term] * width
        add_scaled(grad_table, offset, rows.grad_values, slot * width, 1.0, width)
