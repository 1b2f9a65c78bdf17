"""Conversion of raw columns to the typed Polars series that `read_table` returns."""

from dataclasses import replace
from itertools import product
from typing import TYPE_CHECKING, cast

import numpy as np
import polars as pl

from nearkin._schema import types as column_types
from nearkin._schema.column import FittedColumn
from nearkin._table.parsing.date_formats import detect_numeric_date_format
from nearkin._table.parsing.labels import NONE_LABELS, find_levels, get_missing_tokens
from nearkin._table.parsing.numbers import NumberParser
from nearkin._table.parsing.standard_forms import parse_standard_format
from nearkin._table.table import RawColumn, normalize_text
from nearkin._table.value_formatting import is_mixed
from nearkin._table.values import MAX_SHORT_COLUMN_ROWS, to_epoch_days

if TYPE_CHECKING:
    from nearkin._io.file_table import FileTable


def to_typed_series(raw_column: RawColumn, categorical: bool) -> pl.Series:
    """Return the column as an unnamed series of its inferred type, with null for missing values.

    `categorical` forces a categorical series, even if the values look like numbers. Fast paths for typed, boolean, ISO
    date, integer and label columns come before general type inference.
    """
    original = (
        cast("FileTable", raw_column.table)
        .values.to_series(raw_column.table.get_column_index(raw_column.name))
        .alias("")
    )
    if categorical:
        column, values = column_types.fit_category(raw_column)
        return column.to_series(values).cast(pl.Categorical)
    if raw_column.date_format or (original.dtype.is_integer() and _is_possible_date_column(original)):
        return _infer_series(raw_column)
    if original.dtype != pl.String and not is_mixed(original):
        return _mask_missing_values(raw_column, original) if raw_column.missing_values else original
    is_long_text = original.dtype == pl.String and len(original) > MAX_SHORT_COLUMN_ROWS
    if is_long_text and not raw_column.missing_values and (parsed := parse_standard_format(original)) is not None:
        return parsed
    # Parse integers directly, because large ones would lose digits as floats.
    integers = None if is_mixed(original) else raw_column.get_parser(NumberParser).integers
    if integers is not None and integers.count() and not raw_column.get_parser(NumberParser).has_zero_padded_codes():
        if _is_possible_date_column(integers) or (integers.has_nulls() and _has_none_label(raw_column, integers)):
            return _infer_series(raw_column)
        return _mask_missing_values(raw_column, integers) if raw_column.missing_values else integers
    if column_types.is_nearly_unique(raw_column):
        return _clean_unique_labels(raw_column)
    if (
        original.dtype == pl.String
        and column_types.is_clearly_categorical(raw_column)
        and _has_canonical_labels(raw_column)
    ):
        return original
    return _infer_series(raw_column)


def _infer_series(raw_column: RawColumn) -> pl.Series:
    """Return the column as a series, using general type inference."""
    column, values = column_types.infer_column(raw_column)
    return column.to_series(values)


def _is_possible_date_column(integers: pl.Series) -> bool:
    """Return whether the median of the first 100 values is a date such as 20240315. Others may be sentinels."""
    if (integers.max() or 0) < 10**7:  # type: ignore[operator]
        return False
    head_values = integers.head(100).drop_nulls().sort()
    return bool(
        len(head_values)
        and detect_numeric_date_format(np.array([head_values[len(head_values) // 2]], float), is_time=False)
    )


def _has_none_label(raw_column: RawColumn, integers: pl.Series) -> bool:
    """Return whether a cell that is null in `integers` holds one of `NONE_LABELS`, and so may be a category."""
    if integers.null_count() == raw_column.values.null_count():
        return False
    return not NONE_LABELS.isdisjoint(
        map(normalize_text, raw_column.values.filter(integers.is_null()).drop_nulls().unique())
    )


def sample_numeric_columns(frame: pl.DataFrame) -> list[FittedColumn]:
    """Return `(column, values)` for each numeric or date column, for the detection of sentinel values.

    `values` are at most 10,000 evenly spaced rows as floats, with dates in days since 1970.
    """
    step = 1 + frame.height // 10_000
    return [
        (column_types.Number(series.name), series.alias("").gather_every(step).cast(pl.Float64).to_numpy())
        if series.dtype.is_numeric()
        else (column_types.Date(series.name), to_epoch_days(series.alias("").gather_every(step).to_numpy()))
        for series in frame
        if series.dtype.is_numeric() or series.dtype in (pl.Date, pl.Datetime)
    ]


def _clean_unique_labels(raw_column: RawColumn) -> pl.Series:
    """Return a nearly unique text column with whitespace stripped and missing-value tokens replaced by null."""
    text, missing_tokens = raw_column.values.str.strip_chars(), get_missing_tokens(raw_column, among_values=False)
    if raw_column.missing_values:
        is_missing = text.str.to_lowercase().is_in(list(missing_tokens))
    else:  # The default tokens are short, so enumerating their case variants is faster than lowercasing every cell.
        case_variants = {
            "".join(characters)
            for token in missing_tokens
            for characters in product(*zip(token, token.upper(), strict=True))
        }
        is_missing = text.is_in(list(case_variants))
    return text.set(is_missing, None) if is_missing.any() else text


def _has_canonical_labels(raw_column: RawColumn) -> bool:
    """Return whether label normalization would change no value and add no note.

    Only the unique values are examined, which avoids factorizing every row.
    """
    texts = raw_column.values.unique().drop_nulls()
    scratch_table = replace(raw_column.table, notes=[])
    return (
        set(find_levels(replace(raw_column, table=scratch_table, values_override=texts))) == set(texts)
        and not scratch_table.notes
    )


def _mask_missing_values(raw_column: RawColumn, series: pl.Series) -> pl.Series:
    """Return `series` with null in each row where `raw_column` is missing, user-defined missing values included."""
    if series.dtype.is_nested() or series.dtype == pl.Binary:
        return series
    is_missing = pl.Series(column_types.infer_column(raw_column)[1]).is_nan()
    return pl.select(pl.when(~is_missing).then(series)).to_series().alias("")
