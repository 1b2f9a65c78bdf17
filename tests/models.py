"""Estimators, tables and metrics for the tests that every type of model must pass."""

from datetime import date, timedelta
from functools import cache, partial

import numpy as np
import polars as pl

from nearkin import KNeighborsClassifier, KNeighborsRegressor, NearkinClassifier, NearkinRegressor

REGRESSORS = {
    "classic regressor": partial(KNeighborsRegressor, 6, scale="standard", weights="triangular"),
    "tuned regressor": partial(KNeighborsRegressor, "auto", scale=["standard", "range"]),
    "learned regressor": NearkinRegressor,
    "comparables regressor": partial(NearkinRegressor, comparables=5),
}
CLASSIFIERS = {
    "classic classifier": partial(KNeighborsClassifier, 4, metric="gower", feature_weights={"size": 9}),
    "tuned classifier": partial(KNeighborsClassifier, [2, 6, 10], weights="auto", scale="robust"),
    "learned classifier": NearkinClassifier,
    "comparables classifier": partial(NearkinClassifier, comparables=5),
}
ESTIMATORS = REGRESSORS | CLASSIFIERS
COLUMN_OPTIONS = {"location": ("lat", "lon"), "cyclic": {"hour": 24}}


def make_mixed_table(row_count, seed=0, missing_fraction=0.05):
    """Return (table, regression targets, class labels), with every column type, missing cells and repeated rows."""
    rng = np.random.default_rng(seed)
    size, color = rng.lognormal(4, 0.4, row_count), rng.integers(4, size=row_count)
    grade, hour = rng.integers(3, size=row_count), rng.integers(24, size=row_count)
    table = pl.DataFrame(
        {
            "size": size,
            "colour": np.array(["red", "green", "blue", "grey"])[color],
            "grade": pl.Series(np.array(["low", "mid", "high"])[grade], dtype=pl.Enum(["low", "mid", "high"])),
            "garden": rng.random(row_count) < 0.4,
            "sold": [date(2020, 1, 1) + timedelta(int(days)) for days in rng.integers(400, size=row_count)],
            "hour": hour,
        }
    )
    table = table.with_columns(
        pl.when(pl.Series(rng.random(row_count) > missing_fraction)).then(name).alias(name) for name in table.columns
    )
    table = table.with_columns(
        lat=rng.uniform(-20, -15, row_count), lon=(rng.uniform(177, 183, row_count) + 180) % 360 - 180
    )
    signal = size + 15 * color + 10 * grade + 8 * np.cos(hour * np.pi / 12)
    source_indices = np.where(
        rng.random(row_count) < 0.1, rng.integers(row_count, size=row_count), np.arange(row_count)
    )
    targets = signal[source_indices] + rng.normal(0, 0.1 * size[source_indices])
    return table[source_indices], targets, np.array(["cheap", "fair", "dear"])[np.digitize(targets, [75, 105])]


def make_step_table(row_count, seed=0):
    """Return (table, targets) with step interactions of two and three columns, which no additive model can fit."""
    rng = np.random.default_rng(seed)
    a, b, c, d = rng.random((4, row_count))
    category = rng.choice(["flat", "house", "barn"], row_count)
    signal = 4.0 * ((a > 0.6) & (b > 0.3)) + 3.0 * ((c < 0.5) & (category == "house") & (a < 0.8)) + d
    return pl.DataFrame({"a": a, "b": b, "c": c, "d": d, "kind": category}), 10 + signal + rng.normal(0, 0.3, row_count)


def fit_named_estimator(name, table, targets, labels, sample_weight=None, **options):
    """Fit `ESTIMATORS[name]` on `table`, with `targets` for a regressor and `labels` for a classifier."""
    return ESTIMATORS[name](**COLUMN_OPTIONS | options).fit(
        table, targets if name in REGRESSORS else labels, sample_weight
    )


@cache
def get_fitted_model(name):
    """Return `ESTIMATORS[name]` fitted on 400 weighted rows. The model is cached, so callers must not mutate it."""
    return fit_named_estimator(name, *make_mixed_table(400), np.random.default_rng(1).uniform(0.5, 2, 400))


def predict_outputs(model, table):
    """Return predictions or class probabilities, shape (n_rows, n_outputs)."""
    return model.predict_proba(table) if hasattr(model, "classes_") else model.predict(table)[:, None]


def compute_rmse(y_pred, y_true):
    return float(np.sqrt(np.mean((y_pred - y_true) ** 2)))


def compute_coverage(model, X, y):
    """Return the fraction of `y` inside the model's default prediction intervals."""
    lower, upper = model.predict_interval(X).T
    return np.mean((lower <= y) & (y <= upper))


def compute_flag_rate(model, X):
    """Return the fraction of the rows of `X` that have at least one flag."""
    return np.mean([bool(flags) for flags in model.flags(X)])
