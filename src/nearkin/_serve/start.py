"""The routes of the start page: uploading and previewing a table, fitting a model, and managing jobs."""

from contextlib import suppress
from dataclasses import asdict

from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.responses import FileResponse, JSONResponse, RedirectResponse
from starlette.background import BackgroundTask

from nearkin._serve import executors
from nearkin._serve.fit_plan import ROLE_LABELS, FitRequest
from nearkin._serve.fitted_models import FittedModels
from nearkin._serve.form_errors import FormValidationError
from nearkin._serve.preview import build_preview
from nearkin._serve.templating import render_template
from nearkin._serve.uploads import Upload
from nearkin._serve.workspace import JobEntry, describe_expiry


def create_start_router(fitted_models: FittedModels) -> APIRouter:
    """Create the routes /start, /upload, /fit, /model.nearkin, /jobs and /workspace."""
    router, workspace = APIRouter(), fitted_models.workspace

    def require_job(job_id: str) -> JobEntry:
        if (entry := workspace.find_job(job_id)) is None:
            raise HTTPException(410, describe_expiry("job"))
        return entry

    @router.get("/start")
    async def get_start_page(request: Request, table: str = "", model: str = "") -> Response:
        """Render the form for the upload `table`. `model` is the model from whose pages the user has returned."""
        model_entry, served_model = workspace.find_job(model), None
        if model_entry is not None and not table:
            return RedirectResponse(f"{model_entry.draft_url}&model={model_entry.job.id}", 303)
        if model_entry is not None:
            with suppress(HTTPException):
                served_model = await fitted_models.get_model(model)
        table_entry, preview = workspace.find_table(table), None
        if table_entry is not None:
            fit_request = FitRequest.from_query_params(request.query_params)
            table_entry.form_url = fit_request.build_url(table_entry.upload)
            if model_entry is not None and model_entry.upload == table_entry.upload:
                model_entry.draft_url = table_entry.form_url
            preview = await executors.BATCH.run(build_preview, table_entry.upload, fit_request)
        return render_template(
            "start.html",
            served_model=served_model,
            can_fit=True,
            workspace=workspace,
            upload=table_entry and table_entry.upload,
            preview=preview,
            expiry_message=describe_expiry("table" if table else "model") if (table or model) and not preview else "",
            has_choices=bool(request.query_params.keys() - {"table", "model", "fit"}),
            role_labels=ROLE_LABELS,
        )

    @router.post("/upload")
    async def upload_table(request: Request) -> Response:
        upload = await Upload.from_request(request, workspace.directory)
        await executors.INTERACTIVE.run(workspace.add_table, upload, f"start?table={upload.id}")
        return JSONResponse({"id": upload.id}, 201)

    @router.post("/fit")
    async def start_fit(request: Request, table: str = "") -> Response:
        upload, fit_request = workspace.require_upload(table), FitRequest.from_query_params(request.query_params)
        preview = await executors.BATCH.run(build_preview, upload, fit_request)
        if preview.field_errors or not fit_request.target:
            raise FormValidationError(preview.field_errors or {"target": "Choose the column to predict."})
        entry = await executors.INTERACTIVE.run(fitted_models.start_fit, upload, fit_request)
        return JSONResponse({"id": entry.job.id}, 202)

    @router.get("/model.nearkin")
    async def download_model(model: str | None = None) -> Response:
        entry = fitted_models.require_entry(model)
        mark_downloaded = BackgroundTask(setattr, entry, "is_downloaded", True)
        return FileResponse(
            entry.job.output_path,
            filename=entry.name,
            media_type="application/octet-stream",
            background=mark_downloaded,
        )

    @router.get("/jobs/{job_id}")
    async def get_job_status(job_id: str) -> Response:
        return JSONResponse(asdict(require_job(job_id).job.status))

    @router.post("/jobs/{job_id}/cancel", status_code=204)
    def cancel_job(job_id: str) -> None:
        require_job(job_id).job.cancel()

    @router.get("/workspace")
    async def get_workspace_list() -> Response:
        """Return the HTML fragment that lists the jobs and tables."""
        return render_template("workspace.html", workspace=workspace)

    @router.delete("/workspace/{entry_id}", status_code=204)
    def delete_entry(entry_id: str) -> None:
        fitted_models.delete_entry(entry_id)

    return router
