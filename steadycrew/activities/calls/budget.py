"""Budgets. A tool's price is paid up front. A model's cost is reserved first, and settled afterwards."""

from __future__ import annotations

import asyncio
import random
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial

from steadycrew.activities.calls.renewal import renewing
from steadycrew.activities.context import StepContext
from steadycrew.activities.postponing import WaitForTimer
from steadycrew.activities.waiting.approvals import Question, ask, id_of_approval, refusal_text
from steadycrew.core.errors import BudgetExceededError
from steadycrew.core.settings.sections import ModelSettings
from steadycrew.core.wire.data import AuditEvent
from steadycrew.core.wire.money import dollars, format_usd
from steadycrew.core.wire.records import ModelRecord, Record
from steadycrew.core.wire.step_ids import StepId
from steadycrew.core.wire.steps import Step
from steadycrew.providers.options import output_limit
from steadycrew.providers.prices import cost_of
from steadycrew.store.crew.ledger import Charge, Refusal

# What is reserved for the reply of a model that has no `max_tokens`.
_ASSUMED_OUTPUT = 4096
# A longer wait for money that others have reserved goes to the workflow, so that it holds no worker.
_WAIT_IN_PLACE = 5.0
# Long enough for another worker to take a step over and settle it, if this one dies after the reply.
_HOLD_SECONDS = 16.0


def _charge(context: StepContext[Step], call: StepId, what: str, amount: int) -> Charge:
    return Charge(context.ticket, context.plan.policy.budget, call, context.agent, what, amount)


async def has_budget(context: StepContext[Step]) -> bool:
    """Whether any limit holds for the turn: one of its crew's, or one that its tenant has of its own."""
    ticket = context.ticket
    if context.plan.policy.budget.limited:
        return True
    return ticket.tenant_id is not None and await context.store.tenant_limits(ticket.crew).has(
        ticket.tenant_id
    )


def _explain(refusal: Refusal, amount: int) -> str:
    window = "" if refusal.window == "total" else f"{refusal.window} "
    spent, limit, cost = (format_usd(dollars(part)) for part in (refusal.spent, refusal.limit, amount))
    return f"The {refusal.scope}'s {window}budget of {limit} has {spent} spent, and this call needs {cost}"


async def _outwait_reservations(attempt: Callable[[], Awaitable[Refusal | None]]) -> Refusal | None:
    """Try again while the budget is short only by other calls' reservations, which may come back."""
    began = time.monotonic()
    while (refusal := await attempt()) and refusal.is_temporary:
        if time.monotonic() - began > _WAIT_IN_PLACE:
            raise WaitForTimer(random.uniform(2, 5))
        await asyncio.sleep(random.uniform(0.05, 0.2))
    return refusal


async def pay_for_tool(
    context: StepContext[Step], call: StepId, tool: str, amount: int, event: AuditEvent
) -> str | None:
    """Charge and audit the call, once. Returns why not, if a budget refuses."""
    charge, ledger = _charge(context, call, f"tool:{tool}", amount), context.store.ledger(context.ticket.crew)
    refusal = await _outwait_reservations(lambda: ledger.pay(charge, event))
    return f"{_explain(refusal, amount)}." if refusal else None


@asynccontextmanager
async def reserved(
    context: StepContext[Step], call: StepId, model: ModelSettings, input_tokens: int
) -> AsyncIterator[None]:
    """For a turn that `has_budget`, reserve the most that the call should cost.

    If a reply comes, the reservation stands until `settle`.
    """
    amount = cost_of(model, input_tokens, output_limit(model) or _ASSUMED_OUTPUT)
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
    if refusal := await _outwait_reservations(reserve):
        await _ask_or_refuse(context, call, model.name, _explain(refusal, amount), refusal.scope)
        await reserve(force=True)
    try:
        async with renewing(partial(reserve, force=True), _HOLD_SECONDS):
            yield
    except BaseException:
        await release(context, call)
        raise


async def _ask_or_refuse(
    context: StepContext[Step], call: StepId, model: str, cause: str, scope: str
) -> None:
    budget, epoch = context.plan.policy.budget, context.step.epoch
    if budget.on_exceeded == "fail" or context.is_nested:
        await context.audit("deny", call, key=f"/{epoch}", model=model, by="budget", reason=f"{cause}.")
        remedy = "raise policy.budget and send it anew"
        if scope == "tenant" and context.ticket.tenant_id:
            remedy = "after raising the limit with `steadycrew tenant-limit set`"
        raise BudgetExceededError(
            f"{cause} in reserve for {model}. Retry the turn when the budget has reset, or {remedy}."
            " A `max_tokens` in the model's params makes the reserve smaller."
        )
    if await _approved_before_retry(context, call):
        return
    question = Question(
        "budget", f"{cause}.", ["approve", "reject"], payload={"model": model}, approvers=budget.approvers
    )
    _, decision = await ask(context, call, (epoch,), question)
    if decision.decision != "approve":
        raise BudgetExceededError(f"{cause}. Going over it needed approval. {refusal_text(decision)}")


async def _approved_before_retry(context: StepContext[Step], call: StepId) -> bool:
    """Each retry of the turn asks anew, so that a rejection isn't final. An earlier approval still counts."""
    for epoch in range(context.step.epoch):
        _, decision = await context.turn.approvals.find(id_of_approval(context, "budget", call, (epoch,)))
        if decision and decision.decision == "approve":
            return True
    return False


async def release(context: StepContext[Step], call: StepId) -> None:
    await context.store.ledger(context.ticket.crew).release(_charge(context, call, "", 0))


async def settle(context: StepContext[Step], call: StepId, record: Record) -> None:
    """Charge what a recorded model call really cost. Repeating this charges nothing more."""
    if isinstance(record, ModelRecord) and (record.spend.cost or await has_budget(context)):
        charge = _charge(context, call, f"model:{record.details.model}", record.spend.cost)
        await context.store.ledger(context.ticket.crew).settle(charge)
