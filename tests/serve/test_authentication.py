"""Tokens: the bearer header, the sign-in form, the session cookie, and serving behind a TLS proxy."""

from urllib.parse import urljoin, urlsplit

import pytest
from pages import expect
from serving import serve_in_thread

from nearkin._cli.main import main
from nearkin._serve import server
from nearkin._serve.authentication import TokenAuthenticator
from nearkin._serve.guards import resolve_token

TOKEN = "пароль 123;&+"
BEARER_HEADERS = {"authorization": f"Bearer {TOKEN}".encode()}


@pytest.fixture(scope="module")
def token_server_client(regressor, tmp_path_factory):
    directory = tmp_path_factory.mktemp("token")
    regressor.save(directory / "model")
    with serve_in_thread(directory / "model", directory, token=TOKEN) as client:
        yield client


@pytest.fixture
def client(token_server_client):
    """Return a client, with no cookie yet, of a loopback server that requires `TOKEN`."""
    token_server_client.cookies.clear()
    return token_server_client


def test_token_is_optional_only_on_loopback():
    assert [resolve_token(address, None) for address in ("127.0.0.1", "::1")] == [None, None]
    assert len({resolve_token(address, None) for address in ("0.0.0.0", "::", "192.0.2.1")} - {None}) == 3
    assert resolve_token("127.0.0.1", "given\n") == "given"


@pytest.mark.parametrize(
    ("arguments", "variable", "problem"),
    [
        (["--token", ""], "set", "is empty"),
        (["--token", " "], "set", "is empty"),
        ([], "", "is empty"),
        (["--token", "a\udcffb"], "set", "not printable"),
    ],
)
def test_server_does_not_start_with_an_unusable_token(arguments, variable, problem, monkeypatch, capsys):
    monkeypatch.setenv("NEARKIN_TOKEN", variable)
    monkeypatch.setattr(server, "run_uvicorn", lambda *arguments: pytest.fail("The server started."))
    assert main(["serve", "--port", "0", "--no-browser", *arguments]) == 2
    assert problem in capsys.readouterr().err


def test_token_is_required_on_every_route_except_health(client):
    assert client.get("health").status_code == 200
    for url in ("/", "/?token=wrong", "/?token=", "model", "view?row=1", "openapi.json", "grid.xlsx?row=1", "sign-in"):
        assert "Bearer" in client.get(url).json()["detail"]
        page = client.get(url, headers={"accept": "text/html"})
        assert (page.status_code, 'name="token"' in page.text) == (401, True)
    assert client.post("predict", headers={"authorization": "Bearer wrong"}).status_code == 401
    assert client.post("sign-in", data={"token": "wrong"}).status_code == 401
    assert client.post("sign-in", data={"token": TOKEN, "padding": "x" * 70_000}).status_code == 401
    assert not client.cookies
    assert client.get("model", headers=BEARER_HEADERS).is_success


@pytest.mark.parametrize("path", ["/", "/about", "/table", "/static/page.css"])
def test_token_in_any_url_signs_in_and_is_removed(client, path):
    response = client.get(path, params=[("a", "1 é"), ("token", TOKEN), ("a", "")], follow_redirects=True)
    assert response.status_code == 200
    assert (response.url.path, response.url.params.multi_items()) == (path, [("a", "1 é"), ("a", "")])


@pytest.mark.parametrize("next_url", ["//example.test/", "https://example.test/", "\\\\example.test", "\r\nx: y"])
def test_sign_in_redirects_only_within_the_server(client, next_url):
    response = client.post("sign-in", params={"next": next_url}, data={"token": TOKEN})
    assert response.status_code == 303
    assert urlsplit(urljoin(str(response.url), response.headers["location"]))[:2] == urlsplit(str(response.url))[:2]


def test_cookie_is_not_the_token_and_is_specific_to_it(client):
    client.get("/", params={"token": TOKEN})
    ((name, value),) = client.cookies.items()
    client.cookies.clear()
    assert client.get("model", headers={"cookie": f"{name}={value}"}).is_success
    assert client.get("model", headers={"authorization": f"Bearer {value}"}).status_code == 401
    for other_value in ("", TOKEN, TokenAuthenticator("other")._cookie_value):
        assert client.get("model", headers={"cookie": f"{name}={other_value}".encode()}).status_code == 401


@pytest.mark.parametrize(
    ("headers", "is_secure"),
    [
        ({}, False),
        ({"x-forwarded-proto": "https"}, True),
        ({"host": "models.example.test", "origin": "https://models.example.test"}, True),
    ],
)
def test_cookie_is_secure_behind_a_tls_proxy(client, headers, is_secure):
    attributes = client.post("sign-in", data={"token": TOKEN}, headers=headers).headers["set-cookie"].split("; ")
    assert "HttpOnly" in attributes
    assert ("Secure" in attributes) == is_secure


@pytest.mark.parametrize(
    ("headers", "status_code"),
    [
        ({"host": "models.example.test"}, 200),
        ({"host": "models.example.test", "origin": "https://models.example.test"}, 200),
        ({"origin": "https://models.example.test", "sec-fetch-site": "same-origin"}, 200),  # The proxy rewrote Host.
        ({"origin": "https://other.example.test", "sec-fetch-site": "same-site"}, 403),
        ({"host": "models.example.test", "origin": "https://other.test"}, 403),
    ],
)
def test_loopback_server_with_a_token_accepts_any_host_but_no_other_origin(client, headers, status_code):
    assert client.post("predict", json={"rows": []}, headers=BEARER_HEADERS | headers).status_code == status_code


def test_sign_in_form_returns_to_the_requested_address(client, open_page):
    with open_page(client, "about?note=a%26b", allowed_console="status of 401") as page:
        page.get_by_label("Token").fill("wrong")
        page.keyboard.press("Enter")
        expect(page.get_by_role("alert")).to_have_text("That token is not correct.")
        page.get_by_label("Token").fill(f"{TOKEN} ")
        page.get_by_role("button", name="Sign in").click()
        page.wait_for_url(lambda url: url.startswith(f"{client.base_url}about?note=a%26b"))
        expect(page.get_by_role("navigation")).to_contain_text("The model")
