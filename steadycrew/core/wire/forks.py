"""What a fork starts from, and the recording that answers its calls. A case of an eval has both too."""

from __future__ import annotations

from typing import Any, Literal, TypeVar

from steadycrew.core.base import Frozen, Json
from steadycrew.core.wire.data import Slot
from steadycrew.core.wire.records import ToolDetails
from steadycrew.core.wire.step_ids import NO_STEP, StepId
from steadycrew.core.wire.stored import Exchange, SlotWrite, Summary
from steadycrew.core.wire.waits import WaitEnd


class Past(Frozen):
    """A session as one of its turns found it."""

    exchanges: list[Exchange] = []
    summary: Summary | None = None
    slots: list[Slot] = []
    # The user's memories, as the turn's prompts showed them.
    memories: str = ""
    # By agent, the checkpoints of its graph, as `GraphStates` reads them.
    graphs: dict[str, dict[str, str]] = {}


class Recorded(Frozen):
    """Something that happened in a turn, and that a fork may use once."""

    step: StepId = NO_STEP
    # The turn was a fork itself, and had this from its original and never used it.
    unused: bool = False

    @property
    def subject(self) -> str:
        """An entry fits what has the same `subject`, and the same `about` unless it has none."""
        raise NotImplementedError

    @property
    def about(self) -> Any:
        return None


E = TypeVar("E", bound=Recorded)


class RecordedCall(Recorded):
    """A call that was made, and its outcome."""

    tool: str
    # What it ran with. None stands for any arguments.
    args: Json | None = None
    # What a model is told.
    text: str = ""
    attachments: list[Json] = []
    is_error: bool = False
    # What code gets.
    details: ToolDetails = ToolDetails()
    slots: list[SlotWrite] = []
    # Set if the call was started and never recorded: the idempotency key that it had.
    cut_off_key: str | None = None

    @property
    def subject(self) -> str:
        return self.tool

    @property
    def about(self) -> Any:
        return self.args


class RecordedDecision(Recorded):
    """What a person was asked, and what they said. `decision` is None if nobody did."""

    kind: str = "tool"
    agent: str | None = None
    # These tell which question it answers. None stands for any `args` or `payload`.
    tool: str | None = None
    args: Json | None = None
    payload: Any = None
    # False if a fork took the answer over for a call that its own policy lets through.
    was_asked: bool = True

    decision: Literal["approve", "reject", "expire"] | None = None
    by: str | None = None
    reason: str | None = None
    # The arguments that the person gave in place of `args`.
    edit: Json | None = None
    value: Any = None

    @property
    def subject(self) -> str:
        return f"{self.kind}:{self.tool or ''}"

    @property
    def about(self) -> Any:
        return self.args if self.tool else self.payload


class RecordedWait(Recorded):
    """How a custom agent's own wait ended. The wait of a tool is part of that call's outcome."""

    key: str | None = None
    end: WaitEnd = WaitEnd(how="expire")

    @property
    def subject(self) -> str:
        return self.key or ""


class Recording(Frozen):
    """Each list is in the turn's order."""

    calls: list[RecordedCall] = []
    decisions: list[RecordedDecision] = []
    waits: list[RecordedWait] = []
