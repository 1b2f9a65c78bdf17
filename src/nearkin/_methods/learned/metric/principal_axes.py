"""Principal component analysis of a fixed sample under any scaling of its dimensions."""

import numpy as np

from nearkin._linalg import compute_randomized_svd
from nearkin._serialization import FloatArray

MAX_EXACT_DIMENSIONS = 512  # An exact eigendecomposition takes cubic time; above this, randomised SVD is used.
POWER_ITERATIONS = 5


class PrincipalAxes:
    """The statistics of a `sample` `(n_rows, n_dimensions)` from which PCA is computed for each scaling."""

    def __init__(self, sample: np.ndarray) -> None:
        is_exact = sample.shape[1] <= MAX_EXACT_DIMENSIONS
        self._covariance = np.atleast_2d(np.cov(sample, rowvar=False, bias=True)) if is_exact else None
        self._centered_sample = sample - sample.mean(axis=0)

    def compute_top_components(self, component_count: int, scales: FloatArray) -> FloatArray:
        """Return the top principal axes of `sample * scales` as columns, by ascending variance."""
        if self._covariance is not None:
            return np.linalg.eigh(self._covariance * np.outer(scales, scales))[1][:, -component_count:]
        svd = compute_randomized_svd((self._centered_sample * scales).T, component_count, POWER_ITERATIONS)
        return svd.basis @ svd.rotation
