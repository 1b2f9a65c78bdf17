"""The page "Predict a table" in Chromium."""

import os
import threading
from concurrent.futures import Future

import numpy as np
import polars as pl
import pytest
from pages import download_file, expect
from serving import make_house_table
from starlette.requests import ClientDisconnect

import nearkin
from nearkin._serve import table_page


def test_rejected_table_is_predicted_after_choosing_its_encoding(open_page, client, tmp_path):
    (path := tmp_path / "new.csv").write_text(make_house_table(5, seed=2).write_csv(), "utf-16")
    with open_page(client, "table") as page:
        page.locator("#file").set_input_files(path)
        expect(page.get_by_role("alert")).to_contain_text("“Encoding: utf-16, Unicode text”")
        output_path = download_file(page, lambda: page.get_by_label("Encoding").select_option("utf-16"), tmp_path)
        assert nearkin.read_table(output_path)["prediction"].count() == 5


def write_queries(path, row_count=5):
    (table := make_house_table(row_count, seed=2).drop("price")).write_csv(path)
    return table


def choose_file(page, path):
    return download_file(page, lambda: page.locator("#file").set_input_files(path), path.parent)


@pytest.mark.parametrize("is_first_valid", [pytest.param(True, marks=pytest.mark.slow), False])
def test_second_file_replaces_one_that_is_still_running(open_page, client, tmp_path, monkeypatch, is_first_valid):
    started, released, outcome = threading.Event(), threading.Event(), Future()
    predict_upload = table_page._predict_upload

    def predict_first_file_late(model, upload, query_params, is_cancelled):
        if upload.name == "first.csv":
            started.set()
            assert released.wait(120)
            try:
                predict_upload(model, upload, query_params, is_cancelled)
            except Exception as error:
                outcome.set_result(error)
                raise
        return predict_upload(model, upload, query_params, is_cancelled)

    monkeypatch.setattr(table_page, "_predict_upload", predict_first_file_late)
    write_queries(tmp_path / "second.csv", 3)
    make_house_table(5).drop([] if is_first_valid else "sqft").write_csv(tmp_path / "first.csv")
    with open_page(client, "table") as page:
        page.locator("#file").set_input_files(tmp_path / "first.csv")
        assert started.wait(120)
        try:
            with page.expect_event("requestfailed", lambda request: "first.csv" in request.url):
                assert choose_file(page, tmp_path / "second.csv").name == "second-predicted.xlsx"
        finally:
            released.set()
        assert isinstance(outcome.result(120), ClientDisconnect)  # The server abandons the first file too.
        expect(page.locator("#outcome")).to_contain_text("Predicted 3 rows")
        expect(page.locator("#drop")).to_contain_text("second.csv")
        expect(page.locator("#drop")).not_to_have_attribute("aria-busy", "true")
        expect(page.locator(".problem")).to_be_empty()


@pytest.mark.parametrize("key", ["Tab", pytest.param("Enter", marks=pytest.mark.slow)])
def test_missing_values_and_format_act_on_the_chosen_file(open_page, client, tmp_path, key):
    queries = write_queries(tmp_path / "new.csv")
    queries.with_columns(sqft=pl.Series(["ask", "900", "1000", "1100", "1200"])).write_csv(tmp_path / "new.csv")
    with open_page(client, "table") as page:
        page.locator("#file").set_input_files(tmp_path / "new.csv")
        expect(page.get_by_role("alert")).to_contain_text("Missing values")
        page.get_by_label("Missing values").fill("ask")
        workbook_path = download_file(page, lambda: page.keyboard.press(key), tmp_path)
        expect(page.locator(".problem")).to_be_empty()
        csv_path = download_file(page, lambda: page.get_by_label("Download as").select_option("csv"), tmp_path)
        assert (workbook_path.name, csv_path.name) == ("new-predicted.xlsx", "new-predicted.csv")
        assert pl.read_csv(csv_path)["prediction"].count() == 5
        page.reload()
        expect(page.get_by_label("Missing values")).to_have_value("ask")
        expect(page.get_by_label("Download as")).to_have_value("csv")


def test_reasons_and_sorting_match_the_library(open_page, client, regressor, tmp_path):
    queries = write_queries(tmp_path / "new.csv", 8)
    with open_page(client, "table?format=csv", width=390) as page:
        page.get_by_label("Reasons").select_option("2")
        page.get_by_label("Order of rows").select_option("highest first")
        output = pl.read_csv(choose_file(page, tmp_path / "new.csv"))
        assert page.evaluate("document.documentElement.scrollWidth") <= 390
    queries = queries[np.argsort(-regressor.predict(queries)).tolist()]
    expected = regressor.reasons(queries, 2).filter(rank=2)
    assert output["address"].to_list() == queries["address"].to_list()
    assert output["reason_2"].to_list() == expected["column"].to_list()
    np.testing.assert_allclose(output["reason_2_contribution"], expected["contribution"])


@pytest.mark.slow
def test_file_that_was_saved_again_must_be_chosen_again(open_page, client, tmp_path):
    write_queries(path := tmp_path / "new.csv")
    with open_page(client, "table") as page:
        choose_file(page, path)
        write_queries(path, 7)
        os.utime(path, (1e9, 1e9))
        page.get_by_label("Download as").select_option("csv")
        expect(page.get_by_role("alert")).to_contain_text("new.csv has changed")
        assert len(pl.read_csv(choose_file(page, path))) == 7


@pytest.mark.slow
def test_replaced_model_keeps_the_result_and_never_predicts_for_the_old_page(open_page, serve_replaceable, tmp_path):
    table = make_house_table()
    first, second = (nearkin.KNeighborsClassifier(k).fit(table.select("sqft"), table["kind"]) for k in (3, 9))
    client, replace_model = serve_replaceable(first)
    queries = write_queries(tmp_path / "new.csv", 9)
    with open_page(client, "table?format=csv&sort=descending") as page:
        page.get_by_label("Explain and sort by").select_option("house")
        choose_file(page, tmp_path / "new.csv")
        replace_model(second)
        expect(page.locator("#stale")).to_be_visible()
        expect(page.locator("#outcome")).to_contain_text("sorted by the probability of house")
        page.get_by_label("Reasons").select_option("1")
        expect(page.get_by_role("alert")).to_contain_text("replaced")
        page.get_by_role("button", name="Use the new model").click()
        expect(page.locator("#model-replaced")).to_be_visible()
        output = pl.read_csv(choose_file(page, tmp_path / "new.csv"))
    assert output["explained_class"].unique().to_list() == ["house"]
    np.testing.assert_allclose(output["probability_house"], np.sort(second.predict_proba(queries)[:, 2])[::-1])


@pytest.mark.parametrize("option", ["format=pdf", "reasons=-1", "sort=up"])
def test_invalid_output_option_is_refused(client, option):
    response = client.post(f"predictions?{option}", content=make_house_table(2).write_csv())
    assert (response.status_code, option.partition("=")[0] in response.json()["detail"]) == (422, True)
