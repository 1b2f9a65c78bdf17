"""Time a sample of cases that covers every axis of the search grid, each beside its fastest peer, and check results.

    python benchmarks/search_grid.py [--cells 0-9,20 | --corners] [--forced] [--peers FILE]

Each case is timed twice: build + query, and query alone. A ratio is in brackets if the peer takes under a millisecond.
"""

import argparse
import json
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from search_data import check_neighbors, load_workload
from search_peers import QuerySpec, time_peers
from timing import compute_geometric_mean, format_duration, measure_best_time

from nearkin import NeighborIndex


class GridCase(NamedTuple):
    """One search workload. The first four fields are the leading arguments of `load_workload`."""

    data_name: str
    row_count: int
    query_count: int
    column_count: int
    k: int
    metric: str
    dtype: str
    by_radius: bool = False
    """Whether to run a radius query, with the median k-th neighbour distance as the radius."""


CASES = [
    GridCase("uniform", 1_000, 1, 3, 1, "euclidean", "float64"),
    GridCase("heavy", 1_000, 100, 10, 10, "euclidean", "float32"),
    GridCase("clustered", 1_000, 100_000, 2, 1, "euclidean", "float64"),
    GridCase("uniform", 1_000, 100_000, 20, 10, "cosine", "float32"),
    GridCase("clustered", 1_000, 100, 1000, 100, "euclidean", "float64"),
    GridCase("duplicates", 1_000, 100_000, 5, 100, "manhattan", "float64"),
    GridCase("sorted", 10_000, 100, 1, 10, "euclidean", "float64"),
    GridCase("uniform", 10_000, 1, 100, 10, "cosine", "float64"),
    GridCase("heavy", 10_000, 100_000, 4, 10, "manhattan", "float32"),
    GridCase("uniform", 10_000, 100, 300, 1, "manhattan", "float32"),
    GridCase("clustered", 10_000, 100_000, 2, 10, "haversine", "float64"),
    GridCase("heavy", 10_000, 2_000, 1000, 10, "cosine", "float32"),
    GridCase("uniform", 10_000, 20_000, 30, 100, "euclidean", "float64"),
    GridCase("sorted", 100_000, 100_000, 3, 100, "euclidean", "float32"),
    GridCase("duplicates", 100_000, 100_000, 6, 10, "euclidean", "float64"),
    GridCase("heavy", 100_000, 100, 50, 10, "euclidean", "float64"),
    GridCase("heavy", 100_000, 3_000, 24, 1, "euclidean", "float32"),
    GridCase("clustered", 100_000, 1, 200, 100, "euclidean", "float32"),
    GridCase("clustered", 100_000, 1_000, 40, 10, "manhattan", "float64"),
    GridCase("duplicates", 100_000, 100, 128, 1, "cosine", "float32"),
    GridCase("uniform", 100_000, 100, 2, 100, "haversine", "float32"),
    GridCase("sorted", 100_000, 100, 16, 10, "euclidean", "float32"),
    GridCase("uniform", 1_000_000, 100_000, 1, 1, "euclidean", "float32"),
    GridCase("clustered", 1_000_000, 100_000, 5, 10, "cosine", "float64"),
    GridCase("heavy", 1_000_000, 1, 3, 10, "euclidean", "float64"),
    GridCase("uniform", 1_000_000, 100_000, 2, 1, "haversine", "float64"),
    GridCase("uniform", 1_000_000, 100, 32, 10, "euclidean", "float32"),
    GridCase("duplicates", 1_000_000, 100, 2, 100, "manhattan", "float32"),
    GridCase("uniform", 5_000_000, 100_000, 3, 10, "euclidean", "float32"),
    GridCase("california_housing", 0, 5_000, 0, 10, "euclidean", "float64"),
    GridCase("letter", 0, 5_000, 0, 1, "manhattan", "float32"),
    GridCase("covertype_15k", 0, 3_000, 0, 100, "euclidean", "float64"),
    GridCase("diamonds", 0, 100, 0, 10, "euclidean", "float32"),
    GridCase("spambase", 0, 1_000, 0, 10, "cosine", "float64"),
    GridCase("uniform", 100_000, 100_000, 3, 10, "euclidean", "float64", by_radius=True),
    GridCase("clustered", 100_000, 5_000, 8, 100, "manhattan", "float32", by_radius=True),
    GridCase("uniform", 30_000, 2_000, 64, 10, "euclidean", "float32", by_radius=True),
]
WIDE_CASES = [
    GridCase("sentences", 0, 4_000, 0, 10, "cosine", "float32"),
    GridCase("sentences", 0, 100, 0, 10, "euclidean", "float32"),
    GridCase("gaussian", 150_000, 5_000, 48, 5, "euclidean", "float32"),
    GridCase("uniform", 80_000, 4_000, 200, 10, "cosine", "float32"),
    GridCase("gaussian", 40_000, 3_000, 512, 10, "euclidean", "float32"),
    GridCase("factors", 120_000, 10_000, 25, 10, "euclidean", "float64"),
    GridCase("factors", 50_000, 5_000, 300, 5, "euclidean", "float32"),
    GridCase("walks", 80_000, 8_000, 100, 10, "euclidean", "float32"),
    GridCase("equicorrelated", 100_000, 10_000, 14, 10, "euclidean", "float64"),
]
"""Real sentence embeddings, many independent columns, and strongly correlated columns."""
CASES += WIDE_CASES
CORNER_CASES = [
    GridCase("survey", 20_000, 5_000, 10, 1, "euclidean", "float64"),
    GridCase("survey", 20_000, 5_000, 10, 10, "euclidean", "float64"),
    GridCase("survey", 20_000, 20_000, 13, 10, "manhattan", "float32"),
    GridCase("gaussian", 50_000, 50_000, 1, 1, "euclidean", "float64"),
    GridCase("uniform", 100_000, 100_000, 2, 1, "euclidean", "float64"),
    GridCase("gaussian", 20_000, 100_000, 3, 1, "euclidean", "float32"),
    GridCase("clustered", 200_000, 50_000, 4, 1, "euclidean", "float64"),
    GridCase("clustered", 30_000, 100_000, 2, 1, "haversine", "float64"),
    GridCase("uniform", 50_000, 50_000, 2, 3, "euclidean", "float64", by_radius=True),
    GridCase("sorted", 50_000, 50_000, 4, 5, "euclidean", "float32", by_radius=True),
    GridCase("gaussian", 500_000, 1, 20, 10, "euclidean", "float64"),
    GridCase("gaussian", 500_000, 10, 8, 5, "euclidean", "float32"),
    GridCase("clustered", 200_000, 10, 100, 10, "cosine", "float32"),
    GridCase("uniform", 300_000, 100, 50, 10, "euclidean", "float64"),
]
"""Survey data, k=1 in few dimensions, a small radius, and a large table with few queries."""
CASES += CORNER_CASES
MIN_PEER_SECONDS = 1e-3
"""The summary excludes timings in which the peer takes fewer seconds than this."""


