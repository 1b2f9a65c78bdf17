"""Merging the results of searches over disjoint blocks of rows."""

from collections.abc import Iterable

import numpy as np


def merge_top_k(block_results: Iterable[tuple[np.ndarray, np.ndarray]], k: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the distances and indices, each (n_queries, k), of the `k` nearest rows over all blocks.

    `block_results` holds each block's (distances, indices) for the same queries, sorted by (distance, index) and padded
    with (inf, -1). The blocks must be in ascending row order, so that a stable sort breaks ties by index.
    """
    distances, indices = (np.concatenate(arrays, axis=1) for arrays in zip(*block_results, strict=True))
    # NaN sorts last, which puts padding after a row whose distance has overflowed to inf.
    order = np.argsort(np.where(indices < 0, np.nan, distances), axis=1, kind="stable")[:, :k]
    return np.take_along_axis(distances, order, axis=1), np.take_along_axis(indices, order, axis=1)
