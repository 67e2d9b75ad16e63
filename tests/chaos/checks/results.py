"""What turns and sessions say of each call is true."""

import re

from tests.chaos import versions
from tests.chaos.evidence import calls_and_results
from tests.chaos.people.approvers import SUPPLIED, answer_to
from tests.chaos.people.bank import SETTLED
from tests.chaos.script import call_of

_NOT_MADE = re.compile(r"was not made(?! again)")
_TOKEN = re.compile(r"\bdone ([0-9a-f]{12})")
_CALL_ID = re.compile(r"turn-\d+/\d+\.\d+")
_IN_PLACE_OF_A_RESULT = {"reject": "It was rejected", "refuse": "its outcome is unknown", "supply": SUPPLIED}


def false_records(run):
    """No fault excuses these, in any turn, however it ended."""
    for place, messages in every_transcript(run):
        for call, text in statements(messages):
            tokens = [attempt.token for attempt in run.attempts[call]]
            if tokens and _NOT_MADE.search(text):
                yield f"{call}: it ran, and {place} says {text!r}"
            if not set(_TOKEN.findall(text)) <= set(tokens):
                yield f"{call}: {place} gives it the result {text!r}, which none of its attempts had"


def every_transcript(run):
    for name, seen in run.seen.items():
        for place, outcome in (
            ("its turn", seen.result),
            ("its turn, read again,", run.records.outcomes.get(name)),
        ):
            turn = getattr(outcome, "turn", outcome)
            yield place, getattr(turn, "messages", [])
    for name, session in run.records.sessions.items():
        yield name, session.messages


def statements(messages):
    """Each call's result, and each line about a call in the note that closes a failed turn."""
    for call, text in calls_and_results(messages):
        yield call_of(call.args), text
    for message in messages:
        for line in message.text.splitlines() if message.role == "assistant" else ():
            if call := _CALL_ID.search(line):
                yield call[0], line


def wrong_or_lost(run):
    """A completed turn holds each call once, with a real result or what was decided in its place."""
    for name, seen in run.completed.items():
        turn, result = run.script.turns[name], seen.result
        if result.output not in [
            f"All of {name} is done: {one.token}" for one in run.attempts[turn.model_calls[-1]]
        ]:
            yield f"{name}: its output is {result.output!r}, which the model never said"
        if name in run.rolled_back and not result.messages:
            continue  # Redis had lost the turn, so its outcome came from Temporal's history.
        made = calls_and_results(result.messages)
        if sorted(call_of(call.args) for call, _ in made) != [call.id for call in turn.calls]:
            yield f"{name}: holds the calls {[call_of(call.args) for call, _ in made]}"
        for call, text in made:
            called = call_of(call.args)
            if not any(part in text for part in _true_results(run, call, seen)):
                yield f"{called}: its result is {text!r}, and not one of {_true_results(run, call, seen)}"
            if any(attempt.reply != call.args["reply"] for attempt in run.attempts[called]):
                yield f"{called}: ran for a reply of the model that the turn doesn't hold"
        now = run.records.outcomes[name]
        if name in run.intact and getattr(now, "messages", None) != result.messages:
            yield f"{name}: its messages have changed since it ended"


def _true_results(run, call, seen):
    name = call_of(call.args)
    attempts, decisions = run.attempts[name], run.decisions[name]
    if call.name == "ask_user":
        return [answer_to(name) if one.choice == "answer" else "The user declined" for one in decisions]
    if decisions and (last := decisions[-1]).choice in _IN_PLACE_OF_A_RESULT:
        # A worker that was away may have come back with the real result just ahead of the decision.
        late = [attempt for attempt in attempts if run.was_away_at(attempt, last.asked_at)]
        return [_IN_PLACE_OF_A_RESULT[last.choice], *map(_result_of, late)]
    if not attempts and versions.is_banned(call.name, run.version_maybe_live(seen.ended_at)):
        return ["The policy doesn't allow"]
    return [_result_of(attempt) for attempt in attempts]


def _result_of(attempt):
    """`waits.wrong_value` checks which value a remittance got."""
    return {"remit": SETTLED, "pause": "The wait of"}.get(attempt.tool, f"done {attempt.token}")
