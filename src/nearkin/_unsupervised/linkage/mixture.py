"""A mixture model over the number of a query's candidates that are matches, fitted by expectation-maximization.

Match weights assume independent fields, so they overrate related but distinct records, such as two flats in one
building. Related records come in groups with similar scores, whereas a match is followed by a gap in score. The gaps
between later candidates, which are non-matches, show how large a gap to expect without a match.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from scipy.special import softmax

from nearkin._serialization import BoolArray, FloatArray, IntArray

_GAP_SHAPES = (3.0, 4.0, 5.0)  # Candidate shapes of the Lomax distribution of gaps between non-matches.
_FIRST_GAP_RATIO = 1.5  # Scale of the first gap between non-matches, relative to the second.
_GAP_DECAY = 0.5  # The gap scale decays as rank ** -_GAP_DECAY; it would be 1 for independent records.
_PRIOR_ROW_COUNT = 5
_MARGIN_WEIGHT = 0.5  # Below 1 because the margin over other queries is correlated with the gap to other records.
_MIN_DEVIATION, _PRIOR_DEVIATION = 2.0, 8.0  # Standard deviations of the total match weight of links.
_MAX_MEAN_DISTANCE, _PRIOR_MEAN_DISTANCE = 0.2, 0.12  # Mean record distance between duplicates.
_NEAR_DISTANCE, _NEAR_FRACTION, _MIN_DISCOUNT = 0.15, 0.4, 0.1
_EQUAL_LOG_DENSITY = 20.0
MARGIN_EDGES = np.array([-4, -1.5, 0, 1.5, 4])


class CandidateRankings(NamedTuple):
    """Each query's candidates, best first, as arrays of shape (n_queries, n_candidates)."""

    scores: FloatArray  # Ranking score; padding has the score of an unrelated record.
    is_filled: BoolArray
    log_odds: FloatArray  # Match weight minus log(number of stored rows).
    dissimilarities: (
        FloatArray  # Record distance for duplicates; for links, the weight deficit relative to a mean match.
    )
    margin_bins: IntArray  # For links: the lead over other queries for the same record, binned by MARGIN_EDGES.

    def take(self, selection: IntArray | slice) -> "CandidateRankings":
        return CandidateRankings._make(array[selection] for array in self)


