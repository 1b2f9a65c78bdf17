"""Parsing of dates and timestamps in common formats, as days since 1970."""

import datetime
import re
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
import polars as pl

from nearkin._errors import NearkinError
from nearkin._runtime.cached_property import cached_property
from nearkin._table.advice import build_choice_advice, build_correction_advice
from nearkin._table.parsing.date_formats import POSIX_LAST_YEAR, expand_year, parse_date
from nearkin._table.parsing.labels import get_missing_tokens
from nearkin._table.parsing.numbers import is_conversion_complete
from nearkin._table.parsing.times import has_time_zone, parse_clock_seconds
from nearkin._table.table import RawColumn, normalize_text
from nearkin._table.values import MAX_SHORT_COLUMN_ROWS, MICROSECONDS_PER_DAY, factorize_values, to_epoch_days

_MONTHS = "january february march april may june july august september october november december"
_MONTH_NUMBERS = {name[:length]: month for month, name in enumerate(_MONTHS.split(), 1) for length in (3, 4, 9)}
_DAY, _MONTH_NAME, _YEAR = r"(?P<d>\d\d?)(?:st|nd|rd|th|\.)?", r"(?P<m>[a-z]{3,9})\.?", r"(?P<y>\d{4}|\d\d)"
_RECENT_YEAR = r"(?P<y>(?:19|20)\d\d)"
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
# Groups: y, m, d and q are year, month, day and quarter. The meaning of a and b depends on the date order.
_DATE_PATTERNS = [
    re.compile(rf"{_WEEKDAY}{pattern}", re.ASCII)
    for pattern in (
        r"(?P<y>\d{4})(?P<sep>[-/.])(?P<m>\d\d?)(?P=sep)(?P<d>\d\d?)",
        r"(?P<y>\d{4})(?P<m>\d\d)(?P<d>\d\d)(?:\.0)?",
        r"(?P<y>\d{4}) ?[年년] ?(?P<m>\d\d?) ?[月월](?: ?(?P<d>\d\d?) ?[日일])?",
        r"(?P<a>\d\d?)(?P<sep>[-/.])(?P<b>\d\d?)(?P=sep)(?P<y>\d{4}|(?:(?<!\.)|(?<=\d\d\.\d\d\.))\d\d)",  # Not 1.2.10.
        rf"{_DAY}[ /-]?{_MONTH_NAME},?[ /-]?{_YEAR}",
        rf"{_MONTH_NAME}[ /-]{_DAY},?[ /-]{_YEAR}",
        rf"(?P<y>\d{{4}})[ /-]?{_MONTH_NAME}(?:[ /-]?{_DAY})?",
        # A month or a quarter is parsed as its first day.
        rf"{_RECENT_YEAR}(?:-(?=\d\d)|/|-?m)(?P<m>\d\d?)",
        rf"(?P<m>\d\d?)[-/]{_RECENT_YEAR}",
        rf"{_MONTH_NAME},?[ /-]?(?P<y>\d{{4}})",
        rf"{_MONTH_NAME}(?:[/-]| ?'|)(?P<y>\d\d)",  # Not Jan 21, which is a day.
        rf"{_RECENT_YEAR}[ /-]?q(?P<q>[1-4])",
        rf"q(?P<q>[1-4])[ /-]?{_RECENT_YEAR}",
    )
]
_BEFORE_CLOCK = re.compile(
    r"(?:(?<=\d)(?:,? (?:at )?|[t_-]|(?<=\d{4}):)|(?<=[日일]) ?)(?=\d\d?:|\d\d?\.\d\d\.|\d{6}|\d\d? ?[ap]m)"
)
_YEAR_LAST = re.compile(r"(.* \d\d?) (\d\d:\d\d:\d\d(?: [a-z]+)?) (\d{4})")  # As in Tue Mar 5 10:00:00 EST 2024.
_CJK_CLOCK = re.compile(r"(\d\d?)[時时시] ?(\d\d?)[分분](?: ?(\d\d?)[秒초])?")
_CJK_WEEKDAY = re.compile(r"(?<=[日일]) ?\(\w\)")
_SEASON = re.compile(r"\d\d(\d\d)[-/](\d\d)")
_MONTH_AND_NUMBER = re.compile(r"[a-z]{3,9}[-/]?(\d\d?)")
_DATE_PREFILTER = (
    r"[0-9]([-/.][0-9]+[-/.]|T)[0-9]|[0-9]{4}[-/ ]?[-/A-Za-z年년]|[-/ Qq][0-9]{4}|[A-Za-z]{3}.{0,6}[0-9]{2}"
)
_ISO = re.compile(r"\d{4}-\d\d-\d\d(?:([T ])\d\d:\d\d:\d\d(\.\d{3}|\.\d{6}|\.\d{9})?(Z|[+-]\d\d:?\d\d)?)?", re.ASCII)
_ISO_BASIC = re.compile(r"\d{8}T\d{6}", re.ASCII)
_ORDERS = ("dmy", "mdy", "ymd")
_EPOCH_ORDINAL = datetime.date(1970, 1, 1).toordinal()


