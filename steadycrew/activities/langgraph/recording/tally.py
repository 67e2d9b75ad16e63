"""What a graph step has used up. It outlasts a pause, so that no wait resets the turn's step limit."""

from __future__ import annotations

from typing import Self

from pydantic import BaseModel, PrivateAttr

from steadycrew.activities.context import StepContext
from steadycrew.core.errors import StepLimitError
from steadycrew.core.wire.money import Spend
from steadycrew.core.wire.protocol import GraphStep


class Tally(BaseModel):
    supersteps: int = 0
    calls: dict[str, Spend] = {}

    _context: StepContext[GraphStep] = PrivateAttr()

    @classmethod
    async def load(cls, context: StepContext[GraphStep]) -> Self:
        (kept,) = await context.journal.recall(f"tally:{context.step.id}")
        tally = cls.model_validate_json(kept) if kept else cls()
        tally._context = context
        return tally

    async def save(self) -> None:
        await self._context.journal.remember(f"tally:{self._context.step.id}", self.model_dump_json())

    def admit(self, call: str) -> None:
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
    return StepLimitError(
        f'Agent "{context.agent}" used up the turn\'s steps, or its own recursion_limit. Raise'
        " limits.max_steps if the work is meant to be this long, or see in the trace where the graph went"
        " round in circles.",
        max_steps=context.plan.limits.max_steps,
    )
