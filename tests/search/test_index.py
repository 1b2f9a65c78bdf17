import doctest
import pickle
import sys
import tracemalloc

import numpy as np
import oracle
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from point_distributions import DATA_GENERATORS

from nearkin import NearkinError, NeighborIndex

METRICS = [
    {"metric": "euclidean"},
    {"metric": "manhattan"},
    {"metric": "chebyshev"},
    {"metric": "cosine"},
    *({"metric": "minkowski", "p": p} for p in (0.5, 1.5, 3, 40)),
]


def format_settings(settings):
    return "-".join(map(str, settings.values()))


def assert_matches_oracle(actual, distance_matrix, settings, eligible=True):
    # Normalizing to unit length rounds, so cosine distances near 0 need an absolute tolerance.
    oracle.assert_nearest(actual, distance_matrix, eligible, atol=1e-14 if settings["metric"] == "cosine" else 0)


# The quick cases cover every distribution with the Euclidean metric, and every metric on a grid, which has many ties.
ORACLE_CASES = [
    pytest.param(
        distribution,
        settings,
        id=f"{distribution}-{format_settings(settings)}",
        marks=() if distribution == "grid" or settings["metric"] == "euclidean" else pytest.mark.slow,
    )
    for distribution in DATA_GENERATORS
    for settings in METRICS
]


@pytest.mark.parametrize(("distribution", "settings"), ORACLE_CASES)
def test_every_algorithm_matches_the_oracle(distribution, settings, disable_auto_index):
    disable_auto_index()
    rng = np.random.default_rng(list((distribution + format_settings(settings)).encode()))
    for row_count, column_count in (1, 3), (37, 1), (1500, 2), (700, 9), (300, 35):
        data = rng.permutation(DATA_GENERATORS[distribution](rng, (row_count + 13, column_count)), axis=0)
        rows = np.sort(data[13:], axis=0) if distribution == "sorted" else data[13:]
        queries = data[:15]
        distance_matrix = oracle.compute_distances(queries, rows, **settings)
        unindexed, *indexed = (
            NeighborIndex(rows, **settings, algorithm=algorithm) for algorithm in ("auto", "kd_tree", "brute")
        )
        for k in {1, min(row_count, rng.integers(2, 60)), row_count}:
            expected = unindexed.query(queries, k)
            assert_matches_oracle(expected, distance_matrix, settings)
            for index in indexed:
                np.testing.assert_array_equal(index.query(queries, k), expected)


@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "chebyshev"])
@pytest.mark.parametrize("column_count", [3, 20])
def test_ties_on_a_grid_are_broken_by_row_index(metric, column_count, algorithm):
    rng = np.random.default_rng(column_count)
    rows = rng.integers(12 if column_count == 3 else 2, size=(1300, column_count))
    actual = NeighborIndex(rows, metric, algorithm=algorithm).query(None, 20)
    sample = slice(None, None, 9)
    eligible = ~np.eye(len(rows), dtype=bool)[sample]
    distance_matrix = oracle.compute_distances(rows[sample], rows, metric)
    oracle.assert_nearest([array[sample] for array in actual], distance_matrix, eligible, rtol=0)


@pytest.mark.parametrize(("row_count", "column_count"), [(80_000, 2), (20_000, 12), (3000, 230)])
def test_results_are_independent_of_threads_and_batch_size(row_count, column_count):
    rng = np.random.default_rng(row_count)
    data = (
        rng.normal(size=(row_count + 1100, column_count))
        + 3 * rng.normal(size=(8, column_count))[rng.integers(8, size=row_count + 1100)]
    )
    rows, queries = data[:row_count].astype(np.float32), data[row_count:]
    expected = NeighborIndex(rows).query(queries, 7)
    oracle.assert_nearest([array[:12] for array in expected], oracle.compute_distances(queries[:12], rows))
    for algorithm, n_jobs in ("kd_tree", 1), ("kd_tree", None), ("brute", 1), ("brute", None):
        index = NeighborIndex(rows, algorithm=algorithm, n_jobs=n_jobs)
        np.testing.assert_array_equal(index.query(queries[5:6], 7), [array[5:6] for array in expected])
        np.testing.assert_array_equal(index.query(queries, 7), expected)


