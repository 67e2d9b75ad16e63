"""A map in progress: a flow run once for each item of a list, a set number at a time."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

from steadycrew.core.data import ErrorInfo
from steadycrew.core.plan import Stage
from steadycrew.core.protocol import FlowStep, Result
from steadycrew.workflows.frames import Call, Done, Frame
from steadycrew.workflows.visit import FATAL

if TYPE_CHECKING:
    from steadycrew.workflows.interpreter import Interpreter


class MapRun(Frame):
    """`results` holds, by item, the reference to its result without this frame's path, or "" for none."""

    kind: Literal["map"]
    flow: str
    stage: str
    width: int = 0
    finished: int = 0
    results: list[str] = []

    def _stage(self, run: Interpreter) -> Stage:
        return run.outline.flows[self.flow].stage(self.stage)

    def _step(self, name: str, **fields: object) -> FlowStep:
        fields |= {"id": f"{self.path}{name}", "flow": self.flow, "stage": self.stage}
        return FlowStep.model_validate(fields)

    def start(self, run: Interpreter) -> None:
        step = self._step("items", refs=[self.scene.source])
        run.call(self, "split_value", step, f"{self.stage}: split", True)

    def on_result(self, run: Interpreter, call: Call, result: Result) -> None:
        if call.activity == "split_value":
            self.width = result.width
            self._advance(run)
        elif call.activity == "keep_error":
            self.on_child(run, call.tag, Done(ref=call.id))
        else:
            run.finish(self, Done(ref=call.id))

    def on_child(self, run: Interpreter, tag: str, done: Done) -> None:
        self.results[int(tag)] = (done.ref or "").removeprefix(self.path)
        self.finished += 1
        run.state.used.pop(self._item_path(tag), None)
        self._advance(run)

    def _advance(self, run: Interpreter) -> None:
        if not self.scene.in_map:
            counts = {"name": self.stage, "finished": self.finished, "total": self.width}
            run.note("progress", self.path, suffix=str(self.finished), **counts)
        while len(self.results) < min(self.width, self.finished + self._stage(run).concurrency):
            index = str(len(self.results))
            self.results.append("")
            path = self._item_path(index)
            scene = self.seeing(source=f"{self.path}items={index}", chat=False, visible=False, in_map=True)
            run.spawn(self, "flow", path=path, scene=scene, tag=index, scope=path)
        if self.finished == self.width:
            step = self._step("results", refs=[ref for ref in self.results if ref], prefix=self.path)
            run.call(self, "collect_values", step, f"{self.stage}: collect {self.width} items", True)

    def _item_path(self, index: str) -> str:
        return f"{self.path}{index}/"

    def rescue(self, run: Interpreter, below: Frame | None, failed: list[Call], error: ErrorInfo) -> bool:
        if below is None or error.type in FATAL or not self._stage(run).collect_errors:
            return False
        run.discard(below.path, error)
        step = self._step(f"{below.tag}=error", error=error)
        run.call(self, "keep_error", step, f"{self.stage}: item {below.tag} failed", True, tag=below.tag)
        return True
