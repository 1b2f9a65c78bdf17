"""The fitted model: stored rows with targets, and a predictor that votes among them."""

import math
from collections.abc import Callable, Iterator
from copy import deepcopy
from dataclasses import dataclass, field, fields, replace
from typing import Any, Protocol, Self, TypeVar

import numpy as np

from nearkin._core.cross_fitting import CrossFit
from nearkin._core.fit_metadata import FitMetadata
from nearkin._core.predictions import (
    FORECAST_HORIZON,
    GROSS_ADJUSTMENT,
    UNKNOWN_IMPORTANCE,
    UNMET_CONDITION_INDEX,
    AlternativeSums,
    Holdout,
    Prediction,
    VoteReducer,
    compute_prediction,
    pool_completions,
)
from nearkin._core.predictor import NeighborPredictor
from nearkin._core.target_outliers import compute_target_bounds
from nearkin._core.uncertainty.calibration import Calibration
from nearkin._runtime.cached_property import cached_property
from nearkin._runtime.lru_cache import LRUCache
from nearkin._schema.schema import Schema
from nearkin._schema.target import Target
from nearkin._search.searcher import create_searcher
from nearkin._serialization import FloatArray, IntArray
from nearkin._store.conditions import Conditions
from nearkin._store.constraints import NeighborConstraints, Queries, RowLabels
from nearkin._store.empty_results import find_unmet_conditions
from nearkin._store.imputation.donors import DONOR_COUNT
from nearkin._store.imputation.imputer import MAX_COMPLETIONS, ImputationPolicy, QueryImputer
from nearkin._store.neighbor_index import FilteredIndex, RowIndex
from nearkin._store.records import UNBOUNDED, StoredRows, is_within_bounds, sample_evenly
from nearkin._store.row_store import RowStore

MIN_VALIDATED_MISSING_COUNT = 5  # stored rows that must lack a column for validation to cover its missing values
DISTANCE_SAMPLE_SIZE = 100  # rows
CALIBRATION_CACHE_SIZE = 32  # filters
IMPUTATION_BATCH_SIZE = 1 << 16  # completions; bounds their memory and that of the donors
MAX_CACHED_VALUES = 1 << 20  # array elements in the cached query features and predicted values

Result = TypeVar("Result")


class ValidationStrategy(Protocol):
    """The source of a model's out-of-sample predictions and its conformal calibration."""

    def predict_holdout(self, model: "Model") -> Holdout | None:
        """Return out-of-sample predictions for some stored rows, or None if only a calibration was kept."""

    def get_calibration(self, model: "Model") -> Calibration:
        """Return the calibration of `model`, fitting it if necessary."""


