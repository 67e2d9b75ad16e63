"""The checks. Each yields a line for every place where the product and the ledger disagree."""

import json
from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import pairwise

from tests.chaos.ledger import Answer, Attempt
from tests.chaos.script import Script
from tests.chaos.users import APPROVER, SUPPLIED, Seen

TOOL_PRICE = 0.01


@dataclass
class Evidence:
    """Up to `deaths`, it comes from outside the product. The rest is what the product says."""

    script: Script
    attempts: dict[str, list[Attempt]]
    answers: list[Answer]
    deaths: dict[str, float]
    seen: dict[str, Seen]
    sessions: dict
    audit: list
    budget: object
    inbox: list
    listed: list[str]
    open_workflows: list[str]

    def __post_init__(self):
        self.answers_to = defaultdict(list)
        for answer in self.answers:
            self.answers_to[answer.call].append(answer)
        self.completed = {
            name: seen
            for name, seen in self.seen.items()
            if getattr(seen.result, "status", "") == "completed"
        }


def lost_or_stuck(run):
    for name in run.script.turns:
        if name not in run.completed:
            seen = run.seen.get(name)
            last = seen and seen.events and f"{seen.events[-1].type} of step {seen.events[-1].step}"
            yield f"{name}: {repr(seen.result) if seen else 'never sent'}; its last event: {last}"
    if sorted(run.listed) != sorted(run.seen):
        yield f"{len(run.listed)} turns are listed, and {len(run.seen)} were sent"
    yield from (f"{name}: its workflow is still open" for name in run.open_workflows)
    yield from (f"{approval.id}: still in the inbox" for approval in run.inbox)


def repeated(run):
    """Only a worker's death excuses a second attempt.

    The first record of a call wins. So had the earlier attempt been recorded, its token would be in the
    turn's messages, where `misrecorded` expects the last one's.
    """
    for call, attempts in run.attempts.items():
        for earlier, later in pairwise(attempts):
            if run.deaths.get(earlier.worker, float("inf")) > later.at:
                yield f"{call}: made again by {later.worker} while {earlier.worker}, which began it, lived"
            if earlier.key != later.key:
                yield f"{call}: made again with another idempotency key"
    keys = Counter(attempts[0].key for attempts in run.attempts.values() if attempts and attempts[0].key)
    yield from (f"{count} calls share the key {key}" for key, count in keys.items() if count > 1)


def unapproved(run):
    for name, call in run.script.calls.items():
        answers = run.answers_to[name]
        grants = [answer for answer in answers if answer.choice in ("approve", "edit", "again")]
        if (asked := sum(answer.kind == "tool" for answer in answers)) > call.gated:
            yield f"{name}: approval was asked for {asked} times"
        for number, attempt in enumerate(run.attempts[name]):
            if attempt.amount != call.approved_amount:
                yield f"{name}: ran with {attempt.amount}, and not {call.approved_amount}"
            if call.gated and sum(grant.at < attempt.at for grant in grants) <= number:
                yield f"{name}: run {number + 1} had no approval of its own"
            if call.gated and attempt.approver != APPROVER:
                yield f"{name}: ran with the approver {attempt.approver}"


def misrecorded(run):
    """Each turn holds the result of each call's last attempt, or what the approver said in its place."""
    for name, seen in run.completed.items():
        turn, messages = run.script.turns[name], seen.result.messages
        made = [call for message in messages for call in message.tool_calls]
        if sorted(call.args["call"] for call in made) != [call.id for call in turn.calls]:
            yield f"{name}: holds the calls {[call.args['call'] for call in made]}"
        results = {message.tool_call_id: message.text for message in messages if message.role == "tool"}
        for call in made:
            called = call.args["call"]
            if (expected := _expected_result(run, run.script.calls[called])) not in results[call.id]:
                yield f"{called}: its result is {results[call.id]!r}, and not {expected!r}"
            reply = run.attempts[called.partition(".")[0]][-1].token
            if {call.args["reply"], *(attempt.reply for attempt in run.attempts[called])} != {reply}:
                yield f"{called}: comes from a reply that the model was asked for again"
        if seen.result.output != f"All of {name} is done: {run.attempts[turn.model_calls[-1]][-1].token}":
            yield f"{name}: its output is {seen.result.output!r}, which is not the model's last reply"


def _expected_result(run, call):
    answers, attempts = run.answers_to[call.id], run.attempts[call.id]
    said = {"reject": "It was rejected", "refuse": "its outcome is unknown", "supply": SUPPLIED}
    if answers and answers[-1].choice in said:
        return said[answers[-1].choice]
    return f"done {attempts[-1].token}" if attempts else "(it never ran)"


def disordered(run):
    for name, turns in run.script.sessions.items():
        if any(turn.id not in run.completed for turn in turns):
            continue
        results = [run.completed[turn.id].result for turn in turns]
        messages = run.sessions[name].messages
        said = [(one.role, one.text) for one in messages if one.role != "tool" and not one.tool_calls]
        expected = [
            part for one in results for part in (("user", f"Please {one.turn_id}"), ("assistant", one.output))
        ]
        if said != expected or messages != [message for one in results for message in one.messages]:
            yield f"{name}: holds {json.dumps(said)}"
    for name, seen in run.completed.items():
        yield from (f"{name}: {problem}" for problem in _stream_problems(run.script.turns[name], seen))


def _stream_problems(turn, seen):
    texts = defaultdict(str)
    for event in seen.events:
        if event.type in ("text", "reset") and event.visible:
            texts[event.step] = texts[event.step] + event.text if event.type == "text" else ""
    if (shown := "".join(texts.values())) != seen.result.output:
        yield f"its reader saw {shown!r}"
    counts = Counter(event.type for event in seen.events)
    expected = {"done": 1, "tool_result": len(turn.calls), "approval_resolved": counts["approval"]}
    yield from (
        f"{counts[kind]} {kind} events, not {count}"
        for kind, count in expected.items()
        if counts[kind] != count
    )


def miscounted(run):
    if len(run.completed) < len(run.script.turns):
        return
    allowed = [call.id for call in run.script.calls.values() if not call.rejected]
    words = {"approve": "approve", "again": "approve", "supply": "approve", "edit": "edit"}
    expected = Counter((name, "allow") for name in allowed)
    expected += Counter((answer.call, words.get(answer.choice, "deny")) for answer in run.answers)
    audited = Counter((event.args["call"], event.decision) for event in run.audit)
    for entry in (expected - audited) + (audited - expected):
        yield f"{entry[0]}: {audited[entry]} {entry[1]} events in the audit log, not {expected[entry]}"
    usages = {name: seen.result.usage for name, seen in run.completed.items()}
    for name, usage in usages.items():
        if usage.model_calls != len(run.script.turns[name].model_calls):
            yield f"{name}: counts {usage.model_calls} model calls"
    sums = {
        "tools": (sum(run.budget.by_tool.values()), len(allowed) * TOOL_PRICE),
        "all": (run.budget.spent_usd, sum(usage.cost_usd for usage in usages.values())),
    }
    for what, (charged, due) in sums.items():
        if abs(charged - due) > 1e-6:
            yield f"the budget has ${charged} spent on {what}, and not ${due}"


CHECKS = {
    "turns lost, failed or stuck": lost_or_stuck,
    "calls repeated without a crash": repeated,
    "gated calls run unapproved": unapproved,
    "recorded calls repeated, or results lost": misrecorded,
    "messages or events doubled or out of order": disordered,
    "audit events or charges doubled or lost": miscounted,
}
