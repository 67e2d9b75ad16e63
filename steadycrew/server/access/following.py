"""A turn's events, added up to what its user is to be shown by now. Every chat of the server draws this."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from dataclasses import dataclass, field

from steadycrew.core.errors import NotFoundError
from steadycrew.core.wire.data import Approval, ErrorInfo, Event, OpenWait, Status
from steadycrew.server.access.acting import Acting

# A turn that asks for several things at once posts them within this time of each other.
QUIET_SECONDS = 0.4
_BUFFERED_EVENTS = 1000


@dataclass
class Text:
    text: str


@dataclass
class Asking:
    approval: Approval
    decision: str | None = None


@dataclass
class Waiting:
    wait: OpenWait
    decision: str | None = None


@dataclass
class Reply:
    turn_id: str
    # In order, each under the step or the approval that it came from.
    parts: dict[str, Text | Asking | Waiting] = field(default_factory=dict)
    # None until the turn has ended.
    status: Status | None = None
    error: ErrorInfo | None = None
    # The events of the latest batch. There are none if the turn has been quiet for a moment.
    news: list[Event] = field(default_factory=list)

    def add(self, events: list[Event]) -> None:
        self.news = events
        for event in events:
            step = event.step or ""
            if event.type == "text" and event.visible:
                so_far = self.parts.get(step)
                self.parts[step] = Text(
                    (so_far.text if isinstance(so_far, Text) else "") + (event.text or "")
                )
            elif event.type == "reset":
                self.parts.pop(step, None)
            elif event.approval:
                decision = event.decision if event.type == "approval_resolved" else None
                self.parts[event.approval.id] = Asking(event.approval, decision)
            elif event.wait:
                self.parts[f"{step} {event.wait.expires_at}"] = Waiting(event.wait, event.decision)
            elif event.type == "done":
                self.status, self.error = event.status, event.error

    def end_with(self, status: Status, output: str) -> None:
        """The turn's own result has the last word, and is all that is left once its events have expired."""
        self.status = status
        if output and output.strip() not in map(str.strip, list(self.texts.values())[-1:]):
            self.parts["result"] = Text(output)

    @property
    def texts(self) -> dict[str, str]:
        return {key: one.text for key, one in self.parts.items() if isinstance(one, Text) and one.text}

    @property
    def approvals(self) -> list[Approval]:
        """Those that the turn waits for."""
        parts = () if self.status else self.parts.values()
        return [one.approval for one in parts if isinstance(one, Asking) and not one.decision]

    @property
    def waits(self) -> list[OpenWait]:
        parts = () if self.status else self.parts.values()
        return [one.wait for one in parts if isinstance(one, Waiting) and not one.decision]


async def reply_so_far(acting: Acting, turn_id: str) -> Reply:
    """Its `news` are all of the events so far."""
    reply = Reply(turn_id)
    with suppress(NotFoundError):  # Its session, and its history in Temporal, can outlast its events.
        reply.add([event async for event in acting.events(turn_id, follow=False)])
    return reply


async def follow(acting: Acting, turn_id: str) -> AsyncGenerator[Reply]:
    """Yield the reply after each batch of events, and each `QUIET_SECONDS` with none, until the turn ends."""
    reply = await reply_so_far(acting, turn_id)
    unread: asyncio.Queue[Event] = asyncio.Queue(_BUFFERED_EVENTS)

    async def read(after: str | None) -> None:
        async with aclosing(acting.events(turn_id, after)) as events:
            async for event in events:
                await unread.put(event)

    if not reply.status:
        reading = asyncio.create_task(read(reply.news[-1].id if reply.news else None))
        try:
            while not reply.status and not (reading.done() and unread.empty()):
                yield reply
                reply.add(await _batch(unread))
            await reading
        finally:
            reading.cancel()
    turn = await acting.state(turn_id)
    if turn.ended_at:  # Otherwise it has been retried this very moment, and the ending above stands.
        reply.error = turn.error
        reply.end_with(turn.status, turn.output)
    yield reply


async def _batch(unread: asyncio.Queue[Event]) -> list[Event]:
    try:
        async with asyncio.timeout(QUIET_SECONDS):
            first = await unread.get()
    except TimeoutError:
        return [unread.get_nowait() for _ in range(unread.qsize())]
    return [first, *(unread.get_nowait() for _ in range(unread.qsize()))]
