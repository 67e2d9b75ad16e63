"""Telling a new call of a tool from one that has already passed the policy.

One call passes through several wrapped methods, such as `invoke`, `run` and `_run`, and only the first of
them may count. But a tool that calls itself makes a new call, which the policy must see.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from langchain_core.tools import BaseTool

from steadycrew import compat
from steadycrew.activities.calls.tool_run import Admitted, admitted
from steadycrew.activities.langgraph.interception.recorder import origin
from steadycrew.activities.langgraph.interception.tool_methods import (
    BATCHES,
    BODIES,
    STREAMS,
    by_name,
    is_async_method,
)
from steadycrew.activities.langgraph.interception.unrecorded import is_under_policy
from steadycrew.crew.code.arguments import checked_arguments

# Which of `_run` and `_arun` the running code is inside, and for which call.
_inside: ContextVar[tuple[Admitted | None, frozenset[str]]] = ContextVar(
    "steadycrew_inside", default=(None, frozenset())
)


def is_admitted(tool: BaseTool, method_name: str, given: Callable[[], Any]) -> bool:
    """Whether entering the tool by that method, with the input `given()`, is part of the running call."""
    call = admitted.get()
    if call is None or call.is_over:
        return False
    if call.tool is not tool:
        return _takes_over(call, tool, given)
    if method_name in BODIES or not call.has_begun:
        return True
    # A body may hand its work on: to the tool's own `stream` or `batch`, or by way of `run` or `arun` to
    # the other body. Anything more is the tool calling itself.
    if method_name in STREAMS or method_name in BATCHES:
        return _is_same_input(call, tool, given)
    leads_to = "_arun" if is_async_method(method_name) else "_run"
    return leads_to not in _bodies(call) and _is_same_input(call, tool, given)


@contextlib.contextmanager
def entering(tool: BaseTool, method_name: str) -> Iterator[None]:
    """Around a method for which `is_admitted` holds."""
    outer = admitted.get()
    assert outer is not None
    call = outer if outer.tool is tool else Admitted(tool, outer.args)
    call.has_begun |= method_name in BODIES
    tokens = admitted.set(call), _inside.set((call, _bodies(call) | {method_name}.intersection(BODIES)))
    try:
        yield
    finally:
        admitted.reset(tokens[0])
        _inside.reset(tokens[1])
        call.is_over |= call is not outer


def _bodies(call: Admitted) -> frozenset[str]:
    owner, bodies = _inside.get()
    return bodies if owner is call else frozenset()


def _takes_over(call: Admitted, tool: BaseTool, given: Callable[[], Any]) -> bool:
    """A wrapper that has the name of the tool within it may pass its call on, once and unchanged.

    Outside a graph, the inner tool could otherwise never run under a gate, though its call was approved.
    """
    recorder = origin()
    if recorder is None or not recorder.is_nested or call.was_passed_on or tool.name != call.tool.name:
        return False
    if not (is_under_policy(tool.name) and _is_same_input(call, tool, given)):
        return False
    call.was_passed_on = True
    return True


def _is_same_input(call: Admitted, tool: BaseTool, given: Callable[[], Any]) -> bool:
    """By the time that they reach a tool's body, arguments have their types and their defaults."""
    try:
        args = compat.without_injected(tool, by_name(tool, given()))
        return args == call.args or checked_arguments(tool, args) == checked_arguments(call.tool, call.args)
    except Exception:
        return False
