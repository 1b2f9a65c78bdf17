"""`nearkin serve`: serve a model through a web page and an HTTP API."""

import logging
import os
import threading
import webbrowser
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from nearkin._errors import NearkinError


def run_serve(
    model_path: Annotated[
        Path | None, Argument(metavar="[MODEL]", help="A model file. Without one, the page starts from a spreadsheet.")
    ] = None,
    *,
    port: Annotated[int, Option(metavar="N", min=0, max=65535, help="The port; 0 takes any free one.")] = 8000,
    host: Annotated[str, Option(metavar="ADDRESS", help="Any address but loopback needs a token.")] = "127.0.0.1",
    token: Annotated[
        str | None,
        Option(metavar="TEXT", envvar="NEARKIN_TOKEN", help="What clients must send. One is made up if it is needed."),
    ] = None,
    no_browser: Annotated[bool, Option("--no-browser", help="Do not open the page.")] = False,
) -> None:
    """Work with the comparables in a browser, and call a model over HTTP.

    When the model's file is replaced, as by `nearkin update`, the server takes up the new one.
    """
    if not (find_spec("fastapi") and find_spec("uvicorn")):
        raise NearkinError("The server needs more packages. Install them with: pip install 'nearkin[serve]'")
    from nearkin._serve import server

    def announce_url(url: str) -> None:
        print(f"Serving at {url}\nPress Ctrl+C to stop.", flush=True)
        if not no_browser:  # In a thread, because `webbrowser.open` blocks until some browsers exit.
            threading.Thread(target=webbrowser.open, args=[url], daemon=True).start()

    logger = logging.getLogger("nearkin.serve")
    logger.setLevel(logging.INFO)
    logger.addHandler(logging.StreamHandler())
    if token is None:  # Typer ignores an empty variable, which must not start an unprotected server.
        token = os.environ.get("NEARKIN_TOKEN")
    server.run_server(model_path, host, port, token, announce_url)
