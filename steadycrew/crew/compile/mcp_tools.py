"""Adding the tools of MCP servers to a plan, once a worker has connected and learnt what they are."""

from __future__ import annotations

from collections.abc import Mapping

from steadycrew.core.wire.plan import Plan, ToolSpec
from steadycrew.crew.code.live import MCP_PREFIX
from steadycrew.crew.compile.nodes import is_reserved_tool_name
from steadycrew.crew.file.problems import Problems


def servers_used(plan: Plan) -> list[str]:
    return sorted({server for node in plan.nodes.values() for server in node.mcp_servers})


def with_mcp_tools(plan: Plan, offered: Mapping[str, list[ToolSpec]], problems: Problems) -> Plan:
    """The plan in which each agent has what its servers offer, in place of any MCP tools that it had."""
    nodes = {}
    for key, node in plan.nodes.items():
        specs = {spec.name: spec for spec in node.tools if not spec.source.startswith(MCP_PREFIX)}
        for server in node.mcp_servers:
            for spec in offered[server]:
                if spec.name in specs or is_reserved_tool_name(spec.name):
                    problems.add(
                        ("agents", node.name, "mcp_servers"),
                        f'the tool name "{spec.name}" is taken. Give the server a `prefix`.',
                    )
                specs[spec.name] = spec
        nodes[key] = node.model_copy(update={"tools": list(specs.values())})
    return plan.edited(nodes=nodes)
