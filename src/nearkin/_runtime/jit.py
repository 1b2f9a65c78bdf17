"""The decorators that compile kernels with Numba.

Three optimizations use Numba's private API: `kernel_cache` keeps machine code between runs, and `llvm_linking` and
`indirect_call` compile it faster. If a later Numba changes that API, kernels use the public one, and give the same
results.
"""

import hashlib
import warnings
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any, NoReturn

import numba
import numpy as np

from nearkin._errors import NearkinError


def _import_if_supported(module_name: str, consequence: str) -> Any:
    """Import a `_runtime` module that uses Numba's private API.

    Return None if JIT is disabled, or if the import fails, in which case a warning states the `consequence`.
    """
    if numba.config.DISABLE_JIT:
        return None
    try:
        return import_module(f"nearkin._runtime.{module_name}")
    except (ImportError, AttributeError, TypeError) as error:
        warnings.warn(
            f"Numba {numba.__version__} has changed in a way that this nearkin does not know ({error}). The answers "
            f"are the same, but {consequence}. Upgrade nearkin, or install an older Numba.",
            RuntimeWarning,
            stacklevel=2,
        )
        return None


_kernel_cache = _import_if_supported("kernel_cache", "every run must compile its kernels again")
_llvm_linking = _import_if_supported("llvm_linking", "compiling and searching are slower")
_indirect_call = _import_if_supported("indirect_call", "compiling is slower")


def kernel(function: Callable[..., Any] | None = None, *, allocates: bool = True, **options: Any) -> Any:
    """Compile an entry point that Python calls. It releases the GIL, and is cached on disk.

    A kernel that creates no arrays can pass `allocates=False`, which removes all reference counting from it and its
    callees. Other options go to `numba.njit`.
    """
    if function is None:
        return partial(kernel, allocates=allocates, **options)
    if numba.config.DISABLE_JIT:
        return _raise_jit_disabled
    options = {"nogil": True} | (_llvm_linking.get_kernel_options(allocates) if _llvm_linking else {}) | options
    dispatcher = _create_dispatcher(function, options)
    if _kernel_cache:
        _kernel_cache.enable_disk_cache(dispatcher, options)
    return dispatcher


def noalloc_kernel(function: Callable[..., Any]) -> Any:
    """Compile a `kernel` that creates no arrays, without loop unrolling or auto-vectorization. It compiles faster."""
    return kernel(function, allocates=False, **(_llvm_linking.NO_UNROLL_OPTIONS if _llvm_linking else {}))


def monomorphic_kernel(function: Callable[..., Any], on_compile: Callable[..., None] | None = None) -> Any:
    """Compile a `noalloc_kernel` that skips type dispatch: every call must pass the first call's types, by position.

    Numba takes longer to infer the types of nested tuples than a small search takes. With bounds checks on, every
    call's types are checked against the first's. `on_compile` gets the first call's arguments before it runs.
    """
    dispatcher, entry_point = noalloc_kernel(function), None

    def call_kernel(*arguments: Any) -> Any:
        nonlocal entry_point
        if entry_point is None or numba.config.BOUNDSCHECK:
            compiled = dispatcher
            if _llvm_linking:
                compiled = dispatcher.compile(tuple(map(numba.typeof, arguments)))
                assert len(dispatcher.signatures) == 1, dispatcher.signatures
            if on_compile:
                on_compile(*arguments)
            entry_point = compiled  # Other threads may call it from now on.
        return entry_point(*arguments)

    return call_kernel


class SharedCallee:
    """A large function that several kernels call, compiled apart from them. It returns None and creates no arrays.

    Once Python has called `link`, a kernel may call `call(address[0], frame, fixed, varying)`, which runs
    `function(*fixed, *varying)`. All calls with one `frame`, from `create_frame`, must have the same `fixed` tuple.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        self.address, callee = np.zeros(1, np.int64), jit_inline(function)
        if _indirect_call:
            load_arguments, self.call = _indirect_call.load_fixed_arguments, _indirect_call.call_address

            def enter_shared_callee(pointer: Any, varying: Any) -> None:
                callee(*(load_arguments(pointer) + varying))

            self._dispatcher = noalloc_kernel(enter_shared_callee)
        else:
            self.call = jit_inline(lambda address, frame, fixed, varying: callee(*(fixed + varying)))

    def create_frame(self) -> np.ndarray:
        return np.zeros(_indirect_call.FRAME_LENGTH if _indirect_call else 0, np.int64)

    def link(self, fixed: tuple[Any, ...], varying: tuple[Any, ...]) -> None:
        """Compile the function for these arguments' types, which every call must have, unless that has been done."""
        if _indirect_call and (not self.address[0] or numba.config.BOUNDSCHECK):
            self.address[0] = _indirect_call.compile_to_address(self._dispatcher, fixed, varying)
            assert len(self._dispatcher.signatures) == 1, self._dispatcher.signatures


def jit_callee(function: Callable[..., Any] | None = None, **options: Any) -> Any:
    """Compile a function that only kernels call. Options go to `numba.njit`.

    Its arguments are never literal types, so a lane count cannot be one.
    """
    if function is None:
        return partial(jit_callee, **options)
    if not _llvm_linking:
        return _create_dispatcher(function, options)
    dispatcher = _create_dispatcher(function, _llvm_linking.CALLEE_OPTIONS | options)
    _llvm_linking.disable_literal_specialization(dispatcher)
    return dispatcher


def jit_inline(function: Callable[..., Any]) -> Any:
    """Compile a `jit_callee` that creates no arrays and is always inlined into its caller."""
    return jit_callee(
        function, forceinline=True, **(_llvm_linking.get_kernel_options(allocates=False) if _llvm_linking else {})
    )


def _create_dispatcher(function: Callable[..., Any], options: dict[str, Any]) -> Any:
    """Apply `numba.njit` with `options`; by default with NumPy's error model and without fastmath."""
    if function.__closure__:  # Machine code is linked by name, so closures over different constants must differ in it.
        constants = [getattr(cell.cell_contents, "__qualname__", cell.cell_contents) for cell in function.__closure__]
        function.__qualname__ += "_" + hashlib.sha256(repr(constants).encode()).hexdigest()[:8]
    return numba.njit(**{"error_model": "numpy", "fastmath": False} | options)(function)


def _raise_jit_disabled(*arguments: Any, **keywords: Any) -> NoReturn:
    """Raise `NearkinError`. This replaces every kernel when NUMBA_DISABLE_JIT is set."""
    raise NearkinError(
        "NUMBA_DISABLE_JIT is set, but nearkin's kernels use vector instructions and run only when compiled. "
        "Unset it, or set it to 0."
    )
