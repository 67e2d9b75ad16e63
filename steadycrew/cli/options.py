"""The options that several commands share, and parsing their values."""

from __future__ import annotations

import base64
import mimetypes
import re
import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Annotated, Any

import typer

from steadycrew.core import limits
from steadycrew.core.errors import CrewError, LimitError, UsageError


def _not_blank(name: str | None) -> str | None:
    if name is not None and not name.strip():
        raise typer.BadParameter("it is blank. Give a name, or leave it out.")
    return name


CrewPath = Annotated[Path, typer.Argument(metavar="CREW", help="The crew's folder, or its YAML file.")]
CrewName = Annotated[str, typer.Argument(metavar="NAME", help="The name of a crew that a worker serves.")]
TurnId = Annotated[str, typer.Argument(metavar="TURN", help="A turn's id.")]
Text = Annotated[
    str | None, typer.Argument(metavar="[MESSAGE]", help="The message, or - for standard input.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON document, and nothing else.")]
Scripted = Annotated[
    bool, typer.Option("--scripted", help="Take the model's replies from the crew's script.yaml.")
]
ModelName = Annotated[
    str | None, typer.Option("--model", help="Use this model, as provider:name, for every agent.")
]
BaseUrl = Annotated[str | None, typer.Option("--base-url", help="Send model calls to this address.")]
Lifespan = Annotated[
    str | None, typer.Option(help="module:name of an async context manager that yields resources.")
]
SessionId = Annotated[str | None, typer.Option("--session", help="The session's id.")]
UserId = Annotated[str | None, typer.Option("--user", help="The user's id.")]
TenantId = Annotated[str | None, typer.Option("--tenant", help="The tenant's id.")]
OwnTurnId = Annotated[
    str | None, typer.Option("--turn-id", help="The turn's id. Sending it again is the same turn.")
]
Inputs = Annotated[
    list[str] | None,
    typer.Option("--input", metavar="KEY=VALUE", help="Input for a pipeline. A value may be JSON."),
]
Contexts = Annotated[
    list[str] | None,
    typer.Option("--context", metavar="KEY=VALUE", help="For tools and policy. No model sees it."),
]
Attachments = Annotated[
    list[Path] | None, typer.Option("--attach", metavar="FILE", help="Send a file with the message.")
]
MaxSteps = Annotated[int | None, typer.Option(help="Lower the crew's step limit for this turn.")]
Approve = Annotated[
    bool,
    typer.Option("--approve", help="Grant each approval, on the record. A call that was cut off still asks."),
]
By = Annotated[
    str | None, typer.Option(help="Who decides. By default, your login name.", callback=_not_blank)
]
OutputFile = Annotated[
    Path | None, typer.Option("--output", metavar="FILE", help="Save the turn's output to a file too.")
]
CrewFilter = Annotated[str | None, typer.Option("--crew", help="Only this crew.")]
Since = Annotated[str | None, typer.Option(help="A time, as 2030-01-31T09:00, or an age, as 15m, 2h or 7d.")]
Until = Annotated[str | None, typer.Option(help="A time or an age, as for --since.")]
Limit = Annotated[int, typer.Option(min=1, help="How many to list.")]
Cursor = Annotated[str | None, typer.Option(help="Go on from the cursor of the page before.")]

_AGE_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days"}


def moment(text: str | None) -> datetime | None:
    """A time with no zone is local."""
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


def json_value(text: str | None, option: str) -> Any:
    from steadycrew.core.base import strict_json

    try:
        return None if text is None else strict_json(text)
    except ValueError as error:
        raise UsageError(
            f"""{option} needs JSON, such as '{{"amount": 5}}' or '"some text"': {error}."""
        ) from None


def pairs(given: list[str] | None, option: str) -> dict[str, Any] | None:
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


def message_content(text: str | None, attachments: list[Path] | None) -> str | list[Any]:
    if text == "-":
        text = _decoded(sys.stdin.buffer.read(limits.MESSAGE_BYTES + 1), "Standard input")
    if not attachments:
        return text or ""
    return [*([{"type": "text", "text": text}] if text else []), *map(_block, attachments)]


def _decoded(data: bytes, name: str) -> str:
    from steadycrew.core.text_files import decode_text

    if len(data) > limits.MESSAGE_BYTES:
        raise LimitError(
            f"{name} is over {limits.MESSAGE_BYTES // limits.MB} MB, the limit for a message. Send less."
        )
    try:
        return decode_text(data, name)
    except CrewError as error:
        raise UsageError(error.message) from None


def _block(path: Path) -> dict[str, str]:
    try:
        with path.open("rb") as file:
            data = file.read(limits.MESSAGE_BYTES + 1)
    except OSError as error:
        raise UsageError(f"{path} can't be attached: {error.strerror}. Check the path.") from None
    kind = mimetypes.guess_type(path)[0] or ""
    media = kind.partition("/")[0]
    if kind == "application/pdf" or (media in ("image", "audio") and "svg" not in kind):
        block = {
            "type": "file" if media == "application" else media,
            "base64": base64.b64encode(data).decode(),
            "mime_type": kind,
        }
        return block | ({"filename": path.name} if block["type"] == "file" else {})
    return {"type": "text", "text": f"\n\n[Attached file: {path.name}]\n{_decoded(data, str(path))}"}
