"""Additive piecewise-linear functions of a row, stored as lookup tables.

A row is encoded as *terms*. Most columns give one term. A cyclic value or a location gives a few projections of a point
on a circle or sphere. A date may have further terms for calendar parts, and a number may have a categorical term.

Each term has a sequence of *knots*, and a lookup table has one *table row* per knot. The function's value is the sum
over terms of the table rows, interpolated between the two knots around the term's value. The GAM's effects and every
learned metric's coordinates are such tables, so both decompose exactly by column.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from nearkin._runtime.jit import jit_inline, noalloc_kernel
from nearkin._runtime.simd import fma, load, splat, store
from nearkin._schema.calendar import CALENDAR_PARTS
from nearkin._schema.schema import Schema
from nearkin._search.metrics.sphere import to_unit_vectors
from nearkin._serialization import BoolArray, FloatArray, IntArray, State, read_state_array, require_valid_entry

# Offsets within a term's table rows: one row for a missing value, one for a level without a knot, then the knots.
MISSING_OFFSET, UNKNOWN_LEVEL_OFFSET, FIRST_KNOT_OFFSET = range(3)
LANE_COUNT, WIDE_LANE_COUNT = 8, 32


class KnotPositions(NamedTuple):
    """The positions of rows among the knots. Both arrays have shape `(n_rows, n_terms)`."""

    table_rows: np.ndarray  # int32: the table row of the knot at or below the value
    # float32: the interpolation weight of the next table row. In [-1, 2], as extrapolation saturates at one interval.
    fractions: np.ndarray

    def take(self, selection: np.ndarray | slice) -> Self:
        return type(self)(self.table_rows[selection], self.fractions[selection])

    def extrapolate_linearly(self) -> Self:
        """Return positions with the saturation beyond the end knots undone, for up to about 1000 knot intervals."""
        overshoot = np.clip(self.fractions - np.clip(self.fractions, 0, 1), -0.999, 0.999)
        return type(self)(self.table_rows, self.fractions + overshoot / (1 - np.abs(overshoot)) - overshoot)

    def sum_terms(self, table: np.ndarray) -> np.ndarray:
        """Return the sum over terms of the interpolated rows of `table`, of shape `(n_rows, n_outputs)`."""
        padded_table = pad_to_lanes(table)
        values = np.empty((len(self.table_rows), padded_table.shape[1]), table.dtype)
        _sum_terms(padded_table, *self, values)
        return np.ascontiguousarray(values[:, : table.shape[1]])

    def evaluate_terms(self, table: np.ndarray) -> np.ndarray:
        """Return each term's interpolated row of `table`, `(n_rows, n_terms, n_outputs)`; `sum_terms` is their sum."""
        lower = table[self.table_rows]
        return lower + self.fractions[:, :, None] * (table[self.table_rows + 1] - lower)


