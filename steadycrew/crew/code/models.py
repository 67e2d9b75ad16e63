"""Making provider clients from a crew's settings, and knowing their keys and prices."""

from __future__ import annotations

import contextlib
import importlib
from decimal import Decimal
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from langchain_core.language_models import BaseChatModel

from steadycrew import compat
from steadycrew.core.base import digest
from steadycrew.core.errors import CrewError, MissingKeyError, ModelError
from steadycrew.core.secrets import describe
from steadycrew.core.settings.sections import ModelSettings
from steadycrew.core.suggestions import nearest
from steadycrew.core.wire.money import nanos
from steadycrew.core.wire.plan import BOUND, SCRIPTED
from steadycrew.crew.file.environment import Environment

if TYPE_CHECKING:
    from steadycrew.crew.crew import Crew

_KEY_VARIABLES = {
    "openai": "OPENAI_API_KEY",
    "anthropic": "ANTHROPIC_API_KEY",
    "deepseek": "DEEPSEEK_API_KEY",
    "groq": "GROQ_API_KEY",
    "mistralai": "MISTRAL_API_KEY",
    "xai": "XAI_API_KEY",
}
_PRICE_PROVIDERS = {
    "google_genai": "google",
    "google_vertexai": "google",
    "mistralai": "mistral",
    "xai": "x-ai",
}
_MILLION = 1_000_000


def split_name(settings: ModelSettings) -> tuple[str, str]:
    """The provider and its name for the model. A `base_url` with no provider speaks OpenAI's format."""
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


def _import_provider(settings: ModelSettings) -> None:
    provider, _ = split_name(settings)
    if not provider:
        return
    package = compat.provider_packages()[provider]
    try:
        importlib.import_module(package)
    except ImportError:
        remedy = (
            "steadycrew[anthropic]"
            if provider == "anthropic"
            else package.partition(".")[0].replace("_", "-")
        )
        raise CrewError(
            f'The model "{settings.name}" needs a package that isn\'t installed. Install {remedy}.'
        ) from None


def warm_up(crew: Crew) -> None:
    """Do the slow parts of a first call now, while no heartbeat depends on the event loop."""
    for node in crew.plan.nodes.values():
        for model in node.model.with_fallbacks() if node.model else ():
            _import_provider(model)
            cost_of(model, 1, 1)
            with contextlib.suppress(
                MissingKeyError, ModelError
            ):  # The turn that needs the model reports these.
                crew.model(crew.plan, model, node.name)


def key_variable(settings: ModelSettings, environment: Environment) -> str | None:
    """The variable that must hold a key. A provider's own key is never sent to another `base_url` unasked."""
    if settings.api_key_env or environment.expand(settings.base_url) or "api_key" in settings.params:
        return settings.api_key_env
    return _KEY_VARIABLES.get(split_name(settings)[0])


def missing_key(settings: ModelSettings, variable: str) -> MissingKeyError:
    return MissingKeyError(
        f'The model "{settings.name}" needs a key, and {variable} is not set. Set it in the'
        " worker's environment"
        " or in the crew's .env. To try the crew with no key, add --scripted."
    )


def check_keys(crew: Crew) -> None:
    """Raise `MissingKeyError` if an agent could reach neither its model nor any fallback."""
    for node in crew.plan.nodes.values():
        chain = node.model.with_fallbacks() if node.model and node.kind == "loop" else []
        needed = [(model, key_variable(model, crew.environment)) for model in chain]
        if needed and all(variable and not crew.environment.key(variable) for _, variable in needed):
            raise missing_key(chain[0], str(needed[0][1]))


class Clients:
    """Provider clients, kept so that their connections are reused."""

    def __init__(self, environment: Environment) -> None:
        self._environment = environment
        self._made: dict[str, BaseChatModel] = {}

    def get(self, settings: ModelSettings) -> BaseChatModel:
        from langchain.chat_models import init_chat_model

        provider, name = split_name(settings)
        options: dict[str, Any] = {"max_retries": 0}
        if provider == "openai":
            options |= {"stream_usage": True, "require_finish_signal": True, "stream_chunk_timeout": None}
        if base_url := self._environment.expand(settings.base_url):
            options["base_url"] = base_url
            if provider in _KEY_VARIABLES:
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


def cost_of(
    settings: ModelSettings, input_tokens: int, output_tokens: int, cached_tokens: int = 0
) -> int | None:
    """In billionths of a dollar, or None if the price isn't known."""
    if price := settings.price:
        usd = input_tokens * price.input_per_million_usd + output_tokens * price.output_per_million_usd
        return nanos(usd / _MILLION)
    if settings.name == SCRIPTED:
        return 0
    listed = _listed_as(settings.name.removeprefix(BOUND), bool(settings.base_url))
    if listed is None:
        return None
    from genai_prices import Usage, calc_price

    cached = min(cached_tokens, input_tokens)
    usage = Usage(input_tokens=input_tokens, output_tokens=output_tokens, cache_read_tokens=cached)
    return nanos(Decimal(calc_price(usage, listed[0], provider_id=listed[1]).total_price))


@lru_cache(maxsize=256)
def _listed_as(name: str, elsewhere: bool) -> tuple[str, str | None] | None:
    from genai_prices import Usage, calc_price

    prefix, colon, model = name.partition(":")
    provider = _PRICE_PROVIDERS.get(prefix, prefix) if colon else None
    candidates = [(model or name, provider), *([(model or name, None)] if elsewhere or not colon else [])]
    for candidate in candidates:
        try:
            calc_price(Usage(input_tokens=1, output_tokens=1), candidate[0], provider_id=candidate[1])
        except LookupError:
            continue
        return candidate
    return None


def name_of(model: Any) -> str:
    """A model object's name, as provider:name where it tells them."""
    described = compat.describe_model(model)
    return f"{described.provider}:{described.name}" if described.name else type(model).__name__
