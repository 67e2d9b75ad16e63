"""AgentPool's models: an `identifier` or a `type`, with the model's settings beside it."""

from __future__ import annotations

import copy
import re
from typing import Any, Literal

from steadycrew import compat
from steadycrew.core.base import Json
from steadycrew.core.settings.sections import Period, Setting, Timeouts
from steadycrew.crew.file.agentpool.translation import Translation, items
from steadycrew.crew.file.problems import Place

# LangChain's names for the providers that Pydantic AI calls something else.
_PROVIDERS = {
    "google-gla": "google_genai",
    "google-vertex": "google_vertexai",
    "openai-chat": "openai",
    "openai-responses": "openai",
    "gemini": "google_genai",
    "mistral": "mistralai",
    "grok": "xai",
    "azure": "azure_openai",
}
# The values of `type` that are also a provider's name.
_PROVIDER_TYPES = ("openai", "anthropic", "gemini")
_OTHER_TYPES = {
    "input": ("a person in place of a model", "Use a custom agent that calls interrupt()."),
    "test": ("AgentPool's test model", "Write a script.yaml, and run with --scripted."),
    "import": ("importing a Pydantic AI model", "Pass a LangChain model to load_crew(model=...)."),
}
# The settings that a provider has no use for, and that its client would pass on to be refused.
_OPENAI_ONLY = ("seed", "presence_penalty", "frequency_penalty", "logit_bias")
_UNUSED_BY = {"anthropic": _OPENAI_ONLY, "google_genai": ("logit_bias",), "ollama": _OPENAI_ONLY[1:]}
_VARIABLE_WITH_DEFAULT = re.compile(r"\$\{\w+:-([^}]*)\}")
_RENAMED = {"stop_sequences": "stop", "extra_headers": "default_headers"}


class _Parameters(Setting):
    """Those that go to the provider's client. Their values are that client's to check."""

    max_tokens: Any = None
    temperature: Any = None
    top_p: Any = None
    seed: Any = None
    presence_penalty: Any = None
    frequency_penalty: Any = None
    logit_bias: Any = None
    stop_sequences: Any = None
    extra_headers: Any = None
    extra_body: Any = None
    reasoning_effort: Any = None
    service_tier: Any = None
    timeout: Period | None = None


class _Model(_Parameters):
    type: str = "string"
    # The model is named by `identifier`, or else by `provider` and `model`.
    identifier: str | None = None
    provider: str | None = None
    model: str | None = None
    api_type: Literal["responses", "chat"] | None = None
    base_url: str | None = None
    api_key_env: str | None = None
    price: Any = None
    parallel_tool_calls: bool = True
    cache_instructions: bool | str = False
    cache_tool_definitions: bool | str = False
    cache_messages: bool | str = False


def translate(file: Translation) -> None:
    variants = file.take(file.data, "model_variants") or {}
    if not isinstance(variants, dict):
        file.problems.add(("model_variants",), "this must be a mapping of models by name.")
        variants = {}
    for owner, owners_place in [(file.data, ()), *((agent.data, agent.place) for agent in file.agents)]:
        written, place = owner.get("model"), (*owners_place, "model")
        if isinstance(written, str) and written in variants:
            written, place = copy.deepcopy(variants[written]), ("model_variants", written)
        if written is not None:
            has_tools = bool(owner.get("tools") or owner.get("mcp_servers"))
            owner["model"] = _translated(file, written, place, has_tools)


def _translated(file: Translation, written: Any, place: Place, has_tools: bool) -> Any:
    """Our form of the model, or None if it is refused. One that is in our form already is left as it is."""
    # Only the prefixes with a hyphen are sure to be AgentPool's: "mistral:7b" is a model of Ollama's.
    if isinstance(written, str) and (prefix := written.partition(":")[0]) in _PROVIDERS and "-" in prefix:
        written = {"identifier": written}
    if (written.get("identifier") if isinstance(written, dict) else written) == "test:test-model":
        file.lacks(place, *_OTHER_TYPES["test"])
        return None
    if (
        not isinstance(written, dict)
        or "name" in written
        or not written.keys() & {"identifier", "type", "model"}
    ):
        return written
    kind = str(written.get("type", "string"))
    if kind == "fallback":
        return _with_fallbacks(file, written, place, has_tools)
    if kind not in ("string", *_PROVIDER_TYPES):
        other = (f'models of type "{kind}"', "Name a model as provider:name.")
        file.lacks((*place, "type"), *_OTHER_TYPES.get(kind, other))
        return None
    model = file.read(_Model, written, place)
    return _settings(file, model, place, has_tools) if model else None


