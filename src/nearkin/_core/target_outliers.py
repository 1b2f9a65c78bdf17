"""Detection of invalid regression targets: typos, such as three extra zeros, and nominal amounts, such as $1."""

import re
from collections.abc import Iterator

import numpy as np

from nearkin._errors import Message
from nearkin._serialization import BoolArray, FloatArray
from nearkin._store.records import StoredRows, TargetBounds
from nearkin._text.formatting import format_value

# Maps a minimum ratio to a maximum p-value. The ratio compares the distances from the median of the values above and
# below a gap. A small table says little about its tail, so a wider gap allows a larger p-value.
MAX_P_VALUE_BY_GAP = {5: 1e-3, 100: 0.05}
MAX_TAIL_ROWS, MIN_TAIL_ROWS = 40, 8
ALL_NINES_PATTERN = re.compile(r"-?9{4,}(\.9+|\.0)?")
MIN_NINES_GAP = 1.25  # the ratio of distances from the median that suffices for a value such as 99999
MAX_DECIMALS = 6
NOMINAL_FRACTION = 1e-3  # of the median


def compute_target_bounds(rows: StoredRows) -> TargetBounds:
    """Return the range outside which a regressor's target is a typo. A side without typos is unbounded."""
    ascending = np.sort(rows.targets)
    return -_find_upper_bound(rows, -1, -ascending), _find_upper_bound(rows, 1, ascending[::-1])


def describe_nominal_targets(name: str, targets: FloatArray) -> list[str]:
    """Return one note if some `targets` are nominal amounts, such as sales at 0 or 1; otherwise [].

    A nominal amount is at most `NOMINAL_FRACTION` of the median. `name` is the target column's.
    """
    minimum = targets.min()
    if minimum < 0 or max(minimum, 1) > NOMINAL_FRACTION * 2 * targets.mean():  # The median is at most twice the mean.
        return []
    limit = NOMINAL_FRACTION * np.median(targets)
    nominal_targets = targets[targets <= limit]
    # A skewed distribution has more values in the next decade than below it.
    if limit < 1 or 2 * len(nominal_targets) <= np.count_nonzero(targets <= 10 * limit):
        return []
    value_text = format_value(float(nominal_targets.max())) + (
        " or less" if nominal_targets.min() < nominal_targets.max() else ""
    )
    return [
        Message(
            f"{name!r} is {value_text} in {len(nominal_targets):,} of {len(targets):,} rows, where its median is "
            f"{format_value(float(np.median(targets)))}. These rows lower the predictions. If they are nominal "
            "amounts, such as transfers within a family, leave them out.",
            column=name,
        )
    ]


def _find_upper_bound(rows: StoredRows, sign: int, descending: FloatArray) -> float:
    """Return the bound above which `sign * rows.targets` are typos, or infinity if there are none.

    `sign` is 1 or -1, and `descending` has those signed targets in descending order.
    """
    for bound in _find_gaps(descending):
        targets, features = sign * rows.targets, rows.features
        is_outlier = targets > bound
        is_unexplained = is_outlier.copy()
        is_unexplained[is_outlier] = [not _is_all_nines(value) for value in targets[is_outlier]]
        if not is_unexplained.any():
            return bound
        # A duplicated record is one typo. Different rows with one large target, such as a policy limit, are data.
        records = np.column_stack([targets[is_unexplained], np.nan_to_num(features[is_unexplained])])
        if _are_scale_typos(np.unique(records, axis=0)[:, 0], targets[~is_outlier]) and not any(
            _is_explained_by_column(column, is_unexplained, targets) for column in features.T
        ):
            return bound
    return np.inf


