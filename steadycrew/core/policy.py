"""The `policy` section of a crew file: tool rules, budgets and rate limits."""

from __future__ import annotations

from fnmatch import fnmatchcase
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from steadycrew.core.settings import Count, Period, Plugin, Setting, Usd

_SWITCHES = {"true": "always", "yes": "always", "on": "always", "always": "always"}
_SWITCHES |= {"false": "never", "no": "never", "off": "never", "never": "never"}


def _gate(value: Any) -> Any:
    return _SWITCHES.get(str(value).strip().lower(), value)


class ToolRule(Setting):
    """`approval` is always, never, or an expression over `args` and `context`."""

    allow: bool | None = None
    approval: Annotated[str, BeforeValidator(_gate, json_schema_input_type=str | bool)] | None = None
    approvers: list[str] | None = None
    on_crash: Literal["retry", "ask"] | None = None
    cost_usd: Usd | None = None
    timeout_seconds: Period | None = None


class AgentPolicy(Setting):
    tools: dict[str, ToolRule] = {}


class SpendLimits(Setting):
    limit_usd: Usd | None = None
    daily_limit_usd: Usd | None = None
    monthly_limit_usd: Usd | None = None


class BudgetSettings(SpendLimits):
    """The limits at the top are the crew's. `limit_usd` never resets."""

    timezone: str = "UTC"
    on_exceeded: Literal["fail", "ask"] = "fail"
    approvers: list[str] = []
    turn: SpendLimits = SpendLimits()
    session: SpendLimits = SpendLimits()
    user: SpendLimits = SpendLimits()
    tenant: SpendLimits = SpendLimits()

    def scopes(self) -> dict[str, SpendLimits]:
        named = {name: getattr(self, name) for name in ("turn", "session", "user", "tenant")}
        return {"crew": self, **named}

    @property
    def limited(self) -> bool:
        return any(
            getattr(limits, field) is not None
            for limits in self.scopes().values()
            for field in SpendLimits.model_fields
        )


class RateLimit(Setting):
    """A limit on one model, on each model ("*"), or with no `model` on all of the crew's calls."""

    model: str | None = None
    per_tenant: bool = False
    max_concurrent: Count | None = None
    requests_per_minute: Count | None = None
    tokens_per_minute: Count | None = None


class Policy(Setting):
    approval_timeout_seconds: Period = 86400.0
    tools: dict[str, ToolRule] = {}
    agents: dict[str, AgentPolicy] = {}
    budget: BudgetSettings = BudgetSettings()
    rate_limits: list[RateLimit] = []
    rate_limiter: Plugin | None = None

    def rule(self, agent: str, tool: str) -> ToolRule:
        """Merge the entries that match, field by field. A name beats a pattern, then an agent the crew."""
        tables = [self.tools, *(self.agents[name].tools for name in ("*", agent) if name in self.agents)]
        matching = [
            (pattern == tool, rank, pattern != "*", rule)
            for rank, table in enumerate(tables)
            for pattern, rule in table.items()
            if pattern == tool or fnmatchcase(tool, pattern)
        ]
        merged: dict[str, Any] = {}
        for *_, rule in sorted(matching, key=lambda entry: entry[:3]):
            merged |= rule.model_dump(exclude_none=True)
        # An agent's own "*" may tighten what the crew says of a tool by name, and never loosens it.
        for exact, rank, _, rule in matching:
            overruled = any(other[0] and other[1] >= rank and other[3].allow for other in matching)
            if not exact and rank and rule.allow is False and not overruled:
                merged["allow"] = False
            overruled = any(other[0] and other[1] >= rank and other[3].approval for other in matching)
            if not exact and rank and rule.approval == "always" and not overruled:
                merged["approval"] = "always"
        return ToolRule(**merged)
