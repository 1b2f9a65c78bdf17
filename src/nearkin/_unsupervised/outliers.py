"""Outlier scores: each cell's tail probability given the rest of its row, combined into a score per row."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Self

import numpy as np
from scipy.special import betaln, stdtr

from nearkin._errors import NearkinError
from nearkin._runtime import progress
from nearkin._runtime.blas_threads import limit_blas_threads
from nearkin._schema.schema import UnseenLabel
from nearkin._serialization import BoolArray, FloatArray, IntArray
from nearkin._store.constraints import Queries
from nearkin._store.row_store import RowStore
from nearkin._store.unique_rows import TARGET_VARIANCE
from nearkin._unsupervised.column_model import ColumnDonors, ColumnModel, DonorVotes
from nearkin._unsupervised.column_model_fit import fit_column_model
from nearkin._unsupervised.column_relations import ColumnDependencies, sample_indices
from nearkin._unsupervised.exact_duplicates import ExactDuplicateFinder

MAX_DONORS = 20_000
_CALIBRATION_ROWS = 2000
# Student's t is unbounded but columns are not: a negative age is less probable than its residual suggests.
_OUT_OF_RANGE_PENALTY = 50
_MIN_CONSTANT_ROWS = 10  # With fewer rows, a column that has one exception is not treated as constant.
# In standard deviations. Keeps rounding errors from scoring high in a column that the others determine.
_MIN_SCALE = 0.02


@dataclass(frozen=True)
class OutlierScores:
    """The outlier scores of some rows and of their cells. Higher is more anomalous."""

    row_scores: FloatArray  # (n_rows,)
    cell_scores: FloatArray  # (n_rows, n_columns) -log10 of the tail probability; 0 if missing or not checked
    predictions: FloatArray  # (n_rows, n_columns) encoded value predicted from the other rows; NaN if none


@dataclass(frozen=True)
class _DonorResiduals:
    """The observed values of some rows in one column, compared with their donors' votes."""

    predictions: FloatArray  # (n_rows, span length); NaN for a row with no donor
    # (n_rows,) standardized distance from the prediction; for a category, the observed level's vote
    statistic: FloatArray
    # (n_rows,) weighted standard deviation of the donors; for a category, the total vote of the levels whose vote is at
    # most the observed level's
    reference: FloatArray

    @classmethod
    def from_queries(cls, model: ColumnModel, donors: ColumnDonors, queries: Queries, values: FloatArray) -> Self:
        """Predict the donors' column for `queries`, and compare it with the observed `values`."""
        standardizer = donors.standardizer
        residuals = cls(np.empty(values.shape), np.empty(len(values)), np.empty(len(values)))

        def record_categorical_votes(query_indices: IntArray, votes: DonorVotes) -> None:
            levels, level_weights = votes.outputs[:, :, 0], votes.compute_level_weights()
            observed_weights = (votes.weights * (levels == values[query_indices])).sum(axis=1)
            winning_levels = np.take_along_axis(levels, level_weights.argmax(axis=1)[:, None], axis=1)
            residuals.predictions[query_indices] = np.where(votes.has_donor[:, None], winning_levels, np.nan)
            residuals.statistic[query_indices] = observed_weights
            residuals.reference[query_indices] = (
                votes.weights * (level_weights <= observed_weights[:, None] + 1e-9)
            ).sum(axis=1)

        def record_numeric_votes(query_indices: IntArray, votes: DonorVotes) -> None:
            adjusted = votes.get_adjusted_outputs(model.adjustment_fraction)
            centers = votes.compute_weighted_mean(adjusted)
            variances = (adjusted - centers[:, None]) ** 2 + votes.batch.neighbors[0].stats[..., TARGET_VARIANCE, None]
            # Clip to the donors' range: a row far beyond all others is an outlier even if it fits the linear model.
            donor_outputs = np.where(votes.weights[:, :, None] > 0, votes.outputs, votes.outputs[:, :1])
            centers = np.clip(centers, donor_outputs.min(axis=1), donor_outputs.max(axis=1))
            residuals.predictions[query_indices] = np.where(
                votes.has_donor[:, None], standardizer.inverse_transform(centers), np.nan
            )
            residuals.statistic[query_indices] = np.linalg.norm(
                standardizer(values[query_indices], clip=False) - centers, axis=1
            )
            residuals.reference[query_indices] = np.sqrt(votes.compute_weighted_mean(variances).sum(axis=1))

        model.query_donors(
            donors, queries, record_categorical_votes if standardizer.is_categorical else record_numeric_votes
        )
        return residuals


