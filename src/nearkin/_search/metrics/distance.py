"""The definition of a distance: a term for each column, and the formula that combines the terms."""

from dataclasses import dataclass
from functools import lru_cache
from numbers import Integral, Real

import numpy as np

from nearkin._errors import NearkinError, check_choice
from nearkin._runtime.cached_property import cached_property
from nearkin._search.matrix import round_up
from nearkin._search.metrics.exact_distance import DistanceFormula, FormulaType, TermType, fill_differences

_POWERS = {"euclidean": 2.0, "manhattan": 1.0, "chebyshev": np.inf}
METRICS = (*_POWERS, "minkowski", "cosine", "haversine", "dtw")


@dataclass(frozen=True, eq=False)
class Distance:
    """A weighted Minkowski distance, (sum of (factor * difference) ** p) ** (1 / p), or the cosine distance or DTW.

    The arrays have shape (n_columns,), and `terms` holds each column's `TermType`. A missing value (NaN) differs from x
    by hypot(difference(x, center), spread), and from another by sqrt(2) * spread. A missing category differs from
    everything by 1. The cosine is taken on factor * (x - center), or 0 where x is missing.
    """

    name: str
    """"minkowski", "cosine" or "dtw"; or "inner_product", which has no `formula`."""
    p: float
    terms: np.ndarray
    factors: np.ndarray
    centers: np.ndarray
    spreads: np.ndarray
    periods: np.ndarray
    window: int | None = None

    @classmethod
    def from_metric(
        cls, metric: str, column_count: int, p: float = 2, window: int | None = None, choices: tuple[str, ...] = METRICS
    ) -> "Distance":
        """Validate a public metric name and its parameters, and return that distance on unscaled columns."""
        check_choice("metric", metric, choices)
        if metric == "minkowski" and (isinstance(p, bool) or not isinstance(p, Real) or not float(p) > 0):
            raise NearkinError(f"p must be a number above 0, not {p!r}.")
        if window is not None and metric != "dtw":
            raise NearkinError(f"window applies only to metric='dtw', not to {metric!r}.")
        if window is not None and (isinstance(window, bool) or not isinstance(window, Integral) or window < 0):
            raise NearkinError(f"window must be a whole number of samples, 0 or more, or None, not {window!r}.")
        if metric == "haversine" and column_count != 2:
            raise NearkinError(f"metric='haversine' needs 2 columns, latitude and longitude, not {column_count}.")
        return _build_unscaled_distance(
            metric, column_count, float(p) if metric == "minkowski" else _POWERS.get(metric, 2.0), window
        )

    def compute_differences(self, query: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Return factor * abs(difference) between `query` and `rows`, of shape (n_rows, n_columns).

        A location's great-circle distance is in its latitude column, and its longitude column is 0.
        """
        rows = np.array(rows, np.float64, order="C")
        fill_differences(self.formula, np.array(np.broadcast_to(query, rows.shape), np.float64, order="C"), rows)
        return rows

    @cached_property
    def formula(self) -> DistanceFormula:
        """This distance as the named tuple that kernels take."""
        column_count = len(self.terms)
        if self.name == "minkowski":
            formula_type = FormulaType.MIXED if self.terms.any() else FormulaType.NUMERIC
        else:
            formula_type = FormulaType[self.name.upper()]
        parameters = np.zeros((5, round_up(column_count)))
        parameters[:, :column_count] = self.factors, self.centers, self.spreads, self.periods, self.terms
        window = column_count if self.window is None else min(int(self.window), column_count)
        return DistanceFormula(int(formula_type), column_count, float(self.p), window, parameters)


@lru_cache(16)
def _build_unscaled_distance(metric: str, column_count: int, p: float, window: int | None) -> Distance:
    """Return a `Distance` with unit factors. It is cached and shared, so its arrays are read-only."""
    terms = np.array(
        [TermType.LATITUDE, TermType.LONGITUDE] if metric == "haversine" else np.zeros(column_count), np.int8
    )
    name = metric if metric in ("cosine", "dtw", "inner_product") else "minkowski"
    zeros, ones = np.zeros(column_count), np.ones(column_count)
    for array in terms, zeros, ones:
        array.setflags(write=False)
    return Distance(name, p, terms, factors=ones, centers=zeros, spreads=zeros, periods=zeros, window=window)
