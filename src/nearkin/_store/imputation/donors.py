"""Donors for a query's missing values: stored rows that are similar in the predictors of those values.

This is predictive mean matching. For each pattern of missing spans, a ridge regression predicts them from the known
ones. The donor distance estimates how much two rows differ in the missing spans: it adds the difference between their
predictions to a variogram of the residuals.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from nearkin._runtime.cached_property import cached_property
from nearkin._runtime.lru_cache import LRUCache
from nearkin._runtime.parallel import map_in_threads
from nearkin._schema.schema import Schema
from nearkin._search.duplicates import find_duplicates
from nearkin._search.metrics.distance import Distance
from nearkin._search.metrics.exact_distance import TermType
from nearkin._search.searcher import Searcher, create_searcher
from nearkin._serialization import BoolArray, FloatArray, IntArray
from nearkin._store.constraints import Queries
from nearkin._store.imputation.donor_features import fit_span_encoder
from nearkin._store.imputation.donor_variogram import DistanceTerms, Variogram
from nearkin._store.records import StoredRows

DONOR_COUNT = 64
RARE_MISSING_RATE = 0.01  # a fraction of the stored rows
MIN_CANDIDATE_COUNT = 8  # If fewer rows have all the unknown spans, those missing the fewest are added.
RIDGE_PENALTY = 2.0
MAX_PREDICTION_DIMENSIONS = 4
WEIGHT_EXPONENT = 5  # A donor's weight is its expected squared difference to minus this power.
ATYPICAL_QUANTILE = 0.01
# The prior weight of the known spans in the donor distance. For important unknown spans, validation may select the
# second, which suits data such as trajectories, where the nearest rows predict far better than a regression.
PRIOR_WEIGHT, LOCAL_PRIOR_WEIGHT = 3.0, 30.0
MIN_LOCAL_IMPORTANCE, MAX_LOCAL_LOSS_RATIO = 0.05, 0.9
MAX_LOCAL_SPANS = 2  # That validation dominates a pattern's cost, and larger patterns are numerous.
VALIDATION_ROW_COUNT = 300
MAX_CACHED_PATTERNS = 32


class WeightedDonors(NamedTuple):
    """The donors of a batch of queries. Each array has shape (n_queries, n_donors). Padding has a weight of 0."""

    indices: IntArray  # into `DonorPool.rows`
    weights: FloatArray  # summing to 1 for each query that has a donor
    sort_keys: FloatArray  # equal for donors with equal missing spans, and roughly in the order of their effect


class EncodedSpans(NamedTuple):
    """Rows encoded for the donor regression and the donor search."""

    regressors: FloatArray  # (n_rows, n_regressors), centered; 0 if missing, except the span's missing indicator
    value_codes: FloatArray  # (n_rows, n_spans): 0 if not in the pool, 1 if missing, else 2 + the value's rank


class DonorPool:
    """A sample of the stored rows, prepared to supply donors for any pattern of missing values among `spans`."""

    def __init__(
        self,
        schema: Schema,
        rows: StoredRows,
        spans: list[range],
        importances: FloatArray,
        is_optional: BoolArray,
        is_optional_if_partial: BoolArray,
        n_jobs: int | None,
    ) -> None:
        """Fit an encoder to each span, and invert the ridge Gram matrix that all the patterns share.

        `rows` must be in pseudo-random order, with at least one value in each span. `importances` has shape (n_spans,),
        as has `is_optional`, which marks the spans that a donor may lack. A donor for a partial row may also
        lack `is_optional_if_partial`.
        """
        self._is_optional, self._is_optional_if_partial = is_optional, is_optional_if_partial
        self.rows, self.spans, self._importances, self._n_jobs = rows, spans, importances, n_jobs
        self._is_missing = find_missing_spans(rows.features, spans)
        self._encoders, self._means, self._distinct_values = [], [], []
        for span, is_missing in zip(spans, self._is_missing.T, strict=True):
            span_values = rows.features[~is_missing, span.start : span.stop]
            self._encoders.append(fit_span_encoder(schema, span, span_values, rows.targets[~is_missing]))
            self._means.append(self._encoders[-1].encode_span(span_values).mean(axis=0))
            self._distinct_values.append(np.unique(span_values[:, 0]))
        self._missing_rates = self._is_missing.mean(axis=0)
        regressor_counts = np.array([len(means) for means in self._means]) + (self._missing_rates > 0)
        self._regressor_spans = np.repeat(np.arange(len(spans)), regressor_counts)
        self._first_regressors = np.cumsum(regressor_counts) - regressor_counts
        offsets = np.arange(len(self._regressor_spans)) - self._first_regressors[self._regressor_spans]
        self._is_score = offsets < np.array([encoder.score_count for encoder in self._encoders])[self._regressor_spans]
        regressors, value_codes = self._encode_spans(rows.features)
        # Column-major, because each pattern reads a few whole columns.
        self._encoded = EncodedSpans(np.asfortranarray(regressors), np.asfortranarray(value_codes))
        self._gram = regressors.T @ regressors
        self._precision = np.linalg.inv(self._gram + RIDGE_PENALTY * np.eye(len(self._gram)))
        self._whitened = np.asfortranarray(regressors @ self._precision)
        self._leverages = np.einsum("ij,ij->i", self._whitened, regressors)
        self._matchers: LRUCache[bytes, _DonorMatcher] = LRUCache(MAX_CACHED_PATTERNS)
        self._missingness_models: dict[int, tuple[FloatArray, float]] = {}

    def is_partial(self, is_missing: BoolArray) -> BoolArray:
        """Return whether each pattern of `is_missing` (..., n_spans) lacks most of the spans that stored rows have."""
        is_usual = self._missing_rates < RARE_MISSING_RATE
        return 2 * is_missing[..., is_usual].sum(axis=-1) > is_usual.sum()

    def find_donors(self, queries: Queries, is_unknown: BoolArray) -> WeightedDonors:
        """Return each query's donors for the spans marked in `is_unknown`, shape (n_queries, n_spans).

        A query's own row and its excluded group are never donors.
        """
        encoded, shape = self._encode_spans(queries.features), (len(is_unknown), DONOR_COUNT)
        donors = WeightedDonors(np.zeros(shape, np.int64), np.zeros(shape), np.zeros(shape))
        pattern_indices = find_duplicates(is_unknown.astype(np.float64))[0]

        def fill_donors(query_indices: IntArray) -> None:
            pattern_encoded = EncodedSpans(encoded.regressors[query_indices], encoded.value_codes[query_indices])
            pattern_donors = self._match_pattern(
                queries.take(query_indices), pattern_encoded, is_unknown[query_indices[0]]
            )
            for output, values in zip(donors, pattern_donors, strict=True):
                output[query_indices, : values.shape[1]] = values

        offsets = np.cumsum(np.bincount(pattern_indices))[:-1]
        map_in_threads(fill_donors, np.split(np.argsort(pattern_indices, kind="stable"), offsets), self._n_jobs)
        return donors

    def _match_pattern(self, queries: Queries, encoded: EncodedSpans, is_unknown: BoolArray) -> WeightedDonors:
        """Return up to DONOR_COUNT donors for each of `queries`, which share the pattern `is_unknown` (n_spans,)."""
        query_features, constraints = queries
        matcher = self._matchers.get_or_create(is_unknown.tobytes(), lambda: self._build_matcher(is_unknown))
        # BLAS would round differently for batches of different sizes.
        predictions = np.einsum("ij,jk->ik", encoded.regressors, matcher.coefficients)
        points = self._build_search_points(encoded, predictions, matcher.terms)
        excluded_groups = (
            constraints.get_search_limits(query_features, None).excluded_groups
            if self.rows.groups is not None
            else None
        )
        distances, found_indices = matcher.searcher.find_nearest(
            points, min(DONOR_COUNT, len(matcher.candidate_indices)), excluded_groups=excluded_groups
        )
        indices = matcher.candidate_indices[found_indices]
        is_donor = found_indices >= 0
        if constraints.own_row_ids is not None:
            is_donor &= self.rows.row_ids[indices] != constraints.own_row_ids[:, None]
        return WeightedDonors(
            indices, _compute_donor_weights(distances, is_donor, matcher.terms.nugget), matcher.sort_keys[indices]
        )

    def find_atypical_missing(self, features: FloatArray, span_indices: IntArray) -> BoolArray:
        """Return whether each row of `features` is unlike the pool rows in which each of `span_indices` is missing.

        The result has shape (n_queries, len(span_indices)). It is True where the propensity to be missing, predicted
        from the other spans, is below the threshold from `_fit_missingness`.
        """
        regressors, is_atypical = self._encode_spans(features).regressors, []
        for span_index in span_indices.tolist():
            if span_index not in self._missingness_models:
                self._missingness_models[span_index] = self._fit_missingness(span_index)
            coefficients, threshold = self._missingness_models[span_index]
            is_atypical.append(np.einsum("ij,j->i", regressors, coefficients) < threshold)
        return np.column_stack(is_atypical)

    def _fit_missingness(self, span_index: int) -> tuple[FloatArray, float]:
        """Regress a span's missing indicator on the other spans, and return the coefficients and a threshold.

        The threshold is the ATYPICAL_QUANTILE of the leave-one-out predictions for the rows in which the span is
        missing, or inf if there are none.
        """
        regressor_indices = np.flatnonzero(self._regressor_spans == span_index)
        coefficients, predictions, _ = self._fit_ridge_regression(
            regressor_indices, np.eye(len(regressor_indices))[:, -1:]
        )
        if not (is_missing := self._is_missing[:, span_index]).any():
            return coefficients[:, 0], np.inf
        return coefficients[:, 0], float(np.quantile(predictions[is_missing, 0], ATYPICAL_QUANTILE, method="lower"))

    def _fit_ridge_regression(
        self, unknown_indices: IntArray, projection: FloatArray
    ) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Regress `regressors[:, unknown_indices] @ projection` on the pool's other regressors.

        Return the coefficients, shape (n_regressors, n_dimensions), and the pool's leave-one-out predictions and
        residuals, each of shape (n_rows, n_dimensions).
        """
        # With precision matrix P and unknown regressors u, the residuals are (X P)[:, u] inv(P[u, u]).
        covariance = np.linalg.inv(self._precision[np.ix_(unknown_indices, unknown_indices)])
        whitened = self._whitened[:, unknown_indices]
        residuals = whitened @ covariance
        leverages = self._leverages - np.einsum("ij,ij->i", residuals, whitened)
        residuals = residuals @ projection / np.maximum(1 - leverages, 0.01)[:, None]
        coefficients = -self._precision[:, unknown_indices] @ (covariance @ projection)
        coefficients[unknown_indices] = 0
        return coefficients, self._encoded.regressors[:, unknown_indices] @ projection - residuals, residuals

    def _encode_spans(self, features: FloatArray) -> EncodedSpans:
        """Return the centered regressors and the value codes of `features`, shape (n_rows, n_columns)."""
        blocks, value_codes = [], np.empty((len(features), len(self.spans)))
        for span_index, (span, is_missing) in enumerate(
            zip(self.spans, find_missing_spans(features, self.spans).T, strict=True)
        ):
            regressors = (
                self._encoders[span_index].encode_span(features[:, span.start : span.stop]) - self._means[span_index]
            )
            blocks.append(np.where(is_missing[:, None], 0, regressors))
            if self._missing_rates[span_index]:
                blocks.append(is_missing - self._missing_rates[span_index])
            values = self._distinct_values[span_index]
            value_ranks = np.searchsorted(values, features[:, span.start])
            is_known = values.take(value_ranks, mode="clip") == features[:, span.start]
            value_codes[:, span_index] = np.where(is_known, value_ranks + 2, is_missing)
        return EncodedSpans(np.column_stack(blocks), value_codes)

    def _build_search_points(self, encoded: EncodedSpans, predictions: FloatArray, terms: DistanceTerms) -> FloatArray:
        """Return the coordinates for the donor search: `predictions`, then the regressors and codes in `terms`."""
        points = np.column_stack(
            [predictions, encoded.regressors[:, terms.feature_indices], encoded.value_codes[:, terms.span_indices]]
        )
        return np.ascontiguousarray(points.round(6))  # Rounding errors must not break ties between donors.

    def _build_matcher(self, is_unknown: BoolArray) -> "_DonorMatcher":
        """Fit the regression and the donor distance for the pattern `is_unknown` (n_spans,), and index the donors.

        For a few important spans, a variant with LOCAL_PRIOR_WEIGHT is used if its validation error is clearly lower.
        """
        is_optional = self._is_optional | (self._is_optional_if_partial & self.is_partial(is_unknown))
        missing_counts = self._is_missing[:, is_unknown & ~is_optional].sum(axis=1)
        has_values = missing_counts <= np.sort(missing_counts)[:MIN_CANDIDATE_COUNT][-1]
        candidate_indices = np.flatnonzero(has_values)
        unknown_indices = np.flatnonzero(is_unknown[self._regressor_spans])
        coefficients, predictions, residuals = self._fit_ridge_regression(
            unknown_indices, self._compute_projection(unknown_indices)
        )
        groups = None if self.rows.groups is None else self.rows.groups[candidate_indices]
        leading_scores = self._encoded.regressors[:, self._first_regressors[is_unknown]]
        signs = np.where(self.rows.targets / (np.abs(self.rows.targets).max() or 1) @ leading_scores < 0, -1, 1)
        sort_keys = np.einsum("ij,j->i", leading_scores, signs * np.sqrt(self._importances[is_unknown] + 1e-9))

        def build_variant(relevances: FloatArray, prior_weight: float) -> _DonorMatcher:
            terms = self._variogram.fit_terms(residuals, has_values, relevances, prior_weight)
            points = self._build_search_points(self._encoded, predictions, terms).take(candidate_indices, axis=0)
            term_types = np.full(points.shape[1], TermType.NUMBER, np.int8)
            term_types[len(term_types) - len(terms.span_indices) :] = TermType.CATEGORY
            factors = np.r_[np.ones(predictions.shape[1]), terms.factors]
            distance = replace(Distance.from_metric("euclidean", len(term_types)), terms=term_types, factors=factors)
            searcher = create_searcher(points, distance, n_jobs=self._n_jobs, groups=groups)
            return _DonorMatcher(searcher, candidate_indices, coefficients, terms, sort_keys)

        matcher = build_variant(self._compute_relevances(is_unknown), PRIOR_WEIGHT)
        if self._importances[is_unknown].sum() < MIN_LOCAL_IMPORTANCE or is_unknown.sum() > MAX_LOCAL_SPANS:
            return matcher
        local_matcher = build_variant((self._importances + 1e-9) * ~is_unknown, LOCAL_PRIOR_WEIGHT)
        values = (predictions + residuals)[candidate_indices]
        return (
            local_matcher
            if local_matcher.compute_validation_error(values)
            < MAX_LOCAL_LOSS_RATIO * matcher.compute_validation_error(values)
            else matcher
        )

    def _compute_projection(self, unknown_indices: IntArray) -> FloatArray:
        """Return the principal axes of the importance-weighted scores among the regressors `unknown_indices`.

        The result has shape (len(unknown_indices), n_dimensions), with at most MAX_PREDICTION_DIMENSIONS dimensions.
        """
        scales = self._is_score[unknown_indices] * np.sqrt(
            self._importances[self._regressor_spans[unknown_indices]] + 1e-9
        )
        scales /= scales.max()
        axes = np.linalg.eigh(self._gram[np.ix_(unknown_indices, unknown_indices)] * np.outer(scales, scales))[1][
            :, ::-1
        ]
        return scales[:, None] * axes[:, : min(np.count_nonzero(scales), MAX_PREDICTION_DIMENSIONS)]

    def _compute_relevances(self, is_unknown: BoolArray) -> FloatArray:
        """Return each known span's importance plus its squared correlation with the unknown scores; 0 if unknown."""
        is_target, variances = is_unknown[self._regressor_spans] & self._is_score, self._gram.diagonal() + 1e-9
        squared_correlations = self._gram[is_target] ** 2 / np.outer(variances[is_target], variances)
        explained = np.add.reduceat(squared_correlations.max(axis=0), self._first_regressors).clip(max=1)
        return (explained + self._importances + 1e-9) * ~is_unknown

    @cached_property
    def _variogram(self) -> Variogram:
        # A location or a cyclic column has two scores. A category or a text is represented by its first score.
        counts = [2 if encoder.score_count == 2 else 1 for encoder in self._encoders]
        score_indices = [first + np.arange(count) for first, count in zip(self._first_regressors, counts, strict=True)]
        return Variogram(*self._encoded, score_indices)


