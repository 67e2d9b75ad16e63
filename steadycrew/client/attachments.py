"""Storing the files that are sent with a turn, and reading a session's files."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable, Sequence

from steadycrew.client.connections import Connections
from steadycrew.core import limits
from steadycrew.core.attachments.stored import (
    READ_ATTACHMENT,
    Attachable,
    Attachment,
    Upload,
    find,
    uploads_of,
)
from steadycrew.core.base import changed
from steadycrew.core.errors import LimitError, NotFoundError
from steadycrew.core.wire.stored import AttachmentInfo, CrewInfo, Owner, Ticket
from steadycrew.store import Store
from steadycrew.turns import features


async def checked(store: Store, crew: CrewInfo, turn_id: str, given: Iterable[Attachable]) -> list[Upload]:
    """The attachments as this crew is to get them. Nothing is stored yet."""
    plan = await store.crews.plan(crew.name, crew.version)
    has_reader = any(tool.source == READ_ATTACHMENT for node in plan.nodes.values() for tool in node.tools)
    can_read = has_reader and not await store.workers(crew.name).lacking(features.ATTACHMENTS)
    uploads = await asyncio.to_thread(uploads_of, given, crew_can_read=can_read)
    if not all(one.info.inline for one in uploads):
        await features.check_workers_know(store, crew.name, features.ATTACHMENTS, "send the turn again")
    return [
        one._replace(info=changed(one.info, turn_id=turn_id, expires_with_turn=not plan.session.enabled))
        for one in uploads
    ]


async def check_room(store: Store, ticket: Ticket) -> None:
    """Turns that are still under way aren't counted, so a session can go over by those."""
    session = store.session(ticket)
    meta = await session.meta() if ticket.attachments else None
    if meta is None or not meta.has_attachments or meta.user_id != ticket.user_id:
        return
    files = [*await session.attachments.listed(), *ticket.attachments]
    size = sum({one.sha256: one.size for one in files}.values())
    if len(files) > limits.SESSION_ATTACHMENTS or size > limits.SESSION_ATTACHMENTS_BYTES:
        raise LimitError(
            f'Session "{ticket.session_id}" would have {size / limits.MB:.0f} MB in {len(files):,}'
            f" attachments, and the limit is {limits.SESSION_ATTACHMENTS_BYTES // limits.MB} MB in"
            f" {limits.SESSION_ATTACHMENTS:,}. Start a new session."
        )


async def put(store: Store, ticket: Ticket, uploads: Sequence[Upload]) -> list[str]:
    """Store what is missing, if the turn has joined its session. Returns what `discard` would take back."""
    stored, added = store.session(ticket).attachments, []
    if uploads and await stored.begin(ticket.turn_id):
        for info, upload in zip(ticket.attachments, uploads, strict=True):
            added += await stored.put(ticket.turn_id, info, upload.data)
    return added


async def of_session(store: Store, owner: Owner) -> list[AttachmentInfo]:
    """Oldest first, with those of the turns that are under way."""
    session = store.session(owner)
    # The queue is read first. A turn that commits in between is then in both, and not in neither.
    queue, meta = await session.queue(), await session.meta()
    if meta is None or not meta.has_attachments or meta.user_id != owner.user_id:
        return []
    files = await session.attachments.listed()
    # A crew that keeps no sessions has no list. Its files last as long as their turns.
    turn_ids = await session.turns() if meta.last and not meta.length else queue
    unlisted = set(turn_ids) - {one.turn_id for one in files}
    heads = await asyncio.gather(*(store.turn(one).find() for one in unlisted))
    tickets = [head.ticket for head in heads if head and head.ticket.owner == owner]
    return files + [
        info for one in sorted(tickets, key=lambda one: one.created_at) for info in one.attachments
    ]


async def read(connections: Connections, owner: Owner, name: str) -> Attachment:
    store = connections.store
    info = find(await of_session(store, owner), str(name))
    if info is None:
        raise NotFoundError(
            f'Session "{owner.session_id}" has no attachment {name!r:.80}. `attachments` lists those it has.'
        )
    return Attachment(info.name, await store.session(owner).attachments.read(info), info.mime_type)
