"""A tool call in a fork. It gets the outcome of the same call in the recording, or else is withheld."""

from __future__ import annotations

import contextlib
from typing import Any

from langchain_core.tools import BaseTool

from steadycrew.activities.calls.tool_record import CallInProgress, record_outcome
from steadycrew.activities.calls.tool_request import Outcome
from steadycrew.activities.context import StepContext
from steadycrew.activities.waiting.approvals import refusal_text
from steadycrew.activities.waiting.recorded import as_decision, note_asked, take_recorded
from steadycrew.core.base import Json, changed, strict_json
from steadycrew.core.display import call_text
from steadycrew.core.wire.forks import RecordedCall, RecordedDecision
from steadycrew.core.wire.records import ToolDetails, ToolRecord
from steadycrew.core.wire.steps import Step
from steadycrew.crew.code.arguments import checked_arguments
from steadycrew.turns.transcript import NOT_MADE, edit_note

_WITHHELD = (
    f"{NOT_MADE}. It was withheld: this is a rerun of an earlier turn, which has no result for such a call."
)


class Replay:
    def __init__(self, context: StepContext[Step], call: CallInProgress) -> None:
        self._context = context
        self._call = call
        self._request = call.request
        self._name = call.request.tool.name

    async def outcome(self, *, is_gated: bool, is_read_only: bool) -> ToolRecord | None:
        """None if the call is to be made after all."""
        context, call, is_live = self._context, self._call, self._context.ticket.is_live
        decided = await self._decision(is_gated)
        if decided and decided.decision in ("reject", "expire"):
            call.origin = "replayed"
            refusal = refusal_text(as_decision(self._request.id, decided))
            return await record_outcome(context, call, Outcome(f"{NOT_MADE}. {refusal}", is_error=True))
        edit = decided.edit if decided else None
        wanted = RecordedCall(step=self._request.id, tool=self._name, args=edit or call.args)
        found = await take_recorded(
            context, wanted, self._request.id, _Alike(self._request.tool, wanted.args)
        )
        if found and edit:
            call.args, call.preface = edit, edit_note(edit)
        if found and found.cut_off_key and is_live:
            call.inherited_key = found.cut_off_key
        elif found:
            return await self._repeat(found)
        elif not is_live and (is_gated or not is_read_only):
            return await self._withhold()
        return None

    async def _decision(self, is_gated: bool) -> RecordedDecision | None:
        """It counts even if the gate has gone since, because an edit says which call was really made."""
        context, call = self._context, self._request.id
        asked = RecordedDecision(step=call, agent=context.agent, tool=self._name, args=self._call.args)
        found = await take_recorded(context, asked, call, _Alike(self._request.tool, asked.args))
        if found or (is_gated and not context.ticket.is_live):
            await note_asked(context, call, changed(asked, was_asked=is_gated), found)
        return found

    async def _repeat(self, found: RecordedCall) -> ToolRecord:
        context, call, details = self._context, self._call, found.details
        raised = details.raised and changed(details.raised, attempt=self._request.attempt)
        details = changed(details, raised=raised, wait=details.wait if context.is_nested else None)
        was_for_a_model = found.step and not found.step.is_from_code and details == ToolDetails()
        if was_for_a_model and self._request.from_code and not found.is_error:
            details = ToolDetails(supplied=_as_value(found.text))
        call.origin = "replayed"
        call.slots._repeat(found.slots, self._request.id)
        fields: Json = {"tool": self._name, "args": call.args, "reason": call.origin}
        await context.journal.publish([context.emission("tool_call", self._request.id, **fields)])
        return await record_outcome(
            context, call, Outcome(found.text, found.is_error, details, found.attachments)
        )

    async def _withhold(self) -> ToolRecord:
        self._call.origin = "withheld"
        text = f"{call_text(self._name, self._call.args)} was withheld, since no such call is recorded."
        await self._context.warn(self._request.id, text, "withheld")
        return await record_outcome(self._context, self._call, Outcome(_WITHHELD, is_error=True))


def _as_value(text: str) -> Any:
    """An `llm` agent's call keeps only the text of its result."""
    try:
        return strict_json(text)
    except ValueError:
        return text


class _Alike:
    """Whether other arguments give the tool the same values, as "7" and 7 may, or a default and its value."""

    def __init__(self, tool: BaseTool, args: Json | None) -> None:
        self._tool = tool
        self._args = args or {}

    def __call__(self, other: Any) -> bool:
        with contextlib.suppress(Exception, SystemExit):
            return bool(checked_arguments(self._tool, other) == checked_arguments(self._tool, self._args))
        return False
