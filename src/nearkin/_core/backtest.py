"""Rolling-origin backtests on the training rows: how far a time trend extrapolates, and how errors grow with time."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from nearkin._serialization import BoolArray, FloatArray, State, read_state_array, require_valid_entry

# upper edges of the horizon bands, as fractions of the time span
HORIZON_FRACTIONS = np.array([1 / 8, 1 / 4, 1 / 2, 1])
PERIOD_COUNT, MIN_PERIODS = 48, 8
MIN_TREND_T_STATISTIC = 2.5  # of the steps between eighths of the series; a random walk seldom reaches it
SLOPE_ERROR_FRACTION = 0.1  # the fraction of an extrapolated change that always counts as error


@dataclass(frozen=True)
class ForecastErrors:
    """The additional RMS error of a forecast as a function of its horizon; 0 if `horizons` is empty."""

    horizons: FloatArray  # (n_horizons,), ascending: time after the last row, in the time column's unit
    errors: FloatArray  # (n_horizons,)
    is_relative: bool  # whether `errors` are fractions of the prediction

    @classmethod
    def create_empty(cls) -> Self:
        """Return an instance that adds no error at any horizon."""
        return cls(np.empty(0), np.empty(0), is_relative=False)

    def interpolate_errors(self, query_horizons: FloatArray, predictions: FloatArray) -> FloatArray:
        """Return the error at each of `query_horizons` by linear interpolation, in the target's unit.

        Beyond the last horizon it grows in proportion to the horizon. `predictions` scales relative errors.
        """
        if not len(self.horizons):
            return np.zeros(len(query_horizons))
        errors = np.interp(query_horizons, self.horizons, self.errors) * np.maximum(
            1, query_horizons / self.horizons[-1]
        )
        return errors * np.abs(predictions) if self.is_relative else errors

    def to_state(self) -> State:
        return {"horizons": self.horizons, "errors": self.errors, "relative": self.is_relative}

    @classmethod
    def from_state(cls, state: State) -> Self:
        horizons = read_state_array(state, "horizons", (None,))
        require_valid_entry((np.diff(horizons) > 0).all(), "horizons")
        return cls(horizons, read_state_array(state, "errors", horizons.shape), bool(state["relative"]))


@dataclass(frozen=True)
class BacktestResult:
    """The time trend to extrapolate, and the forecast errors to expect."""

    slope: float  # change in level per unit of time; 0 unless the trend is steady
    extrapolation_horizon: float  # how long after the last row the slope is applied
    errors: ForecastErrors


@dataclass(frozen=True)
class LevelSeries:
    """A time series of the target's mean level per period, after removing the effect of the other columns."""

    times: FloatArray  # (n_periods,), ascending: each period's weighted mean time
    levels: FloatArray  # (n_periods,)
    is_logarithmic: bool  # whether `levels` are log ratios to the baseline rather than differences

    @classmethod
    def from_observations(
        cls,
        times: FloatArray,
        targets: FloatArray,
        weights: FloatArray,
        baseline_predictions: FloatArray | None,
        is_multiplicative: bool,
    ) -> Self:
        """Aggregate rows into at most `PERIOD_COUNT` periods of equal duration, dropping the empty ones.

        `baseline_predictions` has each row's prediction from the other columns alone; None means 0. A period's level is
        its mean target minus its mean baseline or, if `is_multiplicative`, the log of their ratio.
        """
        periods = np.minimum((times - times.min()) / (np.ptp(times) or 1) * PERIOD_COUNT, PERIOD_COUNT - 1)
        periods = np.unique(periods.astype(np.int64), return_inverse=True)[1]

        def average_by_period(values: FloatArray) -> FloatArray:
            return np.bincount(periods, weights * values) / np.bincount(periods, weights)

        target_means = average_by_period(targets)
        baseline_means = 0.0 if baseline_predictions is None else average_by_period(baseline_predictions)
        levels = (
            np.log(np.maximum(target_means / np.maximum(baseline_means, 1e-300), 1e-3))
            if is_multiplicative
            else target_means - baseline_means
        )
        return cls(average_by_period(times), levels, is_multiplicative)

    def run_backtest(self, allow_extrapolation: bool) -> BacktestResult:
        """Forecast each period from earlier origins, with a constant level and with a linear trend, and compare.

        With `allow_extrapolation`, a steady trend that also wins from the latest origins is extrapolated over the
        leading horizon bands in which it wins. The result has that slope and horizon, and the error by horizon. A
        series of fewer than `MIN_PERIODS` periods gives no slope and no error.
        """
        if len(self.times) < MIN_PERIODS:
            return BacktestResult(slope=0.0, extrapolation_horizon=0.0, errors=ForecastErrors.create_empty())
        origins, periods = np.triu_indices(len(self.times), 1)
        is_tested = origins >= max(2, len(self.times) // 4)
        origins, periods = origins[is_tested], periods[is_tested]
        start_times, levels, slopes = np.array([self._fit_recent_trend(origin) for origin in range(len(self.times))]).T
        lead_times, time_span = self.times[periods] - self.times[origins], np.ptp(self.times)
        constant_errors = self.levels[periods] - levels[origins]
        trend_errors = constant_errors - slopes[origins] * (self.times[periods] - start_times[origins])
        bands = np.searchsorted(HORIZON_FRACTIONS, lead_times / time_span)

        def is_trend_better(mask: BoolArray) -> bool:
            """Return whether the trend's squared error is at most the constant's, over the forecasts in `mask`."""
            return bool(np.sum(trend_errors[mask] ** 2) <= np.sum(constant_errors[mask] ** 2))

        trend_band_count = 0
        if allow_extrapolation and self._has_steady_trend() and is_trend_better(origins >= 0.75 * len(self.times)):
            trend_band_count = int(
                np.cumprod([is_trend_better(bands == band) for band in range(len(HORIZON_FRACTIONS))]).sum()
            )
        slope, extrapolation_horizon = (
            (slopes[-1], time_span * HORIZON_FRACTIONS[trend_band_count - 1]) if trend_band_count else (0.0, 0.0)
        )

        squared_errors = np.where(bands < trend_band_count, trend_errors, constant_errors) ** 2
        # The holdout errors already include the one-step variance.
        one_step_variance = squared_errors[periods == origins + 1].mean()
        period_length = time_span / (len(self.times) - 1)
        horizons = np.r_[0, [lead_times[bands == band].mean() for band in np.unique(bands)]]
        variances = np.r_[
            0, [max(0, squared_errors[bands == band].mean() - one_step_variance) for band in np.unique(bands)]
        ]
        # The series has few long horizons, so a random walk's variance is also extrapolated from the shortest band.
        if not trend_band_count:
            variances = np.maximum(variances, variances[1] * horizons / max(horizons[1] - period_length, period_length))
        # Inflate the errors of long horizons, whose estimates are the least certain.
        errors = np.sqrt(np.maximum.accumulate(variances)) * (1 + horizons / time_span)
        output_horizons = np.unique(np.r_[horizons, extrapolation_horizon, 4 * time_span])
        errors = ForecastErrors(horizons, errors, is_relative=False).interpolate_errors(
            output_horizons, output_horizons
        )
        slope_errors = abs(slope) * (
            SLOPE_ERROR_FRACTION * output_horizons + np.maximum(0, output_horizons - extrapolation_horizon)
        )
        return BacktestResult(
            float(slope),
            float(extrapolation_horizon),
            ForecastErrors(output_horizons, np.hypot(errors, slope_errors), self.is_logarithmic),
        )

    def _fit_recent_trend(self, origin: int) -> tuple[float, float, float]:
        """Return (mean time, mean level, slope) from the periods up to and including the index `origin`.

        The means cover the last eighth of those periods, and the least-squares slope the last half.
        """
        level_window, slope_window = slice(origin - origin // 8, origin + 1), slice(max(0, origin // 2 - 1), origin + 1)
        centered_times = self.times[slope_window] - self.times[slope_window].mean()
        slope = centered_times @ self.levels[slope_window] / (centered_times @ centered_times or 1)
        return self.times[level_window].mean(), self.levels[level_window].mean(), slope

    def _has_steady_trend(self) -> bool:
        """Return whether a t-test finds a nonzero mean step between `MIN_PERIODS` consecutive blocks of levels."""
        steps = np.diff([block.mean() for block in np.array_split(self.levels, MIN_PERIODS)])
        return bool(abs(steps.mean()) > MIN_TREND_T_STATISTIC * steps.std(ddof=1) / np.sqrt(len(steps)))
