"""A model's request as the parts that its page shows. Nothing is left out but the data of files."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from steadycrew.core.attachments.inline import labelled_file
from steadycrew.core.base import Content, Json, as_text, digest, map_text
from steadycrew.core.wire.data import Message, ToolCall
from steadycrew.core.wire.views import ModelRequest
from steadycrew.server.console.differences import Item, Text

_ROLES = {"system": "System prompt", "user": "User", "assistant": "Assistant"}
_ENCODED = re.compile(r"(data:[^,\s]{0,100},)?[\w+/=-]{300,}", re.ASCII)


@dataclass(frozen=True)
class Part(Item):
    # Shown beside the title, and not compared: a call gets another id each time that a model asks for it.
    note: str = ""


def parts_of(request: ModelRequest) -> dict[str, list[Part]]:
    """The parts, under the headings of the page."""
    tools = {call.id: call.name for message in request.messages for call in message.tool_calls}
    settings = Text("", as_lines({"model": request.model} | request.settings))
    return {
        "Messages": [_of_message(message, tools) for message in request.messages],
        "Tools on offer": [*map(_of_tool, request.tools)],
        "Settings": [Part("settings", "Model", (settings,))],
    }


def as_lines(values: Json) -> str:
    """Each value is JSON, so that 7 differs from "7", and no text can pass for another line."""
    return "\n".join(f"{name}: {json.dumps(value, ensure_ascii=False)}" for name, value in values.items())


def call_text(call: ToolCall) -> Text:
    return Text(f"Asks for {call.name}", as_lines(call.args))


def texts_of(content: Content, heading: str = "") -> Iterator[Text]:
    for block in [content] if isinstance(content, str) else content:
        text = block.get("text") if isinstance(block, dict) and block.get("type") == "text" else block
        if not isinstance(text, str):
            yield _of_block(block)
        elif file := labelled_file(text):
            yield Text(f"File {file[0]}", text.lstrip("\n"), is_folded=True)
        elif text:
            yield Text(heading, text)


def _of_block(block: Any) -> Text:
    fields = block if isinstance(block, dict) else {"value": block}
    file = fields["file"] if isinstance(fields.get("file"), dict) else fields
    kind = str(fields.get("type", "data")).removesuffix("_url").replace("_", " ").capitalize()
    rest = {name: value for name, value in fields.items() if name != "type"}
    return Text(f"{kind} {file.get('filename') or ''}".strip(), _without_data(rest), is_folded=True)


def _without_data(values: Json) -> str:
    def shortened(text: str) -> str:
        """The checksum tells two files of one size apart."""
        is_data = _ENCODED.fullmatch(text)
        return f"({len(text):,} characters of data, checksum {digest(text, length=8)})" if is_data else text

    return as_lines(map_text(values, shortened))


def _of_message(message: Message, tools: dict[str, str]) -> Part:
    texts = [*texts_of(message.content), *map(call_text, message.tool_calls)]
    if message.native:
        texts.append(Text("The provider's own fields", _without_data(message.native), is_folded=True))
    if message.role == "tool":
        tool = message.tool or tools.get(message.tool_call_id or "", "a tool")
        title = f"{'Error' if message.is_error else 'Result'} of {tool}"
    else:
        title = _ROLES[message.role] + (f", as {message.agent}" if message.agent else "")
    ids = [message.tool_call_id, *(call.id for call in message.tool_calls)]
    return Part(message.role, title, tuple(texts), ", ".join(filter(None, ids)))


def _of_tool(tool: Any) -> Part:
    """Most are in OpenAI's form. Users' code may bind one in its provider's."""
    given = tool.get("function", tool) if isinstance(tool, dict) else tool
    fields = dict(given) if isinstance(given, dict) else {"name": given}
    name = as_text(fields.pop("name", None) or fields.get("type", "A tool"))
    texts = [*texts_of(as_text(fields.pop("description", "")))]
    if fields:
        texts.append(Text("Schema", json.dumps(fields, ensure_ascii=False, indent=2), is_folded=True))
    return Part(name, name, tuple(texts))
