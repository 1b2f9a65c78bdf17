"""A multivariate normal model of standardized columns with missing values."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from nearkin._serialization import FloatArray, IntArray

_EM_ITERATIONS = 10
_ENTRIES_PER_BATCH = 1 << 20  # Total entries of the per-row matrices that are solved in one batch.


@dataclass(frozen=True)
class MultivariateNormal:
    """A normal distribution with `mean`, shape (n_axes,), and `covariance`, shape (n_axes, n_axes)."""

    mean: FloatArray
    covariance: FloatArray

    @classmethod
    def fit(cls, points: FloatArray) -> Self:
        """Fit to `points`, shape (n_rows, n_axes) with NaN for missing values, by expectation-maximization."""
        row_count, dimension_count = points.shape
        # Shrink toward the identity with uncorrelated pseudo-rows: more of them if there are few rows per dimension.
        prior = (1 + 0.4 * dimension_count**2 / row_count) * np.eye(dimension_count)
        imputed, covariance_sum = np.nan_to_num(points), np.diag(np.isnan(points).sum(axis=0)).astype(np.float64)
        for remaining_iterations in reversed(range(_EM_ITERATIONS)):
            centered = imputed - imputed.mean(axis=0)
            fitted = cls(
                imputed.mean(axis=0), (centered.T @ centered + covariance_sum + prior) / (row_count + prior[0, 0])
            )
            if not remaining_iterations or not covariance_sum.any():
                break
            covariance_sum = np.zeros((dimension_count, dimension_count))
            imputed = fitted.impute_missing(points, covariance_sum)
        return fitted

    def get_marginal(self, axes: IntArray) -> Self:
        """Return the marginal distribution of the dimensions in `axes`."""
        return type(self)(self.mean[axes], self.covariance[np.ix_(axes, axes)])

    def compute_regression_coefficients(self, input_axes: IntArray, output_axes: IntArray) -> FloatArray:
        """Return the coefficients that regress `output_axes` on `input_axes`, shape (n_inputs, n_outputs)."""
        input_covariance = self.covariance[np.ix_(input_axes, input_axes)]
        cross_covariance = self.covariance[np.ix_(input_axes, output_axes)]
        return np.asarray(np.linalg.solve(input_covariance, cross_covariance), np.float64)

    def impute_missing(self, points: FloatArray, covariance_sum: FloatArray | None = None) -> FloatArray:
        """Return `points` with each NaN replaced by its conditional mean given the rest of its row.

        If `covariance_sum`, shape (n_axes, n_axes), is given, every row's conditional covariance is added to it in
        place.
        """
        is_missing = np.isnan(points)
        if not is_missing.any():
            return points
        precision, dimension_count = np.linalg.inv(self.covariance), points.shape[1]
        centered = np.where(is_missing, 0.0, points - self.mean)
        gradients = centered @ precision
        for row_indices, missing_axes in _group_by_missing_count(is_missing):
            flat_indices = missing_axes[:, :, None] * dimension_count + missing_axes[:, None, :]
            precision_blocks = precision.take(flat_indices)
            missing_gradients = gradients[row_indices[:, None], missing_axes, None]
            if covariance_sum is None:
                shifts = np.linalg.solve(precision_blocks, missing_gradients)
            else:
                covariances = np.linalg.inv(precision_blocks)
                shifts = covariances @ missing_gradients
                covariance_sum += np.bincount(flat_indices.ravel(), covariances.ravel(), dimension_count**2).reshape(
                    dimension_count, dimension_count
                )
            centered[row_indices[:, None], missing_axes] = -shifts[:, :, 0]
        return np.where(is_missing, centered + self.mean, points)


def _group_by_missing_count(is_missing: np.ndarray) -> Iterator[tuple[IntArray, IntArray]]:
    """Yield `(row_indices, missing_axes)` for batches of rows with the same nonzero number of missing values.

    `missing_axes` has shape (n_batch_rows, missing_count).
    """
    missing_counts = is_missing.sum(axis=1)
    for missing_count in np.unique(missing_counts[missing_counts > 0]).tolist():
        group_rows = np.flatnonzero(missing_counts == missing_count)
        batch_size = 1 + _ENTRIES_PER_BATCH // missing_count**2
        for start in range(0, len(group_rows), batch_size):
            row_indices = group_rows[start : start + batch_size]
            yield row_indices, np.nonzero(is_missing[row_indices])[1].reshape(len(row_indices), missing_count)
