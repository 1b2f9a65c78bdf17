"""Conversion of the input of `NeighborIndex` to a finite float matrix, with errors that name the invalid value."""

from typing import Any

import numpy as np

from nearkin._errors import NearkinError, suggest_name
from nearkin._runtime.parallel import run_parallel_chunks
from nearkin._search.large_integers import NumericInput, compute_rounding_errors, find_large_values
from nearkin._search.matrix import COMPACT_DTYPES

MAX_ROWS = 2**31 - 1
MAX_COLUMNS = 1_000_000

_ELEMENTS_PER_CHUNK = 1 << 18
_FLOAT32, _FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)


def read_matrix(
    table: Any, input_name: str, column_names: list[Any] | None = None
) -> tuple[np.ndarray, list[Any] | None]:
    """Return `table` as a 2-D float array, and its column names or None. Raise if an integer would be rounded."""
    numeric_input = read_numeric_input(table, input_name, column_names)
    return numeric_input.to_exact_matrix(input_name), numeric_input.column_names


def read_numeric_input(table: Any, input_name: str, column_names: list[Any] | None = None) -> NumericInput:
    """Convert an array, nested lists or a data frame to a 2-D float matrix, which may share memory with `table`.

    `column_names` selects and orders a frame's columns. `input_name` names the input in error messages.
    """
    if type(table) is np.ndarray and table.ndim == 2 and table.dtype in (_FLOAT32, _FLOAT64):
        return NumericInput(table)
    if hasattr(table, "columns"):
        return _read_frame(table, input_name, column_names)
    if hasattr(table, "toarray"):
        raise NearkinError(f"{input_name} is a sparse matrix. Pass {input_name}.toarray().")
    try:
        array = original = np.asarray(table)
        if array.dtype.kind not in "biufO":
            raise TypeError(f"its values are of type {array.dtype}")
        array = array.astype(_FLOAT32 if np.can_cast(array.dtype, _FLOAT32) else _FLOAT64, copy=False)
    except (TypeError, ValueError, OverflowError) as error:
        raise NearkinError(f"{input_name} must be rows of numbers, all of one length: {error}.") from error
    if array.ndim != 2:
        hint = " Write one row as [[a, b]], and one column as [[a], [b]]." if array.ndim == 1 else ""
        raise NearkinError(f"{input_name} must have 2 dimensions, rows and columns, not {array.ndim}.{hint}")
    if np.ma.is_masked(table):
        return NumericInput(np.where(table.mask, np.nan, array))
    if (large_mask := find_large_values(array)) is None:
        return NumericInput(array, is_copy=array is not original or isinstance(table, list))
    return NumericInput(array, rounding_errors=compute_rounding_errors(np.asarray(table, object), array, large_mask))


def read_stored_rows(table: Any, column_names: list[Any] | None = None) -> NumericInput:
    """Like `read_numeric_input` for the input "X", but an array with one of `COMPACT_DTYPES` keeps its dtype."""
    is_array = isinstance(table, np.ndarray) and table.ndim == 2 and not np.ma.is_masked(table)
    if is_array and table.dtype in COMPACT_DTYPES:
        return NumericInput(np.asarray(table))
    return read_numeric_input(table, "X", column_names)


def _read_frame(table: Any, input_name: str, column_names: list[Any] | None) -> NumericInput:
    """Convert the `column_names` of a data frame, or all its columns, to floats. They must be numeric or Boolean."""
    import narwhals as nw

    try:
        frame = nw.from_native(table, eager_only=True)
    except (TypeError, ValueError) as error:
        raise NearkinError(f"{input_name} cannot be read as a table: {error}") from error
    schema, columns = frame.schema, []
    column_names = list(column_names or schema)
    for name in column_names:
        if name not in schema:
            raise NearkinError(f"{input_name} has no column {name!r}. {suggest_name(name, schema)}")
        if not (schema[name].is_numeric() or schema[name] == nw.Boolean):
            raise NearkinError(
                f"Column {name!r} of {input_name} holds {schema[name]}, and an index takes only numbers."
            )
        columns.append(frame.get_column(name).cast(nw.Float32 if schema[name] == nw.Float32 else nw.Float64).to_numpy())
    numeric_input = NumericInput(
        np.stack(columns, axis=1) if columns else np.empty((len(frame), 0)), column_names, is_copy=True
    )
    for column_index, (name, floats) in enumerate(zip(column_names, columns, strict=True)):
        if not schema[name].is_float() and (large_mask := find_large_values(floats)) is not None:
            if numeric_input.rounding_errors is None:
                numeric_input.rounding_errors = np.zeros(numeric_input.matrix.shape)
            original_values = np.array(frame.get_column(name).to_list(), object)
            numeric_input.rounding_errors[:, column_index] = compute_rounding_errors(
                original_values, floats, large_mask
            )
    return numeric_input


