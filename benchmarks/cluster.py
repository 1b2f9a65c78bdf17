"""Benchmark nearkin on a local Dask cluster. docs/cluster.md discusses the results.

python benchmarks/cluster.py speed JOB SIDE   one side of a comparison: JOB is index, sharded or queries; SIDE is 1 (a
                                              process of two threads) or 2 (two workers of one thread)
python benchmarks/cluster.py memory           tables larger than a worker's memory, and the caller's peak memory
python benchmarks/cluster.py learned          the sharded learned model's error over that of one machine
python benchmarks/cluster.py costs            the constants of the cost model
"""

import argparse
import resource
import subprocess
import sys
import time
from contextlib import contextmanager, nullcontext

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import psutil
from scipy.optimize import nnls

import nearkin
from nearkin.distributed import ShardedIndex
from nearkin.distributed import _tasks as tasks

N_NEIGHBORS = 10


def make_block(seed: int, row_count: int, column_count: int) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal((row_count, column_count), np.float32)


def make_table(seed: int, row_count: int, column_count: int) -> pd.DataFrame:
    """Return `column_count` standard normal features and a noisy nonlinear target `y`."""
    values = make_block(seed, row_count, column_count + 1)
    y = np.sin(2 * values[:, 0]) * values[:, 1] + np.abs(values[:, 2]) + 0.3 * values[:, -1]
    return pd.DataFrame(values[:, :-1], columns=[f"c{index}" for index in range(column_count)]).assign(y=y)


