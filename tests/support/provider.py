"""A mock LLM provider on loopback, for the real `langchain-openai` and `langchain-anthropic` clients.

    with Provider() as p:                # or p.start() and p.stop(); p.reset() between tests
        p.queue(call("refund", order=7), fail(429, retry_after=1), say("Done"))    # served in order
        p.respond = lambda request: say(request.last)       # when the queue is empty; may block
        ChatOpenAI(model="m", base_url=p.url, api_key="k")
        ChatAnthropic(model="m", base_url=p.anthropic_url, api_key="k")
        assert p.requests[0].tools == ["refund"] and not p.violations

Replies, each served on either wire, streamed or not as the request asks. A plain string is `say`.

    say(text, **options)                         `say("")` is a 200 with no content
    call(name, **args)                           one tool call; for options, `call(...).but(**options)`
    calls((name, args), ..., **options)          `args` is a dict, or a string that is sent as it is
    fail(status, code, message, retry_after)     `code` is OpenAI's `code` and Anthropic's `type`

The options are the fields of `Reply`, and what a test can read is in `Request`.

Like a strict provider, it answers a malformed conversation with a 400, uses up no reply, and adds a line
to `violations` (see `_faults`). So does a request for which there is no reply, or for which `respond`
raises. With `context_limit` set, a request of more tokens than that gets the provider's own overflow
error, which is no violation. A token is four characters.
"""

from __future__ import annotations

import asyncio
import itertools
import json
import re
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from http import HTTPStatus
from typing import Any, Literal, Self

from aiohttp import web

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
    # In OpenAI's words on both wires: "length", "content_filter", or None for no reason at all.
    finish: str | None = "auto"
    # `text` is sent as a refusal.
    refusal: bool = False
    # Anthropic: a thinking block with `signature`. OpenAI: the unofficial `reasoning_content`.
    reasoning: str | None = None
    signature: str = "c2lnbmVk"
    # "final" is as the real ones do (an OpenAI stream has usage only if asked for); "cumulative" puts the
    # running total on every chunk. Anthropic's format requires counts, so there "missing" sends zeros.
    usage: Literal["final", "cumulative", "missing"] = "final"
    input_tokens: int | None = None
    output_tokens: int | None = None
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
    wire: Literal["openai", "anthropic"]
    body: Json
    # Looked up without regard to case.
    headers: Mapping[str, str]
    # `time.monotonic()` on arrival.
    at: float
    # In OpenAI's shape on both wires, the system prompt included. `content` is a string ("" for none),
    # or a list of blocks if there is an image or a file. Signed reasoning is under `thinking`.
    messages: list[Json]
    # The names of the tools on offer.
    tools: list[str]

    @property
    def model(self) -> str:
        return self.body.get("model", "")

    @property
    def system(self) -> str:
        return "\n".join(_text(m["content"]) for m in self.messages if m["role"] == "system")

    @property
    def last(self) -> str:
        return _text(self.messages[-1]["content"])

    @property
    def text(self) -> str:
        """The text of every message: system prompt, tool results and the calls' arguments too."""
        return "\n".join(
            part
            for message in self.messages
            for part in (
                _text(message["content"]),
                *(made["function"]["arguments"] for made in message.get("tool_calls", ())),
            )
            if part
        )

    @property
    def tokens(self) -> int:
        return _tokens(self.text)


