"""The exact distance, which decides every result: float64, no fused operations, and a fixed order of addition."""

import math
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from nearkin._runtime.jit import jit_callee, jit_inline, noalloc_kernel
from nearkin._runtime.simd import load, maximum, reduce_max, reduce_sum, splat, store
from nearkin._search.matrix import (
    VECTOR_SIZE,
    FlatMatrix,
    load_element,
    load_vector,
    prefetch_element,
    read_row,
    to_signed,
    to_unsigned,
)
from nearkin._search.metrics.haversine import compute_haversine_distance


class TermType(IntEnum):
    """The kind of difference between two values of a column. A LONGITUDE column directly follows its LATITUDE."""

    NUMBER = 0
    CATEGORY = 1
    CYCLE = 2
    LATITUDE = 3
    LONGITUDE = 4


class FormulaType(IntEnum):
    """The way in which columns are combined. NUMERIC and MIXED are Minkowski; NUMERIC has only NUMBER terms."""

    NUMERIC = 0
    MIXED = 1
    COSINE = 2
    DTW = 3


FACTOR, CENTER, SPREAD, PERIOD, TERM = range(5)


class DistanceFormula(NamedTuple):
    """A `Distance` in the form that kernels take."""

    formula_type: int
    column_count: int
    p: float
    window: int
    parameters: np.ndarray
    """Rows FACTOR, CENTER, SPREAD, PERIOD and TERM, by column, padded with zeros to a multiple of VECTOR_SIZE."""


SAFE_SUM_RANGE = 1e-280, 1e280
"""A sum of powers in this range has lost no significant digit to overflow or underflow."""


@jit_callee
def compute_distances(
    formula: DistanceFormula,
    query: np.ndarray,
    rows: FlatMatrix,
    row_indices: np.ndarray,
    out: np.ndarray,
    scratch: np.ndarray,
) -> None:
    """Write to `out` the exact distance from `query` to each row in `row_indices`. `query` may be overwritten.

    `query` and the first two rows of `scratch` must be padded to a multiple of VECTOR_SIZE, with no infinity, and
    `scratch` needs one more vector.
    """
    formula_type, column_count, p = formula.formula_type, formula.column_count, formula.p
    row = scratch[0]
    if formula_type == FormulaType.NUMERIC.value and (p == 2 or p == 1 or p == np.inf):
        is_complete = True
        for i in range(len(row_indices)):
            out[i] = _compute_numeric_distance(
                formula,
                query,
                rows,
                row_indices[i] * column_count,
                row_indices[min(i + 1, len(row_indices) - 1)] * column_count,
            )
            is_complete &= out[i] >= 0
        if is_complete:
            return
    elif (
        formula_type == FormulaType.MIXED.value
        and column_count == 2
        and formula.parameters[TERM, 0] == TermType.LATITUDE.value
    ):
        for i in range(len(row_indices)):  # A missing value gives NaN.
            arc_length = compute_haversine_distance(
                query[0],
                query[1],
                load_element(rows, 2 * to_signed(row_indices[i])),
                load_element(rows, 2 * to_signed(row_indices[i]) + 1),
            )
            out[i] = formula.parameters[FACTOR, 0] * arc_length
    else:
        for i in range(len(row_indices)):
            out[i] = -1.0  # Marks the row for the general path below.
    is_nonzero_query = formula_type == FormulaType.COSINE.value and normalize_row(formula, query)
    if formula_type == FormulaType.DTW.value:
        impute_and_scale_series(formula, query)
    for i in range(len(row_indices)):
        if out[i] >= 0:
            continue
        read_row(rows, row_indices[i], column_count, row)
        if formula_type == FormulaType.COSINE.value:
            out[i] = (
                _compute_cosine_distance(query, row, column_count)
                if is_nonzero_query and normalize_row(formula, row)
                else 1.0
            )
        elif formula_type == FormulaType.DTW.value:
            impute_and_scale_series(formula, row)
            out[i] = _compute_dtw_distance(query, row, column_count, formula.window, scratch[1])
        else:
            _compute_differences_in_place(formula, query, row)
            out[i] = _compute_norm(p, row, column_count)


@noalloc_kernel
def fill_differences(formula: DistanceFormula, queries: np.ndarray, rows: np.ndarray) -> None:
    """Overwrite each `rows[i]` with its scaled absolute differences from `queries[i]`."""
    for i in range(len(rows)):
        _compute_differences_in_place(formula, queries[i], rows[i])


