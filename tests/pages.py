"""Helpers for the browser tests of the server's pages. Their fixtures are in serve/conftest.py."""

import pytest

expect = pytest.importorskip("playwright.sync_api").expect
expect.set_options(timeout=60_000)


def download_file(page, trigger, directory):
    with page.expect_download() as download:
        trigger()
    download.value.save_as(path := directory / download.value.suggested_filename)
    return path