@dataclass(frozen=True)
class MatchCountMixture:
    """The mixture parameters common to duplicates and links. Subclasses define the score distribution of matches."""

    match_rate: float  # Fraction of queries with a match.
    gap_scale: float
    prior_gap_scale: float
    gap_shape: float = 4.0
    cluster_rate: float = 0.2  # Fraction of the matched queries that have several matches.
    discount: float = 1.0  # Multiplies `match_rate` in the prior.

    def compute_log_posteriors(self, rankings: CandidateRankings) -> FloatArray:
        """Return unnormalized log posteriors, shape (n_queries, n_candidates), of each query's match count.

        Column c is the hypothesis that exactly the first c candidates are matches.
        """
        counts = np.arange(1, rankings.scores.shape[1])
        # Where matches are rare, a large isolated group is more likely to be related records, so the decay is reduced.
        scales = self.gap_scale / counts ** min(2 * self.match_rate, _GAP_DECAY)
        log_gap_densities = _compute_lomax_log_densities(self._compute_gaps(rankings), scales, self.gap_shape)
        log_ratio_to_related = self._compute_log_densities(rankings)[:, :-1] - log_gap_densities
        log_ratio_to_random = rankings.log_odds[:, :-1] + np.log(counts)
        evidence = np.minimum(log_ratio_to_related, log_ratio_to_random)
        # Sum the two null hypotheses' densities.
        evidence -= np.log1p(np.exp(-np.abs(log_ratio_to_related - log_ratio_to_random)))
        # A larger count also accounts for the gaps between its matches.
        evidence[:, 1:] += np.cumsum(np.maximum(evidence[:, :-1], 0), axis=1)
        # Cluster sizes follow a power law, whose tail is assigned to the largest count.
        priors = np.append(1 - self.cluster_rate, self.cluster_rate / (counts[:-1] * counts[1:]))
        priors[-1] *= counts[-1]
        match_rate = self.match_rate * self.discount
        log_posteriors = np.where(rankings.is_filled[:, :-1], evidence + np.log(match_rate * priors), -np.inf)
        return np.column_stack([np.full(len(evidence), np.log1p(-match_rate)), log_posteriors])

    def run_em(self, rankings: CandidateRankings, step_count: int) -> Self:
        """Return the mixture after `step_count` expectation-maximization steps on `rankings`."""
        mixture = self
        for _ in range(step_count):
            mixture = mixture._run_m_step(rankings, softmax(mixture.compute_log_posteriors(rankings), axis=1))
        return mixture

    def _run_m_step(self, rankings: CandidateRankings, posteriors: FloatArray) -> Self:
        """Return the mixture re-estimated from `posteriors`, the probabilities of each query's match count."""
        # With c matches, the gap after candidate c + 1 lies between non-matches. For c = 0 the second gap is used
        # instead, since matches that are not yet recognized would widen the first.
        gaps = -np.diff(rankings.scores[:, 1:], axis=1)
        gaps[:, 0] *= _FIRST_GAP_RATIO
        weights = posteriors[:, :-2] * rankings.is_filled[:, 2:]
        is_used = weights > 0.01
        gaps, weights = gaps[is_used], weights[is_used]

        def update_scale(shape: float) -> float:
            total = weights @ (gaps * (shape + 1) / (shape + gaps / self.gap_scale))
            # The lower bound is needed because tied scores give gaps of 0.
            return max(_shrink_mean(total, weights.sum(), self.prior_gap_scale), self.prior_gap_scale / 4)

        gap_scale, gap_shape = max(
            ((update_scale(shape), shape) for shape in _GAP_SHAPES),
            key=lambda parameters: weights @ _compute_lomax_log_densities(gaps, *parameters),
        )
        match_count = posteriors[:, 1:].sum()
        return replace(
            self,
            match_rate=(match_count + 0.5) / (len(posteriors) + 1),
            cluster_rate=_shrink_mean(posteriors[:, 2:].sum(), match_count, MatchCountMixture.cluster_rate),
            gap_scale=gap_scale,
            gap_shape=gap_shape,
        )

    def _compute_gaps(self, rankings: CandidateRankings) -> FloatArray:
        """Return the drop in score after each candidate but the last, shape (n_queries, n_candidates - 1)."""
        return -np.diff(rankings.scores, axis=1)

    def _compute_log_densities(self, rankings: CandidateRankings) -> FloatArray:
        """Return the log density of each candidate's score among matches."""
        raise NotImplementedError


