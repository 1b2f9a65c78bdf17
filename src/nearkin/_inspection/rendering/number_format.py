"""The number format that all the parts of one explanation share, on a screen and in a workbook."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from nearkin._serialization import FloatArray


@dataclass(frozen=True)
class NumberFormat:
    """A format for values of the target, or for votes and probabilities, and for their differences."""

    decimal_count: int | None  # None for four significant digits
    is_probability: bool = False  # Values are then percentages, and differences are percentage points.

    @classmethod
    def from_values(cls, values: FloatArray) -> Self:
        """Return the format that shows five significant digits of the largest magnitude in `values`.

        If that is below 1e-4 or at least 1e12, each number has four significant digits instead.
        """
        largest = float(np.abs(values).max(initial=0)) or 1.0
        return cls(max(0, 4 - math.floor(math.log10(largest))) if 1e-4 <= largest < 1e12 else None)

    def format_value(self, value: float) -> str:
        """Format a target, a prediction or a probability."""
        return f"{value:z.1%}" if self.is_probability else self._format_number(value, sign="")

    def format_difference(self, difference: float, sign: str = "+") -> str:
        """Format an adjustment. `sign` is the sign option of a format specification; zero has no sign."""
        text = f"{100 * difference:{sign}z.1f} pts" if self.is_probability else self._format_number(difference, sign)
        return text.removeprefix("+") if self.is_zero(difference) else text

    def format_change(self, new_value: float, old_value: float) -> str:
        """Format the difference of two predictions, as "-136 (-0.03%)" or "+3.1 points"."""
        change = new_value - old_value
        if self.is_probability:
            return self.format_difference(change).replace("pts", "points")
        has_percentage = old_value > 0 and not self.is_zero(change)
        return self.format_difference(change) + (
            f" ({format_percentage(change / old_value)})" if has_percentage else ""
        )

    def is_zero(self, difference: float) -> bool:
        """Return whether `difference` is displayed as zero."""
        return self.format_value(difference) == self.format_value(0)

    def _format_number(self, value: float, sign: str) -> str:
        return format(value, f"{sign}z.4g" if self.decimal_count is None else f"{sign}z,.{self.decimal_count}f")


PROBABILITY_FORMAT = NumberFormat(decimal_count=3, is_probability=True)


def format_weight(weight: float) -> str:
    """Format a neighbor's weight as a percentage. A positive weight is never shown as 0."""
    return "<0.1%" if 0 < weight < 0.0005 else f"{weight:z.1%}"


def format_percentage(fraction: float) -> str:
    """Format a nonzero `fraction` as a signed percentage with one decimal, or as many as show its first digit."""
    return f"{fraction:+,.{max(1, -math.floor(math.log10(abs(100 * fraction))))}%}"
