"""Detection of outlying locations, such as the (0, 0) of a failed geocoding."""

import numpy as np

from nearkin._search.metrics.distance import Distance
from nearkin._serialization import BoolArray, FloatArray

_BULK_QUANTILE, _REMOTE_FACTOR = 0.9, 10


def find_remote_locations(locations: FloatArray) -> BoolArray:
    """Return a mask of the `locations` whose distance from the median is over 10 times the 90th percentile of it.

    `locations` has shape (n_rows, 2): latitude and longitude in degrees. Rows with NaN are not marked.
    """
    is_known = ~np.isnan(locations).any(axis=1)
    is_typical = is_known & locations.any(axis=1)  # Exclude (0, 0), which may be arbitrarily frequent.
    if not is_typical.any():
        return np.zeros(len(locations), np.bool_)
    median = np.quantile(locations[is_typical], 0.5, axis=0, method="lower")
    distances_km = Distance.from_metric("haversine", 2).compute_differences(median, locations)[:, 0]
    radius = np.quantile(distances_km[is_typical], _BULK_QUANTILE)
    return is_known & (distances_km > _REMOTE_FACTOR * radius) & (radius > 0)
