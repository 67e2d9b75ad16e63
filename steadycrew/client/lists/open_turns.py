"""Correcting the status under which open turns are filed, before a list is filtered by status.

A turn's status can change with no word to the index. Temporal may close its workflow by force, or a worker
of an earlier release may run it. Asking about every open turn would make a page as slow as there are turns
waiting, so only the newest few are checked one by one.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Sequence

from steadycrew.client.connections import Connections
from steadycrew.store.index.entries import Span, Wanted
from steadycrew.store.lists.turns import TurnList
from steadycrew.turns import features

_CHECKED_TURNS = 20
# Temporal's list of workflows lags behind, and its clock may differ from ours.
_OVERLAP_SECONDS = 300


async def check_open_statuses(connections: Connections, index: TurnList, owners: Wanted, span: Span) -> None:
    """Make sure that turns are rightly filed as queued, running or waiting."""
    has_old_workers = await connections.store.workers(index.crew).lacking(features.LISTS)
    async for turn_ids in index.open_turns(owners, span, _CHECKED_TURNS):
        await index.verify(turn_ids)
        if not has_old_workers:
            return


async def commit_abandoned(connections: Connections, index: TurnList, owners: Wanted, span: Span) -> None:
    """Make sure that turns whose workflow is gone are filed as failed or cancelled."""
    newest: list[str] = await anext(index.open_turns(owners, span, _CHECKED_TURNS), [])
    await _commit(connections, newest)
    if len(newest) == _CHECKED_TURNS:
        await _commit_forced_endings(connections, index)
    if newest:
        await index.catch_up()


async def _commit_forced_endings(connections: Connections, index: TurnList) -> None:
    seen_until, now = await index.forced_endings_seen_until(), time.time()
    turn_ids = await connections.workflows.closed_by_force(index.crew, max(0, seen_until - _OVERLAP_SECONDS))
    if turn_ids is None:
        return
    for start in range(0, len(turn_ids), _CHECKED_TURNS):
        await _commit(connections, turn_ids[start : start + _CHECKED_TURNS])
    if now - seen_until > _OVERLAP_SECONDS:  # This spares most pages a write.
        await index.note_forced_endings_seen(now)


async def _commit(connections: Connections, turn_ids: Sequence[str]) -> None:
    async def commit(turn_id: str) -> None:
        if head := await connections.store.turn(turn_id).find():
            await connections.session_queue.commit_if_abandoned(head)

    await asyncio.gather(*map(commit, turn_ids))
