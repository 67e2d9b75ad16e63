"""The reasoning and signatures that other servers add to OpenAI's chat format.

DeepSeek, Gemini and others refuse a tool's result unless these come back with its call, and LangChain's
client drops them. Here they are kept in the message's `additional_kwargs`, under a digest of the model and
its server. So wherever users' code takes the message, no other model is sent them.
"""

from __future__ import annotations

from functools import cache, partial
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import BaseMessage

from steadycrew import compat
from steadycrew.core.base import Json, digest

_KEPT = "steadycrew_extras"
# Each goes back under the name that the server gave it.
_REASONING_FIELDS = ("reasoning_content", "reasoning")


@cache
def keeping_extras(kind: type[BaseChatModel], *, demands_reasoning: bool) -> type[BaseChatModel]:
    """A subclass of one of LangChain's clients for OpenAI's format, which sends the extras back."""
    send_back = partial(_send_back, demands_reasoning=demands_reasoning)
    return compat.with_chat_completion_hooks(kind, on_reply=_keep, on_request=send_back)


def _maker(model: Any) -> str:
    return digest(model.model_name, str(model.root_async_client.base_url), length=8)


def _keep(model: BaseChatModel, received: Json, message: BaseMessage) -> None:
    """`received` is a whole reply or one piece of it. LangChain joins the pieces' texts and lists."""
    kept: Json = {name: received[name] for name in _REASONING_FIELDS if isinstance(received.get(name), str)}
    if details := received.get("reasoning_details"):
        # In a list of their own, since LangChain would join even the ids of two with the same index.
        kept["details"] = [details]
    if received.get("extra_content"):
        kept["extra_content"] = [received["extra_content"]]
    signed = [
        {"id": call.get("id"), "position": call.get("index"), "extra_content": call["extra_content"]}
        for call in received.get("tool_calls") or ()
        if call.get("extra_content")
    ]
    if signed:
        kept["calls"] = signed
    if kept:
        message.additional_kwargs[_KEPT] = {_maker(model): kept}
    # The client keeps the words of a refusal only when the reply isn't streamed.
    if received.get("refusal"):
        message.additional_kwargs["refusal"] = received["refusal"]


def _send_back(model: BaseChatModel, message: BaseMessage, sent: Json, *, demands_reasoning: bool) -> None:
    calls = sent.get("tool_calls", [])
    if calls and demands_reasoning:
        sent["reasoning_content"] = ""
    if _KEPT not in message.additional_kwargs:
        return
    kept = message.additional_kwargs[_KEPT].get(_maker(model), {})
    sent |= {name: kept[name] for name in _REASONING_FIELDS if name in kept}
    if "details" in kept:
        sent["reasoning_details"] = _joined([piece for pieces in kept["details"] for piece in pieces])
    if "extra_content" in kept:
        sent["extra_content"] = kept["extra_content"][-1]
    for signed in kept.get("calls", ()) if calls else ():
        # A call may have had no id, or one that had to be replaced.
        by_position = calls[min(signed["position"] or 0, len(calls) - 1)]
        call = next((call for call in calls if call["id"] == signed["id"]), by_position)
        call.setdefault("extra_content", signed["extra_content"])


def _joined(pieces: list[Json]) -> list[Json]:
    """OpenRouter streams a block of reasoning in pieces, and its signature holds only for the whole."""
    blocks: list[Json] = []
    for piece in pieces:
        last = blocks[-1] if blocks else {}
        is_same_block = (last.get("type"), last.get("index")) == (piece.get("type"), piece.get("index"))
        if not blocks or not is_same_block or "data" in piece:
            blocks.append(dict(piece))
            continue
        for name, value in piece.items():
            if value:
                last[name] = (last.get(name) or "") + value if name in ("text", "summary") else value
    return blocks
