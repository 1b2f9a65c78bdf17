"""`KNNImputer`, without scikit-learn's pairwise distance matrix."""

from numbers import Real
from typing import Any

import numpy as np
from sklearn import impute
from sklearn.utils.validation import check_is_fitted, validate_data

from nearkin._runtime.parallel import resolve_thread_count, run_parallel_chunks
from nearkin.neighbors._donors import DonorSearch
from nearkin.neighbors._votes import NAMED_WEIGHTS, compute_weights, sum_by_query

_COMPARISONS_PER_CHUNK = 1 << 29
_DONORS_PER_CHUNK = 1 << 20
_MIN_RECEIVERS, _MAX_RECEIVERS = 16, 512
"""Rows to impute per chunk: enough to amortize reading each stored row, and few enough to stay in the CPU cache."""


class KNNImputer(impute.KNNImputer):
    """Fill each missing value with the mean of its column over the nearest rows that have it.

    The parameters, attributes and methods are those of `sklearn.impute.KNNImputer`. It uses every core. Of equally
    near rows it takes the first.

    Examples
    --------
    >>> import numpy as np
    >>> from nearkin.neighbors import KNNImputer
    >>> KNNImputer(n_neighbors=2).fit_transform([[1, 10], [2, np.nan], [3, 20], [9, 90]])
    array([[ 1., 10.],
           [ 2., 15.],
           [ 3., 20.],
           [ 9., 90.]])
    """

    def transform(self, X: Any) -> Any:
        if callable(self.metric) or self.weights not in NAMED_WEIGHTS or not isinstance(self.missing_values, Real):
            return super().transform(X)
        check_is_fitted(self)
        nan_is_missing = self.missing_values != self.missing_values
        X = validate_data(
            self,
            X,
            dtype=(np.float64, np.float32, np.float16),
            force_writeable=True,
            ensure_all_finite="allow-nan" if nan_is_missing else True,
            copy=self.copy,
            reset=False,
        )
        missing_mask = np.isnan(X) if nan_is_missing else self.missing_values == X
        indicator = self._transform_indicator(missing_mask)
        if len(receiver_indices := np.flatnonzero((missing_mask & self._valid_mask).any(axis=1))):
            self._impute_rows(X, missing_mask, receiver_indices)
        if self.keep_empty_features:
            X[:, ~self._valid_mask] = 0
        return self._concatenate_indicator(X if self.keep_empty_features else X[:, self._valid_mask], indicator)

    def _impute_rows(self, X: np.ndarray, missing_mask: np.ndarray, receiver_indices: np.ndarray) -> None:
        """Impute, in place, the missing values in the rows `receiver_indices` of `X`.

        Each gets the weighted mean of its donors, or the column's mean if it has none. Columns that were entirely
        missing in `fit` are skipped.
        """
        stored_rows = self._fit_X
        donor_search, k = DonorSearch(stored_rows, self._mask_fit_X), min(int(self.n_neighbors), len(stored_rows))
        column_means = donor_search.column_sums / donor_search.donor_counts.clip(1)

        def impute_chunk(start: int, stop: int) -> None:
            row_indices = receiver_indices[start:stop]
            impute_mask = missing_mask[row_indices] & self._valid_mask
            donors = donor_search.find_donors(X[row_indices], ~missing_mask[row_indices], impute_mask, k)
            chunk_rows, columns = np.nonzero(impute_mask)
            weights = compute_weights(donors, self.weights)
            values = stored_rows[donors.indices, columns.repeat(donors.counts)]
            sums, total_weights = sum_by_query(donors, weights * values), sum_by_query(donors, weights)
            X[row_indices[chunk_rows], columns] = np.divide(
                sums, total_weights, out=column_means[columns], where=total_weights > 0
            )

        preferred_size = min(
            _COMPARISONS_PER_CHUNK // stored_rows.size,
            len(receiver_indices) // (4 * resolve_thread_count(n_jobs=None)),
            _MAX_RECEIVERS,
        )
        chunk_size = min(max(preferred_size, _MIN_RECEIVERS), 1 + _DONORS_PER_CHUNK // (k * X.shape[1]))
        run_parallel_chunks(impute_chunk, len(receiver_indices), chunk_size, n_jobs=None)
