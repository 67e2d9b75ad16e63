"""A case as YAML that people can read, and that is read back as exactly the same data."""

from __future__ import annotations

import io
import re
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap, CommentedSeq
from ruamel.yaml.scalarstring import DoubleQuotedScalarString, LiteralScalarString

from steadycrew.core import limits
from steadycrew.core.base import Json

_ON_ONE_LINE_CHARS = 80
# Text that this parser would leave as text, and that one for YAML 1.1 would not.
_AMBIGUOUS = re.compile(r"y|n|yes|no|on|off|[-+.\d][\d_:.,eE+-]*", re.IGNORECASE)


def as_yaml(case: Json, note: str) -> str:
    """`note` is a comment to go above `expect`."""
    document = CommentedMap((key, _styled(value)) for key, value in case.items())
    document["expect"].fa.set_block_style()
    document.yaml_set_comment_before_after_key("expect", before=note, indent=2)
    yaml, text = YAML(pure=True), io.StringIO()
    yaml.width = limits.CASES_FILE_BYTES  # A folded line is harder to edit, and to search for.
    yaml.indent(mapping=2, sequence=2, offset=0)
    yaml.representer.add_representer(type(None), _null)
    yaml.dump([document], text)
    return text.getvalue()


def _null(representer: Any, _: None) -> Any:
    return representer.represent_scalar("tag:yaml.org,2002:null", "null")


def _styled(value: Any, *, in_flow: bool = False) -> Any:
    if isinstance(value, str):
        return _text(value, in_flow=in_flow)
    if not isinstance(value, dict | list):
        return value
    is_flow = _fits_on_a_line(value)
    styled = (
        CommentedMap(
            (_text(key, in_flow=True), _styled(item, in_flow=is_flow)) for key, item in value.items()
        )
        if isinstance(value, dict)
        else CommentedSeq(_styled(item, in_flow=is_flow) for item in value)
    )
    if is_flow:
        styled.fa.set_flow_style()
    return styled


def _fits_on_a_line(value: Json | list[Any]) -> bool:
    items = value.values() if isinstance(value, dict) else value
    is_flat = not any(isinstance(item, dict | list) or "\n" in str(item) for item in items)
    return is_flat and len(str(value)) <= _ON_ONE_LINE_CHARS


def _text(text: str, *, in_flow: bool) -> Any:
    """A block can't show spaces at the end of a line, or characters that don't print, so those get quotes."""
    lines = text.removesuffix("\n").split("\n")
    is_visible = all(line.isprintable() and line == line.rstrip() for line in lines)
    if "\n" in text and is_visible and not in_flow and lines[-1] and not text[0].isspace():
        return LiteralScalarString(text)
    is_safe = not in_flow or re.fullmatch(r"\w[\w .$/-]*", text)
    if "\n" in text or not (is_visible and is_safe) or _AMBIGUOUS.fullmatch(text):
        return DoubleQuotedScalarString(text)
    return text
