"""The form that values take inside a gate's expression.

Numbers, dates and times stay as they are. Models, dataclasses and mappings become `Fields`, and other
collections become lists. Enums, UUIDs, paths and the like become the text or number that they stand for,
and keep their attributes. So the rules of comparison have only a few kinds of value to know about.
"""

from __future__ import annotations

import dataclasses
from collections import deque
from collections.abc import ItemsView, Iterator, Mapping, Set, ValuesView
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from typing import Any, NoReturn

from pydantic import BaseModel, RootModel
from pydantic.v1 import BaseModel as BaseModelV1

from steadycrew.core.base import jsonable

# A language model writes these as text in its JSON, and the tool's schema then converts them.
WRITTEN_AS_TEXT = (Decimal, Fraction, date, time, timedelta)


class NoHonestAnswer(ValueError):
    """The gate can't be answered without guessing what the values mean, so a person is asked."""


class Fields(dict[str, Any]):
    """Values by name. A field with an alias is listed once, but can be looked up under either name."""

    def __init__(
        self, values: Mapping[str, Any], other_names: Mapping[Any, str] | None = None, source: Any = None
    ) -> None:
        super().__init__(values)
        # For each alias, the name under which its value is listed.
        self.other_names = dict(other_names or {})
        # The object that the values were read from, if any. A gate can read its properties.
        self.source = source

    def __missing__(self, name: Any) -> Any:
        if super().__contains__(listed := self.other_names.get(name)):
            return self[str(listed)]
        raise KeyError(name)

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or super().__contains__(self.other_names.get(name))

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401


class Unordered(list[Any]):
    """The items of a set. It is a list, so that filters work on it, but its order never counts."""


class Unknown:
    """A value that can't be known before the tool runs. Any use of it raises."""

    def __init__(self, why: str) -> None:
        self._why = why

    def refuse(self, *_: Any) -> NoReturn:
        raise NoHonestAnswer(self._why)

    __bool__ = __eq__ = __hash__ = __str__ = __iter__ = __getitem__ = refuse


class StandIn:
    """Text or a number that stands for `source`, such as a member of an enum or a URL."""

    source: Any


# For each plain type, a subclass of it that can also carry a `source`.
_STAND_INS = {kind: type(kind.__name__, (kind, StandIn), {}) for kind in (str, int, float, Decimal)}


def fields_of(model: Any) -> Fields:
    """The fields of a Pydantic model or a dataclass, with their values as they are."""
    aliases: dict[str, list[Any]]
    if isinstance(model, BaseModel):
        kind = type(model)
        aliases = {
            name: [field.serialization_alias, field.alias, field.validation_alias]
            for name, field in kind.model_fields.items()
        }
        aliases |= {name: [field.alias] for name, field in kind.model_computed_fields.items()}
        extra = model.model_extra or {}
    elif isinstance(model, BaseModelV1):
        aliases = {name: [field.alias] for name, field in model.__fields__.items()}
        extra = {name: value for name, value in model if name not in aliases}
    else:
        aliases, extra = {field.name: [None] for field in dataclasses.fields(model)}, {}
    listed = {name: others[0] or name for name, others in aliases.items()}
    other_names = {
        other: listed[name]
        for name, others in aliases.items()
        for other in (*others, name)
        if isinstance(other, str)
    }
    # An extra key must never hide the declared field that has the same name.
    extra = {name: value for name, value in extra.items() if name not in other_names}
    return Fields({listed[name]: getattr(model, name) for name in aliases} | extra, other_names, model)


def for_gate(value: Any) -> Any:
    """`value`, and all within it, in the form described at the top of this file."""
    if isinstance(value, Enum):
        return _standing_for(value, for_gate(value.value))
    if value is None or isinstance(value, (str, int, float, Unknown, Unordered, *WRITTEN_AS_TEXT)):
        return value
    if isinstance(value, RootModel):
        return _standing_for(value, for_gate(value.root))
    if isinstance(value, BaseModel | BaseModelV1) or dataclasses.is_dataclass(type(value)):
        value = fields_of(value)
    if isinstance(value, Fields):
        return Fields({name: for_gate(item) for name, item in value.items()}, value.other_names, value.source)
    if isinstance(value, Mapping):
        names = {key: str(jsonable(key)) for key in value}
        return Fields({names[key]: for_gate(item) for key, item in value.items()}, names)
    if isinstance(value, list | tuple | deque):
        return [for_gate(item) for item in value]
    if isinstance(value, Set):
        return Unordered(for_gate(item) for item in value)
    if isinstance(value, Iterator):
        return Unknown("reading an iterator would use it up")
    if hasattr(value, "get_secret_value"):
        return for_gate(value.get_secret_value())
    try:
        return _standing_for(value, jsonable(value))
    except ValueError:
        return value


def _standing_for(source: Any, plain: Any) -> Any:
    if type(plain) not in _STAND_INS:
        return plain
    stand_in = _STAND_INS[type(plain)](plain)
    stand_in.source = source
    return stand_in


def json_text(value: Any) -> Any:
    """A `Decimal`, date or time as the text that JSON has for it. Any other value as it is."""
    if isinstance(value, Decimal):
        return str(value)
    return jsonable(value) if isinstance(value, WRITTEN_AS_TEXT) else value


def with_json_text(value: Any) -> Any:
    """Apply `json_text` to every value within a collection."""
    if isinstance(value, dict):
        return {name: with_json_text(item) for name, item in value.items()}
    if isinstance(value, list | Iterator | ValuesView | ItemsView):
        return [with_json_text(item) for item in value]
    if isinstance(value, tuple):
        return tuple(with_json_text(item) for item in value)
    return json_text(value)
