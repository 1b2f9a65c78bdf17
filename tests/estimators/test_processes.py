"""Prediction in a forked process, and the lifetime of the worker subprocess."""

import multiprocessing
import os
import select
import subprocess
import sys
from datetime import date

import numpy as np
import polars as pl
import pytest
from models import COLUMN_OPTIONS, make_mixed_table

from nearkin import Filter, KNeighborsRegressor, NearkinError
from nearkin._table import fork_safety

requires_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="requires os.fork")
pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


def call_in_forked_child(function):
    """Return the result of `function` in a forked child, which is daemonic like a `multiprocessing.Pool` worker."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=lambda: sender.send(function()), daemon=True)
    child.start()
    sender.close()
    try:
        assert receiver.poll(timeout=120), "The child process is deadlocked."
        return receiver.recv()
    finally:
        child.kill()
        child.join()


@pytest.fixture(scope="module")
def model_and_table():
    X, y, _ = make_mixed_table(6000)
    X = X.with_columns(kind=pl.col("colour").cast(pl.Categorical), y=y)
    return KNeighborsRegressor(**COLUMN_OPTIONS).fit(X.drop("y"), X["y"]), X


@requires_fork
@pytest.mark.parametrize("query_type", ["polars", "pandas", "series", "formatted text"])
def test_forked_child_predicts_as_its_parent_does(model_and_table, query_type):
    model, X = model_and_table
    query = {
        "polars": X,
        "pandas": X.to_pandas(),
        "series": X[:5].to_dict(),
        "formatted text": X.row(0, named=True) | {"size": "1,400", "sold": "3 March 2020", "garden": "yes"},
    }[query_type]

    def predict_all():
        among = Filter(values={"sold": ["2020-03-03", date(2020, 3, 4)]})
        return model.predict(query).tolist(), model.flags(query), str(model.predict(query, among=among))

    expected = predict_all()
    assert call_in_forked_child(predict_all) == expected


@requires_fork
def test_forked_child_receives_errors(model_and_table):
    model, X = model_and_table

    def get_error_location():
        with pytest.raises(NearkinError, match="not a number") as error_info:
            model.predict(X.row(0, named=True) | {"size": "large"})
        return error_info.value.row, error_info.value.column

    assert call_in_forked_child(get_error_location) == (0, "size")


@requires_fork
def test_forked_child_starts_no_worker_for_typed_values():
    model = KNeighborsRegressor(1).fit(pl.DataFrame({"x": np.arange(4.0), "kind": list("abab")}), [0, 1, 2, 3])
    result = call_in_forked_child(lambda: (model.predict({"x": 3, "kind": "b"})[0], fork_safety._proxy._worker))
    assert result == (3, None)


@pytest.mark.skipif(os.name != "posix", reason="requires inheritable descriptors")
def test_worker_process_exits_when_its_parent_is_killed(tmp_path):
    """The worker writes to a FIFO, whose reader sees the end of the file only when the worker has exited."""
    os.mkfifo(fifo_path := tmp_path / "fifo")
    job = f"import time; pipe = open({str(fifo_path)!r}, 'w'); print('busy', file=pipe, flush=True); time.sleep(3000)"
    program = (
        "import time; from nearkin._runtime.worker_process import WorkerProcess\n"
        f"worker = WorkerProcess(); worker.submit_call(exec, {job!r}); time.sleep(3000)"
    )
    with subprocess.Popen([sys.executable, "-c", program]) as parent, open(fifo_path) as fifo:
        assert fifo.readline() == "busy\n"
        parent.kill()
        assert select.select([fifo], [], [], 60)[0], "The worker process outlived its parent."
        assert fifo.read() == ""


@pytest.mark.slow
def test_fit_works_in_a_thread_that_outlives_the_main_thread():
    program = """
import threading, numpy as np
from nearkin import KNeighborsRegressor, NearkinRegressor
def fit_models():
    threading.main_thread().join()
    x = np.random.default_rng(0).normal(size=20_000)  # Enough rows to be read in parallel.
    KNeighborsRegressor().fit({"a": x, "b": -x}, x).predict({"a": x, "b": x})
    NearkinRegressor().fit({"a": x[:50]}, x[:50])
    print("fitted")
threading.Thread(target=fit_models).start()
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stdout == "fitted\n", result.stderr
