"""A mock LLM provider on loopback, for the real LangChain clients. `WIRES` has the formats that it speaks.

    with Provider() as p:                # or p.start() and p.stop(); p.reset() between tests
        p.queue(call("refund", order=7), fail(429, retry_after=1), say("Done"))    # served in order
        p.respond = lambda request: say(request.last)       # when the queue is empty; may block
        ChatOpenAI(model="m", base_url=p.url, api_key="k")
        ChatAnthropic(model="m", base_url=p.anthropic_url, api_key="k")
        lab.serve(f"model: {p.model('gemini')}")            # any wire, as a crew file's `model`
        assert p.requests[0].tools == ["refund"] and not p.violations

Replies, each served on any wire, streamed or not as the request asks. A plain string is `say`.

    say(text, **options)                         `say("")` is a 200 with no content
    call(name, **args)                           one tool call; for options, `call(...).but(**options)`
    calls((name, args), ..., **options)          `args` is a dict, or a string that is sent as it is
    fail(status, code, message, retry_after)     `code` is the wire's own name for the error

The options are the fields of `Reply`, and what a test can read is in `Request`.

Like a strict provider, it answers a malformed conversation with a 400, uses up no reply, and adds a line
to `violations` (see `_faults`). So does a request for which there is no reply, or for which `respond`
raises, and on most wires one that lacks a call's reasoning or has another model's. A test that uses Bedrock
needs the fixture `no_cloud_credentials`. A message may have a `name` only if `takes_names` is set.

With `context_limit` set, a request of more tokens than that gets the provider's own overflow error, which
is no violation. A token is four characters.
"""

from __future__ import annotations

import asyncio
import itertools
import json
import re
import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, Self

from aiohttp import web

from tests.support.wires import WIRES
from tests.support.wires.common import Wire
from tests.support.wires.exchange import Json, Reply, Request, call, calls, fail, say

__all__ = ["WIRES", "Provider", "Reply", "Request", "call", "calls", "fail", "say"]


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
        self.takes_names = False
        self._queue: deque[Reply | str] = deque()
        # By model, and then by a reply's first call, what must come back with that call.
        self._proofs: dict[tuple[str, str], dict[str, Any]] = defaultdict(dict)

    def model(self, wire: str, name: str | None = None, params: Json | None = None, **settings: Any) -> str:
        """A crew file's `model` that reaches this server by `wire`. `name` is without the provider."""
        kind = WIRES[wire]
        provider, _, example = kind.example.partition(":")
        address = {"name": f"{provider}:{name or example}", "base_url": self.root_url + kind.prefix}
        return json.dumps(address | {"params": kind.params | (params or {})} | settings)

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
        self.root_url = self.anthropic_url = f"http://127.0.0.1:{self._runner.addresses[0][1]}"
        self.url = f"{self.root_url}/v1"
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
        wire = next((one for one in WIRES.values() if re.fullmatch(one.path, http.path)), None)
        if wire is None:
            self.violations.append(f"{http.path} is not served")
            raise web.HTTPNotFound
        body = await http.json()
        model = re.fullmatch(wire.path, http.path).groupdict().get("model") or body.get("model", "")
        read = wire.messages(body), wire.tools(body)
        request = Request(wire.name, http.path_qs, model, body, http.headers, at, *read)
        self.requests.append(request)
        reply = await self._choose(request, wire)
        answer = wire(request, reply, self._call_ids(reply))
        if answer.proof:
            first_call = _call_key(*answer.calls[0][1:]) if answer.calls else reply.text
            self._proofs[wire.name, model][first_call] = answer.proof
        return await _send(http, answer)

    def _reasoning_faults(self, request: Request) -> Iterator[str]:
        proofs = self._proofs[request.wire, request.model]
        for message in request.messages:
            made = message.get("tool_calls", [{}])[0].get("function")
            expected = made and proofs.get(_call_key(made["name"], made["arguments"]))
            if expected and message.get("proof") != expected:
                yield f"a call came back with {message.get('proof')!r} and not with {expected!r}"
            elif message.get("proof") and message["proof"] not in proofs.values():
                yield f"{message['proof']!r} is not this model's reasoning"

    async def _choose(self, request: Request, wire: type[Wire]) -> Reply:
        general = _faults(request, takes_names=self.takes_names)
        if faults := [*general, *wire.faults(request), *self._reasoning_faults(request)]:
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


def _call_key(name: str, arguments: str) -> str:
    """Not every wire has ids, so a call is known by its name and arguments."""
    return name + "".join(arguments.split())


def _faults(request: Request, *, takes_names: bool) -> Iterator[str]:
    turns = list(itertools.dropwhile(lambda message: message["role"] == "system", request.messages))
    if not turns or turns[0]["role"] != "user":
        yield "the conversation does not start with a user turn"
    if turns and turns[-1]["role"] == "assistant":
        yield "the conversation ends in an assistant turn"
    if any(message["role"] == "system" for message in turns):
        yield "a system message comes after the conversation has begun"

    unanswered: list[str] = []
    for message in [*request.messages, {"role": "end", "content": "end"}]:
        if "name" in message and not takes_names:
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


async def _send(http: web.Request, wire: Wire) -> web.StreamResponse:
    reply = wire.reply
    streamed = wire.streams(wire.request) and not reply.failure
    if reply.hold_after is None or not streamed:
        await _released(reply.hold)
    if not streamed:
        await asyncio.sleep(reply.delay)
    if failure := reply.failure:
        headers = wire.error_headers(failure)
        return web.json_response(wire.error(failure), status=failure.status, headers=headers)

    response = web.StreamResponse()
    response.content_type = wire.stream_type if streamed else "application/json"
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


async def _stream(response: web.StreamResponse, wire: Wire) -> None:
    reply = wire.reply
    limit = (reply.cut_after or 0) if reply.error else reply.cut_after
    opening, *frames = wire.frames()
    if limit is not None:
        # Never past the last chunk: a cut stream has no ending, however short the reply.
        ends = [0, *(position for position, frame in enumerate(frames, 1) if frame.is_chunk)]
        frames = frames[: ends[min(limit, len(ends) - 1)]]
    await asyncio.sleep(reply.delay)
    if opening.data:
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
        await response.write(wire.error_in_stream(reply.error.failure))


async def _released(hold: threading.Event | None) -> None:
    while hold and not hold.is_set():
        await asyncio.sleep(0.01)
