"""A hash of everything that determines a kernel's machine code, so that stale code is never loaded.

Numba compiles into a kernel every function that it calls and every constant that those reference, from any module. So
the hash follows the same references. It reads the objects in memory, not their files, which may have changed since
import.
"""

import hashlib
import sys
from collections.abc import Iterable, Iterator
from enum import EnumType
from types import CodeType, FunctionType, ModuleType
from typing import Any

import llvmlite
import numba
import numpy as np

_VERSIONS = sys.version, np.__version__, numba.__version__, llvmlite.__version__
_VERSIONED_PACKAGES = sys.stdlib_module_names | {"numpy", "numba", "llvmlite"}


def compute_fingerprint(*roots: Any) -> bytes:
    """Return the SHA-256 of `roots`, of everything that they reference, and of the Python and library versions."""
    digest = hashlib.sha256()
    pending: list[Any] = [_VERSIONS, *roots]
    seen: dict[int, tuple[int, Any]] = {}  # The reference keeps each object's id from being reused.
    while pending:
        value = pending.pop()
        if callable(value):  # Functions are shared, and may call themselves.
            if id(value) in seen:
                digest.update(b"seen %d;" % seen[id(value)][0])
                continue
            seen[id(value)] = len(seen), value
        label, children = _describe_value(value)
        size_before = len(pending)
        pending.extend(children)
        digest.update(ascii((type(value).__name__, label, len(pending) - size_before)).encode())
    return digest.digest()


def _describe_value(value: Any) -> tuple[object, Iterable[Any]]:
    """Return a label that identifies `value` in the hash, and the child values to hash recursively."""
    if isinstance(value, tuple):
        return getattr(value, "_fields", None), value
    if isinstance(value, frozenset):
        return None, sorted(value, key=repr)
    if isinstance(value, np.ndarray | np.generic):
        return (value.dtype.descr, value.shape, value.tobytes()), ()
    if isinstance(value, ModuleType):
        return value.__name__, ()
    if isinstance(value, CodeType):
        return (value.co_code, value.co_exceptiontable, value.co_names, value.co_varnames), value.co_consts
    if isinstance(value, numba.types.Type):  # The name of a named tuple's type leaves out its fields.
        return value.name, (getattr(value, "instance_class", None), getattr(value, "types", None))
    if not hasattr(value, "__qualname__"):
        return value, ()
    name = value.__module__, value.__qualname__
    if _is_versioned_module(value.__module__):
        return name, ()
    if isinstance(value, EnumType):
        return name, [(key, member.value) for key, member in value.__members__.items()]  # type: ignore[var-annotated]
    if isinstance(value, FunctionType):
        return name, _iter_dependencies(value)
    if hasattr(value, "__wrapped__"):  # Numba's dispatchers and intrinsics.
        return (name, getattr(value, "targetoptions", None)), [value.__wrapped__]
    return (name, getattr(value, "_fields", None)), ()


def _is_versioned_module(module_name: str | None) -> bool:
    """Return whether the module is in the standard library, NumPy, Numba or llvmlite, which `_VERSIONS` covers."""
    return (module_name or "builtins").partition(".")[0] in _VERSIONED_PACKAGES


def _iter_dependencies(function: FunctionType) -> Iterator[Any]:
    """Yield the code, defaults and closure values of `function`, and the globals and module attributes it names."""
    yield from (function.__code__, function.__defaults__)
    yield from (cell.cell_contents for cell in function.__closure__ or ())
    names = dict.fromkeys(_iter_referenced_names(function.__code__))
    namespaces = [function.__globals__]
    # The list grows during iteration, as a name may be an attribute of a referenced module.
    for namespace in namespaces:
        for value in (namespace[name] for name in names if name in namespace):
            yield value
            is_own_module = isinstance(value, ModuleType) and not _is_versioned_module(value.__name__)
            if is_own_module and not any(vars(value) is known_namespace for known_namespace in namespaces):
                namespaces.append(vars(value))


def _iter_referenced_names(code: CodeType) -> Iterator[str]:
    """Yield the global and attribute names that `code` uses, including those of its nested functions."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iter_referenced_names(constant)
