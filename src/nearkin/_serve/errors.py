"""Error responses: an HTML page for a browser's navigation, and JSON for API clients and the page's own fetches."""

from collections.abc import Mapping
from http import HTTPStatus
from importlib.resources import files
from typing import Any
from urllib.parse import urlencode

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.middleware.errors import ServerErrorMiddleware
from starlette.requests import ClientDisconnect

from nearkin._errors import NearkinError
from nearkin._serve.fields import format_for_page
from nearkin._serve.form_errors import FormValidationError
from nearkin._serve.templating import render_template

_HEADINGS = {
    403: "This request is not allowed",
    404: "Page not found",
    405: "This address is not a page",
    409: "This address is out of date",
    410: "This address is out of date",
    422: "This address cannot be used",
    500: "The server failed",
    503: "The server is not ready",
}
# The router's own errors have only their status phrase as a detail. These replace it on a page.
_DEFAULT_MESSAGES = {
    404: "There is nothing at this address. It may be mistyped, or it may be from an earlier run of the server.",
    405: "This address takes requests from programs, and has nothing to show in a browser.",
}


def add_error_handlers(app: FastAPI) -> None:
    """Make `app` answer every exception through `build_error_response`. Call it before adding other middleware."""

    @app.exception_handler(HTTPException)
    async def handle_http_error(request: Request, error: HTTPException) -> Response:
        detail, links = error.detail, {}
        if is_navigation(request) and error.status_code == 409:  # Reloading, as `detail` advises, would not help here.
            detail = "This address names an earlier model, whose file has since been replaced."
            links = {"Use the current model": get_root_url(request) + get_requested_url(request, without="model")}
        elif error.status_code == 410:  # An upload or a fitted model has expired.
            links = {"Go to the start page": get_root_url(request) + "start"}
        elif is_navigation(request) and detail == HTTPStatus(error.status_code).phrase:
            detail = _DEFAULT_MESSAGES.get(error.status_code, detail)
        response = build_error_response(request, error.status_code, detail, links=links)
        response.headers.update(error.headers or {})
        return response

    @app.exception_handler(NearkinError)
    async def handle_input_error(request: Request, error: NearkinError) -> Response:
        """Convert `error` to a 422 response with its message and any row, column, parameter and field errors."""
        fields = error.field_errors if isinstance(error, FormValidationError) else None
        context = {"row": error.row, "column": error.column, "parameter": error.parameter, "fields": fields}
        return build_error_response(
            request, 422, error.message, json_fields={key: value for key, value in context.items() if value is not None}
        )

    @app.exception_handler(RequestValidationError)
    async def handle_parameter_error(request: Request, error: RequestValidationError) -> Response:
        first_error = error.errors()[0]
        return build_error_response(request, 422, f"Parameter {first_error['loc'][-1]!r}: {first_error['msg']}.")

    @app.exception_handler(ClientDisconnect)
    async def handle_disconnect(request: Request, error: ClientDisconnect) -> Response:
        """Return 400 without logging a traceback when a client disconnects during its request."""
        return Response(status_code=400)

    async def handle_server_error(request: Request, error: Exception) -> Response:
        return build_error_response(request, 500, "An unexpected error occurred. The server's terminal shows why.")

    # Starlette runs a handler of `Exception` outside all middleware, where its response gets no security headers.
    app.add_middleware(ServerErrorMiddleware, handler=handle_server_error)


def is_navigation(request: Request) -> bool:
    """Return whether a browser will display the response to `request` as a page.

    Sec-Fetch-Mode is sent only to HTTPS and loopback addresses, so the Accept header decides. Only a GET is judged by
    "text/html", which some HTTP libraries accept by default.
    """
    media_type = "text/html" if request.method == "GET" else "application/xhtml+xml"
    return media_type in request.headers.get("accept", "")


def get_root_url(request: Request) -> str:
    """Return the URL of the server's root relative to `request`, which stays valid under a proxy's path prefix."""
    return "../" * (request.scope["raw_path"].count(b"/") - 1) or "./"


def get_requested_url(request: Request, *, without: str) -> str:
    """Return the path and query of `request` relative to the server's root, omitting the parameter `without`."""
    query = urlencode([(name, value) for name, value in request.query_params.multi_items() if name != without])
    return request.scope["raw_path"].decode("latin-1").removeprefix("/") + (f"?{query}" if query else "")


def build_error_response(
    request: Request,
    status_code: int,
    detail: str,
    *,
    links: Mapping[str, str] | None = None,
    json_fields: Mapping[str, object] | None = None,
) -> Response:
    """Return a page with `detail` if `request` is a navigation, and otherwise JSON with `detail` and `json_fields`.

    `links` maps the label of each of the page's buttons to its URL. By default there is one, to the server's root.
    """
    if not is_navigation(request):
        return JSONResponse({"detail": str(detail), **(json_fields or {})}, status_code)
    return render_standalone_page(
        "error.html",
        status_code,
        heading=_HEADINGS.get(status_code, HTTPStatus(status_code).phrase),
        message=format_for_page(detail),
        links=links or {"Go to the main page": get_root_url(request)},
    )


def render_standalone_page(template: str, status_code: int, **context: Any) -> Response:
    """Render `template` with its style sheets inline, because a client that was refused cannot load them."""
    static_directory = files("nearkin._serve") / "static"
    styles = "".join((static_directory / name).read_text("utf-8") for name in ("page.css", "error.css"))
    return render_template(template, status_code, styles=styles, error_code=status_code, **context)
