"""Passing a delivery on to the turns that wait for it.

The client does this at once. If it is cut off halfway, or Temporal is down, a worker finishes the job.
"""

from __future__ import annotations

import asyncio
from typing import Any, NamedTuple

from steadycrew.core.wire.protocol import Delivered, event_id
from steadycrew.core.wire.waits import WaitEnd
from steadycrew.store import Store
from steadycrew.store.crew.deliveries import EventKey
from steadycrew.turns.workflows import TurnWorkflows

_AT_ONCE = 20
# How long a delivery is left to its own sender.
_GRACE_SECONDS = 2.0


class Reached(NamedTuple):
    # They were waiting, whether or not each could be told yet.
    waiting: list[str]
    too_late_for: list[str]


async def pass_on(store: Store, workflows: TurnWorkflows, crew: str, event: EventKey, value: Any) -> Reached:
    deliveries, reached = store.deliveries(crew), Reached([], [])

    async def tell(turn_id: str) -> bool:
        turn = store.turn(turn_id)
        head = await turn.find()
        # The turn may have expired, and its id may since have been used by another crew or tenant.
        if head and (head.ticket.crew, head.ticket.tenant_id) == (crew, event.tenant_id):
            ends = await turn.waits.on_key(event.key)
            if None in ends and not head.ended:
                reached.waiting.append(turn_id)
                await turn.waits.hold(event_id(turn_id, event.key), WaitEnd(how="deliver", value=value))
            elif head.status == "cancelled" or any(end and end.how != "deliver" for end in ends):
                reached.too_late_for.append(turn_id)
            if not head.ended and not await workflows.deliver(turn_id, Delivered(key=event.key)):
                return False
        await deliveries.leave(event, turn_id)
        return True

    waiters = await deliveries.waiters(event)
    for start in range(0, len(waiters), _AT_ONCE):
        if not all(await asyncio.gather(*map(tell, waiters[start : start + _AT_ONCE]))):
            reached.waiting.extend(waiters[start + _AT_ONCE :])
            return reached
    await deliveries.mark_passed_on(event)
    return reached


async def pass_on_overdue(store: Store, workflows: TurnWorkflows, crew: str) -> None:
    deliveries = store.deliveries(crew)
    for event in await deliveries.overdue(_GRACE_SECONDS):
        if kept := await deliveries.find(event):
            await pass_on(store, workflows, crew, event, kept.value)
        else:
            await deliveries.mark_passed_on(event)
