"""Schema inference at fit: which columns of a table are features, and their column types."""

import math
import numbers
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from nearkin._errors import Message, NearkinError, format_option
from nearkin._schema import types
from nearkin._schema.column import Column, FittedColumn
from nearkin._schema.schema import EncodedTable, Schema, TableOptions, UserExclusion
from nearkin._schema.text_axes import fit_text_axes
from nearkin._schema.types.text import MIN_DISTINCT_TEXTS, is_free_text
from nearkin._table.frames import to_table
from nearkin._table.parsing.labels import get_missing_tokens, is_nearly_unique
from nearkin._table.table import RawColumn, Table
from nearkin._table.values import CellType

# The first pattern matches generated index names, which are always row numbers. Names that match the second may also be
# measurements.
_ROW_INDEX_NAME_PATTERN = re.compile(r"(?i)|unnamed[:_ ]*\d*|level_0|__index_level_0__|row[ _.]?names?")
_ROW_NUMBER_NAME_PATTERN = re.compile(
    r"(?i)#|index|idx|row[ _.]?(no|nr|num|number)?|no\.?|nr\.?|s\.? ?no\.?"
    r"|serial([ _]?(no\.?|number))?|obs|order|instant"
)
ID_NAME_PATTERN = re.compile(
    r"(?i:(.*[ _.-])?(id|pid|uid|uuid|identifier)|id[ _.-].*|(customer|user|row|order)id)|.*[a-z]I[dD]"
)
_INTEGER_PATTERN = r"^\s*[0-9]+([.,]0+|([.,][0-9]{3})+)?\s*$"
# Minimum fraction of an integer range that row numbers must cover. Below 1 to allow for a train/test split.
_MIN_ROW_NUMBER_DENSITY = 0.6
_MIN_IDENTIFIER_ROWS = 6  # With fewer rows, all-distinct labels are no evidence of an identifier.
_NO_OPTIONS = TableOptions()


def infer_schema(
    X: Any, options: TableOptions = _NO_OPTIONS, *, detect_text: bool = False, n_jobs: int | None = None
) -> EncodedTable:
    """Infer the schema of `X`, and return `X` encoded with it. Text columns get hashed axes.

    With `detect_text`, columns of titles, names or sentences become text columns even if `options.text` omits them.
    """
    encoded = infer_schema_without_axes(X, options, detect_text, n_jobs)
    schema, features = fit_text_axes(encoded.schema, encoded.features, use_svd=False)
    return replace(encoded, schema=schema, features=features)


def infer_schema_without_axes(X: Any, options: TableOptions, detect_text: bool, n_jobs: int | None) -> EncodedTable:
    """Infer the schema and encode `X` like `infer_schema`, but leave fitting the text axes to the caller."""
    table = apply_reading_options(to_table(X), options)
    for size, axis_name in ((table.row_count, "sample"), (len(table.names), "feature")):
        if size == 0 and table.file_name:
            raise NearkinError(
                f"{table.file_name} has no {'rows' if axis_name == 'sample' else 'columns to predict from'}."
            )
        if size == 0:
            shape = (table.row_count, len(table.names))
            raise NearkinError(f"X is empty: found 0 {axis_name}(s) (shape={shape}) while a minimum of 1 is required.")
    invalid = table.parse_options.invalid or "raise"
    has_roles = any(value is not None for name, value in vars(options).items() if name != "invalid")
    if not table.has_column_names and table.to_matrix is not None and not has_roles:
        return Schema(
            tuple(map(types.Number, table.names)), table.names, has_column_names=False, invalid=invalid
        ).encode(table)

    roles = _ColumnRoles(table, options, detect_text)
    fitted_columns, excluded_columns = roles.fit_columns(n_jobs)
    if not fitted_columns:
        reasons = "; ".join(f"{name!r}: {reason}" for name, reason in list(excluded_columns.items())[:6])
        advice = Message("Name some with ", format_option("columns"), " or ", format_option("categorical"), ".")
        raise NearkinError(Message(f"No column is left to predict from ({reasons}). ", advice))

    ordered_names = list(fitted_columns)
    if roles.location:
        ordered_names.remove(roles.location[1])
        ordered_names.insert(ordered_names.index(roles.location[0]) + 1, roles.location[1])
    columns, encoded_columns = list[Column](), list[np.ndarray]()
    for column, values in map(fitted_columns.__getitem__, ordered_names):
        columns += column.expand_axes()
        encoded_columns += [values, *column.encode_axes(table.get_column(column.name), values).T]
    schema = Schema(
        columns=tuple(columns),
        input_names=table.names,
        has_column_names=table.has_column_names,
        excluded_columns=excluded_columns,
        time_index=None if roles.time is None else columns.index(fitted_columns[roles.time][0]),
        group_column=roles.group,
        id_column=roles.id,
        invalid=invalid,
        missing_markers=table.parse_options.missing,
        column_missing_markers=tuple(
            (table.get_column(name).name, value)
            for name, value in table.parse_options.missing_by_column
            if table.find_column_index(name) is not None
        ),
    )
    return schema.build_encoded_table(table, encoded_columns)


