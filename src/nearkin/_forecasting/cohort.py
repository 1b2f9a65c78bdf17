"""`Cohort`: the finished forecasts of series that end at about the same time, with all that explains them."""

from dataclasses import dataclass, fields
from typing import Self

import numpy as np

from nearkin._core.uncertainty.calibration import NonconformityScores
from nearkin._forecasting.backtest import BacktestErrors
from nearkin._forecasting.correction import Corrections
from nearkin._forecasting.windows import Windows
from nearkin._serialization import FloatArray, IntArray, State, read_state_array, require_valid_entry


@dataclass(frozen=True)
class Extrapolations:
    """Windows' own extrapolations, as level + trend + season. An analogue is adjusted by the differences in these."""

    series_indices: IntArray
    origins: IntArray
    levels: FloatArray
    scales: FloatArray  # (n, horizon): the size of a surprise of 1
    trends: FloatArray  # (n, horizon)
    seasons: FloatArray  # (n, horizon)

    @classmethod
    def from_windows(cls, windows: Windows, corrections: Corrections, strength: float) -> Self:
        """Return the baselines of `windows`, plus `strength` times their `corrections`."""
        factors = strength * windows.scales[:, None]
        trends = windows.baselines - windows.seasons - windows.levels[:, None] + factors * corrections.trends
        seasons = windows.seasons + factors * corrections.seasons
        scales = windows.scales[:, None] * windows.surprise_factors
        return cls(windows.series_indices, windows.origins, windows.levels, scales, trends, seasons)

    @classmethod
    def concatenate(cls, parts: list[Self]) -> Self:
        return cls(*(np.concatenate([getattr(part, field.name) for part in parts]) for field in fields(cls)))

    def take(self, indices: IntArray) -> Self:
        return type(self)(*(getattr(self, field.name)[indices] for field in fields(self)))

    @property
    def paths(self) -> FloatArray:
        return self.levels[..., None] + self.trends + self.seasons

    def to_state(self) -> State:
        return {
            "series_indices": self.series_indices,
            "origins": self.origins,
            "levels": self.levels,
            "scales": self.scales,
            "trends": self.trends,
            "seasons": self.seasons,
        }

    @classmethod
    def from_state(cls, state: State, series_count: int, horizon: int) -> Self:
        indices = read_state_array(state, "series_indices", (None,), np.int64)
        require_valid_entry(((indices >= 0) & (indices < series_count)).all(), "series_indices")
        return cls(
            indices,
            read_state_array(state, "origins", indices.shape, np.int64),
            read_state_array(state, "levels", indices.shape),
            *(read_state_array(state, key, (len(indices), horizon)) for key in ("scales", "trends", "seasons")),
        )


@dataclass(frozen=True)
class Cohort:
    """Forecasts from a pool of windows that knows nothing after the earliest of their origins."""

    queries: Extrapolations  # each series at its last period, by ascending series index
    pool: Extrapolations  # the windows that are analogues
    pool_surprises: FloatArray  # (n_pool + 1, horizon); see `compute_surprises`
    analogues: np.ndarray  # (n_series, analogue_count) int32 indices into `pool`, nearest first; -1 for padding
    huber_thresholds: FloatArray  # (n_series,)
    predictions: FloatArray  # (n_series, horizon)
    spreads: FloatArray  # (n_series, horizon)
    calibrations: list[NonconformityScores]  # of absolute errors over spreads, for each step
    errors: BacktestErrors
    window_length: int
    correction_strength: float
    surprise_strength: float
    naive_share: float

    def to_state(self) -> State:
        return {
            "queries": self.queries.to_state(),
            "pool": self.pool.to_state(),
            "pool_surprises": self.pool_surprises,
            "analogues": self.analogues,
            "huber_thresholds": self.huber_thresholds,
            "predictions": self.predictions,
            "spreads": self.spreads,
            "calibrations": [scores.to_state() for scores in self.calibrations],
            "errors": self.errors.to_state(),
            "window_length": self.window_length,
            "correction_strength": self.correction_strength,
            "surprise_strength": self.surprise_strength,
            "naive_share": self.naive_share,
        }

    @classmethod
    def from_state(cls, state: State, series_count: int, horizon: int) -> Self:
        queries, pool = (Extrapolations.from_state(state[key], series_count, horizon) for key in ("queries", "pool"))
        query_count, pool_size = len(queries.origins), len(pool.origins)
        analogues = read_state_array(state, "analogues", (query_count, None), np.int32)
        require_valid_entry(((analogues >= -1) & (analogues < pool_size)).all(), "analogues")
        calibrations = list(map(NonconformityScores.from_state, state["calibrations"]))
        require_valid_entry(len(calibrations) == horizon and all(calibrations), "calibrations")
        return cls(
            queries=queries,
            pool=pool,
            pool_surprises=read_state_array(state, "pool_surprises", (pool_size + 1, horizon), allow_nan=True),
            analogues=analogues,
            huber_thresholds=read_state_array(state, "huber_thresholds", (query_count,)),
            predictions=read_state_array(state, "predictions", (query_count, horizon)),
            spreads=read_state_array(state, "spreads", (query_count, horizon)),
            calibrations=calibrations,
            errors=BacktestErrors.from_state(state["errors"], horizon),
            window_length=int(state["window_length"]),
            correction_strength=float(state["correction_strength"]),
            surprise_strength=float(state["surprise_strength"]),
            naive_share=float(state["naive_share"]),
        )
