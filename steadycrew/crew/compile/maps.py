"""A flow in the making, and cutting the part between `map` and `join` out as a flow of its own."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from steadycrew.core.wire.plan import END, START, Edge, Pipeline, Stage
from steadycrew.crew.file.problems import Place, Problems


@dataclass(frozen=True)
class Link:
    """An edge, with the marks that only the compiler needs. `place` is where it was written, if it was."""

    edge: Edge
    map: bool = False
    join: bool = False
    place: Place = ("graph",)
    implied: bool = False

    def moved(self, **changes: object) -> Link:
        return replace(self, edge=self.edge.model_copy(update=changes))


@dataclass
class Draft:
    stages: dict[str, Stage] = field(default_factory=dict)
    links: list[Link] = field(default_factory=list)

    def join(self, sources: list[str]) -> str:
        """The stage that waits for all of `sources`, as a `from` list does."""
        sources = list(dict.fromkeys(sources))
        join_id = "+".join(sources) if len(sources) > 1 else f"{sources[0]}+"
        if join_id not in self.stages:
            self.stages[join_id] = Stage(id=join_id, kind="join", inputs=sources)
            self.links += [Link(Edge(source=source, target=join_id)) for source in sources]
        return join_id

    def close_ends(self) -> None:
        """Start the stages that have no way in, and a cycle at its first stage; end those with no way out."""
        entered = {link.edge.target for link in self.links}
        self.links += [
            Link(Edge(source=START, target=stage)) for stage in self.stages if stage not in entered
        ]
        pipeline = self.pipeline()
        ahead = {stage: pipeline.reachable([stage]) for stage in self.stages}
        started = pipeline.reachable([START])
        for stage in self.stages.values():
            # A cycle that nothing outside it leads into. What merely follows from one has a way in.
            behind = {other for other in self.stages if stage.id in ahead[other]}
            cyclic = any(
                edge.target in behind for _, edge in pipeline.edges_from(stage.id) if edge.mode != "context"
            )
            if cyclic and behind <= ahead[stage.id] and stage.kind != "join" and stage.id not in started:
                self.links.append(Link(Edge(source=START, target=stage.id)))
                started |= ahead[stage.id]
        left = {link.edge.source for link in self.links if not link.edge.sink and link.edge.mode != "context"}
        self.links += [
            Link(Edge(source=stage, target=END), implied=True) for stage in self.stages if stage not in left
        ]

    def pipeline(self, *, per_item: bool = False) -> Pipeline:
        return Pipeline(
            stages=list(self.stages.values()), edges=[link.edge for link in self.links], per_item=per_item
        )


def split_maps(name: str, draft: Draft, problems: Problems, *, per_item: bool = False) -> dict[str, Pipeline]:
    pipelines: dict[str, Pipeline] = {}
    while openings := _outermost(draft):
        inside, exits = _region(draft, openings)
        side_ends = [link for link in exits if link.implied and not all(one.implied for one in exits)]
        exits = [link for link in exits if link not in side_ends]
        if fault := _fault(draft, openings, inside, exits):
            problems.add(openings[0].place, fault)
            break
        # Beside a collected branch, one that leads nowhere is run for its effects.
        draft.links = [link.moved(aside=True) if link in side_ends else link for link in draft.links]
        first = draft.stages[openings[0].edge.target]
        targets = [draft.stages[link.edge.target] for link in openings]
        map_id = f"{first.id}.map"
        inner = _cut_out(draft, map_id, openings, inside, exits)
        stage = Stage(
            id=map_id,
            kind="map",
            target=f"{name}/{map_id}",
            concurrency=min(
                (one.concurrency for one in targets if "concurrency" in one.model_fields_set),
                default=first.concurrency,
            ),
            collect_errors=any(one.collect_errors for one in targets),
        )
        # In the place of its first stage, so that the declared order holds.
        draft.stages = {
            (map_id if old is first else old.id): (stage if old is first else old)
            for old in draft.stages.values()
            if old is first or old.id not in inside
        }
        pipelines |= split_maps(stage.target, inner, problems, per_item=True)
    _gather_loose_joins(draft)
    return {name: draft.pipeline(per_item=per_item), **pipelines}


def _fault(draft: Draft, openings: list[Link], inside: set[str], exits: list[Link]) -> str | None:
    entered = [link for link in draft.links if link.edge.target in inside and link not in openings]
    if openings[0].edge.source in inside or any(
        link.edge.source not in inside or link in exits for link in entered
    ):
        return "the steps of a map can only be reached through it. Mark the edge that leaves them join: true."
    by_target: dict[str, set[str]] = {}
    for link in exits:
        by_target.setdefault(link.edge.target, set()).add(_ending(link).edge.dumps())
    if len({frozenset(endings) for endings in by_target.values()}) > 1:
        return (
            f"a map collects one list, but {' and '.join(by_target)} are sent different results of its items."
            " Join them all into one step, and split the list after it."
        )
    return None


def _ending(way_out: Link) -> Link:
    """The half of an edge out of a map that each item takes."""
    shared = {"source", "exit_condition", "stop_condition", "transform", "condition"}
    edge = Edge(target=END, **{name: getattr(way_out.edge, name) for name in shared})
    return Link(edge, implied=way_out.implied)


def _outermost(draft: Draft) -> list[Link]:
    """The edges of one map that is inside no other. A `to` list makes several."""
    maps = [link for link in draft.links if link.map]
    groups = [[other for other in maps if other.place == link.place] for link in maps]
    regions = [_region(draft, group)[0] for group in groups]
    outer = (
        group
        for group in groups
        if not any(
            group[0].edge.source in inside
            for other, inside in zip(groups, regions, strict=True)
            if other != group
        )
    )
    return next(outer, groups[0] if groups else [])


def _region(draft: Draft, openings: list[Link]) -> tuple[set[str], list[Link]]:
    """The stages that run for each item, and the edges by which their results leave."""
    # A join belongs to the region if it joins branches of one item. Otherwise it collects the items.
    collectors = {
        stage.id for stage in draft.stages.values() if stage.kind == "join" and len(stage.inputs) == 1
    }
    while True:
        depths = {link.edge.target: 1 for link in openings}
        frontier, exits = list(depths), []
        while frontier:
            source = frontier.pop()
            for link in (link for link in draft.links if link.edge.source == source and not link.edge.sink):
                depth = depths[source] - (link.join or link.edge.target in collectors)
                if depth == 0 or link.edge.target == END:
                    exits.append(link)
                elif link.edge.target not in depths:
                    depths[link.edge.target] = depth + link.map
                    frontier.append(link.edge.target)
        mixed = {stage for stage in depths if not set(draft.stages[stage].inputs) <= set(depths)}
        if mixed <= collectors:
            return set(depths), [link for link in draft.links if link in exits]
        collectors |= mixed


def _cut_out(draft: Draft, map_id: str, openings: list[Link], inside: set[str], exits: list[Link]) -> Draft:
    """Conditions and a transform on the map edge see the list; on a join edge they see each item."""
    inner = Draft({stage_id: stage for stage_id, stage in draft.stages.items() if stage_id in inside})
    inner.links = [Link(Edge(source=START, target=link.edge.target)) for link in openings]
    outer: list[Link] = []
    for link in draft.links:
        if link in exits:
            ending = _ending(link)
            kept = link.edge.model_dump(include={"target", "label", "mode", "delay", "priority", "aside"})
            onward = Link(Edge(source=map_id, **kept), map=link.map, place=link.place, implied=link.implied)
            inner.links += [ending] if ending not in inner.links else []
            outer += [onward] if onward.edge not in [known.edge for known in outer] else []
        elif link.edge.source in inside:
            inner.links.append(link)
        elif link is openings[0]:
            outer.append(replace(link.moved(target=map_id), map=False))
        elif link not in openings:
            outer.append(link)
    draft.links = outer
    for stage in draft.stages.values():
        if stage.id not in inside and inside.intersection(stage.inputs):
            inputs = list(dict.fromkeys(map_id if source in inside else source for source in stage.inputs))
            draft.stages[stage.id] = stage.model_copy(update={"inputs": inputs})
    return inner


def _gather_loose_joins(draft: Draft) -> None:
    """With no map before them, the `join` edges into one step wait for each other, as a `from` list does."""
    loose = [link for link in draft.links if link.join and link.edge.target != END]
    for target in dict.fromkeys(link.edge.target for link in loose):
        links = [link for link in loose if link.edge.target == target]
        if len(links) > 1 and draft.stages[target].kind != "join":
            sources = list(dict.fromkeys(link.edge.source for link in links))
            join_id = f"+{target}"  # Not an id that `Draft.join` makes.
            draft.stages[join_id] = Stage(id=join_id, kind="join", inputs=sources)
            draft.links = [link.moved(target=join_id) if link in links else link for link in draft.links]
            draft.links.append(Link(Edge(source=join_id, target=target)))
