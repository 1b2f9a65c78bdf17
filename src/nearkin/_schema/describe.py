"""JSON-serializable summaries of encoded columns, and notes on suspected missing-value sentinels."""

from typing import Any

import numpy as np

from nearkin._errors import AdvicePart, Message, format_option
from nearkin._schema.column import Column
from nearkin._table.advice import IN_READ_TABLE
from nearkin._table.values import format_cell

_SAMPLE_SIZE = 10_000


def describe_column(column: Column, feature_values: np.ndarray) -> dict[str, Any]:
    """Return the column's name, type and missing count, with its range or most frequent levels."""
    known_values = feature_values[~np.isnan(feature_values)]
    summary = {"name": column.name, "kind": str(column.type_name), "missing": len(feature_values) - len(known_values)}
    return summary | column.describe_values(known_values)


def describe_sentinels(columns: list[tuple[Column, np.ndarray]]) -> list[str]:
    """Return a note for each suspected missing-value sentinel, such as -200 or 9999-12-31.

    `columns` pairs each column with its encoded values. Only continuous columns are checked.
    """
    names_by_sentinel: dict[str, list[str]] = {}
    for column, feature_values in columns:
        for value in column.decode(np.array(_find_sentinels(column, feature_values))) if column.is_continuous else ():
            names_by_sentinel.setdefault(format_cell(value), []).append(column.name)
    return [_format_sentinel_note(value, names) for value, names in names_by_sentinel.items()]


def _format_sentinel_note(value: str, column_names: list[str]) -> str:
    """Build a note that names the suspected sentinel `value` and its columns, and suggests the `missing` option."""
    listed_names = ", ".join(map(repr, column_names[:3])) + (
        f" and {len(column_names) - 3} more columns" if len(column_names) > 3 else ""
    )
    finding = f"{value} is much repeated and far from the other values in {listed_names}."
    advice = AdvicePart(" If it stands for a missing value, give ", format_option("missing", value), IN_READ_TABLE, ".")
    return Message(finding, advice, column=column_names[0])


def _find_sentinels(column: Column, feature_values: np.ndarray) -> list[float]:
    """Return the minimum and/or maximum of a sample of `feature_values`, if frequent and far from the other values."""
    sample = feature_values[:: 1 + len(feature_values) // _SAMPLE_SIZE]
    extremes = (extreme.reduce(sample, initial=np.nan) for extreme in (np.fmin, np.fmax))
    # Avoids the sort for most columns.
    if all(np.count_nonzero(sample == end) < 3 for end in extremes):
        return []
    values, counts = np.unique(sample[~np.isnan(sample)], return_counts=True)
    if len(values) < 6:
        return []
    # The scale excludes both extremes, since either may be a sentinel. Values are halved to avoid overflow.
    inner_halves, cumulative_fractions = values[1:-1] / 2, np.cumsum(counts[1:-1]) / counts[1:-1].sum()
    low, high = inner_halves[np.searchsorted(cumulative_fractions, [0.05, 0.95])]
    return [
        float(values[end])
        for end in (0, -1)
        if counts[end] >= max(3, 0.005 * len(sample))
        and abs(values[end] / 2 - inner_halves[end]) / column.get_sentinel_threshold(values[end]) > high - low > 0
    ]
