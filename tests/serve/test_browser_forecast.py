"""The forecast page in Chromium: from a dropped table to a downloaded forecast."""

import numpy as np
import polars as pl
import pytest
from pages import download_file, expect
from serving import serve_in_thread
from shops import make_shop_table

import nearkin

pytestmark = pytest.mark.slow
FORECAST_TIMEOUT_MS = 900_000  # The first forecast may have to compile its kernels.


def test_dropped_table_is_forecast_and_downloaded(open_page, tmp_path):
    table = make_shop_table()
    with serve_in_thread(None, tmp_path) as client, open_page(client) as page:
        content = table.write_csv().encode()
        page.locator("#file").set_input_files({"name": "shops.csv", "mimeType": "text/csv", "buffer": content})
        page.get_by_role("link", name="forecast it").click()
        expect(page.get_by_label("Column to forecast")).to_have_value("sales")
        expect(page.get_by_label("Time column")).to_have_value("month")
        shop_checkbox, button = page.get_by_role("checkbox", name="shop"), page.get_by_role("button", name="Forecast")
        expect(shop_checkbox).to_be_checked()

        page.get_by_label("Periods ahead").fill("soon")
        button.click()
        expect(page.locator("#problem-horizon")).to_contain_text("whole number")
        page.get_by_label("Periods ahead").fill("3")
        shop_checkbox.uncheck()
        button.click()
        expect(page.locator("#problem-fit")).to_contain_text("tell the series apart with “Series columns”")

        shop_checkbox.check()
        button.click()
        expect(page.locator("#verdict")).to_contain_text("seasonal naive", timeout=FORECAST_TIMEOUT_MS)
        page.get_by_label("Series, of 8").select_option("<b>$1$")
        page.get_by_role("button", name="Show").click()
        expect(page.get_by_role("heading", name="shop: <b>$1$")).to_be_visible()
        expect(page.locator("#series-result svg")).to_have_count(2)
        path = download_file(page, page.get_by_role("link", name="Download CSV").click, tmp_path)

        page.get_by_role("link", name="Start page").click()
        page.locator("a[href^='forecast-result']").click()
        page.get_by_role("link", name="Change the choices").click()
        expect(page.get_by_label("Periods ahead")).to_have_value("3")

    expected = nearkin.NearkinForecaster(3, series="shop").fit(table.drop("sales"), table["sales"]).predict()
    np.testing.assert_allclose(pl.read_csv(path)["prediction"], expected["prediction"])
