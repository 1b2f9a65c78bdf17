"""The int8 scan, the rotation to principal axes and the scan's bounding boxes, which only large searches choose."""

import numpy as np
import oracle
import pytest
from point_distributions import DATA_GENERATORS

from nearkin import NeighborIndex
from nearkin._runtime.byte_products import BYTE_BIAS, MAX_BYTE, add_byte_products, finish_byte_products
from nearkin._runtime.jit import noalloc_kernel
from nearkin._runtime.simd import load, splat, store
from nearkin._search import planner
from nearkin._search.cpu import int8_scan, rotation
from nearkin._search.cpu.int8_packing import MAX_STAGE_DIMENSIONS
from nearkin._search.cpu.int8_scan import Int8BruteForce
from nearkin._search.metrics.distance import Distance
from nearkin._search.searcher import create_searcher


@pytest.fixture
def tune_every_search(monkeypatch):
    """Thresholds at which the smallest search is tuned and reordered."""
    for name in "_MIN_PAIRS_TO_TUNE", "_MIN_PRODUCTS_TO_TUNE", "_MIN_ROWS_TO_REORDER", "_MIN_QUERIES_TO_REORDER":
        monkeypatch.setattr(planner, name, 0)
    monkeypatch.setattr(int8_scan, "HAS_BYTE_PRODUCTS", True)


@pytest.fixture
def force_rotation(monkeypatch, tune_every_search):
    monkeypatch.setattr(rotation, "_MAX_RANK_RATIO", 1e9)
    monkeypatch.setattr(rotation, "_COST_PER_DIMENSION", -1e9)


@pytest.fixture
def force_int8(monkeypatch, tune_every_search):
    """A function that makes every scan int8 after `int16_count` dimensions, with stages of the greatest length.

    `typical_value` is what the median absolute coordinate is scaled to. Above about 15, most points are clipped.
    """

    monkeypatch.setattr(planner, "_MIN_ROWS_TO_TUNE", 0)

    def force(int16_count, typical_value, *, can_abandon=True):
        def choose_quantizer(quantizer, sample, *_):
            magnitudes, dimension_count = abs(sample[sample != 0]), quantizer.dimension_count
            ends = [*range(int16_count + MAX_STAGE_DIMENSIONS, dimension_count, MAX_STAGE_DIMENSIONS), dimension_count]
            return quantizer._replace(
                scale=typical_value / max(float(np.median(magnitudes)) if len(magnitudes) else 1.0, 1e-15),
                int16_word_count=int16_count // 2,
                stage_ends=np.array(
                    [int16_count // 2] * (int16_count > 0) + [(end + int16_count + 3) // 4 for end in ends]
                ),
            )

        monkeypatch.setattr(int8_scan, "choose_int8_quantizer", choose_quantizer)
        if not can_abandon:
            monkeypatch.setattr(Int8BruteForce, "compute_max_hit_count", lambda scan, k: 1 << 40)

    return force


def get_strategy(index):
    search_planner = index._searcher._planner
    return (search_planner._deduplicated.planner if search_planner._deduplicated else search_planner)._last_strategy


def assert_exact(index, rows, queries, k, metric="euclidean"):
    distances = oracle.compute_distances(queries, rows, metric)
    oracle.assert_nearest(index.query(queries, k), distances, atol=1e-14 if metric == "cosine" else 0)


@noalloc_kernel
def sum_byte_products(biased, signed, sums):
    partial_sums = splat(np.int32(0), 32)
    for start in range(0, len(biased), 32):
        partial_sums = add_byte_products(partial_sums, load(biased, start, 32), load(signed, start, 32))
    store(sums, 0, finish_byte_products(partial_sums))


def test_byte_products_are_exact_when_intermediate_sums_wrap():
    rng = np.random.default_rng(0)
    biased = rng.integers(-MAX_BYTE, MAX_BYTE + 1, (41, 32, 4)) + BYTE_BIAS
    signed = rng.integers(MAX_BYTE - 9, MAX_BYTE + 1, (41, 32, 4))
    biased[0, :2], signed[0, :2] = MAX_BYTE + BYTE_BIAS, MAX_BYTE  # The largest products must not saturate.
    signed[:, ::2] *= -1
    biased[21:], signed[21:] = biased[1:21], -signed[1:21]  # All but the first word cancel.
    sums = np.empty(32, np.int32)
    sum_byte_products(*(values.astype(np.int8).view(np.int32).ravel() for values in (biased, signed)), sums)
    np.testing.assert_array_equal(sums, (biased * signed).sum(axis=(0, 2)))


@pytest.mark.parametrize("typical_value", [22.4, 22.6, 90, 500])
@pytest.mark.parametrize("column_count", [127, 128, 300])
def test_int8_sums_do_not_overflow(column_count, typical_value, force_int8):
    # Each query equals or opposes a row, so its sums reach their bounds. 64 values of 22.6 round to a norm of 184.
    force_int8(0, typical_value, can_abandon=False)
    signs = np.random.default_rng(column_count).choice([-1.0, 1.0], (150, column_count))
    signs[0], signs[1, ::4] = 1, 1
    rows = np.vstack([signs, -signs, np.zeros((40, column_count))])
    index = NeighborIndex(rows, algorithm="brute")
    for k in 1, 5, len(rows):
        assert_exact(index, rows, np.vstack([rows[:8], rows[150:155], 3 * rows[:3]]), k)
    assert isinstance(get_strategy(index), Int8BruteForce)


@pytest.mark.parametrize("distribution", DATA_GENERATORS)
def test_int8_scan_matches_the_oracle(distribution, force_int8):
    rng = np.random.default_rng(list(distribution.encode()))
    for column_count, int16_count, metric in (13, 0, "euclidean"), (35, 8, "cosine"), (158, 16, "euclidean"):
        force_int8(int16_count, typical_value=rng.choice([3, 12, 40]), can_abandon=column_count == 35)
        data = rng.permutation(DATA_GENERATORS[distribution](rng, (413, column_count)), axis=0)
        index = NeighborIndex(data[13:], metric, algorithm="brute")
        for k in 1, 7, 40:
            assert_exact(index, data[13:], data[:15], k, metric)
        assert isinstance(get_strategy(index), Int8BruteForce)


@pytest.mark.parametrize("algorithm_name", ["kd_tree", "brute"])
@pytest.mark.parametrize("distribution", DATA_GENERATORS)
def test_rotated_search_matches_the_oracle(distribution, algorithm_name, force_rotation):
    rng = np.random.default_rng(list(distribution.encode()))
    for column_count in 5, 16, 70:
        data = rng.permutation(DATA_GENERATORS[distribution](rng, (525, column_count)), axis=0)
        index = NeighborIndex(data[13:], algorithm=algorithm_name)
        for k in 1, 9:
            assert_exact(index, data[13:], data[:15], k)


@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "chebyshev"])
def test_bounding_boxes_drop_no_neighbor(metric, tune_every_search):
    rng = np.random.default_rng(0)
    for column_count in 1, 3, 20:
        data = rng.integers(-3, 4, (3100, column_count)) + 9.0 * rng.integers(-9, 9, (3100, 1))
        data += rng.random(data.shape) * (column_count < 20)
        index = NeighborIndex(data[50:], metric, algorithm="brute")
        assert_exact(index, data[50:], data[:50], 6, metric)
        assert len(get_strategy(index).index.bounding_boxes)


