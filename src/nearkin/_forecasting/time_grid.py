"""`TimeGrid`: the evenly spaced dates or numbers that the rows lie on, and their inference."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from nearkin._serialization import BoolArray, FloatArray, IntArray, State, read_state_array, require_valid_entry
from nearkin._text.formatting import format_count, format_value

DAY = 86_400_000  # milliseconds
WEEK = 7 * DAY
MAX_SEASON_LENGTH = 20_160  # two weeks of minutes
FIRST_WEEKDAY, LAST_WEEKDAY = 0, 32  # values of `TimeGrid.month_day` for the first and the last weekday of the month
NUMBER_TOLERANCE = 0.02  # of a step, for fractions that were rounded
MIN_FILLED_SHARE = 0.6  # of the periods, for a step below the median gap; a mistyped date gives a half or less
MAX_CLOSURE_CHANCE = 1e-3
_DURATION_UNITS = {"week": WEEK, "day": DAY, "hour": 3_600_000, "minute": 60_000, "second": 1000, "millisecond": 1}


@dataclass(frozen=True)
class TimeGrid:
    """A mapping from periods to times. A time is a number, or for dates the milliseconds since 1970.

    Times are counted in integer ticks of `unit`. Period 0 of a series is at its tick in `offsets`, and each step adds
    `step` ticks. In each cycle of steps, only the `open_slots` are periods, so that a weekend need not be a gap.
    """

    unit: str  # "millisecond", "month" or "number"
    step: int
    offsets: IntArray  # (n_series,), below `step`: weekly series may be dated on different weekdays
    open_slots: BoolArray  # the steps of a week, from Thursday as 1970 began; or one True
    tick_size: float = 1.0  # for numbers
    zero_time: float = 0.0  # for numbers, the time of tick 0; for months, the time of day
    month_day: int = 1  # A shorter month uses its last day.

    def to_times(self, series_indices: IntArray, periods: IntArray) -> FloatArray:
        slots = np.flatnonzero(self.open_slots)
        steps = periods // len(slots) * len(self.open_slots) + slots[periods % len(slots)]
        return self._convert_ticks(steps * self.step + self.offsets[series_indices])

    def _convert_ticks(self, ticks: IntArray) -> FloatArray:
        if self.unit != "month":
            return self.zero_time + ticks * self.tick_size
        first_days, next_days = ((ticks + shift).astype("M8[M]").astype("M8[D]") for shift in (0, 1))
        days = np.minimum(first_days + max(self.month_day - 1, 0), next_days - 1)
        if self.month_day in (FIRST_WEEKDAY, LAST_WEEKDAY):
            days = np.busday_offset(days, 0, roll="forward" if self.month_day == FIRST_WEEKDAY else "backward")
        return days.astype(np.int64) * DAY + self.zero_time

    def describe_step(self) -> str:
        """Return the step in words, such as "1 month" or "30 minutes", or as a number."""
        if self.unit == "number":
            return format_value(self.step * self.tick_size)
        sizes = {"year": 12, "month": 1} if self.unit == "month" else _DURATION_UNITS
        return next(format_count(self.step // size, name) for name, size in sizes.items() if not self.step % size)

    def infer_season_lengths(self) -> tuple[int, ...]:
        """Return the periods in each calendar cycle: a day and a week, a week and a year, or a year."""
        week_length, lengths = int(self.open_slots.sum()), list[float]()
        if self.unit == "month":
            lengths = [] if 12 % self.step else [12 // self.step]
        elif self.unit == "millisecond" and not DAY % self.step:
            day_length = (
                self.open_slots.reshape(7, -1).sum(axis=1).max() if self.open_slots[1:].size else DAY // self.step
            )
            week_length = week_length if self.open_slots[1:].size else WEEK // self.step
            lengths = [week_length, week_length * 365.25 / 7] if self.step == DAY else [day_length, week_length]
        elif self.unit == "millisecond" and self.step in (WEEK, 2 * WEEK, 4 * WEEK):
            lengths = [365 * DAY // self.step]
        return tuple(sorted({round(length) for length in lengths if 1 < length <= MAX_SEASON_LENGTH}))

    def to_state(self) -> State:
        return {
            "unit": self.unit,
            "step": self.step,
            "offsets": self.offsets,
            "open_slots": self.open_slots,
            "tick_size": self.tick_size,
            "zero_time": self.zero_time,
            "month_day": self.month_day,
        }

    @classmethod
    def from_state(cls, state: State, series_count: int) -> Self:
        require_valid_entry(state["unit"] in ("millisecond", "month", "number"), "unit")
        require_valid_entry(type(state["step"]) is int and state["step"] > 0, "step")
        open_slots = read_state_array(state, "open_slots", (None,), np.bool_)
        require_valid_entry(open_slots.any(), "open_slots")
        offsets = read_state_array(state, "offsets", (series_count,), np.int64)
        numbers = float(state["tick_size"]), float(state["zero_time"]), int(state["month_day"])
        return cls(state["unit"], state["step"], offsets, open_slots, *numbers)


class GridFit(NamedTuple):
    """A grid and the rows' positions on it. The periods are meaningless if any row is irregular."""

    grid: TimeGrid
    periods: IntArray  # (n_rows,)
    is_irregular: BoolArray  # (n_rows,)