@dataclass(frozen=True)
class TermEncoder:
    """The mapping from feature columns to term values. Each array has one entry per term."""

    columns: IntArray  # the feature column that the term belongs to
    periods: FloatArray  # positive for a cyclic term; else 0
    latitude_columns: IntArray  # for a location's term, the latitude column; else -1
    directions: FloatArray  # (n_terms, 3): the axis on which the point on the circle or sphere is projected
    calendar_parts: IntArray  # for a calendar term, the index into `CALENDAR_PARTS`; else -1
    # The column under which the term is reported: its own, or the text or vector column of which it is a component.
    source_columns: IntArray
    vector_sizes: IntArray  # for a vector's term, the vector's length; else 0
    loadings: np.ndarray  # (n_terms, largest vector size) float32: the principal axis on which the vector is projected

    def transform(self, features: FloatArray) -> FloatArray:
        """Return the term values `(n_rows, n_terms)` of `features` `(n_rows, n_columns)`."""
        values = np.take(features, self.columns, axis=1)
        for source_column in np.unique(self.source_columns[self.vector_sizes > 0]):
            term_indices = np.flatnonzero((self.source_columns == source_column) & (self.vector_sizes > 0))
            vector_size = self.vector_sizes[term_indices[0]]
            # einsum avoids BLAS, whose rounding depends on the number of rows.
            values[:, term_indices] = np.einsum(
                "ij,kj->ik",
                features[:, source_column + 1 : source_column + 1 + vector_size],
                self.loadings[term_indices, :vector_size],
            )
        for term in np.flatnonzero(self.calendar_parts >= 0):
            values[:, term] = CALENDAR_PARTS[self.calendar_parts[term]].extract_values(values[:, term])
        for term in np.flatnonzero((self.periods > 0) | (self.latitude_columns >= 0)):
            if (latitude_column := self.latitude_columns[term]) >= 0:
                point = to_unit_vectors(features[:, latitude_column], features[:, latitude_column + 1])
            else:
                point = to_unit_vectors(np.zeros(len(features)), values[:, term] / self.periods[term] % 1 * 360)
            values[:, term] = (point * self.directions[term]).sum(axis=1).round(12)
        return values


