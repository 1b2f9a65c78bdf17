"""The served workbook and printable page name their subject and model."""

import io
import re

import openpyxl

SCENARIO = {"row": "4 Elm St", "set.sqft": "1234", "exclude": "9 Elm St"}


def test_downloads_are_named_after_their_subject_and_name_the_scenario(client):
    workbook, page = client.get("grid.xlsx", params=SCENARIO), client.get("grid.html", params=SCENARIO)
    name_pattern = r"filename\*=UTF-8''price-4-Elm-St-what-if-[\d-]{10}"
    assert re.fullmatch(rf"attachment; {name_pattern}\.xlsx", workbook.headers["content-disposition"])
    assert re.fullmatch(rf"inline; {name_pattern}\.html", page.headers["content-disposition"])
    sheet = openpyxl.load_workbook(io.BytesIO(workbook.content)).active
    for text in (" ".join(str(cell.value) for row in sheet.rows for cell in row), page.text):
        for expected in ("for 4 Elm St", "Recorded price", " to 1234", "Struck out: 9 Elm St", "homes"):
            assert expected in text
