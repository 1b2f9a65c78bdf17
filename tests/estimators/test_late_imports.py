"""`import nearkin` suffices for a first use in a forked child, or in a thread that outlives the main thread."""

import os
import subprocess
import sys

import pytest

from nearkin import KNeighborsRegressor


def run_program(program, directory):
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, cwd=directory)
    assert result.stdout == "2.0\n", result.stderr


def test_first_use_in_a_thread_that_outlives_the_main_thread(tmp_path):
    program = """
import threading, nearkin
def fit_model():
    threading.main_thread().join()
    nearkin.KNeighborsRegressor(1).fit([[0], [1]], [1, 2]).save("model")
    print(nearkin.load("model").predict([[1]])[0])
threading.Thread(target=fit_model).start()
"""
    run_program(program, tmp_path)


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="requires os.fork")
def test_first_use_in_a_forked_child(tmp_path):
    KNeighborsRegressor(1).fit({"x": [0, 1400.5]}, [1, 2]).save(tmp_path / "model")
    program = """
import os, signal, nearkin, polars
polars.Series(["a"]).str.contains("a")
if os.fork():
    os.wait()
else:
    signal.alarm(300)  # Ends a deadlocked child.
    print(nearkin.load("model").predict({"x": "1,400.5"})[0])
"""
    run_program(program, tmp_path)