@pytest.mark.parametrize("spread", [1e-6, 1, 90])
@pytest.mark.parametrize("center", [(0, 180), (90, 0), (48, 11)])
def test_haversine_neighbors_match_the_oracle(center, spread, algorithm):
    rng = np.random.default_rng(0)
    locations = rng.uniform(-spread, spread, (900, 2)) + center
    locations = np.column_stack([locations[:, 0].clip(-90, 90), (locations[:, 1] + 180) % 360 - 180])
    rows, queries = locations[20:], np.vstack([locations[:22], [[-48, -169], [-90, 0]]])
    actual = NeighborIndex(rows, "haversine", algorithm=algorithm).query(queries, 6)
    oracle.assert_nearest(actual, oracle.compute_distances(queries, rows, "haversine"), rtol=1e-7, atol=1e-11)


def test_haversine_shrinks_longitude_at_high_latitude():
    distances, indices = NeighborIndex([[60, 11], [60.7, 10]], "haversine").query([[60, 10]], 1)
    assert (indices.item(), round(distances.item(), 1)) == (0, 55.6)


def test_each_row_is_its_own_nearest_neighbor_despite_a_large_offset(algorithm):
    rows = np.random.default_rng(0).normal(size=(40, 16))
    rows[:, 0] = 1.8e9 + np.arange(40)
    distances, indices = NeighborIndex(rows, algorithm=algorithm).query(rows, 1)
    assert not distances.any()
    assert indices.ravel().tolist() == list(range(40))


def test_cosine_distance_is_exact_for_parallel_and_orthogonal_rows(algorithm):
    rows = [[0, 0, 7], [3, 9, 0], [0, 0, 0], [1, 3, 0], [0, 0, -1], [7, 21, 0]]
    distances, indices = NeighborIndex(rows, "cosine", algorithm=algorithm).query([[5, 15, 0], [0, 0, 0]], 6)
    assert distances.tolist() == [[0, 0, 0, 1, 1, 1], [1] * 6]
    assert indices.tolist() == [[1, 3, 5, 0, 2, 4], [0, 1, 2, 3, 4, 5]]


def test_self_query_excludes_the_row_but_not_its_duplicates():
    distances, indices = NeighborIndex([[1], [1], [1], [1], [5]]).query(None, 2)
    assert indices.tolist() == [[1, 2], [0, 2], [0, 1], [0, 1], [0, 1]]
    assert distances.tolist() == [[0, 0]] * 4 + [[4, 4]]


@pytest.mark.parametrize("skip_self", [False, True])
def test_radius_queries_match_the_oracle(skip_self, algorithm):
    rng = np.random.default_rng(3)
    rows = np.rint(rng.standard_t(2, (700, 2)) * 6)
    radius = rng.choice([0, 1, 5, np.inf], len(rows), p=[0.3, 0.5, 0.18, 0.02])
    actual = NeighborIndex(rows, algorithm=algorithm).query_radius(None if skip_self else rows, radius)
    for query, (oracle_distances, distances, indices) in enumerate(
        zip(oracle.compute_distances(rows, rows), *actual, strict=True)
    ):
        order = np.argsort(oracle_distances, kind="stable")
        expected = order[(oracle_distances[order] <= radius[query]) & (order != (query if skip_self else -1))]
        assert indices.tolist() == expected.tolist()
        assert distances.tolist() == oracle_distances[expected].tolist()


def test_zero_queries_give_empty_results():
    index = NeighborIndex(np.eye(3))
    assert [array.shape for array in index.query(np.empty((0, 3)), 2)] == [(0, 2), (0, 2)]
    assert index.query_radius(np.empty((0, 3)), 1) == ([], [])


def make_read_only(array):
    return np.broadcast_to(array, array.shape)


def make_unaligned(array):
    return np.frombuffer(b"." + array.tobytes(), offset=1).reshape(array.shape)


@pytest.mark.parametrize(
    "convert",
    [
        make_read_only,
        make_unaligned,
        np.asfortranarray,
        np.ndarray.tolist,
        lambda array: np.repeat(array, 2, axis=1)[:, ::2],
        *(lambda array, dtype=dtype: array.astype(dtype) for dtype in (">f8", "f2", "f4", "u1", "i8", object)),
        pd.DataFrame,
        pl.DataFrame,
        lambda array: pa.table(list(array.T), names=list("abcde")),
    ],
)
def test_every_input_container_gives_the_same_result(convert):
    rows = np.random.default_rng(0).integers(99, size=(60, 5)).astype(float)
    actual = NeighborIndex(convert(rows)).query(convert(rows[:9]), 4)
    oracle.assert_nearest(actual, oracle.compute_distances(rows[:9], rows), rtol=0)


