"""`nearkin compile` compiles every cached kernel."""

import subprocess
import sys

import pytest
from command import run_cli

from nearkin._cli import warmup

# Runs in a subprocess, so that kernels loaded by other tests do not count as compiled.
SCRIPT = """
import gc, sys
from numba.core.dispatcher import Dispatcher
from nearkin._cli.main import main
from nearkin._runtime.kernel_cache import _DiskCache

status = main(["compile"])
kernels = [obj for obj in gc.get_objects() if issubclass(type(obj), Dispatcher) and type(obj._cache) is _DiskCache]
assert len(kernels) > 20 and "fastapi" not in sys.modules
print("Uncompiled:", *(kernel.py_func.__qualname__ for kernel in kernels if not kernel.signatures))
sys.exit(status)
"""


@pytest.mark.slow
def test_every_kernel_is_compiled():
    process = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (0, "")
    assert process.stdout.splitlines() == ["The kernels are compiled.", "Uncompiled:"]


def test_compile_runs_every_warmup_job(monkeypatch):
    job_names = []
    monkeypatch.setattr(warmup, "run_warmup_job", lambda job: job_names.append(job.name))
    assert run_cli("compile") == (0, "The kernels are compiled.\n", "")
    assert job_names == [job.name for job in warmup.iter_warmup_jobs()] != []
