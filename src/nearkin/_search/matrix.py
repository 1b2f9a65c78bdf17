"""One Numba type for matrices of every supported dtype, so that no kernel is compiled twice, and array helpers."""

import math
from typing import Any, NamedTuple

import numpy as np

from nearkin._runtime.jit import jit_inline
from nearkin._runtime.simd import convert, load, prefetch, reinterpret, store, to_tuple

VECTOR_SIZE = 8
"""The number of a row's elements that are loaded as one SIMD vector."""

COMPACT_DTYPES = np.dtype(np.float16), np.dtype(np.int8), np.dtype(np.uint8)
_FLOAT16_INDEX, _INT8_INDEX = 0, 1
_FLOAT16_VECTOR_BYTES = 2 * VECTOR_SIZE
_FLOAT16_SHIFT, _FLOAT16_MASK, _FLOAT16_SCALE = 1 << 42, ~(0x3F << 57), 2.0**1008
"""Numba has no float16. These move a finite one's sign-extended bits to their float64 positions, and fix the bias."""

to_signed: Any = np.int64
to_unsigned: Any = np.uint64
"""An unsigned index avoids Numba's check for a negative index."""


class FlatMatrix(NamedTuple):
    """A read-only matrix, flattened in row-major order into one of three arrays. The others are empty."""

    float32_values: np.ndarray
    float64_values: np.ndarray
    compact_bytes: np.ndarray
    compact_dtype_index: int = 0
    """The index in COMPACT_DTYPES of the dtype that `compact_bytes` encodes."""


def _flatten_read_only(array: np.ndarray) -> np.ndarray:
    flat = array.ravel()
    flat.setflags(write=False)
    return flat


_EMPTY_FLOAT32, _EMPTY_FLOAT64 = _flatten_read_only(np.empty(0, np.float32)), _flatten_read_only(np.empty(0))
_EMPTY_BYTES = _flatten_read_only(np.empty(0, np.int8))


def to_flat_matrix(rows: np.ndarray) -> FlatMatrix:
    """Wrap `rows` as a `FlatMatrix`, without copying if it is aligned, C-contiguous and of a supported dtype."""
    if rows.dtype == np.float32 and rows.flags.aligned:
        return FlatMatrix(_flatten_read_only(rows), _EMPTY_FLOAT64, _EMPTY_BYTES)
    if rows.itemsize <= 2 and rows.dtype in COMPACT_DTYPES:
        compact_bytes = _flatten_read_only(rows).view(np.int8)
        return FlatMatrix(_EMPTY_FLOAT32, _EMPTY_FLOAT64, compact_bytes, COMPACT_DTYPES.index(rows.dtype))
    float64_values = _flatten_read_only(rows.astype(np.float64, copy=not rows.flags.aligned))
    return FlatMatrix(_EMPTY_FLOAT32, float64_values, _EMPTY_BYTES)


def to_2d_array(matrix: FlatMatrix, column_count: int) -> np.ndarray:
    """Return a view of `matrix` with shape (n_rows, column_count)."""
    if len(matrix.compact_bytes):
        return matrix.compact_bytes.view(COMPACT_DTYPES[matrix.compact_dtype_index]).reshape(-1, column_count)
    return (matrix.float32_values if len(matrix.float32_values) else matrix.float64_values).reshape(-1, column_count)


def take_rows(matrix: FlatMatrix, row_indices: np.ndarray, column_count: int) -> np.ndarray:
    """Return a 2-D copy of the rows of `matrix` at `row_indices`."""
    return to_2d_array(matrix, column_count).take(row_indices, axis=0)


def round_up(count: int, multiple: int = VECTOR_SIZE) -> int:
    """Round `count` up to a multiple of `multiple`."""
    return -(-count // multiple) * multiple


def allocate_aligned(count: int, dtype: type) -> np.ndarray:
    """Return `count` uninitialized elements, of 32 bits or more, aligned so that no vector spans two cache lines."""
    padded: np.ndarray = np.empty(count + 15, dtype)
    return padded[-padded.__array_interface__["data"][0] % 64 // padded.itemsize :][:count]


def allocate_aligned_zeros(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Return an array of zeros that begins on a 64-byte cache line."""
    zeros = allocate_aligned(math.prod(shape), dtype)
    zeros.fill(0)
    return zeros.reshape(shape)


@jit_inline
def load_element(matrix: FlatMatrix, index: int) -> float:
    """Return the element at the flat `index`, as float64."""
    if len(matrix.float32_values):
        return np.float64(matrix.float32_values[to_unsigned(index)])
    if len(matrix.float64_values):
        return matrix.float64_values[to_unsigned(index)]
    if matrix.compact_dtype_index == _FLOAT16_INDEX:
        bits = to_tuple(reinterpret(load(matrix.compact_bytes, 2 * index, 2), np.int16))[0]
        return np.int64(to_signed(bits) * _FLOAT16_SHIFT & _FLOAT16_MASK).view(np.float64) * _FLOAT16_SCALE
    return np.float64(
        matrix.compact_bytes[to_unsigned(index)] & (-1 if matrix.compact_dtype_index == _INT8_INDEX else 255)
    )


@jit_inline
def load_vector(matrix: FlatMatrix, index: int) -> Any:
    """Return VECTOR_SIZE elements from the flat `index`, as a float64 SIMD vector."""
    if len(matrix.float32_values):
        return convert(load(matrix.float32_values, index, VECTOR_SIZE), np.float64)
    if len(matrix.float64_values):
        return load(matrix.float64_values, index, VECTOR_SIZE)
    if matrix.compact_dtype_index == _FLOAT16_INDEX:
        bits = convert(reinterpret(load(matrix.compact_bytes, 2 * index, _FLOAT16_VECTOR_BYTES), np.int16), np.int64)
        return reinterpret(bits * _FLOAT16_SHIFT & _FLOAT16_MASK, np.float64) * _FLOAT16_SCALE
    integers = convert(load(matrix.compact_bytes, index, VECTOR_SIZE), np.int32)
    return convert(integers & (-1 if matrix.compact_dtype_index == _INT8_INDEX else 255), np.float64)


@jit_inline
def count_elements(matrix: FlatMatrix) -> int:
    compact_count = len(matrix.compact_bytes) >> (matrix.compact_dtype_index == _FLOAT16_INDEX)
    return len(matrix.float32_values) + len(matrix.float64_values) + compact_count


@jit_inline
def prefetch_element(matrix: FlatMatrix, index: int) -> None:
    """Prefetch the element at the flat `index` into the CPU cache."""
    if len(matrix.float32_values):
        prefetch(matrix.float32_values, index)
    elif len(matrix.float64_values):
        prefetch(matrix.float64_values, index)
    else:
        prefetch(matrix.compact_bytes, index << (matrix.compact_dtype_index == _FLOAT16_INDEX))


@jit_inline
def read_row(matrix: FlatMatrix, row_index: int, column_count: int, out: np.ndarray) -> None:
    """Copy row `row_index` to `out` as float64. The padding of `out` may receive elements of the following rows."""
    start = row_index * column_count
    if start + column_count + VECTOR_SIZE <= count_elements(matrix):
        for j in range(0, column_count, VECTOR_SIZE):
            store(out, j, load_vector(matrix, start + j))
    else:
        for j in range(column_count):
            out[j] = load_element(matrix, start + j)
