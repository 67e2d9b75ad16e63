"""Matching the decisions that reach a turn with the calls that wait for them.

The workflow doesn't judge a decision. It has `record_decision` check and record it, and if that accepts it,
runs the waiting step again. The step then finds the decision in Redis.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from steadycrew.core.wire.activities import RECORD_DECISION
from steadycrew.core.wire.protocol import Decision, turn_of
from steadycrew.core.wire.results import AwaitedApproval
from steadycrew.core.wire.step_ids import StepId
from steadycrew.core.wire.steps import DecisionStep
from steadycrew.workflows.interpreter.frames import Call

if TYPE_CHECKING:
    from steadycrew.workflows.interpreter.interpreter import Interpreter

# Past this many waiting decisions, only those that name an approval of this turn are kept.
_MOST_STRAY_DECISIONS = 1000


class Decisions:
    def __init__(self, run: Interpreter) -> None:
        # Older workflow code dropped a decision that no call waited for. While a history that it wrote is
        # replayed, this returns false, and such a decision is dropped again.
        self.keeps_unmatched: Callable[[], bool] = lambda: True
        self._run = run
        # For each running step, the approvals that were settled while it ran. The step may have read them as
        # open a moment earlier. If it returns waiting for one, it must run again at once, or wait for ever.
        self._settled_meanwhile: dict[StepId, set[str]] = {}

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
        for call in [call for call in state.calls.values() if call.approvals and call.id not in deciding]:
            ids = [awaited.approval_id for awaited in call.approvals]
            decision = next((sent for sent in state.decisions if sent.approval_id in ids), None)
            expired = next((awaited for awaited in call.approvals if awaited.expires_at <= now), None)
            if decision:
                state.decisions.remove(decision)
                self.record(decision, call)
            elif expired:
                self.record(Decision(approval_id=expired.approval_id, decision="expire"), call)
        # A decision can arrive before the result of the step that asked for it, so it is held while any runs.
        if state.decisions and all(call.approvals or call.not_before > now for call in state.calls.values()):
            self._record_unmatched()

    def _record_unmatched(self) -> None:
        """A step that waits on a timer may have posted an approval too. Only Redis knows, so ask there."""
        state = self._run.state
        ours = [decision for decision in state.decisions if self._is_ours(decision)]
        state.decisions = ours if ours and self.keeps_unmatched() else []
        if state.decisions:
            self.record(state.decisions.pop(0), None, unmatched=True)

    def record(self, decision: Decision, waiting: Call | None, *, unmatched: bool = False) -> None:
        step_id = StepId.of_decision(decision.decision, decision.approval_id, unmatched=unmatched)
        step = DecisionStep(id=step_id, decision=decision, unmatched=unmatched)
        label = decision.decision + (f" by {decision.by}" if decision.by else "")
        self._run.call(None, RECORD_DECISION, step, label, local=True, tag=waiting.id if waiting else "")

    def accepted(self, recording: Call) -> None:
        """Let the step that waited for this decision run again."""
        if waiting := self._run.state.calls.get(StepId(recording.tag)):
            waiting.approvals = []
        elif (step := DecisionStep.model_validate(recording.input)).unmatched:
            self.look_again(step.decision.approval_id)

    def look_again(self, approval_id: str) -> None:
        """Run again whichever step waits for this approval, which is already settled in Redis."""
        for call in self._run.state.calls.values():
            if _includes(call.approvals, {approval_id}):
                call.approvals = []
        for step in self._run.running:
            self._settled_meanwhile.setdefault(step, set()).add(approval_id)

    def still_open(self, step: StepId, awaited: list[AwaitedApproval]) -> list[AwaitedApproval]:
        """What a step that has just returned is to wait for. That is nothing, if one is settled already."""
        return [] if _includes(awaited, self._settled_meanwhile.pop(step, set())) else awaited


def _includes(awaited: list[AwaitedApproval], approval_ids: set[str]) -> bool:
    return any(one.approval_id in approval_ids for one in awaited)
