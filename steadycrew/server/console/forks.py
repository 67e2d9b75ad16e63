"""The page of a model's request, the form that forks a turn, and the download of its case."""

from __future__ import annotations

import asyncio
import re
import secrets
from typing import Annotated

from fastapi import APIRouter, Form, Request, Response

from steadycrew.core.base import digest
from steadycrew.core.wire.views import ModelRequest
from steadycrew.server.access.looking_back import AsLookingBack, LookingBack, NewFork
from steadycrew.server.console.comparison import counterpart, steps_of
from steadycrew.server.console.differences import Row, side_by_side, unmarked
from steadycrew.server.console.pages import page, then_show, url
from steadycrew.server.console.sent import Part, parts_of
from steadycrew.server.errors import MissingWithCause

router = APIRouter()


@router.get("/turns/{turn_id:path}/request")
async def request_page(
    request: Request, turn_id: str, back: AsLookingBack, step: str = "last", compare: bool = False
) -> Response:
    """With `compare`, a fork's request is shown beside that of its original's step."""
    turn = await back.acting.whole_state(turn_id)
    sent, problem = await _request_or_why_not(back, turn_id, step)
    earlier = None
    if sent and compare and turn.forked_from:
        if original := await back.original_of(turn):
            earlier, why = await _request_or_why_not(
                back, original.turn_id, counterpart(original, turn, sent.step)
            )
        else:
            why = "It has expired."
        problem = why and f"The original has no request to compare this one with. {why}"
    response = await page(
        request,
        "request",
        back.acting,
        turn=turn,
        sent=sent,
        earlier=earlier,
        problem=problem,
        number=next((one.index + 1 for one in turn.steps if sent and one.id == sent.step), None),
        sections=await asyncio.to_thread(_sections, earlier, sent) if sent else {},
    )
    response.status_code = 200 if sent else 404
    return response


async def _request_or_why_not(back: LookingBack, turn_id: str, step: str) -> tuple[ModelRequest | None, str]:
    try:
        return await back.request(turn_id, step), ""
    except MissingWithCause as missing:
        return None, missing.message


def _sections(earlier: ModelRequest | None, sent: ModelRequest) -> dict[str, list[Row[Part]]]:
    sections = parts_of(sent)
    if earlier:
        return {name: side_by_side(parts, sections[name]) for name, parts in parts_of(earlier).items()}
    return {
        name: [Row(None, unmarked(one), is_same=False) for one in parts] for name, parts in sections.items()
    }


@router.get("/turns/{turn_id:path}/case")
async def case_file(turn_id: str, back: AsLookingBack) -> Response:
    name = re.sub(r"[^A-Za-z0-9_-]+", "-", turn_id)
    headers = {"Content-Disposition": f'attachment; filename="{name}.yaml"'}
    return Response(await back.case(turn_id), media_type="application/yaml", headers=headers)


@router.get("/turns/{turn_id:path}/fork")
async def fork_form(request: Request, turn_id: str, back: AsLookingBack, at: str = "") -> Response:
    turn = await back.acting.whole_state(turn_id)
    return await page(
        request, "fork", back.acting, turn=turn, steps=steps_of(turn), at=at, key=secrets.token_hex(8)
    )


@router.post("/turns/{turn_id:path}/fork")
async def fork_by_form(
    request: Request,
    turn_id: str,
    back: AsLookingBack,
    key: Annotated[str, Form()],
    at: Annotated[str, Form()] = "",
    model: Annotated[str, Form()] = "",
    message: Annotated[str, Form()] = "",
    live: Annotated[bool, Form()] = False,
) -> Response:
    """The form's `key` makes a second click the same fork, unless a field was changed in between."""
    message = message.replace("\r\n", "\n").strip()
    new = NewFork(at=at or None, model=model.strip() or None, message=message or None, live=live)
    fork_id = await back.fork(turn_id, new, digest(key, new.model_dump()))
    return then_show(request, url(request, "turns", fork_id))