@dataclass(frozen=True)
class DuplicateMixture(MatchCountMixture):
    """The mixture for one table. A score is -log of a record distance, which is exponential among matches.

    The mean of that distance is bounded, because duplicates within one table mostly agree. This assumption
    distinguishes them from family members and product variants.
    """

    # The initial values assume many large clusters, since gaps within unrecognized clusters would be mistaken for gaps
    # between non-matches.
    match_rate: float = 0.5
    gap_scale: float = 0.03
    prior_gap_scale: float = 0.08
    cluster_rate: float = 0.8
    mean_distance: float = _MAX_MEAN_DISTANCE
    typical_score: float = 0.0  # Score of a record's best non-match, estimated from random pairs.

    def _compute_gaps(self, rankings: CandidateRankings) -> FloatArray:
        """Return the score gaps.

        The last is at least the drop to `typical_score`, since every candidate may be a match.
        """
        gaps = super()._compute_gaps(rankings)
        gaps[:, -1] = np.maximum(gaps[:, -1], rankings.scores[:, -2] - self.typical_score)
        return gaps

    def _compute_log_densities(self, rankings: CandidateRankings) -> FloatArray:
        distances = rankings.dissimilarities / self.mean_distance
        # Equal records are not merely related: the only alternative to a match is chance.
        return np.where(distances == 0, _EQUAL_LOG_DENSITY, np.log(np.maximum(distances, 1)) - distances)

    def _run_m_step(self, rankings: CandidateRankings, posteriors: FloatArray) -> Self:
        count_posteriors = posteriors[:, 1:]
        mean_distance = _shrink_mean(
            (count_posteriors * rankings.dissimilarities[:, :-1]).sum(), count_posteriors.sum(), _PRIOR_MEAN_DISTANCE
        )
        mixture = super()._run_m_step(rankings, posteriors)
        # If few presumed matches are near-identical, most are only related, so the match rate is discounted.
        match_probabilities = count_posteriors.sum(axis=1)
        near_fraction = _shrink_mean(
            match_probabilities @ (rankings.dissimilarities[:, 0] < _NEAR_DISTANCE),
            match_probabilities.sum(),
            _NEAR_FRACTION,
        )
        return replace(
            mixture,
            discount=float(np.clip(near_fraction / _NEAR_FRACTION, _MIN_DISCOUNT, 1)),
            mean_distance=min(mean_distance, _MAX_MEAN_DISTANCE),
        )


@dataclass(frozen=True)
class LinkMixture(MatchCountMixture):
    """The mixture for two tables, which may format every cell differently.

    Scores are match weights, normal for matches.
    """

    match_rate: float = 0.5
    gap_scale: float = 2.0
    prior_gap_scale: float = 2.0
    deviation: float = _PRIOR_DEVIATION
    margin_weights: tuple[float, ...] = (0.0,) * (len(MARGIN_EDGES) + 1)

    def _compute_log_densities(self, rankings: CandidateRankings) -> FloatArray:
        standardized = np.maximum(rankings.dissimilarities, 0) / self.deviation
        log_densities = -(standardized**2) / 2 - np.log(self.deviation * np.sqrt(2 * np.pi))
        return log_densities + _MARGIN_WEIGHT * np.array(self.margin_weights)[rankings.margin_bins]

    def _run_m_step(self, rankings: CandidateRankings, posteriors: FloatArray) -> Self:
        match_probabilities = 1 - posteriors[:, 0]
        variance = _shrink_mean(
            match_probabilities @ rankings.dissimilarities[:, 0] ** 2, match_probabilities.sum(), _PRIOR_DEVIATION**2
        )
        first_bins, second_bins, bin_count = *rankings.margin_bins[:, :2].T, len(self.margin_weights)
        m = 1 + np.bincount(first_bins, posteriors[:, 1], bin_count)
        u = (
            1
            + np.bincount(first_bins, posteriors[:, 0], bin_count)
            + np.bincount(second_bins, posteriors[:, 1], bin_count)
        )
        return replace(
            super()._run_m_step(rankings, posteriors),
            deviation=np.sqrt(variance + _MIN_DEVIATION**2),
            margin_weights=tuple(np.log(m / m.sum()) - np.log(u / u.sum())),
        )


def _compute_lomax_log_densities(gaps: FloatArray, scale: float | FloatArray, shape: float) -> FloatArray:
    """Return the log density of `gaps` under a Lomax distribution with `shape`, and with density 1 / `scale` at 0."""
    return -(shape + 1) * np.log1p(gaps / (shape * scale)) - np.log(scale)


def _shrink_mean(total: float | FloatArray, count: float, prior_mean: float) -> float:
    """Return `total / count`, shrunk toward `prior_mean` by _PRIOR_ROW_COUNT pseudo-observations."""
    return float((total + _PRIOR_ROW_COUNT * prior_mean) / (count + _PRIOR_ROW_COUNT))
