"""Condensing (prototype selection): reduction of a model to the stored rows that its predictions need."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from numbers import Real

import numpy as np

from nearkin._core.fit_metadata import Condensation
from nearkin._core.folds import FOLD_COUNT, assign_folds, rank_units_in_order
from nearkin._core.model import Model
from nearkin._core.predictions import MIN_DISTANCE, Holdout
from nearkin._core.predictor import NeighborPredictor
from nearkin._core.scores import get_scorers
from nearkin._core.uncertainty.calibration import Calibration
from nearkin._core.validation import FixedCalibration
from nearkin._errors import NearkinError
from nearkin._methods.knn.predictor import KNNPredictor
from nearkin._methods.knn.tuning import compute_fold_losses
from nearkin._runtime.progress import report_progress
from nearkin._schema.levels import erase_unused_labels
from nearkin._schema.schema import Schema
from nearkin._search.metrics.distance import Distance
from nearkin._search.searcher import create_searcher
from nearkin._serialization import BoolArray, FloatArray, IntArray
from nearkin._store.constraints import Queries
from nearkin._store.duplicate_records import merge_duplicate_records
from nearkin._store.records import StoredRows
from nearkin._training.families import get_model_family
from nearkin._training.refit import refit_model

MIN_VALIDATION_ROWS = 1000  # Folds are evaluated until they total this many rows.
THINNING_FRACTION = 0.15  # the fraction of the rows that each round of thinning drops
MIN_EDITING_NEIGHBORS = 5

FoldModels = list[tuple[Model, IntArray]]  # each model, with the indices of the rows held out from it


def condense_model(model: Model, *, edit: bool = False, tolerance: float = 0.02) -> Model:
    """Return a model with a subset of the rows, calibrated by cross-validating the whole selection procedure.

    A classic classifier becomes a 1-NN model on a consistent subset, after Wilson's editing if `edit`. Any other model
    is thinned while its held-out RMS error grows by at most the fraction `tolerance`. The kept rows are selected to fit
    the other rows, so only held-out folds can estimate the error.
    """
    if not isinstance(tolerance, Real) or not 0 <= float(tolerance) < np.inf:
        raise NearkinError(
            "tolerance must be a finite number >= 0, the fraction by which the error may grow, such as 0.02; "
            f"got {tolerance!r}."
        )
    is_trained = get_model_family(model).is_trained_on_targets
    uses_consistent_subset = bool(model.class_count) and not is_trained
    if edit and not uses_consistent_subset:
        raise NearkinError(
            f"edit applies only to classic classifiers; got a {model.predictor.traits.kind} "
            f"{'classifier' if model.class_count else 'regressor'}. Other models drop harmful rows as they are thinned."
        )
    with report_progress("Condensing"):
        original_model, rows = model, merge_duplicate_records(model.store.inlier_rows)[0]
        store = model.store.with_rows(rows.take(rows.compute_canonical_order(model.schema)))
        model = replace(model, store=store, metadata=model.metadata.with_added_row_count(0))
        fold_models = list(_iter_fold_models(model))
        if uses_consistent_subset:
            condensed_model = _find_consistent_subset(model, edit)
            holdout = _predict_holdout(
                model,
                [
                    (_find_consistent_subset(fold_model, edit), holdout_indices)
                    for fold_model, holdout_indices in fold_models
                ],
            )
        else:
            round_count, holdout = _select_round_count(tolerance, model, fold_models)
            *_, condensed_model = islice(_iter_thinned_models(model), round_count + 1)
    condensed_model = _build_subset_model(
        condensed_model, None if is_trained else np.argsort(condensed_model.rows.row_ids), condensed_model.predictor
    )
    if not uses_consistent_subset:
        holdout = holdout._replace(diagnostics=_compute_diagnostics(condensed_model, holdout.rows))
    calibration = Calibration.fit(holdout, model.schema, model.class_count)
    if model.schema.time_index is not None:
        calibration = replace(calibration, forecast_errors=original_model.calibration.forecast_errors)
    settings = {} if is_trained else condensed_model.predictor.describe_settings()
    selected_parameters = {
        name: settings[name] for name in ("n_neighbors", *model.metadata.tuned_parameters) if name in settings
    }
    feature_range = np.array([original_model.store.statistics.minima, original_model.store.statistics.maxima])
    condensation = Condensation(
        row_count=len(original_model.rows), next_row_id=original_model.next_row_id, feature_range=feature_range
    )
    metadata = model.metadata.with_parameters(selected_parameters).with_condensation(condensation)
    metadata = replace(metadata, tuning=None, notes=())  # The notes may quote rows that are dropped.
    schema = erase_unused_labels(condensed_model.schema, condensed_model.rows.features.T)
    store = condensed_model.store.with_rows(condensed_model.rows, schema=schema, dropped_range=feature_range)
    return replace(condensed_model, store=store, validation=FixedCalibration(calibration), metadata=metadata)


def _compute_diagnostics(condensed_model: Model, rows: StoredRows) -> FloatArray:
    """Return the diagnostics of `rows` under `condensed_model`, with each NaN replaced by its column's maximum.

    Each fold of a learned model has its own distance scale, so the folds' diagnostics cannot calibrate this model.
    """
    diagnostics = condensed_model.predict_queries(condensed_model.store.get_validation_queries(rows)).diagnostics
    return np.where(np.isnan(diagnostics), np.nanmax(diagnostics, axis=0, initial=0), diagnostics)


def _build_subset_model(model: Model, selection: np.ndarray | None, predictor: NeighborPredictor) -> Model:
    """Return `model` with `predictor` and only the rows at `selection` (indices or a mask; None keeps all)."""
    return replace(
        model,
        store=model.store if selection is None else model.store.with_rows(model.rows.take(selection)),
        predictor=predictor,
    )


def _iter_fold_models(model: Model) -> Iterator[tuple[Model, IntArray]]:
    """Yield (model without one fold, that fold's row indices) until `MIN_VALIDATION_ROWS` rows are held out.

    A predictor that is trained on targets is refitted for each fold. Raise `NearkinError` if no fold can be held out.
    """
    rows, holdout_count = model.rows, 0
    folds = assign_folds(rank_units_in_order(rows, np.arange(len(rows))))
    for fold in range(FOLD_COUNT):
        holdout_indices = np.flatnonzero(folds == fold)
        if holdout_count < MIN_VALIDATION_ROWS and 0 < len(holdout_indices) < len(rows):
            holdout_count += len(holdout_indices)
            fold_model = _build_subset_model(model, folds != fold, model.predictor)
            if get_model_family(model).is_trained_on_targets:
                fold_model = refit_model(replace(fold_model, class_weights=None, next_row_id=len(fold_model.rows)))
            yield fold_model, holdout_indices
    if not holdout_count:
        raise NearkinError(
            f"There are too few rows, or groups, to condense: all {len(rows):,} usable rows fall in one fold."
        )


def _predict_holdout(model: Model, fold_models: FoldModels) -> Holdout:
    """Return the holdout in which each of `fold_models` predicts the rows of `model` that it excludes."""
    parts = [
        (
            holdout_indices,
            fold_model.predict_queries(
                model.store.apply_forecast_origins(
                    _mask_dropped_levels(fold_model, model.rows.features[holdout_indices])
                )
            ),
        )
        for fold_model, holdout_indices in fold_models
    ]
    return Holdout.from_predictions(model.rows, parts)


def _mask_dropped_levels(condensed_model: Model, features: FloatArray) -> Queries:
    """Return `features` as queries in which each level that `condensed_model` has no row of is encoded as unseen.

    That is how the model encodes such levels once the labels of its dropped rows are erased.
    """
    features = features.copy()
    for index, column in enumerate(condensed_model.schema.columns):
        if column.accepts_new_levels:
            is_dropped = ~np.isnan(features[:, index]) & ~np.isin(
                features[:, index], condensed_model.rows.features[:, index]
            )
            features[is_dropped, index] = len(column.levels)
    return Queries(features)


def _find_level_representatives(rows: StoredRows, schema: Schema) -> BoolArray:
    """Return a mask with a row for each category level that occurs more than once.

    A level keeps its label only while a stored row has it.
    """
    is_representative = np.zeros(len(rows), np.bool_)
    for column, codes in zip(schema.columns, rows.features.T, strict=True):
        if column.accepts_new_levels:
            # A row that already represents a level of another column is preferred.
            order = np.argsort(~is_representative, kind="stable")
            levels, first_indices, counts = np.unique(codes[order], return_index=True, return_counts=True)
            is_representative[order[first_indices[(counts > 1) & ~np.isnan(levels)]]] = True
    return is_representative


def _find_consistent_subset(model: Model, edit: bool) -> Model:
    """Return a 1-NN model on a subset of the rows that classifies all the other rows correctly.

    This is Angiulli's fast condensed nearest neighbor rule (FCNN), after Wilson's editing if `edit`.
    """
    assert isinstance(model.predictor, KNNPredictor)
    rows = model.rows.take(_apply_wilson_editing(model, model.predictor)) if edit else model.rows
    predictor = replace(model.predictor, k=1)
    is_prototype = _select_fcnn_prototypes(rows, predictor.metric.distance, model.store.n_jobs)
    is_prototype |= _find_level_representatives(rows, model.schema)
    # The model's vote also applies ties, weights and time, so it may need more prototypes than FCNN selected.
    while True:
        prototype_indices = np.flatnonzero(is_prototype)
        condensed_model = replace(
            model,
            store=model.store.with_rows(rows.take(prototype_indices[np.argsort(rows.row_ids[prototype_indices])])),
            predictor=predictor,
        )
        other_indices = np.flatnonzero(~is_prototype)
        prediction = condensed_model.predict_queries(Queries(rows.features[other_indices]))
        misclassified = np.flatnonzero(
            (prediction.values.argmax(axis=1) != rows.targets[other_indices]) | np.isnan(prediction.values[:, 0])
        )
        if not len(misclassified):
            return condensed_model
        is_prototype[
            _select_nearest_misclassified(
                other_indices[misclassified],
                prediction.nearest_row_ids[misclassified],
                prediction.diagnostics[misclassified, MIN_DISTANCE],
            )
        ] = True


def _select_fcnn_prototypes(rows: StoredRows, distance: Distance, n_jobs: int | None) -> BoolArray:
    """Return a mask of prototypes such that every other row's nearest prototype has that row's class (FCNN).

    Each round searches only the prototypes that the previous round added.
    """
    is_prototype = np.zeros(len(rows), np.bool_)
    nearest_prototypes = np.zeros(len(rows), np.int64)
    distances = np.full(len(rows), np.inf)
    new_prototypes = np.unique(rows.targets, return_index=True)[1]
    while len(new_prototypes):
        is_prototype[new_prototypes] = True
        new_distances, new_indices = create_searcher(
            rows.features[new_prototypes], distance, n_jobs=n_jobs
        ).find_nearest(rows.features, 1, radius=distances)
        is_nearer = new_distances[:, 0] < distances
        nearest_prototypes[is_nearer], distances[is_nearer] = (
            new_prototypes[new_indices[is_nearer, 0]],
            new_distances[is_nearer, 0],
        )
        misclassified = np.flatnonzero((rows.targets[nearest_prototypes] != rows.targets) & ~is_prototype)
        new_prototypes = _select_nearest_misclassified(
            misclassified, nearest_prototypes[misclassified], distances[misclassified]
        )
    return is_prototype


def _select_nearest_misclassified(
    misclassified_indices: IntArray, nearest_prototypes: IntArray, distances: FloatArray
) -> IntArray:
    """Return, for each distinct prototype in `nearest_prototypes`, the index of its nearest misclassified row.

    The three arrays have one element per misclassified row.
    """
    order = np.argsort(distances, kind="stable")
    return misclassified_indices[order[np.unique(nearest_prototypes[order], return_index=True)[1]]]


def _apply_wilson_editing(model: Model, predictor: KNNPredictor) -> BoolArray:
    """Return a mask of the rows that Wilson's editing keeps: those that leave-one-out kNN does not misclassify.

    A class that would lose every row keeps them all.
    """
    rows = model.rows
    editing_model = _build_subset_model(
        model, selection=None, predictor=replace(predictor, k=max(predictor.k, MIN_EDITING_NEIGHBORS))
    )
    values = editing_model.predict_queries(Queries.from_stored_rows(rows)).values
    is_consistent = (values.argmax(axis=1) == rows.targets) | np.isnan(values[:, 0])
    return is_consistent | ~np.isin(rows.targets, rows.targets[is_consistent])


def _select_round_count(tolerance: float, model: Model, fold_models: FoldModels) -> tuple[int, Holdout]:
    """Return the number of thinning rounds before the held-out error first exceeds its limit, and their holdout.

    The error is the RMSE or the root Brier score of `fold_models`, and the limit is 1 + `tolerance` times its value
    before thinning.
    """
    scorer = next(iter(get_scorers(model.class_count).values()))
    holdout_indices = [row_indices for _, row_indices in fold_models]
    max_error, best = np.inf, None
    for round_count, thinned_models in enumerate(
        zip(*(_iter_thinned_models(fold_model) for fold_model, _ in fold_models), strict=False)
    ):
        holdout = _predict_holdout(model, list(zip(thinned_models, holdout_indices, strict=True)))
        if not len(holdout.rows):
            break
        error = np.sqrt(
            np.average(scorer.compute_losses(holdout.values, holdout.rows.targets), weights=holdout.rows.weights)
        )
        max_error = max_error if round_count else error * (1 + tolerance)
        if error > max_error:
            break
        best = round_count, holdout
    if best is None:
        raise NearkinError(
            "Cannot condense: no held-out row has an eligible neighbour, so the error cannot be estimated."
        )
    return best


def _iter_thinned_models(model: Model) -> Iterator[Model]:
    """Yield `model`, and then successively smaller models, each without the most redundant rows of the last.

    A row is redundant if another is close to it. Dropping the least influential rows instead would keep those whose
    noise happens to fit the others. A classic model's k is tuned again in each round.
    """
    rows, thinned_model = model.rows, model
    kept_indices, is_representative = np.arange(len(rows)), _find_level_representatives(rows, model.schema)
    while len(kept_indices) > 2 * max(1, model.class_count):
        yield thinned_model
        order = np.argsort(-_rank_by_retention_priority(thinned_model, is_representative[kept_indices]), kind="stable")
        kept_indices = kept_indices[np.sort(order[: int(len(kept_indices) * (1 - THINNING_FRACTION))])]
        thinned_model = _build_subset_model(model, kept_indices, thinned_model.predictor)
        if not get_model_family(model).is_trained_on_targets:
            thinned_model = _tune_n_neighbors(thinned_model, rows)
    yield thinned_model


def _tune_n_neighbors(condensed_model: Model, all_rows: StoredRows) -> Model:
    """Return `condensed_model` with the k, up to its current k + 1, of least leave-one-out RMSE on `all_rows`."""
    assert isinstance(condensed_model.predictor, KNNPredictor)
    candidates = [
        replace(condensed_model.predictor, k=k)
        for k in range(1, min(condensed_model.predictor.k + 1, len(condensed_model.rows)) + 1)
    ]
    queries, scorer = Queries.from_stored_rows(all_rows), get_scorers(0)["rmse"]
    losses, _ = compute_fold_losses(
        store=condensed_model.store,
        predictors=candidates,
        queries=queries,
        y_true=all_rows.targets,
        score=scorer,
        fold_weights=all_rows.weights[:, None],
    )
    return replace(condensed_model, predictor=candidates[int(losses.argmin())])


def _rank_by_retention_priority(model: Model, is_representative: BoolArray) -> IntArray:
    """Return each row's priority for being kept; thinning drops the lowest first.

    Priority rises with the row's weight times its nearest-neighbor distance and, for a classifier, with the impurity of
    its vote. Level representatives (`is_representative`) and one row of each class rank highest.
    """
    row_count = len(model.rows)
    prediction = model.predict_queries(Queries.from_stored_rows(model.rows))
    removal_costs = prediction.diagnostics[:, MIN_DISTANCE] * model.rows.weights
    # Far from a class boundary, sparser rows suffice.
    if model.class_count:
        removal_costs *= np.sqrt(1.01 - (prediction.values**2).sum(axis=1))
    ranks = np.argsort(np.argsort(removal_costs, kind="stable"))
    # Promote a row whose nearest neighbor ranks lower, so that the two are not dropped together.
    ranks += row_count * (ranks[model.store.row_id_lookup.find_row_indices(prediction.nearest_row_ids)] < ranks)
    ranks += 2 * row_count * is_representative
    if model.class_count:  # Every class keeps a row.
        ranks[np.unique(model.rows.targets, return_index=True)[1]] = 4 * row_count
    return ranks
