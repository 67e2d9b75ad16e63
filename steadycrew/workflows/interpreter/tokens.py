"""The values that travel through a pipeline, and what can be told of a pipeline from its shape."""

from __future__ import annotations

from typing import Annotated

from steadycrew.core.base import Frozen, changed, stored_as
from steadycrew.core.wire.money import Spend
from steadycrew.core.wire.plan import END, START, Edge, Pipeline, Stage
from steadycrew.core.wire.results import Routed
from steadycrew.core.wire.step_ids import StepId

_EDGES_KEPT = 8


class Token(Frozen):
    """One value on its way through a pipeline, like a token in a Petri net. A fork makes several."""

    # The record that holds the value.
    ref: StepId
    # The stage that it is at, and how many stages are behind it.
    stage: str = START
    depth: int = 0
    # The indexes of the last edges that it crossed, newest first.
    edges_crossed: Annotated[list[int], stored_as("trail")] = [0]
    # The agents that it has been through.
    chain: list[str] = []
    # What the last step that spent anything on it cost, for `cost` conditions.
    spend: Spend = Spend()
    # It is on a side branch, whose value is not the pipeline's result.
    aside: bool = False
    # It passes through its stage without running it.
    forwarded: bool = False

    @property
    def edge(self) -> int:
        return self.edges_crossed[0]

    @property
    def progress(self) -> tuple[bool, int, list[int]]:
        """Sorts by how far tokens have got. One on the main branch is further than any on a side branch."""
        return not self.aside, self.depth, self.edges_crossed

    @property
    def declared_order(self) -> tuple[int, int, list[int]]:
        """Sorts tokens as their edges were declared, whichever branch was the quickest."""
        return self.edge, self.depth, self.edges_crossed

    def along(self, edge: Edge, route: Routed) -> Token:
        return changed(
            self,
            ref=route.ref or self.ref,
            stage=edge.target,
            depth=self.depth + 1,
            edges_crossed=[route.edge, *self.edges_crossed][:_EDGES_KEPT],
            aside=self.aside or edge.aside,
            forwarded=edge.mode == "forward",
        )


def is_in_cycle(pipeline: Pipeline, stage: str, avoiding: str | None = None) -> bool:
    following = [edge.target for _, edge in pipeline.edges_from(stage) if edge.mode != "context"]
    return stage in pipeline.reachable(following, avoiding)


def is_last(pipeline: Pipeline, stage: Stage) -> bool:
    """Whether the stage's reply is sure to be the pipeline's result, so that it may stream to the user."""
    endings = [edge for edge in pipeline.edges if edge.target == END]
    ways_out = [edge for _, edge in pipeline.edges_from(stage.id)]
    return ways_out == endings and len(endings) == 1 and endings[0].plain


def shown_name(stage: str) -> str:
    """A stage as its author knows it, without what the compiler added to tell it from others."""
    return "+".join(part.partition(".")[0] for part in stage.split("+") if part)
