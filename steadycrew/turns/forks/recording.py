"""A turn's calls, decisions and waits, as a recording for a fork or a case."""

from __future__ import annotations

from collections import defaultdict

from steadycrew.core.base import attachments_of
from steadycrew.core.wire.data import Event
from steadycrew.core.wire.forks import RecordedCall, RecordedDecision, RecordedWait, Recording
from steadycrew.core.wire.protocol import Decision
from steadycrew.core.wire.records import ToolDetails, ToolRecord
from steadycrew.core.wire.step_ids import StepId
from steadycrew.core.wire.stored import Pending, SlotWrite
from steadycrew.store import Store
from steadycrew.store.turn.head import Head
from steadycrew.store.turn.journal import Contents
from steadycrew.turns.transcript import EDITED, NOT_MADE, UNKNOWN_OUTCOME, in_order

_ASK_USER = "ask_user"
_STILL_WAITING = "The call was made, and its outcome is unknown."


async def read_recording(store: Store, head: Head, contents: Contents, writes: list[SlotWrite]) -> Recording:
    """A fork's recording includes what it left unused, so that a fork of it repeats none of those calls."""
    turn = store.turn(head.ticket.turn_id)
    events = await turn.events.everything()
    asked = [_as_recorded(*pair) for pair in await turn.approvals.decided()]
    calls = [*await _calls(store, head, contents, writes), *_cut_off(head, contents, events)]
    unused = await turn.recording.unused({one.step for one in calls}) if head.ticket.fork else Recording()
    decisions = [*filter(None, asked), *(await turn.recording.asked() if head.ticket.fork else ())]
    return Recording(
        calls=[*calls, *unused.calls],
        decisions=[*sorted(decisions, key=lambda one: one.step.sort_key), *unused.decisions],
        waits=[*await _waits(store, head, events), *unused.waits],
    )


async def _calls(store: Store, head: Head, contents: Contents, writes: list[SlotWrite]) -> list[RecordedCall]:
    journal = contents.records
    records = {step: one for step, one in in_order(journal) if isinstance(one, ToolRecord)}
    texts = await store.turn(head.ticket.turn_id).journal.full_texts([s for s in records if records[s].cut])
    written: defaultdict[StepId | None, list[SlotWrite]] = defaultdict(list)
    by_stamp = {step.stamp: step for step in records}
    for write in writes:
        # The first release noted only the step of a write.
        for writer in write.calls if write.by else [by_stamp.get(write.stamp)]:
            written[writer].append(SlotWrite(slot=write.slot, deleted=write.deleted))
    calls = []
    for step, record in records.items():
        call, message, details = step.own_call, record.message, record.details
        if message is None or (call != step and (call in records or step != call.made)):
            continue
        text = texts.get(step, message.text)
        text = text.partition("\n")[2] if text.startswith(EDITED) else text
        if step == call.made and details.wait:
            if message.tool == _ASK_USER:
                continue
            text, details = _STILL_WAITING, ToolDetails(timed_out=True)
        elif message.is_error and text.startswith(NOT_MADE) and not record.spend.tools:
            continue
        calls.append(
            RecordedCall(
                step=call,
                tool=message.tool or "",
                args=record.args or {},
                text=text,
                attachments=attachments_of(message.content),
                is_error=message.is_error or details.timed_out,
                details=details,
                slots=written[call],
            )
        )
    return calls


def _cut_off(head: Head, contents: Contents, events: list[Event]) -> list[RecordedCall]:
    """Only the event of its start has the arguments of a call that has no record."""
    started = {StepId(event.step or ""): event for event in events if event.type == "tool_call"}
    return [
        RecordedCall(
            step=call,
            tool=event.tool or "",
            args=event.args or {},
            text=UNKNOWN_OUTCOME,
            is_error=True,
            cut_off_key=contents.marks[call].key or head.ticket.idempotency_key(call),
        )
        for call, event in started.items()
        if call in contents.marks and not {call, call.made} & contents.records.keys()
    ]


def _as_recorded(pending: Pending, decision: Decision) -> RecordedDecision | None:
    """The answer to any other kind of approval is part of a call's outcome, or no concern of a fork."""
    approval = pending.approval
    if approval.kind not in ("tool", "interrupt") or (decision.decision == "withdraw" and not decision.value):
        return None
    return RecordedDecision.model_validate(
        {
            **approval.model_dump(include={"kind", "agent", "tool", "args", "payload"}),
            **decision.model_dump(include={"by", "reason", "value"}),
            "step": pending.step,
            # A withdrawn approval has a value if the answer to another one covered it.
            "decision": "approve" if decision.decision == "withdraw" else decision.decision,
            "edit": decision.args,
        }
    )


async def _waits(store: Store, head: Head, events: list[Event]) -> list[RecordedWait]:
    ticket, waits = head.ticket, []
    for event in events:
        if event.type == "wait_ended" and event.wait and (step := StepId(event.step or "")).is_own_wait:
            _, end = await store.turn(ticket.turn_id).waits.find(ticket.wait_id(step))
            if end and end.how != "withdraw":
                waits.append(RecordedWait(step=step, key=event.wait.key, end=end))
    return waits
