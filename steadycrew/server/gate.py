"""What every request passes before it reaches a route, and before its body is read.

A route needs a caller unless it is listed here as public, so a new one can't be left open by accident.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from urllib.parse import urlsplit

from starlette.datastructures import MutableHeaders
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from steadycrew.server.auth.identity import bearer_of
from steadycrew.server.errors import Refusal, forbidden
from steadycrew.server.limits import STRANGERS_PER_MINUTE, RateLimit, limited_body
from steadycrew.server.protocols.codec import is_from_temporal_ui
from steadycrew.server.site import base_url, route_path, site_of

_SIGN_IN = ("/signin", "/signin/provider", "/signin/callback", "/signout")
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self';"
    " connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
}
_WATCH_SECONDS = 1.0


class Gate:
    """`answer` makes the response for any error that comes before a response has begun."""

    def __init__(
        self, app: ASGIApp, rate_limit: int, answer: Callable[[Request, Exception], Response]
    ) -> None:
        self._app = app
        self._answer = answer
        self._callers = RateLimit(rate_limit)
        self._strangers = RateLimit(rate_limit and STRANGERS_PER_MINUTE)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request, begun = Request(scope, receive), asyncio.Event()

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                begun.set()
                headers = MutableHeaders(scope=message)
                # A browser may keep the stylesheet and the scripts, if it asks each time whether they're new.
                headers.setdefault("Cache-Control", "no-cache" if "etag" in headers else "no-store")
                for name, value in _HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        try:
            path = route_path(request)
            if path == "/healthz" or path.startswith("/static/"):
                await self._app(scope, receive, send_with_headers)
            else:
                await self._pass_unless_outage(request, send_with_headers, begun)
        except ClientDisconnect:
            pass
        except Exception as error:
            if begun.is_set():
                raise
            await self._answer(request, error)(scope, receive, send_with_headers)

    async def _pass_unless_outage(self, request: Request, send: Send, begun: asyncio.Event) -> None:
        """The client would wait out an outage for 15 seconds. A person wants to be told sooner."""
        outages, outage = site_of(request).outages, None
        await outages.check()

        async def watch() -> None:
            nonlocal outage
            while not begun.is_set():
                await asyncio.sleep(_WATCH_SECONDS)
                try:
                    await outages.check()
                except Refusal as refusal:
                    if not begun.is_set():
                        outage = refusal
                        deadline.reschedule(0)
                    return

        try:
            async with asyncio.timeout(None) as deadline:
                watching = asyncio.create_task(watch())
                try:
                    await self._app(request.scope, await self._admit(request), send)
                finally:
                    watching.cancel()
        except TimeoutError as error:
            raise outage or error from None

    async def _admit(self, request: Request) -> Receive:
        path, address = route_path(request), request.client and request.client.host
        if path in _SIGN_IN:
            self._strangers.count(address)
        else:
            try:
                caller = await site_of(request).identity.caller_of(request)
            except Refusal:
                self._strangers.count(address)
                raise
            request.state.caller = caller
            self._callers.count((caller.tenant_id, caller.id))
        if (
            request.method not in ("GET", "HEAD")
            and bearer_of(request) is None
            and not is_from_temporal_ui(request)
        ):
            _refuse_other_sites(request)
        return limited_body(request, path)


def _refuse_other_sites(request: Request) -> None:
    """A browser adds cookies to any site's request, but says truly which site that was.

    It never adds a bearer token by itself, so a request with one needs no such check.
    """
    headers = request.headers
    if site := headers.get("sec-fetch-site"):
        is_ours = site in ("same-origin", "none")
    elif origin := headers.get("origin"):  # Browsers send the first header only over HTTPS or to loopback.
        is_ours = origin.partition("://")[2] in (headers.get("host"), urlsplit(base_url(request)).netloc)
    else:
        is_ours = "cookie" not in headers
    if not is_ours:
        raise forbidden(
            "A request with a cookie has to come from the console's own pages. From elsewhere, send a"
            " bearer token."
        )
