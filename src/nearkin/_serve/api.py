"""The JSON API, whose results equal those of the estimators' methods.

The docstrings of the routes and of the Pydantic models are published in the OpenAPI schema.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from fastapi import APIRouter, HTTPException, Request, Response
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import to_json

from nearkin._core.model import Model
from nearkin._core.predictions import Prediction
from nearkin._core.stored_queries import StoredQueries, StoredQueryPolicy, find_stored_queries
from nearkin._errors import AdvicePart, NearkinError, omit_parts, suggest_respelling
from nearkin._inspection.explain import explain_predictions
from nearkin._inspection.flags import find_flags
from nearkin._inspection.reasons import compute_reasons
from nearkin._schema.column import Column
from nearkin._schema.schema import EncodedTable, Schema
from nearkin._serialization import State
from nearkin._serve import executors
from nearkin._serve.limits import (
    MAX_BODY_BYTES,
    MAX_EXPLAIN_NEIGHBORS,
    MAX_EXPLAIN_ROWS,
    MAX_EXPLAIN_VALUES,
    MAX_PREDICT_ROWS,
    MAX_PROBABILITIES,
    MAX_REASONS,
    iter_body_chunks,
)
from nearkin._serve.requested_model import get_requested_model
from nearkin._serve.served_model import ModelHolder, ServedModel
from nearkin._store.filtering.filter import Filter
from nearkin._table.frames import to_table

MAX_INLINE_BODY_BYTES = 16 << 10  # Larger bodies are parsed in a thread, to keep the event loop responsive.
MAX_SMALL_REQUEST_ROWS = 10  # Larger requests run in the batch executor.

JSONScalar = str | bool | int | float | None


class FilterBody(BaseModel):
    """Which stored rows may be neighbours: the parameters of nearkin.Filter."""

    model_config = ConfigDict(title="Among", extra="forbid", strict=True)

    same: list[str] | str = []
    within: dict[str, float] = {}
    values: dict[str, list[JSONScalar] | JSONScalar] = {}
    exclude: list[int | str] = []
    only: list[int | str] | None = None

    def to_filter(self) -> Filter:
        return Filter(same=self.same, within=self.within, values=self.values, exclude=self.exclude, only=self.only)


# The body of POST /predict and POST /explain.
class RequestBody(BaseModel):
    model_config = ConfigDict(title="Question", extra="forbid", strict=True)

    rows: Annotated[list[dict[str, JSONScalar | list[float]]], Field(fail_fast=True)]
    coverage: Annotated[float, Field(gt=0, lt=1)] = 0.9
    among: FilterBody | None = None
    reasons: Annotated[int, Field(ge=0, description="For /predict: how many reasons to give for each row.")] = 0


@dataclass(frozen=True)
class _EncodedRequest:
    """A request's encoded rows, their matches among the stored rows, and the model with its filter applied."""

    model: Model
    encoded: EncodedTable
    stored_matches: StoredQueries


