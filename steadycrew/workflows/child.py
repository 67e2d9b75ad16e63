"""Running a turn as a child of your own workflow."""

from __future__ import annotations

import asyncio
import contextlib
from datetime import timedelta
from typing import Any

from temporalio import workflow
from temporalio.common import WorkflowIDReusePolicy
from temporalio.exceptions import ApplicationError, ChildWorkflowError, WorkflowAlreadyStartedError

from steadycrew.core.base import Content, Json, jsonable
from steadycrew.core.errors import SteadycrewError, TurnConflictError, UsageError
from steadycrew.core.fairness import fair_share
from steadycrew.core.requests import check_id
from steadycrew.core.wire import protocol
from steadycrew.core.wire.data import ErrorInfo, Turn
from steadycrew.workflows import scheduling


async def run_turn(
    crew: str,
    message: Content = "",
    *,
    session_id: str | None = None,
    user_id: str | None = None,
    tenant_id: str | None = None,
    turn_id: str | None = None,
    input: Any = None,
    context: Json | None = None,
) -> Turn:
    """Run a turn and return it. Cancelling the calling workflow cancels the turn.

    Any other ending raises Temporal's `ApplicationError`, whose `type` is the name of the typed error.
    """
    owner = {"session_id": session_id, "user_id": user_id, "tenant_id": tenant_id}
    request = _request({"message": message, "input": input, "context": context or {}, **owner})
    turn_id = f"turn-{workflow.uuid4().hex[:16]}" if turn_id is None else turn_id
    try:
        check_id("turn id", turn_id)
        child = await workflow.start_child_workflow(
            protocol.WORKFLOW,
            request,
            id=turn_id,
            task_queue=protocol.task_queue(crew),
            task_timeout=timedelta(seconds=protocol.WORKFLOW_TASK_SECONDS),
            id_reuse_policy=WorkflowIDReusePolicy.REJECT_DUPLICATE,
            parent_close_policy=workflow.ParentClosePolicy.REQUEST_CANCEL,
            priority=fair_share(tenant_id),
        )
    except SteadycrewError as error:
        raise _failure(error) from None
    except WorkflowAlreadyStartedError:
        raise _failure(TurnConflictError(f'The turn id "{turn_id}" is taken. Use a new one.')) from None
    # Awaiting the handle itself would turn our own cancellation into a failure of the child, or swallow it.
    try:
        await workflow.wait([child])
    except asyncio.CancelledError:
        child.cancel()
        with contextlib.suppress(ChildWorkflowError):
            await child
        raise
    try:
        return Turn.model_validate(child.result())
    except ChildWorkflowError as failure:
        raise scheduling.failure_of(scheduling.error_of(failure)) from None


def _request(fields: Json) -> Json:
    """Any exception but Temporal's own would leave the caller's workflow stuck, retrying its task."""
    try:
        return protocol.Request.model_validate(jsonable(fields)).wire()
    except ValueError as error:
        raise _failure(UsageError(f"run_turn takes text and JSON values: {error}")) from None


def _failure(error: SteadycrewError) -> ApplicationError:
    return scheduling.failure_of(ErrorInfo.of(error))
