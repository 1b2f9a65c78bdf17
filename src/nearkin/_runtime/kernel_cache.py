"""A disk cache of compiled kernels. It uses Numba's private API, so `jit` treats it as optional.

Numba's own cache keeps stale code when a callee in another file changes, raises if nothing is writable or a file is
truncated, and can confuse two signatures saved concurrently. This one stores each signature in one checksummed file.
"""

import hashlib
import inspect
import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib.resources import files
from operator import attrgetter
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import InTreeCacheLocator, NullCache, UserProvidedCacheLocator, UserWideCacheLocator
from numba.core.compiler import CompileResult
from numba.core.runtime import rtsys
from numba.core.serialize import dumps

from nearkin._errors import NearkinError
from nearkin._runtime import progress
from nearkin._runtime.atomic_files import write_atomically
from nearkin._runtime.background_compile import start_background_compile
from nearkin._runtime.kernel_fingerprint import compute_fingerprint

# If Numba has moved a private name, fail at import rather than in a later search.
attrgetter("_cache", "_compiler.compile")(numba.njit(lambda: None))
attrgetter("_rebuild", "_reduce")(CompileResult)
attrgetter("initialize")(rtsys)

_DIGEST_BYTES = 32


def _compute_digest(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()


_TOOLCHAIN_DIGEST = _compute_digest(
    b"".join(
        files("nearkin._runtime").joinpath(name).read_bytes()
        for name in ("kernel_cache.py", "simd.py", "llvm_linking.py")
    )
)
"""These files affect machine code even if no kernel references them, as `simd` does through its operators."""


def enable_disk_cache(dispatcher: Any, options: dict[str, Any]) -> None:
    """Make `dispatcher`, compiled with `options`, use the disk cache, and report progress on a cache miss."""
    dispatcher._cache = _DiskCache(dispatcher.py_func, options)
    dispatcher._compiler.compile = partial(_compile_with_progress, dispatcher._compiler.compile)


def _compile_with_progress(compile_signature: Callable[..., CompileResult], *signature: Any) -> CompileResult:
    """Call `compile_signature` under a progress message, after starting any pending background compilation."""
    start_background_compile()
    with progress.report_progress("Compiling for this computer (first use only)"):
        return compile_signature(*signature)


class _DiskCache(NullCache):
    """A Numba cache for one function, whose files each hold a SHA-256 digest and a pickled compile result."""

    def __init__(self, function: Callable[..., Any], options: dict[str, Any]) -> None:
        self._function, self._options = function, options
        self._source_path = Path(inspect.getfile(function))

    def load_overload(self, signature: Any, context: Any) -> CompileResult | None:
        """Return the cached code for `signature`, or None if it is missing, corrupt or stale."""
        for path in self._list_cache_paths(signature, context.codegen()):
            with suppress(OSError):
                content = path.read_bytes()
                digest, payload = content[:_DIGEST_BYTES], content[_DIGEST_BYTES:]
                if digest == _compute_digest(self._compute_fingerprint(signature) + payload):
                    # Numba would initialize its compiler here, and import SciPy. Running needs only the allocator.
                    if self._options.get("_nrt", True):
                        rtsys.initialize(context)
                    return CompileResult._rebuild(context, *pickle.loads(payload))
        return None

    def save_overload(self, signature: Any, compiled: CompileResult) -> None:
        """Write `compiled` to the first writable cache path. Write errors are ignored."""
        if compiled.library.has_dynamic_globals:  # It holds addresses that are valid in this process only.
            return
        payload = dumps(compiled._reduce())
        for path in self._list_cache_paths(signature, compiled.codegen):
            with suppress(OSError, NearkinError):
                path.parent.mkdir(parents=True, exist_ok=True)
                with write_atomically(path) as file:
                    file.write(_compute_digest(self._compute_fingerprint(signature) + payload) + payload)
                return

    def _compute_fingerprint(self, signature: Any) -> bytes:
        """Return a hash of everything that determines the machine code for `signature`."""
        return compute_fingerprint(_TOOLCHAIN_DIGEST, self._function, tuple(self._options.items()), signature)

    def _list_cache_paths(self, signature: Any, codegen: Any) -> list[Path]:
        """Return the candidate cache files: in NUMBA_CACHE_DIR if set, else in `__pycache__` and the user's cache."""
        locators = [UserProvidedCacheLocator] if numba.config.CACHE_DIR else [InTreeCacheLocator, UserWideCacheLocator]
        compiler = sys.version, numba.__version__, numba.config.BOUNDSCHECK, codegen.magic_tuple()
        key = self._function.__qualname__, str(signature), compiler
        key_digest = _compute_digest(repr(key).encode()).hex()[:16]
        name = f"{self._source_path.stem}.{self._function.__name__}.{key_digest}.kernel"
        return [Path(locator(self._function, str(self._source_path)).get_cache_path(), name) for locator in locators]
