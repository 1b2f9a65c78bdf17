"""A variogram of regression residuals: which known columns make two rows' residuals similar.

The squared difference of two rows' residuals is regressed, by non-negative least squares, on two terms for each known
span: the squared difference of its leading scores, and an indicator that its values differ.
"""

from typing import NamedTuple

import numpy as np

from nearkin._serialization import BoolArray, FloatArray, IntArray

RANDOM_PAIR_COUNT = 3000
ADJACENT_PAIR_COUNT = 4000  # divided among the spans; random pairs rarely share a high-cardinality value
MAX_SPANS = 24  # candidate spans in one fit
MAX_TERMS = 10  # terms retained from one fit
MIN_NUGGET = 0.05  # of the mean squared difference


class DistanceTerms(NamedTuple):
    """The terms of a fitted variogram, which form part of the donor distance."""

    feature_indices: IntArray  # the regressors that are compared by difference
    span_indices: IntArray  # the spans that are compared by equality
    factors: FloatArray  # the scale factor of each of `feature_indices`, then of each of `span_indices`
    nugget: float  # the expected squared difference at a distance of 0


class Variogram:
    """A sample of row pairs and their design matrix, shared by every pattern of unknown spans."""

    def __init__(self, features: FloatArray, value_codes: FloatArray, score_indices: list[IntArray]) -> None:
        """Sample random row pairs, and pairs that are adjacent in each span's sort order.

        `features` has shape (n_rows, n_regressors) and `value_codes` has shape (n_rows, n_spans). `score_indices` has,
        for each span, the columns of `features` that are its leading scores.
        """
        row_indices, self._score_indices = np.arange(len(features)), score_indices
        pairs = [np.column_stack([row_indices, np.roll(row_indices, 1)])[:RANDOM_PAIR_COUNT]]
        for order in np.argsort(value_codes.T, axis=1, kind="stable"):
            step = 1 + len(order) * len(score_indices) // ADJACENT_PAIR_COUNT
            pairs.append(np.column_stack([order[1:], order[:-1]])[::step])
        self._left_indices, self._right_indices = np.concatenate(pairs).T
        scores = (features[:, indices] for indices in score_indices)
        self._design = np.vstack(
            [
                *(
                    ((span_scores[self._left_indices] - span_scores[self._right_indices]) ** 2).sum(axis=1)
                    for span_scores in scores
                ),
                (value_codes[self._left_indices] != value_codes[self._right_indices]).T,
                np.ones(len(self._left_indices)),
            ]
        )
        self._gram = self._design @ self._design.T + 1e-3 * np.eye(len(self._design))

    def fit_terms(
        self, residuals: FloatArray, has_residual: BoolArray, relevances: FloatArray, prior_weight: float
    ) -> DistanceTerms:
        """Fit the variogram of `residuals`, shape (n_rows, n_dimensions), and return its MAX_TERMS largest terms.

        `has_residual` marks the rows whose residuals are valid. `relevances`, shape (n_spans,), is a prior for each
        span, and 0 for an unknown one.

        `prior_weight` times the residual variance is distributed over the spans regardless of the regression, because a
        linear fit misses purely local dependence, such as that on latitude and longitude together.
        """
        from scipy.optimize import nnls

        differences = residuals.take(self._left_indices, axis=0) - residuals.take(self._right_indices, axis=0)
        squared_differences = np.einsum("ij,ij->i", differences, differences)
        is_observed = has_residual[self._left_indices] & has_residual[self._right_indices]
        mean_square = squared_differences[is_observed].mean() if is_observed.any() else 0.0
        spans = np.argsort(-relevances, kind="stable")[: min(MAX_SPANS, np.count_nonzero(relevances))]
        term_indices = np.r_[spans, len(relevances) + spans, len(self._design) - 1]
        cholesky_factor = np.linalg.cholesky(self._gram[np.ix_(term_indices, term_indices)])
        moments = (self._design @ np.where(is_observed, squared_differences, mean_square))[term_indices]
        solution = nnls(cholesky_factor.T, np.linalg.solve(cholesky_factor, moments))[0]
        weights, nugget = solution[:-1], solution[-1] + MIN_NUGGET * mean_square + 1e-12
        weights[: len(spans)] += prior_weight * mean_square / 2 * relevances[spans] / relevances[spans].sum()
        contributions = weights * self._gram[-1, term_indices[:-1]]
        selected_terms = np.sort(
            np.argsort(-contributions, kind="stable")[: min(MAX_TERMS, np.count_nonzero(contributions))]
        )
        feature_indices = [self._score_indices[span] for span in spans[selected_terms[selected_terms < len(spans)]]]
        span_indices = spans[selected_terms[selected_terms >= len(spans)] - len(spans)]
        factors = np.sqrt(np.repeat(weights[selected_terms], [*map(len, feature_indices), *[1] * len(span_indices)]))
        # Round to float32, so that predictions do not depend on the number of BLAS threads.
        factors, nugget = factors.astype(np.float32).astype(np.float64), float(np.float32(nugget))
        return DistanceTerms(np.concatenate([np.empty(0, np.int64), *feature_indices]), span_indices, factors, nugget)
