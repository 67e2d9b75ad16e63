"""The request parameters that providers name or support differently."""

from __future__ import annotations

from steadycrew.core.settings.sections import ModelSettings
from steadycrew.providers.catalog import provider_of

_OUTPUT_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "num_predict")


def output_limit(model: ModelSettings) -> int | None:
    """The most tokens that the model's settings allow in a reply."""
    limits = (str(model.params.get(name)) for name in _OUTPUT_LIMITS)
    return next((int(limit) for limit in limits if limit.isdecimal()), None)


def takes_response_format(model: ModelSettings) -> bool:
    """Whether the provider can hold a reply to a JSON Schema that is sent as `response_format`."""
    return provider_of(model).takes_response_format
