"""`Filter`, the public specification of which stored rows may be neighbors, and its resolution to conditions."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np

from nearkin._errors import Message, NearkinError, build_variant_message, format_option, suggest_name, warn_notes
from nearkin._schema.column import Column
from nearkin._schema.schema import Schema
from nearkin._serialization import FloatArray
from nearkin._store.conditions import (
    Condition,
    Conditions,
    RowIdCondition,
    SameValueCondition,
    ValueCondition,
    WindowCondition,
)
from nearkin._store.row_labels import parse_row_references, resolve_row_ids
from nearkin._table.fork_safety import call_fork_safe
from nearkin._table.frames import to_table
from nearkin._text.formatting import format_value

if TYPE_CHECKING:
    from nearkin._store.row_store import RowStore

LOCATION_NAME = "location"  # refers to the latitude and longitude columns together
MAX_DISPLAYED_VALUES = 5
VALUES_OPTION = build_variant_message(python_text="values=", cli_text="--where")


@dataclass(frozen=True, repr=False)
class Filter:
    """A restriction on which stored rows may be a query's neighbours. A row must meet every condition.

    Pass it as `among=` to any method that takes query rows. The columns must be features of the model.

    Parameters
    ----------
    same : list of column names, optional
        A neighbour has the query's value in each. A missing value matches no row.
    within : dict of column name to number, optional
        A neighbour differs from the query by no more than this: in km for "location", in days for a date, and
        otherwise in the column's own units.
    values : dict of column name to list, optional
        A neighbour has one of these values. None stands for a missing value.
    exclude : list of row numbers or id labels, optional
        These rows are never neighbours.
    only : list of row numbers or id labels, optional
        No other rows are neighbours.

    Examples
    --------
    >>> import nearkin
    >>> sales = {"sqft": [900, 1000, 1100, 1500], "zip": ["north", "south", "north", "north"]}
    >>> model = nearkin.KNeighborsRegressor(2).fit(sales, [90, 150, 110, 160])
    >>> house = {"sqft": [1020], "zip": ["north"]}
    >>> model.predict(house)
    array([130.])
    >>> model.predict(house, among=nearkin.Filter(same=["zip"], within={"sqft": 200}))
    array([100.])
    """

    same: Any = ()
    within: Any = field(default_factory=dict)
    values: Any = field(default_factory=dict)
    exclude: Any = ()
    only: Any = None

    def __post_init__(self) -> None:
        """Validate the arguments and store normalized copies, so that errors are raised at construction."""
        within = _validate_column_mapping(self.within, "within")
        values = _validate_column_mapping(self.values, "values")
        vars(self).update(
            same=[] if self.same is None else _to_list(self.same),
            within={name: _parse_limit(name, limit) for name, limit in within.items()},
            values={name: _to_list(allowed_values) for name, allowed_values in values.items()},
            exclude=[] if self.exclude is None else parse_row_references(self.exclude),
            only=None if self.only is None else parse_row_references(self.only),
        )

    def __repr__(self) -> str:
        arguments = {name: value for name, value in vars(self).items() if value or (name, value) == ("only", [])}
        return f"Filter({', '.join(f'{name}={value!r}' for name, value in arguments.items())})"


def resolve_conditions(among: Filter | None, store: "RowStore") -> Conditions:
    """Validate the filter `among` against `store`, and return its distinct conditions; () if it is None."""
    if among is None:
        return ()
    if not isinstance(among, Filter):
        raise NearkinError(f"among takes a filter, such as nearkin.Filter(same=['zip']), not {among!r}.")
    schema = store.schema
    conditions: list[Condition] = []
    if among.exclude or among.only is not None:
        only = None if among.only is None else tuple(resolve_row_ids(store, among.only).tolist())
        conditions.append(RowIdCondition(tuple(resolve_row_ids(store, among.exclude).tolist()), only))
    conditions += [_build_value_condition(schema, name, values) for name, values in among.values.items()]
    for name in among.same:
        column_indices = _resolve_location_span(schema, name) or [
            _find_filterable_column(schema, name, format_option("same"))
        ]
        conditions += map(SameValueCondition, column_indices)
    conditions += [_build_window_condition(schema, name, limit) for name, limit in among.within.items()]
    return tuple(dict.fromkeys(conditions))


def _to_list(value: Any) -> list[Any]:
    """Return the items of `value` as a list. A string or a non-iterable becomes a one-element list."""
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]


def _validate_column_mapping(value: Any, parameter_name: str) -> Mapping[Any, Any]:
    """Return the mapping `value`, or {} for None. Raise NearkinError for any other type."""
    if value is not None and not isinstance(value, Mapping):
        raise NearkinError(f"{parameter_name} takes a dict whose keys are columns, not {value!r}.")
    return value or {}


def _parse_limit(column_name: object, limit: Any) -> float:
    """Return the `within` limit of a column as a non-negative float. A timedelta is converted to days."""
    if isinstance(limit, timedelta | np.timedelta64):
        limit = limit / np.timedelta64(1, "D")
    if isinstance(limit, bool) or not isinstance(limit, Real) or not float(limit) >= 0:
        raise NearkinError(
            Message(format_option("within"), f" needs a number, 0 or more, for {column_name!r}, not {limit!r}.")
        )
    return float(limit)


def _find_filterable_column(schema: Schema, column_name: Any, parameter_name: str) -> int:
    """Return `find_feature_index` of `column_name`, raising NearkinError if the feature is a vector."""
    column_index = find_feature_index(schema, column_name, parameter_name)
    if schema.columns[column_index].is_vector:
        raise NearkinError(
            Message(parameter_name, f" names {column_name!r}, but a condition cannot be set on a vector.")
        )
    return column_index


def find_feature_index(schema: Schema, column_name: Any, parameter_name: str) -> int:
    """Return the index in `schema.columns` of the feature `column_name`, an input column's name or index.

    If it is not a feature, raise a NearkinError that cites the parameter `parameter_name`.
    """
    feature_names = [column.name for column in schema.columns]
    input_table = to_table({name: [] for name in schema.input_names})
    is_index = isinstance(column_name, int | np.integer) and -len(schema.input_names) <= column_name < len(
        schema.input_names
    )
    if input_table.find_column_index(column_name) is None and not is_index:
        raise NearkinError(
            Message(
                parameter_name,
                f" names {column_name!r}, which is not a feature. {suggest_name(column_name, feature_names)}",
            )
        )
    column_name = schema.input_names[input_table.get_column_index(column_name)]
    if column_name not in feature_names:
        problem = (
            f" names {column_name!r}, which is not a feature ({schema.excluded_columns.get(column_name, 'left out')})"
        )
        raise NearkinError(
            Message(parameter_name, problem, ", so the model does not hold it. Fit with it as a feature.")
        )
    return feature_names.index(column_name)


def _resolve_location_span(schema: Schema, column_name: Any) -> range | None:
    """Return the location's column indices if `column_name` is "location" and no feature has that name; else None."""
    names = {column.name.casefold() for column in schema.columns}
    if str(column_name).casefold() != LOCATION_NAME or LOCATION_NAME in names:
        return None
    return _find_location_span(schema)


