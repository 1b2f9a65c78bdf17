"""The workbook and the printable page name what they show, and the workbook's formulas work in LibreOffice."""

import csv
import html
import os
import re
import shutil
import subprocess
from datetime import date

import numpy as np
import openpyxl
import pytest
from command import run_cli
from models import get_fitted_model, make_mixed_table
from sales import ADDRESS_FORMAT, get_sales_model, make_sales, make_subject

from nearkin import Filter
from nearkin._inspection.rendering.layout import build_explanation_layout
from nearkin._inspection.rendering.provenance import build_filename


def read_download_text(path):
    if path.suffix == ".html":
        return html.unescape(re.sub(r"<[^>]+>", " ", path.read_text("utf-8")))
    return " ".join(str(cell.value) for row in openpyxl.load_workbook(path).active.rows for cell in row if cell.value)


def get_rows_by_label(sheet):
    return {row[0].value: row for row in sheet.rows}


@pytest.mark.parametrize("suffix", [".xlsx", ".html"])
def test_download_names_the_subject_changes_filters_model_and_date(suffix, tmp_path):
    get_sales_model().save(tmp_path / "homes.nearkin")
    (sales := make_sales()).write_csv(tmp_path / "sales.csv")
    options = ["--row", 195, "--set", "sqft=2345", "--same", "zone", "--exclude", 17, "--json"]
    path, start_date = tmp_path / f"grid{suffix}", date.today()
    result = run_cli("explain", tmp_path / "homes.nearkin", tmp_path / "sales.csv", *options, "--report", path).json
    text = read_download_text(path)
    for expected in (
        f"Predicted price for {ADDRESS_FORMAT.format(105)}",
        f"{sales['price'][195]:,.0f}",
        f"{sales['price'][5]:,.0f} (sold 2022-01-16)",
        f"sqft from {sales['sqft'][195]} to 2345",
        f"has the same zone ({sales['zone'][195]})",
        f"Struck out: {ADDRESS_FORMAT.format(117)}.",
        "homes.nearkin: 5-comparable model of price, with 200 rows",
        *(neighbor["id"] for neighbor in result["neighbours"]),
    ):
        assert expected in text
    assert str(start_date) in text or str(date.today()) in text


def test_python_report_names_a_new_subject_and_its_recorded_target(tmp_path):
    subject = make_subject(address="=1+1 <b>", price=234_500)
    report = get_sales_model().report(subject, changes={"baths": 3}, among=Filter(exclude=[17]))
    for path in (tmp_path / "grid.xlsx", tmp_path / "grid.html"):
        report.save_report(path)
        for expected in ("for =1+1 <b>", "234,500", "baths from 2 to 3", ADDRESS_FORMAT.format(117)):
            assert expected in read_download_text(path)
    subject_cell = get_rows_by_label(openpyxl.load_workbook(tmp_path / "grid.xlsx").active)["Subject"][1]
    assert (subject_cell.value, subject_cell.data_type) == ("=1+1 <b>", "s")


def test_filename_has_only_words_of_the_target_and_the_subject():
    (query,) = get_sales_model().explain(make_subject(address='../4 "Élm" St'), changes={"baths": 3}).queries
    assert re.fullmatch(r"price-4-Élm-St-what-if-\d{4}-\d\d-\d\d\.xlsx", build_filename(query, ".xlsx"))


def convert_workbooks(paths, output_format, output_directory):
    """Convert `paths` with LibreOffice. If it is not installed, skip the test, or fail it in CI."""
    if (executable := shutil.which("soffice")) is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs LibreOffice's soffice on the PATH")
    profile_option = f"-env:UserInstallation={(output_directory.parent / 'profile').as_uri()}"
    options = ["--headless", "--convert-to", output_format, "--outdir", output_directory]
    subprocess.run([executable, profile_option, *options, *paths], check=True, capture_output=True, timeout=600)


@pytest.mark.slow
def test_libreoffice_recalculates_the_prediction_after_edits(tmp_path):
    query = make_mixed_table(1, 3)[0]
    explanations = {
        name: get_fitted_model(name).explain(query)
        for name in ("comparables classifier", "learned regressor", "learned classifier", "classic regressor")
    }
    explanations["what-if"] = get_sales_model().explain(make_subject(zone=None), changes={"sqft": 1800})
    for name, explanation in explanations.items():
        explanation.save_workbook(tmp_path / "exported.xlsx")
        # openpyxl drops the stored results of formulas, so LibreOffice must compute them.
        workbook = openpyxl.load_workbook(tmp_path / "exported.xlsx")
        workbook.save(tmp_path / f"{name}.xlsx")
        rows = get_rows_by_label(workbook.active)
        adjustment_cell = rows["beds" if name == "what-if" else "size"][3]
        adjustment_cell.value = (adjustment_cell.value or 0) + 0.25
        rows["weight"][5].value = 0
        workbook.save(tmp_path / f"{name} edited.xlsx")
    paths = [tmp_path / f"{name}{suffix}.xlsx" for name in explanations for suffix in ("", " edited")]
    convert_workbooks(paths, "xlsx", tmp_path / "recalculated")

    for name, explanation in explanations.items():
        (result,) = explanation.to_dict()["queries"]
        label = result["prediction"] if "classifier" in name else None
        weights, net, gross = (
            np.array([row[key] for row in result["neighbours"]])
            for key in ("weight", "net_adjustment", "gross_adjustment")
        )
        adjusted = np.array([row["adjusted"][label] if label else row["adjusted"] for row in result["neighbours"]])
        rows, edited_rows = (
            get_rows_by_label(openpyxl.load_workbook(tmp_path / "recalculated" / filename, data_only=True).active)
            for filename in (f"{name}.xlsx", f"{name} edited.xlsx")
        )
        prediction_label = f"P({label})" if label else "prediction"
        expected = result["probabilities"][label] if label else result["prediction"]
        assert rows[prediction_label][1].value == pytest.approx(expected)
        targets = 1 if label else np.array([row["target"] for row in result["neighbours"]])
        for line_label, expected in {"total adjustment": net, "gross adjustment": gross / targets}.items():
            actual = [cell.value for cell in rows[line_label][3::2][: len(net)]]
            assert actual == pytest.approx(expected, abs=1e-9)
        adjusted[0] += 0.25
        weights[1] = 0
        assert edited_rows[prediction_label][1].value == pytest.approx(weights @ adjusted / weights.sum(), rel=1e-9)


@pytest.mark.slow
def test_libreoffice_displays_the_figures_of_the_screen(tmp_path):
    explanation = get_sales_model().explain(make_subject(), changes={"sqft": 1800})
    explanation.save_workbook(tmp_path / "grid.xlsx")
    # Comma-separated UTF-8, with each cell as it is displayed.
    csv_format = "csv:Text - txt - csv (StarCalc):44,34,76,1,,1033,false,true,true"
    convert_workbooks([tmp_path / "grid.xlsx"], csv_format, tmp_path / "displayed")
    with (tmp_path / "displayed" / "grid.csv").open(encoding="utf-8") as file:
        rows = {row[0]: row for row in csv.reader(file)}
    grid = build_explanation_layout(explanation.queries[0]).grid
    lines = [line for line in grid if line.numbers is not None and line.kind != "adjustment"]
    assert {"target", "total", "net", "gross", "adjusted", "weight", "similarity"} <= {line.kind for line in lines}
    for line in lines:
        assert rows[line.label][3::2] == line.cells
    assert rows["prediction"][1] == next(line.subject for line in grid if line.kind == "prediction")
