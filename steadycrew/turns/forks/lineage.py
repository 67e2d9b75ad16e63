"""The turns that a fork descends from. What they did after it was made, it can't know."""

from __future__ import annotations

from steadycrew.store import Store
from steadycrew.store.turn.head import Head
from steadycrew.turns.forks.past import cannot_rerun


async def original_of(store: Store, head: Head) -> Head | None:
    """None if it has expired. Somebody else may have taken its id since, for a later turn."""
    fork = head.ticket.fork
    found = await store.turn(fork.of).find() if fork and fork.of else None
    return found if found and found.ticket.created_at <= head.ticket.created_at else None


async def live_lineage(store: Store, head: Head) -> list[Head]:
    """The turn and its ancestors. Raises if its recording may lack a call that one of them makes."""
    if not head.ended:
        raise cannot_rerun(
            head, "it hasn't ended, so a live fork could make its next call too. Cancel it first."
        )
    lineage = [head]
    while parent := await original_of(store, lineage[-1]):
        if parent.ended_at is None or parent.ended_at > lineage[-1].ticket.created_at:
            raise cannot_rerun(
                head,
                f'turn "{parent.ticket.turn_id}" went on after it was forked, so a live fork could repeat one'
                " of its calls. Fork that turn instead.",
            )
        lineage.append(parent)
    if any(one.rolled_back for one in lineage):
        raise cannot_rerun(head, "Redis has lost part of its record, so a live fork could repeat a call.")
    return lineage
