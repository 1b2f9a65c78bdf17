import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from nearkin import NearkinError, NeighborIndex
from nearkin._search.metrics.distance import Distance
from nearkin._search.metrics.exact_distance import TermType
from nearkin.distributed import ShardedIndex, _index
from nearkin.distributed._bounds import BoundingBox

pytestmark = pytest.mark.usefixtures("synchronous_scheduler")


def assert_arrays_equal(actual, expected):
    for actual_array, expected_array in zip(actual, expected, strict=True):
        assert_array_equal(actual_array, expected_array)


@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "chebyshev", "minkowski", "cosine", "haversine", "dtw"])
def test_query_matches_single_machine(metric, monkeypatch):
    monkeypatch.setattr(_index, "ROUTING_SAMPLE_SIZE", 40)
    monkeypatch.setattr(_index, "MAX_BATCH_VALUES", 1500)
    rng = np.random.default_rng(0)
    rows, queries = rng.integers(-9, 9, (400, 2)) * 1.0, rng.integers(-12, 12, (150, 2)) / 2
    rows = rows[np.argsort(rows[:, 0], kind="stable")]
    sharded = ShardedIndex(da.from_array(rows, chunks=((0, 3, 1, 0, 96, *[15] * 20), 1)), metric, p=0.7)
    single = NeighborIndex(rows, metric, p=0.7)
    assert_arrays_equal(sharded.query(queries, 7), single.query(queries, 7))
    assert_arrays_equal(sharded.query(queries[:2], 400), single.query(queries[:2], 400))


def test_self_dask_empty_and_radius_queries_match_single_machine():
    rows = np.random.default_rng(1).integers(6, size=(120, 3)).astype(np.float32)
    array = da.from_array(rows, chunks=(50, 3))
    sharded, single = ShardedIndex(array[array[:, 0] >= 0]), NeighborIndex(rows)  # of unknown chunk sizes
    assert repr(sharded) == "ShardedIndex(120 rows x 3 columns, metric='euclidean', shards=3)"
    assert_arrays_equal(sharded.query(None, 4), single.query(None, 4))
    assert_arrays_equal(sharded.query(array[:9], 4), single.query(rows[:9], 4))
    assert_arrays_equal(sharded.query(rows[:0], 4), single.query(rows[:0], 4))
    for actual, expected in zip(sharded.query_radius(rows[:9], 2), single.query_radius(rows[:9], 2), strict=True):
        assert_arrays_equal(actual, expected)


def test_distant_shards_are_not_searched(monkeypatch):
    rows, searched_first_row_ids, search = np.arange(20_000.0)[:, None], [], _index._ArrayShard.search_batch
    sharded = ShardedIndex(da.from_array(rows, chunks=(1000, 1)))
    monkeypatch.setattr(
        _index._ArrayShard,
        "search_batch",
        lambda *args: searched_first_row_ids.append(args[0].first_row_id) or search(*args),
    )
    assert sharded.query([[500.2], [6999.6]], 3)[1].tolist() == [[500, 501, 499], [7000, 6999, 7001]]
    assert sorted(searched_first_row_ids) == [0, 6000, 7000]


@pytest.mark.parametrize("p", [0.5, 1, 2, 3, np.inf])
def test_bounding_box_lower_bound_never_exceeds_the_distance(p):
    rng = np.random.default_rng(2)
    terms = np.array(
        [TermType.NUMBER, TermType.CATEGORY, TermType.CYCLE, TermType.LATITUDE, TermType.LONGITUDE], np.int8
    )
    positive_count = 0
    for _ in range(200):
        factors, centers = rng.random(5) ** 4 * [1, 50, 1, 0.01, 0.01], rng.integers(-40, 40, 5) * 1.0
        distance = Distance("minkowski", p, terms, factors, centers, rng.random(5), np.array([0, 0, 24.0, 0, 0]))
        rows, queries = rng.integers(30, 40, (4, 5)) * 1.0, rng.integers(0, 80, (10, 5)) * 1.0
        rows[rng.random(rows.shape) < 0.1] = queries[rng.random(queries.shape) < 0.2] = np.nan
        lower_bounds = BoundingBox.from_points(rows, distance).compute_lower_bounds(queries, distance)
        min_distances = [
            np.linalg.norm(distance.compute_differences(query, rows), p, axis=1).min() for query in queries
        ]
        assert (lower_bounds <= min_distances).all()
        positive_count += np.count_nonzero(lower_bounds)
    assert positive_count > 1500


def test_invalid_input_is_rejected():
    rows = np.ones((30, 2))
    sharded = ShardedIndex(da.from_array(rows, chunks=(10, 2)))
    with pytest.raises(NearkinError, match="only 30 rows"):
        sharded.query(rows, 31)
    with pytest.raises(NearkinError, match="3 columns"):
        sharded.query(np.ones((1, 3)), 1)
    with pytest.raises(NearkinError, match="must be a Dask array"):
        ShardedIndex(rows)
    with pytest.raises(NearkinError, match="empty"):
        ShardedIndex(da.zeros((0, 2)))
    rows[23, 1] = np.nan
    with pytest.raises(NearkinError, match="row 23, column 1"):
        ShardedIndex(da.from_array(rows, chunks=(10, 2)))
