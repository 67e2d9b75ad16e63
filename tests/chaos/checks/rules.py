"""A payment under rules has its people, and each valid vote is counted and audited once."""

from collections import Counter, defaultdict

from tests.chaos.evidence import error_type
from tests.chaos.script import turn_of
from tests.chaos.versions import PEOPLE_NEEDED, ROLE

_AUDITED_AS = {"approve": "approve", "edit": "edit", "reject": "deny"}


def too_few_people(run):
    """From the ledger alone: who each voter was and what they were shown, and not what was meant by it."""
    for name, call in run.script.calls.items():
        for number, attempt in enumerate(run.attempts[name] if call.is_ruled else (), 1):
            quorums = [people for people in _backers(run, attempt) if len(people) >= PEOPLE_NEEDED]
            named = set((attempt.approver or "").casefold().split(", "))
            if len(quorums) < number:
                yield f"{name}: run {number}, with {attempt.amount}, had no {PEOPLE_NEEDED} people of its own"
            elif not any(len(named & people) >= PEOPLE_NEEDED and named <= people for people in quorums):
                yield f"{name}: ran with the approvers {attempt.approver}"


def _backers(run, attempt):
    """For each of the call's approvals, the eligible people who had approved what this attempt ran with."""
    turn = run.script.turns[turn_of(attempt.call)]
    ran_with = {"call": attempt.call, "amount": attempt.amount, "reply": attempt.reply}
    people = defaultdict(set)
    for vote in run.votes[attempt.call]:
        is_eligible = vote.role == ROLE and vote.by.casefold() != turn.user
        may_count = vote.at < attempt.at and (not vote.refusal or turn.id in run.rolled_back)
        if is_eligible and may_count and vote.action != "reject" and vote.args == ran_with:
            people[vote.approval].add(vote.by.casefold())
    return people.values()


def miscounted(run):
    """A counted vote has an event. A rollback can lose a vote, and so make its repeat the first."""
    for vote in run.ledger.votes:
        turn = turn_of(vote.call)
        if turn in run.rolled_back:
            continue
        counted = any(
            event.type in ("vote", "approval_resolved")
            and (event.approval.id, event.by) == (vote.approval, vote.by)
            for event in run.seen[turn].events
        )
        if vote.trick and vote.confirmed:
            yield f"{vote.call}: the vote of {vote.by} ({vote.trick}) was accepted"
        elif vote.refusal and not (
            _may_be_refused(run, vote) and error_type(vote.refusal) == "DecisionError"
        ):
            yield f"{vote.call}: the vote of {vote.by} was refused: {vote.refusal!r}"
        elif _must_count(run, vote) and not counted:
            yield f"{vote.call}: the vote of {vote.by} was acknowledged, and never counted"


def _may_be_refused(run, vote):
    return vote.trick or vote.approval in run.withdrawn


def _must_count(run, vote):
    return not vote.trick and not vote.refusal and (vote.confirmed or vote.approval not in run.withdrawn)


def misaudited(run):
    """A turn that failed or met a rollback may lack an event, but may not have one twice."""
    calls = {vote.approval: vote.call for vote in run.ledger.votes}
    audited = Counter(
        (event.approval_id, event.by, event.decision, *event.roles)
        for event in run.records.audit
        if event.approval_id in calls
    )
    least, most = set(), set()
    for vote in run.ledger.votes:
        entry, turn = (vote.approval, vote.by, _AUDITED_AS[vote.action], vote.role), turn_of(vote.call)
        if _must_count(run, vote) and turn in run.intact:
            least.add(entry)
        if not (vote.trick or vote.refusal) or turn in run.rolled_back:
            most.add(entry)
    for entry in least | audited.keys():
        if not (entry in least) <= audited[entry] <= (entry in most):
            approval, by, decision, *_ = entry
            yield f"{calls[approval]}: {audited[entry]} {decision} events of {by} in the audit log"