def time_nearkin(rows: np.ndarray, queries: np.ndarray, query_spec: QuerySpec, algorithm: str) -> tuple[float, float]:
    """Check the results of `algorithm`, and return its seconds for (build + query, query alone)."""

    def run_query(index: NeighborIndex):
        return (
            index.query_radius(queries, query_spec.radius) if query_spec.radius else index.query(queries, query_spec.k)
        )

    build_index = partial(NeighborIndex, rows, query_spec.metric, algorithm=algorithm)
    check_neighbors(run_query(index := build_index()), rows, queries, query_spec.metric, query_spec.radius)
    for _ in range(3):  # Repeated queries let the index reach its final search strategy.
        run_query(index)
    return measure_best_time(lambda: run_query(build_index()), repeats=30, time_budget=0.25), measure_best_time(
        partial(run_query, index), repeats=30, time_budget=0.25
    )


def is_too_slow(rows: np.ndarray, queries: np.ndarray, algorithm: str, seconds: float) -> bool:
    """Return whether forcing `algorithm` is estimated to take many times `seconds`."""
    operation_count = len(queries) * len(rows) * (rows.shape[1] + 5)
    return operation_count > 2e12 * seconds if algorithm == "brute" else rows.shape[1] > 64 and operation_count > 2e10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cells", default=f"0-{len(CASES) - 1}", help="numbers and ranges")
    corner_range = f"{len(CASES) - len(CORNER_CASES)}-{len(CASES) - 1}"
    parser.add_argument(
        "--corners", dest="cells", action="store_const", const=corner_range, help=f"cells {corner_range}"
    )
    parser.add_argument("--forced", action="store_true", help='time "auto" against the forced choices, not the peers')
    parser.add_argument("--peers", type=Path, help="keep the peers' times in this file, and use those it holds")
    options = parser.parse_args()
    index_ranges = [[int(end) for end in index_range.split("-")] for index_range in options.cells.split(",")]
    cached_times = json.loads(options.peers.read_text()) if options.peers and options.peers.exists() else {}
    for algorithm in "auto", "kd_tree", "brute":  # Load every kernel.
        NeighborIndex(np.random.default_rng(0).random((4000, 3)).round(1), algorithm=algorithm).query(None, 3)

    print("| | cell | build + query | rival | ratio | query | rival | ratio |\n" + "| --- " * 8 + "|")
    ratios, misses = [], []
    for case_index in (
        case_index for index_range in index_ranges for case_index in range(index_range[0], index_range[-1] + 1)
    ):
        case = CASES[case_index]
        if (data := load_workload(*case[:4], case.dtype, case.metric)) is None:
            continue
        rows, queries = data
        query_spec = QuerySpec(case.metric, case.k)
        if case.by_radius:
            kth_distances = NeighborIndex(rows, case.metric).query(queries[:200], case.k)[0][:, -1]
            query_spec = QuerySpec(case.metric, case.k, float(np.median(kth_distances)))
        time.sleep(0.05)  # Wait for the peers' threads to stop spinning.
        nearkin_seconds = time_nearkin(rows, queries, query_spec, "auto")
        if options.forced:
            algorithms = [
                choice for choice in ("kd_tree", "brute") if not is_too_slow(rows, queries, choice, nearkin_seconds[0])
            ]
            peer_times = {choice: time_nearkin(rows, queries, query_spec, choice) for choice in algorithms}
        elif (peer_times := cached_times.get(repr(case))) is None:
            times = time_peers(rows, queries, query_spec)[0]
            peer_times = cached_times[repr(case)] = {
                name: (build_seconds + query_seconds, query_seconds)
                for name, (build_seconds, query_seconds) in times.items()
            }
        if options.peers:
            options.peers.write_text(json.dumps(cached_times))
        line = f"| {case_index} | {case.data_name} {len(rows):,} x {len(queries):,} x {rows.shape[1]} {case.metric} "
        line += f"{'radius ~' if case.by_radius else 'k='}{case.k} {case.dtype} |"
        for phase, name in enumerate(["build + query", "query"]):
            peer_seconds, peer = min((times[phase], peer) for peer, times in peer_times.items())
            ratio, is_counted = peer_seconds / nearkin_seconds[phase], peer_seconds >= MIN_PEER_SECONDS
            is_miss = is_counted and ratio < (1 / 1.25 if options.forced else 2 if peer_seconds > 0.01 else 1)
            ratios += [ratio] * is_counted
            misses += [f"{case_index} {name}"] * is_miss
            ratio_text = f"{ratio:.2f}{' miss' * is_miss}" if is_counted else f"({ratio:.2f})"
            line += (
                f" {format_duration(nearkin_seconds[phase])} | {peer} {format_duration(peer_seconds)} | {ratio_text} |"
            )
        print(line, flush=True)
    if ratios:
        print(
            f"\nGeometric mean {compute_geometric_mean(ratios):.2f} over {len(ratios)}, without those in brackets.",
            end=" ",
        )
        print(f"Misses: {', '.join(misses) or 'none'}")


if __name__ == "__main__":
    main()
