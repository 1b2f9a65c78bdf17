"""Tests on a real cluster: two worker processes on the loopback interface."""

import os
import signal
import socket
import ssl
import subprocess
import sys
import time
from contextlib import suppress

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import psutil
import pytest
from command import run_cli
from distributed import Future
from numpy.testing import assert_array_equal
from sharding import fit_local_and_sharded, make_tied_table, predict_distributed_outputs, predict_outputs

import nearkin
from nearkin import KNeighborsClassifier, KNeighborsRegressor, NearkinError, NeighborIndex
from nearkin.distributed import ShardedIndex
from nearkin.distributed import _tasks as tasks

FEATURES = ["a", "b", "colour", "day"]
TABLE, QUERIES = make_tied_table(900).fillna({"b": 1.0}), make_tied_table(120, seed=1)[FEATURES].dropna()


@pytest.fixture(scope="module")
def cluster():
    KNeighborsClassifier(columns=FEATURES).fit(TABLE, TABLE["kind"]).flags(QUERIES)  # Fills the kernel cache.
    with tasks.start_local_cluster(worker_count=2, threads_per_worker=1) as client:
        yield client


def get_shard_workers(cluster):
    return {key: workers for key, workers in cluster.who_has().items() if str(key).startswith(tasks.SHARD_TASK_PREFIX)}


def test_cluster_listens_only_on_loopback(cluster):
    processes = [psutil.Process(), *map(psutil.Process, cluster.run(os.getpid).values())]
    listeners = [
        connection for process in processes for connection in process.net_connections() if connection.status == "LISTEN"
    ]
    assert {listener.laddr.ip for listener in listeners} == {"127.0.0.1"}


