"""Exact handling of integers above 2**53, such as nanosecond timestamps, which float64 would round.

Distances depend only on differences, so an origin within such a column's range is subtracted from it.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from nearkin._errors import NearkinError

_MAX_EXACT_INTEGER = 2**53


@dataclass
class NumericInput:
    """A user's input as a float matrix, with the rounding errors of its large integers."""

    matrix: np.ndarray
    column_names: list[Any] | None = None
    rounding_errors: np.ndarray | None = None
    """Each original value minus its float, in the shape of `matrix`. None if there is no large integer."""
    is_copy: bool = False
    """Whether `matrix` is known to share no memory with the user's input."""

    def compute_origins(self, *, shared: bool) -> np.ndarray | None:
        """Return the value to subtract from each column, or None if there is no large integer.

        It is the midrange if the column's values have one sign, reach 2**53 and are within a factor of two of each
        other, and otherwise 0. Such floats subtract exactly (Sterbenz lemma). `shared` treats all columns as one.
        """
        if self.rounding_errors is None:
            return None
        axis = None if shared else 0
        low, high = self.matrix.min(axis), self.matrix.max(axis)
        min_magnitude, max_magnitude = np.minimum(abs(low), abs(high)), np.maximum(abs(low), abs(high))
        can_shift = (
            (np.sign(low) == np.sign(high))
            & (max_magnitude >= _MAX_EXACT_INTEGER)
            & (max_magnitude / 2 <= min_magnitude)
        )
        return np.broadcast_to(np.where(can_shift, low / 2 + high / 2, 0.0), self.matrix.shape[1])

    def to_exact_matrix(
        self, input_name: str, origins: np.ndarray | None = None, stored_rows: np.ndarray | None = None
    ) -> np.ndarray:
        """Return the original values minus `origins`, as floats. Raise `NearkinError` if one would still be rounded.

        A query value far outside the range of `stored_rows` may be rounded, as its distances are rounded as much.
        """
        shifted = self.matrix if origins is None else self.matrix - origins
        if self.rounding_errors is None:
            return shifted
        restored = shifted + self.rounding_errors
        is_inexact = (restored - shifted != self.rounding_errors) & np.isfinite(shifted)
        if stored_rows is not None and is_inexact.any():
            is_inexact &= abs(shifted) / 2 < np.maximum(-stored_rows.min(axis=0), stored_rows.max(axis=0))
        if is_inexact.any():
            row, column = np.argwhere(is_inexact)[0].tolist()
            column_label = self.column_names[column] if self.column_names else column
            raise NearkinError(
                f"{input_name} has a whole number of about {self.matrix[row, column]:.3g} in row {row}, column "
                f"{column_label!r}, with more digits than a distance can keep, so "
                "different rows could seem equal. Use a coarser unit, or convert it to float to accept the rounding."
            )
        return restored

    def check_exact_shift(self, input_name: str, origins: np.ndarray) -> None:
        """Raise `NearkinError` if subtracting `origins`, which were computed from other rows, would round a value."""
        shifted = self.matrix - origins
        if (is_inexact := (shifted + origins != self.matrix) | (self.matrix - shifted != origins)).any():
            row, column = np.argwhere(is_inexact)[0].tolist()
            raise NearkinError(
                f"{input_name} has {self.matrix[row, column]:g} in row {row}, column {column}, too far from the stored "
                f"integers of about {origins[column]:.3g} for exact distances. Build the index with a coarser unit."
            )


def find_large_values(matrix: np.ndarray) -> np.ndarray | None:
    """Return a mask of the values of magnitude 2**53 or more; None if there are none, or if any value is not finite."""
    large_mask = abs(matrix) >= _MAX_EXACT_INTEGER
    # The caller rejects non-finite input.
    return large_mask if large_mask.any() and np.isfinite(matrix).all() else None


def compute_rounding_errors(
    original_values: np.ndarray, matrix: np.ndarray, large_mask: np.ndarray
) -> np.ndarray | None:
    """Return `original_values - matrix` exactly where `large_mask` is set, and 0 elsewhere.

    An error too large for a float to hold exactly is NaN. Return None if all those values were already floats.
    """
    large_values = original_values[large_mask].tolist()
    if all(isinstance(value, float | np.floating) for value in large_values):
        return None
    errors = np.zeros(matrix.shape)
    errors[large_mask] = [
        int(value) - int(rounded) for value, rounded in zip(large_values, matrix[large_mask].tolist(), strict=True)
    ]
    errors[abs(errors) >= _MAX_EXACT_INTEGER] = np.nan  # The error itself has been rounded.
    return errors
