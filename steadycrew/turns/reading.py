"""A turn as the client shows it, read from Redis."""

from __future__ import annotations

import json
from datetime import UTC, datetime

from steadycrew.core.base import Json
from steadycrew.core.wire.data import Turn
from steadycrew.store import Store
from steadycrew.store.turn.head import Head
from steadycrew.turns.commit import FINAL_SLOTS, live_slots, plan_of, slot_values
from steadycrew.turns.transcript import trace, transcript
from steadycrew.turns.versions import newest_plan, with_current_approvers


async def read_turn(store: Store, head: Head, *, full: bool) -> Turn:
    ticket, turn = head.ticket, store.turn(head.ticket.turn_id)
    approvals = [] if head.ended else [pending.approval for pending in await turn.approvals.undecided()]
    if approvals:
        newest = await newest_plan(store, ticket.crew)
        approvals = [with_current_approvers(approval, newest) for approval in approvals]
    output = (await turn.journal.find([head.output])).get(head.output) if head.output else None
    fields: Json = {
        **ticket.model_dump(include={"turn_id", "crew", "session_id", "user_id", "tenant_id"}),
        "crew_version": head.plan,
        "status": "waiting" if approvals else head.status,
        "output": output.text if output else "",
        "data": output.data if output else None,
        "usage": head.spend.usage(),
        "approvals": approvals,
        "error": head.error,
        "started_at": datetime.fromtimestamp(ticket.created_at, UTC),
        "ended_at": head.ended_at and datetime.fromtimestamp(head.ended_at, UTC),
        "latency_ms": head.ended_at and (head.ended_at - ticket.created_at) * 1000,
    }
    return Turn.model_validate(fields | (await _details(store, head) if full else {}))


async def _details(store: Store, head: Head) -> Json:
    turn, plan = store.turn(head.ticket.turn_id), await plan_of(store, head)
    journal, marks = await turn.journal.everything()
    for step, text in (
        await turn.journal.whole([step for step, record in journal.items() if record.cut])
    ).items():
        if message := journal[step].message:
            journal[step] = journal[step].model_copy(
                update={"message": message.model_copy(update={"content": text})}
            )
    final = head.output if head.status == "completed" else None
    entries = transcript(
        journal,
        marks,
        output=final,
        ended=head.ended,
        error=head.error,
        guards_input=bool(plan and plan.guards_input),
    )
    if head.ended or plan is None:
        slots = json.loads((await turn.journal.recall(FINAL_SLOTS))[0] or "{}")
    else:
        slots = slot_values(live_slots(await turn.journal.slots(), plan))
    messages = [message.model_copy(update={"native": None}) for _, message in entries]
    return {"messages": messages, "steps": trace(journal), "slots": slots}