@dataclass(frozen=True)
class Knots:
    """The knots of all terms, concatenated in the layout of a lookup table."""

    term_encoder: TermEncoder
    term_offsets: IntArray  # (n_terms + 1,): each term's first table row, then the table's final padding row
    values: FloatArray  # (n_table_rows,): the term's value at each knot, ascending within a term
    is_categorical: BoolArray  # (n_terms,): whether values must match a knot exactly, without interpolation

    def locate_rows(self, features: FloatArray) -> KnotPositions:
        """Return the position of each row of `features` among each term's knots."""
        values = self.term_encoder.transform(features)
        knot_positions = KnotPositions(np.empty(values.shape, np.int32), np.zeros(values.shape, np.float32))
        _locate_rows(values, self.term_offsets, self.values, self.is_categorical, *knot_positions)
        return knot_positions

    def get_table_rows(self, term_index: int) -> slice:
        """Return the slice of a lookup table that belongs to a term, including its missing and unknown rows."""
        return slice(*self.term_offsets[term_index : term_index + 2])

    def get_table_row_terms(self) -> IntArray:
        """Return the term index of each lookup table row. The final padding row belongs to the last term."""
        return np.repeat(np.arange(len(self.is_categorical)), np.diff([*self.term_offsets[:-1], len(self.values)]))

    def get_term_index(self, column_index: int) -> int:
        """Return the index of a column's first term, which for a date is the time itself. It must have a term."""
        return int(np.argmax(self.term_encoder.columns == column_index))

    def find_unknown_levels(self, features: FloatArray) -> BoolArray:
        """Return a mask `(n_rows, n_columns)` of the categorical values in `features` that have no knot.

        Missing values are not flagged, nor are columns that also have components or a numeric term.
        """
        is_unknown = np.zeros(features.shape, np.bool_)
        has_components = np.isin(
            self.term_encoder.columns,
            self.term_encoder.source_columns[self.term_encoder.source_columns != self.term_encoder.columns],
        )
        has_numeric_term = np.isin(self.term_encoder.columns, self.term_encoder.columns[~self.is_categorical])
        for term in np.flatnonzero(
            self.is_categorical & (self.term_encoder.calendar_parts < 0) & ~has_components & ~has_numeric_term
        ).tolist():
            column = self.term_encoder.columns[term]
            levels = self.values[self.get_table_rows(term)][FIRST_KNOT_OFFSET:]
            if len(levels) > 1:  # A constant column of any type is stored as categorical, so skip it.
                matched_levels = levels.take(np.searchsorted(levels, features[:, column]), mode="clip")
                is_unknown[:, column] = (matched_levels != features[:, column]) & ~np.isnan(features[:, column])
        return is_unknown

    def sum_by_column(self, term_values: np.ndarray, column_count: int, *, merge_locations: bool = False) -> FloatArray:
        """Sum `term_values` `(n_rows, n_terms, n_outputs)` by source column, to `(n_rows, column_count, n_outputs)`.

        With `merge_locations`, all of a location's terms go to its latitude column.
        """
        used_columns, sums = self.sum_by_used_column(term_values, merge_locations=merge_locations)
        column_sums = np.zeros((len(term_values), column_count, term_values.shape[2]))
        column_sums[:, used_columns] = sums
        return column_sums

    def sum_by_used_column(
        self, term_values: np.ndarray, *, merge_locations: bool = False
    ) -> tuple[IntArray, FloatArray]:
        """Return the indices of the source columns that have terms, and `sum_by_column` for only those columns."""
        latitude_columns = self.term_encoder.latitude_columns
        term_columns = np.where(
            merge_locations & (latitude_columns >= 0), latitude_columns, self.term_encoder.source_columns
        )
        used_columns, inverse_indices = np.unique(term_columns, return_inverse=True)
        sums = np.zeros((len(term_values), len(used_columns), term_values.shape[2]))
        for term, output_index in enumerate(inverse_indices):
            sums[:, output_index] += term_values[:, term]
        return used_columns, sums

    def to_state(self) -> State:
        """Omit each term's owner column and vector size, which `from_state` derives from the schema."""
        return {
            "columns": self.term_encoder.columns,
            "periods": self.term_encoder.periods,
            "latitudes": self.term_encoder.latitude_columns,
            "directions": self.term_encoder.directions,
            "calendar": self.term_encoder.calendar_parts,
            "loadings": self.term_encoder.loadings,
            "starts": self.term_offsets,
            "values": self.values,
            "exact": self.is_categorical,
        }

    @classmethod
    def from_state(cls, state: State, schema: Schema) -> Self:
        term_count, column_count = len(state["columns"]), len(schema.columns)
        columns, latitude_columns = (
            read_state_array(state, name, (term_count,), np.int64) for name in ("columns", "latitudes")
        )
        require_valid_entry(
            term_count and ((columns >= 0) & (columns < column_count) & (latitude_columns < column_count - 1)).all(),
            "channels",
        )
        # Format 1 lacks these entries.
        state = {"calendar": np.full(term_count, -1), "loadings": np.empty((term_count, 0), np.float32)} | state
        calendar_parts = read_state_array(state, "calendar", (term_count,), np.int64)
        vector_sizes = get_vector_sizes(schema)[columns]
        loadings = read_state_array(state, "loadings", (term_count, vector_sizes.max()), np.float32)
        require_valid_entry((calendar_parts < len(CALENDAR_PARTS)).all(), "calendar")
        periods = read_state_array(state, "periods", (term_count,))
        directions = read_state_array(state, "directions", (term_count, 3))
        encoder = TermEncoder(
            columns=columns,
            periods=periods,
            latitude_columns=latitude_columns,
            directions=directions,
            calendar_parts=calendar_parts,
            source_columns=schema.parent_indices[columns],
            vector_sizes=vector_sizes,
            loadings=loadings,
        )
        term_offsets = read_state_array(state, "starts", (term_count + 1,), np.int64)
        is_categorical = read_state_array(state, "exact", (term_count,), np.bool_)
        values = read_state_array(state, "values", (None,))
        require_valid_entry(
            term_offsets[0] == 0
            and term_offsets[-1] == len(values) - 1
            and ((term_offsets >= 0) & (term_offsets < len(values))).all(),
            "knots",
        )
        require_valid_entry((np.diff(term_offsets) >= FIRST_KNOT_OFFSET + 2 * ~is_categorical).all(), "knots")
        return cls(encoder, term_offsets, values, is_categorical)


def get_vector_sizes(schema: Schema) -> IntArray:
    """Return, for each schema column, the length of the vector of which it is a component, or 0."""
    sizes = np.array([column.span_length - 1 if column.is_vector else 0 for column in schema.columns])
    return sizes[schema.parent_indices] - sizes


