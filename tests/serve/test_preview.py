"""The start page's preview of a table: its errors, its advice and the default roles."""

import pytest
from starlette.datastructures import QueryParams

from nearkin._serve.fit_plan import FitRequest
from nearkin._serve.preview import build_preview
from nearkin._serve.uploads import Upload


@pytest.fixture
def preview_table(tmp_path):
    """Return a function that previews 60 rows, with the cells `{(row_index, column_index): text}` replaced."""

    def preview(query_string="", cells=None, header="Beds,area,lat,long,price\n"):
        rows = [[index % 5 or -1, 500 + index * 37, 40 + index / 100, 4 + index / 50, index**2] for index in range(60)]
        for (row_index, column_index), text in (cells or {}).items():
            rows[row_index][column_index] = text
        (path := tmp_path / "table").write_text(header + "\n".join(",".join(map(str, row)) for row in rows))
        return build_preview(Upload(path, "table.csv"), FitRequest.from_query_params(QueryParams(query_string)))

    return preview


@pytest.mark.parametrize(
    ("missing", "expected_counts"),
    [("Beds=-1", [12, 0]), ("beds = -1; area=500", [12, 1]), ("-1, 500", [12, 1]), ("-1,500", [0, 0])],
)
def test_missing_values_apply_to_the_named_columns(preview_table, missing, expected_counts):
    summaries = preview_table(f"missing={missing}").column_summaries
    assert [summaries[name]["missing"] for name in ("Beds", "area")] == expected_counts


@pytest.mark.parametrize("text", ["400", "north"])
def test_invalid_latitude_is_the_only_error(preview_table, text):
    errors = preview_table(cells={(3, 2): text}).field_errors
    assert list(errors) == ["role.lat"]
    assert errors["role.lat"].count("Line 5") == 1


def test_all_invalid_cells_are_reported_at_once(preview_table):
    cells = {(1, 1): "ask", (2, 1): "inf", (3, 2): "tbd", (4, 2): "400", (5, 3): "999", (6, 4): "sold", (7, 1): "call"}
    message = " ".join(preview_table("target=price", cells).field_errors.values())
    assert [message.count(repr(text)) for text in cells.values()] == [1] * len(cells)


def test_repeated_role_leaves_the_other_roles_applied(preview_table):
    preview = preview_table("role.Beds=id&role.area=id&role.price=drop")
    assert list(preview.field_errors) == ["role.area"]
    assert list(preview.unused_columns) == ["Beds", "price"]


@pytest.mark.parametrize(
    ("query_string", "expected_kind"),
    [("", "longitude"), ("role.Beds=id", "longitude"), ("role.lat=drop", "number"), ("target=lat", "number")],
)
def test_coordinates_are_a_location_unless_one_has_another_use(preview_table, query_string, expected_kind):
    preview = preview_table(query_string)
    assert (preview.column_summaries["long"]["kind"], preview.field_errors) == (expected_kind, {})


def test_advice_names_the_fields_of_the_page(preview_table):
    assert "“It holds: amounts” or “It holds: classes”" in preview_table("target=Beds").field_errors["task"]
    assert not preview_table("target=Beds&task=regression").field_errors
    assert "“Header: first row holds names”" in preview_table(header="").notes[0]
    assert "“Lines to skip: 1”" in preview_table(header="Title,x\n").field_errors["reading"]
    assert not preview_table("skip=1", header="Title,x\n").field_errors
    assert "“Use: Categories”" in preview_table(cells={(3, 1): "ask"}).field_errors["role.area"]
