"""Showing text that a user, a model or a tool wrote, in a terminal or in the Temporal UI.

Such text can't be trusted. It must not be able to move the cursor, act as Markdown, pass for a line of ours,
or hide one of a call's arguments from the person who approves it.
"""

from __future__ import annotations

import json
import re
import shlex
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from steadycrew.core import limits
from steadycrew.core.base import cut
from steadycrew.core.wire.ballots import needs_text

if TYPE_CHECKING:
    from steadycrew.core.wire.data import Approval

HIDDEN_DRAFT = "not shown, since a guardrail or middleware had yet to pass it"
# Control characters other than tab and newline, line separators, and marks that change the text's direction.
CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
# Unicode counts these as printable, but they show as nothing: fillers, variation selectors, blank Braille.
_BLANKS = re.compile(
    "[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0\U000e0100-\U000e01ef]"
)
# These look like a double quote, so they could seem to end a value and begin another argument.
_QUOTE_LOOKALIKES = re.compile("[\u02ba\u02dd\u02ee\u05f4\u201c\u201d\u201f\u2033\u2036\u3003\uff02]")
_SPACES = re.compile(" {32,}")
_PLAIN_NAME = re.compile("[A-Za-z0-9_.-]{1,64}")
_NAME_CHARS = 64
# About the length of the note that marks a cut. A text isn't cut if that would save less than this.
_CUT_MARK_CHARS = 40
_HISTORY_VALUE_CHARS = 200
_HISTORY_REASON_CHARS = 500
_HISTORY_BYTES = 8_000
_MARKDOWN = re.compile(r"[\\`*\[\]<>~|&#]|(?<!\w)_|_(?!\w)")
# Where Markdown would make a link of a URL or an address. A zero-width space after these prevents it.
_AUTOLINK = re.compile(r":(?=//)|(?<=www)\.|@")
# Temporal refuses a summary over 400 bytes.
_SUMMARY_BYTES = 300


def printable(text: str) -> str:
    """Spell out the characters that a terminal would act on."""
    return CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def inline(text: str) -> str:
    """Spell out line breaks too, and every character that can't be seen. The result is one line."""
    if text.isascii() and text.isprintable():
        return text
    return "".join(
        character if character.isprintable() and not _BLANKS.match(character) else _escaped(character)
        for character in text
    )


def one_line(text: str, limit: int = 200) -> str:
    """The start of some prose, on one line."""
    start = text[: 4 * limit]
    line = " ".join(start.split())
    is_cut = len(line) > limit or len(start) < len(text)
    return inline(line[:limit]) + ("…" if is_cut else "")


def quoted_lines(text: str) -> str:
    """Prose with a bar before each line but the first, so that none can pass for a line of ours."""
    return printable(text).replace("\n", "\n│ ")


def _escaped(character: str) -> str:
    return json.dumps(character)[1:-1] if character != "\x7f" else "\\u007f"


def _quoted(text: str, limit: int | None) -> str:
    """`text` as a JSON string. A cut is marked outside the quotes, so the text can't fake such a mark."""
    shown = text if limit is None or len(text) <= limit + _CUT_MARK_CHARS else text[:limit]
    body = inline(json.dumps(shown, ensure_ascii=False))
    body = _QUOTE_LOOKALIKES.sub(lambda found: _escaped(found[0]), body)
    # A long run of spaces would wrap in a terminal, and start what looks like a new line.
    body = _SPACES.sub(lambda found: f'"[{len(found[0]):,} spaces]"', body)
    return body if shown == text else f"{body}… [cut: {len(shown):,} of {len(text):,} characters shown]"


@dataclass(frozen=True)
class _Format:
    """Writes values on one line, within limits on how much is shown. A limit of None shows everything."""

    # Of each text.
    characters: int | None = None
    # Of each list.
    items: int | None = None
    # Of each nested object.
    fields: int | None = None
    # Of the call itself.
    arguments: int | None = None

    def value(self, value: Any) -> str:
        if isinstance(value, str):
            return _quoted(value, self.characters)
        if isinstance(value, Mapping):
            pairs = (f"{_quoted(str(key), _NAME_CHARS)}: {self.value(item)}" for key, item in value.items())
            return f"{{{_listed(_shortest(pairs, self.fields), len(value), 'fields')}}}"
        if isinstance(value, list | tuple):
            return f"[{_listed([*map(self.value, value[: self.items])], len(value), 'items')}]"
        return cut(json.dumps(value), _NAME_CHARS)

    def call(self, tool: str, args: Mapping[str, Any]) -> str:
        pairs = (f"{_name(key)}={self.value(value)}" for key, value in args.items())
        return f"{_name(tool)}({_listed(_shortest(pairs, self.arguments), len(args), 'arguments')})"

    def shrinking(self) -> Iterator[_Format]:
        """This format, then ever tighter ones. Texts are cut first, then lists, and arguments last."""
        style = self
        yield style
        for name, sizes in (
            ("characters", (1000, 250, 60, 20)),
            ("items", (100, 20, 5, 1)),
            ("fields", (100, 20, 5, 0)),
            ("arguments", (1000, 500, 250, 100, 50, 20, 10, 5, 3, 2, 1, 0)),
        ):
            for size in sizes:
                if getattr(style, name) is None or size < getattr(style, name):
                    style = replace(style, **{name: size})
                    yield style


