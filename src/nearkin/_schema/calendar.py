"""Periodic features of a date, such as its weekday, time of year and time of day.

Every `days` or `day` argument counts days since 1970-01-01. Weekdays run from 0 (Monday) to 6 (Sunday).
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from dateutil.easter import easter

from nearkin._serialization import FloatArray

DAYS_PER_YEAR = 365.2425  # Mean length of the Gregorian year.
_WEEKDAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
_MONTHS = (
    *("January", "February", "March", "April", "May", "June"),
    *("July", "August", "September", "October", "November", "December"),
)
_MIN_EASTER_OFFSET, _MAX_EASTER_OFFSET = -48, 60  # Shrove Monday and Corpus Christi, in days from Easter
_MAX_ABS_DAYS = 1e9  # Clipping bound that keeps datetime64 from overflowing.


@dataclass(frozen=True)
class CalendarPart:
    """A periodic function of days since 1970, whose values are categorical levels or fractions of a cycle."""

    name: str  # Identifier stored in model files.
    period: float  # in days
    extract_values: Callable[[FloatArray], FloatArray]
    label: str  # Display name in explanations.
    format_value: Callable[[float], str]
    bin_count: int = 0  # Number of bins that a cycle is divided into; 0 if the values are categorical.


def _get_weekday(days: FloatArray) -> FloatArray:
    """Return the weekday of each of `days`, from 0 (Monday) to 6 (Sunday)."""
    return (np.floor(days) + 3) % 7  # 1 January 1970 was a Thursday.


def _to_dates(days: FloatArray) -> np.ndarray:
    """Convert `days` to datetime64[D], dropping the time of day. NaN becomes 1970-01-01."""
    return np.floor(np.nan_to_num(days).clip(-_MAX_ABS_DAYS, _MAX_ABS_DAYS)).astype(np.int64).astype("datetime64[D]")


def _get_month_day(days: FloatArray) -> FloatArray:
    """Return 100 * month + day of month, such as 1225 for 25 December in any year. NaN stays NaN."""
    dates = _to_dates(days)
    months = dates.astype("datetime64[M]")
    month, day = months.astype(np.int64) % 12 + 1, (dates - months).astype(np.int64) + 1
    return np.where(np.isnan(days), np.nan, 100 * month + day)


def _get_weekday_of_month(days: FloatArray) -> FloatArray:
    """Return 100 * month + 10 * (zero-based occurrence in the month) + weekday: 1133 for November's 4th Thursday."""
    month, day = np.divmod(_get_month_day(days), 100)
    return 100 * month + 10 * ((day - 1) // 7) + _get_weekday(days)


def _get_last_weekday_of_month(days: FloatArray) -> FloatArray:
    """Return 10 * month + weekday for the last 7 days of a month (50 for May's last Monday), and 0 otherwise."""
    month = _get_month_day(days) // 100
    return (10 * month + _get_weekday(days)) * (_get_month_day(days + 7) // 100 != month)


def _get_days_from_easter(days: FloatArray) -> FloatArray:
    """Return the signed offset in days from Western Easter Sunday, clipped to one day beyond the movable feasts."""
    dates = _to_dates(days)
    years, indices = np.unique(dates.astype("datetime64[Y]").astype(np.int64).clip(-387, 2129), return_inverse=True)
    sundays = np.array([easter(1970 + year) for year in years.tolist()], "datetime64[D]")  # defined for 1583 to 4099
    offsets = (dates - sundays[indices]).astype(np.int64).clip(_MIN_EASTER_OFFSET - 1, _MAX_EASTER_OFFSET + 1)
    return np.where(np.isnan(days), np.nan, offsets)


def _describe_weekday_of_month(day: float) -> str:
    """Return the weekday of `day` with its ordinal in the month, such as "4th Thursday"."""
    day_of_month = int(_get_month_day(np.array([day]))[0]) % 100
    return f"{('1st', '2nd', '3rd', '4th', '5th')[(day_of_month - 1) // 7]} {_format_weekday(day)}"


def _describe_days_from_easter(day: float) -> str:
    """Return the offset of `day` from Easter, such as "Easter -2", or "not near" outside the movable feasts."""
    offset = int(_get_days_from_easter(np.array([day]))[0])
    return f"Easter {offset:+}" if _MIN_EASTER_OFFSET <= offset <= _MAX_EASTER_OFFSET else "not near"


def _get_day_fraction(days: FloatArray) -> FloatArray:
    """Return the time of day as a fraction in [0, 1)."""
    # Round to the second, so that a time of day has the same value on every date.
    return np.rint(days % 1 * 86_400) / 86_400 % 1


def _format_weekday(day: float) -> str:
    return _WEEKDAYS[int(_get_weekday(np.array(day)))]


def _format_day_and_month(day: float) -> str:
    month, day_of_month = divmod(int(_get_month_day(np.array([day]))[0]), 100)
    return f"{day_of_month} {_MONTHS[month - 1]}"


def _format_time_of_day(day: float) -> str:
    """Format the time of day of `day` as HH:MM."""
    hours, seconds = divmod(round(float(_get_day_fraction(np.array(day))) * 86_400), 3600)
    return f"{hours:02}:{seconds // 60:02}"


# Ordered by increasing period. Model files also refer to a part by its index here, so only append to this tuple.
CALENDAR_PARTS = (
    CalendarPart("time of day", 1, _get_day_fraction, "time of day", _format_time_of_day, bin_count=12),
    CalendarPart("weekday", 7, _get_weekday, "weekday", _format_weekday),
    CalendarPart(
        "time of year",
        DAYS_PER_YEAR,
        lambda days: np.floor(days) / DAYS_PER_YEAR % 1,
        "time of year",
        _format_day_and_month,
        bin_count=12,
    ),
    CalendarPart("yearly date", DAYS_PER_YEAR, _get_month_day, "time of year", _format_day_and_month),
    CalendarPart("weekday of month", DAYS_PER_YEAR, _get_weekday_of_month, "day of month", _describe_weekday_of_month),
    CalendarPart(
        "last weekday of month", DAYS_PER_YEAR, _get_last_weekday_of_month, "day of month", _describe_weekday_of_month
    ),
    CalendarPart("days from Easter", DAYS_PER_YEAR, _get_days_from_easter, "Easter", _describe_days_from_easter),
)
