"""What a tool that was written for a LangGraph graph needs, and which of that an `llm` agent can't give."""

from __future__ import annotations

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import CodeType
from typing import Any, Literal, get_args, get_origin

from langchain_core.tools import BaseTool, InjectedToolCallId, StructuredTool, Tool
from langgraph.config import get_store, get_stream_writer
from langgraph.prebuilt import InjectedState, InjectedStore, ToolRuntime
from langgraph.runtime import get_runtime
from langgraph.types import Command, interrupt
from pydantic import PydanticUserError, TypeAdapter, ValidationError

from steadycrew import compat
from steadycrew.authoring.agents import OrchestratorState
from steadycrew.crew.code.generators import yields
from steadycrew.crew.code.tools import body_of

USE_A_GRAPH = "Give the tool to a graph agent"
# These look for the running graph, and an `llm` agent is none. Each has what to do in its place.
GRAPH_FUNCTIONS: dict[Callable[..., Any], str] = {
    interrupt: "have a person approve the call, with `approval` in the policy",
    get_store: "take a `ToolRuntime`, and use its `store`",
    get_stream_writer: "take a `ToolRuntime`, whose `stream_writer` does nothing here",
    get_runtime: "take a `ToolRuntime`",
}
_STATE_KEYS = frozenset(OrchestratorState.__annotations__)


@dataclass(frozen=True)
class Injected:
    """A parameter that the model isn't shown, and that whoever runs the tool must fill."""

    name: str
    # "other" is for the tool's own `InjectedToolArg`, which only the code that calls it can fill.
    kind: Literal["runtime", "state", "store", "call_id", "other"]
    annotation: Any
    is_required: bool
    # With `InjectedState("key")`, that key.
    state_key: str | None = None


def injected_parameters(tool: BaseTool) -> list[Injected]:
    body = body_of(tool)
    found = []
    for name, annotation in compat.injected_annotations(body, tool.args_schema).items():
        parameter = inspect.signature(body).parameters.get(name)
        is_required = parameter is not None and parameter.default is parameter.empty
        marks = get_args(annotation)[1:]
        state_key = next((mark.field for mark in marks if isinstance(mark, InjectedState)), None)
        found.append(Injected(name, _kind(annotation), annotation, is_required, state_key))
    return found


def why_not_callable(tool: BaseTool) -> str | None:
    """Why an `llm` agent can't call the tool at all, with the remedy."""
    for parameter in injected_parameters(tool):
        if parameter.kind == "other" and parameter.is_required:
            return (
                f'{tool.name} needs its caller to inject "{parameter.name}", which an llm agent can\'t do.'
                f" {USE_A_GRAPH}, give the parameter a default, or read the value from tool_context()."
            )
        if missing := sorted(_state_keys_needed(parameter) - _STATE_KEYS):
            return f"{tool.name} {lacks_state(missing[0])}"
    if needs_call_id(tool) and yields(body_of(tool)) and not isinstance(tool, StructuredTool | Tool):
        return f"{tool.name} yields, and LangChain would never run its code. Have it return a list instead."
    return None


def doubts_about(tool: BaseTool) -> Iterator[str]:
    """What the tool's code seems to do that needs a graph."""
    named = list(_named_by(body_of(tool), set()))
    for function in GRAPH_FUNCTIONS:
        if any(value is function for value in named):
            yield f"{tool.name} {needs_graph(function)}"
    if any(value is Command for value in named):
        yield (
            f"if {tool.name} returns a Command, an llm agent uses only its messages. {USE_A_GRAPH} for `goto`"
            " and other updates."
        )


def _named_by(function: Callable[..., Any], seen: set[CodeType]) -> Iterator[Any]:
    """The objects that a function's code names. It follows the names of functions in the same module."""
    function = inspect.unwrap(function)
    if not hasattr(function, "__code__") or function.__code__ in seen:
        return
    seen.add(function.__code__)
    names = set(_names_in(function.__code__))
    # `sys.modules` is for an import inside the function.
    values = [function.__globals__.get(name, sys.modules.get(name)) for name in names]
    for _ in range(2):  # As deep as `langgraph.types.interrupt`.
        values += [vars(module).get(name) for module in filter(inspect.ismodule, values) for name in names]
    for value in [*values, *inspect.getclosurevars(function).nonlocals.values()]:
        yield value
        if inspect.isfunction(value) and value.__module__ == function.__module__:
            yield from _named_by(value, seen)


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _names_in(inner)


def needs_graph(function: Callable[..., Any]) -> str:
    remedy = GRAPH_FUNCTIONS[function]
    return f"calls {function.__name__}(), which works only in a graph. {USE_A_GRAPH}, or {remedy}."


def lacks_state(key: str) -> str:
    return (
        f"reads \"{key}\" from a graph's state, and an llm agent's state has no such key. {USE_A_GRAPH}, or"
        " keep the value in a slot."
    )


def needs_call_id(tool: BaseTool) -> bool:
    """LangChain marks a result as an error only when it is given the call's id."""
    return bool(tool.handle_tool_error) or any(one.kind == "call_id" for one in injected_parameters(tool))


def _kind(annotation: Any) -> Literal["runtime", "state", "store", "call_id", "other"]:
    def is_marked(mark: type) -> bool:
        return any(one is mark or isinstance(one, mark) for one in get_args(annotation)[1:])

    if (get_origin(annotation) or annotation) is ToolRuntime:
        return "runtime"
    if is_marked(InjectedState):
        return "state"
    if is_marked(InjectedStore):
        return "store"
    return "call_id" if is_marked(InjectedToolCallId) else "other"


def _state_keys_needed(parameter: Injected) -> set[str]:
    if parameter.kind != "state":
        return set()
    if parameter.state_key:
        return {parameter.state_key} if parameter.is_required else set()
    try:
        with contextlib.suppress(PydanticUserError):  # Pydantic can't read every class.
            TypeAdapter(get_args(parameter.annotation)[0]).validate_python({})
    except ValidationError as error:
        return {str(fault["loc"][0]) for fault in error.errors() if fault["type"] == "missing"}
    return set()
