"""Starting a failed turn again, as a new run of its workflow. A retry that is refused changes nothing."""

from __future__ import annotations

import asyncio
import contextlib

from temporalio.common import WorkflowIDReusePolicy
from temporalio.exceptions import WorkflowAlreadyStartedError
from temporalio.service import RPCError

from steadycrew.client.connections import Connections
from steadycrew.client.sending import start_workflow
from steadycrew.core.errors import OldWorkerError, TurnConflictError
from steadycrew.core.wire.protocol import Request
from steadycrew.store.session.sessions import MovedOn
from steadycrew.store.turn.head import Head
from steadycrew.store.turn.journal import rolled_back
from steadycrew.turns import features
from steadycrew.turns.codec import decoding
from steadycrew.turns.queue import moved_on

_CLOSE_SECONDS = 15.0


async def retry(connections: Connections, head: Head) -> None:
    await connections.crew_to_send_to(head.ticket.crew)
    await _check_retryable(connections, head)
    ticket = head.ticket
    request = Request(
        resume=True,
        retries=head.epoch,
        session_id=ticket.session_id,
        user_id=ticket.user_id,
        tenant_id=ticket.tenant_id,
    )
    with contextlib.suppress(WorkflowAlreadyStartedError):  # Someone else is retrying it too.
        await start_workflow(connections, ticket, request, WorkflowIDReusePolicy.ALLOW_DUPLICATE_FAILED_ONLY)
    await _requeue(connections, head)


async def _check_retryable(connections: Connections, head: Head) -> None:
    turn_id = head.ticket.turn_id
    if head.status != "failed":
        raise TurnConflictError(f'Turn "{turn_id}" is {head.status}. Only a failed turn can be retried.')
    if head.live_fork and await connections.store.turn(head.live_fork).find():
        raise TurnConflictError(
            f'Turn "{turn_id}" has the live fork "{head.live_fork}", and a retry could repeat its calls.'
            " Retry that fork, or fork it."
        )
    await connections.namespaces.check_turn(head)
    if head.error and head.error.details.get("rolled_back"):
        raise rolled_back(turn_id)
    if head.error and head.error.type == OldWorkerError.__name__:  # Such a worker might repeat the call.
        for feature in features.REFUSED_WITHOUT:
            await features.check_workers_know(connections.store, head.ticket.crew, feature, "retry the turn")
    await _wait_until_closed(connections, turn_id)
    await _check_no_retry_is_lost(connections, turn_id)
    # A turn with no pin failed before it was admitted. It has no place in the session's history to return
    # to, and queues like a new turn.
    if head.pin and await connections.store.session(head.ticket).has_moved_on(turn_id):
        raise moved_on(head.ticket)


async def _wait_until_closed(connections: Connections, turn_id: str) -> None:
    """A turn ends in Redis a moment before its workflow closes, and no new run can start until then."""
    try:
        with contextlib.suppress(RPCError):
            await asyncio.wait_for(connections.workflows.until_closed(turn_id), _CLOSE_SECONDS)
    except TimeoutError:
        raise TurnConflictError(
            f'The workflow of turn "{turn_id}" is still open. Retry when it has closed.'
        ) from None


async def _check_no_retry_is_lost(connections: Connections, turn_id: str) -> None:
    """Refuse if Temporal knows of an earlier retry that Redis has lost. Its calls would be made again."""
    with contextlib.suppress(RPCError):
        run = await connections.rpc(connections.workflow(turn_id).describe)
        with decoding(f'The history of turn "{turn_id}"'):
            epoch = await run.memo_value("epoch", 0)
        if run.close_time and epoch > (await connections.store.turn(turn_id).head()).epoch:
            raise rolled_back(turn_id)


async def _requeue(connections: Connections, failed: Head) -> None:
    """The workflow does this too. Doing it here shows the turn as queued even while no worker is running."""
    turn = connections.store.turn(failed.ticket.turn_id)
    await turn.reopen(failed.epoch)
    await connections.store.lists(failed.ticket.crew).turns.note_changed(turn.id)
    if failed.pin is None:
        return
    session = connections.store.session(failed.ticket)
    # If the session has moved on since the check, the workflow finds the same, and fails the turn for it.
    with contextlib.suppress(MovedOn):
        await session.join(turn.id, "resume", failed.epoch + 1)
    # The workflow may have run and committed before we joined. Then we have just queued a turn that has
    # ended, and must take it out again, or it would block the session.
    head = await turn.head()
    if head.ended:
        next_turn = await session.commit(turn.id, epoch=head.epoch)
        await connections.workflows.wake(next_turn)
