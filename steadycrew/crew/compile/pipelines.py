"""Compiling the keys `graph`, `teams` and `connections` of a crew file to pipelines.

Each team becomes a pipeline of its own. `graph` and all the `connections` together make the main pipeline.
What the file calls a step is a `Stage` in the plan.
"""

from __future__ import annotations

import codecs
from collections.abc import Iterable

from steadycrew.core.errors import CrewError
from steadycrew.core.settings.conditions import Predicate, Template
from steadycrew.core.suggestions import nearest
from steadycrew.core.wire.plan import END, START, Edge, Pipeline, Sink, Stage, agent_of
from steadycrew.crew.code.importing import Importer
from steadycrew.crew.compile.draft import Draft, DraftEdge
from steadycrew.crew.compile.maps import split_maps
from steadycrew.crew.file.problems import Place, Problems
from steadycrew.crew.file.schema import Connection, CrewFile, EdgeFile, GraphFile, MemberSettings, TeamFile
from steadycrew.crew.templates import check_template, placeholder_faults

# What a step's `prompt_template` may refer to.
PROMPT_VARIABLES = {"input", "prompt", "steps", "shared_prompt", "user_message", "turn_input", "steadycrew"}
# What the template of a condition or of a file connection may refer to.
MESSAGE_VARIABLES = {"message", "stats", "input", "steps"}
# The fields of a written edge that go into the plan as they are.
_EDGE_SETTINGS = set(EdgeFile.model_fields) - {"sources", "to", "map", "join", "delay"}
# The keys that belong to each type of connection. The first of them is required.
_CONNECTION_KEYS = {
    "node": ("name", "connection_type", "delay"),
    "file": ("path", "template", "encoding"),
    "callable": ("callable", "kw_args"),
}


