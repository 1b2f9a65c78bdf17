"""The seasons that the series share, which are the prior for each one's own. A new series has no other."""

import numpy as np

from nearkin._forecasting.panel import Panel
from nearkin._runtime.jit import kernel
from nearkin._serialization import FloatArray, IntArray

MIN_PEER_COUNT = 3  # series in a period


def build_peer_index(panel: Panel, season_lengths: tuple[int, ...]) -> Panel:
    """Return one series: in each period, the mean ratio of the series' values to their own trailing means.

    Each value depends on no later period. It is NaN where fewer than MIN_PEER_COUNT series have a ratio.
    """
    first_period = panel.first_periods.min(keepdims=True)
    sums, counts = np.zeros((2, max(panel.last_periods.max() - first_period[0] + 1, 1)))
    if season_lengths:
        offsets = panel.first_periods - first_period
        sum_ratios(
            panel.values, panel.starts, panel.lengths, offsets, season_lengths[0], season_lengths[-1], sums, counts
        )
    ratios = np.where(counts >= MIN_PEER_COUNT, sums / np.maximum(counts, 1), np.nan)
    return Panel.from_lengths(ratios, first_period, np.array([len(ratios)]))


@kernel(allocates=False)
def sum_ratios(
    values: FloatArray,
    starts: IntArray,
    lengths: IntArray,
    offsets: IntArray,
    min_span: int,
    max_span: int,
    sums: FloatArray,
    counts: FloatArray,
) -> None:
    """Add each value's ratio to the mean of its last `max_span` periods to `sums`, at the series' offset plus its age.

    A series contributes once it has `min_span` periods, and until its first negative value.
    """
    for series in range(len(starts)):
        start, total, known_count = starts[series], 0.0, 0
        for age in range(lengths[series]):
            value = values[start + age]
            if value < 0:
                break
            if value == value:
                total, known_count = total + value, known_count + 1
            if age >= max_span and values[start + age - max_span] == values[start + age - max_span]:
                total, known_count = total - values[start + age - max_span], known_count - 1
            if value == value and age + 1 >= min_span and total > 0:
                sums[offsets[series] + age] += min(value * known_count / total, known_count)
                counts[offsets[series] + age] += 1
