"""Tools whose arguments may have any name.

LangChain passes a tool's arguments as keywords beside its own, so it would overwrite or drop one called
`config`, `callbacks` or `args`. What ran would then not be what was approved.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from langchain_core.tools import BaseTool
from pydantic import TypeAdapter, validate_call
from pydantic_core import ArgsKwargs, SchemaValidator, core_schema

from steadycrew import compat
from steadycrew.core.base import Json
from steadycrew.crew.gates.values import Fields

TAKEN_NAMES = frozenset({"config", "callbacks", "run_manager", "args", "kwargs", "self"})


class DirectTool(compat.UnparsedTool):
    """Hands `function` all the arguments in one mapping. Its `args_schema` is a JSON Schema.

    If `function` converts its arguments, `bind_arguments` does the same without making the call.
    """

    function: Callable[[Json], Any]
    bind_arguments: Callable[[Json], Json] | None = None
    parameter_names: tuple[str, ...] = ()

    def _run(self, arguments: Json) -> Any:
        return self.function(arguments)


class AsyncDirectTool(DirectTool):
    def _run(self, arguments: Json) -> Any:
        raise NotImplementedError(f"{self.name} is async. Call it with ainvoke.")

    async def _arun(self, arguments: Json) -> Any:
        return await self.function(arguments)


def has_taken_names(function: Callable[..., Any]) -> bool:
    parameters = inspect.signature(function).parameters
    open_ended = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return open_ended or bool(TAKEN_NAMES.intersection(parameters) - {compat.config_parameter(function)})


def direct_tool(function: Callable[..., Any], name: str, description: str, *, is_async: bool) -> BaseTool:
    adapter: TypeAdapter[Any] = TypeAdapter(function)  # type: ignore[arg-type]
    checked, schema = validate_call(function), adapter.json_schema()
    if schema.get("type") != "object":
        raise TypeError("each of its parameters must be one that can be given by name")
    return (AsyncDirectTool if is_async else DirectTool)(
        name=name,
        description=description,
        args_schema=schema,
        function=lambda arguments: checked(**arguments),
        bind_arguments=_binder(adapter.core_schema),
        parameter_names=tuple(inspect.signature(function).parameters),
    )


def _binder(schema: Any) -> Callable[[Json], Json]:
    """Pydantic's validator for a call of the function, less the call itself."""
    call = schema["schema"] if schema["type"] == "definitions" else schema
    arguments = call["arguments_schema"]
    validator = SchemaValidator(core_schema.definitions_schema(arguments, schema.get("definitions", [])))
    aliases = {
        parameter["alias"]: parameter["name"]
        for parameter in arguments.get("arguments_schema", ())
        if isinstance(parameter.get("alias"), str)
    }
    return lambda given: Fields(validator.validate_python(ArgsKwargs((), given))[1], aliases)
