"""What a tool, an agent or a graph's node can know about the turn that it runs in."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from steadycrew.core.errors import UsageError

if TYPE_CHECKING:
    from steadycrew.authoring.session import SessionHandle
    from steadycrew.authoring.slots import Slots


@dataclass(frozen=True)
class ToolContext:
    """`idempotency_key` is the same on every attempt of one call, and differs for every other call.

    `context` is a copy of the request's. `resources` is what the worker's lifespan yielded.
    """

    crew: str
    turn_id: str
    session_id: str
    user_id: str | None
    tenant_id: str | None
    agent: str
    chain: tuple[str, ...]
    context: dict[str, Any]
    slots: Slots
    session: SessionHandle
    resources: Any
    idempotency_key: str
    approver: str | None = None


_current: ContextVar[ToolContext] = ContextVar("steadycrew_tool_context")


def tool_context() -> ToolContext:
    """The context of the call that is running."""
    try:
        return _current.get()
    except LookupError:
        raise UsageError(
            "tool_context() works only while a turn runs a tool, an agent or a graph's node."
        ) from None


@contextmanager
def providing(context: ToolContext) -> Iterator[None]:
    token = _current.set(context)
    try:
        yield
    finally:
        _current.reset(token)
