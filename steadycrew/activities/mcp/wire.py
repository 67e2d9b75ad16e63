"""Sending a call to an MCP server exactly once, and telling whether the server answered it.

The client library can't be left to do either. Its `call_tool` sends some calls again, and raises on a result
that it dislikes. It also reports a gateway's timeout or a garbled body as a JSON-RPC error of its own making,
which looks just like one from the server. So the answer is taken from what really arrived.

This module needs the `mcp` extra.
"""

from __future__ import annotations

import contextlib
import json
import re
import sys
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from contextlib import AbstractAsyncContextManager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import httpx2
from fastmcp import Client
from fastmcp.client.transports import ClientTransport
from mcp import ClientSession, MCPError, StdioServerParameters, stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp_types import PARSE_ERROR, CallToolRequest, CallToolRequestParams, Result

from steadycrew.core.base import Json
from steadycrew.core.secrets import describe

_CALL = "tools/call"
# No limit on reading: the tool's own timeout decides how long a call may take.
_REQUEST_TIMEOUT = httpx2.Timeout(30.0, read=None)
# The library sends nothing else while it sends a notification, so one that hangs would hold up every call.
_NOTIFICATION_TIMEOUT = httpx2.Timeout(5.0)
_NOT_CONNECTED = (httpx2.ConnectError, httpx2.ConnectTimeout)


@dataclass(frozen=True)
class Answered:
    """The server sent a result. It may have any shape."""

    result: Any


@dataclass(frozen=True)
class Refused:
    """The server sent a JSON-RPC error."""

    error: Any


@dataclass(frozen=True)
class NotSent:
    """The call never left this process."""

    cause: str


@dataclass(frozen=True)
class Lost:
    """The server may have got the call, and no answer came back."""

    cause: str


Reply = Answered | Refused | NotSent | Lost


class _Body(httpx2.AsyncByteStream):
    """An HTTP response's body, copied while the library reads it."""

    def __init__(self, response: httpx2.Response) -> None:
        assert isinstance(response.stream, httpx2.AsyncByteStream)
        self.status = response.status_code
        self.is_events = response.headers.get("content-type", "").lower().startswith("text/event-stream")
        self._encoding = response.headers.get("content-encoding", "identity")
        self._stream = response.stream
        self._chunks: list[bytes] = []

    async def __aiter__(self) -> AsyncIterator[bytes]:
        async for chunk in self._stream:
            self._chunks.append(chunk)
            yield chunk

    async def aclose(self) -> None:
        await self._stream.aclose()

    def messages(self) -> Iterator[Json]:
        """The JSON objects that arrived whole."""
        try:
            copy = httpx2.Response(
                200, headers={"content-encoding": self._encoding}, content=b"".join(self._chunks)
            )
        except httpx2.DecodingError:
            return
        text = copy.content.decode("utf-8-sig", errors="replace")
        for document in _event_data(text) if self.is_events else [text]:
            with contextlib.suppress(ValueError, RecursionError):
                if isinstance(message := json.loads(document), dict):
                    yield message


def _event_data(stream: str) -> Iterator[str]:
    """The data of each server-sent event. What follows the last blank line is an event that was cut off."""
    for event in re.sub(r"\r\n?", "\n", stream).split("\n\n")[:-1]:
        yield "\n".join(line.removeprefix("data:") for line in event.split("\n") if line.startswith("data:"))


@dataclass
class _Exchange:
    """What has come back for one call."""

    # The call's JSON-RPC id.
    id: Any = None
    # Over HTTP, the responses. There are several if the call's event stream was resumed.
    bodies: list[_Body] = field(default_factory=list)
    # Over stdio, the result as `_keep_result` saw it.
    result: Answered | None = None

    def answer_over_http(self) -> Answered | Refused | None:
        for body in self.bodies:
            # These statuses come from a gateway that gave up on the server. Even if the body is JSON-RPC,
            # it is not the server's answer.
            if body.status > 500 or body.status in (408, 499):
                continue
            for message in body.messages():
                is_ours = str(message.get("id")) == str(self.id)
                # A server that turns a request away may not have read its id.
                turned_away = 400 <= body.status < 500 and "jsonrpc" in message
                if message.get("error") is not None and (is_ours or turned_away):
                    return Refused(message["error"])
                if "result" in message and is_ours:
                    return Answered(message["result"])
        return None


# The exchange of the call that is being sent. The library makes a call's HTTP requests in other tasks, but
# those get a copy of the caller's context, so the hooks below can find it.
_exchange: ContextVar[_Exchange | None] = ContextVar("steadycrew_mcp_exchange", default=None)


async def _keep_result(message: Any, send: Any) -> Any:
    """Middleware for the library. It keeps a result before the library can refuse it for its shape."""
    result = await send(message)
    if exchange := _exchange.get():
        exchange.result = Answered(result)
    return result


