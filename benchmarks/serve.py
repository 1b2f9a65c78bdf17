"""Measure the server's throughput beside the same server around scikit-learn's kNN, and its stability under load.

python benchmarks/serve.py [--load-seconds 60]
"""

import argparse
import json
import multiprocessing
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.client import HTTPConnection
from itertools import count, cycle
from pathlib import Path
from statistics import median
from urllib.parse import urlsplit

import numpy as np
import pandas as pd
import psutil

import nearkin

TABLE_PATH = Path(__file__).parents[1] / "examples" / "sacramento.csv"
CLIENT_COUNT = 16


def serve_nearkin(path, port_queue):
    from nearkin._serve.server import run_server

    run_server(path, "127.0.0.1", 0, None, lambda url: port_queue.put(urlsplit(url).port))


def serve_pipeline(stored, port_queue):
    """Serve a scikit-learn pipeline fitted on `stored`, with nearkin's middleware, parser, executor and uvicorn.

    Responses hold only predictions, without intervals or flags. The port is put on `port_queue`.
    """
    from fastapi import FastAPI, Request, Response
    from pydantic_core import to_json
    from sklearn.compose import make_column_transformer
    from sklearn.neighbors import KNeighborsRegressor
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder, StandardScaler

    from nearkin._serve import api, executors, guards, server

    one_hot = OneHotEncoder(handle_unknown="ignore", sparse_output=False), ["city", "zip", "type"]
    pipeline = make_pipeline(make_column_transformer(one_hot, remainder=StandardScaler()), KNeighborsRegressor())
    pipeline.fit(stored.drop(columns="price"), stored["price"])

    def predict_json(rows):
        return to_json(
            {
                "predictions": [
                    {"prediction": prediction} for prediction in pipeline.predict(pd.DataFrame(rows)).tolist()
                ]
            }
        )

    app = FastAPI()
    app.add_middleware(guards.SecurityMiddleware, token=None)

    @app.post("/predict")
    async def predict(request: Request):
        rows = api.RequestBody.model_validate_json(await request.body()).rows
        return Response(await executors.SMALL_REQUESTS.run(predict_json, rows), media_type="application/json")

    with server.bind_socket("127.0.0.1", 0) as listener:
        listener.listen()
        port_queue.put(listener.getsockname()[1])
        server.run_uvicorn(app, listener)


@contextmanager
def start_server(serve, model_source):
    """Run `serve(model_source, port_queue)` in a new process, and yield (port, process)."""
    context = multiprocessing.get_context("spawn")
    port_queue = context.Queue()
    process = context.Process(target=serve, args=(model_source, port_queue))
    process.start()
    try:
        yield port_queue.get(timeout=600), psutil.Process(process.pid)
    finally:
        process.terminate()
        process.join()


def send_request(connection, url_path, body=None):
    connection.request("POST" if body else "GET", url_path, body)
    response = connection.getresponse()
    return response.status, response.read()


def encode_request_bodies(rows):
    return [json.dumps({"rows": [row]}).encode() for row in rows]


def measure_request_rate(port, rows, client_count, seconds=1):
    """Return the one-row /predict requests per second that `client_count` concurrent clients complete."""

    def run_client(_):
        connection, bodies, deadline = (
            HTTPConnection("127.0.0.1", port),
            encode_request_bodies(rows),
            time.perf_counter() + seconds,
        )
        for completed_count, body in enumerate(cycle(bodies)):
            if time.perf_counter() > deadline:
                return completed_count
            assert send_request(connection, "/predict", body)[0] == 200
        raise ValueError("rows must not be empty.")

    start = time.perf_counter()
    with ThreadPoolExecutor(client_count) as pool:
        return sum(pool.map(run_client, range(client_count))) / (time.perf_counter() - start)


def measure_throughput(port, rows):
    """Return the requests per second for one client and for `CLIENT_COUNT` clients, after a warm-up."""
    measure_request_rate(port, rows, 1, 0.2)
    return np.array([measure_request_rate(port, rows, client_count) for client_count in (1, CLIENT_COUNT)])


def measure_median_milliseconds(function, repeats=40):
    times = []
    for iteration in range(repeats):
        start = time.perf_counter()
        function(iteration)
        times.append(time.perf_counter() - start)
    return 1000 * median(times)


