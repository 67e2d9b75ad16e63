"""Refusals that what a request said may have caused. They are known by their status, and not their words."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from langchain_core.messages import AIMessage

from steadycrew.core.base import cut, valid_text
from steadycrew.core.errors import ModelOutputError, SteadycrewError
from steadycrew.providers.errors import Failure
from steadycrew.providers.finish_reasons import is_filters_notice, refusal_reason
from steadycrew.providers.think_tags import without_thinking

# A provider's package that refuses to send a request at all gives no status.
# OpenRouter's filters answer with 403.
_BAD_REQUEST = (None, 400, 403, 413, 422, 451)


@dataclass(frozen=True)
class Refusal:
    model: str
    cause: str
    # "declined" means that the model read the request, and said no in its own words.
    kind: Literal["too_long", "declined", "unexplained"]

    def __str__(self) -> str:
        return f"{self.model} refused a request: {self.cause}"


def refusal_in(failure: Failure) -> Refusal | None:
    """None if the failure has nothing to do with the request's content, as with a wrong key or an outage."""
    if failure.overflow:
        return Refusal(failure.model, failure.cause, "too_long")
    if failure.transient or failure.status not in _BAD_REQUEST or isinstance(failure.error, SteadycrewError):
        return None
    return Refusal(failure.model, failure.cause, "unexplained")


def _explanation(reply: AIMessage) -> str:
    """What the model wrote, if anything, and the provider's reason."""
    said, reason = without_thinking(str(reply.text)).strip(), refusal_reason(reply)
    return valid_text(f"{cut(said, 500)} ({cut(reason, 500)})" if said else cut(reason, 500))


def refusal_in_reply(model: str, reply: AIMessage) -> Refusal:
    """For a reply that is marked as refused. If the model wrote nothing, a filter stopped the request."""
    has_words = reply.text or reply.additional_kwargs.get("refusal")
    # A stream may lose the words of a refusal, but they are counted.
    has_spoken = has_words or (reply.usage_metadata and reply.usage_metadata["output_tokens"] > 1)
    if has_spoken and not is_filters_notice(reply):
        return Refusal(model, _explanation(reply), "declined")
    return Refusal(model, f"its filter blocked it ({_explanation(reply)})", "unexplained")


def refused_to_answer(model: str, reply: AIMessage) -> ModelOutputError:
    return ModelOutputError(f"{model} refused to answer: {_explanation(reply)}. Rephrase the request.")
