"""The search for the donors of each missing value: the nearest rows that have a value in its column.

A receiver is a row to impute. A stored row's score is its mean squared difference from the receiver, over the columns
observed in both. That violates the triangle inequality, so no index applies, and every row is tested, a panel at a
time. The test is in float32: a score is below a limit if (difference² - limit), summed over the shared columns, is
negative. The limit allows for the largest rounding error, and the few rows that pass are scored in float64, which alone
decides the result.
"""

import math
from typing import NamedTuple

import numpy as np

from nearkin._runtime.jit import jit_inline, noalloc_kernel
from nearkin._runtime.simd import count_trailing_zeros, fma, load, mask_less_equal, splat
from nearkin._search.cpu.point_space import sample_quasirandom_indices
from nearkin._search.cpu.top_k import is_nearer
from nearkin._search.matrix import allocate_aligned, round_up, to_signed, to_unsigned
from nearkin._search.neighborhoods import Neighborhoods

_PANEL_SIZE = 64
_NO_ROW = 1 << 62
_SAMPLE_SIZE = 255
_MAX_COORDINATE = 1e15
"""Coordinates are clipped to this, so that no sum of squares overflows float32. Clipping increases no distance."""
_NO_LIMIT = 10 * _MAX_COORDINATE**2
_NEGATIVE_THRESHOLD = np.float32(-1e-37)


class _DonorPanels(NamedTuple):
    """The stored rows, in float64 and as float32 panels."""

    rows: np.ndarray
    """Shape (n_rows, n_columns); NaN where missing."""
    centers: np.ndarray
    scale: float
    """A coordinate is (value - center) * scale, which puts a typical one near 1, where float32 is most accurate."""
    panels: np.ndarray
    """Flat (n_panels, n_columns, 2, _PANEL_SIZE): the coordinates, then 1 where observed and 0 where missing."""


class _Receivers(NamedTuple):
    """A batch of rows to impute, with their observed and missing entries in CSR form, and their search state."""

    observed_offsets: np.ndarray
    observed_columns: np.ndarray
    observed_values: np.ndarray
    coordinates: np.ndarray
    absolute_errors: np.ndarray
    """For each receiver, a bound on the float32 rounding error of its difference from a nearby row."""
    missing_offsets: np.ndarray
    missing_columns: np.ndarray
    scores: np.ndarray
    """Shape (n_missing, k), like `donors`: for each missing value, a max-heap by (score, row index)."""
    donors: np.ndarray
    worst_scores: np.ndarray
    """For each receiver, the largest root of all its heaps. A row that does not beat it changes nothing."""
    worst_donors: np.ndarray
    limits: np.ndarray
    """For each receiver, the float32 limit that a row's scaled score must be below."""