def test_named_columns_are_matched_by_name():
    index = NeighborIndex(pd.DataFrame({"x": [0, 10], "y": [10, 0]}))
    assert index.query(pl.DataFrame({"note": ["a"], "y": [1], "x": [9]}), 1)[1].item() == 1
    with pytest.raises(NearkinError, match="no column 'y'"):
        index.query(pl.DataFrame({"x": [9], "z": [1]}), 1)


def test_index_is_unaffected_by_input_mutation_and_pickling():
    rows = np.arange(12.0).reshape(6, 2)
    index = NeighborIndex(rows, "manhattan")
    rows[:] = 0
    for tested_index in index, pickle.loads(pickle.dumps(index)):
        assert [array.item() for array in tested_index.query([[8, 10]], 1)] == [1, 4]


VALID_ROWS = np.eye(3)


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda: NeighborIndex([[1, 2], [3, np.nan]]), "missing value .* row 1, column 1"),
        (lambda: NeighborIndex(pl.DataFrame({"a": [1, None]})), "missing value .* row 1, column 'a'"),
        (lambda: NeighborIndex(pd.DataFrame({"a": [1, None]}, dtype="Int64")), "missing value .* row 1"),
        (lambda: NeighborIndex(np.ma.masked_equal([[1.0, -9.0]], -9)), "missing value .* column 1"),
        (lambda: NeighborIndex(VALID_ROWS).query([[0, np.inf, 0]], 1), "Q has an infinite value in row 0, column 1"),
        (lambda: NeighborIndex(np.empty((0, 3))), "empty"),
        (lambda: NeighborIndex(np.broadcast_to(0.0, (2**31, 3))), "at most"),
        (lambda: NeighborIndex([1, 2, 3]), "2 dimensions"),
        (lambda: NeighborIndex([[1, 2], [3]]), "all of one length"),
        (lambda: NeighborIndex([["a"]]), "rows of numbers"),
        (lambda: NeighborIndex([[1j]]), "rows of numbers"),
        (lambda: NeighborIndex(pd.DataFrame({"a": ["x"]})), "only numbers"),
        (lambda: NeighborIndex(VALID_ROWS).query([[1, 2]], 1), "2 columns.* built on 3"),
        (lambda: NeighborIndex(VALID_ROWS).query(VALID_ROWS, 4), "only 3 rows"),
        (lambda: NeighborIndex(VALID_ROWS).query(None, 3), "only 2 other rows"),
        (lambda: NeighborIndex(VALID_ROWS).query(VALID_ROWS, 0), "at least 1"),
        (lambda: NeighborIndex(VALID_ROWS).query(VALID_ROWS, 1.5), "whole number"),
        (lambda: NeighborIndex(VALID_ROWS).query_radius(VALID_ROWS, np.nan), "0 or more"),
        (lambda: NeighborIndex(VALID_ROWS).query_radius(VALID_ROWS, [1, 2]), "one for each"),
        (lambda: NeighborIndex(VALID_ROWS, "euclidian"), "Did you mean 'euclidean'"),
        (lambda: NeighborIndex(VALID_ROWS, "minkowski", p=0), "above 0"),
        (lambda: NeighborIndex(VALID_ROWS, window=3), "only to metric='dtw'"),
        (lambda: NeighborIndex(VALID_ROWS, "dtw", window=0.1), "whole number"),
        (lambda: NeighborIndex(VALID_ROWS, algorithm="ball_tree"), "algorithm"),
        (lambda: NeighborIndex(VALID_ROWS, n_jobs=0), "n_jobs"),
        (lambda: NeighborIndex(VALID_ROWS, "haversine"), "2 columns"),
        (lambda: NeighborIndex([[100, 10]], "haversine"), "swapped"),
        (lambda: NeighborIndex([[10, 10]], "haversine").query([[0, 400]], 1), "longitude 400"),
    ],
)
def test_invalid_input_raises_a_specific_error(invalid_call, message):
    with pytest.raises(NearkinError, match=message):
        invalid_call()


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "dtw"])
@pytest.mark.parametrize("query_count", [1, 20])
def test_repeated_calls_return_independent_results(metric, query_count, algorithm):
    rng = np.random.default_rng(query_count)
    rows = rng.normal(size=(900, 4)) + 1e9 * (
        rng.random((900, 1)) < 0.3
    )  # The distant rows defeat estimated distance bounds.
    index, batches = (
        NeighborIndex(rows, metric, algorithm=algorithm),
        rows[: 12 * query_count].reshape(12, query_count, 4) + 0.1,
    )
    results = [index.query(batch, 18) for batch in batches]
    for actual, batch in zip(results, batches, strict=True):
        assert_matches_oracle(actual, oracle.compute_distances(batch, rows, metric), {"metric": metric})


