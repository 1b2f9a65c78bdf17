"""The base class of the column types, whose subclasses are in `types/`.

A `Column` describes one column of the encoded feature matrix. A feature that needs several (a location, text or vector)
is a span of adjacent columns: the first has the column count as its `span_length`, and the others have 0.
"""

from dataclasses import dataclass, replace
from functools import reduce
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from nearkin._errors import NearkinError
from nearkin._schema.calendar import CalendarPart
from nearkin._table.table import RawColumn
from nearkin._table.values import CellType, is_integer_valued

if TYPE_CHECKING:
    import polars as pl


@dataclass(frozen=True)
class Column:
    """An immutable description of one feature column, which encodes raw cells as floats and decodes them again.

    The base class handles numbers that need no parsing. Each column type overrides what differs.
    """

    name: str
    levels: tuple[str, ...] = ()  # Category labels; an encoded value is an index into them.
    period: float = 0.0  # Period of a cyclic column; 0 otherwise.

    type_name: ClassVar[str] = "number"  # Type name shown to users.
    value_description: ClassVar[str] = "a number"  # Expected content of a cell, for error messages.

    # Role in the distance.
    distance_term: ClassVar[str] = "number"  # Name of the column's term type in the distance.
    span_length: ClassVar[int] = 1  # Number of adjacent columns in that term; 0 if this is not the first.

    # Type traits.
    is_categorical: ClassVar[bool] = False  # Values are discrete labels and cannot be interpolated.
    has_levels: ClassVar[bool] = False  # Encoded values are indices into `levels`.
    accepts_new_levels: ClassVar[bool] = False  # Level order is arbitrary, so unseen labels are appended.
    has_range: ClassVar[bool] = True  # A value can lie outside the range seen at fit.
    is_numeric: ClassVar[bool] = True  # Encoded values are meaningful to users without decoding.
    is_date: ClassVar[bool] = False
    is_text: ClassVar[bool] = False  # Compared by its words, so an unseen value is normal.
    is_vector: ClassVar[bool] = False  # Only the axis columns that follow it enter the distance.
    is_derived: ClassVar[bool] = False  # True for `AxisColumn`, which input tables do not contain.

    # A column of typed cells of these types is inferred to have this column type.
    native_cell_types: ClassVar[tuple[CellType, ...]] = (CellType.NUMBER,)

    @property
    def is_unordered(self) -> bool:
        """Whether values are compared only for equality."""
        return self.distance_term == "category"

    @property
    def is_linear(self) -> bool:
        """Whether values are ordered on a non-cyclic scale: numbers, dates, durations and ordered categories."""
        return self.distance_term == "number"

    @property
    def is_continuous(self) -> bool:
        """Whether the column is linear and not categorical, so that values can be interpolated."""
        return self.is_linear and not self.is_categorical

    @property
    def is_plain_number(self) -> bool:
        """Whether the column is continuous and its encoded values need no decoding, which excludes dates."""
        return self.is_continuous and self.is_numeric

    @property
    def is_latitude(self) -> bool:
        return self.distance_term == "latitude"

    @property
    def is_longitude(self) -> bool:
        return self.distance_term == "longitude"

    @property
    def encoded_unit(self) -> str:
        """The unit of the encoded values of a date or duration column, such as "days"; otherwise empty."""
        return ""

    @property
    def calendar_parts(self) -> list[CalendarPart]:
        """The calendar features that the model derives from this column; empty unless it is a date column."""
        return []

    def with_calendar(self, part_names: tuple[str, ...]) -> Self:
        """Return a date column that uses the calendar parts in `part_names`. Other column types return `self`."""
        return self

    def format_details(self, feature_values: np.ndarray) -> dict[str, list[str]]:
        """Return extra explanation rows, as a label mapped to one string per value.

        `feature_values[0]` is the query's value and the rest are its neighbors'.
        """
        return {}

    def describe_difference(self, query_value: float, neighbor_value: float) -> str:
        """Return the `format_details` of two encoded values as one phrase, or "" if there is nothing to add."""
        return ""

    @classmethod
    def find_invalid_cells(cls, raw_column: RawColumn) -> np.ndarray:
        """Return a mask, shape (n_rows,), of the cells that are neither missing nor valid for this column type."""
        is_invalid = np.zeros(len(raw_column.source), dtype=bool)
        for part in raw_column.parts:
            if part.is_text:
                is_invalid |= cls._find_invalid_text(part)
            elif part.cell_type not in cls.native_cell_types:
                is_invalid |= ~np.isnan(part.float_values)
        return is_invalid

    @classmethod
    def may_be_category_notation(cls, raw_column: RawColumn) -> bool:
        """Return whether the notation of `raw_column` is also common in category labels, such as 4WD or 50:50."""
        return False

    def fit(self, raw_column: RawColumn) -> tuple[Self, np.ndarray]:
        """Return a column fitted to `raw_column` (levels, number format and so on) and the encoded values."""
        return self.encode(raw_column)

    def encode(self, raw_column: RawColumn) -> tuple[Self, np.ndarray]:
        """Encode `raw_column` as floats, shape (n_rows,), with NaN for missing cells.

        Returns `(column, values)`, where `column` decodes the values: `self`, or a copy with unseen labels appended.
        """
        text_part = raw_column.text_part
        return self, self._merge_parts(raw_column, None if text_part is None else self._parse_text(text_part))

    def encode_axes(self, raw_column: RawColumn, feature_values: np.ndarray) -> np.ndarray:
        """Return the values of this column's axis columns, shape (n_rows, n_axes).

        `feature_values` is the output of `encode`. Only text and vector columns have axes.
        """
        return np.empty((len(feature_values), 0))

    def expand_axes(self) -> list["Column"]:
        """Return this column followed by its `AxisColumn`s, in schema order."""
        axis_numbers = range(1, self.span_length if self.is_text or self.is_vector else 0)
        return [self, *(AxisColumn(f"{self.name} [axis {axis_number}]") for axis_number in axis_numbers)]

    def erase_labels(self, codes: np.ndarray) -> Self:
        """Return a copy in which the levels at `codes` are renamed to NUL-prefixed placeholders.

        All codes stay valid.
        """
        erased_codes = set(codes.tolist())
        return replace(
            self, levels=tuple(f"\0{code}" if code in erased_codes else level for code, level in enumerate(self.levels))
        )

    def find_unseen_labels(self, raw_column: RawColumn) -> dict[int, str]:
        """Return, by row index, the labels that `encode` maps to NaN because they were not seen at fit."""
        return {}

    def decode(self, feature_values: np.ndarray) -> list[Any]:
        """Convert encoded values to JSON-serializable numbers, booleans or strings, with None for NaN."""
        return [
            None if value != value else self._decode_value(value)
            for value in np.asarray(feature_values, np.float64).tolist()
        ]

    def to_series(self, feature_values: np.ndarray) -> "pl.Series":
        """Convert encoded values to a Polars series of the column's natural dtype, with null for NaN."""
        import polars as pl

        series = pl.Series(feature_values, nan_to_null=True)
        is_exact_integer = (
            is_integer_valued(feature_values) and 0 <= np.fmax.reduce(np.abs(feature_values), initial=-1) < 2**53
        )
        return series.cast(pl.Int64) if is_exact_integer else series

    def describe_values(self, known_values: np.ndarray) -> dict[str, Any]:
        """Return JSON-serializable summary statistics of `known_values`, which are encoded and contain no NaN."""
        if not len(known_values):
            return {}
        low, high = self.decode(np.array([known_values.min(), known_values.max()]))
        mean_entry = {"mean": float((known_values / len(known_values)).sum())} if self.is_plain_number else {}
        return {"min": low, "max": high} | mean_entry

    def get_sentinel_threshold(self, value: float) -> float:
        """Return the gap beyond which `value` is suspected of being a missing-value sentinel; inf if it cannot be one.

        The gap is to the nearest other value, in multiples of the other values' 5th to 95th percentile range.
        """
        if not self.is_plain_number or value % 1:
            return np.inf
        # Conventional sentinels (negative, or all nines) need a smaller gap.
        return 1 if value < 0 or set(f"{value:.0f}") == {"9"} else 20

    def to_state(self) -> dict[str, Any]:
        """Return the fields under their model file keys."""
        return {"name": self.name, "levels": list(self.levels), "period": self.period}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        """Build a column from the output of `to_state`. Overrides supply defaults for keys that older formats lack."""
        return cls(state["name"], require_strings(state["levels"]), state["period"])

    def is_valid(self) -> bool:
        """Return whether the fields, as loaded from a model file, have valid types and ranges."""
        return self.period == 0

    @classmethod
    def _find_invalid_text(cls, raw_text: RawColumn) -> np.ndarray:
        """Return a mask of the text cells that are neither missing nor parsable as this column type."""
        raise NotImplementedError

    def _parse_text(self, raw_text: RawColumn) -> np.ndarray:
        """Parse text cells as encoded values, with NaN for missing cells. The base class raises NearkinError."""
        raise NearkinError(raw_text.build_message(np.ones(1, bool), f"is text, not {self.value_description}."))

    def _convert_typed(self, raw_column: RawColumn) -> np.ndarray | None:
        """Convert typed (non-text) cells to encoded values, or return None if their cell type is incompatible."""
        return raw_column.float_values if raw_column.cell_type in self.native_cell_types else None

    def _validate_values(self, raw_column: RawColumn, values: np.ndarray) -> np.ndarray:
        """Return `values` with the user's missing markers replaced by NaN. Overrides also reject impossible values."""
        return values

    def _decode_value(self, value: float) -> Any:
        """Convert one non-NaN encoded value to a JSON-serializable value."""
        return int(value) if value.is_integer() and abs(value) < 2**53 else value

    def _merge_parts(self, raw_column: RawColumn, parsed_values: np.ndarray | None) -> np.ndarray:
        """Combine `parsed_values` with the converted typed cells into one validated array, shape (n_rows,).

        `parsed_values` comes from the text cells, and is None if there are none. Each part is NaN outside its own rows.
        Typed cells of an incompatible type are rejected as invalid.
        """
        parts = [] if parsed_values is None else [parsed_values]
        for typed_part in (part for part in raw_column.parts if not part.is_text):
            values = self._convert_typed(typed_part)
            if values is None:
                typed_part.reject_cells(
                    ~np.isnan(typed_part.float_values), f"is {typed_part.cell_type}, not {self.value_description}."
                )
            parts.append(np.full(len(typed_part.source), np.nan) if values is None else values)
        return self._validate_values(raw_column, reduce(np.fmax, parts))


@dataclass(frozen=True)
class AxisColumn(Column):
    """One coordinate of the preceding text or vector column. It is derived, and never shown to users."""

    type_name = "axis"
    span_length = 0
    has_range = False
    is_derived = True

    @property
    def is_linear(self) -> bool:
        return False


FittedColumn = tuple[Column, np.ndarray]


def require_strings(items: Any) -> tuple[str, ...]:
    """Return `items` as a tuple, or raise TypeError unless it is a list or tuple of strings."""
    if not isinstance(items, list | tuple) or not all(isinstance(item, str) for item in items):
        raise TypeError("expected a list of text")
    return tuple(items)