class DateParser:
    """A parser of a text column as dates, which also detects the order of day and month.

    The fast paths are `iso_days` and `_split_timestamps`. The general path parses each unique text in every order.
    """

    def __init__(self, raw_column: RawColumn) -> None:
        self.raw_column = raw_column
        self.last_year = raw_column.table.parse_options.last_year or POSIX_LAST_YEAR
        self.iso_days = None if raw_column.date_format else self._parse_iso_dates()

    @property
    def invalid_mask(self) -> np.ndarray:
        """Boolean mask, shape `(n_rows,)`, of the cells that are neither a date in any order nor a missing value."""
        if self.iso_days is not None:
            return np.zeros(len(self.iso_days), dtype=bool)
        if self._split_timestamps:
            return self._split_timestamps.date_parser.invalid_mask
        return (self._present_mask & np.isnan(list(self._days_by_order.values())).all(axis=0))[
            self.raw_column.factorized[1]
        ]

    @property
    def time_zone_mask(self) -> np.ndarray:
        """Boolean mask, shape `(n_rows,)`, of the cells that specify a time zone."""
        if self.iso_days is not None:
            return ~np.isnan(self.iso_days) & (self._iso_format or "").endswith(("Z", "z"))
        if self._split_timestamps:
            return self._split_timestamps.time_zone_mask
        if self.raw_column.date_format:
            return np.full(len(self.raw_column.source), "%z" in self.raw_column.date_format)
        has_zone = np.array([has_time_zone(clock) for _, clock in self._date_time_pairs], dtype=bool)
        return (
            has_zone[self.raw_column.factorized[1]]
            if has_zone.any()
            else np.zeros(len(self.raw_column.source), dtype=bool)
        )

    @cached_property
    def is_date_like(self) -> bool:
        """Whether the column may hold dates, by a cheap test that lets other columns skip the general path.

        It is False for labels that resemble dates, such as the seasons 2010/11 and 2011/12.
        """
        if self.iso_days is not None or self._split_timestamps:
            return True
        if not pl.Series(self.raw_column.factorized[0], dtype=pl.String).str.contains(_DATE_PREFILTER).any():
            return False
        texts = [text for text, is_present in zip(self._texts, self._present_mask, strict=True) if is_present]
        if len(texts) > 1 and all(map(_is_season, texts)):
            return False
        day_numbers = {int(match[1]) if (match := _MONTH_AND_NUMBER.fullmatch(text)) else 0 for text in texts[:400]}
        return not (len(day_numbers) > 27 and day_numbers <= set(range(1, 32)))  # Jan-01 to Jan-31 are days, not years.

    def find_proven_orders(self) -> set[str]:
        """Return the orders, of "dmy" and "mdy", for which some cell is a valid date only in that one of the two."""
        if self.iso_days is None and self._split_timestamps:
            return self._split_timestamps.date_parser.find_proven_orders()
        if self.iso_days is not None or not self.is_date_like or self.invalid_mask.mean() > 0.5:
            return set()
        invalid_as_dmy, invalid_as_mdy = np.isnan(self._days_by_order["dmy"]), np.isnan(self._days_by_order["mdy"])
        return {
            order
            for order, requires_order in (
                ("dmy", invalid_as_mdy & ~invalid_as_dmy),
                ("mdy", invalid_as_dmy & ~invalid_as_mdy),
            )
            if requires_order.any()
        }

    def parse_values(self, fitted_order: str | None = None) -> tuple[np.ndarray, str | None]:
        """Return the days since 1970, shape `(n_rows,)` with NaN for missing, and the date order used.

        The order is None if it was neither specified nor needed. `fitted_order`, that of the training column, resolves
        an ambiguous order. Invalid cells go to `RawColumn.reject_cells`.
        """
        if self.iso_days is not None:
            return self.iso_days, self.raw_column.table.parse_options.date_order
        if self._split_timestamps:
            days, order = self._split_timestamps.date_parser.parse_values(fitted_order)
            return _add_time_of_day(days, self._split_timestamps.seconds), order
        raw_column, codes = self.raw_column, self.raw_column.factorized[1]
        order = raw_column.get_or_decide("date order", lambda: self._infer_date_order(fitted_order))
        days = self._days_by_order[order or "dmy"]
        if (self._present_mask & np.isnan(days)).any():
            detail = (
                f" in the format {raw_column.date_format}" if raw_column.date_format else ", and the column holds dates"
            )
            raw_column.reject_cells(self.invalid_mask, f"is not a date{detail}.")
            has_other_order = (self._present_mask & np.isnan(days))[codes] & ~self.invalid_mask
            problem = f"is not a date in the order {order}, which the column's other cells are read in."
            if has_other_order.any() and not raw_column.table.parse_options.date_order:
                raise raw_column.build_error(has_other_order, problem, build_correction_advice("date_order"))
            raw_column.reject_cells(has_other_order, problem)
        return days[codes], order

    def _parse_iso_dates(self) -> np.ndarray | None:
        """Return the days since 1970 if all non-missing cells have the first value's ISO 8601 format; else None."""
        text = self.raw_column.values
        if not (iso_format := self._iso_format):
            return None
        dtype = pl.Datetime("us") if "%H" in iso_format else pl.Date()
        # Require equal lengths, because Polars would parse 24-3-15 as the year 24.
        has_expected_length = text.str.len_bytes() == len(self._first_value)
        candidates = text if has_expected_length.all() else text.set(~has_expected_length.fill_null(True), None)
        timestamps = candidates.str.strptime(dtype, iso_format, strict=False, cache=False)
        return (
            to_epoch_days(timestamps.to_numpy())
            if is_conversion_complete(text, timestamps, get_missing_tokens(self.raw_column))
            else None
        )

    @cached_property
    def _split_timestamps(self) -> "_SplitTimestamps | None":
        """A long timestamp column split at its first space into dates and times; None if that does not apply.

        This is a fast path: timestamps are mostly unique, but their dates and their times of day repeat.
        """
        first_value = normalize_text(self._first_value)
        if (
            len(self.raw_column.source) <= MAX_SHORT_COLUMN_ROWS
            or self.raw_column.date_format
            or " " not in first_value
        ):
            return None
        if _split_date_time(first_value) != first_value.partition(" ")[::2]:
            return None
        date_texts, time_texts = self.raw_column.values.str.splitn(" ", 2).struct.unnest()
        date_parser = DateParser(replace(self.raw_column, values_override=date_texts.alias("")))
        factorized_times = factorize_values(time_texts)
        texts = [normalize_text(text) for text in factorized_times.texts]
        seconds = np.array([parse_clock_seconds(text) if text else 0 for text in texts])
        if np.isnan(seconds).any() or date_parser.invalid_mask.any():
            return None
        return _SplitTimestamps(
            date_parser,
            seconds[factorized_times.codes],
            np.array(list(map(has_time_zone, texts)))[factorized_times.codes],
        )

    @cached_property
    def _first_value(self) -> str:
        """The first of the first 50 cells that starts with a digit, or "" if none does."""
        return next((text for text in self.raw_column.values.head(50) if text and text[0].isdigit()), "")

    @cached_property
    def _iso_format(self) -> str | None:
        """The `strptime` format of `_first_value` if it is in ISO 8601, else None."""
        if not (match := _ISO.fullmatch(self._first_value)):
            return "%Y%m%dT%H%M%S" if _ISO_BASIC.fullmatch(self._first_value) else None
        separator, fraction, zone = match.groups("")
        time_format = (
            f"{separator}%H:%M:%S{fraction and f'.%{len(fraction) - 1}f'}{zone if zone in ('', 'Z') else '%z'}"
        )
        return f"%Y-%m-%d{separator and time_format}"

    @cached_property
    def _texts(self) -> list[str]:
        """The normalized unique texts, in `raw_column.factorized` order."""
        return [normalize_text(text) for text in self.raw_column.factorized[0]]

    @cached_property
    def _date_time_pairs(self) -> list[tuple[str, str]]:
        """The date and the time of day of each unique text."""
        return list(map(_split_date_time, self._texts))

    @cached_property
    def _present_mask(self) -> np.ndarray:
        """Boolean mask over the unique texts, False for missing-value tokens."""
        missing_tokens = get_missing_tokens(self.raw_column)
        return np.array([text not in missing_tokens for text in self._texts], dtype=bool)

    @cached_property
    def _days_by_order(self) -> dict[str, np.ndarray]:
        """For each date order, the days since 1970 of each unique text, with NaN if invalid or missing."""
        if date_format := self.raw_column.date_format:
            texts = self.raw_column.factorized[0]
            days = np.array([[parse_date(text, date_format, self.last_year) for text in texts]] * len(_ORDERS))
        else:
            days = _parse_timestamps(self._date_time_pairs, self.last_year)
        return dict(zip(_ORDERS, np.where(self._present_mask, days, np.nan), strict=True))

    def _infer_date_order(self, fitted_order: str | None) -> str | None:
        """Return the column's date order, or None if it does not matter. Raise `NearkinError` if it is ambiguous.

        In order of precedence, the evidence is the `date_order` option, this column's cells, the other columns, dots as
        separators, and `fitted_order`. A fitted "ymd" is kept if no other order parses more texts.
        """
        table, dmy_days, mdy_days = self.raw_column.table, self._days_by_order["dmy"], self._days_by_order["mdy"]
        if table.parse_options.date_order:
            return table.parse_options.date_order
        valid_counts = {order: np.count_nonzero(~np.isnan(days)) for order, days in self._days_by_order.items()}
        if fitted_order == "ymd" and valid_counts["ymd"] == max(valid_counts.values()):
            return fitted_order
        if self.find_proven_orders():
            return max(("dmy", "mdy"), key=valid_counts.__getitem__)
        is_ambiguous = (dmy_days != mdy_days) & ~np.isnan(dmy_days)
        if not is_ambiguous.any():
            return "dmy" if valid_counts["ymd"] > valid_counts["dmy"] else None
        if table_order := table.infer_shared_format(
            "date order", lambda raw_column: DateParser(raw_column).find_proven_orders()
        ):
            return table_order
        if re.match(r"\D*\d+\.", self._texts[np.argmax(is_ambiguous)]):
            return "dmy"  # Locales that separate with dots put the day first.
        if fitted_order:
            return fitted_order
        problem = "may have the day or the month first."
        row_mask = is_ambiguous[self.raw_column.factorized[1]]
        raise NearkinError(
            self.raw_column.build_message(row_mask, problem, build_choice_advice("date_order", "dmy", "mdy"))
        )


