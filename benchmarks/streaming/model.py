"""A model that streams in OpenAI's chat format. It prints its port, and a GET gives its number of calls.

It shares the cores with what is measured, so it speaks just enough HTTP, and a token costs it one timer.
"""

import asyncio
import json
import re
from collections.abc import Iterator
from typing import Any, cast

TOKEN = "word "
CALLS_A_TURN = 3
FIRST_TOKEN_SECONDS = 0.2
_TOKEN_SECONDS = 1 / 50
_STREAM_HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"


def asking_for(tokens: int) -> str:
    """A message to which each reply is that long."""
    return f"Write {tokens} tokens"


def own_seconds(tokens: int) -> float:
    """How long the model itself takes over a turn."""
    return CALLS_A_TURN * (FIRST_TOKEN_SECONDS + (tokens - 1) * _TOKEN_SECONDS)


def _event(data: str) -> bytes:
    line = f"data: {data}\n\n"
    return f"{len(line):x}\r\n{line}\r\n".encode()


def _chunk(delta: dict[str, Any], finish: str | None = None, **more: Any) -> bytes:
    envelope = {"id": "reply", "object": "chat.completion.chunk", "created": 0, "model": "mock"}
    choice = {"index": 0, "delta": delta, "finish_reason": finish}
    return _event(json.dumps(envelope | {"choices": [choice]} | more))


def _next_call(request: dict[str, Any], tokens: int) -> dict[str, str] | None:
    if request["messages"][0]["content"].startswith("Route"):
        return {"name": "transfer_to_worker", "arguments": json.dumps({"task": asking_for(tokens)})}
    if request["messages"][-1]["role"] == "tool":
        return None
    return {"name": "fetch", "arguments": json.dumps({"rounds_left": 0})}


def _reply(body: bytes, number: int) -> list[bytes]:
    """What to write for each token."""
    tokens = int(re.findall(rb"Write (\d+) tokens", body)[0])
    writes = [_chunk({"role": "assistant", "content": TOKEN}), *[_chunk({"content": TOKEN})] * (tokens - 1)]
    if function := _next_call(json.loads(body), tokens):
        call = {"index": 0, "id": f"call_{number}", "type": "function", "function": function}
        writes[-1] += _chunk({"tool_calls": [call]})
    usage = {"prompt_tokens": 250, "completion_tokens": tokens, "total_tokens": 250 + tokens}
    ending = _chunk({}, "tool_calls" if function else "stop") + _chunk({}, choices=[], usage=usage)
    writes[-1] += ending + _event("[DONE]") + b"0\r\n\r\n"
    return writes


class _Connection(asyncio.Protocol):
    calls = 0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._loop = asyncio.get_running_loop()
        self._received = b""

    def data_received(self, data: bytes) -> None:
        self._received += data
        head, blank_line, body = self._received.partition(b"\r\n\r\n")
        length = re.search(rb"content-length: (\d+)", head.lower())
        if not blank_line or (length and len(body) < int(length[1])):
            return
        self._received = b""
        if head.startswith(b"GET"):
            self._transport.write(b"HTTP/1.0 200 OK\r\n\r\n%d" % _Connection.calls)
            self._transport.close()
            return
        _Connection.calls += 1
        self._transport.write(_STREAM_HEAD)
        due = self._loop.time() + FIRST_TOKEN_SECONDS
        self._loop.call_at(due, self._write_next, iter(_reply(body, _Connection.calls)), due)

    def _write_next(self, writes: Iterator[bytes], due: float) -> None:
        if not self._transport.is_closing() and (data := next(writes, None)):
            self._transport.write(data)
            self._loop.call_at(due + _TOKEN_SECONDS, self._write_next, writes, due + _TOKEN_SECONDS)


async def _serve() -> None:
    server = await asyncio.get_running_loop().create_server(_Connection, "127.0.0.1", 0, backlog=1024)
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(_serve())
