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
from steadycrew.core.wire.plan import Plan

_ASK_AGAIN_SECONDS = 0.01
# A slot is unused while its poll is open, and while its activity waits in the SDK for the event loop. That
# activity's heartbeat timeout is running already, and its load doesn't show in the lag yet.
_MOST_UNUSED = 6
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
        self._unused: set[SlotPermit] = set()

    def try_reserve_slot(self, ctx: SlotReserveContext) -> SlotPermit | None:
        permit = SlotPermit()
        if len(self._unused) >= _MOST_UNUSED or not self._capacity.take_place(self._crew, permit):
            return None
        self._unused.add(permit)
        return permit

    def mark_slot_used(self, ctx: SlotMarkUsedContext) -> None:
        self._unused.discard(ctx.permit)

    def release_slot(self, ctx: SlotReleaseContext) -> None:
        self._unused.discard(ctx.permit)
        self._capacity.free_place(self._crew, ctx.permit)


class _WorkflowTaskSlots(_Slots):
    """A sticky poll is for the turns that this worker has in its cache, and the other kind for new ones.

    During a backlog the SDK spends sticky slots on new turns too, so both kinds need a limit.
    """

    def __init__(self, capacity: Capacity, max_cached_turns: int, *, has_local_steps: bool) -> None:
        self._capacity = capacity
        # Each turn that has a task needs a place in the cache.
        self._most = min(_MOST_WORKFLOW_TASKS, max_cached_turns)
        # With local steps, a task spends most of its time waiting for a call.
        self._many = _MOST_WORKFLOW_TASKS if has_local_steps else _MANY_WORKFLOW_TASKS
        # Whether each slot that is out is sticky.
        self._out: dict[SlotPermit, bool] = {}

    def try_reserve_slot(self, ctx: SlotReserveContext) -> SlotPermit | None:
        if not self._has_room(ctx.is_sticky):
            return None
        self._out[permit := SlotPermit()] = ctx.is_sticky
        return permit

    def _has_room(self, is_sticky: bool) -> bool:
        """One of each kind is always given, so that neither long turns nor new ones keep the others out."""
        out = list(self._out.values())
        if len(out) >= self._most or out.count(is_sticky) >= self._most - 1:
            return False
        takes_many = is_sticky or self._capacity.lag < _NEW_TURN_LAG_SECONDS
        return is_sticky not in out or len(out) < (self._many if takes_many else _FEW_WORKFLOW_TASKS)

    def release_slot(self, ctx: SlotReleaseContext) -> None:
        self._out.pop(ctx.permit, None)


def tuner_for(capacity: Capacity, plan: Plan, max_cached_turns: int) -> WorkerTuner:
    has_local_steps = plan.outline.local_steps
    return WorkerTuner.create_composite(
        workflow_supplier=_WorkflowTaskSlots(capacity, max_cached_turns, has_local_steps=has_local_steps),
        activity_supplier=_ActivitySlots(capacity, plan.name),
        local_activity_supplier=FixedSizeSlotSupplier(capacity.max_steps),
        nexus_supplier=FixedSizeSlotSupplier(1),
    )
