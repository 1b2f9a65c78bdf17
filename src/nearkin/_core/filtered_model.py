"""Filtered models, whose neighbors must satisfy a `Filter`. Each is an ordinary `Model`."""

from dataclasses import dataclass, replace

import numpy as np

from nearkin._core.model import Model
from nearkin._core.predictions import Holdout
from nearkin._core.uncertainty.calibration import Calibration
from nearkin._core.validation import MAX_HOLDOUT_ROWS, sample_validation_indices
from nearkin._serialization import IntArray
from nearkin._store.conditions import Conditions, RowIdCondition
from nearkin._store.filtering.filter import Filter, resolve_conditions

MAX_NEGLIGIBLE_EXCLUDED_FRACTION = 0.02  # Excluding this fraction of the rows barely changes the error.


def apply_filter(model: Model, among: Filter | None) -> Model:
    """Return a model whose neighbors all satisfy `among`, or `model` itself if there are no conditions.

    The result shares the rows and indexes of `model`, so it is cheap to create.
    """
    if not (conditions := resolve_conditions(among, model.store)):
        return model
    return replace(model, conditions=conditions, source_model=model, validation=FilteredValidation())


@dataclass(frozen=True)
class FilteredValidation:
    """Validation under the model's filter, which changes the errors by leaving fewer candidate neighbors."""

    def predict_holdout(self, model: Model) -> Holdout:
        """Predict validation rows under the filter, and return the worse of the out-of-fold and own-predictor results.

        Distant neighbors expose the additive model's errors, and these differ between folds. So the model's own
        predictor can do worse although it was fitted on these rows.
        """
        grouped_model, row_indices = model.group_duplicate_records(), _select_validation_indices(model)
        queries = model.store.get_validation_queries(grouped_model.rows.take(row_indices))
        predictions = [grouped_model.predict_queries(queries)]
        if model.cross_fit:
            predictions.append(model.apply_fold_predictors(predictions[0], queries))
        holdouts = [
            Holdout.from_predictions(grouped_model.rows, [(row_indices, prediction)]) for prediction in predictions
        ]
        return max(holdouts, key=lambda holdout: _sum_absolute_errors(holdout, model.class_count))

    def get_calibration(self, model: Model) -> Calibration:
        """Return the cached calibration for the filter, or the unfiltered model's if the filter is negligible."""
        unfiltered_model = model.unfiltered_model
        conditions = _drop_negligible_conditions(model.conditions, model.store.row_count)
        if not conditions:
            return unfiltered_model.calibration

        def fit_calibration() -> Calibration:
            holdout = self.predict_holdout(replace(model, conditions=conditions))
            return unfiltered_model.calibration.refit_for_filter(holdout, model.schema, model.class_count)

        return unfiltered_model.filtered_calibrations.get_or_create(conditions, fit_calibration)


def _sum_absolute_errors(holdout: Holdout, class_count: int) -> float:
    """Return the weighted sum of absolute errors, against one-hot targets for a classifier."""
    targets = holdout.rows.targets[:, None]
    y_true = targets == np.arange(class_count) if class_count else targets
    return float(holdout.rows.weights @ np.abs(holdout.values - y_true).sum(axis=1))


def _drop_negligible_conditions(conditions: Conditions, row_count: int) -> Conditions:
    """Return `conditions` without a first one that only excludes a few row IDs, and so needs no recalibration."""
    first_condition = conditions[0]
    is_negligible = (
        isinstance(first_condition, RowIdCondition)
        and first_condition.only is None
        and len(first_condition.exclude) <= MAX_NEGLIGIBLE_EXCLUDED_FRACTION * row_count
    )
    return conditions[1:] if is_negligible else conditions


def _select_validation_indices(model: Model) -> IntArray:
    """Return the indices of the inlier rows to validate on.

    If enough rows belong to no fold, only those are used, because each fold's predictor would need its own index.
    """
    order = model.rows.compute_canonical_order(model.schema)
    if model.store.inlier_mask is not None:
        order = order[model.store.inlier_mask[order]]
    if model.cross_fit is not None:
        has_no_fold = model.cross_fit.get_folds(model.rows.row_ids[order]) < 0
        if np.count_nonzero(has_no_fold) >= max(MAX_HOLDOUT_ROWS, len(order) / 2):
            order = order[has_no_fold]
    return sample_validation_indices(model, order)
