"""Cutting each map out of a pipeline, as a pipeline of its own that runs once for each item.

A crew file marks only the edges where a map begins and ends:

    fetch --map--> rate --> tag --join--> report

The interpreter wants a single stage there, which names the pipeline to run for each item:

    main:           fetch --> rate.map --> report
    main/rate.map:  start --> rate --> tag --> end
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from steadycrew.core.wire.plan import END, START, Edge, Pipeline, Stage
from steadycrew.crew.compile.draft import Draft, DraftEdge
from steadycrew.crew.file.problems import Problems

# An edge out of a map is split in two. Each item takes the first half, to the end of the inner pipeline, and
# the collected list takes the second. These are the fields of the edge that go to each half.
_FIELDS_FOR_EACH_ITEM = {"source", "exit_condition", "stop_condition", "transform", "condition"}
_FIELDS_FOR_THE_LIST = {"target", "label", "mode", "delay", "priority", "aside"}


@dataclass(frozen=True)
class _Map:
    """The part of a draft that one map covers."""

    # The `map: true` edges that begin it. There are several if the edge was written with a `to` list.
    entries: list[DraftEdge]
    # The ids of the stages that run for each item.
    inside: set[str]
    # The edges by which the items' results leave.
    exits: list[DraftEdge]


def split_maps(name: str, draft: Draft, problems: Problems, *, per_item: bool = False) -> dict[str, Pipeline]:
    """Finish the draft as the pipeline `name`. Return it with the pipeline of every map in it, by name."""
    inner_pipelines: dict[str, Pipeline] = {}
    while found := _outermost_map(draft):
        # A branch that leads nowhere is run only for its effects, if another branch gives the item's result.
        has_written_exit = any(not edge.implied for edge in found.exits)
        dead_ends = [edge for edge in found.exits if edge.implied and has_written_exit]
        found = replace(found, exits=[edge for edge in found.exits if edge not in dead_ends])
        if fault := _fault(draft, found):
            problems.add(found.entries[0].place, fault)
            break
        draft.edges = [edge.changed(aside=True) if edge in dead_ends else edge for edge in draft.edges]
        stage = _map_stage(name, draft, found)
        inner = _inner_draft(draft, found)
        _replace_edges(draft, found, stage.id)
        _replace_stages(draft, found, stage)
        inner_pipelines |= split_maps(stage.target, inner, problems, per_item=True)
    _gather_loose_joins(draft)
    return {name: draft.pipeline(per_item=per_item), **inner_pipelines}


def _outermost_map(draft: Draft) -> _Map | None:
    """A map that is inside no other, or None if the draft has no maps left."""
    entries = [edge for edge in draft.edges if edge.starts_map]
    maps = [_trace(draft, [other for other in entries if other.place == edge.place]) for edge in entries]
    for one in maps:
        if not any(one.entries[0].source in other.inside for other in maps if other.entries != one.entries):
            return one
    # Maps that are all inside one another form a cycle, which `_fault` reports.
    return maps[0] if maps else None


def _trace(draft: Draft, entries: list[DraftEdge]) -> _Map:
    """Find the map that begins with `entries`.

    A join stage may be inside the map, joining the branches of one item, or it may end the map by collecting
    the items. It collects if it has a single input, or any input from outside. Finding such a join shrinks
    the map, which may leave another join with an input outside, so this repeats until nothing changes.
    """
    collectors = {
        stage.id for stage in draft.stages.values() if stage.kind == "join" and len(stage.inputs) == 1
    }
    while True:
        found = _follow_edges(draft, entries, collectors)
        fed_from_outside = {one for one in found.inside if not set(draft.stages[one].inputs) <= found.inside}
        if fed_from_outside <= collectors:
            return found
        collectors |= fed_from_outside


def _follow_edges(draft: Draft, entries: list[DraftEdge], collectors: set[str]) -> _Map:
    """Walk on from `entries`, counting how many maps are open, until each path has closed this one."""
    open_maps = {edge.target: 1 for edge in entries}
    to_visit = list(open_maps)
    exits = []
    while to_visit:
        source = to_visit.pop()
        for edge in draft.edges:
            if edge.source != source or edge.planned.sink:
                continue
            depth = open_maps[source]
            if edge.joins or edge.target in collectors:
                depth -= 1
            if depth == 0 or edge.target == END:
                exits.append(edge)
            elif edge.target not in open_maps:
                open_maps[edge.target] = depth + 1 if edge.starts_map else depth
                to_visit.append(edge.target)
    return _Map(entries, set(open_maps), [edge for edge in draft.edges if edge in exits])


def _fault(draft: Draft, found: _Map) -> str | None:
    """Why the map can't be cut out, or None if it can."""
    ways_in = [edge for edge in draft.edges if edge.target in found.inside and edge not in found.entries]
    has_other_way_in = any(edge.source not in found.inside or edge in found.exits for edge in ways_in)
    if has_other_way_in or found.entries[0].source in found.inside:
        return "the steps of a map can only be reached through it. Mark the edge that leaves them join: true."
    results_for: dict[str, set[str]] = {}
    for edge in found.exits:
        results_for.setdefault(edge.target, set()).add(_half_for_each_item(edge).planned.dumps())
    if len({frozenset(results) for results in results_for.values()}) > 1:
        targets = " and ".join(results_for)
        return (
            f"a map collects one list, but {targets} are sent different results of its items."
            " Join them all into one step, and split the list after it."
        )
    return None


