"""Reconciliation of the comparables with the reference estimate: their weights, and a floor on class probabilities."""

import numpy as np

from nearkin._methods.comparables.adjustment import TINY
from nearkin._serialization import FloatArray

# A weight is multiplied or divided by at most exp of its query's limit; see `compute_tilt_limits`.
MIN_TILT_LIMIT, CLASS_TILT_LIMIT, MAX_TILT_LIMIT = 0.5, 1.5, 3.0
SIDE_TOLERANCE = 0.5  # A comparable within this fraction of the mean deviation counts partly for both sides.
TIE_TOLERANCE = 20  # in the candidates' mean deviations, for tapers of 1
TILT_STEP_COUNT = 6
TILT_DAMPING = 0.25  # shortens a step towards a reference that lies outside the adjusted targets


def compute_tilt_limits(tapers: FloatArray, deviations: FloatArray) -> FloatArray:
    """Return a regressor's limits `(n_queries,)` for `compute_tilted_weights`, by how firmly it brackets the reference.

    `deviations` `(n_queries, k)` are the adjusted targets minus the reference. If a side has only a fading
    comparable, a strong tilt would undo its taper. If it has none, it would put all the weight on one row.
    """
    deviations = np.where(tapers > 0, deviations, 0)
    tolerances = SIDE_TOLERANCE * (_normalize_weights(tapers) * np.abs(deviations)).sum(axis=1, keepdims=True) + TINY
    above, below = (
        (tapers * (1 + np.clip(side * deviations, -tolerances, 0) / tolerances)).max(axis=1) for side in (1, -1)
    )
    firmness = np.minimum(above, below) / np.maximum(tapers.max(axis=1), TINY)
    return MIN_TILT_LIMIT + firmness * (MAX_TILT_LIMIT - MIN_TILT_LIMIT)


def compute_tilted_weights(
    prior_weights: FloatArray, adjusted_targets: FloatArray, reference: FloatArray, limits: FloatArray
) -> FloatArray:
    """Return weights `(n_queries, k)` near `prior_weights` whose mean of `adjusted_targets` is near `reference`.

    This is bounded exponential tilting, as in the calibration of survey weights. `adjusted_targets` has shape
    `(n_queries, k, n_outputs)`, and `limits` `(n_queries, 1)` bounds the log of each weight's factor. The weights sum
    to 1, and are 0 only where the prior is. A fixed number of damped Newton steps keeps them continuous.
    """
    deviations = np.where(prior_weights[:, :, None] > 0, adjusted_targets - reference[:, None], 0)
    deviations /= np.maximum(np.abs(deviations).max(axis=(1, 2), keepdims=True), TINY)
    weights, log_tilts = _normalize_weights(prior_weights), np.zeros(prior_weights.shape)
    for _ in range(TILT_STEP_COUNT):
        errors = np.einsum("qn,qno->qo", weights, deviations)
        squared_errors = (errors**2).sum(axis=1, keepdims=True)
        projections = np.einsum("qno,qo->qn", deviations, errors) - squared_errors
        curvatures = (weights * projections**2).sum(axis=1, keepdims=True) + TILT_DAMPING * squared_errors**2
        log_tilts -= projections * squared_errors / np.maximum(curvatures, TINY)
        weights = _normalize_weights(prior_weights * np.exp(limits * np.tanh(log_tilts / limits)))
    return weights


def compute_tie_smoothing(
    values: FloatArray, reference: FloatArray, tapers: FloatArray, mean_deviations: FloatArray
) -> FloatArray:
    """Return the change that keeps a regressor's `values` `(n_queries, 1)` near `reference` when candidates nearly tie.

    All the `tapers` `(n_queries, k)` are then near 0, so the weights swing with the smallest change of the query, and
    no choice of k rows is stable. The tolerance shrinks with the tapers, and otherwise is seldom reached.
    """
    tolerances = TIE_TOLERANCE * tapers.mean(axis=1, keepdims=True) ** 2 * mean_deviations
    return np.nan_to_num(np.clip(values, reference - tolerances, reference + tolerances) - values)


def compute_smoothing(probabilities: FloatArray, reference: FloatArray, floor_fraction: float) -> FloatArray:
    """Return the change that raises `probabilities` `(n_queries, n_classes)` to at least `floor_fraction * reference`.

    The classes that exceed `reference` pay for it, in proportion to their excess. A fraction of 1 gives `reference`.
    """
    deficits = np.maximum(floor_fraction * reference - probabilities, 0)
    return deficits - deficits.sum(axis=1, keepdims=True) * _normalize_weights(np.maximum(probabilities - reference, 0))


def _normalize_weights(weights: FloatArray) -> FloatArray:
    """Return `weights` scaled so that each row sums to 1, unless it is all 0."""
    return weights / np.maximum(weights.sum(axis=1, keepdims=True), TINY)
