"""A pytest plugin that replaces scikit-learn's classes with those of `nearkin.neighbors`, for scikit-learn's own tests.

It writes to `swap.json` which test functions passed or failed, and which of them called nearkin's search.
"""

import json
from pathlib import Path

import pytest
import sklearn.impute
import sklearn.neighbors

import nearkin.neighbors
from nearkin._search.searcher import Searcher
from nearkin.neighbors._donors import DonorSearch

outcomes = {"passed": set(), "failed": set(), "searched": set()}


def get_function_id(nodeid):
    return nodeid.partition("[")[0].rpartition("/")[2]


def pytest_configure():
    for name in nearkin.neighbors.__all__:
        setattr(sklearn.impute if name == "KNNImputer" else sklearn.neighbors, name, getattr(nearkin.neighbors, name))
    sklearn.neighbors._kd_tree.KDTree = nearkin.neighbors.KDTree  # The trees' tests import them from these modules.
    sklearn.neighbors._ball_tree.BallTree = nearkin.neighbors.BallTree


@pytest.fixture(autouse=True)
def search_recorder(request, monkeypatch):
    def wrap_search(search):
        def record_and_search(*arguments, **options):
            outcomes["searched"].add(get_function_id(request.node.nodeid))
            return search(*arguments, **options)

        return record_and_search

    for search_class, name in (Searcher, "find_nearest"), (Searcher, "find_any_within"), (DonorSearch, "find_donors"):
        monkeypatch.setattr(search_class, name, wrap_search(getattr(search_class, name)))


def pytest_runtest_logreport(report):
    if report.failed or (report.passed and report.when == "call"):
        outcomes[report.outcome].add(get_function_id(report.nodeid))


def pytest_unconfigure():
    Path("swap.json").write_text(json.dumps({name: sorted(functions) for name, functions in outcomes.items()}))
