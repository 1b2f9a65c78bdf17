import numpy as np
import oracle
import pytest

from nearkin import NeighborIndex
from nearkin._search.cpu.deduplicated import has_many_duplicates
from nearkin._search.duplicates import compute_row_hashes, find_duplicates
from nearkin._search.metrics.distance import Distance
from nearkin._search.searcher import create_searcher


def test_duplicate_sets_are_numbered_in_order_of_first_row():
    matrix = np.random.default_rng(0).choice([0.0, -0.0, 1.0, np.nan, -np.nan, 2.5], (3000, 4))
    first_rows = {}
    expected_first_rows = [
        first_rows.setdefault(tuple(row), row_index)
        for row_index, row in enumerate(np.nan_to_num(matrix, nan=9).tolist())
    ]
    set_of_row, first_row = find_duplicates(matrix)
    assert first_row.tolist() == list(first_rows.values())
    assert first_row[set_of_row].tolist() == expected_first_rows


def test_row_hashes_are_distinct_and_independent_of_dtype():
    grid = np.indices((40, 40, 40), float).reshape(3, -1).T - 20
    hashes = compute_row_hashes(grid)
    assert len(set(hashes.tolist())) == len(grid)
    assert (hashes == compute_row_hashes(grid.astype(np.float32))).all()


def test_has_many_duplicates_detects_repeated_rows():
    values = np.random.default_rng(0).random((20_000, 2))
    assert not has_many_duplicates(values, query_count=10**6)
    assert has_many_duplicates(np.repeat(values[:400], 50, axis=0), query_count=1)
    quadruples = np.repeat(np.random.default_rng(0).random((5000, 10)), 4, axis=0)
    assert has_many_duplicates(quadruples, query_count=20_000)
    assert not has_many_duplicates(quadruples, query_count=10)
    assert not has_many_duplicates(quadruples[:, :3], query_count=20_000)


@pytest.mark.parametrize("k", [1, 10, 200, 2500])
def test_equidistant_duplicates_are_returned_in_row_order(k, algorithm):
    rng = np.random.default_rng(k)
    rows, queries = rng.integers(4, size=(2500, 3)), rng.integers(8, size=(60, 3)) / 2
    assert has_many_duplicates(rows.astype(float), query_count=1)
    index, distance_matrix = (
        NeighborIndex(rows, "manhattan", algorithm=algorithm),
        oracle.compute_distances(queries, rows, "manhattan"),
    )
    oracle.assert_nearest(index.query(queries, k), distance_matrix, rtol=0)
    assert [len(indices) for indices in index.query_radius(queries, 1)[1]] == (distance_matrix <= 1).sum(
        axis=1
    ).tolist()


@pytest.mark.parametrize("k", [1, 12, 700])
@pytest.mark.parametrize("radii", [None, [1.0], [0.0, 1.0, 2.0]])
def test_duplicate_queries_each_get_their_own_result(k, radii, algorithm):
    rng = np.random.default_rng(k)
    rows, queries = rng.poisson(0.4, (600, 4)).astype(float), rng.poisson(0.5, (300, 4)).astype(float)
    assert has_many_duplicates(rows, query_count=1)
    radius, distance_matrix = radii and rng.choice(radii, len(queries)), oracle.compute_distances(queries, rows)
    actual = create_searcher(rows, Distance.from_metric("euclidean", 4), algorithm=algorithm).find_nearest(
        queries, k, radius=radius
    )
    oracle.assert_nearest(actual, distance_matrix, distance_matrix <= radius[:, None] if radii else True, rtol=0)