def fit_time_grid(series_indices: IntArray, times: FloatArray, *, is_date: bool) -> GridFit:
    """Return the grid that most rows lie on. Its step is usually the median gap between a series' rows.

    The rows are sorted by series and then by time, without duplicates, and some series has two.
    """
    is_consecutive = series_indices[1:] == series_indices[:-1]
    gap = _get_lower_median(np.diff(times)[is_consecutive])
    grid = TimeGrid("millisecond" if is_date else "number", 1, np.empty(0, np.int64), np.ones(1, np.bool_))
    if not is_date and ((times % 1).any() or np.abs(times).max() > 2**53):
        gaps = np.diff(times)[is_consecutive]
        grid = replace(grid, tick_size=float(gaps[np.abs(gaps / gap - 1) < 0.25].mean()), zero_time=float(times.min()))
    exact_ticks = np.clip((times - grid.zero_time) / grid.tick_size, -(2**60), 2**60)
    ticks = np.rint(exact_ticks).astype(np.int64)
    fit = _fit_ticks(grid, series_indices, ticks, np.abs(exact_ticks - ticks) > NUMBER_TOLERANCE)
    if is_date and gap >= 28 * DAY:
        monthly_fit = _fit_months(grid, series_indices, ticks)
        return monthly_fit if monthly_fit.is_irregular.sum() <= fit.is_irregular.sum() else fit
    return _skip_closed_slots(fit, series_indices) if is_date and not DAY % fit.grid.step else fit


def _fit_months(grid: TimeGrid, series_indices: IntArray, ticks: IntArray) -> GridFit:
    """Return the monthly grid on the day of the month that fits the most `ticks`, which are milliseconds."""
    distinct_ticks, inverse, counts = np.unique(ticks, return_inverse=True, return_counts=True)
    months = distinct_ticks.astype("M8[ms]").astype("M8[M]").astype(np.int64)
    grid = replace(grid, unit="month", zero_time=_get_lower_median(ticks % DAY))
    grids = [replace(grid, month_day=day) for day in (*range(31, 0, -1), FIRST_WEEKDAY, LAST_WEEKDAY)]
    grid = max(grids, key=lambda candidate: counts[candidate._convert_ticks(months) == distinct_ticks].sum())
    return _fit_ticks(grid, series_indices, months[inverse], (grid._convert_ticks(months) != distinct_ticks)[inverse])


def _fit_ticks(grid: TimeGrid, series_indices: IntArray, ticks: IntArray, is_irregular: BoolArray) -> GridFit:
    """Return `grid` with the step and the offsets of `ticks`, and add the rows that are off it to `is_irregular`."""
    gaps = np.diff(ticks)[series_indices[1:] == series_indices[:-1]]
    step = max(int(np.gcd.reduce(gaps)), 1)
    if step < MIN_FILLED_SHARE * gaps.mean():
        step = max(int(_get_lower_median(gaps)), 1)
    periods, remainders = np.divmod(ticks, step)
    counts = np.bincount(series_indices)
    starts = np.cumsum(counts) - counts
    if (remainders != remainders[starts][series_indices]).any():  # Each series' median, so as to name the right rows
        offsets = remainders[np.lexsort((remainders, series_indices))][starts + counts // 2]
    else:
        offsets = remainders[starts]
    return GridFit(
        replace(grid, step=step, offsets=offsets), periods, is_irregular | (remainders != offsets[series_indices])
    )


def _skip_closed_slots(fit: GridFit, series_indices: IntArray) -> GridFit:
    """Remove the weekdays and the times of day that never have a row, unless chance could explain their absence."""
    day_length, steps = DAY // fit.grid.step, fit.periods
    if 7 * day_length > MAX_SEASON_LENGTH:
        return fit
    has_rows = np.bincount(steps % (7 * day_length), minlength=7 * day_length).reshape(7, -1) > 0
    open_days, open_times = has_rows.any(axis=1), has_rows.any(axis=0)
    is_first = np.diff(series_indices, prepend=-1) > 0
    day_count = (steps[np.roll(is_first, -1)] - steps[is_first] + 1).sum() / day_length
    missing_share = max(1 - len(steps) / (day_count * open_days.mean() * open_times.sum()), 0.01)
    open_days |= missing_share ** (day_count // 7 * open_times.sum()) > MAX_CLOSURE_CHANCE or day_count < 10
    open_times |= missing_share ** (day_count // 1) > MAX_CLOSURE_CHANCE
    if (open_slots := np.outer(open_days, open_times).ravel()).all():
        return fit
    periods = steps // len(open_slots) * open_slots.sum() + (np.cumsum(open_slots) - 1)[steps % len(open_slots)]
    return GridFit(replace(fit.grid, open_slots=open_slots), periods, fit.is_irregular)


def _get_lower_median(values: np.ndarray) -> float:
    return float(np.quantile(values, 0.5, method="lower"))
