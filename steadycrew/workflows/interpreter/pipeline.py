"""A pipeline or a team in progress.

Each value goes round the same circle: a stage has `_finished` with it, `_route` picks the edges that it
takes, `_send` waits out any delay, and `_deliver` starts the next stage or holds the value at a join.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Any, Literal

from steadycrew.core.base import changed, stored_as
from steadycrew.core.wire.activities import COLLECT_VALUES, COMPOSE_PROMPT, ROUTE_VALUE
from steadycrew.core.wire.data import ErrorInfo
from steadycrew.core.wire.money import Spend
from steadycrew.core.wire.plan import END, START, Edge, Pipeline, Stage, agent_of
from steadycrew.core.wire.results import CollectResult, PromptResult, Routed, RouteResult, StepResult
from steadycrew.core.wire.step_ids import StepId
from steadycrew.core.wire.steps import Assignment, EdgeStats, PipelineStep, Step
from steadycrew.workflows.interpreter.frames import SLEEP, Call, Done, Frame, chain_through
from steadycrew.workflows.interpreter.tokens import Token, is_in_cycle, is_last, shown_name

if TYPE_CHECKING:
    from steadycrew.workflows.interpreter.interpreter import Interpreter

_EXITED = ErrorInfo(type="TurnCancelledError", message="An exit condition ended the pipeline.")


class PipelineRun(Frame):
    kind: Literal["flow"]
    # The tokens that are being worked on, by the path of that work.
    active: dict[StepId, Token] = {}
    # The tokens that wait at each join, by the stage that they come from.
    held: dict[str, dict[str, list[Token]]] = {}
    # For each stage, a queue of the tokens whose edges have conditions to check. They go one at a time, so
    # that a condition that counts messages sees all the tokens before it.
    routing: dict[str, list[StepId]] = {}
    # For each stage, the values that `context` edges have left for its next run.
    context: Annotated[dict[str, list[StepId]], stored_as("handed")] = {}
    # For each stage, its latest result, and how often it has been started.
    latest: dict[str, StepId] = {}
    runs: dict[str, int] = {}
    stats: dict[int, EdgeStats] = {}
    # The tokens that have reached the end, and the furthest of those that found no edge to take.
    arrived: list[Token] = []
    stranded: Token | None = None

    def _pipeline(self, run: Interpreter) -> Pipeline:
        return run.outline.pipelines[self.assignment.node]

    def start(self, run: Interpreter) -> None:
        self._route(run, self.path.child(0), Token(ref=self.assignment.source, chain=self.assignment.chain))
        self._advance(run)

    def on_child(self, run: Interpreter, tag: str, done: Done) -> None:
        path = StepId(tag)
        token = self.active.pop(path)
        stage = self._pipeline(run).stage(token.stage)
        chain = chain_through(token.chain, agent_of(stage.target)) if stage.kind == "agent" else token.chain
        # A free step, such as a check between two model steps, passes on the cost of what it was given.
        spend = done.spend if done.spend.cost or done.spend.models else token.spend
        self._finished(run, path, changed(token, ref=done.ref or token.ref, spend=spend, chain=chain))

    def on_result(self, run: Interpreter, call: Call, result: StepResult) -> None:
        if not call.tag:  # It has collected the pipeline's own result.
            run.finish(self, Done(ref=call.id))
            return
        path = StepId(call.tag)
        token = self.active.pop(path)
        match result:
            case CollectResult():
                self._finished(run, path, changed(token, ref=call.id))
            case RouteResult():
                self._routed(run, path, token, result.routes)
            case PromptResult():
                self._visit(run, path, changed(token, ref=call.id))
                self._advance(run)
            case _:  # An edge's delay is over.
                self._deliver(run, token)
                self._advance(run)

    def _routed(self, run: Interpreter, path: StepId, token: Token, routes: list[Routed]) -> None:
        if exits := [route for route in routes if route.action == "exit"]:
            run.discard(self.path, _EXITED, keep=self)
            run.finish(self, Done(ref=exits[0].ref or token.ref))
            return
        self.routing[token.stage].pop(0)
        self._follow(run, path, token, routes)
        self._route_next(run, token.stage)
        self._advance(run)

    def _finished(self, run: Interpreter, path: StepId, token: Token) -> None:
        self.latest[token.stage.removesuffix(".map")] = token.ref
        self._route(run, path, token)
        self._advance(run)

    def _route(self, run: Interpreter, path: StepId, token: Token) -> None:
        edges = self._pipeline(run).edges_from(token.stage)
        if not token.forwarded and all(edge.plain for _, edge in edges):
            self._follow(run, path, token, [Routed(edge=index) for index, _ in edges])
            return
        self.active[path] = token
        self.routing.setdefault(token.stage, []).append(path)
        self._route_next(run, token.stage)

    def _route_next(self, run: Interpreter, stage: str) -> None:
        path = next(iter(self.routing[stage]), None)
        if path is None or path.beside("route") in run.state.calls:
            return
        token, edges = self.active[path], self._pipeline(run).edges_from(stage)
        stats = {index: self.stats[index] for index, _ in edges if index in self.stats}
        step = self._step(path.beside("route"), stage, refs=[token.ref], spend=token.spend, stats=stats)
        local = not any(edge.runs_code for _, edge in edges)
        # Forwarding runs no agent, so it counts as a step itself, or a cycle of it would never end.
        run.call(
            self, ROUTE_VALUE, step, f"{stage}: route", local=local, tag=path, uses_a_step=token.forwarded
        )

    def _follow(self, run: Interpreter, path: StepId, token: Token, routes: list[Routed]) -> None:
        edges, went_on = self._pipeline(run).edges, False
        # `context` edges go first, so that their value is there for a stage that the same value starts.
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
        if not went_on and (self.stranded is None or token.progress > self.stranded.progress):
            self.stranded = token

    def _send(self, run: Interpreter, path: StepId, edge: Edge, token: Token) -> None:
        way = path.beside(f"edge{token.edge}")
        if edge.source != START and edge.target != END and not self.assignment.in_map:
            source, target = (shown_name(stage) for stage in (edge.source, edge.target))
            run.publish("handoff", way, agent=source, to_agent=target, name=edge.label)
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
            self.context.setdefault(stage.id, []).append(token.ref)
        elif edge.mode == "forward":
            self._route(run, self._new_path(pipeline, token), token)
        elif stage.kind == "join":
            self.held.setdefault(stage.id, {}).setdefault(edge.source, []).append(token)
        else:
            self._begin(run, stage, self._new_path(pipeline, token), token)

    def _new_path(self, pipeline: Pipeline, token: Token) -> StepId:
        self.runs[token.stage] = self.runs.get(token.stage, 0) + 1
        position = pipeline.positions[token.stage]
        return self.path.stage(token.depth, position, self.runs[token.stage], token.stage)

    def _begin(self, run: Interpreter, stage: Stage, path: StepId, token: Token) -> None:
        context = self.context.pop(stage.id, [])
        self.active[path] = token
        if stage.kind == "map":
            assignment = self._assignment(node=stage.target, source=token.ref, chain=token.chain)
            settings = {"pipeline": self.assignment.node, "stage": stage.id}
            run.spawn(self, "map", path=path.body, assignment=assignment, tag=path, **settings)
        elif context or stage.template or stage.shared_prompt:
            step = self._step(path.beside("prompt"), stage.id, refs=[token.ref, *context])
            run.call(self, COMPOSE_PROMPT, step, f"{stage.id}: prompt", local=True, tag=path)
        else:
            self._visit(run, path, token)

    def _visit(self, run: Interpreter, path: StepId, token: Token) -> None:
        pipeline = self._pipeline(run)
        stage = pipeline.stage(token.stage)
        is_first = self.assignment.sees_conversation and pipeline.edges[token.edge].source == START
        # A prompt made from the user's message takes that message's place.
        rewritten = self.assignment.source == self.assignment.message and is_first
        assignment = self._assignment(
            node=stage.target,
            source=token.ref,
            chain=token.chain,
            sees_conversation=is_first,
            message=token.ref if rewritten else self.assignment.message,
            earlier=self.assignment.earlier if is_first else [],
            visible=self.assignment.visible and is_last(pipeline, stage),
            may_run_concurrently=True,
        )
        if run.outline.nodes[stage.target].kind == "loop":  # Only code reads `steps`, so spare the history.
            assignment = changed(assignment, steps={})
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
            queue = sorted(waiting.get(source, []), key=lambda token: token.declared_order)
            # A stage in a cycle has delivered once for each round. Only its last result counts.
            tokens += queue[-1:] if is_in_cycle(pipeline, source, avoiding=stage.id) else queue
        sources = [pipeline.edges[token.edge].source for token in tokens]
        token = changed(
            max(tokens, key=lambda token: token.progress),
            spend=sum((token.spend for token in tokens), Spend()),
        )
        path = self._new_path(pipeline, token)
        self.active[path] = token
        step = self._step(path, stage.id, refs=[token.ref for token in tokens], names=sources)
        label = f"join {', '.join(map(shown_name, sources))}"
        # Like forwarding, a join could go round a cycle that runs no agent.
        run.call(
            self,
            COLLECT_VALUES,
            step,
            label,
            local=not stage.reducer,
            tag=path,
            uses_a_step=is_in_cycle(pipeline, stage.id),
        )

    def _end(self, run: Interpreter, pipeline: Pipeline) -> None:
        arrived = sorted(self.arrived, key=lambda token: token.declared_order)
        results = [token.ref for token in arrived if not token.aside]
        if not results and not pipeline.per_item:
            # No value on the main branch reached the end, so hand on the value that got furthest.
            furthest = self.stranded or (arrived[-1] if arrived else None)
            results = [furthest.ref] if furthest else [self.assignment.source]
        if len(results) > 1:
            step = self._step(self.path.child(END), END, refs=results)
            run.call(self, COLLECT_VALUES, step, "collect the results", local=True)
        else:
            run.finish(self, Done(ref=results[0] if results else None))

    def _assignment(self, **changes: object) -> Assignment:
        """For one of the pipeline's stages."""
        steps = self.assignment.steps | self.latest
        return self.assignment_with(steps=steps, entry_record=None, root=False, caller=None, **changes)

    def _step(self, step_id: StepId, stage: str, **fields: Any) -> PipelineStep:
        return PipelineStep(
            id=step_id, assignment=self._assignment(), pipeline=self.assignment.node, stage=stage, **fields
        )
