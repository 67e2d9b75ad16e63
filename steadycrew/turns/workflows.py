"""Asking Temporal about a turn's workflow, and sending signals to it."""

from __future__ import annotations

import asyncio
import contextlib
import json
from datetime import UTC, datetime, timedelta
from typing import Any
from urllib.parse import quote

from temporalio.client import Client, WorkflowExecutionStatus, WorkflowFailureError
from temporalio.common import WorkflowIDReusePolicy
from temporalio.exceptions import ApplicationError, WorkflowAlreadyStartedError
from temporalio.service import RPCError, RPCStatusCode

from steadycrew.core.errors import (
    EncryptionError,
    InternalError,
    ServerError,
    TurnCancelledError,
    TurnTimeoutError,
)
from steadycrew.core.fairness import fair_share
from steadycrew.core.wire.data import ErrorInfo
from steadycrew.core.wire.protocol import (
    DELIVERED,
    UNCOMMITTED,
    WAKE,
    WORKFLOW,
    WORKFLOW_TASK_SECONDS,
    Delivered,
    LookAgain,
    Request,
    task_queue,
)
from steadycrew.store.turn.journal import rolled_back
from steadycrew.turns.codec import decoding

# For requests whose caller can do without an answer, and should not be held up by a Temporal that is down.
SHORT_TIMEOUT = timedelta(seconds=3)
_SIGNAL_TRIES = 120
NOT_STARTED = ErrorInfo.of(
    ServerError("Temporal has no workflow for this turn. Send it again with a new turn id.")
)
# The ways in which Temporal can close a workflow without letting it commit.
_FORCED_ENDINGS = {
    WorkflowExecutionStatus.TERMINATED: TurnCancelledError("The turn was terminated in Temporal."),
    WorkflowExecutionStatus.TIMED_OUT: TurnTimeoutError("The turn's workflow timed out in Temporal."),
}
_UNCOMMITTED = InternalError("The turn's workflow closed before it committed. The Temporal UI shows why.")


def ui_url_of(base: str | None, namespace: str, turn_id: str) -> str | None:
    """The turn's page in the Temporal UI, if `base` says where that is."""
    return base and f"{base.rstrip('/')}/namespaces/{quote(namespace)}/workflows/{quote(turn_id, safe='')}"


def query_text(text: str) -> str:
    """As it is written in a condition by which Temporal lists workflows."""
    return json.dumps(text, ensure_ascii=False)


def query_time(timestamp: float) -> str:
    return f"'{datetime.fromtimestamp(timestamp, UTC).isoformat()}'"


def turns_of(crew: str) -> str:
    """The condition by which Temporal lists the crew's turns."""
    return f"WorkflowType = '{WORKFLOW}' AND TaskQueue = {query_text(task_queue(crew))}"


