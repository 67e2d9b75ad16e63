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

_NAMES_LANGCHAIN_USES = frozenset({"config", "callbacks", "run_manager", "args", "kwargs", "self"})


class DirectTool(compat.UnparsedTool):
    """A tool that hands `function` all the arguments in one mapping. Its `args_schema` is a JSON Schema."""

    function: Callable[[Json], Any]
    # Converts the arguments as `function` will, without calling it. None if `function` converts nothing.
    bind_arguments: Callable[[Json], Json] | None = None
    # The Python names of the parameters. The schema has their aliases instead, where they have any.
    parameter_names: tuple[str, ...] = ()

    def _run(self, arguments: Json) -> Any:
        return self.function(arguments)


class AsyncDirectTool(DirectTool):
    def _run(self, arguments: Json) -> Any:
        raise NotImplementedError(f"{self.name} is async. Call it with ainvoke.")

    async def _arun(self, arguments: Json) -> Any:
        return await self.function(arguments)


def needs_direct_tool(function: Callable[..., Any]) -> bool:
    """Whether an argument of `function` could have a name that LangChain uses for itself."""
    parameters = inspect.signature(function).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return True
    # A parameter that is annotated as a RunnableConfig is meant for LangChain to fill.
    own = set(parameters) - {compat.config_parameter(function)}
    return bool(own & _NAMES_LANGCHAIN_USES)


def direct_tool(function: Callable[..., Any], name: str, description: str, *, is_async: bool) -> BaseTool:
    if injected := next(iter(compat.injected_annotations(function)), compat.config_parameter(function)):
        raise TypeError(
            f'"{injected}" can\'t be injected into a function that has **kwargs, or a parameter with a name'
            f" that LangChain uses ({', '.join(sorted(_NAMES_LANGCHAIN_USES))}). Remove or rename that"
            " parameter, or read the value from tool_context()"
        )
    adapter: TypeAdapter[Any] = TypeAdapter(function)  # type: ignore[arg-type]
    checked = validate_call(function)
    schema = adapter.json_schema()
    if schema.get("type") != "object":
        raise TypeError("each of its parameters must be one that can be given by name")
    tool_class = AsyncDirectTool if is_async else DirectTool
    return tool_class(
        name=name,
        description=description,
        args_schema=schema,
        function=lambda arguments: checked(**arguments),
        bind_arguments=_binder(adapter.core_schema),
        parameter_names=tuple(inspect.signature(function).parameters),
    )


def _binder(schema: Any) -> Callable[[Json], Json]:
    """Make a function that validates a call's arguments, and stops short of making the call.

    `schema` is Pydantic's core schema of the function, which would do both.
    """
    call = schema["schema"] if schema["type"] == "definitions" else schema
    arguments = call["arguments_schema"]
    validator = SchemaValidator(core_schema.definitions_schema(arguments, schema.get("definitions", [])))
    aliases = {
        parameter["alias"]: parameter["name"]
        for parameter in arguments.get("arguments_schema", ())
        if isinstance(parameter.get("alias"), str)
    }

    def bind(given: Json) -> Json:
        _, keywords = validator.validate_python(ArgsKwargs((), given))
        return Fields(keywords, aliases)

    return bind
