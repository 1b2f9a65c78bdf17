"""The kernels of the seasonal decomposition agree with SciPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.ndimage import uniform_filter1d

from nearkin._forecasting.seasonality import compute_moving_average


@pytest.mark.parametrize("mode", ["wrap", "constant"])
@pytest.mark.parametrize(("period_count", "width"), [(3, 3), (12, 3), (48, 9), (336, 81)])
def test_moving_average_matches_scipy(period_count, width, mode):
    values = np.random.default_rng(0).normal(size=(4, period_count))
    expected = uniform_filter1d(values, width, axis=1, mode=mode)
    assert_allclose(compute_moving_average(values, width, mode == "wrap"), expected, atol=1e-12)
