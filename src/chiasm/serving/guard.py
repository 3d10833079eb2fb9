"""Who may ask, and how much may wait. It acts before any body is read."""

import asyncio
import hmac
import ipaddress
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from chiasm.serving import limits

_HEADERS = {
    "content-security-policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "img-src 'self' blob:; connect-src 'self'; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'; require-trusted-types-for 'script'",
    "cross-origin-resource-policy": "same-origin",
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cache-control": "no-store",
}


def refusal(error: HTTPException) -> JSONResponse:
    return JSONResponse({"error": error.detail}, error.status_code, error.headers)


def is_loopback(host: str) -> bool:
    """By its spelling alone: anybody can point a name of theirs at 127.0.0.1."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class Guard:
    """`public` paths tell nothing of what is served. A browser must load them before it has the token."""

    def __init__(self, app: ASGIApp, token: str | None, host: str, public: Collection[str]) -> None:
        self.app, self.token, self.host, self.public = app, token, host.lower(), public
        self.requests = self.bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        headers, is_public = Headers(scope=scope), scope["path"] in self.public
        try:
            if self.token is None:
                self._require_local(headers, is_public)
            elif not is_public:
                _require_token(headers, self.token)
            if is_public:  # None of them reads a body, and a health check must pass under load.
                return await self.app(scope, receive, send_with_headers)
            with self._place_in_queue(_most_bytes(headers)):
                await self.app(scope, _limited(receive), send_with_headers)
        except HTTPException as error:
            await refusal(error)(scope, receive, send_with_headers)

    def _require_local(self, headers: Headers, is_public: bool) -> None:
        """Any web page can have its visitor's browser call this machine."""
        host = headers.get("host", "")
        try:
            name = urlsplit(f"//{host}").hostname or ""
        except ValueError:
            name = ""
        if not (is_loopback(name) or name == self.host):
            raise HTTPException(403, "With no token, only localhost may be the Host.")
        is_foreign = not is_public and headers.get("sec-fetch-site") in ("cross-site", "same-site")
        if is_foreign or headers.get("origin", f"http://{host}") != f"http://{host}":
            raise HTTPException(403, "Another site's page may not use this service.")

    @contextmanager
    def _place_in_queue(self, size: int) -> Iterator[None]:
        if self.requests >= limits.WAITING_REQUESTS or self.bytes + size > limits.WAITING_BYTES:
            room = f"{limits.WAITING_REQUESTS} requests or {limits.WAITING_BYTES >> 20} MiB"
            raise HTTPException(503, f"The queue of {room} is full. Try again.", {"retry-after": "1"})
        self.requests, self.bytes = self.requests + 1, self.bytes + size
        try:
            yield
        finally:
            self.requests, self.bytes = self.requests - 1, self.bytes - size


def _require_token(headers: Headers, token: str) -> None:
    scheme, _, given = headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer" or not hmac.compare_digest(given.strip().encode(), token.encode()):
        message = "Send the service's token, as the header `Authorization: Bearer TOKEN`."
        raise HTTPException(401, message, {"www-authenticate": "Bearer"})


def _most_bytes(headers: Headers) -> int:
    """A chunked body does not tell its length, so it is given room for the longest."""
    if "transfer-encoding" in headers:
        return limits.BODY_BYTES
    _require_within_limit(size := int(headers.get("content-length", 0)))
    return size


def _require_within_limit(size: int) -> None:
    if size > limits.BODY_BYTES:
        raise HTTPException(413, f"The body is larger than the limit of {limits.BODY_BYTES >> 20} MiB.")


def _limited(receive: Receive) -> Receive:
    deadline, size = asyncio.get_running_loop().time() + limits.BODY_SECONDS, 0

    async def receive_within_limits() -> Message:
        nonlocal size
        try:
            async with asyncio.timeout_at(deadline):
                message = await receive()
        except TimeoutError:
            late = f"The body took more than {limits.BODY_SECONDS} seconds to arrive."
            raise HTTPException(408, late, {"connection": "close"}) from None
        _require_within_limit(size := size + len(message.get("body", b"")))
        return message

    return receive_within_limits