def make_dask_array(partition_count: int, row_count: int, column_count: int) -> da.Array:
    shape = (row_count // partition_count, column_count)
    return da.concatenate(
        [
            da.from_delayed(tasks.create_task(make_block, seed, *shape), shape, np.float32)
            for seed in range(partition_count)
        ]
    )


def make_dask_table(partition_count: int, row_count: int, column_count: int, seed: int = 0) -> dd.DataFrame:
    return dd.from_map(
        make_table,
        range(seed, seed + partition_count),
        args=(row_count // partition_count, column_count),
        meta=make_table(0, 0, column_count),
    )


def make_pandas_table(partition_count: int, row_count: int, column_count: int, seed: int = 0) -> pd.DataFrame:
    """Return the rows of `make_dask_table` as one in-memory table."""
    return pd.concat(
        [
            make_table(seed + partition_index, row_count // partition_count, column_count)
            for partition_index in range(partition_count)
        ],
        ignore_index=True,
    )


@contextmanager
def print_elapsed_time(name: str):
    start = time.perf_counter()
    yield
    print(f"{name}: {time.perf_counter() - start:.2f} s", flush=True)


def get_peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def measure_speed(job: str, side: int, row_count: int, query_count: int, column_count: int, shard_count: int) -> None:
    """Time `job` in one process (`side` 1) or on two workers (`side` 2). Both sides print the same checksum.

    A short job runs first, so that the timed queries exclude loading the kernels.
    """
    estimator, partition_count = nearkin.KNeighborsRegressor(N_NEIGHBORS, n_jobs=2), 16

    def fit_model():
        if job == "index" and side == 1:
            return nearkin.NeighborIndex(
                make_dask_array(shard_count, row_count, column_count).compute(scheduler="sync"), n_jobs=2
            )
        if job == "index":
            return ShardedIndex(make_dask_array(shard_count, row_count, column_count))
        if job == "sharded" and side == 2:
            return nearkin.distributed.fit(estimator, make_dask_table(shard_count, row_count, column_count), "y")
        table = make_pandas_table(shard_count, row_count, column_count)
        estimator.fit(table.drop(columns="y"), table["y"]).flags(table[:1])
        return estimator

    def compute_checksum(model, batch_size: int) -> float:
        if job == "index":
            return model.query(make_block(99, batch_size, column_count), N_NEIGHBORS)[1].sum()
        if side == 2:
            frame = nearkin.distributed.predict(model, make_dask_table(partition_count, batch_size, column_count, 99))
            return frame["prediction"].compute().to_numpy().sum()
        queries = make_pandas_table(partition_count, batch_size, column_count, 99)
        predictions = model.predict(queries)
        model.predict_interval(queries), model.flags(queries)
        return predictions.sum()

    with tasks.start_local_cluster(2, 1) if side == 2 else nullcontext():
        with print_elapsed_time("fit"):
            model = fit_model()
        with print_elapsed_time("short job"):
            compute_checksum(model, 4000)
        with print_elapsed_time(f"{query_count:,} queries"):
            print(f"checksum {compute_checksum(model, query_count):.10g}")


def measure_peak_memory(job: str, row_count: int, column_count: int, worker_count: int, limit_megabytes: int) -> None:
    """Run `job` on workers limited to `limit_megabytes` each, and print the caller's and workers' peak memory."""
    partition_count = max(worker_count, row_count // 125_000)
    row_count -= row_count % partition_count
    with tasks.start_local_cluster(worker_count, 1, memory_limit=f"{limit_megabytes}MB") as client:
        initial_workers = set(client.nthreads())
        if job == "index":
            byte_count, last_rows = (
                4 * row_count * column_count,
                make_block(partition_count - 1, row_count // partition_count, column_count)[-100:],
            )
            index = ShardedIndex(make_dask_array(partition_count, row_count, column_count))
            nearest_row_ids = index.query(last_rows, N_NEIGHBORS)[1][:, 0]
        else:
            byte_count, last_rows = (
                8 * row_count * column_count,
                make_table(partition_count - 1, row_count // partition_count, column_count)[-100:],
            )
            model = nearkin.distributed.fit(
                nearkin.KNeighborsRegressor(N_NEIGHBORS), make_dask_table(partition_count, row_count, column_count), "y"
            )
            nearest_row_ids = model.kneighbors(last_rows)[1][:, 0]
        assert (nearest_row_ids == np.arange(row_count - 100, row_count)).all(), (
            "each of the last 100 rows must be its own nearest neighbour"
        )
        peak_megabytes = client.run(lambda: __import__("resource").getrusage(0).ru_maxrss / 1024)
        print(
            f"{job}: {row_count:,} rows, {byte_count / 1e6:,.0f} MB, "
            f"on {worker_count} workers of {limit_megabytes} MB: "
            f"caller {get_peak_megabytes():.0f} MB, largest worker {max(peak_megabytes.values()):.0f} MB, "
            f"{len(initial_workers - set(peak_megabytes))} restarted"
        )


def measure_memory(job: str, column_count: int) -> None:
    """Run `measure_peak_memory` for two table sizes, each in a new process because peak RSS never decreases."""
    for row_count in (500_000, 5_000_000) if job == "index" else (250_000, 2_500_000):
        subprocess.run(
            [sys.executable, __file__, "memory", job, f"--rows={row_count}", f"--columns={column_count}"], check=True
        )


def measure_learned_error(row_count: int, column_count: int, shard_count: int) -> None:
    """Print the test errors of the learned model, fitted on shards and on one machine."""
    table, test = make_pandas_table(shard_count, row_count, column_count), make_table(99, 20_000, column_count)
    for estimator in nearkin.NearkinRegressor(), nearkin.NearkinClassifier():
        is_classifier = isinstance(estimator, nearkin.NearkinClassifier)
        train, test_table = (
            frame.assign(y=np.digitize(frame["y"], [0.3, 1.2])) if is_classifier else frame for frame in (table, test)
        )
        with tasks.start_local_cluster(2, 1):
            sharded = nearkin.distributed.fit(estimator, dd.from_pandas(train, npartitions=shard_count), "y")
            models = sharded, estimator.fit(train.drop(columns="y"), train["y"])
            if is_classifier:
                residuals = [model.predict_proba(test_table) - np.eye(3)[test_table["y"]] for model in models]
            else:
                residuals = [model.predict(test_table) - test_table["y"].to_numpy() for model in models]
        sharded_error, local_error = (np.sqrt(np.sum(values**2) / len(values)) for values in residuals)
        print(
            f"{type(estimator).__name__}: sharded {sharded_error:.4f}, "
            f"one machine {local_error:.4f}, ratio {sharded_error / local_error:.4f}"
        )


def fit_cost_model() -> None:
    """Fit the cost model's CPU seconds and bytes sent between workers by non-negative least squares over job shapes."""
    shapes = [(100, 16, 8, 2), (100, 16, 8, 16), (400, 16, 8, 4), (100, 8, 32, 2), (100, 24, 32, 8), (400, 8, 32, 16)]
    shapes += [(200, 16, 64, 2), (400, 4, 64, 4), (100, 12, 64, 12)]
    measurements = []
    with tasks.start_local_cluster(2, 1) as client:
        workers = [psutil.Process(pid) for pid in client.run(lambda: __import__("os").getpid()).values()]

        def get_resource_usage() -> np.ndarray:
            sent_bytes = client.run(lambda dask_worker: dask_worker.transfer_outgoing_bytes_total)
            return np.array(
                [sum(sum(worker.cpu_times()[:2]) for worker in workers), time.process_time(), sum(sent_bytes.values())]
            )

        for row_thousands, query_thousands, column_count, shard_count in shapes[:1] + shapes:
            row_count, query_count = 1000 * row_thousands, 1000 * query_thousands
            model = nearkin.distributed.fit(
                nearkin.KNeighborsRegressor(N_NEIGHBORS), make_dask_table(shard_count, row_count, column_count), "y"
            )
            before = get_resource_usage()
            nearkin.distributed.predict(model, make_dask_table(2, query_count, column_count, 99))[
                "prediction"
            ].sum().compute()
            measurements.append([row_count, query_count, column_count, shard_count, *(get_resource_usage() - before)])
            template = (
                "{:,} rows, {:,} queries, {} columns, {} shards: workers {:.2f} s, scheduler {:.2f} s, {:,.0f} bytes"
            )
            print(template.format(*measurements[-1]), flush=True)
    n, m, d, s, worker_seconds, scheduler_seconds, sent_bytes = np.array(measurements[1:]).T
    for name, observed, terms in (
        ("workers' seconds", worker_seconds, {"m n d": m * n * d, "m S": m * s, "m d": m * d}),
        ("scheduler's seconds", scheduler_seconds, {"m S": m * s, "m": m}),
        ("bytes", sent_bytes, {"m S": m * s, "m d": m * d}),
    ):
        design_matrix = np.column_stack(list(terms.values())) / observed[:, None]
        constants = nnls(design_matrix, np.ones(len(observed)))[0]
        formula = " + ".join(f"{constant:.2g} {term}" for constant, term in zip(constants, terms, strict=True))
        print(f"{name} = {formula}; worst misfit {np.abs(design_matrix @ constants - 1).max():.0%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("benchmark", choices=["speed", "memory", "learned", "costs"])
    parser.add_argument("job", nargs="?", choices=["index", "sharded", "queries"], default="index")
    parser.add_argument("side", nargs="?", type=int, choices=[1, 2], default=2)
    for name, default in {"rows": 0, "queries": 100_000, "columns": 0, "shards": 4}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    if options.benchmark == "speed":
        measure_speed(
            options.job, options.side, options.rows or 800_000, options.queries, options.columns or 48, options.shards
        )
    elif options.benchmark == "memory" and options.rows:
        measure_peak_memory(options.job, options.rows, options.columns or 64, worker_count=6, limit_megabytes=1000)
    elif options.benchmark == "memory":
        measure_memory(options.job, options.columns or 64)
    elif options.benchmark == "learned":
        measure_learned_error(options.rows or 400_000, options.columns or 6, options.shards)
    else:
        fit_cost_model()
