"""Compiling a crew's checked settings to its plan. This module calls the others in this folder in turn.

One that finds a fault adds it to the source's `problems` and goes on as well as it can, so that the user
is told of every fault at once. A plan that was compiled with problems must not be run.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from langgraph.pregel import Pregel

from steadycrew.authoring.agents import AgentMiddleware
from steadycrew.authoring.builtin_tools import check_on_disk
from steadycrew.core.base import Json
from steadycrew.core.errors import CrewError
from steadycrew.core.settings.policy import AgentPolicy, BudgetSettings
from steadycrew.core.settings.sections import ModelSettings
from steadycrew.core.suggestions import nearest
from steadycrew.core.text_files import wanted
from steadycrew.core.wire.plan import Node, Pipeline, Plan, stated_defaults
from steadycrew.crew.code.graphs import first_nodes
from steadycrew.crew.code.live import LiveObjects
from steadycrew.crew.compile.automation import schedules_of, webhooks_of
from steadycrew.crew.compile.knowledge import FolderLoader, Library
from steadycrew.crew.compile.model_choice import ModelOverride
from steadycrew.crew.compile.nodes import NodeCompiler
from steadycrew.crew.compile.pipelines import PipelineCompiler
from steadycrew.crew.compile.plugins import PluginLoader, Plugins
from steadycrew.crew.compile.topology import entry_of, supervisors_of, transfer_targets
from steadycrew.crew.compile.unused_knowledge import UnusedKnowledge
from steadycrew.crew.file.problems import Place, Problems
from steadycrew.crew.file.schema import name_fault
from steadycrew.crew.file.source import CrewSource
from steadycrew.providers.catalog import split_name


class Compiler:
    """Compiles one crew, once. Nothing keeps it afterwards."""

    def __init__(self, source: CrewSource, live: LiveObjects, override: ModelOverride) -> None:
        self._source = source
        self._file = source.file
        self._problems = source.problems
        self._live = live
        self._override = override
        self._plugin_loader = PluginLoader(live.importer, source.problems)

    def compile(
        self, outer_middleware: Sequence[AgentMiddleware], script: Json | None
    ) -> tuple[Plan, Plugins]:
        """Return the plan and the plug-ins. The plan's graph agents still need `with_graphs_built`."""
        file = self._file
        self._check_names()
        plugins = self._plugin_loader.crew_plugins(file)
        self._check_functions()
        self._check_builtin_tools()

        main_name = self._main_pipeline_name()
        pipelines, teams = self._teams(main_name)
        targets = transfer_targets(file, [*file.agents, *teams], self._problems)

        middleware = [*outer_middleware, *self._plugin_loader.middleware(file.middleware, ("middleware",))]
        libraries = self._libraries(plugins)
        node_compiler = NodeCompiler(self._source, self._live, libraries, middleware)
        default_model = self._model(file.model, ("model",))
        agents: dict[str, Node] = {}
        for name, agent in file.agents.items():
            model = self._model(agent.model, ("agents", name, "model")) if agent.model else default_model
            agents[name], plugins.middleware[name] = node_compiler.compile(name, model, targets.get(name, []))
            self._check_servers(agent.mcp_servers, ("agents", name, "mcp_servers"))
        nodes = agents | teams | self._step_variants(agents)
        UnusedKnowledge(self._source, libraries, nodes).warn()

        main_pipeline = main_name if main_name in teams else None
        has_graphs = any(node.kind == "graph" for node in nodes.values())
        budget = self._budget()
        plan = Plan(
            name=self._source.name,
            description=file.description,
            entry=entry_of(file, list(nodes), main_pipeline, targets, self._problems),
            nodes=nodes,
            pipelines=pipelines,
            default_return=file.topology.default_return,
            limits=file.limits,
            retention=file.retention,
            retry=file.retry,
            timeout=file.timeout,
            # Plug-ins are left out of the plan. They are code, which no turn is pinned to, and their
            # arguments may hold secrets.
            policy=file.policy.model_copy(
                update={"rate_limiter": None, "budget": budget, "agents": self._agents_policies()}
            ),
            slots=file.context.model_copy(
                update={"token_counter": None, "eviction_strategy": file.context.eviction.use}
            ),
            session=file.session.model_copy(update={"embeddings": None, "store": None}),
            guardrails=file.guardrails,
            knowledge_tokens=file.knowledge.max_total_tokens,
            model=default_model,
            script=script,
            options={"pse": file.pse.model_dump()} if file.pse else {},
            local_steps=file.execution.local_steps,
            stated_defaults=stated_defaults(file.limits, file.session) if has_graphs else [],
            schedules=schedules_of(self._source, budget.timezone),
            notify=webhooks_of(self._source),
        )
        return plan, plugins

    def _check_names(self) -> None:
        file = self._file
        for section, names in (("agents", list(file.agents)), ("teams", list(file.teams))):
            for name in names:
                if fault := name_fault(name):
                    self._problems.add((section, name), fault)
        for name in set(file.agents) & set(file.teams):
            self._problems.add(("teams", name), "an agent has this name too. Rename one.")
        take_code = [name for name, agent in file.agents.items() if agent.type in ("custom", "graph")]
        for name in self._live.given_agents:
            if name not in take_code:
                message = f'load_crew was given "{name}", which is no custom or graph agent.'
                self._problems.add(("agents",), message + nearest(name, take_code))

    def _check_functions(self) -> None:
        if task := self._file.pse:
            for key in ("data", "verify", "normalize", "render"):
                self._plugin_loader.check_function(getattr(task, key), ("pse", key))
        self._plugin_loader.check_guardrails(self._file.guardrails, ())

    def _check_builtin_tools(self) -> None:
        for name, agent in self._file.agents.items():
            for position, entry in enumerate(agent.tools):
                with self._problems.at("agents", name, "tools", position):
                    check_on_disk(entry.use, self._file.builtin_tools, self._source.folder)

    def _budget(self) -> BudgetSettings:
        """The plan keeps the crew's time zone in its budget, where a crew file may also give it."""
        zone, budget = self._file.timezone, self._file.policy.budget
        if zone is None:
            return budget
        if "timezone" in budget.model_fields_set and budget.timezone != zone:
            message = f'a crew has one time zone, and its budget has "{budget.timezone}". Remove one.'
            self._problems.add(("timezone",), message)
        return budget.model_copy(update={"timezone": zone})

    def _agents_policies(self) -> dict[str, AgentPolicy]:
        """A rule under the import path of an agent's tool moves to the tool's name, behind any rule there."""
        policies = dict(self._file.policy.agents)
        for name in policies.keys() & self._file.agents.keys():
            rules = dict(policies[name].tools)
            for entry in self._file.agents[name].tools:
                if entry.use in rules and entry.name is None:
                    rule = rules.pop(entry.use)
                    with contextlib.suppress(CrewError):  # A tool that can't be made has been reported.
                        tool = self._live.spec_at(entry.use).name
                        rules[tool] = rule.model_copy(update=rules.get(tool, rule).stated())
            policies[name] = policies[name].model_copy(update={"tools": rules})
        return policies

    def _main_pipeline_name(self) -> str:
        """The name of the pipeline that `graph` and `connections` make. No agent or team has it."""
        file = self._file
        name = (file.graph and file.graph.name) or "pipeline"
        while name in file.agents or name in file.teams:
            name += "_"
        return name

    def _teams(self, main_name: str) -> tuple[dict[str, Pipeline], dict[str, Node]]:
        """Compile every pipeline, and a node to run each team. The main pipeline is run as a team too."""
        file = self._file
        compiler = PipelineCompiler(file, self._live.importer, self._problems)
        pipelines: dict[str, Pipeline] = {}
        nodes: dict[str, Node] = {}
        for name, team in file.teams.items():
            pipelines |= compiler.team(name, team)
            members = ", ".join(member.name for member in team.members)
            description = team.description or f"A {team.mode} team of {members}"
            nodes[name] = Node(
                name=name, role="team", description=description, return_direct=team.return_direct
            )
        has_own_start = bool(supervisors_of(file) or file.entry or file.topology.edges)
        if main := compiler.main(main_name, with_teams=not has_own_start):
            pipelines |= main
            description = (file.graph and file.graph.description) or "Runs the crew's pipeline"
            nodes[main_name] = Node(name=main_name, role="team", description=description)
        return pipelines, nodes

    def _libraries(self, plugins: Plugins) -> list[Library]:
        """The places to look for an agent's knowledge, in order."""
        settings = self._file.knowledge
        if own_loader := self._plugin_loader.plugin(settings.loader, ("knowledge", "loader"), "read"):
            loaders = [own_loader]
        else:
            folders = [self._source.path.parent / base for base in (settings.base_dir, "knowledge")]
            loaders = [FolderLoader(folder) for folder in folders if wanted(folder).is_dir()]
        return [Library(loader, self._file.timeout.file_io_seconds, plugins.counter) for loader in loaders]

    def _model(self, written: ModelSettings | None, place: Place) -> ModelSettings | None:
        chosen = self._override.apply(written)
        return self._storable_model(chosen, place) if chosen else None

    def _storable_model(self, model: ModelSettings, place: Place) -> ModelSettings:
        """Check the provider of the model and of its fallbacks, and take any secrets out of them."""
        with self._problems.at(*place):
            split_name(model)
        params, base_url = self._source.environment.withhold_secrets(model.params, model.base_url)
        fallbacks = [self._storable_model(fallback, place) for fallback in model.fallbacks]
        return model.model_copy(update={"params": params, "base_url": base_url, "fallbacks": fallbacks})

    def _step_variants(self, agents: dict[str, Node]) -> dict[str, Node]:
        """A step with `mcp_servers` runs its own copy of its agent, which has the key `agent@step`."""
        variants = {}
        for index, step in enumerate(self._file.graph.steps if self._file.graph else ()):
            if not step.mcp_servers:
                continue
            place = ("graph", "steps", index, "mcp_servers")
            self._check_servers(step.mcp_servers, place)
            node = agents.get(step.agent or step.id)
            if node is None or node.kind != "loop":
                self._problems.add(place, "only a step that runs an llm agent can add MCP servers.")
                continue
            servers = list(dict.fromkeys([*node.mcp_servers, *step.mcp_servers]))
            variants[f"{node.name}@{step.id}"] = node.model_copy(update={"mcp_servers": servers})
        return variants

    def _check_servers(self, names: list[str], place: Place) -> None:
        for index, name in enumerate(names):
            if name not in self._file.mcp_servers:
                remedy = nearest(name, self._file.mcp_servers) or " Define it under mcp_servers at the top."
                self._problems.add((*place, index), f'there is no MCP server "{name}".{remedy}')


