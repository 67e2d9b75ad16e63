"""The providers, as a table. One that LangChain knows and that has no row here gets the defaults."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from steadycrew import compat
from steadycrew.core.base import Json
from steadycrew.core.errors import CrewError
from steadycrew.core.settings.sections import ModelSettings
from steadycrew.core.suggestions import nearest
from steadycrew.core.wire.plan import BOUND, SCRIPTED
from steadycrew.providers import client_quirks


@dataclass(frozen=True)
class Provider:
    # The extra of steadycrew that installs its package.
    extra: str | None = None
    # Its name in the `genai_prices` list, if that isn't its name in LangChain.
    price_list: str | None = None

    # The first of these that is set holds its key.
    key_variables: tuple[str, ...] = ()
    # It needs no key, or it can find other credentials by itself.
    key_is_optional: bool = False
    # Its own parameters, and variables, that choose another way of signing in than a key.
    sign_in_params: tuple[str, ...] = ()
    sign_in_variables: tuple[str, ...] = ()
    # Its client uses the machine's credentials even when it is given a key.
    ignores_keys: bool = False

    # Options for its client. The crew file's `params` override them.
    options: Json = field(default_factory=dict)
    # A last change to all the options, and one to the client once it is made.
    adapt_options: Callable[[Json], Json] | None = None
    adapt_client: Callable[[Any], None] | None = None

    # Its package drops the fields that `openai_extras` keeps.
    drops_openai_extras: bool = False
    # It refuses an earlier tool call with no `reasoning_content`, even one that another model made.
    demands_reasoning: bool = False
    # It can hold a reply to a JSON Schema that is sent as `response_format`.
    takes_response_format: bool = False
    # Its package always passes on a finish reason, so a reply with none has broken off.
    always_gives_ending: bool = False
    # Each chunk has only the tokens that are new, those of the input too.
    counts_in_increments: bool = False


# The crew's `timeout.llm_call_seconds` limits a request, so the client's own limit on a chunk is off.
_OPENAI_FORMAT: Json = {"stream_usage": True, "stream_chunk_timeout": None}
# Boto reads in a thread, which our own time limit can't stop. With no timeout it could hang for ever.
_BOTO: Json = {"timeout": 600}
_BEDROCK = Provider(
    extra="bedrock",
    price_list="aws",
    key_variables=("AWS_BEARER_TOKEN_BEDROCK",),
    key_is_optional=True,
    options=_BOTO,
    adapt_options=client_quirks.choose_aws_signature,
)

PROVIDERS = {
    "openai": Provider(
        key_variables=("OPENAI_API_KEY",),
        options=_OPENAI_FORMAT,
        drops_openai_extras=True,
        takes_response_format=True,
        always_gives_ending=True,
    ),
    "azure_openai": Provider(
        price_list="azure",
        key_variables=("AZURE_OPENAI_API_KEY",),
        key_is_optional=True,
        options=_OPENAI_FORMAT,
        adapt_options=client_quirks.base_url_as_azure_endpoint,
        drops_openai_extras=True,
        takes_response_format=True,
        always_gives_ending=True,
    ),
    "anthropic": Provider(extra="anthropic", key_variables=("ANTHROPIC_API_KEY",), always_gives_ending=True),
    "google_genai": Provider(
        extra="google",
        price_list="google",
        key_variables=("GOOGLE_API_KEY", "GEMINI_API_KEY"),
        sign_in_params=("vertexai", "project"),
        sign_in_variables=("GOOGLE_GENAI_USE_VERTEXAI",),
        adapt_options=client_quirks.no_vertex_unless_asked,
        always_gives_ending=True,
        counts_in_increments=True,
    ),
    "bedrock_converse": _BEDROCK,
    "bedrock": _BEDROCK,
    "anthropic_bedrock": Provider(extra="bedrock,anthropic"),
    "bedrock_mantle_anthropic": Provider(extra="bedrock,anthropic"),
    "bedrock_mantle_openai": Provider(extra="bedrock"),
    "ollama": Provider(
        extra="ollama",
        key_variables=("OLLAMA_API_KEY",),
        key_is_optional=True,
        adapt_options=client_quirks.key_as_ollama_header,
        always_gives_ending=True,
    ),
    "deepseek": Provider(
        extra="deepseek",
        key_variables=("DEEPSEEK_API_KEY",),
        options=_OPENAI_FORMAT,
        drops_openai_extras=True,
        demands_reasoning=True,
        always_gives_ending=True,
    ),
    "openrouter": Provider(
        extra="openrouter",
        key_variables=("OPENROUTER_API_KEY",),
        adapt_client=client_quirks.mend_openrouter,
        always_gives_ending=True,
    ),
    "google_vertexai": Provider(price_list="google", ignores_keys=True, counts_in_increments=True),
    "google_anthropic_vertex": Provider(ignores_keys=True),
    "huggingface": Provider(ignores_keys=True),
    "groq": Provider(key_variables=("GROQ_API_KEY",)),
    "mistralai": Provider(price_list="mistral", key_variables=("MISTRAL_API_KEY",)),
    "xai": Provider(price_list="x-ai", key_variables=("XAI_API_KEY",)),
}
_DEFAULTS = Provider()


def provider_named(name: str) -> Provider:
    return PROVIDERS.get(name, _DEFAULTS)


def provider_of(settings: ModelSettings) -> Provider:
    return provider_named(split_name(settings)[0])


def split_name(settings: ModelSettings) -> tuple[str, str]:
    """Return the provider, and that provider's name for the model.

    A model with a `base_url` and no provider is taken to speak OpenAI's format. The script and a model that
    was passed in as an object have the provider "".
    """
    if settings.name == SCRIPTED or settings.name.startswith(BOUND):
        return "", settings.name
    prefix, colon, rest = settings.name.partition(":")
    if colon and rest and prefix in compat.provider_packages():
        return prefix, rest
    if settings.base_url:
        return "openai", settings.name
    if not colon and (inferred := compat.infer_provider(settings.name)):
        return inferred, settings.name
    hint = nearest(prefix, compat.provider_packages()) if colon and rest else ""
    raise CrewError(
        f'"{settings.name}" names no known provider. Write provider:name, as in openai:gpt-5-mini.{hint}'
    )


def import_provider(settings: ModelSettings) -> None:
    """Raises `CrewError`, with what to install, if the model's package is missing."""
    name, _ = split_name(settings)
    if not name:
        return
    package = compat.provider_packages()[name]
    try:
        importlib.import_module(package)
    except ImportError:
        extra = provider_named(name).extra
        remedy = f"steadycrew[{extra}]" if extra else package.partition(".")[0].replace("_", "-")
        raise CrewError(
            f'The model "{settings.name}" needs a package that isn\'t installed. Install {remedy}.'
        ) from None
