"""The request parameters that providers name or support differently."""

from __future__ import annotations

from steadycrew.core.settings.sections import ModelSettings
from steadycrew.crew.code.models import split_name

_OUTPUT_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
_TAKE_RESPONSE_FORMAT = ("openai", "azure_openai")


def output_limit(model: ModelSettings) -> int | None:
    """The most tokens that the model's settings allow in a reply."""
    limits = (str(model.params.get(name)) for name in _OUTPUT_LIMITS)
    return next((int(limit) for limit in limits if limit.isdecimal()), None)


def takes_response_format(model: ModelSettings) -> bool:
    """Whether the provider can hold a reply to a JSON Schema that is sent as `response_format`."""
    return split_name(model)[0] in _TAKE_RESPONSE_FORMAT
