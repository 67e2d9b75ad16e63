"""Warnings about a policy that is valid, and doesn't do what it seems to."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase

from jinja2 import nodes
from langchain_core.tools import BaseTool

from steadycrew.core.settings.policy import Policy, ToolRule
from steadycrew.core.suggestions import nearest
from steadycrew.core.wire.plan import Plan
from steadycrew.crew.compile import tool_schemas
from steadycrew.crew.compile.tool_uses import ToolUse
from steadycrew.crew.file.problems import Place, Problems
from steadycrew.crew.gates import analysis
from steadycrew.crew.gates.expressions import evaluate, parse


@dataclass(frozen=True)
class _Entry:
    """One rule as it is written in the policy, with the tools that it applies to."""

    place: Place
    # The key under `policy.agents` whose table has the rule, or None for the crew's own table.
    agent: str | None
    pattern: str
    rule: ToolRule
    uses: list[ToolUse]
    # Whether `uses` is sure to be all of them. It isn't if the pattern could also match a tool that is
    # not known yet, such as one that a graph makes at run time.
    complete: bool


def warn_about_policy(plan: Plan, uses: list[ToolUse], problems: Problems, *, tools_known: bool) -> None:
    """Add the warnings to `problems`. The policy must be free of errors, so that its gates parse."""
    agents = {node.name for node in plan.nodes.values()}
    for entry in _entries(plan, uses, tools_known):
        for field, message in (*_unused_fields(entry), *_overruled_fields(entry, plan.policy)):
            problems.warn((*entry.place, field), message)
        for message in _unseen_tools(entry):
            problems.warn(entry.place, message)
        for message in _odd_names(entry.rule.approvers or []):
            problems.warn((*entry.place, "approvers"), message)
        for below, gate in expressions_of(entry.rule):
            for message in _gate_faults(entry, gate, agents):
                problems.warn((*entry.place, *below), message)
    for field, message in _budget_faults(plan.policy):
        problems.warn(("policy", "budget", field), message)
    turn_limit = plan.timeout.total_request_seconds
    is_written = ("policy", "approval_timeout_seconds") in problems.lines
    if is_written and turn_limit and plan.policy.approval_timeout_seconds > turn_limit:
        problems.warn(
            ("policy", "approval_timeout_seconds"),
            f"no approval can wait this long, since timeout.total_request_seconds ends the turn after"
            f" {turn_limit:g} s. Raise that, or lower this.",
        )


def expressions_of(rule: ToolRule) -> Iterator[tuple[Place, str]]:
    """Each gate that is an expression, with its place below the tool's entry."""
    for index, gate in enumerate(rule.gates):
        if gate not in ("always", "never"):
            yield ("approval", index, "when") if rule.rules else ("approval",), gate


def _entries(plan: Plan, uses: list[ToolUse], tools_known: bool) -> Iterator[_Entry]:
    agents_tables = [(agent, own.tools) for agent, own in plan.policy.agents.items()]
    for agent, table in [(None, plan.policy.tools), *agents_tables]:
        place = ("policy", "tools") if agent is None else ("policy", "agents", agent, "tools")
        covered = [node for node in plan.nodes.values() if agent in (None, "*", node.name)]
        names = {node.name for node in covered}
        has_code = any(node.kind == "graph" for node in covered)
        awaits_servers = not tools_known and any(node.mcp_servers for node in covered)
        for pattern, rule in table.items():
            matched = [use for use in uses if use.agent in names and fnmatchcase(use.name, pattern)]
            has_wildcard = any(mark in pattern for mark in "*?[")
            may_match_more = awaits_servers or (has_wildcard and has_code)
            complete = bool(matched) and not may_match_more
            yield _Entry((*place, pattern), agent, pattern, rule, matched, complete)


def _can_ask(use: ToolUse) -> bool:
    """Whether a person could ever be asked about a call of this tool.

    Apart from gates, a graph may hold any call for review, and `on_crash: ask` asks about a cut-off call.
    """
    gated = use.gated_by_default if use.rule.approval is None else use.rule.has_gate
    return gated or use.called_by_code or use.rule.on_crash == "ask"


def _unused_fields(entry: _Entry) -> Iterator[tuple[str, str]]:
    """The field and the warning, if the entry has a gate or approvers that never come into play."""
    if not entry.complete:
        return
    allowed = [use for use in entry.uses if use.rule.allow is not False]
    has_gate = entry.rule.has_gate
    if not allowed and (has_gate or entry.rule.approvers):
        yield (
            "approval" if has_gate else "approvers",
            f'nobody is ever asked, since `allow: false` refuses every call of "{entry.pattern}". To let a'
            " person decide, remove that.",
        )
    elif entry.rule.approvers and not any(map(_can_ask, allowed)):
        yield (
            "approvers",
            f'these approvers are never asked, since no call of "{entry.pattern}" needs approval. Add'
            " `approval: always`, or an expression.",
        )


def _unseen_tools(entry: _Entry) -> Iterator[str]:
    """Warn where a rule would hold back a tool that an agent's code only lists, and may never invoke."""
    if not (entry.rule.has_gate or entry.rule.allow is False):
        return
    for use in entry.uses:
        is_held_back = use.rule.has_gate or use.rule.allow is False
        if is_held_back and use.is_only_listed:
            yield (
                f'this may never apply: agent "{use.agent}" lists {use.name}, but its code was not seen to'
                " have a LangChain tool of that name. The policy holds for a tool that is called by invoke()"
                " or a ToolNode, and not for a plain call of a function."
            )


