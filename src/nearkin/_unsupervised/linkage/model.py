"""The unsupervised Fellegi-Sunter model, which gives each candidate pair its log odds of being a match."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.special import expit, softmax

from nearkin._runtime import progress
from nearkin._runtime.parallel import run_parallel_chunks
from nearkin._serialization import FloatArray, IntArray
from nearkin._unsupervised.linkage.candidates import find_candidates
from nearkin._unsupervised.linkage.comparisons import EQUAL, MISSING, ComparisonVectors, RecordComparator
from nearkin._unsupervised.linkage.distance import RecordDistance
from nearkin._unsupervised.linkage.match_weights import EQUAL_BIN, MatchWeights, count_levels
from nearkin._unsupervised.linkage.mixture import (
    MARGIN_EDGES,
    CandidateRankings,
    DuplicateMixture,
    LinkMixture,
    MatchCountMixture,
)

MAX_TRAINING_QUERIES = 2500
# Candidates per query are _TOTAL_CANDIDATES / n_queries, clipped to the two limits.
_MIN_CANDIDATES, _MAX_CANDIDATES, _TOTAL_CANDIDATES = 8, 30, 60_000
_RANDOM_PAIRS = 20_000
# Smoothing: a level that no pair of a short table reaches is as rare as if unseen in this many pairs.
_MIN_PAIR_COUNT = 1000
_MAX_ROUNDS, _MIXTURE_STEPS = 10, 4
_TOLERANCE = 0.01  # Fitting ends when the probabilities change by less than this fraction of their sum.
_VALUES_PER_CHUNK = 1 << 20
_MIN_DISTANCE = 0.03  # Added before the logarithm, so that smaller distances score about the same as 0.
# A typical best non-match lies at _NEAREST_RATIO times the _NEAR_QUANTILE of random pairs' distances.
_NEAR_QUANTILE, _NEAREST_RATIO = 0.1, 0.8
_MIN_DEFICIT = 6  # Poisson standard deviations
_NO_EVIDENCE = -50.0
_TEMPERATURE = 1.5  # Divides the log odds, because match weights and gaps are correlated evidence.
_RANK_TEMPERATURE = 2.0  # Divides the difference in weight between two candidates of a query.


class ScoredPairs(NamedTuple):
    """Pairs of record indices and their log odds of being a match, as arrays of shape (n_pairs,)."""

    first: IntArray
    second: IntArray
    log_odds: FloatArray


class _CandidateScores(NamedTuple):
    """The scores of each query's candidates, as arrays of shape (n_queries, n_candidates)."""

    total: FloatArray  # Sum of the features' match weights.
    evidence: FloatArray  # That sum without redundant text weight, bounded by the records' information.
    dissimilarities: FloatArray  # As in `CandidateRankings`.


