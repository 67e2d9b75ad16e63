"""The session queue: taking a place, and clearing away turns whose workflow ended without committing."""

from __future__ import annotations

import time

from steadycrew.core.errors import EncryptionError, SessionBusyError, TurnCancelledError, TurnConflictError
from steadycrew.core.wire.data import ErrorInfo
from steadycrew.core.wire.protocol import CommitRequest
from steadycrew.core.wire.stored import Ticket
from steadycrew.store import Store
from steadycrew.store.session.sessions import MovedOn
from steadycrew.store.turn.head import Head
from steadycrew.turns.commit import commit, plan_of
from steadycrew.turns.namespaces import NamespaceGuard
from steadycrew.turns.notifications import Notifier, notifying_plan, of_ending
from steadycrew.turns.versions import newest_plan
from steadycrew.turns.workflows import NOT_STARTED, TurnWorkflows

# A client queues its turn before it starts the workflow, and may be held up by an outage in between. So a
# turn that has no workflow counts as abandoned only once it is this many seconds old.
_TIME_TO_START = 90.0


def moved_on(ticket: Ticket) -> TurnConflictError:
    return TurnConflictError(
        f'Turn "{ticket.turn_id}" can\'t be retried, since its session has moved on. Send the message anew.'
    )


class SessionQueue:
    """A session runs one turn at a time. The first turn in its queue is the one that holds it."""

    def __init__(
        self, store: Store, workflows: TurnWorkflows, namespaces: NamespaceGuard, notifier: Notifier
    ) -> None:
        self._notifier = notifier
        self._store = store
        self._workflows = workflows
        self._namespaces = namespaces

    async def join(
        self, ticket: Ticket, mode: str, *, epoch: int = 0, check_holder: bool = True
    ) -> str | None:
        """Take a place in the session. Returns the turn that holds it, or None if that is this one.

        `mode` is the crew's `on_busy`, or `resume` for a turn that is being retried. With `check_holder`, a
        holder whose workflow is gone is first cleared away, and `interrupt` cancels the turns ahead. Without
        it, no request is made to Temporal.
        """
        session = self._store.session(ticket)
        turn_id = ticket.turn_id
        while True:
            try:
                queue = await session.join(turn_id, mode, epoch)
            except MovedOn:
                raise moved_on(ticket) from None
            holder = queue[0]
            if holder == turn_id or not check_holder:
                break
            if not await self._remove_if_ended(ticket, holder):
                break
        if turn_id not in queue:
            raise SessionBusyError(
                f'Session "{ticket.session_id}" is busy with turn "{holder}". Wait for that to end,'
                " or cancel it."
            )
        if mode == "interrupt" and check_holder:
            await self._interrupt(queue[: queue.index(turn_id)], turn_id)
        return None if holder == turn_id else holder

    async def _interrupt(self, turns_ahead: list[str], newcomer: str) -> None:
        head = await self._store.turn(newcomer).find() if turns_ahead else None
        # A process that wakes from a freeze may queue a turn that ended long ago. That must cancel nothing.
        if head is None or head.ended:
            return
        for turn_id in turns_ahead:
            if await self._workflows.cancel(turn_id):
                await self._store.turn(turn_id).mark_stopping()

    async def _remove_if_ended(self, ticket: Ticket, holder: str) -> bool:
        """Take `holder` out of the queue if it has ended or is gone. Returns whether it has left."""
        try:
            head = await self._store.turn(holder).find()
        except EncryptionError:  # It can't be committed, so it counts as gone once its workflow is.
            if await self._workflows.why_not_running(holder) is None:
                return False
            head = None
        if head is not None:
            head = await self.commit_if_abandoned(head)
            if not head.ended:
                return False
        session = self._store.session(ticket)
        next_turn = await session.commit(holder, epoch=head.epoch if head else None)
        if next_turn != ticket.turn_id:
            await self._workflows.wake(next_turn)
        return holder not in await session.queue()

    async def commit_if_abandoned(self, head: Head) -> Head:
        """Commit a turn that is open in Redis though its workflow is gone. Returns its head as it now is.

        A workflow that was terminated, or timed out, gets no chance to commit. Its turn would hold the
        session for ever, so whoever next reads the turn or waits behind it commits it instead.
        """
        if head.ended:
            return head
        turn = self._store.turn(head.ticket.turn_id)
        error = await self._workflows.why_not_running(turn.id)
        if error is None or not await self._is_abandoned(head, error):
            return head
        # While we asked Temporal, the turn may have committed by itself, and may even have been retried.
        latest = await turn.find()
        if latest is None or latest.ended or latest.epoch != head.epoch:
            return latest or head
        cancelled = error.type == TurnCancelledError.__name__
        request = CommitRequest(
            turn=turn.id, status="cancelled" if cancelled else "failed", error=error, epoch=latest.epoch
        )
        await self._workflows.wake((await commit(self._store, request)).following)
        head = await turn.find() or head
        if head.ended:
            plan = notifying_plan(
                head.ticket,
                await plan_of(self._store, head),
                await newest_plan(self._store, head.ticket.crew),
            )
            await self._notifier.announce(plan, of_ending(head))
        return head

    async def _is_abandoned(self, head: Head, why_not_running: ErrorInfo) -> bool:
        """Rule out that the turn's workflow has yet to start, or runs in a namespace that we can't see."""
        if why_not_running is not NOT_STARTED:
            return not await self._namespaces.is_foreign(head)
        may_yet_start = head.run is None and time.time() - head.ticket.created_at < _TIME_TO_START
        return not may_yet_start and await self._namespaces.is_surely_ours(head)
