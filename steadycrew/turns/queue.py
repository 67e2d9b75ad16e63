"""The session queue: taking a place, and clearing away turns whose workflow ended without committing."""

from __future__ import annotations

import time

from steadycrew.core.errors import SessionBusyError, TurnCancelledError, TurnConflictError
from steadycrew.core.wire.protocol import CommitRequest
from steadycrew.core.wire.records import Ticket
from steadycrew.store import Store
from steadycrew.store.session.sessions import MovedOn
from steadycrew.store.turn.head import Head
from steadycrew.turns.commit import commit
from steadycrew.turns.namespaces import NamespaceGuard
from steadycrew.turns.workflows import NOT_STARTED, TurnWorkflows

# A client takes its place before it starts the workflow, and may wait out an outage in between.
_TIME_TO_START = 90.0


def moved_on(ticket: Ticket) -> TurnConflictError:
    return TurnConflictError(
        f'Turn "{ticket.turn_id}" can\'t be retried, since its session has moved on. Send the message anew.'
    )


class SessionQueue:
    """A session runs one turn at a time. The first turn in its queue is the one that holds it."""

    def __init__(self, store: Store, workflows: TurnWorkflows, namespaces: NamespaceGuard) -> None:
        self._store = store
        self._workflows = workflows
        self._namespaces = namespaces

    async def join(
        self, ticket: Ticket, how: str, *, epoch: int = 0, check_holder: bool = True
    ) -> str | None:
        """Take a place in the session. Returns the turn that holds it, or None if that is this one.

        `how` is the crew's `on_busy`, or `resume` for a turn that is being retried. With `check_holder`, a
        holder whose workflow is gone is first cleared away.
        """
        session, turn_id = self._store.session(ticket), ticket.turn_id
        while True:
            try:
                line = await session.join(turn_id, how, epoch)
            except MovedOn:
                raise moved_on(ticket) from None
            if line[0] == turn_id or not (check_holder and await self._remove_if_ended(ticket, line[0])):
                break
        if turn_id not in line:
            raise SessionBusyError(
                f'Session "{ticket.session_id}" is busy with turn "{line[0]}". Wait for that to end,'
                " or cancel it."
            )
        if how == "interrupt" and check_holder:
            await self._interrupt(line[: line.index(turn_id)], turn_id)
        return None if line[0] == turn_id else line[0]

    async def _interrupt(self, turns_ahead: list[str], newcomer: str) -> None:
        head = await self._store.turn(newcomer).find() if turns_ahead else None
        # A process that wakes from a freeze may queue a turn that ended long ago. That must cancel nothing.
        if head is None or head.ended:
            return
        for turn_id in turns_ahead:
            if await self._workflows.cancel(turn_id):
                await self._store.turn(turn_id).mark_stopping()

    async def _remove_if_ended(self, ticket: Ticket, holder: str) -> bool:
        """Returns whether `holder` has left the queue."""
        head = await self._store.turn(holder).find()
        if head is not None and not (head := await self.commit_if_abandoned(head)).ended:
            return False
        session = self._store.session(ticket)
        next_turn = await session.commit(holder, epoch=head.epoch if head else None)
        if next_turn != ticket.turn_id:
            await self._workflows.wake(next_turn)
        return holder not in await session.queue()

    async def commit_if_abandoned(self, head: Head) -> Head:
        """Commit a turn that is open in Redis though its workflow is gone. Returns its head as it now is."""
        turn = self._store.turn(head.ticket.turn_id)
        error = None if head.ended else await self._workflows.why_not_running(turn.id)
        if error is None:
            return head
        if error is NOT_STARTED:
            may_yet_start = head.run is None and time.time() - head.ticket.created_at < _TIME_TO_START
            if may_yet_start or not await self._namespaces.surely_runs(head):
                return head
        elif await self._namespaces.is_foreign(head):
            return head
        now = await turn.find()
        if now is None or now.ended or now.epoch != head.epoch:
            return now or head
        cancelled = error.type == TurnCancelledError.__name__
        closing = CommitRequest(
            turn=turn.id, status="cancelled" if cancelled else "failed", error=error, epoch=now.epoch
        )
        await self._workflows.wake(await commit(self._store, closing))
        return await turn.find() or head
