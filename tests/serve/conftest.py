import re
import time
from contextlib import ExitStack, contextmanager

import pytest

pytest.importorskip("fastapi")

from browser import launch_chromium
from serving import make_house_table, serve_in_thread

import nearkin


@pytest.fixture(scope="session")
def regressor():
    table = make_house_table()
    model = nearkin.NearkinRegressor(comparables=4, id="address", location=("latitude", "longitude"), n_jobs=1)
    return model.fit(table.drop("price"), table["price"])


@pytest.fixture(scope="session")
def client(regressor, tmp_path_factory):
    directory = tmp_path_factory.mktemp("served")
    regressor.save(directory / "homes.nearkin")
    with serve_in_thread(directory / "homes.nearkin", directory) as client:
        yield client


@pytest.fixture
def serve_replaceable(tmp_path):
    """Return a function that serves an estimator until the test ends, and returns (client, replace_model).

    `replace_model(estimator)` overwrites the served file, and returns once the server has loaded it.
    """
    with ExitStack() as stack:

        def serve_estimator(estimator):
            estimator.save(path := tmp_path / "served.nearkin")
            client = stack.enter_context(serve_in_thread(path, tmp_path))

            def replace_model(new_estimator):
                previous_id, deadline = client.get("model-id").json(), time.monotonic() + 300
                new_estimator.save(path)
                while client.get("model-id").json() == previous_id:
                    assert time.monotonic() < deadline
                    time.sleep(0.05)

            return client, replace_model

        yield serve_estimator


@pytest.fixture(scope="module")
def browser():
    with launch_chromium() as browser:
        yield browser


@pytest.fixture
def open_page(browser):
    """Return a context manager that yields a page of the server of `client`. `page.context.new_page()` opens a tab.

    On exit it asserts that no tab had a script error, a Content Security Policy violation, an external request, or a
    console message that does not match the pattern `allowed_console`.
    """

    @contextmanager
    def open_checked_page(client, relative_url="", width=1400, allowed_console="status of (409|422)"):
        base_url, problems = str(client.base_url), []
        with browser.new_context(viewport={"width": width, "height": 900}, base_url=base_url) as context:
            context.set_default_timeout(60_000)
            context.on("weberror", lambda error: problems.append(error.error))
            context.on(
                "console", lambda message: re.search(allowed_console, message.text) or problems.append(message.text)
            )
            context.on("request", lambda request: base_url in request.url or problems.append(request.url))
            page = context.new_page()
            page.goto(f"/{relative_url}")
            yield page
        assert not problems

    return open_checked_page
