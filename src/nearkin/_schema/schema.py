"""The schema of a table, inferred at fit and stored in the model, and the encoding of later tables with it."""

import hashlib
import re
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from nearkin._errors import NearkinError, suggest_respelling
from nearkin._runtime.cached_property import cached_property
from nearkin._schema.column import Column, require_strings
from nearkin._schema.types import Number, deserialize_column, serialize_column
from nearkin._table.fork_safety import call_fork_safe, contains_polars_object, is_polars_unsafe
from nearkin._table.frames import to_table
from nearkin._table.parsing.labels import get_missing_tokens, to_numeric_key
from nearkin._table.table import RawColumn, Table
from nearkin._table.values import MAX_SHORT_COLUMN_ROWS

ColumnKey = str | int


@dataclass(frozen=True)
class TableOptions:
    """The user's column options. A column is given by its name or index."""

    categorical: Sequence[ColumnKey] | ColumnKey | None = None
    location: Sequence[ColumnKey] | None = None
    cyclic: Mapping[Any, float] | None = None
    time: ColumnKey | None = None
    group: ColumnKey | None = None
    id: ColumnKey | None = None
    columns: Sequence[ColumnKey] | ColumnKey | None = None
    drop: Sequence[ColumnKey] | ColumnKey | None = None
    text: Sequence[ColumnKey] | ColumnKey | None = None
    date_format: Mapping[Any, str] | None = None
    invalid: str | None = None


class UserExclusion(StrEnum):
    """The exclusion reasons that result from the user's options. Model files store these strings."""

    DROPPED = "dropped"
    NOT_SELECTED = "not among the chosen columns"
    ID = "labels the rows"
    GROUP = "groups the rows"