class Provider:
    def __init__(self, context_limit: int | None = None) -> None:
        self._first_limit = context_limit
        self._call_numbers = itertools.count(1)
        self.reset()

    def reset(self) -> None:
        self.requests: list[Request] = []
        self.violations: list[str] = []
        self.respond: Callable[[Request], Reply | str] | None = None
        self.context_limit = self._first_limit
        self._queue: deque[Reply | str] = deque()

    def queue(self, *replies: Reply | str) -> None:
        self._queue.extend(replies)

    @property
    def pending(self) -> int:
        """How many queued replies have not been asked for."""
        return len(self._queue)

    def start(self) -> Self:
        self._loop = asyncio.new_event_loop()
        self._responders = ThreadPoolExecutor(256)
        self._thread = threading.Thread(target=self._loop.run_forever, name="mock-provider", daemon=True)
        self._thread.start()
        asyncio.run_coroutine_threadsafe(self._listen(), self._loop).result()
        self.anthropic_url = f"http://127.0.0.1:{self._runner.addresses[0][1]}"
        self.url = f"{self.anthropic_url}/v1"
        return self

    def stop(self) -> None:
        asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
        self._responders.shutdown(wait=False, cancel_futures=True)

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *exception: object) -> None:
        self.stop()

    async def _listen(self) -> None:
        app = web.Application(client_max_size=2**28)
        app.router.add_post("/{path:.*}", self._handle)
        self._runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.05)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0, backlog=1024).start()

    async def _handle(self, http: web.Request) -> web.StreamResponse:
        at = time.monotonic()
        wire = {"/v1/chat/completions": _OpenAI, "/v1/messages": _Anthropic}.get(http.path)
        if wire is None:
            self.violations.append(f"{http.path} is not served")
            raise web.HTTPNotFound
        body = await http.json()
        request = Request(wire.name, body, http.headers, at, wire.messages(body), wire.tools(body))
        self.requests.append(request)
        reply = await self._choose(request, wire)
        return await _send(http, wire(request, reply, self._call_ids(reply)))

    async def _choose(self, request: Request, wire: type[_OpenAI | _Anthropic]) -> Reply:
        if faults := list(_faults(request)):
            return self._refuse(*faults)
        if self.context_limit is not None and request.tokens > self.context_limit:
            return wire.overflow(request.tokens, self.context_limit)
        if self._queue:
            reply = self._queue.popleft()
        elif self.respond is None:
            return self._refuse(f"no reply is queued for {request.last[:200]!r}")
        else:
            try:
                reply = await self._loop.run_in_executor(self._responders, self.respond, request)
            except Exception as error:
                return self._refuse(f"respond raised {error!r}")
        if not isinstance(reply, Reply | str):
            return self._refuse(f"{reply!r} is not a reply")
        return say(reply) if isinstance(reply, str) else reply

    def _refuse(self, *faults: str) -> Reply:
        self.violations.extend(faults)
        return fail(400, message="; ".join(faults))

    def _call_ids(self, reply: Reply) -> list[str]:
        if isinstance(reply.id, list):
            return reply.id
        return [reply.id or f"call_{next(self._call_numbers)}" for _ in reply.calls]


def _faults(request: Request) -> Iterator[str]:
    turns = list(itertools.dropwhile(lambda message: message["role"] == "system", request.messages))
    if not turns or turns[0]["role"] != "user":
        yield "the conversation does not start with a user turn"
    if turns and turns[-1]["role"] == "assistant":
        yield "the conversation ends in an assistant turn"
    if any(message["role"] == "system" for message in turns):
        yield "a system message comes after the conversation has begun"

    unanswered: list[str] = []
    for message in [*request.messages, {"role": "end", "content": "end"}]:
        if "name" in message:
            yield f"a {message['role']} message has a name field"
        if message["role"] != "tool":
            yield from (f"tool call {call_id} has no result" for call_id in unanswered)
            unanswered = [made["id"] for made in message.get("tool_calls", ())]
        elif message.get("tool_call_id") in unanswered:
            unanswered.remove(message["tool_call_id"])
        else:
            yield f"tool result {message.get('tool_call_id')} has no call"
        content = message["content"]
        if isinstance(content, str) and not content.strip() and not message.get("tool_calls"):
            yield f"a {message['role']} message has empty content"

    made_calls = [made for message in turns for made in message.get("tool_calls", ())]
    for call_id, count in Counter(made["id"] for made in made_calls).items():
        if count > 1:
            yield f"tool call id {call_id} is used {count} times"
    for name in dict.fromkeys([*request.tools, *(made["function"]["name"] for made in made_calls)]):
        if not re.fullmatch(r"[a-zA-Z0-9_-]{1,64}", name):
            yield f"tool name {name!r} does not match ^[a-zA-Z0-9_-]{{1,64}}$"
    if request.wire == "anthropic" and made_calls and not request.tools:
        yield "there are tool_use blocks but no tools are defined"


@dataclass(frozen=True)
class _Frame:
    """A server-sent event. Those that carry a piece of the reply are what the options count as chunks."""

    data: Json | str
    is_chunk: bool = False


