"""The routes of the page "The model"."""

from typing import NamedTuple

from fastapi import APIRouter, Response

from nearkin._core.model import Model
from nearkin._errors import format_for_cli
from nearkin._evaluation.diagnostics import compute_feature_importances, compute_span_relevances, format_span_name
from nearkin._report.model_report import ModelReport
from nearkin._serve import executors
from nearkin._serve.downloads import render_report
from nearkin._serve.fields import format_for_page
from nearkin._serve.requested_model import PageModel, RequestedModel
from nearkin._serve.score_descriptions import describe_scores
from nearkin._serve.served_model import ServedModel
from nearkin._serve.templating import render_template


class ColumnRelevance(NamedTuple):
    """One row of the table of the columns that matter."""

    name: str
    relevance: float  # the learned importance; for classic kNN, the fraction of the target's variance explained
    distance_fraction: float | None  # for classic kNN only


def create_model_router(can_fit: bool) -> APIRouter:
    """Create the routes /about and /report.html. `can_fit` is whether the server lets users fit a model."""
    router = APIRouter()

    @router.get("/about")
    async def get_about_page(served_model: PageModel) -> Response:
        return await executors.INTERACTIVE.run(_render_about_page, served_model, can_fit)

    @router.get("/report.html")
    async def get_model_report(served_model: RequestedModel) -> Response:
        format_message = format_for_page if can_fit else format_for_cli
        return await executors.BATCH.run(
            render_report,
            lambda: ModelReport(served_model.model, served_model.name).with_wording(format_message).to_html(),
        )

    return router


def _render_about_page(served_model: ServedModel, can_fit: bool) -> Response:
    return render_template(
        "about.html",
        served_model=served_model,
        can_fit=can_fit,
        scores=describe_scores(served_model.summary),
        relevances=served_model.model.get_cached(_rank_relevances),
    )


def _rank_relevances(model: Model) -> list[ColumnRelevance]:
    """Return the relevance of each feature group, the highest first. A classic model has learned no importances."""
    importances, schema = compute_feature_importances(model), model.schema
    names = [format_span_name(schema, span) for span in schema.spans]
    relevances = [
        ColumnRelevance(name, relevance, None if importances["learned"] else importances["shares"][name])
        for name, relevance in zip(names, model.get_cached(compute_span_relevances).tolist(), strict=True)
    ]
    return sorted(relevances, key=lambda column: -column.relevance)
