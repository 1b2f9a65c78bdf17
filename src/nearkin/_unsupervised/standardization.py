"""Standardization of each column type into z-scored axes that can be averaged and correlated."""

from abc import ABC, abstractmethod

import numpy as np

from nearkin._schema.column import Column
from nearkin._search.metrics.sphere import to_unit_vectors
from nearkin._serialization import FloatArray, IntArray

MAX_INDICATORS = 12
_MIN_LEVEL_ROWS = 5
_SKEW_CORRELATION_THRESHOLD = 0.95  # A column is skewed if its correlation with its arcsinh transform is below this.
_MAX_Z_SCORE = 1e6  # Keeps squares finite.


class Standardizer(ABC):
    """Maps one column, or the two of a location, to `dimension_count` axes with zero mean and unit variance.

    Methods take and return only the columns in `span`, shape (n_rows, span length). A constant axis maps to 0.
    """

    is_categorical = False
    output_count = 1  # Number of leading axes that represent the value. Any others serve only as inputs.
    _clip_bounds = -np.inf, np.inf  # Points are clipped to these before scaling.

    def __init__(self, span: range, known_values: FloatArray) -> None:
        self.span = slice(span.start, span.stop)
        points = np.clip(self._to_points(known_values), *self._clip_bounds)
        self._magnitudes = np.maximum(np.abs(points).max(axis=0), 1e-300)
        points = points / self._magnitudes
        self._means, self._scales = points.mean(axis=0), points.std(axis=0)
        self._scales[self._scales < 1e-13] = np.inf
        self.dimension_count, self.has_variance = points.shape[1], bool(np.isfinite(self._scales).any())

    def __call__(self, feature_values: FloatArray, clip: bool = True) -> FloatArray:
        """Return z-scores, shape (n_rows, dimension_count), with NaN if missing. `clip` applies `_clip_bounds`."""
        points = (
            np.clip(self._to_points(feature_values), *self._clip_bounds) if clip else self._to_points(feature_values)
        )
        with np.errstate(over="ignore"):
            points = np.clip(points / self._magnitudes, -1e300, 1e300)
            points = np.clip((points - self._means) / self._scales, -_MAX_Z_SCORE, _MAX_Z_SCORE)
        points[np.isnan(feature_values).any(axis=1)] = np.nan
        return points

    def inverse_transform(self, outputs: FloatArray) -> FloatArray:
        """Map standardized `outputs`, shape (n_rows, output_count), back to encoded column values."""
        output_axes = slice(self.output_count)
        scales = np.where(np.isinf(self._scales[output_axes]), 0, self._scales[output_axes])
        return self._from_points((outputs * scales + self._means[output_axes]) * self._magnitudes[output_axes])

    @abstractmethod
    def _to_points(self, feature_values: FloatArray) -> FloatArray:
        """Map encoded values to unscaled axes, shape (n_rows, dimension_count)."""

    def _from_points(self, points: FloatArray) -> FloatArray:
        """Invert `_to_points`, given its first `output_count` axes."""
        return points


class LinearStandardizer(Standardizer):
    """A standardizer for numbers, dates and ranks. A skewed column gets a second, arcsinh-compressed axis."""

    def __init__(self, span: range, known_values: FloatArray, robust: bool) -> None:
        """Fit to `known_values`.

        With `robust`, use only the compressed axis, clipped so that outliers cannot dominate.
        """
        self._median = float(np.quantile(known_values, 0.5, method="lower"))
        deviations = np.abs(known_values / 2 - self._median / 2)
        self._compression_scale = (
            3 * float(np.quantile(deviations[deviations > 0], 0.5, method="lower")) if deviations.any() else 1
        )
        self._is_compressed = [False, True]
        super().__init__(span, known_values)
        is_skewed = np.prod(self(known_values), axis=1).mean() < _SKEW_CORRELATION_THRESHOLD
        self._is_compressed = [True] if robust else [False, True] if is_skewed else [False]
        if robust:
            low, high = np.quantile(self._to_points(known_values), [0.02, 0.98], method="nearest")
            margin = (high - low) / 4 or np.inf
            self._clip_bounds = low - margin, high + margin
        super().__init__(span, known_values)

    def _to_points(self, feature_values: FloatArray) -> FloatArray:
        with np.errstate(over="ignore"):
            compressed = np.arcsinh(
                np.clip((feature_values / 2 - self._median / 2) / self._compression_scale, -1e300, 1e300)
            )
        return np.hstack([compressed if is_compressed else feature_values for is_compressed in self._is_compressed])

    def _from_points(self, points: FloatArray) -> FloatArray:
        return 2 * (np.sinh(points) * self._compression_scale + self._median / 2) if self._is_compressed[0] else points


class CyclicStandardizer(Standardizer):
    """A standardizer that maps a periodic value to its cosine and sine."""

    output_count = 2

    def __init__(self, span: range, known_values: FloatArray, period: float) -> None:
        self._period = period
        self._start = (known_values.min() + known_values.max() - period) / 2  # Midpoint of the arc with no values.
        super().__init__(span, known_values)

    def _to_points(self, feature_values: FloatArray) -> FloatArray:
        angles = feature_values * (2 * np.pi / self._period)
        return np.hstack([np.cos(angles), np.sin(angles)])

    def _from_points(self, points: FloatArray) -> FloatArray:
        values = np.arctan2(points[:, 1:], points[:, :1]) * (self._period / (2 * np.pi))
        return self._start + (values - self._start) % self._period


class LocationStandardizer(Standardizer):
    """A standardizer that maps latitude and longitude to a 3-D unit vector."""

    output_count = 3

    def __init__(self, span: range, known_values: FloatArray) -> None:
        self._min_longitude = 0 if known_values[:, 1].max() > 180 else -180
        super().__init__(span, known_values)

    def _to_points(self, feature_values: FloatArray) -> FloatArray:
        return to_unit_vectors(*feature_values.T)

    def _from_points(self, points: FloatArray) -> FloatArray:
        x, y, z = points.T
        longitudes = (np.degrees(np.arctan2(y, x)) - self._min_longitude) % 360 + self._min_longitude
        return np.column_stack([np.degrees(np.arctan2(z, np.hypot(x, y))), longitudes])


class OneHotStandardizer(Standardizer):
    """A standardizer with an indicator axis for each of a category's most frequent levels, up to MAX_INDICATORS."""

    is_categorical = True

    def __init__(self, span: range, known_values: FloatArray) -> None:
        self.level_counts: IntArray = np.bincount(known_values[:, 0].astype(np.int64))
        levels = np.argsort(-self.level_counts, kind="stable")[: np.count_nonzero(self.level_counts)]
        frequent_count = max(1, np.count_nonzero(self.level_counts >= _MIN_LEVEL_ROWS))
        # The last level needs no indicator, since the others imply it.
        self._levels = levels[: min(frequent_count, MAX_INDICATORS, max(1, len(levels) - 1))]
        self.output_count = len(self._levels)
        super().__init__(span, known_values)

    def _to_points(self, feature_values: FloatArray) -> FloatArray:
        return (feature_values == self._levels).astype(np.float64)


def fit_standardizer(column: Column, span: range, known_values: FloatArray, robust: bool) -> Standardizer:
    """Fit the standardizer for the type of `column` to `known_values`, shape (n_known, len(span)), which has no NaN.

    `robust` affects only linear columns.
    """
    if column.is_unordered:
        return OneHotStandardizer(span, known_values)
    if column.is_latitude:
        return LocationStandardizer(span, known_values)
    return (
        CyclicStandardizer(span, known_values, column.period)
        if column.period
        else LinearStandardizer(span, known_values, robust)
    )
