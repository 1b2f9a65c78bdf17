"""Formatting of user-supplied text and values for display."""

import re

# Control characters, line separators, bidirectional overrides and unpaired surrogates.
_CONTROL_CHARACTERS = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")

MAX_VALUE_LENGTH = 200  # characters

SCORE_NAMES = {
    "rmse": "RMSE",
    "mae": "MAE",
    "r2": "R²",
    "brier": "Brier score",
    "accuracy": "accuracy",
    "balanced_accuracy": "balanced accuracy",
    "log_loss": "log loss",
    "auc": "ROC AUC",
    "average_precision": "average precision",
}


def format_count(count: int, noun: str) -> str:
    """Return `count` with `noun`, pluralized as needed: "1 row", "1,200 rows", "3 classes"."""
    return f"{count:,} {noun}{'' if count == 1 else 'es' if noun.endswith('s') else 's'}"


def capitalize_first(text: str) -> str:
    """Uppercase the first character only. Unlike `str.capitalize`, this preserves acronyms such as RMSE."""
    return text[:1].upper() + text[1:]


def escape_control_characters(text: str) -> str:
    """Return `text` with control characters backslash-escaped, so that it is one line and safe for a terminal."""
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)


def format_value(value: object) -> str:
    """Format a cell value for a message: "missing" for None, and text truncated to `MAX_VALUE_LENGTH`.

    Floats have 7 significant digits, except that magnitudes from 1e7 to 1e15 are rounded to an integer.
    """
    if isinstance(value, float):
        return f"{value:.7g}" if abs(value) < 1e7 or abs(value) >= 1e15 else f"{value:.0f}"
    text = "missing" if value is None else str(value)
    return text if len(text) <= MAX_VALUE_LENGTH else f"{text[: MAX_VALUE_LENGTH - 3]}..."