class _DonorMatcher(NamedTuple):
    """The donor search for one pattern of missing spans."""

    searcher: Searcher
    candidate_indices: IntArray  # the pool rows that `searcher` indexes
    coefficients: FloatArray  # (n_regressors, n_dimensions)
    terms: DistanceTerms
    sort_keys: FloatArray  # (n_pool_rows,); see `WeightedDonors.sort_keys`

    def compute_validation_error(self, values: FloatArray) -> float:
        """Return the sum of squared leave-one-out errors in predicting candidates' `values` from their donors'.

        `values` has shape (n_candidates, n_dimensions). Only the first VALIDATION_ROW_COUNT candidates are predicted.
        """
        points, groups = self.searcher.rows[:VALIDATION_ROW_COUNT], self.searcher.groups
        excluded_groups = None if groups is None else groups[: len(points)]
        distances, found_indices = self.searcher.find_nearest(
            points, min(DONOR_COUNT, len(values)), excluded_groups=excluded_groups
        )
        weights = _compute_donor_weights(
            distances, (found_indices >= 0) & (found_indices != np.arange(len(points))[:, None]), self.terms.nugget
        )
        return float(((np.einsum("qd,qdv->qv", weights, values[found_indices]) - values[: len(points)]) ** 2).sum())


def _compute_donor_weights(distances: FloatArray, is_donor: BoolArray, nugget: float) -> FloatArray:
    """Return weights proportional to `(distances**2 + nugget) ** -WEIGHT_EXPONENT`, and 0 outside `is_donor`.

    Arrays have shape (n_queries, n_donors). Each row sums to 1, or to 0 if it has no donor.
    """
    squared_differences = np.where(is_donor, distances**2 + nugget, np.inf)
    with np.errstate(invalid="ignore"):
        weights = np.nan_to_num(
            (squared_differences.min(axis=1, keepdims=True) / squared_differences) ** WEIGHT_EXPONENT
        )
    return weights / np.maximum(weights.sum(axis=1, keepdims=True), 1)


def find_missing_spans(features: FloatArray, spans: list[range]) -> BoolArray:
    """Return a mask of missing spans, shape (n_rows, n_spans). A location is missing if either coordinate is."""
    return np.isnan(features[:, [span.start for span in spans]]) | np.isnan(features[:, [span[-1] for span in spans]])
