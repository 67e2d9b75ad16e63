"""Starting a turn, and starting a failed one again."""

from __future__ import annotations

import asyncio
import contextlib
import json
import secrets
from datetime import timedelta
from typing import Any

from pydantic import ValidationError
from temporalio.client import WorkflowExecutionStatus, WorkflowFailureError
from temporalio.common import WorkflowIDReusePolicy
from temporalio.exceptions import WorkflowAlreadyStartedError
from temporalio.service import RPCError

from steadycrew.client.connections import PATIENCE_SECONDS, Connections
from steadycrew.core import limits
from steadycrew.core.base import Json, as_text, cut, jsonable, text_of
from steadycrew.core.display import preview, summary
from steadycrew.core.errors import (
    NotFoundError,
    ServerError,
    StateLostError,
    SteadycrewError,
    TurnConflictError,
    UsageError,
)
from steadycrew.core.requests import check_id, check_request, input_record, ticket_for
from steadycrew.core.wire import protocol
from steadycrew.core.wire.data import Message
from steadycrew.core.wire.protocol import Request
from steadycrew.core.wire.records import CrewInfo, Ticket
from steadycrew.store.session.sessions import MovedOn
from steadycrew.store.turn.head import Head
from steadycrew.store.turn.journal import rolled_back
from steadycrew.turns.queue import moved_on

_DETAILS = (
    "A steadycrew turn. If it waits for an approval, Current Details gives the signal to send. With no worker"
    " running, the same is in the result of the step that asked."
)
_ROLES = {"human": "user", "ai": "assistant", "developer": "system"}


def new_turn_id() -> str:
    return f"turn-{secrets.token_hex(8)}"


def build_request(message: Any, **fields: Any) -> Request:
    try:
        transcript: list[Json] = []
        if _is_transcript(message):
            *earlier, last = [_as_message(one) for one in message]
            if last.role != "user":
                raise UsageError("A transcript must end with the user's message.")
            message, transcript = last.content, [one.wire() for one in earlier]
        for kind in ("session", "user", "tenant"):
            check_id(f"{kind} id", fields[f"{kind}_id"])
        return Request.model_validate(jsonable({"message": message, "transcript": transcript, **fields}))
    except ValidationError as error:
        fault = error.errors()[0]
        raise UsageError(f"The request's {fault['loc'][0]} is malformed: {fault['msg']}.") from None
    except (ValueError, KeyError, TypeError) as error:
        raise UsageError(f"The request must be text and JSON values: {error}.") from None


def _is_transcript(message: Any) -> bool:
    if not isinstance(message, list | tuple) or not message:
        return False
    first = message[0]
    return (
        hasattr(first, "content") or isinstance(first, tuple) or (isinstance(first, dict) and "role" in first)
    )


def _as_message(given: Any) -> Message:
    """From ours, LangChain's, OpenAI's dicts, or a (role, text) pair."""
    if isinstance(given, Message):
        return given.model_copy(update={"agent": None, "final": False})
    if isinstance(given, tuple):
        given = {"role": given[0], "content": given[1]}
    fields = given if isinstance(given, dict) else {**dict(given), "role": given.type}
    calls = [
        {
            "id": call["id"],
            "name": call["function"]["name"],
            "args": json.loads(call["function"]["arguments"] or "{}"),
        }
        if "function" in call
        else call
        for call in fields.get("tool_calls") or ()
    ]
    role = _ROLES.get(fields["role"], fields["role"])
    kept = {
        "role": role,
        "content": fields.get("content") or "",
        "tool_calls": calls,
        "tool_call_id": fields.get("tool_call_id"),
    }
    return Message.model_validate(jsonable(kept))


async def send(connections: Connections, crew: str, turn_id: str, request: Request) -> Ticket:
    """The place in the session is taken here, so that turns keep their order even with no worker running."""
    info, store = await connections.crew(crew), connections.store
    if request.crew_version not in (None, info.version):
        try:
            plan = await store.crews.plan(crew, str(request.crew_version))
        except StateLostError:
            raise NotFoundError(
                f'No worker has served version "{request.crew_version}" of "{crew}". Leave it out.'
            ) from None
        rules = {
            "on_busy": plan.session.on_busy,
            "guards_input": plan.guards_input,
            "takes_input": plan.is_verified_task,
        }
        info = info.model_copy(update=rules)
    check_request(turn_id, request, takes_input=info.takes_input)
    turn, ticket = store.turn(turn_id), ticket_for(turn_id, crew, request)
    standing = await turn.create(ticket, input_record(request))
    if standing.fingerprint != ticket.fingerprint:
        raise _conflict(turn_id)
    is_new = standing.created_at == ticket.created_at
    if not is_new and (await turn.head()).status != "queued":
        return standing
    try:
        await connections.session_queue.join(standing, info.on_busy, check_holder=info.on_busy != "queue")
    except SteadycrewError as error:
        if is_new and not isinstance(error, ServerError):
            await turn.delete()
        raise
    await store.index_turn(standing)
    try:
        await _start(connections, standing, _shown(request, info), WorkflowIDReusePolicy.REJECT_DUPLICATE)
    except WorkflowAlreadyStartedError:
        await _check_earlier_run(connections, standing)
    except ServerError as error:
        raise ServerError(
            f'{error.message} To be sure of one turn, send it again with the turn id "{turn_id}".'
        ) from None
    return standing