def _half_for_each_item(way_out: DraftEdge) -> DraftEdge:
    fields = {name: getattr(way_out.planned, name) for name in _FIELDS_FOR_EACH_ITEM}
    return DraftEdge(Edge(target=END, **fields), implied=way_out.implied)


def _half_for_the_list(way_out: DraftEdge, map_id: str) -> DraftEdge:
    fields = way_out.planned.model_dump(include=_FIELDS_FOR_THE_LIST)
    return replace(way_out, planned=Edge(source=map_id, **fields), joins=False)


def _map_stage(pipeline_name: str, draft: Draft, found: _Map) -> Stage:
    """The stage that stands for the map. It takes its settings from the stages that the map begins with."""
    firsts = [draft.stages[edge.target] for edge in found.entries]
    map_id = f"{firsts[0].id}.map"
    written = [stage.concurrency for stage in firsts if "concurrency" in stage.model_fields_set]
    return Stage(
        id=map_id,
        kind="map",
        target=f"{pipeline_name}/{map_id}",
        concurrency=min(written, default=firsts[0].concurrency),
        collect_errors=any(stage.collect_errors for stage in firsts),
    )


def _inner_draft(draft: Draft, found: _Map) -> Draft:
    inner = Draft({stage_id: stage for stage_id, stage in draft.stages.items() if stage_id in found.inside})
    for edge in found.entries:
        inner.connect(START, edge.target)
    for edge in draft.edges:
        if edge in found.exits:
            if (half := _half_for_each_item(edge)) not in inner.edges:
                inner.edges.append(half)
        elif edge.source in found.inside:
            inner.edges.append(edge)
    return inner


def _replace_edges(draft: Draft, found: _Map, map_id: str) -> None:
    """Drop the edges inside the map, and attach those that enter and leave it to the stage `map_id`."""
    kept: list[DraftEdge] = []
    for edge in draft.edges:
        if edge in found.exits:
            half = _half_for_the_list(edge, map_id)
            if all(half.planned != known.planned for known in kept):
                kept.append(half)
        elif edge is found.entries[0]:
            # Its conditions and transform stay outside the map, so they see the whole list.
            kept.append(replace(edge.changed(target=map_id), starts_map=False))
        elif edge.source not in found.inside and edge not in found.entries:
            kept.append(edge)
    draft.edges = kept


def _replace_stages(draft: Draft, found: _Map, map_stage: Stage) -> None:
    """Put `map_stage` where the map's first stage was, so that the order of the file still holds."""
    kept = {}
    for stage in draft.stages.values():
        if stage.id == found.entries[0].target:
            kept[map_stage.id] = map_stage
        elif stage.id not in found.inside:
            # A join that waited for a stage inside the map now waits for the map.
            if found.inside.intersection(stage.inputs):
                inputs = [map_stage.id if source in found.inside else source for source in stage.inputs]
                stage = stage.model_copy(update={"inputs": list(dict.fromkeys(inputs))})
            kept[stage.id] = stage
    draft.stages = kept


def _gather_loose_joins(draft: Draft) -> None:
    """Handle the `join: true` edges that end no map. Those into one stage wait for each other."""
    loose = [edge for edge in draft.edges if edge.joins and edge.target != END]
    for target in dict.fromkeys(edge.target for edge in loose):
        edges = [edge for edge in loose if edge.target == target]
        if len(edges) > 1 and draft.stages[target].kind != "join":
            sources = list(dict.fromkeys(edge.source for edge in edges))
            join_id = f"+{target}"  # The leading "+" keeps it apart from the ids that `Draft.join_of` makes.
            draft.stages[join_id] = Stage(id=join_id, kind="join", inputs=sources)
            draft.edges = [edge.changed(target=join_id) if edge in edges else edge for edge in draft.edges]
            draft.connect(join_id, target)
