"""Filters for the templates. What a user, a model or a tool wrote stays text, and can hide nothing."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple

from markdown_it import MarkdownIt
from markdown_it.token import Token
from markupsafe import Markup

from steadycrew.core.attachments.inline import labelled_file
from steadycrew.core.attachments.stored import without_labels
from steadycrew.core.base import Content, cut, strict_json
from steadycrew.core.display import inline
from steadycrew.core.wire.ballots import needs_text
from steadycrew.core.wire.stored import AttachmentInfo

_WORD_BREAK = re.compile(r"_+|(?<=[a-z0-9])(?=[A-Z])")
_MEDIA = ("image", "audio")
_FILE_CHARS = 20_000


class _Markdown(MarkdownIt):
    def validateLink(self, url: str) -> bool:
        """No scripts, and no relative links, by which a model could pass its words off as our pages."""
        return url.lower().startswith(("https://", "http://", "mailto:"))


def _rule(*names: str) -> Callable[[Callable[[Token], None]], None]:
    """Have the function change each token of these kinds before it is rendered."""

    def register(change: Callable[[Token], None]) -> None:
        def render(renderer: Any, tokens: Sequence[Token], index: int, *rest: Any) -> Any:
            change(tokens[index])
            return renderer.renderToken(tokens, index, *rest)

        for name in names:
            _markdown.add_render_rule(name, render)

    return register


# This preset has HTML off. With images off too, one shows as a link to it.
_markdown = _Markdown("js-default", {"breaks": True}).disable("image")


@_rule("link_open")
def _open_elsewhere(token: Token) -> None:
    token.attrs |= {"target": "_blank", "rel": "noopener noreferrer nofollow", "title": token.attrs["href"]}


@_rule("th_open", "td_open")
def _align_by_class(token: Token) -> None:
    """The Content-Security-Policy allows no `style`."""
    if style := token.attrs.pop("style", None):
        token.attrs["class"] = str(style).removeprefix("text-align:")


def markdown(text: str) -> Markup:
    return Markup(_markdown.render(text))


def exact(value: Any) -> str:
    """A single value in words, with each character that can't be seen spelt out."""
    if isinstance(value, str):
        return "\n".join(map(inline, value.replace("\r\n", "\n").split("\n")))
    if isinstance(value, bool):
        return "Yes" if value else "No"
    return json.dumps(value).removesuffix(".0")


def label(name: str) -> str:
    """`refund_order` and `refundOrder` as "Refund order"."""
    words = " ".join(_WORD_BREAK.sub(" ", name).split())
    return inline(words.capitalize() if words and not words.isupper() else words or name)


def labelled(values: dict[str, Any]) -> list[tuple[str, str, Any]]:
    """Each item's label, name and value. Where two names would get one label, all keep their names."""
    is_clear = len({*map(label, values)}) == len(values)
    return [(label(name) if is_clear else inline(name), name, value) for name, value in values.items()]


def as_data(text: str) -> Any:
    """The object or the list that the text spells as JSON, or else the text."""
    try:
        data = strict_json(text) if text.lstrip().startswith(("{", "[")) else text
    except ValueError:
        return text
    return data


class Said(NamedTuple):
    text: str
    # The name of each, and its text if it is a text file.
    files: list[tuple[str, str]]


def said(content: Content, stored: Sequence[AttachmentInfo] = ()) -> Said:
    """A user's message: their words, and its files other than the `stored` ones."""
    content = without_labels(content, stored)
    texts, files, has_label = [], [], False
    for one in [content] if isinstance(content, str) else content:
        block = one if isinstance(one, dict) else {"type": "words", "text": one}
        file = labelled_file(str(block.get("text"))) if block.get("type") == "text" else None
        if file:
            files.append((file[0], cut(file[1], _FILE_CHARS)))
        elif "text" in block:
            texts.append(str(block["text"]))
        elif not (has_label and block.get("type") in _MEDIA):
            files.append((inline(str(block.get("filename") or block.get("type"))), ""))
        has_label = file is not None
    names = {name for one in stored if one.inline for name in (one.name, inline(one.name))}
    return Said("\n".join(texts), [file for file in files if file[0] not in names])


def when(time: datetime | None, style: str = "relative") -> Markup:
    """A script puts it into the reader's own time zone, and keeps a relative one up to date."""
    if time is None:
        return Markup("")
    time = time.astimezone(UTC)
    tag = Markup('<time datetime="{}" data-style="{}">{} UTC</time>')
    return tag.format(time.isoformat(timespec="seconds"), style, f"{time:%Y-%m-%d %H:%M:%S}")


def duration(milliseconds: float) -> str:
    if milliseconds < 999.5:
        return f"{milliseconds:.0f} ms"
    for unit, size, most in (("s", 1e3, 90), ("min", 6e4, 90), ("h", 3.6e6, 48)):
        if milliseconds / size < most:
            return f"{milliseconds / size:.1f} {unit}".replace(".0 ", " ")
    return f"{milliseconds / 8.64e7:.0f} days"


def usd(amount: float) -> str:
    if 0 < amount < 0.0001:
        return "<$0.0001"
    return f"${amount:.4f}".removesuffix("0").removesuffix("0") if amount < 0.1 else f"${amount:,.2f}"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def plain_reason(reason: str) -> str:
    """A gate names the arguments as `args.amount`, which its reader knows as "amount"."""
    reason = reason.replace(". The policy asks for approval when ", ", and when ")
    return re.sub(r"\bargs\.(?=\w)", "", reason)


FILTERS: dict[str, Callable[..., Any]] = {
    function.__name__: function
    for function in (
        as_data,
        count,
        duration,
        exact,
        inline,
        label,
        labelled,
        markdown,
        needs_text,
        plain_reason,
        said,
        usd,
        when,
    )
}
