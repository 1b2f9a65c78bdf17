import numpy as np
import oracle
import pytest

from nearkin._search.metrics.distance import Distance
from nearkin._search.neighborhoods import concatenate_neighborhoods
from nearkin._search.radius import iter_radius_neighbors
from nearkin._search.searcher import create_searcher


@pytest.mark.parametrize("skip_self", [False, True])
@pytest.mark.parametrize(("metric", "level_count"), [("euclidean", 40), ("manhattan", 3), ("dtw", 40)])
def test_unsorted_radius_neighbors_are_in_row_order(metric, level_count, skip_self, algorithm):
    """Integer rows lie exactly on the radius, a low `level_count` gives duplicates, and some radii are infinite."""
    rng = np.random.default_rng(level_count)
    rows = rng.integers(level_count, size=(700, 3)).astype(float)
    distance_matrix = oracle.compute_distances(rows[:500], rows, metric)
    radius = np.where(rng.random(500) < 0.02, np.inf, rng.integers(level_count // 4 + 2, size=500))
    searcher = create_searcher(rows, Distance.from_metric(metric, 3), algorithm=algorithm)
    batches = iter_radius_neighbors(searcher, rows[:500], radius, sort_by_distance=False, skip_self=skip_self)
    actual = concatenate_neighborhoods(batches, with_distances=True, n_jobs=None)
    expected = (distance_matrix <= radius[:, None]) & ~(skip_self & np.eye(500, 700, dtype=bool))
    np.testing.assert_array_equal(actual.counts, expected.sum(axis=1))
    np.testing.assert_array_equal(actual.indices, np.nonzero(expected)[1])
    np.testing.assert_allclose(actual.distances, distance_matrix[expected], rtol=1e-14)
