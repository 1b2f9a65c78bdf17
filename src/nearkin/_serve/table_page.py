"""The routes of the page "Predict a table"."""

import asyncio
import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from fastapi import APIRouter, Request, Response
from starlette.datastructures import QueryParams
from starlette.requests import ClientDisconnect

from nearkin._core.model import Model
from nearkin._core.stored_queries import StoredQueryPolicy
from nearkin._errors import NearkinError, check_choice
from nearkin._inspection.batch_prediction import PredictionCounts, predict_batches, sort_predictions
from nearkin._inspection.prediction_columns import PredictionTable
from nearkin._inspection.reasons import find_rarest_class
from nearkin._io.read import open_chunks
from nearkin._io.write import write_table
from nearkin._serve import executors
from nearkin._serve.downloads import write_attachment
from nearkin._serve.fields import build_file_options, format_for_page, get_file_option_fields
from nearkin._serve.requested_model import PageModel, RequestedModel
from nearkin._serve.templating import render_template
from nearkin._serve.uploads import Upload
from nearkin._text.formatting import format_count

REASON_COUNTS = (1, 2, 3, 5, 10)
MAX_READING_NOTES = 10


def create_table_router(temp_directory: Path, can_fit: bool) -> APIRouter:
    """Create the routes /table and /predictions. Temporary files are written under `temp_directory`."""
    router = APIRouter()

    @router.get("/table")
    async def get_table_page(request: Request, served_model: PageModel) -> Response:
        """Render the page with the options that its URL holds."""
        choices = _list_choices(served_model.model)
        return render_template(
            "table.html",
            served_model=served_model,
            can_fit=can_fit,
            choices=choices,
            options=dict(request.query_params),
        )

    @router.post("/predictions")
    async def predict_upload(request: Request, served_model: RequestedModel) -> Response:
        """Return the uploaded table with the columns that `nearkin predict` adds, and notes in an X-Notes header."""
        upload = await Upload.from_request(request, temp_directory)
        disconnect = asyncio.ensure_future(request.receive())  # After the body, the only message is a disconnect.
        try:
            return await executors.BATCH.run(
                lambda: _predict_upload(served_model.model_with_folds, upload, request.query_params, disconnect.done)
            )
        except NearkinError as error:
            raise NearkinError(format_for_page(error.message)) from error
        finally:
            disconnect.cancel()
            upload.delete_file()

    return router


def _list_choices(model: Model) -> dict[str, dict[str, str]]:
    """Return the label of each value of each output option. An option's first value is its default."""
    choices = {
        "reasons": {"": "none"} | {str(count): f"{count} for each row" for count in REASON_COUNTS},
        "sort": {"": "as in the file", "descending": "likeliest first" if model.class_count else "highest first"},
        "format": {"xlsx": "Excel", "csv": "CSV"},
    }
    if model.target.classes is not None:
        labels = list(map(str, model.target.classes.tolist()))
        rarest_label = labels[model.get_cached(find_rarest_class)]
        default = {"": rarest_label if len(labels) == 2 else "work it out"}
        choices["class"] = default | {label: label for label in labels if label != rarest_label or len(labels) != 2}
    return choices


@dataclass(frozen=True)
class _OutputOptions:
    """The choices of `_list_choices`, parsed."""

    suffix: str
    reason_count: int
    is_sorted: bool
    class_index: int | None

    @classmethod
    def from_query_params(cls, query_params: QueryParams, model: Model) -> Self:
        values = {
            name: check_choice(name, query_params.get(name, next(iter(labels))), labels)
            for name, labels in _list_choices(model).items()
        }
        labels = [] if model.target.classes is None else list(map(str, model.target.classes.tolist()))
        class_index = labels.index(values["class"]) if values.get("class") else None
        return cls(f".{values['format']}", int(values["reasons"] or 0), bool(values["sort"]), class_index)


def _predict_upload(
    model: Model, upload: Upload, query_params: QueryParams, is_cancelled: Callable[[], bool]
) -> Response:
    """Return the response of POST /predictions. `is_cancelled` is checked before each batch."""
    output_options = _OutputOptions.from_query_params(query_params, model)
    file_options = build_file_options(get_file_option_fields(query_params), upload.name, model.schema.input_names)
    counts, reading_notes = PredictionCounts(), list[str]()

    def iter_until_cancelled(batches: Iterable[PredictionTable]) -> Iterator[PredictionTable]:
        iterator = iter(batches)
        while not is_cancelled():
            if (batch := next(iterator, None)) is None:
                return
            yield batch
        raise ClientDisconnect

    batches = iter_until_cancelled(
        predict_batches(
            model,
            open_chunks(upload.path, file_options),
            coverage=0.9,
            policy=StoredQueryPolicy.LEAVE_OUT,
            report_notes=reading_notes.extend,
            reason_count=output_options.reason_count,
            class_index=output_options.class_index,
        )
    )
    if output_options.is_sorted:
        batches = sort_predictions(model, batches, output_options.class_index)
    response = write_attachment(
        upload.path.parent,
        f"{upload.stem}-predicted{output_options.suffix}",
        lambda path: write_table(counts.iter_frames(batches), path),
    )
    response.headers["x-notes"] = json.dumps(_build_notes(model, output_options, counts, reading_notes))
    return response


def _build_notes(
    model: Model, options: _OutputOptions, counts: PredictionCounts, reading_notes: list[str]
) -> list[str]:
    """Return the messages that the page shows for a predicted table."""
    notes = [f"Predicted {format_count(counts.row_count, 'row')}."]
    if options.is_sorted and model.target.classes is not None:
        class_index = model.get_cached(find_rarest_class) if options.class_index is None else options.class_index
        notes[0] += f" They are sorted by the probability of {model.target.classes[class_index]}, highest first."
    if counts.flagged_count:
        notes.append(f"Flagged as doubtful: {counts.flagged_count:,}. The flags column says why.")
    if counts.left_out_count:
        notes.append(
            f"The model holds {counts.left_out_count:,} of them. Each was predicted without itself or its copies."
        )
    if counts.unconfirmed_count:
        notes.append(
            f"The model holds rows with the very features of {counts.unconfirmed_count:,} of them. If they are the "
            f"same rows, add the column {model.schema.id_column or model.target.name!r} to leave them out of their own "
            "answers."
        )
    return notes + [format_for_page(note) for note in reading_notes[:MAX_READING_NOTES]]
