"""Parsing and validation of the user's options for the adjustment grid."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, Self

import numpy as np

from nearkin._core.settings import LearnedSettings
from nearkin._errors import Message, NearkinError, build_variant_message, format_option, suggest_name
from nearkin._methods.comparables.predictor import MAX_COMPARABLES
from nearkin._schema.feature_groups import get_feature_group_name
from nearkin._schema.schema import Schema
from nearkin._serialization import FloatArray

DEFAULT_COMPARABLES = 5
RATES_OPTION = build_variant_message(python_text="rates=", cli_text="--rate")


@dataclass(frozen=True)
class AdjustmentGridOptions:
    """The validated comparables options. Columns are indices; a feature group is represented by its first column."""

    k: int  # the number of comparables
    columns: list[int] | None  # the only columns to adjust for; None selects them automatically
    directions: dict[int, int]  # by column: +1 for increasing, -1 for decreasing
    rates: dict[int, float]  # by column: the fixed adjustment per unit, in the target's units

    @classmethod
    def from_settings(cls, settings: LearnedSettings, schema: Schema, class_count: int) -> Self:
        """Resolve the column names in `settings`. Raise `NearkinError` for invalid or contradictory options."""
        k = DEFAULT_COMPARABLES if settings.comparables is None else settings.comparables
        if isinstance(k, bool) or not isinstance(k, Integral) or not 1 <= k <= MAX_COMPARABLES:
            problem = f" must be a whole number from 1 to {MAX_COMPARABLES}, not {k!r}."
            raise NearkinError(Message(format_option("comparables"), problem))
        columns: list[int] | None = None if settings.adjusts_targets else []
        if settings.has_adjust_columns:
            columns = _resolve_column_indices(settings.adjust, schema, format_option("adjust"))
        options = cls(
            int(k),
            columns,
            _parse_directions(settings, schema, class_count),
            _parse_rates(settings.rates, schema, class_count),
        )
        for column_index, direction in options.directions.items():
            name = schema.columns[column_index].name
            option_name = format_option("increasing" if direction > 0 else "decreasing")
            if direction * options.rates.get(column_index, 0) < 0:
                raise NearkinError(Message(option_name, " and ", RATES_OPTION, f" give {name!r} opposite directions."))
            if columns is not None and column_index not in [*columns, *options.rates]:
                problem = f" names {name!r}, which is not among the columns to adjust for. Add it to "
                raise NearkinError(Message(option_name, problem, format_option("adjust"), "."))
        return options

    def get_column_rates(self, schema: Schema) -> FloatArray:
        """Return each column's fixed rate, or 0 where it has none, of shape `(n_columns,)`."""
        return np.array([self.rates.get(column_index, 0.0) for column_index in range(len(schema.columns))])


def _parse_directions(settings: LearnedSettings, schema: Schema, class_count: int) -> dict[int, int]:
    """Return `{column index: +1 or -1}` from `settings.increasing` and `settings.decreasing`, after validation."""
    directions: dict[int, int] = {}
    for name, direction in (("increasing", 1), ("decreasing", -1)):
        for column_index in _resolve_column_indices(getattr(settings, name), schema, format_option(name)):
            column = schema.columns[column_index]
            if class_count > 2:
                raise NearkinError(
                    Message(format_option(name), f" needs a number or two classes to predict, not {class_count}.")
                )
            if not column.is_linear or column.span_length != 1:
                raise NearkinError(Message(format_option(name), f" names {column.name!r}, whose values have no order."))
            if directions.setdefault(column_index, direction) != direction:
                raise NearkinError(f"{column.name!r} cannot be both increasing and decreasing.")
    return directions


def _parse_rates(raw_rates: object, schema: Schema, class_count: int) -> dict[int, float]:
    """Validate the user's `{column: rate}` mapping, or None, and return it keyed by column index."""
    if raw_rates is None:
        return {}
    if class_count:
        raise NearkinError(
            Message(RATES_OPTION, " is in the target's units, so it needs a number to predict, not classes.")
        )
    if not isinstance(raw_rates, Mapping):
        raise NearkinError(f"rates must be a dict such as {{'sqft': 60}}, not {raw_rates!r}.")
    rates = {}
    for name, rate in raw_rates.items():
        column_index = _resolve_column_index(name, schema, RATES_OPTION)
        if not schema.columns[column_index].is_linear or schema.columns[column_index].span_length != 1:
            raise NearkinError(Message(RATES_OPTION, f" names {name!r}, which has no units to count."))
        if isinstance(rate, bool) or not isinstance(rate, Real) or not abs(float(rate)) < 1e100:
            raise NearkinError(f"The rate of {name!r} must be a finite number, not {rate!r}.")
        rates[column_index] = float(rate)
    return rates


def _resolve_column_indices(names: Any, schema: Schema, option_name: str) -> list[int]:
    """Return the sorted distinct column indices for `names`: None, one name or index, or an iterable of them."""
    if names is None:
        return []
    name_list = names if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    return sorted({_resolve_column_index(name, schema, option_name) for name in name_list})


def _resolve_column_index(name: object, schema: Schema, option_name: str) -> int:
    """Return the index of the first schema column of the feature group that `name` refers to.

    `name` is a column name, a feature group name or an index into the input columns. `option_name` is used in the error
    for an unknown or excluded column.
    """
    indices_by_name = {column.name: column_index for column_index, column in enumerate(schema.columns)}
    indices_by_name |= {get_feature_group_name(schema, span.start): span.start for span in schema.spans}
    is_index = isinstance(name, int | np.integer) and not isinstance(name, bool) and str(name) not in schema.input_names
    if is_index and -len(schema.input_names) <= (index := int(str(name))) < len(schema.input_names):
        name = schema.input_names[index]
    if (reason := schema.excluded_columns.get(str(name))) is not None:
        raise NearkinError(Message(option_name, f" names {name!r}, which the model does not use ({reason})."))
    if str(name) not in indices_by_name:
        raise NearkinError(
            Message(option_name, f" names {name!r}, which is not a column. {suggest_name(name, indices_by_name)}")
        )
    return schema.get_span(indices_by_name[str(name)]).start
