"""Short chaos runs, and proof that their checks can fail. `python -m tests.chaos` is the long one."""

import copy
from collections import Counter
from dataclasses import replace
from itertools import product
from types import SimpleNamespace

import pytest

from steadycrew.errors import DecisionError, StateLostError
from tests.chaos.checks import accounts, conversations, endings, permissions, repeats, results, rules, waits
from tests.chaos.evidence import Evidence
from tests.chaos.faults import KINDS, plan
from tests.chaos.ledger import Deploy, Lapse, Rollback
from tests.chaos.run import Options, chaos
from tests.chaos.script import DELIVERIES, TRICKS, turn_of

pytestmark = pytest.mark.timeout(400)

SHORT = Options(
    turns=50,
    workers=2,
    sessions=6,
    faults=5,
    kinds=("kill-worker", "kill-server", "freeze-before-call", "partition"),
    workers_from=None,
)


@pytest.fixture(scope="module")
async def report(tmp_path_factory):
    return await chaos(SHORT, tmp_path_factory.mktemp("chaos"))


@pytest.fixture
def run(report):
    """A copy of the evidence, to spoil. It has no faults, so that nothing is excused by chance."""
    run = copy.deepcopy(report.run)
    run.ledger.lapses.clear()
    return run


@pytest.fixture
def call(run):
    """Some gated call that was approved, ran once, and gave its result."""
    return next(
        name
        for name in ran_once(run, "pay", "wire", "refund")
        if [answer.choice for answer in run.decisions[name]] == ["approve"]
    )


@pytest.fixture
def remittance(run):
    """Some call that waited, and whose key got another tenant's value, its own twice, and then another."""
    sent = Counter(delivery.call for delivery in run.ledger.deliveries)
    return next(name for name in ran_once(run, "remit") if sent[name] == 4 and run.wait_events[name])


@pytest.fixture
def votes(run):
    """The valid votes on some payment under rules: an approval, an edit, and an approval of that edit."""
    name = next(
        name for name in ran_once(run, "disburse") if [one.choice for one in run.decisions[name]] == ["edit"]
    )
    return [vote for vote in run.votes[name] if not vote.trick]


def ran_once(run, *tools):
    return [
        one.id for one in run.script.calls.values() if one.tool in tools and len(run.attempts[one.id]) == 1
    ]


def weighed_again(run):
    return Evidence(run.script, run.ledger, run.seen, run.records)


def found(check, run, subject):
    return [line for line in check(run) if line.startswith(f"{subject}:")]


def run_again(run, call, seconds_later):
    first = run.attempts[call][0]
    run.attempts[call].append(replace(first, at=first.at + seconds_later, worker="other", token="second"))
    return first


def roll_back(run, turn):
    run.ledger.rollbacks.append(Rollback(run.seen[turn].sent_at, run.seen[turn].sent_at))
    return weighed_again(run)


def test_turns_survive_kills_a_freeze_and_a_partition(report):
    assert not any(report.problems.values()), str(report)
    assert {(fault.kind, *fault.targets) for fault in report.struck} == {
        ("kill-worker", "worker"),
        ("kill-server", "redis"),
        ("kill-server", "temporal"),
        ("freeze-before-call", "clerk"),
        ("partition", "redis"),
    }
    assert report.recoveries
    assert {"approve", "edit", "reject"} <= {answer.choice for answer in report.run.answers}


def test_the_short_run_has_every_kind_of_wait_and_of_invalid_vote(report):
    run = report.run
    used = {(turn.agent, call.tool) for turn in run.script.turns.values() for call in turn.calls}
    assert used >= set(product(("clerk", "analyst"), ("remit", "pause", "ask_user", "disburse")))
    assert {run.script.calls[name].delivery for name in run.wait_events} == {*DELIVERIES, None}
    assert {vote.trick for vote in run.ledger.votes} == {*TRICKS, None}


@pytest.mark.long
@pytest.mark.timeout(900)
@pytest.mark.parametrize("local_steps", [False, True], ids=["activities", "local steps"])
async def test_turns_survive_every_kind_of_fault(tmp_path, local_steps):
    report = await chaos(Options(turns=200, sessions=8, faults=11, local_steps=local_steps), tmp_path)
    assert not any(report.problems.values()), str(report)
    assert {fault.kind for fault in report.struck} == set(KINDS)
    assert "wire_2" in {attempt.tool for attempt in report.run.ledger.attempts()}


def test_the_default_run_has_every_variant_of_every_fault():
    options = Options()
    planned = plan(options.seed, options.faults, options.kinds, options.outage)
    variants = {(kind, targets) for kind in KINDS for targets in KINDS[kind]}
    assert {(fault.kind, fault.targets) for fault in planned} == variants


