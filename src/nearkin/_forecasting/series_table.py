"""`SeriesTable`: a panel with the names, keys and dates that the user knows it by."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from nearkin._errors import NearkinError, suggest_name
from nearkin._forecasting.panel import Panel
from nearkin._forecasting.time_grid import DAY, TimeGrid
from nearkin._runtime.cached_property import cached_property
from nearkin._schema.column import require_strings
from nearkin._serialization import FloatArray, IntArray, State, require_valid_entry
from nearkin._text.formatting import format_value

if TYPE_CHECKING:
    import polars as pl


@dataclass(frozen=True)
class SeriesTable:
    """The series of one table, sorted by their keys."""

    panel: Panel
    grid: TimeGrid
    target_name: str
    time_name: str
    keys: dict[str, list[str] | list[int]]  # by series column, each series' value; empty for a single unnamed series
    time_zone: str | None = None  # of the output. Times are in UTC, or in this zone if the step is a day or more.

    @cached_property
    def labels(self) -> list[str]:
        """Each series' name: its keys joined by " / ", or the target's name."""
        return [" / ".join(map(str, key)) for key in zip(*self.keys.values(), strict=True)] or [self.target_name]

    def find_series_indices(self, references: Any) -> IntArray:
        """Return the indices of the series that a label, a tuple of keys or a list of either names; all for None."""
        if references is None:
            return np.arange(len(self.panel))
        index_by_label = {label: index for index, label in enumerate(self.labels)}
        labels = [
            " / ".join(map(str, reference)) if isinstance(reference, tuple) else str(reference)
            for reference in ([references] if np.isscalar(references) or isinstance(references, tuple) else references)
        ]
        for label in labels:
            if label not in index_by_label:
                raise NearkinError(
                    f"There is no series {label!r}. {suggest_name(label, self.labels)}", parameter="series"
                )
        return np.array([index_by_label[label] for label in labels], np.int64)

    def build_key_columns(self, series_indices: IntArray) -> "list[pl.Series]":
        import polars as pl

        return [pl.Series(name, keys).gather(series_indices) for name, keys in self.keys.items()]

    def build_time_column(self, series_indices: IntArray, periods: IntArray) -> "pl.Series":
        """Return the times of `periods` as integers, floats, dates or datetimes: the narrowest that fits the grid."""
        import polars as pl

        grid = self.grid
        times = pl.Series(self.time_name, grid.to_times(series_indices, periods))
        if grid.unit == "number":
            return times.cast(pl.Int64) if grid.tick_size == 1 and not grid.zero_time else times.round_sig_figs(12)
        timestamps = times.cast(pl.Int64).cast(pl.Datetime("ms"))
        has_whole_days = grid.unit == "month" or not grid.step % DAY
        if self.time_zone is None:
            is_midnight = not (grid.zero_time if grid.unit == "month" else (grid.offsets % DAY).any())
            return timestamps.cast(pl.Date) if has_whole_days and is_midnight else timestamps
        if not has_whole_days:
            return timestamps.dt.replace_time_zone("UTC").dt.convert_time_zone(self.time_zone)
        zoned, hour_later = (
            local.dt.replace_time_zone(self.time_zone, ambiguous="earliest", non_existent="null")
            for local in (timestamps, timestamps.dt.offset_by("1h"))
        )
        return zoned.fill_null(hour_later)  # The clocks skip some local times.

    def format_times(self, series_indices: IntArray, periods: IntArray) -> list[str]:
        """Return the times of `periods` as text, such as "2024-03-01", "2024-03-01 08:30" or "1990"."""
        import polars as pl

        times = self.build_time_column(series_indices, periods)
        if self.grid.unit == "number":
            return list(map(format_value, times.to_list()))
        if times.dtype != pl.Date:
            has_seconds = self.grid.unit == "millisecond" and (
                self.grid.step % 60_000 or (self.grid.offsets % 60_000).any()
            )
            return times.dt.to_string("%F %T%.f" if has_seconds else "%F %R").to_list()
        return times.dt.to_string("%F").to_list()

    def get_history(self, series_index: int) -> tuple[IntArray, FloatArray]:
        """Return one series' periods and values, with NaN for a missing period."""
        start, length = self.panel.starts[series_index], self.panel.lengths[series_index]
        return self.panel.first_periods[series_index] + np.arange(length), self.panel.values[start : start + length]

    def to_state(self) -> State:
        return {
            "panel": self.panel.to_state(),
            "grid": self.grid.to_state(),
            "target": self.target_name,
            "time": self.time_name,
            "keys": [[name, keys] for name, keys in self.keys.items()],
            "time_zone": self.time_zone,
        }

    @classmethod
    def from_state(cls, state: State) -> Self:
        panel, keys = Panel.from_state(state["panel"]), dict(state["keys"])
        target_name, time_name, *_ = require_strings([state["target"], state["time"], state["time_zone"] or "", *keys])
        require_valid_entry(keys or len(panel) == 1, "keys")
        for values in keys.values():
            require_valid_entry(len(values) == len(panel) and set(map(type, values)) in ({str}, {int}), "keys")
        return cls(
            panel, TimeGrid.from_state(state["grid"], len(panel)), target_name, time_name, keys, state["time_zone"]
        )
