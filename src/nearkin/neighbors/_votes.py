"""scikit-learn's votes and means for many queries at once, as sums over the rows of a sparse matrix."""

import numpy as np
from scipy.sparse import csr_array

from nearkin._search.neighborhoods import Neighborhoods

NAMED_WEIGHTS = ("uniform", "distance", None)


def compute_weights(neighborhoods: Neighborhoods, weights: str | None) -> np.ndarray:
    """Return each neighbor's weight: 1, or 1 / distance if `weights` is "distance".

    In the second case, if a query has exact matches, they get 1 and its other neighbors 0.
    """
    if weights != "distance":
        return np.ones(len(neighborhoods.indices))
    with np.errstate(divide="ignore", over="ignore"):
        inverse_distances = 1 / neighborhoods.distances
    is_exact = np.isinf(inverse_distances)
    if not is_exact.any():
        return inverse_distances
    has_exact = sum_by_query(neighborhoods, is_exact) > 0
    return np.where(has_exact.repeat(neighborhoods.counts), is_exact, inverse_distances)


def sum_by_query(neighborhoods: Neighborhoods, values: np.ndarray) -> np.ndarray:
    """Return each query's sum of `values`, which has one entry per neighbor; 0 if it has no neighbors."""
    sums, has_neighbors = np.zeros(len(neighborhoods.query_indices)), neighborhoods.counts > 0
    sums[has_neighbors] = np.add.reduceat(values, neighborhoods.offsets[:-1][has_neighbors], dtype=np.float64)
    return sums


def compute_weighted_means(neighborhoods: Neighborhoods, weights: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return the (n_queries, n_outputs) weighted means of the neighbors' `targets`; NaN if there are no neighbors."""
    graph = csr_array(
        (weights, neighborhoods.indices, neighborhoods.offsets), shape=(len(neighborhoods.query_indices), len(targets))
    )
    with np.errstate(invalid="ignore"):
        return graph @ targets / sum_by_query(neighborhoods, weights)[:, None]


def compute_class_votes(
    neighborhoods: Neighborhoods, weights: np.ndarray, labels: np.ndarray, class_count: int
) -> np.ndarray:
    """Return the (n_queries, class_count) total of `weights` by class. `labels` is each stored row's class index."""
    shape = len(neighborhoods.query_indices), class_count
    # `toarray` sums duplicate entries.
    return csr_array((weights, labels[neighborhoods.indices], neighborhoods.offsets), shape=shape).toarray()