def pad_to_lanes(matrix: np.ndarray) -> np.ndarray:
    """Return `matrix` with its columns zero-padded to a multiple of the SIMD width; not a copy if already suitable."""
    # One wide pass is faster than three narrow ones.
    lane_count = WIDE_LANE_COUNT if matrix.shape[1] > 2 * LANE_COUNT else LANE_COUNT
    if matrix.shape[1] % lane_count == 0 and matrix.flags.carray:
        return matrix
    padded = np.zeros((len(matrix), -(-matrix.shape[1] // lane_count) * lane_count), matrix.dtype)
    padded[:, : matrix.shape[1]] = matrix
    return padded


@noalloc_kernel
def _locate_rows(
    values: FloatArray,
    term_offsets: IntArray,
    knot_values: FloatArray,
    is_categorical: BoolArray,
    table_rows: np.ndarray,
    fractions: np.ndarray,
) -> None:
    """Fill `table_rows` and the zero-initialised `fractions` by binary search for the term `values`.

    Beyond the end knots a fraction saturates hyperbolically, towards -1 or 2.
    """
    for row in range(len(values)):
        for term in range(len(is_categorical)):
            value, start = values[row, term], term_offsets[term]
            table_row = start + FIRST_KNOT_OFFSET
            count = term_offsets[term + 1] - table_row - (0 if is_categorical[term] else 1)
            while count > 1:
                half = count >> 1
                table_row += half if knot_values[table_row + half] <= value else 0
                count -= half
            if value != value:
                table_row = start + MISSING_OFFSET
            elif is_categorical[term]:
                table_row = table_row if count and knot_values[table_row] == value else start + UNKNOWN_LEVEL_OFFSET
            else:
                # Halve the operands, so that their differences cannot overflow.
                fraction = (value / 2 - knot_values[table_row] / 2) / (
                    knot_values[table_row + 1] / 2 - knot_values[table_row] / 2
                )
                if fraction > 1:
                    fraction = 2 - 1 / fraction
                elif not fraction >= 0:
                    fraction = 1 / (1 - fraction) - 1 if fraction < 0 else 0.0
                fractions[row, term] = fraction
            table_rows[row, term] = table_row


def _make_sum_kernel(lane_count: int) -> Any:
    """Return an inlined kernel that computes `lane_count` output columns of `_sum_terms`, from `first_column` on."""

    @jit_inline
    def sum_block(
        table: np.ndarray, table_rows: np.ndarray, fractions: np.ndarray, first_column: int, values: np.ndarray
    ) -> None:
        column_count = table.shape[1]
        for row in range(len(table_rows)):
            total = splat(table.dtype.type(0), lane_count)
            for term in range(table_rows.shape[1]):
                offset = table_rows[row, term] * column_count + first_column
                lower = load(table, offset, lane_count)
                total += fma(load(table, offset + column_count, lane_count) - lower, fractions[row, term], lower)
            store(values, row * column_count + first_column, total)

    return sum_block


_sum_wide_block, _sum_block = _make_sum_kernel(WIDE_LANE_COUNT), _make_sum_kernel(LANE_COUNT)


@noalloc_kernel
def _sum_terms(table: np.ndarray, table_rows: np.ndarray, fractions: np.ndarray, values: np.ndarray) -> None:
    """Fill `values` with the sum over terms of the interpolated rows of `table`, which is padded by `pad_to_lanes`."""
    wide_end = table.shape[1] // WIDE_LANE_COUNT * WIDE_LANE_COUNT
    for first_column in range(0, wide_end, WIDE_LANE_COUNT):
        _sum_wide_block(table, table_rows, fractions, first_column, values)
    for first_column in range(wide_end, table.shape[1], LANE_COUNT):
        _sum_block(table, table_rows, fractions, first_column, values)
