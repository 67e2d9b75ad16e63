"""Listing which agent can call which tool, for the checks of the policy."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from langchain_core.tools import BaseTool
from langgraph.pregel import Pregel

from steadycrew.core.settings.policy import ToolRule
from steadycrew.core.wire.plan import Node, Plan
from steadycrew.crew.code.graph_tools import tools_within
from steadycrew.crew.code.live import MCP_PREFIX, LiveObjects
from steadycrew.crew.code.named_tools import RENAMED, original_name


@dataclass(frozen=True)
class ToolUse:
    """One tool that one agent can call."""

    agent: str
    name: str
    # None if a graph agent lists the tool, but it wasn't found in the graph. The graph may then call
    # another tool of that name, with other arguments.
    tool: BaseTool | None
    # What the whole policy says about this agent's calls of the tool.
    rule: ToolRule
    # Whether the tool needs approval when the policy doesn't say.
    gated_by_default: bool
    # Whether the calls are made by the user's code, in a graph or a custom agent.
    called_by_code: bool
    # Whether such code lists the tool, with no sign that it calls it in a way that the policy can see.
    is_only_listed: bool
    # The tool's own name, where the crew file may have given it another.
    original_name: str | None = None


def tool_uses(plan: Plan, live: LiveObjects, graph_of: Callable[[Node], Pregel[Any]]) -> list[ToolUse]:
    uses = []
    for node in plan.nodes.values():
        sources = {spec.name: spec.source for spec in node.tools}
        tools: dict[str, BaseTool | None]
        if node.role == "graph":
            tools = dict.fromkeys(sources)
            if node.first_nodes:  # This is empty if the agent has no graph, or it couldn't be built.
                tools |= tools_within(graph_of(node))
        else:
            tools = {name: live.tools.get(source) for name, source in sources.items()}
        uses += [
            ToolUse(
                agent=node.name,
                name=name,
                tool=tool,
                rule=plan.policy.rule(node.name, name),
                gated_by_default=live.can_run_code(sources.get(name, "")),
                called_by_code=node.kind == "graph",
                is_only_listed=bool(node.first_nodes)
                and (tool is None or _is_plain_function(node, name, live)),
                original_name=original_name(sources.get(name, ""), live),
            )
            for name, tool in tools.items()
        ]
    return uses


def _is_plain_function(node: Node, name: str, live: LiveObjects) -> bool:
    """Whether a custom agent lists a plain function. It isn't handed its tools, so it can only call that."""
    if node.role != "custom" or not node.code:
        return False
    path = next(spec.source for spec in node.tools if spec.name == name).partition(RENAMED)[0]
    is_imported = (":" in path or "." in path) and not path.startswith(MCP_PREFIX)
    return is_imported and inspect.isroutine(live.importer.resolve(path))
