"""Validation strategies: out-of-sample predictions of stored rows, which give the error estimate and calibration."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace

import numpy as np

from nearkin._core.model import Model
from nearkin._core.predictions import MATCH_COUNT, Holdout, Prediction
from nearkin._core.predictor import NeighborPredictor
from nearkin._core.scores import get_scorers
from nearkin._core.uncertainty.calibration import Calibration
from nearkin._serialization import IntArray
from nearkin._store.constraints import Queries
from nearkin._store.forecast_origins import VALIDATED_ORIGIN_COUNT
from nearkin._store.records import count_rows_by_class, sample_evenly
from nearkin._store.row_lookup import RowIdLookup

MAX_HOLDOUT_ROWS = 4000  # enough to estimate a coverage of 90% to half a percentage point
RARE_CLASS_ROWS = 300  # the number of rows of a rare class to calibrate its threshold on, if available
MIN_RECENT_ROWS = 200  # With fewer after the validated origins, earlier rows are validated too.
MIN_REPEATED_ROWS = 20  # held-out rows; with fewer, a repeated query is calibrated like any other


@dataclass(frozen=True)
class FixedCalibration:
    """A validation strategy with a stored calibration and no holdout, as for a loaded or condensed model."""

    fixed_calibration: Calibration

    def predict_holdout(self, model: Model) -> None:
        return None

    def get_calibration(self, model: Model) -> Calibration:
        return self.fixed_calibration


class _HoldoutValidation(ABC):
    """The base of the strategies that calibrate on out-of-sample predictions of selected stored rows."""

    @abstractmethod
    def get_row_indices(self, model: Model) -> IntArray:
        """Return the indices in `model.rows` of the validation rows."""

    def predict(self, model: Model, queries: Queries, row_indices: IntArray) -> Prediction:
        """Predict `queries`, the rows at `row_indices`, with a predictor not trained or tuned on those rows."""
        return model.predict_queries(queries)

    def predict_holdout(self, model: Model) -> Holdout:
        """Predict the validation rows. Duplicate records are held out together; chance repeats predict each other."""
        return self._predict_rows(model.group_duplicate_records(), self.get_row_indices(model))

    def get_calibration(self, model: Model) -> Calibration:
        """Fit a calibration on `model.holdout`, with cases for new and repeated queries and any forecast errors."""
        assert model.holdout is not None
        calibration = Calibration.fit(
            model.holdout, model.schema, model.class_count, _predict_rare_class_rows(model, model.holdout)
        )
        if cases := self._calibrate_cases(model):
            new_case, score_name = cases["new"], next(iter(get_scorers(model.class_count)))
            # Large sets of duplicate records, held out whole, are harder to predict than the rows that represent new
            # queries.
            if model.group_duplicate_records() is not model and new_case.errors.get(
                score_name, np.inf
            ) < calibration.errors.get(score_name, 0):
                calibration = new_case
            calibration = replace(calibration, cases=cases, distance_threshold=new_case.distance_threshold)
        if model.store.inlier_rows.targets.min() < 0:
            calibration = replace(calibration, lower_bound=-np.inf)
        if model.class_count or (time_index := model.schema.time_index) is None:
            return calibration
        return replace(
            calibration, forecast_errors=model.predictor.estimate_forecast_errors(model.store.inlier_rows, time_index)
        )

    def predict_repeated_rows(self, model: Model) -> Holdout | None:
        """Predict the validation rows whose features recur, with their repeats allowed as neighbors.

        Return None if fewer than `MIN_REPEATED_ROWS` have an exact match.
        """
        row_indices = self.get_row_indices(model)
        if len(row_indices := row_indices[model.store.is_repeated[row_indices]]) < MIN_REPEATED_ROWS:
            return None
        rows = model.rows.take(row_indices)
        # These queries exclude only user-defined groups, so any store variant works. This one is already indexed.
        values, diagnostics, *_ = self.predict(
            model.group_duplicate_records(), Queries.from_stored_rows(rows), row_indices
        )
        holdout = Holdout(rows, values, diagnostics).take(diagnostics[:, MATCH_COUNT] > 0)
        return holdout if len(holdout.rows) >= MIN_REPEATED_ROWS else None

    def _calibrate_cases(self, model: Model) -> dict[str, Calibration]:
        """Return calibrations for "new" and "repeated" queries, or {} if too few validation rows are repeated."""
        if (repeated_holdout := self.predict_repeated_rows(model)) is None:
            return {}
        new_holdout = self._predict_rows(
            replace(model, store=model.store.with_training_groups()), self.get_row_indices(model)
        )
        # With user-defined groups, a row may still have an exact match in another group.
        new_holdout = new_holdout.take(new_holdout.diagnostics[:, MATCH_COUNT] == 0)
        cases = {"new": new_holdout, "repeated": repeated_holdout}
        return {name: Calibration.fit(holdout, model.schema, model.class_count) for name, holdout in cases.items()}

    def _predict_rows(self, model: Model, row_indices: IntArray) -> Holdout:
        """Return the holdout of the rows at `row_indices`, each without its group and from its forecast origin."""
        queries = model.store.get_validation_queries(model.rows.take(row_indices))
        return Holdout.from_predictions(model.rows, [(row_indices, self.predict(model, queries, row_indices))])


@dataclass(frozen=True)
class PrecomputedValidation(_HoldoutValidation):
    """Validation on the fit's own holdout, which was predicted without imputation or exact-match weights."""

    fit_holdout: Holdout

    def get_row_indices(self, model: Model) -> IntArray:
        """Return the indices of the holdout's rows, followed by the repeats that the fit merged into them."""
        row_indices = model.store.row_id_lookup.find_row_indices(self.fit_holdout.rows.row_ids)
        if not model.store.is_repeated[row_indices].any():
            return row_indices
        units = model.store.with_training_groups().rows.compute_group_indices()
        is_added = np.isin(units, units[row_indices]) & model.store.is_repeated
        is_added[row_indices] = False
        return np.r_[row_indices, np.flatnonzero(is_added)]

    def predict(self, model: Model, queries: Queries, row_indices: IntArray) -> Prediction:
        """Return the fit's predictions, recomputing only those of rows with repeats or unknown values."""
        indices = RowIdLookup(self.fit_holdout.rows.row_ids).find_row_indices(model.rows.row_ids[row_indices])
        prediction = self.fit_holdout.take(indices).to_prediction()
        is_outdated = model.store.is_repeated[row_indices]
        if (unknown := model.imputer.find_unknown_values(queries)) is not None:
            is_outdated[unknown.query_indices] = True
        if not is_outdated.any():
            return prediction
        updated = model.predict_left_out(queries.take(is_outdated))
        return Prediction.from_parts(len(row_indices), [(slice(None), prediction), (is_outdated, updated)])


