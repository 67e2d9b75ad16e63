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
from steadycrew.crew.code.graphs import tools_within
from steadycrew.crew.crew import Crew
from steadycrew.crew.file.problems import Place
from steadycrew.crew.gates import reading as gate_reading
from steadycrew.crew.gates.expressions import evaluate, parse

_GATED_BY_DEFAULT = ("run_bash", "write_file")


@dataclass(frozen=True)
class _Use:
    """An agent's use of a tool. `tool` is None if a graph only lists one of that name."""

    agent: str
    name: str
    tool: BaseTool | None
    source: str
    in_graph: bool
    rule: ToolRule


@dataclass(frozen=True)
class _Entry:
    """An entry of the policy, in the table of `agent` or else the crew's, with the uses that it matches.

    It is `complete` if it can match no others, such as a tool that a graph makes at run time.
    """

    place: Place
    agent: str | None
    pattern: str
    rule: ToolRule
    uses: list[_Use]
    complete: bool


def warn_about_policy(crew: Crew, plan: Plan, *, tools_known: bool) -> None:
    """`plan` must have passed `check_policy`."""
    agents = {node.name for node in plan.nodes.values()}
    for entry in _entries(crew, plan, tools_known):
        for field, message in (*_idle_fields(entry), *_overruled(entry, plan.policy)):
            crew.problems.warn((*entry.place, field), message)
        for message in _odd_names(entry.rule.approvers or []):
            crew.problems.warn((*entry.place, "approvers"), message)
        if entry.rule.approval not in (None, "always", "never"):
            for message in _gate_faults(entry, str(entry.rule.approval), agents):
                crew.problems.warn((*entry.place, "approval"), message)
    for field, message in _budget_faults(plan.policy):
        crew.problems.warn(("policy", "budget", field), message)
    total, wait = plan.timeout.total_request_seconds, plan.policy.approval_timeout_seconds
    if total and wait > total and ("policy", "approval_timeout_seconds") in crew.problems.lines:
        crew.problems.warn(
            ("policy", "approval_timeout_seconds"),
            f"no approval can wait this long, since timeout.total_request_seconds ends the turn after"
            f" {total:g} s. Raise that, or lower this.",
        )


def _uses(crew: Crew, plan: Plan) -> Iterator[_Use]:
    for node in plan.nodes.values():
        sources = {spec.name: spec.source for spec in node.tools}
        tools = {name: crew.tools.get(source) for name, source in sources.items()}
        if node.role == "graph":
            tools = dict.fromkeys(tools) | (tools_within(crew.graph(node)) if node.first_nodes else {})
        for name, tool in tools.items():
            rule = plan.policy.rule(node.name, name)
            yield _Use(node.name, name, tool, sources.get(name, ""), node.kind == "graph", rule)


def _entries(crew: Crew, plan: Plan, tools_known: bool) -> Iterator[_Entry]:
    uses = list(_uses(crew, plan))
    agents_tables = [(agent, own.tools) for agent, own in plan.policy.agents.items()]
    for agent, table in [(None, plan.policy.tools), *agents_tables]:
        place = ("policy", "tools") if agent is None else ("policy", "agents", agent, "tools")
        covered = [node for node in plan.nodes.values() if agent in (None, "*", node.name)]
        names = {node.name for node in covered}
        has_code = any(node.kind == "graph" for node in covered)
        awaits_servers = not tools_known and any(node.mcp_servers for node in covered)
        for pattern, rule in table.items():
            matched = [use for use in uses if use.agent in names and fnmatchcase(use.name, pattern)]
            is_name = not any(mark in pattern for mark in "*?[")
            complete = bool(matched) and not awaits_servers and (is_name or not has_code)
            yield _Entry((*place, pattern), agent, pattern, rule, matched, complete)


def _can_ask(use: _Use) -> bool:
    """A graph may hold any call for review, and `on_crash: ask` asks about one that was cut off."""
    gated = use.source in _GATED_BY_DEFAULT if use.rule.approval is None else use.rule.approval != "never"
    return gated or use.in_graph or use.rule.on_crash == "ask"


def _idle_fields(entry: _Entry) -> Iterator[tuple[str, str]]:
    if not entry.complete:
        return
    allowed = [use for use in entry.uses if use.rule.allow is not False]
    has_gate = entry.rule.approval not in (None, "never")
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


