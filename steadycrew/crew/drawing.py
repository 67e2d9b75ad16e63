"""A plan as a Mermaid flowchart."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from steadycrew.core.graph_choice import choices
from steadycrew.core.settings.conditions import Match
from steadycrew.core.wire.plan import END, START, Edge, Plan, Stage, agent_of


def mermaid(plan: Plan, graphs: Mapping[str, Any]) -> str:
    """`graphs` has the compiled LangGraph graph of each graph agent, by the agent's name."""
    chart = _Chart(plan, graphs)
    chart.draw()
    return "\n".join(["flowchart TD", *chart.lines])


def _quoted(text: str) -> str:
    return '"' + re.sub(r'["<>&#`|\\\x00-\x1f]', lambda found: f"#{ord(found[0])};", text) + '"'


def _stage_label(stage: Stage) -> str:
    if stage.kind == "map":
        return "for each item"
    if stage.kind == "join":
        # The joins that the compiler added have a "+" in their id, and no name worth showing.
        return "join" if "+" in stage.id else stage.id
    agent = agent_of(stage.target)
    return stage.label or (stage.id if agent == stage.id else f"{stage.id}: {agent}")


def _edge_label(edge: Edge) -> str:
    parts = []
    if edge.label:
        parts.append(edge.label)
    elif isinstance(edge.condition, Match):
        parts.append(f"{edge.condition.field} = {edge.condition.value}")
    elif edge.condition:
        parts.append(edge.condition.type)
    if edge.transform:
        parts.append(edge.transform)
    if edge.mode != "run":
        parts.append(edge.mode)
    if edge.delay:
        parts.append(f"after {edge.delay:g} s")
    if edge.stop_condition:
        parts.append(f"until {edge.stop_condition.type}")
    if edge.exit_condition:
        parts.append("may exit")
    return ", ".join(parts)


class _Chart:
    """Collects the lines of a chart.

    One agent may be drawn in several pipelines, so each box is known by its path: the names of the boxes
    around it, and then its own.
    """

    def __init__(self, plan: Plan, graphs: Mapping[str, Any]) -> None:
        self._plan = plan
        self._graphs = graphs
        self._ids: dict[tuple[str, ...], str] = {}
        self.lines: list[str] = []

    def draw(self) -> None:
        nodes = self._plan.nodes
        senders = [name for name, node in nodes.items() if node.targets]
        receivers = [target for node in nodes.values() for target in node.targets]
        # Any other agent is drawn inside the pipeline that runs it.
        for name in dict.fromkeys([self._plan.entry, *choices(self._plan).values(), *senders, *receivers]):
            self._node((name,), name, name, 1)
        for name in senders:
            if name == agent_of(name):  # A step's copy of an agent would repeat that agent's arrows.
                for target in nodes[name].targets:
                    self._arrow((name,), (target,), "", 1)

    def _id(self, path: tuple[str, ...]) -> str:
        """The box's Mermaid id. It is readable, and its prefix keeps it from being a reserved word."""
        word = re.sub(r"\W", "_", path[-1], flags=re.ASCII).strip("_")
        return self._ids.setdefault(path, f"n{len(self._ids)}_{word}")

    def _line(self, text: str, depth: int) -> None:
        self.lines.append("    " * depth + text)

    def _arrow(
        self, source: tuple[str, ...], target: tuple[str, ...], label: str, depth: int, dotted: bool = False
    ) -> None:
        arrow = ("-.->" if dotted else "-->") + (f"|{_quoted(label)}|" if label else "")
        self._line(f"{self._id(source)} {arrow} {self._id(target)}", depth)

    def _node(self, path: tuple[str, ...], key: str, label: str, depth: int) -> None:
        if key not in self._plan.pipelines and key not in self._graphs:
            tools = ", ".join(tool.name for tool in self._plan.nodes[key].tools)
            self._line(f"{self._id(path)}[{_quoted(f'{label} ({tools})' if tools else label)}]", depth)
            return
        self._line(f"subgraph {self._id(path)} [{_quoted(label)}]", depth)
        if key in self._graphs:
            self._graph(path, self._graphs[key].get_graph(), depth + 1)
        else:
            self._pipeline(path, key, depth + 1)
        self._line("end", depth)

    def _graph(self, path: tuple[str, ...], graph: Any, depth: int) -> None:
        for name in graph.nodes:
            self._line(f"{self._id((*path, name))}({_quoted(name.strip('_'))})", depth)
        for edge in graph.edges:
            self._arrow(
                (*path, edge.source), (*path, edge.target), str(edge.data or ""), depth, edge.conditional
            )

    def _pipeline(self, path: tuple[str, ...], key: str, depth: int) -> None:
        pipeline = self._plan.pipelines[key]
        for name in (START, END):
            self._line(f"{self._id((*path, name))}(({_quoted(name)}))", depth)
        for stage in pipeline.stages:
            if stage.kind == "join":
                self._line(f"{self._id((*path, stage.id))}{{{_quoted(_stage_label(stage))}}}", depth)
            else:
                self._node((*path, stage.id), stage.target, _stage_label(stage), depth)
        for index, edge in enumerate(pipeline.edges):
            target = (*path, f"sink {index}" if edge.sink else edge.target)
            if edge.sink:
                self._line(
                    f"{self._id(target)}[/{_quoted(str(edge.sink.path or edge.sink.callable))}/]", depth
                )
            self._arrow((*path, edge.source), target, _edge_label(edge), depth, edge.condition is not None)
