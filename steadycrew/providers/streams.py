"""Reading a reply's chunks. LangChain's own merging of them loses what is kept here."""

from __future__ import annotations

from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from typing import cast

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import (
    AIMessage,
    AIMessageChunk,
    BaseMessage,
    ToolCallChunk,
    message_chunk_to_message,
)
from langchain_core.messages.ai import add_ai_message_chunks
from langchain_core.messages.tool import tool_call_chunk

from steadycrew.core.base import Json, as_text, jsonable, strict_json
from steadycrew.core.wire.data import ToolCall
from steadycrew.providers.error_details import stopped_reply
from steadycrew.providers.think_tags import ThinkFilter
from steadycrew.providers.usage import TokenCounts, reported_counts


def can_stream(model: BaseChatModel) -> bool:
    """LangChain's fake models lose their tool calls when they stream."""
    return not any("fake" in kind.__module__ for kind in type(model).__mro__)


async def in_one_piece(reply: Awaitable[AIMessage]) -> AsyncIterator[AIMessage]:
    yield await reply


@dataclass
class _RawCall:
    id: str = ""
    name: str = ""
    args: str = ""
    index: int | None = None

    def arguments(self) -> Json:
        """Raises `ValueError` unless they are an object, or a JSON string that holds one."""
        args = strict_json(str(self.args).strip() or "{}")
        if isinstance(args, str):
            args = strict_json(args.strip() or "{}")
        if not isinstance(args, dict):
            raise ValueError("they are not an object")
        return args

    def is_whole(self) -> bool:
        try:
            return self.args.rstrip().endswith("}") and self.arguments() is not None
        except ValueError:
            return False


class ChunkReader:
    """Keeps each tool call's raw arguments and each chunk's token counts, and passes on the text.

    `on_answer` gets the text without any reasoning at its start, and `on_text` gets all of it.
    """

    def __init__(
        self, on_answer: Callable[[str], None], on_text: Callable[[str], None] | None = None
    ) -> None:
        self._on_answer = on_answer
        self._on_text = on_text
        self._answer = ThinkFilter()
        self._has_chunks = False
        self._with_counts: list[AIMessage] = []
        self._calls: list[_RawCall] = []
        self._blocks_with_format: set[tuple[object, ...]] = set()

    async def read(self, stream: AsyncIterator[AIMessage]) -> AIMessage:
        """Add each chunk of `stream`, and return the whole reply."""
        received: list[AIMessage] = []
        try:
            async for message in stream:
                received.append(message)
                if isinstance(message, AIMessageChunk):
                    self.add(message)
        except Exception as error:
            if not (stopped := stopped_reply(error)):
                raise
            if not received:
                return stopped
            # The SDK may have raised in place of the chunks that have the ending and the counts.
            if not any(one.response_metadata.get("finish_reason") for one in received):
                received.append(AIMessageChunk(content="", response_metadata=stopped.response_metadata))
            if not self._with_counts:
                received.append(AIMessageChunk(content="", usage_metadata=stopped.usage_metadata))
                self.add(received[-1])
        chunks = [one for one in received if isinstance(one, AIMessageChunk)]
        if not chunks:  # The model doesn't stream.
            return received[-1]
        merged = add_ai_message_chunks(*chunks)
        if self._calls:
            # LangChain joins a call's pieces by their index alone.
            calls = [tool_call_chunk(id=one.id, name=one.name, args=one.args) for one in self._calls]
            whole = AIMessageChunk(content="", tool_call_chunks=calls)
            merged.tool_calls, merged.invalid_tool_calls = whole.tool_calls, whole.invalid_tool_calls
        return cast(AIMessage, message_chunk_to_message(merged))

    def add(self, chunk: BaseMessage) -> None:
        self._has_chunks = True
        if text := str(chunk.text):
            self._on_answer(self._answer.add(text))
            if self._on_text:
                self._on_text(text)
        if isinstance(chunk, AIMessage) and chunk.usage_metadata:
            self._with_counts.append(chunk)
        for part in getattr(chunk, "tool_call_chunks", ()):
            self._add_to_call(part)
        self._drop_repeated_formats(chunk)

    def _drop_repeated_formats(self, chunk: BaseMessage) -> None:
        """OpenRouter names the format in each piece of its reasoning, and LangChain would join them all."""
        for piece in chunk.additional_kwargs.get("reasoning_details") or ():
            if piece.get("index") is not None and piece.get("format"):
                block = piece.get("type"), piece["index"], piece.get("id")
                if block in self._blocks_with_format:
                    del piece["format"]
                self._blocks_with_format.add(block)

    def _add_to_call(self, part: ToolCallChunk) -> None:
        piece = _RawCall(part["id"] or "", part["name"] or "", part["args"] or "", part["index"])
        call = self._call_continued_by(piece)
        if call is None:
            self._calls.append(piece)
        elif _starts_over(call, piece):
            call.args = piece.args
        else:
            call.id, call.name = call.id or piece.id, call.name or piece.name
            call.args += piece.args

    def _call_continued_by(self, piece: _RawCall) -> _RawCall | None:
        """Some servers give no index, or give every call the index 0. Then the id or the name tells."""
        candidates = [call for call in self._calls if piece.index in (None, call.index) or call.index is None]
        if not candidates:
            return None
        call = next((one for one in reversed(candidates) if piece.id and one.id == piece.id), candidates[-1])
        if not (piece.name and call.name):
            return call
        if piece.name != call.name or (piece.id and call.id and piece.id != call.id):
            return None
        # The same tool is named again. That is a second call only if it brings arguments of its own.
        is_repeat = piece.id and call.args.strip() in ("{}", piece.args.strip())
        return None if _starts_over(call, piece) and not is_repeat else call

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
                args = raw.arguments()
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
        self._on_answer(self._answer.finish())
        return reported_counts(self._with_counts)


def _starts_over(call: _RawCall, piece: _RawCall) -> bool:
    """Whether `piece` names a tool and opens its arguments, though `call` has all of its own."""
    return bool(piece.name) and piece.args.lstrip().startswith("{") and call.is_whole()
