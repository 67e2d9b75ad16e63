"""A LangGraph graph in progress. A custom agent runs as a graph with one node."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

from steadycrew.core import limits
from steadycrew.core.wire.activities import STEP_GRAPH
from steadycrew.core.wire.plan import agent_of
from steadycrew.core.wire.results import GraphResult, StepResult
from steadycrew.core.wire.steps import GraphStep
from steadycrew.workflows.interpreter.frames import Call, Done, Frame

if TYPE_CHECKING:
    from steadycrew.workflows.interpreter.interpreter import Interpreter


class GraphRun(Frame):
    """Runs `step_graph` until the graph ends. The graph's own state is in its checkpoints, in Redis."""

    kind: Literal["graph"]
    number: int = 0

    def start(self, run: Interpreter) -> None:
        self._step(run, run.outline.nodes[self.assignment.node].first_nodes)

    def _step(self, run: Interpreter, nodes: str) -> None:
        self.number += 1
        step = GraphStep(
            id=self.path.child(self.number),
            assignment=self.assignment,
            frame=self.path,
            number=self.number,
            spend=self.spend,
        )
        label = f"{agent_of(self.assignment.node)}: {nodes}"
        run.call(self, STEP_GRAPH, step, label, uses_a_step=self.number == 1 or self._counts_each_step(run))

    def _counts_each_step(self, run: Interpreter) -> bool:
        return run.state.sender_limits_steps or not run.outline.nodes[self.assignment.node].runs_as_one_step

    def steps_left(self, run: Interpreter) -> int:
        """How many supersteps or calls its next activity may make. That activity has been counted as one."""
        if not self._counts_each_step(run):
            return limits.NO_LIMIT
        return run.state.max_steps - run.state.steps_used.get(self.scope, 1) + 1

    def on_result(self, run: Interpreter, call: Call, result: StepResult) -> None:
        assert isinstance(result, GraphResult)
        if result.steps > 1 and self._counts_each_step(run):
            run.state.use_steps(self.scope, result.steps - 1)
        if result.end:
            run.finish(self, Done(ref=result.ref, next_agent=result.next_agent))
        else:
            self._step(run, result.next_nodes)
