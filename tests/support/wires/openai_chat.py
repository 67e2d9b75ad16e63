"""OpenAI's chat completions, and the servers that speak it with differences of their own."""

from __future__ import annotations

import time
from collections.abc import Iterator
from typing import Any

from tests.support.wires.common import Frame, Wire, content_of, pieces, tool_call, words
from tests.support.wires.exchange import Failure, Json, Reply, Request, fail


class OpenAI(Wire):
    name = "openai"
    path = "/v1/chat/completions"
    prefix = "/v1"
    example = "openai:gpt-5-mini"

    @classmethod
    def messages(cls, body: Json) -> list[Json]:
        return [
            message
            | {"role": "system" if message["role"] == "developer" else message["role"]}
            | {"content": content_of(message.get("content"))}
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

    def whole(self) -> Json:
        message: Json = {"role": "assistant", "content": None, self._text_field: self.reply.text or None}
        message |= self._reasoning()
        if self.calls:
            message["tool_calls"] = self._calls()
        choice = {"index": 0, "message": message, "finish_reason": self.finish}
        usage = {} if self.reply.usage == "missing" else self._usage(self.output_tokens)
        return self._envelope("chat.completion", [choice]) | usage

    def frames(self) -> Iterator[Frame]:
        if self.reply.deltas:
            yield from (Frame(self._chunk(delta, 0, finish)) for delta, finish in self.reply.deltas)
            yield Frame("[DONE]")
            return
        deltas = list(self._deltas())
        yield Frame(self._chunk({"role": "assistant", "content": ""}, 0))
        for number, delta in enumerate(deltas, 1):
            yield Frame(self._chunk(delta, self.output_tokens * number // len(deltas)), is_chunk=True)
        if self.finish:
            yield Frame(self._chunk({}, self.output_tokens, self.finish))
        asked = (self.request.body.get("stream_options") or {}).get("include_usage")
        if asked and self.reply.usage != "missing":
            yield Frame(self._envelope("chat.completion.chunk", []) | self._usage(self.output_tokens))
        yield Frame("[DONE]")

    @property
    def _text_field(self) -> str:
        return "refusal" if self.reply.refusal else "content"

    def _calls(self) -> list[Json]:
        return [tool_call(*made) for made in self.calls]

    def _reasoning(self) -> Json:
        return {"reasoning_content": self.reply.reasoning} if self.reply.reasoning else {}

    def _reasoning_deltas(self) -> Iterator[Json]:
        return ({"reasoning_content": word} for word in words(self.reply.reasoning or ""))

    def _deltas(self) -> Iterator[Json]:
        yield from self._reasoning_deltas()
        yield from ({self._text_field: word} for word in words(self.reply.text))
        for index, (call_id, name, args) in enumerate(self.calls):
            yield {"tool_calls": [{"index": index} | tool_call(call_id, name, "")]}
            for piece in pieces(args):
                yield {"tool_calls": [{"index": index, "function": {"arguments": piece}}]}

    def _chunk(self, delta: Json, so_far: int, finish: str | None = None) -> Json:
        usage = self._usage(so_far) if self.reply.usage == "cumulative" else {}
        choice = {"index": 0, "delta": delta, "finish_reason": finish}
        return self._envelope("chat.completion.chunk", [choice]) | usage

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        identity = {"id": f"chatcmpl-{self.request.at}", "created": int(time.time())}
        if self.reply.service_tier:
            identity["service_tier"] = self.reply.service_tier
        return identity | {"object": kind, "model": self.request.model, "choices": choices}

    def _usage(self, output: int) -> Json:
        counts = {"prompt_tokens": self.input_tokens, "completion_tokens": output}
        if self.reply.cache_read or self.reply.cache_write:
            cached = {"cached_tokens": self.reply.cache_read, "cache_write_tokens": self.reply.cache_write}
            counts["prompt_tokens_details"] = cached
        return {"usage": counts | {"total_tokens": self.input_tokens + output}}


class Azure(OpenAI):
    name = "azure"
    path = "/azure/openai/deployments/(?P<model>[^/]+)/chat/completions"
    prefix = "/azure"
    example = "azure_openai:gpt-5-mini"
    params = {"api_version": "2024-10-21"}

    @staticmethod
    def faults(request: Request) -> Iterator[str]:
        if "api-version=" not in request.path:
            yield "there is no api-version"

    @staticmethod
    def error_headers(failure: Failure) -> dict[str, str]:
        return {} if failure.retry_after is None else {"retry-after-ms": f"{failure.retry_after * 1000:.0f}"}

    def frames(self) -> Iterator[Frame]:
        """The first chunk has no choice, only the content filter's verdict on the prompt."""
        verdict = {"prompt_index": 0, "content_filter_results": {"hate": {"filtered": False}}}
        yield Frame(self._envelope("", []) | {"id": "", "model": "", "prompt_filter_results": [verdict]})
        yield from super().frames()


class DeepSeek(OpenAI):
    name = "deepseek"
    path = "/deepseek/chat/completions"
    prefix = "/deepseek"
    example = "deepseek:deepseek-reasoner"

    @property
    def proof(self) -> Any:
        return self.reply.reasoning

    @classmethod
    def messages(cls, body: Json) -> list[Json]:
        return [one | {"proof": one.get("reasoning_content") or None} for one in super().messages(body)]

    @staticmethod
    def faults(request: Request) -> Iterator[str]:
        if any(one.get("tool_calls") and "reasoning_content" not in one for one in request.messages):
            yield "a tool call has no reasoning_content"

    def _usage(self, output: int) -> Json:
        hits = self.reply.cache_read
        counts = {"prompt_cache_hit_tokens": hits, "prompt_cache_miss_tokens": self.input_tokens - hits}
        return {"usage": super()._usage(output)["usage"] | counts}


class GeminiAsOpenAI(OpenAI):
    """Its calls come whole and with no index, and the first of a reply has the signature."""

    name = "gemini-as-openai"
    path = "/v1beta/openai/chat/completions"
    prefix = "/v1beta/openai"
    example = "openai:gemini-2.5-flash"

    @property
    def proof(self) -> Any:
        return self.reply.reasoning and {"google": {"thought_signature": self.reply.signature}}

    @classmethod
    def messages(cls, body: Json) -> list[Json]:
        return [
            one | {"proof": one.get("tool_calls", [{}])[0].get("extra_content")}
            for one in super().messages(body)
        ]

    def _reasoning(self) -> Json:
        return {}

    def _calls(self) -> list[Json]:
        made = super()._calls()
        return [made[0] | {"extra_content": self.proof}, *made[1:]] if made and self.proof else made

    def _deltas(self) -> Iterator[Json]:
        yield from ({"content": word} for word in words(self.reply.text))
        yield from ({"tool_calls": [made]} for made in self._calls())


class OpenRouter(OpenAI):
    name = "openrouter"
    path = "/api/v1/chat/completions"
    prefix = "/api/v1"
    example = "openrouter:anthropic/claude-sonnet-4.5"
    keep_alive = b": OPENROUTER PROCESSING\n\n"
    _BLOCK = {"type": "reasoning.text", "format": "anthropic-claude-v1", "index": 0}

    @property
    def proof(self) -> Any:
        signed = {"text": self.reply.reasoning, "signature": self.reply.signature}
        return self.reply.reasoning and [self._BLOCK | signed]

    @classmethod
    def messages(cls, body: Json) -> list[Json]:
        return [one | {"proof": one.get("reasoning_details")} for one in super().messages(body)]

    @staticmethod
    def error(failure: Failure) -> Json:
        """The reason is in the metadata, and so is the end of a rate limit."""
        metadata = {"raw": failure.message, "provider_name": "Anthropic"}
        if failure.retry_after is not None and failure.status == 429:
            metadata["headers"] = {"X-RateLimit-Reset": f"{(time.time() + failure.retry_after) * 1000:.0f}"}
        return {"error": {"code": failure.status, "message": "Provider returned error", "metadata": metadata}}

    @staticmethod
    def error_headers(failure: Failure) -> dict[str, str]:
        return {} if failure.status == 429 else Wire.error_headers(failure)

    def error_in_stream(self, failure: Failure) -> bytes:
        error = {"code": failure.status, "message": failure.message}
        return self.encode(self._chunk({"content": ""}, 0, "error") | {"error": error})

    def whole(self) -> Json:
        return super().whole() | {"system_fingerprint": None}

    def _reasoning(self) -> Json:
        return {"reasoning": self.reply.reasoning, "reasoning_details": self.proof} if self.proof else {}

    def _reasoning_deltas(self) -> Iterator[Json]:
        for word in words(self.reply.reasoning or ""):
            yield {"reasoning": word, "reasoning_details": [self._BLOCK | {"text": word}]}
        if self.reply.reasoning:
            yield {"reasoning_details": [self._BLOCK | {"signature": self.reply.signature}]}
