"""The interpreter: from its state and a result to the next calls. It does no I/O and reads no clock."""

from __future__ import annotations

from typing import Any, Literal

from steadycrew.core.base import Json
from steadycrew.core.display import summary
from steadycrew.core.errors import StateLostError, StepLimitError, TurnTimeoutError, WorkerLostError
from steadycrew.core.wire.activities import (
    CALL_TOOL,
    PUBLISH_EVENTS,
    RECORD_DECISION,
    ROUTE_VALUE,
    STEP_GRAPH,
    Activity,
    S,
)
from steadycrew.core.wire.data import ErrorInfo, Event
from steadycrew.core.wire.plan import Outline
from steadycrew.core.wire.protocol import CarriedEvent, CommitRequest
from steadycrew.core.wire.results import DecisionResult, Postponed, StepResult
from steadycrew.core.wire.step_ids import NO_STEP, StepId
from steadycrew.core.wire.steps import Assignment, Step
from steadycrew.workflows.interpreter.courier import CHECKS_RECEIPTS, COURIER_STEP, Courier
from steadycrew.workflows.interpreter.frames import ASKS_FIRST, SLEEP, Call, Done, Frame
from steadycrew.workflows.interpreter.graph import GraphRun
from steadycrew.workflows.interpreter.state import FRAME, Root, State
from steadycrew.workflows.interpreter.visit import Visit
from steadycrew.workflows.interpreter.waits import Waits

# Temporal fails a workflow task that leaves over 2,000 activities pending.
MAX_IN_FLIGHT = 200
# When a turn fails, a call with side effects is left to finish, so that its outcome is known.
_LEFT_TO_FINISH = (CALL_TOOL.name, STEP_GRAPH.name, ROUTE_VALUE.name)


