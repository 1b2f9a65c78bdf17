"""Fitting a `ForecastModel`.

A window's own extrapolation is its level, trend and season (`windows.py`), corrected by a model of all the series
(`correction.py`). What followed a past window differed from that by a surprise. A forecast is the query's extrapolation
plus the weighted surprises of its analogues (`analogues.py`), which equals their weighted, adjusted continuations.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import numpy as np

from nearkin._core.settings import resolve_seed
from nearkin._errors import Message, NearkinError, format_option, prepare_stored_note
from nearkin._forecasting.analogues import AnalogueSearch, compute_surprises, compute_vote
from nearkin._forecasting.backtest import run_backtest
from nearkin._forecasting.cohort import Cohort, Extrapolations
from nearkin._forecasting.correction import CorrectionModel
from nearkin._forecasting.intervals import calibrate_steps
from nearkin._forecasting.model import ForecastModel
from nearkin._forecasting.pool import Pool, compute_huber_thresholds
from nearkin._forecasting.reading import read_series
from nearkin._forecasting.series_table import SeriesTable
from nearkin._forecasting.spreads import SpreadModel
from nearkin._forecasting.time_grid import DAY, MAX_SEASON_LENGTH
from nearkin._forecasting.windows import WindowBuilder
from nearkin._runtime.blas_threads import limit_blas_threads
from nearkin._runtime.parallel import map_in_threads, resolve_thread_count
from nearkin._serialization import FloatArray, IntArray
from nearkin._table.table import Table

MAX_HORIZON = 5000
MAX_FORECAST_COUNT = 50_000_000  # series x horizon
MAX_COHORT_COUNT = 4
BATCH_VALUES = 20_000  # series x horizon in one task, which bounds the memory of the analogues' weights
_LAST_DAY = 2_932_896  # 9999-12-31, in days since 1970


@dataclass(frozen=True)
class ForecastSettings:
    """The user's parameters, not yet validated. `NearkinForecaster` documents them."""

    horizon: Any = None
    time: Any = None
    series: Any = None
    season_length: Any = None
    random_state: Any = 0
    n_jobs: int | None = None


def fit_forecaster(table: Table, y: Any, settings: ForecastSettings) -> ForecastModel:
    """Forecast the series in `table`, whose values are `y`. Notes about the data are appended to `table.notes`."""
    resolve_thread_count(settings.n_jobs)
    seed = resolve_seed(settings.random_state)
    horizon = _check_count("horizon", settings.horizon, MAX_HORIZON)
    series, unused_columns = read_series(table, y, settings.time, settings.series)
    panel = series.panel
    _check_forecast_size(series, horizon)
    builder = WindowBuilder(panel, _resolve_season_lengths(series, settings.season_length), horizon, settings.n_jobs)
    cutoffs = _choose_cutoffs(panel.last_periods)
    cohort_indices = np.searchsorted(cutoffs, panel.last_periods, side="right") - 1
    with limit_blas_threads():
        cohorts = [
            _fit_cohort(builder, np.flatnonzero(cohort_indices == index), cutoff, seed)
            for index, cutoff in enumerate(cutoffs)
        ]
    notes = tuple(map(prepare_stored_note, dict.fromkeys(table.notes)))
    key_names = list(series.keys)
    parameters = {
        "horizon": horizon,
        "time": series.time_name,
        "series": key_names[0] if len(key_names) == 1 else key_names or None,
        "season_length": settings.season_length,
        "random_state": settings.random_state,
    }
    return ForecastModel(series, builder.season_lengths, cohorts, parameters, tuple(unused_columns), notes)


