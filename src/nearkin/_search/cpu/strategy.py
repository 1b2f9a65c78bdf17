"""The base class of the search strategies, which orders the queries and distributes them to threads in chunks."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np

from nearkin._runtime.parallel import resolve_thread_count, run_parallel_chunks
from nearkin._search.cpu.candidates import CONSERVATIVE, OPTIMISTIC, RETRY, SearchRequest

_MIN_CHUNK_COST, _MAX_CHUNK_COST = 3e5, 5e7
"""In nanoseconds: long enough to justify a thread, and short enough to respond to Ctrl-C."""

SearchFunction = Callable[[int], int]
"""Searches in the given mode, swaps the queries that need a retry to the front of their indices, and counts them."""


class SearchStrategy(ABC):
    """An algorithm that finds the candidates of a `SearchRequest`. The results never depend on the choice."""

    max_chunk_size = 4096
    tile_size = 1
    """Chunk sizes should be a multiple of this number of queries."""

    def __init__(self, n_jobs: int | None) -> None:
        self.n_jobs = n_jobs
        self._optimistic_count = self._retry_count = 0

    @abstractmethod
    def estimate_query_cost(self, request: SearchRequest) -> float:
        """Return the approximate time of one query, in nanoseconds."""

    @abstractmethod
    def build_search_function(self, request: SearchRequest, query_indices: np.ndarray) -> SearchFunction:
        """Allocate working memory, and return a `SearchFunction` for the queries at `query_indices`."""

    def order_queries(self, request: SearchRequest) -> np.ndarray:
        """Return the uint32 indices of all the queries, in processing order."""
        return np.arange(len(request.distances), dtype=np.uint32)

    def choose_chunk_size(self, request: SearchRequest) -> int:
        """Return the number of queries per chunk, balancing the threads' load against the overhead of a chunk."""
        query_count, cost = len(request.distances), self.estimate_query_cost(request)
        if query_count * cost < 2 * _MIN_CHUNK_COST:
            return min(query_count, self.max_chunk_size)
        queries_per_thread = -(-query_count // resolve_thread_count(self.n_jobs))
        target_size = min(
            max(queries_per_thread / 4, _MIN_CHUNK_COST / cost, 16 * self.tile_size),
            _MAX_CHUNK_COST / cost,
            self.max_chunk_size,
        )
        return self.tile_size * -(
            -queries_per_thread
            // (self.tile_size * max(1, min(queries_per_thread, round(queries_per_thread / target_size))))
        )

    def run_request(self, request: SearchRequest) -> None:
        """Search for all the queries in parallel chunks, and fill the request's outputs."""
        order = self.order_queries(request)
        chunk_size = 1 if len(order) == 1 else self.choose_chunk_size(request)
        run_parallel_chunks(
            lambda start, stop: self.prepare_chunk(request, order[start:stop])(), len(order), chunk_size, self.n_jobs
        )

    def prepare_request(self, request: SearchRequest) -> Callable[[], None]:
        """Return a function that runs `request` on one thread.

        It can be called repeatedly, and reads the query values that `request` holds at the time of each call.
        """
        return self.prepare_chunk(request, np.arange(len(request.distances), dtype=np.uint32))

    def prepare_chunk(self, request: SearchRequest, query_indices: np.ndarray) -> Callable[[], None]:
        """Return a reusable function that searches for the queries at `query_indices`, including any retries."""
        search_queries = self.build_search_function(request, query_indices)

        def run_queries() -> None:
            # If the filter is loose, optimistic searches are retried so often that they double the work.
            if request.is_unordered or self._retry_count > 4 + self._optimistic_count // 4:
                search_queries(CONSERVATIVE)
                return
            self._optimistic_count += len(query_indices)
            if retry_count := search_queries(OPTIMISTIC):
                self._retry_count += retry_count
                self.build_search_function(request, query_indices[:retry_count])(RETRY)

        return run_queries


def argsort_by_leaf(leaf_offsets: np.ndarray, row_count: int) -> np.ndarray:
    """Return the uint32 indices that sort `leaf_offsets`, reduced to 16 bits so that NumPy uses radix sort."""
    keys = (leaf_offsets >> max(0, row_count.bit_length() - 16)).astype(np.uint16)
    return keys.argsort(kind="stable").astype(np.uint32)
