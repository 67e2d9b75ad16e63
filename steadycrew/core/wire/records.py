"""The records in a turn's journal: one for the outcome of each step, and of each call inside a step."""

from __future__ import annotations

from typing import Annotated, Any, ClassVar, TypedDict, TypeVar

from pydantic import computed_field
from pydantic_core import from_json

from steadycrew.core.base import Frozen, Json, as_text, stored_as
from steadycrew.core.wire import results
from steadycrew.core.wire.data import Message, Origin, ToolCall
from steadycrew.core.wire.money import Spend
from steadycrew.core.wire.step_ids import StepId
from steadycrew.core.wire.waits import StoredWait

R = TypeVar("R", bound="Record")


class CommonFields(TypedDict):
    """The fields that every new record takes from the step that makes it."""

    agent: str | None
    in_map: bool
    at: float


class Details(Frozen):
    """The part of a record that is stored under `extra`. Subclasses add the fields of one kind of record."""

    # An output guardrail has yet to check the record's text, so Temporal's history gets no preview of it.
    withheld: Annotated[bool, stored_as("muted")] = False


class Record(Frozen):
    """What all kinds of record have."""

    KIND: ClassVar[str]

    agent: str | None = None
    message: Message | None = None
    data: Any = None
    # What the step's activity returns, now and whenever it is run again.
    result: results.StepResult = results.StepResult()
    details: Annotated[Details, stored_as("extra")] = Details()
    # The graph nodes that ran, or "summary". Shown in the turn's trace.
    node: str | None = None
    spend: Spend = Spend()
    # For a call inside a step, that step. The record takes the step's place in the turn's order.
    within_step: Annotated[StepId | None, stored_as("order")] = None
    # Kept out of transcripts: it has yet to pass middleware or guardrails, or is no part of the conversation.
    draft: bool = False
    in_map: bool = False
    # The user has already been sent its text, as a stream.
    streamed: bool = False
    # `message` holds only the start of a long text. The journal keeps the whole text beside the record.
    cut: bool = False
    at: float = 0.0
    latency_ms: float = 0.0
    # In a fork, where the record came from if it isn't the outcome of new work.
    origin: Origin | None = None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def kind(self) -> str:
        return self.KIND

    def of_type(self, wanted: type[R]) -> R:
        """For a caller that knows, from the step that wrote it, which kind of record this is."""
        assert isinstance(self, wanted), f"expected a {wanted.__name__}, and found a {type(self).__name__}"
        return self

    @property
    def text(self) -> str:
        text = self.message.text if self.message else ""
        return text or ("" if self.data is None else as_text(self.data))

    @property
    def value(self) -> Any:
        """What the step hands on: its data if it has any, and else its text."""
        return self.text if self.data is None else self.data


class InputDetails(Details):
    # Earlier messages that the caller sent along, as the JSON of `Message`.
    transcript: list[Json] = []


class InputRecord(Record):
    """The user's request."""

    KIND = "input"
    details: Annotated[InputDetails, stored_as("extra")] = InputDetails()


class InputChanges(InputDetails):
    """What middleware and input guardrails changed in an agent's input."""

    # Keys of the agent's state that middleware added or changed.
    state: Json = {}
    # The whole conversation, if middleware changed any of the session's earlier messages.
    messages: list[Message] | None = None
    # Otherwise, only what goes before and after those, so that the record doesn't grow with the session.
    before: list[Message] = []
    after: list[Message] = []
    # The JSON of the other records that the agent is shown, as its guardrails left them.
    checked: Annotated[dict[StepId, Json], stored_as("cleared")] = {}


class EntryRecord(InputRecord):
    """The outcome of `enter_agent`. If it replaces the agent's input, it has a `message` or `data`."""

    KIND = "value"
    result: results.EnterResult = results.EnterResult()
    details: Annotated[InputChanges, stored_as("extra")] = InputChanges()


class CheckedInputRecord(EntryRecord):
    """The user's request once it has passed the guardrails. Transcripts show it in place of the original."""

    KIND = "input"


