"""Backtests from rolling origins, which choose the settings and measure the error.

Every case is forecast by a correction and from analogues that know nothing after its origin, in any series.
"""

import itertools
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from nearkin._forecasting.analogues import ANALOGUE_COUNTS, AnalogueSearch, compute_surprises, compute_vote
from nearkin._forecasting.correction import CorrectionModel
from nearkin._forecasting.pool import MAX_RESIDUAL, Pool, compute_huber_thresholds
from nearkin._forecasting.spreads import SpreadModel
from nearkin._forecasting.windows import WindowBuilder
from nearkin._runtime.parallel import map_in_threads
from nearkin._serialization import FloatArray, IntArray, State, read_state_array

FOLD_COUNT = 3  # The correction is refitted this many times as the origin rolls forward.
MIN_COMPLETE_CASES = 2000  # The backtest reaches back for this many cases with a whole continuation,
MIN_SPAN = 2  # and for at least this many horizons.
MIN_HISTORY_SHARE = 0.5  # of its series that a case must know
MAX_CASE_COUNT, MAX_CASE_VALUES = 3000, 30_000
CHANGE_PENALTY = 0.01  # the share of the loss that a setting must remove to differ from its default


class Settings(NamedTuple):
    """The settings that the backtest chooses."""

    length_index: int  # into `WindowBuilder.window_lengths`
    analogue_count: int
    correction_strength: float  # the share of the pooled model's correction that is applied
    surprise_strength: float  # the share of the analogues' mean surprise that is applied
    naive_share: float = 0.0  # how far the forecast moves to the seasonal naive one, as a timetable's should


DEFAULT_SETTINGS = Settings(1, ANALOGUE_COUNTS[-1], 0.5, 0.75)
LENGTH_INDICES, CORRECTION_STRENGTHS, SURPRISE_STRENGTHS = (0, 1, 2), (0.2, 0.5, 1.0), (0.35, 0.75, 1.0)
NAIVE_SHARES = (0.0, 0.3, 0.6, 0.9)


@dataclass(frozen=True)
class BacktestErrors:
    """The backtest's mean absolute errors beside the seasonal naive forecast's. Arrays have shape (horizon,)."""

    case_counts: IntArray
    errors: FloatArray  # NaN without a case
    naive_errors: FloatArray
    gain_z_score: float  # the mean gain over the naive forecast, in standard errors

    def to_state(self) -> State:
        return {
            "case_counts": self.case_counts,
            "errors": self.errors,
            "naive_errors": self.naive_errors,
            "gain_z_score": self.gain_z_score,
        }

    @classmethod
    def from_state(cls, state: State, horizon: int) -> Self:
        errors, naive_errors = (
            read_state_array(state, key, (horizon,), allow_nan=True) for key in ("errors", "naive_errors")
        )
        case_counts = read_state_array(state, "case_counts", (horizon,), np.int64)
        return cls(case_counts, errors, naive_errors, float(state["gain_z_score"]))


class Backtest(NamedTuple):
    """The chosen settings, and the cases' results under them."""

    settings: Settings
    errors: BacktestErrors
    scores: FloatArray  # (n_cases, horizon): absolute errors over spreads; NaN where unknown
    origins: IntArray  # (n_cases,)
    independent_counts: FloatArray  # (horizon,): the cases that do not overlap, up to each step


class _FoldResult(NamedTuple):
    cases: Pool
    spreads: FloatArray
    deviations: dict[Settings, FloatArray]  # each forecast minus its baseline, in scales