@pytest.mark.parametrize("k", [1, 16, 17, 130, pytest.param(700, marks=pytest.mark.slow)])
@pytest.mark.parametrize("column_count", [2, 12])
def test_large_k_among_many_rows_matches_the_oracle(k, column_count, algorithm):
    data = np.random.default_rng(k).standard_t(3, (9010, column_count))
    actual = NeighborIndex(data[10:], algorithm=algorithm).query(data[:700], k)
    oracle.assert_nearest([array[:20] for array in actual], oracle.compute_distances(data[:20], data[10:]))


@pytest.mark.parametrize("k", [3, 40, 300])
def test_mix_of_repeated_and_unique_rows_matches_the_oracle(k, algorithm):
    rng = np.random.default_rng(k)
    distinct = rng.integers(6, size=(120, 3))
    rows = rng.permutation(np.repeat(distinct, rng.choice([1, 60], 120, p=[0.15, 0.85]), axis=0))
    queries = rng.integers(12, size=(60, 3)) / 2
    actual = NeighborIndex(rows, algorithm=algorithm).query(queries, k)
    oracle.assert_nearest(actual, oracle.compute_distances(queries, rows), rtol=0)


@pytest.mark.parametrize(
    "settings",
    [pytest.param(settings, marks=pytest.mark.slow) if "p" in settings else settings for settings in METRICS],
    ids=format_settings,
)
def test_full_distance_matrix_is_never_allocated(settings, algorithm):
    rows = np.random.default_rng(0).normal(size=(2500, 3))
    NeighborIndex(rows, **settings, algorithm=algorithm).query(rows[:700], 5)  # Compile before tracing memory.
    tracemalloc.start()
    NeighborIndex(rows, **settings, algorithm=algorithm, n_jobs=2).query(rows, 5)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < len(rows) ** 2


def test_small_request_starts_no_thread(algorithm, monkeypatch):
    monkeypatch.setattr("nearkin._runtime.parallel.Thread", None)
    rows = np.random.default_rng(0).normal(size=(200, 5))
    assert NeighborIndex(rows, algorithm=algorithm, n_jobs=2).query(rows[:2], 1)[1].tolist() == [[0], [1]]


def test_docstring_examples_pass():
    failed, attempted = doctest.testmod(sys.modules[NeighborIndex.__module__])
    assert (failed, attempted > 10) == (0, True)


def test_strategy_depends_on_the_workload_and_not_on_earlier_indexes():
    def get_strategy_name(query_count, call_count=1):
        index = NeighborIndex(rows)
        for _ in range(call_count):
            index.query(rows[:query_count], 3)
        return type(index._searcher._planner._last_strategy).__name__

    rows = np.random.default_rng(0).random((2000, 2))
    brute_force, kd_tree = "BruteForceSearch", "KDTreeSearch"
    workloads = (2, 1), (2000, 1), (2, 6), (2, 100), (2, 1)
    assert [get_strategy_name(*workload) for workload in workloads] == [
        brute_force,
        kd_tree,
        brute_force,
        kd_tree,
        brute_force,
    ]


def test_many_radius_queries_with_few_neighbors_match_the_oracle():
    rows = np.random.default_rng(0).integers(45, size=(1500, 2))
    actual = NeighborIndex(rows).query_radius(None, 1)
    for query, (oracle_distances, distances, indices) in enumerate(
        zip(oracle.compute_distances(rows, rows), *actual, strict=True)
    ):
        expected = sorted((oracle_distances[row], row) for row in np.flatnonzero(oracle_distances <= 1) if row != query)
        assert list(zip(distances, indices, strict=True)) == expected
