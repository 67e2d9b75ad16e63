"""Checking a call's arguments against its tool's schema, without making the call."""

from __future__ import annotations

from collections.abc import Collection
from functools import lru_cache
from typing import Any

import jsonschema
from langchain_core.tools import BaseTool, Tool
from langchain_core.utils.pydantic import get_fields
from pydantic import AliasChoices, AliasPath, BaseModel, ValidationError, create_model
from pydantic.v1 import ValidationError as ValidationErrorV1
from pydantic.v1 import create_model as create_model_v1

from steadycrew.compat import SINGLE_INPUT_NAME
from steadycrew.core.base import Json, jsonable
from steadycrew.core.suggestions import nearest
from steadycrew.crew.code.direct_tools import DirectTool
from steadycrew.crew.code.tools import injected_among
from steadycrew.crew.gates.values import Fields, Unknown, fields_of

# A LangChain `Tool` with no schema takes one argument. A model is shown it under the first of these names,
# and a graph's code passes it under the second.
SINGLE_INPUT_NAMES = (SINGLE_INPUT_NAME, "tool_input")


def checked_arguments(tool: BaseTool, args: Json) -> Json:
    """The arguments as the tool will get them: with their types, after validators, defaults included.

    `args` may hold any Python objects, and is left as it is. Raises ValueError if the tool won't take them.
    """
    if injected := injected_among(tool, args):
        raise ValueError(f'it has no argument "{injected[0]}"')
    schema = tool.tool_call_schema
    if isinstance(tool, Tool) and tool.args_schema is None:
        if len(args) != 1:
            raise ValueError("it takes exactly one argument")
        return Fields(args, dict.fromkeys(SINGLE_INPUT_NAMES, next(iter(args))))
    try:
        if isinstance(tool, DirectTool) and tool.bind_arguments:
            return tool.bind_arguments(_copied(args))
        if isinstance(schema, dict):
            return _checked_by_json_schema(schema, args)
        return _checked_by_model(tool, schema, args)
    except (ValidationError, ValidationErrorV1) as error:
        raise ValueError(validation_text(error)) from None


def _checked_by_json_schema(schema: Json, args: Json) -> Json:
    """A tool with a JSON Schema gets its arguments unconverted, so only the defaults are added."""
    try:
        check_against(schema, args)
    except ValueError:
        # A graph's code may pass a Python object, such as a date, where the schema asks for its JSON form.
        check_against(schema, jsonable(args))
    return defaults_of(schema) | args


def defaults_of(schema: Json) -> Json:
    return {
        name: rule["default"]
        for name, rule in schema.get("properties", {}).items()
        if isinstance(rule, dict) and "default" in rule
    }


def _checked_by_model(tool: BaseTool, shown: Any, args: Json) -> Json:
    """Check the arguments of a tool whose schema is a Pydantic model.

    `shown` is the schema that a language model is shown. It lacks the validators, aliases and injected
    arguments of the tool's own schema, so the tool's own is used wherever it can be.
    """
    own: Any = tool.args_schema or shown
    injected = frozenset(get_fields(own)) - set(get_fields(shown))
    # An injected argument, such as a graph's state, is filled in by LangGraph. No alias may set one either.
    known = names_in(own, leaving_out=injected)
    refused = set(args) - known
    if is_open_ended(own):
        refused &= names_in(own)  # Any other name is welcome, so only the injected ones are refused.
    if unknown := sorted(refused):
        raise ValueError(f'it has no argument "{unknown[0]}".{nearest(unknown[0], known)}'.rstrip("."))
    try:
        checked = _validated(_with_injected_unknown(own, injected) if injected else own, args)
    except Exception as error:
        if not injected:
            raise
        # A validator may have failed only because it needs an injected argument. The call may then be
        # valid, but we can't know the values that the tool will get, so a gate that reads them will ask.
        unknown_value = Unknown(f"the validators of {tool.name} can't be run first: {type(error).__name__}")
        return dict.fromkeys(_validated(shown, args), unknown_value)
    for name in injected:
        del checked[name]
    if tool.args_schema is None:
        # LangChain converts nothing for a tool that declares no schema.
        checked.update(args)
    return checked


def _validated(schema: Any, args: Json) -> Fields:
    validate = schema.model_validate if issubclass(schema, BaseModel) else schema.parse_obj
    return fields_of(validate(_copied(args)))


@lru_cache(maxsize=1024)
def _with_injected_unknown(schema: Any, names: frozenset[str]) -> Any:
    """A subclass of `schema`, with its validators, in which the fields `names` default to `Unknown`."""
    missing = Unknown("an injected argument isn't known yet")
    fields: Json = dict.fromkeys(names, (Any, missing))
    create: Any = create_model if issubclass(schema, BaseModel) else create_model_v1
    return create(schema.__name__, __base__=schema, **fields)


def _copied(value: Any) -> Any:
    """Copy lists and dicts. A validator may change them in place, and runs again when the tool does."""
    if type(value) is dict:
        return {key: _copied(item) for key, item in value.items()}
    return [_copied(item) for item in value] if type(value) is list else value


def is_open_ended(schema: Any) -> bool:
    """Whether a Pydantic model takes arguments of any name."""
    extra = schema.model_config.get("extra") if issubclass(schema, BaseModel) else schema.__config__.extra
    return extra == "allow" or "kwargs" in get_fields(schema)


def names_in(schema: Any, leaving_out: Collection[str] = ()) -> set[str]:
    """The names and aliases of a Pydantic model's fields."""
    names: list[Any] = []
    for name, field in get_fields(schema).items():
        if name in leaving_out:
            continue
        alias = getattr(field, "validation_alias", None)
        names += [name, field.alias, getattr(field, "serialization_alias", None)]
        names += alias.choices if isinstance(alias, AliasChoices) else [alias]
    return {str(name.path[0]) if isinstance(name, AliasPath) else name for name in names if name}


def check_against(schema: Json, value: Any) -> None:
    """Raise ValueError, with the most relevant fault, if `value` doesn't fit the JSON Schema."""
    validator = jsonschema.validators.validator_for(schema)(schema)
    if error := jsonschema.exceptions.best_match(validator.iter_errors(value)):
        place = ".".join(str(part) for part in error.absolute_path)
        raise ValueError(f"{place}: {error.message:.500}" if place else f"{error.message:.500}")


def validation_text(error: ValidationError | ValidationErrorV1) -> str:
    return "; ".join(
        f"{'.'.join(map(str, one['loc']))}: {one['msg']}".lstrip(": ") for one in error.errors()[:10]
    )