def with_graphs_built(plan: Plan, build: Callable[[Node], Pregel[Any]], problems: Problems) -> Plan:
    """Build each graph agent's graph, and return a plan that says which nodes each one starts with.

    This is apart from `Compiler`, because a graph's factory may ask for the `Crew`, which needs a plan.
    """
    nodes = dict(plan.nodes)
    for name, node in plan.nodes.items():
        if node.role == "graph" and node.code is not None:
            with problems.at("agents", name, "graph"):
                nodes[name] = node.model_copy(update={"first_nodes": first_nodes(build(node))})
    return plan.edited(nodes=nodes)


def unbound_agents(plan: Plan) -> list[str]:
    """A message for each agent that lacks its model or code. Such a crew is valid, but can't be served."""
    messages = []
    for key, node in plan.nodes.items():
        if key != node.name:
            continue  # A step's copy of an agent lacks only what the agent itself lacks.
        if node.kind == "loop" and node.model is None:
            messages.append(f'agent "{key}" has no model. Set `model`, or pass --model.')
        elif node.kind == "graph" and node.code is None:
            setting = "handler" if node.role == "custom" else "graph"
            messages.append(
                f'agent "{key}" has no code. Set its `{setting}`, or pass it in load_crew(agents=...).'
            )
    return messages
