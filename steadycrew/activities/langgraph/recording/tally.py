"""Counting a graph step against `max_steps`. The count outlasts a pause, so that no wait resets the limit."""

from __future__ import annotations

from steadycrew.activities.context import StepContext
from steadycrew.core import limits
from steadycrew.core.errors import StepLimitError
from steadycrew.core.wire import facts
from steadycrew.core.wire.money import Spend
from steadycrew.core.wire.step_ids import StepId
from steadycrew.core.wire.steps import GraphStep


class StepTally:
    def __init__(self, context: StepContext[GraphStep], so_far: facts.Tally) -> None:
        self._context = context
        self.supersteps = so_far.supersteps
        self.before_resuming = so_far.before_resuming
        self.calls = dict(so_far.calls)

    @classmethod
    async def load(cls, context: StepContext[GraphStep]) -> StepTally:
        return cls(context, await context.journal.recall(facts.tally(context.step.id)) or facts.Tally())

    async def save(self) -> None:
        so_far = facts.Tally(
            supersteps=self.supersteps, before_resuming=self.before_resuming, calls=self.calls
        )
        await self._context.journal.remember(facts.tally(self._context.step.id), so_far)

    def add_call(self, call: StepId) -> None:
        if call not in self.calls and len(self.calls) >= self._context.step.steps_left:
            raise step_limit(self._context)
        self.calls.setdefault(call, Spend())

    @property
    def steps(self) -> int:
        return max(1, len(self.calls), self.supersteps)

    @property
    def spend(self) -> Spend:
        return sum(self.calls.values(), Spend())


def step_limit(context: StepContext[GraphStep]) -> StepLimitError:
    if context.step.steps_left == limits.NO_LIMIT:
        cause = "reached its graph's recursion_limit. Raise that"
    else:
        cause = "used up the turn's steps, or its own recursion_limit. Raise limits.max_steps"
    return StepLimitError(
        f'Agent "{context.agent}" {cause} if the work is meant to be this long, or see in the trace where the'
        " graph went round in circles.",
        max_steps=context.plan.limits.max_steps,
    )
