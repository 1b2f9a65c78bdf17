"""Access control and security headers. A model contains training rows, which may be private."""

import ipaddress
import secrets
from urllib.parse import urlsplit

from fastapi import Request, Response
from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.types import Message as ASGIMessage

from nearkin._errors import Message, NearkinError, format_option
from nearkin._serve.authentication import TokenAuthenticator
from nearkin._serve.errors import build_error_response

# Allow only scripts from this server. Inline styles are allowed because the reports use them.
_CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data:; "
    "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
)
_SECURITY_HEADERS = [
    (b"content-security-policy", _CONTENT_SECURITY_POLICY.encode()),
    (b"x-content-type-options", b"nosniff"),
    (b"cross-origin-resource-policy", b"same-origin"),
    (b"referrer-policy", b"same-origin"),
    (b"cache-control", b"no-store"),
]


def is_loopback(host: str) -> bool:
    """Return whether `host` is "localhost" or a loopback IP address. No DNS lookup is made."""
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def resolve_token(address: str, configured_token: str | None) -> str | None:
    """Return the token that clients must send: `configured_token` without surrounding whitespace, or a random one.

    Return None if no token is configured and `address` is a loopback address, which needs no authentication. Raises
    `NearkinError` for an empty token, which is usually an unset shell variable, and for one that cannot be typed.
    """
    if configured_token is None:
        return None if is_loopback(address) else secrets.token_urlsafe(24)
    if not (token := configured_token.strip()) or not token.isprintable():
        problem = "has a character that is not printable" if token else "is empty"
        advice = Message("Give a secret of printable text in ", format_option("token"), " or NEARKIN_TOKEN.")
        raise NearkinError(Message(f"The token {problem}. ", advice))
    return token


class SecurityMiddleware:
    """ASGI middleware that checks each request's Host, Origin and token, and adds security headers to responses.

    If `token` is None there is no authentication, so the Host header must name a loopback address, which prevents DNS
    rebinding. With a token any Host is accepted, because a rebound page has neither the token nor the cookie.
    """

    def __init__(self, app: ASGIApp, token: str | None) -> None:
        self.app, self.authenticator = app, None if token is None else TokenAuthenticator(token)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: ASGIMessage) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *_SECURITY_HEADERS]
            await send(message)

        request = Request(scope, receive)
        refusal = _check_origin(request) or (
            _check_host(request) if self.authenticator is None else await self.authenticator.check_request(request)
        )
        await (refusal or self.app)(scope, receive, send_with_headers)


def _check_origin(request: Request) -> Response | None:
    """Return a 403 response for a cross-origin request, and otherwise None.

    A proxy may rewrite the Host header, so the browser's own verdict in Sec-Fetch-Site, which no script can set, also
    counts.
    """
    host, origin = request.headers.get("host", "").lower(), request.headers.get("origin")
    if (
        origin is None
        or origin.lower() in (f"http://{host}", f"https://{host}")
        or request.headers.get("sec-fetch-site") == "same-origin"
    ):
        return None
    return build_error_response(request, 403, "This server does not answer pages from other sites.")


def _check_host(request: Request) -> Response | None:
    """Return a 403 response unless the Host header names a loopback address, and otherwise None."""
    if is_loopback(_parse_hostname(request.headers.get("host", ""))):
        return None
    detail = Message(
        "Without a token, this server answers only to localhost and loopback addresses. To reach it by another name, "
        "such as through a proxy, start it with ",
        format_option("token"),
        ".",
    )
    url = build_server_url(*request.scope["server"])
    return build_error_response(request, 403, detail.cli_text, links={f"Open {url}": url})


def build_server_url(address: str, port: int) -> str:
    """Return the root URL of a server that listens on `address`. A wildcard is replaced by the loopback address."""
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address, address)
    return f"http://[{host}]:{port}/" if ":" in host else f"http://{host}:{port}/"


def _parse_hostname(host: str) -> str:
    """Return the host name in a Host header, without its port or brackets, or "" if the header is malformed."""
    try:
        return urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return ""
