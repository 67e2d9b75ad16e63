"""Keeping secrets out of the text of errors."""

from __future__ import annotations

import os
import re

from steadycrew.core.base import cut, valid_text

# The value of an environment variable counts as a secret if its name has one of these words.
_SECRET_NAME = re.compile("KEY|TOKEN|SECRET|PASSW|CREDENTIAL|AUTH", re.IGNORECASE)
# Secrets that can be told by their form: user:password in a URL, a bearer token, and a key that starts sk-.
_SECRET_SHAPE = re.compile(
    r"(?<=://)[^/\s@:]{0,200}:[^/\s@]{1,500}(?=@)|(?<=Bearer )[\w.~+/=-]{8,}|\bsk-[\w*-]{12,}"
)
# A shorter value isn't hidden, since it would also match ordinary words.
_SHORTEST = 8
_known: set[str] = set()


def keep_secret(value: str) -> None:
    """Hide `value` from now on, whatever the name of the variable that it came from."""
    # A header such as "Token abc123" may be quoted without its first word, so the last word is kept too.
    _known.update(part for part in (value, value.rpartition(" ")[2]) if len(part) >= _SHORTEST)


def redact(text: str) -> str:
    """Replace each secret with "[secret]". The longest go first, since one may contain another."""
    named = {value for name, value in os.environ.items() if _SECRET_NAME.search(name)}
    for secret in sorted(_known | named, key=len, reverse=True):
        if len(secret) >= _SHORTEST:
            text = text.replace(secret, "[secret]")
    return _SECRET_SHAPE.sub("[secret]", valid_text(text))


def describe(error: BaseException) -> str:
    """An exception's type and message, cut short and with no secrets, so that it can be stored."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    text = redact(str(error))
    return cut(f"{type(error).__name__}: {text}" if text else type(error).__name__, 4000)
