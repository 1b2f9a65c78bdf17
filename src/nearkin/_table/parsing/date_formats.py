"""Parsing of dates in an explicit format, and detection of numeric dates such as 20240315, 202403 and 2024.25."""

import math
import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import numpy as np

DECIMAL_YEAR = "decimal year"  # The only supported format that is not a `strptime` format.
POSIX_LAST_YEAR = 2068
_MIN_YEAR, _MAX_YEAR = 1800, 2199  # The range of years accepted in a numeric date.
_EPOCH = datetime(1970, 1, 1)


def detect_numeric_date_format(values: np.ndarray, is_time: bool) -> str | None:
    """Return the format in which every non-NaN value is a date, or None if there is none.

    "%Y%m" and `DECIMAL_YEAR` are tried only if `is_time`, which says that this is the model's time column.
    """
    if not is_time and (values[:50] < _MIN_YEAR * 10_000).any():
        return None
    low, high = np.fmin.reduce(values, initial=np.inf), np.fmax.reduce(values, initial=-np.inf)
    for date_format, scale in (("%Y%m%d", 10_000), ("%Y%m", 100), (DECIMAL_YEAR, 1))[: 3 if is_time else 1]:
        if _MIN_YEAR * scale <= low <= high < (_MAX_YEAR + 1) * scale:
            unique_values = np.unique(values[~np.isnan(values)])
            if (unique_values % 1).any() or scale == 1:  # Integer years remain numbers.
                return DECIMAL_YEAR if scale == 1 and (unique_values % 1).any() else None
            days = (parse_date(f"{value:.0f}", date_format, POSIX_LAST_YEAR) for value in unique_values)
            return None if any(map(math.isnan, days)) else date_format
    return None


def parse_date(text: str, date_format: str, last_year: int) -> float:
    """Return the days since 1970 of `text` in `date_format`, or NaN if it is invalid.

    ISO 8601 is also accepted, because nearkin displays dates in it. A two-digit year is expanded to at most
    `last_year`.
    """
    text = text.strip()
    with suppress(ValueError, OverflowError, re.error):
        if date_format == DECIMAL_YEAR:
            return _to_epoch_days(_parse_decimal_year(text.replace(",", ".")))
        if digits := re.fullmatch(r"([0-9]+)(\.0)?", text):  # Restore the leading zero of 01022024 stored as a number.
            text = digits[1].zfill(len(datetime(2000, 10, 10).strftime(date_format)))
        timestamp = datetime.strptime(text, date_format)
        return _to_epoch_days(
            timestamp.replace(year=expand_year(timestamp.year, last_year)) if "%y" in date_format else timestamp
        )
    with suppress(ValueError, OverflowError):
        if re.match(r"\d{4}-\d\d-\d\d", text):
            return _to_epoch_days(datetime.fromisoformat(text))
    return math.nan


def expand_year(year: int, last_year: int) -> int:
    """Return the latest year up to `last_year` that ends in the same two digits."""
    return last_year - (last_year - year) % 100


def _parse_decimal_year(text: str) -> datetime:
    """Return the time that a decimal year such as 2024.167 denotes, snapping rounded twelfths to month starts."""
    year, fraction = divmod(float(text), 1)
    start, months = datetime(int(year), 1, 1), round(12 * fraction)
    # Monthly series use rounded twelfths, although months differ in length.
    if months < 12 and abs(fraction - months / 12) <= 0.51 * 0.1 ** min(6, max(2, len(text.partition(".")[2]))):
        return start.replace(month=months + 1)
    return start + timedelta(seconds=round(fraction * (start.replace(year=start.year + 1) - start).total_seconds()))


def _to_epoch_days(timestamp: datetime) -> float:
    return (timestamp - _EPOCH.replace(tzinfo=timestamp.tzinfo and UTC)) / timedelta(days=1)
