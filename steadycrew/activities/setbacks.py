"""Leaving word of a failed attempt in Redis, since its activity may no longer be there to report it.

A result has its record. Without this, the activity that takes over on another worker would find no trace of a
failure, and would run the step again.
"""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator

from temporalio import activity

from steadycrew.activities.context import StepContext
from steadycrew.activities.failures import error_info
from steadycrew.activities.postponing import RetryLater
from steadycrew.core.errors import SteadycrewError, WorkerLostError, WrongKeyError
from steadycrew.core.wire import facts
from steadycrew.core.wire.facts import Setback
from steadycrew.core.wire.steps import Step
from steadycrew.store.turn.leases import LEASE_SECONDS, LeaseLost


@contextlib.asynccontextmanager
async def sharing_setbacks(context: StepContext[Step]) -> AsyncIterator[None]:
    """Raise what an earlier attempt ran into, if Temporal never heard of it. Keep what this one runs into."""
    step, holder = context.step, context.lease.holder
    try:
        await _raise_earlier(context)
        yield
    except (LeaseLost, WrongKeyError, WorkerLostError):  # These say nothing of how the next attempt will end.
        raise
    except SteadycrewError as error:
        await _keep(context, Setback(attempt=holder, error=error_info(error)))
        raise
    except RetryLater as later:
        if step.is_quick_start:
            retry_at = time.time() + later.seconds
            await _keep(context, Setback(attempt=holder, reason=later.reason, retry_at=retry_at))
        raise


def _fact(context: StepContext[Step]) -> facts.Fact[Setback]:
    return facts.setback(context.step.id, context.head.epoch, context.step.epoch)


async def _raise_earlier(context: StepContext[Step]) -> None:
    follows, is_first = context.step.follows, activity.info().attempt == 1
    earlier = await context.journal.recall(_fact(context)) if follows or not is_first else None
    if earlier and earlier.error:
        raise earlier.error.exception()
    if earlier and is_first and earlier.attempt == follows:
        raise RetryLater(earlier.reason, earlier.retry_at - time.time())


async def _keep(context: StepContext[Step], setback: Setback) -> None:
    # If Redis is down, give up. The error mustn't wait for this.
    with contextlib.suppress(TimeoutError, SteadycrewError):
        async with asyncio.timeout(LEASE_SECONDS):
            await context.journal.remember(_fact(context), setback)
