"""Nearest-neighbour prediction for real tables."""

# These imports register process hooks, so they cannot be lazy: scikit-learn needs the executors, which cannot be
# imported after the main thread has finished, and the fork handler must be installed before any fork.
import concurrent.futures.process
import concurrent.futures.thread  # noqa: F401
from importlib import import_module
from typing import TYPE_CHECKING, Any

from nearkin._errors import NearkinError, NearkinWarning
from nearkin._table import fork_safety  # noqa: F401
from nearkin._version import __version__ as __version__

if TYPE_CHECKING:
    from nearkin._estimators.classic import KNeighborsClassifier, KNeighborsRegressor
    from nearkin._estimators.compare import compare
    from nearkin._estimators.forecaster import NearkinForecaster
    from nearkin._estimators.imputer import NearkinImputer
    from nearkin._estimators.learned import NearkinClassifier, NearkinRegressor
    from nearkin._estimators.loading import load
    from nearkin._estimators.unsupervised import NearkinNeighbors
    from nearkin._io.read import read_table
    from nearkin._report.evaluation import Evaluation
    from nearkin._report.study import Study
    from nearkin._search.index import NeighborIndex
    from nearkin._store.filtering.filter import Filter

__all__ = [
    "Evaluation",
    "Filter",
    "KNeighborsClassifier",
    "KNeighborsRegressor",
    "NearkinClassifier",
    "NearkinError",
    "NearkinForecaster",
    "NearkinImputer",
    "NearkinNeighbors",
    "NearkinRegressor",
    "NearkinWarning",
    "NeighborIndex",
    "Study",
    "compare",
    "load",
    "read_table",
]

# Imported on first use: scikit-learn alone takes longer to import than a whole `nearkin predict`.
_LAZY_MODULES = {
    "Evaluation": "_report.evaluation",
    "Filter": "_store.filtering.filter",
    "KNeighborsClassifier": "_estimators.classic",
    "KNeighborsRegressor": "_estimators.classic",
    "NearkinClassifier": "_estimators.learned",
    "NearkinForecaster": "_estimators.forecaster",
    "NearkinImputer": "_estimators.imputer",
    "NearkinNeighbors": "_estimators.unsupervised",
    "NearkinRegressor": "_estimators.learned",
    "NeighborIndex": "_search.index",
    "Study": "_report.study",
    "compare": "_estimators.compare",
    "load": "_estimators.loading",
    "read_table": "_io.read",
}


def __getattr__(name: str) -> Any:
    if name in ("distributed", "neighbors"):  # Not in `__all__`, because `distributed` needs the `dask` extra.
        return import_module(f"nearkin.{name}")
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module 'nearkin' has no attribute {name!r}")
    return getattr(import_module(f"nearkin.{_LAZY_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
