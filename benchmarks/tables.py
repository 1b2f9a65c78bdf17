"""Benchmark mixed columns beside scikit-learn's pipeline, CSV reading beside Polars, memory, and CLI start-up.

    python benchmarks/tables.py [reading] [levels] [streaming] [start] [report] [mixed] [--tables FOLDER]

`mixed` needs a directory with adult.csv.gz, diamonds.csv.gz and ames.csv. The other parts make their own data.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
from timing import format_duration, measure_best_time

import nearkin

EXAMPLES_DIRECTORY = Path(__file__).parent.parent / "examples"
COMMAND = [sys.executable, "-c", "import sys; from nearkin._cli.main import main; sys.exit(main())"]
DROPPED_COLUMNS = {"adult.csv.gz": [], "diamonds.csv.gz": [], "ames.csv": ["Order", "PID"]}
TARGETS = {"adult.csv.gz": -1, "diamonds.csv.gz": "price", "ames.csv": "SalePrice"}


def make_table(row_count, float_columns=0, integer_columns=0, categorical_columns=0, date_columns=0, level_count=50):
    """Return a random table with the given number of columns of each type, and `level_count` levels per category."""
    rng = np.random.default_rng(0)
    labels = np.array([f"kind-{np.base_repr(level, 36)}" for level in range(level_count)])
    return pl.DataFrame(
        {f"number_{index}": (rng.normal(size=row_count) * 100).round(2 + 2 * index) for index in range(float_columns)}
        | {f"count_{index}": rng.integers(0, 10 ** (2 + index % 5), row_count) for index in range(integer_columns)}
        | {f"category_{index}": rng.choice(labels, row_count) for index in range(categorical_columns)}
        | {
            f"date_{index}": np.datetime64("2020-01-01") + rng.integers(0, 2000, row_count)
            for index in range(date_columns)
        }
    )


def iter_csv_cases(row_count):
    """Yield (name, table, options for `write_csv`) for each CSV layout to time."""
    mixed = make_table(row_count, float_columns=3, integer_columns=3, categorical_columns=3, date_columns=1)
    rng, row_index = np.random.default_rng(0), pl.int_range(row_count)
    timestamps = np.datetime64("2020-01-01T00:00:00", "ms") + 1000 * rng.integers(0, 10**8, (3, row_count))
    yield "10 decimals", make_table(row_count, float_columns=10), {}
    yield "10 whole numbers", make_table(row_count, integer_columns=10), {}
    yield "50 whole numbers", make_table(row_count, integer_columns=50), {}
    yield "10 categories", make_table(row_count, categorical_columns=10), {}
    yield "10 booleans", make_table(row_count, integer_columns=10).select(pl.all() > 50), {}
    yield (
        "3 dates with times",
        pl.DataFrame(dict(zip("abc", timestamps, strict=True))),
        {"datetime_format": "%Y-%m-%d %H:%M:%S"},
    )
    yield "one column of decimals", make_table(row_count, float_columns=1), {}
    yield (
        "a key and a decimal",
        make_table(row_count, float_columns=1).insert_column(0, pl.format("key-{}", row_index).alias("key")),
        {},
    )
    yield "3 decimals, 3 whole, 3 categories, a date", mixed, {}
    yield "the same, a tenth missing", mixed.select(pl.when(pl.all().hash() % 10 > 0).then(pl.all())), {}
    yield "the same, all quoted", mixed, {"quote_style": "always"}
    yield "the same, with Windows line ends", mixed, {"line_terminator": "\r\n"}
    yield "the same, with accents and commas in quotes", mixed.with_columns(pl.col(pl.String) + ", Zürich"), {}
    yield "the same, with decimal commas", mixed, {"separator": ";", "decimal_comma": True}
    cents = pl.col("count_0").cast(pl.String).str.zfill(2)
    amount = pl.format("${},{}.{}", pl.col("count_1") % 999 + 1, pl.col("count_2") % 900 + 100, cents)
    yield "the same, with a column of $1,234.50", mixed.with_columns(number_0=amount), {}
    euros = pl.format("{}.{},{} €", pl.col("count_1") % 999 + 1, pl.col("count_2") % 900 + 100, cents)
    yield "the same, with a column of 1.234,50 €", mixed.with_columns(number_0=euros), {}
    yield "the same, with dates as 31.12.2024", mixed, {"date_format": "%d.%m.%Y"}


def measure_reading(directory, _):
    print("Reading and typing a million rows, as a multiple of the time of polars.read_csv")
    path = directory / "million.csv"
    for name, table, options in iter_csv_cases(1_000_000):
        table.write_csv(path, **options)
        dialect = {name: options[name] for name in ("separator", "decimal_comma") if name in options}
        polars_seconds = measure_best_time(partial(pl.read_csv, path, **dialect), time_budget=2)
        nearkin_seconds = measure_best_time(partial(nearkin.read_table, path), time_budget=2)
        print(
            f"  {name:44}{format_duration(nearkin_seconds):>9} against {format_duration(polars_seconds):>8}  "
            f"{nearkin_seconds / polars_seconds:.2f}x"
        )


def measure_mixed(_, tables_directory):
    import pandas as pd
    from sklearn import neighbors
    from sklearn.compose import make_column_selector, make_column_transformer
    from sklearn.impute import SimpleImputer
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder, StandardScaler

    def make_sklearn_pipeline(class_name):
        numeric_steps = make_pipeline(SimpleImputer(), StandardScaler())
        categorical_steps = make_pipeline(
            SimpleImputer(strategy="most_frequent"), OneHotEncoder(handle_unknown="ignore", sparse_output=False)
        )
        preprocessor = make_column_transformer(
            (numeric_steps, make_column_selector(dtype_include="number")), remainder=categorical_steps
        )
        return make_pipeline(preprocessor, getattr(neighbors, class_name)(n_jobs=-1))

    print("Fit on three quarters and predict the rest, k=5, as a multiple of the speed of scikit-learn's pipeline")
    for name, dropped in DROPPED_COLUMNS.items():
        frame = pd.read_csv(tables_directory / name).drop(columns=dropped).sample(frac=1, random_state=0)
        y = frame.pop(frame.columns[-1] if TARGETS[name] == -1 else TARGETS[name]).to_numpy()
        class_name, train_count = (
            "KNeighborsClassifier" if y.dtype == object else "KNeighborsRegressor",
            len(y) * 3 // 4,
        )
        times, scores = [], []
        for model in (make_sklearn_pipeline(class_name), getattr(nearkin, class_name)(scale="standard")):
            scores.append(model.fit(frame[:train_count], y[:train_count]).score(frame[train_count:], y[train_count:]))
            times.append(
                measure_best_time(lambda: model.fit(frame[:train_count], y[:train_count]).predict(frame[train_count:]))  # noqa: B023
            )
        print(
            f"  {name:18}{format_duration(times[1]):>9} against {format_duration(times[0]):>8}  "
            f"{times[0] / times[1]:5.1f}x"
            f"   score {scores[1]:.3f} against {scores[0]:.3f}"
        )


def measure_peak_memory(*arguments):
    """Run the CLI with `arguments`, and return its peak RSS in MB.

    A small intermediate process starts it, because a child's peak RSS starts at its parent's size.
    """
    script = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, capture_output=True);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    peak = subprocess.check_output([sys.executable, "-c", script, *COMMAND, *map(str, arguments)])
    return int(peak) / (1e6 if sys.platform == "darwin" else 1e3)


def fit_classic_model(directory, table):
    """Fit a classic model with the CLI, which compiles its kernels, and return (model path, CLI arguments)."""
    table.write_csv(directory / "train.csv")
    arguments = "fit", directory / "train.csv", "--target", "number_0", "-k", "5", "-o", directory / "model.nearkin"
    measure_peak_memory(*arguments)
    return directory / "model.nearkin", arguments


def measure_levels(directory, _):
    print("Peak memory of nearkin fit on 100,000 rows with one category")
    for level_count in (10, 10_000):
        _, arguments = fit_classic_model(
            directory, make_table(100_000, float_columns=5, categorical_columns=1, level_count=level_count)
        )
        print(f"  {level_count:>6,} levels  {measure_peak_memory(*arguments):.0f} MB")


def measure_streaming(directory, _):
    print("Peak memory of nearkin predict")
    shape = {"float_columns": 4, "integer_columns": 1, "categorical_columns": 1, "level_count": 3}
    model, _ = fit_classic_model(directory, make_table(2000, **shape))
    for row_count, suffixes in ((400_000, ("csv", "csv", "parquet")), (4_000_000, ("csv", "parquet"))):
        make_table(row_count, **shape).write_csv(directory / "queries.csv")
        peaks = {
            suffix: measure_peak_memory("predict", model, directory / "queries.csv", "-o", directory / f"out.{suffix}")
            for suffix in suffixes
        }
        print(f"  {row_count:>9,} rows  " + "  ".join(f"to {suffix} {peak:.0f} MB" for suffix, peak in peaks.items()))


def measure_start(directory, _):
    print('Whole processes, as a share of the time of python -c "import sklearn.neighbors"')
    table, model = EXAMPLES_DIRECTORY / "sacramento.csv", directory / "start.nearkin"
    measure_peak_memory("fit", table, "--target", "price", "-o", model)
    commands = {
        "import sklearn.neighbors": [sys.executable, "-c", "import sklearn.neighbors"],
        "nearkin --help": [*COMMAND, "--help"],
        "nearkin predict, 932 rows": [*COMMAND, "predict", model, table],
    }
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    times = []
    for name, command in commands.items():
        run = lambda: subprocess.run(command, check=True, capture_output=True, env=environment)  # noqa: B023, E731
        run()
        times.append(measure_best_time(run, time_budget=3))
        print(f"  {name:28}{format_duration(times[-1]):>9}  {times[-1] / times[0]:.2f}")
    fit_command = *COMMAND, "fit", table, "--target", "price"
    cold_commands = {
        "predict": commands["nearkin predict, 932 rows"],
        "fit -k auto": [*fit_command, "-k", "auto"],
        "fit": fit_command,
    }
    for index, (name, command) in enumerate(cold_commands.items()):
        cold_environment = environment | {"NUMBA_CACHE_DIR": str(directory / f"cache-{index}")}
        seconds = measure_best_time(
            partial(subprocess.run, command, check=True, capture_output=True, env=cold_environment), repeats=1
        )
        print(f"  {'first ever ' + name:28}{format_duration(seconds):>9}  {seconds / times[0]:.2f}")


def measure_report(_, __):
    print("The report on a learned model of 300,000 rows")
    table = make_table(300_000, float_columns=6, integer_columns=2, categorical_columns=2, date_columns=1)
    y = table["number_0"] * table["number_1"] + 30 * table["number_2"]
    nearkin.NearkinRegressor().fit(table[:4000], y[:4000])  # This loads the kernels.
    model, pages = nearkin.NearkinRegressor(), []
    fit_seconds = measure_best_time(partial(model.fit, table, y), repeats=1)
    report_seconds = measure_best_time(lambda: pages.append(model.report().to_html()), repeats=1)
    print(
        f"  {len(pages[0].encode()) / 1e6:.2f} MB, "
        f"in {report_seconds / fit_seconds:.2f} of the fit's {format_duration(fit_seconds)}"
    )


if __name__ == "__main__":
    parts = {
        function.__name__.removeprefix("measure_"): function
        for function in (
            measure_reading,
            measure_levels,
            measure_streaming,
            measure_start,
            measure_report,
            measure_mixed,
        )
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(parts))
    parser.add_argument("--tables", type=Path, default=Path(__file__).parents[2] / "shared" / "data" / "tables")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"no part is named {unknown.pop()}")
    for part in options.parts or parts:
        with tempfile.TemporaryDirectory() as temp_directory:
            parts[part](Path(temp_directory), options.tables)
