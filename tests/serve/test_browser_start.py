"""The start page in Chromium: uploading a table, previewing it and fitting a model."""

import re
from functools import partial

import polars as pl
import pytest
from gated_fit import fit_after_gate
from pages import download_file, expect
from serving import make_house_table, serve_in_thread
from xlsxwriter import Workbook

import nearkin
from nearkin._serve import fitted_models, workspace

pytestmark = pytest.mark.slow
FIT_TIMEOUT_MS = 900_000  # The first fit may have to compile its kernels.
HOUSES = make_house_table(60)
CARS = pl.DataFrame({"weight": range(900, 1700, 20), "address": ["x", "y"] * 20, "price": range(5000, 9000, 100)})


@pytest.fixture
def gate(tmp_path, monkeypatch):
    """The file for which each fit waits: write "fit" to let it proceed, or an error message to make it fail."""
    (gate_path := tmp_path / "gate").touch()
    monkeypatch.setattr(fitted_models, "fit_and_save", partial(fit_after_gate, gate_path))
    return gate_path


@pytest.fixture
def page(open_page, gate, tmp_path):
    """The start page of a server that has no model."""
    allowed_console = "status of (410|422|507)|ERR_INTERNET_DISCONNECTED"
    with serve_in_thread(None, tmp_path) as client, open_page(client, allowed_console=allowed_console) as page:
        yield page


def upload_file(page, name, content):
    content = content.write_csv().encode() if isinstance(content, pl.DataFrame) else content
    with page.expect_navigation():
        page.locator("#file").set_input_files({"name": name, "mimeType": "text/csv", "buffer": content})
    expect(page.get_by_role("heading", level=1)).to_have_text(name)
    expect(page.get_by_label("Encoding")).to_be_enabled()


def set_field(page, label, value):
    """Set a field, pressing Enter in a text field, and wait for the preview."""
    name = re.compile(f"^{label}")
    field = page.get_by_role("combobox", name=name).or_(page.get_by_role("textbox", name=name))
    if field.evaluate("field => field.type") == "text":
        field.fill(value)
        field.press("Enter")
    else:
        field.select_option(value)
    wait_for_preview(page)


def wait_for_preview(page):
    expect(page.locator("#choices")).not_to_have_attribute("aria-busy", "true")


def choose_house_settings(page):
    set_field(page, "Use of address", "id")
    set_field(page, "Use of sold", "drop")
    set_field(page, "Missing values", "-999")
    set_field(page, "Comparables", "3")
    set_field(page, "Column to predict", "price")


def expect_house_settings(page):
    expected_values = {"Use of address": "id", "Use of sold": "drop", "Use of latitude": "latitude"}
    expected_values |= {"Missing values": "-999", "Comparables": "3", "Column to predict": "price"}
    for label, value in expected_values.items():
        expect(page.get_by_label(label, exact=True)).to_have_value(value)
    expect(page.locator("#columns")).to_contain_text("labels the rows")


def start_fit(page):
    page.get_by_role("button", name="Fit the model").click()
    expect(page).to_have_url(re.compile("fit="))


def wait_for_model(page):
    expect(page).to_have_url(re.compile(r"/about\?model="), timeout=FIT_TIMEOUT_MS)


def download_model(page, directory):
    return nearkin.load(download_file(page, page.get_by_text("Download the model").click, directory))


def test_two_tabs_keep_their_own_tables_and_models(page, gate, tmp_path):
    upload_file(page, "houses.csv", HOUSES)
    choose_house_settings(page)
    (second_page := page.context.new_page()).goto("/")
    upload_file(second_page, "cars.csv", CARS)
    set_field(second_page, "Column to predict", "weight")
    start_fit(page)
    start_fit(second_page)
    gate.write_text("fit")
    for tab, name, expected in [
        (page, "houses", ("price", 60, "address")),
        (second_page, "cars", ("weight", 40, None)),
    ]:
        wait_for_model(tab)
        model = download_model(tab, tmp_path)
        assert (model.summary()["target"], model.summary()["rows"], model.id) == expected
        assert (tmp_path / f"{name}.nearkin").exists()
    for tab, name, column in [(page, "houses", "sqft"), (second_page, "cars", "price")]:
        tab.get_by_role("navigation").get_by_text("Comparables").click()
        expect(tab.locator(".model-name")).to_have_text(f"{name}.nearkin")
        expect(tab.locator(f"[name='set.{column}']")).to_be_attached()