@dataclass(frozen=True)
class _StudentTErrorModel:
    """A Student's t distribution of numeric residuals, with scale hypot(slope * donors' spread, min_scale)."""

    degrees_of_freedom: float
    slope: float
    min_scale: float

    @classmethod
    def fit(cls, residuals: _DonorResiduals, donors: ColumnDonors) -> Self:
        """Fit the three parameters to `residuals` by a grid search for the maximum likelihood."""
        steps = np.diff(np.unique(donors.standardizer(donors.values)[:, 0]))
        lower_bound = max(_MIN_SCALE, float(np.median(steps)) / 4 if len(steps) else 0)
        min_scales = np.unique(
            np.maximum(lower_bound, np.mean(residuals.statistic) * np.array([0.05, 0.1, 0.2, 0.4, 0.7, 1.0]))
        )
        candidates = [
            cls(*parameters)
            for parameters in product((2.0, 3.0, 5.0, 10.0), (0.1, 0.3, 0.5, 0.7, 0.9, 1.2), min_scales)
        ]
        return max(candidates, key=lambda candidate: candidate._compute_log_likelihood(residuals))

    def _compute_scales(self, residuals: _DonorResiduals) -> FloatArray:
        """Return the scale of the t distribution for each row of `residuals`."""
        return np.hypot(self.slope * residuals.reference, self.min_scale)

    def _compute_log_likelihood(self, residuals: _DonorResiduals) -> float:
        """Return the mean log density of `residuals`."""
        scales, dof = self._compute_scales(residuals), self.degrees_of_freedom
        decay = (dof + 1) / 2 * np.log1p((residuals.statistic / scales) ** 2 / dof)
        return float(-np.mean(decay + np.log(scales)) - np.log(dof) / 2 - betaln(0.5, dof / 2))

    def compute_tail_probabilities(self, residuals: _DonorResiduals, values: FloatArray) -> FloatArray:
        """Return each residual's two-sided tail probability. `values` is unused; the categorical model needs it."""
        return 2 * stdtr(self.degrees_of_freedom, -residuals.statistic / self._compute_scales(residuals))


@dataclass(frozen=True)
class _CategoricalErrorModel:
    """A mixture in which a level follows the column's frequencies with probability `marginal_weight`, else the vote."""

    marginal_weight: float
    is_singleton: BoolArray  # (n_levels + 1,) whether at most one row has the level; the last is for unseen levels
    marginal_tail_probabilities: FloatArray  # (n_levels + 1,) total frequency of the levels that are no more frequent

    @classmethod
    def fit(cls, residuals: _DonorResiduals, donors: ColumnDonors, values: FloatArray) -> Self:
        """Fit `marginal_weight` to the observed level codes `values` by a grid search for the maximum likelihood."""
        counts = np.append(np.bincount(donors.values[:, 0].astype(np.int64)), 0)
        frequencies = counts / counts.sum()
        sorted_values = np.sort(frequencies)
        # Good-Turing estimate: an unseen level is as probable as all singleton levels together.
        unseen_probability = (np.count_nonzero(counts == 1) + 0.5) / (counts.sum() + 1)
        marginal_tails = np.maximum(
            np.cumsum(sorted_values)[np.searchsorted(sorted_values, frequencies, side="right") - 1], unseen_probability
        )
        marginal_weights = np.geomspace(0.01, 1, 9)[:, None]
        observed_frequencies = frequencies[values[:, 0].astype(np.int64)]
        log_likelihoods = np.log(
            (1 - marginal_weights) * residuals.statistic + marginal_weights * observed_frequencies
        ).sum(axis=1)
        return cls(float(marginal_weights[log_likelihoods.argmax(), 0]), counts <= 1, marginal_tails)

    def compute_tail_probabilities(self, residuals: _DonorResiduals, values: FloatArray) -> FloatArray:
        """Return, for each level code in `values`, the probability of a level at most as probable."""
        levels = np.minimum(values[:, 0], len(self.marginal_tail_probabilities) - 1).astype(np.int64)
        marginal_tails = self.marginal_tail_probabilities[levels]
        tails = (1 - self.marginal_weight) * residuals.reference + self.marginal_weight * marginal_tails
        # No vote can predict a level that no other row has, so its tail probability is at least the marginal one.
        return np.where(self.is_singleton[levels], np.maximum(tails, marginal_tails), tails)


