"""Conversion of NumPy arrays and lists of arbitrary Python objects to column values."""

from __future__ import annotations

import datetime
import numbers
from collections.abc import Iterable
from typing import Any

import numpy as np

from nearkin._errors import NearkinError
from nearkin._table.values import (
    MICROSECONDS_PER_DAY,
    CellType,
    ColumnValues,
    FactorizedValues,
    MixedValues,
    TypedValues,
    VectorValues,
    factorize_list,
    format_cell,
)

_NULL_TYPE_NAMES = ("NoneType", "NAType", "NaTType")
# Distinct integers in this range could be equal as floats. They become text, which can still be parsed as numbers.
_LARGE_INTEGER_RANGE = range(2**53, 2**128)
_CELL_TYPES: tuple[tuple[Any, CellType], ...] = (
    (bool | np.bool_, CellType.BOOLEAN),
    (datetime.timedelta | np.timedelta64, CellType.DURATION),
    (numbers.Number, CellType.NUMBER),
    (datetime.date | np.datetime64, CellType.DATE),
    (datetime.time, CellType.TIME),
)


def convert_array(array: np.ndarray, name: str) -> ColumnValues | VectorValues:
    """Convert `array` to column values according to its dtype. A 2-D numeric array is a column of vectors."""
    if array.ndim == 2 and array.dtype.kind in "fiu" and array.shape[1] > 1:
        return VectorValues(array.astype(np.float64, copy=False))
    match array.dtype.kind:
        case "f" | "i" | "u":
            return TypedValues(CellType.NUMBER, array)
        case "b":
            return TypedValues(CellType.BOOLEAN, array)
        case "M":
            return TypedValues(CellType.DATE, array)
        case "m":
            return TypedValues(CellType.DURATION, array / np.timedelta64(1, "D"))
    return convert_objects(array.tolist(), name)


def convert_objects(items: list[Any], name: str) -> ColumnValues | VectorValues:
    """Convert Python `items` to column values, preserving the type of each. `name` is used in error messages.

    Several types give `MixedValues`, and lists give `VectorValues`. Other scalars, such as UUIDs, become text.
    """
    classes = set(map(type, items))
    if classes <= {str, type(None)}:
        return factorize_list(items)
    if classes == {int} and (integers := np.array(items)).dtype.kind in "iu":
        return TypedValues(CellType.NUMBER, integers)
    if classes <= {int, type(None)} and max(map(abs, filter(None, items)), default=0) in _LARGE_INTEGER_RANGE:
        return factorize_list([format_cell(item) or None for item in items])
    if classes <= {float, int, type(None)}:
        return _convert_homogeneous_items(CellType.NUMBER, items, name)
    if classes <= {str, float, type(None)} and all(item != item for item in items if type(item) is float):
        # pandas uses NaN for missing text.
        return factorize_list([item if type(item) is str else None for item in items])
    if classes & {list, tuple, np.ndarray}:
        return _convert_vectors(items, name)
    cell_type_by_class = {cls: _get_class_cell_type(cls, name) for cls in classes}
    item_types = [_get_item_cell_type(item, cell_type_by_class[type(item)]) for item in items]
    present_types = sorted(filter(None, set(item_types))) or [CellType.NUMBER]
    parts = [
        _convert_homogeneous_items(
            cell_type,
            [item if item_type is cell_type else None for item, item_type in zip(items, item_types, strict=True)],
            name,
        )
        for cell_type in present_types
    ]
    return parts[0] if len(parts) == 1 else MixedValues(tuple(parts))


