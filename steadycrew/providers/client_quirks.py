"""The steps that some packages need while their client is made. The rows in `catalog` name them."""

from __future__ import annotations

from collections.abc import AsyncIterator
from typing import Any
from urllib.parse import urlsplit

from steadycrew.core.base import Json

# Stands for the key where none is to be sent, since most clients refuse to start without one.
NO_KEY = "unused"


def base_url_as_azure_endpoint(options: Json) -> Json:
    """Azure's client takes a resource's own address as `azure_endpoint`, and a longer one as `base_url`."""
    if not (url := options.get("base_url")):
        return options
    if "/openai" in urlsplit(url).path:
        return {"azure_endpoint": None, **options}
    return {**options, "azure_endpoint": url, "base_url": None}


def no_vertex_unless_asked(options: Json) -> Json:
    """A variable can switch Gemini's client to Vertex AI, where it sends the machine's Google credentials."""
    is_asked = options.get("project") or options.get("credentials")
    return {"vertexai": False, **options} if options.get("base_url") and not is_asked else options


def choose_aws_signature(options: Json) -> Json:
    """Unless it is told how to sign, boto uses any key or credentials that it finds on the machine."""
    key = options.get("api_key")
    if key not in ("", NO_KEY):
        return options
    from botocore import UNSIGNED, config  # type: ignore[import-untyped]

    signing = config.Config(signature_version=UNSIGNED if key == NO_KEY else "v4")
    return {"config": signing, **options, "api_key": ""}


def key_as_ollama_header(options: Json) -> Json:
    """Ollama's client has no option for a key. Without this header, it sends the one in OLLAMA_API_KEY."""
    adapted = {"client_kwargs": {}, **options}
    if key := adapted.pop("api_key", None):
        for name in adapted.keys() & {"client_kwargs", "sync_client_kwargs", "async_client_kwargs"}:
            given = adapted[name] or {}
            # The headers of the last two replace those of the first.
            if name == "client_kwargs" or "headers" in given:
                headers = {"authorization": f"Bearer {key}", **given.get("headers", {})}
                adapted[name] = {**given, "headers": headers}
    return adapted


def mend_openrouter(model: Any) -> None:
    # Given `max_retries=0`, the SDK uses its default, which retries a server error for an hour.
    if not model.max_retries:
        model.client.sdk_configuration.retry_config = None
    send = model.client.chat.send_async

    async def send_and_check(**options: Any) -> Any:
        response = await send(**options)
        return _raising_errors(response) if options.get("stream") else response

    model.client.chat.send_async = send_and_check


async def _raising_errors(stream: Any) -> AsyncIterator[Any]:
    """OpenRouter's package ignores the error in a chunk that has a choice, and so loses its reason."""
    async with stream:
        async for chunk in stream:
            if chunk.error:
                raise ValueError(chunk.error.model_dump(exclude_none=True))
            yield chunk
