"""Matching the decisions that reach a turn with the calls that wait for them."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from steadycrew.core.wire.protocol import Ask, Decision, DecisionStep, turn_of
from steadycrew.workflows.interpreter.frames import Call

if TYPE_CHECKING:
    from steadycrew.workflows.interpreter.interpreter import Interpreter

RECORD = "record_decision"
_FIRST_RELEASE_BUFFER = 1000


class Decisions:
    """`keeps_unmatched` is false while a history of the first release is replayed, which dropped those."""

    def __init__(self, run: Interpreter) -> None:
        self.keeps_unmatched: Callable[[], bool] = lambda: True
        self._run = run
        # For each running step, the approvals that were settled after it may have looked.
        self._overtaken: dict[str, set[str]] = {}

    def receive(self, decision: Decision) -> None:
        waiting = self._run.state.decisions
        if len(waiting) < _FIRST_RELEASE_BUFFER or (self._is_ours(decision) and self.keeps_unmatched()):
            waiting.append(decision)

    def _is_ours(self, decision: Decision) -> bool:
        return turn_of(decision.approval_id) == self._run.state.turn

    def match(self) -> None:
        """Have each waiting call's first decision, or else its expiry, checked and recorded."""
        state, now = self._run.state, self._run.now
        deciding = {call.tag for call in state.calls.values() if call.activity == RECORD}
        for call in [call for call in state.calls.values() if call.asks and call.id not in deciding]:
            ids = [ask.approval_id for ask in call.asks]
            decision = next((sent for sent in state.decisions if sent.approval_id in ids), None)
            expired = next((ask for ask in call.asks if ask.expires_at <= now), None)
            if decision:
                state.decisions.remove(decision)
                self.record(decision, call)
            elif expired:
                self.record(Decision(approval_id=expired.approval_id, decision="expire"), call)
        # A decision may overtake the result of the step that asked for it, so it is held while any step runs.
        if state.decisions and all(call.asks or call.not_before > now for call in state.calls.values()):
            self._record_unmatched()

    def _record_unmatched(self) -> None:
        """Its step may be waiting on a timer, and will ask later. Only Redis knows, so it is sent there."""
        state = self._run.state
        ours = [decision for decision in state.decisions if self._is_ours(decision)]
        state.decisions = ours if ours and self.keeps_unmatched() else []
        if state.decisions:
            self.record(state.decisions.pop(0), None, unmatched=True)

    def record(self, decision: Decision, waiting: Call | None, *, unmatched: bool = False) -> None:
        name = f"{decision.decision}{'?' if unmatched else ':'}{decision.approval_id}"
        step = DecisionStep(id=name, decision=decision, unmatched=unmatched)
        label = decision.decision + (f" by {decision.by}" if decision.by else "")
        self._run.call(None, RECORD, step, label, True, tag=waiting.id if waiting else "")

    def accepted(self, recording: Call) -> None:
        if recording.tag in self._run.state.calls:
            self._run.state.calls[recording.tag].asks = []
        elif recording.input.get("unmatched"):
            self.look_again(recording.input["decision"]["approval_id"])

    def look_again(self, approval_id: str) -> None:
        """Run the step again that waits for this approval, which has been settled by another way."""
        for call in self._run.state.calls.values():
            if _includes(call.asks, {approval_id}):
                call.asks = []
        for step in self._run.running:
            self._overtaken.setdefault(step, set()).add(approval_id)

    def still_open(self, step: str, asks: list[Ask]) -> list[Ask]:
        """What a step that has returned is to wait for: nothing, if it has to look again."""
        return [] if _includes(asks, self._overtaken.pop(step, set())) else asks


def _includes(asks: list[Ask], approvals: set[str]) -> bool:
    return any(ask.approval_id in approvals for ask in asks)
