"""Bounding boxes of shards, which give lower bounds on the distance from a query to a shard's rows."""

from typing import NamedTuple, Self

import numpy as np

from nearkin._search.metrics.distance import Distance
from nearkin._search.metrics.exact_distance import TermType
from nearkin._serialization import FloatArray

_ROUNDING_MARGIN = 1 - 1e-6  # covers rounding errors and the tie tolerance by a wide margin


class BoundingBox(NamedTuple):
    """An axis-aligned bounding box. Both arrays have shape (n_dimensions,)."""

    minima: FloatArray
    maxima: FloatArray

    @classmethod
    def from_points(cls, points: np.ndarray, distance: Distance) -> Self:
        """Return the box of `points`, shape (n_rows, n_dimensions).

        A dimension with missing values is extended to include its center in `distance.centers`.
        """
        minima, maxima = (ufunc.reduce(points).astype(np.float64) for ufunc in (np.fmin, np.fmax))
        # A missing value is at least as far from a query as its column's center. A location needs both coordinates.
        has_missing = np.isnan(points.min(axis=0))
        has_missing[:-1] |= has_missing[1:] & (distance.terms[:-1] == TermType.LATITUDE)
        centers = np.where(has_missing, distance.centers, np.nan)
        return cls(np.fmin(minima, centers), np.fmax(maxima, centers))

    def compute_lower_bounds(self, queries: np.ndarray, distance: Distance) -> FloatArray:
        """Return a lower bound on each query's distance to any point in the box, shape (n_queries,).

        Cyclic dimensions and longitudes contribute 0. The bound is 0 for any distance other than Minkowski.
        """
        lower_bounds = np.zeros(len(queries))
        if distance.name != "minkowski":
            return lower_bounds
        is_bounded = ~np.isin(distance.terms, (TermType.CYCLE, TermType.LONGITUDE))
        is_outside = ((queries < self.minima) | (queries > self.maxima)) & is_bounded
        if len(outside_indices := np.flatnonzero(is_outside.any(axis=1))):
            outside_queries = queries[outside_indices]
            nearest_points = np.where(
                is_outside[outside_indices], np.clip(outside_queries, self.minima, self.maxima), outside_queries
            )
            differences = distance.compute_differences(outside_queries, nearest_points) * is_outside[outside_indices]
            differences[:, :-1][np.isnan(outside_queries[:, 1:]) & (distance.terms[:-1] == TermType.LATITUDE)] = 0
            max_differences = np.clip(differences.max(axis=1), 1e-300, 1e300)
            lower_bounds[outside_indices] = (
                _ROUNDING_MARGIN
                * max_differences
                * np.linalg.norm(differences / max_differences[:, None], distance.p, axis=1)
            )
        return lower_bounds
