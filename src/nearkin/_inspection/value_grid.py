"""A few weighted values that represent the distribution of a feature group."""

from typing import NamedTuple

import numpy as np

from nearkin._schema.column import Column
from nearkin._search.duplicates import compute_row_hashes
from nearkin._serialization import FloatArray, IntArray

MAX_GRID_VALUES = 128  # of a feature group that is not interpolated


class ValueGrid(NamedTuple):
    """A discrete approximation of a feature group's distribution."""

    values: FloatArray  # (n_values, n_columns), distinct
    weights: FloatArray  # (n_values,), summing to 1
    is_interpolated: bool = False  # If so, `values` is ascending, with any NaN last.

    def locate_values(self, values: FloatArray) -> tuple[IntArray, IntArray, FloatArray]:
        """Return the grid indices below and above each of `values`, and the fraction of the way between them.

        The indices are -1 for a value that is neither in the grid nor can be interpolated.
        """
        grid_hashes, hashes = compute_row_hashes(self.values), compute_row_hashes(values)
        order = np.argsort(grid_hashes)
        indices = order[np.minimum(np.searchsorted(grid_hashes[order], hashes), len(order) - 1)]
        positions = np.where(grid_hashes[indices] == hashes, indices, -1.0)
        if self.is_interpolated:
            knots = self.values[~np.isnan(self.values)]
            positions = np.fmax(positions, np.interp(values[:, 0], knots, np.arange(len(knots)), left=-1, right=-1))
        return np.floor(positions).astype(np.int64), np.ceil(positions).astype(np.int64), positions % 1


def build_value_grid(column: Column, values: FloatArray, weights: FloatArray, knot_count: int) -> ValueGrid:
    """Return the grid of a feature group, from its sampled `values` and their `weights`.

    `column` is the group's first. A date is not interpolated if the model uses its calendar parts, such as the weekday.
    """
    if values.shape[1] == 1 and column.is_continuous and not column.calendar_parts:
        is_known = ~np.isnan(values[:, 0])
        known_values = values[is_known, 0]
        if len(knots := np.unique(known_values)) > knot_count:
            # Quantiles cover the dense ranges, and equal steps the tails.
            levels = np.linspace(0, 1, knot_count // 2 + 1)
            steps = (1 - levels) * knots[0] + levels * knots[-1]
            knots = np.union1d(
                np.quantile(known_values, levels, method="nearest"), knots[np.searchsorted(knots[:-1], steps)]
            )
        if len(knots):
            knot_weights = [weights[is_known] @ np.interp(known_values, knots, unit) for unit in np.eye(len(knots))]
            if not is_known.all():
                knots, knot_weights = np.append(knots, np.nan), [*knot_weights, weights[~is_known].sum()]
            return ValueGrid(knots[:, None], np.array(knot_weights), is_interpolated=True)
    hashes = compute_row_hashes(values)
    if len(np.unique(hashes)) > MAX_GRID_VALUES:
        indices = sample_systematically(weights, MAX_GRID_VALUES)
        values, hashes, weights = values[indices], hashes[indices], np.full(MAX_GRID_VALUES, 1 / MAX_GRID_VALUES)
    _, first_indices, inverse = np.unique(hashes, return_index=True, return_inverse=True)
    return ValueGrid(values[first_indices], np.bincount(inverse, weights).astype(np.float64))


def sample_systematically(weights: FloatArray, count: int) -> IntArray:
    """Return the indices at the midpoints of `count` strata that have equal totals of `weights`."""
    return np.searchsorted(np.cumsum(weights), (np.arange(count) + 0.5) / count * weights.sum())
