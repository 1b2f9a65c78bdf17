"""Token authentication: a bearer header for programs, and a sign-in form and session cookie for browsers."""

import hmac
from urllib.parse import urlencode

from fastapi import HTTPException, Request, Response
from fastapi.responses import JSONResponse, RedirectResponse
from starlette.datastructures import QueryParams
from starlette.requests import ClientDisconnect

from nearkin._serve.errors import get_requested_url, get_root_url, is_navigation, render_standalone_page
from nearkin._serve.limits import MAX_SIGN_IN_BYTES, iter_body_chunks


class TokenAuthenticator:
    """Checks requests against one token, and issues the session cookie."""

    def __init__(self, token: str) -> None:
        self._token = token.encode()
        # The cookie is derived from the token, so that it survives a restart and is valid on every replica. Its name
        # is too, because browsers share cookies between a host's ports.
        digest = hmac.digest(self._token, b"nearkin session", "sha256").hex()
        self._cookie_name, self._cookie_value = f"nearkin-{digest[:8]}", digest[8:]

    async def check_request(self, request: Request) -> Response | None:
        """Return None if `request` may proceed, and otherwise the response to send instead.

        It may proceed if its path is /health, or if it has a valid bearer token or cookie. A valid token in the sign-in
        form or in a GET's `token` parameter gets a redirect that sets the cookie.
        """
        if request.scope["path"] == "/health":
            return None
        if request.scope["path"] == "/sign-in":
            return await self._handle_sign_in(request)
        url_token = request.query_params.get("token") if request.method == "GET" else None
        if url_token is not None and self._is_valid_token(url_token.encode()):
            return self._start_session(request, get_requested_url(request, without="token"))
        if self._has_valid_credentials(request):
            return None
        return _build_challenge(request, get_requested_url(request, without="token"), is_rejected=bool(url_token))

    async def _handle_sign_in(self, request: Request) -> Response:
        """Check the token that the sign-in form posted, and redirect to the `next` query parameter if it is valid."""
        next_url = request.query_params.get("next", "")
        try:
            body = b"".join([chunk async for chunk in iter_body_chunks(request, MAX_SIGN_IN_BYTES)])
        except (HTTPException, ClientDisconnect):
            return _build_challenge(request, next_url, is_rejected=True)
        if self._is_valid_token(QueryParams(body).get("token", "").encode()):
            return self._start_session(request, next_url)
        return _build_challenge(request, next_url, is_rejected=bool(body))

    def _start_session(self, request: Request, next_url: str) -> Response:
        """Return a redirect that sets the cookie. `next_url` is appended to the root URL, so it cannot name a host."""
        response = RedirectResponse(get_root_url(request) + next_url, 303)
        # These headers need no trusted proxy: a client that forges them only restricts its own cookie.
        is_https = any(request.headers.get(name, "").startswith("https") for name in ("x-forwarded-proto", "origin"))
        response.set_cookie(self._cookie_name, self._cookie_value, secure=is_https, httponly=True, samesite="lax")
        return response

    def _has_valid_credentials(self, request: Request) -> bool:
        """Return whether `request` has the session cookie, or the token in its Authorization header."""
        if hmac.compare_digest(request.cookies.get(self._cookie_name, "").encode(), self._cookie_value.encode()):
            return True
        scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
        # Starlette decodes a header as Latin-1, and clients encode it as either UTF-8 or Latin-1.
        return scheme.lower() == "bearer" and any(
            self._is_valid_token(bearer.encode(encoding)) for encoding in ("latin-1", "utf-8")
        )

    def _is_valid_token(self, candidate: bytes) -> bool:
        """Return whether `candidate`, without surrounding whitespace, is the token. The comparison is constant-time."""
        return bool(candidate := candidate.strip()) and hmac.compare_digest(candidate, self._token)


def _build_challenge(request: Request, next_url: str, *, is_rejected: bool) -> Response:
    """Return a 401 response: JSON, or for a navigation the sign-in form, which then redirects to `next_url`.

    With `is_rejected`, the form says that the submitted token was incorrect.
    """
    if is_navigation(request):
        action_url = f"{get_root_url(request)}sign-in?{urlencode({'next': next_url})}"
        response = render_standalone_page(
            "sign_in.html", 401, heading="Sign in", action_url=action_url, is_rejected=is_rejected
        )
    else:
        detail = "This server needs its token. Reload the page to sign in, or send 'Authorization: Bearer TOKEN'."
        response = JSONResponse({"detail": detail}, 401)
    response.headers["www-authenticate"] = "Bearer"
    return response
