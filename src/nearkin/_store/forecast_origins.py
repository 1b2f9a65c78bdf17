"""Rolling forecast origins. With a time column, validation predicts each row from the rows up to an earlier origin."""

import numpy as np

from nearkin._serialization import FloatArray

ORIGIN_COUNT = 5
VALIDATED_ORIGIN_COUNT = 3  # Earlier origins have too little history to represent the fitted model.


def find_forecast_origins(times: FloatArray) -> FloatArray:
    """Return up to ORIGIN_COUNT forecast origins, in ascending order.

    `times` is split into chronological blocks of about equal size. An origin is the last time of a block other than the
    final one.
    """
    distinct_times = np.unique(times)
    block_starts = np.sort(times)[np.arange(1, ORIGIN_COUNT + 1) * len(times) // (ORIGIN_COUNT + 1)]
    last_indices = np.unique(np.maximum(np.searchsorted(distinct_times, block_starts) - 1, 0))
    return distinct_times[last_indices[last_indices < len(distinct_times) - 1]]


def assign_forecast_origins(times: FloatArray, origins: FloatArray) -> FloatArray:
    """Return the latest of `origins` before each of `times`, or NaN if there is none."""
    return np.r_[np.nan, origins][np.searchsorted(origins, times)]