@dataclass(eq=False)
class Model:
    """An immutable fitted model: a row store, a predictor and a validation strategy.

    An update creates a new model. Everything else is derived from the fields on first use, and cached.
    """

    store: RowStore
    target: Target
    predictor: NeighborPredictor
    validation: ValidationStrategy
    next_row_id: int  # the ID of the next added row
    class_weights: FloatArray | None = None  # (n_classes,); already multiplied into `rows.weights`
    metadata: FitMetadata = field(default_factory=FitMetadata)
    cross_fit: CrossFit | None = None
    imputation: ImputationPolicy = field(default_factory=ImputationPolicy)
    match_prior_count: float = math.inf  # see exact_matches.py; infinity gives exact matches no extra weight
    conditions: Conditions = ()  # the filter that every neighbor must satisfy; see filtered_model.py
    source_model: "Model | None" = None  # for a filtered model, the model that the filter was applied to
    _cached_prediction: tuple[Queries, Prediction] | None = field(default=None, init=False, repr=False)

    @property
    def schema(self) -> Schema:
        return self.store.schema

    @property
    def rows(self) -> StoredRows:
        return self.store.rows

    @property
    def class_count(self) -> int:
        """The number of classes; 0 for a regressor."""
        return self.store.class_count

    @property
    def n_neighbors(self) -> int | None:
        """The predictor's `n_neighbors` or `comparables` setting, or None if it has neither."""
        settings = self.predictor.describe_settings()
        return settings.get("n_neighbors", settings.get("comparables"))

    @property
    def uses_query_labels(self) -> bool:
        """Whether a prediction depends on the query's value in the `id` column, so that encoding must read it."""
        return self.schema.id_column is not None and self.predictor.traits.selects_neighbors

    @property
    def unfiltered_model(self) -> "Model":
        """This model without its filter."""
        return self.source_model or self

    @cached_property
    def index(self) -> RowIndex:
        """The neighbor index of the stored rows, restricted to those that satisfy `conditions`."""
        return FilteredIndex(self._unfiltered_index, self.conditions) if self.conditions else self._unfiltered_index

    @cached_property
    def _unfiltered_index(self) -> RowIndex:
        return self.store.get_index(self.predictor.embedding, self.predictor.traits.merges_duplicates)

    @cached_property
    def imputer(self) -> QueryImputer:
        """The imputer for unknown values in queries."""
        return self.store.get_imputer(self.imputation, self.predictor.importances)

    @cached_property
    def holdout(self) -> Holdout | None:
        """The out-of-sample predictions of the validation rows, or None if only a calibration was kept."""
        return self.validation.predict_holdout(self)

    @cached_property
    def calibration(self) -> Calibration:
        """The conformal calibration and error estimates."""
        return self.validation.get_calibration(self)

    @cached_property
    def filtered_calibrations(self) -> LRUCache[Conditions, Calibration]:
        """The cache of this model's calibrations under recently used filters."""
        return LRUCache(CALIBRATION_CACHE_SIZE)

    @cached_property
    def target_outliers(self) -> StoredRows:
        """The stored rows whose targets look mistyped, sorted by row ID, whether or not they can be neighbors."""
        if self.source_model and self.source_model.store is self.store:
            return self.source_model.target_outliers
        bounds = self.store.target_bounds
        if bounds == UNBOUNDED and not self.class_count:
            bounds = compute_target_bounds(self.rows)
        outliers = self.rows.take(~is_within_bounds(bounds, self.rows.targets))
        return outliers.take(np.argsort(outliers.row_ids))

    @cached_property
    def unlearned_levels(self) -> dict[int, FloatArray]:
        """The level codes in added rows that the predictor has no fitted parameters for, by column index."""
        added_features = self.rows.features[len(self.rows) - self.metadata.added_row_count :]
        is_unlearned = self.predictor.find_unlearned_levels(added_features)
        return {
            index: np.unique(added_features[is_unlearned[:, index], index])
            for index in np.flatnonzero(is_unlearned.any(axis=0)).tolist()
        }

    @cached_property
    def mean_pairwise_distance(self) -> float:
        """The mean distance between two rows of a sample, averaged over the metric spaces by weight; never 0."""
        predictor, sample = self.predictor, sample_evenly(np.arange(len(self.rows)), DISTANCE_SAMPLE_SIZE)
        spaces = (
            predictor.traits.space_weights,
            predictor.embedding.distances,
            predictor.embedding.embed_rows(self.rows.features[sample]).coordinates,
        )
        total = 0.0
        for space_weight, distance, points in zip(*spaces, strict=False):
            distances, _ = create_searcher(points, distance, n_jobs=1).find_nearest(
                np.asarray(points, np.float64), len(points)
            )
            total += space_weight * np.sum(
                distances / max(len(points) * (len(points) - 1), 1), where=np.isfinite(distances)
            )
        return float(total) or np.finfo(np.float32).tiny.item()

    def get_cached(self, compute: Callable[[Self], Result]) -> Result:
        """Return `compute(self)`, which is evaluated once for each model. `compute` itself is the cache key."""
        if compute not in self._cached_results:
            self._cached_results[compute] = compute(self)
        return self._cached_results[compute]

    @cached_property
    def _cached_results(self) -> dict[object, Any]:
        return {}

    def group_duplicate_records(self) -> Self:
        """Return a model in which duplicate records share a cross-validation group, or `self` if there are none.

        Use it to predict stored rows, so that a row is not predicted from its own duplicate.
        """
        return self._duplicates_grouped_model or self

    @cached_property
    def _duplicates_grouped_model(self) -> Self | None:
        """The result of `group_duplicate_records`, or None for `self`, which avoids a reference cycle."""
        store = self.store.with_duplicates_grouped()
        return None if store is self.store else replace(self, store=store)

    def expand_queries(self, queries: Queries) -> tuple[Queries, IntArray]:
        """Return every query that predicting `queries` searches for, and the index of the original of each."""
        return self.imputer.expand_queries(
            self.fill_missing_times(queries), self.conditions, keeps_donors=self.predictor.traits.selects_neighbors
        )

    def fill_missing_times(self, queries: Queries) -> Queries:
        """Return `queries`; for comparables, with each missing time replaced by the latest stored time."""
        time_index = self.schema.time_index
        if time_index is None or self.predictor.traits.grid_columns is None:
            return queries
        if not (is_missing := np.isnan(queries.features[:, time_index])).any():
            return queries
        features = queries.features.copy()
        features[is_missing, time_index] = self.store.statistics.maxima[time_index]
        return queries._replace(features=features)

    def predict_queries(self, queries: Queries, reducer: VoteReducer | None = None) -> Prediction:
        """Predict `queries`, pooling over multiple imputations of any unknown values.

        With `reducer`, the result has `reduced_votes`.
        """
        queries = self.fill_missing_times(queries)
        if (unknown := self.imputer.find_unknown_values(queries, self.conditions)) is None:
            return self._predict_without_imputation(queries, reducer)

        def iter_parts() -> Iterator[tuple[IntArray, Prediction]]:
            indices = np.setdiff1d(np.arange(len(queries.features)), unknown.query_indices, assume_unique=True)
            yield indices, self._predict_without_imputation(queries.take(indices), reducer)
            keeps_donors = self.predictor.traits.selects_neighbors
            batch_size = IMPUTATION_BATCH_SIZE // (DONOR_COUNT if keeps_donors else MAX_COMPLETIONS)
            for start in range(0, len(unknown.query_indices), batch_size):
                batch = slice(start, start + batch_size)
                indices, is_unknown = unknown.query_indices[batch], unknown.is_unknown[batch]
                completions = self.imputer.impute_queries(queries.take(indices), is_unknown, keeps_donors=keeps_donors)
                yield (
                    indices,
                    pool_completions(
                        completions,
                        self._predict_without_imputation,
                        reducer,
                        adjusts_targets=self.predictor.traits.adjusts_targets,
                    ),
                )

        return Prediction.from_parts(len(queries.features), iter_parts())

    def _predict_without_imputation(
        self, queries: Queries, reducer: VoteReducer | None, alternatives: AlternativeSums | None = None
    ) -> Prediction:
        """Predict `queries` as given, and fill in the diagnostics that depend on the model rather than the vote.

        Those are `UNKNOWN_IMPORTANCE`, `FORECAST_HORIZON` and `UNMET_CONDITION_INDEX`. See `compute_prediction` for
        `alternatives`.
        """
        prediction = compute_prediction(
            self.index,
            self.predictor,
            self.class_count,
            queries,
            match_prior_count=self.match_prior_count,
            reducer=reducer,
            alternatives=alternatives,
        )
        features, diagnostics = queries.features, prediction.diagnostics
        # Holdout errors do not cover missing values in a column that stored rows seldom lack.
        if (is_missing := np.isnan(features)).any():
            is_unvalidated = self.store.statistics.missing_counts < MIN_VALIDATED_MISSING_COUNT
            diagnostics[:, UNKNOWN_IMPORTANCE] = (is_missing * self.predictor.importances)[:, is_unvalidated].sum(
                axis=1
            )
        for column_index, levels in self.unlearned_levels.items():
            diagnostics[:, UNKNOWN_IMPORTANCE] += (
                np.isin(features[:, column_index], levels) * self.predictor.importances[column_index]
            )
        if (time_index := self.schema.time_index) is not None:
            origins = (
                self.store.statistics.maxima[time_index]
                if queries.constraints.forecast_origins is None
                else queries.constraints.forecast_origins
            )
            diagnostics[:, FORECAST_HORIZON] = np.fmax(features[:, time_index] - origins, 0)
        if self.conditions and len(empty_indices := np.flatnonzero(np.isnan(prediction.values[:, 0]))):
            empty_queries = queries.take(empty_indices).with_conditions(self.conditions)
            diagnostics[empty_indices, UNMET_CONDITION_INDEX] = find_unmet_conditions(
                self._unfiltered_index, empty_queries, len(self.predictor.neighbor_counts)
            ).condition_indices
        return prediction

    def predict(self, features: FloatArray, row_labels: RowLabels | None = None) -> Prediction:
        """Predict new rows from their encoded `features`, of shape (n_queries, n_columns).

        `row_labels` are the rows' values in the `id` column. A small batch is cached for `predict_cached`, so the
        caller must not mutate `features` or the result.
        """
        queries = Queries.from_new_rows(features, row_labels)
        prediction = self.predict_queries(queries)
        self._cached_prediction = (
            (queries, prediction) if features.size + prediction.values.size <= MAX_CACHED_VALUES else None
        )
        return prediction

    def predict_cached(self, features: FloatArray, row_labels: RowLabels | None = None) -> Prediction:
        """Return the last result of `predict` if its arguments were bitwise equal to these; otherwise call `predict`.

        Intervals and flags usually follow a prediction of the same rows, and then need no search.
        """
        if cached := self._cached_prediction:
            (cached_features, constraints), prediction = cached
            if np.array_equal(cached_features.view(np.int64), features.view(np.int64)) and np.array_equal(
                np.asarray(constraints.subject_labels, object), np.asarray(row_labels, object)
            ):
                return prediction
        return self.predict(features, row_labels)

    def predict_out_of_sample(
        self,
        features: FloatArray,
        own_row_ids: IntArray,
        reducer: VoteReducer | None = None,
        *,
        row_labels: RowLabels | None = None,
        use_forecast_origins: bool = False,
    ) -> Prediction:
        """Predict `features`, leaving each query that is a stored row out of its own prediction.

        `own_row_ids` (n_queries,) has the ID of the stored row that each query is, or -1 for a new row. With
        `use_forecast_origins` and a time column, a stored row uses only the rows up to its forecast origin.
        `row_labels` are the queries' values in the `id` column; a stored row has its stored label instead.
        """
        is_stored = own_row_ids >= 0
        if not is_stored.any() and not reducer:
            return self.predict(features, row_labels)
        new_prediction = self.predict_queries(Queries.from_new_rows(features, row_labels).take(~is_stored), reducer)
        if not is_stored.any():
            return new_prediction
        own_row_ids = own_row_ids[is_stored]
        queries = self.build_left_out_queries(own_row_ids, features[is_stored])
        if is_forecast := use_forecast_origins and self.schema.time_index is not None:
            queries = self.store.apply_forecast_origins(queries)
        # Each fold's predictor needs its own index of all rows. So if over 5% of the stored rows are queried, as by one
        # chunk of a large table, predict all of them once and cache the result.
        is_large_batch = (
            self.cross_fit and not reducer and 20 * len(own_row_ids) > self.store.row_count == len(self.rows)
        )
        if (
            is_large_batch
            and not is_forecast
            and np.array_equal(queries.features, self.store.get_rows_by_id(own_row_ids).features, equal_nan=True)
        ):
            stored_prediction = self._left_out_prediction.take(self.store.row_id_lookup.find_row_indices(own_row_ids))
        else:
            stored_prediction = self.predict_left_out(queries, reducer)
        return Prediction.from_parts(len(features), [(~is_stored, new_prediction), (is_stored, stored_prediction)])

    def build_left_out_queries(self, row_ids: IntArray, features: FloatArray | None = None) -> Queries:
        """Return the stored rows with `row_ids` as queries that exclude the row, its duplicate records and its group.

        `features`, if given, replaces the rows' own features.
        """
        return Queries.from_stored_rows(self.store.with_duplicates_grouped().get_rows_by_id(row_ids), features)

    def predict_left_out(self, queries: Queries, reducer: VoteReducer | None = None) -> Prediction:
        """Predict `queries` that are stored rows, each with the predictor that was fitted without its fold.

        Only `values`, `reduced_votes` and `GROSS_ADJUSTMENT` come from that predictor. Each fold has its own distance
        scale, so the other diagnostics come from the model's predictor.
        """
        return self.apply_fold_predictors(
            self.group_duplicate_records().predict_queries(queries, reducer), queries, reducer
        )

    def apply_fold_predictors(
        self, own_prediction: Prediction, queries: Queries, reducer: VoteReducer | None = None
    ) -> Prediction:
        """Return `predict_left_out`, given the grouped model's `own_prediction` of `queries`, which is not modified."""
        grouped_model = self.group_duplicate_records()
        prediction = own_prediction.take(np.arange(len(queries.features)))  # a copy
        for query_indices, model in self.iter_fold_models(queries.constraints):
            if model is not grouped_model:
                out_of_fold = model.predict_queries(queries.take(query_indices), reducer)
                prediction.values[query_indices] = out_of_fold.values
                prediction.diagnostics[query_indices, GROSS_ADJUSTMENT] = out_of_fold.diagnostics[:, GROSS_ADJUSTMENT]
                if prediction.reduced_votes is not None:
                    prediction.reduced_votes[query_indices] = out_of_fold.reduced_votes
        return prediction

    @cached_property
    def _left_out_prediction(self) -> Prediction:
        """The result of `predict_left_out` for every stored row, in storage order."""
        return self.predict_left_out(self.build_left_out_queries(self.rows.row_ids))

    def iter_fold_models(self, constraints: NeighborConstraints) -> Iterator[tuple[IntArray, "Model"]]:
        """Yield (query indices, model) pairs such that the model's predictor was not fitted on those queries.

        The queries are the stored rows `constraints.own_row_ids`. Every yielded model has its duplicate records
        grouped. Without `cross_fit`, there is one pair, with this model's own predictor.
        """
        assert constraints.own_row_ids is not None
        grouped_model = self.group_duplicate_records()
        if self.cross_fit is None:
            yield np.arange(len(constraints.own_row_ids)), grouped_model
            return
        folds = self.cross_fit.get_folds(
            constraints.own_row_ids, grouped_model.rows if self.metadata.added_row_count else None
        )
        for fold in np.unique(folds).tolist():
            model = grouped_model if fold < 0 else replace(grouped_model, predictor=self.cross_fit.predictors[fold])
            yield np.flatnonzero(folds == fold), model

    def get_predicted_labels(self, prediction: Prediction) -> np.ndarray:
        """Return each query's most probable class label. It is arbitrary where `prediction.values` is NaN."""
        assert self.target.classes is not None
        return self.target.classes[prediction.values.argmax(axis=1)]

    def __getstate__(self) -> dict[str, Any]:
        """Return the fields and any computed calibration. The other caches are rebuilt on demand."""
        field_names = {model_field.name for model_field in fields(self) if model_field.init}
        return {
            name: value
            for name, value in vars(self).items()
            if name in field_names or isinstance(value, Calibration)  # the only cached property that is pickled
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        # joblib unpickles read-only arrays, for which Numba would recompile every kernel. The store copies its own.
        self.predictor, self.cross_fit = deepcopy(self.predictor), deepcopy(self.cross_fit)
