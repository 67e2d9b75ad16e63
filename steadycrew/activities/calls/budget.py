"""The call pipeline's money: paying for a tool, and reserving and settling for a model."""

from __future__ import annotations

import asyncio
import random
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial

from steadycrew.activities.calls.approvals import ask, refusal_text
from steadycrew.activities.calls.renewal import renewing
from steadycrew.activities.context import StepContext
from steadycrew.activities.postponing import Waiting
from steadycrew.core.base import Json
from steadycrew.core.errors import BudgetExceededError
from steadycrew.core.settings.sections import ModelSettings
from steadycrew.core.wire.data import AuditEvent
from steadycrew.core.wire.money import dollars, format_usd
from steadycrew.core.wire.protocol import Step, approval_id
from steadycrew.core.wire.records import Record
from steadycrew.crew.code.prices import cost_of
from steadycrew.store.crew.ledger import Charge, Refusal

# What is reserved for the reply of a model that has no `max_tokens`.
_ASSUMED_OUTPUT = 4096
_OUTPUT_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
_WAIT_IN_PLACE = 5.0
# Long enough for another worker to take a step over and settle it, if this one dies after the reply.
_HOLD_SECONDS = 16.0


def _charge(context: StepContext[Step], call: str, what: str, amount: int) -> Charge:
    return Charge(context.ticket, context.plan.policy.budget, call, context.agent, what, amount)


def output_limit(model: ModelSettings) -> int | None:
    return next(
        (int(model.params[name]) for name in _OUTPUT_LIMITS if str(model.params.get(name)).isdecimal()), None
    )


def _explain(refusal: Refusal, amount: int) -> str:
    window = "" if refusal.window == "total" else f"{refusal.window} "
    spent, limit, cost = (format_usd(dollars(part)) for part in (refusal.spent, refusal.limit, amount))
    return f"The {refusal.scope}'s {window}budget of {limit} has {spent} spent, and this call needs {cost}"


async def _once_holds_clear(attempt: Callable[[], Awaitable[Refusal | None]]) -> Refusal | None:
    """Money that is only reserved may come back, so that is no reason to refuse a call."""
    began = time.monotonic()
    while (refusal := await attempt()) and refusal.for_now:
        if time.monotonic() - began > _WAIT_IN_PLACE:
            raise Waiting(random.uniform(2, 5))
        await asyncio.sleep(random.uniform(0.05, 0.2))
    return refusal


async def pay_for_tool(
    context: StepContext[Step], call: str, tool: str, amount: int, event: AuditEvent
) -> str | None:
    """Charge and audit the call, once. Returns why not, if a budget refuses."""
    charge, ledger = _charge(context, call, f"tool:{tool}", amount), context.store.ledger(context.ticket.crew)
    refusal = await _once_holds_clear(lambda: ledger.pay(charge, event))
    return f"{_explain(refusal, amount)}." if refusal else None


@asynccontextmanager
async def reserved(
    context: StepContext[Step], call: str, model: ModelSettings, input_tokens: int
) -> AsyncIterator[None]:
    """Hold the most that the call should cost. After a reply the hold stands until `settle`."""
    budget = context.plan.policy.budget
    amount = cost_of(model, input_tokens, output_limit(model) or _ASSUMED_OUTPUT) if budget.limited else 0
    if amount is None:
        raise BudgetExceededError(
            f'The crew has a budget, and the price of "{model.name}" isn\'t known. Give the agent a `model`'
            " of that name, with a `price`."
        )
    if not amount:
        yield
        return
    charge = _charge(context, call, f"model:{model.name}", amount)
    reserve = partial(context.store.ledger(context.ticket.crew).reserve, charge, _HOLD_SECONDS)
    if refusal := await _once_holds_clear(reserve):
        await _ask_or_refuse(context, call, model.name, _explain(refusal, amount))
        await reserve(force=True)
    try:
        async with renewing(partial(reserve, force=True), _HOLD_SECONDS):
            yield
    except BaseException:
        await release(context, call)
        raise


async def _ask_or_refuse(context: StepContext[Step], call: str, model: str, cause: str) -> None:
    budget, epoch = context.plan.policy.budget, context.step.epoch
    if budget.on_exceeded == "fail" or not context.can_wait:
        await context.audit("deny", call, key=f"/{epoch}", model=model, by="budget", reason=f"{cause}.")
        raise BudgetExceededError(
            f"{cause} in reserve for {model}. Retry the turn when the budget has reset, or raise"
            " policy.budget and send it anew. A `max_tokens` in the model's params makes the reserve smaller."
        )
    if await _approved_before_retry(context, call):
        return
    fields: Json = {"payload": {"model": model}, "approvers": budget.approvers}
    _, decision = await ask(
        context, (call, epoch), "budget", f"{cause}.", allowed=["approve", "reject"], **fields
    )
    if decision.decision != "approve":
        raise BudgetExceededError(f"{cause}. Going over it needed approval. {refusal_text(decision)}")


async def _approved_before_retry(context: StepContext[Step], call: str) -> bool:
    """A refusal failed the turn, so a retry asks again. An approval still stands."""
    ticket = context.ticket
    for epoch in range(context.step.epoch):
        question = approval_id(ticket.turn_id, ticket.created_at, "budget", call, epoch)
        _, decision = await context.turn.approvals.find(question)
        if decision and decision.decision == "approve":
            return True
    return False


async def release(context: StepContext[Step], call: str) -> None:
    await context.store.ledger(context.ticket.crew).release(_charge(context, call, "", 0))


async def settle(context: StepContext[Step], call: str, record: Record) -> None:
    """Safe to repeat, and repeated whenever the record is found again."""
    if record.kind == "model" and (record.spend.cost or context.plan.policy.budget.limited):
        charge = _charge(context, call, f"model:{record.extra['model']}", record.spend.cost)
        await context.store.ledger(context.ticket.crew).settle(charge)
