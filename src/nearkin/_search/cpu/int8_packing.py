"""Quantization of a point's trailing dimensions to int8, which the scan multiplies twice as fast as int16.

`add_byte_products` needs a bias in each byte of a row, which a query's initial sums cancel. It also limits each half
of a stage's sum, so each half of a stage is clipped to a ball. Clipping is the same for rows and queries, and
increases no distance.
"""

import math
from typing import Any

import numpy as np

from nearkin._runtime.byte_products import BYTE_BIAS, MAX_BYTE, MAX_HALF_SUM, add_byte_products
from nearkin._runtime.jit import jit_inline, monomorphic_kernel
from nearkin._runtime.simd import (
    convert,
    fma,
    load,
    maximum,
    minimum,
    reduce_sum,
    reinterpret,
    splat,
    store,
    sum_pairs,
    to_tuple,
    to_vector,
)
from nearkin._search.cpu.quantization import PackedPoints, Quantizer, compute_point_scale
from nearkin._search.matrix import VECTOR_SIZE, round_up, to_unsigned

MAX_STAGE_DIMENSIONS = 128
MAX_HALF_NORM = math.isqrt(MAX_HALF_SUM) - 4.1
"""Rounding the 64 values of half a stage adds at most 4 to their norm."""
ROUNDING_ERROR, CLIPPING_ERROR = range(2)

_BIAS_WORD = np.full(4, BYTE_BIAS, np.int8).view(np.int32)[0]


def pack_int8_words(
    quantizer: Quantizer, points: np.ndarray, count: int, packed: PackedPoints, start: int, *, is_query: bool
) -> np.ndarray:
    """Like `pack_int16_words`, which must precede it, for the int8 words. Queries are negated.

    Return each point's ROUNDING_ERROR and CLIPPING_ERROR, as L2 norms, in an array of shape (2, count).
    """
    errors, scratch = np.empty((2, count)), np.zeros(round_up(quantizer.dimension_count) + VECTOR_SIZE, np.float32)
    _pack_points(quantizer, points, packed, start // packed.lane_count, is_query, scratch, errors)
    return errors


@monomorphic_kernel
def _pack_points(
    quantizer: Quantizer,
    points: np.ndarray,
    packed: PackedPoints,
    first_group: int,
    is_query: bool,
    values: np.ndarray,
    errors: np.ndarray,
) -> None:
    """Implement `pack_int8_words`. `values` is zeroed scratch space, for one scaled point in `pair_order`."""
    count, lane_count, stage_count = errors.shape[1], packed.lane_count, len(quantizer.stage_ends)
    for group in range(first_group, first_group + (count + lane_count - 1) // lane_count):
        for lane in range(lane_count):
            point_index = min((group - first_group) * lane_count + lane, count - 1)
            _scale_point(quantizer, points, point_index * quantizer.dimension_count, -1 if is_query else 1, values)
            rounding_squares = clipping_squares = splat(np.float32(0), VECTOR_SIZE)
            for j in range(0, 2 * quantizer.int16_word_count, VECTOR_SIZE):
                error = load(values, j, VECTOR_SIZE) - convert(
                    convert(load(values, j, VECTOR_SIZE), np.int32), np.float32
                )
                rounding_squares = fma(error, error, rounding_squares)
            word, squared_norm = quantizer.int16_word_count, 0
            for stage in range(stage_count):
                entry, stop_word = (group * stage_count + stage) * lane_count + lane, quantizer.stage_ends[stage]
                if stop_word <= word:
                    squared_norm = 2 * packed.terms[entry]
                    continue
                j = 4 * word - 2 * quantizer.int16_word_count
                factors = _compute_clip_factors(values, j, j + 4 * (stop_word - word))
                squares, initial_sums = splat(np.float32(0), VECTOR_SIZE), splat(np.int32(0), 16)
                while word < stop_word:
                    scaled = load(values, j, VECTOR_SIZE)
                    clipped = _clip_to_box(scaled) * factors
                    integers = convert(clipped, np.int32)
                    rounded = convert(integers, np.float32)
                    squares = fma(rounded, rounded, squares)
                    rounding_squares = fma(clipped - rounded, clipped - rounded, rounding_squares)
                    clipping_squares = fma(clipped - scaled, clipped - scaled, clipping_squares)
                    words = to_tuple(reinterpret(convert(integers + (0 if is_query else BYTE_BIAS), np.int8), np.int32))
                    offset = (group * quantizer.stage_ends[-1] + word) * lane_count + lane
                    packed.values[to_unsigned(offset)] = words[0]
                    if word + 1 < stop_word:
                        packed.values[to_unsigned(offset + lane_count)] = words[1]
                    if is_query:
                        for negated in to_tuple(reinterpret(convert(0 - integers, np.int8), np.int32)):
                            initial_sums = add_byte_products(initial_sums, _BIAS_WORD, negated)
                    word, j = word + 2, j + VECTOR_SIZE
                squared_norm += int(reduce_sum(squares))  # Exact, as it is an integer below 2 ** 24.
                packed.terms[entry] = squared_norm >> 1
                if is_query:
                    packed.initial_sums[entry] = to_tuple(initial_sums)[0]
            errors[ROUNDING_ERROR, point_index] = math.sqrt(reduce_sum(rounding_squares))
            errors[CLIPPING_ERROR, point_index] = math.sqrt(reduce_sum(clipping_squares))


@jit_inline
def _scale_point(quantizer: Quantizer, points: np.ndarray, point_offset: int, sign: int, out: np.ndarray) -> None:
    """Write the point at `point_offset`, scaled and multiplied by `sign`, to `out` in `pair_order`."""
    scale = sign * compute_point_scale(quantizer, points, point_offset)
    for pair in range(len(quantizer.pair_order)):
        j = 2 * quantizer.pair_order[pair]
        store(out, 2 * pair, load(points, point_offset + j, 2) * load(quantizer.dimension_mask, j, 2) * scale)


@jit_inline
def _clip_to_box(values: Any) -> Any:
    return minimum(maximum(values, -MAX_BYTE), MAX_BYTE)


@jit_inline
def _compute_clip_factors(values: np.ndarray, start: int, stop: int) -> Any:
    """Return the vector of factors that brings each half of the stage `values[start:stop]` within MAX_HALF_NORM."""
    squares = splat(np.float32(0), VECTOR_SIZE)
    for j in range(start, stop, VECTOR_SIZE):
        clipped = _clip_to_box(load(values, j, VECTOR_SIZE))
        squares = fma(clipped, clipped, squares)
    pair_squares = to_tuple(sum_pairs(squares))
    lower_square, upper_square = pair_squares[0] + pair_squares[2], pair_squares[1] + pair_squares[3]
    a = np.float32(MAX_HALF_NORM / math.sqrt(lower_square) if lower_square > MAX_HALF_NORM**2 else 1.0)
    b = np.float32(MAX_HALF_NORM / math.sqrt(upper_square) if upper_square > MAX_HALF_NORM**2 else 1.0)
    return to_vector((a, a, b, b, a, a, b, b))
