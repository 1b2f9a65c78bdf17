"""Parsing of times of day, as hours, and of durations, as days."""

import re
from collections.abc import Callable
from functools import lru_cache

import numpy as np

from nearkin._table.parsing.labels import get_missing_tokens
from nearkin._table.table import RawColumn, normalize_text
from nearkin._table.values import MAX_SHORT_COLUMN_ROWS, MICROSECONDS_PER_DAY

# UTC offsets in hours. CST and IST are ambiguous, and have their most common meanings here.
_ZONE_OFFSETS = {
    zone: offset
    for offset, zones in {
        -10: "hst", -9: "akst", -8: "akdt pst", -7: "pdt mst", -6: "mdt cst", -5: "cdt est", -4: "edt",
        0: "z utc gmt wet", 1: "bst cet west", 2: "cest eet sast", 3: "eest msk", 5.5: "ist",
        8: "awst hkt sgt", 9: "jst kst", 9.5: "acst", 10: "aest", 11: "aedt", 12: "nzst", 13: "nzdt",
    }.items()
    for zone in zones.split()
}  # fmt: skip
_CLOCK = re.compile(
    r"(?P<hour>\d\d?)"
    r"(?:(?::|\.(?=\d\d\.)|(?=\d{4}))(?P<minute>[0-5]\d)(?:[:.]?(?P<second>[0-5]\d(?:\.\d+)?))?|(?= ?[ap]))"
    r" ?(?:(?P<meridiem>[ap])\.?m\.?)? ?"
    rf"(?P<zone>(?P<name>{'|'.join(_ZONE_OFFSETS)})? ?"
    r"(?:(?P<offset_hours>[+-]\d\d?):?(?P<offset_minutes>\d\d)?)?)",
    re.ASCII,
)
_SECONDS_PER_UNIT = {
    unit: seconds
    for seconds, units in {
        0.001: "ms",
        1: "s sec secs second seconds",
        60: "m min mins minute minutes",
        3600: "h hr hrs hour hours",
        86_400: "d day days",
        604_800: "w wk wks week weeks",
    }.items()
    for unit in units.split()
}
_AMOUNT = r"\d{1,12}(?:\.\d+)?"
_TERM = re.compile(rf"({_AMOUNT}) ?([a-z]+)\.?,? ?", re.ASCII)
_TERMS = re.compile(rf"(-?)(?:{_TERM.pattern}){{1,6}}", re.ASCII)  # 2 hr 5 min
# M is accepted only after the T, since before it M means months.
_ISO_DURATION = re.compile(r"(-?)p((?:[\d.]+[wd])*)(?:t((?:[\d.]+[hms])+))?", re.ASCII)
_ELAPSED = re.compile(r"(?:(-?\d{1,9}) days?,? )?([+-]?)(\d{1,9})[:h]([0-5]\d)(?::([0-5]\d(?:\.\d+)?))?", re.ASCII)
# With a fraction, 3:45.2 is minutes and seconds.
_MINUTES_SECONDS = re.compile(r"([+-]?)(\d{1,9}):([0-5]\d\.\d+)", re.ASCII)


class _TimeParser:
    """Base class of the parsers of a text column as times. `parse_seconds` converts one text, or returns NaN.

    `values` holds the times in units of `microseconds_per_unit`, with NaN if missing or invalid. `invalid_mask` marks
    the cells that are neither a time nor a missing value. Both have shape `(n_rows,)`.
    """

    def __init__(
        self, raw_column: RawColumn, parse_seconds: Callable[[str], float], microseconds_per_unit: float
    ) -> None:
        seconds = _parse_iso_times(raw_column)
        if seconds is not None:
            self.invalid_mask = np.zeros(len(seconds), dtype=bool)
        else:
            (texts, codes), missing_tokens = raw_column.factorized, get_missing_tokens(raw_column)
            texts = [normalize_text(text) for text in texts]
            is_present = np.array([text not in missing_tokens for text in texts], dtype=bool)
            seconds = np.where(
                is_present, [np.nan if text.isdigit() else parse_seconds(text) for text in texts], np.nan
            )[codes]
            self.invalid_mask = np.isnan(seconds) & is_present[codes]
        self.values = np.rint(seconds * 1e6) / microseconds_per_unit


