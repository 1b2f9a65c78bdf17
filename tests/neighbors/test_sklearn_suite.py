"""scikit-learn's installed neighbor tests, run against `nearkin.neighbors`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import nearkin

MODULES = [
    *(f"sklearn.neighbors.tests.test_{name}" for name in ("neighbors", "lof", "graph", "neighbors_pipeline")),
    *(f"sklearn.neighbors.tests.test_{name}" for name in ("neighbors_tree", "kd_tree", "ball_tree")),
    "sklearn.impute.tests.test_knn",
]
KNOWN_FAILURES = {}
"""Test function -> reason. The only acceptable reasons are private state and the order among exact ties."""


@pytest.mark.slow
def test_scikit_learn_test_suite_passes(tmp_path):
    paths = [Path(__file__).parent, Path(nearkin.__file__).parent.parent, os.environ.get("PYTHONPATH", "")]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    environment |= {"PYTHONPATH": os.pathsep.join(map(str, paths)), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    environment |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}  # Their tables are too small for threads.
    command = [sys.executable, "-m", "pytest", "-p", "swap_plugin", "-q", "--tb=short", "--pyargs", *MODULES]
    process = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    output = process.stdout[-6000:] + process.stderr
    assert process.returncode in (0, 1), output
    outcomes = json.loads((tmp_path / "swap.json").read_text())
    assert set(outcomes["failed"]) == set(KNOWN_FAILURES), output
    assert len(outcomes["passed"]) >= 112
    assert len(outcomes["searched"]) >= 80