def _overruled_fields(entry: _Entry, policy: Policy) -> Iterator[tuple[str, str]]:
    """The field and the warning, wherever an agent's pattern tries in vain to loosen an earlier table."""
    if entry.agent is None:
        return
    rule = entry.rule
    own_table = Policy(tools=policy.agents[entry.agent].tools)
    tables = {name: policy.agents[name] for name in ("*", entry.agent) if name in policy.agents}
    with_earlier_tables = Policy(tools=policy.tools, agents=tables)
    # `approval: never` still has a use if it lifts the default gate of a built-in tool.
    lifts_a_default = any(use.gated_by_default for use in entry.uses)
    remedy = "since a pattern can only tighten what an earlier table says. Name the tool instead."
    for use in entry.uses:
        meant = own_table.rule(use.agent, use.name)
        result = with_earlier_tables.rule(use.agent, use.name)
        if rule.allow and meant.allow and result.allow is False:
            yield "allow", f"{use.name} is still refused, {remedy}"
        if rule.approval == meant.approval == "never" and result.has_gate and not lifts_a_default:
            yield "approval", f"{use.name} still needs approval, {remedy}"
        if rule.approvers and rule.approvers == meant.approvers:
            for name in sorted(set(rule.approvers) - set(result.approvers or ())):
                yield "approvers", f"{name} can't decide on {use.name}, {remedy}"


def _odd_names(approvers: list[str]) -> Iterator[str]:
    """Warn of names that look like a pattern or a list. An approver's name is matched exactly."""
    for name in approvers:
        if "*" in name or name.count("@") > 1 or not name or name != name.strip():
            yield f'an approver must give exactly "{name}" as their name. List each person by themselves.'


def _gate_faults(entry: _Entry, source: str, agents: set[str]) -> Iterator[str]:
    gate = parse(source)
    if not analysis.names_a_variable(gate):
        yield (
            f"this gate names no variable, so it {'always' if _asks(source) else 'never'} asks. Write always,"
            " never, or an expression such as args.amount > 50."
        )
        return
    answers = analysis.possible_answers(gate)
    if answers == {False}:
        yield "no call can meet this gate, so it never asks. Check its `and`s and its comparisons."
    elif answers == {True}:
        yield "every call meets this gate. Check its `or`s and its comparisons, or write always."
    # Only the tools on which this gate takes effect: not those that are banned, or have another rule's gate.
    uses = [
        use
        for use in entry.uses
        if use.rule.allow is not False and any(source in gate for gate in use.rule.gates)
    ]
    complete = entry.complete and all(use.tool for use in uses)
    tools = [use.tool for use in uses if use.tool]
    yield from _missing_arguments(gate, tools, complete)
    yield from _impossible_values(gate, tools, complete, agents)


def _impossible_values(
    gate: nodes.Expr, tools: list[BaseTool], complete: bool, agents: set[str]
) -> Iterator[str]:
    """Warn where the gate looks for an agent that doesn't exist, or a value that an argument can't have."""
    for comparison in analysis.comparisons(gate):
        if comparison.path == ("agent",):
            valid: list[object] = [*agents]
        elif comparison.path[0] == "args" and len(comparison.path) == 2 and complete:
            valid = _choices(tools, comparison.path[1])
        else:
            continue
        if not valid or not comparison.tests_equality:
            continue
        names = set(map(str, valid))
        for value in comparison.values:
            if value not in valid and str(value) not in names:
                yield f'{".".join(comparison.path)} is never "{value}".' + nearest(str(value), names)


def _asks(source: str) -> bool:
    """Whether a gate with no variables asks for approval. One that can't be evaluated does."""
    try:
        return evaluate(source)
    except Exception:
        return True


def _choices(tools: list[BaseTool], argument: str) -> list[object]:
    """The values that `argument` can have in any of the tools. Empty if one of them takes any value."""
    found = [tool_schemas.choices(tool, argument) for tool in tools]
    return [] if None in found else [value for values in found for value in values or ()]


def _missing_arguments(gate: nodes.Expr, tools: list[BaseTool], complete: bool) -> Iterator[str]:
    """Warn of arguments that the gate reads and a tool doesn't have.

    A gate for several tools may rightly name an argument that only some have, if it can do without it. Such a
    gate gets a warning only if none of its tools has the argument.
    """
    optional = analysis.may_skip_arguments(gate)
    for path in analysis.arguments_named(gate):
        lacking = [(tool, found) for tool in tools if (found := tool_schemas.missing_argument(tool, path))]
        if optional and not (complete and len(lacking) == len(tools)):
            continue
        effect = "that part of the gate can't work" if optional else "every call of it asks"
        for tool, (missing, names) in lacking:
            hint = nearest(missing[-1], names)
            yield f'{tool.name} has no argument "{".".join(missing)}", so {effect}.{hint}'


def _budget_faults(policy: Policy) -> Iterator[tuple[str, str]]:
    budget = policy.budget
    if not budget.limited and (budget.approvers or budget.on_exceeded == "ask"):
        field = "approvers" if budget.approvers else "on_exceeded"
        remedy = "Add one, such as daily_limit_usd, or give a tenant its own."
        yield field, f"nobody is ever asked, since the budget has no limit. {remedy}"
    elif budget.approvers and budget.on_exceeded == "fail":
        yield (
            "approvers",
            "these approvers are never asked: a turn over budget fails. Add `on_exceeded: ask`.",
        )
    yield from (("approvers", message) for message in _odd_names(budget.approvers))
