"""Where each SDK's exception keeps the HTTP status, the server's reason and the time to wait.

LangChain often raises an exception of its own from the SDK's, so each is looked for in the causes too.
"""

from __future__ import annotations

import contextlib
import json
import math
import re
import time
from collections.abc import Iterator, Mapping
from email.utils import parsedate_to_datetime
from typing import Any

from langchain_core.messages import AIMessage, UsageMetadata

# An error inside a stream comes after a 200, and has only a name. These are the statuses that they stand for.
_STATUS_OF_NAME = {
    "invalid_api_key": 401,
    "authentication_error": 401,
    "permission_error": 403,
    "not_found_error": 404,
    "request_too_large": 413,
    "rate_limit_error": 429,
    "rate_limit_exceeded": 429,
    "overloaded_error": 529,
    "invalid_request_error": 400,
    "invalid_prompt": 400,
    "validationexception": 400,
    "internalserverexception": 500,
    "serviceunavailableexception": 503,
    "modeltimeoutexception": 408,
}
# These come with a status that misleads, such as Gemini's 400 for a wrong key, or with none.
_TRUER_STATUS_OF_NAME = {
    "api_key_invalid": 401,
    "unrecognizedclientexception": 401,
    "expiredtokenexception": 401,
    "throttlingexception": 429,
    "servicequotaexceededexception": 429,
    "modelstreamerrorexception": 502,
}
# OpenRouter's package leaves nothing of some errors in a stream but their text.
_STATUS_IN_TEXT = re.compile(r"\(code: (\d{3})\)$")
# OpenRouter's own message is "Provider returned error". The reason is in `raw`, or for a filter in `reasons`.
_REASON_KEYS = ("message", "detail", "raw", "reasons")
_ERRORS_FOR_ENDINGS = ("LengthFinishReasonError", "ContentFilterFinishReasonError")


def causes(error: BaseException) -> list[BaseException]:
    """The error, and what it was raised from."""
    chain = [error]
    while (cause := chain[-1].__cause__) and cause not in chain:
        chain.append(cause)
    return chain


def stopped_reply(error: BaseException) -> AIMessage | None:
    """The truncated or filtered reply that a client raised for.

    OpenAI's SDK raises if there is a `response_format`, and attaches the reply. Azure's client raises for a
    filtered reply that isn't streamed, and keeps nothing of it.
    """
    if str(error).startswith("Azure has not provided the response due to a content filter"):
        return AIMessage("", response_metadata={"finish_reason": "content_filter"})
    completion: Any = getattr(error, "completion", None)
    if completion is None or type(error).__name__ not in _ERRORS_FOR_ENDINGS:
        return None
    choice, usage = completion.choices[0], completion.usage
    return AIMessage(
        choice.message.content or "",
        response_metadata={"finish_reason": choice.finish_reason},
        usage_metadata=usage
        and UsageMetadata(
            input_tokens=usage.prompt_tokens,
            output_tokens=usage.completion_tokens,
            total_tokens=usage.total_tokens,
            input_token_details={"cache_read": getattr(usage.prompt_tokens_details, "cached_tokens", 0) or 0},
        ),
    )


def _attributes(error: BaseException, *names: str) -> Iterator[Any]:
    # When aiohttp can't read a response, as when a stream breaks off, it makes up a `code` of 400.
    errors = [one for one in causes(error) if type(one).__module__ != "aiohttp.http_exceptions"]
    found = (getattr(one, name, None) for one in errors for name in names)
    return (value for value in found if value is not None)


def _bodies(error: BaseException) -> list[Any]:
    """The server's JSON. Google calls it `details`, and boto gives it as `response`, with the headers."""
    bodies = []
    for body in (*_attributes(error, "body", "details", "response"), *error.args):
        with contextlib.suppress(ValueError):
            bodies.append(json.loads(body) if isinstance(body, str) else body)
    return [body for body in bodies if isinstance(body, dict | list)]


def _values(data: Any, *keys: str) -> Iterator[Any]:
    """The values of `keys` at any depth of `data`. The keys are in lower case, and match in any."""
    if isinstance(data, list):
        for item in data:
            yield from _values(item, *keys)
    elif isinstance(data, Mapping):
        for key, value in data.items():
            yield from [value] if str(key).lower() in keys else _values(value, *keys)


def everything_said(error: BaseException) -> str:
    """The error's text, its code and its body, to be searched."""
    return " ".join(map(str, [error, *_attributes(error, "code"), *_bodies(error)]))


def status_of(error: BaseException) -> int | None:
    bodies, said = _bodies(error), everything_said(error).lower()
    names = {str(name).lower() for name in _values(bodies, "code", "reason")}
    statuses = (
        *(status for name, status in _TRUER_STATUS_OF_NAME.items() if name in names),
        *_attributes(error, "status_code", "code"),
        *(getattr(response, "status_code", None) for response in _attributes(error, "response")),
        *_values(bodies, "httpstatuscode", "code"),
        *_STATUS_IN_TEXT.findall(str(error)),
        *(status for name, status in _STATUS_OF_NAME.items() if name in said),
    )
    return next((int(one) for one in map(str, statuses) if re.fullmatch(r"[45]\d\d", one)), None)


def reasons_left_out(error: BaseException) -> list[str]:
    """What the server said that the error's own text lacks."""
    text = str(error)
    said = (str(reason) for reason in _values(_bodies(error), *_REASON_KEYS) if reason)
    return [one for one in dict.fromkeys(said) if one not in text and repr(one)[1:-1] not in text]


def retry_after(error: BaseException, status: int | None) -> float | None:
    """The seconds for which the server asked us to wait, in a header or in its body."""
    responses = _attributes(error, "response", "raw_response")
    places = [*(getattr(response, "headers", None) for response in responses), *_bodies(error)]
    waits = [
        *(_number(value) / 1000 for value in _values(places, "retry-after-ms")),
        *map(_seconds, _values(places, "retry-after", "retry_after_seconds", "retrydelay")),
    ]
    if status == 429:
        # The time when the limit starts anew, which OpenRouter gives in milliseconds since 1970.
        resets = (_number(value) / 1000 - time.time() for value in _values(places, "x-ratelimit-reset"))
        waits += [seconds for seconds in resets if seconds > 0]
    return next((max(seconds, 0.0) for seconds in waits if math.isfinite(seconds)), None)


def _number(value: Any) -> float:
    try:
        return float(str(value))
    except ValueError:
        return math.nan


def _seconds(value: Any) -> float:
    """From a number, from Google's "34s", or from a date."""
    try:
        return parsedate_to_datetime(str(value)).timestamp() - time.time()
    except ValueError:
        return _number(str(value).removesuffix("s"))