def test_the_checks_notice_a_stuck_turn(run):
    run.seen["turn-3"].result = None
    assert found(endings.lost_or_stuck, weighed_again(run), "turn-3")


def test_only_a_turn_that_met_a_rollback_may_lose_its_state(run):
    run.seen["turn-3"].result = StateLostError("Redis went back.")
    assert found(endings.lost_or_stuck, weighed_again(run), "turn-3")
    assert not found(endings.lost_or_stuck, roll_back(run, "turn-3"), "turn-3")


def test_the_checks_notice_a_poison_turn_that_kills_too_many_workers(run, call):
    turn = run.script.add_poison_turn("clerk")
    error = type("WorkerLostError", (Exception,), {})()
    run.seen[turn.id] = replace(run.seen["turn-3"], result=error)
    run.records.outcomes[turn.id] = error
    run.records.listed.append(SimpleNamespace(turn_id=turn.id, status="failed"))
    run.attempts[turn.calls[0].id] = run.attempts[call] * endings.POISON_DEATHS
    assert not found(endings.lost_or_stuck, run, turn.id)
    run.attempts[turn.calls[0].id] += run.attempts[call]
    assert found(endings.lost_or_stuck, run, turn.id)


def test_the_checks_notice_a_worker_that_exits_with_no_poison(run):
    run.ledger.exits["worker-0"] = (0, 1)
    assert found(endings.workers_lost, run, "worker-0")


def test_the_checks_notice_a_worker_that_never_comes_back(run, call):
    run.ledger.lapses.append(Lapse("idle", "without redis", 0, 1))
    run.attempts[call] *= 200
    assert found(endings.workers_lost, run, "idle")


def test_the_checks_notice_a_repeated_call(run, call):
    run_again(run, call, 0.001)
    for check in (repeats.without_cause, repeats.after_the_record, permissions.unapproved):
        assert found(check, run, call)


@pytest.mark.parametrize(
    ("kind", "began", "excused"),
    [
        ("dead", 0.1, True),
        ("frozen", 0.1, True),
        ("without redis", 0.1, True),
        ("without temporal", 0.1, False),
        ("frozen", -60, False),
        ("dead", 7, False),
    ],
)
def test_a_second_attempt_is_excused_only_by_a_fault_at_the_first(run, call, kind, began, excused):
    first = run_again(run, call, 8)
    run.ledger.lapses.append(Lapse(first.worker, kind, first.at + began, first.at + began + 10))
    assert bool(found(repeats.without_cause, run, call)) != excused


def test_a_freeze_excuses_no_run_that_lacks_a_start_and_an_approval(run, call):
    first = run_again(run, call, 5)
    run.ledger.lapses.append(Lapse("other", "frozen", first.at - 5, first.at + 5))
    assert not found(repeats.without_cause, run, call)
    assert found(repeats.after_the_record, run, call)
    assert found(permissions.unapproved, run, call)


def test_a_death_excuses_no_repeat_of_a_call_that_was_recorded(run, call):
    first = run_again(run, call, 5)
    run.ledger.lapses.append(Lapse(first.worker, "dead", first.at + 1, first.at + 1))
    assert any("recorded from" in line for line in found(repeats.after_the_record, run, call))


@pytest.mark.parametrize("change", [{"at": 0}, {"amount": 900}], ids=["too early", "another amount"])
def test_the_checks_notice_a_call_that_was_not_approved(run, call, change):
    run.attempts[call][0] = replace(run.attempts[call][0], **change)
    assert found(permissions.unapproved, run, call)


def test_the_checks_notice_calls_that_ignore_a_newer_version(run):
    run.ledger.deploys.append(Deploy(version=9, launched=0, live=0))
    assert any("had no approval" in line for line in permissions.unapproved(run))
    assert list(permissions.banned(run))


def test_the_checks_notice_a_decision_that_was_dropped(run, call):
    run.decisions[call][0].refusal = DecisionError("Too late.")
    assert found(permissions.refused, run, call)


@pytest.mark.parametrize("lie", ["This call was not made: the turn ended first.", "done 0123456789ab"])
@pytest.mark.parametrize("place", ["turn", "session", "closing note"])
def test_not_even_a_rollback_excuses_a_false_record(run, call, place, lie):
    turn = run.script.turns[turn_of(call)]
    holder = run.seen[turn.id].result if place == "turn" else run.records.sessions[turn.session]
    messages, token = holder.messages, run.attempts[call][0].token
    index = next(index for index, message in enumerate(messages) if token in message.text)
    change = (
        {"role": "assistant", "content": f"- pay({call}): {lie}"} if "note" in place else {"content": lie}
    )
    messages[index] = messages[index].model_copy(update=change)
    assert found(results.false_records, roll_back(run, turn.id), call)


def test_the_checks_notice_a_result_of_a_call_that_never_ran(run, call):
    run.attempts[call].clear()
    assert found(results.wrong_or_lost, run, call)


