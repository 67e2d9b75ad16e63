"""Listing turns, the inbox and the audit log, a page at a time.

Redis keeps these lists only by crew and by time. Every other filter is applied here, as entries are read.
In a filter, a field that is None matches everything.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from datetime import datetime
from typing import TypeVar

from steadycrew.client.access import Viewer
from steadycrew.client.connections import Connections
from steadycrew.client.lists.session_summaries import summarize
from steadycrew.core.errors import BY_NAME, ServerError, UsageError
from steadycrew.core.limits import NO_LIMIT
from steadycrew.core.suggestions import nearest
from steadycrew.core.wire.data import Approval, AuditEvent, Page, Turn
from steadycrew.core.wire.listed import SessionSummary
from steadycrew.core.wire.protocol import turn_of
from steadycrew.store.crew.scanning import IndexEntry, scan_index
from steadycrew.store.session.paging import check_limit
from steadycrew.store.turn.head import Head
from steadycrew.turns.reading import read_turn
from steadycrew.turns.versions import newest_plan, with_current_approvers

T = TypeVar("T")

_MAX_CONCURRENT_READS = 50
# An approval is put in the inbox a moment before it is stored with its turn. So an entry whose approval is
# missing counts as a leftover, and is removed, only once it is this old.
_LEFTOVER_SECONDS = 120


@dataclass(frozen=True)
class TurnFilter:
    status: str | None
    error: str | None
    session_id: str | None
    since: datetime | None
    until: datetime | None


@dataclass(frozen=True)
class ApprovalFilter:
    turn_id: str | None = None
    session_id: str | None = None
    tool: str | None = None
    kind: str | None = None
    role: str | None = None
    where: Callable[[Approval], bool] | None = None

    def matches(self, approval: Approval) -> bool:
        return (
            self.turn_id in (None, approval.turn_id)
            and self.session_id in (None, approval.session_id)
            and self.tool in (None, approval.tool)
            and self.kind in (None, approval.kind)
            and (self.role is None or any(need.role == self.role for need in approval.needs))
            and (self.where is None or self.where(approval))
        )


@dataclass(frozen=True)
class AuditFilter:
    turn_id: str | None
    agent: str | None
    tool: str | None
    decision: str | None
    session_id: str | None
    since: datetime | None
    until: datetime | None
    newest_first: bool

    def matches(self, event: AuditEvent) -> bool:
        # Timestamps are compared, because the bounds may have no time zone.
        return (
            self.turn_id in (None, event.turn_id)
            and self.agent in (None, event.agent)
            and self.tool in (None, event.tool)
            and self.decision in (None, event.decision)
            and self.session_id in (None, event.session_id)
            and (self.since is None or event.time.timestamp() >= self.since.timestamp())
            and (self.until is None or event.time.timestamp() <= self.until.timestamp())
        )


async def turns(
    connections: Connections,
    crew: str | None,
    viewer: Viewer,
    wanted: TurnFilter,
    limit: int,
    cursor: str | None,
) -> Page[Turn]:
    check_limit(limit)
    if wanted.error is not None and wanted.error not in BY_NAME:
        raise UsageError(f'There is no error type "{wanted.error:.80}".' + nearest(wanted.error, BY_NAME))

    async def read(entry: IndexEntry) -> Turn | None:
        head = await connections.store.turn(entry.id).find()
        # The turn may have expired, and its id may since have been used in another crew.
        if head is None or head.ticket.crew != entry.crew:
            return None
        if not viewer.may_see(head.ticket) or wanted.session_id not in (None, head.ticket.session_id):
            return None
        head = await connections.session_queue.commit_if_abandoned(head)
        turn = await read_turn(connections.store, head, full=False)
        error = turn.error.type if turn.error else None
        return turn if wanted.error in (None, error) and wanted.status in (None, turn.status) else None

    batches = scan_index(
        connections.store.connection,
        "turns",
        await connections.crew_names(crew),
        cursor,
        batch_size=min(limit, _MAX_CONCURRENT_READS),
        since=wanted.since.timestamp() if wanted.since else 0,
        until=wanted.until.timestamp() if wanted.until else None,
    )
    return await _page(batches, read, limit)


async def sessions(
    connections: Connections, crew: str | None, viewer: Viewer, limit: int, cursor: str | None
) -> Page[SessionSummary]:
    check_limit(limit)
    store = connections.store

    async def read(entry: IndexEntry) -> SessionSummary | None:
        head = await store.turn(entry.id).find()
        if head is None or head.ticket.crew != entry.crew or not viewer.may_see(head.ticket):
            return None
        session = store.session(head.ticket)
        meta, queue = await session.meta(), await session.queue()
        if meta is None or entry.id != (queue[-1] if queue else meta.last):
            return None
        return await summarize(store, head.ticket.owner, meta, entry.time)

    crews = await connections.crew_names(crew)
    batches = scan_index(store.connection, "turns", crews, cursor, batch_size=_MAX_CONCURRENT_READS)
    return await _page(batches, read, limit)


async def approvals(
    connections: Connections,
    crew: str | None,
    viewer: Viewer,
    wanted: ApprovalFilter,
    limit: int,
    cursor: str | None,
    skip: Callable[[str], bool] = lambda _: False,
) -> Page[Approval]:
    """The approvals that are still open. On the way, this clears the inbox of those whose turn is over.

    `skip` is called with each id in the inbox, and returns true for an approval that needn't be read.
    """
    check_limit(limit)
    store = connections.store
    # Checking a turn takes a request to Temporal, so the approvals of one turn share it.
    heads: dict[str, asyncio.Future[Head | None]] = {}

    async def current_head(turn_id: str) -> Head | None:
        head = await store.turn(turn_id).find()
        return await connections.session_queue.commit_if_abandoned(head) if head else None

    async def read(entry: IndexEntry) -> Approval | None:
        turn_id = turn_of(entry.id)
        if skip(entry.id) or wanted.turn_id not in (None, turn_id):
            return None
        pending, decision = await store.turn(turn_id).approvals.find(entry.id)
        if pending is None:
            if time.time() - entry.time > _LEFTOVER_SECONDS:
                await store.crews.remove_from_inbox(entry.crew, entry.id)
            return None
        approval = pending.approval
        if decision or approval.expires_at.timestamp() <= time.time():
            return None
        if not (wanted.matches(approval) and viewer.may_see(approval)):
            return None
        if turn_id not in heads:
            heads[turn_id] = asyncio.ensure_future(current_head(turn_id))
        head = await heads[turn_id]
        if head is None or head.ended:
            await store.crews.remove_from_inbox(entry.crew, entry.id)
            return None
        return with_current_approvers(approval, await newest_plan(store, entry.crew))

    crews = await connections.crew_names(crew)
    batch_size = min(limit, _MAX_CONCURRENT_READS)
    batches = scan_index(store.connection, "inbox", crews, cursor, batch_size=batch_size)
    return await _page(batches, read, limit)


async def watch_approvals(
    connections: Connections, crew: str | None, viewer: Viewer, poll_seconds: float
) -> AsyncIterator[Approval]:
    yielded: set[str] = set()
    in_inbox: set[str] = set()

    def was_yielded(approval_id: str) -> bool:
        in_inbox.add(approval_id)
        return approval_id in yielded

    while True:
        in_inbox.clear()
        try:
            page = await approvals(connections, crew, viewer, ApprovalFilter(), NO_LIMIT, None, was_yielded)
        except ServerError:  # The request has waited for the server already, so no pause is needed.
            continue
        # Forget those that have left the inbox, so that the set doesn't grow for ever.
        yielded.intersection_update(in_inbox)
        for approval in page.items:
            yielded.add(approval.id)
            yield approval
        await asyncio.sleep(poll_seconds)


async def audit(
    connections: Connections, crew: str, viewer: Viewer, wanted: AuditFilter, limit: int, cursor: str | None
) -> Page[AuditEvent]:
    check_limit(limit)
    log = connections.store.audit((await connections.crew(crew)).name)
    found: list[AuditEvent] = []
    since = wanted.since.timestamp() if wanted.since else 0
    async for event in log.scan(cursor, since, newest_first=wanted.newest_first):
        if wanted.matches(event) and viewer.may_see(event):
            if len(found) == limit:
                return Page(items=found, next_cursor=found[-1].id)
            found.append(event)
    return Page(items=found)


async def _page(
    batches: AsyncIterator[list[IndexEntry]],
    read: Callable[[IndexEntry], Awaitable[T | None]],
    limit: int,
) -> Page[T]:
    """The first `limit` items. `read` returns None for an entry that is to be left out."""
    items: list[T] = []
    cursors: list[str] = []
    async for batch in batches:
        for entry, item in zip(batch, await asyncio.gather(*map(read, batch)), strict=True):
            if item is not None:
                items.append(item)
                cursors.append(entry.cursor)
        if len(items) > limit:
            return Page(items=items[:limit], next_cursor=cursors[limit - 1])
    return Page(items=items, next_cursor=None)
