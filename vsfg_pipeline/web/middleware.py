"""Check each request's host, origin, token and body size, and add security headers to each response."""

import ipaddress
import re
import secrets
from collections.abc import Callable

from fastapi import HTTPException, Request
from fastapi.responses import JSONResponse, Response
from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from vsfg_pipeline.config.service import ServiceSettings
from vsfg_pipeline.utils.hashing import compute_digest

MEGABYTE = 1_000_000
FORM_OVERHEAD_BYTES = 16_000  # Allowance for multipart boundaries and the other fields.
DEFAULT_BODY_MEGABYTES = 2
SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' blob: data:; object-src 'none'; base-uri 'none'; "
    "form-action 'self'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cross-Origin-Opener-Policy": "same-origin",
    "X-Frame-Options": "DENY",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "private, no-cache",
}
_HOST_PATTERN = re.compile(r"\[(?P<ipv6>[\da-f:.]+)\](?::\d+)?|(?P<name>[\w.-]+)(?::\d+)?")


def is_loopback(name: str) -> bool:
    try:
        return ipaddress.ip_address(name).is_loopback
    except ValueError:
        return name == "localhost"


def get_cookie_name(token: str) -> str:
    """Derive the cookie name from `token`. Browsers share cookies across ports, so workspaces need distinct names."""
    return f"vsfg-{compute_digest(token)[:8]}"


def is_valid_token(candidate: str, token: str) -> bool:
    return secrets.compare_digest(candidate.encode(errors="replace"), token.encode())


class SecurityMiddleware:
    def __init__(
        self,
        app: ASGIApp,
        token: str | None,
        get_settings: Callable[[], ServiceSettings],
        render_sign_in_page: Callable[[], Response],
    ) -> None:
        self._app = app
        self._token = token
        self._get_settings = get_settings
        self._render_sign_in_page = render_sign_in_page

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in SECURITY_HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        request = Request(scope)
        try:
            self._check_host(request)
            _check_origin(request)
            app = self._app if self._is_authorized(request) else self._request_token(request)
            receive = self._limit_body_size(request, receive)
        except HTTPException as error:
            app = JSONResponse({"detail": error.detail}, error.status_code, error.headers)
        await app(scope, receive, send_with_headers)

    def _check_host(self, request: Request) -> None:
        """Reject a non-loopback Host header, against DNS rebinding. With a token, the token check prevents that."""
        host = _HOST_PATTERN.fullmatch(request.headers.get("host", "").lower())
        if not self._token and not (host and is_loopback(host["ipv6"] or host["name"])):
            raise HTTPException(403, "Without a token, this service answers only at localhost or 127.0.0.1.")

    def _is_authorized(self, request: Request) -> bool:
        path = request.scope["path"]
        if not self._token or path == "/sign-in" or path.startswith("/static/"):
            return True
        scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
        candidate = (
            bearer.strip() if scheme.lower() == "bearer" else request.cookies.get(get_cookie_name(self._token), "")
        )
        return is_valid_token(candidate, self._token)

    def _request_token(self, request: Request) -> Response:
        """Return the sign-in page for a browser's page request. Raise 401 for any other request."""
        if request.method == "GET" and "text/html" in request.headers.get("accept", ""):
            return self._render_sign_in_page()
        detail = "Send the token that `vsfg serve` printed, in the header 'Authorization: Bearer TOKEN'."
        raise HTTPException(401, detail, {"WWW-Authenticate": "Bearer"})

    def _limit_body_size(self, request: Request, receive: Receive) -> Receive:
        """Raise 413 if Content-Length exceeds the route's limit, and wrap `receive` to do so for a chunked body."""
        settings, path = self._get_settings(), request.scope["path"]
        setting = "job_megabytes" if path == "/jobs" else "upload_megabytes" if path.startswith("/search") else None
        megabytes = getattr(settings, setting) if setting else DEFAULT_BODY_MEGABYTES
        received_bytes = 0

        def check_size(size: int) -> None:
            if size > megabytes * MEGABYTE + FORM_OVERHEAD_BYTES:
                advice = f" Send a smaller one, or raise service.{setting}." if setting else ""
                raise HTTPException(413, f"The upload is larger than {megabytes:g} MB.{advice}")

        async def receive_with_limit() -> Message:
            nonlocal received_bytes
            message = await receive()
            received_bytes += len(message.get("body", b""))
            check_size(received_bytes)
            return message

        check_size(int(request.headers.get("content-length", 0)))
        return receive_with_limit


def _check_origin(request: Request) -> None:
    """Raise 403 for a cross-site request, unless it is a top-level GET navigation.

    Only browsers send Origin and Sec-Fetch-Site, so other clients pass.
    """
    headers = request.headers
    origin = headers.get("origin")
    is_cross_site = origin is not None and origin.lower().partition("://")[2] != headers.get("host", "").lower()
    if site := headers.get("sec-fetch-site"):
        is_navigation = request.method == "GET" and headers.get("sec-fetch-dest") == "document"
        is_cross_site |= site not in ("same-origin", "none") and not is_navigation
    if is_cross_site:
        raise HTTPException(403, "Requests from other sites are refused.")