@pytest.mark.parametrize("spoil", [list.reverse, list.clear, lambda messages: messages.append(messages[-1])])
def test_the_checks_notice_messages_that_are_out_of_order_lost_or_doubled(run, spoil):
    spoil(run.records.sessions["session-0"].messages)
    assert found(conversations.disordered, run, "session-0")


def test_the_checks_notice_a_model_that_missed_an_earlier_turn(run):
    turn = next(turns[1].id for turns in run.script.sessions.values() if len(turns) > 1)
    run.ledger.histories.append((turn, [f"Please {turn}"]))
    assert found(conversations.wrongly_shown, run, turn)


@pytest.mark.parametrize("spoil", [list.pop, lambda audit: audit.append(audit[0])], ids=["lost", "doubled"])
def test_the_checks_notice_an_audit_event_that_is_lost_or_doubled(run, spoil):
    run.records.audit = [event for event in run.records.audit if not event.roles]
    spoil(run.records.audit)
    assert list(accounts.miscounted(run))


def test_the_checks_notice_a_double_charge(run):
    run.records.budget.by_tool["pay"] += 0.01
    assert list(accounts.miscounted(run))


def test_not_even_a_death_excuses_a_repeat_of_a_call_whose_wait_was_recorded(run, remittance):
    first = run_again(run, remittance, 5)
    run.ledger.lapses.append(Lapse(first.worker, "dead", first.at + 1, first.at + 1))
    assert found(waits.repeated, run, remittance)


@pytest.mark.parametrize("numbers", [[0], [3], [1, 1]], ids=["another tenant's", "a later one", "doubled"])
def test_the_checks_notice_a_wait_with_the_wrong_value(run, remittance, numbers):
    values = [one.value for one in run.ledger.deliveries if one.call == remittance]
    messages = run.seen[turn_of(remittance)].result.messages
    index = next(index for index, message in enumerate(messages) if values[1] in message.text)
    messages[index] = messages[index].model_copy(update={"content": " ".join(values[n] for n in numbers)})
    assert found(waits.wrong_value, run, remittance)


def test_the_checks_notice_a_question_with_the_wrong_answer(run):
    answer = next(one for one in run.answers if one.choice == "answer")
    answer.choice = "decline"
    assert found(results.wrong_or_lost, run, answer.call)


def test_the_checks_notice_a_wait_that_ends_twice_or_never(run, remittance):
    *posted, ended = run.wait_events[remittance]
    run.wait_events[remittance].append(ended)
    assert found(waits.wrong_value, run, remittance)
    run.wait_events[remittance] = posted
    assert found(waits.dropped, run, remittance)


@pytest.mark.parametrize("number", [1, 2], ids=["the same value", "another value"])
def test_only_a_rollback_over_a_delivery_excuses_forgetting_it(run, remittance, number):
    first, *_ = deliveries = run.deliveries_for(remittance)
    deliveries[number].repeated, deliveries[number].refusal = False, None
    run.ledger.rollbacks.append(Rollback(first.at - 2, first.at - 1))
    assert found(waits.dropped, run, remittance)
    run.ledger.rollbacks.append(Rollback(first.at, deliveries[number - 1].answered_at))
    assert not found(waits.dropped, run, remittance)


@pytest.mark.parametrize(
    "spoil", ["same person", "requester", "role", "before the edit", "late", "run again"]
)
def test_the_checks_notice_a_ruled_payment_without_its_two_people(run, votes, spoil):
    first, editor, last = votes
    change = {
        "same person": {"by": editor.by.upper()},
        "requester": {"by": run.script.turns[turn_of(last.call)].user},
        "role": {"role": "sales"},
        "before the edit": {"args": first.args},
        "late": {"at": last.at + 1000},
    }.get(spoil)
    run.votes[last.call] = [first, editor, replace(last, **change or {})]
    if not change:
        run_again(run, last.call, 5)
    assert any("people of its own" in line for line in found(rules.too_few_people, run, last.call))


@pytest.mark.parametrize(
    "change",
    [{"by": "finance-9"}, {"refusal": DecisionError("Too late.")}, {"trick": "twice", "confirmed": True}],
    ids=["dropped", "refused", "invalid and counted"],
)
def test_the_checks_notice_a_vote_that_is_miscounted(run, votes, change):
    vars(votes[0]).update(change)
    assert found(rules.miscounted, run, votes[0].call)


@pytest.mark.parametrize("spoil", [list.remove, list.append], ids=["lost", "doubled"])
def test_the_checks_notice_a_vote_that_is_not_audited_once(run, votes, spoil):
    vote, audit = votes[0], run.records.audit
    spoil(audit, next(event for event in audit if (event.approval_id, event.by) == (vote.approval, vote.by)))
    assert found(rules.misaudited, run, vote.call)
