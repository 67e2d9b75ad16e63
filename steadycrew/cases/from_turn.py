"""The case that a turn makes: what it began with, what its calls got, and what it did."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from steadycrew.cases.attachments import as_entries, why_left_out
from steadycrew.cases.format import Answer, Case, EarlierSummary, EndOfWait, ExpectedApproval, stated
from steadycrew.cases.graph_states import sealed_states
from steadycrew.cases.history import as_earlier_turn, transcript_fields
from steadycrew.cases.results import as_entry, slot_fields
from steadycrew.cases.writing import as_yaml
from steadycrew.core.attachments.stored import without_labels
from steadycrew.core.base import Json, as_text, digest, text_of
from steadycrew.core.display import one_line
from steadycrew.core.errors import TurnConflictError
from steadycrew.core.settings.sections import SessionSettings
from steadycrew.core.wire.data import Event, Message, Turn
from steadycrew.core.wire.forks import Recorded, RecordedDecision, Recording
from steadycrew.core.wire.records import CheckedInputRecord, InputRecord, ToolRecord
from steadycrew.core.wire.step_ids import INPUT, SUMMARY, StepId
from steadycrew.store import Store
from steadycrew.store.turn.head import Head
from steadycrew.turns.commit import plan_of
from steadycrew.turns.forks.attachments import files_of
from steadycrew.turns.forks.past import read_past, slot_history
from steadycrew.turns.forks.recording import read_recording
from steadycrew.turns.reading import read_turn
from steadycrew.turns.transcript import Records

_NAME_CHARS = 40
_NOTES = {
    "completed": "A real model words its reply anew each time. For one, write `text: {contains: [...]}`.",
    "failed": "The turn failed, and the case expects that. Replace `error` with what should happen.",
    "cancelled": "The turn was cancelled, so the case lacks whatever came next. Add that, and a `text`.",
}
_DATA_NOTE = "A real model's data may vary. For one, keep the keys that matter under `data_contains`."


async def record_case(store: Store, head: Head, name: str | None) -> str:
    """The case as YAML: a list of one, which can be appended to a file of cases."""
    ticket = head.ticket
    if not head.ended:
        raise _refusal(head, "it hasn't ended, so there is nothing to expect. Wait for it, or cancel it.")
    writes = await slot_history(store, head)
    past, plan = await read_past(store, head, writes), await plan_of(store, head)
    contents = await store.turn(ticket.turn_id).journal.everything()
    first = _first_record(head, contents.records, guards_input=bool(plan and plan.guards_input))
    turn = await read_turn(store, head, full=True)
    recording = used(await read_recording(store, head, contents, writes))
    events = await store.turn(ticket.turn_id).events.everything()
    recording = _outside_tools(recording, contents.records)
    decided = [one for one in recording.decisions if one.decision]
    history = [as_earlier_turn(one) for one in past.exchanges]
    said = text_of(without_labels(first.message.content, ticket.attachments)) if first.message else ""
    message, attached, left_out = first.message.content if first.message else "", {}, None
    if files := await files_of(store, head):
        owners = [plan.guardrails, *(node.guardrails for node in plan.nodes.values())] if plan else []
        left_out = why_left_out(files, is_guarded=any(one.input for one in owners))
    if files and not left_out:
        message = without_labels(message, files.own)
        attached["earlier_attachments"] = await as_entries(files, files.earlier)
        attached["attachments"] = await as_entries(files, files.own)
    case = stated(
        Case,
        name=name or f"{one_line(said, _NAME_CHARS)} ({ticket.turn_id})".lstrip(),
        user=ticket.user_id,
        tenant=ticket.tenant_id,
        context=ticket.context,
        memories=past.memories,
        slots=[slot_fields(one) for one in sorted(past.slots, key=lambda slot: slot.updated_at)],
        summary=past.summary and stated(EarlierSummary, **past.summary.model_dump()),
        history=history,
        graph_states=sealed_states(
            past, history, agents_of(turn), plan.session if plan else SessionSettings()
        ),
        transcript=transcript_fields([Message.model_validate(one) for one in first.details.transcript]),
        message=message,
        **attached,
        input=first.data,
        tools=_told_apart(recording.calls, [*map(as_entry, recording.calls)]),
        decisions=_told_apart(decided, [*map(_answer, decided)]),
        waits=[
            stated(EndOfWait, key=one.key, value=one.end.value, expired=one.end.how != "deliver")
            for one in recording.waits
        ],
        expect=_expectations(turn, recording, events),
    )
    note = _DATA_NOTE if "data" in case["expect"] else _NOTES[turn.status]
    return as_yaml(case, f"{left_out}\n{note}" if left_out else note)


def used(recording: Recording) -> Recording:
    """Without what a fork was given and never used."""
    return Recording(**{name: [one for one in entries if not one.unused] for name, entries in recording})


def agents_of(turn: Turn) -> list[str]:
    return list(dict.fromkeys(step.agent for step in turn.steps if step.agent and step.id != SUMMARY))


def _refusal(head: Head, why: str) -> TurnConflictError:
    return TurnConflictError(f'Turn "{head.ticket.turn_id}" can\'t be recorded: {why}')


def _first_record(head: Head, journal: Records, *, guards_input: bool) -> InputRecord:
    """What a guardrail took out of a message, or refused, must not reach a file that gets committed."""
    if not guards_input:
        return journal[INPUT].of_type(InputRecord)
    for record in journal.values():
        if isinstance(record, CheckedInputRecord):
            return record
    raise _refusal(
        head,
        "its message never passed the input guardrails, so it isn't shown. Write the case yourself, with"
        " `expect: {error: GuardrailError}`.",
    )


def _outside_tools(recording: Recording, journal: Records) -> Recording:
    """A tool doesn't run in a case, so neither do the calls that it made itself."""

    def is_inside(step: StepId) -> bool:
        record = journal.get(step)
        is_nested = step.is_from_code and isinstance(journal.get(step.visit), ToolRecord)
        return is_nested or (isinstance(record, ToolRecord) and record.in_tool)

    return Recording(**{name: [one for one in all_ if not is_inside(one.step)] for name, all_ in recording})


