"""Formatting of numbers, scores, lists and hyperparameters for report text and tables."""

import math
from collections.abc import Iterable, Sequence
from statistics import median_low

from nearkin._serialization import State
from nearkin._text.formatting import format_value

PERCENT_SCORES = ("accuracy", "balanced_accuracy")
SCALE_LABELS = {"none": "unscaled", "standard": "standardised", "range": "range-scaled", "robust": "robustly scaled"}


def format_significant(value: float | None, digits: int = 4, *, reference: float | None = None) -> str:
    """Format `value` with `digits` significant digits and thousands separators; None gives "n/a".

    With a nonzero `reference`, use the number of decimals that `reference` would get. Integer digits are never rounded
    away, except that magnitudes outside [1e-4, 1e13) use the `g` format with at most 4 digits.
    """
    if value is None:
        return "n/a"
    magnitude = abs(reference or value) or 1.0
    if not 1e-4 <= magnitude < 1e13 or abs(value) >= 1e13:
        return f"{value:z.{min(digits, 4)}g}"
    return f"{value:z,.{max(0, digits - 1 - math.floor(math.log10(magnitude)))}f}"


def format_trimmed(value: float | None, digits: int = 6) -> str:
    """Format `value` as `format_significant` does, without trailing decimal zeros."""
    text = format_significant(value, digits)
    return text.rstrip("0").rstrip(".") if "." in text and "e" not in text else text


def format_score(score_name: str, value: float | None, digits: int = 4, reference: float | None = None) -> str:
    """Format `value` in the style of the score `score_name`; None gives "n/a".

    Accuracies are percentages. RMSE and MAE are in target units, so they use `format_significant` with `digits` and
    `reference`. Other scores are unitless and get `max(4, digits) - 1` decimals.
    """
    if value is not None and score_name in PERCENT_SCORES:
        return f"{value:z.{1 if digits < 5 else 2}%}"
    return (
        format_significant(value, digits, reference=reference)
        if score_name in ("rmse", "mae")
        else format_significant(value, max(4, digits), reference=1)
    )


def format_estimate(score_name: str, result: State, digits: int = 4, reference: float | None = None) -> str:
    """Format a `Scorecard.summarize_score` result as "value ± standard error", both with the same decimals.

    A part that is None is omitted; if both are, return "n/a".
    """
    parts = (part for part in (result["value"], result["standard_error"]) if part is not None)
    return " ± ".join(format_score(score_name, part, digits, reference or result["value"]) for part in parts) or "n/a"


def compute_median_magnitude(values: Iterable[float | None]) -> float | None:
    """Return the lower median of the absolute `values` that are not None, or None if there are none.

    It serves as the `reference` that gives a whole table column the same decimals.
    """
    magnitudes = [abs(value) for value in values if value is not None]
    return median_low(magnitudes) if magnitudes else None


def format_list(items: Sequence[str], max_items: int = 4) -> str:
    """Join non-empty `items` as "a, b and c". With more than `max_items`, the last item shown is "N more"."""
    items = [*items[: max_items - 1], f"{len(items) - max_items + 1:,} more"] if len(items) > max_items else items
    return items[0] if len(items) == 1 else f"{', '.join(items[:-1])} and {items[-1]}"


def format_assignments(values: State, max_items: int = 4) -> str:
    """Format a dict as "a = 1 and b = 2", truncated to `max_items` as in `format_list`."""
    return format_list([f"{name} = {format_value(value)}" for name, value in values.items()], max_items)


def format_hyperparameters(hyperparameters: State) -> str:
    """Format a dict of hyperparameters as a short label, such as "k = 5, standardised"."""
    templates = {"n_neighbors": "k = {}", "degree": "degree {}", "weights": "{} weights"}
    return ", ".join(
        SCALE_LABELS[value] if name == "scale" else templates.get(name, "{}").format(value)
        for name, value in hyperparameters.items()
    )


def find_k_sweep_indices(candidates: Sequence[State], best_candidate: State) -> list[int]:
    """Return the indices of the `candidates` that equal `best_candidate` except in `n_neighbors`, sorted by it."""
    fixed_parameters = {name: value for name, value in best_candidate.items() if name != "n_neighbors"}
    indices = [index for index, candidate in enumerate(candidates) if fixed_parameters.items() <= candidate.items()]
    return sorted(indices, key=lambda index: candidates[index]["n_neighbors"])