class _Wire:
    """One reply to one request, in a provider's format."""

    def __init__(self, request: Request, reply: Reply, call_ids: list[str]) -> None:
        self.request, self.reply = request, reply
        self.calls = [
            (call_id, name, args if isinstance(args, str) else json.dumps(args))
            for call_id, (name, args) in zip(call_ids, reply.calls, strict=True)
        ]
        written = (reply.reasoning or "") + reply.text + "".join(args for *_, args in self.calls)
        self.input_tokens = request.tokens if reply.input_tokens is None else reply.input_tokens
        self.output_tokens = _tokens(written) if reply.output_tokens is None else reply.output_tokens
        self.finish = ("tool_calls" if reply.calls else "stop") if reply.finish == "auto" else reply.finish


class _OpenAI(_Wire):
    name = "openai"
    keep_alive = b": keep-alive\n\n"

    @staticmethod
    def messages(body: Json) -> list[Json]:
        return [
            message
            | {"role": "system" if message["role"] == "developer" else message["role"]}
            | {"content": _content(message.get("content"))}
            for message in body.get("messages", ())
        ]

    @staticmethod
    def tools(body: Json) -> list[str]:
        return [tool["function"]["name"] for tool in body.get("tools") or ()]

    @staticmethod
    def overflow(tokens: int, limit: int) -> Reply:
        return fail(
            400,
            "context_length_exceeded",
            f"This model's maximum context length is {limit} tokens. However, your messages resulted in "
            f"{tokens} tokens. Please reduce the length of the messages.",
        )

    @staticmethod
    def error(failure: Failure) -> Json:
        kind = "server_error" if failure.status >= 500 else "invalid_request_error"
        code = failure.code or {401: "invalid_api_key", 429: "rate_limit_exceeded"}.get(failure.status)
        if failure.status == 429:
            kind = code if code == "insufficient_quota" else "requests"
        return {"error": {"message": failure.message, "type": kind, "param": None, "code": code}}

    @staticmethod
    def encode(data: Json | str) -> bytes:
        return f"data: {data if isinstance(data, str) else json.dumps(data)}\n\n".encode()

    def whole(self) -> Json:
        message: Json = {"role": "assistant", "content": None, self._text_field: self.reply.text or None}
        if self.reply.reasoning:
            message["reasoning_content"] = self.reply.reasoning
        if self.calls:
            message["tool_calls"] = [_tool_call(*made) for made in self.calls]
        choice = {"index": 0, "message": message, "finish_reason": self.finish}
        usage = {} if self.reply.usage == "missing" else self._usage(self.output_tokens)
        return self._envelope("chat.completion", [choice]) | usage

    def frames(self) -> Iterator[_Frame]:
        deltas = list(self._deltas())
        yield _Frame(self._chunk({"role": "assistant", "content": ""}, 0))
        for number, delta in enumerate(deltas, 1):
            yield _Frame(self._chunk(delta, self.output_tokens * number // len(deltas)), is_chunk=True)
        if self.finish:
            yield _Frame(self._chunk({}, self.output_tokens, self.finish))
        asked = (self.request.body.get("stream_options") or {}).get("include_usage")
        if asked and self.reply.usage != "missing":
            yield _Frame(self._envelope("chat.completion.chunk", []) | self._usage(self.output_tokens))
        yield _Frame("[DONE]")

    @property
    def _text_field(self) -> str:
        return "refusal" if self.reply.refusal else "content"

    def _deltas(self) -> Iterator[Json]:
        yield from ({"reasoning_content": word} for word in _words(self.reply.reasoning or ""))
        yield from ({self._text_field: word} for word in _words(self.reply.text))
        for index, (call_id, name, args) in enumerate(self.calls):
            yield {"tool_calls": [{"index": index} | _tool_call(call_id, name, "")]}
            for piece in _pieces(args):
                yield {"tool_calls": [{"index": index, "function": {"arguments": piece}}]}

    def _chunk(self, delta: Json, so_far: int, finish: str | None = None) -> Json:
        usage = self._usage(so_far) if self.reply.usage == "cumulative" else {}
        choice = {"index": 0, "delta": delta, "finish_reason": finish}
        return self._envelope("chat.completion.chunk", [choice]) | usage

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        identity = {"id": f"chatcmpl-{self.request.at}", "created": int(time.time())}
        return identity | {"object": kind, "model": self.request.model, "choices": choices}

    def _usage(self, output: int) -> Json:
        counts = {"prompt_tokens": self.input_tokens, "completion_tokens": output}
        return {"usage": counts | {"total_tokens": self.input_tokens + output}}


class _Anthropic(_Wire):
    name = "anthropic"
    keep_alive = b'event: ping\ndata: {"type": "ping"}\n\n'
    _STOP_REASONS = {
        "stop": "end_turn",
        "tool_calls": "tool_use",
        "length": "max_tokens",
        "content_filter": "refusal",
    }
    _ERROR_TYPES = {
        401: "authentication_error",
        402: "billing_error",
        403: "permission_error",
        404: "not_found_error",
        413: "request_too_large",
        429: "rate_limit_error",
        529: "overloaded_error",
    }

    @classmethod
    def messages(cls, body: Json) -> list[Json]:
        system = [{"role": "system", "content": _content(body["system"])}] if body.get("system") else []
        return system + [part for message in body.get("messages", ()) for part in cls._split(message)]

    @staticmethod
    def _split(message: Json) -> Iterator[Json]:
        if isinstance(message["content"], str) or not message["content"]:
            yield message | {"content": _content(message["content"])}
            return
        # In order, so that text put before a result parts it from its call, as it does for Anthropic.
        for are_results, run in itertools.groupby(message["content"], lambda b: b["type"] == "tool_result"):
            blocks = list(run)
            if are_results:
                for block in blocks:
                    content = _content(block.get("content"))
                    yield {"role": "tool", "tool_call_id": block["tool_use_id"], "content": content}
                continue
            uses = [b for b in blocks if b["type"] == "tool_use"]
            thinking = [b for b in blocks if b["type"] in ("thinking", "redacted_thinking")]
            extras = {
                "tool_calls": [_tool_call(b["id"], b["name"], json.dumps(b["input"])) for b in uses],
                "thinking": thinking,
            }
            content = _content([b for b in blocks if b not in uses and b not in thinking])
            yield message | {"content": content} | {key: value for key, value in extras.items() if value}

    @staticmethod
    def tools(body: Json) -> list[str]:
        return [tool["name"] for tool in body.get("tools") or ()]

    @staticmethod
    def overflow(tokens: int, limit: int) -> Reply:
        return fail(400, message=f"prompt is too long: {tokens} tokens > {limit} maximum")

    @classmethod
    def error(cls, failure: Failure) -> Json:
        general = "api_error" if failure.status >= 500 else "invalid_request_error"
        kind = failure.code or cls._ERROR_TYPES.get(failure.status, general)
        return {"type": "error", "error": {"type": kind, "message": failure.message}}

    @staticmethod
    def encode(data: Json) -> bytes:
        return f"event: {data['type']}\ndata: {json.dumps(data)}\n\n".encode()

    def whole(self) -> Json:
        blocks = [whole for whole, _, _ in self._blocks()]
        return self._message(blocks, self._stop_reason, self.output_tokens)

    def frames(self) -> Iterator[_Frame]:
        yield _Frame({"type": "message_start", "message": self._message([], None, 1)})
        blocks = list(self._blocks())
        for index, (_, opening, deltas) in enumerate(blocks):
            yield _Frame({"type": "content_block_start", "index": index, "content_block": opening})
            for number, delta in enumerate(deltas, 1):
                yield _Frame({"type": "content_block_delta", "index": index, "delta": delta}, is_chunk=True)
                if self.reply.usage == "cumulative":
                    done = (index + number / len(deltas)) / len(blocks)
                    yield self._progress(None, int(self.output_tokens * done))
            yield _Frame({"type": "content_block_stop", "index": index})
        yield self._progress(self._stop_reason, self.output_tokens)
        yield _Frame({"type": "message_stop"})

    @property
    def _stop_reason(self) -> str | None:
        return "refusal" if self.reply.refusal else self._STOP_REASONS.get(self.finish, self.finish)

    def _blocks(self) -> Iterator[tuple[Json, Json, list[Json]]]:
        """Each block whole, as it opens in a stream, and the deltas that fill it."""
        reply = self.reply
        if reply.reasoning is not None:
            whole = {"type": "thinking", "thinking": reply.reasoning, "signature": reply.signature}
            deltas = [{"type": "thinking_delta", "thinking": word} for word in _words(reply.reasoning)]
            signed = {"type": "signature_delta", "signature": reply.signature}
            yield whole, whole | {"thinking": "", "signature": ""}, [*deltas, signed]
        if reply.text:
            deltas = [{"type": "text_delta", "text": word} for word in _words(reply.text)]
            yield {"type": "text", "text": reply.text}, {"type": "text", "text": ""}, deltas
        for call_id, name, args in self.calls:
            whole = opening = {"type": "tool_use", "id": call_id, "name": name, "input": {}}
            # Unstreamed, the input is an object, so broken arguments can only arrive as an empty one.
            with suppress(ValueError):
                whole = opening | {"input": json.loads(args)}
            yield whole, opening, [{"type": "input_json_delta", "partial_json": p} for p in _pieces(args)]

    def _message(self, blocks: list[Json], stop_reason: str | None, output: int) -> Json:
        identity = {"id": f"msg_{self.request.at}", "type": "message", "model": self.request.model}
        ending = {"stop_reason": stop_reason, "stop_sequence": None, "usage": self._usage(output)}
        return identity | {"role": "assistant", "content": blocks} | ending

    def _progress(self, stop_reason: str | None, output: int) -> _Frame:
        delta = {"stop_reason": stop_reason, "stop_sequence": None}
        return _Frame({"type": "message_delta", "delta": delta, "usage": self._usage(output)})

    def _usage(self, output: int) -> Json:
        counts = {"input_tokens": self.input_tokens, "output_tokens": output}
        return dict.fromkeys(counts, 0) if self.reply.usage == "missing" else counts


async def _send(http: web.Request, wire: _OpenAI | _Anthropic) -> web.StreamResponse:
    reply = wire.reply
    streamed = bool(wire.request.body.get("stream")) and not reply.failure
    if reply.hold_after is None or not streamed:
        await _released(reply.hold)
    if not streamed:
        await asyncio.sleep(reply.delay)
    if failure := reply.failure:
        headers = {} if failure.retry_after is None else {"Retry-After": str(failure.retry_after)}
        return web.json_response(wire.error(failure), status=failure.status, headers=headers)

    response = web.StreamResponse()
    response.content_type = "text/event-stream" if streamed else "application/json"
    with suppress(ConnectionError):
        await response.prepare(http)
        while reply.stall:
            await response.write(wire.keep_alive if streamed else b"\n")
            await asyncio.sleep(0.1)
        if streamed:
            await _stream(response, wire)
        else:
            body = json.dumps(wire.error(reply.error.failure) if reply.error else wire.whole()).encode()
            await response.write(body if reply.cut_after is None or reply.error else body[: len(body) // 2])
        if reply.drop and http.transport:
            http.transport.close()
    return response


async def _stream(response: web.StreamResponse, wire: _OpenAI | _Anthropic) -> None:
    reply = wire.reply
    limit = (reply.cut_after or 0) if reply.error else reply.cut_after
    opening, *frames = wire.frames()
    if limit is not None:
        # Never past the last chunk: a cut stream has no ending, however short the reply.
        ends = [0, *(position for position, frame in enumerate(frames, 1) if frame.is_chunk)]
        frames = frames[: ends[min(limit, len(ends) - 1)]]
    await asyncio.sleep(reply.delay)
    await response.write(wire.encode(opening.data))
    sent = 0
    for frame in frames:
        if sent == reply.hold_after:
            await _released(reply.hold)
        if frame.is_chunk and sent:
            await asyncio.sleep(reply.chunk_delay)
        await response.write(wire.encode(frame.data))
        sent += frame.is_chunk
    if sent == reply.hold_after:
        await _released(reply.hold)
    if reply.error:
        await response.write(wire.encode(wire.error(reply.error.failure)))


async def _released(hold: threading.Event | None) -> None:
    while hold and not hold.is_set():
        await asyncio.sleep(0.01)


def _tool_call(call_id: str, name: str, arguments: str) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _content(content: str | list[Json] | None) -> str | list[Json]:
    has_media = isinstance(content, list) and any(block["type"] != "text" for block in content)
    return content if has_media else _text(content or "")


def _text(content: str | list[Json]) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(block["text"] for block in content if block["type"] == "text")


def _tokens(text: str) -> int:
    return max(1, len(text) // 4)


def _words(text: str) -> list[str]:
    return re.findall(r"\S+\s*|\s+", text)


def _pieces(arguments: str) -> list[str]:
    return [arguments[start : start + 8] for start in range(0, len(arguments), 8)]
