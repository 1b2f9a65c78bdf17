"""`AnalogueGrid`: one series' forecast as a weighted sum of its analogues' adjusted values."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from nearkin._forecasting.analogues import compute_vote
from nearkin._forecasting.model import ForecastModel
from nearkin._serialization import FloatArray, IntArray


@dataclass(frozen=True)
class AnalogueGrid:
    """The analogues of a series, nearest first. Arrays of floats have shape (n_analogues, horizon).

    At each step the weights sum to 1, and the weighted sum of `adjusted_values` is the forecast. A step that no past
    window reaches rests on a last, extra analogue: the series' own final value.
    """

    series_indices: IntArray  # (n_analogues,)
    origins: IntArray  # (n_analogues,): the last period of each analogue's window
    window_starts: IntArray  # (n_analogues,): its first period
    periods: IntArray  # (n_analogues, horizon): the periods of `values`
    values: FloatArray  # what followed the window; NaN where the weight is 0
    adjustments: dict[str, FloatArray]  # "level", "trend", "season" and "scale"
    weights: FloatArray

    @property
    def adjusted_values(self) -> FloatArray:
        return self.values + sum(self.adjustments.values())

    @classmethod
    def from_model(cls, model: ForecastModel, series_index: int) -> Self:
        panel, (cohort, row) = model.series.panel, model.locate_series(series_index)
        selection = slice(row, row + 1)
        vote = compute_vote(cohort.analogues[selection], cohort.pool_surprises, cohort.huber_thresholds[selection])
        is_used = vote.weights[0].any(axis=1)
        query, pool = cohort.queries.take(np.array([row])), cohort.pool.take(cohort.analogues[row, is_used])
        weights, surprises = vote.weights[0, is_used], vote.surprises[0, is_used]
        periods = pool.origins[:, None] + 1 + np.arange(model.horizon)
        values = panel.get_values(pool.series_indices, pool.origins + 1, model.horizon)
        adjusted_values = query.paths + cohort.surprise_strength * query.scales * vote.reliabilities * surprises
        # The lower bound of zero ends a falling trend.
        bound_shifts = cohort.predictions[row] - query.paths - (weights * (adjusted_values - query.paths)).sum(axis=0)

        if (is_unreached := ~weights.any(axis=0)).any():
            final_value = panel.get_values(query.series_indices, query.origins, 1)
            pool = type(pool).concatenate([pool, query])
            pool.levels[-1], pool.trends[-1], pool.seasons[-1] = final_value.item(), 0, 0
            periods = np.vstack([periods, np.full(model.horizon, query.origins)])
            values = np.vstack([values, np.full(model.horizon, final_value.item())])
            weights, adjusted_values = np.vstack([weights, is_unreached]), np.vstack([adjusted_values, query.paths])
        values[weights == 0] = np.nan
        adjustments = {
            "level": np.broadcast_to((query.levels - pool.levels)[:, None], values.shape),
            "trend": query.trends - pool.trends + bound_shifts,
            "season": query.seasons - pool.seasons,
            "scale": (adjusted_values - query.paths) - (values - pool.paths),
        }
        window_starts = np.maximum(pool.origins + 1 - cohort.window_length, panel.first_periods[pool.series_indices])
        return cls(pool.series_indices, pool.origins, window_starts, periods, values, adjustments, weights)
