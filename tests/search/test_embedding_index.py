"""The inner product, `add` and `save` of `NeighborIndex`."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import polars as pl
import pytest

import nearkin
from nearkin import NearkinError, NeighborIndex
from nearkin._persistence.model_file import load_any_model, load_model


def assert_same_results(actual, expected):
    for actual_array, expected_array in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(actual_array, expected_array)


@pytest.mark.parametrize("seed", range(40))
def test_inner_product_matches_numpy(seed):
    rng = np.random.default_rng(seed)
    row_count, column_count = rng.choice([2, 17, 3000]), rng.choice([1, 7, 8, 45])
    # Every sum of these integers is exact in float64, in any order, but float32 cannot distinguish them.
    offset, max_exponent = [0, 2**22][seed % 2], [0, 10, 200][seed % 3]
    rows, queries = (
        (rng.integers(-3, 4, (count, column_count)) + offset)
        * rng.choice([-1, 0, 1, 1], (count, 1))
        * 2.0 ** rng.integers(-max_exponent, max_exponent + 1, (count, 1))
        for count in (row_count, 300)
    )
    distances, k = -(queries @ rows.T), min(row_count, rng.choice([1, 10, 200]))
    order = np.argsort(distances, axis=1, kind="stable")
    sorted_distances = np.take_along_axis(distances, order, 1)
    index = NeighborIndex(rows[:1], "inner_product").add(rows[1:-1]).add(rows[-1:])
    assert_same_results(index.query(queries, k), (sorted_distances[:, :k], order[:, :k]))
    radius = sorted_distances[:20, k - 1]
    expected = [order[i, sorted_distances[i] <= radius[i]] for i in range(20)]
    assert_same_results(index.query_radius(queries[:20], radius)[1], expected)


def test_inner_product_self_query_excludes_each_row():
    rows = np.random.default_rng(0).integers(-128, 128, (200, 9), dtype=np.int8)
    distances = -(rows.astype(float) @ rows.T)
    np.fill_diagonal(distances, np.inf)
    expected = np.argsort(distances, axis=1, kind="stable")[:, :4]
    np.testing.assert_array_equal(NeighborIndex(rows, "inner_product").query(None, 4)[1], expected)


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "minkowski", "inner_product"])
@pytest.mark.parametrize("dtype", [np.int8, np.float16, np.float32])
def test_added_and_loaded_rows_equal_an_index_built_at_once(metric, dtype, tmp_path):
    rng, path = np.random.default_rng(0), tmp_path / "index.nearkin"
    rows, queries = rng.normal(0, 3, (600, 10)).astype(dtype), rng.normal(size=(5, 10))
    index = NeighborIndex(rows[:300], metric, p=3)
    for batch in np.split(rows[300:], [1, 2, 2, 9, 10, 200, 201, 230]):
        expected = NeighborIndex(rows[: len(index) + len(batch)].astype(float), metric, p=3).query(queries, 20)
        assert_same_results(index.add(batch).query(queries, 20), expected)
    index.save(path)
    assert path.stat().st_size < rows.nbytes + 1000
    for restored in nearkin.load(path), pickle.loads(pickle.dumps(index)):
        expected = NeighborIndex(np.vstack([rows, queries]), metric, p=3).query(queries, 20)
        restored.add(queries).save(path)  # float64 values widen the stored dtype.
        assert_same_results(nearkin.load(path).query(queries, 20), expected)


def test_column_names_and_large_integers_are_saved(tmp_path):
    start = 1_700_000_000_000_000_000
    NeighborIndex(pl.DataFrame({"time": [start, start + 9], "x": [0, 0]})).save(tmp_path / "index")
    index = nearkin.load(tmp_path / "index").add(pl.DataFrame({"x": [0], "time": [start + 3]}))
    assert_same_results(index.query(pl.DataFrame({"x": [0], "time": [start + 2]}), 3), ([[1, 2, 7]], [[2, 0, 1]]))
    with pytest.raises(NearkinError, match="too far from the stored integers"):
        index.add([[5, 0]])


@pytest.mark.parametrize(
    ("rows", "message"), [([[1, 2, 3]], "3 columns"), ([[1, 2], [np.nan, 0]], "row 1"), ([[1e200, 0]], "overflow")]
)
def test_invalid_rows_are_not_added(rows, message):
    index = NeighborIndex([[1, 2]], "inner_product")
    with pytest.raises(NearkinError, match=message):
        index.add(rows)
    assert len(index) == 1


def test_concurrent_additions_lose_no_rows():
    index = NeighborIndex([[0]])
    with ThreadPoolExecutor(4) as executor:
        list(executor.map(lambda value: index.add([[value]]), range(1, 300)))
    assert index.query([[0]], 300)[0].tolist() == [list(range(300))]


@pytest.mark.parametrize("load_file", [load_model, load_any_model])
def test_an_index_file_is_not_a_model(load_file, tmp_path):
    NeighborIndex([[0]]).save(tmp_path / "index")
    with pytest.raises(NearkinError, match="is a NeighborIndex, not a model"):
        load_file(tmp_path / "index")


@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "cosine", "dtw", "haversine"])
@pytest.mark.parametrize("dtype", [np.float16, np.int8, np.uint8])
def test_compact_rows_keep_their_dtype_and_give_the_results_of_float64(metric, dtype, algorithm):
    rng, column_count = np.random.default_rng(0), 2 if metric == "haversine" else 19
    rows = rng.integers(256, size=(600, column_count * np.dtype(dtype).itemsize), dtype=np.uint8).view(dtype)
    rows[~np.isfinite(rows) | ((abs(rows.astype(float)) > 90) & (metric == "haversine"))] = 0
    for stored in rows, rows[rng.integers(20, size=600)]:  # Repeated rows are searched once.
        index, expected = (
            NeighborIndex(stored, metric, algorithm=algorithm),
            NeighborIndex(stored.astype(float), metric),
        )
        assert index._searcher.rows.dtype == dtype
        for queries in [rows[-9:] / 3] if metric == "dtw" else [rows[-9:] / 3, None]:
            assert_same_results(index.query(queries, 3), expected.query(queries, 3))
