"""Conversion of arrays, nested lists, dicts and data frames of any library to `Table`."""

from __future__ import annotations

import os
import sys
from collections import Counter
from collections.abc import Mapping, Sized
from dataclasses import replace
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

from nearkin._errors import NearkinError
from nearkin._table.objects import convert_array, convert_objects
from nearkin._table.table import Table
from nearkin._table.values import (
    MAX_SHORT_COLUMN_ROWS,
    MICROSECONDS_PER_DAY,
    CellType,
    ColumnValues,
    FactorizedValues,
    MixedValues,
    TypedValues,
    VectorValues,
    factorize_values,
    format_cell,
)

if TYPE_CHECKING:
    import polars as pl


def to_table(X: Any) -> Table:
    """Wrap `X`, an array, nested list, list of dicts, dict of columns, frame or series, as a lazy `Table`.

    A `Table` is returned unchanged. Sparse matrices and file names raise `NearkinError`.
    """
    if isinstance(X, Table):
        return X
    if isinstance(X, np.ndarray):
        return _from_array(X)
    if hasattr(type(X), "toarray"):  # Check before `Mapping`, because a DOK matrix is a dict.
        raise NearkinError("X is sparse, and sparse input is not supported. Pass dense data: X.toarray().")
    if isinstance(X, Mapping):
        return _from_dict(X)
    if isinstance(X, list) and X and all(isinstance(row, Mapping) for row in X):
        keys = list(dict.fromkeys(key for row in X for key in row))
        names = _validate_column_names(keys)
        return Table(names, len(X), lambda index: convert_objects([row.get(keys[index]) for row in X], names[index]))
    if isinstance(X, str | os.PathLike):
        raise NearkinError("X must be a table, not the name of a file. Read it with nearkin.read_table(path).")
    if not isinstance(X, list | tuple) and (table := _from_frame(X)):
        return table
    return _from_array(to_array(X, "X"))


def to_array(values: Any, name: str) -> np.ndarray:
    """Return `values` as an array, with dtype object if NumPy would convert a list's items to strings.

    This keeps numbers as numbers beside text. `name` identifies the argument in the error for ragged rows.
    """
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise NearkinError(f"The rows of {name} are not all of one length.") from error
    return np.asarray(values, dtype=object) if array.dtype.kind in "US" and isinstance(values, list | tuple) else array


def to_column_values(column: Any, name: str) -> ColumnValues | VectorValues:
    """Convert a list, array or series of any library to column values. `name` is used in error messages."""
    if isinstance(column, list | tuple | np.ndarray):
        return convert_array(to_array(column, name), name)
    if _is_polars(column, "Series"):
        return _convert_polars_series(column, name)
    # Common pandas dtypes bypass narwhals, which would double the latency of a single row.
    dtype = getattr(column, "dtype", None)
    if isinstance(dtype, np.dtype) and hasattr(column, "to_numpy"):
        return convert_array(column.to_numpy(), name)
    if getattr(dtype, "name", None) == "category":
        return _convert_categorical(column)
    if getattr(dtype, "name", None) == "str" and len(column) <= MAX_SHORT_COLUMN_ROWS:
        return convert_objects(column.tolist(), name)
    import narwhals as nw

    if (pandas := nw.dependencies.get_pandas()) and isinstance(column, pandas.api.extensions.ExtensionArray):
        column = pandas.Series(column)
    series = nw.from_native(column, series_only=True, pass_through=True)
    return (
        _convert_narwhals_series(series, name)
        if isinstance(series, nw.Series)
        else convert_array(to_array(column, name), name)
    )


def unwrap_single_column(frame: Any) -> Any:
    """Return the only series of a single-column frame, and any other input unchanged."""
    import narwhals as nw

    wrapped = nw.from_native(frame, eager_only=True, pass_through=True)
    return wrapped[:, 0].to_native() if isinstance(wrapped, nw.DataFrame) and wrapped.shape[1] == 1 else frame


def from_polars(frame: pl.DataFrame) -> Table:
    """Wrap a Polars frame as a `Table` that converts its columns on demand."""
    names = tuple(frame.columns)
    is_numeric = {dtype.base_type().__name__ for dtype in set(frame.dtypes)} <= {"Float64", "Float32", "Int64", "Int32"}
    return Table(
        names,
        frame.height,
        lambda index: _convert_polars_series(frame.to_series(index), names[index]),
        to_matrix=frame.to_numpy if is_numeric else None,
    )


def _is_polars(value: object, class_name: str) -> bool:
    """Return whether `value` is an instance of `polars.<class_name>`, without importing Polars or narwhals.

    Files are read as Polars frames, so this lets the command line avoid importing narwhals.
    """
    return isinstance(value, getattr(sys.modules.get("polars"), class_name, ()))


def _validate_column_names(labels: Any) -> tuple[str, ...]:
    """Return `labels` as a tuple of strings. Raise `NearkinError` if two are equal."""
    names = tuple(map(str, labels))
    if len(set(names)) < len(names):
        raise NearkinError(f"Two columns are named {Counter(names).most_common(1)[0][0]!r}. Rename one of them.")
    return names


