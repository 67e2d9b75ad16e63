"""The interpreter's state, and the frame at its root."""

from __future__ import annotations

import base64
import zlib
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import Field, TypeAdapter

from steadycrew.core import limits
from steadycrew.core.base import Json, Stored, stored_as
from steadycrew.core.wire.activities import SUMMARIZE_SESSION
from steadycrew.core.wire.protocol import CarriedEvent, CommitRequest, Decision
from steadycrew.core.wire.results import StepResult
from steadycrew.core.wire.step_ids import SUMMARY, StepId
from steadycrew.core.wire.steps import Assignment, Step
from steadycrew.workflows.interpreter.frames import Call, Done, Frame
from steadycrew.workflows.interpreter.graph import GraphRun
from steadycrew.workflows.interpreter.loop import Loop
from steadycrew.workflows.interpreter.map import MapRun
from steadycrew.workflows.interpreter.pipeline import PipelineRun
from steadycrew.workflows.interpreter.visit import Visit

if TYPE_CHECKING:
    from steadycrew.workflows.interpreter.interpreter import Interpreter


class Root(Frame):
    """Brings the session's summary up to date if it is due, then visits the crew's entry."""

    kind: Literal["root"]
    summarize: bool = False

    def start(self, run: Interpreter) -> None:
        if self.summarize:
            step = Step(id=SUMMARY, assignment=Assignment(node=run.outline.entry))
            run.call(self, SUMMARIZE_SESSION, step, "summarise the session")
        else:
            self._enter(run)

    def on_result(self, run: Interpreter, call: Call, result: StepResult) -> None:
        self._enter(run)

    def _enter(self, run: Interpreter) -> None:
        entry = run.outline.entry
        assignment = Assignment(node=entry, visible=True, withheld=run.outline.guards_output, root=True)
        run.spawn(self, "visit", path=StepId.first_visit(entry), assignment=assignment)

    def on_child(self, run: Interpreter, tag: str, done: Done) -> None:
        run.state.ending = CommitRequest(turn=run.state.turn, status="completed", output=done.ref)


AnyFrame = Annotated[Root | Visit | Loop | GraphRun | PipelineRun | MapRun, Field(discriminator="kind")]
FRAME: TypeAdapter[AnyFrame] = TypeAdapter(AnyFrame)


class State(Stored):
    """All that a turn carries through continue-as-new, and that is kept for a retry."""

    turn: str
    max_steps: int
    # The request gave a `max_steps` of its own, which holds inside graphs too.
    sender_limits_steps: bool = False
    frames: dict[StepId, AnyFrame] = {}
    calls: dict[StepId, Call] = {}
    # By `Frame.scope`.
    steps_used: Annotated[dict[str, int], stored_as("used")] = {}
    # Events that no activity has taken to Redis yet.
    carried_events: Annotated[list[CarriedEvent], stored_as("notes")] = []
    # Decisions that have arrived and aren't recorded yet.
    decisions: list[Decision] = []
    # The latest reply that is neither withheld nor inside a map. It is an unfinished turn's output.
    last_reply: Annotated[StepId | None, stored_as("last")] = None
    deadline: float | None = None
    # How often the turn has been retried.
    epoch: int = 0
    ending: CommitRequest | None = None
    # These stand for all that the turn's steps have written to Redis.
    receipts: list[str] = []
    # Redis has had an outage, so the receipts are to be checked as soon as no step runs.
    must_check_receipts: Annotated[bool, stored_as("doubts_redis")] = False

    def visits(self) -> list[Visit]:
        return [frame for frame in self.frames.values() if isinstance(frame, Visit)]

    def use_steps(self, scope: str, count: int) -> None:
        self.steps_used[scope] = self.steps_used.get(scope, 0) + count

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
