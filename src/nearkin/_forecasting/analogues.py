"""Finding and weighting the analogues of a window: the most similar past windows, none of which overlap."""

from dataclasses import dataclass

import numpy as np

from nearkin._forecasting.correction import CorrectionModel
from nearkin._forecasting.pool import Pool
from nearkin._forecasting.windows import WindowBuilder, Windows
from nearkin._runtime.jit import kernel
from nearkin._search.metrics.distance import Distance
from nearkin._search.searcher import create_searcher
from nearkin._serialization import FloatArray, IntArray

ANALOGUE_COUNTS = (25, 100)
CANDIDATE_COUNT = 160  # nearest windows, from which the overlapping ones are removed
DESCRIPTOR_WEIGHT = 0.7  # in the distance, beside 1 for each coordinate of the shape
PRIOR_ANALOGUE_COUNT = 20  # With this many analogues, their mean surprise is halved: the rest is likely noise.
HUBER_THRESHOLD_FACTOR = 2.0  # One step of reweighting needs a wider threshold than the converged estimator.


class AnalogueSearch:
    """The search among the windows of `pool` whose continuations are complete, for one candidate window length."""

    def __init__(self, pool: Pool, correction: CorrectionModel, builder: WindowBuilder, length_index: int) -> None:
        self._correction, self._length_index = correction, length_index
        # Neither the windows nor the continuations of two analogues may overlap.
        self._spacing = max(builder.window_lengths[length_index], builder.horizon)
        is_known = ~np.isnan(pool.continuations)
        reaches = (is_known * np.arange(1, is_known.shape[1] + 1)).max(axis=1)
        max_reach = reaches.max(initial=0)  # below the horizon only if every series is shorter than that
        min_reach = max_reach if max_reach == is_known.shape[1] else max(max_reach // 2, 1)
        self._pool_indices, self._windows = np.flatnonzero(reaches >= min_reach), pool.windows
        points = self._embed_windows(pool.windows)[self._pool_indices]
        self._searcher = create_searcher(
            points, Distance.from_metric("euclidean", points.shape[1]), n_jobs=builder.n_jobs
        )

    def find_analogues(self, windows: Windows, count: int) -> IntArray:
        """Return the pool indices (n_windows, count) of the analogues, nearest first, padded with -1."""
        _, indices = self._searcher.find_nearest(self._embed_windows(windows), CANDIDATE_COUNT)
        candidates = np.append(self._pool_indices, -1)[indices]
        return select_disjoint(candidates, self._windows.series_indices, self._windows.origins, self._spacing, count)

    def _embed_windows(self, windows: Windows) -> FloatArray:
        descriptors = DESCRIPTOR_WEIGHT * self._correction.standardize_descriptors(windows)
        return np.hstack([windows.shapes[:, self._length_index], descriptors])


@kernel
def select_disjoint(
    candidates: IntArray, series_indices: IntArray, origins: IntArray, spacing: int, count: int
) -> IntArray:
    """Keep up to `count` of each row of `candidates`, skipping those within `spacing` of a nearer one of its series."""
    selected = np.full((len(candidates), count), -1)
    kept_series, kept_origins = np.empty(count, np.int64), np.empty(count, np.int64)
    for query in range(len(candidates)):
        kept_count = 0
        for candidate in candidates[query]:
            if candidate < 0 or kept_count == count:
                break
            series, origin, overlaps = series_indices[candidate], origins[candidate], False
            for kept in range(kept_count):
                overlaps |= (kept_series[kept] == series) & (abs(kept_origins[kept] - origin) < spacing)
            if not overlaps:
                selected[query, kept_count] = candidate
                kept_series[kept_count], kept_origins[kept_count] = series, origin
                kept_count += 1
    return selected


@dataclass(frozen=True)
class Vote:
    """The analogues' vote on each window's surprise: how far it will end above its own extrapolation, in scales."""

    weights: FloatArray  # (n_windows, n_analogues, horizon); they sum to 1, or to 0 where no analogue reaches the step
    surprises: FloatArray  # the same shape: each analogue's own; 0 where unknown
    reliabilities: FloatArray  # (n_windows, horizon), from 0 without analogues towards 1 with many

    @property
    def estimates(self) -> FloatArray:
        return self.reliabilities * np.einsum("wah,wah->wh", self.weights, self.surprises)


def compute_surprises(pool: Pool, corrections: FloatArray) -> FloatArray:
    """Return how far each window of `pool` ended above its corrected baseline, in scales, as (n_pool + 1, horizon).

    It is NaN where unknown, and in the extra last row, which the padding index -1 selects.
    """
    return np.pad(pool.residuals - corrections, ((0, 1), (0, 0)), constant_values=np.nan)


def compute_vote(analogues: IntArray, pool_surprises: FloatArray, huber_thresholds: FloatArray) -> Vote:
    """Weight `analogues` by rank, and less where their surprise is extreme, as in one step of Huber's estimator."""
    surprises, count = pool_surprises[analogues], analogues.shape[1]
    is_known = ~np.isnan(surprises)
    surprises[~is_known] = 0
    weights = is_known * np.linspace(1, 0, count, endpoint=False, dtype=surprises.dtype)[:, None]
    totals = weights.sum(axis=1)
    weights /= np.maximum(np.abs(surprises), HUBER_THRESHOLD_FACTOR * huber_thresholds[:, None, None])
    weights /= np.maximum(weights.sum(axis=1, keepdims=True), 1e-30)
    return Vote(weights, surprises, totals / (totals + PRIOR_ANALOGUE_COUNT / 2))
