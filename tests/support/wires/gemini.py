"""The Gemini API's generateContent."""

from __future__ import annotations

import itertools
import json
from collections.abc import Callable, Iterator
from typing import Any

from tests.support.wires.common import Frame, Wire, content_of, pair_by_position, tool_call, words
from tests.support.wires.exchange import Failure, Json, Reply, Request, fail


class Gemini(Wire):
    name = "gemini"
    # With the longer path, it is Vertex AI.
    path = "/v1beta(/publishers/google)?/models/(?P<model>[^/:]+):(streamG|g)enerateContent"
    example = "google_genai:gemini-2.5-flash"
    keep_alive = b"\n"
    endings = {"stop": "STOP", "tool_calls": "STOP", "length": "MAX_TOKENS", "content_filter": "SAFETY"}
    _STATUSES = {
        400: "INVALID_ARGUMENT",
        403: "PERMISSION_DENIED",
        404: "NOT_FOUND",
        429: "RESOURCE_EXHAUSTED",
        503: "UNAVAILABLE",
    }

    @property
    def proof(self) -> Any:
        return self.reply.reasoning and self.reply.signature

    @staticmethod
    def streams(request: Request) -> bool:
        return ":stream" in request.path

    @staticmethod
    def messages(body: Json) -> list[Json]:
        system = body.get("systemInstruction")
        messages = [{"role": "system", "content": _content(system["parts"])}] if system else []
        for turn in body["contents"]:
            parts = turn.get("parts", [])
            results = [part["functionResponse"]["response"] for part in parts if "functionResponse" in part]
            messages += [{"role": "tool", "content": str(one.get("output", one))} for one in results]
            made = [part for part in parts if "functionCall" in part]
            content = _content(parts)
            if content or not results:
                messages.append(
                    {"role": "assistant" if turn["role"] == "model" else "user", "content": content}
                )
            if made:
                named = [part["functionCall"] for part in made]
                calls = [tool_call("", one["name"], json.dumps(one.get("args", {}))) for one in named]
                signature = made[0].get("thoughtSignature")
                # Google documents this word for a call that another model made.
                is_waived = signature == "skip_thought_signature_validator"
                messages[-1] |= {"tool_calls": calls, "proof": None if is_waived else signature}
        return pair_by_position(messages)

    @staticmethod
    def tools(body: Json) -> list[str]:
        return [one["name"] for tool in body.get("tools", ()) for one in tool.get("functionDeclarations", ())]

    @staticmethod
    def faults(request: Request) -> Iterator[str]:
        for asked, answered in itertools.pairwise(turn.get("parts", []) for turn in request.body["contents"]):
            names = [part["functionCall"]["name"] for part in asked if "functionCall" in part]
            if names != [part["functionResponse"]["name"] for part in answered if "functionResponse" in part]:
                yield "a turn's function responses don't match the calls of the turn before"

    @staticmethod
    def overflow(tokens: int, limit: int) -> Reply:
        message = f"The input token count ({tokens}) exceeds the maximum number of tokens allowed ({limit})."
        return fail(400, message=message)

    @classmethod
    def error(cls, failure: Failure) -> Json:
        details = []
        if failure.code:
            details.append({"@type": "type.googleapis.com/google.rpc.ErrorInfo", "reason": failure.code})
        if failure.retry_after is not None:
            delay = f"{failure.retry_after}s"
            details.append({"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": delay})
        status = cls._STATUSES.get(failure.status, "INTERNAL")
        error = {"code": failure.status, "message": failure.message, "status": status, "details": details}
        return {"error": error}

    @staticmethod
    def error_headers(failure: Failure) -> dict[str, str]:
        return {}

    def whole(self) -> Json:
        if self.reply.blocked:
            return {"promptFeedback": {"blockReason": "PROHIBITED_CONTENT"}, **self._usage(0, is_last=True)}
        return self._response(list(self._parts(lambda text: [text] if text else [])), 1, is_last=True)

    def frames(self) -> Iterator[Frame]:
        yield Frame(None)
        if self.reply.blocked:
            yield Frame(self.whole())
            return
        parts = list(self._parts(words))
        for number, part in enumerate(parts, 1):
            yield Frame(self._response([part], number / len(parts)), is_chunk=True)
        yield Frame(self._response([{"text": ""}], 1, is_last=True))

    def _parts(self, split: Callable[[str], list[str]]) -> Iterator[Json]:
        yield from ({"text": text, "thought": True} for text in split(self.reply.reasoning or ""))
        yield from ({"text": text} for text in split(self.reply.text))
        for index, (_, name, args) in enumerate(self.calls):
            signed = {"thoughtSignature": self.proof} if self.proof and index == 0 else {}
            yield {"functionCall": {"name": name, "args": json.loads(args)}, **signed}

    def _response(self, parts: list[Json], share: float, *, is_last: bool = False) -> Json:
        candidate = {"content": {"role": "model", "parts": parts}, "index": 0}
        if is_last and self.finish:
            candidate["finishReason"] = "SAFETY" if self.reply.refusal else self.finish
        return {"candidates": [candidate], **self._usage(int(self.output_tokens * share), is_last=is_last)}

    def _usage(self, output: int, *, is_last: bool) -> Json:
        """Each chunk has the totals so far. Only the last has the whole input's, and the cache's."""
        tokens_in = self.input_tokens if is_last else self.input_tokens // 2
        counts = {
            "promptTokenCount": tokens_in,
            "candidatesTokenCount": output,
            "totalTokenCount": tokens_in + output,
            "cachedContentTokenCount": self.reply.cache_read if is_last else 0,
        }
        return {"usageMetadata": counts, "modelVersion": self.request.model}


def _content(parts: list[Json]) -> str | list[Json]:
    said = [
        one for one in parts if not (one.get("thought") or one.keys() & {"functionCall", "functionResponse"})
    ]
    return content_of([part | {"type": "text" if "text" in part else "media"} for part in said])
