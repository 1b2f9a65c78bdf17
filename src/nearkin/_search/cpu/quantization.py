"""Quantization of points to int16, and their memory layout for the quantized scan.

A point is a sequence of 32-bit *words*. Each holds two dimensions as int16, or four as int8 (see `int8_packing`).
"""

import math
from typing import NamedTuple

import numpy as np

from nearkin._runtime.jit import jit_inline, monomorphic_kernel
from nearkin._runtime.simd import convert, fma, load, maximum, minimum, reduce_sum, reinterpret, splat, store, sum_pairs
from nearkin._search.cpu.point_space import LINF_NORM, SQUARED_L2_NORM
from nearkin._search.matrix import VECTOR_SIZE, allocate_aligned, round_up, to_unsigned

MAX_QUANTIZED_NORM = 28_000
"""Points are clipped to this L2 norm (other norms use a box), so that no sum overflows. No distance increases."""
_LANE_COUNT = 16


class Quantizer(NamedTuple):
    """The parameters that convert float32 points to integers: multiply by `scale`, then clip to `clip_bound`."""

    norm: int
    dimension_count: int
    scale: float
    clip_bound: float
    dimension_mask: np.ndarray
    """1 for each dimension, padded with 0 to a multiple of VECTOR_SIZE."""
    dimension_order: np.ndarray
    """The indices of the dimensions, by decreasing dispersion."""
    pair_order: np.ndarray
    """The indices of the pairs of adjacent dimensions, by decreasing dispersion."""
    int16_word_count: int
    """The number of leading pairs that are kept as int16. Each later word holds two pairs as int8."""
    stage_ends: np.ndarray
    """The cumulative number of words at the end of each stage, where the scan may exit early."""


class PackedPoints(NamedTuple):
    """Quantized points, interleaved in groups of `lane_count`: panels of rows, or tiles of queries."""

    lane_count: int
    values: np.ndarray
    """Flat (n_groups, n_words, lane_count)."""
    terms: np.ndarray
    """Flat (n_groups, n_stages, lane_count): the point's own term of the half score, up to the end of the stage."""
    initial_sums: np.ndarray
    """Like `terms`, but written only for queries: the partial sums that cancel the rows' bias in each int8 stage."""


