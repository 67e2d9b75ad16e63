"""Runs the interpreter's calls as activities, and its waits as timers."""

from __future__ import annotations

import asyncio

from temporalio import workflow

from steadycrew.core.wire import activities
from steadycrew.core.wire.protocol import Decision, LookAgain
from steadycrew.workflows import scheduling
from steadycrew.workflows.details import details_of, timer_summary
from steadycrew.workflows.interpreter.interpreter import Interpreter
from steadycrew.workflows.steps import Steps


class Mailbox:
    """What reaches the workflow from outside."""

    def __init__(self) -> None:
        self.decisions: list[Decision] = []
        self.rechecks: list[LookAgain] = []
        self.cancelled = False
        self.woken = False


class Driver:
    def __init__(self, run: Interpreter, mail: Mailbox) -> None:
        self._run = run
        self._mail = mail
        self._steps = Steps(run.outline)
        self._timer: asyncio.Task[None] | None = None
        self._timer_due: float | None = None
        # Until a step has ended in this run, continuing as new would only go round in a circle.
        self._progressed = False
        self._cancel_seen = False
        self._unpatched = 0
        run.waits.keeps_unmatched = self._keeps_unmatched

    def _keeps_unmatched(self) -> bool:
        """False while older code's history is replayed, and true from where that history ends.

        `workflow.patched` remembers its answer for each patch id. With one id, a turn that older code began
        would get False for the rest of its run, even after the replay. So each False moves on to a new id.
        """
        keeps = workflow.patched(f"unmatched-decisions-{self._unpatched}")
        self._unpatched += not keeps
        return keeps

    async def drive(self) -> None:
        """Return when the turn has finished, or when its history is long and no activity is running."""
        while True:
            self._take_news()
            draining = self._progressed and not self._run.state.ending and self._history_is_long()
            self._start_and_cancel(draining)
            if self._run.finished or (draining and not self._steps):
                self._set_timer(None)
                workflow.set_current_details("")
                return
            self._set_timer(self._run.next_wake())
            workflow.set_current_details(details_of(self._run.waits.awaited()))
            await workflow.wait_condition(self._has_news)

    def _history_is_long(self) -> bool:
        info = workflow.info()
        too_many = info.get_current_history_length() >= self._run.outline.max_history_events
        return too_many or info.is_continue_as_new_suggested()

    def _has_news(self) -> bool:
        rang = self._timer is not None and self._timer.done()
        mail = self._mail
        return bool(self._steps.has_news or mail.decisions or mail.rechecks or rang or self._has_new_cancel())

    def _has_new_cancel(self) -> bool:
        return self._mail.cancelled and not self._cancel_seen

    def _take_news(self) -> None:
        run = self._run
        run.now = max(run.now, workflow.time())
        if self._timer and self._timer_due and self._timer.done():
            run.now = max(run.now, self._timer_due)
            self._timer = self._timer_due = None
        if self._has_new_cancel():
            self._cancel_seen = True
            run.stop("cancelled", scheduling.CANCELLED, hard=True)
        while self._mail.decisions:
            run.waits.receive(self._mail.decisions.pop(0))
        while self._mail.rechecks:
            if approval_id := self._mail.rechecks.pop(0).approval_id:
                run.waits.look_again(approval_id)
            else:
                run.state.must_check_receipts = True
        for step, handle in self._steps.ended():
            self._progressed = True
            if handle is None:
                run.reject(step, scheduling.CANCELLED)
            elif failure := handle.exception():
                run.reject(step, scheduling.error_of(failure), scheduling.receipt_of(failure))
            else:
                activity = activities.BY_NAME[run.running[step].activity]
                run.resolve(step, activity.parse_result(handle.result()))

    def _start_and_cancel(self, draining: bool) -> None:
        for call, argument in self._run.take_ready(draining=draining):
            self._steps.start(call, argument)
        for step in dict.fromkeys(self._run.to_cancel):
            self._steps.cancel(step)
        self._run.to_cancel = []

    def _set_timer(self, due: float | None) -> None:
        """Keep one timer, and leave it be if it is due sooner: each new one lengthens the history."""
        if self._timer and self._timer_due and due and self._timer_due <= due:
            return
        if self._timer:
            self._timer.cancel()
        self._timer_due = due
        self._timer = None
        if due:
            seconds = max(due - workflow.time(), 0.001)
            label = timer_summary(self._run.waits.awaited())
            self._timer = asyncio.create_task(workflow.sleep(seconds, summary=label))
