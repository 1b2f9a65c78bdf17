"""The column types, and inference of a column's type. No rule depends on the order of the rows.

To add a type, write its class and list it in `COLUMN_TYPES`. If it is detected without an option, also list it in
`INFERRED_TYPES`.
"""

import re
from dataclasses import replace
from typing import Any

import numpy as np

from nearkin._errors import AdvicePart, format_option
from nearkin._schema.column import AxisColumn, Column, FittedColumn
from nearkin._schema.types.boolean import Boolean
from nearkin._schema.types.category import Category, Ordered
from nearkin._schema.types.cyclic import Cyclic
from nearkin._schema.types.date import Date
from nearkin._schema.types.duration import Duration
from nearkin._schema.types.location import Latitude, Longitude
from nearkin._schema.types.number import Number
from nearkin._schema.types.text import Text
from nearkin._schema.types.vector import VectorColumn
from nearkin._table.advice import IN_READ_TABLE, INVALID_CELL_ADVICE
from nearkin._table.parsing.date_formats import detect_numeric_date_format
from nearkin._table.parsing.labels import NONE_LABELS, compute_present_mask, get_missing_tokens
from nearkin._table.table import SAMPLE_SIZE, RawColumn, normalize_text
from nearkin._table.values import CellType, FactorizedValues, MixedValues, TypedValues, is_integer_valued

# Keyed by the type's name in model files.
COLUMN_TYPES: dict[str, type[Column]] = {
    "number": Number,
    "duration": Duration,
    "category": Category,
    "ordered": Ordered,
    "boolean": Boolean,
    "date": Date,
    "cyclic": Cyclic,
    "latitude": Latitude,
    "longitude": Longitude,
    "text": Text,
    "vector": VectorColumn,
    "axis": AxisColumn,
}
# A column gets the first of these types that parses every cell. The fallback is a category.
INFERRED_TYPES: tuple[type[Column], ...] = (Number, Date, Cyclic, Duration, Boolean)

_FORMAT_1_KEYS = {"unit", "decimal", "size", "date_order"}  # Format 1 wrote these keys for every column type.
_DIGIT_PATTERN = re.compile(r"\d")
_MAX_LABELS = 12  # With at most this many distinct values, a label-like column is a category.


def infer_column(raw_column: RawColumn, is_time: bool = False) -> FittedColumn:
    """Infer the type of `raw_column`, and return the fitted column and its encoded values.

    `is_time` marks the time column, in which numbers such as 202403 are also read as dates.
    """
    if raw_column.date_format:
        return Date(raw_column.name).fit(raw_column)
    if raw_column.is_declared_categorical or (column_type := _find_column_type(raw_column)) is None:
        return fit_category(raw_column)
    column, values = column_type(raw_column.name).fit(raw_column)
    if type(column) is not Number or column.symbol:
        return column, values
    if date_format := detect_numeric_date_format(values, is_time):
        date_column = Date(raw_column.name, date_format=date_format)
        return date_column.fit(replace(raw_column, values_override=TypedValues(CellType.NUMBER, values)))
    if raw_column.is_text and (is_label := _find_labels_among_codes(raw_column, values)).any():
        advice = AdvicePart(" If it is a missing value, name it with ", format_option("missing"), IN_READ_TABLE, ".")
        raw_column.table.notes.append(
            raw_column.build_message(is_label, "is a label, so the column is read as categories.", advice)
        )
        return fit_category(raw_column)
    return column, values


def _find_column_type(raw_column: RawColumn) -> type[Column] | None:
    """Return the first of INFERRED_TYPES that parses every cell, or None for a category.

    If none parses every cell, the type with the fewest invalid cells is returned, subject to `_should_accept_type`.
    """
    if not raw_column.is_text:
        return next(
            column_type for column_type in INFERRED_TYPES if raw_column.cell_type in column_type.native_cell_types
        )
    invalid_masks = {}
    for column_type in INFERRED_TYPES if _has_digits(raw_column.sample) else (Boolean,):
        if raw_column.sample is not raw_column and _is_ruled_out(column_type, raw_column.sample):
            continue
        if not (is_invalid := column_type.find_invalid_cells(raw_column)).any():
            return column_type
        invalid_masks[column_type] = is_invalid
    best_type = min(invalid_masks, key=lambda column_type: np.count_nonzero(invalid_masks[column_type]), default=None)
    return best_type if best_type and _should_accept_type(raw_column, best_type, invalid_masks[best_type]) else None


def _find_labels_among_codes(raw_column: RawColumn, values: np.ndarray) -> np.ndarray:
    """Return a mask of the rows in which "none" is a category label among a few repeated integer codes.

    `values` is the column parsed as numbers. If there is no such row, the mask may have length 1.
    """
    if (
        not np.isnan(values).any()
        or len(raw_column.sample.factorized[0]) > _MAX_LABELS
        or not is_integer_valued(values)
    ):
        return np.zeros(1, dtype=bool)
    texts, codes = raw_column.factorized
    none_labels = NONE_LABELS.difference(map(normalize_text, raw_column.missing_values))
    is_repeated = 1 < len(texts) <= min(_MAX_LABELS, len(codes) / 2)
    return np.array([is_repeated and normalize_text(text) in none_labels for text in texts])[codes]


def fit_category(raw_column: RawColumn) -> FittedColumn:
    """Fit `raw_column` as `Ordered` if its dtype declares an order, and otherwise as `Category`."""
    is_ordered = isinstance(raw_column.source, FactorizedValues) and raw_column.source.is_ordered
    return (Ordered if is_ordered else Category)(raw_column.name).fit(raw_column)


