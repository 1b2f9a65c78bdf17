"""Columns whose cells are typed individually, as in a sheet or in JSON."""

import datetime
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import polars as pl

_DTYPES: dict[type, Any] = {
    float: pl.Float64,
    int: pl.Int64,
    bool: pl.Boolean,
    datetime.date: pl.Date,
    datetime.datetime: pl.Datetime("us"),
    datetime.time: pl.Time,
    datetime.timedelta: pl.Duration("us"),
    str: pl.String,
}
# If a column has both a key type and its value type, the former is cast to the latter.
_TYPE_PROMOTIONS = {int: float, datetime.date: datetime.datetime, datetime.time: datetime.timedelta}


@dataclass(frozen=True)
class MixedColumn:
    """A column of individually typed cells, stored as one full-length series for each Python type."""

    parts: dict[type, pl.Series]  # Each series is null in the rows of the other types.
    row_count: int

    @staticmethod
    def from_cells(cells: Sequence[object]) -> "MixedColumn":
        """Build a column from Python objects of the types in `_DTYPES`. None is an empty cell."""
        present_types = set(map(type, cells))
        parts = {
            python_type: pl.Series([cell if type(cell) is python_type else None for cell in cells], dtype=dtype)
            for python_type, dtype in _DTYPES.items()
            if python_type in present_types
        }
        return MixedColumn(parts, len(cells))

    def take(self, row_indices: Any) -> "MixedColumn":
        """Return the rows at `row_indices`, dropping the parts that become entirely null."""
        parts = {python_type: part.gather(row_indices) for python_type, part in self.parts.items()}
        return MixedColumn({python_type: part for python_type, part in parts.items() if part.count()}, len(row_indices))

    def to_text(self) -> pl.Series:
        """Return all the cells as one string series, with null for empty cells."""
        return self._coalesce_parts([_format_cells(part) for part in self.parts.values()])

    def to_series(self) -> pl.Series:
        """Return a series of the cells' type, if they have just one after `_TYPE_PROMOTIONS`.

        Otherwise return a struct series whose field `typed` has the cells of the most frequent non-text type, and whose
        field `text` has the others as text.
        """
        parts = {python_type: part for python_type, part in self.parts.items() if part.count()}
        for narrow_type, wide_type in _TYPE_PROMOTIONS.items():
            if narrow_type in parts and wide_type in parts:
                parts[wide_type] = self._coalesce_parts(
                    [parts[wide_type], parts.pop(narrow_type).cast(_DTYPES[wide_type])]
                )
        if parts.keys() <= {str}:
            return self._coalesce_parts(list(parts.values()))
        typed = parts.pop(
            max(
                (python_type for python_type in parts if python_type is not str),
                key=lambda python_type: parts[python_type].count(),
            )
        )
        if not parts:
            return typed
        return pl.DataFrame({"typed": typed, "text": MixedColumn(parts, self.row_count).to_text()}).to_struct()

    def _coalesce_parts(self, parts: list[pl.Series]) -> pl.Series:
        """Return each row's first non-null value in `parts`, or an all-null string series if `parts` is empty."""
        if not parts:
            return pl.Series(dtype=pl.String).extend_constant(None, self.row_count)
        return pl.select(pl.coalesce(parts)).to_series()


def _format_cells(cells: pl.Series) -> pl.Series:
    """Return `cells` as strings, without a zero fraction."""
    if cells.dtype == pl.String:
        return cells
    if isinstance(cells.dtype, pl.Duration):
        return pl.Series(
            [None if duration is None else _format_duration(duration) for duration in cells], dtype=pl.String
        )
    return cells.cast(pl.String).str.replace(r"\.0+$", "")


def _format_duration(duration: datetime.timedelta) -> str:
    """Return `duration` as H:MM:SS, with milliseconds if they are nonzero."""
    minutes, seconds = divmod(abs(duration).total_seconds(), 60)
    sign = "-" * (duration < datetime.timedelta())
    return f"{sign}{minutes // 60:.0f}:{minutes % 60:02.0f}:{seconds:06.3f}".removesuffix(".000")
