"""Runs the interpreter's calls as activities, and its waits as timers."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial
from typing import Any

from temporalio import workflow

from steadycrew.core.display import fenced
from steadycrew.core.wire.protocol import DECIDE, Ask, Decision, LookAgain, Result
from steadycrew.workflows import scheduling
from steadycrew.workflows.interpreter.interpreter import Interpreter

_ASKS_SHOWN = 10
_SHORT_STEPS = ("call_model", "call_tool")


class Mailbox:
    """What reaches the workflow from outside."""

    def __init__(self) -> None:
        self.decisions: list[Decision] = []
        self.looks: list[LookAgain] = []
        self.cancelled = False
        self.woken = False


class Driver:
    def __init__(self, run: Interpreter, mail: Mailbox) -> None:
        self._run = run
        self._mail = mail
        self._handles: dict[str, workflow.ActivityHandle[Any]] = {}
        self._short: set[str] = set()
        self._returned: list[str] = []
        self._timer: asyncio.Task[None] | None = None
        self._timer_due: float | None = None
        self._progressed = False
        self._cancel_seen = False
        self._unpatched = 0
        run.decisions.keeps_unmatched = self._keeps_unmatched

    def _keeps_unmatched(self) -> bool:
        """Temporal remembers a "no" for the whole run, so the question gets a new name after each."""
        keeps = workflow.patched(f"unmatched-decisions-{self._unpatched}")
        self._unpatched += not keeps
        return keeps

    async def drive(self) -> None:
        """Return when the turn has finished, or has drained because its history is long."""
        while True:
            self._take_news()
            draining = self._progressed and not self._run.state.ending and self._history_is_long()
            self._start_and_cancel(draining)
            if self._run.finished or (draining and not self._handles):
                self._set_timer(None)
                workflow.set_current_details("")
                return
            self._set_timer(self._run.next_wake())
            workflow.set_current_details(_waiting_for(self._run.asks()))
            await workflow.wait_condition(self._has_news)

    def _history_is_long(self) -> bool:
        info = workflow.info()
        too_many = info.get_current_history_length() >= self._run.outline.max_history_events
        return too_many or info.is_continue_as_new_suggested()

    def _has_news(self) -> bool:
        rang = self._timer is not None and self._timer.done()
        mail = self._mail
        return bool(
            self._returned or mail.decisions or mail.looks or rang or mail.cancelled > self._cancel_seen
        )

    def _take_news(self) -> None:
        run = self._run
        run.now = max(run.now, workflow.time())
        if self._timer and self._timer_due and self._timer.done():
            run.now = max(run.now, self._timer_due)
            self._timer = self._timer_due = None
        if self._mail.cancelled > self._cancel_seen:
            self._cancel_seen = True
            run.stop("cancelled", scheduling.CANCELLED, hard=True)
        while self._mail.decisions:
            run.decisions.receive(self._mail.decisions.pop(0))
        while self._mail.looks:
            if approval_id := self._mail.looks.pop(0).approval_id:
                run.decisions.look_again(approval_id)
            else:
                run.state.doubts_redis = True
        while self._returned:
            step = self._returned.pop(0)
            handle = self._handles.pop(step)
            self._short.discard(step)
            self._progressed = True
            if handle.cancelled():
                run.reject(step, scheduling.CANCELLED)
            elif failure := handle.exception():
                run.reject(step, scheduling.error_of(failure), scheduling.receipt_of(failure))
            else:
                run.resolve(step, Result.model_validate(handle.result()))

    def _start_and_cancel(self, draining: bool) -> None:
        for call, argument in self._run.take_ready(draining=draining):
            short = self._run.outline.local_steps and call.activity in _SHORT_STEPS and not call.elsewhere
            local = short or (call.local and not call.elsewhere)
            handle = scheduling.start(call.activity, argument, call.summary, local=local)
            if short:
                self._short.add(call.id)
            handle.add_done_callback(partial(_report, self._returned.append, call.id))
            self._handles[call.id] = handle
        for step in dict.fromkeys(self._run.to_cancel):
            self._cancel(step)
        self._run.to_cancel = []

    def _cancel(self, step: str) -> None:
        handle = self._handles[step]
        if step in self._short:
            request = {"turn": workflow.info().workflow_id, "step": step}
            announced = scheduling.start("announce_cancel", request, "stop a step", local=True)
            announced.add_done_callback(lambda _: handle.cancel())
        else:
            # A task that is cancelled before its first turn on the loop never tells Temporal.
            asyncio.get_running_loop().call_soon(handle.cancel)

    def _set_timer(self, due: float | None) -> None:
        """Keep one timer. One that rings early costs less history than one that is set again and again."""
        if self._timer and self._timer_due and due and self._timer_due <= due:
            return
        if self._timer:
            self._timer.cancel()
        self._timer_due = due
        self._timer = None
        if due:
            seconds = max(due - workflow.time(), 0.001)
            awaited = (
                f"the signal {DECIDE}: see User Metadata" if self._run.asks() else "a delay or a deadline"
            )
            self._timer = asyncio.create_task(workflow.sleep(seconds, summary=f"waiting for {awaited}"))


def _report(append: Callable[[str], None], step: str, _: object) -> None:
    append(step)


def _waiting_for(asks: list[Ask]) -> str:
    parts = [
        f"**Waiting for a decision** until {datetime.fromtimestamp(ask.expires_at, UTC):%Y-%m-%d %H:%M} UTC\n"
        f"{fenced(ask.about)}\n"
        f"Send the signal `{DECIDE}` with this input, or with `reject`:\n{fenced(ask.how)}"
        for ask in asks[:_ASKS_SHOWN]
    ]
    if len(asks) > _ASKS_SHOWN:
        parts.append(f"…and {len(asks) - _ASKS_SHOWN} more. `steadycrew approvals` lists them all.")
    return "\n\n".join(parts)
