"""Decoding the arguments that a model has sent as JSON inside a string, such as "[1, 2]" for a list."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from steadycrew.core.base import Json, strict_json

_TYPE_NAMES = {
    dict: "object",
    list: "array",
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    type(None): "null",
}
_ANY_TYPE = frozenset(_TYPE_NAMES.values())


def decoded_arguments(schema: Json, args: Json) -> Json:
    """A string is decoded, at any depth, only where `schema` allows no string and allows what it holds."""
    return dict(_decoded(args, [schema], schema))


def _decoded(value: Any, rules: list[Any], root: Json) -> Any:
    """`value` may fit any of `rules`. With none, the schema says nothing of it."""
    options = [option for rule in rules for option in _options(rule, root, ())]
    if not options:
        return value
    if isinstance(value, str):
        allowed = frozenset().union(*map(_types, options))
        value = value if "string" in allowed else _parsed(value, allowed)
    if isinstance(value, dict):
        objects = [option for option in options if "object" in _types(option)]
        return {
            name: _decoded(item, [rule for one in objects for rule in _of_field(one, name)], root)
            for name, item in value.items()
        }
    if isinstance(value, list):
        arrays = [option for option in options if "array" in _types(option)]
        return [_decoded(item, [_of_item(one, at) for one in arrays], root) for at, item in enumerate(value)]
    return value


def _parsed(text: str, allowed: frozenset[str]) -> Any:
    value: Any = text
    try:
        while isinstance(value, str):  # It may have been encoded more than once.
            source, value = value, strict_json(value)
    except ValueError:
        return text
    # A number that is too large for a float is read as None.
    is_lost = value is None and source.strip() != "null"
    return value if _TYPE_NAMES[type(value)] in allowed and not is_lost else text


def _options(rule: Any, root: Json, followed: tuple[str, ...]) -> Iterator[Json]:
    """The plain schemas that `rule` stands for. An empty one allows anything."""
    if not isinstance(rule, dict):
        yield from [{}] if rule else []
    elif isinstance(reference := rule.get("$ref"), str):
        if reference not in followed:
            yield from _options(_resolved(reference, root), root, (*followed, reference))
    elif "type" in rule or "properties" in rule or not rule.keys() & {"anyOf", "oneOf", "allOf"}:
        yield rule
    elif "allOf" in rule:
        parts = [option for part in rule["allOf"] for option in _options(part, root, followed)]
        yield from [part for part in parts if _types(part) != _ANY_TYPE] or [{}]
    else:
        for part in rule.get("anyOf") or rule.get("oneOf") or ():
            yield from _options(part, root, followed)


def _resolved(reference: str, root: Json) -> Any:
    """What a reference within the schema points to. Any other is taken to allow anything."""
    found: Any = root if reference.startswith("#") else {}
    for name in reference.split("/")[1:]:
        found = found.get(name, {}) if isinstance(found, dict) else {}
    return found


def _types(rule: Json) -> frozenset[str]:
    if declared := rule.get("type"):
        names = frozenset(map(str, declared if isinstance(declared, list) else [declared]))
        return names | {"integer"} if "number" in names else names
    values = [rule["const"]] if "const" in rule else rule.get("enum")
    return frozenset(_TYPE_NAMES[type(value)] for value in values) if isinstance(values, list) else _ANY_TYPE


def _of_field(rule: Json, name: str) -> list[Any]:
    fields = rule.get("properties")
    if not isinstance(fields, dict):
        return [rule.get("additionalProperties", True)]
    # In a union of models, those that don't have the field have no say in it.
    return [fields.get(name, rule.get("additionalProperties", False))]


def _of_item(rule: Json, index: int) -> Any:
    first, rest = rule.get("prefixItems"), rule.get("items", True)
    if isinstance(rest, list):  # A tuple, as older drafts of JSON Schema write it.
        first, rest = rest, True
    return first[index] if isinstance(first, list) and index < len(first) else rest