def _told_apart(recorded: Sequence[Recorded], entries: list[Json]) -> list[Json]:
    """Equal calls that ran side by side may come in another order next time, so they name their steps.

    The id of a call from code is new on each run, and only says which run of an agent made it.
    """
    keys = [digest(one.subject, one.about) for one in recorded]
    outcomes: defaultdict[str, set[str]] = defaultdict(set)
    places: defaultdict[str, set[str]] = defaultdict(set)
    for one, key, entry in zip(recorded, keys, entries, strict=True):
        outcomes[key].add(digest(entry))
        places[key].add(one.step.visit if one.step.is_from_code else one.step)
    return [
        {**entry, "step": str(one.step)} if len(outcomes[key]) > 1 and len(places[key]) > 1 else entry
        for one, key, entry in zip(recorded, keys, entries, strict=True)
    ]


def _answer(decision: RecordedDecision) -> Json:
    fields = decision.model_dump(exclude={"step", "kind", "payload" if decision.tool else "args"})
    return stated(Answer, **fields, kind=decision.kind if decision.tool and decision.kind != "tool" else None)


def _expectations(turn: Turn, recording: Recording, events: list[Event]) -> Json:
    from_tools = _interrupts_from_tools(events)
    undecided = _undecided(events, recording) if turn.status == "cancelled" else []
    withheld = [(one.name, one.args) for one in turn.withheld]
    withheld += [(one.tool, one.args or {}) for one in undecided if one.tool and one.kind == "tool"]
    approvals = [
        stated(
            ExpectedApproval, tool=one.tool, args=one.args or {}, payload=None if one.tool else one.payload
        )
        for one in [*recording.decisions, *undecided]
        if one.was_asked and not (one.kind == "interrupt" and digest(one.tool, one.payload) in from_tools)
    ]
    expect: Json = {}
    if turn.status == "cancelled":
        expect["status"] = "completed"
    elif turn.error:
        expect["error"] = turn.error.type
    if turn.status == "completed" and agents_of(turn):
        expect["agents"] = agents_of(turn)
    lists = {
        "calls": [{"tool": one.tool, **({"args": one.args} if one.args else {})} for one in recording.calls],
        "withheld": [{"tool": tool, "args": args} for tool, args in withheld],
        "approvals": approvals,
    }
    expect |= {key: items for key, items in lists.items() if items}
    if turn.status == "completed":
        if turn.data is None or turn.output != as_text(turn.data):
            expect["text"] = turn.output
        if turn.data is not None:
            expect["data"] = turn.data
    return expect


def _undecided(events: list[Event], recording: Recording) -> list[RecordedDecision]:
    """The approvals that were still open when the turn was cancelled."""
    asked = {one.approval.id: one.approval for one in events if one.type == "approval" and one.approval}
    left = [
        RecordedDecision(**approval.model_dump(include={"kind", "tool", "args", "payload"}))
        for approval in asked.values()
        if approval.kind in ("tool", "interrupt")
    ]
    for decided in recording.decisions:
        if same := [one for one in left if (one.subject, one.about) == (decided.subject, decided.about)]:
            left.remove(same[0])
    return left


def _interrupts_from_tools(events: list[Event]) -> set[str]:
    """Those that came while a call of their agent was under way. A case that runs no tool won't see them."""
    under_way: dict[str | None, str | None] = {}
    found = set()
    for event in events:
        if event.type == "tool_call":
            under_way[event.step] = event.agent
        elif event.type == "tool_result":
            under_way.pop(event.step, None)
        elif event.type == "approval" and event.approval and event.approval.agent in under_way.values():
            found.add(digest(event.approval.tool, event.approval.payload))
    return found
