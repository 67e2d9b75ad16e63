"""Writing a fork's turn and session, before its workflow starts. Each write is safe to repeat."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from steadycrew.core.wire.forks import Past, Recording
from steadycrew.core.wire.records import GraphRecord, Record
from steadycrew.core.wire.step_ids import StepId
from steadycrew.core.wire.stored import SlotWrite, Ticket
from steadycrew.store import Store
from steadycrew.turns.forks.attachments import Files, copy_files


@dataclass(frozen=True)
class Seed:
    past: Past
    recording: Recording
    # For a fork from a step: the records that come before it, what those wrote to slots, and what is kept
    # beside them.
    copied: dict[StepId, Record] = field(default_factory=dict)
    slot_writes: Sequence[SlotWrite] = ()
    kept: dict[str, str] = field(default_factory=dict)
    original: Ticket | None = None
    files: Files | None = None


async def plant(store: Store, ticket: Ticket, seed: Seed) -> None:
    """The turn must be in its session's queue already."""
    turn, session, past = store.turn(ticket.turn_id), store.session(ticket), seed.past
    if seed.original:
        await store.turn_index(seed.original).add_fork(ticket)
        await session.copy_long_term(seed.original.long_term_owner)
    if seed.files:
        await copy_files(store, ticket, seed.files)
    await session.fill(past.exchanges, [], past.summary)
    for agent, state in past.graphs.items():
        await session.graphs.put(agent, state)

    # A graph's interrupts and its own waits have no record. They are over if the graph is.
    graphs = {step.visit for step, record in seed.copied.items() if isinstance(record, GraphRecord)}

    def is_over(step: StepId) -> bool:
        return step in seed.copied or step.visit in graphs

    recording = seed.recording
    left = Recording(
        calls=[one for one in recording.calls if one.unused or one.step not in seed.copied],
        decisions=[one for one in recording.decisions if one.unused or not is_over(one.step)],
        waits=[one for one in recording.waits if one.unused or not is_over(one.step)],
    )
    await turn.recording.put(left)
    await turn.kept.put(seed.kept)
    for index, decision in enumerate(recording.decisions):
        if not decision.unused and is_over(decision.step):
            await turn.recording.note_asked(f"copied-{index}", decision)

    writes = [*(SlotWrite(slot=slot) for slot in past.slots), *seed.slot_writes]
    await turn.begin_as_fork(seed.copied, past.memories, writes)
