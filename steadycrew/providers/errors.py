"""Telling a provider's transient failures from those that would only happen again."""

from __future__ import annotations

import json
import math
import re
import time
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from typing import Any

from langchain_core import exceptions as langchain

from steadycrew.core.errors import ModelError, ModelUnavailableError, SteadycrewError
from steadycrew.core.secrets import describe

_NO_CREDIT = re.compile(r"insufficient_quota|billing_|credit balance|insufficient.balance", re.IGNORECASE)
_OVERFLOW = re.compile(
    r"context_length_exceeded|maximum context length|prompt is too long|exceeds? the (available )?context",
    re.IGNORECASE,
)
_REFUSED_IN_STREAM = re.compile(
    r"invalid_request_error|authentication_error|permission_error|invalid_api_key"
)
_NETWORK_PACKAGES = ("httpx", "httpcore", "aiohttp", "h11", "anyio")
_SDK_PACKAGES = ("openai", "anthropic")
_REMEDIES = {
    401: "Check the API key.",
    402: "Add credit to the account.",
    403: "Check that the key may use this model.",
    404: "Check the model's name and base_url.",
}


@dataclass(frozen=True)
class Failure:
    model: str
    error: Exception
    cause: str
    # Whether the same request may succeed later.
    transient: bool
    status: int | None = None
    # The request is too long for the model's context window.
    overflow: bool = False
    retry_after: float | None = None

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
        if isinstance(self.error, NotImplementedError):
            remedy = "If this model has no tool calling, give the agent `reply_format: tags`."
        if self.overflow:
            remedy = "Even with no history the request is too long. Send less, or use a larger model."
        return ModelError(
            f"{self.model} refused the request: {self.cause}. {remedy}", model=self.model, status=self.status
        )


def classify(model: str, error: Exception) -> Failure:
    cause = describe(error).rstrip(".")
    if isinstance(error, SteadycrewError):
        return Failure(model, error, cause, transient=False)
    status = _attribute(error, "status_code")
    status = status if isinstance(status, int) and status >= 400 else None
    said = f"{error} {_attribute(error, 'code')} {_attribute(error, 'body')}"
    if isinstance(error, langchain.ContextOverflowError) or _OVERFLOW.search(said):
        return Failure(model, error, cause, transient=False, status=status, overflow=True)
    if _NO_CREDIT.search(said):
        return Failure(model, error, f"it has no credit left ({cause})", transient=False, status=402)
    return Failure(
        model, error, cause, _is_transient(error, status, said), status, retry_after=_retry_after(error)
    )


def _is_transient(error: Exception, status: int | None, said: str) -> bool:
    if status:
        return status in (408, 409, 425, 429) or status >= 500
    if isinstance(error, langchain.ModelError):
        return error.is_retryable
    packages = {kind.__module__.partition(".")[0].rstrip("0123456789") for kind in type(error).__mro__}
    if packages.intersection(_SDK_PACKAGES):  # An error inside a stream that began with a 200.
        return not _REFUSED_IN_STREAM.search(said)
    broken = isinstance(error, OSError | json.JSONDecodeError) or "No generation" in said
    return broken or bool(packages.intersection(_NETWORK_PACKAGES))


def _attribute(error: BaseException, name: str) -> Any:
    return getattr(error, name, None) or getattr(error.__cause__, name, None)


def _retry_after(error: Exception) -> float | None:
    headers = getattr(_attribute(error, "response"), "headers", None) or {}
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1.0)):
        try:
            seconds = float(headers[name]) * unit
        except (KeyError, ValueError):
            continue
        return max(seconds, 0.0) if math.isfinite(seconds) else None
    try:
        return max(parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time(), 0.0)
    except (KeyError, ValueError):
        return None
