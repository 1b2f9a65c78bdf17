"""`Pool`: past windows with what followed them. They train the correction, and are the analogues and backtest cases."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from nearkin._forecasting.windows import WindowBuilder, Windows
from nearkin._runtime.cached_property import cached_property
from nearkin._serialization import BoolArray, FloatArray, IntArray

# The pool is a sample, so that the time for each series does not grow with the number of series.
MIN_POOL_SIZE, MAX_POOL_SIZE, POOL_SIZE_PER_SERIES = 3000, 24_000, 100
MAX_POOL_HISTORY_VALUES = 3_000_000
MAX_POOL_FUTURE_VALUES = 1_500_000
MAX_RESIDUAL = 100  # in scales; only a history that was constant gives more
MIN_HUBER_THRESHOLD = 0.2  # in scales


@dataclass(frozen=True)
class Pool:
    """Windows and their continuations, up to a cutoff."""

    windows: Windows
    continuations: FloatArray  # (n, horizon); NaN where missing or after the cutoff

    @classmethod
    def sample(cls, builder: WindowBuilder, series_count: int, rng: np.random.Generator) -> Self:
        """Sample windows of `builder.panel`, recent ones more often, for forecasting `series_count` series."""
        panel, horizon = builder.panel, builder.horizon
        counts = panel.lengths
        series_indices = np.repeat(np.arange(len(panel)), counts)
        ages = np.arange(len(series_indices)) - np.repeat(np.cumsum(counts) - counts, counts)
        origins = panel.first_periods[series_indices] + ages
        candidates = np.flatnonzero(~np.isnan(panel.values[panel.starts[series_indices] + ages]))
        # In the table's first cycles no season is known yet, so those windows' errors resemble no later ones.
        warmup_end = origins.min() + min(2 * min(builder.season_lengths, default=0), np.ptp(origins) // 3)
        candidates = candidates[origins[candidates] >= min(warmup_end, origins[candidates].max())]
        history_length = min(builder.history_length, float(ages.mean()) + 1)
        size = min(
            np.clip(POOL_SIZE_PER_SERIES * series_count, MIN_POOL_SIZE, MAX_POOL_SIZE),
            int(MAX_POOL_HISTORY_VALUES / history_length) + 1,
            MAX_POOL_FUTURE_VALUES // horizon,
        )
        if len(candidates) > size:
            keys = rng.random(len(candidates)) * (origins.max() - origins[candidates] + 4 * horizon)
            candidates = candidates[np.sort(np.argpartition(keys, size)[:size])]
        series_indices, origins = series_indices[candidates], origins[candidates]
        return cls(
            builder.build_windows(series_indices, origins), panel.get_values(series_indices, origins + 1, horizon)
        )

    def __len__(self) -> int:
        return len(self.windows)

    def take(self, selection: IntArray | BoolArray) -> Self:
        return type(self)(self.windows.take(selection), self.continuations[selection])

    def truncate(self, cutoff: int) -> Self:
        """Return the pool as it was known at the period `cutoff`."""
        pool = self.take(self.windows.origins < cutoff)
        periods = pool.windows.origins[:, None] + 1 + np.arange(self.continuations.shape[1])
        return type(self)(pool.windows, np.where(periods <= cutoff, pool.continuations, np.nan))

    @cached_property
    def residuals(self) -> FloatArray:
        """The errors (n, horizon) of the windows' baselines, in their scales; NaN where unknown."""
        scales = self.windows.scales[:, None]
        residuals = (self.continuations - self.windows.baselines) / np.where(scales > 0, scales, np.nan)
        return residuals.clip(-MAX_RESIDUAL, MAX_RESIDUAL).astype(np.float32)


def compute_huber_thresholds(windows: Windows) -> FloatArray:
    """Return the residual (n,), in scales, beyond which each window's error counts linearly rather than squared.

    It is small, so forecasts estimate the median. With many zeros it is large and they estimate the mean, because the
    median of intermittent sales is zero.
    """
    return (MIN_HUBER_THRESHOLD + 30 * windows.zero_shares**2).astype(np.float32)
