import pytest

from nearkin._search.planner import SearchPlanner


@pytest.fixture
def disable_auto_index(monkeypatch):
    """A function that makes algorithm="auto" use brute force for requests of any size."""
    return lambda: monkeypatch.setattr(
        SearchPlanner, "_should_build_index", lambda planner, search_request: planner._algorithm != "auto"
    )


@pytest.fixture(params=["unindexed", "auto", "kd_tree", "brute"])
def algorithm(request, disable_auto_index):
    """Each value of `algorithm`, plus "auto" restricted to the brute-force strategy that it uses for small requests."""
    if request.param == "unindexed":
        disable_auto_index()
    return "auto" if request.param == "unindexed" else request.param
