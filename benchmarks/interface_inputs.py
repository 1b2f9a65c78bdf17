"""Seeded synthetic inputs for interfaces.py, and a directory in which each is written or fitted once."""

from functools import cached_property
from pathlib import Path

import numpy as np
import polars as pl

import nearkin

SALES_OPTIONS = {"location": ("north", "east"), "id": "address"}
MODEL_OPTIONS = {"default": SALES_OPTIONS, "comparables": SALES_OPTIONS | {"comparables": 5}}


def make_sales(row_count, seed):
    """Return house sales with an id, 16 feature columns and a price."""
    rng, town_rng = np.random.default_rng(seed), np.random.default_rng(0)
    town, kind = rng.integers(30, size=row_count), rng.integers(4, size=row_count)
    latitude, longitude = (town_rng.random((30, 2))[town] + rng.normal(0, 0.03, (row_count, 2))).T
    area, days = rng.lognormal(4.6, 0.4, row_count).round(), rng.integers(1500, size=row_count)
    rooms, grade = 1 + rng.poisson(area / 40), rng.binomial(9, 0.3 + town % 7 / 20)
    built, plot = rng.integers(1900, 2020, row_count), (area * rng.lognormal(1 + kind / 3, 0.5)).round()
    condition, has_view, garage = rng.integers(1, 6, row_count), rng.random(row_count) < 0.1, rng.poisson(area / 100)
    rate = 20 + town % 7 + 3 * kind * (area > 120) + grade + days / 300 + condition + 5 * has_view + built / 50 - 38
    price = (area * rate + 80 * np.sqrt(plot) + 150 * garage) * rng.lognormal(4, 0.1, row_count)
    columns = {
        "address": [f"{index} Street {seed}" for index in range(row_count)],
        "area": area,
        "plot": plot,
        "rooms": rooms,
        "baths": 1 + rng.binomial(rooms, 0.3),
        "floors": 1 + rng.binomial(2, np.minimum(area / 300, 1)),
        "garage": garage,
        "grade": grade,
        "condition": condition,
        "view": has_view,
        "kind": np.array(["flat", "house", "barn", "loft"])[kind],
        "heating": rng.choice(["gas", "oil", "electric", "wood", "pump"], row_count),
        "town": np.char.add("town ", town.astype(str)),
        "built": np.where(rng.random(row_count) < 0.1, np.nan, built),
        "sold": np.datetime64("2020-01-01") + days,
        "north": (50 + latitude).round(5),
        "east": longitude.round(5),
        "price": price.round(-2),
    }
    return pl.DataFrame(columns, nan_to_null=True)


def erase_cells(table, fraction):
    """Return `table` with each cell missing with probability `fraction`."""
    rng = np.random.default_rng(0)
    return pl.DataFrame([column.set(pl.Series(rng.random(len(table)) < fraction), None) for column in table])


def make_series(series_count, length, interval, season_lengths):
    """Return a long table of noisy seasonal series, whose times are `interval` apart."""
    rng, steps = np.random.default_rng(0), np.arange(length)
    log_values = rng.normal(5, 1, (series_count, 1)) + rng.normal(0, 0.01, (series_count, length)).cumsum(axis=1)
    for season_length in season_lengths:
        amplitudes, phases = rng.random((2, series_count, 1))
        log_values += (0.1 + 0.2 * amplitudes) * np.sin(2 * np.pi * (steps / season_length + phases))
    start = np.datetime64("2010-01-01T00:00").item()
    times = pl.select(pl.lit(start).dt.offset_by(pl.format("{}" + interval[1], pl.lit(steps * interval[0]))))
    return pl.DataFrame(
        {
            "store": np.repeat(np.char.add("store ", np.arange(series_count).astype(str)), length),
            "date": times.to_series().gather(np.tile(steps, series_count)),
            "sales": np.exp(log_values + rng.normal(0, 0.05, log_values.shape)).round(1).ravel(),
        }
    )


