"""Radius search, as a k-nearest search within the radius whose k grows until no query's results are full."""

from collections.abc import Iterator

import numpy as np

from nearkin._search.cpu.point_space import sample_quasirandom_indices
from nearkin._search.neighborhoods import Neighborhoods, compress_results
from nearkin._search.protocol import NeighborSearch

_RESULTS_PER_BATCH = 1 << 21
_SAMPLE_SIZE = 24
_K_GROWTH_FACTOR = 6


def iter_radius_neighbors(
    searcher: NeighborSearch,
    queries: np.ndarray,
    radius: np.ndarray,
    *,
    sort_by_distance: bool = True,
    skip_self: bool = False,
    n_jobs: int | None = None,
) -> Iterator[Neighborhoods]:
    """Yield, in batches, all stored rows within `radius`, of shape (n_queries,), of each query.

    The batches are not in query order. A query's neighbors are sorted by (distance, index) if `sort_by_distance`, and
    otherwise by index, which is faster. With `skip_self`, query i excludes row i.
    """
    find_neighbors = searcher.find_nearest if sort_by_distance else searcher.find_any_within

    def iter_batches(query_indices: np.ndarray, k: int) -> Iterator[Neighborhoods]:
        k = min(k, len(searcher.rows) + 1)
        batch_size, retry_batches = 1 + _RESULTS_PER_BATCH // k, []
        for start in range(0, len(query_indices), batch_size):
            batch = query_indices[start : start + batch_size]
            distances, indices = find_neighbors(queries.take(batch, axis=0), k, radius=radius[batch])
            if (is_full := indices[:, -1] >= 0).any():
                retry_batches.append(batch[is_full])
            result_rows = np.flatnonzero(~is_full)
            yield compress_results(
                batch,
                distances,
                indices,
                result_rows,
                sort_by_index=not sort_by_distance,
                skip_self=skip_self,
                n_jobs=n_jobs,
            )
        if retry_batches:
            yield from iter_batches(np.concatenate(retry_batches), k * _K_GROWTH_FACTOR)

    k = max(64, 4096 // max(1, len(queries)))
    if len(queries) > 20 * _SAMPLE_SIZE:  # Search a sample first, to choose a k that suffices for most queries.
        counts = [
            batch.counts
            for batch in iter_batches(sample_quasirandom_indices(len(queries), _SAMPLE_SIZE).astype(np.int64), 512)
        ]
        k = 8 + int(1.5 * np.sort(np.concatenate(counts))[-2])
    return iter_batches(np.arange(len(queries)), k)
