"""Reading a ReAct reply, in tags or as a JSON object."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

from steadycrew.core.base import Json, strict_json, unfenced

# Asked of providers that can hold a model to a schema. It isn't strict, since the parameters vary.
RESPONSE_FORMAT = {
    "type": "json_schema",
    "json_schema": {
        "name": "react_step",
        "schema": {
            "type": "object",
            "properties": {
                "thought": {"type": "string"},
                "action": {"type": "string"},
                "action_params": {"type": "object"},
            },
            "required": ["thought", "action", "action_params"],
        },
    },
}

_OPENING = re.compile(
    r"""<action\s{1,20}(?:type|name)\s{0,20}=\s{0,20}["']([^"'<>]{1,200})["']\s{0,20}(/?)>"""
)
_CLOSING = "</action>"
_CLOSINGS_TRIED = 50


class Action(NamedTuple):
    thought: str
    name: str
    params: Json


def parse(text: str) -> Action:
    """Raises ValueError, with words for the model, if the reply holds no usable action."""
    if unfenced(text).startswith("{"):
        return _parse_object(unfenced(text))
    thought, rest = "", text
    start, first = text.find("<thought>"), text.find("<action")
    if start >= 0 and not 0 <= first < start:
        # An action that the thought only mentions is not taken.
        thought, closed, after = text[start + len("<thought>") :].partition("</thought>")
        thought, rest = (thought, after) if closed else (thought.partition("<action")[0], text)
    opening = _OPENING.search(rest)
    if opening is None:
        raise ValueError("it has no action")
    params = {} if opening[2] else _parameters(rest[opening.end() :])
    return Action(thought.strip(), opening[1].strip(), params)


def _parameters(body: str) -> Json:
    """The JSON may itself hold the closing tag, so each one is tried in turn."""
    fault, end = "its action has no </action>", -1
    for _ in range(_CLOSINGS_TRIED):
        end = body.find(_CLOSING, end + 1)
        if end < 0:
            break
        try:
            return _mapping(strict_json(unfenced(body[:end]) or "{}"))
        except ValueError as error:
            fault = f"its action's parameters are no JSON object ({error})"
    raise ValueError(fault)


def _parse_object(text: str) -> Action:
    try:
        reply = _mapping(strict_json(text))
        params = reply.get("action_params") or {}
        params = _mapping(strict_json(params) if isinstance(params, str) else params)
    except ValueError as error:
        raise ValueError(f"it is no valid JSON object ({error})") from None
    if not isinstance(reply.get("action"), str):
        raise ValueError('it has no "action"')
    return Action(str(reply.get("thought") or "").strip(), reply["action"].strip(), params)


def _mapping(value: Any) -> Json:
    if not isinstance(value, dict):
        raise ValueError("an object is needed")
    return value
