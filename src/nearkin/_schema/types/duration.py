"""The duration column type."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from nearkin._schema.column import Column
from nearkin._schema.types.number import Number
from nearkin._table.parsing.times import DurationParser
from nearkin._table.table import RawColumn
from nearkin._table.values import MICROSECONDS_PER_DAY, CellType, format_clock_time

if TYPE_CHECKING:
    import polars as pl


@dataclass(frozen=True)
class Duration(Column):
    """A length of time, encoded as days. Distances and summaries treat it as a number."""

    value_description = "a duration"
    native_cell_types = (CellType.DURATION,)

    @property
    def encoded_unit(self) -> str:
        return "days"

    @classmethod
    def may_be_category_notation(cls, raw_column: RawColumn) -> bool:
        return True

    def to_series(self, feature_values: np.ndarray) -> "pl.Series":
        import polars as pl

        return (
            pl.Series(np.rint(feature_values * MICROSECONDS_PER_DAY), nan_to_null=True)
            .cast(pl.Int64, strict=False)
            .cast(pl.Duration("us"))
        )

    @classmethod
    def _find_invalid_text(cls, raw_text: RawColumn) -> np.ndarray:
        return raw_text.get_parser(DurationParser).invalid_mask

    def _parse_text(self, raw_text: RawColumn) -> np.ndarray:
        parser = raw_text.get_parser(DurationParser)
        raw_text.reject_cells(parser.invalid_mask, "is not a duration, such as 26:30:00 or 1d 2h.")
        return parser.values

    def _convert_typed(self, raw_column: RawColumn) -> np.ndarray | None:
        # Spreadsheets store 1:30 as a time of day.
        if raw_column.cell_type is CellType.TIME:
            return raw_column.float_values / 24
        return raw_column.float_values if raw_column.cell_type in (CellType.DURATION, CellType.NUMBER) else None

    def _validate_values(self, raw_column: RawColumn, values: np.ndarray) -> np.ndarray:
        return Number(self.name)._validate_values(raw_column, values)

    def _decode_value(self, value: float) -> str:
        """Format a duration in days as clock time, or as "N days HH:MM:SS" from 4 days upward."""
        days, seconds = divmod(round(min(abs(value), 1e290) * 86_400, 6), 86_400)
        if value < 0 or days < 4:
            return format_clock_time(value * 86_400)
        return f"{days:.0f} days {format_clock_time(seconds)}".removesuffix(" 00:00:00")
