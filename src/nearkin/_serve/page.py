"""The routes of the comparables page. The server renders all HTML, and the page's script computes nothing."""

import asyncio
from concurrent.futures import Future
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse, RedirectResponse

from nearkin._core.model import Model
from nearkin._errors import NearkinError
from nearkin._inspection.shapley import get_average_prediction
from nearkin._inspection.subject import format_row_labels
from nearkin._serialization import FloatArray, State
from nearkin._serve import executors
from nearkin._serve.form import build_form
from nearkin._serve.form_errors import FormValidationError
from nearkin._serve.missing_values import find_optional_columns
from nearkin._serve.requested_model import RequestedModel, get_page_model
from nearkin._serve.row_references import (
    RowLookupError,
    RowReference,
    find_excluded_rows,
    find_row,
    format_exclusions,
    format_row_references,
    search_labels,
)
from nearkin._serve.scenario import Scenario
from nearkin._serve.served_model import ModelHolder, ServedModel
from nearkin._serve.templating import render_template
from nearkin._serve.view import build_view
from nearkin._store.records import StoredRows, sample_evenly
from nearkin._text.formatting import format_value

EXAMPLE_ROW_COUNT = 4


class CandidateLink(NamedTuple):
    """A link to a row that the user may have meant. `description` tells rows with the same label apart."""

    url: str
    label: str
    description: str


def create_page_router(model_holder: ModelHolder, can_fit: bool) -> APIRouter:
    """Create the routes of the comparables page: /, /view, /reasons and /labels.

    `can_fit` is whether the server lets users upload a table and fit a model.
    """
    router = APIRouter()

    @router.get("/")
    async def get_page(request: Request) -> Response:
        if model_holder.current is None and "model" not in request.query_params:
            return RedirectResponse("start", 303)
        return await executors.INTERACTIVE.run(
            _render_page, await get_page_model(request), Scenario.from_query_params(request.query_params), can_fit
        )

    @router.get("/view")
    async def get_view(request: Request, served_model: RequestedModel) -> Response:
        """Return the HTML fragment that is updated after a change to the form."""
        scenario = Scenario.from_query_params(request.query_params)
        previous_prediction = request.headers.get("x-before", "")
        return await executors.INTERACTIVE.run(_render_view, served_model, scenario, previous_prediction)

    @router.get("/reasons")
    async def get_view_with_reasons(request: Request, served_model: RequestedModel) -> Response:
        """Return the same fragment as /view, once it can include the reasons."""
        future = await executors.INTERACTIVE.run(lambda: served_model.model_with_folds.get_cached(_prepare_reasons))
        await asyncio.shield(asyncio.wrap_future(future))  # Other requests share the future.
        return await get_view(request, served_model)

    @router.get("/labels")
    async def get_labels(served_model: RequestedModel, like: str = "") -> Response:
        """Return, as JSON, the row labels that contain `like`, for autocompletion."""
        return JSONResponse(await executors.INTERACTIVE.run(search_labels, served_model.model, like))

    return router


def _prepare_reasons(model: Model) -> Future[FloatArray]:
    """Start to tabulate the main effects that reasons need. A wide table takes seconds, which no view waits for."""
    return executors.BATCH.submit(get_average_prediction, model)


def _render_view(served_model: ServedModel, scenario: Scenario, previous_prediction: str) -> Response:
    """Render the HTML fragment with the prediction for `scenario`. `previous_prediction` is as for `build_view`."""
    context = _build_view_context(served_model, scenario, previous_prediction)
    return render_template("view.html", served_model=served_model, scenario=scenario, **context)


def _build_view_context(served_model: ServedModel, scenario: Scenario, previous_prediction: str = "") -> State:
    """Return the template variables of view.html: the prediction view, or example rows if `scenario` is empty."""
    if not scenario.is_empty:
        with_reasons = served_model.model_with_folds.get_cached(_prepare_reasons).done()
        return {"view": build_view(served_model, scenario, previous_prediction, with_reasons=with_reasons)}
    sample_count = len(served_model.sample_rows)
    # Start halfway through the first stride: the earliest row of a table with a time column has no comparables.
    indices = sample_evenly(np.arange(sample_count // (2 * EXAMPLE_ROW_COUNT), sample_count), EXAMPLE_ROW_COUNT)
    rows = served_model.sample_rows.take(indices)
    references = format_row_references(served_model.model, rows)
    return {"view": None, "example_rows": dict(zip(references, format_row_labels(rows), strict=True))}


def _render_page(served_model: ServedModel, scenario: Scenario, can_fit: bool) -> Response:
    """Render the full page for `scenario`.

    If the scenario is invalid, the form is still rendered, with its errors, so that the user can correct it.
    """
    model, reference = served_model.model, RowReference.from_text(scenario.row)
    stored_row, row_text, field_errors, candidates, notices = None, reference.name, {}, [], []
    scenario = replace(scenario, exclude=_canonicalize_exclusions(served_model, scenario.exclude))
    try:
        stored_row = find_row(model, scenario.row) if scenario.row else None
    except RowLookupError as error:
        field_errors["row"], candidates = str(error), _build_candidate_links(served_model, scenario, error.candidates)
        scenario = scenario.with_subject("")  # The changes alone must not be valued as a new row.
    if stored_row is not None:
        scenario = replace(scenario, row=format_row_references(model, stored_row)[0])
        row_text, fingerprint = RowReference.from_text(scenario.row)
        if reference.fingerprint not in (None, fingerprint):
            notices.append(f"The stored values of {row_text} have changed since this address was made.")
    try:
        context = _build_view_context(served_model, scenario)
    except NearkinError as error:
        field_errors |= error.field_errors if isinstance(error, FormValidationError) else {"": str(error)}
        context = {"view": None, "example_rows": {}}
    return render_template(
        "page.html",
        **context,
        served_model=served_model,
        scenario=scenario,
        form=build_form(served_model, scenario, stored_row),
        has_optional_columns=bool(find_optional_columns(model)),
        row_text=row_text,
        candidates=candidates,
        notices=notices,
        field_errors=field_errors,
        can_fit=can_fit,
    )


def _canonicalize_exclusions(served_model: ServedModel, exclusions: list[str]) -> list[str]:
    """Return `exclusions` in the form that survives a refit. One that names no row is kept, to be reported."""
    return [
        format_exclusions(served_model.model, rows)[0] if len(rows) else text
        for text, rows in find_excluded_rows(served_model.model, exclusions).items()
    ]


def _build_candidate_links(served_model: ServedModel, scenario: Scenario, rows: StoredRows) -> list[CandidateLink]:
    """Return a link to `scenario` with each of `rows` as its subject, described by its time and target."""
    model, time_index = served_model.model, served_model.model.schema.time_index
    descriptions = [f"{model.target.name} {format_value(value)}" for value in rows.decode_targets(model.target.classes)]
    if time_index is not None:
        times = model.schema.columns[time_index].decode(rows.features[:, time_index])
        descriptions = [f"{format_value(time)}, {text}" for time, text in zip(times, descriptions, strict=True)]
    urls = [
        served_model.build_url("./", **replace(scenario, row=reference).to_query_params())
        for reference in format_row_references(model, rows)
    ]
    return list(map(CandidateLink, urls, format_row_labels(rows), descriptions))