def _overruled(entry: _Entry, policy: Policy) -> Iterator[tuple[str, str]]:
    """A pattern can only tighten what the tables before it say."""
    if entry.agent is None:
        return
    rule, own = entry.rule, Policy(tools=policy.agents[entry.agent].tools)
    tables = {name: policy.agents[name] for name in ("*", entry.agent) if name in policy.agents}
    up_to_here = Policy(tools=policy.tools, agents=tables)
    lifts_a_default = any(use.source in _GATED_BY_DEFAULT for use in entry.uses)
    remedy = "since a pattern can only tighten what an earlier table says. Name the tool instead."
    for use in entry.uses:
        meant, result = own.rule(use.agent, use.name), up_to_here.rule(use.agent, use.name)
        if rule.allow and meant.allow and result.allow is False:
            yield "allow", f"{use.name} is still refused, {remedy}"
        if rule.approval == meant.approval == "never" != result.approval and not lifts_a_default:
            yield "approval", f"{use.name} still needs approval, {remedy}"
        if rule.approvers and rule.approvers == meant.approvers:
            for name in sorted(set(rule.approvers) - set(result.approvers or ())):
                yield "approvers", f"{name} can't decide on {use.name}, {remedy}"


def _odd_names(approvers: list[str]) -> Iterator[str]:
    for name in approvers:
        if "*" in name or name.count("@") > 1 or not name or name != name.strip():
            yield f'an approver must give exactly "{name}" as their name. List each person by themselves.'


def _gate_faults(entry: _Entry, source: str, agents: set[str]) -> Iterator[str]:
    gate = parse(source)
    if not gate_reading.names_a_variable(gate):
        yield (
            f"this gate names no variable, so it {'always' if _asks(source) else 'never'} asks. Write always,"
            " never, or an expression such as args.amount > 50."
        )
        return
    answers = gate_reading.possible_answers(gate)
    if answers == {False}:
        yield "no call can meet this gate, so it never asks. Check its `and`s and its comparisons."
    elif answers == {True}:
        yield "every call meets this gate. Check its `or`s and its comparisons, or write always."
    uses = [use for use in entry.uses if use.rule.allow is not False and source in (use.rule.approval or "")]
    complete = entry.complete and all(use.tool for use in uses)
    tools = [use.tool for use in uses if use.tool]
    yield from _missing_arguments(gate, tools, complete)
    for comparison in gate_reading.comparisons(gate):
        if comparison.path == ("agent",):
            valid: list[object] = [*agents]
        elif comparison.path[0] == "args" and len(comparison.path) == 2 and complete:
            valid = _choices(tools, comparison.path[1])
        else:
            continue
        names = set(map(str, valid))
        for value in comparison.values if valid and comparison.matches_values else ():
            if value not in valid and str(value) not in names:
                yield f'{".".join(comparison.path)} is never "{value}".' + nearest(str(value), names)


def _asks(source: str) -> bool:
    try:
        return evaluate(source)
    except Exception:
        return True


def _choices(tools: list[BaseTool], argument: str) -> list[object]:
    """Empty unless every one of the tools limits the argument's values."""
    found = [gate_reading.choices(tool, argument) for tool in tools]
    return [] if None in found else [value for values in found for value in values or ()]


def _missing_arguments(gate: nodes.Expr, tools: list[BaseTool], complete: bool) -> Iterator[str]:
    """A gate for several tools may well name an argument of one, if it can do without it for the others."""
    optional = gate_reading.may_skip_arguments(gate)
    for path in gate_reading.arguments_named(gate):
        lacking = [(tool, found) for tool in tools if (found := gate_reading.missing_argument(tool, path))]
        if optional and not (complete and len(lacking) == len(tools)):
            continue
        effect = "that part of the gate can't work" if optional else "every call of it asks"
        for tool, (missing, names) in lacking:
            yield f'{tool.name} has no argument "{".".join(missing)}", so {effect}.' + nearest(
                missing[-1], names
            )


def _budget_faults(policy: Policy) -> Iterator[tuple[str, str]]:
    budget = policy.budget
    if not budget.limited and (budget.approvers or budget.on_exceeded == "ask"):
        field = "approvers" if budget.approvers else "on_exceeded"
        yield field, "nobody is ever asked, since the budget has no limit. Add one, such as daily_limit_usd."
    elif budget.approvers and budget.on_exceeded == "fail":
        yield (
            "approvers",
            "these approvers are never asked: a turn over budget fails. Add `on_exceeded: ask`.",
        )
    yield from (("approvers", message) for message in _odd_names(budget.approvers))
