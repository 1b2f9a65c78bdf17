"""Write five years of simulated monthly sales for 40 shops: shops.csv, and the last year in shops_2024.csv."""

from datetime import date

import numpy as np
import polars as pl

rng = np.random.default_rng(0)
months = pl.date_range(date(2020, 1, 1), date(2024, 12, 1), "1mo", eager=True)
seasons = {
    "High Street": [-15, -15, -5, 0, 0, 0, 0, -5, 0, 5, 15, 40],  # percent, from January
    "Seaside": [-35, -30, -20, 0, 15, 30, 50, 50, 15, -10, -30, -25],
}
shops = []
for number in range(1, 41):
    kind = list(seasons)[number % 2]
    level = rng.lognormal(7, 0.5) * np.exp(np.cumsum(rng.normal(rng.normal(0.004, 0.004), 0.015, len(months))))
    sales = level * (1 + np.tile(seasons[kind], 5) / 100) * rng.lognormal(0, 0.06, len(months))
    shop = pl.DataFrame({"shop": f"{kind} {number}", "month": months, "sales": sales.round().astype(int)})
    shops.append(shop[int(rng.integers(30)) if number > 30 else 0 :])  # The last ten shops open later.
table = pl.concat(shops)
table.filter(pl.col("month").dt.year() < 2024).write_csv("shops.csv")
table.filter(pl.col("month").dt.year() == 2024).write_csv("shops_2024.csv")
