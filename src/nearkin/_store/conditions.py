"""Filter conditions, resolved to column indices, encoded feature values and row ids."""

from dataclasses import dataclass, field

import numpy as np

from nearkin._schema.schema import Schema
from nearkin._serialization import BoolArray, FloatArray, IntArray
from nearkin._table.values import is_integer_valued
from nearkin._text.formatting import format_value


@dataclass(frozen=True)
class RowIdCondition:
    """The condition that a row's id is not in `exclude`, and is in `only` unless that is None."""

    exclude: tuple[int, ...] = ()
    only: tuple[int, ...] | None = None

    def compute_allowed_mask(self, row_ids: IntArray) -> BoolArray:
        """Return a mask of the `row_ids` that satisfy the condition."""
        allowed_mask = ~np.isin(row_ids, self.exclude)
        return allowed_mask if self.only is None else allowed_mask & np.isin(row_ids, self.only)

    def describe_condition(self, schema: Schema, query: FloatArray) -> str:
        """Return the condition as a verb phrase that follows "no row" in a flag."""
        if self.only is None:
            return "is left by exclude"
        return "is named by only" + " and left by exclude" * bool(self.exclude)


@dataclass(frozen=True)
class ValueCondition:
    """The condition that a row's encoded value in one column is in `allowed_values`. None means missing."""

    column_index: int
    allowed_values: tuple[float | None, ...]
    values_text: str = field(compare=False)  # the user's values as display text, including any that match no row

    def compute_allowed_mask(self, features: FloatArray) -> BoolArray:
        """Return a mask of the rows of `features` that satisfy the condition, allowing for float32 rounding."""
        values = features[:, self.column_index]
        present_values = np.array([value for value in self.allowed_values if value is not None], np.float64)
        allowed_mask = np.isin(values, [*present_values, *convert_precision(present_values, is_float32_column(values))])
        return allowed_mask | np.isnan(values) if None in self.allowed_values else allowed_mask

    def describe_condition(self, schema: Schema, query: FloatArray) -> str:
        """Return the condition as a verb phrase that follows "no row" in a flag."""
        return f"has {schema.columns[self.column_index].name} = {self.values_text}"


@dataclass(frozen=True)
class SameValueCondition:
    """The condition that a row's value in one column equals the query's. A missing value never matches."""

    column_index: int

    def describe_condition(self, schema: Schema, query: FloatArray) -> str:
        """Return the condition as a verb phrase for a flag, quoting the value in the encoded row `query`."""
        value = _format_query_value(schema, query, self.column_index)
        return f"has the same {schema.columns[self.column_index].name} ({value})"


@dataclass(frozen=True)
class WindowCondition:
    """The condition that a row's value in one column differs from the query's by at most `limit`.

    For a location, `column_index` is the latitude column and `limit` is in km.
    """

    column_index: int
    limit: float

    def describe_condition(self, schema: Schema, query: FloatArray) -> str:
        """Return the condition as a verb phrase for a flag, quoting the value in the encoded row `query`."""
        column, limit = schema.columns[self.column_index], format_value(self.limit)
        value = ", ".join(
            _format_query_value(schema, query, column_index) for column_index in schema.get_span(self.column_index)
        )
        if column.is_latitude:
            return f"is within {limit} km of this location ({value})"
        unit = "" if not column.encoded_unit else " day" if self.limit == 1 else " days"
        return f"is within {limit}{unit} of this {column.name} ({value})"


Condition = RowIdCondition | ValueCondition | SameValueCondition | WindowCondition
Conditions = tuple[Condition, ...]  # A neighbor must satisfy all. A `RowIdCondition`, if any, is first.


def is_float32_column(values: FloatArray) -> bool:
    """Return whether the stored `values` were widened from float32. Integers are equal at either precision."""
    return not is_integer_valued(values) and np.array_equal(_round_to_float32(values), values, equal_nan=True)


def convert_precision(values: FloatArray, to_float32: bool) -> FloatArray:
    """Return `values` as a float32 or float64 column would store them, so that 2.3 matches a float32 2.3.

    With `to_float32`, values are rounded to float32. Otherwise each non-integer that is exactly a float32 becomes the
    float64 of its shortest decimal representation. The result's dtype is always float64.
    """
    converted = _round_to_float32(values)
    if to_float32:
        return converted
    is_float32, converted = (converted == values) & (values % 1 != 0), values.copy()
    converted[is_float32] = values[is_float32].astype(np.float32).astype(str).astype(np.float64)
    return converted


def _round_to_float32(values: FloatArray) -> FloatArray:
    with np.errstate(over="ignore"):
        return values.astype(np.float32).astype(np.float64)


def _format_query_value(schema: Schema, query: FloatArray, column_index: int) -> str:
    """Return the decoded value of one column of the encoded row `query`, as display text."""
    return format_value(schema.columns[column_index].decode(query[[column_index]])[0])
