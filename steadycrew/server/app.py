"""Putting the app together."""

from __future__ import annotations

from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.security import HTTPBearer
from fastapi.staticfiles import StaticFiles
from starlette.exceptions import HTTPException

from steadycrew import __version__
from steadycrew.client.client import Client
from steadycrew.core.errors import UsageError
from steadycrew.core.limits import REQUESTS_PER_MINUTE
from steadycrew.core.links import public_url
from steadycrew.server.api import approvals, crews, forks, schedules, sessions, turns
from steadycrew.server.auth.callers import Authenticate
from steadycrew.server.auth.identity import Identity
from steadycrew.server.console import routes as console
from steadycrew.server.console.pages import error_page
from steadycrew.server.errors import ErrorBody, refusal_for
from steadycrew.server.gate import Gate
from steadycrew.server.outages import Outages
from steadycrew.server.protocols import ag_ui, codec, openai_chat
from steadycrew.server.site import Site, route_path, site_of

_FOR_PROGRAMS = ("/v1/", "/ag-ui/", "/openai/", codec.PREFIX, "/openapi.json")
_ERRORS: dict[int | str, dict[str, Any]] = {
    "4XX": {"model": ErrorBody, "description": "The request was refused."},
    "5XX": {"model": ErrorBody, "description": "Temporal or Redis is down, or the server failed."},
}


def create_app(
    client: Client, *, authenticate: Authenticate | None = None, rate_limit: int = REQUESTS_PER_MINUTE
) -> FastAPI:
    """The API and the console. Run it, or mount it at any path, on the event loop that `client` uses.

    `authenticate` gets each request, and returns its `Caller` or None. It takes the place of tokens and
    OpenID Connect. `rate_limit` is the requests that one caller may make in a minute, or 0 for any number.
    """
    if not isinstance(client, Client):
        raise UsageError("create_app takes a connected client. Pass it `await Client.connect()`.")
    app = FastAPI(
        title="steadycrew",
        version=__version__,
        # These pages would load scripts from elsewhere.
        docs_url=None,
        redoc_url=None,
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.site = Site(client, Identity(client, authenticate), Outages(client), public_url())
    app.add_middleware(Gate, rate_limit=rate_limit, answer=_answer)
    app.add_middleware(codec.letting_temporal_ui_in)
    for kind in (HTTPException, RequestValidationError):
        app.add_exception_handler(kind, _leave_to_gate)

    # The gate has checked the token. The dependency only tells the OpenAPI document about it.
    api = APIRouter(dependencies=[Depends(HTTPBearer(auto_error=False))], responses=_ERRORS)
    # A turn's id may hold slashes, so the routes below a turn go before the turn's own.
    for part in (forks, turns, approvals, crews, sessions, schedules):
        api.include_router(part.router, prefix="/v1")
    for protocol in (ag_ui, openai_chat, codec):
        api.include_router(protocol.router)
    app.include_router(api)
    app.include_router(console.router)
    app.mount("/static", StaticFiles(packages=[("steadycrew.server.console", "static")]))
    app.add_api_route("/healthz", health, responses={503: {"description": "One of them is down."}})
    app.add_api_route("/healthz", health, methods=["HEAD"], include_in_schema=False)
    return app


async def health(request: Request, response: Response) -> dict[str, bool]:
    """Whether `temporal` and `redis` answer. This needs no sign-in."""
    checks = await site_of(request).outages.health()
    response.status_code = 200 if all(checks.values()) else 503
    return checks


async def _leave_to_gate(request: Request, error: Exception) -> Response:
    raise error


def _answer(request: Request, error: Exception) -> Response:
    refusal = refusal_for(error)
    if refusal.status < 400:
        return Response(status_code=refusal.status, headers=refusal.headers)
    is_api = route_path(request).startswith(_FOR_PROGRAMS)
    if not is_api and "text/html" in request.headers.get("accept", ""):
        return error_page(request, refusal)
    return JSONResponse(refusal.body, refusal.status, refusal.headers)
