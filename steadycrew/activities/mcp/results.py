"""Turning an MCP server's result, of any shape, into a LangChain tool's.

The call has been made by then, so a bad shape must not fail it.
"""

from __future__ import annotations

import json
from typing import Any

from langchain_core.tools import ToolException

from steadycrew.activities.calls.tool_attachments import from_block, text_in
from steadycrew.core.base import Content, Json, as_text, jsonable, valid_text

_LINK_FIELDS = ("uri", "name", "title", "description", "mimeType", "size")


def read_result(result: Any) -> tuple[Content, Json | None]:
    """The content, which is text unless it has images or files, and the artifact for a graph's code."""
    if not isinstance(result, dict):
        return valid_text(as_text(result)), None
    if result.get("resultType") == "input_required":
        raise ToolException("The server asked for more input to finish the call, which isn't supported.")
    content, structured = result.get("content") or [], result.get("structuredContent")
    blocks = content if isinstance(content, list) else [content]
    parts = [part for block in blocks for part in _read_block(block)]
    if structured is not None and not _is_repeated(structured, blocks):
        parts.append(as_text(structured))
    elif not result.keys() & {"content", "structuredContent"}:
        parts.append(as_text(result))
    if result.get("isError"):
        raise ToolException(_joined(parts))
    return _joined(parts), None if structured is None else {"structured_content": jsonable(structured)}


def _joined(parts: list[str | Json]) -> Content:
    if all(isinstance(part, str) for part in parts):
        return valid_text("\n".join(map(str, filter(None, parts))))
    return [
        {"type": "text", "text": valid_text(part)} if isinstance(part, str) else part
        for part in parts
        if part
    ]


def _read_block(block: Any) -> list[str | Json]:
    if not isinstance(block, dict):
        return [as_text(block)]
    if block.get("text") is not None:
        return [as_text(block["text"])]
    if block.get("type") == "resource_link":
        return [f"Link: {as_text({key: block[key] for key in _LINK_FIELDS if block.get(key) is not None})}"]
    resource = block["resource"] if isinstance(block.get("resource"), dict) else {}
    heading = f"[Resource {resource.get('uri', 'with no URI')}]"
    if resource.get("text") is not None:
        return [heading, as_text(resource["text"])]
    attachment = from_block(block)
    if not attachment:
        return [f"[{block.get('type', 'content')} left out]"]
    if (text := text_in(attachment)) is not None:
        return [heading, text] if resource else [text]
    # LangChain would turn a result with an `audio` or a `video` block into JSON text, base64 and all.
    return [attachment if attachment["type"] == "image" else attachment | {"type": "file"}]


def _is_repeated(structured: Any, blocks: list[Any]) -> bool:
    """Whether the content says the same, as the protocol advises a server to arrange.

    A value that is no object comes wrapped in one, such as `{"result": 7}`, and a list may come as a block
    for each item.
    """
    texts = [block["text"] for block in blocks if isinstance(block, dict) and "text" in block]
    parsed = [_parsed(text) for text in texts]
    if blocks and isinstance(structured, dict) and list(structured) in (["result"], ["content"]):
        (value,) = structured.values()
        return structured in parsed or value in (*texts, *parsed, texts, parsed, blocks)
    return structured in parsed


def _parsed(text: Any) -> Any:
    try:
        return json.loads(text)
    except (TypeError, ValueError, RecursionError):
        return text
