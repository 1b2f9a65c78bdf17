"""Kernel compilation and the on-disk kernel cache, observed from fresh processes."""

import os
import subprocess
import sys
from collections import namedtuple

import numba
import pytest

from nearkin._runtime.kernel_fingerprint import compute_fingerprint

CALLEE_SOURCE = "from nearkin._runtime.jit import jit_callee\n@jit_callee\ndef step(x):\n    return x + {}\n"
CALLER_SOURCE = (
    "from callee import step\nfrom nearkin._runtime.jit import kernel\n@kernel\ndef run(x):\n    return step(x)\n"
)


@pytest.fixture
def package(tmp_path):
    (directory := tmp_path / "package").mkdir()
    (directory / "callee.py").write_text(CALLEE_SOURCE.format(1))
    (directory / "caller.py").write_text(CALLER_SOURCE)
    return directory


def run_in_package(package, script, **environment):
    inherited = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"}
    environment = inherited | {"XDG_CACHE_HOME": str(package.parent / "cache")} | environment
    return subprocess.check_output([sys.executable, "-c", script], cwd=package, env=environment, text=True).split()


def run_kernel(package, **environment):
    """Run the kernel in a new process; return its result and whether it was compiled rather than loaded."""
    result, misses = run_in_package(
        package, "from caller import run; print(run(1), len(run.stats.cache_misses))", **environment
    )
    return int(result), misses != "0"


@pytest.mark.slow
def test_corrupt_cache_file_is_recompiled(package):
    assert (run_kernel(package), run_kernel(package)) == ((2, True), (2, False))
    (cache_file,) = package.glob("__pycache__/*.kernel")
    content = cache_file.read_bytes()
    for corrupt_content in content[: len(content) // 2], content[:900] + bytes([content[900] ^ 1]) + content[901:]:
        cache_file.write_bytes(corrupt_content)
        assert run_kernel(package) == (2, True)
    assert run_kernel(package) == (2, False)


DEPENDENCY_SOURCES = {
    "function": CALLEE_SOURCE,
    "constant": "STEP = {}",
    "array": "import numpy\nSTEPS = numpy.array([0, {}])",
    "enumeration": "import enum\nclass Step(enum.IntEnum):\n    ONE = {}",
}
DEPENDENT_SOURCE = """
import external.function
from external.array import STEPS
from external.enumeration import Step
from external.constant import STEP
from external.function import step
from nearkin._runtime.jit import noalloc_kernel as kernel

uses = (
    lambda x: step(x),
    lambda x: external.function.step(x),
    lambda x: x + STEP,
    lambda x: x + STEPS[1],
    lambda x: x + Step.ONE.value,
)
for index, use in enumerate(uses):
    use.__name__ = use.__qualname__ = f"use_{index}"
print(*(kernel(use)(1) for use in uses))
"""


def test_changed_dependency_in_another_package_invalidates_the_cache(package):
    (package / "external").mkdir()
    (package / "user.py").write_text(DEPENDENT_SOURCE)
    for step in 1, 40:
        for name, source in DEPENDENCY_SOURCES.items():
            (package / "external" / f"{name}.py").write_text(source.format(step))
        assert run_in_package(package, "import user") == [str(1 + step)] * 5
        assert len(list(package.glob("__pycache__/*.kernel"))) == 5


def test_fingerprint_depends_on_named_tuple_fields():
    first, second = (namedtuple("Pair", fields)(1, 2) for fields in ("low high", "high low"))
    assert str(numba.typeof(first)) == str(numba.typeof(second))
    assert compute_fingerprint((numba.typeof((first, 1.0)),)) != compute_fingerprint((numba.typeof((second, 1.0)),))


@pytest.mark.slow
def test_unrelated_source_change_keeps_the_cache(package):
    assert run_kernel(package) == (2, True)
    (package / "other.py").write_text("# This mentions numba and nearkin._runtime.jit.")
    (package / "callee.py").write_text("# A comment.\nUNUSED = 5\n" + CALLEE_SOURCE.format(1))
    assert run_kernel(package) == (2, False)


SEARCH_SCRIPT = "from nearkin import NeighborIndex; print(NeighborIndex([[0, 0], [3, 4], [9, 9]]).query([[3, 4]], 2))"


def run_python(script, **environment):
    return subprocess.run([sys.executable, "-c", script], env=os.environ | environment, capture_output=True, text=True)


@pytest.mark.slow
def test_search_works_without_numbas_private_names():
    delete_names = "from numba.core import caching, codegen;del caching.InTreeCacheLocator, codegen.JITCodeLibrary;"
    process = run_python(delete_names + SEARCH_SCRIPT)
    assert process.stdout.strip() == "(array([[0., 5.]]), array([[1, 0]]))", process.stderr
    assert "must compile its kernels again" in process.stderr
    assert "compiling and searching are slower" in process.stderr


@pytest.mark.slow
def test_disabled_jit_allows_import_and_search_raises_an_error():
    process = run_python(f"from nearkin import *; print('imported'); {SEARCH_SCRIPT}", NUMBA_DISABLE_JIT="1")
    assert process.stdout.strip() == "imported"
    assert "NearkinError: NUMBA_DISABLE_JIT is set" in process.stderr.splitlines()[-1]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the user's cache is found by XDG_CACHE_HOME")
def test_read_only_install_uses_the_user_cache_or_none(package):
    (package / "__pycache__").write_text("")  # Unlike permissions, this stops root too.
    assert (run_kernel(package), run_kernel(package)) == ((2, True), (2, False))
    assert run_kernel(package, XDG_CACHE_HOME=str(package / "__pycache__")) == (2, True)


def test_background_compilation_starts_only_on_a_cache_miss(package):
    (package / "marker.py").write_text("def write_marker(run_id):\n    open(f'marker-{run_id}', 'w').close()\n")
    script = """
import os, time
from caller import run
from marker import write_marker
from nearkin._runtime import background_compile
background_compile.resolve_thread_count = lambda n_jobs: 2
with background_compile.compile_in_background(write_marker, {0}, None):
    run(1)
    is_started = not background_compile._pending_starts
    while is_started and not os.path.exists("marker-{0}"):
        time.sleep(0.05)
"""
    for run_id in 1, 2:
        run_in_package(package, script.format(run_id))
    assert [path.name for path in package.glob("marker-*")] == ["marker-1"]


@pytest.mark.slow
def test_warmup_compiles_no_signature_that_a_fit_does_not_use(package):
    script = """
import gc, numba, numpy as np, nearkin
from nearkin._methods.learned.warmup import compile_kernels
def count_signatures():
    return sum(len(obj.signatures) for obj in gc.get_objects() if type(obj) is numba.core.registry.CPUDispatcher)
X = np.random.default_rng(0).random((400, 3))
nearkin.NearkinRegressor().fit(X, (X > 0.3).all(axis=1) + X[:, 0] / 10).predict(X[:1])
print(count_signatures())
compile_kernels(400)
print(count_signatures())
"""
    after_fit, after_warmup = run_in_package(package, script)
    assert after_fit == after_warmup