@jit_inline
def _compute_numeric_distance(
    formula: DistanceFormula, query: np.ndarray, rows: FlatMatrix, start: int, prefetch_start: int
) -> float:
    """Return the distance, for p of 1, 2 or inf, from `query` to the row at flat index `start`, in one pass.

    It is bit-identical to `_compute_norm` of the differences. Return -1 on a missing value or an extreme scale, which
    need the general path. The row at `prefetch_start` is prefetched.
    """
    column_count, p, parameters = formula.column_count, formula.p, formula.parameters
    total = max_magnitude = 0.0
    j = 0
    if column_count >= VECTOR_SIZE:
        totals = maxima = splat(0.0, VECTOR_SIZE)
        while j + VECTOR_SIZE <= column_count:
            prefetch_element(rows, prefetch_start + j)
            differences = abs(load_vector(rows, start + j) - load(query, j, VECTOR_SIZE)) * load(
                parameters, j, VECTOR_SIZE
            )
            totals += differences * differences if p == 2 else differences
            maxima = maximum(maxima, differences)
            j += VECTOR_SIZE
        total, max_magnitude = reduce_sum(totals), reduce_max(maxima)
    while j < column_count:
        magnitude = abs(load_element(rows, start + j) - query[to_unsigned(j)]) * parameters[FACTOR, to_unsigned(j)]
        total += magnitude * magnitude if p == 2 else magnitude
        max_magnitude = max_magnitude if max_magnitude > magnitude else magnitude
        j += 1
    if (SAFE_SUM_RANGE[0] < total < SAFE_SUM_RANGE[1]) or (total == 0 and max_magnitude == 0):
        return math.sqrt(total) if p == 2 else total if p == 1 else max_magnitude
    return -1.0


@jit_callee
def _compute_differences_in_place(formula: DistanceFormula, query: np.ndarray, row: np.ndarray) -> None:
    """Overwrite `row` with factor * abs(difference) from `query` in each column, as `Distance` defines it."""
    parameters = formula.parameters
    for j in range(formula.column_count):
        term, a, b = parameters[TERM, j], query[j], row[j]
        if term == TermType.LONGITUDE.value or parameters[FACTOR, j] == 0:
            row[j] = 0.0
            continue
        if term == TermType.CATEGORY.value:
            row[j] = parameters[FACTOR, j] * (a != b)
            continue
        last_column = j + (term == TermType.LATITUDE.value)
        a_last, b_last = query[last_column], row[last_column]
        missing_count = 0
        if a != a or a_last != a_last:
            a, a_last, missing_count = parameters[CENTER, j], parameters[CENTER, last_column], missing_count + 1
        if b != b or b_last != b_last:
            b, b_last, missing_count = parameters[CENTER, j], parameters[CENTER, last_column], missing_count + 1
        difference = abs(a - b)
        if term == TermType.LATITUDE.value:
            difference = compute_haversine_distance(a, a_last, b, b_last)
        elif term == TermType.CYCLE.value:
            period = parameters[PERIOD, j]
            difference = abs(a % period - b % period)
            difference = period - difference if difference > period / 2 else difference
        if missing_count:
            difference = math.hypot(difference, math.sqrt(missing_count) * parameters[SPREAD, j])
        row[j] = parameters[FACTOR, j] * difference


