"""The workflow of one notification. It is apart from the turn's, which never waits for a receiver."""

from __future__ import annotations

from datetime import timedelta
from typing import Any

from temporalio import workflow

with workflow.unsafe.imports_passed_through():
    from steadycrew.core.wire import notifications


@workflow.defn(name=notifications.WORKFLOW)
class NotifyWorkflow:
    @workflow.run
    async def run(self, notification: Any) -> Any:
        return await workflow.execute_activity(
            notifications.ACTIVITY,
            notification,
            start_to_close_timeout=timedelta(seconds=notifications.ATTEMPT_SECONDS + 5),
            schedule_to_close_timeout=timedelta(seconds=notifications.TRIED_FOR_SECONDS),
        )
