"""What each kind of step reads from its turn before it writes anything, for its lease to bring along."""

from __future__ import annotations

from steadycrew.activities.agents.history import FIRST_BATCH
from steadycrew.core.wire import facts
from steadycrew.core.wire.steps import CallStep, GraphStep, LeaveStep, ModelStep, Step
from steadycrew.store.turn.journal import call_fields, fact_field, record_field
from steadycrew.store.turn.kept import PIECES
from steadycrew.store.turn.read_ahead import Field, Wanted


def first_reads(step: Step) -> Wanted:
    match step:
        case ModelStep():
            passes = [step.frame.child(number) for number in range(1, step.number)[-FIRST_BATCH:]]
            # Most passes make one call.
            records = [*step.assignment.input_records, *passes, *(one.call(0) for one in passes)]
            return Wanted(
                [
                    *call_fields(step.id),
                    *map(record_field, [*records, *step.transfer_replies.values()]),
                    fact_field(facts.left_out(step.frame, step.epoch)),
                    Field("whole", PIECES + step.frame),
                ]
            )
        case CallStep():
            return Wanted([*call_fields(step.id), record_field(step.reply)], slots=True)
        case GraphStep():
            records = step.assignment.input_records if step.number == 1 else []
            noted = [fact_field(facts.tally(step.id)), fact_field(facts.hidden_breakpoints(step.frame))]
            return Wanted([*map(record_field, records), *noted], slots=True)
        case LeaveStep():
            records = [*step.assignment.input_records, *filter(None, [step.reply])]
            return Wanted([*map(record_field, records)], slots=True)
    return Wanted()