def _compute_range_excess(values: FloatArray, known_values: FloatArray) -> FloatArray:
    """Return how far each of `values` lies outside the middle 98% of `known_values`, in widths of that range."""
    sorted_values, half_values = np.sort(known_values / 2), values / 2  # Halved to avoid overflow.
    low, high = np.quantile(sorted_values, [0.01, 0.99], method="nearest")
    median = sorted_values[len(sorted_values) // 2]
    exception_count = np.count_nonzero(sorted_values != median)
    with np.errstate(over="ignore"):
        # A constant column has zero range. Its exceptions divide the excess, so a rare flag gets little.
        if low < high and (exception_count > 1 or len(sorted_values) < _MIN_CONSTANT_ROWS):
            excess = np.maximum(low - half_values, half_values - high) / (high - low)
        else:
            ratios = np.maximum(np.abs(half_values - median) / (abs(median) or 0.5), 1)
            excess = (half_values != median) * ratios / max(exception_count, 1)
    return np.clip(excess, 0, 1e9)


class OutlierScorer:
    """Scores rows by predicting each of their cells from the stored rows. Column models are fitted on first use."""

    def __init__(self, store: RowStore, column_weights: FloatArray) -> None:
        # Retain only the first row of each set of duplicate records.
        self._duplicate_finder = ExactDuplicateFinder(store.rows.features[:, store.schema.source_indices])
        self._originals = self._duplicate_finder.find_originals(store.rows.features[:, store.schema.source_indices])
        is_retained = (self._originals < 0) | (self._originals == np.arange(store.row_count))
        self._store = store if is_retained.all() else store.with_rows(store.rows.take(is_retained))
        self._column_weights = column_weights
        self._dependencies = ColumnDependencies(self._store, column_weights, robust=True)
        self._models: dict[int, tuple[ColumnModel, _StudentTErrorModel | _CategoricalErrorModel]] = {}

    def score_queries(self, queries: Queries, unseen_labels: Sequence[UnseenLabel] = ()) -> OutlierScores:
        """Score each query as -log10 of the weighted harmonic mean of its cells' tail probabilities.

        Cells in `unseen_labels` are NaN in `queries`, but are scored as rarer than any stored value.
        """
        features, standardizers = queries.features, self._dependencies.standardizers
        if not any(self._column_weights[standardizer.span.start] for standardizer in standardizers):
            raise NearkinError("No column can be checked: outliers need numbers, categories, dates or places.")
        queries, is_unseen = self._exclude_originals(queries), np.zeros(features.shape, np.bool_)
        index_by_name = {column.name: column_index for column_index, column in enumerate(self._store.schema.columns)}
        for (
            unseen_label
        ) in unseen_labels:  # A new level of an ordered category has no rank, so it is encoded as missing.
            is_unseen[unseen_label.row_index, index_by_name[unseen_label.column]] = True
        cell_scores, predictions = np.zeros(features.shape), np.full(features.shape, np.nan)
        inverse_tail_sums, total_weights = np.zeros(len(features)), np.zeros(len(features))
        with limit_blas_threads(), progress.report_progress("Checking columns", len(standardizers)) as advance:
            for target_index, standardizer in enumerate(standardizers):
                row_indices = np.flatnonzero(
                    ~np.isnan(features[:, standardizer.span]).any(axis=1) | is_unseen[:, standardizer.span.start]
                )
                if len(row_indices) and (weight := self._column_weights[standardizer.span.start]):
                    tails, predictions[row_indices, standardizer.span] = self._compute_tail_probabilities(
                        target_index, queries.take(row_indices)
                    )
                    tails[is_unseen[row_indices, standardizer.span.start]] = 0.5 / (self._store.row_count + 1)
                    cell_scores[row_indices, standardizer.span.start] = -np.log10(tails)
                    inverse_tail_sums[row_indices] += weight / tails
                    total_weights[row_indices] += weight
                advance(1)
        means = np.divide(inverse_tail_sums, total_weights, out=np.ones(len(features)), where=total_weights > 0)
        return OutlierScores(np.log10(means), cell_scores, predictions)

    def _exclude_originals(self, queries: Queries) -> Queries:
        """Return `queries` with `own_row_ids` set so that none is predicted from the stored row it duplicates."""
        if (own_row_ids := queries.constraints.own_row_ids) is None:
            own_row_ids = self._duplicate_finder.find_originals(queries.features[:, self._store.schema.source_indices])
        else:
            own_row_ids = np.where(self._originals[own_row_ids] < 0, own_row_ids, self._originals[own_row_ids])
        return queries._replace(constraints=replace(queries.constraints, own_row_ids=own_row_ids))

    def _compute_tail_probabilities(self, target_index: int, queries: Queries) -> tuple[FloatArray, FloatArray]:
        """Return the tail probabilities, shape (n_queries,), and predictions for `standardizers[target_index]`.

        A value outside a linear column's usual range has its probability reduced further.
        """
        standardizer = self._dependencies.standardizers[target_index]
        donors = ColumnDonors.from_store(self._store, standardizer, MAX_DONORS, queries.constraints.conditions)
        values = queries.features[:, standardizer.span]
        if standardizer.has_variance:
            if target_index not in self._models:
                self._models[target_index] = self._fit_column(target_index)
            model, error_model = self._models[target_index]
            residuals = _DonorResiduals.from_queries(model, donors, queries, values)
            tails = np.where(
                np.isnan(residuals.predictions[:, 0]), 1.0, error_model.compute_tail_probabilities(residuals, values)
            )
            predictions = residuals.predictions
        else:
            predictions = donors.values[:1]
            tails = np.where((values != predictions).any(axis=1), 1 / (len(donors.values) + 1), 1.0)
        if self._store.schema.columns[standardizer.span.start].is_linear:
            tails /= 1 + _OUT_OF_RANGE_PENALTY * _compute_range_excess(values[:, 0], donors.values[:, 0])
        return np.clip(tails, 1e-99, 1), predictions

    def _fit_column(self, target_index: int) -> tuple[ColumnModel, _StudentTErrorModel | _CategoricalErrorModel]:
        """Fit the model of `standardizers[target_index]`, and an error model of its leave-one-out residuals."""
        model = fit_column_model(self._store, self._dependencies, target_index)
        donors = ColumnDonors.from_store(self._store, self._dependencies.standardizers[target_index], MAX_DONORS)
        calibration_indices = sample_indices(np.arange(len(donors.values)), _CALIBRATION_ROWS)
        values = donors.values[calibration_indices]
        residuals = _DonorResiduals.from_queries(
            model, donors, Queries.from_stored_rows(donors.store.rows.take(calibration_indices)), values
        )
        if donors.standardizer.is_categorical:
            return model, _CategoricalErrorModel.fit(residuals, donors, values)
        return model, _StudentTErrorModel.fit(residuals, donors)
