"""Fellegi-Sunter match weights, log(m / u).

m is the probability of an agreement level among matches, and u is its probability among non-matches. The features are
the fields, followed by the whole-row text.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.optimize import isotonic_regression

from nearkin._serialization import BoolArray, FloatArray
from nearkin._unsupervised.linkage.comparisons import EQUAL, MAX_SIMILAR, MISSING, ONE_EDIT, ComparisonVectors

# Probabilities are estimated for bins of levels: nine of similarity, then ONE_EDIT and EQUAL.
_SIMILARITY_BINS = 9
_BIN_LEVELS = np.array([*np.linspace(0, MAX_SIMILAR, _SIMILARITY_BINS), ONE_EDIT, EQUAL])
_LEVELS = np.arange(MISSING)
_BIN_OF_LEVEL = np.rint(np.interp(_LEVELS, _BIN_LEVELS, np.arange(len(_BIN_LEVELS))))
ONE_EDIT_BIN, EQUAL_BIN = -2, -1

# The prior of m, by bin. The remaining probability is that of a value unrelated to the original, distributed as u.
_FIELD_PRIOR = np.array([0, 0, 0.005, 0.01, 0.015, 0.02, 0.02, 0.02, 0.01, 0.05, 0.8])
_ROW_TEXT_PRIOR = np.array([0, 0, 0.01, 0.02, 0.05, 0.12, 0.2, 0.25, 0.3, 0, 0])
_PRIOR_PAIR_COUNT = 10


def count_levels(levels: np.ndarray, pair_weights: FloatArray | None = None) -> FloatArray:
    """Return a histogram of `levels`, shape (n_features, n_pairs), as an array of shape (n_features, n_bins).

    Each pair counts with its entry in `pair_weights`, or 1. MISSING is in no bin.
    """
    counts = np.array([np.bincount(row, pair_weights, MISSING + 1)[:MISSING] for row in levels], np.float64)
    return counts @ (_BIN_OF_LEVEL[:, None] == np.arange(len(_BIN_LEVELS)))


@dataclass(frozen=True)
class MatchWeights:
    """Lookup tables of log(m / u) and log(m), of shape (n_features, n_levels)."""

    weights: np.ndarray
    log_m: np.ndarray
    separations: FloatArray  # (n_features,) total variation distance between m and u

    @classmethod
    def from_counts(cls, match_counts: FloatArray, u: FloatArray, can_be_equal: BoolArray) -> Self:
        """Estimate m from the expected `match_counts` and a prior, and build the tables, monotonic in similarity.

        `match_counts` and `u` have shape (n_features, n_bins). `can_be_equal` marks the features in which some
        candidate pair is equal.
        """
        prior = np.vstack([np.tile(_FIELD_PRIOR, (len(u) - 1, 1)), _ROW_TEXT_PRIOR])
        prior += (1 - prior.sum(axis=1, keepdims=True)) * u
        # In a field with no equal values at all, such as a GUID, matches are expected to disagree.
        prior[~can_be_equal, EQUAL_BIN] = u[~can_be_equal, EQUAL_BIN]
        m = match_counts + _PRIOR_PAIR_COUNT * prior / prior.sum(axis=1, keepdims=True)
        ratios = m / m.sum(axis=1, keepdims=True) / u
        for feature_ratios, feature_u in zip(ratios[:, :_SIMILARITY_BINS], u[:, :_SIMILARITY_BINS], strict=True):
            feature_ratios[:] = isotonic_regression(feature_ratios, weights=feature_u).x  # Monotonic in similarity.
        m, weights = ratios * u, np.log(ratios)
        row_text_bins = -1, slice(_SIMILARITY_BINS)
        weights[row_text_bins] = _linearize_weights(weights[row_text_bins], m[row_text_bins], u[row_text_bins])
        return cls(_interpolate_bins(weights), _interpolate_bins(np.log(m)), np.abs(m - u).sum(axis=1) / 2)

    def compute_weights(self, comparisons: ComparisonVectors) -> np.ndarray:
        """Return term-frequency-adjusted match weights, shape (n_features, n_pairs); 0 for a missing cell."""
        pair_weights = np.empty(comparisons.levels.shape, np.float32)
        for feature, (levels, log_frequencies) in enumerate(zip(*comparisons, strict=True)):
            # Term-frequency adjustment: all rows with a value reach the same level, so u is at least its frequency.
            adjusted = self.log_m[feature].take(levels) - log_frequencies
            bounded = np.minimum(self.weights[feature].take(levels), np.maximum(adjusted, 0))
            pair_weights[feature] = np.where(levels == EQUAL, adjusted, bounded)
        return pair_weights


def _linearize_weights(weights: FloatArray, m: FloatArray, u: FloatArray) -> FloatArray:
    """Return the non-decreasing linear function of the bin index that has the means of `weights` under `m` and `u`.

    Unconstrained weights for the whole-row text would rise steeply just below the best candidates, and so confirm any
    of them.
    """
    bins, m, u = np.arange(len(weights)), m / m.sum(), u / u.sum()
    slope = (m - u) @ weights / max((m - u) @ bins, 1e-9)
    return u @ weights + max(slope, 0) * (bins - u @ bins)


def _interpolate_bins(by_bin: FloatArray) -> np.ndarray:
    """Linearly interpolate `by_bin`, shape (n_features, n_bins), to (n_features, n_levels), with 0 for MISSING."""
    return np.array([np.append(np.interp(_LEVELS, _BIN_LEVELS, row), 0) for row in by_bin], np.float32)