class ReplyDetails(Details):
    """The parts of an agent's `AgentResponse` that its middleware sees before they take effect.

    They are kept as users' code gave them. A wrong shape is reported when they are used.
    """

    slots_update: Any = {}
    slots_tier: Any = {}
    token_usage: Any = None


class ModelDetails(ReplyDetails):
    model: str
    # For a call that users' code made: LangChain's own message, serialised, to give back on a later run.
    output: str | None = None


class ModelRecord(Record):
    KIND = "model"
    result: results.ModelResult = results.ModelResult()
    details: Annotated[ModelDetails, stored_as("extra")]
    # A ReAct agent's reasoning.
    thought: str = ""
    # What the model is told on its next pass, if this reply couldn't be used.
    correction: str | None = None


class StoredException(Frozen):
    module: str
    name: str
    text: str
    # Which try of its graph node got it. Only set for a tool's exception.
    attempt: int = 0


class ToolDetails(Details):
    """What users' code needs to get the very same outcome on a later run. At most one field is set."""

    # What the tool returned, serialised.
    output: str | None = None
    raised: StoredException | None = None
    # The result that a person gave for a call that was cut off, or that ended the call's wait.
    supplied: Any = None
    # The tool returned a `Wait`. Unless the call is nested, this record is then under `StepId.made`.
    wait: StoredWait | None = None
    # The call's wait ran out.
    timed_out: bool = False


class ToolRecord(Record):
    KIND = "tool"
    result: results.ToolResult = results.ToolResult()
    details: Annotated[ToolDetails, stored_as("extra")] = ToolDetails()
    # The arguments that it ran with, which an approver may have edited.
    args: Json | None = None
    # The call was made inside another of a graph's tools.
    in_tool: bool = False


class KnowledgeRecord(Record):
    KIND = "knowledge"


class GraphRecord(Record):
    """One step of a graph. The last one holds the agent's reply."""

    KIND = "graph"
    result: results.GraphResult = results.GraphResult()
    details: Annotated[ReplyDetails, stored_as("extra")] = ReplyDetails()


class ReplyRecord(Record):
    """An agent's reply once it has passed its middleware and guardrails."""

    KIND = "reply"
    result: results.LeaveResult = results.LeaveResult()


class ValueRecord(Record):
    """A value that moves between steps, or just the mark that a step with no value of its own is done."""

    KIND = "value"
    result: results.StepResult | results.LeaveResult | results.RouteResult | results.SplitResult = (
        results.StepResult()
    )


class ErrorDetails(Details):
    error: Json


class ErrorRecord(Record):
    """Why one item of a map failed, where the map collects errors."""

    KIND = "value"
    details: Annotated[ErrorDetails, stored_as("extra")]


def as_made(call: ToolCall, result: Record | None) -> ToolCall:
    """The call with the arguments that it ran with, which an approver may have edited."""
    if isinstance(result, ToolRecord) and result.args is not None:
        return call.model_copy(update={"args": result.args})
    return call


_BY_KIND: dict[str, type[Record]] = {
    one.KIND: one
    for one in (InputRecord, ModelRecord, ToolRecord, KnowledgeRecord, GraphRecord, ReplyRecord, ValueRecord)
}


def _class_of(stored: Json) -> type[Record]:
    """The stored kinds "input" and "value" each cover several classes, which their contents tell apart.

    An `EntryRecord` that holds no changes is stored just like a `ValueRecord`, and so is read back as one.
    """
    kind, details = stored["kind"], stored.get("extra", {})
    if kind == "input" and stored.get("result"):
        return CheckedInputRecord
    if kind == "value" and "error" in details:
        return ErrorRecord
    if kind == "value" and details.keys() - {"muted"}:
        return EntryRecord
    return _BY_KIND[kind]


def record_from(stored: Json) -> Record:
    return _class_of(stored).model_validate(stored)


def parse_record(text: str) -> Record:
    return record_from(from_json(text))
