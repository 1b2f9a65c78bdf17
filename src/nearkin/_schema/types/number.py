"""The number column type."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from nearkin._schema.column import Column
from nearkin._schema.types.boolean import Boolean
from nearkin._table.parsing.times import DurationParser, get_units_per_day
from nearkin._table.table import RawColumn
from nearkin._table.values import CellType


@dataclass(frozen=True)
class Number(Column):
    """A numeric column, with the number format seen at fit, which is used to parse text in later tables."""

    unit: str = ""  # Unit suffix seen at fit, and so accepted later.
    symbol: str = ""  # Currency, % or else the unit seen at fit. Later tables may use no other, unless this is empty.
    # These resolve ambiguous text in later tables, such as a single 66.000 or 40%.
    decimal: str = "."
    magnitude: float = 0.0  # Mean absolute value at fit, to one significant digit; 0 if unknown.
    percent_scale: str = "unseen"  # "fraction" if 40% is encoded as 0.4, "points" if as 40, or "unseen".

    @classmethod
    def find_invalid_cells(cls, raw_column: RawColumn) -> np.ndarray:
        """Return a mask of the cells that are not numbers; all true if the column has zero-padded codes, like 01067."""
        from nearkin._table.parsing.numbers import NumberParser

        if raw_column.text_part is not None and raw_column.text_part.get_parser(NumberParser).has_zero_padded_codes():
            return np.ones(len(raw_column.source), dtype=bool)
        return super().find_invalid_cells(raw_column)

    @classmethod
    def may_be_category_notation(cls, raw_column: RawColumn) -> bool:
        from nearkin._table.parsing.numbers import NumberParser

        return raw_column.text_part is not None and bool(raw_column.text_part.get_parser(NumberParser).unit)

    def fit(self, raw_column: RawColumn) -> tuple[Self, np.ndarray]:
        """Infer the unit, symbol, decimal mark, percent scale and magnitude, and return the column and its values."""
        column, parsed = self, None
        if (text_part := raw_column.text_part) is not None:
            from nearkin._table.parsing.numbers import NumberParser

            parser = text_part.get_parser(NumberParser)
            # Typed cells give the magnitude, which helps to infer the decimal mark of the text cells.
            magnitude = max(
                (_estimate_magnitude(part.float_values) for part in raw_column.parts if not part.is_text), default=0.0
            )
            parsed, decimal = parser.parse_values("", magnitude)
            percent_scale = "fraction" if parser.has_percentages else self.percent_scale
            column = replace(
                self,
                unit=parser.unit,
                symbol=parser.symbol or parser.unit,
                decimal=decimal,
                percent_scale=percent_scale,
            )
        values = column._merge_parts(raw_column, parsed)
        return replace(column, magnitude=_estimate_magnitude(values)), values

    def to_state(self) -> dict[str, Any]:
        return super().to_state() | {
            "unit": self.unit,
            "symbol": self.symbol,
            "decimal": self.decimal,
            "size": self.magnitude,
            "percent": self.percent_scale,
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        return replace(
            super().from_state(state),
            unit=state.get("unit", ""),
            symbol=state.get("symbol", ""),
            decimal=state.get("decimal", "."),
            magnitude=state.get("size", 0.0),
            percent_scale=state.get("percent", "points"),
        )

    def is_valid(self) -> bool:
        return super().is_valid() and self._has_valid_format()

    def _has_valid_format(self) -> bool:
        """Return whether the number format fields have valid types and ranges."""
        return (
            isinstance(self.unit, str)
            and isinstance(self.symbol, str)
            and self.decimal in (".", ",")
            and 0 <= self.magnitude < math.inf
            and self.percent_scale in ("unseen", "fraction", "points")
        )

    @classmethod
    def _find_invalid_text(cls, raw_text: RawColumn) -> np.ndarray:
        from nearkin._table.parsing.numbers import NumberParser

        return raw_text.get_parser(NumberParser).invalid_mask

    def _parse_text(self, raw_text: RawColumn) -> np.ndarray:
        """Parse text cells with the number format from fit.

        A column of booleans is accepted as 0 and 1, and one of durations if `unit` is a time unit. Raises NearkinError
        if the column had percentages at fit and these values appear to lack their % sign.
        """
        from nearkin._table.parsing.numbers import NumberParser

        parser = NumberParser(raw_text, self.unit)
        if parser.invalid_mask.any():
            if not Boolean.find_invalid_cells(raw_text).any():
                return Boolean(self.name).encode(raw_text)[1]
            if (units_per_day := get_units_per_day(self.unit)) and not raw_text.get_parser(
                DurationParser
            ).invalid_mask.any():
                return raw_text.get_parser(DurationParser).values * units_per_day
        values = parser.parse_values(
            self.decimal, self.magnitude, self.symbol, percent_as_fraction=self.percent_scale != "points"
        )[0]
        # The two scales of a percentage differ by a factor of 100, so the magnitude at fit distinguishes them.
        if parser.has_percentages:
            if self.percent_scale == "unseen" and raw_text.get_or_decide(
                "points", lambda: self.magnitude > max(1, 10 * _estimate_magnitude(values))
            ):
                return parser.parse_values(self.decimal, self.magnitude, self.symbol, percent_as_fraction=False)[0]
        elif self.percent_scale == "fraction" and _estimate_magnitude(values) > max(1, 20 * self.magnitude):
            problem = "has no % sign, but the column held percentages at fit. Write 40% or 0.4, not 40."
            raise raw_text.build_error(np.abs(values) > 1, problem)
        return values

    def _convert_typed(self, raw_column: RawColumn) -> np.ndarray | None:
        if raw_column.cell_type is CellType.DURATION:
            units_per_day = get_units_per_day(self.unit) if self.unit else 1.0
            return None if units_per_day is None else raw_column.float_values * units_per_day
        # `read_table` parsed a number such as 20240315 as a date, so convert it back.
        if raw_column.cell_type is CellType.DATE and 1e6 <= self.magnitude <= 1e8:
            texts, codes = raw_column.factorized
            return np.array([_parse_float(text.replace("-", "")) for text in texts], dtype=np.float64)[codes]
        return raw_column.float_values if raw_column.cell_type in (CellType.NUMBER, CellType.BOOLEAN) else None

    def _validate_values(self, raw_column: RawColumn, values: np.ndarray) -> np.ndarray:
        for marker in raw_column.missing_values:
            if (missing_value := _parse_float(marker)) is not None:
                values = np.where(values == missing_value, np.nan, values)
        if (is_infinite := np.isinf(values)).any():
            raw_column.reject_cells(is_infinite, "is infinity, which has no distance.")
            return np.where(is_infinite, np.nan, values)
        return values


def _estimate_magnitude(values: np.ndarray) -> float:
    """Return the mean absolute value, ignoring NaN, rounded to one significant digit; 0 if there are no values."""
    magnitudes = np.abs(values)
    with np.errstate(over="ignore"):
        total, count = magnitudes.sum(), len(magnitudes)
        if np.isnan(total):
            total, count = np.nansum(magnitudes), int(np.count_nonzero(magnitudes == magnitudes))
    return float(f"{min(total / max(count, 1), 1e300):.1g}")


def _parse_float(text: str) -> float | None:
    """Parse `text` with a dot or comma as the decimal mark, or return None if it is not a number."""
    try:
        return float(text.replace(",", "."))
    except ValueError:
        return None
