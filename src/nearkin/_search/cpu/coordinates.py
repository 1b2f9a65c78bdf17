"""The kernels that embed rows as the float32 points of a `PointSpace`."""

import math
from typing import Any, NamedTuple

import numpy as np

from nearkin._runtime.jit import jit_callee, jit_inline, monomorphic_kernel
from nearkin._runtime.simd import convert, fma, load, mask_less_equal, maximum, minimum, reduce_sum, splat, store
from nearkin._search.matrix import (
    VECTOR_SIZE,
    FlatMatrix,
    count_elements,
    load_vector,
    prefetch_element,
    read_row,
    to_signed,
    to_unsigned,
)
from nearkin._search.metrics.exact_distance import (
    CENTER,
    FACTOR,
    PERIOD,
    SAFE_SUM_RANGE,
    SPREAD,
    TERM,
    DistanceFormula,
    FormulaType,
    TermType,
    center_and_scale,
    impute_and_scale_series,
    normalize_row,
)
from nearkin._search.metrics.haversine import to_unit_circle, to_unit_sphere

COORDINATE_OFFSET, LEVEL_OFFSET = range(2)
ORIGIN, GAIN = range(2)

_MAX_COORDINATE = 1e15
"""Coordinates are clamped to this magnitude, so that squares cannot overflow. Clamping increases no distance."""
_PREFETCH_DISTANCE = 12
"""In rows."""
_FULL_LANE_MASK = (1 << VECTOR_SIZE) - 1


class PointLayout(NamedTuple):
    """The mapping from a row's columns to a point's dimensions."""

    dimension_count: int
    has_spread_dimension: bool
    """Whether a last dimension holds the combined spread of a stored row's missing values. It is 0 for queries."""
    has_score_offsets: bool
    """Whether the distance's p matches the filter's norm, so that a query's score offset can be subtracted."""
    scale: float
    offsets: np.ndarray
    """Shape (2, n_columns + 1): each column's first dimension, and where its levels begin in `indicators`."""
    indicators: np.ndarray
    """For each categorical column, concatenated: the indicator of the missing level and of each code, or -1."""
    axis_transforms: np.ndarray
    """A coordinate is (raw / 2 - ORIGIN) * GAIN, from these two rows. Halving keeps the difference from overflowing."""


@monomorphic_kernel
def fill_points(
    formula: DistanceFormula,
    layout: PointLayout,
    rows: FlatMatrix,
    row_indices: np.ndarray,
    points: np.ndarray,
    score_offsets: np.ndarray,
    scratch: np.ndarray,
) -> None:
    """Write the points of the rows at `row_indices` to the flat array `points`.

    If `score_offsets` is not empty, the rows are embedded as queries, and it receives their score offsets.
    """
    column_count = formula.column_count
    dimension_count = layout.dimension_count
    padded_length = layout.axis_transforms.shape[1]
    is_numeric = formula.formula_type == FormulaType.NUMERIC.value and not layout.has_spread_dimension
    row, raw_coordinates = scratch[0], scratch[1]
    for i in range(len(row_indices)):
        if i + _PREFETCH_DISTANCE < len(row_indices):
            prefetch_element(rows, row_indices[i + _PREFETCH_DISTANCE] * column_count)
        start, point_offset, score_offset = row_indices[i] * column_count, i * dimension_count, 0.0
        # Vector stores spill into the next point, which is written later. The last few points need scalar stores.
        can_store_vectors = point_offset + padded_length <= len(points)
        is_embedded = False
        if can_store_vectors and start + padded_length <= count_elements(rows):
            if is_numeric:
                is_embedded = _embed_numeric_row(layout, rows, start, points, point_offset)
            elif formula.formula_type == FormulaType.COSINE.value:
                is_embedded = _embed_cosine_row(formula, layout, rows, start, points, point_offset)
        if not is_embedded:
            read_row(rows, row_indices[i], column_count, row)
            score_offset = _embed_row(formula, layout, row, raw_coordinates, is_query=len(score_offsets) > 0)
            for j in range(0, dimension_count, VECTOR_SIZE):
                point = _transform_coordinates(layout.axis_transforms, load(raw_coordinates, j, VECTOR_SIZE), j)
                if can_store_vectors:
                    store(points, point_offset + j, point)
                else:
                    store(row, j, convert(point, np.float64))
            for j in range(0 if can_store_vectors else dimension_count):
                points[to_unsigned(point_offset + j)] = row[j]
        if len(score_offsets):
            score_offsets[i] = score_offset


@monomorphic_kernel
def fill_raw_coordinates(
    formula: DistanceFormula,
    layout: PointLayout,
    rows: FlatMatrix,
    row_indices: np.ndarray,
    raw_coordinates: np.ndarray,
    scratch: np.ndarray,
) -> None:
    """Write the uncentered, unscaled coordinates of the stored rows at `row_indices` to `raw_coordinates`."""
    for i in range(len(row_indices)):
        read_row(rows, row_indices[i], formula.column_count, scratch[0])
        _embed_row(formula, layout, scratch[0], raw_coordinates[i], is_query=False)


@jit_inline
def _embed_numeric_row(
    layout: PointLayout, rows: FlatMatrix, start: int, points: np.ndarray, point_offset: int
) -> bool:
    """Embed the all-numeric row at flat index `start` (fast path). Return False if it reads a missing value."""
    observed_mask = _FULL_LANE_MASK
    for j in range(0, layout.dimension_count, VECTOR_SIZE):
        values = load_vector(rows, start + j)
        observed_mask &= mask_less_equal(values, values)
        store(points, point_offset + j, _transform_coordinates(layout.axis_transforms, values, j))
    return observed_mask == _FULL_LANE_MASK


