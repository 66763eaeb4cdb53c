"""Who may use the server."""

import hmac
import ipaddress
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

PUBLIC = ("/", "/page.css", "/page.js", "/healthz")
"""These show no frame, label or setting."""
HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def refusal(status: int, message: str, **headers: Any) -> web.Response:
    return web.json_response({"error": message}, status=status, headers=headers)


def guard(token: str | None) -> Middleware:
    def check(request: web.Request) -> web.Response | None:
        origin = request.headers.get("Origin")
        if origin is not None and origin.partition("://")[2] != request.host:
            return refusal(403, "requests from another origin are refused")
        if token is None:
            # Another site's name can be made to resolve to 127.0.0.1, which makes its page same-origin.
            name = request.host.rpartition("]")[0].lstrip("[") or request.host.partition(":")[0]
            return None if is_loopback(name.lower()) else refusal(403, "without a token, only localhost is served")
        given = request.headers.get("Authorization", "").encode(errors="replace")
        if request.path in PUBLIC or hmac.compare_digest(given, f"Bearer {token}".encode()):
            return None
        return refusal(401, "send the token as 'Authorization: Bearer TOKEN'", **{"WWW-Authenticate": "Bearer"})

    @web.middleware
    async def middleware(request: web.Request, handler: Handler) -> web.StreamResponse:
        response: web.StreamResponse | None = check(request)
        if response is None:
            response = await handler(request)
        response.headers.update(HEADERS)
        return response

    return middleware
