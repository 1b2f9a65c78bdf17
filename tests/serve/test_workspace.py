"""The limits on the disk space and memory of uploads, jobs and fitted models."""

import asyncio
import os
import shutil
import threading
import time
from functools import partial

import pytest
from fastapi import HTTPException
from serving import make_house_table
from starlette.datastructures import QueryParams

import nearkin
from nearkin._errors import NearkinError
from nearkin._serve import fitted_models, jobs
from nearkin._serve import workspace as workspace_module
from nearkin._serve.fit_plan import FitRequest
from nearkin._serve.uploads import Upload


@pytest.fixture
def workspace(tmp_path):
    (directory := tmp_path / "workspace").mkdir()
    yield (workspace := workspace_module.Workspace(directory))
    workspace.cancel_jobs()


@pytest.fixture
def run_jobs_inline(monkeypatch):
    """Run jobs synchronously in this process, and make a fit copy its upload, which must be a model file."""

    def run_inline(job, process_semaphore):
        job.output_path.parent.mkdir()
        job._write_output(job.output_path)
        job._open_output(job)
        job.status = jobs.JobStatus("done")

    monkeypatch.setattr(jobs.Job, "start", run_inline)
    monkeypatch.setattr(fitted_models, "fit_and_save", lambda upload, _, path: shutil.copy(upload.path, path))


def add_table(workspace, name, content=b"x" * 10):
    (path := workspace.directory / name).write_bytes(content)
    workspace.add_table(upload := Upload(path, name), "")
    return upload


def start_job(workspace, upload, write_output=None):
    write_output = write_output or partial(shutil.copy, upload.path)
    return workspace.start_job(upload, write_output, lambda job: None, suffix=".out", description="", form_url="")


def list_files(workspace):
    return {path.name for path in workspace.directory.iterdir()}


def wait_until_ended(job):
    deadline = time.monotonic() + 300
    while job.is_running:
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.parametrize(("limit_name", "limit"), [("MAX_STORED_BYTES", 20), ("MAX_ENTRIES", 2)])
def test_least_recently_used_table_expires(workspace, monkeypatch, limit_name, limit):
    monkeypatch.setattr(workspace_module, limit_name, limit)
    add_table(workspace, "a"), add_table(workspace, "b")
    workspace.find_table("a").last_used += 1
    add_table(workspace, "c")
    assert list_files(workspace) == {"a", "c"}
    with pytest.raises(HTTPException, match="410: The server no longer has this table"):
        workspace.require_upload("b")


def test_output_expires_only_after_its_download(workspace, run_jobs_inline, monkeypatch):
    monkeypatch.setattr(workspace_module, "MAX_STORED_BYTES", 30)
    upload = add_table(workspace, "a")
    first, second = start_job(workspace, upload), start_job(workspace, upload)
    with pytest.raises(HTTPException, match=r"507: .*Download or delete"):
        add_table(workspace, "b", b"x" * 20)
    assert list_files(workspace) == {"a", first.job.id, second.job.id}
    first.is_downloaded = second.is_downloaded = True
    add_table(workspace, "b", b"x" * 20)
    assert list_files(workspace) == {"b", second.job.id}


def test_queued_jobs_are_limited_and_keep_their_table(workspace, monkeypatch):
    monkeypatch.setattr(workspace, "_process_semaphore", semaphore := threading.Semaphore(0))
    monkeypatch.setattr(workspace_module, "MAX_STORED_BYTES", 10)
    upload = add_table(workspace, "a")
    entries = [start_job(workspace, upload) for _ in range(workspace_module.MAX_RUNNING_JOBS)]
    with pytest.raises(HTTPException, match="429"):
        start_job(workspace, upload)
    with pytest.raises(HTTPException, match="507"):
        add_table(workspace, "b")
    with pytest.raises(NearkinError, match="Cancel the job first"):
        workspace.delete_entry("a")
    workspace.cancel_jobs()
    semaphore.release()
    assert {entry.job.status.state for entry in entries} == {"cancelled"}
    workspace.delete_entry("a")
    assert not list_files(workspace)


def test_models_beyond_the_memory_limit_are_loaded_again(workspace, run_jobs_inline, tmp_path):
    models, row_counts, model_ids = fitted_models.FittedModels(workspace), range(10, 15), []
    for row_count in row_counts:
        table = make_house_table(row_count)
        nearkin.KNeighborsRegressor(3).fit(table.select("sqft"), table["price"]).save(tmp_path / "model")
        upload = add_table(workspace, str(row_count), (tmp_path / "model").read_bytes())
        model_ids.append(models.start_fit(upload, FitRequest.from_query_params(QueryParams())).job.id)

    def get_row_count(model_id):
        # In its own thread, because Playwright may be running an event loop in this one.
        served_model = fitted_models.executors.INTERACTIVE.submit(asyncio.run, models.get_model(model_id)).result()
        return served_model.model.store.row_count

    assert list(map(get_row_count, [*model_ids, None])) == [*row_counts, 14]
    assert len(models._loaded_models) == fitted_models.MAX_LOADED_MODELS
    models.delete_entry(model_ids[-1])
    assert get_row_count(None) == 13
    with pytest.raises(HTTPException, match="410: The server no longer has this model"):
        get_row_count(model_ids[-1])


@pytest.mark.slow
def test_child_process_that_writes_nothing_fails_and_a_finished_job_cannot_be_cancelled(workspace):
    upload = add_table(workspace, "a")
    failed_job, finished_job = start_job(workspace, upload, os.fspath).job, start_job(workspace, upload).job
    wait_until_ended(failed_job), wait_until_ended(finished_job)
    finished_job.cancel()
    assert (failed_job.status.state, finished_job.status.state) == ("failed", "done")
    assert finished_job.output_path.read_bytes() == upload.path.read_bytes()
