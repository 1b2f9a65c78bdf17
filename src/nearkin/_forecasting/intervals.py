"""Conformal calibration of forecast intervals, for each step of the horizon."""

from dataclasses import replace

import numpy as np

from nearkin._core.uncertainty.calibration import NonconformityScores
from nearkin._forecasting.backtest import Backtest

OLDEST_CASE_WEIGHT = 0.125  # relative to the latest case's, because the size of errors drifts
# A short series has few backtest cases, and none at its last steps. So each step's scores are joined by the quantiles
# of a heavy-tailed prior, with the weight of this many independent cases.
PRIOR_CASE_COUNT = 4
PRIOR_MEDIAN = 0.85  # of the absolute error over the spread
PRIOR_TAIL_INDEX = 5
PRIOR_SIZE = 200


def calibrate_steps(backtest: Backtest) -> list[NonconformityScores]:
    """Return each step's weighted scores. Overlapping cases are dependent, so together they weigh less."""
    # A Burr distribution has power-law tails like Student's t, and closed-form quantiles.
    survivals = (np.arange(PRIOR_SIZE) + 0.5) / PRIOR_SIZE
    prior = ((survivals ** (-1.5 / PRIOR_TAIL_INDEX) - 1) / (2 ** (1.5 / PRIOR_TAIL_INDEX) - 1)) ** (1 / 1.5)
    is_known, mean_count = ~np.isnan(backtest.scores), backtest.independent_counts.mean()
    median = np.median(backtest.scores[is_known]) if is_known.any() else PRIOR_MEDIAN
    prior *= np.average([PRIOR_MEDIAN, median], weights=[PRIOR_CASE_COUNT, mean_count])

    def calibrate_step(step: int) -> NonconformityScores:
        origins = backtest.origins[is_known[:, step]]
        ages = np.sort(origins)[-1:] - origins
        weights = OLDEST_CASE_WEIGHT ** (ages / ages.max(initial=1))
        weights *= backtest.independent_counts[step] / (weights.sum() or 1)
        scores = NonconformityScores.from_unsorted(
            np.append(backtest.scores[is_known[:, step], step], prior),
            np.append(weights, np.full(PRIOR_SIZE, PRIOR_CASE_COUNT / PRIOR_SIZE)),
        )
        return replace(scores, max_margin=0.0)  # Cases have less history than the forecast, which is margin enough.

    return list(map(calibrate_step, range(backtest.scores.shape[1])))
