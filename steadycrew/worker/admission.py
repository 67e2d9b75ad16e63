"""Polling Temporal only while the worker has room. The SDK asks for a *slot* before each poll."""

from __future__ import annotations

import asyncio
from collections.abc import Callable

from temporalio.worker import (
    CustomSlotSupplier,
    FixedSizeSlotSupplier,
    SlotMarkUsedContext,
    SlotPermit,
    SlotReleaseContext,
    SlotReserveContext,
    WorkerTuner,
)

from steadycrew.activities.capacity import Capacity

_ASK_AGAIN_SECONDS = 0.01
_MOST_WORKFLOW_TASKS = 100
# A workflow task runs its turn's quick steps. Past a few of them, a new turn is taken only while the loop
# has time to spare. That limit is below the one for steps, so that the turns under way are finished first.
_FEW_WORKFLOW_TASKS = 8
_NEW_TURN_LAG_SECONDS = 0.005
# A slow Redis makes the loop look idle, and more turns would only slow it further.
_MANY_WORKFLOW_TASKS = 24


class _Slots(CustomSlotSupplier):
    """`admits` gets the request and the number of slots that are out. The SDK calls from several threads."""

    def __init__(self, admits: Callable[[SlotReserveContext, int], bool]) -> None:
        self._admits = admits
        self._out: set[SlotPermit] = set()

    async def reserve_slot(self, ctx: SlotReserveContext) -> SlotPermit:
        while not (permit := self.try_reserve_slot(ctx)):
            await asyncio.sleep(_ASK_AGAIN_SECONDS)
        return permit

    def try_reserve_slot(self, ctx: SlotReserveContext) -> SlotPermit | None:
        if not self._admits(ctx, len(self._out)):
            return None
        self._out.add(permit := SlotPermit())
        return permit

    def mark_slot_used(self, ctx: SlotMarkUsedContext) -> None:
        pass

    def release_slot(self, ctx: SlotReleaseContext) -> None:
        self._out.discard(ctx.permit)


def tuner_for(capacity: Capacity, crew: str, max_cached_turns: int) -> WorkerTuner:
    # Each turn that has a workflow task needs a place in the cache, and each of two kinds of poll a slot.
    most_tasks = max(2, min(_MOST_WORKFLOW_TASKS, max_cached_turns or _MOST_WORKFLOW_TASKS))

    def admits_workflow_task(request: SlotReserveContext, out: int) -> bool:
        """A sticky poll is for the turns that this worker has in its cache."""
        room = _MANY_WORKFLOW_TASKS if capacity.lag < _NEW_TURN_LAG_SECONDS else _FEW_WORKFLOW_TASKS
        return out < most_tasks and (request.is_sticky or out < room)

    return WorkerTuner.create_composite(
        workflow_supplier=_Slots(admits_workflow_task),
        activity_supplier=_Slots(lambda _, out: out < capacity.max_steps and capacity.has_room(crew)),
        local_activity_supplier=FixedSizeSlotSupplier(capacity.max_steps),
        nexus_supplier=FixedSizeSlotSupplier(1),
    )
