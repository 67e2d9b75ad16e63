"""The `policy` section of a crew file: tool rules, budgets and rate limits."""

from __future__ import annotations

from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from steadycrew.core.settings.sections import Count, Period, Plugin, Setting, Usd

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

    @property
    def has_gate(self) -> bool:
        """Whether this rule asks for approval of some calls, or of all.

        A tool whose `approval` is None may still be gated by default: see `Crew.can_run_code`.
        """
        return self.approval not in (None, "never")

    @property
    def has_gate_on_arguments(self) -> bool:
        """Whether `approval` is an expression, which has to be evaluated for each call."""
        return self.approval not in (None, "never", "always")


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
        """The crew's table, then that of every agent ("*"), then the agent's own.

        Field by field, an entry that names the tool overrides all before it. A pattern can only tighten
        what earlier tables say.
        """
        own = [self.agents[name].tools for name in ("*", agent) if name in self.agents]
        fields: dict[str, Any] = {}
        for table in (self.tools, *own):
            for name, value in _by_pattern(table, tool).items():
                fields[name] = _STRICTER[name](fields[name], value) if name in fields else value
            if tool in table:
                fields |= table[tool].model_dump(exclude_none=True)
        return ToolRule(**fields)


def _by_pattern(table: dict[str, ToolRule], tool: str) -> dict[str, Any]:
    """The longest pattern wins, and of two that are as long, the stricter."""
    fields: dict[str, Any] = {}
    lengths: dict[str, int] = {}
    for pattern in sorted(table, key=lambda pattern: (len(pattern), pattern)):
        if pattern != tool and fnmatchcase(tool, pattern):
            for name, value in table[pattern].model_dump(exclude_none=True).items():
                tied = lengths.get(name) == len(pattern)
                fields[name] = _STRICTER[name](fields[name], value) if tied else value
                lengths[name] = len(pattern)
    return fields


def _either_gate(one: str, other: str) -> str:
    if "always" in (one, other):
        return "always"
    if "never" in (one, other) or one == other:
        return other if one == "never" else one
    return f"({one}) or ({other})"


def _fewer_approvers(first: list[str], second: list[str]) -> list[str]:
    """An empty list lets anyone decide, so lists with no name in common must not give one."""
    return [name for name in first if name in second] or first or second


_STRICTER: dict[str, Callable[[Any, Any], Any]] = {
    "allow": lambda one, other: one and other,
    "approval": _either_gate,
    "approvers": _fewer_approvers,
    "on_crash": lambda one, other: "ask" if "ask" in (one, other) else "retry",
    "cost_usd": max,
    "timeout_seconds": min,
}
