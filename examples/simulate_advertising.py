"""Write markets.csv: three advertising budgets and the sales in each of 200 simulated markets."""

import numpy as np
import polars as pl

rng = np.random.default_rng(0)
tv, radio, newspaper = rng.uniform(0, [300, 50, 100], (200, 3)).T
sales = 2 + 0.55 * np.sqrt(tv) + 0.0012 * tv * radio + rng.normal(0, 0.7, 200)  # The newspaper budget has no effect.
markets = pl.DataFrame({"TV": tv, "Radio": radio, "Newspaper": newspaper, "Sales": sales})
markets.write_csv("markets.csv", float_precision=1)
