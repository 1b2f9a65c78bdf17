"""The start page's preview: an uploaded table's columns, notes and errors under the user's choices."""

from dataclasses import dataclass, field, replace

from nearkin._errors import Message, NearkinError
from nearkin._schema import types
from nearkin._schema.column import FittedColumn
from nearkin._schema.describe import describe_column, describe_sentinels
from nearkin._schema.inference import infer_column_types
from nearkin._schema.schema import TableOptions
from nearkin._schema.target import fit_class_column, infer_target
from nearkin._serialization import State
from nearkin._serve.fields import format_for_page
from nearkin._serve.fit_plan import COORDINATE_ROLES, FitRequest
from nearkin._serve.forecast_plan import is_time_column
from nearkin._serve.form_errors import FormValidationError
from nearkin._serve.uploads import Upload
from nearkin._table.table import Table


@dataclass
class TablePreview:
    """The result of parsing an uploaded table under a `FitRequest`."""

    fit_request: FitRequest
    file_name: str
    row_count: int = 0
    column_names: tuple[str, ...] = ()
    column_summaries: dict[str, State] = field(default_factory=dict)
    unused_columns: dict[str, str] = field(default_factory=dict)
    time_names: list[str] = field(default_factory=list)  # the columns by which the table could be forecast
    notes: list[str] = field(default_factory=list)
    field_errors: dict[str, str] = field(default_factory=dict)  # keyed by the name of the form field to correct

    def format_message(self, message: str) -> str:
        """Return the page's wording of `message`, without the file name before a line number: the heading has it."""
        text, prefix = format_for_page(message), f"{self.file_name}, line "
        return f"Line {text.removeprefix(prefix)}" if text.startswith(prefix) else text


def build_preview(upload: Upload, fit_request: FitRequest) -> TablePreview:
    """Read `upload` and infer its column types under `fit_request`, without fitting a model.

    Invalid input is recorded in the preview's `field_errors` instead of being raised.
    """
    try:
        table = fit_request.read_table(upload)
    except NearkinError as error:
        return TablePreview(fit_request, upload.name, field_errors={"reading": format_for_page(error.message)})
    preview = TablePreview(fit_request.resolve_roles(table), upload.name, table.row_count, table.names)
    target = fit_request.target
    typed_columns = _infer_features(preview, table.drop_columns(target) if target in table.names else table)
    try:
        if target in table.names:
            y = table.get_column(target)
            typed_columns[target] = (fit_class_column if fit_request.task == "classification" else types.infer_column)(
                y
            )
            infer_target(y, fit_request.task or None)
        elif target:
            preview.field_errors["target"] = f"The table has no column {target!r}. Choose another."
    except NearkinError as error:
        preview.field_errors["task" if error.parameter == "task" else "target"] = preview.format_message(error.message)
    try:
        fit_request.to_settings()
    except FormValidationError as error:
        preview.field_errors |= error.field_errors
    preview.column_summaries = {name: describe_column(*typed_column) for name, typed_column in typed_columns.items()}
    preview.time_names = [
        name for name in table.names if name in typed_columns and is_time_column(*typed_columns[name])
    ]
    preview.notes = [
        preview.format_message(note)
        for note in dict.fromkeys(table.notes + describe_sentinels(list(typed_columns.values())))
    ]
    return preview


def _infer_features(preview: TablePreview, X: Table) -> dict[str, FittedColumn]:
    """Return the typed columns of `X`, and record its unused columns and its errors in `preview`.

    Inference is repeated without each invalid role or column, so that every error is reported at once.
    """
    roles = dict(preview.fit_request.roles)
    while X.names:
        fit_request = replace(preview.fit_request, roles=roles)
        try:
            typed_columns, preview.unused_columns = infer_column_types(X, fit_request.to_table_options(X))
            return typed_columns
        except FormValidationError as error:
            preview.field_errors |= error.field_errors
            roles = {name: role for name, role in roles.items() if f"role.{name}" not in error.field_errors}
        except NearkinError as error:
            errors_by_column = {
                name: column_error
                for column_error in error.errors
                if (name := column_error.column) and name in X.names and roles.get(name) != "drop"
            }
            if not errors_by_column:
                preview.field_errors["reading"] = preview.format_message(error.message)
                break
            for name, column_error in errors_by_column.items():
                messages = [column_error.message, *_find_masked_errors(X, fit_request, name, column_error)]
                preview.field_errors[f"role.{name}"] = "\n".join(map(preview.format_message, messages))
            if any(roles.get(name) in COORDINATE_ROLES for name in errors_by_column):
                roles = {name: role for name, role in roles.items() if role not in COORDINATE_ROLES}
            roles = roles | dict.fromkeys(errors_by_column, "drop")
    return {}


def _find_masked_errors(X: Table, fit_request: FitRequest, name: str, first_error: NearkinError) -> list[str]:
    """Return the errors in column `name` that `first_error` masks, such as a latitude of 400 after a cell of text."""
    location = [column for role in COORDINATE_ROLES for column in fit_request.get_columns_with_role(role)]
    lenient_table = replace(X, parse_options=X.parse_options.with_options(None, "missing"), notes=[])
    messages: list[str] = []
    try:
        infer_column_types(lenient_table, TableOptions(columns=[name], location=location if name in location else None))
    except NearkinError as error:
        messages += [column_error.message for column_error in error.errors]
    # The first part of such a note names the cell, and the rest says that it was read as missing.
    messages += [
        note.parts[0] for note in lenient_table.notes if isinstance(note, Message) and note.parameter == "invalid"
    ]
    return [
        message
        for message in messages
        if isinstance(message, Message) and message.column == name and message.row != first_error.row
    ]
