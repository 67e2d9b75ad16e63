"""A loaded crew: its plan, and the way to the Python objects that the plan names."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.tools import BaseTool
from langgraph.graph import START, StateGraph
from langgraph.pregel import Pregel

from steadycrew.core.base import Json
from steadycrew.core.errors import NotFoundError
from steadycrew.core.settings.sections import ModelSettings
from steadycrew.core.suggestions import nearest
from steadycrew.core.wire.plan import Node, Plan, ToolSpec
from steadycrew.crew.code.graph_factories import GraphFactory
from steadycrew.crew.code.graphs import graph_of_llm_agent
from steadycrew.crew.code.live import LiveObjects
from steadycrew.crew.code.store_index import search_index
from steadycrew.crew.compile.checks import check_policy
from steadycrew.crew.compile.compiler import unbound_agents
from steadycrew.crew.compile.mcp_tools import servers_used, with_mcp_tools
from steadycrew.crew.compile.plugins import Plugins
from steadycrew.crew.compile.project import warn_of_unknown_tools
from steadycrew.crew.compile.tool_uses import tool_uses
from steadycrew.crew.drawing import mermaid
from steadycrew.crew.file.source import CrewSource


class Crew:
    """What `load_crew` returns.

    Its public members are `name`, `version`, `unbound`, `warnings`, `describe`, `draw` and `native_graph`.
    The others are for the worker, and may change.
    """

    def __init__(
        self, source: CrewSource, plan: Plan, plugins: Plugins, live: LiveObjects, *, was_given_objects: bool
    ) -> None:
        self.name = source.name
        # A message for each agent that still lacks its code or its model. A worker refuses such a crew.
        self.unbound = unbound_agents(plan)
        # The plan as this process loaded it. A running turn may be pinned to another one.
        self.plan = plan
        self.plugins = plugins
        self.folder = source.folder
        self.file = source.file
        self.environment = source.environment
        self.problems = source.problems
        self.code = live.importer
        self.is_project = source.project is not None
        # With this, the store of a graph can search by meaning.
        self.search_index = search_index(source, live.importer, plugins.embeddings)
        self._live = live
        self._was_given_objects = was_given_objects

    # The public API

    @property
    def version(self) -> str:
        """A hash of the YAML, prompts and knowledge. A turn keeps the version that it began with."""
        return self.plan.version

    @property
    def warnings(self) -> list[str]:
        """The things in the crew that are valid but probably mistakes, each with its file and line.

        Those about the tools of an MCP server are added once a worker has connected to it.
        """
        return list(self.problems.warnings)

    def describe(self) -> Json:
        """The crew as JSON: its agents, with their models, tools, routes and graph nodes."""
        agents = {
            key: {
                "type": node.role,
                "description": node.description,
                "model": node.model.name if node.model else None,
                "tools": [tool.name for tool in node.tools],
                "transfers_to": node.targets,
                "knowledge": list(node.knowledge),
                "nodes": self._inner_nodes(key, node),
            }
            for key, node in self.plan.nodes.items()
        }
        return {
            "name": self.name,
            "version": self.version,
            "entry": self.plan.entry,
            "agents": agents,
            "unbound": self.unbound,
        }

    def _inner_nodes(self, key: str, node: Node) -> list[str]:
        if node.role == "graph" and node.code:
            return sorted(name for name in self.graph(node).nodes if name != START)
        if key in self.plan.pipelines:
            return [stage.id for stage in self.plan.pipelines[key].stages]
        return []

    def draw(self) -> str:
        """The crew as a Mermaid flowchart."""
        graphs = {
            key: self.graph(node)
            for key, node in self.plan.nodes.items()
            if node.role == "graph" and node.code
        }
        return mermaid(self.plan, graphs)

    def native_graph(self, agent: str) -> StateGraph[Any]:
        """An `llm` agent as an uncompiled graph with the nodes `agent` and `tools`, for you to extend."""
        llm_agents = {name: node for name, node in self.plan.nodes.items() if node.kind == "loop"}
        if agent not in llm_agents:
            raise NotFoundError(f'The crew has no llm agent "{agent}".' + nearest(agent, llm_agents))
        node = llm_agents[agent]
        return graph_of_llm_agent(node, self._live.crew_model(node), self._live.tools_of(node))

    # For a running turn. The specs, nodes and settings may be from an older plan that the turn is pinned to.

    @property
    def tools(self) -> Mapping[str, BaseTool]:
        """The tools that have been made so far, by source."""
        return self._live.tools

    def tool(self, spec: ToolSpec) -> BaseTool:
        return self._live.tool_at(spec.source)

    def spec_at(self, source: str) -> ToolSpec:
        """The tool as this process's code defines it, which may differ from a pinned plan's spec."""
        return self._live.spec_at(source)

    def can_run_code(self, source: str) -> bool:
        """Whether this is a built-in tool that could run any code.

        Such a tool needs approval unless the policy sets its `approval`.
        """
        return self._live.can_run_code(source)

    def model(self, plan: Plan, settings: ModelSettings, agent: str) -> BaseChatModel:
        return self._live.model(settings, agent, plan.script)

    def handler(self, node: Node) -> Any:
        """A custom agent's `BaseAgent`, or its plain function."""
        return self._live.handler(node)

    def graph(self, node: Node) -> Pregel[Any]:
        """A graph agent's compiled graph. If the agent has a `graph_factory`, this one is never run."""
        return self._live.graph(node, crew=self)

    def graph_factory(self, node: Node) -> GraphFactory | None:
        return self._live.factory(node, crew=self)

    # For a worker that is starting

    @property
    def has_users_code(self) -> bool:
        """Whether a module that the crew names has been imported, or `load_crew` was given objects."""
        return self._was_given_objects or self.code.has_imported_users_code

    def before_importing_code(self, callback: Callable[[], None]) -> None:
        """Call `callback` before each later import of a module that the crew names, replacing any other hook.

        Code can be imported long after loading, such as for a turn that is pinned to an older plan.
        """
        self.code.before_import = callback

    async def add_mcp_tools(self, list_tools: Callable[[str], Awaitable[Sequence[BaseTool]]]) -> None:
        """Give the agents the tools of their MCP servers, which changes the crew's plan and version.

        `list_tools` gets the name of each server in use, and returns its tools or raises `CrewError`. The
        faults of all the servers are raised together, as one `CrewError`.
        """
        servers = servers_used(self.plan)
        if not servers:
            return
        self.problems.found.clear()  # An earlier worker may have failed to reach a server.
        offered: dict[str, list[ToolSpec]] = {}
        for server in servers:
            with self.problems.at("mcp_servers", server):
                offered[server] = [self._live.add_mcp_tool(server, tool) for tool in await list_tools(server)]
        self.problems.raise_any()
        self.plan = with_mcp_tools(self.plan, offered, self.problems)
        self._live.forget_graphs()  # Their factories were called without these tools.
        self.check_policy(has_all_tools=True)
        self.problems.raise_any()

    def check_policy(self, *, has_all_tools: bool) -> None:
        """Add the policy's faults to `problems`. The tools of MCP servers come only with a worker."""
        plan = self.plan
        uses = tool_uses(plan, self._live, self.graph)
        factories = [self.graph_factory(node) for node in plan.nodes.values() if node.first_nodes]
        tools_vary = any(factory and factory.depends_on_the_run for factory in factories)
        check_policy(plan, uses, self.problems, tools_known=has_all_tools and not tools_vary)
        if has_all_tools and tools_vary:
            warn_of_unknown_tools(plan, uses, self.problems)

    def pace_script(self, word_seconds: float) -> None:
        """Have the scripted model stream as a real one does, and not all at once."""
        self._live.script_word_seconds = word_seconds