class _HttpWatcher:
    """The event hooks of one connection's HTTP client."""

    def __init__(self) -> None:
        # The redirects, as (from, to), that requests other than tool calls have met.
        self._usual_redirects: set[tuple[str, str]] = set()

    async def on_request(self, request: httpx2.Request) -> None:
        # A JSON-RPC request has both keys. Anything else that is posted expects no answer.
        expects_answer = {"id", "method"} <= (await _message_in(request)).keys()
        if request.method == "POST" and not expects_answer:
            request.extensions["timeout"] = _NOTIFICATION_TIMEOUT.as_dict()

    async def on_response(self, response: httpx2.Response) -> None:
        request, exchange = response.request, _exchange.get()
        sent = await _message_in(request)
        is_call = sent.get("method") == _CALL
        if response.has_redirect_location:
            # Following a redirect sends the call again. That is safe only where the address redirects other
            # requests too, as one that lacks its final slash does.
            redirect = (str(request.url), response.headers["location"])
            if not is_call:
                self._usual_redirects.add(redirect)
            if redirect in self._usual_redirects:
                return
        # A GET during a call resumes that call's event stream, so its answer may come there.
        if exchange is None or not (is_call or request.method == "GET"):
            return
        response.stream = body = _Body(response)
        exchange.bodies.append(body)
        if not is_call:
            return
        exchange.id = sent["id"]
        if body.is_events and response.is_success:
            return
        await response.aread()
        # Left to itself, the library would follow a redirect, and would go on waiting after a body that
        # answers some other request. This error ends its wait for this call alone.
        if response.has_redirect_location or not exchange.answer_over_http():
            raise httpx2.ProtocolError("the response is no answer to the call", request=request)


async def _message_in(request: httpx2.Request) -> Json:
    return dict(json.loads(await request.aread())) if request.method == "POST" else {}


class _Transport(ClientTransport):
    def __init__(self, streams: Callable[[], AbstractAsyncContextManager[Any]], *, is_http: bool) -> None:
        self._streams = streams
        self.is_http = is_http

    @contextlib.asynccontextmanager
    async def connect_session(
        self, *, transport_options: Any = None, **settings: Any
    ) -> AsyncGenerator[ClientSession]:
        async with (
            self._streams() as (read, write),
            ClientSession(read, write, middleware=[_keep_result], **settings) as session,
        ):
            yield session


def http_client(url: str, headers: dict[str, str]) -> Client[Any]:
    @contextlib.asynccontextmanager
    async def streams() -> AsyncIterator[Any]:
        watcher = _HttpWatcher()
        async with (
            httpx2.AsyncClient(
                headers=headers,
                timeout=_REQUEST_TIMEOUT,
                limits=httpx2.Limits(max_connections=None, max_keepalive_connections=20),
                event_hooks={"request": [watcher.on_request], "response": [watcher.on_response]},
            ) as http,
            # By default one request's network error would end all the others, and an event over 1 MB
            # would be refused.
            streamable_http_client(
                url, http_client=http, keep_open_on_network_error=True, max_sse_event_size=None
            ) as opened,
        ):
            yield opened

    return Client(_Transport(streams, is_http=True), cache=False)


def program_client(command: str, arguments: list[str], env: dict[str, str], folder: str) -> Client[Any]:
    program = StdioServerParameters(command=command, args=arguments, env=env, cwd=folder)
    return Client(_Transport(lambda: stdio_client(program, sys.stderr), is_http=False), cache=False)


async def send_call(client: Client[Any], tool: str, arguments: Json, meta: Any) -> Reply:
    if not client.is_connected():
        return NotSent("the connection has closed")
    request = CallToolRequest(params=CallToolRequestParams(name=tool, arguments=arguments, _meta=meta))
    exchange = _Exchange()
    failure = None
    token = _exchange.set(exchange)
    try:
        await client.session.send_request(request, Result)
    except Exception as error:
        failure = error
    finally:
        _exchange.reset(token)
    if client.transport.is_http:
        return exchange.answer_over_http() or _unanswered_over_http(exchange, failure)
    return exchange.result or _failure_over_stdio(failure)


def _unanswered_over_http(exchange: _Exchange, failure: Exception | None) -> NotSent | Lost:
    if exchange.bodies:
        return Lost(f"the response, with HTTP status {exchange.bodies[0].status}, held no whole answer")
    cause = failure.__cause__ if failure else None
    if isinstance(cause, _NOT_CONNECTED):
        return NotSent(describe(cause))
    return Lost(describe(failure) if failure else "no response came")


def _failure_over_stdio(failure: Exception | None) -> Refused | Lost:
    # An error from the server is a plain MCPError. Those that the library makes up are subclasses of it,
    # except for the parse error with which it reports a garbled line.
    if type(failure) is MCPError and failure.code != PARSE_ERROR:
        return Refused(failure.error.model_dump(exclude_none=True))
    return Lost(describe(failure) if failure else "no response came")