def _name(name: str) -> str:
    return name if _PLAIN_NAME.fullmatch(name) else _quoted(name, _NAME_CHARS)


def _shortest(parts: Iterator[str], most: int | None) -> list[str]:
    """The `most` shortest parts, in their original order.

    The short ones are kept so that long filler can't push out a small value that matters, such as an amount.
    """
    kept = sorted(enumerate(parts), key=lambda numbered: len(numbered[1]))[:most]
    return [part for _, part in sorted(kept)]


def _listed(shown: list[str], count: int, noun: str) -> str:
    if len(shown) < count:
        shown.append(f"… [cut: {len(shown):,} of {count:,} {noun} shown]")
    return ", ".join(shown)


def _fitted(write: Callable[[_Format], str], limit: int | None, total: int | None) -> str:
    """Write with the most generous format whose result fits in `total` bytes, or else the tightest."""
    for style in _Format(limit).shrinking():
        text = write(style)
        if total is None or len(json.dumps(text)) <= total:
            break
    return text


def call_text(
    tool: str, args: Mapping[str, Any] | None, limit: int | None = None, total: int | None = None
) -> str:
    """A call on one line. Each text in it, at any depth, is cut to about `limit` characters.

    Nothing else is left out, unless it must be for the line to fit in `total` bytes. Each cut is marked.
    """
    return _fitted(lambda style: style.call(tool, args or {}), limit, total)


def value_text(value: Any, limit: int | None = None, total: int | None = None) -> str:
    """JSON data on one line, cut as `call_text` cuts."""
    return _fitted(lambda style: style.value(value), limit, total)


def approval_subject(approval: Approval, limit: int | None = None, total: int | None = None) -> str:
    """What an approval is about: a call, or else a question. It is cut as `call_text` cuts."""
    if approval.tool:
        args = approval.args or {}
        defaults = {name: value for name, value in approval.defaults.items() if name not in args}
        call = call_text(approval.tool, args | defaults, limit, total)
        is_supplied = approval.kind == "unknown_outcome" and approval.payload
        return (
            f"{call}, with the result {value_text(approval.payload['result'], limit, total)}"
            if is_supplied
            else call
        )
    if approval.kind == "question":
        question, choices = (
            value_text(approval.payload[part], limit, total) for part in ("question", "choices")
        )
        return f"{question} {choices}".removesuffix(" []")
    return "" if approval.payload is None else value_text(approval.payload, limit, total)


def where_to_read_all(approval: Approval, shown: str) -> str:
    """A line that says where to read the whole subject, or "" if `shown` is all of it."""
    if shown == approval_subject(approval):
        return ""
    command = f"steadycrew show {shlex.quote(inline(approval.turn_id))} --json"
    return f"\n  Some of this is cut. `{command}` has all of it."


def approval_for_history(approval: Approval) -> str:
    """The short form of an approval that goes into Temporal's history, where its UI shows it."""
    shown = approval_subject(approval, _HISTORY_VALUE_CHARS, _HISTORY_BYTES)
    reason = one_line(approval.reason, _HISTORY_REASON_CHARS)
    lines = [f"{inline(approval.agent or '')}: {shown}{where_to_read_all(approval, shown)}"]
    lines += [] if approval.kind == "question" else [reason]
    return "\n".join([*lines, *fork_warning(approval), *votes_and_needs(approval)])


def fork_warning(approval: Approval) -> list[str]:
    if not approval.forked_from:
        return []
    return [f"A live fork of turn {inline(approval.forked_from)} asks. What you approve is really done."]


def votes_and_needs(approval: Approval) -> list[str]:
    """For an approval under rules: a sentence on who has approved it, and one on what it still needs."""
    if not approval.needs:
        return []
    voters = [
        _quoted(vote.by, _NAME_CHARS) + (" (who edited it)" if vote.edited else "") for vote in approval.votes
    ]
    needs = inline(needs_text(approval.needs))
    return [f"Approved by {', '.join(voters)}.", f"Still needs {needs}."] if voters else [f"Needs {needs}."]


def deliver_command(crew: str, tenant_id: str | None, key: str) -> str:
    tenant = ["--tenant", tenant_id] if tenant_id else []
    # A key that starts with a dash would be read as an option.
    names = (
        ["--value", "JSON", *tenant, "--", crew, key]
        if key.startswith("-")
        else [crew, key, *tenant, "--value", "JSON"]
    )
    return inline(shlex.join(["steadycrew", "deliver", *names]))


def summary(text: str) -> str:
    """One short line for the Temporal UI, which reads it as Markdown."""
    line = _MARKDOWN.sub(r"\\\g<0>", inline(" ".join(printable(text[:1000]).split())))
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
    """`text` for Temporal's history: all of it if it is small enough, or else only its start."""
    fits = len(json.dumps(text[: limits.INLINE_BYTES])) <= limits.INLINE_BYTES
    return text if fits else cut(text, limits.PREVIEW_CHARS)
