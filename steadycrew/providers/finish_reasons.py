"""How providers say that a reply is complete, was truncated by a token limit or was refused."""

from __future__ import annotations

from langchain_core.exceptions import IncompleteStreamError
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage

# Where in a reply's metadata the reason may be.
_REASON_KEYS = ("normalized_finish_reason", "finish_reason", "stop_reason")
_OTHER_SIGNS_OF_AN_END = ("finish_state", "status")

_TRUNCATED = ("length", "max_tokens", "max_output_tokens", "model_context_window_exceeded", "context_window")
_REFUSED = ("refusal", "content_filter", "safety")
# With these packages, a reply with no reason at all means that its stream broke off.
_ALWAYS_GIVE_A_REASON = ("langchain_openai", "langchain_anthropic")


def _finished_by(message: AIMessage, reasons: tuple[str, ...]) -> bool:
    return any(str(message.response_metadata.get(key)).lower() in reasons for key in _REASON_KEYS)


def was_truncated(message: AIMessage) -> bool:
    return _finished_by(message, _TRUNCATED)


def was_refused(message: AIMessage) -> bool:
    return _finished_by(message, _REFUSED) or bool(message.additional_kwargs.get("refusal"))


def check_finished(model: BaseChatModel, message: AIMessage) -> None:
    has_ended = any(message.response_metadata.get(key) for key in (*_REASON_KEYS, *_OTHER_SIGNS_OF_AN_END))
    if not has_ended and any(
        kind.__module__.startswith(_ALWAYS_GIVE_A_REASON) for kind in type(model).__mro__
    ):
        raise IncompleteStreamError("the reply ended with no finish reason")
