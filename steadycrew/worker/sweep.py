"""Finding the waiting turns that are stranded because Redis has lost their latest writes.

A running turn notices such a loss at its next step. But a turn that waits for an approval takes no step. If
Redis has lost that approval, it is in nobody's inbox, and the turn would wait until it expires. So after an
outage a worker *sweeps*: it signals each open turn to check that Redis still has its writes.
"""

from __future__ import annotations

import asyncio
import random
from datetime import UTC, datetime

import structlog
from temporalio.client import Client
from temporalio.service import RPCError, RPCStatusCode

from steadycrew.activities.runtime import Runtime
from steadycrew.core.secrets import describe
from steadycrew.store.sealing.replies import passing_over_damage
from steadycrew.store.turn.head import TurnData
from steadycrew.turns.workflows import turns_of

log = structlog.get_logger("steadycrew")

# A sweep starts after a delay in this range, because Temporal's list of workflows lags behind. The delay is
# random so that one worker gets there first, and the others can leave the sweep to it.
_DELAY_SECONDS = (2.0, 3.0)
# With these, the server doesn't let us list workflows, and a retry would not help.
_REFUSED = (RPCStatusCode.PERMISSION_DENIED, RPCStatusCode.INVALID_ARGUMENT, RPCStatusCode.UNIMPLEMENTED)


async def sweep(runtime: Runtime, temporal: Client, crew: str, since: float, *, after_outage: bool) -> None:
    """Signal the crew's open turns. `since` is when the need for a sweep was noticed, by Redis's clock.

    With `after_outage`, every open turn is signalled, unless another worker has begun a sweep since then.
    Without it the sweep is only a precaution. It then skips the turns that began later, and those whose
    wait is still in Redis.
    """
    noticed = datetime.now(UTC)
    await asyncio.sleep(random.uniform(*_DELAY_SECONDS))
    if after_outage and not await runtime.store.workers(crew).claim_sweep(since):
        return
    query = f"{turns_of(crew)} AND ExecutionStatus = 'Running'"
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
        if after_outage or (run.start_time < noticed and not await _shows_a_wait(runtime.store.turn(run.id))):
            await runtime.workflows.ask_to_recheck(run.id)


async def _shows_a_wait(turn: TurnData) -> bool:
    with passing_over_damage():
        return bool(await turn.approvals.undecided() or await turn.waits.all(only_open=True))
