"""Imputation of missing values by a weighted vote of the nearest rows."""

from dataclasses import dataclass

import numpy as np

from nearkin._runtime import progress
from nearkin._runtime.blas_threads import limit_blas_threads
from nearkin._serialization import FloatArray, IntArray
from nearkin._store.conditions import Conditions
from nearkin._store.constraints import Queries
from nearkin._store.row_store import RowStore
from nearkin._store.unique_rows import ROW_COUNT
from nearkin._unsupervised.column_model import ColumnDonors, ColumnModel, DonorVotes
from nearkin._unsupervised.column_model_fit import fit_column_model
from nearkin._unsupervised.column_relations import ColumnDependencies, sample_indices
from nearkin._unsupervised.domains import ImputationEstimates, ValueDomain, fit_domain

MAX_DONORS = 50_000
# Donor stores and their indexes are cached between calls while all columns' stores total at most this many values.
_MAX_CACHED_VALUES = 20_000_000


@dataclass(frozen=True)
class ImputationSources:
    """The donors with the highest weights for each imputed value.

    Arrays have shape (n_values, source_count), and `values` has a last axis for the span. Unused entries have weight 0.
    """

    row_ids: IntArray
    counts: IntArray  # Number of rows merged into this donor, which differ only in the imputed column.
    weights: FloatArray
    values: FloatArray  # The donor's encoded value.


@dataclass(frozen=True)
class ImputedColumn:
    """The imputed values of one column, or of the two columns of a location."""

    span: slice
    row_indices: IntArray
    values: FloatArray  # (len(row_indices), span length); NaN if no donor is eligible or the label is unpredictable
    sources: ImputationSources
    unpredictable_count: int


class ColumnImputer:
    """Imputes encoded columns from the rows of `store`. Each column's model is fitted on first use and cached."""

    def __init__(self, store: RowStore, column_weights: FloatArray) -> None:
        self._store, self._dependencies = store, ColumnDependencies(store, column_weights)
        self._models: dict[int, tuple[ColumnModel, ValueDomain]] = {}
        self._donors: dict[int, ColumnDonors] = {}

    def impute_columns(self, queries: Queries, source_count: int = 0) -> list[ImputedColumn]:
        """Return an `ImputedColumn` for each modeled column with missing values in `queries`.

        Each lists up to `source_count` donors per value.
        """
        is_missing = [
            np.isnan(queries.features[:, standardizer.span]).any(axis=1)
            for standardizer in self._dependencies.standardizers
        ]
        target_indices = [target_index for target_index, row_mask in enumerate(is_missing) if row_mask.any()]
        imputed_columns = []
        with limit_blas_threads(), progress.report_progress("Filling columns", len(target_indices)) as advance:
            for target_index in target_indices:
                imputed_columns.append(
                    self._impute_column(target_index, queries, np.flatnonzero(is_missing[target_index]), source_count)
                )
                advance(1)
        return imputed_columns

    def _impute_column(
        self, target_index: int, queries: Queries, row_indices: IntArray, source_count: int
    ) -> ImputedColumn:
        """Impute the column of `standardizers[target_index]` for the queries at `row_indices`."""
        if target_index not in self._models:
            self._models[target_index] = self._fit_column(target_index)
        model, domain = self._models[target_index]
        donors = self._select_donors(target_index, queries.constraints.conditions)
        # The linear prediction is fitted on all rows, so it gets no weight if only some are eligible donors.
        is_restricted = bool(queries.constraints.conditions) or self._store.schema.time_index is not None
        linear_weight = 0 if is_restricted else domain.linear_weight
        estimates, sources = _predict_column(
            model, donors, queries.take(row_indices), source_count, linear_weight=linear_weight
        )
        values = domain.project_estimates(estimates)
        unpredictable_count = int((np.isnan(values) & ~np.isnan(estimates.values))[:, 0].sum())
        return ImputedColumn(donors.standardizer.span, row_indices, values, sources, unpredictable_count)

    def _fit_column(self, target_index: int) -> tuple[ColumnModel, ValueDomain]:
        """Fit the model and the value domain for the column of `standardizers[target_index]`."""
        model = fit_column_model(self._store, self._dependencies, target_index)
        donors = self._select_donors(target_index)

        def predict_held_out(count: int) -> tuple[ImputationEstimates, FloatArray]:
            holdout_indices = sample_indices(np.arange(len(donors.values)), count)
            queries = Queries.from_stored_rows(donors.store.rows.take(holdout_indices))
            return _predict_column(model, donors, queries, source_count=0)[0], donors.values[holdout_indices]

        feature_values = self._store.rows.features[:, donors.standardizer.span]
        column = self._store.schema.columns[donors.standardizer.span.start]
        return model, fit_domain(feature_values[~np.isnan(feature_values).any(axis=1)], column, predict_held_out)

    def _select_donors(self, target_index: int, conditions: Conditions = ()) -> ColumnDonors:
        """Return the donors of a column. They are cached if there are no `conditions` and _MAX_CACHED_VALUES allows."""
        if not conditions and target_index in self._donors:
            return self._donors[target_index]
        donors = ColumnDonors.from_store(
            self._store, self._dependencies.standardizers[target_index], MAX_DONORS, conditions
        )
        if (
            not conditions
            and donors.store.rows.features.size * len(self._dependencies.standardizers) <= _MAX_CACHED_VALUES
        ):
            self._donors[target_index] = donors
        return donors


