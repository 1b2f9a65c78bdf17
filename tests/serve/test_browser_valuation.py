"""The valuation page in Chromium: edits, filters, what-ifs and downloads, checked against the library's results."""

import re
import zipfile
from concurrent.futures import Future
from urllib.parse import parse_qs, urlsplit

import numpy as np
import pytest
from pages import download_file, expect

import nearkin

SUBJECT_URL, SUBJECT_INDEX = "?row=12+Elm+St", 11


def explain_subject(model, **among):
    return model.explain(None, among=nearkin.Filter(**among)).to_dict()["queries"][SUBJECT_INDEX]


def expect_explanation(page, explanation):
    expect(page.locator("#grid thead a")).to_have_text([neighbor["id"] for neighbor in explanation["neighbours"]])
    expect(page.locator("#prediction")).to_have_text(f"{explanation['prediction']:,.0f}")


def wait_for_view(page):
    expect(page.locator("#view")).not_to_have_attribute("aria-busy", "true")


def set_field(page, label, text):
    page.get_by_label(label, exact=True).fill(text)
    page.keyboard.press("Enter")
    wait_for_view(page)


def read_prediction(page):
    return float(page.locator("#prediction").inner_text().replace(",", ""))


def test_errors_appear_next_to_their_fields(open_page, client):
    with open_page(client, "?row=nowhere") as page:
        expect(page.locator("[data-for=row]")).to_contain_text("The model holds no row 'nowhere'")
        page.goto(f"/{SUBJECT_URL}")
        original_prediction = page.locator("#prediction").inner_text()
        set_field(page, "sqft", "big")
        set_field(page, "sqft within", "-1")
        expect(page.locator("[data-for='within.sqft']")).to_contain_text("0 or more")
        expect(page.locator("[data-for='set.sqft']")).to_contain_text("'big' is not a number")
        set_field(page, "sqft within", "")
        set_field(page, "sqft", "2999")
        expect(page.locator("[data-for='set.sqft']")).to_be_empty()
        expect(page.locator("#prediction")).not_to_have_text(original_prediction)
        page.get_by_label("Prediction along").select_option("kind")
        expect(page.locator(".curve")).to_contain_text("<b>barn</b>")
        expect(page).to_have_url(re.compile(r"\?row=12\+Elm\+St.*&set.sqft=2999&curve=kind&model="))
        set_field(page, "location within (km)", "0")
        expect(page.locator("#prediction")).to_have_text("No prediction")


@pytest.mark.slow
def test_house_number_offers_matching_labels_in_any_case(open_page, client):
    with open_page(client) as page:
        set_field(page, "Pick a stored row", "4")
        expect(page.locator("#candidates a").first).to_have_text("4 Elm St")
        expect(page.locator("#prediction")).to_have_count(0)
        set_field(page, "Pick a stored row", "04 ELM")
        expect(page.locator("#candidates a")).to_have_text(["104 Elm St"])
        set_field(page, "Pick a stored row", "104")
        expect(page.locator("[data-for=row]")).to_contain_text("type 'row 104'")
        page.get_by_role("link", name="104 Elm St", exact=True).click()
        expect(page.locator("h1")).to_have_text("Predicted price for 104 Elm St")


@pytest.mark.slow
@pytest.mark.parametrize("pause_ms", [400, 5000])
def test_typing_a_value_is_one_change_and_one_history_entry(open_page, client, pause_ms):
    with open_page(client, SUBJECT_URL) as page:
        page.clock.install()
        original_prediction, field = read_prediction(page), page.get_by_label("sqft", exact=True)
        stored_value, history_length = field.input_value(), page.evaluate("history.length")
        field.select_text()
        for key in "1500":
            page.keyboard.press(key)
            page.clock.run_for(pause_ms)
            if pause_ms > 1000:  # Each partial value is previewed.
                wait_for_view(page)
        page.keyboard.press("Tab")
        wait_for_view(page)
        (change,) = page.locator(".changes li").all_inner_texts()
        assert float(change.split()[0].replace(",", "")) == pytest.approx(
            read_prediction(page) - original_prediction, abs=1
        )
        assert page.evaluate("history.length") == history_length + 1
        page.go_back()
        expect(field).to_have_value(stored_value)
        expect(page.locator("#prediction")).to_have_text(f"{original_prediction:,.0f}")


