"""What turns' histories show. The rules for actions are those of https://docs.temporal.io/cloud/actions."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

import temporalio.client
from temporalio.api.history.v1 import HistoryEvent

# The events that are one action each.
_ACTIONS = {
    "workflow_execution_started": "workflow starts",
    "activity_task_scheduled": "activities",
    "timer_started": "timers",
    "workflow_execution_signaled": "signals",
    "signal_external_workflow_execution_initiated": "signals",
}
_EXEMPT_SEARCH_ATTRIBUTES = {"TemporalChangeVersion"}


@dataclass
class Tally:
    # By their kind. An activity's heartbeats are actions too, but leave no event.
    actions: Counter[str] = field(default_factory=Counter)
    local_activities: int = 0
    task_timeouts: int = 0

    @property
    def retries(self) -> int:
        return self.actions["retries"]

    def add(self, history: Iterable[HistoryEvent]) -> None:
        tasks_with_markers, previous = set(), ""
        for event in history:
            attributes = event.WhichOneof("attributes") or ""
            kind, details = attributes.removesuffix("_event_attributes"), getattr(event, attributes)
            if kind == "marker_recorded":
                tasks_with_markers.add(details.workflow_task_completed_event_id)
                self.local_activities += details.marker_name == "core_local_activity"
                continue
            if kind in _ACTIONS:
                self.actions[_ACTIONS[kind]] += 1
            elif kind == "activity_task_started":
                self.actions["retries"] += details.attempt - 1
            elif kind == "workflow_task_completed":
                metering = details.metering_metadata
                self.actions["retries"] += metering.nonfirst_local_activity_execution_attempts
            elif kind == "upsert_workflow_search_attributes":
                names = set(details.search_attributes.indexed_fields)
                self.actions["search attributes"] += bool(names - _EXEMPT_SEARCH_ATTRIBUTES)
            elif (previous, kind) == ("workflow_task_completed", "workflow_task_scheduled"):
                self.actions["workflow task heartbeats"] += 1
            elif kind == "workflow_task_timed_out":
                self.task_timeouts += 1
            previous = kind
        # All the local activities of one workflow task are a single action.
        self.actions["tasks with local activities"] += len(tasks_with_markers)


async def tally(temporal: temporalio.client.Client, turn_ids: Iterable[str]) -> Tally:
    total = Tally()
    for turn_id in turn_ids:
        total.add((await temporal.get_workflow_handle(turn_id).fetch_history()).events)
    return total