def _convert_vectors(items: list[Any], name: str) -> VectorValues:
    """Stack `items` into vectors, with NaN rows for missing items. Raise unless all are numeric and equally long."""
    vector_indices = [row_index for row_index, item in enumerate(items) if isinstance(item, list | tuple | np.ndarray)]
    vectors = {
        row_index: np.asarray(items[row_index], dtype=None if isinstance(items[row_index], np.ndarray) else object)
        for row_index in vector_indices
    }
    dimension_count = max(vector.size for vector in vectors.values())
    array = np.full((len(items), max(dimension_count, 1)), np.nan)
    for row_index, item in enumerate(items):
        if (
            row_index in vectors
            and vectors[row_index].shape == (dimension_count,)
            and dimension_count
            and _is_numeric_vector(vectors[row_index])
        ):
            array[row_index] = vectors[row_index]
        elif row_index in vectors or not (type(item).__name__ in _NULL_TYPE_NAMES or item != item):
            raise NearkinError(
                f"Row {row_index}, column {name!r}: a column of lists must hold equally many numbers in each, "
                "and nothing else. Correct it, or drop the column.",
                row=row_index,
                column=name,
            )
    return VectorValues(array)


def _is_numeric_vector(vector: np.ndarray) -> bool:
    if vector.dtype != object:
        return vector.dtype.kind in "fiub"
    return all(issubclass(cls, numbers.Real) for cls in set(map(type, vector)))


def _get_class_cell_type(cls: type, name: str) -> CellType | None:
    """Return the cell type of instances of `cls`: None for a null type, and TEXT for an unrecognized one.

    Raise for complex numbers and for containers, naming the column `name`.
    """
    if cls.__name__ in _NULL_TYPE_NAMES:
        return None
    if issubclass(cls, complex | np.complexfloating):
        raise NearkinError(f"Complex data not supported, as in column {name!r}.", column=name)
    if issubclass(cls, Iterable) and not issubclass(cls, str | bytes):
        raise TypeError(f"Column {name!r} holds a {cls.__name__}: each argument must be a string or a number.")
    return next((cell_type for base, cell_type in _CELL_TYPES if issubclass(cls, base)), CellType.TEXT)


def _get_item_cell_type(item: Any, cell_type: CellType | None) -> CellType | None:
    """Refine the `cell_type` of the class of `item`: None for NaN or NaT, and ZONED_DATE for an aware datetime."""
    if cell_type is None or item != item:
        return None
    return CellType.ZONED_DATE if cell_type is CellType.DATE and getattr(item, "tzinfo", None) else cell_type


def _convert_homogeneous_items(cell_type: CellType, items: list[Any], name: str) -> TypedValues | FactorizedValues:
    """Convert `items`, each of which is of `cell_type` or None, to column values."""
    if cell_type is CellType.TEXT:
        return factorize_list([format_cell(item) or None for item in items])
    if cell_type is CellType.DATE:
        return TypedValues(cell_type, np.array(items, dtype="datetime64[us]"))
    if cell_type is CellType.ZONED_DATE:
        local_times = np.array([item and item.replace(tzinfo=None) for item in items], dtype="datetime64[us]")
        offsets = np.array([item and item.utcoffset() for item in items], "timedelta64[us]")
        return TypedValues(cell_type, local_times - offsets, str(next(filter(None, items)).tzinfo))
    if cell_type is CellType.DURATION:
        return TypedValues(cell_type, np.array(items, dtype="timedelta64[us]") / np.timedelta64(1, "D"))
    if cell_type is CellType.TIME:
        items = [None if item is None else _to_utc_microseconds(item) / (MICROSECONDS_PER_DAY / 24) for item in items]
    try:
        return TypedValues(cell_type, np.array(items, dtype=np.float64))
    except OverflowError as error:
        raise NearkinError(f"Column {name!r} holds a number too large for a float.", column=name) from error


def _to_utc_microseconds(time: datetime.time) -> float:
    """Return the microseconds since midnight of `time`, minus its UTC offset if it has one."""
    offset_seconds = (time.utcoffset() or datetime.timedelta()).total_seconds()
    return ((time.hour * 60 + time.minute) * 60 + time.second - offset_seconds) * 1e6 + time.microsecond