@jit_inline
def _embed_cosine_row(
    formula: DistanceFormula, layout: PointLayout, rows: FlatMatrix, start: int, points: np.ndarray, point_offset: int
) -> bool:
    """Embed the row at flat index `start` as a unit vector (fast path). Return False on NaN or an extreme scale."""
    squares = splat(0.0, VECTOR_SIZE)
    for j in range(0, layout.dimension_count, VECTOR_SIZE):
        values = center_and_scale(formula, load_vector(rows, start + j), j)
        squares = fma(values, values, squares)
    total = reduce_sum(squares)
    if not SAFE_SUM_RANGE[0] < total < SAFE_SUM_RANGE[1]:
        return False
    inverse_norm = 1 / math.sqrt(total)
    for j in range(0, layout.dimension_count, VECTOR_SIZE):
        store(
            points,
            point_offset + j,
            _transform_coordinates(
                layout.axis_transforms, center_and_scale(formula, load_vector(rows, start + j), j) * inverse_norm, j
            ),
        )
    return True


@jit_inline
def _transform_coordinates(axis_transforms: np.ndarray, raw_coordinates: Any, dimension_index: int) -> Any:
    """Center, scale and clamp a SIMD vector of coordinates that begins at `dimension_index`. Return float32."""
    point = (raw_coordinates * 0.5 - load(axis_transforms, dimension_index, VECTOR_SIZE)) * load(
        axis_transforms, GAIN * axis_transforms.shape[1] + dimension_index, VECTOR_SIZE
    )
    return convert(minimum(maximum(point, -_MAX_COORDINATE), _MAX_COORDINATE), np.float32)


@jit_callee
def _embed_row(
    formula: DistanceFormula, layout: PointLayout, row: np.ndarray, raw_coordinates: np.ndarray, is_query: bool
) -> float:
    """Fill `raw_coordinates` with the uncentered, unscaled coordinates of `row`, which may be overwritten.

    Return the score offset that the row has as a query: the part of every score that its missing values and unseen
    categories cause, and that the coordinates omit.
    """
    if formula.formula_type >= FormulaType.COSINE.value:
        if formula.formula_type == FormulaType.COSINE.value:
            normalize_row(formula, row)
        else:
            impute_and_scale_series(formula, row)
        for j in range(formula.column_count):
            raw_coordinates[j] = row[j]
        return 0.0
    parameters, spread, score_offset = formula.parameters, 0.0, 0.0
    for j in range(formula.column_count):
        term, value, dim = parameters[TERM, j], row[j], layout.offsets[COORDINATE_OFFSET, j]
        if term == TermType.CATEGORY.value:
            omitted_fraction = _set_indicators(layout, j, value, raw_coordinates, is_query, formula.p)
            scaled_factor = parameters[FACTOR, j] * layout.scale
            score_offset += (
                omitted_fraction * (scaled_factor * scaled_factor if formula.p == 2 else scaled_factor)
                if omitted_fraction
                else 0.0
            )
        elif term != TermType.LONGITUDE.value:
            last_column = j + (term == TermType.LATITUDE.value)
            longitude = row[last_column]
            if value != value or longitude != longitude:
                value, longitude = parameters[CENTER, j], parameters[CENTER, last_column]
                spread = math.hypot(spread, parameters[FACTOR, j] * parameters[SPREAD, j])
            if term == TermType.NUMBER.value:
                raw_coordinates[dim] = value
            elif term == TermType.CYCLE.value:
                angle = value % parameters[PERIOD, j] / parameters[PERIOD, j] * 360
                raw_coordinates[dim], raw_coordinates[dim + 1] = to_unit_circle(angle)
            else:
                raw_coordinates[dim], raw_coordinates[dim + 1], raw_coordinates[dim + 2] = to_unit_sphere(
                    value, longitude
                )
    if layout.has_spread_dimension:
        raw_coordinates[layout.dimension_count - 1] = 0.0 if is_query else spread
    spread *= layout.scale
    return score_offset + (spread * spread if formula.p == 2 else 0.0) if layout.has_score_offsets else 0.0


@jit_inline
def _set_indicators(
    layout: PointLayout, column_index: int, code: float, raw_coordinates: np.ndarray, is_query: bool, p: float
) -> float:
    """Write the indicator coordinates of the category `code` to `raw_coordinates`.

    A level that matches no stored row is placed equally far from all levels. Return the fraction of a unit mismatch
    that this omits from the score, or 0 for a known level.
    """
    start, stop = layout.offsets[COORDINATE_OFFSET, column_index], layout.offsets[COORDINATE_OFFSET, column_index + 1]
    level_offset = layout.offsets[LEVEL_OFFSET, column_index]
    level_count = layout.offsets[LEVEL_OFFSET, column_index + 1] - layout.offsets[LEVEL_OFFSET, column_index]
    indicator = -1
    if code + 1 < level_count or (code != code and not is_query):
        indicator = layout.indicators[level_offset + (to_signed(code) + 1 if code == code else 0)]
    if stop - start == 1:
        raw_coordinates[start] = indicator if indicator >= 0 else 0.5
        return 0.0 if indicator >= 0 else 0.75 if p == 2 else 0.5
    for dim in range(start, stop):
        raw_coordinates[to_unsigned(dim)] = dim == start + indicator
    return 0.0 if indicator >= 0 else 0.5