class PipelineCompiler:
    def __init__(self, file: CrewFile, importer: Importer, problems: Problems) -> None:
        self._file = file
        self._importer = importer
        self._problems = problems
        self._runnable = [*file.agents, *file.teams]

    def team(self, name: str, team: TeamFile) -> dict[str, Pipeline]:
        """The team's pipeline, under the team's name."""
        draft = Draft()
        for index, member in enumerate(team.members):
            place: Place = ("teams", name, "members", index)
            self._check_runnable(member.name, place)
            taken = member.name in (*draft.stages, START, END)
            stage_id = f"{member.name}.{index + 1}" if taken else member.name
            draft.stages[stage_id] = self._stage(stage_id, member.name, team, member.prompt_template, place)
        if team.mode == "sequential":
            draft.chain_stages()
        if self._has_member(name, name, set()):
            self._problems.add(
                ("teams", name, "members"), "the team is a member of itself. Use graph: for a cycle."
            )
        return self._finish(name, draft)

    def _has_member(self, team: str, wanted: str, seen: set[str]) -> bool:
        """Whether `wanted` is a member of `team`, or of a team within it at any depth."""
        members = [member.name for member in self._file.teams[team].members]
        inner = [member for member in members if member in self._file.teams and member not in seen]
        seen.update(inner)
        return wanted in members or any(self._has_member(member, wanted, seen) for member in inner)

    def main(self, name: str, *, with_teams: bool) -> dict[str, Pipeline]:
        """The main pipeline and those of its maps, by name. Empty if the crew has no main pipeline.

        If `with_teams`, each team that is no member of another gets a stage in it too.
        """
        draft = Draft()
        if self._file.graph:
            self._add_graph_section(draft, self._file.graph)
        for section in ("agents", "teams"):
            for source, owner in getattr(self._file, section).items():
                for index, connection in enumerate(owner.connections):
                    place = (section, source, "connections", index)
                    with self._problems.at(*place):
                        self._add_connection(draft, source, connection, place)
        used = {member.name for team in self._file.teams.values() for member in team.members}
        for team in self._file.teams:
            if with_teams and team not in used:
                self._stage_for(draft, team)
        return self._finish(name, draft) if draft.stages else {}

    def _add_graph_section(self, draft: Draft, section: GraphFile) -> None:
        self._add_steps(draft, section)
        if not section.edges and not section.joins:
            draft.chain_stages()
        self._add_joins(draft, section)
        for index, edge in enumerate(section.edges):
            self._add_edge(draft, edge, ("graph", "edges", index))
        self._connect_joins(draft, section)
        self._check_map_settings(draft, section)

    def _add_steps(self, draft: Draft, section: GraphFile) -> None:
        for index, step in enumerate(section.steps):
            place: Place = ("graph", "steps", index)
            agent = step.agent or step.id
            self._check_runnable(agent, (*place, "agent"))
            # A step with MCP servers of its own runs a copy of the agent that has them.
            target = f"{agent}@{step.id}" if step.mcp_servers else agent
            stage = self._stage(step.id, target, step, step.prompt_template, (*place, "prompt_template"))
            extra = step.model_dump(include={"label", "concurrency"}, exclude_unset=True)
            extra["collect_errors"] = step.on_error == "collect"
            self._add_stage(draft, stage.model_copy(update=extra), place)

    def _add_joins(self, draft: Draft, section: GraphFile) -> None:
        for index, join in enumerate(section.joins):
            place = ("graph", "joins", index)
            self._check_function(join.reducer, (*place, "reducer"))
            stage = Stage(
                id=join.id, kind="join", inputs=join.inputs, reducer=join.reducer, initial=join.initial
            )
            self._add_stage(draft, stage, place)

    def _connect_joins(self, draft: Draft, section: GraphFile) -> None:
        """A join's inputs can be given by its `inputs` or by edges. Make each of the two complete."""
        for index, join in enumerate(section.joins):
            connected = [edge.source for edge in draft.edges if edge.target == join.id]
            if self._check_steps_exist(draft, join.inputs, START, ("graph", "joins", index, "inputs")):
                for source in join.inputs:
                    if source not in connected:
                        draft.connect(source, join.id)
                inputs = list(dict.fromkeys([*join.inputs, *connected]))
                draft.stages[join.id] = draft.stages[join.id].model_copy(update={"inputs": inputs})

    def _check_map_settings(self, draft: Draft, section: GraphFile) -> None:
        mapped = {edge.target for edge in draft.edges if edge.starts_map}
        for index, step in enumerate(section.steps):
            if step.id not in mapped:
                for key in {"concurrency", "on_error"} & step.model_fields_set:
                    place = ("graph", "steps", index, key)
                    self._problems.add(place, "this is for a step that a map edge leads to.")

    def _add_stage(self, draft: Draft, stage: Stage, place: Place) -> None:
        if stage.id in (*draft.stages, START, END):
            self._problems.add((*place, "id"), f'the id "{stage.id}" is taken. Give each step its own.')
        else:
            draft.stages[stage.id] = stage

    def _add_edge(self, draft: Draft, written: EdgeFile, place: Place) -> None:
        sources_exist = self._check_steps_exist(draft, written.sources, START, (*place, "from"))
        targets_exist = self._check_steps_exist(draft, written.to, END, (*place, "to"))
        if not (sources_exist and targets_exist):
            return
        source = written.sources[0] if len(written.sources) == 1 else draft.join_of(written.sources)
        into_join = any(target != END and draft.stages[target].kind == "join" for target in written.to)
        if written.map and (END in written.to or into_join or written.mode != "run"):
            self._problems.add((*place, "map"), "a map must run a step for each item. Lead it to a step.")
            return
        if written.mode != "run" and (END in written.to or into_join):
            self._problems.add((*place, "mode"), "this mode is for an edge that leads to a step. Remove it.")
            return
        for target in written.to:
            fields = {name: getattr(written, name) for name in _EDGE_SETTINGS}
            edge = Edge(source=source, target=target, delay=written.delay or 0.0, **fields)
            self._check_edge(edge, place)
            draft.edges.append(DraftEdge(edge, starts_map=written.map, joins=written.join, place=place))

    def _add_connection(self, draft: Draft, source: str, connection: Connection, place: Place) -> None:
        needed, *optional = _CONNECTION_KEYS[connection.type]
        if getattr(connection, needed) is None:
            raise CrewError(f'a {connection.type} connection needs the key "{needed}".')
        foreign = {key for keys in _CONNECTION_KEYS.values() for key in keys} - {needed, *optional}
        if unused := sorted(foreign & set(connection.model_dump(exclude_defaults=True))):
            raise CrewError(f'a {connection.type} connection has no use for "{unused[0]}". Remove it.')
        source_stage = self._stage_for(draft, source)
        target = END
        sink = None
        if connection.type == "node":
            if not self._check_runnable(str(connection.name), (*place, "name")):
                return
            target = self._stage_for(draft, str(connection.name))
        else:
            try:
                codecs.lookup(connection.encoding)
            except LookupError:
                raise CrewError(f'there is no encoding "{connection.encoding}".') from None
            fields = connection.model_dump(include={needed, "template", "encoding"})
            sink = Sink(arguments=connection.kw_args, **fields)
        edge = Edge(
            source=source_stage,
            target=target,
            mode=connection.connection_type,
            exit_condition=connection.exit_condition,
            stop_condition=connection.stop_condition,
            transform=connection.transform,
            condition=connection.filter_condition,
            delay=connection.delay or 0.0,
            priority=connection.priority,
            aside=not connection.wait_for_completion,
            sink=sink,
        )
        self._check_edge(edge, place)
        if all(known.planned != edge for known in draft.edges):
            draft.edges.append(DraftEdge(edge))

    def _stage_for(self, draft: Draft, agent: str) -> str:
        """The id of the first stage that runs `agent`. One is added if there is none."""
        for stage in draft.stages.values():
            if agent_of(stage.target) == agent:
                return stage.id
        stage_id = f"{agent}.1" if agent in (*draft.stages, START, END) else agent
        draft.stages[stage_id] = Stage(id=stage_id, target=agent)
        return stage_id

    def _stage(
        self, stage_id: str, target: str, settings: MemberSettings, template: str | None, place: Place
    ) -> Stage:
        with self._problems.at(*place):
            check_template(template or "", PROMPT_VARIABLES)
        for message in placeholder_faults(template or "", is_template=True):
            self._problems.warn(place, message)
        for message in placeholder_faults(settings.shared_prompt or ""):
            self._problems.warn(place, message)
        return Stage(
            id=stage_id,
            target=target,
            shared_prompt=settings.shared_prompt,
            template=template,
            timeout=settings.member_timeout,
            retries=settings.member_retry_attempts,
            retry_delay=settings.member_retry_delay,
        )

    def _finish(self, name: str, draft: Draft) -> dict[str, Pipeline]:
        if not self._file.graph and name not in self._file.teams:
            # Connections add stages in the order in which they happen to mention them. What a user expects is
            # the order in which the agents are listed.
            order = {agent: index for index, agent in enumerate(self._runnable)}
            draft.stages = dict(sorted(draft.stages.items(), key=lambda pair: order.get(pair[1].target, 0)))
        draft.add_start_and_end_edges()
        return split_maps(name, draft, self._problems)

    def _check_steps_exist(self, draft: Draft, names: Iterable[str], terminal: str, place: Place) -> bool:
        """`terminal` is the end of the pipeline that may be named too. The joins that we added may not."""
        valid = [*(stage for stage in draft.stages if "+" not in stage), terminal]
        unknown = [name for name in names if name not in valid]
        for name in unknown:
            self._problems.add(place, f'there is no step "{name}" to use here.' + nearest(name, valid))
        return not unknown

    def _check_runnable(self, name: str, place: Place) -> bool:
        if name not in self._runnable:
            remedy = nearest(name, self._runnable) or " Define it under agents."
            self._problems.add(place, f'there is no agent or team "{name}".{remedy}')
        return name in self._runnable

    def _check_function(self, path: str | None, place: Place) -> None:
        if path:
            with self._problems.at(*place):
                self._importer.function(path)

    def _check_edge(self, edge: Edge, place: Place) -> None:
        self._check_function(edge.transform, (*place, "transform"))
        self._check_function(edge.sink.callable if edge.sink else None, (*place, "callable"))
        templates = [condition.template for condition in edge.conditions if isinstance(condition, Template)]
        for template in [*templates, (edge.sink and edge.sink.template) or ""]:
            with self._problems.at(*place):
                check_template(template, MESSAGE_VARIABLES)
        for condition in edge.conditions:
            if isinstance(condition, Predicate):
                self._check_function(condition.predicate, place)