def is_nearly_unique(raw_column: RawColumn) -> bool:
    """Return whether a long text column holds labels that nearly all differ, such as names or codes.

    Uses a sample and an approximate distinct count, to avoid factorizing the column. False for short columns.
    """
    if (
        not raw_column.is_text
        or raw_column.is_declared_categorical
        or raw_column.date_format
        or len(raw_column.source) < 10 * SAMPLE_SIZE
    ):
        return False
    return (
        raw_column.sample.values.n_unique() >= 0.9 * SAMPLE_SIZE
        and is_clearly_categorical(raw_column)
        and raw_column.values.approx_n_unique() > 0.95 * len(raw_column.values)
    )


def is_clearly_categorical(raw_column: RawColumn) -> bool:
    """Return whether a sample of a long text column rules out all INFERRED_TYPES. False for short columns."""
    return raw_column.sample is not raw_column and all(
        _is_ruled_out(column_type, raw_column.sample) for column_type in INFERRED_TYPES
    )


def serialize_column(column: Column) -> dict[str, Any]:
    """Return the column's model file state, with its type name under "kind"."""
    name = next(name for name, column_type in COLUMN_TYPES.items() if column_type is type(column))
    return column.to_state() | {"kind": name}


def deserialize_column(state: Any) -> Column:
    """Build a column from the output of `serialize_column`. Invalid state raises KeyError, TypeError or ValueError."""
    column = COLUMN_TYPES[state["kind"]].from_state(state)
    if unknown_keys := state.keys() - {"kind", *_FORMAT_1_KEYS, *column.to_state()}:
        raise ValueError(f"unknown keys {unknown_keys}")
    if not (isinstance(column.name, str) and column.is_valid()):
        raise ValueError(f"column {column.name!r} has invalid fields")
    return column


def _has_digits(raw_column: RawColumn) -> bool:
    """Return whether enough text cells contain a digit to justify running the number, date and time parsers.

    This is a fast heuristic: either the first cell or a third of the non-missing cells must have one.
    """
    if not isinstance(raw_column.source, FactorizedValues | MixedValues) and (
        not len(raw_column.values) or _DIGIT_PATTERN.search(raw_column.values[0] or "0")
    ):
        return True  # Avoids factorizing, which is slow if the values are all distinct.
    missing_tokens = get_missing_tokens(raw_column)
    votes = [
        2 if _DIGIT_PATTERN.search(text) else -(normalize_text(text) not in missing_tokens)
        for text in raw_column.factorized[0]
    ]
    return bool(raw_column.value_counts @ votes >= 0)


def _sample_filled_cells(sample: RawColumn) -> RawColumn:
    """Return at most 100 evenly spaced non-null cells of `sample`, which suffice to rule out a column type."""
    texts = sample.values.drop_nulls()
    return replace(sample, values_override=texts.gather_every(1 + len(texts) // 100))


def _is_ruled_out(column_type: type[Column], sample: RawColumn) -> bool:
    """Return whether more than 20 cells, and over 90% of those checked in `sample`, are invalid for `column_type`."""
    sample = sample.get_parser(_sample_filled_cells)
    invalid_count = np.count_nonzero(column_type.find_invalid_cells(sample))
    return bool(invalid_count > 20 and invalid_count > 0.9 * np.count_nonzero(compute_present_mask(sample)))


def _should_accept_type(raw_column: RawColumn, column_type: type[Column], is_invalid_cell: np.ndarray) -> bool:
    """Return whether to use `column_type` although the cells in `is_invalid_cell` do not parse.

    False means that the column is a category; a note is added if most cells do parse. If the type is accepted, the
    invalid cells raise NearkinError unless the table has invalid="missing".
    """
    if (
        is_invalid_cell.all()
        or (is_valid_cell := compute_present_mask(raw_column) & ~is_invalid_cell).sum() <= is_invalid_cell.sum()
    ):
        return False
    codes, is_lenient = raw_column.factorized[1], raw_column.table.parse_options.invalid == "missing"
    distinct_valid_count = len(np.unique(codes[is_valid_cell]))
    distinct_invalid_count = len(np.unique(codes[is_invalid_cell]))
    # Invalid cells are typos if they are rare, or have few distinct values among many valid ones. Otherwise the column
    # holds codes, such as 1, 2, 3, 4+ or 12, 14, A, B.
    are_typos = (
        is_invalid_cell.sum() <= max(2, 0.05 * is_valid_cell.sum())
        or distinct_valid_count > 10 * distinct_invalid_count
    )
    should_reject_cells = is_lenient if distinct_valid_count > _MAX_LABELS and not are_typos else are_typos
    if not should_reject_cells or (
        distinct_valid_count <= _MAX_LABELS and column_type.may_be_category_notation(raw_column)
    ):
        advice = AdvicePart(" If such cells are invalid values, give ", format_option("invalid", "missing"), ".")
        outcome = f"is not {column_type.value_description}, so the column is read as categories."
        raw_column.table.notes.append(
            raw_column.build_message(is_invalid_cell, outcome, advice if distinct_valid_count > _MAX_LABELS else "")
        )
        return False
    if not is_lenient:
        advice = AdvicePart(
            INVALID_CELL_ADVICE, " If the column holds labels, give ", format_option("categorical"), "."
        )
        raise raw_column.build_error(
            is_invalid_cell, f"is not {column_type.value_description}, unlike most of the column.", advice
        )
    return True
