"""How activities are scheduled, and how their failures come back."""

from __future__ import annotations

from datetime import timedelta
from typing import Any

from pydantic import ValidationError
from temporalio import exceptions, workflow
from temporalio.common import Priority, RetryPolicy

from steadycrew.core.base import Json
from steadycrew.core.errors import InternalError, TurnCancelledError, TurnTimeoutError
from steadycrew.core.wire.data import ErrorInfo
from steadycrew.core.wire.protocol import HEARTBEAT_SECONDS

# Attempts are unlimited here. The journal counts real failures, and ends a step at `max_attempts`.
_UNLIMITED = RetryPolicy(initial_interval=timedelta(milliseconds=200), maximum_interval=timedelta(seconds=2))
_STEP_DEADLINE = timedelta(days=30)
_FREQUENT_HEARTBEATS = timedelta(seconds=5)
_LOCAL_ATTEMPT = timedelta(minutes=10)
# A longer wait for a local retry is a workflow timer, which holds no worker and outlives one.
_LOCAL_RETRY = timedelta(seconds=1)
_WAIT = workflow.ActivityCancellationType.WAIT_CANCELLATION_COMPLETED

CANCELLED = ErrorInfo.of(TurnCancelledError("The turn was cancelled."))


def start_local(activity: str, argument: Json, summary: str) -> workflow.ActivityHandle[Any]:
    return workflow.start_local_activity(
        activity,
        argument,
        start_to_close_timeout=_LOCAL_ATTEMPT,
        local_retry_threshold=_LOCAL_RETRY,
        retry_policy=_UNLIMITED,
        cancellation_type=_WAIT,
        summary=summary,
    )


def start_regular(
    activity: str, argument: Json, summary: str, *, rare_heartbeats: bool = True, is_under_way: bool = False
) -> workflow.ActivityHandle[Any]:
    """One whose work `is_under_way` adds no load, so it goes ahead of a backlog."""
    return workflow.start_activity(
        activity,
        argument,
        schedule_to_close_timeout=_STEP_DEADLINE,
        heartbeat_timeout=timedelta(seconds=HEARTBEAT_SECONDS) if rare_heartbeats else _FREQUENT_HEARTBEATS,
        retry_policy=_UNLIMITED,
        cancellation_type=_WAIT,
        summary=summary,
        priority=Priority(priority_key=1) if is_under_way else Priority.default,
    )


def error_of(failure: BaseException) -> ErrorInfo:
    """The typed error inside the failure of an activity or a workflow."""
    cause: BaseException | None = failure
    while cause is not None:
        if isinstance(cause, exceptions.ApplicationError) and cause.details:
            try:
                return ErrorInfo.model_validate(cause.details[0])
            except ValidationError:
                break
        if isinstance(cause, exceptions.CancelledError):
            return CANCELLED
        if isinstance(cause, exceptions.TerminatedError):
            return ErrorInfo.of(TurnCancelledError("The turn was terminated in Temporal."))
        if isinstance(cause, exceptions.TimeoutError):
            message = "Temporal timed a step out. Check that a worker serves the crew, then retry the turn."
            return ErrorInfo.of(TurnTimeoutError(message))
        cause = cause.__cause__
    return ErrorInfo.of(InternalError(f"{failure.__cause__ or failure}. The worker's log has more."))


def receipt_of(failure: BaseException) -> str:
    """The receipt for what a step wrote before it failed, which follows the error in its details."""
    cause = failure if isinstance(failure, exceptions.ApplicationError) else failure.__cause__
    details = cause.details if isinstance(cause, exceptions.ApplicationError) else ()
    return str(details[1]) if len(details) > 1 else ""


def failure_of(error: ErrorInfo, *details: str) -> exceptions.ApplicationError:
    return exceptions.ApplicationError(
        error.message, error.wire(), *details, type=error.type, non_retryable=True
    )
