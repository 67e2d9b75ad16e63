"""Turning functions into tools, describing tools, and checking arguments against them."""

from __future__ import annotations

import inspect
import re
from typing import Any

import jsonschema
from langchain_core.tools import BaseTool, StructuredTool, Tool
from langchain_core.utils.function_calling import convert_to_openai_tool
from pydantic import BaseModel, ValidationError

from steadycrew.core.base import Json, jsonable
from steadycrew.core.errors import CrewError
from steadycrew.core.plan import ToolSpec
from steadycrew.core.secrets import describe
from steadycrew.crew.direct_tools import DirectTool, direct_tool, has_taken_names
from steadycrew.crew.problems import nearest

TOOL_NAME = re.compile(r"[a-zA-Z0-9_-]{1,64}")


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
    """The arguments as the tool will get them, defaults included. Raises ValueError if it won't take them."""
    schema = tool.tool_call_schema
    if isinstance(tool, Tool) and tool.args_schema is None:
        if len(args) != 1:
            raise ValueError("it takes exactly one argument")
        return args
    if isinstance(schema, dict):
        check_against(schema, args)
        return {
            name: rule["default"] for name, rule in schema.get("properties", {}).items() if "default" in rule
        } | args
    if not issubclass(schema, BaseModel):
        return args
    # The model-facing schema leaves out validators, so the tool's own is better where it has no more fields.
    full = tool.args_schema
    if (
        isinstance(full, type)
        and issubclass(full, BaseModel)
        and set(full.model_fields) == set(schema.model_fields)
    ):
        schema = full
    known = {alias for name, field in schema.model_fields.items() for alias in (name, field.alias) if alias}
    open_ended = "kwargs" in known or schema.model_config.get("extra") == "allow"
    if not open_ended and (unknown := sorted(set(args) - known)):
        raise ValueError(f'it has no argument "{unknown[0]}".{nearest(unknown[0], known)}'.rstrip("."))
    try:
        return dict(jsonable(schema.model_validate(args).model_dump(by_alias=True)))
    except ValidationError as error:
        raise ValueError(validation_text(error)) from None


def check_against(schema: Json, value: Any) -> None:
    validator = jsonschema.validators.validator_for(schema)(schema)
    if error := jsonschema.exceptions.best_match(validator.iter_errors(value)):
        place = ".".join(str(part) for part in error.absolute_path)
        raise ValueError(f"{place}: {error.message:.500}" if place else f"{error.message:.500}")


def validation_text(error: ValidationError) -> str:
    return "; ".join(
        f"{'.'.join(map(str, one['loc']))}: {one['msg']}".lstrip(": ") for one in error.errors()[:10]
    )
