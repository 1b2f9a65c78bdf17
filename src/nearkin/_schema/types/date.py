"""The date column type."""

import datetime
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from nearkin._errors import AdvicePart, NearkinError, format_option
from nearkin._schema.calendar import CALENDAR_PARTS, CalendarPart
from nearkin._schema.column import Column, require_strings
from nearkin._table.advice import IN_READ_TABLE, build_choice_advice
from nearkin._table.parsing.date_formats import POSIX_LAST_YEAR
from nearkin._table.parsing.labels import compute_present_mask
from nearkin._table.table import RawColumn
from nearkin._table.values import MICROSECONDS_PER_DAY, CellType, factorize_values, is_integer_valued

if TYPE_CHECKING:
    import polars as pl

_DAY_BOUNDS = (-719_162, 2_932_896)  # Days since 1970 of 0001-01-01 and 9999-12-31.
_MAX_YEARS_AHEAD = 10  # A two-digit year further in the future than this may belong to the previous century.
# Endings of dates that are commonly used as sentinels for "never" or "unknown".
_SENTINEL_DATE_SUFFIXES = ("-01-01", "-12-31", "1899-12-30")


@dataclass(frozen=True)
class Date(Column):
    """A date, with or without a time, encoded as fractional days since 1970-01-01."""

    date_order: str | None = None  # Resolves ambiguous text in later tables, such as a single 01/02/2024.
    date_format: str | None = None  # `strptime` format from the user, or detected for dates stored as numbers.
    last_year: int | None = None  # Latest year that a two-digit year can denote. None in files before format 4.
    # Whether the training values had time zones, and so are encoded in UTC. None if unknown.
    has_time_zone: bool | None = False
    # Names of the CALENDAR_PARTS that the learned model selected.
    calendar_part_names: tuple[str, ...] = ()

    type_name = "date"
    value_description = "a date"
    is_numeric = False
    is_date = True
    native_cell_types = (CellType.DATE, CellType.ZONED_DATE)

    @property
    def encoded_unit(self) -> str:
        return "days since 1970"

    @property
    def calendar_parts(self) -> list[CalendarPart]:
        return [part for part in CALENDAR_PARTS if part.name in self.calendar_part_names]

    def with_calendar(self, part_names: tuple[str, ...]) -> Self:
        return replace(self, calendar_part_names=part_names)

    def format_details(self, feature_values: np.ndarray) -> dict[str, list[str]]:
        days = feature_values.tolist()
        return {
            part.label: [part.format_value(day) if day == day else "" for day in days] for part in self.calendar_parts
        }

    def describe_difference(self, query_value: float, neighbor_value: float) -> str:
        pairs = self.format_details(np.array([query_value, neighbor_value])).values()
        return "; ".join(
            f"{query_text} against {neighbor_text}"
            for query_text, neighbor_text in pairs
            if query_text and neighbor_text and query_text != neighbor_text
        )

    def describe_values(self, known_values: np.ndarray) -> dict[str, Any]:
        return super().describe_values(known_values) | (
            {"calendar": list(self.calendar_part_names)} if self.calendar_part_names else {}
        )

    def fit(self, raw_column: RawColumn) -> tuple[Self, np.ndarray]:
        """Infer the date order, two-digit year window and time zone use, and return the column and the encoded days.

        A column that mixes values with and without a time zone raises NearkinError.
        """
        column = replace(self, date_format=raw_column.date_format or self.date_format, has_time_zone=None)
        column, days = column._read_days(raw_column := column._prepare_raw_column(raw_column))
        if raw_column.text_part is not None and raw_column.table.parse_options.last_year is None:
            column, days = column._resolve_century(raw_column, days)
        first_year, last_year = (_get_year(extreme.reduce(days, initial=np.nan)) for extreme in (np.fmin, np.fmax))
        # Center the two-digit year window on the training dates.
        if column.last_year is None and last_year - first_year < 100:
            column = replace(column, last_year=min(9999, max(100, (first_year + last_year) // 2 + 50)))
        column = replace(column, last_year=column.last_year or POSIX_LAST_YEAR)
        has_time_zone, is_present = _find_zoned_rows(raw_column), ~np.isnan(days)
        column = replace(
            column, has_time_zone=bool(2 * np.count_nonzero(has_time_zone & is_present) > np.count_nonzero(is_present))
        )
        column._check_time_zones(raw_column, is_present, "unlike most of the column")
        return column, days

    def encode(self, raw_column: RawColumn) -> tuple[Self, np.ndarray]:
        return super().encode(self._prepare_raw_column(raw_column))

    def _prepare_raw_column(self, raw_column: RawColumn) -> RawColumn:
        """Return `raw_column` with this column's `date_format` and `last_year` where its table sets none.

        Numeric cells are converted to text, so that they are parsed as dates.
        """
        parse_options = raw_column.table.parse_options
        if self.date_format and not raw_column.date_format:
            parse_options = replace(
                parse_options, date_formats=(*parse_options.date_formats, (raw_column.name, self.date_format))
            )
        if self.last_year and not parse_options.last_year and raw_column.is_text:
            parse_options = replace(parse_options, last_year=self.last_year)
        has_numbers = any(part.cell_type is CellType.NUMBER for part in raw_column.parts)
        if parse_options is raw_column.table.parse_options and not has_numbers:
            return raw_column
        return RawColumn(
            replace(raw_column.table, parse_options=parse_options),
            raw_column.name,
            factorize_values(raw_column.source) if has_numbers else raw_column.source,
        )

    def _read_days(self, raw_column: RawColumn) -> tuple[Self, np.ndarray]:
        """Parse `raw_column`, and return a column with the date order and `last_year` used, and the encoded days."""
        from nearkin._table.parsing.dates import DateParser

        parsed, date_order = (
            (None, None) if raw_column.text_part is None else raw_column.text_part.get_parser(DateParser).parse_values()
        )
        column = replace(self, date_order=date_order, last_year=raw_column.table.parse_options.last_year)
        return column, column._merge_parts(raw_column, parsed)

    def _resolve_century(self, raw_column: RawColumn, days: np.ndarray) -> tuple[Self, np.ndarray]:
        """Choose the century of two-digit years that the POSIX rule (68 is 2068, 69 is 1969) puts far in the future.

        If the years lie on both sides of that boundary, they are reparsed as past dates and a note is added. Other
        ambiguous years raise NearkinError. Returns the column and `days`, which are unchanged if no year is ambiguous.
        """
        this_year = datetime.date.today().year
        is_far_future = days >= _get_first_day(this_year + _MAX_YEARS_AHEAD + 1)
        if not (is_far_future & (days < _get_first_day(POSIX_LAST_YEAR + 1))).any():
            return self, days
        column, past_days = self._read_days(replace(self, last_year=this_year)._prepare_raw_column(raw_column))
        if not (is_ambiguous := is_far_future & (past_days != days)).any():
            return self, days
        year = _get_year(past_days[is_ambiguous][0])
        if np.nanmin(days) >= _get_first_day(1979) or days[is_ambiguous].max() < _get_first_day(2059):
            advice = build_choice_advice("last_year", this_year, POSIX_LAST_YEAR)
            raise NearkinError(raw_column.build_message(is_ambiguous, f"may be in {year} or in {year + 100}.", advice))
        outcome = f"is read as {year}: the column's two-digit years are taken to end in {this_year}."
        advice = AdvicePart(" To change that, give ", format_option("last_year"), IN_READ_TABLE, ".")
        raw_column.table.notes.append(raw_column.build_message(is_ambiguous, outcome, advice))
        return column, past_days

    def to_series(self, feature_values: np.ndarray) -> "pl.Series":
        import polars as pl

        days, zone = pl.Series(feature_values, nan_to_null=True), "UTC" if self.has_time_zone else None
        if is_integer_valued(feature_values) and not zone:
            return days.cast(pl.Int32).cast(pl.Date)
        milliseconds = np.rint(feature_values * (MICROSECONDS_PER_DAY / 1000))
        if np.array_equal(milliseconds * 1000 / MICROSECONDS_PER_DAY, feature_values, equal_nan=True):
            return pl.Series(milliseconds, nan_to_null=True).cast(pl.Int64).cast(pl.Datetime("ms", zone))
        return (days * MICROSECONDS_PER_DAY).round().cast(pl.Int64).cast(pl.Datetime("us", zone))

    def get_sentinel_threshold(self, value: float) -> float:
        return 1 if self._decode_value(np.floor(value))[:10].endswith(_SENTINEL_DATE_SUFFIXES) else 20

    def to_state(self) -> dict[str, Any]:
        return super().to_state() | {
            "date_order": self.date_order,
            "date_format": self.date_format,
            "last_year": self.last_year,
            "zoned": self.has_time_zone,
            "calendar": self.calendar_part_names,
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        return replace(
            super().from_state(state),
            date_order=state.get("date_order"),
            date_format=state.get("date_format"),
            last_year=state.get("last_year"),
            has_time_zone=state.get("zoned"),
            calendar_part_names=require_strings(state.get("calendar", ())),
        )

    def is_valid(self) -> bool:
        is_known = self.date_order in (None, "dmy", "mdy", "ymd") and self.has_time_zone in (None, 0, 1)
        is_known &= isinstance(self.date_format, str | None) and (self.last_year or 100) in range(100, 10_000)
        return super().is_valid() and is_known and len(self.calendar_parts) == len(self.calendar_part_names)

    @classmethod
    def _find_invalid_text(cls, raw_text: RawColumn) -> np.ndarray:
        from nearkin._table.parsing.dates import DateParser

        parser = raw_text.get_parser(DateParser)
        return parser.invalid_mask if parser.is_date_like else compute_present_mask(raw_text)

    def _parse_text(self, raw_text: RawColumn) -> np.ndarray:
        from nearkin._table.parsing.dates import DateParser

        return raw_text.get_parser(DateParser).parse_values(self.date_order)[0]

    def _validate_values(self, raw_column: RawColumn, values: np.ndarray) -> np.ndarray:
        if raw_column.missing_values:
            from nearkin._table.parsing.dates import parse_date_strings

            missing_days = parse_date_strings(
                raw_column.missing_values, raw_column.table.parse_options.date_order or self.date_order
            )
            values = np.where(np.isin(values, missing_days) | np.isin(np.floor(values), missing_days), np.nan, values)
        if self.has_time_zone is not None:
            self._check_time_zones(raw_column, ~np.isnan(values), "unlike the dates that the model was fitted on")
        return values

    def _check_time_zones(self, raw_column: RawColumn, is_present: np.ndarray, comparison_phrase: str) -> None:
        """Raise NearkinError if a row in `is_present` has a time zone and `has_time_zone` is false, or the reverse.

        `comparison_phrase` tells the user what the row differs from.
        """
        if (is_mismatch := is_present & (_find_zoned_rows(raw_column) != self.has_time_zone)).any():
            article, advice = "a", "Write it as the same local time that they use, without a zone."
            if self.has_time_zone:
                article, advice = "no", "Add its zone, as in 2024-03-15 08:30+01:00, or Z for UTC."
            problem = f"has {article} time zone, {comparison_phrase}, so the hours between them are not known. {advice}"
            raise raw_column.build_error(is_mismatch, problem)

    def _decode_value(self, value: float) -> str:
        """Format days since 1970 as ISO 8601. A zoned column gets "Z"; any other omits a time of midnight."""
        timestamp = np.datetime64(round(min(max(value, _DAY_BOUNDS[0]), _DAY_BOUNDS[1] + 1) * 86_400_000), "ms")
        text = str(timestamp).removesuffix(".000")
        return f"{text}Z" if self.has_time_zone else text.removesuffix("T00:00:00")


def _get_year(day: float) -> int:
    """Return the calendar year of `day`, in days since 1970. NaN gives 1970."""
    return 1970 + int(np.datetime64(int(np.floor(np.nan_to_num(day))), "D").astype("datetime64[Y]").astype(int))


def _get_first_day(year: int) -> int:
    """Return 1 January of `year` in days since 1970."""
    return (datetime.date(year, 1, 1) - datetime.date(1970, 1, 1)).days


def _find_zoned_rows(raw_column: RawColumn) -> np.ndarray:
    """Return a mask of the rows whose value has a time zone."""
    has_time_zone = np.zeros(len(raw_column.source), dtype=bool)
    for part in raw_column.parts:
        if part.is_text:
            from nearkin._table.parsing.dates import DateParser

            has_time_zone |= part.get_parser(DateParser).time_zone_mask
        elif part.cell_type is CellType.ZONED_DATE:
            has_time_zone |= ~np.isnan(part.float_values)
    return has_time_zone