def run_backtest(pool: Pool, builder: WindowBuilder, rng: np.random.Generator) -> Backtest:
    """Forecast a sample of the recent windows of `pool` under all the candidate settings, and choose the best."""
    origins, horizon = pool.windows.origins, builder.horizon
    # Early windows have so little history that their errors say little about the final forecast's.
    panel, series_indices = builder.panel, pool.windows.series_indices
    is_case = origins + 1 - panel.first_periods[series_indices] >= MIN_HISTORY_SHARE * panel.lengths[series_indices]
    is_case &= ~np.isnan(pool.continuations).all(axis=1)
    first_cutoff = _choose_first_cutoff(origins[is_case] if is_case.any() else origins, horizon)
    indices = np.flatnonzero(is_case & (origins >= first_cutoff))
    cutoffs = np.unique(np.linspace(first_cutoff, origins.max(), FOLD_COUNT, endpoint=False).astype(np.int64))
    indices = np.sort(rng.permutation(indices)[: min(MAX_CASE_COUNT, max(MAX_CASE_VALUES // horizon, 200))])
    folds = np.searchsorted(cutoffs, origins[indices], side="right") - 1
    results = [
        _forecast_fold(pool.truncate(cutoff), pool.take(indices[folds == fold]), builder)
        for fold, cutoff in enumerate(cutoffs.tolist())
    ]

    cases = pool.take(indices[np.argsort(folds, kind="stable")])
    windows, thresholds = cases.windows, compute_huber_thresholds(cases.windows)[:, None]

    naive_deviations = (windows.naive_forecasts - windows.baselines) / np.maximum(windows.scales, 1e-300)[:, None]
    naive_deviations = naive_deviations.clip(-MAX_RESIDUAL, MAX_RESIDUAL)

    def get_deviations(settings: Settings) -> FloatArray:
        deviations = np.concatenate([result.deviations[settings._replace(naive_share=0.0)] for result in results])
        return deviations + settings.naive_share * (naive_deviations - deviations)

    def compute_loss(settings: Settings) -> tuple[float, int]:
        change_count = sum(value != default for value, default in zip(settings, DEFAULT_SETTINGS, strict=True))
        loss = np.nansum(
            np.hypot(cases.residuals - get_deviations(settings), thresholds) - thresholds, dtype=np.float64
        )
        return loss * (1 + CHANGE_PENALTY * change_count), change_count

    settings = min(results[0].deviations, key=compute_loss)
    if builder.season_lengths:
        settings = min((settings._replace(naive_share=share) for share in NAIVE_SHARES), key=compute_loss)
    forecasts = windows.baselines + get_deviations(settings) * windows.scales[:, None]
    errors = np.abs(np.maximum(forecasts, windows.lower_bounds[:, None]) - cases.continuations)
    spreads = np.concatenate([result.spreads for result in results])
    scores = np.divide(errors, spreads, out=np.full(errors.shape, np.nan), where=spreads > 0).clip(max=MAX_RESIDUAL)
    independent_counts = [
        len(np.unique(_assign_blocks(cases, step + 1)[~np.isnan(scores[:, step])])) for step in range(horizon)
    ]
    return Backtest(
        settings, _summarize_errors(cases, errors), scores, windows.origins, np.array(independent_counts, np.float64)
    )


def _choose_first_cutoff(origins: IntArray, horizon: int) -> int:
    complete_origins = np.sort(origins[origins <= origins.max() - horizon])[-MIN_COMPLETE_CASES:]
    cutoff = complete_origins.min(initial=origins.max() - MIN_SPAN * horizon)
    return int(max(cutoff, origins.min()))


def _forecast_fold(known: Pool, cases: Pool, builder: WindowBuilder) -> _FoldResult:
    """Forecast `cases` from the `known` windows, under every candidate setting."""
    correction = CorrectionModel.fit(known, builder.n_jobs)
    known_corrections, corrections = (correction.predict_corrections(pool.windows).totals for pool in (known, cases))
    thresholds = compute_huber_thresholds(cases.windows)
    surprises = {strength: compute_surprises(known, strength * known_corrections) for strength in CORRECTION_STRENGTHS}
    analogues = [
        AnalogueSearch(known, correction, builder, index).find_analogues(cases.windows, ANALOGUE_COUNTS[-1])
        for index in LENGTH_INDICES
    ]

    def forecast_cases(candidate: tuple[int, int, float]) -> dict[Settings, FloatArray]:
        length_index, count, strength = candidate
        estimates = compute_vote(analogues[length_index][:, :count], surprises[strength], thresholds).estimates
        estimates *= cases.windows.surprise_factors
        return {Settings(*candidate, share): strength * corrections + share * estimates for share in SURPRISE_STRENGTHS}

    candidates = list(itertools.product(LENGTH_INDICES, ANALOGUE_COUNTS, CORRECTION_STRENGTHS))
    parts = map_in_threads(forecast_cases, candidates, builder.n_jobs)
    deviations = {settings: values for part in parts for settings, values in part.items()}
    return _FoldResult(cases, SpreadModel.fit(known, correction).predict_spreads(cases.windows), deviations)


def _assign_blocks(cases: Pool, span: int) -> IntArray:
    """Return a number for each case, shared by those of one series whose origins are in the same `span` periods."""
    windows = cases.windows
    return ((windows.origins - windows.origins.min(initial=0)) // span) * (
        windows.series_indices.max(initial=0) + 1
    ) + windows.series_indices


def _summarize_errors(cases: Pool, errors: FloatArray) -> BacktestErrors:
    naive_errors = np.abs(cases.windows.naive_forecasts - cases.continuations)
    counts = (~np.isnan(errors)).sum(axis=0)
    _, blocks = np.unique(_assign_blocks(cases, errors.shape[1]), return_inverse=True)
    # Each block's gain is relative, so that a few large series do not decide.
    totals, naive_totals = (np.bincount(blocks, np.nansum(values, axis=1)) for values in (errors, naive_errors))
    gains = (naive_totals - totals) / (naive_totals + totals + 1e-300)
    z_score = gains.mean() * np.sqrt(len(gains)) / (gains.std(ddof=1) + 1e-12) if len(gains) > 1 else 0.0
    means = (np.nansum(values, axis=0) / np.where(counts, counts, np.nan) for values in (errors, naive_errors))
    return BacktestErrors(counts, next(means), next(means), float(z_score))
