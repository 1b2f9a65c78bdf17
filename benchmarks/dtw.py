"""Time build + query of 1-NN under dynamic time warping, beside aeon and dtaidistance on all cores.

aeon pins an older version of Numba, so run this in a separate environment:

    pip install . aeon dtaidistance && python benchmarks/dtw.py
"""

import json
from functools import partial
from pathlib import Path

import numpy as np
from aeon.classification.distance_based import KNeighborsTimeSeriesClassifier
from dtaidistance import dtw
from timing import compute_geometric_mean, format_duration, measure_best_time

from nearkin import NeighborIndex

SERIES_DIRECTORY = Path(__file__).parents[2] / "shared" / "data" / "series"
MAX_QUERIES = 100


def search_nearkin(rows: np.ndarray, queries: np.ndarray, window: int | None) -> np.ndarray:
    return NeighborIndex(rows, "dtw", window=window).query(queries, 1)[1][:, 0]


def search_aeon(rows: np.ndarray, queries: np.ndarray, window: int | None) -> np.ndarray:
    window_fraction = None if window is None else (window + 0.5) / rows.shape[1]
    model = KNeighborsTimeSeriesClassifier(distance="dtw", distance_params={"window": window_fraction}, n_jobs=-1)
    return model.fit(rows, np.arange(len(rows)) % 2).kneighbors(queries, return_distance=False)[:, 0]


def search_dtaidistance(rows: np.ndarray, queries: np.ndarray, window: int | None) -> np.ndarray:
    block = (0, len(queries)), (len(queries), len(queries) + len(rows))
    band = None if window is None else window + 1
    matrix = dtw.distance_matrix_fast(np.vstack([queries, rows]), window=band, block=block, compact=True)
    return np.reshape(matrix, (len(queries), -1)).argmin(axis=1)


def iter_workloads():
    """Yield (name, rows, queries, window) for random walks and for each public data set that is present."""
    walks = np.random.default_rng(0).normal(size=(3000 + MAX_QUERIES, 100)).cumsum(axis=1)
    yield "random walks", walks[MAX_QUERIES:], walks[:MAX_QUERIES], 10
    for entry in (
        json.loads((SERIES_DIRECTORY / "manifest.json").read_text())["sets"] if SERIES_DIRECTORY.exists() else []
    ):
        files = (SERIES_DIRECTORY / f"{entry['name']}_{split}.csv" for split in ("train", "test"))
        rows, queries = (np.loadtxt(file, delimiter=",", skiprows=1)[:, 1:].copy() for file in files)
        for window in entry["length"] // 10, None:
            # The peers take minutes over all queries of the longest series.
            yield entry["name"], rows, queries[: 2 + 300_000_000 // (rows.size * rows.shape[1])], window


def main() -> None:
    print(
        "| series | rows x queries x length | window | nearkin | aeon | dtaidistance | ratio |\n" + "| --- " * 7 + "|"
    )
    ratios = []
    for name, rows, queries, window in iter_workloads():
        times, expected = [], search_nearkin(rows, queries, window)
        for search in search_nearkin, search_aeon, search_dtaidistance:
            np.testing.assert_array_equal(search(rows, queries[:10], window), expected[:10])
            times.append(measure_best_time(partial(search, rows, queries, window), time_budget=0.2))
        ratios.append(min(times[1:]) / times[0])
        shape = f"{len(rows)} x {len(queries)} x {rows.shape[1]}"
        print(
            f"| {name} | {shape} | {window} | {' | '.join(map(format_duration, times))} | {ratios[-1]:.0f} |",
            flush=True,
        )
    print(f"\nGeometric mean {compute_geometric_mean(ratios):.0f}, least {min(ratios):.1f}")


if __name__ == "__main__":
    main()
