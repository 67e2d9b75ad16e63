"""Ollama's own chat API, which streams a JSON object to a line."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

from tests.support.wires.common import Frame, Wire, content_of, pair_by_position, tool_call, words
from tests.support.wires.exchange import Failure, Json, Reply, Request


class Ollama(Wire):
    name = "ollama"
    path = "/api/chat"
    example = "ollama:qwen3"
    params = {"reasoning": True}
    stream_type = "application/x-ndjson"
    keep_alive = b""
    endings = {"tool_calls": "stop"}

    @property
    def proof(self) -> Any:
        """The real server doesn't insist, but its chat templates show the model this."""
        return self.reply.reasoning

    @staticmethod
    def streams(request: Request) -> bool:
        return request.body.get("stream", True)

    @staticmethod
    def messages(body: Json) -> list[Json]:
        messages = []
        for one in body["messages"]:
            blocks = [{"type": "text", "text": one.get("content", "")}]
            blocks += [{"type": "image", "base64": image} for image in one.get("images", ())]
            messages.append(
                {"role": one["role"], "content": content_of(blocks), "proof": one.get("thinking")}
            )
            if named := [made["function"] for made in one.get("tool_calls", ())]:
                calls = [tool_call("", made["name"], json.dumps(made["arguments"])) for made in named]
                messages[-1]["tool_calls"] = calls
        return pair_by_position(messages)

    @staticmethod
    def tools(body: Json) -> list[str]:
        return [tool["function"]["name"] for tool in body.get("tools") or ()]

    @staticmethod
    def overflow(tokens: int, limit: int) -> Reply:
        """It refuses nothing. It cuts the prompt to half of its window, and counts what is left."""
        return Reply("What was the question?", input_tokens=limit // 2)

    @staticmethod
    def error(failure: Failure) -> Json:
        return {"error": failure.message}

    @staticmethod
    def encode(data: Json) -> bytes:
        return json.dumps(data).encode() + b"\n"

    def whole(self) -> Json:
        said = {"content": self.reply.text, "thinking": self.reply.reasoning, "tool_calls": self._calls()}
        return self._line(said) | self._ending()

    def frames(self) -> Iterator[Frame]:
        yield Frame(None)
        said = [
            *({"thinking": word} for word in words(self.reply.reasoning or "")),
            *({"content": word} for word in words(self.reply.text)),
            *({"tool_calls": [made]} for made in self._calls()),
        ]
        yield from (Frame(self._line(part), is_chunk=True) for part in said)
        if self.finish:
            yield Frame(self._line({}) | self._ending())

    def _calls(self) -> list[Json]:
        return [{"function": {"name": name, "arguments": json.loads(args)}} for _, name, args in self.calls]

    def _line(self, said: Json) -> Json:
        message = {"role": "assistant", "content": ""} | said
        return {
            "model": self.request.model,
            "created_at": "2026-01-01T00:00:00Z",
            "message": message,
            "done": False,
        }

    def _ending(self) -> Json:
        counts = {"prompt_eval_count": self.input_tokens, "eval_count": self.output_tokens}
        return {"done": True, "done_reason": self.finish, **counts}
