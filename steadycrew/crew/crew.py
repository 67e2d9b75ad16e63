"""A loaded crew: its plan, and the Python objects that the plan names."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

from langchain_core.embeddings import Embeddings
from langchain_core.language_models import BaseChatModel
from langchain_core.tools import BaseTool

from steadycrew.authoring import builtin_tools
from steadycrew.authoring.agents import AgentConfig, AgentMiddleware, BaseAgent
from steadycrew.authoring.builtin_tools.session import SESSION_TOOLS
from steadycrew.authoring.plugins import CharacterCounter, RateLimiter, SessionStore, TokenCounter
from steadycrew.core.base import Json
from steadycrew.core.errors import AgentError, CrewError, ModelError, NotFoundError
from steadycrew.core.eviction import EvictionStrategy
from steadycrew.core.settings.sections import ModelSettings
from steadycrew.core.suggestions import nearest
from steadycrew.core.wire.plan import BOUND, SCRIPTED, Node, Plan, ToolSpec
from steadycrew.crew.code.graphs import CrewModel, compiled, native_graph
from steadycrew.crew.code.importing import Code
from steadycrew.crew.code.models import Clients
from steadycrew.crew.code.script import Script, ScriptedModel
from steadycrew.crew.code.tools import as_tool, spec_of
from steadycrew.crew.drawing import mermaid
from steadycrew.crew.file.environment import Environment
from steadycrew.crew.file.problems import Problems
from steadycrew.crew.file.schema import CrewFile

if TYPE_CHECKING:
    from langgraph.graph import StateGraph
    from langgraph.pregel import Pregel

MCP = "mcp:"


@dataclass
class Plugins:
    counter: TokenCounter = field(default_factory=CharacterCounter)
    eviction: EvictionStrategy | None = None
    embeddings: Embeddings | None = None
    store: SessionStore | None = None
    limiter: RateLimiter | None = None
    middleware: dict[str, Sequence[AgentMiddleware]] = field(default_factory=dict)

    def closable(self) -> list[Any]:
        """Those that have a `close` or an `aclose`, once each. Stores come first, so that they close last."""
        every = [self.store, self.embeddings, self.limiter, self.counter, *chain(*self.middleware.values())]
        return list(
            {id(one): one for one in every if hasattr(one, "close") or hasattr(one, "aclose")}.values()
        )


class Crew:
    """What `load_crew` returns. `unbound` lists the agents that still lack code or a model.

    Public are `name`, `version`, `unbound`, `warnings`, `describe`, `draw` and `native_graph`. The rest is
    the worker's.
    """

    plan: Plan

    def __init__(
        self,
        name: str,
        folder: Path,
        file: CrewFile,
        environment: Environment,
        problems: Problems,
        objects: Mapping[str, Any],
        model: BaseChatModel | None,
        middleware: Sequence[AgentMiddleware],
        before_import: Callable[[], None],
    ) -> None:
        self.name = name
        self.folder = folder
        self.unbound: list[str] = []
        self.file = file
        self.problems = problems
        self.environment = environment
        self.code = Code(name, folder, file.python_path, before_import)
        self._was_given_objects = bool(objects or middleware) or model is not None
        self.plugins = Plugins()
        self.objects = dict(objects)
        self.nodes: dict[str, Node] = {}
        self.tools: dict[str, BaseTool] = {}
        self._specs: dict[str, ToolSpec] = {}
        self._model = model
        self._clients = Clients(environment)
        self._agents: dict[tuple[str, str | None], Any] = {}

    @property
    def version(self) -> str:
        """A hash of the YAML, prompts and knowledge. A turn keeps the version that it began with."""
        return self.plan.version

    @property
    def warnings(self) -> list[str]:
        """What is valid and probably a mistake, each with its file and line.

        Those about the tools of an MCP server are added once a worker has connected to it.
        """
        return list(self.problems.warnings)

    @property
    def has_users_code(self) -> bool:
        """Whether a module that the crew names has been imported, or `load_crew` was given objects."""
        return self._was_given_objects or self.code.has_imported_users_code

    def before_importing_code(self, callback: Callable[[], None]) -> None:
        """Call `callback` before each later import of a module that the crew names, replacing any other hook.

        Code can be imported long after loading, such as for a turn that is pinned to an older plan.
        """
        self.code.before_import = callback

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
            return sorted(name for name in self.graph(node).nodes if name != "__start__")
        return [stage.id for stage in self.plan.pipelines[key].stages] if key in self.plan.pipelines else []

    def draw(self) -> str:
        """The crew as a Mermaid flowchart."""
        graphs = {
            key: self.graph(node)
            for key, node in self.plan.nodes.items()
            if node.role == "graph" and node.code
        }
        return mermaid(self.plan, graphs)

    def native_graph(self, agent: str) -> StateGraph[Any]:
        """An `llm` agent as an uncompiled graph with the nodes `agent` and `tools`, to extend."""
        loops = {name: node for name, node in self.nodes.items() if node.kind == "loop"}
        if agent not in loops:
            raise NotFoundError(f'The crew has no llm agent "{agent}".' + nearest(agent, loops))
        return native_graph(self, loops[agent])

    def tool(self, spec: ToolSpec) -> BaseTool:
        return self.tool_at(spec.source)

    def tool_at(self, source: str) -> BaseTool:
        if source not in self.tools:
            self.tools[source] = self._make_tool(source)
        return self.tools[source]

    def spec_at(self, source: str) -> ToolSpec:
        if source not in self._specs:
            self._specs[source] = spec_of(self.tool_at(source), source)
        return self._specs[source]

    def _make_tool(self, source: str) -> BaseTool:
        if source in builtin_tools.NAMES:
            return builtin_tools.builtin_tool(source, self.file.builtin_tools, self.folder)
        if source in SESSION_TOOLS:
            return as_tool(SESSION_TOOLS[source], source)
        if source.startswith(MCP) and "/" in source:
            raise CrewError("no MCP server of the crew offers it.")
        if ":" not in source and "." not in source:
            built_in = nearest(source, [*builtin_tools.NAMES, *SESSION_TOOLS])
            raise CrewError(
                f'there is no built-in tool "{source}". For your own, write tools:{source}.{built_in}'
            )
        return as_tool(self.code.resolve(source), source)

    def model(self, plan: Plan, settings: ModelSettings, agent: str) -> BaseChatModel:
        if settings.name == SCRIPTED:
            rules = Script.model_validate({agent: (plan.script or {}).get(agent, [])}).root[agent]
            return ScriptedModel(rules=rules, agent=f'"{agent}"')
        if not settings.name.startswith(BOUND):
            return self._clients.get(settings)
        if self._model is None:
            raise ModelError(
                "The turn began with a model object, and this worker was given none. Pass it to load_crew."
            )
        return self._model

    def _code_of(self, node: Node) -> Any:
        if node.code != BOUND:
            return self.code.resolve(str(node.code))
        if node.name not in self.objects:
            raise AgentError(f'This worker has no code for "{node.name}". Pass it in load_crew(agents=...).')
        return self.objects[node.name]

    def handler(self, node: Node) -> Any:
        """A custom agent's `BaseAgent`, or its plain function."""
        if (node.name, node.code) not in self._agents:
            found = self._code_of(node)
            model = node.model.name if node.model else None
            config = AgentConfig(node.name, node.role, node.description, model, bool(node.knowledge))
            if isinstance(found, type) and issubclass(found, BaseAgent):
                found = self._instantiate(found, config)
            if isinstance(found, BaseAgent):
                found.config = found.config if found.name else config
            elif not callable(found) or isinstance(found, type):
                raise CrewError(f"this must be a BaseAgent, its class or a function, not {found!r:.80}.")
            self._agents[node.name, node.code] = found
        return self._agents[node.name, node.code]

    def _instantiate(self, agent_class: Any, config: AgentConfig) -> Any:
        offered = {"config": config, "llm": CrewModel(crew=self, agent=config.name)}
        wanted = inspect.signature(agent_class).parameters
        try:
            return agent_class(**{name: value for name, value in offered.items() if name in wanted})
        except Exception as error:
            raise CrewError(
                f"the agent can't be made: {self.code.blame(error)}. Name an instance instead."
            ) from None

    def graph(self, node: Node) -> Pregel[Any]:
        if (node.name, node.code) not in self._agents:
            offered = {
                "model": lambda: CrewModel(crew=self, agent=node.name),
                "tools": lambda: [self.tool(spec) for spec in node.tools],
                "crew": lambda: self,
                "config": lambda: {"configurable": {}},
            }
            self._agents[node.name, node.code] = compiled(self._code_of(node), offered, self.code.blame)
        graph: Pregel[Any] = self._agents[node.name, node.code]
        return graph

    def forget_graphs(self) -> None:
        """Have factories called again, once MCP servers have added to the tools."""
        self._agents = {key: made for key, made in self._agents.items() if self.nodes[key[0]].role != "graph"}