def _find_location_span(schema: Schema) -> range | None:
    """Return the column indices of the first (latitude, longitude) pair, or None if there is none."""
    return next((span for span in schema.spans if schema.columns[span.start].is_latitude), None)


def _build_window_condition(schema: Schema, column_name: Any, limit: float) -> WindowCondition:
    """Return the condition for `within={column_name: limit}`.

    "location" means the latitude and longitude pair, unless a linear feature has that name. Raise NearkinError for a
    single coordinate or an unordered column.
    """
    parameter_name = format_option("within")
    linear_names = {column.name.casefold() for column in schema.columns if column.is_linear}
    if str(column_name).casefold() == LOCATION_NAME and LOCATION_NAME not in linear_names:
        if location_span := _find_location_span(schema):
            return WindowCondition(location_span.start, limit)
        advice = "Name its latitude and longitude with ", format_option("location"), " at fit."
        raise NearkinError(Message(parameter_name, " names 'location', but the model has no location. ", *advice))
    column_index = _find_filterable_column(schema, column_name, parameter_name)
    column = schema.columns[column_index]
    if column.is_latitude or column.is_longitude:
        problem = f" names {column.name!r}, which is a coordinate. Name 'location' instead, with a distance in km."
        raise NearkinError(Message(parameter_name, problem))
    if column.is_unordered:
        problem = f" names {column.name!r}, whose values are no distance apart. Use "
        raise NearkinError(Message(parameter_name, problem, format_option("same"), " or ", VALUES_OPTION, " for it."))
    return WindowCondition(column_index, limit)


def _encode_values(
    column: Column, values: list[Any], missing_markers: tuple[str, ...]
) -> tuple[FloatArray, dict[int, str]]:
    """Return `values` encoded as in `column`, and the labels unseen at fit by their index in `values`."""
    raw_column = to_table({column.name: values}).with_missing_values(missing_markers).get_column(column.name)
    return column.encode(raw_column)[1], column.find_unseen_labels(raw_column)


def _build_value_condition(schema: Schema, column_name: Any, values: list[Any]) -> ValueCondition:
    """Return the condition for `values={column_name: values}`. An unseen label warns, and matches no row."""
    column_index = _find_filterable_column(schema, column_name, VALUES_OPTION)
    column = schema.columns[column_index]
    values_text = (
        " or ".join(format_value(None if value == "" else value) for value in values[:MAX_DISPLAYED_VALUES])
        or "nothing"
    )
    values_text += " or ..." * (len(values) > MAX_DISPLAYED_VALUES)
    if not values:
        return ValueCondition(column_index, (), values_text)
    try:
        encoded_values, unseen_labels = call_fork_safe(_encode_values, column, values, schema.missing_markers)
    except NearkinError as error:
        problem = f" gives {values_text} for {column.name!r}, but each value must be {column.value_description}."
        raise NearkinError(Message(VALUES_OPTION, problem)) from error
    is_unseen = (encoded_values >= len(column.levels)) & column.has_levels
    is_unseen[list(unseen_labels)] = True
    if is_unseen.any():
        label = values[is_unseen.argmax()]
        warn_notes([f"No stored row has {column.name} = {label!r}. {suggest_name(label, column.levels)}"])
    allowed_values = (None if math.isnan(value) else value for value in encoded_values[~is_unseen].tolist())
    return ValueCondition(column_index, tuple(allowed_values), values_text)
