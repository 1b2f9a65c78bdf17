"""The `ColumnStatistics` of a sharded table, computed from per-shard aggregates."""

from collections.abc import Callable
from itertools import zip_longest
from typing import Any

import numpy as np
from dask.delayed import Delayed

from nearkin._runtime.cached_property import cached_property
from nearkin._schema.schema import Schema
from nearkin._search.metrics.distance import Distance
from nearkin._search.metrics.sphere import compute_resultant
from nearkin._serialization import BoolArray, FloatArray, IntArray
from nearkin._store.column_statistics import ColumnStatistics
from nearkin._store.records import StoredRows
from nearkin.distributed import _tasks as tasks

# Maps a shard's features to one value for each row in which it is not missing.
ValueExtractor = Callable[[FloatArray], FloatArray]
_QUARTILES = np.array([0.25, 0.5, 0.75])
_SIGN_BIT = np.uint64(1 << 63)


class PooledColumnStatistics(ColumnStatistics):
    """Column statistics pooled over shards.

    Minima, maxima and quartiles are exact. Means and deviations are summed in a different order than on one machine, so
    their last digits may differ.
    """

    def __init__(self, schema: Schema, shard_rows: list[Delayed]) -> None:
        self.schema, self._shard_rows = schema, shard_rows
        counts, shard_minima, shard_maxima, shard_means, shard_deviations, shard_missing_counts, shard_level_masks = (
            zip(*self._map_shards(_compute_shard_statistics, schema), strict=True)
        )
        present_counts = np.array(counts)[:, None] - shard_missing_counts
        self.missing_counts, self._present_counts = np.sum(shard_missing_counts, axis=0), present_counts.sum(axis=0)
        self.minima = np.where(self._present_counts, np.where(present_counts, shard_minima, np.inf).min(axis=0), 0)
        self.maxima = np.where(self._present_counts, np.where(present_counts, shard_maxima, -np.inf).max(axis=0), 0)
        self._ranges = self.maxima - self.minima
        # Values are min-max scaled before summing, to avoid overflow and cancellation.
        scales, fractions = np.clip(self._ranges, 1e-300, 1e300), present_counts / np.maximum(self._present_counts, 1)
        offsets = np.where(present_counts, shard_means - self.minima, 0) / scales
        mean = (fractions * offsets).sum(axis=0)
        self.centers = self.minima + mean * scales
        self.deviations = scales * np.sqrt(
            (fractions * ((shard_deviations / scales) ** 2 + (offsets - mean) ** 2)).sum(axis=0)
        )
        self.seen_level_masks = {
            column_index: _merge_level_masks([masks[column_index] for masks in shard_level_masks])
            for column_index in shard_level_masks[0]
        }
        self._circular_columns: dict[int, tuple[_ArcLengthExtractor, int]] = {}
        for column_index, column in enumerate(schema.columns):
            if column.period or column.is_latitude:
                self._fit_circular_column(column_index, column.period)

    def __getstate__(self) -> dict[str, Any]:
        """Return the state without the shard tasks, so that a copy or a pickle has only the statistics."""
        detached = object.__new__(type(self))
        vars(detached).update(vars(self))
        detached._shard_rows = []
        return vars(detached)

    def _map_shards(self, function: Callable[..., Any], *arguments: Any) -> list[Any]:
        """Compute `function(rows, *arguments)` on each shard's worker, and return the results."""
        return tasks.compute_tasks([tasks.create_shard_task(function, rows, *arguments) for rows in self._shard_rows])

    def _fit_circular_column(self, column_index: int, period: float) -> None:
        """Set the center, deviation and range of a cyclic column or, if `period` is 0, of a location.

        For a location, `column_index` is the latitude column, and the longitude's minimum and maximum are set too.
        """
        column_slice = slice(column_index, column_index + (1 if period else 2))
        count, equatorial, polar = np.sum(self._map_shards(_compute_shard_resultant, column_slice, period), axis=0)
        if not count:
            return
        longitude, latitude = np.angle(equatorial), np.arctan2(polar.real, abs(equatorial))
        self.centers[column_slice] = longitude * period / (2 * np.pi) if period else np.degrees([latitude, longitude])
        center_extractor = _ArcLengthExtractor(
            column_slice, period, self.centers[column_slice].copy(), bool(period or self._ranges[column_slice].any())
        )
        square_sums, max_lengths, farthest_values = zip(
            *self._map_shards(_summarize_arc_lengths, center_extractor), strict=True
        )
        self.deviations[column_index], self._circular_columns[column_index] = (
            np.sqrt(sum(square_sums) / count.real),
            (center_extractor, int(count.real)),
        )
        self._ranges[column_index] = period / 2
        if not period:
            farthest_extractor = _ArcLengthExtractor(
                column_slice, period, farthest_values[int(np.argmax(max_lengths))], True
            )
            self._ranges[column_index] = max(
                summary[1] for summary in self._map_shards(_summarize_arc_lengths, farthest_extractor)
            )
            longitude_ranges = np.concatenate(self._map_shards(_compute_longitude_range, self, column_slice))
            self.minima[column_index + 1], self.maxima[column_index + 1] = (
                longitude_ranges.min(),
                longitude_ranges.max(),
            )

    @cached_property
    def _center_distances(self) -> dict[int, FloatArray]:
        """The median arc length from the center, shape (1,), by index of cyclic or latitude column.

        The base class stores every row's arc length, but `compute_scales` reads only their median.
        """
        extractors, counts = ([pair[side] for pair in self._circular_columns.values()] for side in (0, 1))
        return (
            dict(
                zip(self._circular_columns, self._compute_quartiles(extractors, np.array(counts))[:, 1:2], strict=True)
            )
            if extractors
            else {}
        )

    @cached_property
    def _quartiles(self) -> FloatArray:
        return self._compute_quartiles(
            [_ColumnExtractor(column_index) for column_index in range(len(self.minima))], self._present_counts
        ).T

    def _compute_quartiles(self, extractors: list[Any], counts: np.ndarray) -> FloatArray:
        """Return the exact quartiles of each extractor's values over all the shards, shape (n_extractors, 3).

        `counts` has the number of values of each extractor. The order statistics on both sides of a quartile are found
        by radix selection, with one pass over the shards for each of the 8 bytes.
        """
        fractional_ranks = np.maximum(counts[:, None] - 1, 0) * _QUARTILES
        ranks = np.hstack([np.floor(fractional_ranks), np.ceil(fractional_ranks)])
        keys = np.zeros(ranks.shape, np.uint64)
        for shift in range(56, -1, -8):
            count_task = tasks.create_tree_reduction(
                sum,
                [
                    tasks.create_shard_task(_count_below_keys, rows, extractors, keys, shift)
                    for rows in self._shard_rows
                ],
            )
            byte = np.count_nonzero(tasks.compute_tasks([count_task])[0] <= ranks[:, :, None], axis=2) - 1
            keys = keys | byte.astype(np.uint64) << np.uint64(shift)
        values = np.where(counts[:, None], np.where(keys & _SIGN_BIT, keys ^ _SIGN_BIT, ~keys).view(np.float64), 0)
        pairs = zip(values[:, :3].ravel(), values[:, 3:].ravel(), (fractional_ranks % 1).ravel(), strict=True)
        return np.array([np.quantile([low, high], fraction) for low, high, fraction in pairs]).reshape(-1, 3)


