"""Polling Temporal only while the worker has room. The SDK asks for a *slot* before each poll."""

from __future__ import annotations

import asyncio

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
    async def reserve_slot(self, ctx: SlotReserveContext) -> SlotPermit:
        while not (permit := self.try_reserve_slot(ctx)):
            await asyncio.sleep(_ASK_AGAIN_SECONDS)
        return permit

    def mark_slot_used(self, ctx: SlotMarkUsedContext) -> None:
        pass


class _ActivitySlots(_Slots):
    def __init__(self, capacity: Capacity, crew: str) -> None:
        self._capacity = capacity
        self._crew = crew

    def try_reserve_slot(self, ctx: SlotReserveContext) -> SlotPermit | None:
        permit = SlotPermit()
        return permit if self._capacity.take_place(self._crew, permit) else None

    def release_slot(self, ctx: SlotReleaseContext) -> None:
        self._capacity.free_place(self._crew, ctx.permit)


class _WorkflowTaskSlots(_Slots):
    def __init__(self, capacity: Capacity, max_cached_turns: int) -> None:
        self._capacity = capacity
        # Each turn that has a task needs a place in the cache, and each of the two kinds of poll a slot.
        self._most = max(2, min(_MOST_WORKFLOW_TASKS, max_cached_turns or _MOST_WORKFLOW_TASKS))
        self._out: set[SlotPermit] = set()

    def try_reserve_slot(self, ctx: SlotReserveContext) -> SlotPermit | None:
        """A sticky poll is for the turns that this worker has in its cache, and the other for new ones."""
        has_time = self._capacity.lag < _NEW_TURN_LAG_SECONDS
        for_new_turns = _MANY_WORKFLOW_TASKS if has_time else _FEW_WORKFLOW_TASKS
        if len(self._out) >= min(self._most, _MOST_WORKFLOW_TASKS if ctx.is_sticky else for_new_turns):
            return None
        self._out.add(permit := SlotPermit())
        return permit

    def release_slot(self, ctx: SlotReleaseContext) -> None:
        self._out.discard(ctx.permit)


def tuner_for(capacity: Capacity, crew: str, max_cached_turns: int) -> WorkerTuner:
    return WorkerTuner.create_composite(
        workflow_supplier=_WorkflowTaskSlots(capacity, max_cached_turns),
        activity_supplier=_ActivitySlots(capacity, crew),
        local_activity_supplier=FixedSizeSlotSupplier(capacity.max_steps),
        nexus_supplier=FixedSizeSlotSupplier(1),
    )
