"""What a tool, an agent or a graph's node can know about the turn that it runs in."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from steadycrew.authoring.attachments import Attachments
from steadycrew.core.errors import UsageError

if TYPE_CHECKING:
    from steadycrew.authoring.session import SessionHandle
    from steadycrew.authoring.slots import Slots


@dataclass(frozen=True)
class ToolContext:
    """What `tool_context()` returns."""

    crew: str
    turn_id: str
    session_id: str
    user_id: str | None
    tenant_id: str | None
    agent: str
    # The agents that handed the work on, from the first one to `agent`.
    chain: tuple[str, ...]
    # A copy of the `context` that the turn was sent with.
    context: dict[str, Any]
    slots: Slots
    session: SessionHandle
    # What the worker's lifespan yielded.
    resources: Any
    # The same on every attempt of one call, and different for every other call.
    idempotency_key: str
    # Who approved the call, if it needed approval. Several people are listed with commas.
    approver: str | None = None
    _start_turn: Callable[[str, str, str | None, Any], Awaitable[str]] | None = field(
        default=None, repr=False
    )
    # The files that were sent with this turn and with the session's earlier ones.
    attachments: Attachments = field(default_factory=Attachments)

    async def send(self, message: str = "", *, session_id: str | None = None, input: Any = None) -> str:
        """Start another turn of this crew, for the same user, tenant and context, and return its id.

        By default it has a session of its own, so it can wait for days while this one goes on. Within one
        call, the same arguments always give the same turn.
        """
        if self._start_turn is None:
            raise UsageError("send() works only while a worker runs the turn.")
        return await self._start_turn(self.idempotency_key, message, session_id, input)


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
def using_tool_context(context: ToolContext) -> Iterator[None]:
    """Make `tool_context()` return `context` inside the block."""
    token = _current.set(context)
    try:
        yield
    finally:
        _current.reset(token)