class _ColumnExtractor:
    """A picklable `ValueExtractor` of one column's non-missing values."""

    def __init__(self, column_index: int) -> None:
        self.column_index = column_index

    def __call__(self, features: FloatArray) -> FloatArray:
        return features[~np.isnan(features[:, self.column_index]), self.column_index]


class _ArcLengthExtractor:
    """A picklable `ValueExtractor` of arc lengths from `origin`, for a cyclic column or (`period` 0) a location.

    A location's lengths are in km, and are exactly 0 unless `has_variation`.
    """

    def __init__(self, column_slice: slice, period: float, origin: FloatArray, has_variation: bool) -> None:
        self.column_slice, self.period, self.origin, self.has_variation = column_slice, period, origin, has_variation

    def __call__(self, features: FloatArray) -> FloatArray:
        values = _select_present_values(features, self.column_slice)
        if self.period:
            return np.abs((values[:, 0] - self.origin + self.period / 2) % self.period - self.period / 2)
        return Distance.from_metric("haversine", 2).compute_differences(self.origin, values)[:, 0] * self.has_variation


def _select_present_values(features: FloatArray, column_slice: slice) -> FloatArray:
    """Return the columns `column_slice` of `features`, for the rows in which none of them is missing."""
    return features[~np.isnan(features[:, column_slice]).any(axis=1), column_slice]


