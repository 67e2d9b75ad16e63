"""A reply's token counts, and whether they show that the server cut the prompt."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage

from steadycrew.providers.catalog import provider_named
from steadycrew.providers.think_tags import without_thinking

# No real context window is smaller. A lower count comes from a server that doesn't really count.
_SMALLEST_WINDOW = 256
# No tokenizer gets much more than one of these into a token: three characters of a script that has no
# spaces, or ten of any other word.
_UNSPACED = "\u3040-\u9fff"
_PIECE = re.compile(rf"[{_UNSPACED}]{{1,3}}|[^\s{_UNSPACED}]{{1,10}}")
# Tokenizers have single tokens for long rules and borders.
_RULE = re.compile(r"[\W_]{4,}")


@dataclass(frozen=True)
class TokenCounts:
    input: int = 0
    output: int = 0
    # The parts of `input` that were read from the provider's cache, and that were written to it.
    cache_read: int = 0
    cache_write: int = 0
    # The part of `cache_write` that is kept for an hour, which costs more.
    cache_write_1h: int = 0
    service_tier: str | None = None
    # The parts of `input` and `output` that are sound, which costs more than text.
    input_audio: int = 0
    output_audio: int = 0


def reported_counts(chunks: Sequence[AIMessage]) -> TokenCounts:
    """The counts of a whole reply, from those of its chunks that have any."""
    counts = [_counts_of(chunk) for chunk in chunks]
    if not counts:
        return TokenCounts()
    provider = provider_named(chunks[-1].response_metadata.get("model_provider", ""))
    # Most providers send increments. Those that repeat the input's count send running totals.
    are_totals = sum(bool(one.input) for one in counts) > 1 and not provider.counts_in_increments
    whole = max if are_totals else sum
    return TokenCounts(
        input=whole(one.input for one in counts),
        output=whole(one.output for one in counts),
        cache_read=whole(one.cache_read for one in counts),
        cache_write=whole(one.cache_write for one in counts),
        cache_write_1h=whole(one.cache_write_1h for one in counts),
        service_tier=next(filter(None, (one.service_tier for one in counts)), None),
        input_audio=whole(one.input_audio for one in counts),
        output_audio=whole(one.output_audio for one in counts),
    )


def _counts_of(chunk: AIMessage) -> TokenCounts:
    assert chunk.usage_metadata
    details: dict[str, Any] = dict(chunk.usage_metadata.get("input_token_details", {}))

    def total(ending: str) -> int:
        """OpenAI's package puts the service tier before the name, as in "priority_cache_read"."""
        return sum(count or 0 for name, count in details.items() if name.endswith(ending))

    tier = next((name for name in ("priority", "flex") if name in details), None)
    for_an_hour = total("ephemeral_1h_input_tokens")
    return TokenCounts(
        input=chunk.usage_metadata["input_tokens"],
        output=chunk.usage_metadata["output_tokens"],
        cache_read=total("cache_read"),
        cache_write=max(total("cache_creation"), total("ephemeral_5m_input_tokens") + for_an_hour),
        cache_write_1h=for_an_hour,
        service_tier=tier or chunk.response_metadata.get("service_tier"),
        input_audio=total("audio"),
        output_audio=chunk.usage_metadata.get("output_token_details", {}).get("audio") or 0,
    )


def prompt_was_cut(messages: Sequence[BaseMessage], reported: TokenCounts) -> bool:
    """Whether the server counted far fewer tokens than any tokenizer could make of the prompt's text.

    Tools, attachments and reasoning are left out, since a server may fairly drop or shrink those.
    """
    # Some servers leave the cached tokens out of their count of the input.
    counted = reported.input + reported.cache_read
    if reported.input < _SMALLEST_WINDOW:
        return False
    text = " ".join(without_thinking(one.text) if one.type == "ai" else one.text for one in messages)
    far_more = counted * 3 // 2
    # The first test is quick, and settles most prompts.
    return len(text) // 3 > far_more and len(_PIECE.findall(_RULE.sub(" ", text))) > far_more
