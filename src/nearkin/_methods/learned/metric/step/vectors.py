"""SIMD building blocks on float32 arrays. Offsets are flat indices, and counts are multiples of `LANE_COUNT`."""

import numpy as np

from nearkin._methods.learned.gam.link_functions import MIN_FLOAT32_EXPONENT
from nearkin._methods.learned.metric.kriging import LANE_COUNT
from nearkin._methods.learned.metric.step.arrays import BLOCK_ROWS
from nearkin._runtime.jit import jit_callee
from nearkin._runtime.simd import fma, load, maximum, reduce_max, reduce_sum, splat, store
from nearkin._serialization import IntArray


@jit_callee
def fill_zeros(target: np.ndarray, offset: int, count: int) -> None:
    """Set `count` elements of `target` to 0."""
    for index in range(offset, offset + count, LANE_COUNT):
        store(target, index, splat(np.float32(0), LANE_COUNT))


@jit_callee
def add_scaled(
    target: np.ndarray, target_offset: int, source: np.ndarray, source_offset: int, factor: float, count: int
) -> None:
    """Add `factor` times `count` elements of `source` to those of `target`."""
    for index in range(0, count, LANE_COUNT):
        total = fma(
            load(source, source_offset + index, LANE_COUNT), factor, load(target, target_offset + index, LANE_COUNT)
        )
        store(target, target_offset + index, total)


@jit_callee
def sum_products(left: np.ndarray, left_offset: int, right: np.ndarray, right_offset: int, count: int) -> float:
    """Return the dot product of `count` elements of `left` and of `right`."""
    total = splat(np.float32(0), LANE_COUNT)
    for index in range(0, count, LANE_COUNT):
        total = fma(load(left, left_offset + index, LANE_COUNT), load(right, right_offset + index, LANE_COUNT), total)
    return np.float64(reduce_sum(total))


@jit_callee
def apply_softmax(values: np.ndarray, offset: int, count: int) -> None:
    """Replace `count` elements of `values` by their softmax, with a relative error of about 1e-5."""
    largest, totals = load(values, offset, LANE_COUNT), splat(np.float32(0), LANE_COUNT)
    for index in range(offset, offset + count, LANE_COUNT):
        largest = maximum(largest, load(values, index, LANE_COUNT))
    for index in range(offset, offset + count, LANE_COUNT):
        # exp(x) = exp(x / 32) ** 32, and the Taylor series converges quickly at x / 32.
        x = maximum(load(values, index, LANE_COUNT) - reduce_max(largest), MIN_FLOAT32_EXPONENT) * (1 / 32)
        odds = fma(fma(fma(fma(fma(x, 1 / 120, 1 / 24), x, 1 / 6), x, 1 / 2), x, 1), x, 1)
        for _ in range(5):
            odds = odds * odds
        store(values, index, odds)
        totals = totals + odds
    for index in range(offset, offset + count, LANE_COUNT):
        store(values, index, load(values, index, LANE_COUNT) * (1 / reduce_sum(totals)))


@jit_callee
def multiply_matrices(
    left: np.ndarray,
    outer_indices: IntArray,
    outer_stride: int,
    inner_indices: IntArray,
    inner_stride: int,
    right: np.ndarray,
    product: np.ndarray,
) -> None:
    """Set `product[i]` to the sum over k of `right[k] * left[outer_indices[i], inner_indices[k]]`.

    `left` is flat, with the given strides. `product` must have a multiple of `BLOCK_ROWS` rows.
    """
    width = right.shape[1]
    for row in range(0, len(product), BLOCK_ROWS):
        offset_a, offset_b = outer_indices[row] * outer_stride, outer_indices[row + 1] * outer_stride
        offset_c, offset_d = outer_indices[row + 2] * outer_stride, outer_indices[row + 3] * outer_stride
        offset_e, offset_f = outer_indices[row + 4] * outer_stride, outer_indices[row + 5] * outer_stride
        for column in range(0, width, LANE_COUNT):
            a = b = c = d = e = f = splat(np.float32(0), LANE_COUNT)
            for k in range(len(right)):
                vector, offset = load(right, k * width + column, LANE_COUNT), inner_indices[k] * inner_stride
                a = fma(vector, left[np.uint64(offset_a + offset)], a)
                b = fma(vector, left[np.uint64(offset_b + offset)], b)
                c = fma(vector, left[np.uint64(offset_c + offset)], c)
                d = fma(vector, left[np.uint64(offset_d + offset)], d)
                e = fma(vector, left[np.uint64(offset_e + offset)], e)
                f = fma(vector, left[np.uint64(offset_f + offset)], f)
            store(product, row * width + column, a)
            store(product, (row + 1) * width + column, b)
            store(product, (row + 2) * width + column, c)
            store(product, (row + 3) * width + column, d)
            store(product, (row + 4) * width + column, e)
            store(product, (row + 5) * width + column, f)