def _with_fallbacks(file: Translation, written: Json, place: Place, has_tools: bool) -> Any:
    listed = items(written.get("models"), (*place, "models"))
    if not listed or written.keys() - {"type", "models"}:
        file.problems.add(place, "a fallback model has one other key, `models`, which lists them in order.")
        return None
    first, *others = [_translated(file, model, origin, has_tools) for origin, model in listed]
    first = {"name": first} if isinstance(first, str) else first
    if not isinstance(first, dict):
        return first
    return first | {"fallbacks": [*first.get("fallbacks", ()), *filter(None, others)]}


def _settings(file: Translation, model: _Model, place: Place, has_tools: bool) -> Json | None:
    if not (name := model.identifier or model.model):
        file.problems.add(place, 'the key "identifier" is missing.')
        return None
    prefix = model.type if model.type in _PROVIDER_TYPES else model.provider
    named = _provider_in(name, prefix)
    # Beside an identifier that names its provider, `provider` is only a label.
    if named and model.type not in _PROVIDER_TYPES and (model.identifier or not prefix):
        prefix = named
    # A variable whose default has the provider is taken to hold the whole name.
    is_whole = name.startswith("${") and named == prefix
    provider = _PROVIDERS.get(prefix or "", prefix)
    params = _parameters(file, model, provider, place, has_tools)
    if prefix == "openai-responses" or model.api_type == "responses":
        params["use_responses_api"] = True
    return {
        "name": f"{provider}:{name.removeprefix(f'{prefix}:')}" if provider and not is_whole else name,
        "params": params,
        **model.model_dump(include={"base_url", "api_key_env", "price"}, exclude_none=True),
    }


def _provider_in(name: str, given: str | None) -> str | None:
    """The provider that `name` begins with. Other colons belong to the model, as in "qwen3:8b"."""
    prefix, colon, _ = _VARIABLE_WITH_DEFAULT.sub(r"\1", name).partition(":")
    if not colon or (given, prefix) == ("ollama", "mistral"):
        return None
    return prefix if prefix in _PROVIDERS or prefix in compat.provider_packages() else None


def _parameters(
    file: Translation, model: _Model, provider: str | None, place: Place, has_tools: bool
) -> Json:
    given = model.model_dump(include=set(_Parameters.model_fields), exclude_none=True)
    for key in _UNUSED_BY.get(provider or "", ()):
        if given.pop(key, None) is not None:
            file.problems.warn((*place, key), f"this is left out, since {provider} has no such setting.")
    renamed = _RENAMED | ({"max_tokens": "num_predict"} if provider == "ollama" else {})
    params = {renamed.get(key, key): value for key, value in given.items()}
    # Our own limit on a model's reply would otherwise end the call first.
    has_own_limit = ("timeout", "llm_call_seconds") in file.problems.lines
    if model.timeout and model.timeout > (Timeouts().llm_call_seconds or 0) and not has_own_limit:
        limits = file.section("timeout")
        limits["llm_call_seconds"] = max(model.timeout, limits.get("llm_call_seconds", 0))
    # OpenAI refuses this setting in a request that has no tools.
    if not model.parallel_tool_calls and has_tools:
        if provider in ("openai", "azure_openai"):
            params["model_kwargs"] = {"parallel_tool_calls": False}
        else:
            feature = "turning off parallel tool calls, other than for OpenAI"
            file.lacks((*place, "parallel_tool_calls"), feature, "Remove it.")
    caching = (model.cache_instructions, model.cache_tool_definitions, model.cache_messages)
    if provider == "anthropic" and any(caching):
        # One mark at the end of a request caches all three, since the cache holds all that comes before it.
        lifetime = {"ttl": "1h"} if "1h" in caching else {}
        params["model_kwargs"] = {"cache_control": {"type": "ephemeral", **lifetime}}
    return params
