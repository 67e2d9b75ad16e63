"""What each activity carries between the workflow and Redis, beside its own work: events and receipts."""

from __future__ import annotations

from steadycrew.core.base import Json
from steadycrew.core.wire.step_ids import StepId
from steadycrew.workflows.interpreter.state import State

# The step that is run just to carry these, when no other is due.
COURIER_STEP = StepId("events")
# Its tag, if it was run to check the receipts.
CHECKS_RECEIPTS = "check"


class Courier:
    def __init__(self, state: State) -> None:
        self._state = state
        self._receipts_given: dict[StepId, list[str]] = {}

    def load(self, step: StepId) -> Json:
        """What to add to the input of a step that is starting, under the stored names of `Step`'s fields."""
        state, extra = self._state, Json()
        if state.carried_events:
            extra["notes"] = [event.wire() for event in state.carried_events]
            state.carried_events = []
        if state.receipts:
            extra["receipts"] = self._receipts_given[step] = state.receipts
        return extra

    def unload(self, step: StepId, receipt: str) -> None:
        """Take the receipt of a step that has returned.

        The step checked the receipts that it was given before it wrote anything. Redis loses only its latest
        writes, so the new receipt replaces those, and the list stays short.
        """
        checked = set(self._receipts_given.pop(step, ()))
        if receipt:
            self._state.receipts = [*(one for one in self._state.receipts if one not in checked), receipt]
