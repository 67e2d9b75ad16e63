"""What a turn began with: its session's earlier turns, summary and slots, and the state of its graphs."""

from __future__ import annotations

from steadycrew.core.errors import TurnConflictError
from steadycrew.core.wire.forks import Past
from steadycrew.core.wire.records import GraphRecord
from steadycrew.core.wire.step_ids import NO_STEP, StepId
from steadycrew.core.wire.stored import SlotWrite, Summary
from steadycrew.store import Store
from steadycrew.store.turn.head import Head
from steadycrew.turns.forks.graphs import states_at

_EXPIRED = "its session has expired, with the earlier turns. Send its message anew."


def cannot_rerun(head: Head, why: str) -> TurnConflictError:
    return TurnConflictError(f'Turn "{head.ticket.turn_id}" can\'t be run again: {why}')


def _not_kept(head: Head, what: str) -> TurnConflictError:
    return cannot_rerun(
        head, f"it ran on an earlier steadycrew, which didn't keep {what}. Send its message anew."
    )


async def slot_history(store: Store, head: Head) -> list[SlotWrite]:
    """Each value that a slot had in the turn, oldest first. Those that it inherited have no stamp."""
    turn = store.turn(head.ticket.turn_id)
    writes = [*await turn.kept.replaced_slots(), *await turn.journal.slots()]
    return sorted(writes, key=lambda write: (write.stamp, write.slot.updated_at))


async def read_past(store: Store, head: Head, writes: list[SlotWrite], cut: StepId = NO_STEP) -> Past:
    """`writes` is the turn's `slot_history`. With a `cut`, the graphs are as they stood at that step."""
    ticket, pin = head.ticket, head.pin
    if pin is None:
        why = "it ended before it began. Send its message anew." if head.ended else "wait until it has begun."
        raise cannot_rerun(head, why)
    session = store.session(ticket)
    meta = await session.meta()
    exchanges = await session.exchanges(0, meta.length) if meta else []
    ours = exchanges[pin.position : pin.position + 1]
    is_there = len(exchanges) >= pin.position and all(one.turn_id == ticket.turn_id for one in ours)
    if pin.position and not (is_there and (ours or not head.ended)):
        raise cannot_rerun(head, _EXPIRED)

    # During an upgrade, a worker of the first release may run steps of a turn that a later one opened.
    if pin.keeps_past and all(write.by for write in writes if write.stamp):
        summary = await store.turn(ticket.turn_id).kept.summary()
        later = [one.turn_id for one in exchanges[pin.position + 1 :]]
        try:
            graphs = await states_at(store, head, cut, later) if is_there else {}
        except ValueError:
            raise cannot_rerun(head, _EXPIRED) from None
    elif cut:
        raise cannot_rerun(head, "it ran on an earlier steadycrew. Fork it from its start.")
    else:
        summary, graphs = _summary_before(meta.summary if meta else None, pin.position), {}
        await _check_nothing_is_missing(store, head, writes)
    return Past(
        exchanges=[await session.with_full_texts(one) for one in exchanges[: pin.position]],
        summary=summary,
        slots=[write.slot for write in writes if not write.stamp],
        memories=pin.memories,
        graphs=graphs,
    )


def _summary_before(summary: Summary | None, position: int) -> Summary | None:
    return summary if summary and position and summary.through <= position else None


async def _check_nothing_is_missing(store: Store, head: Head, writes: list[SlotWrite]) -> None:
    """For a turn of the first release, which kept only the last state of a slot or a graph."""
    ticket = head.ticket
    if changed := [one.slot.key for one in writes if one.stamp and one.slot.created_at < ticket.created_at]:
        raise _not_kept(head, f'the value that the slot "{changed[0]}" had before the turn changed it')
    if head.pin and head.pin.position:
        records = (await store.turn(ticket.turn_id).journal.everything()).records.values()
        ran = {record.agent for record in records if isinstance(record, GraphRecord)}
        if agents := sorted(ran & (await store.session(ticket).graphs.all()).keys(), key=str):
            raise _not_kept(head, f'the state that the graph of "{agents[0]}" began with')