def _compute_shard_statistics(rows: StoredRows, schema: Schema) -> tuple[Any, ...]:
    """Return a shard's row count, minima, maxima, centers, deviations, missing counts and seen level masks."""
    statistics = ColumnStatistics(schema, rows.features)
    return (
        len(rows),
        statistics.minima,
        statistics.maxima,
        statistics.centers,
        statistics.deviations,
        statistics.missing_counts,
        statistics.seen_level_masks,
    )


def _merge_level_masks(level_masks: list[BoolArray]) -> BoolArray:
    """Return the elementwise OR of `level_masks`, padding shorter masks with False."""
    return np.array([any(is_seen) for is_seen in zip_longest(*level_masks)])


def _compute_shard_resultant(rows: StoredRows, column_slice: slice, period: float) -> tuple[int, complex, float]:
    """Return the count of non-missing values, and the sum of their unit vectors on a circle or (`period` 0) a sphere.

    The sum is given as its equatorial component, a complex number, and its polar component.
    """
    values = _select_present_values(rows.features, column_slice)
    latitudes, longitudes = (0 * values[:, 0], 2 * np.pi * values[:, 0] / period) if period else np.radians(values.T)
    return len(values), *compute_resultant(latitudes, longitudes)


def _summarize_arc_lengths(rows: StoredRows, extractor: _ArcLengthExtractor) -> tuple[float, float, FloatArray]:
    """Return a shard's sum of squared arc lengths, its maximum arc length (-1 if none), and the value that has it."""
    lengths = extractor(rows.features)
    if not len(lengths):
        return 0.0, -1.0, extractor.origin
    return (
        (lengths**2).sum(),
        lengths.max(),
        _select_present_values(rows.features, extractor.column_slice)[lengths.argmax()],
    )


def _compute_longitude_range(rows: StoredRows, statistics: ColumnStatistics, column_slice: slice) -> FloatArray:
    """Return a shard's minimum and maximum unwrapped longitude, or an empty array if it has no locations."""
    longitudes = statistics.unwrap_longitudes(
        column_slice.start + 1, _select_present_values(rows.features, column_slice)[:, 1]
    )
    return np.array([longitudes.min(), longitudes.max()]) if len(longitudes) else longitudes


def _count_below_keys(rows: StoredRows, extractors: list[ValueExtractor], keys: np.ndarray, shift: int) -> IntArray:
    """Count a shard's values below each of `keys`, for all 256 values of the key's byte at bit offset `shift`.

    `keys`, shape (n_extractors, n_keys), are order-preserving uint64 encodings of floats. The result has shape
    (n_extractors, n_keys, 256).
    """
    thresholds = keys[:, :, None] | np.arange(256, dtype=np.uint64) << np.uint64(shift)
    counts = np.empty(thresholds.shape, np.int64)
    for index, extractor in enumerate(extractors):
        bits = (extractor(rows.features) + 0.0).view(np.uint64)
        counts[index] = np.searchsorted(np.sort(np.where(bits & _SIGN_BIT, ~bits, bits | _SIGN_BIT)), thresholds[index])
    return counts
