"""Sessions, their attachments, memories, and deleting them."""

from __future__ import annotations

from urllib.parse import quote

from fastapi import APIRouter, Response

from steadycrew.core.attachments.stored import UNKNOWN_TYPE
from steadycrew.core.wire.data import ENDED, Deletion, Memory, Page, Session
from steadycrew.core.wire.listed import SessionSummary
from steadycrew.core.wire.stored import AttachmentInfo
from steadycrew.server.access.acting import AsCaller, AsOperator
from steadycrew.server.access.visible import VisibleSession, messages_of, visible_turn
from steadycrew.server.api.parameters import Cursor, Limit, TenantId, UserId

router = APIRouter(tags=["sessions"])


@router.get("/crews/{crew}/sessions")
async def sessions(
    crew: str,
    acting: AsCaller,
    user_id: UserId = None,
    tenant_id: TenantId = None,
    limit: Limit = 50,
    cursor: Cursor = None,
) -> Page[SessionSummary]:
    """List sessions, the most recently active first."""
    ids = acting.rights.ids(user_id, tenant_id)
    return await acting.client.sessions(
        crew, forks=acting.rights.sees_forks, limit=limit, cursor=cursor, **ids
    )


@router.get("/crews/{crew}/sessions/{session_id:path}")
async def session(
    crew: str,
    session_id: str,
    acting: AsCaller,
    user_id: UserId = None,
    tenant_id: TenantId = None,
    limit: Limit = 100,
    cursor: Cursor = None,
) -> Session | VisibleSession:
    """Its newest messages, and the turns under way. `next_cursor` leads to older messages."""
    acting.rights.check_session(session_id)
    ids = acting.rights.ids(user_id, tenant_id)
    if acting.rights.is_operator:
        return await acting.client.session(crew, session_id, limit=limit, cursor=cursor, **ids)
    page = await acting.client.conversation(crew, session_id, limit=max(1, limit // 2), cursor=cursor, **ids)
    ended = [turn for turn in page.items if turn.status in ENDED]
    return VisibleSession(
        crew=crew,
        session_id=session_id,
        messages=[message for turn in ended for message in messages_of(turn)],
        next_cursor=page.next_cursor,
        open_turns=[
            visible_turn(await acting.turn(turn.turn_id).state())
            for turn in page.items
            if turn.status not in ENDED
        ],
    )


@router.delete("/crews/{crew}/sessions/{session_id:path}")
async def delete_session(
    crew: str, session_id: str, acting: AsOperator, user_id: UserId = None, tenant_id: TenantId = None
) -> Deletion:
    """Cancel its live turns, and remove its data, its histories and its personal audit fields."""
    return await acting.client.delete_session(crew, session_id, **acting.rights.ids(user_id, tenant_id))


@router.get("/crews/{crew}/attachments")
async def attachments(
    crew: str, session_id: str, acting: AsCaller, user_id: UserId = None, tenant_id: TenantId = None
) -> Page[AttachmentInfo]:
    """The files that were sent to a session, oldest first."""
    acting.rights.check_session(session_id)
    return Page(
        items=await acting.client.attachments(crew, session_id, **acting.rights.ids(user_id, tenant_id))
    )


@router.get(
    "/crews/{crew}/attachments/{name}",
    response_class=Response,
    responses={200: {"content": {UNKNOWN_TYPE: {}}}},
)
async def attachment(
    crew: str,
    name: str,
    session_id: str,
    acting: AsCaller,
    user_id: UserId = None,
    tenant_id: TenantId = None,
) -> Response:
    """Download one of a session's files, by its id, or else the newest with that name."""
    acting.rights.check_session(session_id)
    file = await acting.client.attachment(crew, session_id, name, **acting.rights.ids(user_id, tenant_id))
    # Whatever its own type, a browser must not run it as a page or a script of this origin.
    headers = {
        "Content-Disposition": f"attachment; filename*=UTF-8''{quote(file.name, safe='')}",
        "Content-Security-Policy": "default-src 'none'; frame-ancestors 'none'; sandbox",
    }
    return Response(file.data, media_type=UNKNOWN_TYPE, headers=headers)


@router.get("/crews/{crew}/memories")
async def memories(
    crew: str, user_id: str, acting: AsOperator, tenant_id: TenantId = None, query: str | None = None
) -> Page[Memory]:
    """A user's memories, or those that hold the words of `query`."""
    tenant = acting.rights.tenant(tenant_id)
    return Page(items=await acting.client.memories(crew, user_id, tenant_id=tenant, query=query))


@router.delete("/users/{user_id:path}")
async def delete_user(user_id: str, acting: AsOperator, tenant_id: TenantId = None) -> Deletion:
    """Delete the user's schedules, sessions, long-term slots and memories, in every crew."""
    return await acting.client.delete_user(user_id, tenant_id=acting.rights.tenant(tenant_id))
