"""The set of values that imputation may assign to a column, calibrated on leave-one-out predictions."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nearkin._schema.column import Column
from nearkin._search.index import NeighborIndex
from nearkin._serialization import FloatArray
from nearkin._table.values import is_integer_valued

_NUMERIC_HOLDOUT_SIZE, _CATEGORICAL_HOLDOUT_SIZE = 600, 1000
_MAX_LINEAR_WEIGHT = 0.7
_GAP_RATIO = 4  # A gap separates modes if it is this many times wider than the spacing of the adjacent values.
_MIN_LABEL_ACCURACY = 0.25
_MAX_CHANCE_GAIN = 1  # Up to this many correct labels beyond _MIN_LABEL_ACCURACY may be chance.
_MIN_COLLISION_RATE = 0.05  # If two random rows share a label with this probability, the column is always imputed.


class ImputationEstimates(NamedTuple):
    """The raw predictions for one column, before projection onto its domain."""

    values: FloatArray  # (n_rows, span length); NaN for a row with no donor
    confidences: FloatArray  # (n_rows,) for a category: the winning vote fraction, reduced if the nearest donor is far
    linear_predictions: FloatArray  # (n_rows, span length) for a non-categorical column: the linear prediction


class ValueDomain:
    """The values that one column can be filled with."""

    linear_weight = 0.0  # Weight of the linear prediction in an estimate; the donors' vote has the rest.

    def project_estimates(self, estimates: ImputationEstimates) -> FloatArray:
        """Map `estimates` to valid values, shape (n_rows, span length), or to NaN to leave them missing."""
        raise NotImplementedError


def fit_domain(
    known_values: FloatArray, column: Column, predict_held_out: Callable[[int], tuple[ImputationEstimates, FloatArray]]
) -> ValueDomain:
    """Fit the domain of `column` from `known_values`, shape (n_known, span length).

    `predict_held_out(count)` returns leave-one-out estimates for up to `count` known cells, and their true values.
    """
    if known_values.shape[1] > 1:
        return _LocationDomain(NeighborIndex(known_values, "haversine"), known_values)
    values, counts = np.unique(known_values, return_counts=True)
    if column.is_unordered:
        if counts @ (counts - 1) >= _MIN_COLLISION_RATE * len(known_values) * (len(known_values) - 1):
            return _CategoricalDomain(0.0)
        return _CategoricalDomain(_find_min_confidence(*predict_held_out(_CATEGORICAL_HOLDOUT_SIZE)))
    estimates, y_true = predict_held_out(_NUMERIC_HOLDOUT_SIZE)
    errors = np.abs(estimates.values / 2 - y_true / 2)  # Halved to avoid overflow.
    errors = errors[~np.isnan(errors)]
    half_error = float(np.quantile(errors, 0.75)) if len(errors) else 0.0
    return _NumericDomain(
        values, counts > 1, half_error, _fit_linear_weight(estimates, y_true) if column.is_linear else 0.0
    )


def _fit_linear_weight(estimates: ImputationEstimates, y_true: FloatArray) -> float:
    """Return the least-squares weight for blending the linear prediction into the vote, in [0, _MAX_LINEAR_WEIGHT].

    In a noisy column, the linear prediction has less variance than a vote of a few rows.
    """
    differences = np.nan_to_num(np.hstack([y_true, estimates.linear_predictions]) / 2 - estimates.values / 2)
    residuals, directions = (differences / (np.abs(differences).max() or 1)).T
    return float(np.clip(residuals @ directions / (directions @ directions + 1e-9), 0, _MAX_LINEAR_WEIGHT))


def _find_min_confidence(estimates: ImputationEstimates, y_true: FloatArray) -> float:
    """Return the confidence threshold above which held-out labels are correct at least _MIN_LABEL_ACCURACY of the time.

    It maximizes the count of correct labels beyond that rate. Returns inf if the excess could be chance.
    """
    confidences, groups = np.unique(estimates.confidences.round(6), return_inverse=True)
    gains = np.cumsum(np.bincount(groups, (estimates.values == y_true)[:, 0] - _MIN_LABEL_ACCURACY)[::-1])[::-1]
    if gains.max() <= _MAX_CHANCE_GAIN:
        return np.inf
    return float(confidences[gains.argmax()]) - 1e-6 if gains.argmax() else 0.0


@dataclass(frozen=True)
class _CategoricalDomain(ValueDomain):
    """A domain that accepts the voted level if its confidence is at least `min_confidence`."""

    min_confidence: float

    def project_estimates(self, estimates: ImputationEstimates) -> FloatArray:
        return np.where(estimates.confidences[:, None] >= self.min_confidence, estimates.values, np.nan)


@dataclass(frozen=True)
class _NumericDomain(ValueDomain):
    """A domain that snaps an estimate to the nearest known value if that is within the typical held-out error.

    It also snaps an estimate in a gap between modes or discrete values. Other estimates are clipped to the known range,
    and rounded in an integer column.
    """

    values: FloatArray  # distinct and ascending
    is_repeated: np.ndarray
    half_error: float  # half of the 75th percentile of the absolute held-out errors
    linear_weight: float = 0.0

    def project_estimates(self, estimates: ImputationEstimates) -> FloatArray:
        estimated, half_values = np.clip(estimates.values, self.values[0], self.values[-1]), self.values / 2
        nearest_indices = np.searchsorted(half_values[:-1] + half_values[1:], estimated)
        half_gaps = np.diff(half_values, prepend=-np.inf, append=np.inf)
        # Distance from each known value to its nearest other row: 0 in a discrete column, and small within a mode.
        spacings = np.where(self.is_repeated, 0, np.minimum(half_gaps[:-1], half_gaps[1:]))
        is_in_gap = half_gaps[np.searchsorted(self.values, estimated)] / _GAP_RATIO > spacings[nearest_indices]
        is_within_error = np.abs(estimated / 2 - half_values[nearest_indices]) <= self.half_error
        interpolated = np.rint(estimated) if is_integer_valued(self.values) else estimated
        return np.where(
            (is_in_gap | is_within_error) & ~np.isnan(estimated), self.values[nearest_indices], interpolated
        )


@dataclass(frozen=True)
class _LocationDomain(ValueDomain):
    """A domain that snaps an estimate to the nearest known location, since a mean of locations may lie in the sea."""

    index: NeighborIndex
    locations: FloatArray

    def project_estimates(self, estimates: ImputationEstimates) -> FloatArray:
        nearest_indices = self.index.query(np.nan_to_num(estimates.values), 1)[1][:, 0]
        return np.where(np.isnan(estimates.values), np.nan, self.locations[nearest_indices])
