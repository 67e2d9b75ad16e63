"""Passing a delivery on to the turns that wait for it.

The client does this at once. If it is cut off halfway, or Temporal is down, a worker finishes the job.
"""

from __future__ import annotations

import asyncio
from typing import Any

from steadycrew.core.wire.protocol import Delivered
from steadycrew.store import Store
from steadycrew.store.crew.deliveries import EventKey
from steadycrew.turns.workflows import TurnWorkflows

_AT_ONCE = 20
# How long a delivery is left to its own sender.
_GRACE_SECONDS = 2.0


async def pass_on(
    store: Store, workflows: TurnWorkflows, crew: str, event: EventKey, value: Any
) -> list[str]:
    """Returns the turns that were waiting, whether or not each could be told yet."""
    deliveries, waiting = store.deliveries(crew), list[str]()

    async def tell(turn_id: str) -> bool:
        turn = store.turn(turn_id)
        head = await turn.find()
        # The turn may have expired, and its id may since have been used by another crew or tenant.
        if head and not head.ended and (head.ticket.crew, head.ticket.tenant_id) == (crew, event.tenant_id):
            if any(posted.wait.key == event.key for posted in await turn.waits.all(only_open=True)):
                waiting.append(turn_id)
            if not await workflows.deliver(turn_id, Delivered(key=event.key, value=value)):
                return False
        await deliveries.leave(event, turn_id)
        return True

    waiters = await deliveries.waiters(event)
    for start in range(0, len(waiters), _AT_ONCE):
        if not all(await asyncio.gather(*map(tell, waiters[start : start + _AT_ONCE]))):
            return sorted([*waiting, *waiters[start + _AT_ONCE :]])
    await deliveries.mark_passed_on(event)
    return sorted(waiting)


async def pass_on_overdue(store: Store, workflows: TurnWorkflows, crew: str) -> None:
    deliveries = store.deliveries(crew)
    for event in await deliveries.overdue(_GRACE_SECONDS):
        if kept := await deliveries.find(event):
            await pass_on(store, workflows, crew, event, kept.value)
        else:
            await deliveries.mark_passed_on(event)
