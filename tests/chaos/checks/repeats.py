"""A call is made again only if it was cut off, and never once it has a record."""

from collections import Counter, defaultdict
from itertools import combinations

from tests.chaos.evidence import calls_and_results
from tests.chaos.script import call_of


def without_cause(run):
    """From the ledger alone. Of two attempts, the worker of one must have died, frozen or lost Redis.

    That is usually the earlier one. But a worker that is held up just after it has started a call makes it
    when it comes back, so its attempt can reach the ledger after the one that replaced it.
    """
    for call, attempts in run.attempts.items():
        for earlier, later in combinations(attempts, 2):
            if not (run.was_cut_off(earlier, before=later.at) or run.was_away_at(later, earlier.at)):
                yield f"{call}: made again by {later.worker}, though {earlier.worker} was not cut off"
        if len({attempt.key for attempt in attempts}) > 1:
            yield f"{call}: made again with another idempotency key"
    keys = Counter(attempts[0].key for attempts in run.attempts.values() if attempts and attempts[0].key)
    yield from (f"{count} calls share the key {key}" for key, count in keys.items() if count > 1)


def after_the_record(run):
    for name, seen in run.seen.items():
        # A rollback loses events, but it excuses no repeat in `without_cause`.
        if seen.result is not None and name not in run.rolled_back:
            yield from _runs_without_a_start(run, run.script.turns[name], seen.events)
    for name, seen in run.completed.items():
        yield from _attempts_after_the_recorded_one(run, run.script.turns[name], seen.result)


def _runs_without_a_start(run, turn, events):
    """Each start of a tool call emits a `tool_call` event in the same write, and so does its record."""
    starts, recorded = defaultdict(set), set()
    for event in events:
        if event.type == "tool_result":
            recorded.add(event.step)
        elif event.type == "tool_call":
            starts[call_of(event.args)].add(event.attempt)
            if event.step in recorded:
                yield f"{call_of(event.args)}: started after its result was recorded"
    for call in turn.calls:
        runs, started = run.attempts[call.id], len(starts[call.id])
        if len(runs) > started:
            made = " and ".join(f"{one.worker} at +{one.at - runs[0].at:.1f} s" for one in runs)
            yield f"{call.id}: {runs[0].tool} ran {len(runs)} times ({made}), with {started} start on record"


def _attempts_after_the_recorded_one(run, turn, result):
    """The first record of a call wins, so the token in the turn shows which attempt was recorded."""
    held = " ".join([result.output, *(f"{c.args} {text}" for c, text in calls_and_results(result.messages))])
    for call in [*turn.model_calls, *(call.id for call in turn.calls)]:
        attempts = run.attempts[call]
        recorded = next((attempt for attempt in attempts if attempt.token in held), None)
        for later in attempts_after(run, recorded) if recorded else ():
            yield f"{call}: recorded from {recorded.worker}, and made again by {later.worker}"


def attempts_after(run, recorded):
    """The attempts at the same call that surely began after this one had its record."""
    attempts = run.attempts[recorded.call]
    for later in attempts[attempts.index(recorded) + 1 :]:
        came_late = run.was_away_at(later, recorded.at)
        # A tool's result is kept even from a worker that has lost the step. A model's reply is not.
        recorded_late = recorded.kind == "tool" and run.was_away_at(recorded, later.at)
        if not (came_late or recorded_late):
            yield later