def choose_quantizer(sample: np.ndarray, norm: int) -> Quantizer:
    """Return an int16 quantizer that clips only far outliers of the points in `sample`."""
    dimension_count = sample.shape[1]
    magnitudes = np.sort(
        np.sqrt(np.einsum("ij,ij->i", sample, sample)) if norm == SQUARED_L2_NORM else abs(sample).max(axis=1)
    )
    magnitudes = magnitudes[magnitudes > 0]
    max_magnitude = (
        min(4 * float(magnitudes[-1]), 24 * float(magnitudes[len(magnitudes) * 3 // 4])) if len(magnitudes) else 1.0
    )
    clip_bound = MAX_QUANTIZED_NORM if norm == SQUARED_L2_NORM else min(16_000, 400_000_000 // dimension_count)
    sample = sample.clip(-max_magnitude, max_magnitude)
    dispersions = abs(sample).sum(axis=0) ** 2  # Less sensitive to outliers than the variance.
    pair_order = np.argsort(-np.add.reduceat(dispersions, np.arange(0, dimension_count, 2))).astype(np.uint32)
    candidate_ends = {len(pair_order) * eighths // 8 for eighths in (1, 2, 4, 5, 6)} | {2, 4, 8, 16, 32}
    stage_ends = [
        *sorted(end for end in candidate_ends if 2 <= end <= len(pair_order) - 4 and not end % 2),
        len(pair_order),
    ]
    dimension_mask = (np.arange(round_up(dimension_count)) < dimension_count).astype(np.float32)
    return Quantizer(
        norm=norm,
        dimension_count=dimension_count,
        scale=clip_bound / max(max_magnitude, 1e-15),
        clip_bound=float(clip_bound),
        dimension_mask=dimension_mask,
        dimension_order=np.argsort(-dispersions),
        pair_order=pair_order,
        int16_word_count=len(pair_order),
        stage_ends=np.array(stage_ends),
    )


def allocate_packed_points(quantizer: Quantizer, count: int, lane_count: int) -> PackedPoints:
    """Allocate uninitialized storage for `count` points in groups of `lane_count`."""
    sizes = (
        round_up(count, lane_count) * size + _LANE_COUNT
        for size in (int(quantizer.stage_ends[-1]), len(quantizer.stage_ends))
    )
    values, terms = (allocate_aligned(size, np.int32) for size in sizes)
    return PackedPoints(lane_count, values, terms, np.empty_like(terms))


def pack_int16_words(
    quantizer: Quantizer, points: np.ndarray, count: int, packed: PackedPoints, start: int, sign: int
) -> None:
    """Write the int16 words of `count` flat `points`, multiplied by `sign`, into `packed` from point index `start`.

    `start` must begin a group. The last point is repeated to fill its group.
    """
    _pack_groups(
        quantizer,
        points,
        count,
        packed,
        start // packed.lane_count,
        sign,
        np.empty(len(quantizer.dimension_mask) // 2, np.int32),
    )


@monomorphic_kernel
def _pack_groups(
    quantizer: Quantizer,
    points: np.ndarray,
    count: int,
    packed: PackedPoints,
    group: int,
    sign: int,
    quantized_point: np.ndarray,
) -> None:
    """Quantize `count` flat `points`, times `sign`, into `packed` from `group` on. `quantized_point` is scratch."""
    lane_count, word_count = packed.lane_count, quantizer.stage_ends[-1]
    for group_start in range(0, count, lane_count):
        for lane in range(lane_count):
            _quantize_point(
                quantizer, points, min(group_start + lane, count - 1) * quantizer.dimension_count, sign, quantized_point
            )
            for pair in range(quantizer.int16_word_count):
                packed.values[to_unsigned((group * word_count + pair) * lane_count + lane)] = quantized_point[
                    quantizer.pair_order[pair]
                ]
        # Lanes past the end of a narrow group spill into entries that are written later.
        for lane in range(0, lane_count, _LANE_COUNT):
            _fill_terms(quantizer, packed, group, lane)
        group += 1


@jit_inline
def compute_point_scale(quantizer: Quantizer, points: np.ndarray, point_offset: int) -> float:
    """Return the factor for the point at `point_offset`: `scale`, or less if its L2 norm must be clipped."""
    scale = quantizer.scale
    if quantizer.norm == SQUARED_L2_NORM:
        squares = splat(np.float32(0), VECTOR_SIZE)
        for j in range(0, quantizer.dimension_count, VECTOR_SIZE):
            values = load(points, point_offset + j, VECTOR_SIZE) * load(quantizer.dimension_mask, j, VECTOR_SIZE)
            squares = fma(values, values, squares)
        if reduce_sum(squares) * scale * scale > quantizer.clip_bound * quantizer.clip_bound:
            scale = quantizer.clip_bound / math.sqrt(reduce_sum(squares))
    return scale


@jit_inline
def _quantize_point(
    quantizer: Quantizer, points: np.ndarray, point_offset: int, sign: int, quantized_point: np.ndarray
) -> None:
    """Scale, clip and round the point at `point_offset`, times `sign`, into `quantized_point` as int16 pairs."""
    scale = compute_point_scale(quantizer, points, point_offset)
    for j in range(0, quantizer.dimension_count, VECTOR_SIZE):
        values = (
            load(points, point_offset + j, VECTOR_SIZE)
            * load(quantizer.dimension_mask, j, VECTOR_SIZE)
            * (sign * scale)
        )
        values = minimum(maximum(values, -quantizer.clip_bound), quantizer.clip_bound)
        store(quantized_point, j // 2, reinterpret(convert(convert(values, np.int32), np.int16), np.int32))


@jit_inline
def _fill_terms(quantizer: Quantizer, packed: PackedPoints, group: int, lane: int) -> None:
    """Compute `packed.terms` at every int16 stage for `_LANE_COUNT` lanes of `group`, starting at `lane`."""
    totals, pair = splat(np.int32(0), _LANE_COUNT), 0
    for stage in range(len(quantizer.stage_ends)):
        if pair == quantizer.int16_word_count:
            break
        while pair < quantizer.stage_ends[stage]:
            packed_pairs = load(
                packed.values, (group * quantizer.stage_ends[-1] + pair) * packed.lane_count + lane, _LANE_COUNT
            )
            values = convert(reinterpret(packed_pairs, np.int16), np.int32)
            totals += sum_pairs(values * values if quantizer.norm == SQUARED_L2_NORM else 0 - values)
            pair += 1
        half_terms = totals * 0 if quantizer.norm == LINF_NORM else totals >> 1
        store(packed.terms, (group * len(quantizer.stage_ends) + stage) * packed.lane_count + lane, half_terms)
