"""OpenAI's chat completions. A crew is a model, and each request is a turn in a session of its own."""

from __future__ import annotations

import json
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from datetime import UTC, datetime
from typing import Annotated

from fastapi import APIRouter, Header, Request, Response
from fastapi.responses import JSONResponse
from starlette.requests import ClientDisconnect

from steadycrew.core.base import Json
from steadycrew.core.links import path_of
from steadycrew.core.wire.data import Usage
from steadycrew.server.access.acting import Acting, AsCaller
from steadycrew.server.access.following import Reply, Text, follow
from steadycrew.server.errors import Refusal, not_found, refusal_for
from steadycrew.server.protocols.openai_requests import ChatRequest, side_task_answer
from steadycrew.server.protocols.openai_turns import TurnFinder
from steadycrew.server.site import base_url
from steadycrew.server.streams import event_stream

router = APIRouter(tags=["protocols"], prefix="/openai/v1")

# A wait that ends within this time is waited out, and not answered with a link.
_SHORT_WAIT_SECONDS = 30
_STARTS_AGAIN = "\n\n[That reply was withdrawn. It starts again here.]\n\n"


@router.get("/models")
async def models(acting: AsCaller) -> Json:
    """The crews."""
    crews = (await acting.client.crews()).items
    listed = [{"id": one.name, "object": "model", "created": 0, "owned_by": "steadycrew"} for one in crews]
    return {"object": "list", "data": listed}


@router.get("/models/{crew}")
async def model(crew: str, acting: AsCaller) -> Json:
    """One crew, as it is listed."""
    found: list[Json] = [one for one in (await models(acting))["data"] if one["id"] == crew]
    if not found:
        raise not_found()
    return found[0]


@router.post("/chat/completions")
async def chat_completions(
    chat: ChatRequest,
    request: Request,
    acting: AsCaller,
    idempotency_key: Annotated[str | None, Header()] = None,
) -> Response:
    """Run a turn. If it has to wait, the reply says so and links to the console, and the turn goes on."""
    if (answer := side_task_answer(chat)) is not None:
        completion = _Completion(chat, acting, None)
        texts = _only(answer)
    else:
        is_retry = request.headers.get("x-stainless-retry-count", "0") != "0"
        turn_id, answered = await TurnFinder(acting, chat, is_retry=is_retry).start_or_find(idempotency_key)
        completion = _Completion(chat, acting, turn_id)
        texts = _texts(acting, turn_id, answered, base_url(request), streams=bool(chat.stream))
    if chat.stream:
        return event_stream(completion.chunks(texts))
    async with aclosing(texts):
        async for text in texts:
            if await request.is_disconnected():
                raise ClientDisconnect
            answer = text
    return JSONResponse(await completion.whole(answer or ""))


async def _only(text: str) -> AsyncGenerator[str]:
    yield text


async def _texts(
    acting: Acting, turn_id: str, answered: str | None, base: str, *, streams: bool
) -> AsyncGenerator[str]:
    """The whole reply so far, again and again. It leaves out what came before the question `answered`."""
    async with aclosing(follow(acting, turn_id)) as replies:
        async for reply in replies:
            keys = list(reply.parts)
            parts = [reply.parts[key] for key in keys[keys.index(answered) if answered in keys else 0 :]]
            texts = [part.text for part in parts if isinstance(part, Text) and part.text]
            if not reply.news and (pause := _pause(reply, base)):
                yield "\n\n".join([*texts, pause])
                return
            yield "\n\n".join(texts if streams else texts[-1:])
    if reply.error:
        # By itself a client would send the request twice more, and get the same failure.
        headers = {"x-should-retry": "false"}
        raise Refusal(502 if reply.error.retryable else 422, reply.error.type, reply.error.message, headers)


def _pause(reply: Reply, base: str) -> str | None:
    """What to tell the user of a turn that waits. It has to end with its link."""
    if reply.approvals:
        first = min(reply.approvals, key=lambda approval: approval.kind != "question")
        link = base + path_of("inbox", first.id)
        if first.kind != "question":
            return f"This needs approval before it can go on: {link}"
        choices = "".join(f"\n- {choice}" for choice in first.payload["choices"])
        return f"{first.payload['question']}{choices}\n\nAnswer in your next message, or here: {link}"
    for wait in reply.waits:
        if (wait.expires_at - datetime.now(UTC)).total_seconds() > _SHORT_WAIT_SECONDS:
            note = wait.note.rstrip(".") or "This is waiting"
            return f"{note}. It goes on by itself: {base}{path_of('turns', reply.turn_id)}"
    return None


class _Completion:
    def __init__(self, chat: ChatRequest, acting: Acting, turn_id: str | None) -> None:
        self._head = {
            "id": f"chatcmpl-{turn_id or 'side-task'}",
            "created": int(time.time()),
            "model": chat.model,
        }
        self._wants_usage = bool((chat.stream_options or {}).get("include_usage"))
        self._acting, self._turn_id = acting, turn_id

    async def whole(self, text: str) -> Json:
        choice = {"index": 0, "message": {"role": "assistant", "content": text}, "finish_reason": "stop"}
        return {**self._head, "object": "chat.completion", "choices": [choice], "usage": await self._usage()}

    async def chunks(self, texts: AsyncGenerator[str]) -> AsyncGenerator[str | None]:
        """The format can't take text back. A retry that says the same again is passed over in silence."""
        yield self._chunk({"role": "assistant", "content": ""})
        sent = text = ""
        try:
            async with aclosing(texts):
                async for text in texts:
                    if sent.startswith(text):
                        yield None
                        continue
                    yield self._chunk({"content": _delta(sent, text)})
                    sent = text
            if sent != text:
                yield self._chunk({"content": _delta(sent, text)})
            yield self._chunk({}, "stop")
            if self._wants_usage:
                yield self._event(choices=[], usage=await self._usage())
        except Exception as error:
            yield json.dumps(refusal_for(error).body)
        yield "[DONE]"

    def _chunk(self, delta: Json, finish_reason: str | None = None) -> str:
        return self._event(choices=[{"index": 0, "delta": delta, "finish_reason": finish_reason}])

    def _event(self, **fields: object) -> str:
        return json.dumps({**self._head, "object": "chat.completion.chunk", **fields})

    async def _usage(self) -> Json:
        usage = (await self._acting.turn(self._turn_id).state()).usage if self._turn_id else Usage()
        return {
            "prompt_tokens": usage.input_tokens,
            "completion_tokens": usage.output_tokens,
            "total_tokens": usage.total_tokens,
        }


def _delta(sent: str, text: str) -> str:
    return text.removeprefix(sent) if text.startswith(sent) else _STARTS_AGAIN + text
