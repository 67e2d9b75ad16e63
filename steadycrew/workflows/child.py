"""Running a turn as a child of your own workflow."""

from __future__ import annotations

from datetime import timedelta
from typing import Any

from temporalio import workflow
from temporalio.common import WorkflowIDReusePolicy
from temporalio.exceptions import ChildWorkflowError, is_cancelled_exception

from steadycrew.core import protocol
from steadycrew.core.base import Content, Json
from steadycrew.core.data import Turn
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

    A failed turn raises Temporal's `ApplicationError`, whose `type` is the name of the typed error.
    """
    request = protocol.Request(
        message=message,
        session_id=session_id,
        user_id=user_id,
        tenant_id=tenant_id,
        input=input,
        context=context or {},
    )
    try:
        result = await workflow.execute_child_workflow(
            protocol.WORKFLOW,
            request.wire(),
            id=turn_id or f"turn-{workflow.uuid4().hex[:16]}",
            task_queue=protocol.task_queue(crew),
            task_timeout=timedelta(seconds=protocol.WORKFLOW_TASK_SECONDS),
            id_reuse_policy=WorkflowIDReusePolicy.REJECT_DUPLICATE,
            parent_close_policy=workflow.ParentClosePolicy.REQUEST_CANCEL,
        )
    except ChildWorkflowError as failure:
        if is_cancelled_exception(failure):
            raise
        raise scheduling.failure_of(scheduling.error_of(failure)) from failure
    return Turn.model_validate(result)
