"""Amazon Bedrock's Converse API, whose streams are in AWS's binary event format."""

from __future__ import annotations

import itertools
import json
import struct
import zlib
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from tests.support.wires.common import Frame, Wire, content_of, pieces, tool_call, words
from tests.support.wires.exchange import Failure, Json, Reply, Request, fail


class Bedrock(Wire):
    name = "bedrock"
    path = "/model/(?P<model>.+)/converse(-stream)?"
    example = "bedrock_converse:us.anthropic.claude-sonnet-4-5-20250929-v1:0"
    params = {"region_name": "us-east-1"}
    stream_type = "application/vnd.amazon.eventstream"
    keep_alive = b""
    endings = {
        "stop": "end_turn",
        "tool_calls": "tool_use",
        "length": "max_tokens",
        "content_filter": "content_filtered",
    }
    _EXCEPTIONS = {
        400: "ValidationException",
        403: "AccessDeniedException",
        404: "ResourceNotFoundException",
        408: "ModelTimeoutException",
        429: "ThrottlingException",
        503: "ServiceUnavailableException",
    }

    @property
    def proof(self) -> Any:
        return self.reply.reasoning and {"text": self.reply.reasoning, "signature": self.reply.signature}

    @staticmethod
    def streams(request: Request) -> bool:
        return request.path.endswith("-stream")

    @staticmethod
    def messages(body: Json) -> list[Json]:
        messages = [{"role": "system", "content": _content(body["system"])}] if body.get("system") else []
        for turn in body["messages"]:
            results, uses = _all(turn["content"], "toolResult"), _all(turn["content"], "toolUse")
            for one in results:
                content = _content(one["content"])
                messages.append({"role": "tool", "tool_call_id": one["toolUseId"], "content": content})
            if (content := _content(turn["content"])) or not results:
                messages.append({"role": turn["role"], "content": content})
            if uses:
                calls = [tool_call(one["toolUseId"], one["name"], json.dumps(one["input"])) for one in uses]
                # Reasoning must be the first block.
                proof = turn["content"][0].get("reasoningContent", {}).get("reasoningText")
                messages[-1] |= {"tool_calls": calls, "proof": proof}
        return messages

    @staticmethod
    def tools(body: Json) -> list[str]:
        return [one["name"] for one in _all(body.get("toolConfig", {}).get("tools", []), "toolSpec")]

    @staticmethod
    def faults(request: Request) -> Iterator[str]:
        turns = request.body["messages"]
        if any(first["role"] == second["role"] for first, second in itertools.pairwise(turns)):
            yield "the roles don't alternate"
        if any(not text.strip() for turn in turns for text in _all(turn["content"], "text")):
            yield "a text block is blank"
        if any(one.get("tool_calls") for one in request.messages) and not request.tools:
            yield "there are toolUse blocks but no toolConfig"

    @staticmethod
    def overflow(tokens: int, limit: int) -> Reply:
        return fail(400, message="Input is too long for requested model.")

    @staticmethod
    def error(failure: Failure) -> Json:
        return {"message": failure.message}

    @classmethod
    def error_headers(cls, failure: Failure) -> dict[str, str]:
        kind = failure.code or cls._EXCEPTIONS.get(failure.status, "InternalServerException")
        return Wire.error_headers(failure) | {"x-amzn-ErrorType": kind}

    def error_in_stream(self, failure: Failure) -> bytes:
        kind = self.error_headers(failure)["x-amzn-ErrorType"]
        return _binary_event("exception", kind[0].lower() + kind[1:], self.error(failure))

    @staticmethod
    def encode(data: Json) -> bytes:
        ((kind, payload),) = data.items()
        return _binary_event("event", kind, payload)

    def whole(self) -> Json:
        message = {"role": "assistant", "content": [whole for whole, _, _ in self._blocks()]}
        return {"output": {"message": message}, "stopReason": self._stop_reason, **self._metadata()}

    def frames(self) -> Iterator[Frame]:
        yield Frame({"messageStart": {"role": "assistant"}})
        for index, (_, start, deltas) in enumerate(self._blocks()):
            place = {"contentBlockIndex": index}
            if start:
                yield Frame({"contentBlockStart": place | {"start": start}})
            yield from (Frame({"contentBlockDelta": place | {"delta": one}}, is_chunk=True) for one in deltas)
            yield Frame({"contentBlockStop": place})
        if self.finish:
            yield Frame({"messageStop": {"stopReason": self._stop_reason}})
        yield Frame({"metadata": self._metadata()})

    @property
    def _stop_reason(self) -> str | None:
        return "guardrail_intervened" if self.reply.blocked or self.reply.refusal else self.finish

    def _blocks(self) -> Iterator[tuple[Json, Json | None, list[Json]]]:
        """Each block whole, how it starts in a stream if it has a start, and the deltas that fill it."""
        reply = self.reply
        if reply.reasoning:
            deltas = [*({"text": word} for word in words(reply.reasoning)), {"signature": reply.signature}]
            whole = {"reasoningContent": {"reasoningText": self.proof}}
            yield whole, None, [{"reasoningContent": delta} for delta in deltas]
        if reply.text:
            yield {"text": reply.text}, None, [{"text": word} for word in words(reply.text)]
        for call_id, name, args in self.calls:
            use, given = {"toolUseId": call_id, "name": name}, {}
            with suppress(ValueError):
                given = json.loads(args)
            deltas = [{"toolUse": {"input": piece}} for piece in pieces(args)]
            yield {"toolUse": use | {"input": given}}, {"toolUse": use}, deltas

    def _metadata(self) -> Json:
        read, written = self.reply.cache_read, self.reply.cache_write
        usage = {
            "inputTokens": self.input_tokens - read - written,
            "outputTokens": self.output_tokens,
            "totalTokens": self.input_tokens + self.output_tokens,
            "cacheReadInputTokens": read,
            "cacheWriteInputTokens": written,
        }
        return {"usage": usage, "metrics": {"latencyMs": 1}}


def _all(blocks: list[Json], kind: str) -> list[Any]:
    return [block[kind] for block in blocks if kind in block]


def _content(blocks: list[Json]) -> str | list[Json]:
    kinds = ("text", "image", "document")
    return content_of([block | {"type": kind} for block in blocks for kind in kinds if kind in block])


def _binary_event(message_type: str, kind: str, payload: Json) -> bytes:
    """Two lengths and their checksum, then the headers, the payload, and a checksum of it all."""
    named = {
        ":message-type": message_type,
        f":{message_type}-type": kind,
        ":content-type": "application/json",
    }
    is_string = b"\x07"
    headers = b"".join(
        bytes([len(name)]) + name.encode() + is_string + struct.pack(">H", len(value)) + value.encode()
        for name, value in named.items()
    )
    body = json.dumps(payload).encode()
    lengths = struct.pack(">II", 16 + len(headers) + len(body), len(headers))
    event = lengths + struct.pack(">I", zlib.crc32(lengths)) + headers + body
    return event + struct.pack(">I", zlib.crc32(event))
