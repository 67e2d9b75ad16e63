"""The interpreter's state, and the frame at its root."""

from __future__ import annotations

import base64
import zlib
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import Field, TypeAdapter

from steadycrew.core import limits
from steadycrew.core.base import Json, Stored
from steadycrew.core.wire.protocol import Assignment, CommitRequest, Decision, Note, Result, Step
from steadycrew.workflows.interpreter.frames import Call, Done, Frame
from steadycrew.workflows.interpreter.loop import Loop
from steadycrew.workflows.interpreter.map import MapRun
from steadycrew.workflows.interpreter.pipeline import PipelineRun
from steadycrew.workflows.interpreter.visit import GraphRun, Visit

if TYPE_CHECKING:
    from steadycrew.workflows.interpreter.interpreter import Interpreter


class Root(Frame):
    """Brings the session's summary up to date if it is due, then visits the crew's entry."""

    kind: Literal["root"]
    summarize: bool = False

    def start(self, run: Interpreter) -> None:
        if self.summarize:
            step = Step(id="0-summary", assignment=Assignment(node=run.outline.entry))
            run.call(self, "summarize_session", step, "summarise the session")
        else:
            self._enter(run)

    def on_result(self, run: Interpreter, call: Call, result: Result) -> None:
        self._enter(run)

    def _enter(self, run: Interpreter) -> None:
        entry = run.outline.entry
        assignment = Assignment(node=entry, visible=True, muted=run.outline.guards_output, root=True)
        run.spawn(self, "visit", path=f"1-{entry}", assignment=assignment)

    def on_child(self, run: Interpreter, tag: str, done: Done) -> None:
        run.state.ending = CommitRequest(turn=run.state.turn, status="completed", output=done.ref)


AnyFrame = Annotated[Root | Visit | Loop | GraphRun | PipelineRun | MapRun, Field(discriminator="kind")]
FRAME: TypeAdapter[AnyFrame] = TypeAdapter(AnyFrame)


class State(Stored):
    """All that a turn carries into its next run. `used` counts steps by scope; `last` is the newest reply.

    `receipts` stand for all that the turn's steps have written to Redis. If the turn `doubts_redis`, they
    are to be checked as soon as no step runs.
    """

    turn: str
    max_steps: int
    frames: dict[str, AnyFrame] = {}
    calls: dict[str, Call] = {}
    used: dict[str, int] = {}
    notes: list[Note] = []
    decisions: list[Decision] = []
    last: str | None = None
    deadline: float | None = None
    epoch: int = 0
    ending: CommitRequest | None = None
    receipts: list[str] = []
    doubts_redis: bool = False

    def packed(self) -> Json:
        """A large state is compressed, to stay below Temporal's 2 MB. Its paths repeat a great deal."""
        text = self.dumps().encode()
        if len(text) <= limits.INLINE_BYTES:
            return self.wire()
        return {"packed": base64.b64encode(zlib.compress(text)).decode()}

    @classmethod
    def unpacked(cls, data: Json) -> State:
        if "packed" in data:
            return cls.model_validate_json(zlib.decompress(base64.b64decode(data["packed"])))
        return cls.model_validate(data)
