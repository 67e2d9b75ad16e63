"""Listing turns, sessions, the inbox and the audit log, a page at a time.

An index says where to look. Each item is then read, and checked against the filter and the viewer, so an
entry that is out of date shows nobody anything. In a filter, a field that is None matches everything.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import TypeVar

import structlog

from steadycrew.client.access import Viewer
from steadycrew.client.connections import Connections
from steadycrew.client.lists import open_turns
from steadycrew.client.lists.session_summaries import summarize
from steadycrew.core.errors import BY_NAME, EncryptionError, ServerError, UsageError
from steadycrew.core.limits import NO_LIMIT
from steadycrew.core.suggestions import nearest
from steadycrew.core.wire.data import Approval, AuditEvent, Page, Turn
from steadycrew.core.wire.listed import SessionSummary
from steadycrew.core.wire.protocol import turn_of
from steadycrew.store.index.entries import Wanted, session_of
from steadycrew.store.index.index import Hit, Search, merged, position_of_cursor
from steadycrew.store.lists.audit import event_id_at, position_of_event
from steadycrew.store.lists.turns import OPEN, sent_between
from steadycrew.store.sealing.replies import passing_over_damage
from steadycrew.store.session.paging import check_limit
from steadycrew.store.turn.head import Head
from steadycrew.turns.reading import read_turn
from steadycrew.turns.versions import newest_plan, with_current_approvers

log = structlog.get_logger("steadycrew")
T = TypeVar("T")

_MAX_CONCURRENT_READS = 50
_MAX_EVENTS_AT_ONCE = 250


@dataclass(frozen=True)
class TurnFilter:
    status: str | None
    error: str | None
    session_id: str | None
    since: datetime | None
    until: datetime | None

    def matches(self, turn: Turn) -> bool:
        """Leaves out the times, for which the index is exact."""
        return (
            self.status in (None, turn.status)
            and self.error in (None, turn.error and turn.error.type)
            and self.session_id in (None, turn.session_id)
        )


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
        return (
            self.turn_id in (None, event.turn_id)
            and self.agent in (None, event.agent)
            and self.tool in (None, event.tool)
            and self.decision in (None, event.decision)
            and self.session_id in (None, event.session_id)
        )

    def is_in_time(self, event: AuditEvent) -> bool:
        # Timestamps are compared, because the bounds may have no time zone.
        at = event.time.timestamp()
        return (not self.since or at >= self.since.timestamp()) and (
            not self.until or at <= self.until.timestamp()
        )


def _owned_by(viewer: Viewer) -> Wanted:
    """The same rule as `Viewer.may_see`."""
    return {} if viewer.is_operator else {"tenant_id": [viewer.tenant_id], **_given(user_id=viewer.user_id)}


def _given(**fields: str | None) -> Wanted:
    return {name: [value] for name, value in fields.items() if value is not None}


def _timestamp(moment: datetime | None) -> float | None:
    return moment.timestamp() if moment else None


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
    store, position = connections.store, position_of_cursor(cursor)
    owners = {**_owned_by(viewer), **_given(session_id=wanted.session_id)}
    span = sent_between(_timestamp(wanted.since), _timestamp(wanted.until)).past(position, newest_first=True)

    async def search(name: str) -> Search:
        index = store.lists(name).turns
        await index.catch_up()
        if wanted.status in OPEN:
            await open_turns.check_open_statuses(connections, index, owners, span)
        elif wanted.error or wanted.status in ("failed", "cancelled"):
            await open_turns.commit_abandoned(connections, index, owners, span)
        return Search(index, {**owners, **_given(status=wanted.status, error=wanted.error)}, span)

    async def read(hit: Hit) -> Turn | None:
        head = await store.turn(hit.id).find()
        if head and viewer.is_hidden_fork(head.ticket):
            return None
        # The turn may have expired, and its id may since have been used in another crew.
        if head and head.ticket.crew == hit.crew and viewer.may_see(head.ticket):
            head = await connections.session_queue.commit_if_abandoned(head)
            turn = await read_turn(store, head, full=False)
            if wanted.matches(turn):
                return turn
        await store.lists(hit.crew).turns.note_changed(hit.id)
        return None

    searches = await asyncio.gather(*map(search, await connections.crew_names(crew)))
    return await _page(searches, position, read, limit, newest_first=True)


async def sessions(
    connections: Connections, crew: str | None, viewer: Viewer, limit: int, cursor: str | None
) -> Page[SessionSummary]:
    check_limit(limit)
    store, position = connections.store, position_of_cursor(cursor)

    async def search(name: str) -> Search:
        lists = store.lists(name)
        await lists.turns.catch_up()
        await lists.sessions.catch_up()
        return Search(lists.sessions, _owned_by(viewer))

    async def read(hit: Hit) -> SessionSummary | None:
        session = session_of(hit.crew, hit.id)
        if viewer.is_hidden_fork(session):
            return None
        meta = await store.session(session).meta()
        if meta and viewer.may_see(owner := session.model_copy(update={"user_id": meta.user_id})):
            return await summarize(store, owner, meta, hit.time)
        await store.lists(hit.crew).sessions.note_changed(hit.id)
        return None

    searches = await asyncio.gather(*map(search, await connections.crew_names(crew)))
    return await _page(searches, position, read, limit, newest_first=True)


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
    store, position = connections.store, position_of_cursor(cursor)
    # Checking a turn takes a request to Temporal, so the approvals of one turn share it.
    heads: dict[str, asyncio.Future[Head | None]] = {}

    async def current_head(turn_id: str) -> Head | None:
        head = await store.turn(turn_id).find()
        return await connections.session_queue.commit_if_abandoned(head) if head else None

    async def read(hit: Hit) -> Approval | None:
        turn_id = turn_of(hit.id)
        if skip(hit.id):
            return None
        pending, decision = await store.turn(turn_id).approvals.find(hit.id)
        if pending is None:
            await store.lists(hit.crew).inbox.note_changed(hit.id)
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
            await store.crews.remove_from_inbox(hit.crew, hit.id)
            return None
        return with_current_approvers(approval, await newest_plan(store, hit.crew))

    async def search(name: str) -> Search:
        index = store.lists(name).inbox
        await index.catch_up()
        fields = _given(
            turn_id=wanted.turn_id, session_id=wanted.session_id, tool=wanted.tool, kind=wanted.kind
        )
        return Search(index, {**_owned_by(viewer), **fields})

    searches = await asyncio.gather(*map(search, await connections.crew_names(crew)))
    return await _page(searches, position, read, limit, newest_first=False)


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
    position = None if cursor is None else position_of_event(cursor)
    name = (await connections.crew(crew)).name
    audit_log, index = connections.store.audit(name), connections.store.lists(name).audit
    await index.catch_up()
    ids = _given(turn_id=wanted.turn_id, session_id=wanted.session_id)
    fields = {
        **_owned_by(viewer),
        **ids,
        **_given(agent=wanted.agent, tool=wanted.tool, decision=wanted.decision),
    }
    searches = index.searches(fields, _timestamp(wanted.since), _timestamp(wanted.until))
    found: list[AuditEvent] = []
    batch_size = min(limit, _MAX_EVENTS_AT_ONCE) + 1
    async for batch in merged(searches, position, batch_size, newest_first=wanted.newest_first):
        event_ids = [event_id_at(hit.position) for hit in batch]
        misfiled = []
        with passing_over_damage():
            events = await audit_log.read(event_ids)
        for event_id, event in zip(event_ids, events, strict=True):
            if not (event and wanted.matches(event) and viewer.may_see(event)):
                misfiled.append(event_id)
            elif wanted.is_in_time(event):
                found.append(event)
        await index.refile(misfiled)
        if len(found) > limit:
            return Page(items=found[:limit], next_cursor=found[limit - 1].id)
    return Page(items=found)


async def _page(
    searches: Sequence[Search],
    position: str | None,
    read: Callable[[Hit], Awaitable[T | None]],
    limit: int,
    *,
    newest_first: bool,
) -> Page[T]:
    """The first `limit` items past `position`. `read` returns None for a hit that is to be left out."""

    async def read_unless_damaged(hit: Hit) -> T | None:
        try:
            return await read(hit)
        except EncryptionError as error:
            log.error("left an item out of a list", item=hit.id, error=error.message)
            return None

    items: list[T] = []
    cursors: list[str] = []
    batch_size = min(limit, _MAX_CONCURRENT_READS) + 1
    async for batch in merged(searches, position, batch_size, newest_first=newest_first):
        for hit, item in zip(batch, await asyncio.gather(*map(read_unless_damaged, batch)), strict=True):
            if item is not None:
                items.append(item)
                cursors.append(hit.cursor)
        if len(items) > limit:
            return Page(items=items[:limit], next_cursor=cursors[limit - 1])
    return Page(items=items, next_cursor=None)
