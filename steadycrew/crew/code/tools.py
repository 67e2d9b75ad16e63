"""Turning a user's function into a LangChain tool, and describing a tool for the plan."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Iterable
from typing import Any

from langchain_core.tools import BaseTool, StructuredTool, Tool
from langchain_core.utils.function_calling import convert_to_openai_tool

from steadycrew import compat
from steadycrew.core.base import jsonable
from steadycrew.core.errors import CrewError
from steadycrew.core.secrets import describe
from steadycrew.core.wire.plan import ToolSpec
from steadycrew.crew.code.direct_tools import DirectTool, direct_tool, needs_direct_tool
from steadycrew.crew.code.generators import collecting, collecting_tool
from steadycrew.crew.file.schema import TOOL_NAME


def as_tool(found: Any, source: str) -> BaseTool:
    """Make a tool of a function, a LangChain tool or its class. `source` is the path that it was found at."""
    if isinstance(found, BaseTool):
        return collecting_tool(found)
    try:
        if isinstance(found, type) and issubclass(found, BaseTool):
            return found()
        if not callable(found) or isinstance(found, type):
            raise TypeError(f"it is a {type(found).__name__}, and not a function or a LangChain tool")
        name = getattr(found, "__name__", "")
        name = name if TOOL_NAME.fullmatch(name) else re.split("[:.]", source)[-1]
        description = inspect.getdoc(found) or name.replace("_", " ")
        found = collecting(found)
        awaited = inspect.iscoroutinefunction(inspect.unwrap(found)) or inspect.iscoroutinefunction(found)
        if needs_direct_tool(found):
            return direct_tool(found, name, description, is_async=awaited)
        if awaited:
            return StructuredTool.from_function(coroutine=found, name=name, description=description)
        return StructuredTool.from_function(func=found, name=name, description=description)
    except Exception as error:
        raise CrewError(f'"{source}" can\'t be a tool: {describe(error)}.') from None


def spec_of(tool: BaseTool, source: str) -> ToolSpec:
    """What the plan stores about a tool, and what a model is shown of it."""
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
    if shown := injected_among(tool, parameters.get("properties", ())):
        raise CrewError(
            f'the argument "{shown[0]}" of "{tool.name}" is injected, but its args_schema would let a model'
            " set it. Take it out of that schema."
        )
    return ToolSpec(name=tool.name, description=tool.description, parameters=parameters, source=source)


def without_wording(schema: Any) -> Any:
    """A JSON Schema without its descriptions, titles and examples.

    A deploy may reword a tool while a turn is under way. Comparing these tells whether it changed more.
    """
    if isinstance(schema, list):
        return [without_wording(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    kept = {}
    for key, value in schema.items():
        if key == "properties" and isinstance(value, dict):
            # These keys are the names of arguments, and one may well be called "description".
            kept[key] = {name: without_wording(rule) for name, rule in value.items()}
        elif key not in ("description", "title", "examples"):
            kept[key] = without_wording(value)
    return kept


def is_async(tool: BaseTool) -> bool:
    if isinstance(tool, StructuredTool | Tool):
        return tool.coroutine is not None
    return type(tool)._arun is not BaseTool._arun


def body_of(tool: BaseTool) -> Callable[..., Any]:
    function = tool.coroutine or tool.func if isinstance(tool, StructuredTool | Tool) else None
    return function or (tool._arun if is_async(tool) else tool._run)


def injected_among(tool: BaseTool, names: Iterable[str]) -> list[str]:
    """Those of `names` that the tool marks as injected, and that a model must therefore never set."""
    return sorted(compat.injected_annotations(body_of(tool), tool.args_schema).keys() & names)
