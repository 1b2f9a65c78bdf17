"""The cyclic column type, for periodic numbers and times of day."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from nearkin._schema.types.number import Number
from nearkin._table.parsing.times import TimeOfDayParser
from nearkin._table.table import RawColumn
from nearkin._table.values import MICROSECONDS_PER_DAY, CellType

if TYPE_CHECKING:
    import polars as pl

HOURS_PER_DAY = 24.0


@dataclass(frozen=True)
class Cyclic(Number):
    """A number with a `period`; two values differ by the shorter arc. Times of day are encoded as hours."""

    period: float = HOURS_PER_DAY

    type_name = "cyclic"
    value_description = "a time of day"
    distance_term = "cycle"
    has_range = False
    native_cell_types = (CellType.TIME,)

    @classmethod
    def find_invalid_cells(cls, raw_column: RawColumn) -> np.ndarray:
        """Return a mask of the cells that are not times of day, bypassing `Number`'s test for zero-padded codes."""
        return super(Number, cls).find_invalid_cells(raw_column)

    @classmethod
    def may_be_category_notation(cls, raw_column: RawColumn) -> bool:
        return False

    def fit(self, raw_column: RawColumn) -> tuple[Self, np.ndarray]:
        return (
            self.encode(raw_column)
            if raw_column.text_part and self._has_times_of_day(raw_column.text_part)
            else super().fit(raw_column)
        )

    def to_series(self, feature_values: np.ndarray) -> "pl.Series":
        """Convert encoded values to a Polars Time series, mapping one period to one day."""
        import polars as pl

        microseconds = pl.Series(
            np.rint(feature_values * (MICROSECONDS_PER_DAY / self.period)) % MICROSECONDS_PER_DAY, nan_to_null=True
        )
        return (microseconds.cast(pl.Int64) * 1000).cast(pl.Time)

    def describe_values(self, known_values: np.ndarray) -> dict[str, Any]:
        return {"period": self.period} | super().describe_values(known_values)

    def is_valid(self) -> bool:
        return 0 < self.period < math.inf and self._has_valid_format()

    @classmethod
    def _find_invalid_text(cls, raw_text: RawColumn) -> np.ndarray:
        return raw_text.get_parser(TimeOfDayParser).invalid_mask

    def _has_times_of_day(self, raw_text: RawColumn) -> bool:
        """Return whether the period is 24 and at least one cell of `raw_text` parses as a time of day."""
        return self.period == HOURS_PER_DAY and not np.isnan(raw_text.get_parser(TimeOfDayParser).values).all()

    def _parse_text(self, raw_text: RawColumn) -> np.ndarray:
        if not self._has_times_of_day(raw_text):
            return super()._parse_text(raw_text)
        parser = raw_text.get_parser(TimeOfDayParser)
        raw_text.reject_cells(parser.invalid_mask, "is not a time of day.")
        return parser.values

    def _convert_typed(self, raw_column: RawColumn) -> np.ndarray | None:
        if self.period == HOURS_PER_DAY and raw_column.cell_type in (CellType.TIME, CellType.DURATION):
            return raw_column.float_values * (HOURS_PER_DAY if raw_column.cell_type is CellType.DURATION else 1)
        return super()._convert_typed(raw_column)
