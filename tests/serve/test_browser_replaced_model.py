"""The valuation page in Chromium when the served file is refitted or updated."""

import copy

import polars as pl
import pytest
from pages import expect
from serving import make_house_table

import nearkin

pytestmark = pytest.mark.slow

TABLE = make_house_table(60).select("address", "sqft", "kind", "price")


def fit_model(table, is_labelled=True):
    features = table.drop("price") if is_labelled else table.drop("price", "address")
    return nearkin.KNeighborsRegressor(3, id="address" if is_labelled else None).fit(features, table["price"])


def open_row(page, text):
    page.get_by_label("Pick a stored row").fill(text)
    page.keyboard.press("Enter")


def expect_recorded_price(page, price):
    expect(page.locator("#answer")).to_contain_text(f"Its recorded price is {price:,.0f}.")


@pytest.mark.parametrize("is_labelled", [True, False])
def test_subject_and_struck_out_row_survive_a_refit_on_resorted_rows(open_page, serve_replaceable, is_labelled):
    client, replace_model = serve_replaceable(fit_model(TABLE, is_labelled))
    with open_page(client) as page:
        page.route("**/model-id", lambda route: route.fulfill(json=None))  # The edit must detect the new model.
        open_row(page, "12 Elm St" if is_labelled else "11")
        page.locator("[data-strike]").first.click()
        expect(page.locator("[data-restore]")).to_have_count(1)
        saved_url, prices = page.url, page.locator("#grid .target-line td").all_inner_texts()
        replace_model(fit_model(TABLE.reverse(), is_labelled))

        page.get_by_label("sqft within").fill("5000")
        page.keyboard.press("Enter")
        expect(page.locator("#model-replaced")).to_be_visible()
        expect(page.get_by_label("sqft within")).to_have_value("5000")
        expect(page.get_by_label("sqft within")).to_be_focused()
        saved_page = page.context.new_page()
        saved_page.goto(saved_url)
        for tab in (page, saved_page):
            expect(tab.get_by_label("sqft", exact=True)).to_have_value(str(TABLE["sqft"][11]))
            expect_recorded_price(tab, TABLE["price"][11])
            expect(tab.locator("#grid .target-line td")).to_have_text(prices)
            expect(tab.locator(".changes")).not_to_contain_text("with the last change")


def test_unlabelled_row_that_was_removed_is_not_replaced_by_another(open_page, serve_replaceable):
    client, replace_model = serve_replaceable(fit_model(TABLE, is_labelled=False))
    with open_page(client, "?row=11&set.kind=flat") as page:
        expect_recorded_price(page, TABLE["price"][11])
        replace_model(fit_model(TABLE.filter(pl.col("address") != "12 Elm St"), is_labelled=False))
        expect(page.locator("[data-for=row]")).to_contain_text("the model no longer holds it")
        expect(page.locator("#prediction")).to_have_count(0)


def test_screen_and_paper_agree_after_an_update_that_repeats_the_label(open_page, serve_replaceable):
    client, replace_model = serve_replaceable(model := fit_model(TABLE))
    new_sales = TABLE[[11, 11]].with_columns(
        address=pl.Series(["12 Elm St", "1 Oak St"]), sqft=pl.col("sqft") + 1, price=pl.Series([777_000.0, 888_000.0])
    )
    updated_model = copy.deepcopy(model).add(new_sales.drop("price"), new_sales["price"])
    old_text, new_text = (
        f"{estimator.explain(None).to_dict()['queries'][11]['prediction']:,.0f}" for estimator in (model, updated_model)
    )
    assert old_text != new_text
    with open_page(client, "?row=12+Elm+St") as page:
        expect(page.locator("#prediction")).to_have_text(old_text)
        old_printable_url = page.locator("#printable").get_attribute("href")
        replace_model(updated_model)
        assert client.get(old_printable_url).status_code == 409
        expect(page.locator("#model-replaced")).to_be_visible()
        expect(page.locator("#prediction")).to_have_text(new_text)
        expect_recorded_price(page, TABLE["price"][11])
        with page.context.expect_page() as printable:
            page.get_by_text("Printable page").click()
        expect(printable.value.locator("body")).to_contain_text(new_text)

        open_row(page, "12 elm st")
        expect(page.locator("#candidates li")).to_have_count(2)
        page.locator("#candidates li", has_text="777").get_by_role("link").click()
        expect_recorded_price(page, 777_000)