@dataclass(frozen=True)
class _SplitTimestamps:
    """A timestamp column as a parser of its dates and, for each row, the seconds since midnight and a zone flag."""

    date_parser: DateParser
    seconds: np.ndarray
    time_zone_mask: np.ndarray


def parse_date_strings(texts: tuple[str, ...], order: str | None) -> np.ndarray:
    """Return the days since 1970 of each text, or NaN if it is not a date. An `order` of None means "dmy"."""
    return _parse_timestamps([_split_date_time(normalize_text(text)) for text in texts], POSIX_LAST_YEAR)[
        _ORDERS.index(order or "dmy")
    ]


def _split_date_time(text: str) -> tuple[str, str]:
    """Split normalized `text` into its date and its time of day, which is "" if absent."""
    if text[-1:].isdigit() and text[:1].isalpha() and (match := _YEAR_LAST.fullmatch(text)):
        return f"{match[1]} {match[3]}", match[2]
    if not text.isascii():
        text = _CJK_CLOCK.sub(lambda clock: ":".join(part.zfill(2) for part in filter(None, clock.groups())), text)
        text = _CJK_WEEKDAY.sub("", text)
    date, *clock = _BEFORE_CLOCK.split(text, maxsplit=1)
    return date, "".join(clock)


def _parse_timestamps(date_time_pairs: list[tuple[str, str]], last_year: int) -> np.ndarray:
    """Return the days since 1970 in each of `_ORDERS`, shape `(n_orders, n_pairs)`, with NaN if invalid."""
    days = np.array([_parse_in_all_orders(date, last_year) for date, _ in date_time_pairs]).reshape(-1, len(_ORDERS)).T
    seconds = np.array([parse_clock_seconds(clock) if clock else 0 for _, clock in date_time_pairs])
    return _add_time_of_day(days, seconds)