def _find_gaps(descending: FloatArray) -> Iterator[float]:
    """Yield a value within each significant gap among the few largest of `descending`, the lowest first.

    In a power-law tail, i * log(x[i] / x[i + 1]) is exponentially distributed for the i-th largest value, and Hill's
    estimator gives its mean from the smaller values. So a heavy tail's own gaps are not significant.
    """
    size = len(descending)
    max_count = max(min(5, size // 10), size // 100)
    median = descending[(size - 1) // 2] / 2 + descending[size // 2] / 2
    # Exclude values near the median, which in a small table would make any tail look heavy.
    tail_row_count = min(MAX_TAIL_ROWS, max(MIN_TAIL_ROWS, size // 5))
    top_values = descending[: max_count + tail_row_count + 1]
    top_values = top_values[top_values > median]
    log_excesses = np.log(top_values - median)
    gaps = -np.diff(log_excesses)[:max_count]
    for count in np.flatnonzero(gaps >= np.log(MIN_NINES_GAP))[::-1] + 1:
        tail, gap = log_excesses[count : count + tail_row_count + 1], gaps[count - 1]
        if len(tail) <= MIN_TAIL_ROWS:
            continue
        tail_index = np.mean(tail[:-1] - tail[-1]) + 1e-9
        p_value = (1 + count * gap / tail_index / (len(tail) - 1)) ** -(len(tail) - 1.0)
        is_significant = any(gap >= np.log(ratio) and p_value <= limit for ratio, limit in MAX_P_VALUE_BY_GAP.items())
        if is_significant or _is_all_nines(top_values[count - 1]):
            yield float(median + np.exp(tail[0] + min(gap / 2, np.log(2))))


def _is_all_nines(value: float) -> bool:
    """Return whether `value` has four or more integer digits and consists of nines, like the sentinel -9999."""
    return bool(ALL_NINES_PATTERN.fullmatch(str(value)))


def _are_scale_typos(outliers: FloatArray, inliers: FloatArray) -> bool:
    """Return whether there are at most two `outliers`, each a plausible inlier times a power of ten.

    Nearly any large number is a power of ten times an ordinary one. So two outliers are typos only if they differ and
    both end in three zeros, and more than two are treated as valid data.
    """
    if len(outliers) > 2 or (len(outliers) == 2 and (outliers[0] == outliers[1] or (outliers % 1000).any())):
        return False
    corrected = outliers[:, None] / 10.0 ** np.arange(1 if len(outliers) == 1 else 3, 19)
    low, high = inliers.min(), inliers.max()
    margin = 0.5 if len(outliers) == 1 else 0.0  # A single corrected value may itself be the minimum or maximum.
    is_ordinary = (low - margin * abs(low) <= corrected) & (corrected <= high + margin * abs(high))
    for decimals in range(MAX_DECIMALS + 1):
        if _is_rounded_to(inliers, decimals).all():
            is_ordinary &= _is_rounded_to(corrected, decimals)
            break
    return bool(is_ordinary.any(axis=1).all())


def _is_rounded_to(values: FloatArray, decimals: int) -> BoolArray:
    """Return a mask of the `values` that have at most `decimals` decimals, within floating-point error."""
    return np.isclose(values, values.round(decimals), rtol=1e-13, atol=0)


def _is_explained_by_column(feature_values: FloatArray, is_outlier: BoolArray, targets: FloatArray) -> bool:
    """Return whether one column, `feature_values`, accounts for the extreme targets of the `is_outlier` rows.

    It does if those rows are outliers in the column too, or make up most of a level or an interval of it.
    """
    outlier_values, sorted_values = feature_values[is_outlier], np.sort(feature_values[~np.isnan(feature_values)])
    if np.isnan(outlier_values).any():
        return False
    # Two rows with equal targets may be one duplicated record.
    has_several_records = len(np.unique(targets[is_outlier])) > 1 or len(outlier_values) > 2
    if has_several_records and np.count_nonzero(
        (outlier_values.min() <= sorted_values) & (sorted_values <= outlier_values.max())
    ) <= 1.5 * len(outlier_values):
        return True
    return bool(
        outlier_values.min() > next(_find_gaps(sorted_values[::-1]), np.inf)
        or -outlier_values.max() > next(_find_gaps(-sorted_values), np.inf)
    )
