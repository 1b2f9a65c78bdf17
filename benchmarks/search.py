"""Time build + query at k=10 on eleven float32 workloads, beside the fastest peer, and check results and memory.

python benchmarks/search.py [NUMBER ...]
"""

import sys
import tracemalloc
from functools import partial

import numpy as np
from search_data import check_neighbors, compute_agreement, load_workload
from search_peers import QuerySpec, time_peers
from timing import compute_geometric_mean, format_duration, measure_best_time

from nearkin import NeighborIndex

WORKLOADS = [
    ("uniform", 1_000_000, 200_000, 2),
    ("uniform", 1_000_000, 200_000, 3),
    ("gaussian", 200_000, 20_000, 8),
    ("clustered", 200_000, 20_000, 16),
    ("gaussian", 100_000, 10_000, 16),
    ("clustered", 100_000, 10_000, 64),
    ("gaussian", 100_000, 10_000, 128),
    ("clustered", 50_000, 5_000, 784),
    ("protein", 0, 9_000, 0),
    ("adult", 0, 10_000, 0),
    ("mnist_5k", 0, 1_000, 0),
]


def build_and_query(rows: np.ndarray, queries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return NeighborIndex(rows).query(queries, 10)


def measure_working_memory(rows: np.ndarray, queries: np.ndarray) -> float:
    """Return the peak memory, excluding the result, as a multiple of the size of `rows` and `queries`.

    Kernels allocate nothing, so tracemalloc sees every allocation through NumPy.
    """
    tracemalloc.start()
    result_bytes = sum(array.nbytes for array in build_and_query(rows, queries))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return (peak_bytes - result_bytes) / (rows.nbytes + queries.nbytes)


def measure_fraction_of_peak() -> float:
    """Return brute-force search's multiplications per second over those of a float32 matrix product.

    The rows are high-dimensional Gaussian, so that the search can prune none.
    """
    rows, queries = load_workload("gaussian", 100_000, 6_000, 256, "float32")
    index, square = NeighborIndex(rows, algorithm="brute"), np.ones((4096, 4096), np.float32)
    search_seconds, matmul_seconds = (
        measure_best_time(partial(index.query, queries, 1)),
        measure_best_time(lambda: square @ square),
    )
    return rows.size * len(queries) / search_seconds / (len(square) ** 3 / matmul_seconds)


def main(workload_indices: list[int]) -> None:
    print("| | data | rows x queries x columns | nearkin | fastest peer | ratio | peer exact | memory / data |")
    print("| --- " * 8 + "|")
    ratios = []
    for workload_index in workload_indices or range(len(WORKLOADS)):
        if (data := load_workload(*WORKLOADS[workload_index], "float32")) is None:
            continue
        rows, queries = data
        neighbors = build_and_query(rows, queries)
        check_neighbors(neighbors, rows, queries, "euclidean")
        nearkin_seconds, memory_ratio = (
            measure_best_time(partial(build_and_query, rows, queries), time_budget=0.7),
            measure_working_memory(rows, queries),
        )
        times, peer_indices = time_peers(rows, queries, QuerySpec())
        peer_seconds, peer = min((sum(seconds), name) for name, seconds in times.items())
        ratios.append(peer_seconds / nearkin_seconds)
        print(
            f"| {workload_index} | {WORKLOADS[workload_index][0]} | {len(rows):,} x {len(queries):,} x {rows.shape[1]} "
            f"| {format_duration(nearkin_seconds)} | {peer} {format_duration(peer_seconds)} | {ratios[-1]:.1f} "
            f"| {compute_agreement(neighbors[0], peer_indices, rows, queries):.2%} | {memory_ratio:.1f} |",
            flush=True,
        )
    print(f"\nGeometric mean {compute_geometric_mean(ratios):.1f}, least {min(ratios):.1f}")
    print(f"The scan runs at {measure_fraction_of_peak():.0%} of the machine's float32 matrix-product peak")


if __name__ == "__main__":
    main([int(argument) for argument in sys.argv[1:]])