def _add_time_of_day(days: np.ndarray, seconds: np.ndarray) -> np.ndarray:
    """Return `days` plus `seconds` as fractional days, rounded to the microsecond."""
    return (days * MICROSECONDS_PER_DAY + np.rint(seconds * 1e6)) / MICROSECONDS_PER_DAY


def _is_season(text: str) -> bool:
    """Return whether `text` is two consecutive years, such as 2010/11, which is not November 2010."""
    years = _SEASON.fullmatch(text)
    return years is not None and (int(years[1]) + 1) % 100 == int(years[2])


@lru_cache(maxsize=1 << 15)
def _parse_in_all_orders(date: str, last_year: int) -> tuple[float, ...]:
    """Return the days since 1970 of `date` in each of `_ORDERS`, or NaN. Cached, as many rows share a date."""
    match = next(filter(None, (pattern.fullmatch(date) for pattern in _DATE_PATTERNS)), None)
    return tuple(_compute_epoch_day(match.groupdict(), order, last_year) if match else np.nan for order in _ORDERS)


def _compute_epoch_day(parts: dict[str, str], order: str, last_year: int) -> float:
    """Return the days since 1970 for the groups of a `_DATE_PATTERNS` match, or NaN if there is no such date.

    `order` applies only to ambiguous numeric dates. A two-digit year is expanded to at most `last_year`.
    """
    if "a" in parts:
        parts = parts | dict(zip(order, (parts["a"], parts["b"], parts["y"]), strict=True))
    year = int(parts["y"]) if len(parts["y"]) > 2 else expand_year(int(parts["y"]), last_year)
    try:
        month = 3 * int(parts["q"]) - 2 if "q" in parts else _MONTH_NUMBERS.get(parts["m"]) or int(parts["m"])
        date = datetime.date(year, month, int(parts.get("d") or 1))
    except ValueError:
        return np.nan
    return date.toordinal() - _EPOCH_ORDINAL
