"""Fitting of a comparables model: the full learned model, the grid's columns and GAM, and the distance."""

from collections import Counter
from dataclasses import replace
from typing import cast

import numpy as np

from nearkin._core.cross_fitting import CrossFit
from nearkin._core.model import Model
from nearkin._core.predictions import Holdout
from nearkin._core.scores import compute_baseline_prediction, compute_scores, get_scorers
from nearkin._core.settings import LearnedSettings
from nearkin._core.training_data import TrainingData
from nearkin._core.validation import PrecomputedValidation
from nearkin._methods.comparables.column_selection import get_table_row_columns, select_adjusted_columns
from nearkin._methods.comparables.effect_axes import build_effect_axes
from nearkin._methods.comparables.grid_options import AdjustmentGridOptions
from nearkin._methods.comparables.monotonicity import apply_monotonic_constraints
from nearkin._methods.comparables.predictor import compute_rate_effects
from nearkin._methods.comparables.reconciled import ReconciledComparablesPredictor
from nearkin._methods.comparables.strength import calibrate_effects
from nearkin._methods.comparables.weighting import compute_smoothing
from nearkin._methods.learned.fit_context import FitContext
from nearkin._methods.learned.fitting import fit_learned_from_context
from nearkin._methods.learned.metric.fitting import choose_search_algorithm
from nearkin._methods.learned.predictor import LearnedPredictor
from nearkin._methods.learned.query_handling import fit_query_handling
from nearkin._methods.learned.split_gams import fit_split_gams
from nearkin._runtime.blas_threads import limit_blas_threads
from nearkin._serialization import FloatArray
from nearkin._store.records import NO_GROUP, StoredRows
from nearkin._store.repeats import RepeatedLabels, RepeatSets

MAX_ERROR_RATIO = 1.05  # the most that preferring small adjustments may cost in validation
FLOOR_FRACTION_GRID = (0.25, 0.5, 0.7, 0.85, 0.95, 1.0)
# The validation log loss may exceed the reference's by this fraction of it, and of its gain over the baseline's.
LOG_LOSS_TOLERANCE = 0.05


def fit_comparables(training: TrainingData, settings: LearnedSettings) -> Model:
    """Fit a comparables model, and on the same splits the full learned model that it is reconciled with."""
    options = AdjustmentGridOptions.from_settings(settings, training.schema, training.class_count)
    with limit_blas_threads():
        context = FitContext.from_training(_group_entities(training), settings)
        # A numeric column that also acts as a code would have a step at every stored value.
        full_model = fit_learned_from_context(context, settings.weights, adds_code_columns=False)
        model = _fit_from_full_model(context, options, full_model, ungrouped_training=training)
    return replace(model, metadata=replace(model.metadata, full_model_errors=full_model.calibration.errors))


def _group_entities(training: TrainingData) -> TrainingData:
    """Return `training` with a group for each repeated label, unless it has groups already.

    A query never uses the rows of its own entity, so a fold that was fitted on them would understate the error.
    """
    rows = training.rows
    if rows.groups is not None or rows.row_labels is None:
        return training
    labels = sorted(label for label, count in Counter(rows.row_labels).items() if label and count > 1)
    if not labels:
        return training
    other_groups = training.store.with_training_groups().rows.groups
    other_sets = RepeatSets(np.empty(0, np.int64) if other_groups is None else np.setdiff1d(other_groups, NO_GROUP))
    return training.with_groups(RepeatedLabels({label: group for group, label in enumerate(labels)}, other_sets))


def _fit_from_full_model(
    context: FitContext, options: AdjustmentGridOptions, full_model: Model, ungrouped_training: TrainingData
) -> Model:
    """Fit the grid's GAMs, and return the comparables model with its validation results.

    `ungrouped_training` lacks the groups that `_group_entities` added to `context`, which the model does not keep.
    """
    assert full_model.cross_fit is not None
    assert isinstance(full_model.validation, PrecomputedValidation)
    rates = options.get_column_rates(context.training.schema)
    grid_context, columns = _fit_grid_gams(context, options)
    full_predictors = cast(list[LearnedPredictor], [full_model.predictor, *full_model.cross_fit.predictors])
    gams = calibrate_effects(grid_context, full_predictors[1:])
    predictor, *fold_predictors = (
        ReconciledComparablesPredictor(
            k=options.k,
            knots=gams.basis.knots,
            coordinate_table=build_effect_axes(grid_context, gam, rates, full_predictor),
            gam=gam,
            grid_columns=np.array(sorted([*columns, *options.rates]), np.int64),
            rates=rates,
            importances=full_predictor.importances,
            full_model=full_predictor,
            floor_fraction=0.0,
        )
        for gam, full_predictor in zip((gams.final, *gams.by_split), full_predictors, strict=True)
    )

    # Among duplicates, the search returns those stored first. Shuffle, because in canonical order these would all have
    # the same target.
    order = np.random.default_rng(0).permutation(len(context.training.rows))
    rows = context.training.rows.take(order).copy_with_capacity()
    rows = replace(rows, groups=None) if ungrouped_training.rows.groups is None else rows
    training = replace(ungrouped_training, schema=context.training.schema, rows=rows)
    store = training.store.create_variant(target_bounds=context.store.target_bounds)
    grouped_store = store.with_training_groups().create_variant(
        algorithm=choose_search_algorithm(training.input_row_count)
    )
    split_indices = {split: np.argsort(order)[indices] for split, indices in context.get_validation_indices().items()}

    def predict_validation_rows(predictors: list[ReconciledComparablesPredictor]) -> Holdout:
        """Predict each split's validation rows with its entry of `predictors`."""
        parts = [(np.empty(0, np.int64), predictor)]  # There may be no splits.
        parts += [(indices, predictors[split]) for split, indices in split_indices.items()]
        rows = grouped_store.rows.take(np.concatenate([indices for indices, _ in parts]))
        predictions = [
            training.build_model(split_predictor, grouped_store).predict_queries(
                grouped_store.get_validation_queries(grouped_store.rows.take(indices))
            )
            for indices, split_predictor in parts
        ]
        values = np.concatenate([prediction.values for prediction in predictions])
        diagnostics = np.concatenate([prediction.diagnostics for prediction in predictions])
        return Holdout(rows, values, diagnostics).take(~np.isnan(values[:, 0]))

    rows, values, _ = holdout = predict_validation_rows(fold_predictors)
    # Where the target depends on interactions, rows with equal effects may be too unlike to reach the reference.
    if predictor.coordinate_table.size and _is_less_accurate(holdout, full_model.validation.fit_holdout):
        plain_predictors = [
            replace(each, coordinate_table=each.coordinate_table[:, :0]) for each in (predictor, *fold_predictors)
        ]
        if _is_less_accurate(holdout, plain_holdout := predict_validation_rows(plain_predictors[1:])):
            (predictor, *fold_predictors), (rows, values, _) = plain_predictors, plain_holdout
    if training.class_count:
        reference = predict_validation_rows([replace(fold, floor_fraction=1.0) for fold in fold_predictors]).values
        floor_fraction = _select_floor_fraction(rows, values, reference)
        values = values + compute_smoothing(values, reference, floor_fraction)
        predictor, *fold_predictors = (
            replace(unsmoothed, floor_fraction=floor_fraction) for unsmoothed in (predictor, *fold_predictors)
        )
    # Each metric has its own distance scale, so the diagnostics must come from the final predictor.
    holdout = Holdout(rows, values, predict_validation_rows([predictor] * len(fold_predictors)).diagnostics)
    model = training.build_model(predictor, store, PrecomputedValidation(holdout))
    return fit_query_handling(replace(model, cross_fit=CrossFit(tuple(fold_predictors), *context.get_row_folds())))


