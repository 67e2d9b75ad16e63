"""Parsing the values of options: times, JSON, KEY=VALUE pairs, and a message with its attachments."""

from __future__ import annotations

import re
import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from steadycrew.core import limits
from steadycrew.core.attachments.inline import attachment_block, decoded
from steadycrew.core.errors import UsageError

_AGE_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days"}


def parse_time(text: str | None) -> datetime | None:
    """Parse an ISO time, or an age such as 15m. A time with no zone is local."""
    if text is None:
        return None
    if age := re.fullmatch(r"(\d{1,5})([smhd])", text):
        return datetime.now(UTC) - timedelta(**{_AGE_UNITS[age[2]]: int(age[1])})
    try:
        return datetime.fromisoformat(text).astimezone(UTC)
    except (ValueError, OverflowError):
        raise UsageError(
            f'"{text}" is no time. Give one as 2030-01-31T09:00, or an age such as 15m, 2h or 7d.'
        ) from None


def parse_json(text: str | None, option: str) -> Any:
    from steadycrew.core.base import strict_json

    try:
        return None if text is None else strict_json(text)
    except ValueError as error:
        raise UsageError(
            f"""{option} needs JSON, such as '{{"amount": 5}}' or '"some text"': {error}."""
        ) from None


def parse_pairs(given: list[str] | None, option: str) -> dict[str, Any] | None:
    """Parse the uses of a KEY=VALUE option. A value is read as JSON if it can be, and otherwise as text."""
    from steadycrew.core.base import strict_json

    values: dict[str, Any] = {}
    for pair in given or ():
        key, equals, text = pair.partition("=")
        if not (key and equals) or key in values:
            raise UsageError(f'{option} needs KEY=VALUE, with each key once; got "{pair:.80}".')
        try:
            values[key] = strict_json(text)
        except ValueError:
            values[key] = text
    return values or None


def parse_context(given: list[str] | None, graph: str | None) -> dict[str, Any] | None:
    """A turn's context. `--graph` is short for one of its keys."""
    from steadycrew.core.graph_choice import GRAPH_ID

    context = parse_pairs(given, "--context")
    return context if graph is None else {**(context or {}), GRAPH_ID: graph}


def message_content(text: str | None, attachments: list[Path] | None) -> str | list[Any]:
    """The message as text, or as content blocks if it has attachments. A `text` of "-" reads stdin."""
    if text == "-":
        text = decoded(sys.stdin.buffer.read(limits.MESSAGE_BYTES + 1), "Standard input")
    if not attachments:
        return text or ""
    blocks = [{"type": "text", "text": text}] if text else []
    return blocks + [attachment_block(path.name, _read(path)) for path in attachments]


def _read(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(limits.MESSAGE_BYTES + 1)
    except OSError as error:
        raise UsageError(f"{path} can't be attached: {error.strerror}. Check the path.") from None