def _conflict(turn_id: str) -> TurnConflictError:
    return TurnConflictError(
        f'The turn id "{turn_id}" is taken by a request with another owner or message. Use a new id.'
    )


async def _check_earlier_run(connections: Connections, ticket: Ticket) -> None:
    """Temporal remembers an id for longer than Redis does, and other workflows may have it too."""
    described = await connections.rpc(connections.workflow(ticket.turn_id).describe)
    same = await described.memo_value("fingerprint", None) == ticket.fingerprint
    head = await connections.store.turn(ticket.turn_id).find()
    if head is None or head.run or (same and described.status == WorkflowExecutionStatus.RUNNING):
        return
    await connections.workflows.wake(await connections.store.session(ticket).commit(ticket.turn_id))
    await connections.store.crews.forget_turn(ticket.crew, ticket.turn_id)
    await connections.store.turn(ticket.turn_id).delete()
    if not same:
        raise _conflict(ticket.turn_id)


def _shown(request: Request, info: CrewInfo) -> Request:
    """The request as Temporal's history holds it: short, without its context, and not before a guardrail."""
    text = "(held back for the crew's guardrails)" if info.guards_input else preview(text_of(request.message))
    small = not info.guards_input and len(as_text(request.input)) < limits.INLINE_BYTES
    changes: Json = {
        "message": text,
        "input": request.input if small else None,
        "context": {},
        "transcript": [],
        "stored": True,
    }
    return request.model_copy(update=changes)


async def _start(
    connections: Connections, ticket: Ticket, request: Request, reuse: WorkflowIDReusePolicy
) -> None:
    await connections.rpc(
        lambda: connections.temporal.start_workflow(
            protocol.WORKFLOW,
            request.wire(),
            id=ticket.turn_id,
            task_queue=protocol.task_queue(ticket.crew),
            task_timeout=timedelta(seconds=protocol.WORKFLOW_TASK_SECONDS),
            id_reuse_policy=reuse,
            memo={
                "fingerprint": ticket.fingerprint,
                **({"epoch": request.epoch} if request.resume else {}),
            },
            static_details=_DETAILS,
            static_summary=summary(
                f"{ticket.crew}: {cut(text_of(request.message), 300) or 'retry' * request.resume}"
            ),
        )
    )


async def _check_no_retry_is_lost(connections: Connections, head: Head) -> None:
    """Redis may have gone back to before an earlier retry, whose calls this one would then make again."""
    turn_id = head.ticket.turn_id
    with contextlib.suppress(RPCError):
        run = await connections.rpc(connections.workflow(turn_id).describe)
        epoch = await run.memo_value("epoch", 0)
        if run.close_time and epoch > (await connections.store.turn(turn_id).head()).epoch:
            raise rolled_back(turn_id)


async def retry(connections: Connections, head: Head) -> None:
    ticket, turn = head.ticket, connections.store.turn(head.ticket.turn_id)
    if head.status != "failed":
        raise TurnConflictError(f'Turn "{turn.id}" is {head.status}. Only a failed turn can be retried.')
    await connections.namespaces.check_turn(head)
    if head.error and head.error.details.get("rolled_back"):
        raise rolled_back(turn.id)
    # The turn ends in Redis a moment before its workflow closes.
    try:
        with contextlib.suppress(WorkflowFailureError, RPCError):
            await asyncio.wait_for(connections.workflow(turn.id).result(), PATIENCE_SECONDS)
    except TimeoutError:
        raise TurnConflictError(
            f'The workflow of turn "{turn.id}" is still open. Retry when it has closed.'
        ) from None
    await _check_no_retry_is_lost(connections, head)
    session = connections.store.session(ticket)
    meta, line = await session.meta(), await session.queue()
    if head.pin and (meta is None or meta.last != turn.id or line not in ([], [turn.id])):
        raise moved_on(ticket)
    owner = ticket.model_dump(include={"session_id", "user_id", "tenant_id"})
    with contextlib.suppress(WorkflowAlreadyStartedError):
        await _start(
            connections,
            ticket,
            Request(resume=True, retries=head.epoch, **owner),
            WorkflowIDReusePolicy.ALLOW_DUPLICATE_FAILED_ONLY,
        )
    # The workflow does this too. Doing it here shows the turn as queued even with no worker running.
    await turn.reopen(head.epoch)
    if head.pin:
        with contextlib.suppress(MovedOn):  # Then the workflow finds the same, and says so.
            await session.join(turn.id, "resume", head.epoch + 1)
        # The workflow may have run and committed already.
        if (now := await turn.head()).ended:
            await connections.workflows.wake(await session.commit(turn.id, epoch=now.epoch))
