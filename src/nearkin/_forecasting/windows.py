"""`Windows`: what is known about a series at an origin. It is computed from the periods up to the origin alone."""

from dataclasses import dataclass, fields
from typing import Self

import numpy as np

from nearkin._forecasting.extrapolator import Extrapolator
from nearkin._forecasting.features import (
    compute_descriptors,
    compute_level_features,
    compute_path_features,
    compute_shapes,
)
from nearkin._forecasting.panel import Panel
from nearkin._forecasting.peers import build_peer_index
from nearkin._forecasting.seasonality import decompose_histories
from nearkin._runtime.cached_property import cached_property
from nearkin._runtime.parallel import map_in_threads
from nearkin._serialization import BoolArray, FloatArray, IntArray

MIN_HISTORY_LENGTH = 200  # A window reads this many periods, or HISTORY_CYCLES of the longest season if that is more.
HISTORY_CYCLES = 6
CHUNK_VALUES = 40_000  # history values processed together, so that their temporaries stay in the CPU cache


@dataclass(frozen=True)
class Windows:
    """Series at origins. Every array has a row for each window; features are in units of its `scales`."""

    series_indices: IntArray
    origins: IntArray  # the last period that each window knows
    levels: FloatArray
    scales: FloatArray  # the size of a typical error, which makes different series comparable
    baselines: FloatArray  # (n, horizon): the smoothers' forecast
    seasons: FloatArray  # (n, horizon): the seasonal part of `baselines`
    seasonal_factors: FloatArray  # (n, horizon): the effect on `baselines` of a unit change in the level
    spreads: FloatArray  # (n, horizon): the mean absolute error of `baselines` that the history suggests
    naive_forecasts: FloatArray  # (n, horizon): the last known value of the same phase of the season
    zero_shares: FloatArray  # the share of zeros in the history
    known_counts: IntArray  # the periods of the history that have a value
    lower_bounds: FloatArray  # 0 if the history has no negative value; else -inf
    level_features: FloatArray  # (n, n_features): other estimates of the level and the slope
    path_features: FloatArray  # (n, horizon, n_features): other estimates of the path, as differences from `baselines`
    descriptors: FloatArray  # (n, n_descriptors): the kind of series, such as its noise and length
    shapes: FloatArray  # (n, n_window_lengths, n_blocks): the last periods, seasonally adjusted, around the level

    def __len__(self) -> int:
        return len(self.origins)

    @property
    def surprise_factors(self) -> FloatArray:
        """The share (n, horizon) of its analogues' surprise that applies to a window: less in its low season."""
        return np.minimum(self.seasonal_factors, 1)

    def take(self, selection: IntArray | BoolArray | slice) -> Self:
        return type(self)(*(getattr(self, field.name)[selection] for field in fields(self)))

    @classmethod
    def concatenate(cls, parts: list[Self]) -> Self:
        return cls(*(np.concatenate([getattr(part, field.name) for part in parts]) for field in fields(cls)))


@dataclass(frozen=True)
class WindowBuilder:
    """Computes the `Windows` of a panel."""

    panel: Panel
    season_lengths: tuple[int, ...]  # ascending
    horizon: int
    n_jobs: int | None

    @property
    def history_length(self) -> int:
        return max(MIN_HISTORY_LENGTH, HISTORY_CYCLES * max(self.season_lengths, default=1))

    @property
    def window_lengths(self) -> tuple[int, int, int]:
        """The candidate lengths of the periods that are compared."""
        length = min(max(self.horizon, min(self.season_lengths, default=1), 4), self.history_length // 2)
        return length // 2, length, 2 * length

    @cached_property
    def _peer_index(self) -> Panel:
        return build_peer_index(self.panel, self.season_lengths)

    def build_windows(self, series_indices: IntArray, origins: IntArray) -> Windows:
        """Return the windows of `series_indices` at `origins`, where each must have a known value."""
        lengths = np.minimum(origins + 1 - self.panel.first_periods[series_indices], self.history_length)
        order = np.argsort(lengths, kind="stable")  # Histories of similar length need little padding.
        chunk_numbers = np.cumsum(np.maximum(lengths[order], 4 * self.horizon)) // CHUNK_VALUES
        distinct_origins, origin_indices = np.unique(origins, return_inverse=True)
        priors = self._estimate_priors(distinct_origins)

        def build_chunk(indices: IntArray) -> Windows:
            length = int(lengths[indices].max())
            histories = self.panel.get_values(series_indices[indices], origins[indices] + 1 - length, length)
            chunk_priors = [prior[origin_indices[indices]] for prior in priors]
            extrapolator = Extrapolator(histories, self.season_lengths, chunk_priors, self.horizon)
            return self._describe_windows(series_indices[indices], origins[indices], extrapolator)

        chunks = np.split(order, np.flatnonzero(np.diff(chunk_numbers)) + 1)
        return Windows.concatenate(map_in_threads(build_chunk, chunks, self.n_jobs)).take(np.argsort(order))

    def _estimate_priors(self, origins: IntArray) -> list[FloatArray]:
        """Return, for each season, the multiplicative effects (n_origins, season_length) of the peer index."""

        def estimate_chunk(chunk: IntArray) -> list[FloatArray]:
            length = self.history_length
            histories = self._peer_index.get_values(np.zeros_like(chunk), chunk + 1 - length, length)
            priors = [np.zeros((len(chunk), season_length)) for season_length in self.season_lengths]
            if np.isnan(histories).all():
                return priors
            profiles = decompose_histories(histories, self.season_lengths, priors, is_multiplicative=True).profiles
            return [profile.effects for profile in profiles]

        chunks = np.array_split(origins, min(len(origins), len(origins) * self.history_length // CHUNK_VALUES + 1))
        return list(map(np.concatenate, zip(*map_in_threads(estimate_chunk, chunks, self.n_jobs), strict=True)))

    def _describe_windows(self, series_indices: IntArray, origins: IntArray, extrapolator: Extrapolator) -> Windows:
        units = extrapolator.units
        return Windows(
            series_indices=series_indices,
            origins=origins,
            levels=extrapolator.smoothing.levels * units,
            scales=extrapolator.scales * units,
            baselines=(extrapolator.trends + extrapolator.seasons.effects) * units[:, None],
            seasons=extrapolator.seasons.effects * units[:, None],
            seasonal_factors=extrapolator.seasonal_factors,
            spreads=extrapolator.estimate_spreads() * units[:, None],
            naive_forecasts=extrapolator.naive_forecasts * units[:, None],
            zero_shares=extrapolator.zero_shares,
            known_counts=extrapolator.known_counts,
            lower_bounds=np.where(extrapolator.is_non_negative, 0, -np.inf),
            level_features=compute_level_features(extrapolator, self.history_length),
            path_features=compute_path_features(extrapolator),
            descriptors=compute_descriptors(extrapolator),
            shapes=np.stack([compute_shapes(extrapolator, length) for length in self.window_lengths], axis=1),
        )
