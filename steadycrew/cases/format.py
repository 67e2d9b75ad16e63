"""The keys of a case. A file of cases is a list of `Case`, so one can be appended to another."""

from __future__ import annotations

import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    TypeAdapter,
    ValidationInfo,
    field_validator,
    model_validator,
)

from steadycrew.core.base import Content, Json
from steadycrew.core.errors import BY_NAME
from steadycrew.core.roles import Role
from steadycrew.core.settings.sections import Period, Setting, Usd, shorthand
from steadycrew.core.suggestions import nearest
from steadycrew.core.wire.data import Tier

Ending = Literal["completed", "failed", "cancelled"]
_MAY_BE_NULL = ("result", "value", "data", "payload", "input")


def _as_content(value: Any) -> Any:
    if not isinstance(value, str | list):
        raise ValueError(f"this must be text (put it in quotes) or a list of blocks, not {value!r:.80}")
    return value


def _as_texts(value: Any) -> Any:
    if value == "" or value == [] or (isinstance(value, list) and "" in value):
        raise ValueError("an empty text is in every reply. Give some text, or leave the key out")
    return value if isinstance(value, list) else [value]


def _as_equals(value: Any) -> Any:
    if isinstance(value, int | float):
        raise ValueError(f"this must be text (put it in quotes), not {value!r}")
    return {"equals": value} if isinstance(value, str) else value


def _compiles(pattern: str) -> str:
    try:
        re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"this is no regular expression: {error}") from None
    return pattern


def _is_an_error(name: str) -> str:
    if name not in BY_NAME:
        raise ValueError(f'no turn fails with "{name:.80}".' + nearest(name, BY_NAME))
    return name


Said = Annotated[Content, BeforeValidator(_as_content)]
Texts = Annotated[list[str], BeforeValidator(_as_texts, json_schema_input_type=str | list[str])]


class Part(Setting):
    @field_validator("*", mode="before")
    @classmethod
    def _is_not_left_empty(cls, value: Any, info: ValidationInfo) -> Any:
        """A key with nothing after it is most often bad indentation. Taken as unset, it would check less."""
        if value is None and info.field_name not in _MAY_BE_NULL:
            raise ValueError("it is empty")
        return value

    def has(self, key: str) -> bool:
        return key in self.model_fields_set


class SlotValue(Part):
    key: str
    value: Any = None
    tier: Tier = "session"
    priority: int = 0
    agent: str | None = Field(None, description="The agent to which the slot is private.")


class SlotChange(SlotValue):
    deleted: bool = False


class Outcome(Part):
    tool: str
    args: Json | None = Field(None, description="Leave it out to answer a call with any arguments.")
    result: Any = None
    error: str | None = Field(None, description="In place of `result`, for a call that failed.")
    attachments: list[Json] = []

    @model_validator(mode="after")
    def _has_one_outcome(self) -> Self:
        if self.has("result") == self.has("error"):
            raise ValueError("give either `result` or `error`")
        return self


class ToolResult(Outcome):
    """What one call of a tool gets. Each entry is used once."""

    raises: Annotated[str, Field(pattern=r"^([\w.-]+:)?\w+$")] | None = Field(
        None, description="The class of the exception that graph code gets, as module:Class."
    )
    timed_out: bool = Field(False, description="The call's wait ran out.")
    slots: list[SlotChange] = Field([], description="What the call wrote to slots.")
    step: str | None = Field(None, description="Tells equal calls apart if they are made side by side.")
    exact: str | None = Field(None, description="From `record`: a result that has no plain form.")

    @model_validator(mode="after")
    def _fails_in_one_way(self) -> Self:
        if (self.raises or self.timed_out) and self.error is None:
            raise ValueError("`raises` and `timed_out` go with `error`")
        return self


class Answer(Part):
    """A person's decision on a gated call, or on a graph's interrupt."""

    tool: str | None = None
    args: Json | None = Field(None, description="Leave it out to decide on a call with any arguments.")
    payload: Any = Field(None, description="What the interrupt showed. Leave it out to answer any.")
    kind: Literal["tool", "interrupt"] | None = Field(None, description="By default `tool`, if one is named.")
    decision: Literal["approve", "reject", "expire"]
    by: str | None = None
    reason: str | None = None
    edit: Json | None = Field(None, description="The arguments that the person gave in place of `args`.")
    value: Any = Field(None, description="The answer to an interrupt.")
    step: str | None = None

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.tool is None and (self.kind == "tool" or self.args is not None):
            raise ValueError('the key "tool" is missing')
        if self.edit is not None and self.decision != "approve":
            raise ValueError("`edit` goes with `decision: approve`")
        return self


class EndOfWait(Part):
    """How a custom agent's own wait ends. With no `key`, it is a sleep."""

    key: str | None = None
    value: Any = None
    expired: bool = False


class CaseFile(Part):
    """An attachment. Its content is in one of `path`, `text` and `base64`."""

    name: str | None = Field(None, description="By default, the last part of `path`.")
    mime_type: str | None = None
    path: str | None = Field(None, description="Relative to the file of cases.")
    text: str | None = None
    base64: str | None = None

    @model_validator(mode="after")
    def _has_one_content(self) -> Self:
        if sum(map(self.has, ("path", "text", "base64"))) != 1:
            raise ValueError("give one of `path`, `text` and `base64`")
        if not (self.name or self.has("path")):
            raise ValueError('the key "name" is missing')
        return self


