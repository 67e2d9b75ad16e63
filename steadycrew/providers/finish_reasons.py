"""How providers say that a reply is complete, was truncated by a token limit or was refused.

Only a known good ending is a success, so a new way of failing needs no new word here.
"""

from __future__ import annotations

import re
from typing import Literal

from langchain_core.exceptions import IncompleteStreamError
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage

from steadycrew import compat
from steadycrew.providers.catalog import PROVIDERS

Ending = Literal["complete", "truncated", "refused", "failed", "unknown", "missing"]

# Where in a reply's metadata the provider's own word may be. Some packages add LangChain's word for it.
_REASON_KEYS = ("finish_reason", "stop_reason", "stopReason", "done_reason")
_LANGCHAINS_KEY = "normalized_finish_reason"

# From the best ending to the worst. The words are in lower case, and have only their letters.
_WORDS: dict[Ending, str] = {
    # Some servers put one of these in each chunk before the last.
    "missing": "none null unspecified finishreasonunspecified",
    "complete": (
        "stop stopped stopsequence stopword stoptoken end endturn endofturn endoftext endofsequence"
        " eos eostoken eot eom eog complete completed done finish finished normal success"
        " toolcall toolcalls tooluse functioncall requiresaction"
    ),
    "truncated": (
        "length maxlength modellength limit tokenlimit maxtokens maxnewtokens maxoutputtokens"
        " contextwindow contextexceeded contextlength modelcontextwindowexceeded"
    ),
    "refused": (
        "refusal contentfilter contentfiltered guardrailintervened sensitive errortoxic"
        " safety recitation blocklist prohibitedcontent spii"
    ),
    "failed": "abort aborted error networkerror failed cancelled timeout insufficientsystemresource",
}


def _patterns() -> dict[Ending, re.Pattern[str]]:
    """LangChain joins the reasons of all the chunks, as in "lengthstop". The worst of them counts."""
    patterns, words = {}, []
    for ending, more in _WORDS.items():
        words += more.split()
        patterns[ending] = re.compile(f"(?:{'|'.join(words)})*")
    return patterns


_PATTERNS = _patterns()
_PROMISES_CALLS = re.compile("(tool_calls|tool_use)+")


def _reason(message: AIMessage) -> str:
    return str(next(filter(None, map(message.response_metadata.get, _REASON_KEYS)), ""))


def _meaning(reason: str) -> Ending:
    letters = re.sub("[^a-z]", "", reason.lower())
    if reason and not letters:
        return "unknown"
    return next((ending for ending, words in _PATTERNS.items() if words.fullmatch(letters)), "unknown")


def _ending(message: AIMessage) -> Ending:
    langchains = _meaning(str(message.response_metadata.get(_LANGCHAINS_KEY)))
    return _meaning(_reason(message)) if langchains in ("missing", "unknown") else langchains


def _block_reason(message: AIMessage) -> str:
    """Why Gemini blocked the prompt. It says so in a reply that has no text and no finish reason."""
    reason = (message.response_metadata.get("prompt_feedback") or {}).get("block_reason")
    return str(getattr(reason, "value", reason) or "")


def was_truncated(message: AIMessage) -> bool:
    return _ending(message) == "truncated"


def was_refused(message: AIMessage) -> bool:
    said_so = message.additional_kwargs.get("refusal") or _block_reason(message)
    return bool(said_so) or _ending(message) == "refused"


def is_filters_notice(message: AIMessage) -> bool:
    """Whether the text isn't the model's. Bedrock's guardrails put a fixed message in place of a reply."""
    return _reason(message) == "guardrail_intervened"


def refusal_reason(message: AIMessage) -> str:
    """What the provider said of a refusal, or else its word for the ending."""
    metadata = message.response_metadata
    explanations = (
        message.additional_kwargs.get("refusal"),
        *(block.get("refusal") for block in message.content if isinstance(block, dict)),
        (metadata.get("stop_details") or {}).get("explanation"),
        metadata.get("finish_message"),
        _block_reason(message),
        (metadata.get("incomplete_details") or {}).get("reason"),
    )
    return str(next(filter(None, explanations), _reason(message)))


def check_finished(model: BaseChatModel, message: AIMessage) -> None:
    """Raise if the reply broke off, or says that it failed. Another try may go better."""
    ending = _ending(message)
    if ending == "failed":
        raise IncompleteStreamError(f'the reply ended with "{_reason(message)}" before it was complete')
    # Old releases of Ollama say only that they are done.
    has_ended = ending != "missing" or was_refused(message) or message.response_metadata.get("done")
    if not has_ended and model.require_finish_signal is not False and _always_gives_ending(model):
        raise IncompleteStreamError("the reply ended with no finish reason")


def check_ending_is_known(model: BaseChatModel, message: AIMessage) -> None:
    """For the crew's models. Code that made its own model may know what to do with any other ending."""
    if model.require_finish_signal is False:
        return
    if _PROMISES_CALLS.fullmatch(_reason(message)) and not (message.tool_calls or message.invalid_tool_calls):
        raise IncompleteStreamError(f'the reply ended with "{_reason(message)}", but has no tool call')
    if _ending(message) == "unknown":
        raise IncompleteStreamError(
            f'the reply ended with "{_reason(message)}", which isn\'t known to mean that it is complete (if'
            " it does, put `require_finish_signal: false` in the model's `params`)"
        )


def _always_gives_ending(model: BaseChatModel) -> bool:
    packages = compat.provider_packages()
    reliable = {packages[name] for name, provider in PROVIDERS.items() if provider.always_gives_ending}
    return any(kind.__module__.partition(".")[0] in reliable for kind in type(model).__mro__)
