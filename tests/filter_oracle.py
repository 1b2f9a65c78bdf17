"""A table with every column type, random filters on it, and a naive reference implementation of filtering."""

import numpy as np
import pandas as pd

from nearkin import Filter


def make_filter_table(row_count, rng):
    """Return (X, y) in which about a fifth of the rows repeat others' features, and a few cells are missing."""
    X = pd.DataFrame(
        {
            "sqft": rng.integers(8, 30, row_count) * 100.0,
            "zip": [f"z{zip_index}" for zip_index in rng.integers(6, size=row_count)],
            "beds": rng.integers(1, 5, row_count).astype(float),
            "hour": rng.integers(0, 24, row_count).astype(float),
            "lat": rng.uniform(60, 60.1, row_count),
            "lon": (rng.uniform(179.9, 180.1, row_count) + 180) % 360 - 180,
            "sold_on": pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(0, 400, row_count), "D"),
        }
    )
    for name in ("sqft", "zip", "hour", "lat"):
        X[name] = X[name].mask(rng.random(row_count) < 0.04)
    X = X.iloc[
        np.where(rng.random(row_count) < 0.2, rng.integers(row_count // 8 + 1, size=row_count), np.arange(row_count))
    ]
    return X.reset_index(drop=True), X["sqft"].fillna(1500).to_numpy() / 10 + rng.normal(0, 10, row_count)


def make_random_filter(rng, row_count):
    """Return a random `Filter` for a sales table of `row_count` rows."""

    def sample_options(choices):
        return {name: rng.choice(values).item() for name, values in choices.items() if rng.random() < 0.3}

    limits = {"sqft": [0, 300, 1000], "hour": [1, 5], "location": [1.5, 6], "sold_on": [10, 150]}
    values = {"zip": ["z0", "z3", None, "z4"], "beds": [1, 3]}
    return Filter(
        same=[name for name in ("zip", "beds") if rng.random() < 0.25],
        within=sample_options(limits),
        values={name: allowed_values for name, allowed_values in values.items() if rng.random() < 0.2},
        exclude=rng.choice(row_count, rng.choice([0, 3, row_count // 3])),
        only=rng.choice(row_count, rng.choice([8, row_count])) if rng.random() < 0.25 else None,
    )


def compute_allowed_mask(X, queries, among):
    """Return the mask of the rows of `X` that the filter `among` allows for each query, shape (n_queries, n_rows)."""
    allowed = np.ones((len(queries), len(X)), bool)
    for name in among.same:
        allowed &= np.array([(X[name] == value).to_numpy() for value in queries[name]])
    for name, limit in among.within.items():
        allowed &= compute_differences(X, queries, name) <= limit
    for name, values in among.values.items():
        allowed &= (X[name].isin(values) | (X[name].isna() & (None in values))).to_numpy()
    allowed[:, among.exclude] = False
    return allowed if among.only is None else allowed & np.isin(np.arange(len(X)), among.only)


def compute_differences(X, queries, name):
    """Return the absolute differences in column `name`, shape (n_queries, n_rows), in km for "location"."""
    if name == "location":
        half_latitude_delta, half_longitude_delta = (
            np.radians(compute_differences(X, queries, coordinate)) / 2 for coordinate in ("lat", "lon")
        )
        cosine_product = np.outer(np.cos(np.radians(queries["lat"])), np.cos(np.radians(X["lat"])))
        return (
            2
            * 6371.0088
            * np.arcsin(np.sqrt(np.sin(half_latitude_delta) ** 2 + cosine_product * np.sin(half_longitude_delta) ** 2))
        )
    absolute_differences = np.abs(queries[name].to_numpy()[:, None] - X[name].to_numpy())
    if name == "sold_on":
        return absolute_differences / np.timedelta64(1, "D")
    return np.minimum(absolute_differences, 24 - absolute_differences) if name == "hour" else absolute_differences
