"""LAPACK routines that release the GIL, which the wrappers in `scipy.linalg.lapack` hold."""

from ctypes import CFUNCTYPE, byref, c_int64, c_void_p

import numpy as np
from numba.extending import get_cython_function_address

_potrf, _trtri = (
    CFUNCTYPE(None, *[c_void_p] * argument_count)(get_cython_function_address("scipy.linalg.cython_lapack", name))
    for name, argument_count in (("dpotrf", 5), ("dtrtri", 6))
)


def invert_cholesky_factor(matrix: np.ndarray) -> np.ndarray | None:
    """Return the inverse of the symmetric `matrix`'s lower Cholesky factor; None unless it is positive definite."""
    factor = np.triu(matrix).astype(np.float64, order="C", copy=False).T
    # On a little-endian processor these serve a LAPACK with 32-bit integers as well as one with 64-bit integers.
    size, status = byref(c_int64(len(factor))), c_int64(0)
    _potrf(b"L", size, factor.ctypes.data, size, byref(status))
    if not status.value:
        _trtri(b"L", b"N", size, factor.ctypes.data, size, byref(status))
    return None if status.value else factor
