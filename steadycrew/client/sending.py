"""Starting a turn: storing it, queueing it in its session, storing its files, and starting its workflow.

Each of these is safe to repeat. So sending the same turn id again finishes a send that was cut off.
"""

from __future__ import annotations

import secrets
from collections.abc import Iterable, Sequence
from datetime import timedelta

from temporalio.client import WorkflowExecutionStatus
from temporalio.common import WorkflowIDReusePolicy
from temporalio.exceptions import WorkflowAlreadyStartedError

from steadycrew.client import attachments
from steadycrew.client.connections import Connections
from steadycrew.core import limits
from steadycrew.core.attachments.stored import Attachable, with_uploads
from steadycrew.core.base import Json, as_text, changed, cut, text_of
from steadycrew.core.display import preview, summary
from steadycrew.core.errors import NotFoundError, ServerError, SteadycrewError, TurnConflictError
from steadycrew.core.fairness import fair_share
from steadycrew.core.requests import check_request, input_record, ticket_for
from steadycrew.core.wire import protocol
from steadycrew.core.wire.protocol import Request
from steadycrew.core.wire.stored import CrewInfo, Ticket
from steadycrew.turns.crew_info import info_from_plan

# The Temporal UI shows this on the page of every turn.
_DETAILS = (
    "A steadycrew turn. If it waits for an approval, Current Details gives the signal to send. With no worker"
    " running, the same is in the result of the step that asked."
)


def new_turn_id() -> str:
    return f"turn-{secrets.token_hex(8)}"


async def send(
    connections: Connections, crew: str, turn_id: str, request: Request, files: Iterable[Attachable] = ()
) -> Ticket:
    store = connections.store
    info = await _crew_info(connections, crew, request.crew_version)
    uploads = await attachments.checked(store, info, turn_id, files) if files else []
    as_given, request = request, changed(request, message=with_uploads(request.message, uploads))
    check_request(turn_id, request, takes_input=info.takes_input)

    turn = store.turn(turn_id)
    wanted = ticket_for(turn_id, crew, as_given, [one.info for one in uploads])
    ticket = await turn.create(wanted, input_record(request))
    if ticket.fingerprint != wanted.fingerprint:
        raise conflict(turn_id)
    is_new = ticket.created_at == wanted.created_at
    if not is_new and (head := await turn.head()).status != "queued":
        if head.run is None:  # It was failed because its sending was cut off. A retry will need the files.
            await attachments.put(store, ticket, uploads)
        return ticket

    # The workflow joins the queue too. Joining here keeps turns in order even while no worker is running.
    try:
        if is_new:
            await attachments.check_room(store, ticket)
        await connections.session_queue.join(ticket, info.on_busy, check_holder=info.on_busy != "queue")
    except SteadycrewError as error:
        # A turn that the session has refused leaves nothing behind. After a `ServerError` it may be queued.
        if is_new and not isinstance(error, ServerError):
            await turn.delete()
        raise
    await store.index_turn(ticket)

    try:
        # Only now is the session known to be the sender's, and can a delete find it.
        added = await attachments.put(store, ticket, uploads)
        await start_workflow(
            connections, ticket, for_history(request, info), WorkflowIDReusePolicy.REJECT_DUPLICATE
        )
    except WorkflowAlreadyStartedError:
        await _undo_if_id_was_used(connections, ticket, added)
    except ServerError as error:
        raise ServerError(
            f'{error.message} To be sure of one turn, send it again with the turn id "{turn_id}".'
        ) from None
    return ticket


async def start_workflow(
    connections: Connections, ticket: Ticket, request: Request, reuse: WorkflowIDReusePolicy
) -> None:
    # The memo lets a later send or retry check this run against what Redis says.
    memo: Json = {"fingerprint": ticket.fingerprint}
    subject = cut(text_of(request.message), 300)
    if request.resume:
        memo["epoch"] = request.epoch
        subject = subject or "retry"
    await connections.rpc(
        lambda: connections.temporal.start_workflow(
            protocol.WORKFLOW,
            request.wire(),
            id=ticket.turn_id,
            task_queue=protocol.task_queue(ticket.crew),
            task_timeout=timedelta(seconds=protocol.WORKFLOW_TASK_SECONDS),
            id_reuse_policy=reuse,
            priority=fair_share(ticket.tenant_id),
            memo=memo,
            static_details=_DETAILS,
            static_summary=summary(f"{ticket.crew}: {subject}"),
        )
    )


async def _crew_info(connections: Connections, crew: str, version: str | None) -> CrewInfo:
    """The rules of the version that the request pins, or else of the one that the workers have announced."""
    announced = await connections.crew_to_send_to(crew)
    if version is None or version == announced.version:
        return announced
    if not await connections.store.crews.has_plan(crew, version):
        raise NotFoundError(
            f'No worker has served version "{version}" of "{crew}", or it is no longer kept. Leave it out.'
        )
    return info_from_plan(await connections.store.crews.plan(crew, version))


def conflict(turn_id: str) -> TurnConflictError:
    return TurnConflictError(
        f'The turn id "{turn_id}" is taken by a request with another owner, message or file. Use a new id.'
    )


async def _undo_if_id_was_used(connections: Connections, ticket: Ticket, added: Sequence[str]) -> None:
    """Temporal has a workflow with this id already. Unless that will run the turn, take the turn back.

    Usually this is a repeated send, and all is well. But Temporal remembers an id for longer than Redis
    does, and a workflow that is no turn can have the id too. In those cases nothing would ever run the turn
    that was just stored, and it would block its session.
    """
    turn = connections.store.turn(ticket.turn_id)
    described = await connections.rpc(connections.workflow(turn.id).describe)
    same_request = await described.memo_value("fingerprint", None) == ticket.fingerprint
    head = await turn.find()
    if head is None or head.run or (same_request and described.status == WorkflowExecutionStatus.RUNNING):
        return
    session = connections.store.session(ticket)
    await session.attachments.discard(added)
    next_turn = await session.commit(turn.id)
    await connections.workflows.wake(next_turn)
    await connections.store.crews.forget_turn(ticket.crew, turn.id)
    await turn.delete()
    if not same_request:
        raise conflict(turn.id)


def for_history(request: Request, info: CrewInfo) -> Request:
    """The copy of the request that goes into Temporal's history, for people to read.

    The real one is in Redis. This one is short and has no context. If the crew has input guardrails, it has
    no message or input either, since the guardrails have yet to see those.
    """
    if info.guards_input:
        message, shown_input = "(held back for the crew's guardrails)", None
    else:
        message = preview(text_of(request.message))
        shown_input = request.input if len(as_text(request.input)) < limits.INLINE_BYTES else None
    return request.model_copy(
        update={"message": message, "input": shown_input, "context": {}, "transcript": [], "stored": True}
    )
