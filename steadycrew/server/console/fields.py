"""A form made from a JSON Schema and a value, and the value that its filled-in fields stand for.

A field that is left as it was shown keeps its value exactly, so an edit changes only what was typed.
"""

from __future__ import annotations

import contextlib
import copy
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from datetime import date
from itertools import islice
from typing import Any, Literal

from steadycrew.core.base import Json, digest, strict_json
from steadycrew.core.errors import UsageError
from steadycrew.server.console.text import exact, labelled

Kind = Literal["text", "paragraphs", "integer", "number", "decimal", "date", "choice", "lines", "json"]
Path = tuple[str | int, ...]

# The value of an argument that the call leaves out.
MISSING: Any = ...
# A larger value is edited as JSON, an argument at a time. A form can't hold any number of fields.
_MOST_FIELDS = 200
_DEEPEST = 4
_JSON_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", dict: "object", list: "array"}
_NUMBER = (
    re.compile(r"[-+]?([0-9]{1,100}(\.[0-9]*)?|\.[0-9]+)"),
    "a number with no sign of currency and no comma, such as 1234.50",
)
_SHAPES = {
    "integer": (re.compile(r"[-+]?[0-9]{1,100}"), "a whole number, with digits alone"),
    "number": _NUMBER,
    "decimal": _NUMBER,
    "date": (re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}"), "a date, such as 2030-01-31"),
}


@dataclass(frozen=True)
class Field:
    path: Path
    label: str
    kind: Kind
    value: Any
    hint: str = ""
    choices: list[Any] = field(default_factory=list)
    is_nullable: bool = False
    # What each line is, in a list.
    line_kind: str = "text"

    @property
    def name(self) -> str:
        """Not the path itself, since browsers escape some characters in a name."""
        return f"field-{digest(self.path)}"

    @property
    def text(self) -> str:
        """What the form shows. For a choice, that is its number."""
        if self.kind == "choice":
            return next((str(n) for n, one in enumerate(self.choices) if _is_same(one, self.value)), "")
        if self.value is MISSING or self.value is None:
            return ""
        if self.kind == "json":
            return json.dumps(self.value, indent=2, ensure_ascii=False)
        if self.kind == "lines":
            return "\n".join(map(exact, self.value))
        return self.value if isinstance(self.value, str) else exact(self.value)

    def read(self, typed: str) -> Any:
        """An empty field never drops its argument, which would then get a default that nobody has seen."""
        if self.is_nullable and not typed.strip():
            return None
        if self.kind == "lines":
            return [self._single(self.line_kind, line) for line in typed.split("\n") if line.strip()]
        if self.kind == "choice":
            numbered = {str(number): choice for number, choice in enumerate(self.choices)}
            if typed not in numbered:
                raise self._fault("one of its choices")
            return numbered[typed]
        if self.kind == "json":
            try:
                return strict_json(typed)
            except ValueError as error:
                raise self._fault(f"valid JSON ({error})") from None
        return self._single(self.kind, typed)

    def _single(self, kind: str, typed: str) -> Any:
        if kind not in _SHAPES:
            return typed
        shape, wanted = _SHAPES[kind]
        if not shape.fullmatch(typed.strip()):
            raise self._fault(wanted)
        return typed.strip() if kind in ("decimal", "date") else float(typed) if "." in typed else int(typed)

    def _fault(self, wanted: str) -> UsageError:
        return UsageError(f"{self.label} must be {wanted}. Nothing was decided.")


def fields_of(schema: Json | None, value: Any) -> list[Field]:
    root = schema or {}
    found = list(islice(_Walk(root, _DEEPEST).fields(root, value, (), ""), _MOST_FIELDS + 1))
    if len(found) > _MOST_FIELDS:
        found = list(_Walk(root, 1).fields(root, value, (), ""))
    return found if len(found) <= _MOST_FIELDS else [Field((), "All of it", "json", value)]


def completed(schema: Json | None, value: Any) -> Any:
    """`value` with the defaults that the tool will add, at any depth, and its keys in the schema's order."""
    return _Walk(schema or {}, _DEEPEST).completed(schema, value)


def edited(schema: Json | None, value: Any, form: Mapping[str, Any]) -> Any:
    """`value` with the changes that were typed into the form of `fields_of`."""
    holder = [copy.deepcopy(value)]
    for one in fields_of(schema, value):
        typed = form.get(one.name)
        if not isinstance(typed, str):  # To go on would approve a value that the person may have changed.
            raise UsageError(f"The form lacks the field {one.label}. Reload the page, then decide.")
        if _as_sent(typed) == _as_sent(one.text):
            continue
        parent: Any = holder
        *way, last = (0, *one.path)
        for step in way:
            if parent[step] is MISSING:
                parent[step] = {}
            parent = parent[step]
        parent[last] = one.read(_as_sent(typed))
    return holder[0]


def _as_sent(text: str) -> str:
    """Browsers change line ends and NUL on the way."""
    return re.sub(r"\r\n?", "\n", text).replace("\0", "\ufffd")


def _is_same(one: Any, other: Any) -> bool:
    return bool(one == other) and isinstance(one, bool) == isinstance(other, bool)


