"""End-to-end tests in Chromium, from workbook upload to grid download, checked against the library's results."""

import re
import zipfile

import numpy as np
import polars as pl
import pytest
from pages import download_file, expect
from serving import make_house_table, serve_in_thread
from xlsxwriter import Workbook

import nearkin

FIT_TIMEOUT_MS = 900_000  # The first fit may have to compile its kernels.


def write_messy_workbook(path, table):
    """Write `table` with a title, an empty first column, numbers stored as text and one invalid cell."""
    with Workbook(path) as workbook:
        sheet = workbook.add_worksheet()
        sheet.write("B1", "Sales, as the office keeps them")
        sheet.write_row("B3", table.columns)
        for row_index, row in enumerate(table.with_columns(pl.col("sold").cast(pl.String)).iter_rows(named=True)):
            row["sqft"] = "ask" if row_index == 7 else f"{row['sqft']:,}" if row_index % 5 == 0 else row["sqft"]
            sheet.write_row(row_index + 3, 1, list(row.values()))
    return path


def fit_on_page(page, workbook, target, directory):
    """Upload `workbook` and fit a model through the page, then download and return that model."""
    page.locator("#file").set_input_files(workbook)
    expect(page.locator("[data-for='role.sqft']")).to_contain_text("'ask' is not a number")
    page.get_by_label("Missing values").fill("ask")
    page.keyboard.press("Tab")
    expect(page.locator("[data-for='role.sqft']")).to_be_empty()
    page.get_by_label("Use of address").select_option("Row label")
    expect(page.locator("#reading")).to_contain_text("labels the rows")
    page.get_by_role("button", name="Fit the model").click()
    expect(page.locator("[data-for=target]")).to_have_text("Choose the column to predict.")
    page.get_by_label("Column to predict").select_option(target)
    expect(page.locator("#reading")).to_contain_text("To be predicted")
    page.get_by_label("Comparables").fill("4")
    page.get_by_role("button", name="Fit the model").click()
    page.get_by_role("button", name="Cancel").click()
    page.get_by_role("button", name="Fit the model").click()
    expect(page.locator(".lead")).to_contain_text("that it had not seen", timeout=FIT_TIMEOUT_MS)
    model = nearkin.load(download_file(page, page.get_by_text("Download the model").click, directory))
    assert (model.comparables, model.id, model.summary()["columns"]["latitude"]) == (4, "address", "latitude")
    page.get_by_text("Work with the comparables").click()
    return model


def expect_comparables(page, explanation):
    expect(page.locator("#grid thead a")).to_have_text([neighbor["id"] for neighbor in explanation["neighbours"]])
    weights = page.locator("#grid .weight-line td")
    expect(weights).to_have_text(["", *(f"{neighbor['weight']:.1%}" for neighbor in explanation["neighbours"])])


def read_workbook_numbers(workbook):
    with zipfile.ZipFile(workbook) as archive:
        sheet = archive.read("xl/worksheets/sheet1.xml").decode()
    return np.array(re.findall(r"<v>([-+.\deE]+)</v>", sheet), float)


@pytest.mark.slow
def test_regression_from_upload_to_grid_download(open_page, tmp_path):
    with serve_in_thread(None, tmp_path) as client, open_page(client) as page:
        model = fit_on_page(page, write_messy_workbook(tmp_path / "sales.xlsx", make_house_table()), "price", tmp_path)

        def expect_prediction(**among):
            explanation = model.explain(None, among=nearkin.Filter(**among)).to_dict()["queries"][11]
            expect(page.locator("#prediction")).to_have_text(f"{explanation['prediction']:,.0f}")
            expect(page.locator("#interval")).to_contain_text(
                f"{explanation['lower']:,.0f} to {explanation['upper']:,.0f}"
            )
            expect_comparables(page, explanation)
            return explanation

        page.get_by_label("Pick a stored row").fill("12 Elm St")
        page.keyboard.press("Enter")
        first = expect_prediction()
        expect(page.locator(".map .pin")).to_have_count(4)
        top_neighbor = first["neighbours"][0]
        page.get_by_label(f"Strike out {top_neighbor['id']}", exact=True).press("Enter")
        second = expect_prediction(exclude=[top_neighbor["row"]])
        expect(page.locator(".changes")).to_contain_text(f"{second['prediction'] - first['prediction']:+,.0f}")
        expect(page.get_by_label(f"Restore {top_neighbor['id']}")).to_be_focused()
        page.get_by_label("location within (km)").fill("3")
        expect_prediction(exclude=[top_neighbor["row"]], within={"location": 3})
        page.reload()
        expect_prediction(exclude=[top_neighbor["row"]], within={"location": 3})
        page.go_back()
        expect_prediction(exclude=[top_neighbor["row"]])
        expect(page.get_by_label("location within (km)")).to_have_value("")
        grid = download_file(page, page.get_by_text("Download workbook").click, tmp_path)
        assert np.isclose(read_workbook_numbers(grid), second["prediction"], rtol=1e-9).any()
        printable = client.get(page.get_by_text("Printable page").get_attribute("href"))
        assert f"{second['prediction']:,.0f}" in printable.text
        page.get_by_label(f"Restore {top_neighbor['id']}").click()
        expect_prediction()

        queries = make_house_table(5, seed=2).drop("price")
        queries.write_csv(tmp_path / "new.csv")
        page.get_by_text("Predict a table").click()
        output_path = download_file(page, lambda: page.locator("#file").set_input_files(tmp_path / "new.csv"), tmp_path)
        np.testing.assert_allclose(nearkin.read_table(output_path)["prediction"], model.predict(queries), rtol=1e-9)
        queries.drop("sqft").write_csv(tmp_path / "short.csv")
        page.locator("#file").set_input_files(tmp_path / "short.csv")
        expect(page.get_by_role("alert")).to_contain_text("short.csv is missing 'sqft'")


def test_classification_from_upload_to_grid_download_on_a_narrow_viewport(open_page, tmp_path):
    with serve_in_thread(None, tmp_path) as client, open_page(client, width=380) as page:
        model = fit_on_page(page, write_messy_workbook(tmp_path / "sales.xlsx", make_house_table()), "kind", tmp_path)
        row = {"sqft": 1500, "sold": "2023-09-01", "latitude": 51.04, "longitude": 4.06, "price": 180_000}
        for name, value in row.items():
            page.get_by_label(name, exact=True).fill(str(value))
        (explanation,) = model.explain(row).to_dict()["queries"]
        expect_comparables(page, explanation)
        expect(page.locator("#prediction")).to_have_text(explanation["prediction"])
        for label, probability in explanation[
            "probabilities"
        ].items():  # One label looks like HTML, and must stay text.
            expect(page.locator(".probabilities tr", has_text=label)).to_contain_text(f"{probability:.1%}")
        assert page.evaluate("document.documentElement.scrollWidth") <= 380
        grid = download_file(page, page.get_by_text("Download workbook").click, tmp_path)
        assert np.isclose(read_workbook_numbers(grid), max(explanation["probabilities"].values()), rtol=1e-9).any()
