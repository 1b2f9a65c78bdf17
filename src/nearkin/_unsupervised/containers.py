"""Reading and replacing cells in a user's table (data frame, array, dict or records), preserving its container type."""

from collections.abc import Mapping, Sized
from typing import Any

import narwhals as nw
import numpy as np
import polars as pl

from nearkin._serialization import IntArray
from nearkin._table.frames import to_array

CellUpdates = dict[int, dict[int, Any]]  # column index -> row index -> new value


def collect_lazy_frame(X: Any) -> Any:
    """Return `X` collected if it is a lazy frame, and otherwise unchanged."""
    frame = nw.from_native(X, pass_through=True)
    return frame.collect().to_native() if isinstance(frame, nw.LazyFrame) else X


def get_cells(X: Any, column_index: int, row_indices: IntArray) -> list[Any]:
    """Return the unparsed cells of `X` in column `column_index` at `row_indices`, as a list."""
    if nw.dependencies.is_pandas_dataframe(X):
        return X.iloc[row_indices, column_index].tolist()
    if isinstance(frame := nw.from_native(X, eager_only=True, pass_through=True), nw.DataFrame):
        return frame[:, column_index][row_indices].to_list()
    if isinstance(X, Mapping):
        return _to_object_array(X, column_index)[row_indices].tolist()
    if _is_records(X):
        key = _get_record_keys(X)[column_index]
        return [X[row_index].get(key) for row_index in row_indices]
    array = to_array(X, "X")
    return list((array[array.dtype.names[column_index]] if array.dtype.names else array[:, column_index])[row_indices])


def replace_cells(X: Any, updates: CellUpdates) -> Any:
    """Return a copy of `X` of the same type with `updates` applied.

    Nested lists become an array, as in scikit-learn.
    """
    if nw.dependencies.is_pandas_dataframe(X):
        copy = X.copy()
        for column_index, values_by_row in updates.items():
            copy.isetitem(column_index, _update_pandas_column(X.iloc[:, column_index], values_by_row))
        return copy
    if isinstance(X, pl.DataFrame):
        return pl.DataFrame(
            {
                series.name: _update_polars_column(series, updates.get(column_index))
                for column_index, series in enumerate(X)
            }
        )
    if (arrow := nw.dependencies.get_pyarrow()) and isinstance(X, arrow.Table | arrow.RecordBatch):
        for column_index, values_by_row in updates.items():
            X = X.set_column(
                column_index, *_update_arrow_column(arrow, X.field(column_index), X.column(column_index), values_by_row)
            )
        return X
    if isinstance(X, Mapping):
        columns = dict(X)
        for column_index, values_by_row in updates.items():
            key, column = list(X)[column_index], _to_object_array(X, column_index)
            column[list(values_by_row)] = list(values_by_row.values())
            columns[key] = column.tolist() if np.ndim(X[key]) or len(column) > 1 else column[0]
        return columns
    if _is_records(X):
        records, keys = [dict(row) for row in X], _get_record_keys(X)
        for column_index, values_by_row in updates.items():
            for row, value in values_by_row.items():
                records[row][keys[column_index]] = value
        return records
    return _replace_array_cells(X, updates)


def select_columns(X: Any, column_indices: list[int]) -> Any:
    """Return the columns of `X` at `column_indices`, in that order and container type. `X` must have named columns."""
    if isinstance(frame := nw.from_native(X, eager_only=True, pass_through=True), nw.DataFrame):
        return frame[:, column_indices].to_native()
    if isinstance(X, Mapping):
        return dict(map(list(X.items()).__getitem__, column_indices))
    if _is_records(X):
        keys = list(map(_get_record_keys(X).__getitem__, column_indices))
        return [{key: row.get(key) for key in keys} for row in X]
    return X[[X.dtype.names[column_index] for column_index in column_indices]]


