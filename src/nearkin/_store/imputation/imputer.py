"""Multiple imputation of a query's unknown values.

The query is completed with the values of several donors, and its prediction is the weighted mean over the completions.
The variance between them is what the unknown values add to the error (Rubin's rules).
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nearkin._runtime.cached_property import cached_property
from nearkin._schema.schema import Schema
from nearkin._search.duplicates import compute_row_hashes
from nearkin._serialization import BoolArray, FloatArray, IntArray
from nearkin._store.conditions import Conditions, SameValueCondition, WindowCondition
from nearkin._store.constraints import Queries
from nearkin._store.imputation.donors import DONOR_COUNT, DonorPool, WeightedDonors, find_missing_spans
from nearkin._store.records import StoredRows, sample_evenly

MAX_COMPLETIONS = 8
MIN_RELATIVE_DONOR_WEIGHT = 0.05  # of the heaviest donor's; with `keeps_donors`, subtracted from every weight
MAX_POOL_ROWS, MAX_POOL_VALUES = 20_000, 1_000_000  # values are rows x spans
MAX_SPANS = 128  # the most important ones
MIN_IMPORTANCE = 0.002  # A query whose unknown spans have no more total importance is not imputed.
MIN_TESTED_IMPORTANCE = 0.02  # In a less important span, a missing value is treated as it was in training.
# If a larger fraction of rows have a unique level, held-out rows already measure the error for unseen levels.
MAX_SINGLETON_RATE = 0.02


class ImputationPolicy(NamedTuple):
    """The spans to impute, each given by its first column's index. The predictor handles other missing values."""

    always: tuple[int, ...] = ()
    # The predictor has learned the effect of a missing value in these, but only for rows like those that had one.
    if_atypical: tuple[int, ...] = ()
    # Those of `always` in which a donor's own missing value means absence, and is copied like any other value.
    optional: tuple[int, ...] = ()


class UnknownValues(NamedTuple):
    """The queries of a batch that need imputation."""

    query_indices: IntArray
    is_unknown: BoolArray  # (len(query_indices), n_spans), over the pool's spans


class Completions(NamedTuple):
    """Queries with their unknown values imputed, in one representative and several alternative ways."""

    representative: Queries  # each query, completed with its most typical donor if it has any
    alternatives: Queries  # the other completions
    query_indices: IntArray  # the query that each alternative completes, in ascending order
    weights: FloatArray  # of each alternative; the representative has the rest of its query's total of 1
    variance_factors: FloatArray  # for each query, the inflation for estimating a mean and variance from few donors