CaseFiles = list[Annotated[CaseFile, shorthand("path")]]


class SentMessage(Part):
    """A message that the caller sent before the user's, as in a transcript given to `Client.send`."""

    role: Role
    content: Said = ""
    tool_calls: list[Json] = []
    tool_call_id: str | None = None


class EarlierStep(Part):
    """What an agent said on the way to the reply, and the calls that it made with it."""

    agent: str | None = None
    say: Said = ""
    calls: list[Outcome] = []


class EarlierTurn(Part):
    transcript: list[SentMessage] = []
    user: Said | None = None
    steps: list[EarlierStep] = []
    reply: Said | None = None
    agent: str | None = Field(None, description="Who gave the reply.")
    status: Ending = "completed"


class EarlierSummary(Part):
    text: str
    through: int = Field(0, ge=0, description="How many turns of `history` it stands for.")


class ExpectedCall(Part):
    tool: str
    args: Json = Field({}, description="The call may have other arguments too.")


class ExpectedApproval(Part):
    tool: str | None = None
    args: Json = {}
    payload: Any = Field(None, description="What an interrupt shows.")


def _without_curly_quotes(texts: list[str]) -> list[str]:
    """YAML takes them for part of the text, so the check would pass whatever the reply."""
    if quoted := [
        text for text in texts if text.startswith(("“", "„", "‘")) and text.endswith(("”", "“", "’"))
    ]:
        raise ValueError(
            f"{quoted[0]:.80} is in curly quotes. Use straight ones, or `regex` if you mean them"
        )
    return texts


class ExpectedText(Part):
    equals: str | None = None
    contains: Texts = []
    not_contains: Annotated[Texts, AfterValidator(_without_curly_quotes)] = []
    regex: Annotated[str, Field(min_length=1), AfterValidator(_compiles)] | None = None
    ignore_case: bool = False

    @model_validator(mode="after")
    def _checks_something(self) -> Self:
        if not self.model_fields_set - {"ignore_case"}:
            raise ValueError("give `equals`, `contains`, `not_contains` or `regex`")
        return self


Calls = list[Annotated[ExpectedCall, shorthand("tool")]]


class Expectations(Part):
    status: Ending | None = Field(None, description="By default `completed`, or `failed` with `error`.")
    error: Annotated[str, AfterValidator(_is_an_error)] | None = None
    agents: list[str] | None = Field(None, description="These agents run, and no others.")
    calls: Calls | None = Field(None, description="Each of these is made. An empty list allows no call.")
    not_called: Annotated[list[str], Field(min_length=1)] = []
    withheld: Calls | None = Field(None, description="Calls that have no result under `tools`.")
    approvals: list[Annotated[ExpectedApproval, shorthand("tool")]] | None = Field(
        None, description="Each of these is asked for. An empty list allows none."
    )
    text: Annotated[ExpectedText, BeforeValidator(_as_equals)] | None = None
    data: Any = None
    data_contains: Annotated[Json, Field(min_length=1)] | None = None
    max_cost_usd: Usd | None = None
    check: str | None = Field(None, description="module:function, which is given the Turn.")

    @model_validator(mode="after")
    def _expects_something(self) -> Self:
        if not self.model_fields_set:
            raise ValueError("the case expects nothing. Give `text`, `calls` or `status: completed`, say")
        if self.error and self.status not in (None, "failed"):
            raise ValueError("a turn with an `error` has `status: failed`")
        return self


class Case(Part):
    name: Annotated[str, Field(min_length=1)]
    user: str | None = None
    tenant: str | None = None
    context: Json = {}
    memories: str = Field("", description="The user's memories, as prompts show them.")
    slots: list[SlotValue] = []
    summary: Annotated[EarlierSummary, shorthand("text")] | None = None
    history: list[EarlierTurn] = []
    graph_states: dict[str, str] = Field({}, description="From `record`: what each graph began with.")
    earlier_attachments: CaseFiles = Field([], description="The files of the turns in `history`.")
    transcript: list[SentMessage] = []
    message: Said = ""
    attachments: CaseFiles = []
    input: Any = None
    tools: list[ToolResult] = []
    decisions: list[Answer] = []
    waits: list[EndOfWait] = []
    timeout: Period | None = Field(None, description="Seconds. It replaces the time limit of the run.")
    expect: Expectations


def stated(model: type[Part], **fields: Any) -> Json:
    """The fields that differ from their defaults, in the format's order."""
    known = model.model_fields
    return {key: fields[key] for key in known if key in fields and fields[key] != known[key].default}


def json_schema() -> Json:
    """The JSON Schema of a file of cases, for editors."""
    schema = TypeAdapter(list[Case]).json_schema()
    for name in ("CaseFile", "EarlierSummary", "ExpectedApproval", "ExpectedCall", "ExpectedText"):
        schema["$defs"][name] = {"anyOf": [{"type": "string"}, schema["$defs"][name]]}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema, "title": "steadycrew cases"}
