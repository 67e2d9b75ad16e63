"""The chat: the caller's own sessions, with replies that stream."""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
import json
import secrets
from collections.abc import AsyncGenerator
from dataclasses import dataclass
from typing import Annotated, Any

from fastapi import APIRouter, File, Form, Request, Response, UploadFile

from steadycrew.core.attachments.stored import Attachment
from steadycrew.core.base import digest
from steadycrew.core.errors import DecisionError, UsageError
from steadycrew.core.wire.data import ENDED
from steadycrew.core.wire.stored import AttachmentInfo
from steadycrew.core.wire.views import ChatTurn
from steadycrew.server.access.acting import Acting, AsCaller
from steadycrew.server.access.following import Asking, Reply, follow, reply_so_far
from steadycrew.server.access.sending import NewTurn
from steadycrew.server.console.inbox import Card
from steadycrew.server.console.pages import page, render, then_show, url
from steadycrew.server.errors import not_found
from steadycrew.server.streams import event_stream

router = APIRouter()

_SESSIONS = 30
# A streaming reply is rendered at most this often, and a long one less often still.
_REDRAW_SECONDS = 0.05
_CHARS_A_SECOND = 100_000


@dataclass(frozen=True)
class Drawn:
    """What the template of a reply needs. `cards` has those of its approvals that the caller may decide."""

    reply: Reply
    cards: dict[str, Card]


async def drawn(acting: Acting, reply: Reply) -> Drawn:
    asked = [part.approval.id for part in reply.parts.values() if isinstance(part, Asking)]
    states = await asyncio.gather(*map(acting.approval_if_theirs, asked))
    return Drawn(reply, {state.approval.id: Card(state, acting.rights) for state in states if state})


@router.get("/chat")
async def new_chat(request: Request, acting: AsCaller, crew: str = "") -> Response:
    return await _chat_page(request, acting, crew, f"chat-{secrets.token_hex(8)}", turns=[], earlier=None)


@router.get("/chat/{crew}/{session_id:path}")
async def chat(request: Request, crew: str, session_id: str, acting: AsCaller, cursor: str = "") -> Response:
    acting.rights.check_session(session_id)
    found = await acting.client.conversation(crew, session_id, cursor=cursor or None, **acting.rights.own_ids)
    replies = await asyncio.gather(*(_reply_of(acting, turn) for turn in found.items))
    turns = list(zip(found.items, replies, strict=True))

    def address_of(file: AttachmentInfo) -> str:
        parts = ("v1", "crews", crew, "attachments", file.id)
        return url(request, *parts, session_id=session_id, user_id=acting.caller.id)

    values = {"turns": turns, "earlier": found.next_cursor, "address_of": address_of}
    return await _chat_page(request, acting, crew, session_id, **values)


async def _reply_of(acting: Acting, turn: ChatTurn) -> Drawn:
    reply = await reply_so_far(acting, turn.turn_id)
    if turn.status in ENDED:
        reply.end_with(turn.status, turn.reply)
    return await drawn(acting, reply)


async def _chat_page(request: Request, acting: Acting, name: str, session_id: str, **values: Any) -> Response:
    crews = (await acting.client.crews()).items
    older = request.query_params.get("older") or None
    sessions = await acting.client.sessions(
        forks=False, limit=_SESSIONS, cursor=older, **acting.rights.own_ids
    )
    latest = [session.crew for session in sessions.items[:1]]
    # With none named: one that has a worker, and for choice the one that they last spoke to.
    ranked = sorted(crews, key=lambda crew: (not crew.workers, crew.name not in latest))
    crew = next((one for one in ranked if name in ("", one.name)), None)
    if name and crew is None:
        raise not_found()
    values |= {"session_id": session_id, "key": secrets.token_hex(8)}
    return await page(request, "chat", acting, crew=crew, crews=crews, sessions=sessions, **values)


@router.post("/chat/{crew}")
async def say(
    request: Request,
    crew: str,
    acting: AsCaller,
    session_id: Annotated[str, Form()],
    key: Annotated[str, Form()],
    message: Annotated[str, Form()] = "",
    question: Annotated[list[str] | None, Form()] = None,
    files: Annotated[list[UploadFile] | None, File()] = None,
) -> Response:
    """The page adds the id of each `question` that it shows. The message is then the first one's answer."""
    message = message.replace("\r\n", "\n").strip()
    attached = [
        Attachment(file.filename, await file.read(), inline=None) for file in files or () if file.filename
    ]
    if question and attached:
        raise UsageError("An answer is text alone. Send the file once the question is answered.")
    if question:
        if not await acting.answer(question[0], message):
            raise DecisionError(
                "That question was settled meanwhile. Send this again if it is a new message."
            )
    else:
        key = await asyncio.to_thread(_key_of, key, message, attached)
        await acting.send(crew, NewTurn(message=message, session_id=session_id), key, attached)
    return then_show(request, url(request, "chat", crew, session_id))


def _key_of(form_key: str, message: str, files: list[Attachment]) -> str:
    """The same form may be sent again with other content, which is then another turn."""
    return digest(form_key, message, *((one.name, hashlib.sha256(one.data).hexdigest()) for one in files))


@router.get("/replies/{turn_id:path}")
async def reply_stream(request: Request, turn_id: str, acting: AsCaller) -> Response:
    """Each event is the whole reply so far, so a stream that connects again has nothing to catch up on."""
    await acting.state(turn_id)

    async def drawings() -> AsyncGenerator[str | None]:
        shown, view = None, None
        async with contextlib.aclosing(follow(acting, turn_id)) as replies:
            async for reply in replies:
                if view is None or reply.status or any(event.approval for event in reply.news):
                    view = await drawn(acting, reply)
                elif not reply.news:
                    yield None
                    continue
                html = render(request, "reply", acting, view=view)
                if html != shown:
                    shown = html
                    yield json.dumps({"html": html, "ended": bool(reply.status)})
                    await asyncio.sleep(max(_REDRAW_SECONDS, len(html) / _CHARS_A_SECOND))

    return event_stream(drawings())
