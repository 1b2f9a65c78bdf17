import dask
import pytest


@pytest.fixture
def synchronous_scheduler():
    """Dask's synchronous scheduler, which runs the same tasks as a cluster at far lower cost."""
    with dask.config.set(scheduler="synchronous"):
        yield


@pytest.fixture
def small_sample(monkeypatch):
    """A fitting sample that is a small fraction of a test's table, as it is of a real table."""
    monkeypatch.setattr("nearkin.distributed._fitting.MAX_SAMPLE_ROWS", 150)
