"""A recorded call as an entry under `tools`, and back."""

from __future__ import annotations

import contextlib
from typing import Any

from steadycrew.cases.format import Outcome, SlotChange, SlotValue, ToolResult, stated
from steadycrew.cases.sealing import StoredMessage, peek, seal, serialise, unseal
from steadycrew.core.base import Json, as_text, jsonable, strict_json
from steadycrew.core.wire.data import Slot
from steadycrew.core.wire.forks import RecordedCall
from steadycrew.core.wire.records import StoredException, ToolDetails
from steadycrew.core.wire.step_ids import NO_STEP, StepId

# A deeper value wouldn't fit within the depth that a YAML file may have.
_DEEPEST = 40
_EDITED = (
    "the result has been edited, and this still holds the one that was recorded. Remove `exact` to have the"
    " tool give the plain `result`, or undo the edit."
)


def slot_fields(slot: Slot) -> Json:
    return stated(SlotValue, **slot.model_dump())


def outcome_fields(text: str, is_error: bool) -> Json:
    """JSON is shown as the data that it is, if that gives the very same text again."""
    if is_error:
        return {"error": text}
    with contextlib.suppress(ValueError):
        if text.startswith(("{", "[")) and _is_plain(data := strict_json(text)) and as_text(data) == text:
            return {"result": data}
    return {"result": text}


def text_of_outcome(outcome: Outcome) -> str:
    return as_text(jsonable(outcome.result)) if outcome.error is None else outcome.error


def as_entry(call: RecordedCall) -> Json:
    entry: Json = {"tool": call.tool, **({} if call.args is None else {"args": call.args})}
    outcome = _plain_outcome(call)
    slots = [slot_fields(one.slot) | stated(SlotChange, deleted=one.deleted) for one in call.slots]
    rest = stated(ToolResult, attachments=call.attachments, timed_out=call.details.timed_out, slots=slots)
    if outcome is None:
        outcome = outcome_fields(call.text, call.is_error)
        rest["exact"] = seal(call.details.wire(), [call.text, call.is_error])
    return entry | outcome | rest


def _plain_outcome(call: RecordedCall) -> Json | None:
    """None if plain values can't give graph code what it got. A model only ever gets the text."""
    details, as_told = call.details, outcome_fields(call.text, call.is_error)
    if raised := details.raised:
        module = "" if raised.module == "builtins" else f"{raised.module}:"
        return {"error": raised.text, "raises": module + raised.name}
    if not call.step.is_from_code:
        return as_told
    if details.wait:
        return None
    if details.output is None:
        if call.is_error:
            return as_told
        is_same = _is_plain(details.supplied) and as_text(details.supplied) == call.text
        return {"result": details.supplied} if is_same else None
    value = peek(details.output)
    if isinstance(value, StoredMessage):
        content = value.fields.get("content")
        if value.kind != "ToolMessage" or value.fields.get("artifact") is not None:
            return None
        return outcome_fields(content, call.is_error) if isinstance(content, str) else None
    return {"result": value} if _is_plain(value) and not call.is_error else None


def _is_plain(value: Any, depth: int = 0) -> bool:
    if depth > _DEEPEST:
        return False
    if isinstance(value, dict):
        return all(isinstance(key, str) and _is_plain(item, depth + 1) for key, item in value.items())
    if isinstance(value, list):
        return all(_is_plain(item, depth + 1) for item in value)
    return value is None or (isinstance(value, str | int | float) and jsonable(value) == value)


def as_recorded(entry: ToolResult) -> RecordedCall:
    """The call without its slots. Raises `CrewError` if `exact` would override an edit."""
    text, is_error = text_of_outcome(entry), entry.error is not None
    if entry.exact:
        details = ToolDetails.model_validate(unseal(entry.exact, [text, is_error], _EDITED))
    elif entry.raises:
        module, _, name = entry.raises.rpartition(":")
        details = ToolDetails(raised=StoredException(module=module or "builtins", name=name, text=text))
        text = f"{name}: {text}" if text else name
    elif is_error:
        details = ToolDetails(timed_out=entry.timed_out)
    else:
        try:
            details = ToolDetails(output=serialise(entry.result))
        except TypeError:
            details = ToolDetails(supplied=entry.result)
    return RecordedCall(
        step=StepId(entry.step or NO_STEP),
        tool=entry.tool,
        args=entry.args,
        text=text,
        attachments=entry.attachments,
        is_error=is_error,
        details=details,
    )