def _predict_column(
    model: ColumnModel, donors: ColumnDonors, queries: Queries, source_count: int, linear_weight: float = 0
) -> tuple[ImputationEstimates, ImputationSources]:
    """Predict the donors' column for `queries`, and return the estimates and the top `source_count` donors of each.

    A category gets the level with the most weight. Other columns get the adjusted weighted mean, blended with the
    linear prediction by `linear_weight`.
    """
    standardizer, query_count, column_count = donors.standardizer, len(queries.features), donors.values.shape[1]
    shape = query_count, source_count
    estimates = ImputationEstimates(
        np.empty((query_count, column_count)), np.empty(query_count), np.zeros((query_count, column_count))
    )
    sources = ImputationSources(
        np.zeros(shape, np.int64), np.zeros(shape, np.int64), np.zeros(shape), np.zeros((*shape, column_count))
    )

    def record_votes(query_indices: IntArray, votes: DonorVotes) -> None:
        weights = votes.weights
        if standardizer.is_categorical:
            winning_levels = np.take_along_axis(
                votes.outputs[:, :, 0], votes.compute_level_weights().argmax(axis=1)[:, None], axis=1
            )
            values, weights = winning_levels, weights * (votes.outputs[:, :, 0] == winning_levels)
        else:
            means = votes.compute_weighted_mean(votes.get_adjusted_outputs(model.adjustment_fraction))
            values = standardizer.inverse_transform(means + linear_weight * (votes.linear_predictions - means))
            estimates.linear_predictions[query_indices] = standardizer.inverse_transform(votes.linear_predictions)
        estimates.values[query_indices] = np.where(votes.has_donor[:, None], values, np.nan)
        estimates.confidences[query_indices] = weights.sum(axis=1) / np.hypot(
            1, votes.batch.neighbors[0].distances[:, 0]
        )
        if source_count:
            top_donors = (
                np.arange(len(query_indices))[:, None],
                np.argsort(-weights, axis=1, kind="stable")[:, :source_count],
            )
            selection, donor_indices = (query_indices, slice(top_donors[1].shape[1])), votes.row_indices[top_donors]
            sources.row_ids[selection] = donors.store.rows.row_ids[donor_indices]
            sources.values[selection] = donors.values[donor_indices]
            sources.weights[selection] = weights[top_donors]
            sources.counts[selection] = votes.batch.neighbors[0].stats[..., ROW_COUNT][top_donors]

    model.query_donors(donors, queries, record_votes)
    return estimates, sources