@lru_cache(maxsize=8)
def make_default_names(column_count: int) -> tuple[str, ...]:
    """Return the names "x0", "x1", ... for `column_count` unnamed columns."""
    return tuple(f"x{index}" for index in range(column_count))


def _from_array(array: np.ndarray) -> Table:
    """Wrap a 2-D array or a 1-D structured array as a `Table`. Masked entries of a 2-D array are missing values."""
    if array.dtype.names and array.ndim == 1:
        fields = array.dtype.names
        return Table(fields, len(array), lambda index: convert_array(array[fields[index]], fields[index]))
    if array.ndim != 2:
        raise NearkinError(
            f"X must be a table of rows and columns, but it has {array.ndim} dimension(s). Reshape your data: "
            "X.reshape(-1, 1) if it is one column, X.reshape(1, -1) if it is one row."
        )
    if isinstance(array, np.ma.MaskedArray):
        array = np.where(np.ma.getmaskarray(array), np.nan if array.dtype.kind in "fiub" else None, array.data)  # type: ignore[arg-type]
    array, names = np.asarray(array), make_default_names(array.shape[1])
    return Table(
        names,
        len(array),
        lambda index: convert_array(array[:, index], names[index]),
        has_column_names=False,
        to_matrix=array.view if array.dtype.kind in "fiu" else None,
    )


def _from_dict(columns: Mapping[Any, Any]) -> Table:
    """Wrap a mapping of column name to values as a `Table`.

    A scalar is repeated for every row. If all the values are scalars, the table has one row.
    """
    names, column_data = _validate_column_names(columns), list(columns.values())
    for name, data in zip(names, column_data, strict=True):
        if isinstance(data, Mapping | set):
            raise NearkinError(
                f"Column {name!r} is a {type(data).__name__}. Give one value, or a list of them.", column=name
            )
    lengths = {name: len(data) for name, data in zip(names, column_data, strict=True) if _is_column(data)}
    row_count = max(lengths.values(), default=1)
    if short_names := [name for name, length in lengths.items() if length < row_count]:
        raise NearkinError(
            "The columns of X are not all of one length: "
            f"{short_names[0]!r} has {lengths[short_names[0]]} of {row_count}."
        )

    def fetch_column(index: int) -> ColumnValues | VectorValues:
        name, column = names[index], column_data[index]
        if name not in lengths:
            return convert_objects([column[()] if isinstance(column, np.ndarray) else column] * row_count, name)
        return (
            convert_objects(list(column), name) if isinstance(column, list | tuple) else to_column_values(column, name)
        )

    return Table(names, row_count, fetch_column)


def _is_column(value: object) -> bool:
    """Return whether `value` is a sized collection, rather than a scalar, a string or a 0-D array."""
    return isinstance(value, Sized) and not isinstance(value, str | bytes) and getattr(value, "ndim", 1) > 0


def _from_frame(X: Any) -> Table | None:
    """Wrap a frame or series of any supported library as a `Table`, or return None if `X` is neither.

    A lazy frame is collected.
    """
    if _is_polars(X, "DataFrame"):
        return from_polars(X)
    import narwhals as nw

    if nw.dependencies.is_pandas_dataframe(X):  # Wrapping it in narwhals would take longer than predicting a row.
        labels = X.columns.tolist()
        names = _validate_column_names(labels)
        is_numeric = all(isinstance(dtype, np.dtype) and dtype.kind in "fiu" for dtype in X.dtypes.tolist())
        to_matrix = X.to_numpy if is_numeric else None
        return Table(names, len(X), lambda index: to_column_values(X[labels[index]], names[index]), to_matrix=to_matrix)
    if (arrow := nw.dependencies.get_pyarrow()) and isinstance(X, arrow.Table | arrow.RecordBatch):
        _validate_column_names(X.column_names)
        X = arrow.table(X)
    frame = nw.from_native(X, pass_through=True)
    if isinstance(frame, nw.LazyFrame):
        return to_table(frame.collect().to_native())
    if isinstance(series := nw.from_native(X, series_only=True, pass_through=True), nw.Series):
        is_named = isinstance(series.name, str) and series.name != ""
        names = (series.name,) if is_named else make_default_names(1)
        return Table(names, len(series), lambda _: to_column_values(X, names[0]), has_column_names=is_named)
    if not isinstance(frame, nw.DataFrame):
        return None
    names = _validate_column_names(frame.columns)
    return Table(names, len(frame), lambda index: _convert_narwhals_series(frame[:, index], names[index]))