class TimeOfDayParser(_TimeParser):
    """A parser of a text column as times of day, in hours since midnight."""

    def __init__(self, raw_column: RawColumn) -> None:
        super().__init__(raw_column, _parse_time_of_day, MICROSECONDS_PER_DAY / 24)


class DurationParser(_TimeParser):
    """A parser of a text column as durations, in days."""

    def __init__(self, raw_column: RawColumn) -> None:
        super().__init__(raw_column, _parse_duration, MICROSECONDS_PER_DAY)


def get_units_per_day(unit: str) -> float | None:
    """Return how many of `unit` make a day, or None unless it is clearly a time unit ("m" may be meters)."""
    return (
        86_400 / _SECONDS_PER_UNIT[normalize_text(unit)]
        if normalize_text(unit) in _SECONDS_PER_UNIT and normalize_text(unit) not in ("m", "w")
        else None
    )


@lru_cache(maxsize=1 << 17)
def parse_clock_seconds(clock: str) -> float:
    """Return the seconds since midnight of a normalized time of day, in UTC if it has a zone; NaN if invalid."""
    if not (match := _CLOCK.fullmatch(clock)) or int(match["hour"]) > (12 if match["meridiem"] else 24):
        return np.nan
    hour, offset_hours = int(match["hour"]), match["offset_hours"]
    hours = hour % 12 + 12 * (match["meridiem"] == "p") if match["meridiem"] else hour
    offset_minutes = (
        int(offset_hours) * 60 + int(offset_hours[0] + (match["offset_minutes"] or "0"))
        if offset_hours
        else 60 * _ZONE_OFFSETS.get(match["name"], 0)
    )
    return (hours * 60 + int(match["minute"] or 0) - offset_minutes) * 60 + float(match["second"] or 0)


@lru_cache(maxsize=1 << 17)
def has_time_zone(clock: str) -> bool:
    """Return whether `clock`, a normalized time of day, has a zone name or a UTC offset."""
    match = _CLOCK.fullmatch(clock)
    return match is not None and bool(match["zone"])


def _parse_iso_times(raw_column: RawColumn) -> np.ndarray | None:
    """Return the seconds since midnight for a long column written entirely as HH:MM:SS; else None (a fast path)."""
    if len(raw_column.source) <= MAX_SHORT_COLUMN_ROWS or raw_column.missing_values:
        return None
    for text in (raw_column.values.head(50), raw_column.values):
        # Polars parses a time faster as part of a datetime.
        times = ("1970-01-01 " + text).str.to_datetime("%Y-%m-%d %H:%M:%S", time_unit="ms", strict=False, cache=False)
        if times.null_count() > text.null_count() or (text.str.len_bytes() != 8).any():
            return None
    return times.to_physical().to_numpy() / 1000


def _parse_time_of_day(text: str) -> float:
    """Return the seconds since midnight, or NaN if `text` is invalid or is a duration such as 3:45.2."""
    return np.nan if _MINUTES_SECONDS.fullmatch(text) else parse_clock_seconds(text)


def _parse_duration(text: str) -> float:
    """Return the seconds in a normalized duration such as 26:30, 3:45.2, 1h 30m or pt1h30m; NaN if invalid."""
    if match := _ELAPSED.fullmatch(text):
        days, sign, hours, minutes, seconds = match.groups("0")
        return int(days) * 86_400 + _apply_sign(sign, int(hours) * 3600 + int(minutes) * 60 + float(seconds))
    if match := _MINUTES_SECONDS.fullmatch(text):
        return _apply_sign(match[1], int(match[2]) * 60 + float(match[3]))
    if match := _ISO_DURATION.fullmatch(text):
        text = "".join(match.groups(""))
    if match := _TERMS.fullmatch(text):
        term_seconds = (float(amount) * _SECONDS_PER_UNIT.get(unit, np.nan) for amount, unit in _TERM.findall(text))
        return _apply_sign(match[1], sum(term_seconds))
    return np.nan


def _apply_sign(sign: str, seconds: float) -> float:
    return -seconds if sign == "-" else seconds