class TurnWorkflows:
    def __init__(self, temporal: Client) -> None:
        self._temporal = temporal

    async def why_not_running(self, turn_id: str) -> ErrorInfo | None:
        """For a turn that Redis shows as open: if its workflow is not running, the error to end it with.

        Returns None if the workflow is running, or if Temporal can't say.
        """
        handle = self._temporal.get_workflow_handle(turn_id)
        try:
            status = (await handle.describe(rpc_timeout=SHORT_TIMEOUT)).status
        except RPCError as error:
            return NOT_STARTED if error.status == RPCStatusCode.NOT_FOUND else None
        if status in (None, WorkflowExecutionStatus.RUNNING, WorkflowExecutionStatus.CONTINUED_AS_NEW):
            return None
        if status in _FORCED_ENDINGS:
            return ErrorInfo.of(_FORCED_ENDINGS[status])
        try:
            if status == WorkflowExecutionStatus.FAILED and await self._failed_to_commit(turn_id):
                return ErrorInfo.of(_UNCOMMITTED)
        except (RPCError, TimeoutError, EncryptionError):
            return None
        # In every other case the workflow committed before it closed. So Redis must have lost that commit.
        return ErrorInfo.of(rolled_back(turn_id))

    async def _failed_to_commit(self, turn_id: str) -> bool:
        """Whether a failed workflow closed without committing.

        A turn that fails in the ordinary way commits, and then raises an `ApplicationError`. If it could not
        commit, it says so in that error's details.
        """
        try:
            async with asyncio.timeout(SHORT_TIMEOUT.total_seconds()):
                with decoding("Its failure"):
                    await self._temporal.get_workflow_handle(turn_id).result()
        except WorkflowFailureError as failure:
            cause = failure.cause
            return not isinstance(cause, ApplicationError) or UNCOMMITTED in cause.details
        return False

    async def until_closed(self, turn_id: str) -> None:
        """Return once the workflow has closed, however it did, even if we can't decode its outcome."""
        with contextlib.suppress(WorkflowFailureError, EncryptionError), decoding("Its outcome"):
            await self._temporal.get_workflow_handle(turn_id).result()

    async def closed_by_force(self, crew: str, since: float) -> list[str] | None:
        """The crew's turns that Temporal has terminated or timed out since then, or None if it can't say."""
        query = (
            f"{turns_of(crew)} AND (ExecutionStatus = 'Terminated' OR ExecutionStatus = 'TimedOut')"
            f" AND CloseTime > {query_time(since)}"
        )
        try:
            return [run.id async for run in self._temporal.list_workflows(query, rpc_timeout=SHORT_TIMEOUT)]
        except RPCError:
            return None

    async def open_since(self, crew: str, before: float) -> list[str]:
        """Some of the crew's turns whose current run began before that time. Raises `RPCError`."""
        query = f"{turns_of(crew)} AND ExecutionStatus = 'Running' AND StartTime < {query_time(before)}"
        return [
            run.id async for run in self._temporal.list_workflows(query, limit=5, rpc_timeout=SHORT_TIMEOUT)
        ]

    async def signals(self, turn_id: str, name: str) -> list[tuple[datetime, Any]]:
        """Each signal of that name that has reached the turn's current run: its time and its argument."""
        handle = self._temporal.get_workflow_handle(turn_id)
        found = []
        async for event in handle.fetch_history_events(rpc_timeout=SHORT_TIMEOUT):
            signal = event.workflow_execution_signaled_event_attributes
            if signal.signal_name == name:
                with contextlib.suppress(Exception):  # Anyone can send a signal, with any payload.
                    (sent,) = await self._temporal.data_converter.decode(signal.input.payloads)
                    found.append((event.event_time.ToDatetime(UTC), sent))
        return found

    async def ask_to_recheck(self, turn_id: str, approval_id: str | None = None) -> bool:
        """Have the turn run the step that waits for this approval again.

        With no approval, have the turn check that Redis still holds all that it has written. Returns whether
        the signal was delivered. During an outage of Temporal, this tries for some minutes.
        """
        handle = self._temporal.get_workflow_handle(turn_id)
        request = LookAgain(approval_id=approval_id)
        for _ in range(_SIGNAL_TRIES):
            try:
                await handle.signal(WAKE, request.wire(), rpc_timeout=SHORT_TIMEOUT)
                return True
            except RPCError as error:
                if error.status == RPCStatusCode.NOT_FOUND:
                    break
            await asyncio.sleep(1)
        return False

    async def deliver(self, turn_id: str, delivered: Delivered) -> bool:
        """Returns false if this has to be tried again. A workflow that has closed needs no signal."""
        handle = self._temporal.get_workflow_handle(turn_id)
        try:
            await handle.signal(DELIVERED, delivered.wire(), rpc_timeout=SHORT_TIMEOUT)
        except RPCError as error:
            return error.status == RPCStatusCode.NOT_FOUND
        return True

    async def start(self, turn_id: str, crew: str, request: Request) -> None:
        """Start a turn that Redis doesn't know yet, unless its id has been used. Raises `RPCError`."""
        with contextlib.suppress(WorkflowAlreadyStartedError):
            await self._temporal.start_workflow(
                WORKFLOW,
                request.wire(),
                id=turn_id,
                task_queue=task_queue(crew),
                task_timeout=timedelta(seconds=WORKFLOW_TASK_SECONDS),
                id_reuse_policy=WorkflowIDReusePolicy.REJECT_DUPLICATE,
                priority=fair_share(request.tenant_id),
            )

    async def wake(self, turn_id: str | None) -> None:
        """Tell a queued turn that its session may be free. It also polls, so the signal may be lost."""
        if turn_id:
            with contextlib.suppress(RPCError):
                await self._temporal.get_workflow_handle(turn_id).signal(WAKE, rpc_timeout=SHORT_TIMEOUT)

    async def cancel(self, turn_id: str) -> bool:
        """Ask the turn to stop, and return whether Temporal took the request."""
        try:
            await self._temporal.get_workflow_handle(turn_id).cancel(rpc_timeout=SHORT_TIMEOUT)
        except RPCError:
            return False
        return True
