"""The small things that a turn keeps beside its journal. Unlike a record, a fact can be overwritten.

Most let a graph's node, which runs again from its start after a crash or an approval, find its earlier calls.
Each function here names one fact. The keys and the JSON of the values are stored data.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, Literal, NamedTuple, TypeVar

from pydantic import TypeAdapter

from steadycrew.core.base import Frozen, Json, digest
from steadycrew.core.wire.data import ErrorInfo
from steadycrew.core.wire.money import Spend
from steadycrew.core.wire.records import StoredException
from steadycrew.core.wire.step_ids import StepId

V = TypeVar("V")


@dataclass(frozen=True)
class Fact(Generic[V]):
    """Where a value of type `V` is kept, and how it is converted to text and back."""

    key: str
    encode: Callable[[V], str]
    decode: Callable[[str], V]


def _json(key: str, adapter: TypeAdapter[V]) -> Fact[V]:
    return Fact(key, lambda value: adapter.dump_json(value).decode(), adapter.validate_json)


class Fingerprint(NamedTuple):
    """Digests of a call's arguments, with the parts that look like times or random ids kept apart."""

    stable: str
    volatile: list[str]


class Drift(NamedTuple):
    """How the volatile parts of a call's arguments have changed between runs of its node."""

    last_seen: list[str]
    # The indexes of the parts that have changed on every run.
    always_changing: list[int]


class Breakpoint(NamedTuple):
    """A graph's static breakpoint. It is `inside` a node if it belongs to a graph that the node runs."""

    checkpoint_id: str
    when: Literal["before", "after", "inside"]
    nodes: list[str]


class Tally(Frozen):
    """What a graph step has used so far: LangGraph's supersteps, and the cost of each call."""

    supersteps: int = 0
    # How many of them came before the graph's last pause of its own, after which LangGraph counts anew.
    before_resuming: int = 0
    calls: dict[StepId, Spend] = {}


class LeftOut(Frozen):
    """What an agent's requests do without, since its provider refused one that had it all."""

    # Who refused, and what they said.
    refusal: str = ""
    unfinished_turns: bool = False
    # Images and files, other than those of the message that is being answered.
    media: bool = False
    # How many of the newest earlier turns are still sent.
    turns_kept: int | None = None
    # The session's summary, and the user's memories.
    summary: bool = False
    # The tokens for the earlier turns and the agent's own work in this one, together.
    window: int | None = None
    # How much is still sent of each result that the agent has had in this turn.
    result_chars: int | None = None
    # The step whose request was refused last. A later step first tries its newest results whole.
    step: str = ""


class Setback(Frozen):
    """How an attempt failed: for good, with an `error`, or with a `reason` to try again at `retry_at`."""

    # The holder of its lease.
    attempt: str
    turn_epoch: int = 0
    error: ErrorInfo | None = None
    reason: str = ""
    retry_at: float = 0.0


# A flag is a fact that is either absent or set to 1.
Flag = Fact[Literal[1]]
_FLAG: TypeAdapter[Literal[1]] = TypeAdapter(Literal[1])
_FINGERPRINT: TypeAdapter[Fingerprint | Literal[1]] = TypeAdapter(Fingerprint | Literal[1])
_DRIFT = TypeAdapter(Drift)
_EXCEPTION = TypeAdapter(StoredException)
_BREAKPOINTS = TypeAdapter(list[Breakpoint])
_TALLY = TypeAdapter(Tally)
_LEFT_OUT = TypeAdapter(LeftOut)
_SETBACK = TypeAdapter(Setback)
_ANY: TypeAdapter[Any] = TypeAdapter(Any)


def call_arguments(call: StepId) -> Fact[Fingerprint | Literal[1]]:
    """What a call in a graph was first made with. It is a bare 1 for a model, and from the first release."""
    return _json(call, _FINGERPRINT)


def call_at_position(frame: StepId, task_path: str, subject: str, number: int) -> Fact[StepId]:
    """Which call was a node's `number`th to that tool or model."""
    return Fact(f"position:{digest(frame, task_path, subject, number)}", str, StepId)


def calls_with_waits(frame: StepId, task_path: str, subject: str) -> Fact[list[StepId]]:
    """A node's calls of that tool which have returned a `Wait`."""
    key = f"waited:{digest(frame, task_path, subject)}"
    return Fact(
        key,
        lambda calls: "".join(f"{call}\n" for call in calls),
        lambda text: [*map(StepId, text.splitlines())],
    )


def argument_drift(call: StepId) -> Fact[Drift]:
    return _json(f"variant:{call}", _DRIFT)


def asked_by_model(tool_call_id: str) -> Flag:
    """The id comes from a recorded reply of a model, so it will be the same on every run."""
    return _json(f"asked:{tool_call_id}", _FLAG)


def model_exception(call: StepId) -> Fact[StoredException]:
    """A model call failed, and its node dealt with that and went on."""
    return _json(f"raised:{call}", _EXCEPTION)


def ended_the_step(call: StepId) -> Flag:
    """The call's exception failed the step, so a retry makes the call anew."""
    return _json(f"fatal:{call}", _FLAG)


def stale_result(call: StepId) -> Flag:
    """The tool that made this nested call then asked to be retried, so it needs a fresh result."""
    return _json(f"spent:{call}", _FLAG)


def streamed_text(frame: StepId, text: str) -> Flag:
    """The user has been streamed this text. If it becomes the agent's reply, it isn't sent again."""
    return _json(f"streamed:{digest(frame, text)}", _FLAG)


def interrupt_answer(interrupt_id: str) -> Fact[Any]:
    """What a person answered to an `interrupt()`. It is never None."""
    return _json(f"answer:{interrupt_id}", _ANY)


def hidden_breakpoints(frame: StepId) -> Fact[list[Breakpoint]]:
    """The breakpoints at which the graph stands, and that LangGraph's own snapshot doesn't show."""
    return _json(f"breakpoints:{frame}", _BREAKPOINTS)


def left_out(frame: StepId, epoch: int) -> Fact[LeftOut]:
    """It holds for one run of an agent. A retry of the turn has a new `epoch`, and so sends it all again."""
    return _json(f"left-out:{epoch}:{frame}", _LEFT_OUT)


def setback(step: StepId, epoch: int) -> Fact[Setback]:
    return _json(f"setback:{epoch}:{step}", _SETBACK)


def tally(step: StepId) -> Fact[Tally]:
    return _json(f"tally:{step}", _TALLY)


# The slots that the turn ended with, as `Turn.slots` shows them.
FINAL_SLOTS: Fact[Json] = _json("slots", _ANY)
