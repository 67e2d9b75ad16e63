"""The interpreter: from its state and a result to the next calls. It does no I/O and reads no clock."""

from __future__ import annotations

from typing import Any

from steadycrew.core.base import Json
from steadycrew.core.display import summary
from steadycrew.core.errors import StateLostError, StepLimitError, TurnTimeoutError, WorkerLostError
from steadycrew.core.wire.data import ErrorInfo, Event
from steadycrew.core.wire.plan import Outline
from steadycrew.core.wire.protocol import Ask, Assignment, CommitRequest, Decision, Note, Result, Step
from steadycrew.workflows.interpreter.decisions import RECORD, Decisions
from steadycrew.workflows.interpreter.frames import SLEEP, Call, Done, Frame
from steadycrew.workflows.interpreter.state import FRAME, State
from steadycrew.workflows.interpreter.visit import Visit

# Temporal fails a workflow task that leaves over 2,000 activities pending.
MAX_IN_FLIGHT = 200
_COURIER, _CHECK = "events", "check"
# When a turn fails, a call with side effects is left to finish, so that its outcome is known.
_LEFT_TO_FINISH = ("call_tool", "step_graph", "route_value")


class Interpreter:
    """The driver sets `now`, runs what `take_ready` returns, and reports back to `resolve` or `reject`."""

    def __init__(self, outline: Outline, state: State, now: float) -> None:
        self.outline = outline
        self.state = state
        self.now = now
        self.running: dict[str, Call] = {}
        self.to_cancel: list[str] = []
        self.decisions = Decisions(self)
        self._receipts_given: dict[str, list[str]] = {}
        # While a failure is being dealt with, the path of the visit that it came from.
        self.culprit: str | None = None

    @classmethod
    def begin(
        cls, outline: Outline, turn: str, now: float, *, max_steps: int | None = None, summarize: bool = False
    ) -> Interpreter:
        run = cls(
            outline, State(turn=turn, max_steps=min(max_steps or outline.max_steps, outline.max_steps)), now
        )
        run._start_clocks()
        run._add(
            FRAME.validate_python(
                {"kind": "root", "path": "", "assignment": Assignment(), "summarize": summarize}
            )
        )
        return run

    @classmethod
    def resume(cls, outline: Outline, snapshot: Json, now: float) -> Interpreter:
        """Take up a failed turn where it stopped, with fresh attempts, steps and time."""
        run = cls(outline, State.unpacked(snapshot), now)
        run.state.epoch += 1
        run.state.used = {}
        run._start_clocks()
        for call in list(run.state.calls.values()):
            call.asks = []
            run.reissue(call, max(0.0, call.not_before - now))
        return run

    def _start_clocks(self) -> None:
        self.state.deadline = self.now + self.outline.total_seconds if self.outline.total_seconds else None
        for frame in self.state.frames.values():
            if isinstance(frame, Visit):
                frame.start_clock(self.now)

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
        if isinstance(frame, Visit) and not (frame.assignment.muted or frame.assignment.in_map):
            self.state.last = done.ref
        parent = self.state.frames[frame.parent]
        parent.spend += frame.spend
        parent.on_child(self, frame.tag, done.model_copy(update={"spend": frame.spend}))

    def call(
        self,
        frame: Frame | None,
        activity: str,
        step: Step,
        label: str,
        local: bool = False,
        *,
        tag: str = "",
        counts: bool = False,
        delay: float = 0.0,
    ) -> None:
        self.state.calls[step.id] = Call(
            id=step.id,
            activity=activity,
            frame=frame.path if frame else None,
            tag=tag,
            input={"turn": self.state.turn, **step.wire()},
            summary=summary(label),
            local=local,
            counts=counts,
            not_before=self.now + delay if delay else 0.0,
        )

    def note(self, event_type: str, step: str, suffix: str = "", **fields: Any) -> None:
        event = Event(type=event_type, step=step, **fields)
        self.state.notes.append(Note(key=f"{event_type}{suffix}", event=event))

    def reissue(self, call: Call, delay: float) -> None:
        """Make `call` again, with a fresh set of attempts. What it had recorded is not done twice."""
        fresh = {key: value for key, value in call.input.items() if key not in ("errors", "streak")}
        fresh["epoch"] = fresh.get("epoch", 0) + 1
        self.state.calls[call.id] = call.model_copy(update={"input": fresh, "not_before": self.now + delay})
        self._halt(call, hard=True)

    def discard(self, path: str, error: ErrorInfo, keep: Frame | None = None) -> None:
        """Drop the frame at `path`, which ends in a slash, with all that is under way below it."""
        for call in self._calls_below(path):
            del self.state.calls[call.id]
            self._halt(call, hard=False)
            for ask in call.asks:
                self.decisions.record(Decision(approval_id=ask.approval_id, decision="withdraw"), None)
        for frame in [frame for frame in self.state.frames.values() if frame.path.startswith(path)]:
            if frame is not keep:
                del self.state.frames[frame.path]
            if isinstance(frame, Visit):
                frame.abandon(self, error)

    def _calls_below(self, path: str) -> list[Call]:
        return [
            call for call in self.state.calls.values() if call.frame and f"{call.frame}/".startswith(path)
        ]

    def _halt(self, call: Call, *, hard: bool) -> None:
        if call.id in self.running and (hard or call.activity not in _LEFT_TO_FINISH):
            self.to_cancel.append(call.id)

    # What the driver uses.

    @property
    def finished(self) -> bool:
        cleaning_up = any(call.frame is None for call in self.state.calls.values())
        return self.state.ending is not None and not self.running and not cleaning_up

    def asks(self) -> list[Ask]:
        return [] if self.state.ending else [ask for call in self.state.calls.values() for ask in call.asks]

    def next_wake(self) -> float | None:
        if self.state.ending:
            return None
        times = [self.state.deadline, *(ask.expires_at for ask in self.asks())]
        times += [call.not_before for call in self.state.calls.values()]
        times += [frame.deadline for frame in self.state.frames.values() if isinstance(frame, Visit)]
        return min((time for time in times if time and time > self.now), default=None)

    def take_ready(self, *, draining: bool = False) -> list[tuple[Call, Json]]:
        """The calls to start now, each with its input. While draining, only decisions are recorded."""
        self._check_deadlines()
        if not self.state.ending:
            self.decisions.match()
        started: list[tuple[Call, Json]] = []
        while (call := self._next_due(draining) or self._courier(draining)) is not None:
            if call.activity == SLEEP:
                self.running[call.id] = call
                self.resolve(call.id, Result())
            elif self._charge(call):
                self.running[call.id] = call
                started.append((call, self._input(call)))
        self.to_cancel = [step for step in self.to_cancel if step in self.running]
        return started

    def _next_due(self, draining: bool) -> Call | None:
        if len(self.running) >= MAX_IN_FLIGHT:
            return None
        for call in self.state.calls.values():
            held_back = call.frame is not None and (draining or self.state.ending is not None)
            if not (call.id in self.running or call.asks or call.not_before > self.now or held_back):
                return call
        return None

    def _courier(self, draining: bool) -> Call | None:
        """A call for the notes and the receipts that no other call is there to carry."""
        checks = self.state.doubts_redis and not self.running
        if not (self.state.notes or checks) or draining or self.state.ending or _COURIER in self.state.calls:
            return None
        self.state.doubts_redis &= not checks
        self.call(None, "publish_events", Step(id=_COURIER), "publish events", True, tag=_CHECK * checks)
        return self.state.calls[_COURIER]

    def _input(self, call: Call) -> Json:
        extra: Json = {"notes": [note.wire() for note in self.state.notes]} if self.state.notes else {}
        self.state.notes = []
        if self.state.receipts:
            extra["receipts"] = self._receipts_given[call.id] = self.state.receipts
        if call.activity == "step_graph" and call.frame:
            used = self.state.used.get(self.state.frames[call.frame].scope, 1)
            extra["steps_left"] = self.state.max_steps - used + 1
        return call.input | extra

    def _charge(self, call: Call) -> bool:
        if not call.counts or call.frame is None:
            return True
        scope, limit = self.state.frames[call.frame].scope, self.state.max_steps
        if self.state.used.get(scope, 0) >= limit:
            message = (
                f"The turn used all of its {limit} steps. Raise limits.max_steps if the work is meant to be"
                " this long, or see in the trace which agent went round in circles."
            )
            self._fail(call.frame, [call], ErrorInfo.of(StepLimitError(message, max_steps=limit)))
            return False
        self.state.used[scope] = self.state.used.get(scope, 0) + 1
        call.counts = False
        return True

    def _check_deadlines(self) -> None:
        if self.state.deadline and self.state.deadline <= self.now:
            message = (
                f"The turn took over {self.outline.total_seconds:g} s. Raise timeout.total_request_seconds,"
                " which counts waits for approval too."
            )
            self.stop("failed", ErrorInfo.of(TurnTimeoutError(message)), hard=True)
        for frame in list(self.state.frames.values()):
            overdue = isinstance(frame, Visit) and frame.deadline and frame.deadline <= self.now
            if (
                overdue
                and isinstance(frame, Visit)
                and frame.path in self.state.frames
                and not self.state.ending
            ):
                message = (
                    f'Step "{frame.name or frame.agent}" took over {frame.timeout:g} s. Raise its'
                    " member_timeout, which counts waits too."
                )
                calls = self._calls_below(f"{frame.path}/")
                for call in calls:
                    self._halt(call, hard=True)
                self._fail(frame.path, calls, ErrorInfo.of(TurnTimeoutError(message)))

    def resolve(self, step: str, result: Result) -> None:
        asks = self.decisions.still_open(step, result.asks)
        call = self._returned(step, result.receipt)
        if call is None:
            return
        if result.asks or result.wait or result.elsewhere:
            call.asks, call.not_before = asks, self.now + result.wait if result.wait else 0.0
            call.summary = call.summary.removesuffix(" – ask first")
            call.elsewhere |= result.elsewhere
            return
        del self.state.calls[step]
        if call.frame is None:
            if result.accepted:
                self.decisions.accepted(call)
            return
        frame = self.state.frames[call.frame]
        frame.spend += result.spend
        if result.steps > 1:
            self.state.used[frame.scope] = self.state.used.get(frame.scope, 0) + result.steps - 1
        frame.on_result(self, call, result)

    def reject(self, step: str, error: ErrorInfo, receipt: str = "") -> None:
        self.decisions.still_open(step, [])
        call = self._returned(step, receipt)
        if call is None:
            return
        if call.frame is not None:
            self._fail(call.frame, [call], error)
            return
        del self.state.calls[step]
        if call.activity == RECORD or (call.tag == _CHECK and error.type == StateLostError.__name__):
            self.stop("failed", error)

    def _returned(self, step: str, receipt: str) -> Call | None:
        """The call, unless it was dropped or reissued meanwhile, or the turn is ending."""
        call, checked = self.running.pop(step), set(self._receipts_given.pop(step, ()))
        if receipt:  # It was written after the receipts that the step was given, and so vouches for them.
            self.state.receipts = [*(one for one in self.state.receipts if one not in checked), receipt]
        wanted = self.state.calls.get(step) is call and (call.frame is None or self.state.ending is None)
        return call if wanted else None

    def _fail(self, path: str, failed: list[Call], error: ErrorInfo) -> None:
        below: Frame | None = None
        at: str | None = path
        while at is not None:
            frame = self.state.frames[at]
            if self.culprit is None and isinstance(frame, Visit):
                self.culprit = at
            if frame.rescue(self, below, failed, error):
                break
            below, at = frame, frame.parent
        else:
            # The turn's other calls may be just as deadly, so none is left to go on.
            self.stop("failed", error, hard=error.type == WorkerLostError.__name__)
        self.culprit = None

    def stop(self, status: str, error: ErrorInfo, *, hard: bool = False) -> None:
        """End the turn. Frames and calls stay as they are, for `resume`."""
        for call in self.running.values():
            if call.frame is not None and (hard or self.state.ending is None):
                self._halt(call, hard=hard)
        if self.state.ending:
            return
        fields = {"turn": self.state.turn, "status": status, "output": self.state.last, "error": error}
        self.state.ending = CommitRequest.model_validate(fields)
        for frame in reversed(list(self.state.frames.values())):
            if isinstance(frame, Visit):
                frame.abandon(self, error)

    def closing(self) -> CommitRequest:
        assert self.state.ending is not None
        changes: Json = {"notes": self.state.notes, "receipts": self.state.receipts}
        if self.state.ending.status == "failed":
            changes["snapshot"] = self.state.model_copy(update={"ending": None, "notes": []}).packed()
        return self.state.ending.model_copy(update=changes)
