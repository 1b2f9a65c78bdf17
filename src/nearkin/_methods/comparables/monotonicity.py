"""Shape constraints on the GAM: a numeric effect is smooth and monotonic, unless validation clearly objects."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from itertools import product, starmap
from typing import NamedTuple

import numpy as np
from scipy.optimize import isotonic_regression

from nearkin._methods.learned.gam.additive_model import AdditiveModel
from nearkin._methods.learned.gam.basis import TermStatistics
from nearkin._methods.learned.gam.link_functions import encode_targets
from nearkin._methods.learned.gam.lookup_tables import FIRST_KNOT_OFFSET
from nearkin._methods.learned.split_gams import SplitGAMs
from nearkin._methods.learned.training_sample import LearningSet
from nearkin._serialization import FloatArray

POLYNOMIAL_DEGREES = (2, 4)  # A curve is replaced by the first of these polynomials that validation accepts.
# Fraction of a linear fit that is mixed into an isotonic curve, so that its slope is steadier and nowhere zero. The
# minimum is used if the default fits significantly worse.
LINEAR_FRACTION, MIN_LINEAR_FRACTION = 0.3, 0.03
# A constraint is rejected if it raises the validation squared error by this many standard errors,
LOSS_INCREASE_Z_THRESHOLD = 3.0
# and by this fraction of that error.
MIN_RELATIVE_LOSS_INCREASE = 0.005


class ShapeConstraint(NamedTuple):
    """A monotonic or unimodal shape: `direction` (+1 or -1) before knot `turning_index`, the opposite from it on."""

    direction: int
    turning_index: int

    def fit_isotonic(self, curve: FloatArray, weights: FloatArray) -> FloatArray:
        """Return the weighted least-squares fit of this shape to `curve` `(n_knots,)`, by isotonic regression."""
        segments = (
            (slice(self.turning_index), self.direction > 0),
            (slice(self.turning_index, None), self.direction < 0),
        )
        fits = (
            isotonic_regression(curve[segment], weights=weights[segment], increasing=increasing).x
            for segment, increasing in segments
            if len(curve[segment])
        )
        return np.concatenate(list(fits))


def apply_monotonic_constraints(
    gams: SplitGAMs, learning_set: LearningSet, class_count: int, directions: dict[int, int]
) -> SplitGAMs:
    """Return `gams` with the effect curve of each term in `directions` projected onto a simple shape.

    The curve is first smoothed, so that its slope changes slowly. `directions` maps a term index to +1 (increasing),
    -1 (decreasing) or 0. For 0 the curve becomes monotonic in the direction that fits best; if that significantly
    raises the validation loss, unimodal; and if that does too, it stays unconstrained.
    """
    is_worse = partial(_is_significantly_worse, learning_set=learning_set, class_count=class_count)
    for term_index, direction in directions.items():
        term = gams.basis.terms[term_index]
        if term.z_scores is None:
            continue
        knot_count = len(term.z_scores)
        polynomial_gams = [_fit_polynomials(gams, term, degree) for degree in POLYNOMIAL_DEGREES]
        gams = next((candidate for candidate in polynomial_gams if not is_worse(candidate, gams)), gams)
        constraints = _select_shape_constraints(gams.final, term, [knot_count])
        if direction:  # With two classes, the direction applies to the second.
            constraints = [ShapeConstraint(-direction, knot_count), ShapeConstraint(direction, knot_count)][
                -len(constraints) :
            ]
        monotonic_gams = _apply_shape_constraints(gams, term, constraints, linear_fraction=0)
        if direction or not is_worse(monotonic_gams, gams):
            smoothed_gams = _apply_shape_constraints(gams, term, constraints, LINEAR_FRACTION)
            gams = (
                _apply_shape_constraints(gams, term, constraints, MIN_LINEAR_FRACTION)
                if is_worse(smoothed_gams, monotonic_gams)
                else smoothed_gams
            )
        else:
            unimodal_gams = _apply_shape_constraints(
                gams, term, _select_shape_constraints(gams.final, term, range(1, knot_count)), linear_fraction=0
            )
            gams = gams if is_worse(unimodal_gams, gams) else unimodal_gams
    return gams


def _get_knot_weights(term: TermStatistics) -> FloatArray:
    """Return the fraction of training rows at each knot of `term`, with a floor that keeps it positive."""
    return np.maximum(term.frequencies[FIRST_KNOT_OFFSET:], 1e-9)


def _fit_polynomials(gams: SplitGAMs, term: TermStatistics, degree: int) -> SplitGAMs:
    """Return `gams` with the curves of `term` replaced by weighted least-squares polynomials in its z-scores.

    A term with few knots gets a lower degree. Future knots repeat the last z-score, and keep their extrapolation.
    """
    assert term.z_scores is not None
    root_weights, last_index = np.sqrt(_get_knot_weights(term))[:, None], int(term.z_scores.argmax())
    design = np.vander(term.z_scores, 1 + min(degree, max(last_index // 2, 1)))

    def smooth_gam(gam: AdditiveModel) -> AdditiveModel:
        effects = gam.effects.copy()
        curves = effects[term.table_rows][FIRST_KNOT_OFFSET:]
        extrapolation = curves[last_index:] - curves[last_index]
        curves[:] = design @ np.linalg.lstsq(root_weights * design, root_weights * curves, rcond=None)[0]
        curves[last_index:] += extrapolation
        return replace(gam, effects=effects)

    return replace(gams, final=smooth_gam(gams.final), by_split=list(map(smooth_gam, gams.by_split)))


def _select_shape_constraints(
    gam: AdditiveModel, term: TermStatistics, turning_indices: Iterable[int]
) -> list[ShapeConstraint]:
    """Return, for each output, the shape with the least weighted squared deviation from the curve of `term`.

    Both directions are tried with each of `turning_indices`.
    """
    weights, candidates = _get_knot_weights(term), list(starmap(ShapeConstraint, product((1, -1), turning_indices)))

    def compute_deviation(curve: FloatArray, constraint: ShapeConstraint) -> float:
        return float(weights @ (constraint.fit_isotonic(curve, weights) - curve) ** 2)

    return [
        min(candidates, key=partial(compute_deviation, curve))
        for curve in gam.effects[term.table_rows][FIRST_KNOT_OFFSET:].T
    ]


def _apply_shape_constraints(
    gams: SplitGAMs, term: TermStatistics, constraints: list[ShapeConstraint], linear_fraction: float
) -> SplitGAMs:
    """Return `gams` with the curves of `term` replaced by their isotonic fits under `constraints`, one per output.

    Each fit is then moved `linear_fraction` of the way towards its own least-squares line.
    """
    assert term.z_scores is not None
    weights = _get_knot_weights(term)
    z_scores = term.z_scores - np.average(term.z_scores, weights=weights)

    def constrain_gam(gam: AdditiveModel) -> AdditiveModel:
        effects = gam.effects.copy()
        for curve, constraint in zip(effects[term.table_rows][FIRST_KNOT_OFFSET:].T, constraints, strict=True):
            isotonic_fit = constraint.fit_isotonic(curve, weights)
            linear_fit = np.average(isotonic_fit, weights=weights) + z_scores * (
                (weights * z_scores) @ isotonic_fit
            ) / (weights @ z_scores**2 or 1)
            curve[:] = isotonic_fit + linear_fraction * (linear_fit - isotonic_fit)
        return replace(gam, effects=effects)

    return replace(gams, final=constrain_gam(gams.final), by_split=list(map(constrain_gam, gams.by_split)))


def _is_significantly_worse(
    candidate_gams: SplitGAMs, reference_gams: SplitGAMs, learning_set: LearningSet, class_count: int
) -> bool:
    """Return whether `candidate_gams` has a significantly higher validation loss, by a paired z-test over rows."""
    if not learning_set.selection_split_count:
        return False
    candidate_losses, reference_losses = (
        _compute_validation_losses(gams, learning_set, class_count) for gams in (candidate_gams, reference_gams)
    )
    increases = candidate_losses - reference_losses
    return bool(
        increases.mean()
        > max(
            LOSS_INCREASE_Z_THRESHOLD * increases.std() / np.sqrt(len(increases)),
            MIN_RELATIVE_LOSS_INCREASE * reference_losses.mean(),
        )
    )


def _compute_validation_losses(gams: SplitGAMs, learning_set: LearningSet, class_count: int) -> FloatArray:
    """Return the weighted squared error of each validation row of the selection splits, under its split's GAM."""
    losses = []
    for gam, split in zip(gams.by_split, learning_set.splits[: learning_set.selection_split_count], strict=False):
        validation_indices = np.flatnonzero(split.validation_mask[learning_set.sample_indices])
        targets, weights = (
            array[learning_set.sample_indices[validation_indices]]
            for array in (learning_set.rows.targets, learning_set.rows.weights)
        )
        errors = (
            gam.predict_mean(gams.basis.knot_positions.take(validation_indices)) - encode_targets(targets, class_count)
        ) / gam.target_scale
        losses.append(weights * (errors**2).sum(axis=1))
    return np.concatenate(losses)
