"""An error is a page for a browser's navigation, and JSON for everything else."""

import pytest
from serving import serve_in_thread

from nearkin._serve import openapi

NAVIGATION_HEADERS = {"accept": "text/html,application/xhtml+xml,*/*;q=0.8"}


@pytest.mark.parametrize(
    ("url", "headers", "status_code"),
    [
        ("missing", {}, 404),
        ("static/missing.css", {}, 404),
        ("predict", {}, 405),
        ("model?model=earlier", {}, 409),
        ("openapi.json?model=earlier", {}, 409),
        ("grid.html", {}, 422),
        ("about", {"host": "example.test"}, 403),
    ],
)
def test_error_is_a_page_only_for_a_navigation(client, url, headers, status_code):
    json_response, page = client.get(url, headers=headers), client.get(url, headers=headers | NAVIGATION_HEADERS)
    assert json_response.status_code == page.status_code == status_code
    assert isinstance(json_response.json()["detail"], str)
    assert page.headers["content-type"].startswith("text/html")
    assert '<a class="button primary"' in page.text


def test_address_of_a_replaced_model_links_to_the_current_model(client):
    page = client.get("model?model=earlier&note=1", headers=NAVIGATION_HEADERS).text
    assert 'href="./model?note=1">Use the current model<' in page


def test_address_of_an_expired_model_links_to_the_start_page(tmp_path):
    with serve_in_thread(None, tmp_path) as client:
        page = client.get("about?model=earlier", headers=NAVIGATION_HEADERS)
    assert page.status_code == 410
    assert 'href="./start">Go to the start page<' in page.text


def test_post_from_a_library_that_accepts_html_gets_json(client):
    response = client.post("predict", content="{", headers={"accept": "text/html, image/gif, */*; q=.2"})
    assert "Send JSON" in response.json()["detail"]


def test_unexpected_exception_gives_500_with_security_headers_and_no_internals(client, monkeypatch):
    def raise_error(*arguments):
        raise RuntimeError("private text")

    monkeypatch.setattr(openapi, "build_openapi_schema", raise_error)
    headers = {"connection": "close"}  # The server closes the connection after an exception.
    responses = [client.get("openapi.json", headers=headers | accept) for accept in ({}, NAVIGATION_HEADERS)]
    assert "terminal" in responses[0].json()["detail"]
    assert "<h1>The server failed</h1>" in responses[1].text
    for response in responses:
        assert response.status_code == 500
        assert "content-security-policy" in response.headers
        assert "private text" not in response.text


def test_error_page_escapes_the_text_of_the_address(client):
    page = client.get("grid.html", params={"row": "<script>"}, headers=NAVIGATION_HEADERS).text
    assert "&lt;script&gt;" in page
    assert "<script>" not in page


def test_error_page_at_a_nested_path_links_to_the_main_page(client, open_page):
    with open_page(client, "old/saved%2Fpage/address", width=390, allowed_console="status of 404") as page:
        page.get_by_role("link", name="Go to the main page").click()
        page.wait_for_url(lambda url: url.partition("?")[0] == str(client.base_url))
