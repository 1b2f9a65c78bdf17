"""Parallel search over blocks of rows, for a few queries over many rows."""

from collections.abc import Callable

import numpy as np

from nearkin._runtime.parallel import run_parallel_chunks
from nearkin._search.cpu.candidates import SearchRequest
from nearkin._search.merge import merge_top_k

_MAX_RESULT_COUNT = 1 << 14


def can_split_rows(request: SearchRequest) -> bool:
    """Return whether the request's outputs are small enough to allocate once per block of rows."""
    return request.distances.size <= _MAX_RESULT_COUNT


def search_row_blocks(
    search_block: Callable[[SearchRequest, int, int], object],
    request: SearchRequest,
    row_count: int,
    block_count: int,
    n_jobs: int | None,
) -> None:
    """Fill the request's outputs by searching up to `block_count` blocks of rows in parallel and merging the results.

    `search_block(block_request, start, stop)` must run a request over `range(start, stop)` of the rows only.
    """
    block_size, query_indices = -(-row_count // block_count), np.arange(len(request.distances))
    block_requests = [request.take(query_indices) for _ in range(0, row_count, block_size)]
    run_parallel_chunks(
        lambda start, stop: search_block(block_requests[start // block_size], start, stop),
        row_count,
        block_size,
        n_jobs,
    )
    block_results = [(block_request.distances, block_request.indices) for block_request in block_requests]
    request.distances[:, : request.k], request.indices[:, : request.k] = merge_top_k(block_results, request.k)
    request.distances[:, request.k :], request.indices[:, request.k :] = np.inf, -1
