"""The `policy` section of a crew file: tool rules, budgets and rate limits."""

from __future__ import annotations

from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Discriminator, Field, Tag

from steadycrew.core.settings.sections import Count, Period, Plugin, Setting, Usd

_SWITCHES = {"true": "always", "yes": "always", "on": "always", "always": "always"}
_SWITCHES |= {"false": "never", "no": "never", "off": "never", "never": "never"}


def _normal_gate(value: Any) -> Any:
    """Turn each way to write yes or no into "always" or "never". Anything else is an expression."""
    return _SWITCHES.get(str(value).strip().lower(), value)


def _role(name: str) -> str:
    if not name or name != name.strip() or not name.isprintable() or "," in name:
        raise ValueError(f'"{name:.80}" is no role. Name one, such as finance, and give another its own rule')
    return name


Gate = Annotated[str, BeforeValidator(_normal_gate, json_schema_input_type=str | bool)]


class ApprovalRule(Setting):
    """Who must approve the calls for which `when` holds.

    That is `count` different people who have `role`. With `not_requester`, the turn's own user is not one.
    """

    when: Gate = "always"
    role: Annotated[str, AfterValidator(_role)] | None = None
    count: Annotated[Count, Field(le=100)] = 1
    not_requester: bool = False


GateOrRules = Annotated[
    Annotated[Gate, Tag("gate")] | Annotated[list[ApprovalRule], Field(min_length=1), Tag("rules")],
    Discriminator(lambda value: "rules" if isinstance(value, list | dict) else "gate"),
]


class ToolRule(Setting):
    """What the policy says about a tool. A key that is left out comes from other rules, or its default.

    `approval` is "always", "never", or an expression that says when to ask. That can use `args`, `context`,
    `agent`, `user_id` and `tenant_id`. It may also be a list of rules, and all that match must then be met.
    """

    allow: bool | None = None
    approval: GateOrRules | None = None
    # Who may decide. With no names, anyone may.
    approvers: list[str] | None = None
    # What to do about a call that was cut off, and so may have had its effect.
    on_crash: Literal["retry", "ask"] | None = None
    # The price of one call.
    cost_usd: Usd | None = None
    timeout_seconds: Period | None = None
    # The tool changes nothing, so a fork or an eval may run it.
    read_only: bool | None = Field(None, exclude_if=lambda value: value is None)

    @property
    def has_gate(self) -> bool:
        """Whether this rule asks for approval of some calls, or of all.

        A tool whose `approval` is None may still be gated by default: see `Crew.can_run_code`.
        """
        return self.approval not in (None, "never")

    @property
    def rules(self) -> list[ApprovalRule]:
        return self.approval if isinstance(self.approval, list) else []

    @property
    def gates(self) -> list[str]:
        """The conditions under which it asks: `approval` itself, or each rule's `when`."""
        return [self.approval] if isinstance(self.approval, str) else [rule.when for rule in self.rules]

    @property
    def has_expression_gate(self) -> bool:
        """Whether a gate is an expression, which has to be evaluated for each call."""
        return any(gate not in ("never", "always") for gate in self.gates)

    def stated(self) -> dict[str, Any]:
        return {name: value for name, value in self if value is not None}


class AgentPolicy(Setting):
    tools: dict[str, ToolRule] = {}


class SpendLimits(Setting):
    limit_usd: Usd | None = None
    daily_limit_usd: Usd | None = None
    monthly_limit_usd: Usd | None = None


class BudgetSettings(SpendLimits):
    """Limits on spending: for the whole crew at the top, and for each turn, session, user or tenant.

    `limit_usd` is a total, which never resets.
    """

    # The time zone in which a day and a month begin.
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
        """Whether any limit is set."""
        return any(
            getattr(limits, field) is not None
            for limits in self.scopes().values()
            for field in SpendLimits.model_fields
        )


class RateLimit(Setting):
    """A limit on model calls, which holds across all workers.

    `model` is a name or a pattern, such as "*" for each model by itself. With none, all calls count together.
    """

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
        """Work out the rule that holds when `agent` calls `tool`.

        Three tables are read in order: the crew's, the one for every agent ("*"), and the agent's own. Each
        field is settled by itself. An entry with the tool's exact name overrides all that came before, and a
        pattern can only tighten what earlier tables say.
        """
        own = [self.agents[name].tools for name in ("*", agent) if name in self.agents]
        fields: dict[str, Any] = {}
        for table in (self.tools, *own):
            for name, value in _by_pattern(table, tool).items():
                fields[name] = _STRICTER[name](fields[name], value) if name in fields else value
            if tool in table:
                fields |= table[tool].stated()
        return ToolRule(**fields)

    @property
    def tool_entries(self) -> list[ToolRule]:
        """Those of every tool and agent."""
        tables = [self.tools, *(own.tools for own in self.agents.values())]
        return [entry for table in tables for entry in table.values()]

    @property
    def approval_rules(self) -> list[ApprovalRule]:
        return [rule for entry in self.tool_entries for rule in entry.rules]


def _by_pattern(table: dict[str, ToolRule], tool: str) -> dict[str, Any]:
    """What one table's patterns say about `tool`, field by field.

    The longest pattern wins. Of two that are equally long, the stricter value does.
    """
    fields: dict[str, Any] = {}
    lengths: dict[str, int] = {}
    for pattern in sorted(table, key=lambda pattern: (len(pattern), pattern)):
        if pattern != tool and fnmatchcase(tool, pattern):
            for name, value in table[pattern].stated().items():
                tied = lengths.get(name) == len(pattern)
                fields[name] = _STRICTER[name](fields[name], value) if tied else value
                lengths[name] = len(pattern)
    return fields


def _as_rules(gate: str | list[ApprovalRule]) -> list[ApprovalRule]:
    return gate if isinstance(gate, list) else [] if gate == "never" else [ApprovalRule(when=gate)]


def _either_gate(one: str | list[ApprovalRule], other: str | list[ApprovalRule]) -> str | list[ApprovalRule]:
    """A gate that asks whenever one of the two would, and of whom they would."""
    if isinstance(one, list) or isinstance(other, list):
        return [*_as_rules(one), *_as_rules(other)]
    if "always" in (one, other):
        return "always"
    if "never" in (one, other) or one == other:
        return other if one == "never" else one
    return f"({one}) or ({other})"


def _fewer_approvers(first: list[str], second: list[str]) -> list[str]:
    """The names on both lists.

    If they have none in common, the first list stands, since an empty list would let anyone decide.
    """
    return [name for name in first if name in second] or first or second


# For each field of a `ToolRule`, how to get the stricter of two values.
_STRICTER: dict[str, Callable[[Any, Any], Any]] = {
    "allow": lambda one, other: one and other,
    "approval": _either_gate,
    "approvers": _fewer_approvers,
    "on_crash": lambda one, other: "ask" if "ask" in (one, other) else "retry",
    "cost_usd": max,
    "timeout_seconds": min,
    "read_only": lambda one, other: one and other,
}