class DonorSearch:
    """Brute-force nan-Euclidean search among `rows`, whose missing values `missing_mask` marks.

    `donor_counts` and `column_sums` are the count and the sum of each column's observed values.
    """

    def __init__(self, rows: np.ndarray, missing_mask: np.ndarray) -> None:
        rows = np.array(rows, np.float64, order="C")
        np.putmask(rows, missing_mask, np.nan)
        sample = np.sort(rows[sample_quasirandom_indices(len(rows), _SAMPLE_SIZE)], axis=0)  # NaN comes last.
        centers = np.nan_to_num(sample[np.isfinite(sample).sum(axis=0) // 2, np.arange(rows.shape[1])])
        deviations = abs(sample - centers)
        median_deviation = np.median(deviations[deviations > 0]) if (deviations > 0).any() else 1.0
        panels = allocate_aligned(2 * round_up(len(rows), _PANEL_SIZE) * rows.shape[1], np.float32)
        self._stored = _DonorPanels(rows, centers, 1 / float(np.clip(median_deviation, 1e-300, 1e300)), panels)
        self.donor_counts, self.column_sums = np.zeros(rows.shape[1], np.int64), np.zeros(rows.shape[1])
        _fill_panels(self._stored, self.donor_counts, self.column_sums)

    def find_donors(
        self, rows: np.ndarray, observed_mask: np.ndarray, impute_mask: np.ndarray, k: int
    ) -> Neighborhoods:
        """Return up to `k` donors, unsorted, for each set entry of `impute_mask`, in the order of `np.nonzero`.

        Distances are scikit-learn's `nan_euclidean`, over the columns of `observed_mask`. Ties go to the lower row
        index.
        """
        stored, missing_columns = self._stored, np.nonzero(impute_mask)[1].copy()
        coordinates = np.where(observed_mask, (rows - stored.centers) * stored.scale, 0).clip(
            -_MAX_COORDINATE, _MAX_COORDINATE
        )
        # Heap entries beyond a column's donor count get -1, so that they do not keep the limit infinite.
        scores = np.where(np.arange(k) < self.donor_counts[missing_columns, None], np.inf, -1.0)
        receivers = _Receivers(
            observed_offsets=np.append(0, observed_mask.sum(axis=1).cumsum()),
            observed_columns=np.nonzero(observed_mask)[1].copy(),
            observed_values=rows[observed_mask].astype(np.float64),
            coordinates=coordinates[observed_mask].astype(np.float32),
            absolute_errors=2.0**-22 * abs(coordinates).max(axis=1) + 1 / _MAX_COORDINATE,
            missing_offsets=np.append(0, impute_mask.sum(axis=1).cumsum()),
            missing_columns=missing_columns,
            scores=scores,
            donors=np.full(scores.shape, _NO_ROW),
            worst_scores=np.full(len(rows), np.inf),
            worst_donors=np.full(len(rows), _NO_ROW),
            limits=np.full(len(rows), _NO_LIMIT, np.float32),
        )
        _search_donors(stored, receivers)
        has_donor = receivers.donors != _NO_ROW
        offsets, distances = np.append(0, has_donor.sum(axis=1).cumsum()), np.sqrt(scores[has_donor] * rows.shape[1])
        return Neighborhoods(np.arange(len(scores)), offsets, distances, receivers.donors[has_donor])


@noalloc_kernel
def _fill_panels(stored: _DonorPanels, counts: np.ndarray, sums: np.ndarray) -> None:
    """Fill `stored.panels`, and add the count and the sum of each column's observed values to `counts` and `sums`."""
    row_count, column_count = stored.rows.shape
    for row in range(len(stored.panels) // (2 * column_count)):
        for column in range(column_count):
            value = stored.rows[row, column] if row < row_count else np.nan
            coordinate = min(max((value - stored.centers[column]) * stored.scale, -_MAX_COORDINATE), _MAX_COORDINATE)
            offset = to_unsigned((row // _PANEL_SIZE * column_count + column) * 2 * _PANEL_SIZE + row % _PANEL_SIZE)
            is_observed = value == value
            stored.panels[offset], stored.panels[offset + to_unsigned(_PANEL_SIZE)] = (
                coordinate if is_observed else 0.0,
                is_observed,
            )
            counts[column] += is_observed
            sums[column] += value if is_observed else 0.0


@noalloc_kernel
def _search_donors(stored: _DonorPanels, receivers: _Receivers) -> None:
    """Test every stored row against each receiver in float32, and push those that pass into its donor heaps."""
    panel_length = 2 * _PANEL_SIZE * stored.rows.shape[1]
    panel_count = len(stored.panels) // panel_length
    # Visit the panels with a coprime stride: on sorted rows, each would otherwise beat the previous one.
    stride, panel = to_signed(panel_count * 0.618) | 1, 0
    while math.gcd(stride, panel_count) > 1:
        stride += 1
    for _ in range(panel_count):
        panel = (panel + stride) % panel_count
        for receiver in range(len(receivers.limits)):
            excess, negative_limit = splat(np.float32(0), _PANEL_SIZE), -receivers.limits[receiver]
            for entry in range(receivers.observed_offsets[receiver], receivers.observed_offsets[receiver + 1]):
                offset = panel * panel_length + receivers.observed_columns[to_unsigned(entry)] * 2 * _PANEL_SIZE
                differences = load(stored.panels, offset, _PANEL_SIZE) - receivers.coordinates[to_unsigned(entry)]
                is_observed = load(stored.panels, offset + _PANEL_SIZE, _PANEL_SIZE)
                excess = fma(fma(differences, differences, negative_limit), is_observed, excess)
            hit_mask = mask_less_equal(excess, _NEGATIVE_THRESHOLD)
            while hit_mask:
                _push_donor(stored, receivers, receiver, panel * _PANEL_SIZE + count_trailing_zeros(hit_mask))
                hit_mask &= hit_mask - 1


@jit_inline
def _push_donor(stored: _DonorPanels, receivers: _Receivers, receiver_index: int, row_index: int) -> None:
    """Score a stored row exactly, and push it into the receiver's heaps for which it is an observed, nearer donor.

    The receiver's worst entry and its limit are then updated.
    """
    values, total, shared_count = stored.rows[to_unsigned(row_index)], 0.0, 0
    for entry in range(receivers.observed_offsets[receiver_index], receivers.observed_offsets[receiver_index + 1]):
        difference = (
            values[to_unsigned(receivers.observed_columns[to_unsigned(entry)])]
            - receivers.observed_values[to_unsigned(entry)]
        )
        square = difference * difference
        total += square if square > 0 else 0.0
        shared_count += square >= 0
    score = total / shared_count
    if not is_nearer(score, row_index, receivers.worst_scores[receiver_index], receivers.worst_donors[receiver_index]):
        return
    worst_score, worst_donor = 0.0, 0
    for entry in range(receivers.missing_offsets[receiver_index], receivers.missing_offsets[receiver_index + 1]):
        scores, donors = receivers.scores[to_unsigned(entry)], receivers.donors[to_unsigned(entry)]
        value = values[to_unsigned(receivers.missing_columns[to_unsigned(entry)])]
        if (value == value) & is_nearer(score, row_index, scores[0], donors[0]):
            _replace_heap_root(scores, donors, score, row_index)
        if is_nearer(worst_score, worst_donor, scores[0], donors[0]):
            worst_score, worst_donor = scores[0], donors[0]
    receivers.worst_scores[receiver_index], receivers.worst_donors[receiver_index] = worst_score, worst_donor
    relative_error = (len(values) + 8) * 2.0**-22
    max_distance = (math.sqrt(worst_score) * stored.scale + receivers.absolute_errors[receiver_index]) * (
        1 + relative_error
    )
    receivers.limits[receiver_index] = min(max_distance * max_distance, _NO_LIMIT)


@jit_inline
def _replace_heap_root(scores: np.ndarray, donors: np.ndarray, score: float, row_index: int) -> None:
    """Replace the root of the max-heap in `scores` and `donors` by (score, row_index), and sift it down."""
    node = 0
    while 2 * node + 1 < len(scores):
        left, right = to_unsigned(2 * node + 1), to_unsigned(min(2 * node + 2, len(scores) - 1))
        child = right if is_nearer(scores[left], donors[left], scores[right], donors[right]) else left
        if not is_nearer(score, row_index, scores[child], donors[child]):
            break
        scores[to_unsigned(node)], donors[to_unsigned(node)] = scores[child], donors[child]
        node = to_signed(child)
    scores[to_unsigned(node)], donors[to_unsigned(node)] = score, row_index
