"""A map in progress: a flow run once for each item of a list, a set number at a time."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Literal

from steadycrew.core.base import stored_as
from steadycrew.core.wire.data import ErrorInfo
from steadycrew.core.wire.plan import Stage
from steadycrew.core.wire.protocol import PipelineStep, Result
from steadycrew.workflows.interpreter.frames import Call, Done, Frame
from steadycrew.workflows.interpreter.pipeline import shown_name
from steadycrew.workflows.interpreter.visit import FATAL

if TYPE_CHECKING:
    from steadycrew.workflows.interpreter.interpreter import Interpreter

# The state must fit in one Temporal payload, and the concurrencies of nested maps multiply. Past this many
# frames, an inner map runs one item at a time.
_CROWDED_FRAMES = 500


class MapRun(Frame):
    """`endings` lists the finished items by the reference to their result, less the item's own path.

    Most items end alike, so a wide map costs a few bytes an item, however long its steps' names are.
    """

    kind: Literal["map"]
    pipeline: Annotated[str, stored_as("flow")]
    stage: str
    width: int = 0
    started: int = 0
    finished: int = 0
    endings: dict[str, list[int]] = {}

    def _stage(self, run: Interpreter) -> Stage:
        return run.outline.pipelines[self.pipeline].stage(self.stage)

    def _step(self, name: str, **fields: object) -> PipelineStep:
        fields |= {
            "id": f"{self.path}{name}",
            "pipeline": self.pipeline,
            "stage": self.stage,
            "prefix": self.path,
        }
        return PipelineStep.model_validate(fields)

    def start(self, run: Interpreter) -> None:
        step = self._step("items", refs=[self.assignment.source])
        run.call(self, "split_value", step, f"{shown_name(self.stage)}: split", True)

    def on_result(self, run: Interpreter, call: Call, result: Result) -> None:
        if call.activity == "split_value":
            self.width = result.width
            self._advance(run)
        elif call.activity == "keep_error":
            self.on_child(run, call.tag, Done(ref=call.id))
        else:
            run.finish(self, Done(ref=call.id))

    def on_child(self, run: Interpreter, tag: str, done: Done) -> None:
        if done.ref:
            self.endings.setdefault(done.ref.removeprefix(self._item_path(tag)), []).append(int(tag))
        self.finished += 1
        run.state.used.pop(self._item_path(tag), None)
        self._advance(run)

    def _advance(self, run: Interpreter) -> None:
        if not self.assignment.in_map:
            counts = {"name": shown_name(self.stage), "finished": self.finished, "total": self.width}
            run.note("progress", self.path, suffix=str(self.finished), **counts)
        while self.started < self.width and self._has_room(run):
            index = str(self.started)
            self.started += 1
            path = self._item_path(index)
            assignment = self.seeing(source=f"{path}item", chat=False, visible=False, in_map=True)
            run.spawn(self, "flow", path=path, assignment=assignment, tag=index, scope=path)
        if self.finished == self.width:
            self._collect(run)

    def _has_room(self, run: Interpreter) -> bool:
        crowded = self.assignment.in_map and len(run.state.frames) > _CROWDED_FRAMES
        return self.started - self.finished < (1 if crowded else self._stage(run).concurrency)

    def _collect(self, run: Interpreter) -> None:
        endings, self.endings = sorted(self.endings.items()), {}
        names = [",".join(map(str, sorted(items))) for _, items in endings]
        step = self._step("results", refs=[ending for ending, _ in endings], names=names)
        run.call(self, "collect_values", step, f"{shown_name(self.stage)}: collect {self.width} items", True)

    def _item_path(self, index: str) -> str:
        return f"{self.path}{index}/"

    def rescue(self, run: Interpreter, below: Frame | None, failed: list[Call], error: ErrorInfo) -> bool:
        if below is None or error.type in FATAL or not self._stage(run).collect_errors:
            return False
        run.discard(below.path, error)
        step = self._step(f"{below.tag}/error", error=error)
        label = f"{shown_name(self.stage)}: item {below.tag} failed"
        run.call(self, "keep_error", step, label, True, tag=below.tag)
        return True