@pytest.mark.usefixtures("cluster", "small_sample")
@pytest.mark.parametrize(
    "shard_count", [pytest.param(1, marks=pytest.mark.slow), 3, pytest.param(17, marks=pytest.mark.slow)]
)
def test_sharded_results_match_single_machine(shard_count):
    rows, queries = TABLE[["a", "b", "day"]].to_numpy(), QUERIES[["a", "b", "day"]].to_numpy()
    index = ShardedIndex(da.from_array(rows, chunks=(-(-len(rows) // shard_count), 3)))
    assert_array_equal(index.query(queries, 60), NeighborIndex(rows).query(queries, 60))
    for estimator, target in (
        (KNeighborsRegressor(4, weights="triangular", scale="range", time="day", columns=FEATURES), "price"),
        (KNeighborsClassifier(2, group="house", columns=FEATURES), "kind"),
    ):
        single, sharded = fit_local_and_sharded(estimator, TABLE, target, shard_count)
        assert_array_equal(predict_outputs(sharded, QUERIES), predict_outputs(single, QUERIES))
        assert_array_equal(predict_distributed_outputs(sharded, QUERIES, 1), predict_outputs(single, QUERIES))
    if shard_count < 17:
        assert_array_equal(sharded.kneighbors(), single.kneighbors())


@pytest.mark.slow
def test_shards_are_distributed_evenly_and_never_transferred(cluster, monkeypatch):
    monkeypatch.setattr("nearkin.distributed._gather.MIN_BATCH_SIZE", 10)
    table = pd.DataFrame({"x": np.arange(400.0), "y": 1.0})
    sharded = nearkin.distributed.fit(KNeighborsRegressor(), dd.from_pandas(table, npartitions=4), "y")
    keys = [shard.key for shard in sharded.model_.index.shards.persisted_shards]
    shard_workers = [get_shard_workers(cluster)[key] for key in keys]
    assert sorted(shard_workers) == sorted((worker,) for worker in 2 * list(cluster.nthreads()))
    # While one worker is busy, Dask would by default copy its shards to the other.
    blocking_task = cluster.submit(time.sleep, 1.5, workers=shard_workers[0], pure=False)
    assert predict_distributed_outputs(sharded, table[["x"]][::4]).tolist() == [[1.0]] * 100
    blocking_task.result()
    transfers = cluster.run(
        lambda dask_worker: [key for transfer in dask_worker.transfer_incoming_log for key in transfer["keys"]]
    )
    assert not set(keys) & set().union(*transfers.values())


def test_model_is_transferred_to_each_worker_once(cluster):
    single = KNeighborsRegressor(columns=FEATURES).fit(TABLE, TABLE["price"])
    before = set(cluster.who_has())
    lazy_frame = nearkin.distributed.predict(single, dd.from_pandas(QUERIES, npartitions=12))
    assert_array_equal(lazy_frame["prediction"].compute(), single.predict(QUERIES))
    (key,) = (key for key in set(cluster.who_has()) - before if str(key).startswith(tasks.BROADCAST_TASK_PREFIX))
    # Dask runs its memory manager every 2 s. It must drop spare replicas of other data, but none of the model.
    model_future, other_future = Future(key, cluster), cluster.scatter("other data", broadcast=True)
    for _ in range(2):
        for worker in cluster.nthreads():
            cluster.submit(id, model_future, workers=[worker], pure=False).result()
        cluster.amm.run_once()
    replicas = cluster.who_has()
    assert (len(replicas[key]), len(replicas[other_future.key])) == (2, 1)
    transfers = cluster.run(
        lambda dask_worker: sum(key in transfer["keys"] for transfer in dask_worker.transfer_incoming_log)
    )
    assert sum(transfers.values()) <= 1  # One worker gets it from the scheduler, and the other from that worker.


@pytest.mark.slow
def test_model_fitted_by_the_command_loads_on_a_cluster_of_another_size(cluster, tmp_path):
    dd.from_pandas(TABLE[[*FEATURES, "price"]], npartitions=12).to_parquet(tmp_path / "table", write_index=False)
    fit_arguments = ("fit", tmp_path / "table", "--target", "price", "-k", "3", "-o")
    assert run_cli(*fit_arguments, tmp_path / "single").status == 0
    security = cluster.security
    credentials = {"cert": security.tls_client_cert, "key": security.tls_client_key}
    with dask.config.set(
        {"distributed.comm.tls.ca-file": security.tls_ca_file, "distributed.comm.tls.client": credentials}
    ):
        assert run_cli(*fit_arguments, tmp_path / "sharded", "--scheduler", cluster.scheduler.address).status == 0
    # With CPU_COUNT = 1, the command's local cluster has one worker.
    script = "import dask.system; dask.system.CPU_COUNT = 1; from nearkin._cli.main import main; exit(main())"
    predict_arguments = ["predict", tmp_path / "sharded", tmp_path / "table", "--scheduler", "local"]
    process = subprocess.run(
        [sys.executable, "-c", script, *predict_arguments], capture_output=True, text=True, check=True
    )
    assert (0, process.stdout, process.stderr) == run_cli("predict", tmp_path / "single", tmp_path / "table")


def test_worker_version_mismatch_is_rejected(cluster, monkeypatch):
    monkeypatch.setattr(nearkin, "__version__", "0.0.1")
    with pytest.raises(NearkinError, match=r"This is nearkin 0\.0\.1, but the worker .* has version"):
        ShardedIndex(da.ones((4, 2)))


@pytest.mark.slow
def test_killing_a_worker_during_a_query_changes_no_result(cluster, monkeypatch, tmp_path):
    monkeypatch.setattr("nearkin.distributed._gather.MIN_BATCH_SIZE", 30)
    rows = TABLE[["a", "b", "day"]].to_numpy()
    index = ShardedIndex(da.from_array(rows, chunks=(300, 3)))
    single, sharded = fit_local_and_sharded(
        KNeighborsRegressor(weights="distance", columns=FEATURES), TABLE, "price", 3
    )
    (worker_address,) = get_shard_workers(cluster)[sharded.model_.index.shards.persisted_shards[0].key]
    worker_pid = cluster.run(os.getpid)[worker_address]

    def install_kill_on_third_search(marker_path):
        from nearkin.distributed._shard import Shard

        search, calls = Shard.find_candidates, []

        def search_or_kill(*args):
            calls.append(1)
            if len(calls) == 3:
                marker_path.touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return search(*args)

        Shard.find_candidates = search_or_kill

    cluster.run(install_kill_on_third_search, tmp_path / "died", workers=[worker_address])
    assert_array_equal(predict_distributed_outputs(sharded, QUERIES), predict_outputs(single, QUERIES))
    assert (tmp_path / "died").exists()
    assert worker_pid not in cluster.run(os.getpid).values()
    assert_array_equal(index.query(rows[:50], 9), NeighborIndex(rows).query(rows[:50], 9))


@pytest.mark.slow
def test_fit_without_a_client_uses_the_threaded_scheduler():
    script = (
        "import dask.dataframe as dd, pandas as pd, nearkin;"
        "table = pd.DataFrame({'x': range(40), 'y': range(40)});"
        "model = nearkin.distributed.fit(nearkin.KNeighborsRegressor(1), dd.from_pandas(table, npartitions=2), 'y');"
        "print(model.predict(table[7:8]))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True, timeout=300).strip() == "[7.]"


def test_local_cluster_rejects_a_client_without_its_certificate():
    with tasks.start_local_cluster(worker_count=1, threads_per_worker=1) as client:
        assert client.submit(abs, -1).result() == 1
        addresses = [client.scheduler.address, *client.nthreads()]
        assert all(address.startswith("tls://127.0.0.1:") for address in addresses)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        for address in addresses:
            with (
                socket.create_connection(("127.0.0.1", int(address.rpartition(":")[2])), timeout=60) as connection,
                suppress(ssl.SSLError, ConnectionError),
                context.wrap_socket(connection) as stream,
            ):
                assert stream.recv(1) == b"", "The server began Dask's handshake."
        outcome = run_cli("predict", "model", "--set", "a=1", "--scheduler", client.scheduler.address)
        assert "needs certificates" in outcome.error
