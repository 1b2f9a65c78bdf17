"""Paths of the data sets that tests use."""

import os
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
EXAMPLES = ROOT / "examples"
SHARED = ROOT.parent / "shared" / "data"


def get_shared_path(name):
    """Return the path of `name` in ../shared/data. If it is absent, skip the test, or fail it in CI."""
    if not (SHARED / name).exists():
        fail_or_skip = pytest.fail if os.environ.get("CI") else pytest.skip
        fail_or_skip(f"needs ../shared/data/{name}, a public table that is not part of the repository")
    return SHARED / name
