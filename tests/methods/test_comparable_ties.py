"""A comparables regressor stays continuous where more than k rows are almost equally near."""

import numpy as np

from nearkin._methods.comparables.selection import select_lowest_scores
from nearkin._methods.comparables.weighting import compute_tie_smoothing


def test_smoothing_removes_the_jump_between_two_tied_groups_and_is_otherwise_zero():
    positions = np.linspace(-0.5, 0.5, 1000)[:, None]
    sides = np.repeat([-1.0, 1.0], 3)  # three rows worth -1 on the left, and three worth 1 on the right
    distances = np.abs(sides * (1 + 1e-5 * np.arange(6)) - positions)
    ranks, tapers = select_lowest_scores(distances, distances, 3)
    values = np.average(sides[ranks], axis=1, weights=tapers)[:, None]
    smoothing = compute_tie_smoothing(values, np.zeros_like(values), tapers, np.ones_like(values))
    assert np.abs(np.diff(values, axis=0)).max() > 1.9
    assert np.abs(np.diff(values + smoothing, axis=0)).max() < 0.2
    assert not smoothing[np.abs(positions) > 0.1].any()
