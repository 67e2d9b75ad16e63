"""A pipeline while it is being compiled, when its stages and edges can still change."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from itertools import pairwise

from steadycrew.core.wire.plan import END, START, Edge, Pipeline, Stage
from steadycrew.crew.file.problems import Place


@dataclass(frozen=True)
class DraftEdge:
    """An edge for the plan, with the facts about it that only the compiler needs."""

    planned: Edge
    # Written with `map: true`: the target runs once for each item of a list.
    starts_map: bool = False
    # Written with `join: true`: the edge collects a map's results, or waits for its target's other joins.
    joins: bool = False
    # Where the edge was written. The edges that come from one `to` list share their place.
    place: Place = ("graph",)
    # Not written at all, but added to lead a stage with no way out to the end.
    implied: bool = False

    @property
    def source(self) -> str:
        return self.planned.source

    @property
    def target(self) -> str:
        return self.planned.target

    def changed(self, **changes: object) -> DraftEdge:
        """A copy whose planned edge has these fields changed."""
        return replace(self, planned=self.planned.model_copy(update=changes))


@dataclass
class Draft:
    """The order of the stages and of the edges is kept in the plan, where it decides the order of results."""

    stages: dict[str, Stage] = field(default_factory=dict)
    edges: list[DraftEdge] = field(default_factory=list)

    def connect(self, source: str, target: str, *, implied: bool = False) -> None:
        """Add an edge that has no conditions or other settings."""
        self.edges.append(DraftEdge(Edge(source=source, target=target), implied=implied))

    def chain_stages(self) -> None:
        for source, target in pairwise(self.stages):
            self.connect(source, target)

    def join_of(self, sources: list[str]) -> str:
        """The id of the stage that waits for all of `sources`, as a `from` list does. It is added if new."""
        sources = list(dict.fromkeys(sources))
        # No id that a user writes can hold a "+".
        join_id = "+".join(sources) if len(sources) > 1 else f"{sources[0]}+"
        if join_id not in self.stages:
            self.stages[join_id] = Stage(id=join_id, kind="join", inputs=sources)
            for source in sources:
                self.connect(source, join_id)
        return join_id

    def add_start_and_end_edges(self) -> None:
        """Lead from the start to each stage with no way in, and to the end from each with no way out."""
        entered = {edge.target for edge in self.edges}
        for stage_id in self.stages:
            if stage_id not in entered:
                self.connect(START, stage_id)
        self._start_closed_cycles()
        # An edge to a file or a callable, or one that only adds context, doesn't carry the run onward.
        leads_on = {
            edge.source for edge in self.edges if not edge.planned.sink and edge.planned.mode != "context"
        }
        for stage_id in self.stages:
            if stage_id not in leads_on:
                self.connect(stage_id, END, implied=True)

    def _start_closed_cycles(self) -> None:
        """Start each cycle that nothing outside it leads into, at its first stage that is not a join."""
        pipeline = self.pipeline()
        downstream = {stage_id: pipeline.reachable([stage_id]) for stage_id in self.stages}
        started = pipeline.reachable([START])
        for stage in self.stages.values():
            if stage.kind == "join" or stage.id in started:
                continue
            upstream = {other for other in self.stages if stage.id in downstream[other]}
            onward = [edge.target for _, edge in pipeline.edges_from(stage.id) if edge.mode != "context"]
            is_in_cycle = any(target in upstream for target in onward)
            # If something upstream isn't also downstream, it is outside the cycle and leads into it.
            if is_in_cycle and upstream <= downstream[stage.id]:
                self.connect(START, stage.id)
                started |= downstream[stage.id]

    def pipeline(self, *, per_item: bool = False) -> Pipeline:
        edges = [edge.planned for edge in self.edges]
        return Pipeline(stages=list(self.stages.values()), edges=edges, per_item=per_item)
