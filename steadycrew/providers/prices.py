"""What a model call costs, from the crew file's `price` or else from the `genai_prices` list."""

from __future__ import annotations

from decimal import Decimal
from functools import lru_cache

from steadycrew.core.settings.sections import ModelSettings
from steadycrew.core.wire.money import nanos
from steadycrew.core.wire.plan import BOUND, SCRIPTED, Plan
from steadycrew.providers.catalog import provider_named
from steadycrew.providers.usage import TokenCounts

_MILLION = 1_000_000


def cost_of(settings: ModelSettings, input_tokens: int, output_tokens: int) -> int | None:
    """The cost at the standard rates, with nothing cached."""
    return cost_of_counts(settings, TokenCounts(input_tokens, output_tokens))


def unpriced_models(plan: Plan) -> list[tuple[str, str]]:
    """Each agent's name, with that of a model of it whose price isn't known."""
    return [
        (name, model.name)
        for name, node in plan.nodes.items()
        # A custom agent inherits the crew's model, but may never call it.
        if node.model is not None and node.role != "custom"
        for model in node.model.with_fallbacks()
        if cost_of(model, 1, 1) is None
    ]


def cost_of_counts(settings: ModelSettings, tokens: TokenCounts) -> int | None:
    """The cost in billionths of a dollar, or None if the model's price isn't known."""
    if price := settings.price:
        usd = tokens.input * price.input_per_million_usd + tokens.output * price.output_per_million_usd
        return nanos(usd / _MILLION)
    if settings.name == SCRIPTED:
        return 0
    listed = _listed_as(settings.name.removeprefix(BOUND), has_base_url=bool(settings.base_url))
    if listed is None:
        return None
    from genai_prices import Usage, calc_price

    model, provider = listed
    # The price list refuses parts that add up to more than their whole.
    read = min(tokens.cache_read, tokens.input)
    written = min(tokens.cache_write, tokens.input - read)
    audio = min(tokens.input_audio, tokens.input - written)
    usage = Usage(
        input_tokens=tokens.input,
        output_tokens=tokens.output,
        cache_read_tokens=read,
        cache_write_tokens=written,
        cache_write_1h_tokens=min(tokens.cache_write_1h, written),
        input_audio_tokens=audio,
        output_audio_tokens=min(tokens.output_audio, tokens.output),
        # The counts don't say how much of the audio was cached, so it is taken to be as little as they allow.
        cache_audio_read_tokens=max(0, audio + read + written - tokens.input),
    )
    tier = {"service_tier": tokens.service_tier} if tokens.service_tier else None
    return nanos(Decimal(calc_price(usage, model, provider_id=provider, price_context=tier).total_price))


@lru_cache(maxsize=256)
def _listed_as(name: str, *, has_base_url: bool) -> tuple[str, str | None] | None:
    """The model and the provider under which the price list has `name`, or None if it doesn't."""
    from genai_prices import Usage, calc_price

    prefix, colon, model = name.partition(":")
    provider = (provider_named(prefix).price_list or prefix) if colon else None
    model = model or name
    providers = [provider]
    if provider is not None and has_base_url:
        # With a base_url the prefix may name only the API's format, so any provider's listing will do.
        providers.append(None)
    for candidate in providers:
        try:
            calc_price(Usage(input_tokens=1, output_tokens=1), model, provider_id=candidate)
        except LookupError:
            continue
        return model, candidate
    return None
