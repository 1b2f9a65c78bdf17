"""Fitting a forecaster to a table that holds its own target, as the command and the page do."""

from nearkin._errors import NearkinError
from nearkin._forecasting.fitting import ForecastSettings, fit_forecaster
from nearkin._forecasting.model import ForecastModel
from nearkin._table.table import Table


def fit_forecaster_to_column(table: Table, target: str, settings: ForecastSettings) -> ForecastModel:
    """Forecast the column `target` of `table`. `settings.series` is a list of names, or None."""
    y = table.get_column(target)
    if any(table.get_column(name).name == y.name for name in filter(None, [settings.time, *(settings.series or ())])):
        message = f"{y.name!r} is the column to forecast, so it cannot also be the time or name the series."
        raise NearkinError(message, column=y.name)
    return fit_forecaster(table.drop_columns(y.name), y, settings)