def _is_records(X: Any) -> bool:
    """Return whether `X` is a non-empty list of mappings, one per row."""
    return isinstance(X, list) and bool(X) and isinstance(X[0], Mapping)


def _get_record_keys(records: list[Mapping[Any, Any]]) -> list[Any]:
    """Return the distinct keys of `records` in order of first appearance."""
    return list(dict.fromkeys(key for row in records for key in row))


def _to_object_array(columns: Mapping[Any, Any], column_index: int) -> np.ndarray:
    """Copy one column of a dict of columns into an object array. A scalar is broadcast to the longest column."""
    row_count = max(
        len(column) if isinstance(column, Sized) and not isinstance(column, str) else 1 for column in columns.values()
    )
    return np.broadcast_to(np.asarray(list(columns.values())[column_index], dtype=object), row_count).copy()


def _replace_array_cells(X: Any, updates: CellUpdates) -> np.ndarray:
    """Return a copy of the array-like `X` as an array with `updates` applied, rounded for integer columns."""
    array = X.copy() if isinstance(X, np.ma.MaskedArray) else np.array(to_array(X, "X"))
    # A fixed-width string dtype could truncate a new value.
    if array.dtype.kind in "US":
        array = array.astype(object)
    for column_index, values_by_row in updates.items():
        column = array[array.dtype.names[column_index]] if array.dtype.names else array[:, column_index]
        column[list(values_by_row)] = (
            _round_values(values_by_row) if column.dtype.kind in "iu" else list(values_by_row.values())
        )
    is_numeric_list = isinstance(X, list | tuple) and all(
        isinstance(cell, int | float) for cell in array.ravel().tolist()
    )
    return array.astype(np.float64) if is_numeric_list else array


def _round_values(values_by_row: dict[int, Any]) -> list[Any]:
    """Return the values of `values_by_row`, with floats rounded to integers."""
    return [round(value) if isinstance(value, float) else value for value in values_by_row.values()]


def _update_pandas_column(series: Any, values_by_row: dict[int, Any]) -> Any:
    """Return a copy of `series` with `values_by_row` set by position, in the same dtype or else as objects."""
    values = _round_values(values_by_row) if series.dtype.kind in "iu" else list(values_by_row.values())
    if series.dtype.name == "category":
        series = series.cat.add_categories(
            [value for value in dict.fromkeys(values) if value not in series.cat.categories]
        )
    # For example, an all-missing column has a float dtype but gets labels.
    try:
        column = series.copy()
        column.iloc[list(values_by_row)] = nw.dependencies.get_pandas().array(values, dtype=series.dtype)
    except (TypeError, ValueError):
        column = series.astype(object)
        column.iloc[list(values_by_row)] = values
    return column


def _update_polars_column(series: pl.Series, values_by_row: dict[int, Any] | None) -> pl.Series:
    """Return a copy of `series` with `values_by_row` set. The dtype changes only if an all-null series needs it."""
    if not values_by_row:
        return series
    values = pl.Series(
        _round_values(values_by_row) if series.dtype.is_integer() else list(values_by_row.values()), strict=False
    )
    if series.null_count() == len(series) and values.cast(series.dtype, strict=False).has_nulls():
        series = pl.Series([None] * len(series), dtype=values.dtype)
    gather_indices = np.arange(len(series))
    gather_indices[list(values_by_row)] = len(series) + np.arange(len(values_by_row))
    return pl.concat([series.alias(""), values.cast(series.dtype, strict=False)]).gather(gather_indices)


def _update_arrow_column(arrow: Any, field: Any, column: Any, values_by_row: dict[int, Any]) -> tuple[Any, Any]:
    """Return `(field, column)` for `set_column`, with `values_by_row` set.

    `arrow` is the pyarrow module. The type is preserved, except that a null-typed column takes the type of the new
    values.
    """
    updated = _update_polars_column(pl.Series(column), values_by_row).to_arrow()
    return (field.name, updated) if arrow.types.is_null(field.type) else (field, updated.cast(field.type))
