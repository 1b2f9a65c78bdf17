"""The options that restrict which stored rows may be neighbours, and the parser for lists of rows."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated

from nearkin._cli.option_parsing import (
    parse_column_names,
    parse_column_values,
    parse_integer_ranges,
    split_list,
    split_pair,
)
from nearkin._cli.options import make_option
from nearkin._cli.stored_queries import ensure_folds
from nearkin._cli.terminal import print_note
from nearkin._errors import NearkinError

if TYPE_CHECKING:
    from nearkin._core.model import Model
    from nearkin._schema.schema import Schema
    from nearkin._store.filtering.filter import Filter
    from nearkin._store.row_store import RowStore
    from nearkin._table.table import Table

MAX_SELECTED_ROWS = 10_000_000
LABEL_PREFIX = "id:"
_ROW_RANGE_PATTERN = re.compile(r"\d{1,15}(\s*(-|\u2013|\.\.|:)\s*\d{1,15})?")


@dataclass(frozen=True)
class FilterOptionGroup:
    """The neighbour filter options. A neighbour must satisfy all that are given."""

    same: Annotated[
        list[str] | None, make_option(metavar="A,B", help="Neighbours have the row's own value in these columns.")
    ] = None
    within: Annotated[
        list[str] | None,
        make_option(metavar="COL=LIMIT", help="Neighbours differ by no more: location=2 (km), a date in days."),
    ] = None
    where: Annotated[list[str] | None, make_option(metavar="COL=A,B", help="Neighbours have one of these values.")] = (
        None
    )
    exclude: Annotated[
        list[str] | None, make_option(metavar="ROWS", help="These rows are no neighbours: 17,40-45, or ids.")
    ] = None
    only: Annotated[list[str] | None, make_option(metavar="ROWS", help="Only these rows are neighbours.")] = None

    @property
    def is_empty(self) -> bool:
        return not (self.same or self.within or self.where or self.exclude or self.only)

    def to_filter(self, store: "RowStore") -> "Filter | None":
        """Return these options as a `Filter`, resolving columns and rows against `store`; None if none was given."""
        from nearkin._store.filtering.filter import Filter

        if self.is_empty:
            return None
        header_table = _build_header_table(store.schema)
        return Filter(
            same=parse_column_names(self.same, header_table),
            within=parse_column_values(self.within, header_table, "--within"),
            values=_parse_allowed_values(self.where or (), header_table, store.schema),
            exclude=parse_row_ids(self.exclude or (), "--exclude", store),
            only=parse_row_ids(self.only, "--only", store) if self.only else None,
        )

    def apply_filter(self, model: "Model") -> "Model":
        """Return `model` restricted by these options, or `model` itself if none was given."""
        from nearkin._core.filtered_model import apply_filter

        if (among := self.to_filter(model.store)) is None:
            return model
        return apply_filter(ensure_folds(model), among)


def parse_row_ids(texts: Sequence[str], flag: str, store: "RowStore") -> list[int]:
    """Return the IDs of the stored rows that lists such as "3,7,20-29" or "A-17,B-2" select by ID or by label.

    A plain integer is always a row ID, and a note is printed if it is also another row's label; "id:3" selects the
    label "3". `flag` is the option's name, for messages.
    """
    from nearkin._store.row_labels import resolve_row_ids

    if not texts or store.schema.id_column is None:
        row_ids = parse_integer_ranges(",".join(texts), flag, MAX_SELECTED_ROWS) if texts else []
        return resolve_row_ids(store, row_ids).tolist()
    ids_by_label = store.find_ids_by_label(
        [label for text in texts for label in (text.strip(), *map(str.strip, split_list(text)))]
    )
    parts = [part.strip() for text in texts for part in ([text] if text.strip() in ids_by_label else split_list(text))]
    ids_or_labels: list[int | str] = []
    for part in parts:
        is_plain_integer = part.isdecimal() and str(int(part)) == part
        if _ROW_RANGE_PATTERN.fullmatch(part) and (is_plain_integer or part not in ids_by_label):
            ids_or_labels += parse_integer_ranges(part, flag, MAX_SELECTED_ROWS)
        else:
            ids_or_labels.append(part if part in ids_by_label else part.removeprefix(LABEL_PREFIX))
    row_ids = resolve_row_ids(store, ids_or_labels).tolist()
    if ambiguous_label := next(
        (part for part in parts if part in ids_by_label and ids_by_label[part][0] not in row_ids), None
    ):
        print_note(
            f"{flag} {ambiguous_label} was taken as a row number. "
            f"For the row whose {store.schema.id_column!r} is {ambiguous_label}, "
            f"give {flag} {LABEL_PREFIX}{ambiguous_label}."
        )
    return row_ids


def _build_header_table(schema: "Schema") -> "Table":
    """Return a table without rows, for resolving column names: the schema's inputs, and "location" if it has one."""
    from nearkin._store.filtering.filter import LOCATION_NAME
    from nearkin._table.frames import to_table

    names = list(schema.input_names)
    if any(column.is_latitude for column in schema.columns) and LOCATION_NAME not in map(str.casefold, names):
        names.append(LOCATION_NAME)
    return replace(to_table({name: [] for name in names}), file_name="The model")


def _parse_allowed_values(texts: Sequence[str], header_table: "Table", schema: "Schema") -> dict[str, list[str]]:
    """Parse the `--where` COL=A,B values into a dict from column name to allowed values.

    Commas separate values, unless the whole text is one of the column's levels. The values of a repeated column
    accumulate.
    """
    levels_by_column = {column.name: set(map(str.casefold, column.levels)) for column in schema.columns}
    values: dict[str, list[str]] = {}
    for text in texts:
        name, value_text = split_pair(text, header_table, "--where")
        is_single_level = value_text.strip().casefold() in levels_by_column.get(name, ())
        if not levels_by_column.get(name) and re.search(r"\d,0\d", value_text):
            raise NearkinError(f"--where {text}: a comma separates values here. Write each number without commas.")
        values.setdefault(name, []).extend([value_text] if is_single_level else split_list(value_text))
    return values
