"""What a model call costs, from the crew file's `price` or else from the `genai_prices` list."""

from __future__ import annotations

from decimal import Decimal
from functools import lru_cache

from steadycrew.core.settings.sections import ModelSettings
from steadycrew.core.wire.money import nanos
from steadycrew.core.wire.plan import BOUND, SCRIPTED

# The providers that the price list knows by another name than LangChain does.
_PRICE_PROVIDERS = {
    "google_genai": "google",
    "google_vertexai": "google",
    "mistralai": "mistral",
    "xai": "x-ai",
}
_MILLION = 1_000_000


def cost_of(
    settings: ModelSettings, input_tokens: int, output_tokens: int, cached_tokens: int = 0
) -> int | None:
    """The cost in billionths of a dollar, or None if the model's price isn't known."""
    if price := settings.price:
        usd = input_tokens * price.input_per_million_usd + output_tokens * price.output_per_million_usd
        return nanos(usd / _MILLION)
    if settings.name == SCRIPTED:
        return 0
    listed = _listed_as(settings.name.removeprefix(BOUND), has_base_url=bool(settings.base_url))
    if listed is None:
        return None
    from genai_prices import Usage, calc_price

    model, provider = listed
    cached = min(cached_tokens, input_tokens)
    usage = Usage(input_tokens=input_tokens, output_tokens=output_tokens, cache_read_tokens=cached)
    return nanos(Decimal(calc_price(usage, model, provider_id=provider).total_price))


@lru_cache(maxsize=256)
def _listed_as(name: str, *, has_base_url: bool) -> tuple[str, str | None] | None:
    """The model and the provider under which the price list has `name`, or None if it doesn't."""
    from genai_prices import Usage, calc_price

    prefix, colon, model = name.partition(":")
    provider = _PRICE_PROVIDERS.get(prefix, prefix) if colon else None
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
