"""Candidate generation (blocking): each query's nearest records by shared terms and by numeric quantiles."""

import numpy as np

from nearkin._search.index import NeighborIndex
from nearkin._serialization import FloatArray, IntArray
from nearkin._unsupervised.linkage.comparisons import RecordComparator

BLOCK_SIZE = 4000  # Stored records per exact search. Longer tables are split, to keep the time linear.


def find_candidates(
    comparator: RecordComparator,
    query_indices: IntArray,
    stored_indices: IntArray,
    candidate_count: int,
    n_jobs: int | None,
) -> IntArray:
    """Return each query's candidates: distinct records of `stored_indices` other than itself, padded with -1.

    The shape is (n_queries, candidate_count). It is twice as wide if most fields are numeric, which adds a search on
    their quantiles.
    """
    candidates = comparator.row_terms.find_neighbors(query_indices, stored_indices, candidate_count, n_jobs)
    numeric_columns = [
        np.nan_to_num(quantiles[field.codes], nan=0.5)
        for field, quantiles in zip(comparator.fields, comparator.quantiles, strict=True)
        if quantiles is not None
    ]
    if 2 * len(numeric_columns) <= len(comparator.fields):
        return candidates
    candidates = np.hstack(
        [
            candidates,
            _search_blocks(np.column_stack(numeric_columns), query_indices, stored_indices, candidate_count, n_jobs),
        ]
    )
    candidates.sort(axis=1)
    candidates[:, 1:][candidates[:, 1:] == candidates[:, :-1]] = -1
    candidates[candidates == query_indices[:, None]] = -1
    return candidates


def _search_blocks(
    points: FloatArray, query_indices: IntArray, stored_indices: IntArray, candidate_count: int, n_jobs: int | None
) -> IntArray:
    """Return each query's Manhattan nearest neighbors in `points`, searching only one block of `stored_indices`.

    Records are sorted, so a query is assigned to the block whose index range contains it. Both index arrays must be
    ascending. The result has shape (n_queries, candidate_count), padded with -1.
    """
    neighbors = np.full((len(query_indices), candidate_count), -1)
    blocks = np.array_split(stored_indices, -(-len(stored_indices) // BLOCK_SIZE))
    bounds = [0, *np.searchsorted(query_indices, [block[0] for block in blocks[1:]]), len(query_indices)]
    for block, start, stop in zip(blocks, bounds, bounds[1:], strict=False):
        if stop > start:
            index = NeighborIndex(points[block], "manhattan", n_jobs=n_jobs)
            nearest_indices = index.query(points[query_indices[start:stop]], min(candidate_count, len(block)))[1]
            neighbors[start:stop, : nearest_indices.shape[1]] = block[nearest_indices]
    return neighbors