@dataclass(frozen=True)
class LeaveOneOutValidation(_HoldoutValidation):
    """Leave-one-out validation, for a predictor that was neither trained nor tuned on the targets."""

    first_row_id: int = 0  # Rows with smaller IDs are not validated on.

    def get_row_indices(self, model: Model) -> IntArray:
        order = model.rows.compute_canonical_order(model.schema)
        return sample_validation_indices(model, order[model.rows.row_ids[order] >= self.first_row_id])


@dataclass(frozen=True)
class NestedValidation(LeaveOneOutValidation):
    """Nested cross-validation for a tuned predictor: leave-one-out, with settings selected on the other folds."""

    predictors: tuple[NeighborPredictor, ...] = ()  # `predictors[fold]` was tuned without that fold
    folds: IntArray = field(default_factory=lambda: np.empty(0, np.int64))  # each stored row's fold index

    def predict(self, model: Model, queries: Queries, row_indices: IntArray) -> Prediction:
        masks = [self.folds[row_indices] == fold for fold in range(len(self.predictors))]
        predictions = (
            replace(model, predictor=predictor).predict_queries(queries.take(mask))
            for predictor, mask in zip(self.predictors, masks, strict=True)
        )
        return Prediction.from_parts(len(row_indices), zip(masks, predictions, strict=True))


def sample_validation_indices(model: Model, row_order: IntArray) -> IntArray:
    """Return at most `MAX_HOLDOUT_ROWS` evenly spaced row indices from `row_order`.

    With a time column, only rows after the first validated forecast origin are sampled, if there are at least
    `MIN_RECENT_ROWS`.
    """
    if len(origins := model.store.forecast_origins[-VALIDATED_ORIGIN_COUNT:]):
        recent_indices = row_order[model.rows.features[row_order, model.schema.time_index] > origins[0]]
        row_order = recent_indices if len(recent_indices) >= MIN_RECENT_ROWS else row_order
    return sample_evenly(row_order, MAX_HOLDOUT_ROWS)


def _predict_rare_class_rows(model: Model, holdout: Holdout) -> Holdout | None:
    """Return out-of-fold predictions for additional rows of the classes that are rare in `holdout`.

    Return None if there are no such rows, or the model is condensed.
    """
    rows, class_sizes = model.rows, count_rows_by_class(holdout.rows, model.class_count)
    rare_classes = np.flatnonzero(
        (class_sizes < RARE_CLASS_ROWS) & (2 * class_sizes * model.class_count < class_sizes.sum())
    )
    if not len(rare_classes) or model.metadata.is_condensed:
        return None
    unused_indices = np.flatnonzero(np.isin(rows.targets, rare_classes) & ~np.isin(rows.row_ids, holdout.rows.row_ids))
    if not len(unused_indices):
        return None
    order = unused_indices[rows.take(unused_indices).compute_canonical_order(model.schema)]
    max_rows_per_class = min(RARE_CLASS_ROWS, MAX_HOLDOUT_ROWS // len(rare_classes))
    row_indices = np.concatenate(
        [sample_evenly(order[rows.targets[order] == label], max_rows_per_class) for label in rare_classes]
    )
    queries = model.store.get_validation_queries(model.store.with_duplicates_grouped().rows.take(row_indices))
    return Holdout.from_predictions(rows, [(row_indices, model.predict_left_out(queries))])
