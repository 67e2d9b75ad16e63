"""What loading does for a LangGraph project, beyond what it does for any crew with graph agents."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from langgraph.pregel import Pregel

from steadycrew.core.graph_choice import with_choices
from steadycrew.core.wire.plan import Node, Plan
from steadycrew.crew.compile.checks import check_policy
from steadycrew.crew.compile.tool_uses import ToolUse
from steadycrew.crew.file.langgraph_json import Project
from steadycrew.crew.file.problems import Problems


def build_graphs(plan: Plan, project: Project, build: Callable[[Node], Pregel[Any]]) -> None:
    """Build the project's graphs first, so that their faults are reported at their lines of its own file."""
    faults = len(project.problems.found)
    for name, agent in project.agent_names.items():
        if agent in plan.nodes and plan.nodes[agent].code == project.graphs[name].path:
            with project.problems.at("graphs", name):
                build(plan.nodes[agent])
    if len(project.problems.found) > faults:
        project.problems.raise_any()


def with_graph_choices(plan: Plan, project: Project, problems: Problems) -> Plan:
    """Let a turn choose its graph, unless the crew file has put a supervisor or routes in front of them."""
    agents = {name: agent for name, agent in project.agent_names.items() if agent in plan.nodes}
    if plan.entry not in agents.values() or plan.nodes[plan.entry].targets:
        return plan
    for agent in agents.values():
        # The client must know whether a message has guardrails to pass, before the graph is chosen.
        if len(agents) > 1 and plan.nodes[agent].guardrails.input:
            problems.add(
                ("agents", agent, "guardrails", "input"),
                "a turn may start with any of the project's graphs, so they must share their input"
                " guardrails. Move these to `guardrails` at the top of the file.",
            )
    return with_choices(plan, agents)


def warn_of_unknown_tools(plan: Plan, uses: list[ToolUse], problems: Problems) -> None:
    """A factory may give a run tools that it didn't have at loading, so a rule for one is no error."""
    doubts = Problems(problems.file, problems.lines, warnings=problems.warnings)
    check_policy(plan, uses, doubts, tools_known=True)
    problems.warnings += [
        f"{doubt} The rule applies only if a graph's factory makes such a tool for a run."
        for doubt in doubts.found
        if doubt not in problems.found
    ]
