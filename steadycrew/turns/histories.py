"""Which turns Temporal still has a history of, and deleting those that a crew no longer wants kept."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Sequence
from datetime import UTC, datetime, timedelta

from temporalio.api.common.v1 import WorkflowExecution as RunId
from temporalio.api.workflowservice.v1 import DeleteWorkflowExecutionRequest
from temporalio.client import Client, WorkflowExecution
from temporalio.service import RPCError, RPCStatusCode

from steadycrew.core.wire.protocol import WORKFLOW, task_queue
from steadycrew.turns.workflows import query_text, query_time, turns_of

_TIMEOUT = timedelta(seconds=30)
_REQUESTS_AT_ONCE = 8


def is_turn_of(crew: str, run: WorkflowExecution) -> bool:
    """Once a turn's history has expired, its id may be taken by a workflow that isn't ours."""
    return (run.workflow_type, run.task_queue) == (WORKFLOW, task_queue(crew))


async def delete_history(temporal: Client, turn_id: str, run_id: str) -> None:
    """Temporal removes it a while later, and terminates it if it is open. Raises `RPCError`."""
    request = DeleteWorkflowExecutionRequest(
        namespace=temporal.namespace, workflow_execution=RunId(workflow_id=turn_id, run_id=run_id)
    )
    try:
        await temporal.workflow_service.delete_workflow_execution(request, timeout=_TIMEOUT)
    except RPCError as error:
        if error.status != RPCStatusCode.NOT_FOUND:
            raise


class Histories:
    """A history is *overdue* once it has been closed for `keep_seconds`. The methods raise `RPCError`."""

    def __init__(self, temporal: Client, crew: str, keep_seconds: float | None) -> None:
        self._temporal = temporal
        self._crew = crew
        self._cutoff = datetime.now(UTC) - timedelta(seconds=keep_seconds) if keep_seconds else None
        self._limiter = asyncio.Semaphore(_REQUESTS_AT_ONCE)
        # The runs that `let_go` has deleted, which Temporal goes on listing for a while.
        self._deleted: set[str] = set()

    def _listed(self, condition: str) -> AsyncIterator[WorkflowExecution]:
        return self._temporal.list_workflows(f"{turns_of(self._crew)} AND {condition}", rpc_timeout=_TIMEOUT)

    async def overdue(self) -> AsyncIterator[WorkflowExecution]:
        if self._cutoff:
            async for run in self._listed(f"CloseTime < {query_time(self._cutoff.timestamp())}"):
                if run.run_id not in self._deleted:
                    yield run

    async def let_go(self, turn_ids: Sequence[str]) -> set[str]:
        """Delete the overdue histories of these turns, and return the turns that have none left."""
        if not turn_ids:
            return set()
        runs = [run async for run in self._listed(f"WorkflowId IN ({', '.join(map(query_text, turn_ids))})")]
        # The list lags behind, so it can't show that a history is gone. It only spares most of the questions.
        unlisted = set(turn_ids) - {run.id for run in runs}
        runs += filter(None, await asyncio.gather(*map(self._describe, unlisted)))
        old = [run for run in runs if self._cutoff and run.close_time and run.close_time < self._cutoff]
        await asyncio.gather(*map(self.delete, old))
        self._deleted.update(run.run_id for run in old)
        return set(turn_ids) - {run.id for run in runs if run.run_id not in self._deleted}

    async def _describe(self, turn_id: str) -> WorkflowExecution | None:
        try:
            async with self._limiter:
                run = await self._temporal.get_workflow_handle(turn_id).describe(rpc_timeout=_TIMEOUT)
        except RPCError as error:
            if error.status == RPCStatusCode.NOT_FOUND:
                return None
            raise
        return run if is_turn_of(self._crew, run) else None

    async def delete(self, run: WorkflowExecution) -> None:
        async with self._limiter:
            await delete_history(self._temporal, run.id, run.run_id)
