"""Making a provider's LangChain client.

A client that is given no credentials finds some in the environment, and sends them to whatever address it
has. So a client with a `base_url` is given a value for every credential that its class declares. This needs
no list of providers, or of their variables.
"""

from __future__ import annotations

import os
import re
from typing import Any, get_args

from langchain_core.language_models import BaseChatModel
from pydantic import SecretStr

from steadycrew import compat
from steadycrew.core.base import Json
from steadycrew.providers.batched_reading import read_in_batches
from steadycrew.providers.catalog import Provider, provider_named
from steadycrew.providers.client_quirks import NO_KEY
from steadycrew.providers.openai_extras import keeping_extras

# The names of the options that hold a key, and of those that hold any other credential.
_KEY = re.compile(r"(\w+_)?api_?key|credential")
_OTHER_CREDENTIAL = re.compile(
    r"credentials(_profile_name)?|aws_access_key_id|password|((\w+_)?(auth|ad|access)_)?token"
)
# Two SDKs send the headers in these variables, one on each line, and have no option to stop that.
_HEADER_VARIABLES = ("OPENAI_CUSTOM_HEADERS", "ANTHROPIC_CUSTOM_HEADERS")
# What packages call the server's address, in the order in which we prefer them.
_ADDRESS_OPTIONS = ("base_url", "endpoint_url", "api_base", "endpoint", "url")
# A client that is given by one of these may have other uses, so it is left as it is.
_OWN_CLIENT_OPTIONS = ("http_async_client", "root_async_client")


def has_credentials(provider: Provider, params: Json) -> bool:
    """Whether a model's `params` hold a key, or choose another way of signing in."""
    return any(
        _KEY.fullmatch(name) or (value and _signs_in(provider, name)) for name, value in params.items()
    )


def _signs_in(provider: Provider, option: str) -> bool:
    return bool(_OTHER_CREDENTIAL.fullmatch(option)) or option in provider.sign_in_params


def make_client(
    provider_name: str, model: str, *, base_url: str | None, key: str | None, params: Json
) -> BaseChatModel:
    provider, kind = provider_named(provider_name), compat.chat_model_class(provider_name)
    # Each option under the name that its class prefers, which is the alias if it has one.
    declared = {field.alias or name: field.annotation for name, field in kind.model_fields.items()}
    aliases = {name: field.alias for name, field in kind.model_fields.items() if field.alias}
    keys = {name: value for name, value in params.items() if _KEY.fullmatch(name)}
    key = next(filter(None, keys.values()), key)

    # Temporal does all the retrying, so that each attempt is counted and can be seen.
    options: Json = {"max_retries": 0, **provider.options}
    if base_url:
        accepted = declared.keys() | kind.model_fields.keys()
        signs_in = any(
            value and name in accepted and _signs_in(provider, name) for name, value in params.items()
        )
        if provider.ignores_keys and not signs_in:
            raise ValueError(
                "its client would send this machine's credentials to the base_url. If that is what you want,"
                " give the address under `params` instead"
            )
        options[next((name for name in _ADDRESS_OPTIONS if name in accepted), "base_url")] = base_url
        options |= {name: None for name, annotation in declared.items() if _is_optional_secret(annotation)}
        # An empty key is not sent, and still stops the client from looking for one.
        key = key or ("" if signs_in else NO_KEY)
    if key is not None:
        options |= dict.fromkeys([*filter(_KEY.fullmatch, declared)] or ["api_key"], key)
    for name, value in params.items():
        if value or name not in keys:
            options.pop(aliases.get(name, name), None)
            options[name] = value

    if provider.adapt_options:
        options = provider.adapt_options(options)
    if provider.drops_openai_extras:
        kind = keeping_extras(kind, demands_reasoning=provider.demands_reasoning)
    client = compat.make_chat_model(provider_name, kind, model, options)
    if provider.adapt_client:
        provider.adapt_client(client)
    if base_url:
        _drop_ambient_headers(client, params)
    if not params.keys() & _OWN_CLIENT_OPTIONS and (http := compat.async_http_client(client)):
        http.event_hooks["response"].append(read_in_batches)
    return client


def _drop_ambient_headers(client: BaseChatModel, params: Json) -> None:
    lines = (line for variable in _HEADER_VARIABLES for line in os.environ.get(variable, "").split("\n"))
    ambient = {line.partition(":")[0].strip() for line in lines} - set(params.get("default_headers") or ())
    for sdk, headers in compat.sdk_clients(client):
        for name in ambient & headers.keys():
            del headers[name]
        if hasattr(sdk, "organization"):  # OpenAI's reads these two from OPENAI_ORG_ID and OPENAI_PROJECT_ID.
            sdk.organization = params.get("organization") or params.get("openai_organization")
            sdk.project = None


def _is_optional_secret(annotation: Any) -> bool:
    return {SecretStr, type(None)} <= set(get_args(annotation))