class Interpreter:
    """The driver sets `now`, runs what `take_ready` returns, and reports back to `resolve` or `reject`."""

    def __init__(self, outline: Outline, state: State, now: float) -> None:
        self.outline = outline
        self.state = state
        self.now = now
        self.running: dict[StepId, Call] = {}
        self.to_cancel: list[StepId] = []
        self.waits = Waits(self)
        # While a failure is being dealt with, the path of the visit that it came from.
        self.failed_visit: StepId | None = None
        self._courier = Courier(state)

    @classmethod
    def begin(
        cls, outline: Outline, turn: str, now: float, *, max_steps: int | None = None, summarize: bool = False
    ) -> Interpreter:
        limit = min(max_steps or outline.max_steps, outline.max_steps)
        run = cls(outline, State(turn=turn, max_steps=limit, sender_limits_steps=bool(max_steps)), now)
        run._start_clocks()
        run._add(Root(kind="root", path=NO_STEP, assignment=Assignment(), summarize=summarize))
        return run

    @classmethod
    def resume(cls, outline: Outline, snapshot: Json, now: float) -> Interpreter:
        """Take up a failed turn where it stopped, with fresh attempts, steps and time."""
        run = cls(outline, State.unpacked(snapshot), now)
        run.state.epoch += 1
        run.state.steps_used = {}
        run._start_clocks()
        for call in list(run.state.calls.values()):
            call.awaited = []
            run.reissue(call, max(0.0, call.not_before - now))
        return run

    def _start_clocks(self) -> None:
        self.state.deadline = self.now + self.outline.total_seconds if self.outline.total_seconds else None
        for visit in self.state.visits():
            visit.start_clock(self.now)

    # What frames use.

    def spawn(self, parent: Frame, kind: str, **fields: Any) -> None:
        self._add(
            FRAME.validate_python({"kind": kind, "parent": parent.path, "scope": parent.scope, **fields})
        )

    def replace(self, old: Frame, new: Visit) -> None:
        del self.state.frames[old.path]
        self._add(new)

    def _add(self, frame: Any) -> None:
        self.state.frames[frame.path] = frame
        frame.start(self)

    def finish(self, frame: Frame, done: Done) -> None:
        assert frame.parent is not None
        del self.state.frames[frame.path]
        if isinstance(frame, Visit) and not (frame.assignment.withheld or frame.assignment.in_map):
            self.state.last_reply = done.ref
        parent = self.state.frames[frame.parent]
        parent.spend += frame.spend
        parent.on_child(self, frame.tag, done.model_copy(update={"spend": frame.spend}))

    def call(
        self,
        frame: Frame | None,
        activity: Activity[S],
        step: S,
        label: str,
        *,
        local: bool = False,
        tag: str = "",
        uses_a_step: bool = False,
        delay: float = 0.0,
    ) -> None:
        self.state.calls[step.id] = Call(
            id=step.id,
            activity=activity.name,
            frame=frame.path if frame else None,
            tag=tag,
            input={"turn": self.state.turn, **step.wire()},
            summary=summary(label),
            local=local,
            uses_a_step=uses_a_step,
            not_before=self.now + delay if delay else 0.0,
        )

    def publish(self, event_type: str, step: StepId, key: str = "", **fields: Any) -> None:
        """Queue an event for the next activity to publish. `key` tells apart a step's events of one type."""
        event = Event(type=event_type, step=step, **fields)
        self.state.carried_events.append(CarriedEvent(key=f"{event_type}{key}", event=event))

    def reissue(self, call: Call, delay: float) -> None:
        """Make `call` again, with a fresh set of attempts. What it had recorded is not done twice."""
        # A model step gets its passes back too. "errors" and "streak" are `ModelStep`'s stored names.
        fresh = {key: value for key, value in call.input.items() if key not in ("errors", "streak")}
        fresh["epoch"] = fresh.get("epoch", 0) + 1
        self.state.calls[call.id] = call.model_copy(update={"input": fresh, "not_before": self.now + delay})
        self._cancel(call, hard=True)

    def discard(self, path: StepId, error: ErrorInfo, keep: Frame | None = None) -> None:
        """Drop the frame at `path`, which ends in a slash, with all that is under way below it."""
        for call in self._calls_below(path):
            del self.state.calls[call.id]
            self._cancel(call, hard=False)
            self.waits.withdraw(call)
        for frame in [frame for frame in self.state.frames.values() if frame.path.startswith(path)]:
            if frame is not keep:
                del self.state.frames[frame.path]
            if isinstance(frame, Visit):
                frame.abandon(self, error)

    def _calls_below(self, path: StepId) -> list[Call]:
        return [
            call for call in self.state.calls.values() if call.frame and f"{call.frame}/".startswith(path)
        ]

    def _cancel(self, call: Call, *, hard: bool) -> None:
        if call.id in self.running and (hard or call.activity not in _LEFT_TO_FINISH):
            self.to_cancel.append(call.id)

    # What the driver uses.

    @property
    def finished(self) -> bool:
        cleaning_up = any(call.frame is None for call in self.state.calls.values())
        return self.state.ending is not None and not self.running and not cleaning_up

    def next_wake(self) -> float | None:
        if self.state.ending:
            return None
        times = [self.state.deadline, *(awaited.expires_at for awaited in self.waits.awaited())]
        times += [call.not_before for call in self.state.calls.values()]
        times += [visit.deadline for visit in self.state.visits()]
        return min((time for time in times if time and time > self.now), default=None)

    def take_ready(self, *, draining: bool = False) -> list[tuple[Call, Json]]:
        """The calls to start now, each with its input. While `draining`, only clean-up starts."""
        self._check_deadlines()
        if not self.state.ending:
            self.waits.match()
        started: list[tuple[Call, Json]] = []
        while (call := self._next_due(draining) or self._send_courier(draining)) is not None:
            if call.activity == SLEEP.name:
                self.running[call.id] = call
                self.resolve(call.id, StepResult())
            elif self._count_step(call):
                self.running[call.id] = call
                started.append((call, self._input(call)))
        self.to_cancel = [step for step in self.to_cancel if step in self.running]
        return started

    def _next_due(self, draining: bool) -> Call | None:
        if len(self.running) >= MAX_IN_FLIGHT:
            return None
        for call in self.state.calls.values():
            held_back = call.frame is not None and (draining or self.state.ending is not None)
            if not (call.id in self.running or call.awaited or call.not_before > self.now or held_back):
                return call
        return None

    def _send_courier(self, draining: bool) -> Call | None:
        """A call to carry the events, or to check the receipts, when no other call is there to do it."""
        state = self.state
        checks = state.must_check_receipts and not self.running
        if not (state.carried_events or checks) or draining or state.ending or COURIER_STEP in state.calls:
            return None
        state.must_check_receipts &= not checks
        tag = CHECKS_RECEIPTS if checks else ""
        self.call(None, PUBLISH_EVENTS, Step(id=COURIER_STEP), "publish events", local=True, tag=tag)
        return state.calls[COURIER_STEP]

    def _input(self, call: Call) -> Json:
        extra = self._courier.load(call.id)
        if call.frame and isinstance(frame := self.state.frames[call.frame], GraphRun):
            extra["steps_left"] = frame.steps_left(self)
        return call.input | extra

    def _count_step(self, call: Call) -> bool:
        """Count the call against `max_steps`. If none is left, fail it and return false."""
        if not call.uses_a_step or call.frame is None:
            return True
        scope, limit = self.state.frames[call.frame].scope, self.state.max_steps
        if self.state.steps_used.get(scope, 0) >= limit:
            message = (
                f"The turn used all of its {limit} steps. Raise limits.max_steps if the work is meant to be"
                " this long, or see in the trace which agent went round in circles."
            )
            self._fail(call.frame, [call], ErrorInfo.of(StepLimitError(message, max_steps=limit)))
            return False
        self.state.use_steps(scope, 1)
        call.uses_a_step = False
        return True

    def _check_deadlines(self) -> None:
        if self.state.deadline and self.state.deadline <= self.now:
            message = (
                f"The turn took over {self.outline.total_seconds:g} s. Raise timeout.total_request_seconds,"
                " which counts waits too."
            )
            self.stop("failed", ErrorInfo.of(TurnTimeoutError(message)), hard=True)
        for visit in self.state.visits():
            overdue = visit.deadline and visit.deadline <= self.now
            # The failure of an earlier visit may have dropped this one, or ended the turn.
            if overdue and visit.path in self.state.frames and not self.state.ending:
                calls = self._calls_below(visit.path.body)
                for call in calls:
                    self._cancel(call, hard=True)
                self._fail(visit.path, calls, visit.timeout_error())

    def resolve(self, step: StepId, result: StepResult | Postponed) -> None:
        awaited = self.waits.still_open(step, result.awaited if isinstance(result, Postponed) else [])
        call = self._returned(step, result.receipt)
        if call is None:
            return
        if isinstance(result, Postponed):
            call.awaited = awaited
            call.not_before = self.now + result.seconds if result.seconds else 0.0
            call.elsewhere |= result.elsewhere
            call.summary = call.summary.removesuffix(ASKS_FIRST)
            return
        del self.state.calls[step]
        if call.frame is None:
            if isinstance(result, DecisionResult) and result.accepted:
                self.waits.accepted(call)
            return
        frame = self.state.frames[call.frame]
        frame.spend += result.spend
        frame.on_result(self, call, result)

    def reject(self, step: StepId, error: ErrorInfo, receipt: str = "") -> None:
        self.waits.still_open(step, [])
        call = self._returned(step, receipt)
        if call is None:
            return
        if call.frame is not None:
            self._fail(call.frame, [call], error)
            return
        del self.state.calls[step]
        found_rollback = call.tag == CHECKS_RECEIPTS and error.type == StateLostError.__name__
        if found_rollback or call.activity == RECORD_DECISION.name:
            self.stop("failed", error)

    def _returned(self, step: StepId, receipt: str) -> Call | None:
        """The call, unless it was dropped or reissued meanwhile, or the turn is ending."""
        call = self.running.pop(step)
        self._courier.unload(step, receipt)
        wanted = self.state.calls.get(step) is call and (call.frame is None or self.state.ending is None)
        return call if wanted else None

    def _fail(self, path: StepId, failed: list[Call], error: ErrorInfo) -> None:
        """Offer a failure to each frame from `path` up to the root. If none rescues it, the turn fails."""
        below: Frame | None = None
        at: StepId | None = path
        while at is not None:
            frame = self.state.frames[at]
            if self.failed_visit is None and isinstance(frame, Visit):
                self.failed_visit = at
            if frame.rescue(self, below, failed, error):
                break
            below, at = frame, frame.parent
        else:
            # If a step kills its workers, the turn's other calls may do so too, so none is left to finish.
            self.stop("failed", error, hard=error.type == WorkerLostError.__name__)
        self.failed_visit = None

    def stop(self, status: Literal["failed", "cancelled"], error: ErrorInfo, *, hard: bool = False) -> None:
        """End the turn. Frames and calls stay, for `resume`. `hard` cancels calls with side effects too."""
        for call in self.running.values():
            if call.frame is not None and (hard or self.state.ending is None):
                self._cancel(call, hard=hard)
        if self.state.ending:
            return
        self.state.ending = CommitRequest(
            turn=self.state.turn, status=status, output=self.state.last_reply, error=error
        )
        for visit in reversed(self.state.visits()):
            visit.abandon(self, error)

    def commit_request(self) -> CommitRequest:
        assert self.state.ending is not None
        changes: Json = {"carried_events": self.state.carried_events, "receipts": self.state.receipts}
        if self.state.ending.status == "failed":
            changes["snapshot"] = self.state.model_copy(
                update={"ending": None, "carried_events": []}
            ).packed()
        return self.state.ending.model_copy(update=changes)
