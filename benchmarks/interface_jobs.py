"""The jobs that interfaces.py times. Each feature is a generator, whose code between jobs is untimed set-up."""

import json
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import closing, contextmanager
from functools import partial
from http.client import HTTPConnection
from itertools import count
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
from interface_inputs import MODEL_OPTIONS, SALES_OPTIONS
from serve import serve_nearkin, start_server

import nearkin
import nearkin.neighbors

FILTER_OPTIONS = {"same": ["kind"], "within": {"location": 3}}
SALES_ARGUMENTS = "--location north,east --id address"


class Job(NamedTuple):
    interface: str
    name: str
    function: Callable[[], object]  # A command's function returns its peak RSS in MB.
    max_repeats: int = 5


def create_command_job(inputs, name, command_line):
    """Return a job that runs `nearkin` with `command_line`. A file name is an input, unless it starts with "out."."""
    arguments = [
        inputs.get_path(word) if Path(word).suffix and not word.startswith("out.") else word
        for word in command_line.split()
    ]

    def run_command():
        command, peak_bytes = [Path(sys.executable).with_name("nearkin"), *arguments], 0
        process = psutil.Popen(command, cwd=inputs.directory, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        while process.poll() is None:
            peak_bytes = max(peak_bytes, process.memory_info().rss)
            time.sleep(0.02)
        assert not process.returncode, command_line
        return peak_bytes / 1e6

    return Job("command", name, run_command, max_repeats=1)


@contextmanager
def open_server(model_path):
    """Serve `model_path`, and yield a function that sends a request and returns the response's body."""

    def send_request(url, body=None):
        with closing(HTTPConnection("127.0.0.1", port)) as connection:
            content = json.dumps(body, default=str) if isinstance(body, dict) else body
            connection.request("GET" if body is None else "POST", url, content)
            response = connection.getresponse()
            assert response.status < 300, response.read()
            return response.read()

    with start_server(serve_nearkin, model_path) as (port, _):
        yield send_request


def build_request_body(queries, **options):
    return {"rows": queries.drop("price").to_dicts(), **options}


def iter_fit_jobs(inputs):
    for name, option in ("default", ""), ("comparables", "--comparables 5"):
        yield create_command_job(inputs, name, f"fit sold.csv --target price {SALES_ARGUMENTS} {option} -o out.nearkin")


def iter_wide_jobs(inputs):
    yield Job("Python", "read", partial(nearkin.read_table, inputs.get_path("wide.csv")))
    yield create_command_job(inputs, "fit classic", "fit wide.csv --target label -k 3 -o out.nearkin")


def iter_predict_jobs(inputs):
    queries, row_filter = inputs.read_table("new"), nearkin.Filter(**FILTER_OPTIONS)
    for name in MODEL_OPTIONS:
        model = inputs.load_model(name)
        model.predict(queries[:1])
        yield Job("Python", f"{name}, one row", partial(model.predict, queries[:1]))
        yield Job("Python", name, partial(model.predict, queries))
        yield Job("Python", f"{name}, filtered", partial(model.predict, queries, among=row_filter))
        yield Job("Python", f"{name}, evaluate", partial(model.evaluate, queries.drop("price"), queries["price"]))
        yield create_command_job(inputs, name, f"predict {name}.nearkin new.csv -o out.csv")
        yield create_command_job(inputs, f"{name}, stored rows", f"predict {name}.nearkin sold.csv -o out.csv")
        with open_server(inputs.get_path(f"{name}.nearkin")) as send:
            yield Job("HTTP", f"{name}, one row", partial(send, "/predict", build_request_body(queries[:1])))
            yield Job("HTTP", name, partial(send, "/predict", build_request_body(queries)))
            upload = inputs.get_path("new.csv").read_bytes()
            yield Job("HTTP", f"{name}, upload to workbook", partial(send, "/predictions?name=new.csv", upload))


def iter_empty_jobs(inputs):
    for name in MODEL_OPTIONS:
        model = inputs.load_model(name)
        model.predict(inputs.read_table("new")[:1])
        yield Job("Python", f"{name}, one empty column", partial(model.predict, inputs.read_table("no_area")))
        yield Job("Python", f"{name}, scattered", partial(model.predict, inputs.read_table("gaps")), max_repeats=1)
    yield create_command_job(inputs, "default, scattered", "predict default.nearkin gaps.csv -o out.csv")
    yield create_command_job(inputs, "default, evaluate", "evaluate default.nearkin new.csv --empty area")
    with open_server(inputs.get_path("default.nearkin")) as send:
        body = build_request_body(inputs.read_table("gaps"))
        yield Job("HTTP", "default, scattered", partial(send, "/predict", body), max_repeats=1)


def iter_reasons_jobs(inputs):
    queries = inputs.read_table("new")
    for name in MODEL_OPTIONS:
        model = inputs.load_model(name)
        model.predict(queries[:1])
        yield Job("Python", f"{name}, first call", partial(model.reasons, queries[:1]), max_repeats=1)
        yield Job("Python", name, partial(model.reasons, queries))
        yield create_command_job(inputs, name, f"predict {name}.nearkin new.csv --reasons 3 --sort -o out.csv")
    with open_server(inputs.get_path("comparables.nearkin")) as send:
        request_reasons = partial(send, "/predict", build_request_body(queries[:1], reasons=3))
        yield Job("HTTP", "comparables, first call", request_reasons, max_repeats=1)
        yield Job("HTTP", "comparables, one row", request_reasons)


def iter_grid_jobs(inputs):
    model, queries = inputs.load_model("comparables"), inputs.read_table("new")
    yield Job("Python", "explain one row", lambda: str(model.explain(queries[:1])))
    yield Job("Python", "explain 100 rows", lambda: model.explain(queries[:100]).to_frame())
    yield Job("Python", "what-if", lambda: str(model.explain(queries[:1], changes={"area": 150})))
    explain_command = "explain comparables.nearkin new.csv --row 0 --set area=150 --report out.xlsx"
    yield create_command_job(inputs, "what-if to workbook", explain_command)
    with open_server(inputs.get_path("comparables.nearkin")) as send:
        yield Job("HTTP", "explain one row", partial(send, "/explain", build_request_body(queries[:1])))
        yield Job("HTTP", "workbook", partial(send, "/grid.xlsx?row=row+17&set.area=150"))
        yield Job("HTTP", "printable page", partial(send, "/grid.html?row=row+17&set.area=150"))


def iter_page_jobs(inputs):
    numbers = count(100)
    edits = {
        "edit a stored row": "row=row+17&set.area={}",
        "edit a partly described row": "set.kind=house&set.rooms=4&set.area={}",
        "strike out a row": "row=row+17&exclude=row+{}",
        "change the radius": "row=row+17&within.location=3.{}",
    }
    with open_server(inputs.get_path("comparables.nearkin")) as send:
        yield Job("HTTP", "open a row", partial(send, "/?row=row+17"), max_repeats=1)
        yield Job("HTTP", "wait for its reasons", partial(send, "/reasons?row=row+17"), max_repeats=1)
        for name, query_string in edits.items():
            yield Job("HTTP", name, lambda template=f"/view?{query_string}": send(template.format(next(numbers))))
        yield Job("HTTP", "search the labels", partial(send, "/labels?like=17+str"))
        yield Job("HTTP", "the model", partial(send, "/about"), max_repeats=1)


def iter_forecast_jobs(inputs):
    def forecast_table(table, horizon):
        forecaster = nearkin.NearkinForecaster(horizon=horizon, time="date", series="store")
        return forecaster.fit(table.drop("sales"), table["sales"]).predict()

    def forecast_upload(send, name, horizon):
        table_id = json.loads(send(f"/upload?name={name}.csv", inputs.get_path(f"{name}.csv").read_bytes()))["id"]
        url = f"/forecast?table={table_id}&target=sales&time=date&series=store&horizon={horizon}"
        send(url)
        job_id = json.loads(send(url, b""))["id"]
        while json.loads(send(f"/jobs/{job_id}"))["state"] == "running":
            time.sleep(0.05)
        send(f"/forecast-result?job={job_id}")

    forecast_table(inputs.read_table("monthly")[:720], 12)
    for name, horizon in ("monthly", 12), ("half_hourly", 48):
        yield Job("Python", name, partial(forecast_table, inputs.read_table(name), horizon))
        options = f"--target sales --time date --series store --horizon {horizon}"
        yield create_command_job(inputs, name, f"forecast {name}.csv {options} -o out.csv")
        with open_server(None) as send:
            yield Job("HTTP", name, partial(forecast_upload, send, name, horizon), max_repeats=1)


def iter_linkage_jobs(inputs):
    left, right, people = map(inputs.read_table, ("left", "right", "people"))
    nearkin.NearkinNeighbors().fit(left[:500]).link(right[:500])
    yield Job("Python", "link", lambda: nearkin.NearkinNeighbors().fit(left).link(right, one_to_one=True))
    yield Job("Python", "duplicates", lambda: nearkin.NearkinNeighbors().fit(people).duplicates())
    yield create_command_job(inputs, "link", "link left.csv right.csv --one-to-one -o out.csv")
    yield create_command_job(inputs, "duplicates", "similar people.csv --duplicates -o out.csv")


def iter_unsupervised_jobs(inputs):
    model = nearkin.NearkinNeighbors(**SALES_OPTIONS).fit(inputs.read_table("sold"))
    yield Job("Python", "similar", partial(model.kneighbors, inputs.read_table("new")))
    yield create_command_job(inputs, "similar to one row", f"similar sold.csv {SALES_ARGUMENTS} --row 0")
    for name in "outliers", "impute":
        yield create_command_job(inputs, name, f"{name} sold.csv {SALES_ARGUMENTS} -o out.csv")


def iter_reading_jobs(inputs):
    def preview_upload(send, path):
        table_id = json.loads(send(f"/upload?name={path.name}", path.read_bytes()))["id"]
        send(f"/start?table={table_id}&target=price")

    with open_server(None) as send:
        for suffix in "csv", "parquet", "xlsx":
            path = inputs.get_path(f"export.{suffix}")
            yield Job("Python", suffix, partial(nearkin.read_table, path))
            yield create_command_job(inputs, suffix, f"inspect {path.name}")
            yield Job("HTTP", suffix, partial(preview_upload, send, path))


def iter_index_jobs(inputs):
    rng, path = np.random.default_rng(0), inputs.directory / "out.index"
    rows = rng.standard_normal((20_000 * inputs.scale, 384), np.float32).astype(np.float16)
    queries, index = rows[:100], nearkin.NeighborIndex(rows, "inner_product")
    yield Job("Python", "build and query", lambda: nearkin.NeighborIndex(rows, "inner_product").query(queries, 10))
    yield Job("Python", "query", partial(index.query, queries, 10))
    yield Job("Python", "add 100 rows and query", lambda: index.add(queries).query(queries, 10))
    yield Job("Python", "save", partial(index.save, path))
    index.save(path)
    yield Job("Python", "load and query", lambda: nearkin.load(path).query(queries, 10))
    points = rng.random((20_000 * inputs.scale, 3))
    yield Job("Python", "KDTree", lambda: nearkin.neighbors.KDTree(points).query(points, 5))


FEATURES = {
    "fit": iter_fit_jobs,
    "wide": iter_wide_jobs,
    "predict": iter_predict_jobs,
    "empty": iter_empty_jobs,
    "reasons": iter_reasons_jobs,
    "grid": iter_grid_jobs,
    "page": iter_page_jobs,
    "forecast": iter_forecast_jobs,
    "linkage": iter_linkage_jobs,
    "unsupervised": iter_unsupervised_jobs,
    "reading": iter_reading_jobs,
    "index": iter_index_jobs,
}