def make_people(row_count):
    """Return two tables of `row_count` people. Half of the second are copies from the first, with typos and gaps."""
    rng, total_count = np.random.default_rng(0), row_count * 3 // 2
    syllables = [consonant + vowel for consonant in "bdfghklmnprstvw" for vowel in ("a", "e", "i", "on", "ur")]

    def draw_words(word_count):
        words = ["".join(rng.choice(syllables, rng.integers(2, 5))).title() for _ in range(word_count)]
        return pl.Series(words).gather((word_count * rng.random(total_count) ** 2).astype(int))

    def draw_digits(low, high):
        return pl.Series(rng.integers(low, high, total_count)).cast(pl.String)

    def corrupt_column(column):
        draws, indices = rng.random(len(column)), pl.Series(rng.integers(4, size=len(column)))
        shortened = column.str.slice(0, indices) + column.str.slice(indices + 1)
        return shortened.zip_with(pl.Series(draws < 0.15), column).set(pl.Series(draws > 0.9), None)

    given_names, surnames = draw_words(1000), draw_words(10_000)
    people = pl.DataFrame(
        {
            "name": given_names + " " + surnames,
            "street": draw_digits(1, 200) + " " + draw_words(3000) + " Road",
            "city": draw_words(200),
            "email": (given_names + "." + surnames + draw_digits(1, 99) + "@example.org").str.to_lowercase(),
            "phone": "0" + draw_digits(100, 999) + " " + draw_digits(10**6, 10**7),
        }
    )
    copies = pl.DataFrame([corrupt_column(column) for column in people[: row_count // 2]])
    return people[:row_count], pl.concat([copies, people[row_count:]])


def make_wide_table(row_count, column_count):
    """Return Gaussian columns, of which the first five determine `label`."""
    values = np.random.default_rng(0).normal(size=(row_count, column_count)).round(3)
    labels = np.where(values[:, :5].sum(axis=1) > 0, "high", "low")
    return pl.DataFrame(values, schema=[f"gene_{index}" for index in range(column_count)]).with_columns(label=labels)


class Inputs:
    """The input files in `directory`, at `scale` times their usual sizes. A file that exists is reused."""

    def __init__(self, directory, scale):
        self.directory, self.scale = Path(directory), scale
        self.directory.mkdir(parents=True, exist_ok=True)

    @cached_property
    def _table_factories(self):
        scale = self.scale
        return {
            "sold": lambda: make_sales(5000 * scale, 1),
            "new": lambda: make_sales(500 * scale, 2),
            "no_area": lambda: make_sales(500 * scale, 2).with_columns(area=None),
            "gaps": lambda: erase_cells(make_sales(500 * scale, 2), 0.1),
            "export": lambda: make_sales(20_000 * scale, 3),
            "monthly": lambda: make_series(300 * scale, 72, (1, "mo"), [12]),
            "half_hourly": lambda: make_series(1, 5000 * scale, (30, "m"), [48, 336]),
            "left": lambda: make_people(5000 * scale)[0],
            "right": lambda: make_people(5000 * scale)[1],
            "people": lambda: pl.concat(make_people(2500 * scale)),
            "wide": lambda: make_wide_table(120, 2000 * scale),
        }

    def get_path(self, name):
        """Return the path of a table such as "sold.csv" or a model such as "default.nearkin", creating it if needed."""
        path = self.directory / name
        if path.exists():
            return path
        if path.suffix == ".nearkin":
            sales = self.read_table("sold")
            nearkin.NearkinRegressor(**MODEL_OPTIONS[path.stem]).fit(sales.drop("price"), sales["price"]).save(path)
        else:
            writer_name = {".csv": "write_csv", ".parquet": "write_parquet", ".xlsx": "write_excel"}[path.suffix]
            getattr(self._table_factories[path.stem](), writer_name)(path)
        return path

    def read_table(self, name):
        return pl.read_parquet(self.get_path(f"{name}.parquet"))

    def load_model(self, name):
        return nearkin.load(self.get_path(f"{name}.nearkin"))