@dataclass(frozen=True, eq=False)
class QueryImputer:
    """Multiple imputation of queries from `rows`. Construction is cheap: the donor pool is built on first use."""

    schema: Schema
    rows: StoredRows
    importances: FloatArray  # (n_columns,)
    policy: ImputationPolicy
    n_jobs: int | None = None

    @cached_property
    def _sample(self) -> StoredRows:
        """The pool's rows: a systematic sample of `rows`, in canonical (pseudo-random) order."""
        row_count = min(MAX_POOL_ROWS, MAX_POOL_VALUES // min(len(self.schema.spans), MAX_SPANS))
        return self.rows.take(sample_evenly(self.rows.compute_canonical_order(self.schema), row_count))

    @cached_property
    def _span_importances(self) -> dict[range, float]:
        """The importance of each span in the pool: the MAX_SPANS most important that are not entirely missing."""
        spans = self.schema.spans
        importances = np.add.reduceat(self.importances, [span.start for span in spans])
        usable_indices = np.flatnonzero(~find_missing_spans(self._sample.features, spans).all(axis=0))
        selected_indices = np.sort(usable_indices[np.argsort(-importances[usable_indices], kind="stable")[:MAX_SPANS]])
        return {spans[index]: float(importances[index]) for index in selected_indices}

    @cached_property
    def _pool(self) -> DonorPool:
        importances = np.array(list(self._span_importances.values()))
        spans = list(self._span_importances)
        is_optional, is_conditional = (
            np.isin([span.start for span in spans], starts)
            for starts in (self.policy.optional, self.policy.if_atypical)
        )
        return DonorPool(self.schema, self._sample, spans, importances, is_optional, is_conditional, self.n_jobs)

    @cached_property
    def _level_columns(self) -> tuple[IntArray, IntArray]:
        """The indices of the imputed columns that accept new levels, and the number of levels of each at fit."""
        imputed_indices = self.policy.always + self.policy.if_atypical
        columns = [index for index in imputed_indices if self.schema.columns[index].accepts_new_levels]
        return np.array(columns, np.int64), np.array([len(self.schema.columns[index].levels) for index in columns])

    @cached_property
    def _singleton_rates(self) -> FloatArray:
        """For each of `_level_columns`, the Good-Turing estimate of the probability of an unseen level."""
        columns = (self.rows.features[:, index] for index in self._level_columns[0])
        counts = (np.bincount(codes[~np.isnan(codes)].astype(np.int64)) for codes in columns)
        return np.array([np.count_nonzero(level_counts == 1) for level_counts in counts]) / len(self.rows)

    def find_unknown_values(self, queries: Queries, conditions: Conditions = ()) -> UnknownValues | None:
        """Return the queries and the spans that need imputation under `policy`, or None if there are none.

        A column in a `same` or `within` condition is never imputed. Nor is a query that equals another stored row, or
        one whose unknown spans have a total importance of at most MIN_IMPORTANCE.
        """
        features = queries.features
        if not any(self.policy) or not np.isnan(masked_features := self._mask_unseen_values(features)).any():
            return None
        spans, importances = list(self._span_importances), np.array(list(self._span_importances.values()))
        filtered_columns = {
            self.schema.get_span(condition.column_index).start
            for condition in conditions
            if isinstance(condition, SameValueCondition | WindowCondition)
        }
        is_always, is_conditional = (
            np.isin([span.start for span in spans], list(set(span_starts) - filtered_columns))
            for span_starts in (self.policy.always, self.policy.if_atypical)
        )
        is_unknown = find_missing_spans(masked_features, spans) & (is_always | is_conditional)
        is_missing = find_missing_spans(features, spans) & is_conditional
        if is_missing.any():  # A row that omits most of its columns has not said that it has no garage.
            is_missing &= ~self._pool.is_partial(find_missing_spans(features, spans))[:, None]
        is_unknown &= ~is_missing
        is_missing &= importances > MIN_TESTED_IMPORTANCE
        if is_missing.any():
            tested_indices = np.ix_(is_missing.any(axis=1), is_missing.any(axis=0))
            is_unknown[tested_indices] |= is_missing[tested_indices] & self._pool.find_atypical_missing(
                masked_features[tested_indices[0][:, 0]], tested_indices[1][0]
            )
        query_indices = np.flatnonzero((is_unknown * importances).sum(axis=1) > MIN_IMPORTANCE)
        query_indices = query_indices[~self._find_exact_matches(queries.take(query_indices))]
        return UnknownValues(query_indices, is_unknown[query_indices]) if len(query_indices) else None

    def impute_queries(self, queries: Queries, is_unknown: BoolArray, *, keeps_donors: bool = False) -> Completions:
        """Return up to MAX_COMPLETIONS weighted completions of each of `queries`.

        `is_unknown`, shape (n_queries, n_spans), marks the spans to impute, as returned by `find_unknown_values`.
        With `keeps_donors`, each distinct donor value is a completion, so their mean is continuous in the known values.
        """
        spans, features = self._pool.spans, queries.features
        donors = self._pool.find_donors(queries, is_unknown)
        query_indices, donor_indices, weights, is_representative = _stratify_donors(donors, keeps_donors)
        concentrations = np.minimum((donors.weights**2).sum(axis=1), 0.5)  # 1 / the effective number of donors
        is_filled = np.zeros((len(query_indices), features.shape[1]), np.bool_)
        for index in np.flatnonzero(is_unknown.any(axis=0)):
            is_filled[:, spans[index].start : spans[index].stop] = is_unknown[query_indices, index, None]
        completed = np.where(is_filled, self._pool.rows.features[donor_indices], queries.features[query_indices])
        representative = queries.features.copy()
        representative[query_indices[is_representative]] = completed[is_representative]
        alternative_indices = np.flatnonzero(~is_representative)
        alternative_indices = alternative_indices[np.argsort(query_indices[alternative_indices], kind="stable")]
        alternatives = queries.take(query_indices[alternative_indices])._replace(
            features=completed[alternative_indices]
        )
        return Completions(
            representative=queries._replace(features=representative),
            alternatives=alternatives,
            query_indices=query_indices[alternative_indices],
            weights=weights[alternative_indices],
            variance_factors=(1 + concentrations) / (1 - concentrations),
        )

    def expand_queries(
        self, queries: Queries, conditions: Conditions, *, keeps_donors: bool
    ) -> tuple[Queries, IntArray]:
        """Return every query that predicting `queries` searches for, and the index of the original of each.

        The result has `queries` with their representative completions, followed by the alternative completions.
        """
        query_indices = np.arange(len(queries.features))
        if (unknown := self.find_unknown_values(queries, conditions)) is None:
            return queries, query_indices
        completions = self.impute_queries(
            queries.take(unknown.query_indices), unknown.is_unknown, keeps_donors=keeps_donors
        )
        features = queries.features.copy()
        features[unknown.query_indices] = completions.representative.features
        query_indices = np.r_[query_indices, unknown.query_indices[completions.query_indices]]
        return queries.take(query_indices)._replace(
            features=np.r_[features, completions.alternatives.features]
        ), query_indices

    def _find_exact_matches(self, queries: Queries) -> BoolArray:
        """Return a mask of the queries that equal another stored row, including its missing values.

        Imputing those queries would lose the exact match.
        """
        hashes, own_row_ids = compute_row_hashes(queries.features), queries.constraints.own_row_ids
        starts, stops = (np.searchsorted(self._incomplete_hashes, hashes, side) for side in ("left", "right"))
        return stops - starts > (0 if own_row_ids is None else own_row_ids >= 0)

    @cached_property
    def _incomplete_hashes(self) -> np.ndarray:
        """The sorted hashes of the stored rows that have a missing value."""
        return np.sort(compute_row_hashes(self.rows.features[np.isnan(self.rows.features).any(axis=1)]))

    def _mask_unseen_values(self, features: FloatArray) -> FloatArray:
        """Return `features` with NaN for each category unseen at fit, and for each new text with no known term.

        Unseen categories are kept in a column whose singleton rate exceeds MAX_SINGLETON_RATE. The input is unchanged.
        """
        columns, level_counts = self._level_columns
        if not len(columns) or not (is_unseen := features[:, columns] >= level_counts).any():
            return features
        features = features.copy()
        for index in np.flatnonzero(is_unseen.any(axis=0)):
            span = self.schema.get_span(columns[index])
            if len(span) > 1:
                features[is_unseen[:, index] & ~features[:, span.start + 1 : span.stop].any(axis=1), span.start] = (
                    np.nan
                )
            elif self._singleton_rates[index] <= MAX_SINGLETON_RATE:
                features[is_unseen[:, index], span.start] = np.nan
        return features


def _stratify_donors(donors: WeightedDonors, keeps_donors: bool) -> tuple[IntArray, IntArray, FloatArray, BoolArray]:
    """Reduce each query's donors to at most MAX_COMPLETIONS strata: one for each value, or else of equal weight.

    With `keeps_donors` there is one for each value, however many, except those of negligible weight.

    Return four arrays of shape (n_strata,): the query index, the donor nearest to the stratum's mean, the stratum's
    weight, and whether it is the query's representative (the mode or the median).
    """
    # Keys that differ only by rounding must tie, or the last bit of a fit would decide which donor is selected.
    sort_keys = donors.sort_keys.astype(np.float32).astype(np.float64)
    order = np.argsort(sort_keys, axis=1, kind="stable")
    indices = np.take_along_axis(donors.indices, order, axis=1)
    weights, keys = (np.take_along_axis(values, order, axis=1) for values in (donors.weights, sort_keys))
    if keeps_donors:
        weights = np.maximum(weights - MIN_RELATIVE_DONOR_WEIGHT * weights.max(axis=1, keepdims=True), 0)
        weights /= np.maximum(weights.sum(axis=1, keepdims=True), 1e-300)
    value_ranks = np.cumsum(np.diff(keys, axis=1, prepend=keys[:, :1]) > 0, axis=1)
    quantiles = np.cumsum(weights, axis=1) - weights / 2
    is_discrete = value_ranks[:, -1] < MAX_COMPLETIONS
    stratum_labels = np.where(
        is_discrete[:, None] | keeps_donors, value_ranks, np.minimum(quantiles * MAX_COMPLETIONS, MAX_COMPLETIONS - 1)
    )
    is_donor = weights > 0
    strata = (stratum_labels.astype(np.int64) + DONOR_COUNT * np.arange(len(keys))[:, None])[is_donor]
    indices, weights, keys, quantiles = indices[is_donor], weights[is_donor], keys[is_donor], quantiles[is_donor]
    stratum_ids, strata = np.unique(strata, return_inverse=True)
    stratum_weights = np.bincount(strata, weights).astype(np.float64)
    selected_indices = _find_group_minima(
        strata, np.abs(keys - (np.bincount(strata, weights * keys) / stratum_weights)[strata])
    )
    query_indices = stratum_ids // DONOR_COUNT
    atypicality = np.where(is_discrete[query_indices], -stratum_weights, np.abs(quantiles[selected_indices] - 0.5))
    is_representative = np.zeros(len(selected_indices), np.bool_)
    is_representative[_find_group_minima(query_indices, atypicality)] = True
    return query_indices, indices[selected_indices], stratum_weights, is_representative


def _find_group_minima(groups: IntArray, values: FloatArray) -> IntArray:
    """Return the index of the minimum of `values` in each run of equal `groups`, which must be ascending."""
    return np.lexsort((values, groups))[np.flatnonzero(np.diff(groups, prepend=-1))]
