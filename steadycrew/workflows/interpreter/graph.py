"""A LangGraph graph in progress. A custom agent runs as a graph with one node."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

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
        run.call(self, STEP_GRAPH, step, f"{agent_of(self.assignment.node)}: {nodes}", uses_a_step=True)

    def on_result(self, run: Interpreter, call: Call, result: StepResult) -> None:
        assert isinstance(result, GraphResult)
        if result.end:
            run.finish(self, Done(ref=result.ref, next_agent=result.next_agent))
        else:
            self._step(run, result.next_nodes)
