"""The valuation page's layout in Chromium, with 80 columns, long labels and prices in the millions."""

import numpy as np
import polars as pl
import pytest
from browser import LAYOUT_CHECK_SCRIPT
from pages import expect
from serving import serve_in_thread

import nearkin

pytestmark = pytest.mark.slow

AREA_NAME = "gross living area above grade in square feet"
# The controls that are outside the viewport, or under another element, once they have the focus.
HIDDEN_FOCUS_SCRIPT = """fields => fields.filter(field => {
    field.focus();
    const box = field.getBoundingClientRect();
    return [box.top + 2, box.bottom - 2].some(y => document.elementFromPoint(box.left + box.width / 2, y) !== field);
}).map(field => field.name)"""


@pytest.fixture(scope="module")
def wide_client(tmp_path_factory):
    rng, row_count = np.random.default_rng(0), 150
    table = pl.DataFrame({f"measurement_{index}": rng.integers(0, 9, row_count) for index in range(78)}).with_columns(
        pl.Series(AREA_NAME, rng.integers(700, 3000, row_count)),
        district=pl.Series(rng.choice([f"Upper North-Western Heights, sector {name}" for name in "ABC"], row_count)),
        address=pl.Series([f"{index} Martin Luther King Jr Boulevard, Sacramento CA" for index in range(row_count)]),
    )
    prices = 1500 * table[AREA_NAME] + 3e5 * table["district"].str.ends_with("A") + rng.normal(0, 5e4, row_count)
    model = nearkin.NearkinRegressor(comparables=5, id="address", adjust=[AREA_NAME, "district"], n_jobs=1)
    directory = tmp_path_factory.mktemp("wide")
    model.fit(table, prices.alias("price")).save(directory / "wide.nearkin")
    with serve_in_thread(directory / "wide.nearkin", directory) as client:
        yield client


@pytest.mark.parametrize("width", [390, 1280, 1440, 1920])
def test_five_comparables_and_the_axis_labels_fit(open_page, wide_client, width):
    with open_page(wide_client, "?row=row+3", width=width) as page:
        expect(page.locator("[data-strike]")).to_have_count(5)
        expect(page.locator("svg.curve")).to_contain_text(",000,000")
        assert page.evaluate(LAYOUT_CHECK_SCRIPT) == []
        assert page.locator("#grid").evaluate("grid => grid.scrollWidth - grid.clientWidth") == 0
        expect(page.locator("#values .key label").first).to_have_text(AREA_NAME)


@pytest.mark.parametrize("width", [390, 1280])
def test_focused_field_neither_moves_nor_hides(open_page, wide_client, width):
    with open_page(wide_client, width=width) as page:
        field = page.get_by_label(AREA_NAME, exact=True)
        field.fill("1500")
        position = field.bounding_box()
        page.keyboard.press("Enter")
        expect(page.locator("#prediction")).to_be_attached()
        assert field.bounding_box() == position

        page.locator("#other-values summary").click()
        fields = page.locator("#values [name]")
        assert fields.count() == 80
        assert fields.evaluate_all(HIDDEN_FOCUS_SCRIPT) == []
        assert fields.evaluate_all(f"fields => ({HIDDEN_FOCUS_SCRIPT})(fields.reverse())") == []


def test_subject_column_stays_in_view_when_the_grid_scrolls(open_page, wide_client):
    with open_page(wide_client, "?row=row+3", width=280) as page:
        subject_header = page.get_by_role("columnheader", name="this row")
        subject_header.scroll_into_view_if_needed()
        position = subject_header.bounding_box()
        assert page.locator("#grid").evaluate("grid => (grid.scrollLeft = 1000, grid.scrollLeft)") > 0
        assert subject_header.bounding_box() == position
