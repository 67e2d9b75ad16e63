"""A model's request, as `show --request` prints it. Nothing in it is shortened but the data of files."""

from __future__ import annotations

from typing import Any

from steadycrew.core.base import as_text, map_text
from steadycrew.core.display import inline
from steadycrew.core.wire.data import Message
from steadycrew.core.wire.views import ModelRequest

_FILE_CHARS = 300


def describe_request(request: ModelRequest) -> str:
    lines = [inline(f"Step {request.step}: {request.agent} asked {request.model}")]
    lines += [inline(f"{name}: {as_text(value)}") for name, value in request.settings.items()]
    for tool in request.tools:
        lines += _section(
            "tool on offer", [as_text(tool.get("function", tool) if isinstance(tool, dict) else tool)]
        )
    for message in request.messages:
        blocks = [message.content] if isinstance(message.content, str) else message.content
        calls = [f"calls {call.name}({as_text(call.args)}) as {call.id}" for call in message.tool_calls]
        lines += _section(_heading(message), [*map(_block, blocks), *calls])
    return "\n".join(lines)


def _heading(message: Message) -> str:
    if message.role == "tool":
        return f"{'error' if message.is_error else 'result'} of {message.tool_call_id}"
    return f"{message.role} ({message.agent})" if message.agent else message.role


def _section(heading: str, texts: list[str]) -> list[str]:
    """The text is indented, so that none of it can pass for a heading."""
    return ["", inline(f"[{heading}]"), *(f"  {line}" for text in texts for line in text.splitlines())]


def _block(block: Any) -> str:
    if isinstance(block, dict) and block.get("type") == "text":
        return str(block.get("text", ""))
    return block if isinstance(block, str) else as_text(map_text(block, _without_data))


def _without_data(text: str) -> str:
    is_data = len(text) > _FILE_CHARS and " " not in text
    return f"{text[:40]}… ({len(text):,} characters; --json has them all)" if is_data else text
