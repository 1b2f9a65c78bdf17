"""Searches with few queries and many rows, which are split into row blocks."""

import tracemalloc

import numpy as np
import oracle
import pytest

from nearkin import NeighborIndex
from nearkin._search import planner
from nearkin._search.cpu import brute_force
from nearkin._search.cpu.row_blocks import search_row_blocks
from nearkin._search.metrics.distance import Distance
from nearkin._search.searcher import create_searcher


@pytest.fixture
def block_counts(monkeypatch):
    """The block count of each request, with thresholds lowered so that small tables are split."""
    counts = []

    def record_and_search(search_block, request, row_count, block_count, n_jobs):
        counts.append(block_count)
        search_row_blocks(search_block, request, row_count, block_count, n_jobs)

    monkeypatch.setattr(planner, "_ELEMENTS_PER_BLOCK", 9000)
    monkeypatch.setattr(planner, "_MIN_BLOCK_ROWS", 1)
    monkeypatch.setattr(brute_force, "_MIN_BLOCK_COST", 1)
    monkeypatch.setattr(brute_force, "resolve_thread_count", lambda n_jobs: 7)
    for module in brute_force, planner:
        monkeypatch.setattr(module, "search_row_blocks", record_and_search)
    return counts


@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "chebyshev"])
@pytest.mark.parametrize(("query_count", "k"), [(1, 1), (2, 40), (1, 4000), (100, 1), (100, 25)])
def test_row_blocks_preserve_ties_and_constraints(metric, query_count, k, block_counts):
    rng = np.random.default_rng([query_count, k])
    rows, queries = (rng.integers(3, size=(size, 12)).astype(float) for size in (3001, query_count))
    times, before_times, radius = (
        np.linspace(0, 1, len(rows)),
        rng.random(query_count) ** 2,
        rng.integers(7, size=query_count),
    )
    distance_matrix = oracle.compute_distances(queries, rows, metric)
    for constraints, eligible in (
        ({}, True),
        ({"before_times": before_times}, times < before_times[:, None]),
        ({"radius": radius}, distance_matrix <= radius[:, None]),
    ):
        actual = create_searcher(rows, Distance.from_metric(metric, 12), times=times).find_nearest(
            queries, k, **constraints
        )
        oracle.assert_nearest(actual, distance_matrix, eligible, rtol=0)
    assert len(block_counts) == 3
    assert min(block_counts) > 1


def test_row_at_infinite_distance_precedes_padding(block_counts):
    rows, times = np.full((70, 1), 1.7e308), -np.arange(70.0)
    searcher = create_searcher(rows, Distance.from_metric("euclidean", 1), times=times)
    assert searcher.find_nearest(-rows[:1], 3, before_times=np.array([-67.0]))[1].tolist() == [[68, 69, -1]]
    assert block_counts == [7]


def test_single_query_call_retains_no_index():
    rows = np.random.default_rng(0).random((200_000, 40), np.float32)
    index = NeighborIndex(rows, n_jobs=1)
    NeighborIndex(rows).query(rows[::5000], 3)  # Compile before tracing memory.
    tracemalloc.start()
    first_result = index.query(rows[::5000], 3)
    retained, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert retained < rows.nbytes / 100
    assert peak < rows.nbytes / 3
    np.testing.assert_array_equal(index.query(rows[::5000], 3), first_result)
