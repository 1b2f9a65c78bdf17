"""A small table of seasonal monthly sales, for the tests of the forecaster's interfaces."""

from datetime import date

import numpy as np
import polars as pl


def make_shop_table():
    """Return four years of eight shops, whose sales grow with their index. One name has HTML and mathtext in it."""
    rng, months = np.random.default_rng(0), pl.date_range(date(2020, 1, 1), date(2023, 12, 1), "1mo", eager=True)
    season = 1 + 0.3 * np.sin(np.arange(48) * np.pi / 6)
    return pl.concat(
        pl.DataFrame({"shop": name, "month": months, "sales": 100 * 1.5**index * season * rng.normal(1, 0.04, 48)})
        for index, name in enumerate(["<b>$1$", *(f"shop {number}" for number in range(2, 9))])
    )
