"""What a test tells the mock provider to reply, and what it can read of a request, on any wire."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from dataclasses import dataclass, replace
from http import HTTPStatus
from typing import Any, Literal

Json = dict[str, Any]


@dataclass(frozen=True)
class Failure:
    status: int
    code: str | None
    message: str
    retry_after: float | str | None


@dataclass(frozen=True)
class Reply:
    text: str = ""
    calls: tuple[tuple[str, Json | str], ...] = ()
    # One id for every call, or a list with an id for each. Default: never the same id twice.
    id: str | list[str] | None = None
    # "length" and "content_filter" are put in each wire's own words, and any other is sent as it is. None is
    # no reason at all.
    finish: str | None = "auto"
    # `text` is sent as a refusal.
    refusal: bool = False
    # Gemini and Bedrock: the prompt itself is blocked, with a 200.
    blocked: bool = False
    # In each wire's own form, with `signature` if it has any. OpenAI: the unofficial `reasoning_content`.
    reasoning: str | None = None
    signature: str = "c2lnbmVk"
    # "final" is as the real ones do (an OpenAI stream has usage only if asked for); "cumulative" puts the
    # running total on every chunk. Anthropic's format requires counts, so there "missing" sends zeros.
    usage: Literal["final", "cumulative", "missing"] = "final"
    input_tokens: int | None = None
    output_tokens: int | None = None
    # The parts of `input_tokens` that were read from the cache and written to it.
    cache_read: int = 0
    cache_write: int = 0
    service_tier: str | None = None
    # OpenAI's chat format, streamed: (delta, finish reason) for each chunk, in place of all the above.
    deltas: tuple[tuple[Json, str | None], ...] = ()
    # Seconds before the first token, and between chunks. A chunk is a word, or 8 characters of arguments.
    delay: float = 0
    chunk_delay: float = 0
    # Nothing is sent until this event is set. With `hold_after`, a stream first sends that many chunks.
    hold: threading.Event | None = None
    hold_after: int | None = None
    # Only keep-alives, until the client hangs up.
    stall: bool = False
    # The stream stops after this many chunks, or the unstreamed body halfway. The response ends cleanly,
    # as behind a proxy, unless `drop` is set, which breaks the connection.
    cut_after: int | None = None
    drop: bool = False
    # A `fail(...)` that is sent inside the 200, after `cut_after` chunks (default: none).
    error: Reply | None = None
    # Set by `fail`.
    failure: Failure | None = None

    def but(self, **options: Any) -> Reply:
        return replace(self, **options)


def say(text: str = "", **options: Any) -> Reply:
    return Reply(text=text, **options)


def call(name: str, /, **args: Any) -> Reply:
    return calls((name, args))


def calls(*named: tuple[str, Json | str], **options: Any) -> Reply:
    return Reply(calls=named, **options)


def fail(
    status: int, code: str | None = None, message: str | None = None, retry_after: float | str | None = None
) -> Reply:
    phrase = next((known.phrase for known in HTTPStatus if known == status), "Overloaded")
    return Reply(failure=Failure(status, code, message or phrase, retry_after))


@dataclass(frozen=True)
class Request:
    # A key of `WIRES`.
    wire: str
    # With the query.
    path: str
    model: str
    body: Json
    # Looked up without regard to case.
    headers: Mapping[str, str]
    # `time.monotonic()` on arrival.
    at: float
    # In OpenAI's shape on every wire, the system prompt included. `content` is a string ("" for none),
    # or a list of blocks if there is an image or a file. Anthropic's signed reasoning is under `thinking`,
    # and on the wires that check it, what came back of a reply's reasoning is under `proof`.
    messages: list[Json]
    # The names of the tools on offer.
    tools: list[str]

    @property
    def system(self) -> str:
        return "\n".join(text_of(m["content"]) for m in self.messages if m["role"] == "system")

    @property
    def last(self) -> str:
        return text_of(self.messages[-1]["content"])

    @property
    def text(self) -> str:
        """The text of every message: system prompt, tool results and the calls' arguments too."""
        return "\n".join(
            part
            for message in self.messages
            for part in (
                text_of(message["content"]),
                *(made["function"]["arguments"] for made in message.get("tool_calls", ())),
            )
            if part
        )

    @property
    def tokens(self) -> int:
        return count_tokens(self.text)


def text_of(content: str | list[Json]) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(block["text"] for block in content if block["type"] == "text")


def count_tokens(text: str) -> int:
    return max(1, len(text) // 4)
