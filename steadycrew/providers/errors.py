"""Telling a provider's transient failures from those that would only happen again."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass

from langchain_core import exceptions as langchain

from steadycrew.core.base import cut
from steadycrew.core.errors import ModelError, ModelUnavailableError, SteadycrewError
from steadycrew.core.secrets import describe, redact
from steadycrew.core.settings.sections import ModelSettings
from steadycrew.providers import error_details
from steadycrew.providers.catalog import provider_of
from steadycrew.providers.clients import has_credentials

_NO_CREDIT = re.compile(r"insufficient_quota|billing_|credit balance|insufficient.balance", re.IGNORECASE)
_OVERFLOW = re.compile(
    r"context_length_exceeded|maximum context length|prompt is too long|exceeds? the (available )?context",
    re.IGNORECASE,
)
# Errors with no status that come from these are a broken connection, or a failure inside a stream.
_TRANSPORTS = ("httpx", "httpcore", "aiohttp", "h11", "anyio", "urllib3", "openai", "anthropic", "ollama")
# Boto's own classes for a broken connection have these names too.
_CONNECTION_ERRORS = ("ConnectionError", "HTTPClientError")
_REMEDIES = {
    400: "Check the model's settings, and what the request holds.",
    401: "Check the API key.",
    402: "Add credit to the account.",
    403: "Check that the key may use this model.",
    404: "Check the model's name and base_url.",
    413: "Send less.",
}
_NAME_A_KEY = (
    "A model with a base_url is sent no key unless api_key_env names the variable that holds one. To use the"
    " provider's usual credentials there, give the address under `params` in place of base_url."
)


@dataclass(frozen=True)
class Failure:
    model: str
    error: Exception
    cause: str
    # Whether the same request may succeed later.
    transient: bool
    # The HTTP status, or the one that stands for an error inside a stream.
    status: int | None = None
    # The request is too long for the model's context window.
    overflow: bool = False
    retry_after: float | None = None
    # The request went to a base_url, and the crew file gives no credentials for it.
    lacked_key: bool = False

    def as_error(self, attempts: int) -> SteadycrewError:
        """The error that ends the turn, if no attempt is left."""
        if isinstance(self.error, SteadycrewError):
            return self.error
        if self.transient:
            return ModelUnavailableError(
                f"{self.model} failed {attempts} time{'s' * (attempts != 1)}. The last: {self.cause}."
                " Once it is back,"
                " `steadycrew retry` finishes the turn.",
                model=self.model,
                attempts=attempts,
            )
        remedy = _REMEDIES.get(self.status or 0, "Check the model's settings.")
        if self.lacked_key and self.status in (401, 403):
            remedy = _NAME_A_KEY
        if isinstance(self.error, NotImplementedError):
            remedy = "If this model has no tool calling, give the agent `reply_format: tags`."
        if self.overflow:
            remedy = "Even with no history the request is too long. Send less, or use a larger model."
        return ModelError(
            f"{self.model} refused the request: {self.cause}. {remedy}", model=self.model, status=self.status
        )


def lacks_key(model: ModelSettings) -> bool:
    return bool(model.base_url) and not (
        model.api_key_env or has_credentials(provider_of(model), model.params)
    )


def classify(model: str, error: Exception, *, lacked_key: bool = False) -> Failure:
    cause = describe(error).rstrip(".")
    if isinstance(error, SteadycrewError):
        return Failure(model, error, cause, transient=False)
    if reasons := error_details.reasons_left_out(error):
        cause += f" ({cut(redact('; '.join(reasons)), 2000)})"
    status, said = error_details.status_of(error), error_details.everything_said(error)
    retry_after = error_details.retry_after(error, status)
    # A limit on tokens per minute can be worded like an overflow.
    if status != 429 and (isinstance(error, langchain.ContextOverflowError) or _OVERFLOW.search(said)):
        return Failure(model, error, cause, transient=False, status=status, overflow=True)
    if _NO_CREDIT.search(said):
        return Failure(model, error, f"it has no credit left ({cause})", transient=False, status=402)
    # OpenRouter sends a 402 with a time to wait while other requests have the credit reserved.
    transient = _is_transient(error, status) or (status == 402 and retry_after is not None)
    return Failure(model, error, cause, transient, status, retry_after=retry_after, lacked_key=lacked_key)


def _is_transient(error: Exception, status: int | None) -> bool:
    if status:
        return status in (408, 409, 425, 429) or status >= 500
    if isinstance(error, langchain.ModelError):
        return error.is_retryable
    if error_details.stopped_reply(error):
        return False
    return "No generation" in str(error) or any(map(_broke_in_transit, error_details.causes(error)))


def _broke_in_transit(error: BaseException) -> bool:
    return isinstance(error, OSError | json.JSONDecodeError) or any(
        kind.__name__ in _CONNECTION_ERRORS
        or kind.__module__.partition(".")[0].removesuffix("2") in _TRANSPORTS
        for kind in type(error).__mro__
    )