def _check_count(parameter: str, value: Any, maximum: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not 1 <= int(value) <= maximum:
        problem = f" must be a number of periods from 1 to {maximum:,}, not {value!r}."
        raise NearkinError(Message(format_option(parameter), problem))
    return int(value)


def _check_forecast_size(series: SeriesTable, horizon: int) -> None:
    panel, grid = series.panel, series.grid
    if len(panel) * horizon > MAX_FORECAST_COUNT:
        raise NearkinError(
            f"{len(panel):,} series with a horizon of {horizon:,} exceed the limit of {MAX_FORECAST_COUNT:,} "
            "forecasts. Split the table, or shorten the horizon.",
            parameter="horizon",
        )
    last_times = grid.to_times(np.arange(len(panel)), panel.last_periods + horizon)
    if grid.unit != "number" and last_times.max() > _LAST_DAY * DAY:
        raise NearkinError("The forecast would end after the year 9999. Shorten the horizon.", parameter="horizon")


def _resolve_season_lengths(series: SeriesTable, season_length: Any) -> tuple[int, ...]:
    """Return the seasons that the user gave or that the dates imply, without those that no series is longer than."""
    if season_length is None:
        lengths: Iterable[int] = series.grid.infer_season_lengths()
    else:
        values = season_length if isinstance(season_length, list | tuple | np.ndarray) else [season_length]
        lengths = {_check_count("season_length", value, MAX_SEASON_LENGTH) for value in values}
    return tuple(sorted(length for length in lengths if 1 < length <= series.panel.lengths.max()))


def _choose_cutoffs(last_periods: IntArray) -> list[int]:
    """Return the cohorts' cutoffs, ascending. Each series uses the last one that is not after its own end.

    They are chosen greedily, to leave the fewest periods between the series' cutoffs and their ends.
    """
    ends, counts = np.unique(last_periods, return_counts=True)
    candidates = {*np.quantile(last_periods, np.linspace(0, 1, 65), method="lower").tolist()}
    cutoffs = [int(ends[0])]

    def compute_cost(candidate: int) -> float:
        extended = np.sort([*cutoffs, candidate])
        return counts @ np.log1p(ends - extended[np.searchsorted(extended, ends, side="right") - 1])

    while len(cutoffs) < MAX_COHORT_COUNT and (remaining := sorted(candidates - {*cutoffs})):
        cutoffs.append(min(remaining, key=compute_cost))
    return sorted(cutoffs)


def _fit_cohort(builder: WindowBuilder, series_indices: IntArray, cutoff: int, seed: int) -> Cohort:
    """Forecast each of `series_indices` from its own last period, learning from no period after `cutoff`."""
    rng = np.random.default_rng(seed)
    past_builder = replace(builder, panel=builder.panel.truncate(cutoff))
    pool = Pool.sample(past_builder, len(series_indices), rng)
    backtest = run_backtest(pool, past_builder, rng)
    settings, correction = backtest.settings, CorrectionModel.fit(pool, builder.n_jobs)
    surprise_strength = round(settings.surprise_strength * (1 - settings.naive_share), 6)
    spread_model = SpreadModel.fit(pool, correction)
    pool_corrections = correction.predict_corrections(pool.windows)
    surprises = compute_surprises(pool, settings.correction_strength * pool_corrections.totals).astype(np.float64)
    batches = np.array_split(
        series_indices, min(len(series_indices), len(series_indices) * builder.horizon // BATCH_VALUES + 1)
    )
    # Many batches run side by side, on a thread each. A single one uses all the threads itself.
    batch_builder = replace(builder, n_jobs=1) if len(batches) >= resolve_thread_count(builder.n_jobs) else builder
    search = AnalogueSearch(pool, correction, batch_builder, settings.length_index)

    def forecast_batch(indices: IntArray) -> tuple[Extrapolations, list[np.ndarray]]:
        windows = batch_builder.build_windows(indices, builder.panel.last_periods[indices])
        corrections = correction.predict_corrections(windows)
        queries = Extrapolations.from_windows(windows, corrections, settings.correction_strength)
        naive_shifts = settings.naive_share * (windows.naive_forecasts - queries.paths)
        queries = replace(queries, seasons=queries.seasons + naive_shifts)
        analogues = search.find_analogues(windows, settings.analogue_count)
        thresholds = compute_huber_thresholds(windows).astype(np.float64)
        estimates = compute_vote(analogues, surprises, thresholds).estimates
        predictions = queries.paths + surprise_strength * queries.scales * estimates
        return queries, [analogues.astype(np.int32), thresholds, predictions, spread_model.predict_spreads(windows)]

    queries, arrays = zip(*map_in_threads(forecast_batch, batches, builder.n_jobs), strict=True)
    analogues, thresholds, predictions, spreads = map(np.concatenate, zip(*arrays, strict=True))
    # Only the windows that some forecast uses are kept. Index -1 stays the padding, in the last row of the surprises.
    is_used = np.bincount(analogues.ravel() + 1, minlength=len(pool) + 1)[1:] > 0
    new_indices, used = np.append(np.cumsum(is_used) - 1, -1).astype(np.int32), np.flatnonzero(is_used)
    lower_bounds: FloatArray = builder.panel.lower_bounds[series_indices, None]
    return Cohort(
        queries=Extrapolations.concatenate(list(queries)),
        pool=Extrapolations.from_windows(pool.windows, pool_corrections, settings.correction_strength).take(used),
        pool_surprises=surprises[np.append(used, -1)],
        analogues=new_indices[analogues],
        huber_thresholds=thresholds,
        predictions=np.maximum(predictions, lower_bounds),
        spreads=spreads,
        calibrations=calibrate_steps(backtest),
        errors=backtest.errors,
        window_length=builder.window_lengths[settings.length_index],
        correction_strength=settings.correction_strength,
        surprise_strength=surprise_strength,
        naive_share=settings.naive_share,
    )