def apply_reading_options(table: Table, options: TableOptions) -> Table:
    """Return `table` with `options.date_format` and `options.invalid` merged into its parse options."""
    formats = options.date_format
    if isinstance(formats, Mapping):
        formats = {table.get_column(name).name: date_format for name, date_format in formats.items()}
    if formats is None and options.invalid in (table.parse_options.invalid, None):
        return table
    return replace(table, parse_options=table.parse_options.with_options(formats, options.invalid))


def infer_column_types(table: Table, options: TableOptions) -> tuple[dict[str, FittedColumn], dict[str, str]]:
    """Return the fitted feature columns and the exclusion reasons of the other columns, both by name.

    Unlike `infer_schema`, this accepts a table with no rows or no features.
    """
    return _ColumnRoles(table, options, detect_text=True).fit_columns()


class _ColumnRoles:
    """`TableOptions` resolved to the column names of one table, and checked for conflicting roles."""

    def __init__(self, table: Table, options: TableOptions, detect_text: bool) -> None:
        self.table, self.detect_text = table, detect_text
        self.text = self._resolve_names(options.text)
        self.time, self.group, self.id = map(self._resolve_name, (options.time, options.group, options.id))
        self.categorical = self._resolve_names(options.categorical)
        self.location = self._resolve_names(options.location)
        if options.location is not None and (len(self.location) != 2 or self.location[0] == self.location[1]):
            raise NearkinError(
                f"location takes two columns: the latitude, then the longitude; got {options.location!r}."
            )
        if not isinstance(options.cyclic, Mapping | None):
            raise NearkinError(
                f"cyclic takes each column with its period, such as {{'hour': 24}}; got {options.cyclic!r}."
            )
        self.periods = {
            self._resolve_names(name)[0]: _validate_period(name, period)
            for name, period in (options.cyclic or {}).items()
        }
        selected_names = set(self._resolve_names(options.columns))
        dropped_names = set(self._resolve_names(options.drop))

        feature_roles: dict[str, Any] = {
            "location": self.location,
            "cyclic": list(self.periods),
            "time": self._resolve_names(self.time),
        }
        exclusion_roles: dict[str, Any] = {
            "drop": dropped_names,
            "group or id": {self.group, self.id} - {None} - dropped_names,
        }
        _check_roles_disjoint(feature_roles | exclusion_roles)
        _check_roles_disjoint(feature_roles | {"categorical": self.categorical, "text": self.text})
        _check_roles_disjoint({"columns": selected_names, "drop": dropped_names})
        role_names = {name for names in feature_roles.values() for name in names}
        self.required_names = selected_names | role_names | set(self.categorical) | set(self.text)

        self.excluded_columns = dict.fromkeys(dropped_names, UserExclusion.DROPPED.value)
        if options.columns is not None:
            self.excluded_columns |= dict.fromkeys(
                set(table.names) - selected_names - role_names, UserExclusion.NOT_SELECTED.value
            )
        for name, reason in ((self.id, UserExclusion.ID.value), (self.group, UserExclusion.GROUP.value)):
            if name is not None and name not in selected_names:
                self.excluded_columns[name] = reason
        self.table = replace(table, ignored_columns=frozenset(dropped_names)) if dropped_names else table

    def fit_columns(self, n_jobs: int | None = None) -> tuple[dict[str, FittedColumn], dict[str, str]]:
        """Fit every column, and return the fitted features and the other columns' exclusion reasons, by name."""
        names = self.table.names
        results = dict(zip(names, self.table.map_columns(self._fit_column, names, n_jobs), strict=True))
        fitted_columns = {name: result for name, result in results.items() if not isinstance(result, str)}
        return fitted_columns, {name: result for name, result in results.items() if isinstance(result, str)}

    def _fit_column(self, name: str) -> FittedColumn | str:
        """Return the fitted column and its encoded values, or a string with the reason for excluding it."""
        if name in self.excluded_columns:
            return self.excluded_columns[name]
        raw_column = self.table.get_column(name)
        if name in self.location:
            return (types.Latitude if name == self.location[0] else types.Longitude)(name).fit(raw_column)
        if name in self.periods:
            return types.Cyclic(name, period=self.periods[name]).fit(raw_column)
        if name in self.categorical:
            return types.fit_category(raw_column)
        if name in self.text:
            return types.Text(name).fit(raw_column)
        if raw_column.vectors is not None and name != self.time:
            return types.VectorColumn(name).fit(raw_column)
        is_required = (
            name in self.required_names
            or bool(raw_column.date_format)
            or not (self.table.has_column_names or self.table.file_name)
        )
        if not is_required and (reason := _detect_identifier(raw_column)):
            return reason
        if not is_required and types.is_nearly_unique(raw_column):
            sampled_labels = (
                raw_column.values.drop_nulls().sort().gather_every(1 + len(raw_column.values) // 1000).to_list()
            )
            is_text = self.detect_text and is_free_text(sampled_labels)
            return (
                types.Text(name, is_declared=False).fit(raw_column)
                if is_text
                else _describe_unique_labels(sampled_labels)
            )
        column, values = types.infer_column(raw_column, is_time=name == self.time)
        if name == self.time and not column.is_linear:
            raise NearkinError(
                f"The time column {name!r} must hold dates or numbers, but it is a {column.type_name}.",
                column=name,
                parameter="time",
            )
        reason = _get_exclusion_reason(column, values)
        may_be_text = self.detect_text and column.accepts_new_levels and not raw_column.is_declared_categorical
        if may_be_text and (reason or len(column.levels) >= MIN_DISTINCT_TEXTS) and is_free_text(column.levels):
            return types.Text(name, column.levels, is_declared=bool(is_required and reason)), values
        return (None if is_required else reason) or (column, values)

    def _resolve_name(self, name: object) -> str | None:
        """Return the table's name for the column given by name or index; None for None."""
        return None if name is None else self.table.names[self.table.get_column_index(name)]

    def _resolve_names(self, names: Any) -> list[str]:
        """Return the column names that `names` selects: one name or index, several, or None for no column."""
        names = [] if names is None else [names] if isinstance(names, str) or not isinstance(names, Iterable) else names
        return [self.table.names[self.table.get_column_index(name)] for name in names]


def _validate_period(name: object, period: Any) -> float:
    """Return `period` as a float, or raise NearkinError unless it is finite and positive. `name` is its column."""
    if not isinstance(period, numbers.Real) or not 0 < float(period) < math.inf:
        raise NearkinError(f"The period of {name!r} must be a number above 0, not {period!r}.")
    return float(period)


def _check_roles_disjoint(roles: Mapping[str, Iterable[Any]]) -> None:
    """Raise NearkinError if a column has more than one role. `roles` maps each role to its column names."""
    role_by_name: dict[str, str] = {}
    for role, names in roles.items():
        for name in names:
            if role_by_name.setdefault(name, role) != role:
                raise NearkinError(
                    f"Column {name!r} is named for both {role_by_name[name]} and {role}. Choose one.", column=name
                )


def _detect_identifier(raw_column: RawColumn) -> str | None:
    """Return the exclusion reason "an identifier" or "a row number" if the column is one, and None otherwise.

    Distinct numbers may be measurements, so both the column's name and nearly unique values are required.
    """
    name = raw_column.name.strip()
    is_index, is_id = _ROW_INDEX_NAME_PATTERN.fullmatch(name), ID_NAME_PATTERN.fullmatch(name)
    if not (is_index or is_id or _ROW_NUMBER_NAME_PATTERN.fullmatch(name)) or raw_column.cell_type not in (
        CellType.TEXT,
        CellType.NUMBER,
    ):
        return None
    if not raw_column.is_text:
        values = raw_column.values[~np.isnan(raw_column.values)]
    else:
        values = raw_column.values.filter(
            ~raw_column.values.str.strip_chars().str.to_lowercase().is_in(list(get_missing_tokens(raw_column)))
        )
        # An identifier may contain letters, but not decimal fractions.
        if is_id:
            is_fraction = values.str.contains(r"^\s*-?[0-9]*[.,][0-9]+\s*$") & ~values.str.contains(_INTEGER_PATTERN)
            return (
                "an identifier" if not is_fraction.any() and is_nearly_unique(values.n_unique(), len(values)) else None
            )
        if not values.str.contains(_INTEGER_PATTERN).all():
            return None
        values = values.str.replace_all(r"[.,]00?\s*$|[^0-9]", "").cast(float).to_numpy()
    distinct_values = np.unique(values)
    if (np.floor(distinct_values) != distinct_values).any() or not is_nearly_unique(len(distinct_values), len(values)):
        return None
    estimated_distinct_count = len(distinct_values) * raw_column.table.total_row_count / raw_column.table.row_count
    is_dense_range = estimated_distinct_count >= _MIN_ROW_NUMBER_DENSITY * (
        float(distinct_values[-1]) - float(distinct_values[0]) + 1
    )
    return "an identifier" if is_id else "a row number" if is_index or is_dense_range else None


def _get_exclusion_reason(column: Column, values: np.ndarray) -> str | None:
    """Return the reason to exclude a column that is all missing or has nearly unique labels; otherwise None."""
    if np.isnan(values[:1]).all() and np.isnan(values).all():
        return "empty"
    if column.accepts_new_levels:
        present_count = np.count_nonzero(~np.isnan(values))
        if present_count >= _MIN_IDENTIFIER_ROWS and is_nearly_unique(len(column.levels), int(present_count)):
            return _describe_unique_labels(column.levels)
    return None


def _describe_unique_labels(labels: Sequence[str]) -> str:
    """Return the exclusion reason for nearly unique `labels`: free text if most have over 4 words, else identifier."""
    are_sentences = sum(label.count(" ") >= 4 for label in labels) > len(labels) / 2
    return f"{'free text' if are_sentences else 'an identifier'}: nearly every row differs"
