"""The routes of the forecast page: its form, its job, the result for one series, and the downloads."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.responses import JSONResponse

from nearkin._errors import NearkinError
from nearkin._io.write import write_table
from nearkin._persistence.model_file import load_any_model
from nearkin._runtime.lru_cache import LRUCache
from nearkin._serve import executors
from nearkin._serve.downloads import render_report, write_attachment
from nearkin._serve.fields import format_for_page
from nearkin._serve.forecast_plan import ForecastRequest, build_forecast_form, forecast_and_save
from nearkin._serve.templating import render_template
from nearkin._serve.workspace import FORECAST_SUFFIX, JobEntry, Workspace, describe_expiry

if TYPE_CHECKING:  # The forecasting code is imported on first use, so that the server starts quickly.
    from nearkin._forecasting.model import ForecastModel

COVERAGE = 0.9
MAX_LISTED_SERIES = 1000  # With more, a series is chosen by typing its name.


def create_forecast_router(workspace: Workspace) -> APIRouter:
    """Create the routes under /forecast. The output of a forecast's job is a saved forecaster."""
    router, loaded_models = APIRouter(), LRUCache[str, "ForecastModel"](2)

    def open_forecast(job_id: str) -> tuple[JobEntry, "ForecastModel"]:
        """Return the finished forecast with `job_id`, or raise HTTP 410."""
        entry = workspace.find_job(job_id)
        if entry is None or not entry.is_forecast or entry.job.status.state != "done":
            raise HTTPException(410, describe_expiry("forecast"))
        return entry, loaded_models.get_or_create(job_id, partial(_load_forecaster, entry.job.output_path))

    @router.get("/forecast")
    async def get_forecast_form(request: Request, table: str = "") -> Response:
        upload = workspace.require_upload(table)
        forecast_request = ForecastRequest.from_query_params(request.query_params)
        form = await executors.BATCH.run(build_forecast_form, upload, forecast_request)
        return render_template("forecast_form.html", served_model=None, can_fit=True, upload=upload, form=form)

    @router.post("/forecast")
    def start_forecast(request: Request, table: str = "") -> Response:
        upload = workspace.require_upload(table)
        forecast_request = ForecastRequest.from_query_params(request.query_params)
        horizon, _ = forecast_request.parse_counts()
        entry = workspace.start_job(
            upload,
            partial(forecast_and_save, upload, forecast_request),
            lambda job: None,
            suffix=FORECAST_SUFFIX,
            description=f"forecasts {forecast_request.target}, periods ahead: {horizon:,}",
            form_url=forecast_request.build_url(upload),
        )
        return JSONResponse({"id": entry.job.id}, 202)

    @router.get("/forecast-result")
    async def get_forecast_result(job: str = "", series: str = "") -> Response:
        return await executors.BATCH.run(lambda: _render_result(*open_forecast(job), series))

    @router.get("/forecast.{file_format}")
    async def download_forecast(file_format: Literal["csv", "xlsx"], job: str = "") -> Response:
        def build_response() -> Response:
            entry, model = open_forecast(job)
            filename = f"{entry.name.removesuffix('.csv')}.{file_format}"
            write_forecast = partial(write_table, [model.build_frame(COVERAGE)])
            response = write_attachment(workspace.directory, filename, write_forecast)
            entry.is_downloaded = True
            return response

        return await executors.BATCH.run(build_response)

    return router


def _load_forecaster(path: Path) -> "ForecastModel":
    from nearkin._forecasting.model import ForecastModel

    model = load_any_model(path)
    assert isinstance(model, ForecastModel)
    return model


def _render_result(entry: JobEntry, model: "ForecastModel", label: str) -> Response:
    """Render the series called `label`. If that is empty or unknown, render the one with the largest forecast."""
    from nearkin._inspection.rendering.forecast_layout import METHOD_NOTE, describe_series
    from nearkin._report.forecast_report import ForecastReport

    labels, series_indices, field_errors = model.series.labels, None, {}
    try:
        series_indices = model.series.find_series_indices(label) if label else None
    except NearkinError as error:
        field_errors["series"] = format_for_page(error.message)
    report = ForecastReport(model, series_indices, COVERAGE)
    context: dict[str, Any] = {
        "served_model": None,
        "can_fit": True,
        "entry": entry,
        "report": report,
        "section": next(report.iter_series_sections()),
        "definitions": describe_series(report.facts),
        "method_note": METHOD_NOTE,
        "label": label if field_errors else report.facts["forecasts"][0]["series"],
        "labels": labels[:MAX_LISTED_SERIES],
        "field_errors": field_errors,
    }
    return render_report(lambda: bytes(render_template("forecast_result.html", **context).body).decode())