def _convert_narwhals_series(series: Any, name: str) -> ColumnValues | VectorValues:
    """Convert a narwhals series to column values, using the native series for dtypes that narwhals lacks."""
    import narwhals as nw

    native = series.to_native()
    dtype = series.dtype
    if dtype in (nw.Categorical, nw.Enum):
        return _convert_categorical(native)
    if isinstance(dtype, nw.Datetime) and dtype.time_zone:
        utc_times = series.dt.convert_time_zone("UTC").dt.replace_time_zone(None).to_numpy()
        return TypedValues(CellType.ZONED_DATE, utc_times, dtype.time_zone)
    if str(getattr(native, "dtype", "")).startswith("period"):
        return convert_array(native.dt.to_timestamp().to_numpy(), name)
    if len(series) <= MAX_SHORT_COLUMN_ROWS or dtype in (nw.Unknown, nw.Object) or "pyarrow" not in sys.modules:
        return convert_objects(series.to_list(), name)
    return _convert_polars_series(series.to_polars(), name)


def _convert_categorical(native: Any) -> FactorizedValues:
    """Convert a pandas categorical or an Arrow dictionary array to declared categories."""
    array = getattr(native, "array", native)
    if hasattr(array, "codes"):
        return _build_declared_categories(array.categories.tolist(), array.codes, array.ordered)
    array = (array if array is native else array.__arrow_array__()).combine_chunks()
    codes = array.indices.cast("int64").fill_null(-1).to_numpy()
    return _build_declared_categories(array.dictionary.to_pylist(), codes, array.type.ordered)


def _build_declared_categories(levels: list[Any], codes: np.ndarray, ordered: bool) -> FactorizedValues:
    """Return a declared categorical column for `levels` and per-row `codes`, in which -1 is a missing value."""
    return FactorizedValues(
        [*map(format_cell, levels), ""],
        np.where(codes < 0, len(levels), codes.astype(np.intp)),
        is_declared_categorical=True,
        is_ordered=ordered,
    )


def _convert_polars_vectors(series: pl.Series, name: str) -> ColumnValues | VectorValues:
    """Convert a Polars column of numeric lists to vectors. A null list becomes a row of NaN."""
    import polars as pl

    lists = series.cast(pl.List(pl.Float64))
    lengths = lists.list.len().drop_nulls().unique().to_list()
    if len(lengths) != 1 or not lengths[0]:  # `convert_objects` reports the invalid row.
        return convert_objects(lists.to_list(), name)
    array = np.full((len(lists), lengths[0]), np.nan)
    array[lists.is_not_null().to_numpy()] = lists.drop_nulls().list.to_array(lengths[0]).to_numpy()
    return VectorValues(array)


def _convert_polars_series(series: pl.Series, name: str) -> ColumnValues | VectorValues:
    """Convert a Polars series to column values according to its dtype. `name` is used in error messages."""
    import polars as pl

    series, dtype = series.alias(""), series.dtype  # Polars would treat a name such as ^a$ as a regex.
    if isinstance(dtype, pl.String):
        return series
    if isinstance(dtype, pl.Struct) and series.struct.fields == ["typed", "text"]:  # A mixed-type column.
        parts = [_convert_polars_series(part, name) for part in series.struct.unnest() if part.count()]
        return MixedValues(tuple(parts)) if len(parts) > 1 else (parts or [series.struct["text"].alias("")])[0]  # type: ignore[arg-type]
    if isinstance(dtype, pl.Enum):
        codes = series.to_physical().cast(pl.Int64).fill_null(-1).to_numpy()
        return _build_declared_categories(list(dtype.categories), codes, ordered=True)
    if isinstance(dtype, pl.Categorical):
        return replace(factorize_values(series.cast(pl.String)), is_declared_categorical=True)
    if isinstance(dtype, pl.Time):
        return TypedValues(CellType.TIME, (series.to_physical() // 1000).to_numpy() / (MICROSECONDS_PER_DAY / 24))
    if isinstance(dtype, pl.Datetime) and dtype.time_zone:
        return TypedValues(CellType.ZONED_DATE, series.to_numpy(), dtype.time_zone)
    if isinstance(dtype, pl.Boolean) and series.has_nulls():
        return TypedValues(CellType.BOOLEAN, series.cast(pl.Float64).to_numpy())
    if isinstance(dtype, pl.Decimal):  # Cast through text, to get the same float as parsing a file would.
        return TypedValues(CellType.NUMBER, series.cast(pl.String).cast(pl.Float64).to_numpy())
    if isinstance(dtype, pl.Null | pl.Int128) or (dtype.is_integer() and series.has_nulls()):
        floats = series.cast(pl.Float64)
        # Large integer keys become text, because distinct keys could be equal as floats.
        return (
            series.cast(pl.String) if (floats.abs() >= 2**53).any() else TypedValues(CellType.NUMBER, floats.to_numpy())
        )
    if isinstance(dtype, pl.Object | pl.Binary):
        return convert_objects(series.to_list(), name)
    if isinstance(dtype, pl.List | pl.Array) and dtype.inner.is_numeric():
        return _convert_polars_vectors(series, name)
    if dtype.is_nested():
        raise NearkinError(
            f"Column {name!r} holds {dtype.base_type()} values, not numbers or text. Drop it.", column=name
        )
    return convert_array(series.to_numpy(), name)
