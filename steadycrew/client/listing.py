"""Lists across crews: turns, the inbox and the audit log."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from datetime import datetime
from typing import Any, TypeVar

from steadycrew.client.connections import Connections, check_reader, may_see
from steadycrew.core.errors import BY_NAME, UsageError
from steadycrew.core.suggestions import nearest
from steadycrew.core.wire.data import Approval, AuditEvent, Page, Turn
from steadycrew.core.wire.protocol import turn_of
from steadycrew.store.session.paging import check_limit
from steadycrew.store.turn.head import Head
from steadycrew.turns.reading import read_turn
from steadycrew.turns.versions import newest_plan, with_current_approvers

T = TypeVar("T")

_AT_ONCE = 50
# An approval is listed a moment before its turn has it.
_POSTING_SECONDS = 120


def matches(item: Any, wanted: Mapping[str, Any]) -> bool:
    return all(value is None or getattr(item, name) == value for name, value in wanted.items())


async def _crews(connections: Connections, crew: str | None) -> list[str]:
    return [(await connections.crew(crew)).name] if crew is not None else list(await connections.crews())


async def _page(
    batches: AsyncIterator[list[tuple[str, str, str]]],
    read: Callable[[str, str, str], Awaitable[T | None]],
    limit: int,
) -> Page[T]:
    found: list[tuple[str, T]] = []
    async for batch in batches:
        items = await asyncio.gather(*(read(*entry) for entry in batch))
        found += [(entry[0], item) for entry, item in zip(batch, items, strict=True) if item is not None]
        if len(found) > limit:
            break
    return Page(
        items=[item for _, item in found[:limit]],
        next_cursor=found[limit - 1][0] if len(found) > limit else None,
    )


async def turns(
    connections: Connections,
    crew: str | None,
    reader: tuple[str | None, str | None],
    wanted: Mapping[str, Any],
    times: tuple[datetime | None, datetime | None],
    limit: int,
    cursor: str | None,
) -> Page[Turn]:
    async def read(_: str, crew: str, turn_id: str) -> Turn | None:
        head = await connections.store.turn(turn_id).find()
        if head is None or head.ticket.crew != crew or not may_see(head.ticket, *reader):
            return None
        if not matches(head.ticket, {"session_id": wanted["session_id"]}):
            return None
        turn = await read_turn(
            connections.store, await connections.session_queue.commit_if_abandoned(head), full=False
        )
        right_error = wanted["error"] in (None, turn.error and turn.error.type)
        return turn if right_error and wanted["status"] in (None, turn.status) else None

    check_reader(*reader)
    check_limit(limit)
    if (error := wanted["error"]) is not None and error not in BY_NAME:
        raise UsageError(f'There is no error type "{error:.80}".' + nearest(error, BY_NAME))
    since, until = (moment.timestamp() if moment else None for moment in times)
    batches = connections.store.crews.scan(
        "turns",
        await _crews(connections, crew),
        cursor,
        batch=min(limit, _AT_ONCE),
        since=since or 0,
        until=until,
    )
    return await _page(batches, read, limit)


async def approvals(
    connections: Connections,
    crew: str | None,
    reader: tuple[str | None, str | None],
    wanted: Mapping[str, Any],
    limit: int,
    cursor: str | None,
    skip: Callable[[str], bool] = lambda _: False,
) -> Page[Approval]:
    heads: dict[str, asyncio.Future[Head | None]] = {}

    async def live_head(turn_id: str) -> Head | None:
        head = await connections.store.turn(turn_id).find()
        return head and await connections.session_queue.commit_if_abandoned(head)

    async def read(position: str, crew: str, approval_id: str) -> Approval | None:
        if skip(approval_id) or wanted.get("turn_id") not in (None, turn_of(approval_id)):
            return None
        turn_id = turn_of(approval_id)
        pending, decision = await connections.store.turn(turn_id).approvals.find(approval_id)
        if pending is None:
            if time.time() - float(position.partition(":")[0]) > _POSTING_SECONDS:
                await connections.store.crews.unpost(crew, approval_id)
            return None
        approval = pending.approval
        closed = decision or approval.expires_at.timestamp() <= time.time()
        if closed or not (matches(approval, wanted) and may_see(approval, *reader)):
            return None
        if turn_id not in heads:
            heads[turn_id] = asyncio.ensure_future(live_head(turn_id))
        head = await heads[turn_id]
        if head is None or head.ended:
            await connections.store.crews.unpost(crew, approval_id)
            return None
        return with_current_approvers(approval, await newest_plan(connections.store, crew))

    check_reader(*reader)
    check_limit(limit)
    batches = connections.store.crews.scan(
        "inbox", await _crews(connections, crew), cursor, batch=min(limit, _AT_ONCE)
    )
    return await _page(batches, read, limit)


async def audit(
    connections: Connections,
    crew: str,
    reader: tuple[str | None, str | None],
    wanted: Mapping[str, Any],
    times: tuple[datetime | None, datetime | None],
    limit: int,
    cursor: str | None,
) -> Page[AuditEvent]:
    check_reader(*reader)
    check_limit(limit)
    since, until = (moment.timestamp() if moment else None for moment in times)
    found: list[AuditEvent] = []
    async for event in connections.store.audit((await connections.crew(crew)).name).scan(cursor, since or 0):
        moment = event.time.timestamp()
        if (
            matches(event, wanted)
            and may_see(event, *reader)
            and moment >= (since or 0)
            and (until is None or moment <= until)
        ):
            if len(found) == limit:
                return Page(items=found, next_cursor=found[-1].id)
            found.append(event)
    return Page(items=found)