@dataclass(frozen=True)
class _Walk:
    root: Json
    deepest: int

    def fields(self, schema: Any, value: Any, path: Path, title: str) -> Iterator[Field]:
        schema, is_nullable = self._variant(schema, value)
        opens = len(path) < self.deepest
        if opens and isinstance(value, dict) and (value or schema.get("properties")):
            yield from self._members(schema, value, path, title)
        elif not path and value is MISSING and schema.get("properties"):
            yield from self._members(schema, {}, path, title)
        elif opens and isinstance(value, list) and value and all(isinstance(one, dict) for one in value):
            for index, item in enumerate(value):
                yield from self.fields(schema.get("items"), item, (*path, index), f"{title} {index + 1}")
        else:
            kind, choices = self._kind(schema, value)
            hint = str(schema.get("description") or "")
            if value is MISSING and schema.get("default") is not None:
                hint = f"{hint} If left empty: {exact(schema['default'])}.".strip()
            yield Field(
                path, title or "Answer", kind, value, hint, choices, is_nullable, self._item_type(schema)
            )

    def completed(self, schema: Any, value: Any) -> Any:
        schema, _ = self._variant(schema, value)
        if isinstance(value, list):
            return [self.completed(schema.get("items"), item) for item in value]
        if not isinstance(value, dict):
            return value
        # Of a union of several objects, it isn't known which one's defaults the tool will use.
        is_sure = sum(one.get("type") == "object" for one in self._members_of(schema)) < 2
        described = {
            name: self._resolved(one) for name, one in (schema.get("properties") or {}).items() if is_sure
        }
        defaults = {name: one["default"] for name, one in described.items() if "default" in one}
        whole = defaults | value
        return {
            name: self.completed(described.get(name), whole[name])
            for name in described | whole
            if name in whole
        }

    def _members(self, schema: Json, value: Json, path: Path, title: str) -> Iterator[Field]:
        described = schema.get("properties") or {}
        for shown, name, member in labelled(dict.fromkeys(described, MISSING) | value):
            within = f"{title} › {shown}" if title else shown
            yield from self.fields(described.get(name), member, (*path, name), within)

    def _resolved(self, schema: Any) -> Json:
        if not isinstance(schema, dict):
            return {}
        target = self.root.get("$defs", {}).get(str(schema.get("$ref")).rpartition("/")[2])
        return {**target, **schema} if isinstance(target, dict) else schema

    def _members_of(self, schema: Json) -> list[Json]:
        if isinstance(schema.get("type"), list):
            return [{"type": one} for one in schema["type"]]
        return [*map(self._resolved, schema.get("anyOf") or schema.get("oneOf") or ())]

    def _item_type(self, schema: Json) -> str:
        return str(self._resolved(schema.get("items")).get("type"))

    def _variant(self, schema: Any, value: Any) -> tuple[Json, bool]:
        """Of a union, the member that the value is, or else the first. Also whether null is among them."""
        schema = self._resolved(schema)
        members = self._members_of(schema)
        real = [one for one in members if one.get("type") != "null"]
        fitting = [one for one in real if one.get("type") == _JSON_TYPES.get(type(value))]
        return schema | (fitting or real or [{}])[0], len(real) < len(members)

    def _kind(self, schema: Json, value: Any) -> tuple[Kind, list[Any]]:
        is_given = value is not MISSING and value is not None
        own = _JSON_TYPES.get(type(value))
        kind = schema.get("type") or ("number" if own == "integer" else own)
        choices = [True, False] if kind == "boolean" else list(schema.get("enum") or ())
        if choices:
            # A model may have spelt its choice in a way that the tool takes, and the schema doesn't list.
            is_listed = not is_given or any(_is_same(one, value) for one in choices)
            return "choice", choices if is_listed else [*choices, value]
        if isinstance(value, str) and not (value.isprintable() and len(value) < 80):
            return "paragraphs", []
        # A `Decimal` is a number or text. It is sent as text, which loses no digit.
        if {"number", "string"} == {one.get("type") for one in self._members_of(schema)} - {
            "null"
        } and own in (None, "string", "integer", "number"):
            return "decimal", []
        if schema.get("format") == "date" and (not is_given or _is_date(value)):
            return "date", []
        if kind in ("integer", "number") and own not in ("object", "array", "boolean"):
            return "integer" if kind == "integer" else "number", []
        if kind == "string" and (own == "string" or not is_given):
            return "text", []
        if kind == "array" and self._item_type(schema) in ("string", "integer", "number"):
            items = value if is_given else []
            if isinstance(items, list) and all(map(_is_line, items)):
                return "lines", []
        return "json", []


def _is_line(item: Any) -> bool:
    return type(item) in (int, float) or (
        isinstance(item, str) and item == exact(item) and bool(item.strip()) and "\n" not in item
    )


def _is_date(value: Any) -> bool:
    """Whether a browser's date field can hold it. That would show anything else as empty."""
    with contextlib.suppress(ValueError, TypeError):
        return bool(date.fromisoformat(value).isoformat() == value)
    return False