@pytest.mark.slow
def test_double_click_strikes_out_one_comparable(open_page, client, regressor):
    top_label = explain_subject(regressor)["neighbours"][0]["id"]
    with open_page(client, SUBJECT_URL) as page:
        page.locator("[data-strike]").first.click()
        expect_explanation(page, explain_subject(regressor, exclude=[top_label]))
        # The worst case: the view is replaced between the clicks, and another button is under the pointer.
        page.locator("[data-strike]").first.hover()
        page.mouse.down(click_count=2)
        page.mouse.up(click_count=2)
        wait_for_view(page)
        expect(page.locator("[data-restore] s")).to_have_text([top_label])
        assert parse_qs(urlsplit(page.url).query)["exclude"] == [top_label]


@pytest.mark.slow
def test_download_waits_for_an_unfinished_edit(open_page, client, regressor, tmp_path):
    expected = explain_subject(regressor, within={"location": 2})
    assert expected["prediction"] != explain_subject(regressor)["prediction"]
    with open_page(client, SUBJECT_URL) as page:
        page.get_by_label("location within (km)").fill("2")
        path = download_file(page, page.get_by_text("Download workbook").click, tmp_path)
        assert page.locator("#prediction").inner_text() == f"{expected['prediction']:,.0f}"
    with zipfile.ZipFile(path) as archive:
        numbers = re.findall(r"<v>([-+.\deE]+)</v>", archive.read("xl/worksheets/sheet1.xml").decode())
    assert np.isclose(np.array(numbers, float), expected["prediction"], rtol=1e-9).any()


@pytest.mark.slow
def test_filters_accept_grouped_digits_and_survive_opening_another_row(open_page, client, regressor):
    among = {"same": ["kind"], "within": {"sqft": 1000}}
    explanations = regressor.explain(None, among=nearkin.Filter(**among)).to_dict()["queries"]
    with open_page(client, SUBJECT_URL) as page:
        page.get_by_label("same kind").check()
        set_field(page, "sqft within", "1,000")
        expect_explanation(page, explanations[SUBJECT_INDEX])
        page.locator("#grid thead a").first.click()
        expect_explanation(page, explanations[explanations[SUBJECT_INDEX]["neighbours"][0]["row"]])
        set_field(page, "Pick a stored row", "30 elm st")
        expect_explanation(page, explanations[29])
        expect(page.get_by_label("sqft within")).to_have_value("1,000")
        expect(page.get_by_label("same kind")).to_be_checked()


@pytest.mark.slow
def test_what_if_keeps_its_comparables_until_they_are_chosen_again(open_page, client):
    with open_page(client, SUBJECT_URL) as page:
        labels, weights = page.locator("#grid thead a"), page.locator("#grid .weight-line td")
        original_labels, original_weights = labels.all_inner_texts(), weights.all_inner_texts()
        stored_value = page.get_by_label("sqft", exact=True).input_value()
        set_field(page, "sqft", "750")
        expect(page.locator("#what-if")).to_contain_text(f"sqft from {stored_value} to 750")
        assert (labels.all_inner_texts(), weights.all_inner_texts()) == (original_labels, original_weights)

        page.get_by_role("button", name="Choose comparables again").press("Enter")
        wait_for_view(page)
        chosen_labels, chosen_prediction = labels.all_inner_texts(), read_prediction(page)
        assert chosen_labels != original_labels
        set_field(page, "sqft", "2900")
        page.reload()
        expect(labels).to_have_text(chosen_labels)
        assert read_prediction(page) > chosen_prediction


@pytest.mark.slow
def test_edit_made_before_the_script_loads_is_applied(open_page, client, regressor):
    with open_page(client, SUBJECT_URL) as page:
        pending_requests = []
        page.route("**/comparables.js", lambda route: pending_requests.append(route), times=1)
        with page.expect_request("**/comparables.js"):
            page.reload(wait_until="commit")
        page.get_by_label("location within (km)").fill("2")
        pending_requests[0].continue_()
        expect_explanation(page, explain_subject(regressor, within={"location": 2}))
        expect(page.locator("#filters > summary")).to_contain_text("1 set")


@pytest.mark.slow
def test_prediction_does_not_wait_for_the_reasons(open_page, serve_replaceable, regressor, monkeypatch):
    future = Future()
    monkeypatch.setattr("nearkin._serve.page._prepare_reasons", lambda model: future)
    client, _ = serve_replaceable(regressor)
    with open_page(client, SUBJECT_URL) as page:
        try:
            expect_explanation(page, explain_subject(regressor))
            set_field(page, "sqft", "750")
            expect(page.locator("#reasons")).to_have_text("Working out the reasons…")
        finally:
            future.set_result(None)
        expect(page.locator("#reasons th").first).to_have_text("sqft 750")
