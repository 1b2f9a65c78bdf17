"""The choice of how many dimensions to quantize to int8, from a cost model and a sample of the points.

An int8 word covers twice the dimensions of an int16 word, but its rounding error lets more rows through to reranking.
Dimensions of high dispersion would force a coarse scale on all the others, so they may stay int16.
"""

import math
from itertools import product

import numpy as np

from nearkin._runtime.byte_products import MAX_BYTE
from nearkin._search.cpu.int8_packing import MAX_HALF_NORM, MAX_STAGE_DIMENSIONS
from nearkin._search.cpu.quantization import MAX_QUANTIZED_NORM, Quantizer
from nearkin._search.cpu.scan_model import Neighborhood, reorder_pairs
from nearkin._search.matrix import VECTOR_SIZE, round_up

OPTIMISTIC_MARGIN = 1.25
"""Rounding moves a distance by about 0.4 at random, whatever the dimension count. This is three times that."""

_INT16_DIMENSION_COUNTS = 0, 8, 16, 32, 64, 128
_MAX_STAGE_LENGTHS = MAX_STAGE_DIMENSIONS, MAX_STAGE_DIMENSIONS // 2
"""Each stage takes time, but a shorter one allows a finer scale."""
_MIN_INT8_DIMENSIONS = 12
_UNCLIPPED_FRACTION = 0.98
_MIN_STAGE_DIMENSIONS = 16
_MAX_COST_RATIO = 0.85
_HALF_INDICATORS = np.array([[1, 0], [1, 0], [0, 1], [0, 1]] * 2, np.float32)
"""For each of eight dimensions, the half of its word in which it lies."""


def choose_int8_quantizer(
    quantizer: Quantizer,
    sample: np.ndarray,
    neighborhood: Neighborhood,
    visit_fractions: np.ndarray,
    rerank_cost: float,
) -> Quantizer | None:
    """Return the cheapest variant of the int16 `quantizer` that has int8 words, or None if none is clearly cheaper.

    `rerank_cost` is the time to collect and rerank k rows, over the time to scan one word of every row.
    """
    dimension_count, padded = quantizer.dimension_count, reorder_pairs(sample, quantizer.pair_order)
    exit_dimension = min(dimension_count, VECTOR_SIZE * int((visit_fractions > 0.7).sum()))
    visited_dimensions = VECTOR_SIZE * np.append(0, visit_fractions.cumsum())
    blocks = np.square(padded, out=padded).reshape(len(sample), -1, VECTOR_SIZE)
    block_sums = blocks @ _HALF_INDICATORS
    best, best_cost = None, _MAX_COST_RATIO * (visited_dimensions[-1] / 2 + 2)
    # Bounding boxes cover only int16 dimensions, and gain more than int8 if 16 dimensions rule out most rows.
    needs_boxes = bool((visit_fractions[:3] < 0.5).any())
    for int16_count, max_length in product(_INT16_DIMENSION_COUNTS[needs_boxes:], _MAX_STAGE_LENGTHS):
        if int16_count > min(exit_dimension, dimension_count - _MIN_INT8_DIMENSIONS):
            break
        bounds = _choose_stage_bounds(int16_count, exit_dimension, dimension_count, max_length)
        starts = np.array(bounds[:-1]) // VECTOR_SIZE
        squared_steps = np.maximum(
            padded[:, int16_count:].max(axis=1) / MAX_BYTE**2,
            np.add.reduceat(block_sums, starts, axis=1).max(axis=(1, 2)) / MAX_HALF_NORM**2,
        )
        step = max(math.sqrt(np.sort(squared_steps)[int(_UNCLIPPED_FRACTION * len(sample))]), 1 / quantizer.scale)
        # Rounding moves each of two points by about sqrt(dimension_count / 12) steps. The rows' bound is their maximum.
        margin = step * (2.2 * math.sqrt(dimension_count / 12) + OPTIMISTIC_MARGIN)
        candidate_ratio = math.exp(min(20, neighborhood.intrinsic_dimension * math.log1p(margin / neighborhood.radius)))
        word_count = (visited_dimensions[-1] + visited_dimensions[starts[0]]) / 4
        stage_overhead = 1 + 2 * visit_fractions[starts].sum()  # Like the other costs, in words.
        cost = word_count + stage_overhead + rerank_cost * (candidate_ratio - 1)
        if cost < best_cost:
            int16_ends = [end for end in (2, 4, 8, 16, 32, 64) if end <= int16_count // 2]
            best_cost = cost
            best = quantizer._replace(
                scale=1 / step,
                clip_bound=min(float(MAX_QUANTIZED_NORM), quantizer.clip_bound / quantizer.scale / step),
                int16_word_count=int16_count // 2,
                stage_ends=np.array(int16_ends + [(end + int16_count + 3) // 4 for end in bounds[1:]]),
            )
    return best


def _choose_stage_bounds(start: int, exit_dimension: int, dimension_count: int, max_length: int) -> list[int]:
    """Return the dimensions at which the int8 stages begin and end. They grow geometrically after the typical exit."""
    bounds, end = [start], exit_dimension
    while bounds[-1] < dimension_count:
        end = round_up(max(end, bounds[-1] + _MIN_STAGE_DIMENSIONS))
        end = dimension_count if end + _MIN_STAGE_DIMENSIONS > dimension_count else end
        bounds.append(min(end, bounds[-1] + max_length))
        end = max(end, bounds[-1] * 3 // 2)
    return bounds
