"""`Panel`: the values of many series on one grid of evenly spaced periods."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from nearkin._runtime.cached_property import cached_property
from nearkin._serialization import FloatArray, IntArray, State, read_state_array, require_valid_entry


@dataclass(frozen=True)
class Panel:
    """Series of consecutive periods, stored end to end. A period is an integer position on the `TimeGrid`."""

    values: FloatArray  # (sum(lengths),); NaN for a missing period
    starts: IntArray  # (n_series,): the index of each series' first value
    first_periods: IntArray  # (n_series,)
    lengths: IntArray  # (n_series,)

    @classmethod
    def from_lengths(cls, values: FloatArray, first_periods: IntArray, lengths: IntArray) -> Self:
        return cls(values, np.cumsum(lengths) - lengths, first_periods, lengths)

    def __len__(self) -> int:
        return len(self.lengths)

    @property
    def last_periods(self) -> IntArray:
        return self.first_periods + self.lengths - 1

    @cached_property
    def lower_bounds(self) -> FloatArray:
        """For each series, 0 if it is never negative, and otherwise -inf. Not for a truncated panel."""
        return np.where(np.fmin.reduceat(self.values, self.starts) < 0, -np.inf, 0)

    def truncate(self, last_period: int) -> Self:
        """Return a view without the periods after `last_period`. A series that starts later has length 0."""
        return replace(self, lengths=np.clip(last_period + 1 - self.first_periods, 0, self.lengths))

    def get_values(self, series_indices: IntArray, first_periods: IntArray, length: int) -> FloatArray:
        """Return `length` consecutive values from each of `first_periods`, as (n, length); NaN outside the series."""
        offsets = (first_periods - self.first_periods[series_indices])[:, None] + np.arange(length)
        values = self.values.take(self.starts[series_indices, None] + offsets, mode="clip")
        values[(offsets < 0) | (offsets >= self.lengths[series_indices, None])] = np.nan
        return values

    def to_state(self) -> State:
        return {"values": self.values, "first_periods": self.first_periods, "lengths": self.lengths}

    @classmethod
    def from_state(cls, state: State) -> Self:
        lengths = read_state_array(state, "lengths", (None,), np.int64)
        values = read_state_array(state, "values", (int(lengths.sum()),), allow_nan=True)
        require_valid_entry(len(lengths) and lengths.min() > 0 and lengths.max() <= len(values), "lengths")
        return cls.from_lengths(values, read_state_array(state, "first_periods", lengths.shape, np.int64), lengths)
