"""A turn as the client shows it, read from Redis."""

from __future__ import annotations

from datetime import UTC, datetime

from steadycrew.core.base import Json, attachments_of, with_attachments
from steadycrew.core.eviction import live_slots
from steadycrew.core.wire.data import Approval, OpenWait, Turn
from steadycrew.core.wire.records import Record
from steadycrew.store import Store
from steadycrew.store.turn.head import Head
from steadycrew.store.turn.journal import Contents
from steadycrew.turns.commit import plan_of, slot_values
from steadycrew.turns.transcript import trace, transcript
from steadycrew.turns.versions import newest_plan, with_current_approvers


async def read_turn(store: Store, head: Head, *, full: bool, contents: Contents | None = None) -> Turn:
    """Without `full`, the turn's messages, steps and slots are left out, and its journal isn't read.

    `contents` is the journal, if the caller has read that already.
    """
    journal = store.turn(head.ticket.turn_id).journal
    approvals, waits = await _open_approvals(store, head), await open_waits(store, head)
    if not (full or contents):
        output = (await journal.find([head.output])).get(head.output) if head.output else None
        return _summary(head, approvals, waits, output)
    contents = contents or await journal.everything()
    summary = _summary(head, approvals, waits, contents.records.get(head.output) if head.output else None)
    return summary.model_copy(update=await _details(store, head, contents)) if full else summary


async def _open_approvals(store: Store, head: Head) -> list[Approval]:
    undecided = [] if head.ended else await store.turn(head.ticket.turn_id).approvals.undecided()
    newest = await newest_plan(store, head.ticket.crew) if undecided else None
    return [with_current_approvers(pending.approval, newest) for pending in undecided]


async def open_waits(store: Store, head: Head) -> list[OpenWait]:
    posted = [] if head.ended else await store.turn(head.ticket.turn_id).waits.all(only_open=True)
    return [one.wait for one in posted]


def _summary(head: Head, approvals: list[Approval], waits: list[OpenWait], output: Record | None) -> Turn:
    ticket = head.ticket
    return Turn(
        **ticket.model_dump(include={"turn_id", "crew", "session_id", "user_id", "tenant_id"}),
        crew_version=head.plan,
        status="waiting" if approvals or waits else head.status,
        output=output.text if output else "",
        data=output.data if output else None,
        usage=head.spend.usage(),
        approvals=approvals,
        waits=waits,
        error=head.error,
        started_at=datetime.fromtimestamp(ticket.created_at, UTC),
        ended_at=datetime.fromtimestamp(head.ended_at, UTC) if head.ended_at else None,
        latency_ms=(head.ended_at - ticket.created_at) * 1000 if head.ended_at else None,
        forked_from=ticket.fork.of if ticket.fork else None,
        forked_at=ticket.fork.at if ticket.fork else None,
        forked_live=bool(ticket.fork and ticket.fork.live),
    )


async def _details(store: Store, head: Head, contents: Contents) -> Json:
    journal, plan = store.turn(head.ticket.turn_id).journal, await plan_of(store, head)
    records = dict(contents.records)
    full_texts = await journal.full_texts([step for step, record in records.items() if record.cut])
    for step, text in full_texts.items():
        if message := records[step].message:
            uncut = message.model_copy(
                update={"content": with_attachments(text, attachments_of(message.content))}
            )
            records[step] = records[step].model_copy(update={"message": uncut})
    lines = transcript(
        records,
        contents.marks,
        output=head.output if head.status == "completed" else None,
        ended=head.ended,
        error=head.error,
        guards_input=bool(plan and plan.guards_input),
    )
    if head.ended or plan is None:
        slots = contents.final_slots
    else:
        slots = slot_values(live_slots(await journal.slots(), plan))
    messages = [message.model_copy(update={"native": None}) for _, message in lines]
    steps = trace(records)
    withheld = [call for step in steps if step.origin == "withheld" for call in step.tool_calls]
    return {"messages": messages, "steps": steps, "slots": slots, "withheld": withheld}
