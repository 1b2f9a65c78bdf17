"""The model file's container: an uncompressed zip of a JSON header and `.npy` arrays. Loading executes no code."""

import json
import math
import os
import zipfile
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from nearkin._errors import NearkinError
from nearkin._runtime.atomic_files import write_atomically
from nearkin._serialization import State, require_valid_entry
from nearkin._version import __version__

FORMAT_VERSION = 4
HEADER_FILENAME = "nearkin.json"

Result = TypeVar("Result")


def write_archive(state: State, path: str | os.PathLike[str]) -> None:
    """Write `state` to `path` atomically. The same state always gives the same bytes."""
    arrays: list[np.ndarray] = []
    header = {"format": FORMAT_VERSION, "written_by": __version__, "model": _pack_state(state, arrays)}
    with write_atomically(path) as file, zipfile.ZipFile(file, "w") as archive:
        # A bare ZipInfo has a fixed date, so the same state gives the same bytes.
        archive.writestr(zipfile.ZipInfo(HEADER_FILENAME), json.dumps(header, allow_nan=False))
        for index, values in enumerate(arrays):
            with archive.open(zipfile.ZipInfo(f"{index}.npy"), "w", force_zip64=True) as member:
                np.lib.format.write_array(member, np.ascontiguousarray(values), version=(1, 0), allow_pickle=False)


def is_model_file(path: str | os.PathLike[str]) -> bool:
    """Return whether `path` is a file that starts like a model file. The rest may be truncated or damaged."""
    if not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        prefix = file.read(30 + len(HEADER_FILENAME))  # a zip's first member has its name at byte 30
    return prefix.startswith(b"PK") and prefix.endswith(HEADER_FILENAME.encode())


def read_archive(path: str | os.PathLike[str], build_model: Callable[[State, int], Result]) -> Result:
    """Return `build_model(state, format_version)` for the file at `path`.

    Raise `NearkinError` if the file is unreadable or of a newer format, or if it or its state is damaged.
    """
    try:
        file = open(path, "rb")  # noqa: SIM115
    except OSError as error:
        raise NearkinError(f"Cannot read the model file {path}: {error.strerror}.") from error
    try:
        with file, zipfile.ZipFile(file) as archive:
            # Members are stored uncompressed, so a small file cannot claim a large amount of memory.
            require_valid_entry(
                sum(member.file_size for member in archive.infolist()) <= os.fstat(file.fileno()).st_size, "sizes"
            )
            require_valid_entry(
                all(member.compress_type == zipfile.ZIP_STORED for member in archive.infolist()), "compression"
            )
            header = json.loads(archive.read(HEADER_FILENAME))
            if header["format"] <= FORMAT_VERSION:
                arrays = {name: _read_array(archive, name) for name in archive.namelist() if name != HEADER_FILENAME}
                return build_model(_unpack_state(header["model"], arrays), header["format"])
    except MemoryError:
        raise
    except Exception as error:  # Damage can raise almost any exception, from a CRC error to a KeyError.
        raise NearkinError(
            f"{path} is damaged or is not a nearkin model ({error}). Restore it from a copy, or fit the model again."
        ) from error
    raise NearkinError(
        f"{path} was saved by a newer version of nearkin (file format {header['format']}; "
        f"this version reads up to {FORMAT_VERSION}). Upgrade nearkin to open it."
    )


def _read_array(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    """Read the `.npy` member `name`, after checking that it is numeric and that its shape matches its size."""
    with archive.open(name) as member:
        require_valid_entry(np.lib.format.read_magic(member) == (1, 0), name)
        shape, _, dtype = np.lib.format.read_array_header_1_0(member)
        require_valid_entry(dtype.kind in "biuf", name)
        require_valid_entry(member.tell() + math.prod(shape) * dtype.itemsize == archive.getinfo(name).file_size, name)
        member.seek(0)
        return np.lib.format.read_array(member, allow_pickle=False)


def _pack_state(value: Any, arrays: list[np.ndarray]) -> Any:
    """Return `value` as strict JSON data, and append its numeric arrays to `arrays`.

    An array, tuple, non-finite float or dict with other than plain string keys becomes {"$": kind, "is": contents}.
    """
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf" and value.ndim:
        arrays.append(value)
        return {"$": "array", "is": f"{len(arrays) - 1}.npy"}
    if isinstance(value, np.ndarray | np.generic):
        return _pack_state(value.tolist(), arrays)
    if isinstance(value, float) and not math.isfinite(value):
        return {"$": "float", "is": str(value)}
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, tuple):
        return {"$": "tuple", "is": _pack_state(list(value), arrays)}
    if not hasattr(value, "items"):
        return [_pack_state(item, arrays) for item in value]
    if all(isinstance(key, str) and key != "$" for key, _ in value.items()):
        return {key: _pack_state(item, arrays) for key, item in value.items()}
    return {"$": "dict", "is": _pack_state([list(pair) for pair in value.items()], arrays)}


def _unpack_state(value: Any, arrays: dict[str, np.ndarray]) -> Any:
    """Invert `_pack_state`. Each array is popped from `arrays`, which is keyed by member name."""
    if isinstance(value, list):
        return [_unpack_state(item, arrays) for item in value]
    if not isinstance(value, dict):
        return value
    if "$" not in value:
        return {key: _unpack_state(item, arrays) for key, item in value.items()}
    readers: dict[str, Any] = {"array": arrays.pop, "float": float, "tuple": tuple, "dict": dict}
    return readers[value["$"]](_unpack_state(value["is"], arrays))
