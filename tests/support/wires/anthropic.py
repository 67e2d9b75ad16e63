"""Anthropic's Messages API."""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from tests.support.wires.common import Frame, Wire, content_of, pieces, tool_call, words
from tests.support.wires.exchange import Failure, Json, Reply, Request, fail


class Anthropic(Wire):
    name = "anthropic"
    path = "/v1/messages"
    example = "anthropic:claude-sonnet-4-5"
    keep_alive = b'event: ping\ndata: {"type": "ping"}\n\n'
    endings = {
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
        system = [{"role": "system", "content": content_of(body["system"])}] if body.get("system") else []
        turns = [part for message in body.get("messages", ()) for part in cls._split(message)]
        return system + [
            one | {"proof": one.get("thinking")} if body.get("thinking") else one for one in turns
        ]

    @staticmethod
    def _split(message: Json) -> Iterator[Json]:
        if isinstance(message["content"], str) or not message["content"]:
            yield message | {"content": content_of(message["content"])}
            return
        # In order, so that text put before a result parts it from its call, as it does for Anthropic.
        for are_results, run in itertools.groupby(message["content"], lambda b: b["type"] == "tool_result"):
            blocks = list(run)
            if are_results:
                for block in blocks:
                    content = content_of(block.get("content"))
                    yield {"role": "tool", "tool_call_id": block["tool_use_id"], "content": content}
                continue
            uses = [b for b in blocks if b["type"] == "tool_use"]
            thinking = [b for b in blocks if b["type"] in ("thinking", "redacted_thinking")]
            extras = {
                "tool_calls": [tool_call(b["id"], b["name"], json.dumps(b["input"])) for b in uses],
                "thinking": thinking,
            }
            content = content_of([b for b in blocks if b not in uses and b not in thinking])
            yield message | {"content": content} | {key: value for key, value in extras.items() if value}

    @property
    def proof(self) -> Any:
        signed = {"type": "thinking", "thinking": self.reply.reasoning, "signature": self.reply.signature}
        return [signed] if self.reply.reasoning and self.request.body.get("thinking") else None

    @staticmethod
    def faults(request: Request) -> Iterator[str]:
        if any(one.get("tool_calls") for one in request.messages) and not request.tools:
            yield "there are tool_use blocks but no tools are defined"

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

    def frames(self) -> Iterator[Frame]:
        yield Frame({"type": "message_start", "message": self._message([], None, 1)})
        blocks = list(self._blocks())
        for index, (_, opening, deltas) in enumerate(blocks):
            yield Frame({"type": "content_block_start", "index": index, "content_block": opening})
            for number, delta in enumerate(deltas, 1):
                yield Frame({"type": "content_block_delta", "index": index, "delta": delta}, is_chunk=True)
                if self.reply.usage == "cumulative":
                    done = (index + number / len(deltas)) / len(blocks)
                    yield self._progress(None, int(self.output_tokens * done))
            yield Frame({"type": "content_block_stop", "index": index})
        yield self._progress(self._stop_reason, self.output_tokens)
        yield Frame({"type": "message_stop"})

    @property
    def _stop_reason(self) -> str | None:
        return "refusal" if self.reply.refusal else self.finish

    def _blocks(self) -> Iterator[tuple[Json, Json, list[Json]]]:
        """Each block whole, as it opens in a stream, and the deltas that fill it."""
        reply = self.reply
        if reply.reasoning is not None:
            whole = {"type": "thinking", "thinking": reply.reasoning, "signature": reply.signature}
            deltas = [{"type": "thinking_delta", "thinking": word} for word in words(reply.reasoning)]
            signed = {"type": "signature_delta", "signature": reply.signature}
            yield whole, whole | {"thinking": "", "signature": ""}, [*deltas, signed]
        if reply.text:
            deltas = [{"type": "text_delta", "text": word} for word in words(reply.text)]
            yield {"type": "text", "text": reply.text}, {"type": "text", "text": ""}, deltas
        for call_id, name, args in self.calls:
            whole = opening = {"type": "tool_use", "id": call_id, "name": name, "input": {}}
            # Unstreamed, the input is an object, so broken arguments can only arrive as an empty one.
            with suppress(ValueError):
                whole = opening | {"input": json.loads(args)}
            yield whole, opening, [{"type": "input_json_delta", "partial_json": p} for p in pieces(args)]

    def _message(self, blocks: list[Json], stop_reason: str | None, output: int) -> Json:
        identity = {"id": f"msg_{self.request.at}", "type": "message", "model": self.request.model}
        ending = {"stop_reason": stop_reason, "stop_sequence": None, "usage": self._usage(output)}
        return identity | {"role": "assistant", "content": blocks} | ending

    def _progress(self, stop_reason: str | None, output: int) -> Frame:
        delta = {"stop_reason": stop_reason, "stop_sequence": None}
        return Frame({"type": "message_delta", "delta": delta, "usage": self._usage(output)})

    def _usage(self, output: int) -> Json:
        read, written = self.reply.cache_read, self.reply.cache_write
        counts = {"input_tokens": self.input_tokens - read - written, "output_tokens": output}
        if read or written:
            counts |= {"cache_read_input_tokens": read, "cache_creation_input_tokens": written}
        return dict.fromkeys(counts, 0) if self.reply.usage == "missing" else counts
