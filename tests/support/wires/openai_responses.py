"""OpenAI's Responses API, with nothing stored on the server."""

from __future__ import annotations

import json
import time
from collections.abc import Iterator
from typing import Any

from tests.support.wires.common import Frame, Wire, content_of, pieces, tool_call, words
from tests.support.wires.exchange import Failure, Json, Reply, Request, fail, text_of
from tests.support.wires.openai_chat import OpenAI


class Responses(Wire):
    name = "responses"
    path = "/v1/responses"
    prefix = "/v1"
    example = "openai:gpt-5-mini"
    params = {"use_responses_api": True, "store": False, "include": ["reasoning.encrypted_content"]}
    endings = {"length": "max_output_tokens"}
    error = staticmethod(OpenAI.error)

    @property
    def proof(self) -> Any:
        return self.reply.reasoning and self.reply.signature

    @staticmethod
    def messages(body: Json) -> list[Json]:
        messages: list[Json] = []
        for item in body["input"]:
            kind = item.get("type", "message")
            if kind == "function_call_output":
                content = _content(item["output"])
                messages.append({"role": "tool", "tool_call_id": item["call_id"], "content": content})
            elif item.get("role", "assistant") != "assistant":
                role = "system" if item["role"] == "developer" else item["role"]
                messages.append({"role": role, "content": _content(item["content"])})
            else:
                # The items of one reply follow each other.
                if not messages or messages[-1]["role"] != "assistant":
                    messages.append({"role": "assistant", "content": ""})
                if kind == "reasoning":
                    messages[-1]["proof"] = item.get("encrypted_content")
                elif kind == "function_call":
                    made = tool_call(item["call_id"], item["name"], item["arguments"])
                    messages[-1].setdefault("tool_calls", []).append(made)
                else:
                    messages[-1]["content"] += text_of(_content(item["content"]))
        return messages

    @staticmethod
    def tools(body: Json) -> list[str]:
        return [tool["name"] for tool in body.get("tools") or ()]

    @staticmethod
    def faults(request: Request) -> Iterator[str]:
        for item in request.body["input"]:
            if "index" in item:
                yield "an input item has the unknown parameter 'index'"
            if item.get("type") == "reasoning" and "summary" not in item:
                yield "a reasoning item has no summary"

    @staticmethod
    def overflow(tokens: int, limit: int) -> Reply:
        return fail(400, "context_length_exceeded", "Your input exceeds the context window of this model.")

    def error_in_stream(self, failure: Failure) -> bytes:
        code = failure.code or ("server_error" if failure.status >= 500 else "invalid_prompt")
        failed = self._response([], "failed") | {"error": {"code": code, "message": failure.message}}
        return self.encode({"type": "response.failed", "response": failed})

    @staticmethod
    def encode(data: Json) -> bytes:
        return f"event: {data['type']}\ndata: {json.dumps(data | {'sequence_number': 0})}\n\n".encode()

    def whole(self) -> Json:
        is_complete = self.finish in ("stop", "tool_calls")
        details = {"cached_tokens": self.reply.cache_read}
        usage = {
            "input_tokens": self.input_tokens,
            "input_tokens_details": details,
            "output_tokens": self.output_tokens,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": self.input_tokens + self.output_tokens,
        }
        items = [whole for whole, _, _ in self._items()]
        ending = {"usage": usage, "incomplete_details": None if is_complete else {"reason": self.finish}}
        return self._response(items, "completed" if is_complete else "incomplete") | ending

    def frames(self) -> Iterator[Frame]:
        yield Frame({"type": "response.created", "response": self._response([], "in_progress")})
        for index, (whole, opening, events) in enumerate(self._items()):
            yield Frame({"type": "response.output_item.added", "output_index": index, "item": opening})
            place = {"output_index": index, "item_id": whole["id"], "content_index": 0, "summary_index": 0}
            yield from (Frame(place | event, is_chunk="delta" in event) for event in events)
            yield Frame({"type": "response.output_item.done", "output_index": index, "item": whole})
        if self.finish:
            response = self.whole()
            yield Frame({"type": f"response.{response['status']}", "response": response})

    def _items(self) -> Iterator[tuple[Json, Json, list[Json]]]:
        """Each item of the output whole, as it opens in a stream, and the events that fill it."""
        reply = self.reply
        if reply.reasoning:
            opening = {"type": "reasoning", "id": f"rs_{self.request.at}", "summary": []}
            part = {"type": "summary_text", "text": reply.reasoning}
            events = [
                {"type": "response.reasoning_summary_part.added", "part": part | {"text": ""}},
                *_deltas("reasoning_summary_text", words(reply.reasoning)),
            ]
            yield opening | {"summary": [part], "encrypted_content": reply.signature}, opening, events
        if reply.text:
            opening = {"type": "message", "id": f"msg_{self.request.at}", "role": "assistant", "content": []}
            if reply.refusal:
                part = {"type": "refusal", "refusal": reply.text}
                events = [part | {"type": "response.refusal.done"}]
            else:
                part = {"type": "output_text", "text": reply.text, "annotations": []}
                done = {"type": "response.output_text.done", "text": reply.text}
                events = [*_deltas("output_text", words(reply.text)), done]
            yield opening | {"content": [part], "status": "completed"}, opening, events
        for call_id, name, args in self.calls:
            whole = {"type": "function_call", "id": f"fc_{call_id}", "call_id": call_id, "name": name}
            events = _deltas("function_call_arguments", pieces(args))
            yield whole | {"arguments": args}, whole | {"arguments": ""}, events

    def _response(self, output: list[Json], status: str) -> Json:
        return {
            "id": f"resp_{self.request.at}",
            "object": "response",
            "created_at": int(time.time()),
            "model": self.request.model,
            "status": status,
            "output": output,
            "service_tier": self.reply.service_tier,
            "parallel_tool_calls": True,
            "tool_choice": "auto",
            "tools": [],
        }


def _deltas(kind: str, texts: list[str]) -> list[Json]:
    return [{"type": f"response.{kind}.delta", "delta": text} for text in texts]


def _content(content: str | list[Json]) -> str | list[Json]:
    if isinstance(content, str):
        return content
    return content_of([part | {"type": "text"} if "text" in part else part for part in content])
