"""One-to-one assignment of queries to stored rows, by maximum total weight."""

from itertools import pairwise

import numpy as np
from scipy.sparse import coo_array, csr_array
from scipy.sparse.csgraph import connected_components, min_weight_full_bipartite_matching

from nearkin._serialization import FloatArray, IntArray

_BATCH_SIZE = 2000  # Edges per solver call. Its time is quadratic, so it gets a few connected components at a time.


def find_maximum_matching(first: IntArray, second: IntArray, weights: FloatArray) -> IntArray:
    """Return the indices of the edges in a bipartite matching of maximum total weight.

    Edge i joins left node `first[i]` to right node `second[i]`, with `weights[i]` >= 0.
    """
    node_count = max(first.max(), second.max()) + 1
    graph = coo_array((np.ones(len(first)), (first, second + node_count)), (2 * node_count, 2 * node_count))
    components = connected_components(graph, directed=False)[1][first]
    is_contested = np.bincount(components)[components] > 1
    contested = np.flatnonzero(is_contested)
    contested = contested[np.argsort(components[contested], kind="stable")]
    starts = np.searchsorted(components[contested], np.unique(components[contested[::_BATCH_SIZE]]))
    batches = (contested[start:stop] for start, stop in pairwise([*starts, len(contested)]))
    matched_edges = (edges[_solve_matching(first[edges], second[edges], weights[edges])] for edges in batches)
    return np.concatenate([np.flatnonzero(~is_contested), *matched_edges])


def _solve_matching(first: IntArray, second: IntArray, weights: FloatArray) -> IntArray:
    """Solve one batch of `find_maximum_matching` with SciPy, and return the indices of the matched edges."""
    rows, columns = (np.unique(nodes, return_inverse=True)[1] for nodes in (first, second))
    # Each row also gets a dummy column, which means no match. Weights are offset because the solver rejects 0.
    row_indices = np.arange(rows.max() + 1)
    coordinates = np.append(rows, row_indices), np.append(columns, columns.max() + 1 + row_indices)
    graph = csr_array((np.append(weights + 1.001, np.ones(len(row_indices))), coordinates))
    matched_columns = min_weight_full_bipartite_matching(graph, maximize=True)[1]
    return np.flatnonzero(matched_columns[rows] == columns)
