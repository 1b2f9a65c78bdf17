"""The summary of a forecaster: its series, its settings and its backtest."""

import numpy as np

from nearkin._forecasting.backtest import BacktestErrors
from nearkin._forecasting.model import ForecastModel
from nearkin._serialization import State
from nearkin._text.formatting import format_count

MIN_GAIN_Z_SCORE = 1.645  # one-sided, 5%


def summarize_forecaster(model: ForecastModel) -> State:
    """Return JSON-serializable data about `model`. The settings and the backtest are those of its main cohort."""
    table, panel, cohort = model.series, model.series.panel, model.main_cohort
    errors, first, last = cohort.errors, panel.first_periods.argmin(), panel.last_periods.argmax()
    start, end = table.format_times(
        np.array([first, last]), np.array([panel.first_periods[first], panel.last_periods[last]])
    )
    has_cases, missing_count = errors.case_counts > 0, int(np.isnan(panel.values).sum())
    error, naive_error = (
        float(values[has_cases].mean()) if has_cases.any() else None for values in (errors.errors, errors.naive_errors)
    )
    beats_naive = error is not None and error < (naive_error or 0) and errors.gain_z_score > MIN_GAIN_Z_SCORE
    notes = list(model.notes)
    if early_count := int((panel.last_periods < panel.last_periods[last]).sum()):
        notes.append(
            f"Each series is forecast from its own last value, which for {early_count:,} of them is before {end}."
        )
    if unused_names := ", ".join(map(repr, model.unused_columns)):
        notes.append(f"A forecast uses only the past of {table.target_name!r}, and not {unused_names}.")
    if has_cases.any() and not has_cases[-1]:
        tested_periods = format_count(int(np.flatnonzero(has_cases)[-1]) + 1, "period")
        notes.append(
            f"The history is too short to test more than {tested_periods} "
            "ahead. Later intervals rest on the series' own noise."
        )
    return {
        "kind": "forecast",
        "target": table.target_name,
        "time": table.time_name,
        "series_columns": list(table.keys),
        "series_count": len(panel),
        "rows": len(panel.values) - missing_count,
        "missing_periods": missing_count,
        "start": start,
        "end": end,
        "step": table.grid.describe_step(),
        "season_lengths": list(model.season_lengths),
        "horizon": model.horizon,
        "settings": {
            "window_length": cohort.window_length,
            "analogues": round(float((cohort.analogues >= 0).sum(axis=1).mean())),
            "correction_strength": cohort.correction_strength,
            "surprise_strength": cohort.surprise_strength,
            "naive_share": cohort.naive_share,
        },
        "mae": error,
        "naive_mae": naive_error,
        "beats_naive": beats_naive,
        "verdict": _describe_gain(
            error, naive_error, beats_naive, "seasonal naive" if model.season_lengths else "naive"
        ),
        "errors_by_horizon": _list_step_errors(errors),
        "notes": notes,
    }


def _list_step_errors(errors: BacktestErrors) -> list[State]:
    steps = zip(errors.case_counts.tolist(), errors.errors.tolist(), errors.naive_errors.tolist(), strict=True)
    return [
        {"horizon": step, "cases": count, "mae": error if count else None, "naive_mae": naive_error if count else None}
        for step, (count, error, naive_error) in enumerate(steps, 1)
    ]


def _describe_gain(error: float | None, naive_error: float | None, beats_naive: bool, naive_name: str) -> str:
    """Return a sentence that compares the backtest's mean absolute error with the naive forecast's."""
    if error is None or naive_error is None:
        return "The history is too short for a backtest, so the error is unknown."
    baseline = f"the {naive_name} forecast, which repeats the last {'value' if naive_name == 'naive' else 'season'}"
    if beats_naive:
        return f"In the backtest, the error is {1 - error / naive_error:.0%} lower than that of {baseline}."
    doubt = (
        f" Its error is {1 - error / naive_error:.0%} lower, which may be chance."
        if error < 0.995 * naive_error
        else ""
    )
    return f"In the backtest, this forecast is no better than {baseline}.{doubt}"
