"""Making the live Python objects that a plan names: tools, models, custom agents and graphs.

A plan is plain data, and holds only their names and import paths. Each object is made when it is first asked
for, and then kept for every turn. The node that asks may be from an older plan that a turn is pinned to.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.tools import BaseTool
from langgraph.pregel import Pregel

from steadycrew.authoring import builtin_tools
from steadycrew.authoring.agents import AgentConfig, BaseAgent
from steadycrew.authoring.builtin_tools.attachments import read_attachment
from steadycrew.authoring.builtin_tools.session import SESSION_TOOLS
from steadycrew.core.base import Json
from steadycrew.core.errors import AgentError, CrewError, ModelError
from steadycrew.core.settings.sections import ModelSettings
from steadycrew.core.suggestions import nearest
from steadycrew.core.wire.plan import BOUND, SCRIPTED, Node, ToolSpec
from steadycrew.crew.code.crew_model import CrewModel
from steadycrew.crew.code.graph_factories import GraphFactory, unknown_graph
from steadycrew.crew.code.graphs import build_graph, is_factory
from steadycrew.crew.code.importing import Importer
from steadycrew.crew.code.models import ProviderClients
from steadycrew.crew.code.script import Script, ScriptedModel
from steadycrew.crew.code.tools import as_tool, spec_of
from steadycrew.crew.file.source import CrewSource

# A tool's "source" says where it comes from. It is a built-in tool's name, an import path, or
# "mcp:<server>/<tool>".
MCP_PREFIX = "mcp:"


class LiveObjects:
    """Makes and keeps one crew's tools, models, custom agents and graphs."""

    def __init__(
        self,
        source: CrewSource,
        importer: Importer,
        given_agents: Mapping[str, Any],
        given_model: BaseChatModel | None,
        script: Json | None,
    ) -> None:
        self.importer = importer
        # The agents that were passed to `load_crew` as objects, by name.
        self.given_agents = dict(given_agents)
        # Every tool that has been made or added so far, by source.
        self.tools: dict[str, BaseTool] = {}
        self.script_word_seconds = 0.0
        self._source = source
        self._given_model = given_model
        self._script = script
        self._specs: dict[str, ToolSpec] = {}
        self._clients = ProviderClients(source.environment)
        # These two are keyed by an agent's name and import path, since an older plan may have another path.
        self._handlers: dict[tuple[str, str | None], Any] = {}
        self._graphs: dict[tuple[str, str | None], Pregel[Any]] = {}

    # Tools

    def tool_at(self, source: str) -> BaseTool:
        if source not in self.tools:
            self.tools[source] = self._make_tool(source)
        return self.tools[source]

    def spec_at(self, source: str) -> ToolSpec:
        if source not in self._specs:
            self._specs[source] = spec_of(self.tool_at(source), source)
        return self._specs[source]

    def tools_of(self, node: Node) -> list[BaseTool]:
        return [self.tool_at(spec.source) for spec in node.tools]

    def add_mcp_tool(self, server: str, tool: BaseTool) -> ToolSpec:
        source = f"{MCP_PREFIX}{server}/{tool.name}"
        self.tools[source] = tool
        return self.spec_at(source)

    def can_run_code(self, source: str) -> bool:
        return builtin_tools.can_run_code(source, self._source.file.builtin_tools, self._source.folder)

    def _make_tool(self, source: str) -> BaseTool:
        if source in builtin_tools.NAMES:
            return builtin_tools.builtin_tool(source, self._source.file.builtin_tools, self._source.folder)
        if source == read_attachment.name:
            return read_attachment
        if source in SESSION_TOOLS:
            return as_tool(SESSION_TOOLS[source], source)
        if source.startswith(MCP_PREFIX) and "/" in source:
            raise CrewError("no MCP server of the crew offers it.")
        if ":" not in source and "." not in source:
            built_in = nearest(source, [*builtin_tools.NAMES, *SESSION_TOOLS, read_attachment.name])
            raise CrewError(
                f'there is no built-in tool "{source}". For your own, write tools:{source}.{built_in}'
            )
        return as_tool(self.importer.resolve(source), source)

    # Models

    def model(self, settings: ModelSettings, agent: str, script: Json | None) -> BaseChatModel:
        """The model that `settings` describes. If it is the scripted one, it has the rules for `agent`."""
        if settings.name == SCRIPTED:
            rules = Script.model_validate({agent: (script or {}).get(agent, [])}).root[agent]
            return ScriptedModel(rules=rules, agent=f'"{agent}"', word_seconds=self.script_word_seconds)
        if not settings.name.startswith(BOUND):
            return self._clients.get(settings)
        if self._given_model is None:
            raise ModelError(
                "The turn began with a model object, and this worker was given none. Pass it to load_crew."
            )
        return self._given_model

    def crew_model(self, node: Node) -> CrewModel:
        """The model object to hand to the agent's own code."""

        def direct_model() -> BaseChatModel:
            if node.model is None:
                raise ModelError(f'Agent "{node.name}" has no model. Set `model`, or pass --model.')
            return self.model(node.model, node.name, self._script)

        return CrewModel(agent=node.name, direct_model=direct_model)

    # Custom agents and graphs

    def handler(self, node: Node) -> Any:
        """A custom agent's `BaseAgent`, or its plain function."""
        key = (node.name, node.code)
        if key not in self._handlers:
            self._handlers[key] = self._make_handler(node)
        return self._handlers[key]

    def graph(self, node: Node, crew: object) -> Pregel[Any]:
        """A graph agent's compiled graph. `crew` is only passed on, to a factory that asks for it."""
        key = (node.name, node.code)
        if key not in self._graphs:
            self._graphs[key] = self._make_graph(node, crew)
        return self._graphs[key]

    def factory(self, node: Node, crew: object) -> GraphFactory | None:
        """What makes the agent's graph anew for each run. Only a LangGraph project's agents can have one."""
        if self._source.project is None or node.role != "graph" or node.code in (None, BOUND):
            return None
        found = self._code_of(node)
        return GraphFactory(found, self._offered(node, crew)) if is_factory(found) else None

    def forget_graphs(self) -> None:
        """Have each graph built again when it is next asked for."""
        self._graphs.clear()

    def _code_of(self, node: Node) -> Any:
        if node.code != BOUND:
            return self.importer.resolve(str(node.code))
        if node.name not in self.given_agents:
            raise AgentError(f'This worker has no code for "{node.name}". Pass it in load_crew(agents=...).')
        return self.given_agents[node.name]

    def _offered(self, node: Node, crew: object) -> dict[str, Callable[[], Any]]:
        return {
            "model": lambda: self.crew_model(node),
            "tools": lambda: self.tools_of(node),
            "crew": lambda: crew,
        }

    def _make_graph(self, node: Node, crew: object) -> Pregel[Any]:
        factory = self.factory(node, crew)
        if factory is None:
            offered = {**self._offered(node, crew), "config": lambda: {"configurable": {}}}
            return build_graph(self._code_of(node), offered, self.importer.blame)
        try:
            return factory.sample()
        except CrewError:
            raise
        except (Exception, SystemExit) as error:
            cause = self.importer.blame(error)
        if not factory.depends_on_the_run:
            raise CrewError(f"the graph can't be built: {cause}. Mend its factory.")
        self._source.problems.warn(
            (),
            f'the graph "{node.name}" is not checked until it runs. Its factory, given an empty config,'
            f" raised {cause}.",
        )
        return unknown_graph()

    def _make_handler(self, node: Node) -> Any:
        found = self._code_of(node)
        model_name = node.model.name if node.model else None
        config = AgentConfig(node.name, node.role, node.description, model_name, bool(node.knowledge))
        if isinstance(found, type) and issubclass(found, BaseAgent):
            found = self._instantiate(found, {"config": config, "llm": self.crew_model(node)})
        if isinstance(found, BaseAgent):
            # An agent that was made with a config of its own keeps it.
            found.config = found.config if found.name else config
        elif not callable(found) or isinstance(found, type):
            raise CrewError(f"this must be a BaseAgent, its class or a function, not {found!r:.80}.")
        return found

    def _instantiate(self, agent_class: Any, offered: dict[str, Any]) -> Any:
        """Call the class with those of the `offered` arguments that its constructor names."""
        wanted = inspect.signature(agent_class).parameters
        try:
            return agent_class(**{name: value for name, value in offered.items() if name in wanted})
        except Exception as error:
            raise CrewError(
                f"the agent can't be made: {self.importer.blame(error)}. Name an instance instead."
            ) from None
