"""Detection of equal rows. NaN equals NaN, and -0.0 equals 0.0."""

import numpy as np

from nearkin._runtime.jit import jit_inline, kernel
from nearkin._runtime.parallel import run_parallel_chunks

_ELEMENTS_PER_CHUNK = 1 << 19
_ODD_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_NAN_BITS = np.uint64(0x7FF8000000000000)


def compute_row_hashes(matrix: np.ndarray, n_jobs: int | None = None) -> np.ndarray:
    """Return a uint64 hash of each row, identical for equal rows, on every CPU, and for float32 and float64."""
    matrix = _to_read_only(matrix)
    hashes = np.empty(len(matrix), np.uint64)
    chunk_size = 1 + _ELEMENTS_PER_CHUNK // max(1, matrix.shape[1])
    run_parallel_chunks(
        lambda start, stop: _hash_rows(matrix[start:stop], hashes[start:stop]), len(matrix), chunk_size, n_jobs
    )
    return hashes


def find_duplicates(matrix: np.ndarray, n_jobs: int | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Group equal rows into sets. Return each row's set id, and the index of each set's first row.

    Set ids are assigned in order of first occurrence.
    """
    matrix = _to_read_only(matrix)
    set_ids, first_row_indices = np.empty(len(matrix), np.int64), np.empty(len(matrix), np.int64)
    hash_table = np.zeros(1 << (3 * len(matrix) // 2).bit_length(), np.uint32)
    set_count = _assign_set_ids(matrix, compute_row_hashes(matrix, n_jobs), hash_table, set_ids, first_row_indices)
    return set_ids, first_row_indices[:set_count].copy()


def _to_read_only(matrix: np.ndarray) -> np.ndarray:
    """Return a read-only, C-contiguous version of `matrix`, since each array type would recompile the kernels."""
    read_only = np.ascontiguousarray(matrix).view()
    read_only.setflags(write=False)
    return read_only


@kernel(allocates=False)
def _hash_rows(matrix: np.ndarray, hashes: np.ndarray) -> None:
    """Write the hash of each row of `matrix` to `hashes`."""
    for i in range(len(matrix)):
        total = salt = _ODD_MULTIPLIER
        for j in range(matrix.shape[1]):  # The columns are mixed independently, so the CPU can pipeline them.
            value = np.float64(matrix[i, j] + 0.0)  # Adding 0.0 turns -0.0 into 0.0.
            salt += _ODD_MULTIPLIER
            total += _mix_bits((np.float64(value).view(np.uint64) if value == value else _NAN_BITS) + salt)
        hashes[i] = _mix_bits(total)


@jit_inline
def _mix_bits(bits: np.uint64) -> np.uint64:
    """Scramble 64 bits with an xorshift-multiply hash finalizer."""
    bits = (bits ^ (bits >> np.uint64(32))) * _ODD_MULTIPLIER
    bits = (bits ^ (bits >> np.uint64(29))) * _ODD_MULTIPLIER
    return bits ^ (bits >> np.uint64(32))


@kernel(allocates=False)
def _assign_set_ids(
    matrix: np.ndarray, hashes: np.ndarray, hash_table: np.ndarray, set_ids: np.ndarray, first_row_indices: np.ndarray
) -> int:
    """Fill `set_ids` and `first_row_indices`, and return the number of sets of equal rows.

    `hash_table` is zeroed and has a power-of-two length. It uses linear probing, and stores 1 + each set's first row.
    """
    set_count, mask = 0, len(hash_table) - 1
    for i in range(len(matrix)):
        bucket = np.int64(hashes[i]) & mask
        while hash_table[bucket]:
            first_row = np.int64(hash_table[bucket]) - 1
            is_equal = hashes[first_row] == hashes[i]
            for j in range(matrix.shape[1] if is_equal else 0):
                a, b = matrix[first_row, j], matrix[i, j]
                is_equal &= (a == b) | ((a != a) & (b != b))
            if is_equal:
                set_ids[i] = set_ids[first_row]
                break
            bucket = (bucket + 1) & mask
        else:
            hash_table[bucket], set_ids[i], first_row_indices[set_count] = i + 1, set_count, i
            set_count += 1
    return set_count
