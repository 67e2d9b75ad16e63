"""Showing text that a user, a model or a tool wrote, so that it stays text."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import Any

from steadycrew.core import limits
from steadycrew.core.base import cut

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_MARKDOWN = re.compile(r"[\\`*\[\]<>~|&#]|(?<!\w)_|_(?!\w)")
_AUTOLINK = re.compile(r":(?=//)|(?<=www)\.|@")
# Temporal refuses a summary over 400 bytes.
_SUMMARY_BYTES = 300


def printable(text: str) -> str:
    """Spell out the characters that a terminal would act on."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def call_text(tool: str, args: Mapping[str, Any] | None) -> str:
    listed = (f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in (args or {}).items())
    return f"{tool}({', '.join(listed)})"


def summary(text: str) -> str:
    """One short line for the Temporal UI, which reads it as Markdown."""
    line = _MARKDOWN.sub(r"\\\g<0>", " ".join(printable(text[:1000]).split()))
    line = _AUTOLINK.sub("\\g<0>\u200b", line)
    encoded = line.encode()
    if len(encoded) <= _SUMMARY_BYTES:
        return line
    return encoded[:_SUMMARY_BYTES].decode(errors="ignore").rstrip("\\") + "…"


def fenced(text: str) -> str:
    """A Markdown code block that `text` can't break out of."""
    fence = "`" * max([2, *(len(run) for run in re.findall("`+", text))]) + "`"
    return f"{fence}\n{printable(text)}\n{fence}"


def preview(text: str) -> str:
    """What Temporal's history holds of `text`."""
    fits = len(json.dumps(text[: limits.INLINE_BYTES])) <= limits.INLINE_BYTES
    return text if fits else cut(text, limits.PREVIEW_CHARS)
