"""A call that waits is made once, and gets the first value that its own tenant was sent."""

import re
from collections import Counter

from tests.chaos.checks.repeats import attempts_after
from tests.chaos.checks.results import every_transcript, statements
from tests.chaos.evidence import error_type
from tests.chaos.people.bank import SETTLED
from tests.chaos.script import call_of, turn_of

_VALUE = re.compile(rf"{SETTLED} [0-9a-f]{{12}}")


def repeated(run):
    """A wait's events come after its record, and their note has the token of the attempt that returned it."""
    for call, events in run.wait_events.items():
        notes = {event.wait.note for event in events}
        recorded = [one for one in run.attempts[call] if f"{call} done {one.token}" in notes]
        if not recorded:
            yield f"{call}: it waited, and none of its attempts returned that wait"
        if turn_of(call) in run.rolled_back:
            continue  # Its record may be lost, but that excuses no repeat in `repeats.without_cause`.
        for first in recorded[:1]:
            for later in attempts_after(run, first):
                yield f"{call}: its wait was recorded from {first.worker}, and {later.worker} made it again"
        if len(recorded) > 1:
            yield f"{call}: it waited for {len(recorded)} of its attempts"
        stream = run.seen[turn_of(call)].events
        if any(
            event.type == "tool_call" and call_of(event.args) == call
            for event in stream[stream.index(events[0]) :]
        ):
            yield f"{call}: started after its wait was recorded"


def wrong_value(run):
    for place, messages in every_transcript(run):
        for call, text in statements(messages):
            values = _VALUE.findall(text)
            if len(values) > 1 or not set(values) <= _first_values(run, call):
                yield f"{call}: {place} gives it {text!r}, and its first value is {_first_values(run, call)}"
    for call, events in run.wait_events.items():
        counts = Counter(event.type for event in events)
        # A value that came first ends the wait before it is posted.
        if turn_of(call) in run.intact and (counts["wait"] > 1 or counts["wait_ended"] != 1):
            yield f"{call}: its wait began {counts['wait']} times, and ended {counts['wait_ended']} times"


def _first_values(run, call):
    """The first, and each later one that came when Redis may have lost all those before it."""
    values = set()
    for delivery in run.deliveries_for(call):
        values.add(delivery.value)
        if not run.ledger.may_have_lost(delivery):
            break
    return values


def dropped(run):
    standing = {}
    for delivery in run.ledger.deliveries:
        event = (delivery.call, delivery.tenant)
        if problem := _answer_problem(run, delivery, standing.get(event)):
            yield f"{delivery.call}: {problem}"
        if delivery.acknowledged and not run.ledger.may_have_lost(delivery):
            standing.setdefault(event, delivery)
    for call, events in run.wait_events.items():
        turn = run.script.turns[turn_of(call)]
        ends = [event.decision for event in events if event.type == "wait_ended"]
        lost_its_state = turn.id in run.rolled_back and run.seen[turn.id].result is not None
        if (call, turn.tenant) in standing and "deliver" not in ends and not lost_its_state:
            yield f"{call}: its delivery was acknowledged, and never ended its wait"


def _answer_problem(run, delivery, first):
    """`first` is an earlier delivery of the same key and tenant that Redis must still have."""
    if first and first.value != delivery.value:
        if error_type(delivery.refusal) != "TurnConflictError":
            return f"another value got no conflict, but {delivery.refusal or 'a receipt'}"
    elif first and delivery.acknowledged and not delivery.repeated:
        return "its acknowledged delivery was unknown when it came again"
    elif delivery.refusal:
        rivals = [
            one
            for one in run.ledger.deliveries
            if (one.call, one.tenant) == (delivery.call, delivery.tenant) and one.value != delivery.value
        ]
        met_a_rival = not first and any(one.at < delivery.at for one in rivals)
        if not (met_a_rival and error_type(delivery.refusal) == "TurnConflictError"):
            return f"its delivery for {delivery.tenant} was refused: {delivery.refusal!r}"
    return None