def test_int8_scan_keeps_constraints_and_radii(force_int8):
    force_int8(8, typical_value=10)
    rng = np.random.default_rng(0)
    rows, times, groups = rng.normal(size=(1500, 30)), rng.random(1500), rng.integers(3, size=1500)
    searcher = create_searcher(
        rows, Distance.from_metric("euclidean", 30), algorithm="brute", times=times, groups=groups
    )
    queries, radius = rows[:20] * rng.choice([1, 50], (20, 1)), rng.choice([6.0, 300.0], 20)
    distances = oracle.compute_distances(queries, rows)
    eligible = (times < times[:20, None]) & (groups != groups[:20, None]) & (distances <= radius[:, None])
    actual = searcher.find_nearest(queries, 4, before_times=times[:20], excluded_groups=groups[:20], radius=radius)
    oracle.assert_nearest(actual, distances, eligible)
    found = searcher.find_any_within(queries, 1500, radius=radius)[1]
    for row_indices, is_within in zip(found, distances <= radius[:, None], strict=True):
        np.testing.assert_array_equal(np.sort(row_indices[row_indices >= 0]), np.flatnonzero(is_within))


def test_poorly_filtered_queries_move_to_the_int16_scan(force_int8):
    force_int8(0, typical_value=12)
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(3000, 24))
    rows[:900] = 0.7 * rows[0] + 1e-3 * rng.normal(size=(900, 24))  # The cluster is smaller than one int8 step.
    index = NeighborIndex(rows, algorithm="brute")
    assert_exact(index, rows, rows[-30:][rows[-30:] @ rows[0] < 0], 1)
    assert get_strategy(index)._int16_scan is None
    for queries in [rows[870:930]] * 2 + [rows[:1], rows[-1:]] * 4:
        assert_exact(index, rows, queries, 1)
    assert get_strategy(index)._int16_scan is not None


@pytest.mark.parametrize(
    ("distribution", "is_int8", "is_rotated"),
    [("normal", True, False), ("heavy tails", False, False), ("correlated", False, True)],
)
def test_tuning_suits_the_data(distribution, is_int8, is_rotated, monkeypatch):
    monkeypatch.setattr(int8_scan, "HAS_BYTE_PRODUCTS", True)
    rng = np.random.default_rng(0)
    generate = DATA_GENERATORS.get(distribution, lambda rng, shape: rng.normal(size=shape).cumsum(axis=1))
    rows, queries = np.split(generate(rng, (41_500, 32)), [40_000])
    index = NeighborIndex(rows, algorithm="brute")
    actual = index.query(queries, 3)
    oracle.assert_nearest([array[::150] for array in actual], oracle.compute_distances(queries[::150], rows))
    strategy = get_strategy(index)
    assert (isinstance(strategy, Int8BruteForce), strategy.space.rotation is not None) == (is_int8, is_rotated)
