"""Time prediction under filters that each keep 1% of the rows, beside unfiltered prediction.

    python benchmarks/filters.py [--rows 1000000] [--queries 10000] [--model classic|learned|comparables]

"First" includes sorting and indexing the rows that the filter keeps; "again" is a later call with the same filter.
"""

import argparse
import time
from functools import partial

import numpy as np
import polars as pl
from timing import format_duration, measure_best_time

from nearkin import Filter, KNeighborsRegressor, NearkinRegressor

LOCATION_OPTIONS = {"location": ("lat", "lon")}
MODEL_FACTORIES = {
    "classic": lambda: KNeighborsRegressor(5, scale="standard", **LOCATION_OPTIONS),
    "unscaled": lambda: KNeighborsRegressor(5, **LOCATION_OPTIONS),
    "learned": lambda: NearkinRegressor(**LOCATION_OPTIONS),
    "comparables": lambda: NearkinRegressor(comparables=5, **LOCATION_OPTIONS),
}


def make_sales_table(row_count, rng):
    """Return (X, price) for sales in 100 districts, over 10,000 days, in a 111 km square. All affect the price."""
    numeric_features, district, day = (
        rng.normal(size=(row_count, 4)),
        rng.integers(100, size=row_count),
        rng.uniform(0, 1e4, row_count),
    )
    lat, lon = rng.uniform(0, 1, (2, row_count))
    price = (
        numeric_features @ [3, 2, 1, 0.5]
        + np.sin(district)
        + day / 5e3
        + np.sin(6 * lat) * lon
        + rng.normal(size=row_count)
    )
    X = pl.DataFrame(numeric_features, list("abcd")).with_columns(day=day, lat=lat, lon=lon, district=district)
    return X.with_columns(pl.format("d{}", "district").alias("district")), price


def make_filters(row_count, rng):
    return {
        "values": Filter(values={"district": ["d7"]}),
        "only": Filter(only=rng.choice(row_count, row_count // 100, replace=False)),
        "same": Filter(same=["district"]),
        "within, a number": Filter(within={"day": 50}),
        "within, a place": Filter(within={"location": 6.3}),
        "within, both": Filter(within={"location": 20, "day": 550}),
        "exclude five rows": Filter(exclude=range(5)),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--queries", type=int, default=10_000)
    parser.add_argument("--model", choices=MODEL_FACTORIES, action="append")
    parser.add_argument("--jobs", type=int)
    options, rng = parser.parse_args(), np.random.default_rng(0)
    (X, y), (queries, _) = make_sales_table(options.rows, rng), make_sales_table(options.queries, rng)
    print("| model | filter | first | again | first / none | again / none |\n|" + " --- |" * 6)
    for name in options.model or ("classic", "unscaled", "learned"):
        model = MODEL_FACTORIES[name]().set_params(n_jobs=options.jobs).fit(X, y)
        model.predict(queries, among=Filter(within={"a": 0.01}))  # This loads the kernels.
        unfiltered_seconds = measure_best_time(partial(model.predict, queries), repeats=3, time_budget=5)
        print(f"| {name} | none | | {format_duration(unfiltered_seconds)} | | |", flush=True)
        for label, row_filter in make_filters(options.rows, rng).items():
            predict, start = partial(model.predict, queries, among=row_filter), time.perf_counter()
            predict()
            first_seconds, repeat_seconds = (
                time.perf_counter() - start,
                measure_best_time(predict, repeats=3, time_budget=2),
            )
            times = (
                f"{format_duration(first_seconds)} | {format_duration(repeat_seconds)} | "
                f"{first_seconds / unfiltered_seconds:.2f} | {repeat_seconds / unfiltered_seconds:.2f}"
            )
            print(f"| {name} | {label} | {times} |", flush=True)


if __name__ == "__main__":
    main()
