"""Waiting for an outside event or a sleep's end. As with an approval, the step runs again afterwards."""

from __future__ import annotations

import time
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any

from steadycrew.activities.context import StepContext
from steadycrew.activities.postponing import WaitForAny
from steadycrew.activities.waiting.recorded import take_recorded
from steadycrew.authoring.waits import Wait, WaitForUser
from steadycrew.core.base import as_text
from steadycrew.core.display import deliver_command, inline, one_line
from steadycrew.core.errors import StateLostError
from steadycrew.core.wire.data import OpenWait
from steadycrew.core.wire.forks import RecordedWait
from steadycrew.core.wire.protocol import event_id
from steadycrew.core.wire.results import Awaited, DecisionResult
from steadycrew.core.wire.step_ids import StepId
from steadycrew.core.wire.steps import DecisionStep, Step
from steadycrew.core.wire.waits import PostedWait, StoredWait, WaitEnd
from steadycrew.store.crew.deliveries import EventKey
from steadycrew.store.turn.journal import lost
from steadycrew.turns.features import WAITS, check_workers_know


@dataclass(frozen=True)
class WaitResult:
    # What a model is told, and what code gets.
    text: str
    value: Any = None
    is_error: bool = False
    timed_out: bool = False


def stored_wait(context: StepContext[Step], wait: Wait, preface: str = "") -> StoredWait:
    now, seconds = time.time(), wait.timeout_seconds
    return StoredWait(
        key=wait.key,
        note=wait.note,
        began_at=now,
        expires_at=now + (context.plan.policy.approval_timeout_seconds if seconds is None else seconds),
        question=wait.question if isinstance(wait, WaitForUser) else None,
        choices=wait.choices if isinstance(wait, WaitForUser) else [],
        preface=preface,
    )


async def wait_for_event(context: StepContext[Step], call: StepId, wait: StoredWait) -> WaitResult:
    """Return how the wait ended. If it hasn't, post it and raise `WaitForAny`."""
    ticket, waits = context.ticket, context.turn.waits
    shown = OpenWait(key=wait.key, note=wait.note, expires_at=datetime.fromtimestamp(wait.expires_at, UTC))
    name = ticket.wait_id(call)
    posted = PostedWait(id=name, wait=shown, step=call, agent=context.agent)
    was_posted, end = await waits.find(name)
    if end is None and ticket.fork and not was_posted and (known := await _end_in_fork(context, call, wait)):
        end = await waits.end(context.lease, posted, known)
    if end is None and wait.key:
        held = await waits.held(event_id(ticket.turn_id, wait.key)) if was_posted else None
        if delivered := held or await _join(context, wait.key, wait.expires_at):
            end = await waits.end(context.lease, posted, delivered)
    if end:
        if was_posted:
            await context.note_status()
        return _result(wait, end)
    await check_workers_know(context.store, ticket.crew, WAITS, "retry the turn. Its call won't be repeated")
    await waits.post(context.lease, posted)
    await context.note_status()
    raise WaitForAny([_awaited(context, posted)])


async def _end_in_fork(context: StepContext[Step], call: StepId, wait: StoredWait) -> WaitEnd | None:
    """How the original's wait ended. If it had none, only a live fork waits."""
    if found := await take_recorded(context, RecordedWait(step=call, key=wait.key), call):
        return found.end
    if context.ticket.is_live:
        return None
    return (await _delivery(context, wait.key) if wait.key else None) or WaitEnd(how="expire")


async def _join(context: StepContext[Step], key: str, expires_at: float) -> WaitEnd | None:
    """The event's delivery. If there is none yet, a later one will be passed on to this turn."""
    ticket = context.ticket
    # A turn that fails can be retried for as long as it is kept, and wants the value then too.
    until = max(expires_at, time.time()) + context.plan.limits.retention_seconds
    event = EventKey(ticket.tenant_id, key)
    kept = await context.store.deliveries(ticket.crew).join(event, ticket.turn_id, until)
    return WaitEnd(how="deliver", value=kept.value) if kept else None


def _result(wait: StoredWait, end: WaitEnd) -> WaitResult:
    if end.how == "deliver":
        return WaitResult(
            f"The event {wait.key} has come." if end.value is None else as_text(end.value), end.value
        )
    waited = timedelta(seconds=round(wait.expires_at - wait.began_at))
    if wait.key is None:
        return WaitResult(f"The wait of {waited} is over.")
    text = f"The call was made, and its outcome is unknown: {wait.key} was not delivered within {waited}."
    return WaitResult(text, is_error=True, timed_out=True)


def _awaited(context: StepContext[Step], posted: PostedWait) -> Awaited:
    ticket, key = context.ticket, posted.wait.key
    about = f"{inline(context.agent)}: {inline(key or 'sleeps')}\n{one_line(posted.wait.note, 500)}".strip()
    return Awaited(
        id=posted.id,
        kind="event" if key else "sleep",
        expires_at=posted.wait.expires_at.timestamp(),
        event=event_id(ticket.turn_id, key) if key else None,
        about=about,
        how_to_end=deliver_command(ticket.crew, ticket.tenant_id, key) if key else "",
    )


async def end_waits(context: StepContext[DecisionStep]) -> DecisionResult:
    """The part of `record_decision` for whatever is no approval: a delivery, or a wait's expiry."""
    decision, waits = context.step.decision, context.turn.waits
    if decision.decision == "deliver":
        await _give_delivery(context, decision.approval_id)
        await context.note_status()
        return DecisionResult(text="Delivered.", accepted=True)
    posted, _ = await waits.find(decision.approval_id)
    if posted is None and not context.step.unmatched:
        raise lost(context.step.turn, f"the approval or wait {decision.approval_id}")
    if posted is None or decision.decision not in ("expire", "withdraw"):
        return DecisionResult(text="Ignored: there is no such approval.")
    # A delivery whose signal is still on its way is better than "unknown".
    delivered = (
        await _delivery(context, posted.wait.key)
        if posted.wait.key and decision.decision == "expire"
        else None
    )
    end = await waits.end(context.lease, posted, delivered or WaitEnd(how=decision.decision))
    await context.note_status()
    return DecisionResult(text=end.how, accepted=True)


async def _give_delivery(context: StepContext[Step], event: str) -> None:
    turn_id, waits = context.ticket.turn_id, context.turn.waits
    for posted in await waits.all(only_open=True):
        if (key := posted.wait.key) and event_id(turn_id, key) == event:
            if (end := await _delivery(context, key)) is None:
                raise StateLostError(
                    f'Redis has lost the value that was delivered for "{key}". Deliver it again, then retry'
                    " the turn. `steadycrew doctor` checks persistence."
                )
            await waits.end(context.lease, posted, end)
    await waits.drop_held(event)


async def _delivery(context: StepContext[Step], key: str) -> WaitEnd | None:
    ticket = context.ticket
    if held := await context.turn.waits.held(event_id(ticket.turn_id, key)):
        return held
    kept = await context.store.deliveries(ticket.crew).find(EventKey(ticket.tenant_id, key))
    return WaitEnd(how="deliver", value=kept.value) if kept else None
