"""Per-column location and scale statistics of the training rows."""

import numpy as np

from nearkin._runtime.cached_property import cached_property
from nearkin._runtime.jit import kernel
from nearkin._schema.schema import Schema
from nearkin._search.metrics.distance import Distance
from nearkin._search.metrics.sphere import compute_resultant
from nearkin._serialization import BoolArray, FloatArray


class ColumnStatistics:
    """Per-column statistics, each of shape (n_columns,), ignoring NaN.

    `centers` are means and `deviations` are standard deviations. A cyclic column or a location uses its circular or
    spherical mean, and the root mean square arc length from it. A location's deviation is at its latitude column.
    """

    def __init__(self, schema: Schema, features: FloatArray) -> None:
        self.schema, self._features = schema, features
        self.minima, self.maxima, self.centers, self.deviations, self.missing_counts = np.zeros((5, features.shape[1]))
        _compute_moments(features, self.minima, self.maxima, self.centers, self.deviations, self.missing_counts)
        self._ranges = self.maxima - self.minima
        # Each non-missing row's arc length from the center, by index of cyclic or latitude column.
        self._center_distances: dict[int, FloatArray] = {}
        for column_index, column in enumerate(schema.columns):
            if column.period:
                self._fit_cyclic_column(column_index, column.period)
            elif column.is_latitude:
                self._fit_location(column_index)
        for column_index, arc_lengths in self._center_distances.items():
            self.deviations[column_index] = np.sqrt(np.mean(arc_lengths**2))

    def _fit_cyclic_column(self, column_index: int, period: float) -> None:
        """Set a cyclic column's center (the circular mean), its rows' arc lengths from it, and its range."""
        values = self._features[~np.isnan(self._features[:, column_index]), column_index]
        if len(values):
            self.centers[column_index] = np.angle(np.exp(2j * np.pi * values / period).sum()) * period / (2 * np.pi)
            self._center_distances[column_index] = np.abs(
                (values - self.centers[column_index] + period / 2) % period - period / 2
            )
            self._ranges[column_index] = period / 2

    def _fit_location(self, column_index: int) -> None:
        """Set a location's center (the spherical mean), its rows' distances from it in km, and its range.

        `column_index` is the latitude column. The longitude's minimum and maximum are set from unwrapped longitudes.
        """
        column_slice = slice(column_index, column_index + 2)
        locations = self._features[~np.isnan(self._features[:, column_slice]).any(axis=1), column_slice]
        if len(locations):
            equatorial, polar = compute_resultant(*np.radians(locations.T))
            center = np.degrees([np.arctan2(polar, abs(equatorial)), np.angle(equatorial)])
            haversine = Distance.from_metric("haversine", 2)
            arc_lengths = haversine.compute_differences(center, locations)[:, 0] * bool(
                self._ranges[column_slice].any()
            )
            # A location's range is the largest distance from the row that is farthest from the center.
            self._ranges[column_index] = haversine.compute_differences(locations[np.argmax(arc_lengths)], locations)[
                :, 0
            ].max()
            self.centers[column_slice], self._center_distances[column_index] = center, arc_lengths
            longitudes = self.unwrap_longitudes(column_index + 1, locations[:, 1])
            self.minima[column_index + 1], self.maxima[column_index + 1] = longitudes.min(), longitudes.max()

    def unwrap_longitudes(self, column_index: int, longitudes: FloatArray) -> FloatArray:
        """Return `longitudes` shifted to within 180 degrees of their column's center.

        This lets a range of longitudes cross the antimeridian.
        """
        return longitudes - 360 * np.round((longitudes - self.centers[column_index]) / 360)

    @cached_property
    def _quartiles(self) -> FloatArray:
        """The three quartiles of each column, shape (3, n_columns); 0 for a column that is entirely missing."""
        present_values = (values[~np.isnan(values)] for values in self._features.T)
        return np.array(
            [np.percentile(values, [25, 50, 75]) if len(values) else np.zeros(3) for values in present_values]
        ).T

    @cached_property
    def seen_level_masks(self) -> dict[int, BoolArray]:
        """A mask of the level codes that occur, by index of unordered categorical column.

        The last entry of each mask is False, and represents all higher codes.
        """
        masks = {}
        for column_index, column in enumerate(self.schema.columns):
            if column.is_unordered:
                codes = self._features[:, column_index]
                masks[column_index] = np.append(np.bincount(codes[~np.isnan(codes)].astype(np.int64)) > 0, False)
        return masks

    def compute_scales(self, scale: str) -> FloatArray:
        """Return the divisor of each column's differences, shape (n_columns,).

        `scale` is "none" (1), "range", "standard" (standard deviation) or "robust" (interquartile range, or the
        standard deviation where that is 0). Unordered and constant columns get 1.
        """
        if scale == "none":
            return np.ones(len(self.minima))
        scales = self._ranges if scale == "range" else self.deviations
        if scale == "robust":
            interquartile_ranges = self._quartiles[2] - self._quartiles[0]
            for column_index, arc_lengths in self._center_distances.items():
                interquartile_ranges[column_index] = 2 * np.median(arc_lengths)
            scales = np.where(interquartile_ranges > 0, interquartile_ranges, scales)
        is_unordered = [column.is_unordered for column in self.schema.columns]
        return np.where(is_unordered | (scales < np.finfo(np.float64).tiny), 1.0, scales)

    def get_scaling_offsets(self, scale: str) -> FloatArray:
        """Return the value of each column that `scale` maps to 0. Only the cosine distance depends on it."""
        if scale == "robust":
            return self._quartiles[1].copy()
        return {"standard": self.centers, "range": self.minima}.get(scale, np.zeros(len(self.minima)))


@kernel
def _compute_moments(
    features: FloatArray,
    minima: FloatArray,
    maxima: FloatArray,
    means: FloatArray,
    deviations: FloatArray,
    missing_counts: FloatArray,
) -> None:
    """Write each column's statistics, ignoring NaN, into the five zero-initialized (n_columns,) arrays."""
    row_count, column_count = features.shape
    minima[:], maxima[:] = np.inf, -np.inf
    for row in range(row_count):
        for column in range(column_count):
            value = features[row, column]
            minima[column] = value if value < minima[column] else minima[column]
            maxima[column] = value if value > maxima[column] else maxima[column]
            missing_counts[column] += value != value
    # Values are min-max scaled before summing, to avoid overflow and cancellation.
    inverse_ranges = np.empty(column_count)
    for column in range(column_count):
        if missing_counts[column] == row_count:
            minima[column] = maxima[column] = 0.0
        inverse_ranges[column] = 1 / min(max(maxima[column] - minima[column], 1e-300), 1e300)
    for row in range(row_count):
        for column in range(column_count):
            value = (features[row, column] - minima[column]) * inverse_ranges[column]
            means[column] += value if value == value else 0.0
    for column in range(column_count):
        means[column] /= max(row_count - missing_counts[column], 1.0)
    for row in range(row_count):
        for column in range(column_count):
            value = (features[row, column] - minima[column]) * inverse_ranges[column] - means[column]
            deviations[column] += value * value if value == value else 0.0
    for column in range(column_count):
        means[column] = minima[column] + means[column] / inverse_ranges[column]
        deviations[column] = (
            np.sqrt(deviations[column] / max(row_count - missing_counts[column], 1.0)) / inverse_ranges[column]
        )