class LinkageModel:
    """A model that estimates m, u and the match count mixture on a sample of queries, then scores all candidates.

    `query_indices` and `stored_indices` index the records of `comparator`. The constructor generates the candidates.
    """

    mixture: MatchCountMixture
    idf_power: int
    _text_overlap: float  # Fraction of min(whole-row text weight, total field weight) that is discarded as redundant.
    _starts_from_nearest: bool  # Whether the first estimate of m treats each query's first candidate as a match.

    def __init__(
        self,
        comparator: RecordComparator,
        field_weights: FloatArray,
        query_indices: IntArray,
        stored_indices: IntArray,
        n_jobs: int | None,
    ) -> None:
        self._comparator, self._n_jobs = comparator, n_jobs
        self._query_indices, self._stored_indices = query_indices, stored_indices
        self._feature_weights = np.append(field_weights, 1).astype(np.float32)
        self._log_stored_count = np.log(comparator.repeat_counts[stored_indices].sum())
        candidate_count = int(np.clip(_TOTAL_CANDIDATES // len(query_indices), _MIN_CANDIDATES, _MAX_CANDIDATES))
        with progress.report_progress("Finding candidates"):
            self._candidates = self._find_candidates(candidate_count)
        rng = np.random.default_rng(0)
        self._sample_indices = np.sort(rng.permutation(len(query_indices))[:MAX_TRAINING_QUERIES])
        # u is estimated from random pairs, excluding each query's first candidate, which is likely to be a match.
        indices = rng.integers(len(query_indices), size=_RANDOM_PAIRS)
        other_indices = rng.choice(stored_indices, _RANDOM_PAIRS)
        is_retained = (other_indices != query_indices[indices]) & (other_indices != self._candidates[indices, 0])
        self._random_pairs = comparator.compare_pairs(query_indices[indices[is_retained]], other_indices[is_retained])
        self._random_counts = count_levels(self._random_pairs.levels)

    def score_pairs(self) -> ScoredPairs:
        """Fit the model, and return each query's candidates, except the lowest-ranked, with their log odds."""
        with progress.report_progress("Estimating the model"):
            self._fit()
        scores = _CandidateScores(*np.empty((3, *self._candidates.shape), np.float32))
        chunk_size = 1 + _VALUES_PER_CHUNK // (self._candidates.shape[1] * len(self._feature_weights))
        with progress.report_progress("Comparing rows", len(self._query_indices)) as advance:

            def score_chunk(start: int, stop: int) -> None:
                for array, values in zip(
                    scores, self._score_comparisons(self._compare_candidates(slice(start, stop))), strict=True
                ):
                    array[start:stop] = values
                advance(stop - start)

            run_parallel_chunks(score_chunk, len(self._query_indices), chunk_size, self._n_jobs)
        order, rankings = self._rank_candidates(self._candidates, scores)
        self.mixture = self.mixture.run_em(rankings.take(self._sample_indices), _MIXTURE_STEPS)
        log_odds = np.empty((len(order), order.shape[1] - 1))

        def infer_chunk(start: int, stop: int) -> None:
            log_odds[start:stop] = self._compute_log_odds(rankings.take(slice(start, stop))) / _TEMPERATURE

        run_parallel_chunks(infer_chunk, len(order), chunk_size, self._n_jobs)
        indices, ranks = np.nonzero(rankings.is_filled[:, :-1])
        other_indices = self._candidates[indices, order[indices, ranks]]
        return ScoredPairs(self._query_indices[indices], other_indices, log_odds[indices, ranks])

    def _fit(self) -> tuple[ComparisonVectors, FloatArray]:
        """Fit the match weights and `mixture` in place on the sampled queries, by expectation-maximization.

        Returns the comparison vectors of the sample's candidate pairs, and each pair's match probability.
        """
        candidates, comparisons = self._candidates[self._sample_indices], self._compare_candidates(self._sample_indices)
        is_filled = (candidates >= 0).ravel()
        candidate_counts = count_levels(comparisons.levels, is_filled.astype(np.float64))
        known_counts = self._random_counts.sum(axis=1, keepdims=True)
        pair_counts = len(candidates) * len(self._stored_indices) * (known_counts + 1) / (_RANDOM_PAIRS + 1)
        probabilities = np.zeros(candidates.shape)
        probabilities[:, 0] = candidates[:, 0] >= 0
        for round_index in range(_MAX_ROUNDS):
            match_counts = count_levels(comparisons.levels, probabilities.ravel())
            # Levels too rare to occur in the random pairs are counted among the candidates, which include nearly all
            # such pairs. The pair being scored is left out; both its records may list it, hence the 2.
            rare_u = np.maximum(candidate_counts - match_counts - 2, 0) / pair_counts
            rare_u += 0.5 / np.maximum(pair_counts, _MIN_PAIR_COUNT)
            u = np.maximum(self._random_counts / np.maximum(known_counts, 1), np.minimum(rare_u, 1))
            should_use_match_counts = round_index > 0 or self._starts_from_nearest
            can_be_equal = candidate_counts[:, EQUAL_BIN] > 0
            self._match_weights = MatchWeights.from_counts(
                match_counts * should_use_match_counts, u / u.sum(axis=1, keepdims=True), can_be_equal
            )
            self._update_derived_parameters(comparisons, probabilities.ravel())
            order, rankings = self._rank_candidates(candidates, self._score_comparisons(comparisons))
            self.mixture = self.mixture.run_em(rankings, _MIXTURE_STEPS)
            previous, probabilities = probabilities, np.zeros(candidates.shape)
            np.put_along_axis(probabilities, order[:, :-1], self._compute_probabilities(rankings), axis=1)
            if round_index and np.abs(probabilities - previous).sum() < _TOLERANCE * (probabilities.sum() + 1):
                break
        return comparisons, probabilities.ravel()

    def _compare_candidates(self, selection: IntArray | slice) -> ComparisonVectors:
        """Compare the queries in `selection` with their candidates, flattened by query.

        Padding compares a query with itself.
        """
        candidates = self._candidates[selection]
        first = np.repeat(self._query_indices[selection], candidates.shape[1])
        return self._comparator.compare_pairs(first, np.where(candidates.ravel() < 0, first, candidates.ravel()))

    def _score_comparisons(self, comparisons: ComparisonVectors) -> _CandidateScores:
        """Return the scores of the flattened `comparisons`, reshaped to (n_queries, n_candidates)."""
        weights = self._match_weights.compute_weights(comparisons) * self._feature_weights[:, None]
        total = weights.sum(axis=0)
        # The whole-row text repeats some of the fields' evidence, and no agreement is rarer than equality in every
        # field.
        redundant_weights = self._text_overlap * np.maximum(np.minimum(weights[-1], total - weights[-1]), 0)
        evidence = np.minimum(total - redundant_weights, -comparisons.log_frequencies[-1])
        arrays = total, evidence, self._compute_dissimilarities(comparisons, total)
        return _CandidateScores(*(array.reshape(-1, self._candidates.shape[1]) for array in arrays))

    def _sort_candidates(
        self, ranked_by: FloatArray, candidates: IntArray, scores: _CandidateScores, min_score: float
    ) -> tuple[IntArray, CandidateRankings]:
        """Sort each query's candidates by descending `ranked_by`, with padding last, and return the order and rankings.

        Scores are raised to at least `min_score`, which is also the score of padding.
        """
        order = np.argsort(np.where(candidates < 0, np.inf, -ranked_by), axis=1, kind="stable")
        ranked_by = np.where(candidates < 0, min_score, np.maximum(ranked_by, min_score))
        arrays = ranked_by, candidates >= 0, scores.evidence - self._log_stored_count, scores.dissimilarities
        sorted_arrays = [np.take_along_axis(array, order, axis=1) for array in arrays]
        return order, CandidateRankings._make([*sorted_arrays, np.zeros(order.shape, np.int8)])

    def _find_candidates(self, candidate_count: int) -> IntArray:
        """Return the candidate record indices, shape (n_queries, n_candidates), padded with -1."""
        return find_candidates(
            self._comparator, self._query_indices, self._stored_indices, candidate_count, n_jobs=self._n_jobs
        )

    def _update_derived_parameters(self, comparisons: ComparisonVectors, probabilities: FloatArray) -> None:
        """Update a subclass's parameters that depend on the match weights, given each pair's match probability."""

    def _compute_dissimilarities(self, comparisons: ComparisonVectors, total: FloatArray) -> FloatArray:
        """Return how far each pair is from an ideal match, shape (n_pairs,). `total` is its summed match weight."""
        raise NotImplementedError

    def _rank_candidates(self, candidates: IntArray, scores: _CandidateScores) -> tuple[IntArray, CandidateRankings]:
        """Return the permutation that sorts each query's `candidates` best first, and the sorted rankings."""
        raise NotImplementedError

    def _compute_log_odds(self, rankings: CandidateRankings) -> FloatArray:
        """Return the log odds that each ranked candidate but the last is a match: (n_queries, n_candidates - 1)."""
        raise NotImplementedError

    def _compute_probabilities(self, rankings: CandidateRankings) -> FloatArray:
        """Return the match probability of each ranked candidate but the last: (n_queries, n_candidates - 1)."""
        return expit(self._compute_log_odds(rankings))


class DuplicateModel(LinkageModel):
    """The linkage model for one table. A record of several equal rows is also a candidate for itself."""

    mixture: DuplicateMixture = DuplicateMixture()
    idf_power = 1  # In a large duplicate set the shared terms are frequent, and typos are rare.
    _text_overlap = 1.0
    _starts_from_nearest = False
    _index_fields: Sequence[int] = ()

    def _find_candidates(self, candidate_count: int) -> IntArray:
        """Return the candidates plus a last column with the record itself if it has several rows, and otherwise -1."""
        self_candidates = np.where(self._comparator.repeat_counts > 1, self._query_indices, -1)
        return np.column_stack([super()._find_candidates(candidate_count), self_candidates])

    def _fit(self) -> tuple[ComparisonVectors, FloatArray]:
        """Fit the model and, if all fields are numeric, set `_index_fields`.

        These are the fields in which matches agree significantly less often than random pairs, which data entry errors
        cannot cause. Such a field, a time for example, indexes repeated measurements under equal settings.
        """
        comparisons, probabilities = super()._fit()
        if all(field.numeric_values is not None for field in self._comparator.fields):
            match_counts = count_levels(comparisons.levels, probabilities)
            equal_probabilities = self._random_counts[:, EQUAL_BIN] / np.maximum(self._random_counts.sum(axis=1), 1)
            expected_counts = equal_probabilities * match_counts.sum(axis=1)
            deficits = expected_counts - match_counts[:, EQUAL_BIN]
            self._index_fields = np.flatnonzero(deficits > _MIN_DEFICIT * np.sqrt(expected_counts)).tolist()
        return comparisons, probabilities

    def _score_comparisons(self, comparisons: ComparisonVectors) -> _CandidateScores:
        """Return the scores, with strongly negative evidence for pairs that differ in any of `_index_fields`."""
        scores = super()._score_comparisons(comparisons)
        is_other_measurement = (comparisons.levels[list(self._index_fields)] < EQUAL).any(axis=0)
        scores.evidence[is_other_measurement.reshape(scores.evidence.shape)] = _NO_EVIDENCE
        return scores

    def _update_derived_parameters(self, comparisons: ComparisonVectors, probabilities: FloatArray) -> None:
        """Rebuild the record distance from the match weights, and update the mixture's `typical_score`."""
        self._distance = RecordDistance.from_fields(
            self._comparator.fields, self._feature_weights[:-1], self._random_counts, self._match_weights.separations
        )
        distances = self._distance.compute_distances(self._random_pairs.levels)
        near_distance = np.quantile(distances, _NEAR_QUANTILE) if len(distances) else 1
        typical_score = -np.log(_NEAREST_RATIO * near_distance + _MIN_DISTANCE)
        self.mixture = replace(self.mixture, typical_score=float(typical_score))

    def _compute_dissimilarities(self, comparisons: ComparisonVectors, total: FloatArray) -> FloatArray:
        return self._distance.compute_distances(comparisons.levels)

    def _rank_candidates(self, candidates: IntArray, scores: _CandidateScores) -> tuple[IntArray, CandidateRankings]:
        """Return the permutation that sorts each query's candidates by ascending record distance, and the rankings.

        A query's last candidate is its own record, whose entry in `scores.dissimilarities` is set to 0 in place.
        """
        scores.dissimilarities[:, -1] = 0  # The last candidate is the row itself.
        return self._sort_candidates(
            -np.log(scores.dissimilarities + _MIN_DISTANCE), candidates, scores, -np.log(1 + _MIN_DISTANCE)
        )

    def _compute_log_odds(self, rankings: CandidateRankings) -> FloatArray:
        """Return, for each candidate but the last, the log odds that the query's match count is at least its rank."""
        log_posteriors = self.mixture.compute_log_posteriors(rankings)
        log_tail_posteriors = np.logaddexp.accumulate(log_posteriors[:, :0:-1], axis=1)[:, ::-1]
        return log_tail_posteriors - np.logaddexp.accumulate(log_posteriors[:, :-1], axis=1)


class LinkModel(LinkageModel):
    """The linkage model for two tables."""

    mixture: MatchCountMixture = LinkMixture()
    idf_power = 2  # A rare term, such as a model number, outweighs many shared common words.
    _text_overlap = 0.0  # Two sources often hold the same words in different columns.
    _starts_from_nearest = True

    def _update_derived_parameters(self, comparisons: ComparisonVectors, probabilities: FloatArray) -> None:
        """Update each feature's mean weight among matches, and the mean total weight of random pairs."""
        weights = self._match_weights.compute_weights(comparisons) * self._feature_weights[:, None]
        known_counts = (comparisons.levels != MISSING) @ probabilities
        self._mean_weights = (weights @ probabilities / np.maximum(known_counts, 1e-300)).astype(np.float32)
        random_totals = self._feature_weights @ self._match_weights.compute_weights(self._random_pairs)
        self._unrelated_total = float(random_totals.sum()) / max(len(random_totals), 1)

    def _compute_dissimilarities(self, comparisons: ComparisonVectors, total: FloatArray) -> FloatArray:
        """Return how far the total weight lies below that of an average match with the same missing cells."""
        return self._mean_weights @ (comparisons.levels != MISSING) - total

    def _rank_candidates(self, candidates: IntArray, scores: _CandidateScores) -> tuple[IntArray, CandidateRankings]:
        """Return the permutation that sorts each query's candidates by descending match weight, and the rankings.

        A pair's margin is its weight less that of the best other query for the same stored record, or less that of an
        unrelated pair if there is none. The rankings' `margin_bins` index `MARGIN_EDGES`, as evidence for the mixture.
        """
        order, rankings = self._sort_candidates(scores.total, candidates, scores, self._unrelated_total)
        record_indices, totals = np.take_along_axis(candidates, order, axis=1), rankings.scores
        best, second_best = np.full((2, len(self._comparator.repeat_counts) + 1), self._unrelated_total, totals.dtype)
        np.maximum.at(best, record_indices, totals)
        is_best = totals == best[record_indices]
        np.maximum.at(second_best, record_indices[~is_best], totals[~is_best])
        margins = totals - np.where(is_best, second_best[record_indices], best[record_indices])
        return order, rankings._replace(margin_bins=np.searchsorted(MARGIN_EDGES, margins))

    def _compute_log_odds(self, rankings: CandidateRankings) -> FloatArray:
        """Return the log odds of each candidate but the last against the query having no match."""
        log_posteriors = self.mixture.compute_log_posteriors(rankings)
        log_odds = np.logaddexp.reduce(log_posteriors[:, 1:], axis=1, keepdims=True) - log_posteriors[:, :1]
        log_odds = log_odds + (rankings.scores[:, :-1] - rankings.scores[:, :1]) / _RANK_TEMPERATURE
        return np.where(rankings.is_filled[:, :-1], log_odds, -np.inf)

    def _compute_probabilities(self, rankings: CandidateRankings) -> FloatArray:
        return softmax(np.pad(self._compute_log_odds(rankings), ((0, 0), (1, 0))), axis=1)[:, 1:]
