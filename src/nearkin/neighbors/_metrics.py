"""scikit-learn's metrics, each expressed as a `Distance` between transformed rows."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from nearkin._runtime.jit import kernel
from nearkin._search.metrics.distance import Distance
from nearkin._search.metrics.haversine import EARTH_RADIUS

_METRIC_ALIASES = {
    "euclidean": "euclidean",
    "l2": "euclidean",
    "manhattan": "manhattan",
    "cityblock": "manhattan",
    "l1": "manhattan",
    "chebyshev": "chebyshev",
    "cosine": "cosine",
}
METRICS = (*_METRIC_ALIASES, "minkowski", "sqeuclidean", "seuclidean", "mahalanobis", "correlation", "haversine")


@dataclass(frozen=True)
class SklearnMetric:
    """A scikit-learn metric: `distance` between transformed rows, squared if `is_squared`."""

    distance: Distance
    transform: Callable[[np.ndarray], np.ndarray | None] | None = None
    """Maps the user's rows to those that `distance` compares. It returns None if any row cannot be mapped."""
    is_squared: bool = False

    def transform_rows(self, rows: np.ndarray) -> np.ndarray | None:
        """Return `rows` as the contiguous floats that `distance` compares, or None if any row cannot be transformed."""
        if self.transform is not None:
            return self.transform(np.ascontiguousarray(rows, np.float64))
        return np.ascontiguousarray(rows, np.float32 if rows.dtype == np.float32 else np.float64)


def translate_metric(name: str, parameters: dict[str, Any], rows: np.ndarray) -> SklearnMetric | None:
    """Return the equivalent of scikit-learn's metric `name` with `parameters`, for the fitted `rows`.

    Return None if it is unsupported or invalid, so that scikit-learn computes it or raises its own error.
    """
    column_count, parameter_names = rows.shape[1], {key for key, value in parameters.items() if value is not None}
    euclidean = Distance.from_metric("euclidean", column_count)
    if name in _METRIC_ALIASES and not parameter_names:
        return SklearnMetric(Distance.from_metric(_METRIC_ALIASES[name], column_count))
    if name == "sqeuclidean" and not parameter_names:
        return SklearnMetric(euclidean, is_squared=True)
    if name == "correlation" and not parameter_names:
        return SklearnMetric(Distance.from_metric("cosine", column_count), _center_rows)
    if name == "haversine" and not parameter_names and column_count == 2:
        return SklearnMetric(replace(Distance.from_metric(name, 2), factors=np.full(2, 1 / EARTH_RADIUS)), _to_degrees)
    if name == "minkowski" and parameter_names in ({"p"}, {"p", "w"}):
        p = _to_finite_array(parameters["p"], ())
        weights = _to_finite_array(parameters["w"] if "w" in parameter_names else [1] * column_count, column_count)
        if p is not None and p > 0 and weights is not None and weights.min() >= 0 and weights.any():
            return SklearnMetric(
                replace(Distance.from_metric(name, column_count, float(p)), factors=weights ** (1 / p))
            )
    if name == "seuclidean" and parameter_names == {"V"}:
        variances = _to_finite_array(parameters["V"], column_count)
        if variances is not None and variances.min() > 0:
            return SklearnMetric(replace(euclidean, factors=variances**-0.5))
    if name == "mahalanobis" and parameter_names in ({"V"}, {"VI"}):
        matrix = _to_finite_array(parameters[parameter_names.copy().pop()], (column_count, column_count))
        if (
            matrix is not None
            and (
                whitening_matrix := _compute_whitening_matrix(
                    matrix if "VI" in parameter_names else np.linalg.inv(matrix)
                )
            )
            is not None
        ):
            # Center on the median, as rows far from 0 would lose the digits in which they differ.
            origin = np.median(rows[:: 1 + len(rows) // 1000].astype(np.float64), axis=0)
            return SklearnMetric(euclidean, partial(_whiten_rows, origin, whitening_matrix))
    return None


def _to_finite_array(value: Any, shape: int | tuple[int, ...]) -> np.ndarray | None:
    """Return `value` as a float64 array if it is numeric, finite and of `shape`; otherwise None."""
    array = np.asarray(value)
    is_valid = array.dtype.kind in "biuf" and array.shape == np.broadcast_shapes(shape) and np.isfinite(array).all()
    return array.astype(np.float64) if is_valid else None


def _center_rows(rows: np.ndarray) -> np.ndarray | None:
    """Subtract each row's mean. Return None on overflow, or if a row is constant and so has no correlation."""
    centered = rows - rows.mean(axis=1, keepdims=True)
    return centered if np.isfinite(centered).all() and (rows != rows[:, :1]).any(axis=1).all() else None


def _to_degrees(locations: np.ndarray) -> np.ndarray | None:
    """Convert (latitude, longitude) rows from radians to degrees. Return None if any is beyond ±90 or ±360."""
    degrees = np.degrees(locations)
    return degrees if (abs(degrees) <= (90, 360)).all() else None


def _compute_whitening_matrix(precision: np.ndarray) -> np.ndarray | None:
    """Return a matrix R with |x R|² = x' precision x.

    Return None unless `precision` is positive semidefinite with a positive diagonal.
    """
    if not (precision.diagonal() > 0).all():
        return None
    # Normalize the diagonal first, so that the columns' units cost no precision.
    scales = np.sqrt(precision.diagonal())
    eigenvalues, eigenvectors = np.linalg.eigh((precision + precision.T) / 2 / np.outer(scales, scales))
    if eigenvalues[0] < -1e-12 * eigenvalues[-1]:
        return None
    return np.ascontiguousarray(scales[:, None] * eigenvectors * np.sqrt(eigenvalues.clip(0)))


def _whiten_rows(origin: np.ndarray, whitening_matrix: np.ndarray, rows: np.ndarray) -> np.ndarray | None:
    """Return `(rows - origin) @ whitening_matrix`, or None if that is not finite."""
    points = np.zeros(rows.shape)
    _add_product(rows - origin, whitening_matrix, points)
    return points if np.isfinite(points).all() else None


@kernel(allocates=False)
def _add_product(left: np.ndarray, right: np.ndarray, out: np.ndarray) -> None:
    """Add `left @ right` to `out`, without BLAS, whose rounding depends on the row index and separates equal rows."""
    for i in range(len(left)):
        for j in range(len(right)):
            value = left[i, j]
            for column in range(right.shape[1]):
                out[i, column] += value * right[j, column]
