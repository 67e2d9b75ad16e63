"""A short chaos run, and proof that its checks can fail. `python -m tests.chaos` is the long one."""

import copy
from dataclasses import replace

import pytest

from tests.chaos import verdict
from tests.chaos.run import Options, chaos

pytestmark = pytest.mark.timeout(400)


@pytest.fixture(scope="module")
async def report(tmp_path_factory):
    return await chaos(Options(turns=24, workers=2, sessions=6, faults=3), tmp_path_factory.mktemp("chaos"))


@pytest.fixture
def run(report):
    return copy.deepcopy(report.run)


def gated_run(run):
    """The attempts of some gated call that ran once, and gave its result."""
    return next(
        run.attempts[name]
        for name in run.script.calls
        if [answer.choice for answer in run.answers_to[name]] == ["approve"]
    )


def test_turns_survive_the_death_of_a_worker_of_redis_and_of_temporal(report):
    assert not any(report.problems.values()), str(report)
    assert {fault.targets for fault in report.faults if fault.mended_at} == {
        ("worker",),
        ("redis",),
        ("temporal",),
    }
    assert report.recoveries
    assert {"approve", "edit", "reject"} <= {answer.choice for answer in report.run.answers}


@pytest.mark.long
async def test_they_survive_with_local_steps_too(tmp_path):
    report = await chaos(Options(turns=24, workers=2, sessions=6, faults=3, local_steps=True), tmp_path)
    assert not any(report.problems.values()), str(report)


def test_the_checks_notice_a_lost_turn(run):
    del run.completed["turn-3"]
    assert list(verdict.lost_or_stuck(run))


def test_the_checks_notice_a_repeated_call(run):
    attempts = gated_run(run)
    attempts.append(replace(attempts[0], at=attempts[0].at + 0.001, token="second"))
    assert all(list(check(run)) for check in (verdict.repeated, verdict.unapproved, verdict.misrecorded))


@pytest.mark.parametrize("change", [{"at": 0}, {"amount": 900}], ids=["too early", "another amount"])
def test_the_checks_notice_a_call_that_was_not_approved(run, change):
    attempts = gated_run(run)
    attempts[0] = replace(attempts[0], **change)
    assert list(verdict.unapproved(run))


@pytest.mark.parametrize("spoil", [list.reverse, lambda messages: messages.append(messages[-1])])
def test_the_checks_notice_messages_that_are_out_of_order_or_doubled(run, spoil):
    spoil(run.sessions["session-0"].messages)
    assert list(verdict.disordered(run))


def test_the_checks_notice_a_doubled_audit_event(run):
    run.audit.append(run.audit[0])
    assert list(verdict.miscounted(run))
