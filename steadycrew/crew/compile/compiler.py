"""Compiling a checked crew file to its plan."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from steadycrew.authoring.agents import AgentMiddleware
from steadycrew.core.base import Json
from steadycrew.core.errors import CrewError
from steadycrew.core.eviction import BUILT_IN
from steadycrew.core.settings.sections import ModelSettings, PluginSettings
from steadycrew.core.suggestions import nearest
from steadycrew.core.wire.plan import Node, Pipeline, Plan
from steadycrew.crew.code.graphs import first_nodes
from steadycrew.crew.code.models import split_name
from steadycrew.crew.compile.knowledge import FolderLoader, Library
from steadycrew.crew.compile.nodes import TRANSFER, NodeCompiler, check_guardrails, middleware_from
from steadycrew.crew.compile.pipelines import FlowCompiler
from steadycrew.crew.crew import Crew
from steadycrew.crew.file.problems import Place
from steadycrew.crew.file.schema import NAME, NAME_RULE

ChooseModel = Callable[[ModelSettings | None], ModelSettings | None]
_TOOL_NAME_CHARS = 64


class Compiler:
    def __init__(
        self, crew: Crew, choose: ChooseModel, middleware: Sequence[AgentMiddleware], script: Json | None
    ) -> None:
        self._crew = crew
        self._file = crew.file
        self._problems = crew.problems
        self._choose = choose
        self._middleware = middleware
        self._script = script
        self._supervisors = [name for name, agent in crew.file.agents.items() if agent.type == "supervisor"]

    def compile(self) -> Plan:
        crew, file = self._crew, self._file
        self._check_names()
        self._load_plugins()
        check_guardrails(crew, file.guardrails, ())
        pipelines, teams = self._flows()
        targets = self._targets([*file.agents, *teams])
        shared = [*self._middleware, *middleware_from(crew, file.middleware, ("middleware",))]
        compiler = NodeCompiler(crew, self._libraries(), shared)
        default = self._model(file.model, ("model",))
        for name, agent in file.agents.items():
            model = self._model(agent.model, ("agents", name, "model")) if agent.model else default
            crew.nodes[name] = compiler.compile(name, agent, model, targets.get(name, []))
            self._check_servers(agent.mcp_servers, ("agents", name, "mcp_servers"))
        self._bind_code()
        crew.nodes |= teams | self._step_variants()
        return Plan(
            name=crew.name,
            description=file.description,
            entry=self._entry(teams, targets),
            nodes=crew.nodes,
            pipelines=pipelines,
            default_return=file.topology.default_return,
            limits=file.limits,
            retry=file.retry,
            timeout=file.timeout,
            # Plug-ins are code, so a turn isn't pinned to them, and their arguments may hold secrets.
            policy=file.policy.model_copy(update={"rate_limiter": None}),
            slots=file.context.model_copy(update={"token_counter": None}),
            session=file.session.model_copy(update={"embeddings": None, "store": None}),
            guardrails=file.guardrails,
            knowledge_tokens=file.knowledge.max_total_tokens,
            model=default,
            script=self._script,
            options={"pse": file.pse.model_dump()} if file.pse else {},
            local_steps=file.execution.local_steps,
        )

    def _check_names(self) -> None:
        file = self._file
        for section in ("agents", "teams"):
            for name in getattr(file, section):
                if not NAME.fullmatch(name):
                    self._problems.add((section, name), f"a name must {NAME_RULE}.")
        for name in set(file.agents) & set(file.teams):
            self._problems.add(("teams", name), "an agent has this name too. Rename one.")
        for name in self._crew.objects:
            if name not in file.agents or file.agents[name].type not in ("custom", "graph"):
                coded = [name for name, agent in file.agents.items() if agent.type in ("custom", "graph")]
                self._problems.add(
                    ("agents",),
                    f'load_crew was given "{name}", which is no custom or graph agent.'
                    + nearest(name, coded),
                )

    def _plugin(self, settings: PluginSettings | None, place: Place, *methods: str) -> Any:
        with self._problems.at(*place):
            return self._crew.code.plugin(settings, *methods) if settings else None
        return None

    def _load_plugins(self) -> None:
        file, plugins = self._file, self._crew.plugins
        plugins.counter = (
            self._plugin(file.context.token_counter, ("context", "token_counter"), "count") or plugins.counter
        )
        plugins.embeddings = self._plugin(file.session.embeddings, ("session", "embeddings"), "aembed_query")
        plugins.store = self._plugin(file.session.store, ("session", "store"), "save", "load", "delete")
        plugins.limiter = self._plugin(
            file.policy.rate_limiter, ("policy", "rate_limiter"), "acquire", "release"
        )
        strategy, place = file.context.eviction_strategy, ("context", "eviction_strategy")
        if ":" in strategy or "." in strategy:
            plugins.eviction = self._plugin(PluginSettings.model_validate({"use": strategy}), place, "order")
        elif strategy not in BUILT_IN:
            self._problems.add(place, f'there is no strategy "{strategy}".' + nearest(strategy, BUILT_IN))
        for key in ("data", "verify", "normalize", "render") if file.pse else ():
            with self._problems.at("pse", key):
                if path := getattr(file.pse, key):
                    self._crew.code.function(path)

    def _libraries(self) -> list[Library]:
        settings = self._file.knowledge
        own = self._plugin(settings.loader, ("knowledge", "loader"), "read")
        shown = Path(self._problems.file).parent
        folders = [
            FolderLoader(shown / base) for base in (settings.base_dir, "knowledge") if (shown / base).is_dir()
        ]
        seconds, counter = self._file.timeout.file_io_seconds, self._crew.plugins.counter
        return [Library(loader, seconds, counter) for loader in ([own] if own else folders)]

    def _model(self, written: ModelSettings | None, place: Place) -> ModelSettings | None:
        def withheld(model: ModelSettings) -> ModelSettings:
            with self._problems.at(*place):
                split_name(model)
            params, base_url = self._crew.environment.withhold(model.params, model.base_url)
            fallbacks = [withheld(fallback) for fallback in model.fallbacks]
            return model.model_copy(update={"params": params, "base_url": base_url, "fallbacks": fallbacks})

        chosen = self._choose(written)
        return withheld(chosen) if chosen else None

    def _flows(self) -> tuple[dict[str, Pipeline], dict[str, Node]]:
        file = self._file
        compiler = FlowCompiler(file, self._crew.code, self._problems)
        pipelines: dict[str, Pipeline] = {}
        teams: dict[str, Node] = {}
        for name, team in file.teams.items():
            pipelines |= compiler.team(name, team)
            members = ", ".join(member.name for member in team.members)
            description = team.description or f"A {team.mode} team of {members}"
            teams[name] = Node(
                name=name, role="team", description=description, return_direct=team.return_direct
            )
        name = (file.graph and file.graph.name) or "pipeline"
        while name in file.agents or name in teams:
            name += "_"
        if main := compiler.main(
            name, with_teams=not (self._supervisors or file.entry or file.topology.edges)
        ):
            description = (file.graph and file.graph.description) or "Runs the crew's pipeline"
            pipelines, teams = (
                pipelines | main,
                {**teams, name: Node(name=name, role="team", description=description)},
            )
        return pipelines, teams

    def _targets(self, names: list[str]) -> dict[str, list[str]]:
        file = self._file
        targets: dict[str, list[str]] = {}
        for index, edge in enumerate(file.topology.edges):
            unknown = [
                (key, name)
                for key, name in edge
                if name not in (*names, *(["__end__"] * (key == "to_agent")))
            ]
            for key, name in unknown:
                self._problems.add(
                    ("topology", "edges", index, key), f'there is no agent "{name}".' + nearest(name, names)
                )
            if edge.from_agent == edge.to_agent:
                self._problems.add(
                    ("topology", "edges", index), "an agent can't transfer to itself. Remove the edge."
                )
            elif not unknown and edge.to_agent not in (*targets.get(edge.from_agent, ()), "__end__"):
                targets.setdefault(edge.from_agent, []).append(edge.to_agent)
        if not file.topology.edges and self._supervisors:
            lead = file.entry if file.entry in self._supervisors else self._supervisors[0]
            targets[lead] = [name for name in names if name != lead]
        back = file.topology.default_return
        if back not in (None, "supervisor", "__end__", *names):
            self._problems.add(
                ("topology", "default_return"), f'there is no agent "{back}".' + nearest(str(back), names)
            )
        longest = _TOOL_NAME_CHARS - len(TRANSFER)
        for name in {target for reached in targets.values() for target in reached if len(target) > longest}:
            message = f"the name is too long for the tool {TRANSFER}<name>. Use at most {longest} characters."
            self._problems.add(("teams" if name in file.teams else "agents", name), message)
        return targets

    def _entry(self, teams: dict[str, Node], targets: dict[str, list[str]]) -> str:
        file, names = self._file, list(self._crew.nodes)
        if file.entry:
            if file.entry not in names:
                self._problems.add(
                    ("entry",), f'there is no agent or team "{file.entry}".' + nearest(file.entry, names)
                )
            return file.entry
        reached = {target for some in targets.values() for target in some}
        pipelines = [name for name in teams if name not in file.teams and name not in reached]
        leaders = [name for name in names if name in targets and name not in reached] or [
            name for name in names if name in targets
        ]
        if candidates := self._supervisors or pipelines or leaders or (names if len(names) == 1 else []):
            return candidates[0]
        if names:
            remedy = "Add a supervisor, topology edges or a graph, or name one agent in `entry`."
            self._problems.add(("agents",), f"nothing says which agent starts. {remedy}")
        else:
            self._problems.add(("agents",), "the crew has no agents. Add one.")
        return ""

    def _bind_code(self) -> None:
        crew = self._crew
        for name, node in list(crew.nodes.items()):
            if node.kind == "loop" and node.model is None:
                crew.unbound.append(f'agent "{name}" has no model. Set `model`, or pass --model.')
            elif node.kind == "graph" and node.code is None:
                key = "handler" if node.role == "custom" else "graph"
                crew.unbound.append(
                    f'agent "{name}" has no code. Set its `{key}`, or pass it in load_crew(agents=...).'
                )
            elif node.role == "graph":
                with self._problems.at("agents", name, "graph"):
                    crew.nodes[name] = node.model_copy(update={"first_nodes": first_nodes(crew.graph(node))})

    def _step_variants(self) -> dict[str, Node]:
        variants = {}
        for index, step in enumerate(self._file.graph.steps if self._file.graph else ()):
            node, place = (
                self._crew.nodes.get(step.agent or step.id),
                ("graph", "steps", index, "mcp_servers"),
            )
            self._check_servers(step.mcp_servers, place)
            with self._problems.at(*place):
                if step.mcp_servers and (node is None or node.kind != "loop"):
                    raise CrewError("only a step that runs an llm agent can add MCP servers.")
                if step.mcp_servers and node:
                    servers = list(dict.fromkeys([*node.mcp_servers, *step.mcp_servers]))
                    variants[f"{node.name}@{step.id}"] = node.model_copy(update={"mcp_servers": servers})
        return variants

    def _check_servers(self, names: list[str], place: Place) -> None:
        for index, name in enumerate(names):
            if name not in self._file.mcp_servers:
                remedy = nearest(name, self._file.mcp_servers) or " Define it under mcp_servers at the top."
                self._problems.add((*place, index), f'there is no MCP server "{name}".{remedy}')