@dataclass(frozen=True)
class Schema:
    """The fitted feature columns of a table, and the settings needed to encode later tables in the same way."""

    columns: tuple[Column, ...]  # In feature matrix order. A longitude directly follows its latitude.
    input_names: tuple[str, ...]  # Every input column at fit, in input order.
    has_column_names: bool = True
    excluded_columns: dict[str, str] = field(default_factory=dict)  # Column name -> reason shown to users.
    time_index: int | None = None  # Index into `columns`.
    group_column: str | None = None
    id_column: str | None = None
    missing_markers: tuple[str, ...] = ()  # User-declared missing values, for every column.
    column_missing_markers: tuple[tuple[str, str], ...] = ()  # (column name, missing value) pairs.
    invalid: str = "raise"  # "raise" or "missing": the policy for unparsable cells, unless a later table sets its own.

    def encode(
        self, X: Any, model_name: str = "the model", *, read_metadata: bool = True, n_jobs: int | None = None
    ) -> "EncodedTable":
        """Encode `X` with the fitted columns. The result's schema has any unseen category labels appended.

        With `read_metadata`, the group and id columns are also read if `X` has them. `model_name` is for error
        messages.
        """
        if is_polars_unsafe() and self._requires_polars(X, model_name):
            return call_fork_safe(partial(self.encode, read_metadata=read_metadata, n_jobs=n_jobs), X, model_name)
        table = self._align_columns(to_table(X), model_name)
        has_missing_markers = table.parse_options.missing or table.parse_options.missing_by_column
        if (
            table.to_matrix is not None
            and self._is_all_numeric
            and table.names == self.input_names
            and not has_missing_markers
        ):
            features = np.array(table.to_matrix(), dtype=np.float64, order="C")
            if not np.isinf(features).any():
                return EncodedTable(self, features)
        table = self._mark_unused_columns(table)

        def encode_column(column: Column) -> tuple[Column, list[np.ndarray], dict[int, str]]:
            raw_column = table.get_column(column.name)
            updated_column, values = column.encode(raw_column)
            return (
                updated_column,
                [values, *updated_column.encode_axes(raw_column, values).T],
                column.find_unseen_labels(raw_column),
            )

        columns, encoded_columns, unseen_labels = zip(
            *table.map_columns(encode_column, self.source_columns, n_jobs), strict=True
        )
        replacements = {
            index: new_column
            for index, new_column in zip(self.source_indices, columns, strict=True)
            if new_column is not self.columns[index]
        }
        schema = self.with_columns(replacements) if replacements else self
        encoded = schema.build_encoded_table(table, list(chain.from_iterable(encoded_columns)), read_metadata)
        encoded.unseen_labels.extend(
            UnseenLabel(row, column.name, label)
            for column, labels in zip(columns, unseen_labels, strict=True)
            for row, label in labels.items()
        )
        return encoded

    @property
    def auto_excluded_columns(self) -> dict[str, str]:
        """The entries of `excluded_columns` that inference added, such as identifiers and empty columns."""
        return {name: reason for name, reason in self.excluded_columns.items() if reason not in set(UserExclusion)}

    def with_columns(self, replacements: Mapping[int, Column]) -> "Schema":
        """Return a copy with columns replaced. `replacements` is keyed by column index."""
        return replace(
            self, columns=tuple(replacements.get(index, column) for index, column in enumerate(self.columns))
        )

    @cached_property
    def source_indices(self) -> list[int]:
        """The indices of the columns that come from the input table: all except the axes of texts and vectors."""
        return [index for index, column in enumerate(self.columns) if not column.is_derived]

    @cached_property
    def source_columns(self) -> list[Column]:
        """The columns at `source_indices`."""
        return [self.columns[index] for index in self.source_indices]

    @cached_property
    def parent_indices(self) -> np.ndarray:
        """The index of each column's source column, shape (n_columns,): its own index unless it is an axis."""
        return np.repeat(self.source_indices, np.diff([*self.source_indices, len(self.columns)]))

    def sum_by_source_column(self, values: np.ndarray) -> np.ndarray:
        """Sum `values` over each source column and its axes: shape (..., n_columns) to (..., n_source_columns)."""
        return np.add.reduceat(values, self.source_indices, axis=-1)

    @cached_property
    def spans(self) -> list[range]:
        """The column indices of each distance term: two for a location, 1 + n_axes for a text or vector, else one."""
        return [
            range(start, start + column.span_length) for start, column in enumerate(self.columns) if column.span_length
        ]

    def get_span(self, column_index: int) -> range:
        """Return the span that contains `column_index`."""
        while not self.columns[column_index].span_length:
            column_index -= 1
        return range(column_index, column_index + self.columns[column_index].span_length)

    def describe_differences(self, query_features: np.ndarray, neighbor_features: np.ndarray) -> dict[str, str]:
        """Return, by column name, a phrase that contrasts two encoded rows, such as "Saturday against Tuesday".

        Columns with no such phrase are omitted.
        """
        phrases = {
            column.name: column.describe_difference(query_features[index], neighbor_features[index])
            for index, column in zip(self.source_indices, self.source_columns, strict=True)
        }
        return {name: phrase for name, phrase in phrases.items() if phrase}

    def build_encoded_table(
        self, table: Table, encoded_columns: Sequence[np.ndarray], read_metadata: bool = True
    ) -> "EncodedTable":
        """Stack `encoded_columns`, each of shape (n_rows,), into an `EncodedTable`.

        With `read_metadata`, the groups and row labels are read from `table` if it has those columns.
        """
        features = np.empty((table.row_count, len(encoded_columns)))
        block_size = max(256, 32_768 // len(encoded_columns))  # Rows per block, sized to stay in the CPU cache.
        for start in range(0, table.row_count, block_size):
            block = features[start : start + block_size]
            for index, column in enumerate(encoded_columns):
                block[:, index] = column[start : start + block_size]
        group_index, id_index = (
            table.find_column_index(name) if read_metadata and name is not None else None
            for name in (self.group_column, self.id_column)
        )
        groups = (
            None
            if group_index is None
            else hash_group_keys(_read_group_keys(table.get_column(table.names[group_index]), features))
        )
        row_labels = None if id_index is None else _read_row_labels(table.get_column(table.names[id_index]))
        return EncodedTable(self, features, groups, row_labels=row_labels, notes=table.notes)

    def to_dict(self) -> dict[str, Any]:
        """Return the fields under their model file keys."""
        return {
            "columns": list(map(serialize_column, self.columns)),
            "inputs": list(self.input_names),
            "named": self.has_column_names,
            "left_out": self.excluded_columns,
            "time": self.time_index,
            "group": self.group_column,
            "id": self.id_column,
            "missing": list(self.missing_markers),
            "missing_in": [list(pair) for pair in self.column_missing_markers],
            "invalid": self.invalid,
        }

    @classmethod
    def from_dict(cls, state: Any) -> "Schema":
        """Build a schema from the output of `to_dict`.

        Raises NearkinError if `state` is invalid or has unknown keys.
        """
        try:
            schema = cls(
                columns=tuple(map(deserialize_column, state["columns"])),
                input_names=require_strings(state["inputs"]),
                has_column_names=state.get("named", True),
                excluded_columns=state.get("left_out", {}),
                time_index=state.get("time"),
                group_column=state.get("group"),
                id_column=state.get("id"),
                missing_markers=require_strings(state["missing"]),
                column_missing_markers=tuple(
                    (name, value) for name, value in map(require_strings, state.get("missing_in", ()))
                ),
                invalid=state.get("invalid", "raise"),
            )
            require_strings([*schema.excluded_columns, *schema.excluded_columns.values()])
            is_valid = schema._is_valid() and state.keys() <= replace(schema, columns=()).to_dict().keys()
        except (AttributeError, KeyError, OverflowError, TypeError, ValueError):
            is_valid = False
        if not is_valid:
            raise NearkinError("The description of the columns is damaged.")
        return schema

    def _is_valid(self) -> bool:
        """Return whether the names, spans, axes and settings loaded from a model file are consistent."""
        names = [column.name for column in self.columns]
        if sum(column.span_length for column in self.columns) != len(names):
            return False
        expected_types = [
            type(expanded_column) for column in self.source_columns for expanded_column in column.expand_axes()
        ]
        spanned_indices = [index for span in self.spans for index in span]
        return (
            0 < len(names) == len(set(names))
            and len(self.input_names) == len(set(self.input_names))
            and {*(column.name for column in self.source_columns), self.group_column, self.id_column}
            <= {*self.input_names, None}
            and expected_types == list(map(type, self.columns))
            and spanned_indices == list(range(len(names)))
            and isinstance(self.has_column_names, bool)
            and self.invalid in ("raise", "missing")
            and (self.time_index is None or (type(self.time_index) is int and 0 <= self.time_index < len(names)))
        )

    @cached_property
    def _is_all_numeric(self) -> bool:
        """Whether the input columns are exactly the `Number` features, in order, so that a matrix needs no parsing."""
        return tuple(column.name for column in self.columns if type(column) is Number) == self.input_names

    def _requires_polars(self, X: Any, model_name: str) -> bool:
        """Return whether encoding `X` may evaluate a Polars expression, as for formatted text or a long column."""
        # A `Table` cannot be pickled for another process.
        if isinstance(X, Table):
            return False
        if contains_polars_object(X):
            return True
        table = self._align_columns(to_table(X), model_name)
        if table.to_matrix is not None:
            return False
        parsed_columns = (column for column in self.source_columns if not (column.has_levels or column.is_vector))
        return table.row_count > MAX_SHORT_COLUMN_ROWS or any(
            table.get_column(column.name).is_text for column in parsed_columns
        )

    def _mark_unused_columns(self, table: Table) -> Table:
        """Return `table` with its non-feature columns ignored when number and date formats are inferred."""
        used_indices = {table.find_column_index(column.name) for column in self.source_columns}
        if len(used_indices) == len(table.names):
            return table
        source = table.parent if table.parent and len(table.parent.names) == len(table.names) else table
        return replace(
            table,
            ignored_columns=frozenset(name for index, name in enumerate(source.names) if index not in used_indices),
        )

    def _align_columns(self, table: Table, model_name: str) -> Table:
        """Return `table` with the column names, missing markers and `invalid` policy from fit.

        Columns are matched by name if possible, and by position if either table has no names. Raises NearkinError if a
        feature column is absent or the column count differs.
        """
        if self.missing_markers or self.column_missing_markers:
            table = table.with_missing_values(self.missing_markers, self.column_missing_markers)
        if self.invalid == "missing" and table.parse_options.invalid is None:
            table = replace(table, parse_options=replace(table.parse_options, invalid=self.invalid))
        if table.names == self.input_names:
            return table
        missing_names = [column.name for column in self.source_columns if table.find_column_index(column.name) is None]
        if table.has_column_names and not missing_names:
            return table
        if table.has_column_names and self.has_column_names:
            extra_names = [name for name in table.names if name not in self.input_names]
            advice = suggest_respelling(missing_names[0], extra_names)
            listed_names = ", ".join(map(repr, missing_names[:8])) + (
                f" and {len(missing_names) - 8} more" if len(missing_names) > 8 else ""
            )
            message = f"{table.file_name or 'The table'} is missing {listed_names}, which the model was fitted on."
            raise NearkinError(f"{message} {advice}".rstrip(), column=missing_names[0])
        if len(table.names) == len(self.input_names):
            return replace(table, names=self.input_names, parent=table.parent or table)
        if table.file_name and not missing_names and len(table.names) == len(self.input_names) + 1:
            return table  # A file without a header, which still has its target column.
        raise NearkinError(
            f"{table.file_name or 'X'} has {len(table.names)} features, "
            f"but {model_name} is expecting {len(self.input_names)} features as input."
        )


@dataclass(frozen=True)
class UnseenLabel:
    """A label of an ordered category that was not seen at fit. It has no rank, so it is encoded as NaN."""

    row_index: int
    column: str
    label: str


@dataclass(frozen=True)
class EncodedTable:
    """A table encoded as a float matrix, with its schema and row metadata."""

    schema: Schema  # Decodes `features`. Labels unseen at fit are appended to their column's levels.
    features: np.ndarray  # (n_rows, len(schema.columns)); NaN is a missing value, and no value is infinite.
    groups: np.ndarray | None = None  # (n_rows,) int64 hash of each row's group, stable across processes.
    row_labels: list[str] | None = None
    unseen_labels: list[UnseenLabel] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # Messages for the user about how the table was parsed.

    def take(self, row_indices: np.ndarray) -> "EncodedTable":
        """Return the rows at `row_indices`, which must be distinct, without groups or notes."""
        new_index_by_row = {row: index for index, row in enumerate(row_indices.tolist())} if self.unseen_labels else {}
        unseen_labels = [
            replace(unseen_label, row_index=new_index_by_row[unseen_label.row_index])
            for unseen_label in self.unseen_labels
            if unseen_label.row_index in new_index_by_row
        ]
        row_labels = None if self.row_labels is None else [self.row_labels[row] for row in row_indices.tolist()]
        return EncodedTable(self.schema, self.features[row_indices], row_labels=row_labels, unseen_labels=unseen_labels)

    def with_changes(self, changes: Table) -> "EncodedTable":
        """Return a copy in which the feature columns named in `changes` are overwritten by its encoded values."""
        schema, features = self.schema, self.features.copy()
        column_indices = [
            index
            for index, parent_index in enumerate(schema.parent_indices)
            if schema.columns[parent_index].name in changes.names
        ]
        partial_schema = replace(
            schema, columns=tuple(schema.columns[index] for index in column_indices), time_index=None, invalid="raise"
        )
        changed = partial_schema.encode(changes, read_metadata=False)
        features[:, column_indices] = changed.features
        unseen_labels = [
            unseen_label for unseen_label in self.unseen_labels if unseen_label.column not in changes.names
        ] + changed.unseen_labels
        columns = dict(zip(column_indices, changed.schema.columns, strict=True))
        return replace(self, schema=schema.with_columns(columns), features=features, unseen_labels=unseen_labels)


def hash_group_keys(keys: np.ndarray) -> np.ndarray:
    """Return a one-way int64 hash of each int64 key, because a key such as a patient number must not be stored."""
    distinct_keys, codes = np.unique(keys, return_inverse=True)
    digests = b"".join(_hash_bytes(key.to_bytes(8, "little", signed=True)) for key in distinct_keys.tolist())
    return np.frombuffer(digests, "<i8").astype(np.int64)[codes]


def _hash_bytes(content: bytes) -> bytes:
    return hashlib.blake2b(content, digest_size=8).digest()


def _read_group_keys(raw_column: RawColumn, features: np.ndarray) -> np.ndarray:
    """Return an int64 key for each row's group, shape (n_rows,). A row with a missing group gets a unique key."""
    values = None if raw_column.is_text else raw_column.values
    if values is not None and values.dtype.kind in "iu" and len(values) and np.abs(values).max() < 10**18:
        return values.astype(np.int64)
    labels, codes = raw_column.factorized
    keys = [to_numeric_key(label) for label in labels]
    missing_tokens = get_missing_tokens(raw_column, among_values=False)
    groups = np.array([_parse_group_key(key) for key in keys], dtype=np.int64)[codes]
    # A row with no group forms its own. The checksum of `features` keeps its key distinct from those of other tables.
    ungrouped_rows = np.flatnonzero(np.array([key in missing_tokens for key in keys], dtype=bool)[codes])
    if len(ungrouped_rows):
        groups[ungrouped_rows] = np.iinfo(np.int64).min + (zlib.crc32(features.data) << 30) + ungrouped_rows
    return groups


def _parse_group_key(key: str) -> int:
    """Return the integer that `key` spells, so that text and numeric keys agree, or otherwise an int64 hash of it."""
    if re.fullmatch(r"-?[0-9]{1,18}", key):
        return int(key)
    return int.from_bytes(_hash_bytes(key.encode()), "little", signed=True)


def _read_row_labels(raw_column: RawColumn) -> list[str]:
    """Return each cell as a string without surrounding whitespace."""
    labels, codes = raw_column.factorized
    return np.array([label.strip() for label in labels], dtype=object)[codes].tolist()
