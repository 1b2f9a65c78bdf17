"""Forecasting of time series by analogues. Start reading at `fit_forecaster` in `fitting.py`."""
