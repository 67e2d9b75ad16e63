"""Finding a model's key in the crew's environment, and keeping its provider's client."""

from __future__ import annotations

from typing import Any

from langchain_core.language_models import BaseChatModel

from steadycrew import compat
from steadycrew.core.base import digest
from steadycrew.core.errors import MissingKeyError, ModelError
from steadycrew.core.secrets import describe
from steadycrew.core.settings.sections import ModelSettings
from steadycrew.crew.file.environment import Environment
from steadycrew.providers.catalog import provider_of, split_name
from steadycrew.providers.clients import has_credentials, make_client


def key_variable(settings: ModelSettings, environment: Environment) -> str | None:
    """The environment variable that must hold the model's key, or None if it needs none.

    A model with a `base_url` gets a key only if `api_key_env` names one, so that a provider's key is never
    sent to another server by accident.
    """
    if settings.api_key_env or environment.expand(settings.base_url):
        return settings.api_key_env
    provider = provider_of(settings)
    if has_credentials(provider, settings.params):
        return None
    variable = next(filter(environment.key, provider.key_variables), None)
    if variable or provider.key_is_optional or any(map(environment.get, provider.sign_in_variables)):
        return variable
    return next(iter(provider.key_variables), None)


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
        provider, name = split_name(settings)
        variable = key_variable(settings, self._environment)
        key = self._environment.key(variable) if variable else None
        if variable and not key:
            raise missing_key(settings, variable)
        base_url = self._environment.expand(settings.base_url)
        params = self._environment.expand_parameters(settings.params)
        identity = digest(provider, name, base_url, key, params)
        if identity not in self._made:
            try:
                self._made[identity] = make_client(provider, name, base_url=base_url, key=key, params=params)
            except Exception as error:
                raise ModelError(f'The model "{settings.name}" can\'t be set up: {describe(error)}') from None
        return self._made[identity]


def name_of(model: Any) -> str:
    """A model object's name as provider:name, or its class's name if it doesn't give one."""
    described = compat.describe_model(model)
    return f"{described.provider}:{described.name}" if described.name else type(model).__name__
