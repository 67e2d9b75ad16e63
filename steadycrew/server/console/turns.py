"""The list of turns, and the page of one."""

from __future__ import annotations

import asyncio
from datetime import UTC, datetime, timedelta
from typing import Literal, get_args

from fastapi import APIRouter, Request, Response

from steadycrew.core.wire.data import Status, Turn
from steadycrew.server.access.acting import AsCaller
from steadycrew.server.access.following import reply_so_far
from steadycrew.server.access.looking_back import LookingBack
from steadycrew.server.console.chat import drawn
from steadycrew.server.console.comparison import compare
from steadycrew.server.console.pages import page, then_show, url
from steadycrew.server.console.timeline import timeline

router = APIRouter()

_PAGE = 25
AGES = {"1h": "Last hour", "24h": "Last 24 hours", "168h": "Last 7 days", "720h": "Last 30 days"}


def since(age: str) -> datetime | None:
    return datetime.now(UTC) - timedelta(hours=int(age.removesuffix("h"))) if age in AGES else None


def filters_of(request: Request, *names: str) -> dict[str, str | None]:
    """A form sends its empty fields too, and those mean any value."""
    return {name: request.query_params.get(name, "").strip() or None for name in names}


@router.get("/turns")
async def turns_page(request: Request, acting: AsCaller, age: str = "") -> Response:
    given = filters_of(request, "crew", "status", "session_id", "user_id", "tenant_id", "cursor")
    found = await acting.client.turns(
        given["crew"],
        status=given["status"],
        session_id=given["session_id"],
        since=since(age),
        forks=acting.rights.sees_forks,
        limit=_PAGE,
        cursor=given["cursor"],
        **acting.rights.ids(given["user_id"], given["tenant_id"]),
    )
    return await page(
        request,
        "turns",
        acting,
        turns=[acting.shown(turn) for turn in found.items],
        next_cursor=found.next_cursor,
        crews=(await acting.client.crews()).items,
        statuses=get_args(Status),
        ages=AGES,
    )


@router.get("/turns/{turn_id:path}")
async def turn_page(request: Request, turn_id: str, acting: AsCaller, view: str = "") -> Response:
    """A fork is shown beside its original, unless `view` is "timeline"."""
    turn = await acting.state(turn_id)
    reply = await reply_so_far(acting, turn_id)
    if turn.ended_at:
        reply.end_with(turn.status, turn.output)
    original, comparison = None, None
    if isinstance(turn, Turn):
        original = await LookingBack(acting).original_of(turn)
        if original and turn.messages and view != "timeline":
            comparison = await asyncio.to_thread(compare, original, turn)
    return await page(
        request,
        "turn",
        acting,
        turn=turn,
        original=original,
        comparison=comparison,
        asked=next((message for message in reversed(turn.messages) if message.role == "user"), None),
        view=await drawn(acting, reply),
        entries=timeline(turn, reply.news) if isinstance(turn, Turn) else None,
        temporal_url=acting.turn(turn_id).ui_url if acting.rights.spans_tenants else None,
    )


@router.post("/turns/{turn_id:path}/{action}")
async def steer_turn(
    request: Request, turn_id: str, action: Literal["cancel", "retry"], acting: AsCaller
) -> Response:
    if action == "cancel":
        await acting.turn(turn_id).cancel()
    else:
        await acting.retry(turn_id)
    return then_show(request, url(request, "turns", turn_id))
