"""A small table of dated house sales with some repeat sales, and a comparables model of it."""

from functools import cache

import numpy as np
import polars as pl

from nearkin import NearkinRegressor

ADDRESS_FORMAT = "{} Martin Luther King Jr Boulevard, Sacramento CA"


def make_sales(row_count=200, seed=0):
    """Return sales in date order. The last 10 are resales of the first 10, and `beds` has no effect on the price."""
    rng = np.random.default_rng(seed)
    houses = pl.DataFrame(
        {
            "address": [ADDRESS_FORMAT.format(100 + index) for index in range(row_count - 10)],
            "sqft": rng.integers(800, 3000, row_count - 10),
            "baths": rng.integers(1, 4, row_count - 10),
            "beds": rng.integers(1, 6, row_count - 10),
            "zone": rng.choice(["north", "south"], row_count - 10),
        }
    )
    sales = pl.concat([houses, houses[:10]])
    days = 3 * np.arange(row_count)
    prices = 50_000 + 100 * sales["sqft"] + 8000 * sales["baths"] + 20_000 * (sales["zone"] == "north").cast(int)
    prices = prices.to_numpy() + 40 * days + rng.normal(0, 6000, row_count)
    return sales.with_columns(sold=np.datetime64("2022-01-01") + days, price=prices.round(-2))


@cache
def get_sales_model():
    """Return a cached model of `make_sales()` that does not adjust for `beds`. Callers must not mutate it."""
    sales = make_sales()
    model = NearkinRegressor(
        comparables=5, id="address", time="sold", adjust=["sqft", "baths", "zone"], increasing=["sqft", "baths"]
    )
    return model.fit(sales.drop("price"), sales["price"])


def make_subject(**values):
    """Return a table of one unsold house, with `values` in place of the defaults."""
    defaults = {"address": "1 New Rd", "sqft": 1500, "baths": 2, "beds": 3, "zone": "north", "sold": "2023-09-01"}
    return [defaults | values]
