"""A map in progress: part of a pipeline, run once for each item of a list, a set number at a time."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Any, Literal

from steadycrew.core.base import Json, stored_as
from steadycrew.core.wire.activities import COLLECT_VALUES, KEEP_ERROR, SPLIT_VALUE
from steadycrew.core.wire.data import ErrorInfo
from steadycrew.core.wire.plan import Stage
from steadycrew.core.wire.results import CollectResult, KeptErrorResult, SplitResult, StepResult
from steadycrew.core.wire.step_ids import StepId
from steadycrew.core.wire.steps import PipelineStep
from steadycrew.workflows.interpreter.frames import Call, Done, Frame
from steadycrew.workflows.interpreter.tokens import shown_name
from steadycrew.workflows.interpreter.visit import FATAL

if TYPE_CHECKING:
    from steadycrew.workflows.interpreter.interpreter import Interpreter

# The state must fit in one Temporal payload, and the concurrencies of nested maps multiply. Past this many
# frames, an inner map runs one item at a time.
_MANY_FRAMES = 500


class MapRun(Frame):
    kind: Literal["map"]
    # The pipeline that the map is a stage of. `assignment.node` names the one that each item runs.
    pipeline: Annotated[str, stored_as("flow")]
    stage: str
    width: int = 0
    started: int = 0
    finished: int = 0
    # Where the finished items' results are. A result's id is its item's path followed by an ending, and most
    # items share one ending. So listing the items by ending costs a few bytes each, however long the ids are.
    # `collect_values` gets the endings as `refs`, and the lists as `names`.
    endings: dict[str, list[int]] = {}

    def _stage(self, run: Interpreter) -> Stage:
        return run.outline.pipelines[self.pipeline].stage(self.stage)

    def _step(self, step_id: StepId, **fields: Any) -> PipelineStep:
        return PipelineStep(id=step_id, pipeline=self.pipeline, stage=self.stage, prefix=self.path, **fields)

    def start(self, run: Interpreter) -> None:
        step = self._step(self.path.child("items"), refs=[self.assignment.source])
        run.call(self, SPLIT_VALUE, step, f"{shown_name(self.stage)}: split", local=True)

    def on_result(self, run: Interpreter, call: Call, result: StepResult) -> None:
        match result:
            case SplitResult():
                self.width = result.width
                self._advance(run)
            case KeptErrorResult():
                self.on_child(run, call.tag, Done(ref=call.id))
            case CollectResult():
                run.finish(self, Done(ref=call.id))

    def on_child(self, run: Interpreter, tag: str, done: Done) -> None:
        if done.ref:
            self.endings.setdefault(done.ref.removeprefix(self.path.item(tag)), []).append(int(tag))
        self.finished += 1
        run.state.steps_used.pop(self.path.item(tag), None)
        self._advance(run)

    def _advance(self, run: Interpreter) -> None:
        if not self.assignment.in_map:
            counts: Json = {"name": shown_name(self.stage), "finished": self.finished, "total": self.width}
            run.publish("progress", self.path, key=str(self.finished), **counts)
        while self.started < self.width and self._has_room(run):
            index = str(self.started)
            self.started += 1
            path = self.path.item(index)
            assignment = self.assignment_with(
                source=path.item_value, sees_conversation=False, visible=False, in_map=True
            )
            run.spawn(self, "flow", path=path, assignment=assignment, tag=index, scope=path)
        if self.finished == self.width:
            self._collect(run)

    def _has_room(self, run: Interpreter) -> bool:
        one_at_a_time = self.assignment.in_map and len(run.state.frames) > _MANY_FRAMES
        return self.started - self.finished < (1 if one_at_a_time else self._stage(run).concurrency)

    def _collect(self, run: Interpreter) -> None:
        endings, self.endings = sorted(self.endings.items()), {}
        names = [",".join(map(str, sorted(items))) for _, items in endings]
        step = self._step(self.path.child("results"), refs=[ending for ending, _ in endings], names=names)
        run.call(
            self, COLLECT_VALUES, step, f"{shown_name(self.stage)}: collect {self.width} items", local=True
        )

    def rescue(self, run: Interpreter, below: Frame | None, failed: list[Call], error: ErrorInfo) -> bool:
        """With `on_error: collect`, a failed item's error becomes its result, and the other items go on."""
        if below is None or error.type in FATAL or not self._stage(run).collect_errors:
            return False
        run.discard(below.path, error)
        step = self._step(below.path.item_error, error=error)
        label = f"{shown_name(self.stage)}: item {below.tag} failed"
        run.call(self, KEEP_ERROR, step, label, local=True, tag=below.tag)
        return True
