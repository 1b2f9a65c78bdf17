"""Fitting of the generalised additive model (GAM) by penalised IRLS, with empirical Bayes penalties.

A numeric term has a linear function and low- and high-frequency cosines; a categorical term has indicators of its
frequent levels. Each such group of coefficients has a Gaussian prior, whose variance is set by MacKay's evidence
updates between Newton steps and shrunk towards that of the other groups of its type. An uninformative column therefore
shrinks to zero. Finally, levels and frequently repeated values get random effects by backfitting, one term at a time,
which is cheap for any number of levels.
"""

from dataclasses import dataclass, replace
from itertools import compress
from typing import Self

import numpy as np
from scipy.sparse import csc_array

from nearkin._methods.learned.gam.additive_model import AdditiveModel
from nearkin._methods.learned.gam.basis import SplineBasis, TermStatistics
from nearkin._methods.learned.gam.link_functions import (
    MAX_EXPONENT,
    apply_inverse_link,
    compute_irls_weights,
    compute_null_intercept,
    encode_targets,
)
from nearkin._methods.learned.gam.lookup_tables import FIRST_KNOT_OFFSET, MISSING_OFFSET, KnotPositions, Knots
from nearkin._runtime.lapack import invert_cholesky_factor
from nearkin._runtime.parallel import map_in_pool
from nearkin._serialization import BoolArray, FloatArray, IntArray
from nearkin._store.records import StoredRows

PARAMETRIC, LOW_FREQUENCY, HIGH_FREQUENCY, COMPONENTS = range(4)  # types of penalty group
LOW_FREQUENCY_COUNT, MAX_COSINES, TOTAL_COSINE_BUDGET = 3, 24, 320
MAX_ONE_HOT_LEVELS, TOTAL_ONE_HOT_BUDGET = 64, 480
EVIDENCE_ITERATIONS, BACKFITTING_ITERATIONS = 8, 6
MIN_FLOAT32_CLASSES = 32  # From this many classes, (n_rows, n_classes) arrays dominate the run time, so are float32.
RANDOM_EFFECT_VARIANCE_GRID = 4.0 ** np.arange(-5, 5)  # candidate prior variances, in units of the dispersion
MIN_RANDOM_EFFECT_EVIDENCE = 6.0  # twice the log Bayes factor that a term's random effects must reach


def fit_default_gam(basis: SplineBasis, rows: StoredRows, class_count: int) -> AdditiveModel:
    """Fit a GAM on all of `rows` and every term of `basis`, with the identity link or, for classes, softmax."""
    train_mask, link = np.ones(len(rows), np.bool_), "softmax" if class_count else "identity"
    return GAMDesign.from_basis(basis).fit(rows, train_mask, class_count, link)


def average_gams(gams: list[AdditiveModel]) -> AdditiveModel:
    """Return a GAM with the mean coefficients and widest bounds of `gams`, which share a link and target scale."""
    intercept = np.mean([gam.intercept for gam in gams], axis=0)
    effects = np.mean([gam.effects for gam in gams], axis=0)
    bounds = np.array([gam.prediction_bounds for gam in gams])
    return replace(
        gams[0], intercept=intercept, effects=effects, prediction_bounds=np.array([bounds.min(), bounds.max()])
    )


def find_high_cardinality_terms(basis: SplineBasis, term_mask: BoolArray) -> list[int]:
    """Return the indices of the categorical terms in `term_mask` with more than `MAX_ONE_HOT_LEVELS` levels."""
    return np.flatnonzero(
        term_mask
        & basis.knots.is_categorical
        & (np.diff(basis.knots.term_offsets) > FIRST_KNOT_OFFSET + MAX_ONE_HOT_LEVELS)
    ).tolist()


def refit_random_effects(
    gam: AdditiveModel,
    basis: SplineBasis,
    term_indices: list[int],
    knot_positions: KnotPositions,
    rows: StoredRows,
    class_count: int,
) -> AdditiveModel:
    """Return `gam` with the effects of the high-cardinality `term_indices` refitted on `rows` by backfitting.

    `rows` may far outnumber the sample on which `gam` was fitted. The variance that these terms explain has so far
    counted as noise, which shrinks effects, so the effects and the dispersion are updated alternately.
    """
    irls = _PenalizedIRLS(
        gam.link, encode_targets(rows.targets, class_count) / gam.target_scale, rows.weights / rows.weights.mean()
    )
    irls.raw_predictions, effects = gam.intercept + knot_positions.sum_terms(gam.effects), gam.effects.copy()
    degrees_of_freedom = dict.fromkeys(term_indices, 0.0)
    for _ in range(BACKFITTING_ITERATIONS):
        if any(degrees_of_freedom.values()):
            irls.estimate_dispersion(sum(degrees_of_freedom.values()))
        for term_index in degrees_of_freedom:
            table_rows = basis.terms[term_index].table_rows
            degrees_of_freedom[term_index] = irls.update_random_effects(
                effects[table_rows], knot_positions.table_rows[:, term_index] - table_rows.start
            )
    return replace(gam, effects=effects)


