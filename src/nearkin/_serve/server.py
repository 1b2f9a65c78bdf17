"""The server's lifecycle: it owns the listening socket, the model and the temporary directory."""

import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from urllib.parse import quote

import uvicorn
from starlette.types import ASGIApp

from nearkin._errors import Message, NearkinError, format_option
from nearkin._runtime.atomic_files import create_temporary_directory, ensure_cleanup
from nearkin._serve.app import make_app
from nearkin._serve.fitted_models import FittedModels
from nearkin._serve.guards import build_server_url, resolve_token
from nearkin._serve.served_model import ModelHolder
from nearkin._serve.workspace import Workspace


def run_server(
    model_path: Path | None, host: str, port: int, token: str | None, on_ready: Callable[[str], None]
) -> None:
    """Serve the model at `model_path` until interrupted. If `model_path` is None, users can upload a table to fit.

    The socket starts listening only after the model is warmed up, and `on_ready` is then called with the URL.
    """
    with ExitStack() as stack:
        listener = stack.enter_context(bind_socket(host, port))
        address, port = listener.getsockname()[:2]
        token = resolve_token(address, token)
        temp_directory = stack.enter_context(create_temporary_directory())
        model_holder = stack.enter_context(open_model_holder(model_path, temp_directory))
        app = make_app(model_holder, temp_directory, token=token)
        listener.listen()
        on_ready(build_server_url(address, port) + (f"?token={quote(token, safe='')}" if token else ""))
        run_uvicorn(app, listener)


@contextmanager
def open_model_holder(model_path: Path | None, temp_directory: Path) -> Iterator[ModelHolder]:
    """Yield a holder that follows the file at `model_path` or, if that is None, holds the models fitted on the page."""
    if model_path is None:
        workspace = Workspace(temp_directory)
        with ensure_cleanup(workspace.cancel_jobs):
            yield FittedModels(workspace)
    else:
        model_holder = ModelHolder()
        with model_holder.watch_file(model_path):
            yield model_holder


def run_uvicorn(app: ASGIApp, listener: socket.socket) -> None:
    """Serve `app` on the socket `listener` until interrupted. This also shortens the process's GIL switch interval."""
    sys.setswitchinterval(0.0005)  # Seconds. During a batch, a small request waits this long for each GIL acquisition.
    config = uvicorn.Config(
        app,
        log_level="warning",
        access_log=False,
        lifespan="off",
        ws="none",
        timeout_keep_alive=75,  # Longer than a load balancer's usual 60 s, so that the balancer closes first.
        timeout_graceful_shutdown=5,
    )
    with suppress(KeyboardInterrupt):
        uvicorn.Server(config).run([listener])


def bind_socket(host: str, port: int) -> socket.socket:
    """Return a TCP socket bound to `host` and `port`, not yet listening. Raises `NearkinError` on failure."""
    try:
        family, socket_type, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, socket_type, protocol)
        if sys.platform != "win32":  # On Windows, SO_REUSEADDR would let two servers bind the same port.
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", error)
        advice = Message("Give another ", format_option("port"), " or ", format_option("host"), ".")
        raise NearkinError(Message(f"Cannot listen on {host}, port {port}: {reason}. ", advice)) from error
    return listener
