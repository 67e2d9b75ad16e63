"""Waiting for a place under the crew's rate limits. No wait here uses up an attempt."""

from __future__ import annotations

import asyncio
import random
import secrets
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial

import structlog

from steadycrew.activities.calls.renewal import renewing
from steadycrew.activities.context import StepContext
from steadycrew.activities.postponing import WaitForTimer
from steadycrew.authoring.context import using_tool_context
from steadycrew.authoring.plugins import RateLimiter
from steadycrew.core.base import digest
from steadycrew.core.errors import AgentError
from steadycrew.core.secrets import describe
from steadycrew.core.settings.policy import RateLimit
from steadycrew.core.settings.sections import ModelSettings
from steadycrew.core.wire.step_ids import StepId
from steadycrew.core.wire.steps import Step
from steadycrew.crew.code.calling import call_user_code
from steadycrew.providers.options import output_limit
from steadycrew.store.crew.permits import Buckets

log = structlog.get_logger("steadycrew")

_LEASE_SECONDS = 8.0
# A longer wait goes to the workflow, so that it holds no worker.
_WAIT_IN_PLACE = 10.0
_MEASURES = ("max_concurrent", "requests_per_minute", "tokens_per_minute")


@dataclass
class Permit:
    """Set `tokens` to the true count once it is known."""

    tokens: int | None = None


def _buckets(context: StepContext[Step], model: str) -> Buckets:
    """A model's bucket is named by the model alone, so that crews which share a provider share it too."""
    buckets: dict[str, RateLimit] = {}
    for limit in context.plan.policy.rate_limits:
        if fnmatchcase(model, limit.model or "*"):
            subject = model if limit.model else ["crew", context.ticket.crew]
            name = digest(subject, limit.per_tenant and [context.ticket.tenant_id])
            buckets[name] = _stricter(limit, buckets.get(name, limit))
    return buckets


def _stricter(one: RateLimit, other: RateLimit) -> RateLimit:
    pairs = {name: (getattr(one, name), getattr(other, name)) for name in _MEASURES}
    return RateLimit.model_validate(
        {name: min(filter(None, pair), default=None) for name, pair in pairs.items()}
    )


@asynccontextmanager
async def permitted(
    context: StepContext[Step], call: StepId, model: ModelSettings, input_tokens: int
) -> AsyncIterator[Permit]:
    permit = Permit()
    async with AsyncExitStack() as stack:
        if buckets := _buckets(context, model.name):
            tokens = input_tokens + (output_limit(model) or 0)
            await stack.enter_async_context(_shared_permit(context, buckets, tokens, permit))
        if limiter := context.crew.plugins.limiter:
            stack.enter_context(using_tool_context(context.tool_context(call, await context.slots())))
            await stack.enter_async_context(_own_permit(limiter))
        yield permit


@asynccontextmanager
async def _shared_permit(
    context: StepContext[Step], buckets: Buckets, tokens: int, permit: Permit
) -> AsyncIterator[None]:
    permits, name, began = context.store.permits, secrets.token_hex(8), time.monotonic()
    while wait := await permits.acquire(buckets, name, tokens, _LEASE_SECONDS):
        if time.monotonic() - began + wait > _WAIT_IN_PLACE:
            raise WaitForTimer(wait + random.uniform(0, 1))
        await asyncio.sleep(wait + random.uniform(0, 0.05))

    try:
        async with renewing(partial(permits.renew, buckets, name, _LEASE_SECONDS), _LEASE_SECONDS):
            yield
    finally:
        await permits.release(buckets, name, permit.tokens)


@asynccontextmanager
async def _own_permit(limiter: RateLimiter) -> AsyncIterator[None]:
    try:
        await call_user_code(limiter.acquire)
    except Exception as error:
        raise AgentError(f"The crew's rate limiter refused a call: {describe(error)}") from None
    try:
        yield
    finally:
        try:
            await call_user_code(limiter.release)
        except Exception as error:  # Raising would throw away a reply that has been paid for.
            log.warning("the crew's rate limiter failed in release()", error=describe(error))
