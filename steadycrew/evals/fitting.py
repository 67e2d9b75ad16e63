"""Checking cases against a crew before any runs. A misspelt tool under `not_called` would always pass."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from difflib import get_close_matches

from steadycrew.cases.format import Case
from steadycrew.cases.reading import CaseInFile
from steadycrew.cases.to_seed import request_of
from steadycrew.core.errors import CrewError, UsageError
from steadycrew.core.graph_choice import starting_agent
from steadycrew.core.requests import check_request
from steadycrew.core.suggestions import nearest
from steadycrew.crew.code.calling import takes
from steadycrew.crew.code.graph_tools import tools_within
from steadycrew.crew.crew import Crew
from steadycrew.crew.file.problems import Place

# How alike two names must be for one to be taken as a misspelling of the other.
_MISSPELT = 0.85


def check_cases_fit(crew: Crew, cases: Sequence[CaseInFile], *, has_all_tools: bool) -> None:
    """Raises `CrewError` with every fault. The tools of MCP servers come only with a worker."""
    nodes = crew.plan.nodes.values()
    agents = {node.name for node in nodes}
    tools = {tool.name for node in nodes for tool in node.tools}
    tools.update(*(tools_within(crew.graph(node)) for node in nodes if node.role == "graph" and node.code))
    # Under pytest each case is checked alone, and must not be blamed for an earlier one's faults.
    found: list[str] = []
    cases = [replace(one, problems=replace(one.problems, found=found)) for one in cases]
    for one in cases:
        for place, agent in _agents_named(one.case):
            if agent not in agents:
                one.problems.add(
                    (one.index, *place), f'the crew has no agent "{agent}".' + nearest(agent, agents)
                )
        known = tools | _maybe_called_by_code(crew, one.case, tools)
        for place, tool in _tools_named(one.case) if has_all_tools else ():
            if tool not in known:
                one.problems.add(
                    (one.index, *place), f'the crew has no tool "{tool}".' + nearest(tool, known)
                )
        _check_request(crew, one)
        if path := one.case.expect.check:
            with one.problems.at(one.index, "expect", "check"):
                if not takes(crew.code.function(path), 1):
                    raise CrewError(f'"{path}" must take one argument, the turn.')
    for one in cases:
        one.problems.raise_any()


def _maybe_called_by_code(crew: Crew, case: Case, tools: set[str]) -> set[str]:
    """Code can call a tool that the crew doesn't list. A case vouches for one by giving it an outcome."""
    plan = crew.plan
    has_code = any(node.kind == "graph" or node.has_middleware for node in plan.nodes.values())
    if not (has_code or any(edge.runs_code for one in plan.pipelines.values() for edge in one.edges)):
        return set()
    named = {one.tool for one in case.tools} | {one.tool for one in case.expect.withheld or ()}
    return {name for name in named if not get_close_matches(name, tools, cutoff=_MISSPELT)}


def _check_request(crew: Crew, one: CaseInFile) -> None:
    try:
        check_request("case", request_of(one.case), takes_input=crew.plan.is_verified_task)
        starting_agent(crew.plan, one.case.context)
    except UsageError as error:
        one.problems.add((one.index,), error.message)


def _agents_named(case: Case) -> Iterator[tuple[Place, str]]:
    """The history is left out, since it may well name an agent that has gone."""
    for index, agent in enumerate(case.expect.agents or ()):
        yield ("expect", "agents", index), agent
    for agent in case.graph_states:
        yield ("graph_states", agent), agent


def _tools_named(case: Case) -> Iterator[tuple[Place, str]]:
    expect = case.expect
    lists: dict[Place, list[str | None]] = {
        ("tools",): [one.tool for one in case.tools],
        # An interrupt may call its action anything.
        ("decisions",): [None if one.kind == "interrupt" else one.tool for one in case.decisions],
        ("expect", "calls"): [one.tool for one in expect.calls or ()],
        ("expect", "not_called"): [*expect.not_called],
        ("expect", "withheld"): [one.tool for one in expect.withheld or ()],
    }
    actions = {one.tool for one in case.decisions if one.kind == "interrupt"}
    lists["expect", "approvals"] = [
        None if one.tool in actions else one.tool for one in expect.approvals or ()
    ]
    for place, names in lists.items():
        yield from (((*place, index), name) for index, name in enumerate(names) if name)
