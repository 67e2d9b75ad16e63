"""Reading a reply's chunks. LangChain's own merging of them loses what is kept here."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage, ToolCallChunk

from steadycrew.core.base import as_text, jsonable, strict_json
from steadycrew.core.wire.data import ToolCall


def can_stream(model: BaseChatModel) -> bool:
    """LangChain's fake models lose their tool calls when they stream."""
    return not any("fake" in kind.__module__ for kind in type(model).__mro__)


class TokenCounts(NamedTuple):
    input: int = 0
    output: int = 0
    cached: int = 0


@dataclass
class _RawCall:
    id: str = ""
    name: str = ""
    args: str = ""


class ChunkReader:
    """Keeps each tool call's raw arguments and each chunk's token counts, and passes text to `on_text`."""

    def __init__(self, on_text: Callable[[str], None]) -> None:
        self._on_text = on_text
        self._has_chunks = False
        self._counts: list[TokenCounts] = []
        self._calls: list[_RawCall] = []
        self._call_at_index: dict[int, _RawCall] = {}

    def add(self, chunk: BaseMessage) -> None:
        self._has_chunks = True
        if text := str(chunk.text):
            self._on_text(text)
        if usage := getattr(chunk, "usage_metadata", None):
            cached = usage.get("input_token_details", {}).get("cache_read") or 0
            self._counts.append(TokenCounts(usage["input_tokens"], usage["output_tokens"], cached))
        for part in getattr(chunk, "tool_call_chunks", ()):
            self._add_to_call(part)

    def _add_to_call(self, part: ToolCallChunk) -> None:
        call = self._call_at_index.get(part["index"]) if part["index"] is not None else None
        # Some servers give every call the index 0, and tell them apart by id.
        if call is None or (part["id"] and part["name"] and call.id not in ("", part["id"])):
            call = self._call_at_index[part["index"] or 0] = _RawCall()
            self._calls.append(call)
        call.id = call.id or part["id"] or ""
        call.name = call.name or part["name"] or ""
        call.args += part["args"] or ""

    def tool_calls(self, whole: AIMessage) -> tuple[list[ToolCall], dict[int, str]]:
        """The reply's calls, and by index, why the arguments of some can't be used.

        They are parsed from the raw text where there is any, since LangChain repairs JSON that was cut off.
        """
        unstreamed = [
            *(_RawCall(one["id"] or "", one["name"], as_text(one["args"])) for one in whole.tool_calls),
            *(
                _RawCall(one["id"] or "", one["name"] or "", one["args"] or "")
                for one in whole.invalid_tool_calls
            ),
        ]
        calls, faults = [], {}
        for index, raw in enumerate(self._calls or unstreamed):
            try:
                args = strict_json(str(raw.args).strip() or "{}")
                if not isinstance(args, dict):
                    raise ValueError("they are not an object")
            except ValueError as error:
                args, faults[index] = {}, f"its arguments are not valid JSON ({error})"
            calls.append(
                ToolCall(id=jsonable(raw.id or f"call_{index}"), name=jsonable(raw.name or ""), args=args)
            )
        return calls, faults

    def finish(self, whole: AIMessage) -> TokenCounts:
        """Returns the provider's counts. A reply that came in one piece is read here, as its only chunk."""
        if not self._has_chunks:
            self.add(whole)
        if not self._counts:
            return TokenCounts()
        inputs, outputs, cached = zip(*self._counts, strict=True)
        # Most providers send increments. Those that repeat the input's count send running totals.
        are_totals = sum(map(bool, inputs)) > 1
        return TokenCounts(max(inputs), max(outputs) if are_totals else sum(outputs), max(cached))
