"""Money and token counts. Amounts are whole billionths of a dollar, so that sums are exact."""

from __future__ import annotations

import math
from decimal import Decimal

from steadycrew.core.base import Frozen
from steadycrew.core.wire.data import Usage

_PER_DOLLAR = 10**9


def nanos(usd: Decimal) -> int:
    return math.ceil(usd * _PER_DOLLAR)


def dollars(amount: int) -> float:
    return amount / _PER_DOLLAR


def format_usd(usd: float) -> str:
    whole, _, cents = f"{usd:.6f}".rstrip("0").partition(".")
    return f"${whole}.{cents:0<2}"


class Spend(Frozen):
    """Tokens in and out, calls of models and tools, their cost, and how many calls had estimated counts."""

    input: int = 0
    output: int = 0
    models: int = 0
    tools: int = 0
    cost: int = 0
    estimated: int = 0

    def __add__(self, other: Spend) -> Spend:
        return Spend(**{name: count + getattr(other, name) for name, count in self})

    def usage(self) -> Usage:
        return Usage(
            input_tokens=self.input,
            output_tokens=self.output,
            total_tokens=self.input + self.output,
            model_calls=self.models,
            tool_calls=self.tools,
            cost_usd=dollars(self.cost),
            estimated=self.estimated > 0,
        )

    def token_usage(self) -> dict[str, int]:
        """The counts in LangChain's shape."""
        return self.usage().model_dump(include={"input_tokens", "output_tokens", "total_tokens"})
