"""`ForecastModel`: finished forecasts. It holds data alone, so a saved one reads the same in every later version."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np

from nearkin._core.uncertainty.calibration import check_coverage
from nearkin._forecasting.cohort import Cohort
from nearkin._forecasting.series_table import SeriesTable
from nearkin._runtime.cached_property import cached_property
from nearkin._schema.column import require_strings
from nearkin._serialization import FloatArray, IntArray, State, require_valid_entry
from nearkin._table.table import deduplicate_names

if TYPE_CHECKING:
    import polars as pl


class Forecast(NamedTuple):
    """Every series' forecast and interval, each of shape (n_series, horizon)."""

    prediction: FloatArray
    lower: FloatArray
    upper: FloatArray


@dataclass(frozen=True)
class ForecastModel:
    """The series of a table, and their forecasts by cohort."""

    series: SeriesTable
    season_lengths: tuple[int, ...]
    cohorts: list[Cohort]
    parameters: State  # those of the `NearkinForecaster` that would fit the model again
    unused_columns: tuple[str, ...]
    notes: tuple[str, ...]

    @property
    def horizon(self) -> int:
        return len(self.cohorts[0].calibrations)

    @property
    def main_cohort(self) -> Cohort:
        """The cohort with the most series, or the latest of those. The summary reports its backtest."""
        return max(reversed(self.cohorts), key=lambda cohort: len(cohort.predictions))

    @cached_property
    def _cohort_positions(self) -> IntArray:
        """For each series, its cohort's index and its row in that cohort, as (n_series, 2)."""
        positions = np.empty((len(self.series.panel), 2), np.int64)
        for index, cohort in enumerate(self.cohorts):
            rows = np.arange(len(cohort.predictions))
            positions[cohort.queries.series_indices] = np.column_stack([np.full(len(rows), index), rows])
        return positions

    def locate_series(self, series_index: int) -> tuple[Cohort, int]:
        """Return the cohort of a series, and its row there."""
        cohort_index, row = self._cohort_positions[series_index].tolist()
        return self.cohorts[cohort_index], row

    def compute_forecast(self, coverage: float) -> Forecast:
        check_coverage(coverage)
        predictions, half_widths = np.empty((2, len(self.series.panel), self.horizon))
        for cohort in self.cohorts:
            thresholds = [scores.compute_threshold(coverage) for scores in cohort.calibrations]
            predictions[cohort.queries.series_indices] = cohort.predictions
            half_widths[cohort.queries.series_indices] = cohort.spreads * thresholds
        lower = np.maximum(predictions - half_widths, self.series.panel.lower_bounds[:, None])
        return Forecast(predictions, lower, predictions + half_widths)

    def build_frame(self, coverage: float) -> "pl.DataFrame":
        """Return the forecast with a row for each series and future period."""
        import polars as pl

        panel, forecast = self.series.panel, self.compute_forecast(coverage)
        series_indices = np.repeat(np.arange(len(panel)), self.horizon)
        periods = (panel.last_periods[:, None] + 1 + np.arange(self.horizon)).ravel()
        columns = [
            *self.series.build_key_columns(series_indices),
            self.series.build_time_column(series_indices, periods),
        ]
        names = deduplicate_names([column.name for column in columns], reserved=Forecast._fields)
        return pl.DataFrame(dict(zip([*names, *Forecast._fields], [*columns, *map(np.ravel, forecast)], strict=True)))

    def to_state(self) -> State:
        return {
            "series": self.series.to_state(),
            "horizon": self.horizon,
            "season_lengths": self.season_lengths,
            "cohorts": [cohort.to_state() for cohort in self.cohorts],
            "parameters": self.parameters,
            "unused_columns": self.unused_columns,
            "notes": self.notes,
        }

    @classmethod
    def from_state(cls, state: State) -> Self:
        series = SeriesTable.from_state(state["series"])
        cohorts = [Cohort.from_state(cohort, len(series.panel), state["horizon"]) for cohort in state["cohorts"]]
        series_indices = np.sort(np.concatenate([cohort.queries.series_indices for cohort in cohorts]))
        require_valid_entry(np.array_equal(series_indices, np.arange(len(series.panel))), "cohorts")
        parameters = {
            name: state["parameters"][name] for name in ("horizon", "time", "series", "season_length", "random_state")
        }
        texts = require_strings(state["unused_columns"]), require_strings(state["notes"])
        return cls(series, tuple(map(int, state["season_lengths"])), cohorts, parameters, *texts)