def create_api_router(model_holder: ModelHolder) -> APIRouter:
    """Create the routes /predict, /explain, /health and /model for the current model of `model_holder`."""
    router = APIRouter()

    async def handle_request(
        request: Request, handler: Callable[[ServedModel, RequestBody], bytes], max_rows: int
    ) -> Response:
        """Parse the body, enforce the row limit, and run `handler` in the executor that suits the request's size."""
        served_model = await get_requested_model(request)
        body = b"".join([chunk async for chunk in iter_body_chunks(request, MAX_BODY_BYTES)])
        request_body = (
            _parse_request_body(body)
            if len(body) <= MAX_INLINE_BODY_BYTES
            else await executors.BATCH.run(_parse_request_body, body)
        )
        max_rows = min(max_rows, MAX_PROBABILITIES // max(1, served_model.model.class_count))
        if reason_count := min(request_body.reasons, len(served_model.model.schema.spans)):
            max_rows = min(max_rows, MAX_REASONS // reason_count)
        if (row_count := len(request_body.rows)) > max_rows:
            raise HTTPException(413, f"{row_count:,} rows are past the limit of {max_rows:,}. Send them in parts.")
        executor = (
            executors.BATCH
            if row_count > MAX_SMALL_REQUEST_ROWS
            else executors.SMALL_REQUESTS
            if request_body.among is None and not reason_count
            else executors.INTERACTIVE
        )
        return Response(await executor.run(handler, served_model, request_body), media_type="application/json")

    @router.post("/predict", operation_id="predict_predict_post", summary="Predict")
    async def predict_rows(request: Request) -> Response:
        """A prediction for each row, with its interval or its probabilities, its flags and, on request, its reasons."""
        return await handle_request(request, _handle_predict, MAX_PREDICT_ROWS)

    @router.post("/explain", operation_id="explain_explain_post", summary="Explain")
    async def explain_rows(request: Request) -> Response:
        """The stored rows behind each prediction, with their weights and adjustments."""
        return await handle_request(request, _handle_explain, MAX_EXPLAIN_ROWS)

    @router.get("/health", operation_id="health_health_get", summary="Health")
    async def get_health() -> Response:
        """200 once the server can predict."""
        model_holder.require_model()
        return Response(_serialize_json({"status": "ready"}), media_type="application/json")

    @router.get("/model", operation_id="model_model_get", summary="Model")
    async def get_model_summary(request: Request) -> Response:
        """The model's columns, settings and estimated error."""
        served_model = await get_requested_model(request)
        return Response(_serialize_json(served_model.summary), media_type="application/json")

    return router


def _serialize_json(data: object) -> bytes:
    """Serialise `data` as JSON, with null for NaN and infinity."""
    return to_json(data, inf_nan_mode="null")


def _build_cell_error(row: int, column: str, message: str) -> NearkinError:
    """Return an error for one value of a request, with its row index and column name in the message and attributes."""
    return NearkinError(f"Row {row}, column {column!r}: {message}", row=row, column=column)


def _parse_request_body(body: bytes) -> RequestBody:
    """Parse and validate a JSON request body. The first validation error is raised as a `NearkinError`."""
    try:
        return RequestBody.model_validate_json(body)
    except ValidationError as error:
        first_error = error.errors(include_url=False, include_input=False)[0]
    match first_error["loc"]:
        case ("rows", int(row), str(column), *_):
            raise _build_cell_error(
                row, column, "a value must be a number, text, true, false, null or a list of numbers."
            )
        case ("rows", int(row)):
            raise NearkinError(f"Row {row} must be an object, with a value for each column.")
        case ():
            raise NearkinError(f'Send JSON such as {{"rows": [{{"column": 1}}]}}. {first_error["msg"]}.')
        case location:
            raise NearkinError(f"{'.'.join(map(str, location[:3]))}: {first_error['msg']}.")


def _encode_request(served_model: ServedModel, body: RequestBody) -> _EncodedRequest:
    """Validate and encode the rows of `body`, apply its filter to the model, and match the rows to stored rows."""
    model = served_model.apply_filter(None if body.among is None else body.among.to_filter())
    table = to_table(_validate_rows(body.rows, model.schema))
    try:
        encoded = model.schema.encode(table, n_jobs=1)
    except NearkinError as error:  # A request has no parsing options, so omit the advice about them.
        raise NearkinError(omit_parts(error.message, AdvicePart)) from None
    return _EncodedRequest(model, encoded, find_stored_queries(model, table, encoded, StoredQueryPolicy.FLAG))


def _validate_rows(rows: list[State], schema: Schema) -> list[State]:
    """Return `rows` with each feature's key spelled as in `schema`, after checking the keys and the list values.

    Every row must have a key for every feature, since a misspelt key would otherwise be read as a missing value.
    """
    columns_by_name = {column.name: column for column in schema.source_columns}

    def normalize_keys(row_index: int, row: State) -> State:
        """Return a copy of `row` with each feature's key spelled as in the schema. Raises if a feature has no key."""
        header_table, renamed = to_table(dict.fromkeys(row)), dict(row)
        for name in columns_by_name:
            if (column_index := header_table.find_column_index(name)) is None:
                advice = suggest_respelling(name, [key for key in row if key not in schema.input_names])
                advice = advice or "If its value is unknown, give null."
                raise _build_cell_error(row_index, name, f"the row lacks this column. {advice}")
            renamed[name] = renamed.pop(header_table.names[column_index])
        return renamed

    rows = [
        row if row.keys() >= columns_by_name.keys() else normalize_keys(row_index, row)
        for row_index, row in enumerate(rows)
    ]
    for row_index, row in enumerate(rows):
        if list in map(type, row.values()):
            _check_lists(row_index, row, columns_by_name)
    return rows


def _check_lists(row_index: int, row: State, columns_by_name: dict[str, Column]) -> None:
    """Raise `NearkinError` if `row` has a list in a column that is not a vector, or a vector of the wrong length."""
    for name, value in row.items():
        column = columns_by_name.get(name)
        expected_length = column.span_length - 1 if column is not None and column.is_vector else None
        if isinstance(value, list) and len(value) != expected_length:
            raise _build_cell_error(
                row_index,
                name,
                "give one value, not a list." if expected_length is None else f"give {expected_length} numbers.",
            )


def _handle_predict(served_model: ServedModel, body: RequestBody) -> bytes:
    """Return the JSON response of POST /predict: each row's prediction, uncertainty, flags and any reasons."""
    if not body.rows:
        return _serialize_json({"predictions": []})
    request = _encode_request(served_model, body)
    model, prediction = request.model, request.model.predict(request.encoded.features, request.encoded.row_labels)
    results = (_build_classification_results if model.class_count else _build_regression_results)(
        model, prediction, body.coverage
    )
    for result, flags in zip(
        results, find_flags(model, request.encoded, prediction, request.stored_matches.in_sample_row_ids), strict=True
    ):
        result["flags"] = flags
    if body.reasons:
        reasons = compute_reasons(model, request.encoded, values=prediction.values)
        for result, row_reasons in zip(results, reasons.to_lists(body.reasons), strict=True):
            result["reasons"] = row_reasons
    return _serialize_json({"predictions": results})


def _build_regression_results(model: Model, prediction: Prediction, coverage: float) -> list[State]:
    """Return a dict of "prediction", "lower" and "upper" for each query.

    The bounds are None if the model has too few calibration rows for `coverage`.
    """
    values = prediction.values[:, 0].tolist()
    bounds: Any = [(None, None)] * len(values)
    if not model.calibration.describe_insufficient_rows(coverage):
        bounds = model.calibration.compute_intervals(prediction, coverage).tolist()
    pairs = zip(values, bounds, strict=True)
    return [{"prediction": value, "lower": lower, "upper": upper} for value, (lower, upper) in pairs]


def _build_classification_results(model: Model, prediction: Prediction, coverage: float) -> list[State]:
    """Return a dict of "prediction", "probabilities" and "set" for each query.

    All three are None for a query with no neighbour. The set is None if the model has too few calibration rows for
    `coverage`.
    """
    assert model.target.classes is not None
    classes = model.target.classes
    class_names, labels = list(map(str, classes.tolist())), model.get_predicted_labels(prediction).tolist()
    sets = (
        None
        if model.calibration.describe_insufficient_rows(coverage)
        else model.calibration.compute_prediction_sets(prediction, coverage)
    )
    return [
        {"prediction": None, "probabilities": None, "set": None}
        if np.isnan(probabilities[0])
        else {
            "prediction": labels[row_index],
            "probabilities": dict(zip(class_names, probabilities.tolist(), strict=True)),
            "set": None if sets is None else classes[sets[row_index]].tolist(),
        }
        for row_index, probabilities in enumerate(prediction.values)
    ]


def _handle_explain(served_model: ServedModel, body: RequestBody) -> bytes:
    """Return the JSON response of POST /explain: the explanation of each row's prediction."""
    if body.reasons:
        raise NearkinError("reasons is an option of /predict, not of /explain.", parameter="reasons")
    if not body.rows:
        raise NearkinError("There are no rows to explain.")
    request = _encode_request(served_model, body)
    model = request.model
    values_per_neighbor = len(model.schema.columns) + model.class_count
    max_neighbors = max(1, min(MAX_EXPLAIN_NEIGHBORS, MAX_EXPLAIN_VALUES // values_per_neighbor) // len(body.rows))
    explanation = explain_predictions(
        model, request.encoded, body.coverage, request.stored_matches, max_neighbors=max_neighbors
    )
    # The serialiser consumes the iterator lazily, so only one query's Python objects exist at a time.
    return _serialize_json({"target": model.target.name, "queries": explanation.iter_query_dicts()})
