"""One fitted model, used from many threads and processes."""

import multiprocessing
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import joblib
import pytest
from marks import mark_slow
from models import ESTIMATORS, fit_named_estimator, get_fitted_model, make_mixed_table, predict_outputs

BATCHES = [make_mixed_table(row_count, seed)[0] for seed, row_count in enumerate([1, 3000, 7, 400, 1, 50], 1)]


def predict_all(model, table):
    uncertainty = model.predict_set(table) if hasattr(model, "classes_") else model.predict_interval(table)
    return predict_outputs(model, table).tolist(), uncertainty.tolist(), model.flags(table)


@pytest.mark.parametrize("name", ["tuned regressor", "classic classifier", mark_slow("learned regressor")])
def test_threads_share_a_model_from_its_first_use(name):
    shared_model, serial_model = (fit_named_estimator(name, *make_mixed_table(300)) for _ in range(2))
    with ThreadPoolExecutor(6) as pool:
        actual = list(pool.map(lambda table: predict_all(shared_model, table), BATCHES * 2))
    assert actual == [predict_all(serial_model, table) for table in BATCHES] * 2


@pytest.mark.parametrize("name", ESTIMATORS)
def test_prediction_is_independent_of_its_batch(name):
    model, table = get_fitted_model(name), BATCHES[3]
    assert [predict_outputs(model, table[row])[0].tolist() for row in range(0, 400, 23)] == predict_outputs(
        model, table
    )[::23].tolist()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("name", ["tuned regressor", "learned regressor"])
def test_forked_child_predicts(name):
    table, y, _ = make_mixed_table(4000, missing_fraction=0)
    X = table["size", "hour", "lat"].to_numpy()
    model = ESTIMATORS[name]().fit(X[:300], y[:300])
    expected = model.predict(X)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: os._exit(0 if (model.predict(X) == expected).all() else 1), daemon=True
    )
    child.start()
    child.join(120)
    assert child.exitcode == 0


@pytest.mark.slow
def test_joblib_workers_predict_from_read_only_arrays():
    models = [get_fitted_model("classic classifier"), get_fitted_model("learned regressor")]
    expected = [predict_outputs(model, BATCHES[3]).tolist() for model in models]
    calls = (joblib.delayed(getattr(model, "predict_proba", model.predict))(BATCHES[3]) for model in models)
    actual = joblib.Parallel(2, max_nbytes=0)(calls)
    assert [predictions.reshape(400, -1).tolist() for predictions in actual] == expected


@pytest.mark.slow
@pytest.mark.parametrize("estimator", ["KNeighborsRegressor('auto', scale='auto')", "NearkinRegressor()"])
def test_sigint_interrupts_a_long_fit(estimator):
    script = f"""
import numpy as np
from nearkin import *
X = np.random.default_rng(0).normal(size=(100_000, 40))
{estimator}.fit(X[:300], X[:300, 0])
print("fitting", flush=True)
while True:
    {estimator}.fit(X, X[:, 0])
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            with pytest.raises(subprocess.TimeoutExpired):
                process.wait(2)
            process.send_signal(signal.SIGINT)
            assert b"KeyboardInterrupt" in process.communicate(timeout=120)[1]
        finally:
            process.kill()
