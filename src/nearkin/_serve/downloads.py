"""The download routes: a prediction's comparables grid, as a workbook and as a printable page."""

import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from urllib.parse import quote

from fastapi import APIRouter, Request, Response
from fastapi.responses import HTMLResponse

from nearkin._errors import NearkinError
from nearkin._inspection.rendering.provenance import build_filename
from nearkin._report.prediction import PredictionReport
from nearkin._serve import executors
from nearkin._serve.requested_model import RequestedModel
from nearkin._serve.scenario import Scenario, ScenarioQuery
from nearkin._serve.served_model import ServedModel

_MEDIA_TYPES = {".xlsx": "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet", ".csv": "text/csv"}
_matplotlib_lock = threading.Lock()  # Matplotlib's settings are global to the process.


def create_download_router(temp_directory: Path) -> APIRouter:
    """Create the routes /grid.xlsx and /grid.html.

    Temporary files are written under `temp_directory`.
    """
    router = APIRouter()

    def build_prediction_report(
        request: Request, served_model: ServedModel, suffix: str
    ) -> tuple[PredictionReport, str]:
        """Return the prediction report for the scenario in the request's query string, and its file name."""
        if (scenario := Scenario.from_query_params(request.query_params)).is_empty:
            raise NearkinError("Pick a row, or give some values, first.")
        query = ScenarioQuery.from_scenario(served_model, scenario)
        explanation = query.explain().with_model_name(served_model.name)
        return PredictionReport(query.model, explanation), build_filename(explanation.queries[0], suffix)

    def build_workbook_response(request: Request, served_model: ServedModel) -> Response:
        report, filename = build_prediction_report(request, served_model, ".xlsx")
        return write_attachment(temp_directory, filename, report.save_report)

    def build_page_response(request: Request, served_model: ServedModel) -> Response:
        report, filename = build_prediction_report(request, served_model, ".html")
        response = render_report(report.with_cli_wording().to_html)
        response.headers["content-disposition"] = _format_disposition("inline", filename)
        return response

    @router.get("/grid.xlsx")
    async def get_grid_workbook(request: Request, served_model: RequestedModel) -> Response:
        return await executors.BATCH.run(build_workbook_response, request, served_model)

    @router.get("/grid.html")
    async def get_grid_page(request: Request, served_model: RequestedModel) -> Response:
        return await executors.BATCH.run(build_page_response, request, served_model)

    return router


def write_attachment(temp_directory: Path, filename: str, write: Callable[[Path], object]) -> Response:
    """Call `write` on a path in `temp_directory`, and return the file's contents as an attachment called `filename`."""
    suffix = Path(filename).suffix
    with tempfile.TemporaryDirectory(dir=temp_directory) as directory:
        write(path := Path(directory, f"download{suffix}"))
        return build_attachment_response(path.read_bytes(), filename, _MEDIA_TYPES[suffix])


def build_attachment_response(content: bytes, filename: str, media_type: str) -> Response:
    """Return a response that makes a browser save `content` as `filename`."""
    disposition = _format_disposition("attachment", filename)
    return Response(content, media_type=media_type, headers={"content-disposition": disposition})


def _format_disposition(disposition_type: str, filename: str) -> str:
    """Return the value of a Content-Disposition header."""
    return f"{disposition_type}; filename*=UTF-8''{quote(filename, safe='')}"


def render_report(render_html: Callable[[], str]) -> Response:
    """Call `render_html` while holding the Matplotlib lock, and return its result as an HTML response."""
    with _matplotlib_lock:
        return HTMLResponse(render_html())
