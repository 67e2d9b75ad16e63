"""Turning functions into tools, describing tools, and checking arguments against them."""

from __future__ import annotations

import inspect
import re
from collections.abc import Collection
from functools import lru_cache
from typing import Any

import jsonschema
from langchain_core.tools import BaseTool, StructuredTool, Tool
from langchain_core.utils.function_calling import convert_to_openai_tool
from langchain_core.utils.pydantic import get_fields
from pydantic import AliasChoices, AliasPath, BaseModel, ValidationError, create_model
from pydantic.v1 import ValidationError as ValidationErrorV1
from pydantic.v1 import create_model as create_model_v1

from steadycrew.core.base import Json, jsonable
from steadycrew.core.errors import CrewError
from steadycrew.core.secrets import describe
from steadycrew.core.suggestions import nearest
from steadycrew.core.wire.plan import ToolSpec
from steadycrew.crew.code.direct_tools import DirectTool, direct_tool, has_taken_names
from steadycrew.crew.gates.values import Fields, Unknown, fields_of

TOOL_NAME = re.compile(r"[a-zA-Z0-9_-]{1,64}")
# What LangChain calls the one argument of a `Tool`: to a model, and in a graph.
SINGLE_INPUT_NAMES = ("__arg1", "tool_input")


def as_tool(found: Any, source: str) -> BaseTool:
    if isinstance(found, BaseTool):
        return found
    try:
        if isinstance(found, type) and issubclass(found, BaseTool):
            return found()
        if not callable(found) or isinstance(found, type):
            raise TypeError(f"it is a {type(found).__name__}, and not a function or a LangChain tool")
        name = getattr(found, "__name__", "")
        name = name if TOOL_NAME.fullmatch(name) else re.split("[:.]", source)[-1]
        description = inspect.getdoc(found) or name.replace("_", " ")
        awaited = inspect.iscoroutinefunction(inspect.unwrap(found)) or inspect.iscoroutinefunction(found)
        if has_taken_names(found):
            return direct_tool(found, name, description, is_async=awaited)
        if awaited:
            return StructuredTool.from_function(coroutine=found, name=name, description=description)
        return StructuredTool.from_function(func=found, name=name, description=description)
    except Exception as error:
        raise CrewError(f'"{source}" can\'t be a tool: {describe(error)}.') from None


def spec_of(tool: BaseTool, source: str) -> ToolSpec:
    if not TOOL_NAME.fullmatch(tool.name):
        raise CrewError(
            f'providers refuse the tool name "{tool.name}". Use at most 64 letters, digits, _ and -.'
        )
    try:
        function = convert_to_openai_tool(tool)["function"]
        parameters = jsonable(function.get("parameters") or {"type": "object", "properties": {}})
    except Exception as error:
        raise CrewError(f'the arguments of "{tool.name}" have no JSON Schema: {describe(error)}.') from None
    if "config" in parameters.get("properties", ()) and not isinstance(tool, DirectTool):
        raise CrewError(
            f'LangChain would drop the argument "config" of "{tool.name}". Rename it, or list the'
            " plain function."
        )
    return ToolSpec(name=tool.name, description=tool.description, parameters=parameters, source=source)


def signature(schema: Any, *, names: bool = False) -> Any:
    """A schema without its wording, which may change while a turn is under way."""
    if isinstance(schema, list):
        return [signature(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    return {
        key: signature(value, names=key == "properties" and not names)
        for key, value in schema.items()
        if names or key not in ("description", "title", "examples")
    }


def is_async(tool: BaseTool) -> bool:
    if isinstance(tool, StructuredTool | Tool):
        return tool.coroutine is not None
    return type(tool)._arun is not BaseTool._arun


def checked_arguments(tool: BaseTool, args: Json) -> Json:
    """The arguments as the tool will get them: with their types, after validators, defaults included.

    `args` may hold any Python objects, and is left as it is. Raises ValueError if the tool won't take them.
    """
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
    """Nothing converts the arguments of such a tool, so it gets them as they are."""
    try:
        check_against(schema, args)
    except ValueError:
        # A graph may pass a date where the schema says text.
        check_against(schema, jsonable(args))
    return defaults_of(schema) | args


def defaults_of(schema: Json) -> Json:
    return {
        name: rule["default"]
        for name, rule in schema.get("properties", {}).items()
        if isinstance(rule, dict) and "default" in rule
    }


def _checked_by_model(tool: BaseTool, shown: Any, args: Json) -> Json:
    """`shown` is the schema that a model is shown. It lacks validators, aliases and injected arguments."""
    own: Any = tool.args_schema or shown
    injected = frozenset(get_fields(own)) - set(get_fields(shown))
    # An injected argument is the program's to give, and never the caller's.
    known = names_in(own, leaving_out=injected)
    refused = (names_in(own) - known) & set(args) if is_open_ended(own) else set(args) - known
    if unknown := sorted(refused):
        raise ValueError(f'it has no argument "{unknown[0]}".{nearest(unknown[0], known)}'.rstrip("."))
    try:
        checked = _validated(_without_injected(own, injected) if injected else own, args)
    except Exception as error:
        if not injected:
            raise
        # The fault may be only that a validator needs an injected argument. Then the call may be fine,
        # but what the validator would make of the others isn't known.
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
def _without_injected(schema: Any, names: frozenset[str]) -> Any:
    """The tool's schema, validators included, for a call whose injected arguments aren't at hand."""
    missing = Unknown("an injected argument isn't known yet")
    fields: Json = dict.fromkeys(names, (Any, missing))
    create: Any = create_model if issubclass(schema, BaseModel) else create_model_v1
    return create(schema.__name__, __base__=schema, **fields)


def _copied(value: Any) -> Any:
    """A validator may change the lists and dicts that it is given, and the tool will run it once more."""
    if type(value) is dict:
        return {key: _copied(item) for key, item in value.items()}
    return [_copied(item) for item in value] if type(value) is list else value


def is_open_ended(schema: Any) -> bool:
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
    validator = jsonschema.validators.validator_for(schema)(schema)
    if error := jsonschema.exceptions.best_match(validator.iter_errors(value)):
        place = ".".join(str(part) for part in error.absolute_path)
        raise ValueError(f"{place}: {error.message:.500}" if place else f"{error.message:.500}")


def validation_text(error: ValidationError | ValidationErrorV1) -> str:
    return "; ".join(
        f"{'.'.join(map(str, one['loc']))}: {one['msg']}".lstrip(": ") for one in error.errors()[:10]
    )
