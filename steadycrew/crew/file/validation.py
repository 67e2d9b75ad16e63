"""Checking YAML data against a model, and wording what is wrong with it."""

from __future__ import annotations

from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from steadycrew.core.base import sentence
from steadycrew.core.suggestions import nearest
from steadycrew.crew.file.problems import Place, Problems

Model = TypeVar("Model", bound=BaseModel)

EMPTY = "it is empty. Give it a value or remove it, and check the indentation of the lines below it."
# Keys that people bring from other frameworks, and what to say in place of "unknown key".
_NOT_OFFERED = {
    "api_key": "a key doesn't belong in this file. Put it in the environment, and name it in api_key_env.",
}
# What each of Pydantic's type errors expected, in the terms of YAML.
_SHAPES = {
    "model_type": "a mapping of keys and values",
    "model_attributes_type": "a mapping of keys and values",
    "dict_type": "a mapping of keys and values",
    "list_type": "a list",
    "string_type": "text (put it in quotes)",
    "bool_parsing": "true or false",
    "bool_type": "true or false",
}


def validated(model: type[Model], data: Any, problems: Problems, *, at: Place = ()) -> Model | None:
    """Check `data`, which is `at` a place in its file, against `model`, and add each fault to `problems`.

    The faulty keys are then removed from `data`. If the rest is valid it is returned, so that later checks
    can still find their faults. Otherwise the result is None.
    """
    try:
        return model.model_validate(data)
    except ValidationError as failure:
        errors = failure.errors()
    places = [_place(data, error) for error in errors]
    for error, place in zip(errors, places, strict=True):
        problems.add((*at, *place), _wording(model, error))
    for place in places:
        _remove(data, place)
    try:
        return model.model_validate(data)
    except ValidationError:
        return None


def _place(data: Any, error: ErrorDetails) -> Place:
    """Where the error is in the file. Pydantic's own location also names union members, so drop those."""
    place: list[str | int] = []
    for part in error["loc"]:
        in_list = isinstance(data, list) and isinstance(part, int) and part < len(data)
        if in_list or (isinstance(data, dict) and part in data):
            place.append(part)
            data = data[part]
    return tuple(place)


def _remove(data: Any, place: Place) -> None:
    try:
        for part in place[:-1]:
            data = data[part]
        # A whole agent is never removed, or each mention of its name would be reported as another fault.
        if place and isinstance(data, dict) and place[:-1] != ("agents",):
            del data[place[-1]]
    except (KeyError, IndexError, TypeError):
        pass


def _wording(model: type[BaseModel], error: ErrorDetails) -> str:
    kind = error["type"]
    given = error["input"]
    last = str(error["loc"][-1]) if error["loc"] else ""
    context = error.get("ctx", {})
    if kind == "extra_forbidden":
        if last in _NOT_OFFERED:
            return _NOT_OFFERED[last]
        return f'unknown key "{last}".' + nearest(last, _keys_at(model, error["loc"][:-1]))
    if kind == "missing":
        return f'the key "{last}" is missing.'
    if kind == "union_tag_not_found":
        return 'the key "type" is missing.'
    if kind in ("literal_error", "union_tag_invalid"):
        # Pydantic gives the choices as prose, with each one in single quotes.
        choices = str(context.get("expected") or context.get("expected_tags")).split("'")[1::2]
        value = str(context.get("tag", given))
        return f'"{value:.80}" is not a choice here.' + nearest(value, choices)
    if given is None:
        return EMPTY
    if kind in _SHAPES:
        return f"this must be {_SHAPES[kind]}, not {given!r:.80}."
    if kind == "value_error":
        return sentence(str(context["error"]))
    if kind == "too_short" and given == []:
        return "this list is empty. Add an item, or leave the key out."
    return f"{error['msg'].replace('Input should', 'this must')}, not {given!r:.80}."


def _keys_at(model: type[BaseModel], location: tuple[str | int, ...]) -> list[str]:
    """The keys that are allowed at `location`, for suggesting one."""
    models = [model]
    for part in location:
        fields = [
            field for one in models for name, field in one.model_fields.items() if part in (name, field.alias)
        ]
        models = [found for field in fields for found in _models_in(field.annotation)] or models
    return [field.alias or name for one in models for name, field in one.model_fields.items()]


def _models_in(annotation: Any) -> list[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return [annotation]
    return [model for argument in get_args(annotation) for model in _models_in(argument)]