def test_back_returns_to_the_earlier_table_with_its_options(page):
    upload_file(page, "houses.csv", HOUSES)
    set_field(page, "Missing values", "flat")
    page.get_by_text("Say how the file is written").click()
    set_field(page, "Cells", "A1:C21")
    upload_file(page, "cars.csv", CARS)
    expect(page.locator("#reading")).to_contain_text("40 rows and 3 columns")
    expect(page.get_by_label("Missing values")).to_have_value("")
    page.go_back()
    expect(page.get_by_role("heading", level=1)).to_have_text("houses.csv")
    expect(page.locator("#reading")).to_contain_text("20 rows and 3 columns")
    expect(page.locator("#columns tr", has_text="kind")).to_contain_text("2 levels")


def test_fit_survives_a_dropped_file(page, gate, tmp_path):
    upload_file(page, "houses.csv", HOUSES)
    choose_house_settings(page)
    start_fit(page)
    upload_file(page, "picture.png", b"\x89PNG\r\n\x1a\n" + bytes(range(256)))
    expect(page.locator("[data-for=reading]")).to_be_visible()
    expect(page.get_by_text("predicts price, comparables: 3 · being fitted")).to_be_visible()
    gate.write_text("fit")
    page.get_by_role("link", name="houses.nearkin", exact=True).click(timeout=FIT_TIMEOUT_MS)
    assert download_model(page, tmp_path).comparables == 3


def test_choices_and_model_survive_a_return_and_a_second_fit(page, gate, tmp_path):
    gate.write_text("fit")
    upload_file(page, "houses.csv", HOUSES)
    choose_house_settings(page)
    start_fit(page)
    wait_for_model(page)
    page.go_back()
    expect(page.get_by_text("Open the model fitted with these choices")).to_be_visible()
    expect_house_settings(page)
    page.go_forward()
    page.get_by_role("link", name="Fit", exact=True).click()
    expect_house_settings(page)
    set_field(page, "Comparables", "4")
    page.get_by_role("link", name="The model", exact=True).click()
    page.get_by_role("link", name="Fit", exact=True).click()
    expect(page.get_by_role("textbox", name="Comparables")).to_have_value("4")
    start_fit(page)
    wait_for_model(page)
    assert download_model(page, tmp_path).comparables == 4
    page.get_by_role("link", name="Fit", exact=True).click()
    page.get_by_text("2 models (1 not downloaded)").click()
    questions = []
    page.once("dialog", lambda dialog: (questions.append(dialog.message), dialog.dismiss()))
    page.get_by_label("Delete houses.nearkin").click()
    assert questions == ["houses.nearkin has not been downloaded. Delete it?"]
    assert (
        nearkin.load(download_file(page, page.get_by_label("Download houses.nearkin").click, tmp_path)).comparables == 3
    )
    page.get_by_label("Delete houses-2.nearkin").click()
    expect(page.locator("#workspace")).to_contain_text("1 table, 1 model")
    page.goto("/")
    expect(page.locator(".model-name")).to_have_text("houses.nearkin")


def test_advice_on_a_fitted_model_names_the_fields_of_the_page(page, gate):
    gate.write_text("fit")
    upload_file(page, "houses.csv", make_house_table(100).select("sqft", "price", tax=pl.col("price") / 100))
    set_field(page, "Column to predict", "price")
    start_fit(page)
    wait_for_model(page)
    expect(page.locator("main")).to_contain_text("“Use: Leave out”")
    report = page.request.get(page.get_by_text("Full report").get_attribute("href"), timeout=FIT_TIMEOUT_MS).text()
    assert "“Use: Leave out”" in report
    assert "--drop" not in report


def test_arrowing_through_the_targets_keeps_every_role(page):
    upload_file(page, "houses.csv", HOUSES)
    choose_house_settings(page)
    set_field(page, "Column to predict", "")
    page.get_by_label("Column to predict").focus()
    for name in HOUSES.columns:
        page.keyboard.press("ArrowDown")
        expect(page.locator("tr", has_text="To be predicted").locator("th")).to_have_text(name)
    expect_house_settings(page)
    for key in ["ArrowUp"] * 6 + ["ArrowDown"] * 6:  # Faster than the previews arrive.
        page.keyboard.press(key)
    wait_for_preview(page)
    expect_house_settings(page)


def test_choices_survive_a_mistyped_sheet_and_a_corrected_file(page, tmp_path):
    with Workbook(tmp_path / "houses.xlsx") as workbook:
        HOUSES.write_excel(workbook, "Sales")
    upload_file(page, "houses.xlsx", content := (tmp_path / "houses.xlsx").read_bytes())
    choose_house_settings(page)
    page.get_by_text("Say how the file is written").click()
    set_field(page, "Sheet", "Slaes")
    expect(page.locator("[data-for=reading]")).to_contain_text("Slaes")
    page.reload()
    set_field(page, "Sheet", "Sales")
    expect_house_settings(page)
    upload_file(page, "houses.xlsx", content)
    expect_house_settings(page)