def copy_and_validate(numeric_input: NumericInput, input_name: str, n_jobs: int | None) -> np.ndarray:
    """Return a C-contiguous copy of the matrix, after checking its size and that every value is finite.

    A matrix that is already such a copy is reused. Each block is checked while it is still in the CPU cache.
    """
    matrix, (row_count, column_count) = numeric_input.matrix, numeric_input.matrix.shape
    if not row_count or not column_count:
        raise NearkinError(
            f"{input_name} is empty: it must have at least 1 row and 1 column; got shape {matrix.shape}."
        )
    if row_count > MAX_ROWS or column_count > MAX_COLUMNS:
        raise NearkinError(
            f"{input_name} must have at most {MAX_ROWS:,} rows and {MAX_COLUMNS:,} columns; got shape {matrix.shape}."
        )
    copy = matrix if numeric_input.is_copy and matrix.flags.c_contiguous else np.empty(matrix.shape, matrix.dtype)
    block_size = 1 + _ELEMENTS_PER_CHUNK // 4 // column_count

    def copy_chunk(start: int, stop: int) -> None:
        for block_start in range(start, stop, block_size):
            block = copy[block_start : block_start + block_size]
            if copy is not matrix:
                block[:] = matrix[block_start : block_start + block_size]
            if not np.isfinite(block).all():
                check_finite(matrix, input_name, numeric_input.column_names)

    run_parallel_chunks(copy_chunk, row_count, 16 * block_size, n_jobs)
    return copy


def check_finite(matrix: np.ndarray, input_name: str, column_names: list[Any] | None, first_row: int = 0) -> None:
    """Raise `NearkinError` at the first NaN or infinity. `first_row` is added to the row index in the message."""
    is_finite = np.isfinite(matrix)
    if np.count_nonzero(is_finite) < is_finite.size:
        row, column = divmod(int(is_finite.argmin()), matrix.shape[1])
        problem = "a missing value (NaN)" if np.isnan(matrix[row, column]) else "an infinite value"
        column_label = column_names[column] if column_names else column
        raise NearkinError(
            f"{input_name} has {problem} in row {first_row + row}, column {column_label!r}. "
            "An index takes only finite numbers: fill or drop it."
        )


def check_magnitudes(matrix: np.ndarray, input_name: str, limit: float) -> None:
    """Raise `NearkinError` at the first value beyond ±`limit`, which must exceed the range of float32."""
    if matrix.dtype == _FLOAT64 and matrix.size and max(matrix.max(), -matrix.min()) > limit:
        row, column = np.argwhere(abs(matrix) > limit)[0].tolist()
        raise NearkinError(
            f"{input_name} has {matrix[row, column]:g} in row {row}, column {column}, beyond ±{limit:g}, so an inner "
            "product could overflow. Scale the values down."
        )


def check_locations(matrix: np.ndarray, input_name: str, first_row: int = 0) -> None:
    """Raise `NearkinError` if a latitude (column 0) exceeds ±90 or a longitude (column 1) exceeds ±360 degrees."""
    for column, name, limit, hint in (
        (0, "latitude", 90, "The columns may be swapped: latitude comes first."),
        (1, "longitude", 360, "Give it in degrees."),
    ):
        is_out_of_range = abs(matrix[:, column]) > limit
        if is_out_of_range.any():
            row = int(is_out_of_range.argmax())
            raise NearkinError(
                f"{input_name} has {name} {matrix[row, column]:g} in row {first_row + row}, beyond ±{limit}. {hint}"
            )
