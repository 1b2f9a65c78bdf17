"""Test servers and a table to serve. Each server listens on a free loopback port, and stops when its context exits."""

import subprocess
import sys
import threading
from contextlib import contextmanager

import httpx
import numpy as np
import polars as pl
import uvicorn

from nearkin._serve.app import make_app
from nearkin._serve.server import bind_socket, open_model_holder


def make_house_table(row_count=150, seed=0):
    rng = np.random.default_rng(seed)
    sqft, property_type = rng.integers(700, 3000, row_count), rng.choice(["flat", "house", "<b>barn</b>"], row_count)
    latitude, longitude = (51 + rng.random(row_count) / 10).round(4), (4 + rng.random(row_count) / 10).round(4)
    price = 100 * sqft + 30_000 * (property_type == "house") + 4e5 * (latitude - 51) + rng.normal(0, 9000, row_count)
    columns = {
        "address": [f"{house_number} Elm St" for house_number in range(1, row_count + 1)],
        "sqft": sqft,
        "kind": property_type,
    }
    sold = np.datetime64("2023-01-01") + rng.integers(600, size=row_count)
    return pl.DataFrame(
        columns | {"sold": sold, "latitude": latitude, "longitude": longitude, "price": price.round(-2)}
    )


@contextmanager
def serve_in_thread(model_path, directory, **security_options):
    """Run the server in a thread of this process, and yield an HTTP client for it.

    If `model_path` is None, the server starts without a model and with a workspace in `directory`.
    """
    with bind_socket("127.0.0.1", 0) as listener, open_model_holder(model_path, directory) as model_holder:
        listener.listen()
        app = make_app(model_holder, directory, **security_options)
        server = uvicorn.Server(uvicorn.Config(app, log_level="warning", lifespan="off", ws="none"))
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            with make_http_client(f"http://127.0.0.1:{listener.getsockname()[1]}/") as client:
                yield client
        finally:
            server.should_exit = True
            thread.join()


@contextmanager
def serve_in_subprocess(*arguments, **options):
    """Run `nearkin serve` in a subprocess, and yield (process, the URL that it printed)."""
    script = "import sys; from nearkin._cli.main import main; sys.exit(main())"
    command = [sys.executable, "-c", script, "serve", "--port", "0", "--no-browser", *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options) as process:
        try:
            yield process, process.stdout.readline().removeprefix("Serving at ").strip()
        finally:
            process.terminate()


def make_http_client(url):
    return httpx.Client(base_url=url, trust_env=False, timeout=600)
