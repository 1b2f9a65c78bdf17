"""The forecast form's defaults."""

from datetime import date

import polars as pl
import pytest
from shops import make_shop_table
from starlette.datastructures import QueryParams

from nearkin._serve.forecast_plan import ForecastRequest, build_forecast_form
from nearkin._serve.uploads import Upload

SHOPS = make_shop_table()
DAYS = pl.date_range(date(2024, 1, 1), date(2024, 1, 30), eager=True).alias("day").to_frame()
ITEMS = DAYS.join(pl.DataFrame({"store": [1, 1, 2, 2], "item": [7, 8, 7, 8]}), how="cross")


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        (SHOPS.with_row_index(), ("sales", "month", ["shop"], "12")),
        (pl.concat([SHOPS, SHOPS[:1]]), ("sales", "month", ["shop"], "12")),
        (ITEMS.with_columns(sold=pl.int_range(120) * 7 % 11), ("sold", "day", ["store", "item"], "14")),
        (pl.DataFrame({"census": range(1900, 1950, 10), "people": [3, 5, 8, 9, 14]}), ("people", "census", [], "5")),
        (pl.DataFrame({"beds": [1, 2, 3, 4, 5], "price": [3, 5, 8, 9, 14]}), ("", "", [], "12")),
    ],
)
def test_defaults(table, expected, tmp_path):
    table.write_csv(path := tmp_path / "table")
    request = build_forecast_form(Upload(path, "table.csv"), ForecastRequest.from_query_params(QueryParams())).request
    assert (request.target, request.time, request.series, request.horizon) == expected
