"""Array type aliases, the state that model components save, and validation of the state that they load.

Kernels do not check bounds, so every array from a file has its dtype, shape and values checked here first.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from nearkin._errors import NearkinError

FloatArray = NDArray[np.float64]
IntArray = NDArray[np.int64]
BoolArray = NDArray[np.bool_]

State = dict[str, Any]  # nested dicts, lists, tuples, JSON's scalars and numeric arrays


def require_valid_entry(condition: object, key: str) -> None:
    """Raise `NearkinError` naming the model file's entry `key`, unless `condition` is true."""
    if not condition:
        raise NearkinError(f"its entry {key!r} is not valid")


def read_state_array(
    state: State, key: str, shape: tuple[int | None, ...], dtype: type = np.float64, *, allow_nan: bool = False
) -> np.ndarray:
    """Validate `state[key]`, and return it as a C-contiguous, aligned and writable array.

    Raise `NearkinError` unless it has `dtype` and `shape` (None matches any length), and only finite values or, with
    `allow_nan`, NaN.
    """
    values = state[key]
    require_valid_entry(isinstance(values, np.ndarray) and values.dtype == dtype and values.ndim == len(shape), key)
    require_valid_entry(
        all(expected in (None, length) for expected, length in zip(shape, values.shape, strict=True)), key
    )
    require_valid_entry(not np.isinf(values).any() if allow_nan else np.isfinite(values).all(), key)
    return np.require(values, requirements=["C", "ALIGNED", "WRITEABLE"])
