"""Finding the waiting turns that a Redis which went back has left stranded.

A running turn notices such a loss at its next step. One that waits for an approval which Redis no longer has
is in nobody's inbox, and would wait until that expires. So after an outage the open turns are told to check.
"""

from __future__ import annotations

import asyncio
import json
import random
from datetime import UTC, datetime

import structlog
from temporalio.client import Client
from temporalio.service import RPCError, RPCStatusCode

from steadycrew.activities.runtime import Runtime
from steadycrew.core.secrets import describe
from steadycrew.core.wire.protocol import WORKFLOW, task_queue

log = structlog.get_logger("steadycrew")

# Temporal's list of workflows lags. The spread lets one worker sweep for all.
_DELAY_SECONDS = (2.0, 3.0)
_REFUSED = (RPCStatusCode.PERMISSION_DENIED, RPCStatusCode.INVALID_ARGUMENT, RPCStatusCode.UNIMPLEMENTED)


async def sweep(runtime: Runtime, temporal: Client, crew: str, since: float, *, after_outage: bool) -> None:
    """`since` is now, by Redis's clock. With no known outage, turns that show in the inbox are left alone."""
    noticed = datetime.now(UTC)
    await asyncio.sleep(random.uniform(*_DELAY_SECONDS))
    if after_outage and not await runtime.store.workers(crew).claim_sweep(since):
        return
    queue = json.dumps(task_queue(crew), ensure_ascii=False)
    query = f'TaskQueue = {queue} AND WorkflowType = "{WORKFLOW}" AND ExecutionStatus = "Running"'
    while True:
        try:
            runs = [run async for run in temporal.list_workflows(query)]
            break
        except RPCError as error:
            if error.status in _REFUSED:
                log.warning("can't list the open turns to check them", crew=crew, error=describe(error))
                return
        await asyncio.sleep(random.uniform(*_DELAY_SECONDS))
    for run in runs:
        approvals = runtime.store.turn(run.id).approvals
        if after_outage or (run.start_time < noticed and not await approvals.undecided()):
            await runtime.workflows.ask_to_recheck(run.id)
