"""The one way in which a turn waits: for an approval, an answer, an outside event or the end of a sleep.

A call lists what it awaits, each with a deadline. A signal or that deadline makes a `Decision`. The workflow
doesn't judge it: it has `record_decision` check and record it, and if that accepts it, runs the waiting step
again. The step then finds the outcome in Redis.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from steadycrew.core.wire.activities import RECORD_DECISION
from steadycrew.core.wire.protocol import Decision, turn_of
from steadycrew.core.wire.results import Awaited
from steadycrew.core.wire.step_ids import StepId
from steadycrew.core.wire.steps import DecisionStep
from steadycrew.workflows.interpreter.frames import Call

if TYPE_CHECKING:
    from steadycrew.workflows.interpreter.interpreter import Interpreter

# Past this many waiting decisions, only those that name a wait of this turn are kept.
_MOST_STRAY_DECISIONS = 1000


class Waits:
    def __init__(self, run: Interpreter) -> None:
        # Older workflow code dropped a decision that no call waited for. While a history that it wrote is
        # replayed, this returns false, and such a decision is dropped again.
        self.keeps_unmatched: Callable[[], bool] = lambda: True
        self._run = run
        # For each running step, the waits that were settled while it ran. The step may have read them as
        # open a moment earlier. If it returns waiting for one, it must run again at once, or wait for ever.
        self._settled_meanwhile: dict[StepId, set[str]] = {}

    def awaited(self) -> list[Awaited]:
        state = self._run.state
        return [] if state.ending else [one for call in state.calls.values() for one in call.awaited]

    def receive(self, decision: Decision) -> None:
        waiting = self._run.state.decisions
        if len(waiting) < _MOST_STRAY_DECISIONS or (self._is_ours(decision) and self.keeps_unmatched()):
            waiting.append(decision)

    def _is_ours(self, decision: Decision) -> bool:
        return turn_of(decision.approval_id) == self._run.state.turn

    def match(self) -> None:
        """Have each waiting call's first decision, or else its expiry, checked and recorded."""
        state, now = self._run.state, self._run.now
        deciding = {call.tag for call in state.calls.values() if call.activity == RECORD_DECISION.name}
        for call in [call for call in state.calls.values() if call.awaited and call.id not in deciding]:
            decision = next((one for one in state.decisions if _ends(call.awaited, {one.approval_id})), None)
            expired = next((awaited for awaited in call.awaited if awaited.expires_at <= now), None)
            if decision:
                state.decisions.remove(decision)
                self._record(decision, call)
            elif expired:
                self._record(Decision(approval_id=expired.id, decision="expire"), call)
        # A decision can arrive before the result of the step that asked for it, so it is held while any runs.
        if state.decisions and all(call.awaited or call.not_before > now for call in state.calls.values()):
            self._record_unmatched()

    def _record_unmatched(self) -> None:
        """A step that waits on a timer may have posted a wait too. Only Redis knows, so ask there."""
        state = self._run.state
        ours = [decision for decision in state.decisions if self._is_ours(decision)]
        state.decisions = ours if ours and self.keeps_unmatched() else []
        if state.decisions:
            self._record(state.decisions.pop(0), None, unmatched=True)

    def withdraw(self, dropped: Call) -> None:
        for awaited in dropped.awaited:
            self._record(Decision(approval_id=awaited.id, decision="withdraw"), None)

    def _record(self, decision: Decision, waiting: Call | None, *, unmatched: bool = False) -> None:
        step_id = StepId.of_decision(decision.decision, decision.approval_id, unmatched=unmatched)
        step = DecisionStep(id=step_id, decision=decision, unmatched=unmatched)
        label = decision.decision + (f" by {decision.by}" if decision.by else "")
        self._run.call(None, RECORD_DECISION, step, label, local=True, tag=waiting.id if waiting else "")

    def accepted(self, recording: Call) -> None:
        self.look_again(DecisionStep.model_validate(recording.input).decision.approval_id)

    def look_again(self, name: str) -> None:
        """Run again the steps that wait for this approval, wait or event, since Redis has news of it."""
        for call in self._run.state.calls.values():
            if _ends(call.awaited, {name}):
                call.awaited = []
        for step in self._run.running:
            self._settled_meanwhile.setdefault(step, set()).add(name)

    def still_open(self, step: StepId, awaited: list[Awaited]) -> list[Awaited]:
        """What a step that has just returned is to wait for. That is nothing, if one is settled already."""
        return [] if _ends(awaited, self._settled_meanwhile.pop(step, set())) else awaited


def _ends(awaited: list[Awaited], names: set[str]) -> bool:
    return any(one.is_ended_by(name) for one in awaited for name in names)