@jit_inline
def _compute_norm(p: float, magnitudes: np.ndarray, count: int) -> float:
    """Return the p-norm of the first `count` `magnitudes`, which may be overwritten. It avoids overflow by scaling.

    The order of addition is NumPy's for a short row: eight partial sums, and then the remainder.
    """
    max_magnitude = 0.0
    for j in range(count):
        max_magnitude = max_magnitude if max_magnitude > magnitudes[j] else magnitudes[j]
    if p == np.inf or max_magnitude == 0 or max_magnitude == np.inf:
        return max_magnitude
    scale = 1.0
    if p > 8 or not 1e-30 < max_magnitude < 1e30:
        # Dividing by a power of two is exact, but a high p needs the largest magnitude to become exactly 1.
        scale = max_magnitude if p > 8 else 2.0 ** np.floor(math.log2(max_magnitude) - 0.5)
        for j in range(count):
            magnitudes[j] /= scale
    for j in range(count):
        magnitude = magnitudes[j]
        magnitudes[j] = (
            magnitude * magnitude
            if p == 2
            else magnitude
            if p == 1
            else magnitude * magnitude * magnitude
            if p == 3
            else magnitude**p
        )
    totals = splat(0.0, VECTOR_SIZE)
    for j in range(count // VECTOR_SIZE):
        totals += load(magnitudes, j * VECTOR_SIZE, VECTOR_SIZE)
    total = reduce_sum(totals)
    for j in range(count & -VECTOR_SIZE, count):
        total += magnitudes[j]
    return scale * (math.sqrt(total) if p == 2 else total if p == 1 else total ** (1 / p))


@jit_inline
def center_and_scale(formula: DistanceFormula, values: Any, column_index: int) -> Any:
    """Return (values - center) * factor for a SIMD vector of `values` that begins at `column_index`."""
    parameters = formula.parameters
    return (values - load(parameters, CENTER * parameters.shape[1] + column_index, VECTOR_SIZE)) * load(
        parameters, column_index, VECTOR_SIZE
    )


@jit_callee
def normalize_row(formula: DistanceFormula, row: np.ndarray) -> bool:
    """Center, scale and L2-normalize `row` in place, with 0 for NaN. Return False if it is the zero vector.

    Exact multiples of one vector give identical results.
    """
    padded_length = formula.parameters.shape[1]
    maxima = totals = splat(0.0, VECTOR_SIZE)
    for j in range(0, padded_length, VECTOR_SIZE):
        values = center_and_scale(formula, load(row, j, VECTOR_SIZE), j)
        values = maximum(values, 0.0) - maximum(0.0 - values, 0.0)  # A missing value becomes 0.
        maxima = maximum(maxima, abs(values))
        store(row, j, values)
    max_magnitude = reduce_max(maxima)
    if max_magnitude == 0:
        return False
    for j in range(0, padded_length, VECTOR_SIZE):
        values = load(row, j, VECTOR_SIZE) / max_magnitude
        totals += values * values
        store(row, j, values)
    inverse_norm = 1 / math.sqrt(reduce_sum(totals))
    for j in range(0, padded_length, VECTOR_SIZE):
        store(row, j, load(row, j, VECTOR_SIZE) * inverse_norm)
    return True


@jit_inline
def _compute_cosine_distance(first: np.ndarray, second: np.ndarray, column_count: int) -> float:
    """Return 1 - cos(angle) between the zero-padded unit vectors `first` and `second`."""
    squares = products = splat(0.0, VECTOR_SIZE)
    for j in range(0, column_count, VECTOR_SIZE):
        a, b = load(first, j, VECTOR_SIZE), load(second, j, VECTOR_SIZE)
        squares += (a - b) * (a - b)
        products += a * b
    # Half the squared chord is 1 - cos and is accurate at small angles; the dot product is exact at right angles.
    distance = reduce_sum(squares) / 2
    return distance if distance < 0.25 else 1 - reduce_sum(products)


@jit_callee
def impute_and_scale_series(formula: DistanceFormula, row: np.ndarray) -> None:
    """Replace each NaN in `row` by its column's center, and multiply by the factors, in place."""
    parameters = formula.parameters
    for j in range(formula.column_count):
        row[j] = parameters[FACTOR, j] * (row[j] if row[j] == row[j] else parameters[CENTER, j])


@jit_callee
def _compute_dtw_distance(first: np.ndarray, second: np.ndarray, length: int, window: int, costs: np.ndarray) -> float:
    """Return the square root of the minimum sum of squared differences along a warping path.

    `window` is the radius of the Sakoe-Chiba band. `costs` is scratch space of at least `length + 1` elements.
    """
    max_magnitude = 0.0
    for j in range(length):
        max_magnitude = max(max_magnitude, abs(first[j] - second[j]))
        costs[j + 1] = np.inf
    # Rescale by a power of two so that squares neither overflow nor underflow.
    scale = 2.0**-600 if max_magnitude > 1e130 else 2.0**600 if max_magnitude < 1e-130 else 1.0
    costs[0] = 0.0
    for i in range(length):
        start = max(0, i - window)
        diagonal, left = costs[start], np.inf
        costs[start] = left
        for j in range(start, min(length, i + window + 1)):
            difference, above = (first[i] - second[to_unsigned(j)]) * scale, costs[to_unsigned(j + 1)]
            previous_row_cost = diagonal if diagonal < above else above
            left = difference * difference + (left if left < previous_row_cost else previous_row_cost)
            costs[to_unsigned(j + 1)], diagonal = left, above
    return math.sqrt(costs[length]) / scale
