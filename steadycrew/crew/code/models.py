"""Making a provider's client from a model's settings, and finding its key."""

from __future__ import annotations

import importlib
from typing import Any

from langchain_core.language_models import BaseChatModel

from steadycrew import compat
from steadycrew.core.base import digest
from steadycrew.core.errors import CrewError, MissingKeyError, ModelError
from steadycrew.core.secrets import describe
from steadycrew.core.settings.sections import ModelSettings
from steadycrew.core.suggestions import nearest
from steadycrew.core.wire.plan import BOUND, SCRIPTED
from steadycrew.crew.file.environment import Environment

_KEY_VARIABLES = {
    "openai": "OPENAI_API_KEY",
    "anthropic": "ANTHROPIC_API_KEY",
    "deepseek": "DEEPSEEK_API_KEY",
    "groq": "GROQ_API_KEY",
    "mistralai": "MISTRAL_API_KEY",
    "xai": "XAI_API_KEY",
}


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
    provider, _ = split_name(settings)
    if not provider:
        return
    package = compat.provider_packages()[provider]
    try:
        importlib.import_module(package)
    except ImportError:
        distribution = package.partition(".")[0].replace("_", "-")
        remedy = "steadycrew[anthropic]" if provider == "anthropic" else distribution
        raise CrewError(
            f'The model "{settings.name}" needs a package that isn\'t installed. Install {remedy}.'
        ) from None


def key_variable(settings: ModelSettings, environment: Environment) -> str | None:
    """The environment variable that must hold the model's key, or None if it needs none.

    A model with a `base_url` gets a key only if `api_key_env` names one, so that a provider's key is never
    sent to another server by accident.
    """
    if settings.api_key_env or environment.expand(settings.base_url) or "api_key" in settings.params:
        return settings.api_key_env
    return _KEY_VARIABLES.get(split_name(settings)[0])


def missing_key(settings: ModelSettings, variable: str) -> MissingKeyError:
    return MissingKeyError(
        f'The model "{settings.name}" needs a key, and {variable} is not set. Set it in the'
        " worker's environment or in the crew's .env. To try the crew with no key, add --scripted."
    )


class ProviderClients:
    """Provider clients, kept so that their connections are reused."""

    def __init__(self, environment: Environment) -> None:
        self._environment = environment
        self._made: dict[str, BaseChatModel] = {}

    def get(self, settings: ModelSettings) -> BaseChatModel:
        from langchain.chat_models import init_chat_model

        provider, name = split_name(settings)
        # Temporal does all the retrying, so that each attempt is counted and can be seen.
        options: dict[str, Any] = {"max_retries": 0}
        if provider == "openai":
            options |= {"stream_usage": True, "require_finish_signal": True, "stream_chunk_timeout": None}
        if base_url := self._environment.expand(settings.base_url):
            options["base_url"] = base_url
            if provider in _KEY_VARIABLES:
                # Given no key, the client would read the provider's own and send it to this other server.
                options["api_key"] = "unused"
        if variable := key_variable(settings, self._environment):
            options["api_key"] = self._environment.key(variable)
            if not options["api_key"]:
                raise missing_key(settings, variable)
        options |= self._environment.expand_parameters(settings.params)
        identity = digest(provider, name, options)
        if identity not in self._made:
            try:
                self._made[identity] = init_chat_model(name, model_provider=provider, **options)
            except Exception as error:
                raise ModelError(f'The model "{settings.name}" can\'t be set up: {describe(error)}') from None
        return self._made[identity]


def name_of(model: Any) -> str:
    """A model object's name as provider:name, or its class's name if it doesn't give one."""
    described = compat.describe_model(model)
    return f"{described.provider}:{described.name}" if described.name else type(model).__name__
