"""The behaviour that every page gets from common.js when the served file is replaced."""

import pytest
from pages import expect
from serving import make_house_table

import nearkin


@pytest.mark.slow
def test_open_page_reloads_with_a_notice_when_the_served_file_is_replaced(open_page, serve_replaceable):
    def fit_model(row_count):
        table = make_house_table(row_count)
        return nearkin.KNeighborsRegressor(3).fit(table.select("sqft"), table["price"])

    client, replace_model = serve_replaceable(fit_model(40))
    with open_page(client, "about") as page:
        expect(page).to_have_url(f"/about?model={client.get('model-id').json()}")
        expect(page.locator("#model-replaced")).to_be_hidden()
        replace_model(fit_model(50))
        expect(page.locator("#model-replaced")).to_be_visible()
        expect(page.locator("main")).to_contain_text("50 rows")
        expect(page).to_have_url(f"/about?model={client.get('model-id').json()}")
