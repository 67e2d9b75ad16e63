"""A pipeline or a team in progress: values travel along edges, and wait at joins."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

from steadycrew.core.base import Frozen
from steadycrew.core.wire.data import ErrorInfo
from steadycrew.core.wire.money import Spend
from steadycrew.core.wire.plan import END, START, Edge, Pipeline, Stage, agent_of
from steadycrew.core.wire.protocol import Assignment, EdgeStats, PipelineStep, Result, Routed, Step
from steadycrew.workflows.interpreter.frames import SLEEP, Call, Done, Frame, extended

if TYPE_CHECKING:
    from steadycrew.workflows.interpreter.interpreter import Interpreter

_EXITED = ErrorInfo(type="TurnCancelledError", message="An exit condition ended the pipeline.")
_TRAIL_KEPT = 8


class Token(Frozen):
    """A value on its way. `depth` counts the stages behind it; `trail` has its last edges, newest first."""

    ref: str
    stage: str = START
    depth: int = 0
    trail: list[int] = [0]
    chain: list[str] = []
    spend: Spend = Spend()
    aside: bool = False
    forwarded: bool = False

    @property
    def edge(self) -> int:
        return self.trail[0]

    def moved(self, **changes: object) -> Token:
        return self.model_copy(update=changes)

    def along(self, edge: Edge, route: Routed) -> Token:
        return self.moved(
            ref=route.ref or self.ref,
            stage=edge.target,
            depth=self.depth + 1,
            trail=[route.edge, *self.trail][:_TRAIL_KEPT],
            aside=self.aside or edge.aside,
            forwarded=edge.mode == "forward",
        )


class PipelineRun(Frame):
    """`active` holds the tokens being worked on, by path; `held` those that wait at a join, by its input.

    `routing` queues, by stage, the paths of tokens whose edges have conditions. They go one at a time, so
    that each is judged on counts that include those before it.
    """

    kind: Literal["flow"]
    active: dict[str, Token] = {}
    held: dict[str, dict[str, list[Token]]] = {}
    routing: dict[str, list[str]] = {}
    handed: dict[str, list[str]] = {}
    latest: dict[str, str] = {}
    runs: dict[str, int] = {}
    stats: dict[int, EdgeStats] = {}
    arrived: list[Token] = []
    stranded: Token | None = None

    def _pipeline(self, run: Interpreter) -> Pipeline:
        return run.outline.pipelines[self.assignment.node]

    def start(self, run: Interpreter) -> None:
        self._route(run, f"{self.path}0", Token(ref=self.assignment.source, chain=self.assignment.chain))
        self._advance(run)

    def on_child(self, run: Interpreter, tag: str, done: Done) -> None:
        token = self.active.pop(tag)
        stage = self._pipeline(run).stage(token.stage)
        chain = extended(token.chain, agent_of(stage.target)) if stage.kind == "agent" else token.chain
        # A free step, such as a check between two model steps, passes on the cost of what it was given.
        spend = done.spend if done.spend.cost or done.spend.models else token.spend
        self._finished(run, tag, token.moved(ref=done.ref or token.ref, spend=spend, chain=chain))

    def on_result(self, run: Interpreter, call: Call, result: Result) -> None:
        if not call.tag:
            run.finish(self, Done(ref=call.id))
            return
        token = self.active.pop(call.tag)
        if call.activity == "collect_values":
            self._finished(run, call.tag, token.moved(ref=call.id))
            return
        if call.activity == "compose_prompt":
            self._visit(run, call.tag, token.moved(ref=call.id))
        elif call.activity == SLEEP:
            self._deliver(run, token)
        elif exits := [route for route in result.routes if route.action == "exit"]:
            run.discard(self.path, _EXITED, keep=self)
            run.finish(self, Done(ref=exits[0].ref or token.ref))
            return
        else:
            self.routing[token.stage].pop(0)
            self._follow(run, call.tag, token, result.routes)
            self._route_next(run, token.stage)
        self._advance(run)

    def _finished(self, run: Interpreter, path: str, token: Token) -> None:
        self.latest[token.stage.removesuffix(".map")] = token.ref
        self._route(run, path, token)
        self._advance(run)

    def _route(self, run: Interpreter, path: str, token: Token) -> None:
        edges = self._pipeline(run).edges_from(token.stage)
        if not token.forwarded and all(edge.plain for _, edge in edges):
            self._follow(run, path, token, [Routed(edge=index) for index, _ in edges])
            return
        self.active[path] = token
        self.routing.setdefault(token.stage, []).append(path)
        self._route_next(run, token.stage)

    def _route_next(self, run: Interpreter, stage: str) -> None:
        path = next(iter(self.routing[stage]), None)
        if path is None or f"{path}=route" in run.state.calls:
            return
        token, edges = self.active[path], self._pipeline(run).edges_from(stage)
        stats = {index: self.stats[index] for index, _ in edges if index in self.stats}
        step = self._step(f"{path}=route", stage, refs=[token.ref], spend=token.spend, stats=stats)
        local = not any(edge.runs_code for _, edge in edges)
        # Forwarding runs no agent, so it counts as a step itself, or a cycle of it would never end.
        run.call(self, "route_value", step, f"{stage}: route", local, tag=path, counts=token.forwarded)

    def _follow(self, run: Interpreter, path: str, token: Token, routes: list[Routed]) -> None:
        edges, went_on = self._pipeline(run).edges, False
        # Context goes first, so that it is there for a step that the same value starts.
        for route in sorted(routes, key=lambda route: edges[route.edge].mode != "context"):
            edge, stats = edges[route.edge], self.stats.get(route.edge, EdgeStats())
            self.stats[route.edge] = EdgeStats(
                passed=stats.passed + (route.action == "deliver"),
                spend=stats.spend + token.spend,
                stopped=route.action == "stop",
            )
            if route.action == "deliver" and not edge.sink:
                went_on |= edge.mode != "context"
                self._send(run, path, edge, token.along(edge, route))
        if not went_on and (self.stranded is None or _rank(token) > _rank(self.stranded)):
            self.stranded = token

    def _send(self, run: Interpreter, path: str, edge: Edge, token: Token) -> None:
        way = f"{path}=edge{token.edge}"
        if edge.source != START and edge.target != END and not self.assignment.in_map:
            source, target = (shown_name(stage) for stage in (edge.source, edge.target))
            run.note("handoff", way, agent=source, to_agent=target, name=edge.label)
        if edge.delay:
            self.active[way] = token
            run.call(self, SLEEP, Step(id=way), f"wait before {edge.target}", tag=way, delay=edge.delay)
        else:
            self._deliver(run, token)

    def _deliver(self, run: Interpreter, token: Token) -> None:
        pipeline = self._pipeline(run)
        edge = pipeline.edges[token.edge]
        if edge.target == END:
            self.arrived.append(token)
            return
        stage = pipeline.stage(edge.target)
        if edge.mode == "context":
            self.handed.setdefault(stage.id, []).append(token.ref)
        elif edge.mode == "forward":
            self._route(run, self._new_path(pipeline, token), token)
        elif stage.kind == "join":
            self.held.setdefault(stage.id, {}).setdefault(edge.source, []).append(token)
        else:
            self._begin(run, stage, self._new_path(pipeline, token), token)

    def _new_path(self, pipeline: Pipeline, token: Token) -> str:
        self.runs[token.stage] = self.runs.get(token.stage, 0) + 1
        position = pipeline.positions[token.stage]
        return f"{self.path}{token.depth}.{position}.{self.runs[token.stage]}-{token.stage}"

    def _begin(self, run: Interpreter, stage: Stage, path: str, token: Token) -> None:
        handed = self.handed.pop(stage.id, [])
        self.active[path] = token
        if stage.kind == "map":
            assignment = self._assignment(node=stage.target, source=token.ref, chain=token.chain)
            settings = {"pipeline": self.assignment.node, "stage": stage.id}
            run.spawn(self, "map", path=f"{path}/", assignment=assignment, tag=path, **settings)
        elif handed or stage.template or stage.shared_prompt:
            step = self._step(f"{path}=prompt", stage.id, refs=[token.ref, *handed])
            run.call(self, "compose_prompt", step, f"{stage.id}: prompt", True, tag=path)
        else:
            self._visit(run, path, token)

    def _visit(self, run: Interpreter, path: str, token: Token) -> None:
        pipeline = self._pipeline(run)
        stage = pipeline.stage(token.stage)
        chat = self.assignment.chat and pipeline.edges[token.edge].source == START
        # A prompt made from the user's message takes that message's place.
        rewritten = self.assignment.source == self.assignment.message and chat
        assignment = self._assignment(
            node=stage.target,
            source=token.ref,
            chain=token.chain,
            chat=chat,
            message=token.ref if rewritten else self.assignment.message,
            earlier=self.assignment.earlier if chat else [],
            visible=self.assignment.visible and _is_last(pipeline, stage),
            scratch=True,
        )
        if run.outline.nodes[stage.target].kind == "loop":
            assignment = assignment.model_copy(update={"steps": {}})
        self.active[path] = token
        settings = {"timeout": stage.timeout, "retries": stage.retries, "retry_delay": stage.retry_delay}
        run.spawn(self, "visit", path=path, assignment=assignment, tag=path, name=stage.id, **settings)

    def _advance(self, run: Interpreter) -> None:
        """Fire the joins that have nothing left to wait for, and end once nothing moves."""
        pipeline = self._pipeline(run)
        for stage in pipeline.stages:
            if stage.id in self.held and not self._may_get_more(pipeline, stage):
                self._join(run, stage)
        if self.active:
            return
        if self.held:  # Joins in a cycle wait for each other.
            self._join(run, next(stage for stage in pipeline.stages if stage.id in self.held))
        else:
            self._end(run, pipeline)

    def _may_get_more(self, pipeline: Pipeline, join: Stage) -> bool:
        moving = [token.stage for token in self.active.values()]
        live = pipeline.reachable([*moving, *self.held], join.id)
        return join.id in moving or any(source in live for source in join.inputs)

    def _join(self, run: Interpreter, stage: Stage) -> None:
        pipeline, waiting = self._pipeline(run), self.held.pop(stage.id)
        tokens: list[Token] = []
        for source in stage.inputs:
            queue = sorted(waiting.get(source, []), key=_order)
            # Of a step that went round a cycle, the earlier results were drafts.
            tokens += queue[-1:] if _in_cycle(pipeline, source, avoiding=stage.id) else queue
        sources = [pipeline.edges[token.edge].source for token in tokens]
        token = max(tokens, key=_rank).moved(spend=sum((token.spend for token in tokens), Spend()))
        path = self._new_path(pipeline, token)
        self.active[path] = token
        step = self._step(path, stage.id, refs=[token.ref for token in tokens], names=sources)
        label = f"join {', '.join(map(shown_name, sources))}"
        # Like forwarding, a join could go round a cycle that runs no agent.
        run.call(
            self,
            "collect_values",
            step,
            label,
            not stage.reducer,
            tag=path,
            counts=_in_cycle(pipeline, stage.id),
        )

    def _end(self, run: Interpreter, pipeline: Pipeline) -> None:
        arrived = sorted(self.arrived, key=_order)
        results = [token.ref for token in arrived if not token.aside]
        if not results and not pipeline.per_item:
            # Nothing reached the end by a main road: hand on the value that got furthest.
            furthest = self.stranded or (arrived[-1] if arrived else None)
            results = [furthest.ref] if furthest else [self.assignment.source]
        if len(results) > 1:
            step = self._step(f"{self.path}{END}", END, refs=results)
            run.call(self, "collect_values", step, "collect the results", True)
        else:
            run.finish(self, Done(ref=results[0] if results else None))

    def _assignment(self, **changes: object) -> Assignment:
        steps = self.assignment.steps | self.latest
        return self.seeing(**{"steps": steps, "entered": None, "root": False, "caller": None, **changes})

    def _step(self, step_id: str, stage: str, **fields: object) -> PipelineStep:
        fields |= {
            "id": step_id,
            "assignment": self._assignment(),
            "pipeline": self.assignment.node,
            "stage": stage,
        }
        return PipelineStep.model_validate(fields)


def _rank(token: Token) -> tuple[bool, int, list[int]]:
    return not token.aside, token.depth, token.trail


def _order(token: Token) -> tuple[int, int, list[int]]:
    """As the edges were declared, whichever branch was the quickest."""
    return token.edge, token.depth, token.trail


def _in_cycle(pipeline: Pipeline, stage: str, avoiding: str | None = None) -> bool:
    following = [edge.target for _, edge in pipeline.edges_from(stage) if edge.mode != "context"]
    return stage in pipeline.reachable(following, avoiding)


def shown_name(stage: str) -> str:
    """A stage as its author knows it, without what the compiler added to tell it from others."""
    return "+".join(part.partition(".")[0] for part in stage.split("+") if part)


def _is_last(pipeline: Pipeline, stage: Stage) -> bool:
    """Whether the stage's reply is sure to be the flow's result, so that it may stream to the user."""
    endings = [edge for edge in pipeline.edges if edge.target == END]
    ways_out = [edge for _, edge in pipeline.edges_from(stage.id)]
    return ways_out == endings and len(endings) == 1 and endings[0].plain