def extrapolate_time_trend(
    gam: AdditiveModel, knots: Knots, knot_positions: KnotPositions, rows: StoredRows, time_column: int
) -> AdditiveModel:
    """Return `gam` with the time term's effects redefined for knots later than all of `rows`.

    They continue at a constant slope for the horizon that a backtest supports, and are constant after it; the
    prediction bounds are widened to match. For classification they are constant from the last row on.
    """
    table_rows = knots.get_table_rows(knots.get_term_index(time_column))
    knot_times = knots.values[table_rows][FIRST_KNOT_OFFSET:]
    effects = gam.effects.copy()
    last_time = rows.features[:, time_column].max()
    curves, is_future = effects[table_rows][FIRST_KNOT_OFFSET:], knot_times > last_time
    curves[is_future] = [np.interp(last_time, knot_times, curve) for curve in curves.T] if is_future.any() else 0
    if gam.link == "softmax":
        return replace(gam, effects=effects)
    backtest = gam.build_history(knots, knot_positions, rows, time_column).run_backtest(allow_extrapolation=True)
    increments = backtest.slope * np.minimum(knot_times[is_future] - last_time, backtest.extrapolation_horizon)
    curves[is_future, 0] += increments if gam.link == "log" else increments / gam.target_scale
    total_increment = backtest.slope * backtest.extrapolation_horizon
    shifted_targets = (
        rows.targets * np.exp(min(total_increment, MAX_EXPONENT))
        if gam.link == "log"
        else rows.targets + total_increment
    )
    bounds = np.where(
        np.isin(gam.prediction_bounds, [0, rows.targets.min(), rows.targets.max()]),
        gam.prediction_bounds,
        _compute_prediction_bounds(shifted_targets),
    )
    return replace(
        gam,
        effects=effects,
        prediction_bounds=np.array(
            [min(bounds[0], gam.prediction_bounds[0]), max(bounds[1], gam.prediction_bounds[1])]
        ),
    )


