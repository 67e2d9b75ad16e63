"""Publishing a reply's text as it arrives, and taking it back if its attempt fails."""

from __future__ import annotations

import asyncio
import contextlib
import re
import threading
from collections.abc import Callable
from contextvars import ContextVar

from steadycrew.activities.context import StepContext
from steadycrew.core.base import changed, valid_text
from steadycrew.core.errors import SteadycrewError
from steadycrew.core.wire.step_ids import StepId
from steadycrew.core.wire.steps import Step
from steadycrew.core.wire.stored import Marks
from steadycrew.store.turn.events import Emission

# The least time between two events of text. It is below the usual time between batches that are read.
_FLUSH_SECONDS = 0.08
_LAST_IN_SERIES = 2**40
_MAY_BE_JSON = re.compile(r"\s*(\{|\[\s*[{\"]|```json)")

# Gets each piece of text, while users' code is iterating over `model.stream()`.
text_listener: ContextVar[Callable[[str], None] | None] = ContextVar("steadycrew_listener", default=None)


class TextStream:
    """Publishes text in small batches, in the background, so that a slow Redis doesn't slow the model.

    The call is marked as started before its first text goes out. So if the worker dies, the next attempt
    knows to send `reset`. That is why the stream keeps the call's marks, and counts its attempts.
    """

    def __init__(
        self,
        context: StepContext[Step],
        call: StepId,
        marks: Marks,
        *,
        enabled: bool,
        visible: bool,
        hides_json: bool = False,
    ) -> None:
        self.marks = marks
        self.text = ""
        self._visible = visible and enabled
        self._hides_json = hides_json
        self._context = context
        self._call = call
        self._enabled = enabled
        self._attempt = marks.attempts + 1
        # `marks.started` says that the mark was sent, and this that Redis has confirmed it.
        self._is_marked = False
        # How much of the text has been made into events, and those of them that Redis has yet to confirm.
        self._sent = 0
        self._unconfirmed: list[Emission] = []
        self._flushing: asyncio.Task[None] | None = None
        self._next_flush_at = 0.0
        self._loop = asyncio.get_running_loop()
        self._thread = threading.get_ident()

    @property
    def visible(self) -> bool:
        """Whether the text is marked as the turn's answer."""
        return self._visible and not (self._hides_json and _MAY_BE_JSON.match(self.text))

    async def begin(self) -> None:
        """Take back any text that an attempt published before its worker died."""
        if self.marks.started:
            await self.discard("its worker was lost", 0.0)

    def add(self, text: str) -> None:
        """May be called from a thread."""
        if text and self._enabled:
            self.text += valid_text(text)
            if threading.get_ident() == self._thread:
                self._wake()
            else:
                self._loop.call_soon_threadsafe(self._wake)

    def _wake(self) -> None:
        if self._sent < len(self.text) and (self._flushing is None or self._flushing.done()):
            self._flushing = asyncio.create_task(self._flush_quietly())

    async def _flush_quietly(self) -> None:
        with contextlib.suppress(SteadycrewError):  # The lease remembers the error, and stops the step.
            while self._sent < len(self.text):
                if (seconds := self._next_flush_at - self._loop.time()) > 0:
                    await asyncio.sleep(seconds)
                self._next_flush_at = self._loop.time() + _FLUSH_SECONDS
                await self._flush()

    async def _flush(self) -> None:
        if not self._is_marked:
            self.marks = changed(self.marks, started=True, attempts=self._attempt)
            await self._context.journal.mark(self._call, self.marks)
            self._is_marked = True
        await self._context.journal.publish(self._unsent())
        self._unconfirmed = []

    def _unsent(self) -> list[Emission]:
        text = self.text
        if self._sent < len(text):
            fields = {"text": text[self._sent :], "visible": self.visible, "attempt": self._attempt}
            self._sent = len(text)
            emission = self._context.emission("text", self._call, str(self._attempt), **fields)
            self._unconfirmed.append(emission._replace(number=self._sent))
        return list(self._unconfirmed)

    def finish(self) -> list[Emission]:
        """Stop, and return what may not have gone out yet, to be written with the record."""
        if self._flushing:
            self._flushing.cancel()
        return self._unsent()

    async def flush_rest(self) -> None:
        """Publish what is left, for text that has no record of its own to go out with."""
        self.finish()
        await self._flush()

    def withdrawal(self) -> list[Emission]:
        """The event that tells readers to drop this attempt's text."""
        self.finish()
        if not self.marks.started:
            return []
        reset = self._context.emission("reset", self._call, visible=self._visible, attempt=self._attempt + 1)
        # It closes the text's own series, so Redis drops a piece that was still on its way.
        return [reset._replace(key=f"text{self._attempt}", number=_LAST_IN_SERIES)]

    async def discard(self, reason: str | None, delay: float, **changes: object) -> None:
        """End a failed attempt, and make `changes` to the marks. A `reason` announces another attempt."""
        if self.marks.started:
            self._attempt = self.marks.attempts
        events = self.withdrawal()
        if reason:
            fields = {"reason": reason, "delay_seconds": delay, "attempt": self._attempt + 1}
            events.append(self._context.emission("retry", self._call, str(self._attempt), **fields))
        await self._context.journal.publish(events)
        self.marks = changed(self.marks, started=False, attempts=self._attempt, **changes)
        await self._context.journal.mark(self._call, self.marks)
        self._attempt += 1
        self._is_marked, self._next_flush_at = False, 0.0
        self.text, self._sent, self._unconfirmed = "", 0, []
