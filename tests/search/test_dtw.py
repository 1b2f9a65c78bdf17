import json

import numpy as np
import oracle
import pytest
from data import get_shared_path

from nearkin import NeighborIndex
from nearkin._search.metrics.distance import Distance
from nearkin._search.searcher import create_searcher

SERIES_GENERATORS = {
    "walks": lambda rng, shape: rng.normal(size=shape).cumsum(axis=1),
    "noise": lambda rng, shape: rng.normal(size=shape).astype(np.float32),
    "steps": lambda rng, shape: rng.integers(3, size=shape),
    "offset": lambda rng, shape: rng.normal(size=shape) + 1.8e9 + 1e8 * np.arange(shape[1]),
    "spikes": lambda rng, shape: rng.standard_cauchy(shape) ** 5,
}


@pytest.mark.parametrize("window", [0, 1, 4, 99, None])
@pytest.mark.parametrize("distribution", SERIES_GENERATORS)
def test_dtw_neighbors_match_the_oracle(distribution, window, algorithm):
    rng = np.random.default_rng(window or 0)
    for row_count, length in (1, 5), (40, 1), (70, 2), (330, 19):
        series = SERIES_GENERATORS[distribution](rng, (row_count + 6, length))
        rows, queries = series[6:], series[:7]
        index, distance_matrix = (
            NeighborIndex(rows, "dtw", window=window, algorithm=algorithm),
            oracle.compute_distances(queries, rows, "dtw", window=window),
        )
        for k in {1, min(row_count, 8), row_count}:
            oracle.assert_nearest(index.query(queries, k), distance_matrix, rtol=0)


@pytest.mark.parametrize("scale", [2.0**-900, 2.0**900])
def test_extreme_scales_only_scale_the_distances(scale, algorithm):
    rows = SERIES_GENERATORS["walks"](np.random.default_rng(0), (90, 12))
    distances, indices = NeighborIndex(rows * scale, "dtw", algorithm=algorithm).query(rows[:9] * scale, 4)
    oracle.assert_nearest((distances / scale, indices), oracle.compute_dtw_distances(rows[:9], rows))


def test_excluded_groups_are_not_returned(algorithm):
    rows, groups = SERIES_GENERATORS["walks"](np.random.default_rng(0), (150, 12)), np.arange(150) // 140
    searcher = create_searcher(rows, Distance.from_metric("dtw", 12, window=3), algorithm=algorithm, groups=groups)
    actual = searcher.find_nearest(rows[130:], 12, excluded_groups=groups[130:])
    oracle.assert_nearest(actual, oracle.compute_dtw_distances(rows[130:], rows, 3), groups != groups[130:, None])


@pytest.mark.parametrize("name", ["GunPoint", "ItalyPowerDemand", "ArrowHead", "OSULeaf"])
def test_error_rates_match_published_values(name):
    entry = next(
        dataset
        for dataset in json.loads(get_shared_path("series/manifest.json").read_text())["sets"]
        if dataset["name"] == name
    )
    train, test = (
        np.genfromtxt(get_shared_path(f"series/{name}_{part}.csv"), delimiter=",", skip_header=1)
        for part in ("train", "test")
    )
    for result_key, window in ("dtw_window", entry["window_samples"]), ("dtw_full", None):
        nearest = NeighborIndex(train[:, 1:], "dtw", window=window).query(test[:, 1:], 1)[1][:, 0]
        assert np.mean(train[nearest, 0] != test[:, 0]) == pytest.approx(entry["published"][result_key], abs=5e-5)
