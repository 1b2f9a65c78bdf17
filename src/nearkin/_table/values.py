"""Representations of a column's cells. A typed cell keeps its type; only text is ever parsed."""

from __future__ import annotations

from dataclasses import dataclass
from enum import StrEnum
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

if TYPE_CHECKING:
    import polars as pl

MAX_SHORT_COLUMN_ROWS = 5000  # Up to this many rows, the overhead of a Polars call exceeds its benefit.
# Every conversion to days divides by this exactly once, so that all of them give bit-identical results.
MICROSECONDS_PER_DAY = 86_400e6


class CellType(StrEnum):
    """The type of a cell. Each member's value is its description in messages."""

    TEXT = "text"
    NUMBER = "a number"
    BOOLEAN = "true or false"
    DATE = "a date"
    ZONED_DATE = "a date with a time zone"
    TIME = "a time of day"
    DURATION = "a duration"


@dataclass(frozen=True)
class TypedValues:
    """A column whose cells all have one non-text type."""

    cell_type: CellType
    # Shape (n_rows,). Numbers keep their dtype, booleans are 0 and 1, dates are datetime64 (in UTC if zoned), times of
    # day are hours and durations are days. NaN or NaT is a missing value.
    array: np.ndarray
    time_zone: str | None = None  # How a zoned column's zone prints, which may not be an IANA name.

    def __len__(self) -> int:
        return len(self.array)

    def to_floats(self) -> np.ndarray:
        """Return the values as float64, with dates in days since 1970 and NaN for missing."""
        return to_epoch_days(self.array) if self.array.dtype.kind == "M" else self.array.astype(np.float64, copy=False)

    def factorize_values(self) -> FactorizedValues:
        """Return the unique values formatted as text, with each row's index among them."""
        values, codes = np.unique(self.array, return_inverse=True)
        items = values.tolist() if values.dtype.kind in "iub" else values
        if self.cell_type is CellType.BOOLEAN:
            return FactorizedValues([format_cell(bool(item)) if item == item else "" for item in items], codes)
        if self.cell_type is CellType.TIME:
            return FactorizedValues([format_clock_time(item * 3600) if item == item else "" for item in items], codes)
        return FactorizedValues([format_cell(item) for item in items], codes)


@dataclass(frozen=True)
class FactorizedValues:
    """A text column as its unique `texts` and each row's index into them, `codes`. A null cell is ""."""

    texts: list[str]
    codes: np.ndarray
    is_declared_categorical: bool = False  # Whether the source frame has a categorical dtype.
    is_ordered: bool = False  # Whether that dtype is ordered, in which case `texts` is in its order.

    def __len__(self) -> int:
        return len(self.codes)


@dataclass(frozen=True)
class MixedValues:
    """A column with cells of several types, such as a sheet column in which some numbers are stored as text.

    Each part has one type and the column's full length, with missing values in the rows of the other parts.
    """

    parts: tuple[TypedValues | FactorizedValues | pl.Series, ...]

    def __len__(self) -> int:
        return len(self.parts[0])

    def factorize_values(self) -> FactorizedValues:
        """Return the cells of all the parts formatted as text, and factorized."""
        texts = np.full(len(self), "", dtype=object)
        for part in map(factorize_values, self.parts):
            texts += np.array(part.texts, dtype=object)[part.codes]
        return factorize_list(texts.tolist())


@dataclass(frozen=True)
class VectorValues:
    """A column with a numeric vector in each cell. Only feature columns may be of this kind."""

    array: np.ndarray  # Floats, shape (n_rows, dimension_count). A missing vector is all NaN.

    def __len__(self) -> int:
        return len(self.array)


# A `pl.Series` here always has the String dtype.
ColumnValues: TypeAlias = "TypedValues | FactorizedValues | MixedValues | pl.Series"


def factorize_values(values: ColumnValues) -> FactorizedValues:
    """Return `values` as unique texts and per-row codes, formatting typed cells as text."""
    if isinstance(values, FactorizedValues):
        return values
    if isinstance(values, TypedValues | MixedValues):
        return values.factorize_values()
    if len(values) <= MAX_SHORT_COLUMN_ROWS:
        return factorize_list(values.to_list())
    import polars as pl

    text = values.fill_null("")
    texts = text.unique()
    return FactorizedValues(texts.to_list(), text.cast(pl.Enum(texts)).to_physical().to_numpy().astype(np.intp))


def factorize_list(items: list[str | None]) -> FactorizedValues:
    """Factorize `items` in order of first appearance. None becomes ""."""
    code_by_item = {item: code for code, item in enumerate(dict.fromkeys(items))}
    codes = np.fromiter(map(code_by_item.__getitem__, items), np.intp, len(items))
    return FactorizedValues([item or "" for item in code_by_item], codes)


def to_epoch_days(timestamps: np.ndarray) -> np.ndarray:
    """Convert a datetime64 array to float days since 1970, with NaN for NaT."""
    if timestamps.dtype == "datetime64[D]":
        return np.where(np.isnat(timestamps), np.nan, timestamps.view(np.int64))
    microseconds = timestamps.astype("datetime64[us]")
    return np.where(np.isnat(microseconds), np.nan, microseconds.astype(np.int64) / MICROSECONDS_PER_DAY)


def format_cell(value: object) -> str:
    """Return `value` as it would appear in a text file, so that 3, 3.0 and "3" are equal. None and NaN give ""."""
    if value is None or value != value:
        return ""
    if isinstance(value, bool | np.bool_):
        return str(value).lower()
    if isinstance(value, np.datetime64):
        return str(np.datetime_as_string(value, unit="auto"))
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return str(value).removesuffix(".0") if isinstance(value, float | np.floating) else str(value)


def format_clock_time(seconds: float) -> str:
    """Format `seconds` as hours, minutes and seconds, such as 09:30:00 or 147:05:12.5."""
    minutes, microseconds = divmod(round(min(abs(seconds), 1e300) * 1e6), 60_000_000)
    fraction = f".{microseconds % 1_000_000:06}".rstrip("0").rstrip(".")
    return f"{'-' if seconds < 0 else ''}{minutes // 60:02}:{minutes % 60:02}:{microseconds // 1_000_000:02}{fraction}"


def is_integer_valued(values: np.ndarray) -> bool:
    """Return whether no value has a fractional part, ignoring NaN. The first 50 are checked first, to exit early."""
    return not any((np.floor(part) < part).any() for part in (values[:50], values))