@dataclass(frozen=True)
class GAMDesign:
    """The design matrix of a GAM, and the grouping of its coefficients for penalisation."""

    basis: SplineBasis
    term_mask: BoolArray  # Terms outside the mask have no basis functions, and so no effect.
    basis_functions: list[FloatArray]  # for each term: (its table rows, its functions), centred
    design_matrix: np.ndarray  # (n_rows, n_functions + 1) float32; the last column is the intercept
    relative_prior_variances: FloatArray  # (n_functions,): prior variance relative to that of the group
    penalty_groups: IntArray  # (n_functions,): group index
    group_types: IntArray  # (n_groups,): PARAMETRIC, LOW_FREQUENCY, HIGH_FREQUENCY or COMPONENTS

    @classmethod
    def from_basis(cls, basis: SplineBasis, term_mask: BoolArray | None = None) -> Self:
        """Build the design for the rows of `basis`, with the terms in `term_mask` (by default all)."""
        term_mask = np.ones(len(basis.terms), np.bool_) if term_mask is None else term_mask
        nonlinear_term_count = sum(
            term.unit_positions is not None and len(term.unit_positions) > 2
            for term in compress(basis.terms, term_mask)
        )
        max_cosines = min(MAX_COSINES, TOTAL_COSINE_BUDGET // max(nonlinear_term_count, 1))
        max_levels = int(
            np.clip(TOTAL_ONE_HOT_BUDGET // max(basis.knots.is_categorical[term_mask].sum(), 1), 3, MAX_ONE_HOT_LEVELS)
        )
        basis_functions, groups = [], list[tuple[int, FloatArray, FloatArray]]()
        for term, is_used in zip(basis.terms, term_mask, strict=True):
            term_groups = (
                [group for group in _build_penalty_groups(term, max_cosines, max_levels) if len(group[1])]
                if is_used
                else []
            )
            functions = np.concatenate(
                [np.empty((len(term.frequencies), 0)), *(group_functions for _, _, group_functions in term_groups)],
                axis=1,
            )
            basis_functions.append(functions - term.frequencies @ functions)
            if term.shares_prior and term_groups:
                term_groups = [(COMPONENTS, np.r_[groups.pop()[1], 1], functions)]
            groups += term_groups
        group_types = [group_type for group_type, _, _ in groups]
        variances = [group_variances for _, group_variances, _ in groups]
        penalty_groups = np.repeat(np.arange(len(group_types)), list(map(len, variances)))
        return cls(
            basis=basis,
            term_mask=term_mask,
            basis_functions=basis_functions,
            design_matrix=_build_design_matrix(basis, basis_functions),
            relative_prior_variances=np.concatenate([[], *variances]),
            penalty_groups=penalty_groups,
            group_types=np.array(group_types),
        )

    def fit(self, rows: StoredRows, train_mask: BoolArray, class_count: int, link: str) -> AdditiveModel:
        """Fit the coefficients and then the random effects on the `train_mask` rows, and return the GAM.

        `rows` must be the rows from which `self.basis` was built.
        """
        y_true = encode_targets(rows.targets[train_mask], class_count)
        weights = rows.weights[train_mask] / rows.weights[train_mask].mean()
        bounds = np.array([0.0, 1.0]) if class_count else _compute_prediction_bounds(y_true[:, 0])
        target_offset, target_scale = 0.0, 1.0
        if not class_count:
            # Over all rows, so that every split has the same target scale. It only sets a unit, so nothing leaks.
            mean = np.average(rows.targets, weights=rows.weights)
            target_offset, target_scale = (
                (0.0, mean) if link == "log" else (mean, float(np.ptp(rows.targets)) or 1e-12 * abs(mean) or 1e-100)
            )
        irls = _PenalizedIRLS(link, (y_true - target_offset) / target_scale, weights)
        coefficients = irls.fit_coefficients(self, self.design_matrix[train_mask])
        term_coefficients = np.split(
            coefficients, np.cumsum([functions.shape[1] for functions in self.basis_functions])
        )
        effects = np.concatenate(
            [*map(np.matmul, self.basis_functions, term_coefficients), np.zeros((1, y_true.shape[1]))]
        )
        knot_positions = self.basis.knot_positions.take(train_mask)
        effects += irls.fit_random_effects(self, knot_positions.table_rows + (knot_positions.fractions > 0.5))
        return AdditiveModel(
            link=link,
            intercept=coefficients[-1] + target_offset / target_scale,
            effects=effects,
            target_scale=target_scale,
            prediction_bounds=bounds,
        )


def _build_design_matrix(basis: SplineBasis, basis_functions: list[FloatArray]) -> np.ndarray:
    """Return each term's `basis_functions` interpolated at the rows of `basis`, then a column of ones, as float32."""
    table_rows, fractions = basis.knot_positions
    offsets = np.cumsum([0, *(functions.shape[1] for functions in basis_functions)])
    design_matrix = np.ones((len(table_rows), offsets[-1] + 1), np.float32)

    def fill_columns(term_index: int) -> None:
        values = basis_functions[term_index].astype(np.float32)
        knot_indices = table_rows[:, term_index] - basis.terms[term_index].table_rows.start
        slopes = np.diff(values, axis=0, append=values[-1:])[knot_indices]
        slopes *= fractions[:, term_index, None]
        np.add(values[knot_indices], slopes, out=design_matrix[:, offsets[term_index] : offsets[term_index + 1]])

    map_in_pool(fill_columns, np.flatnonzero(np.diff(offsets)).tolist())
    return design_matrix


def _build_penalty_groups(
    term: TermStatistics, max_cosines: int, max_levels: int
) -> list[tuple[int, FloatArray, FloatArray]]:
    """Return `(group type, relative prior variances, basis functions)` for each penalty group of `term`.

    The functions have shape `(the term's table rows, n_functions)`. A group may be empty.
    """
    row_indices = np.arange(len(term.frequencies))[:, None]
    if term.unit_positions is None or term.z_scores is None:
        frequent_levels = np.argsort(-term.frequencies, kind="stable")[
            : min(max_levels, np.count_nonzero(term.frequencies))
        ]
        return [(PARAMETRIC, np.full(len(frequent_levels), 2.0), 1.0 * (row_indices == frequent_levels))]
    orders = np.arange(1, min(max_cosines + 1, len(term.unit_positions) if len(term.unit_positions) > 2 else 0))
    functions = np.column_stack([term.z_scores, np.cos(np.pi * term.unit_positions[:, None] * orders)])
    # Centre the functions, so that a missing value, at 0, has the mean effect.
    functions -= np.average(functions, axis=0, weights=term.frequencies[FIRST_KNOT_OFFSET:])
    functions = np.r_[np.zeros((FIRST_KNOT_OFFSET, functions.shape[1])), functions]
    if term.is_component:
        return [(COMPONENTS, np.ones(1), functions)]
    return [
        (PARAMETRIC, np.ones(1), functions[:, :1]),
        (PARAMETRIC, np.full(int(term.frequencies[MISSING_OFFSET] > 0), 2.0), 1.0 * (row_indices == MISSING_OFFSET)),
        (LOW_FREQUENCY, 1 / orders[:LOW_FREQUENCY_COUNT] ** 2, functions[:, 1 : 1 + LOW_FREQUENCY_COUNT]),
        (HIGH_FREQUENCY, 1 / orders[LOW_FREQUENCY_COUNT:] ** 2, functions[:, 1 + LOW_FREQUENCY_COUNT :]),
    ]


def _compute_prediction_bounds(targets: FloatArray) -> FloatArray:
    """Return `[lower, upper]`: the range of `targets`, extended by half its width at each end.

    A bound does not cross zero unless the targets do, and is not extended if many targets equal that extreme.
    """
    low, high = targets.min(), targets.max()
    is_point_mass = [np.count_nonzero(targets == extreme) > max(4, len(targets) / 100) for extreme in (low, high)]
    lower_bound, upper_bound = np.where(is_point_mass, [low, high], [low - (high - low) / 2, high + (high - low) / 2])
    return np.array(
        [max(lower_bound, 0) if low >= 0 else lower_bound, min(upper_bound, 0) if high <= 0 else upper_bound]
    )


class _PenalizedIRLS:
    """The state of a penalised IRLS fit. All classes share one IRLS weight per row, and so one Gram matrix."""

    def __init__(self, link: str, y_true: FloatArray, sample_weights: FloatArray) -> None:
        """Start from the intercept-only model. `y_true` has shape `(n_rows, n_outputs)`."""
        self.link, self.y_true, self.sample_weights = link, y_true, sample_weights
        self.free_output_count = max(y_true.shape[1] - 1, 1)  # Softmax has one redundant output.
        mean = np.average(y_true, axis=0, weights=sample_weights)
        self.null_intercept = compute_null_intercept(mean, link, len(y_true))
        self.raw_predictions = np.tile(self.null_intercept, (len(y_true), 1))
        self.null_variance = (
            4.0 if link == "softmax" else float(sample_weights @ (y_true[:, 0] - mean) ** 2) / len(y_true) + 1e-12
        )
        self.dispersion = 1.0 if link == "softmax" else self.null_variance
        # Valid until `update_random_effects` changes `raw_predictions`.
        self._cached_derivatives: tuple[FloatArray, FloatArray, FloatArray] | None = None
        # The inverse link of `raw_predictions`, if the last Newton step computed it.
        self._cached_y_pred: FloatArray | None = None
        dtype: type = np.float32 if y_true.shape[1] >= MIN_FLOAT32_CLASSES else np.float64
        self.y_true = y_true.astype(dtype, copy=False)
        self.sample_weights = sample_weights.astype(dtype, copy=False)
        self.raw_predictions = self.raw_predictions.astype(dtype, copy=False)

    def compute_derivatives(self) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Return the predicted means, and the log-likelihood's gradient and curvature in `raw_predictions`.

        The first two have shape `(n_rows, n_outputs)`. The curvature, or negated Hessian, has shape `(n_rows,)`.
        """
        y_pred = (
            apply_inverse_link(self.raw_predictions, self.link) if self._cached_y_pred is None else self._cached_y_pred
        )
        raw_gradient = self.y_true - y_pred
        raw_gradient *= self.sample_weights[:, None]
        return y_pred, raw_gradient, self.sample_weights * compute_irls_weights(y_pred, self.link)

    def estimate_dispersion(self, degrees_of_freedom: float) -> None:
        """Set `dispersion` to the Pearson estimate, given the `degrees_of_freedom` used. It stays 1 for softmax."""
        if self.link != "softmax":
            _, raw_gradient, curvature = self.compute_derivatives()
            pearson_statistic = np.sum(
                raw_gradient[:, 0] ** 2 / np.maximum(curvature, 1e-3 * self.sample_weights + 1e-300)
            )
            self.dispersion = max(
                pearson_statistic / max(len(raw_gradient) - 1 - degrees_of_freedom, 1), 1e-4 * self.null_variance
            )

    def fit_coefficients(self, design: GAMDesign, design_matrix: np.ndarray) -> FloatArray:
        """Fit and return the coefficients `(n_functions + 1, n_outputs)`, with the intercept last.

        `design_matrix` holds the training rows of `design.design_matrix`. Each iteration takes Newton steps under the
        current priors, then applies MacKay's update to each group's prior variance:

            variance = (sum of the group's squared coefficients + pooled) / (effective degrees of freedom + 1)

        A coefficient has `1 - penalty * posterior variance` degrees of freedom: 1 if the data determine it, 0 if the
        prior does. A group that the data do not need therefore shrinks further at each iteration. `pooled` is one
        pseudo-coefficient with the typical variance of the group's type, which stabilises small groups.
        """
        coefficients = np.zeros((design_matrix.shape[1], len(self.null_intercept)))
        coefficients[-1] = self.null_intercept
        if not len(design.group_types):
            return coefficients
        initial_variances = (
            self.null_variance
            / np.count_nonzero(design.group_types == PARAMETRIC)
            * np.array([1, 0.3, 0.3, 1])[design.group_types]
        )
        variances, gram = initial_variances, None
        for _ in range(EVIDENCE_ITERATIONS):
            if gram is None or self.link != "identity":
                weighted_design = design_matrix * np.sqrt(self.compute_derivatives()[2], dtype=np.float32)[:, None]
                gram = (weighted_design.T @ weighted_design).astype(np.float64)
            penalties = np.r_[
                self.dispersion / (design.relative_prior_variances * variances[design.penalty_groups]), 1e-3
            ]
            penalties, inverse_cholesky = _compute_inverse_cholesky(gram, penalties)
            for _ in range(1 if self.free_output_count == 1 else 3):
                self._take_newton_step(design_matrix, coefficients, penalties, inverse_cholesky)
            degrees_of_freedom = np.clip(
                1 - penalties * np.einsum("ij,ij->j", inverse_cholesky, inverse_cholesky), 1e-9, 1
            )[:-1]  # per coefficient
            self.estimate_dispersion(degrees_of_freedom.sum())
            group_squares = np.bincount(
                design.penalty_groups, (coefficients[:-1] ** 2).sum(axis=1) / design.relative_prior_variances
            )
            group_degrees = np.bincount(design.penalty_groups, degrees_of_freedom) * self.free_output_count
            pooled_variances = (
                np.bincount(design.group_types, group_squares)[design.group_types] + 0.05 * initial_variances
            ) / (np.bincount(design.group_types, group_degrees)[design.group_types] + 0.5)
            mean_log_variances = (
                np.bincount(design.group_types, np.log(variances))[design.group_types]
                / np.bincount(design.group_types)[design.group_types]
            )
            variances = (group_squares + pooled_variances**0.2 * np.exp(0.8 * mean_log_variances)) / (group_degrees + 1)
        return coefficients

    def _take_newton_step(
        self,
        design_matrix: np.ndarray,
        coefficients: FloatArray,
        ridge_penalties: FloatArray,
        inverse_cholesky: FloatArray,
    ) -> None:
        """Update `coefficients` in place, and `raw_predictions`, by one Newton step with a backtracking line search.

        `inverse_cholesky` comes from `_compute_inverse_cholesky`. The initial step size uses the exact curvature along
        the step, and is halved while it overshoots. Nothing changes if eight sizes fail.
        """
        y_pred, raw_gradient, curvature = self.compute_derivatives()
        gradient = (
            design_matrix.T @ raw_gradient.astype(np.float32, copy=False) - ridge_penalties[:, None] * coefficients
        )
        step = inverse_cholesky.T @ (inverse_cholesky @ gradient)
        raw_step = (design_matrix @ step.astype(np.float32)).astype(self.raw_predictions.dtype, copy=False)
        if self.link == "softmax":
            weighted_step = np.multiply(y_pred, raw_step, out=raw_gradient)
            loss_curvature = self.sample_weights @ (
                np.einsum("ij,ij->i", weighted_step, raw_step) - np.einsum("ij->i", weighted_step) ** 2
            )
        else:
            loss_curvature = curvature @ raw_step[:, 0] ** 2

        initial_slope, penalty_curvature = np.sum(gradient * step), ridge_penalties @ (step**2).sum(axis=1)
        step_size = float(initial_slope / (loss_curvature + penalty_curvature + 1e-300))
        for _ in range(8):
            raw_predictions = step_size * raw_step
            raw_predictions += self.raw_predictions
            new_y_pred = apply_inverse_link(raw_predictions, self.link)
            slope_decrease = self.sample_weights @ np.einsum(
                "ij,ij->i", np.subtract(new_y_pred, y_pred, out=raw_gradient), raw_step
            )
            if slope_decrease + step_size * penalty_curvature <= 1.5 * initial_slope:
                coefficients += step_size * step
                self.raw_predictions, self._cached_y_pred = raw_predictions, new_y_pred
                return
            step_size /= 2

    def fit_random_effects(self, design: GAMDesign, table_rows: np.ndarray) -> FloatArray:
        """Return random effects `(n_table_rows, n_outputs)` of the discrete terms, backfitted on the residuals.

        `table_rows` `(n_rows, n_terms)` holds each row's nearest knot. A term with too little evidence keeps zeros.
        """
        basis = design.basis
        effects = np.zeros((len(basis.frequencies), len(self.null_intercept)))
        active_terms = [
            term_index
            for term_index, term in enumerate(basis.terms)
            if term.is_discrete and design.term_mask[term_index]
        ]
        for _ in range(3):
            for term_index in list(active_terms):
                term_rows = basis.terms[term_index].table_rows
                if not self.update_random_effects(effects[term_rows], table_rows[:, term_index] - term_rows.start):
                    active_terms.remove(term_index)
        return effects

    def update_random_effects(self, effects: FloatArray, table_rows: np.ndarray) -> float:
        """Update one term's `effects` in place, and `raw_predictions`, by a Newton step.

        `table_rows` `(n_rows,)` indexes `effects`. The prior variance is the value of `RANDOM_EFFECT_VARIANCE_GRID`
        with the highest marginal likelihood. Returns the effective degrees of freedom; or 0, with nothing changed, if
        the evidence is below `MIN_RANDOM_EFFECT_EVIDENCE`.
        """
        _, raw_gradient, curvature = self._cached_derivatives = self._cached_derivatives or self.compute_derivatives()
        level_curvatures = np.bincount(table_rows, curvature, len(effects))
        level_indicators = csc_array(
            (np.ones(len(table_rows), raw_gradient.dtype), table_rows, np.arange(len(table_rows) + 1)),
            (len(effects), len(table_rows)),
        )
        working_sums = level_indicators @ raw_gradient + level_curvatures[:, None] * effects
        precisions = level_curvatures + 1 / RANDOM_EFFECT_VARIANCE_GRID[:, None]
        gains = (working_sums**2).sum(axis=1) / self.dispersion / precisions
        evidence = (gains - self.free_output_count * np.log(precisions * RANDOM_EFFECT_VARIANCE_GRID[:, None])).sum(
            axis=1
        )
        if evidence.max() < MIN_RANDOM_EFFECT_EVIDENCE:
            return 0.0
        precisions = precisions[evidence.argmax()]
        step = np.clip(working_sums / precisions[:, None] - effects, -1.5, 1.5)
        effects += step
        self.raw_predictions += step.astype(self.raw_predictions.dtype)[table_rows]
        self._cached_derivatives = self._cached_y_pred = None
        return float(np.sum(level_curvatures / precisions))


def _compute_inverse_cholesky(gram: FloatArray, ridge_penalties: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return `(penalties, R)`, where R is lower triangular and `R'R = (gram + diag(penalties))^-1`.

    `penalties` is `ridge_penalties` plus enough jitter to overcome the float32 rounding errors in `gram`.
    """
    jittered = gram.copy()
    for jitter in 1e-6 * 30.0 ** np.arange(7):
        penalties = ridge_penalties + jitter * gram.diagonal()
        np.fill_diagonal(jittered, gram.diagonal() + penalties)
        if (inverse_cholesky := invert_cholesky_factor(jittered)) is not None:
            return penalties, inverse_cholesky
    return penalties, np.diag(jittered.diagonal() ** -0.5)