def test_choices_are_locked_during_a_fit_and_enter_starts_none(page):
    upload_file(page, "houses.csv", HOUSES)
    choose_house_settings(page)
    set_field(page, "Missing values", "-1")
    expect(page.get_by_role("button", name="Cancel")).to_be_hidden()
    assert "running" not in page.request.get("workspace").text()
    page.get_by_role("button", name="Fit the model").dblclick()
    expect(page).to_have_url(re.compile("fit="))
    expect(page.get_by_label("Use of sold")).to_be_disabled()
    page.reload()
    expect(page.get_by_role("button", name="Cancel")).to_be_visible()
    expect(page.locator("#workspace")).to_contain_text("1 fit running")
    expect(page.get_by_label("Use of sold")).to_be_disabled()
    page.get_by_role("button", name="Cancel").click()
    expect(page.get_by_label("Use of sold")).to_be_enabled()
    expect(page.locator("#workspace")).not_to_contain_text("running")


def test_fit_is_followed_through_a_network_failure_and_its_error_survives_a_reload(page, gate):
    upload_file(page, "houses.csv", HOUSES)
    choose_house_settings(page)
    start_fit(page)
    page.context.set_offline(True)
    expect(page.locator("#step")).to_contain_text("The server does not answer")
    expect(page.get_by_role("button", name="Cancel")).to_be_visible()
    page.context.set_offline(False)
    gate.write_text("Too few rows.")
    expect(page.locator("[data-for=fit]")).to_have_text("Too few rows.")
    page.reload()
    expect(page.locator("[data-for=fit]")).to_have_text("Too few rows.")
    expect_house_settings(page)


def test_expired_table_is_announced_and_its_choices_are_kept(page, monkeypatch):
    monkeypatch.setattr(workspace, "MAX_ENTRIES", 1)
    upload_file(page, "houses.csv", HOUSES)
    choose_house_settings(page)
    page.request.post("upload?name=cars.csv", data=CARS.write_csv())
    page.get_by_role("button", name="Fit the model").click()
    expect(page.locator("#expired")).to_contain_text("The server no longer has this table")
    upload_file(page, "houses.csv", HOUSES)
    expect_house_settings(page)


def test_many_long_columns_fit_the_viewport(page):
    columns = {f"an_unbroken_and_very_long_column_name_{index}" * 2: ["level" * 30, "b"] * 5 for index in range(80)}
    upload_file(page, "long_name" * 20 + ".csv", pl.DataFrame(columns | {"price": range(10)}))
    for width in (390, 1280, 1920):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        expect(page.get_by_label("Column to predict")).to_be_in_viewport()
        expect(page.locator("#fit")).to_be_in_viewport(ratio=1)


def test_preview_offers_encodings_and_lists_all_invalid_cells(open_page, tmp_path):
    lines = [
        f"Łódź,{'ask' if index in (3, 5) else index * 7},{'?!' if index == 8 else index % 9}" for index in range(60)
    ]
    (path := tmp_path / "towns.csv").write_bytes("\n".join(["town,area,floor", *lines]).encode("cp1250"))
    with serve_in_thread(None, tmp_path) as client, open_page(client) as page:
        page.locator("#file").set_input_files(path)
        problem = page.locator("[data-for=reading]")
        expect(problem).to_contain_text("towns.csv, line 2: the file is not UTF-8 text.")
        expect(problem).to_contain_text("“Encoding: cp1252, Western”")
        page.get_by_label("Encoding").select_option("cp1250")
        expect(page.locator("#reading")).to_contain_text("1 level: Łódź")
        expect(page.locator("[data-for='role.area']")).to_contain_text("line 7, 'ask'")
        expect(page.locator("[data-for='role.floor']")).to_contain_text("“Invalid cells: read as missing”")
        page.get_by_label("Invalid cells").select_option("missing")
        expect(page.locator("#reading")).to_contain_text("Read as missing: 2 cells.")


def test_file_chosen_before_the_script_loads_is_uploaded(open_page, tmp_path):
    make_house_table().write_csv(tmp_path / "sales.csv")
    with serve_in_thread(None, tmp_path) as client, open_page(client) as page:
        pending_requests = []
        page.route("**/common.js", lambda route: pending_requests.append(route), times=1)
        with page.expect_request("**/common.js"):
            page.reload(wait_until="commit")
        page.locator("#file").set_input_files(tmp_path / "sales.csv")
        pending_requests[0].continue_()
        expect(page.get_by_label("Column to predict")).to_be_visible()
