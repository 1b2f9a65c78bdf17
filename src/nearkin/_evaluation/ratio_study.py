"""Ratio study statistics from the IAAO Standard on Ratio Studies (2013).

A ratio is a prediction divided by the true price. Sample weights act as frequency weights.
"""

import numpy as np

from nearkin._serialization import FloatArray, State

# The standard's acceptable (low, high) ranges for residential property.
IAAO_RANGES = {"median_ratio": (0.9, 1.1), "cod": (5.0, 15.0), "prd": (0.98, 1.03), "prb": (-0.05, 0.05)}
MIN_RATIO_ROWS = 5
MIN_POSITIVE_FRACTION = 0.95  # A target with a smaller fraction of positive values is not treated as a price.


def is_mostly_positive(targets: FloatArray) -> bool:
    """Return whether at least `MIN_POSITIVE_FRACTION` of `targets` are above 0."""
    return bool(np.mean(targets > 0) >= MIN_POSITIVE_FRACTION)


def compute_ratio_study(predictions: FloatArray, prices: FloatArray, weights: FloatArray) -> State | None:
    """Return the weighted median ratio, COD, PRD and PRB over the rows with a price above 0.

    COD is the coefficient of dispersion in percent, PRD the price-related differential, and PRB the price-related bias.
    Return None with fewer than `MIN_RATIO_ROWS` such rows, or if the median ratio or the ratio of totals is not
    positive.
    """
    predictions, prices, weights = (array[prices > 0] for array in (predictions, prices, weights))
    if len(prices) < MIN_RATIO_ROWS:
        return None
    ratios = predictions / prices
    median = compute_weighted_median(ratios, weights)
    ratio_of_totals = float(weights @ predictions / (weights @ prices))
    if min(median, ratio_of_totals) <= 0:
        return None
    deviations = ratios / median - 1
    # The value proxy averages price and prediction: regressing on price alone would make noise look like bias.
    value_proxies = (predictions / median + prices) / 2
    is_positive = value_proxies > 0
    return {
        "rows": len(prices),
        "median_ratio": median,
        "cod": 100 * float(np.average(np.abs(deviations), weights=weights)),
        "prd": float(np.average(ratios, weights=weights)) / ratio_of_totals,
        "prb": _compute_weighted_slope(
            np.log2(value_proxies[is_positive]), deviations[is_positive], weights[is_positive]
        ),
    }


def compare_with_iaao_ranges(study: State) -> dict[str, str | None]:
    """Map each statistic of `study` to "below", "within" or "above" its IAAO range, or to None if it is undefined."""

    def classify_value(value: float | None, low: float, high: float) -> str | None:
        return None if value is None else "below" if value < low else "above" if value > high else "within"

    return {name: classify_value(study[name], *bounds) for name, bounds in IAAO_RANGES.items()}


def compute_weighted_median(values: FloatArray, weights: FloatArray) -> float:
    """Return the weighted median. If the weight splits evenly between two values, return their midpoint."""
    order = np.argsort(values)
    cumulative_fractions = np.cumsum(weights[order]) / weights.sum()
    return float(values[order[np.searchsorted(cumulative_fractions, [0.5 - 1e-12, 0.5 + 1e-12])]].mean())


def _compute_weighted_slope(x: FloatArray, y: FloatArray, weights: FloatArray) -> float | None:
    """Return the weighted least-squares slope of `y` on `x`, or None if `x` is constant."""
    if np.ptp(x) < 1e-9:
        return None
    centered_x = x - np.average(x, weights=weights)
    return float((weights * centered_x) @ y / (weights @ centered_x**2))
