"""Every route uses the model that its request names, and every link of a page names that page's model."""

import html
import re

import pytest
from serving import make_house_table, serve_in_thread

import nearkin

PAGES = ["/?row=row+3&", "/?", "about?", "table?"]
GET_ROUTES = ["view", "labels", "grid.xlsx", "grid.html", "report.html", "model", "openapi.json"]
POST_ROUTES = ["predict", "explain", "predictions"]


def get_status_codes(client, model_id):
    params = {"row": "row 3", "model": model_id}
    status_codes = {route: client.get(route, params=params).status_code for route in GET_ROUTES}
    return status_codes | {route: client.post(route, params=params).status_code for route in POST_ROUTES}


def test_requests_for_a_replaced_model_are_refused(client):
    assert get_status_codes(client, "replaced") == dict.fromkeys(GET_ROUTES + POST_ROUTES, 409)


def test_requests_for_an_expired_model_are_refused(tmp_path):
    with serve_in_thread(None, tmp_path) as client:
        assert get_status_codes(client, "expired") == dict.fromkeys(GET_ROUTES + POST_ROUTES, 410)
        assert {client.get(f"{url}model=expired").status_code for url in [*PAGES, "model.nearkin?"]} == {410}


@pytest.mark.parametrize("url", PAGES)
def test_links_name_the_model_of_their_page(client, url):
    model_id, text = client.get("model-id").json(), client.get(f"{url}model=replaced").text
    links = [html.unescape(link) for link in re.findall(r'<a [^>]*href="([^"#]+)"', text)]
    assert len(links) >= 3
    assert [link for link in links if f"model={model_id}" not in link] == []


def test_model_id_depends_only_on_the_file_content(tmp_path):
    table, model_ids = make_house_table(20), []
    for name, neighbor_count in [("first", 2), ("second", 3)]:
        nearkin.KNeighborsRegressor(neighbor_count).fit(table.select("sqft"), table["price"]).save(tmp_path / name)
    (tmp_path / "copy").write_bytes((tmp_path / "first").read_bytes())
    for name in ("first", "copy", "second"):
        with serve_in_thread(tmp_path / name, tmp_path) as client:
            model_ids.append(client.get("model-id").json())
    assert model_ids[0] == model_ids[1] != model_ids[2]