def measure_redraws(port, model, stored):
    """Time /view, which renders the prediction, its change, the grid, the map and the curve, beside `explain`."""
    connection, row, radius_counter = (
        HTTPConnection("127.0.0.1", port),
        stored.drop(columns="price").iloc[0].to_dict(),
        count(),
    )

    def request_page(url_path):
        assert send_request(connection, url_path)[0] == 200

    empty_ms = measure_median_milliseconds(lambda iteration: request_page("/health"))
    changes = {
        "a value": (lambda iteration: f"set.sqft={1000 + iteration}", lambda iteration: None, 40),
        "a row struck out": (
            lambda iteration: f"exclude={1 + iteration}",
            lambda iteration: nearkin.Filter(exclude=[1 + iteration]),
            40,
        ),
        "a new radius": (
            lambda iteration: f"within.location={3 + next(radius_counter) / 100}",
            lambda iteration: nearkin.Filter(within={"location": 3 + next(radius_counter) / 100}),
            7,
        ),
    }
    for name, (make_query_string, make_filter, repeats) in changes.items():
        redraw_ms = measure_median_milliseconds(
            lambda iteration, make_query_string=make_query_string: request_page(
                f"/view?row=0&{make_query_string(iteration)}"
            ),
            repeats,
        )
        explain_ms = measure_median_milliseconds(
            lambda iteration, make_filter=make_filter: model.explain(row, among=make_filter(iteration)), repeats
        )
        ratio = (redraw_ms - empty_ms) / explain_ms
        print(
            f"  redraw after {name}: "
            f"{redraw_ms:.1f} ms = empty request ({empty_ms:.2f}) + {ratio:.1f}x explain ({explain_ms:.1f})"
        )


def run_load_test(port, process, models, path, rows, seconds):
    """Send concurrent requests for `seconds` while the two `models` alternately overwrite the file at `path`.

    Return whether every prediction matched one of the models, and both models were served.
    """
    expected = np.array([[model.predict([row])[0] for row in rows] for model in models])
    deadline = time.perf_counter() + seconds

    def run_client(_):
        connection, counts = HTTPConnection("127.0.0.1", port), np.zeros(len(models) + 1, int)
        for row_index, body in cycle(enumerate(encode_request_bodies(rows))):
            if time.perf_counter() > deadline:
                break
            status, response_body = send_request(connection, "/predict", body)
            prediction = json.loads(response_body)["predictions"][0]["prediction"] if status == 200 else np.nan
            counts[np.append(expected[:, row_index] == prediction, True).argmax()] += 1
        return counts

    memory = []
    with ThreadPoolExecutor(CLIENT_COUNT) as pool:
        client_counts = pool.map(run_client, range(CLIENT_COUNT))
        while time.perf_counter() < deadline - 3:
            models[(len(memory) + 1) % 2].save(path)
            time.sleep(3)
            memory.append(process.memory_info().rss / 2**20)
        first_count, second_count, failure_count = sum(client_counts)
    print(f"{CLIENT_COUNT} clients for {seconds:g} s, with the model replaced {len(memory)} times:")
    print(f"  {first_count:,} answers from one model, {second_count:,} from the other, {failure_count} failed or wrong")
    print(f"  memory after each replacement, MB: {' '.join(f'{megabytes:.0f}' for megabytes in memory)}")
    return failure_count == 0 and first_count > 0 and second_count > 0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--load-seconds", type=float, default=60, help="the length of the load run; 0 skips it")
    seconds = parser.parse_args().load_seconds
    table = pd.read_csv(TABLE_PATH).sample(frac=1, random_state=0)
    stored, rows = table[100:], table[:100].drop(columns="price").to_dict("records")
    X, y = stored.drop(columns="price"), stored["price"]
    models = [nearkin.NearkinRegressor(comparables=k, location=("latitude", "longitude")).fit(X, y) for k in (None, 5)]
    with start_server(serve_pipeline, stored) as (port, _):
        sklearn_rates = measure_throughput(port, rows)
    print(
        f"scikit-learn: {sklearn_rates[0]:.0f} one-row requests/s from 1 client, "
        f"{sklearn_rates[1]:.0f} from {CLIENT_COUNT}"
    )
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "model.nearkin")
        for name, model in zip(("default model", "5 comparables"), models, strict=True):
            model.save(path)
            with start_server(serve_nearkin, path) as (port, process):
                single_client_rate, concurrent_rate = nearkin_rates = measure_throughput(port, rows)
                ratios = nearkin_rates / sklearn_rates
                print(
                    f"nearkin, {name}: {single_client_rate:.0f} ({ratios[0]:.1f}x) "
                    f"and {concurrent_rate:.0f} ({ratios[1]:.1f}x)"
                )
                measure_redraws(port, model, stored)
                if (
                    seconds
                    and model is models[-1]
                    and not run_load_test(port, process, models[::-1], path, rows, seconds)
                ):
                    raise SystemExit("The load run failed.")


if __name__ == "__main__":
    main()
