"""What the wires share."""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tests.support.wires.exchange import Failure, Json, Reply, Request, count_tokens, text_of


@dataclass(frozen=True)
class Frame:
    """An event of a stream. Those that carry a piece of the reply are what the options count as chunks."""

    # None sends nothing.
    data: Json | str | None
    is_chunk: bool = False


class Wire:
    """One reply to one request, in a provider's format.

    A subclass reads requests with `messages`, `tools` and `faults`. It writes replies with `whole`, `frames`,
    `error` and `overflow`.
    """

    name: str
    # A pattern for the paths that it serves. It may name the group `model`.
    path: str
    # The start of its `base_url`'s path, a model as a crew file names it, and the `params` that it needs.
    prefix = ""
    example: str
    params: Json = {}
    stream_type = "text/event-stream"
    keep_alive = b": keep-alive\n\n"
    # Its own words for OpenAI's finish reasons.
    endings: dict[str, str] = {}

    def __init__(self, request: Request, reply: Reply, call_ids: list[str]) -> None:
        self.request, self.reply = request, reply
        self.calls = [
            (call_id, name, args if isinstance(args, str) else json.dumps(args))
            for call_id, (name, args) in zip(call_ids, reply.calls, strict=True)
        ]
        written = (reply.reasoning or "") + reply.text + "".join(args for *_, args in self.calls)
        self.input_tokens = request.tokens if reply.input_tokens is None else reply.input_tokens
        self.output_tokens = count_tokens(written) if reply.output_tokens is None else reply.output_tokens
        self.finish = ("tool_calls" if reply.calls else "stop") if reply.finish == "auto" else reply.finish
        self.finish = self.endings.get(self.finish, self.finish)

    @property
    def proof(self) -> Any:
        """What must come back with this reply's calls, on a wire that insists on its reasoning."""
        return None

    @staticmethod
    def streams(request: Request) -> bool:
        return bool(request.body.get("stream"))

    @staticmethod
    def faults(request: Request) -> Iterator[str]:
        """What this provider refuses, besides what they all do."""
        yield from ()

    @staticmethod
    def error_headers(failure: Failure) -> dict[str, str]:
        return {} if failure.retry_after is None else {"Retry-After": str(failure.retry_after)}

    def error_in_stream(self, failure: Failure) -> bytes:
        return self.encode(self.error(failure))

    @staticmethod
    def encode(data: Json | str) -> bytes:
        return f"data: {data if isinstance(data, str) else json.dumps(data)}\n\n".encode()


def tool_call(call_id: str, name: str, arguments: str) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def content_of(content: str | list[Json] | None) -> str | list[Json]:
    has_media = isinstance(content, list) and any(block["type"] != "text" for block in content)
    return content if has_media else text_of(content or "")


def words(text: str) -> list[str]:
    return re.findall(r"\S+\s*|\s+", text)


def pieces(arguments: str) -> list[str]:
    return [arguments[start : start + 8] for start in range(0, len(arguments), 8)]


def pair_by_position(messages: list[Json]) -> list[Json]:
    """Give ids to calls and their results, for a wire on which only their order pairs them."""
    numbers, waiting = itertools.count(1), []
    for message in messages:
        for made in message.get("tool_calls", ()):
            made["id"] = f"position_{next(numbers)}"
            waiting.append(made["id"])
        if message["role"] == "tool":
            message["tool_call_id"] = waiting.pop(0) if waiting else None
    return messages
