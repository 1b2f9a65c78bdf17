"""`NearkinForecaster`, which forecasts time series by analogues."""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

from nearkin._core.uncertainty.calibration import check_coverage
from nearkin._errors import warn_notes
from nearkin._estimators.table_estimator import TableEstimator
from nearkin._forecasting.model import ForecastModel
from nearkin._inspection.forecast_explanation import ForecastExplanation
from nearkin._inspection.forecast_summary import summarize_forecaster
from nearkin._persistence.model_file import save_model
from nearkin._schema.inference import apply_reading_options
from nearkin._table.frames import to_table

if TYPE_CHECKING:
    import polars as pl

    from nearkin._report.forecast_report import ForecastReport


class NearkinForecaster(TableEstimator):
    """Forecasts of one or many time series, from what followed similar periods in the past.

    The table has one row for each series and time, in any order. The step and the seasons are inferred from the dates,
    and backtests choose the other settings. docs/forecast.md describes the method.

    Parameters
    ----------
    horizon : int, default=12
        The number of periods to forecast after each series' last value.
    time : str or int, optional
        The column of dates, or of evenly spaced numbers such as years. By default, the table's only date column.
    series : str, int or list of them, optional
        The column or columns that tell the series apart. By default, the table is one series.
    season_length : int or list of int, optional
        The number of periods in each season, such as 12, or `[24, 168]`; 1 for none. By default the dates decide, and
        numbers have no season.
    date_format, invalid : optional
        How cells are parsed, as in `NearkinRegressor`.
    n_jobs : int, optional
        The number of threads; by default, one for each core. It does not change the forecast.
    random_state : int or None, default=0
        The seed for sampling past windows from a large table.

    Examples
    --------
    >>> import nearkin
    >>> years, population = [1970, 1980, 1990, 2000, 2010, 2020], [10, 12, 14, 16, 18, 20]
    >>> model = nearkin.NearkinForecaster(horizon=2, time="year").fit({"year": years}, population)
    >>> [(year, round(prediction)) for year, prediction, lower, upper in model.predict().rows()]
    [(2030, 22), (2040, 24)]
    """

    _fitted_attribute = "model_"

    horizon: int
    time: str | int | None
    series: str | int | Sequence[str | int] | None
    season_length: int | Sequence[int] | None
    n_jobs: int | None
    random_state: int | None
    model_: ForecastModel

    def __init__(
        self,
        horizon: int = 12,
        *,
        time: str | int | None = None,
        series: str | int | Sequence[str | int] | None = None,
        season_length: int | Sequence[int] | None = None,
        date_format: Mapping[Any, str] | None = None,
        invalid: str | None = None,
        n_jobs: int | None = None,
        random_state: int | None = 0,
    ) -> None:
        self._store_parameters(locals())

    def fit(self, X: Any, y: Any) -> Self:
        """Forecast every series.

        Parameters
        ----------
        X : data frame or dict of columns
            The time and series columns. Other columns are not used.
        y : array-like of shape (n_rows,)
            The values. A missing one is a missing period, as is an absent row.

        Returns
        -------
        self
        """
        from nearkin._forecasting.fitting import ForecastSettings, fit_forecaster

        table = apply_reading_options(to_table(X), self._get_options())
        settings = ForecastSettings(
            self.horizon, self.time, self.series, self.season_length, self.random_state, self.n_jobs
        )
        self.model_ = fit_forecaster(table, y, settings)
        warn_notes(table.notes)
        return self

    def predict(self, coverage: float = 0.9) -> "pl.DataFrame":
        """Return the forecasts with their intervals.

        Parameters
        ----------
        coverage : float, default=0.9
            The probability with which an interval should contain the true value.

        Returns
        -------
        polars.DataFrame
            One row for each series and future period: the series and time columns, `prediction`, `lower` and `upper`.
        """
        return self._model.build_frame(coverage)

    def explain(self, series: Any = None, coverage: float = 0.9, step: int = 1) -> ForecastExplanation:
        """Show each forecast as a weighted sum of what followed its analogues.

        Parameters
        ----------
        series : key or list of keys, optional
            The series to explain; by default, all. With several series columns, a key is a tuple.
        coverage : float, default=0.9
            The coverage of the intervals that are shown.
        step : int, default=1
            The number of periods ahead whose sum is printed. `to_frame` and `to_dict` have every step.

        Returns
        -------
        ForecastExplanation
            It prints as a table, and has `to_frame` and `to_dict`.
        """
        check_coverage(coverage)
        return ForecastExplanation(self._model, self._model.series.find_series_indices(series), coverage, step)

    def report(self, series: Any = None, coverage: float = 0.9) -> "ForecastReport":
        """Return a page with the backtest, and plots of some series with their forecasts and analogues.

        Parameters
        ----------
        series : key or list of keys, optional
            The series to plot, as in `explain`; at most 24. By default, the six with the largest forecasts.
        coverage : float, default=0.9
            The coverage of the bands.

        Returns
        -------
        ForecastReport
            It renders in a notebook, and `save_report` writes it as an HTML page.
        """
        from nearkin._report.forecast_report import ForecastReport

        series_indices = None if series is None else self._model.series.find_series_indices(series)
        return ForecastReport(self._model, series_indices, coverage)

    def summary(self) -> dict[str, Any]:
        """Return the inferred step and seasons, the chosen settings, and the backtest beside the naive forecast.

        Returns
        -------
        dict
            `errors_by_horizon` has both errors for each step, and `verdict` compares them in a sentence.
        """
        return summarize_forecaster(self._model)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model to a file that `nearkin.load` can open. It contains the series.

        Parameters
        ----------
        path : str or path
            The output path. An existing file is replaced.
        """
        save_model(self._model, path)

    @property
    def _model(self) -> ForecastModel:
        self._check_fitted()
        return self.model_
