"""The checks that need the whole plan: that its policy and its limits name things that exist."""

from __future__ import annotations

from collections.abc import Iterator
from fnmatch import fnmatchcase

from steadycrew.core.errors import CrewError
from steadycrew.core.secrets import describe
from steadycrew.core.settings.policy import Policy, ToolRule
from steadycrew.core.settings.schedules import check_timezone
from steadycrew.core.suggestions import nearest
from steadycrew.core.wire.ballots import person
from steadycrew.core.wire.plan import SCRIPTED, Plan
from steadycrew.crew.compile.policy_warnings import expressions_of, warn_about_policy
from steadycrew.crew.compile.tool_uses import ToolUse
from steadycrew.crew.compile.tool_warnings import warn_about_tools
from steadycrew.crew.file.problems import Place, Problems
from steadycrew.crew.file.schema import CrewFile
from steadycrew.crew.templates import check_expression
from steadycrew.providers.prices import unpriced_models

_GATE_VARIABLES = {"args", "context", "agent", "user_id", "tenant_id"}


def check_policy(plan: Plan, uses: list[ToolUse], problems: Problems, *, tools_known: bool) -> None:
    """Report what is wrong with the policy. If nothing is wrong with the crew, add any warnings.

    `tools_known` is false until the crew's MCP servers have listed their tools. Until then a rule may name a
    tool that no agent has yet.
    """
    tools_of: dict[str, set[str]] = {node.name: set() for node in plan.nodes.values()}
    for use in uses:
        tools_of[use.agent].add(use.name)
    for agent in plan.policy.agents:
        if agent != "*" and agent not in tools_of:
            problems.add(
                ("policy", "agents", agent), f'there is no agent "{agent}".' + nearest(agent, tools_of)
            )
    for place, agent, pattern, rule in _rules(plan.policy):
        if tools_known and pattern != "*":
            with problems.at(*place):
                _check_pattern(pattern, agent, tools_of)
        for below, gate in expressions_of(rule):
            with problems.at(*place, *below):
                check_expression(gate, _GATE_VARIABLES)
    for use in uses:
        with problems.at("agents", use.agent, "tools"):
            _check_renaming(use, plan.policy)
        _check_counts(use, plan.policy, problems)
    _check_timezone(plan.policy.budget.timezone, problems)
    if not problems.found:
        warn_about_tools(uses, problems)
        try:
            warn_about_policy(plan, uses, problems, tools_known=tools_known)
        except Exception as error:  # Looking into a user's schemas must never stop a valid crew from loading.
            problems.warn(("policy",), f"not all of this could be checked: {describe(error)}.")


def _rules(policy: Policy) -> Iterator[tuple[Place, str, str, ToolRule]]:
    """Each rule's place, its agent ("*" for all), its tool's name or pattern, and the rule itself."""
    for pattern, rule in policy.tools.items():
        yield ("policy", "tools", pattern), "*", pattern, rule
    for agent, own in policy.agents.items():
        for pattern, rule in own.tools.items():
            yield ("policy", "agents", agent, "tools", pattern), agent, pattern, rule


def _check_pattern(pattern: str, agent: str, tools_of: dict[str, set[str]]) -> None:
    """A rule that matches no tool is most likely a typo, which would leave the real tool ungated."""
    if agent in tools_of:
        names, whose = tools_of[agent], f'agent "{agent}" has no tool'
    else:
        names, whose = set().union(*tools_of.values()), "no agent has a tool"
    if not any(fnmatchcase(name, pattern) for name in names):
        hint = nearest(pattern, names)
        if "Did you" not in hint:
            hint += (
                " If your own code calls it, make it a LangChain tool, call it with invoke(), and list it"
                " under that agent's `tools`. The policy can't stop a plain call of a function."
            )
        raise CrewError(f'{whose} "{pattern}".{hint}')


def _check_counts(use: ToolUse, policy: Policy, problems: Problems) -> None:
    """A rule that needs more people than may decide would hold up every call that it matches."""
    people = len({person(name) for name in use.rule.approvers or ()})
    for place, agent, pattern, written in _rules(policy):
        for index, rule in enumerate(written.rules):
            applies = agent in ("*", use.agent) and fnmatchcase(use.name, pattern) and rule in use.rule.rules
            if applies and 0 < people < rule.count:
                problems.add(
                    (*place, "approval", index, "count"),
                    f"this needs {rule.count} different people, and the approvers of {use.name} are only"
                    f" {people}. Add approvers, or lower the count.",
                )


def _check_renaming(use: ToolUse, policy: Policy) -> None:
    """Rules go by a tool's name, so a new name would shed those of the old one."""
    has_own_entry = any(
        agent in ("*", use.agent) and name == use.name for _, agent, name, _ in _rules(policy)
    )
    if use.original_name is None or has_own_entry or use.rule.allow is False:
        return
    old, new = policy.rule(use.agent, use.original_name), use.rule
    dropped = {
        "ban": old.allow is False,
        "gate": old.has_gate and new.approval != old.approval and (old.rules or new.approval != "always"),
        "approvers": old.approvers and new.approvers != old.approvers,
        "price": old.cost_usd and new.cost_usd != old.cost_usd,
    }
    if lost := " and ".join(what for what, is_dropped in dropped.items() if is_dropped):
        raise CrewError(
            f'as "{use.name}", the tool would lose the {lost} of "{use.original_name}". Give "{use.name}" an'
            " entry of its own in the policy, or remove its `name`."
        )


def _check_timezone(zone: str, problems: Problems) -> None:
    try:
        check_timezone(zone)
    except ValueError as error:
        place = ("timezone",) if ("timezone",) in problems.lines else ("policy", "budget", "timezone")
        problems.add(place, str(error))


def check_prices(plan: Plan, file: CrewFile, problems: Problems) -> None:
    """A budget can only be enforced if the price of every model is known."""
    if not plan.policy.budget.limited:
        return
    for name, model in unpriced_models(plan):
        has_own_model = name in file.agents and file.agents[name].model
        problems.add(
            ("agents", name, "model") if has_own_model else ("model",),
            f'the crew has a budget, and the price of "{model}" isn\'t known. Give the model'
            " `price: {input_per_million_usd: ..., output_per_million_usd: ...}`.",
        )


def check_rate_limits(plan: Plan, problems: Problems, *, models_overridden: bool) -> None:
    nodes = plan.nodes.values()
    names = {model.name for node in nodes if node.model for model in node.model.with_fallbacks()} - {SCRIPTED}
    # A limit may be meant for a model that `load_crew` replaced, or one that an agent's own code makes.
    all_known = bool(names) and not models_overridden and all(node.kind != "graph" for node in nodes)
    for index, limit in enumerate(plan.policy.rate_limits):
        place = ("policy", "rate_limits", index)
        if not (limit.max_concurrent or limit.requests_per_minute or limit.tokens_per_minute):
            problems.add(place, "give max_concurrent, requests_per_minute or tokens_per_minute.")
        if all_known and limit.model and not any(fnmatchcase(name, limit.model) for name in names):
            problems.add((*place, "model"), f'no agent uses "{limit.model}".' + nearest(limit.model, names))
