"""The methods by which a LangChain tool is entered, and how the arguments of each make one call."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from langchain_core.tools import BaseTool

from steadycrew import compat
from steadycrew.core.base import Json

# `invoke` leads to `run`, which leads to the tool's body. Users' code can call or override any of them.
INVOKES, RUNS, BODIES = ("invoke", "ainvoke"), ("run", "arun"), ("_run", "_arun")
STREAMS, BATCHES = ("stream", "astream"), ("batch", "abatch")
METHODS = frozenset((*INVOKES, *RUNS, *BODIES, *STREAMS, *BATCHES))
# What LangChain passes to a tool's body beside the call's arguments.
_PASSED_ALONG = ("run_manager", "config")


def is_async_method(method_name: str) -> bool:
    return method_name.lstrip("_").startswith("a")


@dataclass(frozen=True)
class CaughtToolCall:
    """A call of a tool, in one form, whichever method it came in by."""

    # The tool's input.
    given: Any
    # The keyword arguments of `BaseTool.run`, such as `config` and `tool_call_id`.
    settings: Json
    # `make(input, **settings)` goes on with the call, perhaps with an approver's input in place of `given`.
    make: Callable[..., Any]


def first_argument(args: tuple[Any, ...], options: Json) -> tuple[Any, list[Any], Json]:
    """The input of a method other than a body, however it was passed, and the other arguments."""
    if args:
        return args[0], list(args[1:]), dict(options)
    key = next((key for key in ("input", "tool_input", "inputs") if key in options), next(iter(options), ""))
    return options.get(key), [], {name: value for name, value in options.items() if name != key}


def read_call(
    tool: BaseTool, method_name: str, method: Callable[..., Any], args: tuple[Any, ...], options: Json
) -> CaughtToolCall:
    """`method` is the tool's bound method of that name."""
    if method_name in BODIES:
        return _body_call(tool, method, args, options)
    first, rest, extra = first_argument(args, options)
    if method_name in RUNS:

        def run(approved: Any, config: Any = None, **settings: Any) -> Any:
            return method(approved, *rest, **settings, **_config_for(method, config))

        return CaughtToolCall(first, extra, run)
    given, settings = compat.as_run_arguments(first, rest[0] if rest else extra.pop("config", None))

    def invoke(approved: Any, config: Any, tool_call_id: str | None, run_id: Any, **_: Any) -> Any:
        value = {**first, "args": approved} if tool_call_id else approved
        config = {**config, "run_id": run_id} if run_id else config
        if rest:
            return method(value, config, *rest[1:], **extra)
        return method(value, **extra, **_config_for(method, config))

    return CaughtToolCall(given, settings, invoke)


def _body_call(
    tool: BaseTool, body: Callable[..., Any], args: tuple[Any, ...], options: Json
) -> CaughtToolCall:
    passed = {key: options[key] for key in _PASSED_ALONG if key in options}
    given = dict(zip(tool.args, args, strict=False)) if args else {}
    given |= {key: value for key, value in options.items() if key not in passed}

    def make(approved: Any, **_: Any) -> Any:
        return body(*args, **options) if approved == given else body(**approved, **passed)

    return CaughtToolCall(given, {}, make)


def _config_for(method: Callable[..., Any], config: Any) -> Json:
    """A subclass's own method may take no config."""
    try:
        inspect.signature(method).bind_partial(config=config)
    except (TypeError, ValueError):
        return {}
    return {} if config is None else {"config": config}


def by_name(tool: BaseTool, given: Any) -> Json:
    return given if isinstance(given, dict) else {next(iter(tool.args), "input"): given}
