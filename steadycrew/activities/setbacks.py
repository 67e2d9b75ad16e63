"""Leaving word of a failed attempt in Redis, since its activity may no longer be there to report it.

A result has its record. Without this, the activity that takes over on another worker would find no trace of a
failure, and would run the step again.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import AsyncIterator

from temporalio import activity

from steadycrew.activities.context import StepContext
from steadycrew.activities.failures import error_info, giving_up_after
from steadycrew.activities.postponing import RetryLater
from steadycrew.core.errors import SteadycrewError, WorkerLostError, WrongKeyError
from steadycrew.core.wire import facts
from steadycrew.core.wire.facts import Setback
from steadycrew.core.wire.steps import Step
from steadycrew.store.turn.leases import LEASE_SECONDS, LeaseLost


@contextlib.asynccontextmanager
async def sharing_setbacks(context: StepContext[Step]) -> AsyncIterator[None]:
    """Raise what an earlier attempt ran into, if Temporal never heard of it. Keep what this one runs into."""
    step, holder, epoch = context.step, context.lease.holder, context.head.epoch
    try:
        await _raise_earlier(context)
        yield
    except (LeaseLost, WrongKeyError, WorkerLostError):  # These say nothing of how the next attempt will end.
        raise
    except SteadycrewError as error:
        await _keep(context, Setback(attempt=holder, turn_epoch=epoch, error=error_info(error)))
        raise
    except RetryLater as later:
        if step.is_quick_start:
            retry_at = time.time() + later.seconds
            await _keep(
                context, Setback(attempt=holder, turn_epoch=epoch, reason=later.reason, retry_at=retry_at)
            )
        raise


def setback_of(step: Step) -> facts.Fact[Setback]:
    return facts.setback(step.id, step.epoch)


async def _raise_earlier(context: StepContext[Step]) -> None:
    earlier = await context.journal.recall(setback_of(context.step))
    if earlier is None or earlier.turn_epoch != context.head.epoch:
        return
    if earlier.error:
        raise earlier.error.exception()
    if earlier.attempt == context.step.follows and activity.info().attempt == 1:
        raise RetryLater(earlier.reason, earlier.retry_at - time.time())


async def _keep(context: StepContext[Step], setback: Setback) -> None:
    async with giving_up_after(LEASE_SECONDS):
        await context.journal.remember(setback_of(context.step), setback)
