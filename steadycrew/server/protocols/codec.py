"""Temporal's codec server protocol, by which its UI and its command line show encrypted histories."""

from __future__ import annotations

from typing import Annotated, Literal
from urllib.parse import urlsplit

from fastapi import APIRouter, Body
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from steadycrew.client.for_cli import convert_payloads, ui_address
from steadycrew.core.base import Json
from steadycrew.server.access.acting import AsOperator
from steadycrew.server.site import route_path, site_of

PREFIX = "/codec/"
router = APIRouter()


@router.post(PREFIX + "{direction}")
async def codec(
    direction: Literal["decode", "encode"], payloads: Annotated[Json, Body()], acting: AsOperator
) -> Json:
    """Decode or encode Temporal's payloads. A payload doesn't say whose it is, so this spans tenants."""
    acting.rights.need_all_tenants()
    return await convert_payloads(acting.client, direction, payloads)


def is_from_temporal_ui(request: Request) -> bool:
    """Whether a page of the Temporal UI calls the codec. That is the one other site, and route, allowed."""
    ui = urlsplit(ui_address(site_of(request).client) or "")
    is_from_ui = bool(ui.netloc) and request.headers.get("origin") == f"{ui.scheme}://{ui.netloc}"
    return is_from_ui and route_path(request).startswith(PREFIX)


def letting_temporal_ui_in(app: ASGIApp) -> ASGIApp:
    """A browser asks first whether the UI may call, and sends no credentials with that question."""
    with_cors = CORSMiddleware(
        app, allow_origin_regex=".*", allow_methods=["POST"], allow_headers=["*"], allow_credentials=True
    )

    async def choose(scope: Scope, receive: Receive, send: Send) -> None:
        is_from_ui = scope["type"] == "http" and is_from_temporal_ui(Request(scope))
        await (with_cors if is_from_ui else app)(scope, receive, send)

    return choose