def _is_less_accurate(holdout: Holdout, other: Holdout) -> bool:
    """Return whether a regressor's RMSE in `holdout` is over `MAX_ERROR_RATIO` times that in `other`."""
    if not len(holdout.rows) or not len(other.rows):
        return False
    error, other_error = (
        compute_scores(values, rows.targets, rows.weights, class_count=0)["rmse"]
        for rows, values, _ in (holdout, other)
    )
    return error > MAX_ERROR_RATIO * other_error


def _select_floor_fraction(rows: StoredRows, probabilities: FloatArray, reference: FloatArray) -> float:
    """Return the least of `FLOOR_FRACTION_GRID` at which the log loss of `rows` is nearly that of `reference`."""
    if not len(rows):
        return FLOOR_FRACTION_GRID[-1]
    class_count = probabilities.shape[1]

    def compute_loss(values: FloatArray) -> float:
        return float(rows.weights @ get_scorers(class_count)["log_loss"].compute_losses(values, rows.targets))

    baseline = compute_baseline_prediction(rows.targets, rows.weights, class_count)
    reference_loss, baseline_loss = compute_loss(reference), compute_loss(np.broadcast_to(baseline, reference.shape))
    max_loss = reference_loss + LOG_LOSS_TOLERANCE * min(reference_loss, baseline_loss - reference_loss)
    return next(
        (
            fraction
            for fraction in FLOOR_FRACTION_GRID
            if compute_loss(probabilities + compute_smoothing(probabilities, reference, fraction)) <= max_loss
        ),
        FLOOR_FRACTION_GRID[-1],
    )


def _fit_grid_gams(context: FitContext, options: AdjustmentGridOptions) -> tuple[FitContext, list[int]]:
    """Return `context` with shape-constrained GAMs refitted on the grid's columns alone, and those columns' indices.

    The columns are `options.columns`, or chosen by forward selection, and exclude those with fixed rates. The effects
    of fixed rates are subtracted from the targets of the returned context.
    """
    training, learning_set, basis = context.training, context.learning_set, context.gams.basis
    schema, knots = training.schema, basis.knots
    links = [context.gams.final.link]
    if (rates := options.get_column_rates(schema)).any():
        residual_rows = replace(
            learning_set.rows,
            targets=learning_set.rows.targets - compute_rate_effects(learning_set.rows.features, rates),
        )
        learning_set, links = replace(learning_set, rows=residual_rows), ["identity"]
    time_columns = [] if schema.time_index is None or not context.adjusts_targets else [schema.time_index]
    if options.columns is None:
        required_columns = sorted({*options.directions, *time_columns} - {*options.rates})
        columns = select_adjusted_columns(
            schema,
            context.metric_data,
            final_gam=context.gams.final,
            required_columns=required_columns,
            fixed_rate_columns=list(options.rates),
        )
    else:
        columns = sorted({*options.columns, *time_columns} - {*options.rates})
    term_mask = np.isin(get_table_row_columns(schema, basis)[knots.term_offsets[:-1]], columns)
    ordered_columns = [
        column for column in columns if schema.columns[column].is_linear and schema.columns[column].span_length == 1
    ]
    directions = {knots.get_term_index(column): options.directions.get(column, 0) for column in ordered_columns}
    # A column with a direction keeps only its first term, since further terms could break monotonicity.
    for column in options.directions:
        term_mask &= (knots.term_encoder.columns != column) | (
            np.arange(len(term_mask)) == knots.get_term_index(column)
        )
    gams = apply_monotonic_constraints(
        fit_split_gams(training, learning_set, basis, term_mask, links), learning_set, training.class_count, directions
    )
    return replace(context, learning_set=learning_set, gams=gams), columns
