"""Checks of a compiled crew's policy and models."""

from __future__ import annotations

from collections.abc import Iterator
from fnmatch import fnmatchcase
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError, available_timezones

from steadycrew.core.errors import CrewError
from steadycrew.core.secrets import describe
from steadycrew.core.settings.policy import ToolRule
from steadycrew.core.suggestions import nearest
from steadycrew.core.wire.plan import SCRIPTED, Plan
from steadycrew.crew.code.graphs import tools_within
from steadycrew.crew.code.models import cost_of
from steadycrew.crew.compile.policy_warnings import warn_about_policy
from steadycrew.crew.crew import Crew
from steadycrew.crew.file.problems import Place
from steadycrew.crew.templates import check_expression

GATE_VARIABLES = {"args", "context", "agent", "user_id", "tenant_id"}


def check_policy(crew: Crew, plan: Plan, *, tools_known: bool) -> None:
    """The tools of MCP servers aren't known until a worker has connected to them."""
    problems, policy = crew.problems, plan.policy
    held: dict[str, set[str]] = {}
    for node in plan.nodes.values():
        held.setdefault(node.name, set()).update(tool.name for tool in node.tools)
        if node.role == "graph" and node.first_nodes:
            held[node.name] |= set(tools_within(crew.graph(node)))
    for agent in policy.agents:
        if agent != "*" and agent not in held:
            problems.add(("policy", "agents", agent), f'there is no agent "{agent}".' + nearest(agent, held))
    for place, agent, pattern, rule in _rules(plan):
        names = held.get(agent) if agent in held else set().union(*held.values())
        if tools_known and pattern != "*" and not any(fnmatchcase(name, pattern) for name in names or ()):
            whose = f'agent "{agent}" has no tool' if agent in held else "no agent has a tool"
            hint = nearest(pattern, names or ())
            if "Did you" not in hint:
                hint += " If your own code calls it, list it under that agent's `tools`."
            problems.add(place, f'{whose} "{pattern}".{hint}')
        with problems.at(*place, "approval"):
            if rule.approval not in (None, "always", "never"):
                check_expression(str(rule.approval), GATE_VARIABLES)
    try:
        ZoneInfo(policy.budget.timezone)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        zone = policy.budget.timezone
        hint = nearest(zone, available_timezones())
        hint = hint if "Did you" in hint else " Use a name such as Europe/Paris."
        problems.add(("policy", "budget", "timezone"), f'there is no time zone "{zone}".{hint}')
    if not problems.found:
        try:
            warn_about_policy(crew, plan, tools_known=tools_known)
        except Exception as error:  # Looking into a user's schemas must never stop a valid crew from loading.
            problems.warn(("policy",), f"not all of this could be checked: {describe(error)}.")


def _rules(plan: Plan) -> Iterator[tuple[Place, str, str, ToolRule]]:
    for pattern, rule in plan.policy.tools.items():
        yield ("policy", "tools", pattern), "*", pattern, rule
    for agent, own in plan.policy.agents.items():
        for pattern, rule in own.tools.items():
            yield ("policy", "agents", agent, "tools", pattern), agent, pattern, rule


def check_models(crew: Crew, plan: Plan, *, overridden: bool) -> None:
    models = {name: node.model.with_fallbacks() for name, node in plan.nodes.items() if node.model}
    for name, chain in models.items():
        own = name in crew.file.agents and crew.file.agents[name].model
        for model in chain if plan.policy.budget.limited and plan.nodes[name].role != "custom" else ():
            with crew.problems.at(*(("agents", name, "model") if own else ("model",))):
                if cost_of(model, 1, 1) is None:
                    raise CrewError(
                        f'the crew has a budget, and the price of "{model.name}" isn\'t known. Give the model'
                        " `price: {input_per_million_usd: ..., output_per_million_usd: ...}`."
                    )
    names = {model.name for chain in models.values() for model in chain} - {SCRIPTED}
    # A graph's own models can't be known here.
    complete = not overridden and all(node.kind != "graph" for node in plan.nodes.values())
    for index, limit in enumerate(plan.policy.rate_limits):
        place = ("policy", "rate_limits", index)
        if not (limit.max_concurrent or limit.requests_per_minute or limit.tokens_per_minute):
            crew.problems.add(place, "give max_concurrent, requests_per_minute or tokens_per_minute.")
        if complete and names and limit.model and not any(fnmatchcase(name, limit.model) for name in names):
            crew.problems.add(
                (*place, "model"), f'no agent uses "{limit.model}".' + nearest(limit.model, names)
            )
