"""Approval rules: roles, several people, and no approving of one's own request."""

import asyncio
import json

import pytest

from steadycrew import load_crew
from steadycrew.errors import CrewError, DecisionError, OldWorkerError, TurnTimeoutError
from tests.support.desk import results
from tests.support.lab import eventually
from tests.support.payments import AGENTS, CLERK, CODE, details_of
from tests.support.provider import call, say

RULES = """
policy:
  tools:
    wire:
      timeout_seconds: 1
      approval:
        - {when: "args.amount > 1000", role: finance}
        - {when: "args.amount > 10000", role: finance, count: 2, not_requester: true}
        - {when: "args.to == 'Abroad'", role: legal}
"""


async def ask_for(lab, amount, to="Acme", user_id="asker"):
    lab.provider.queue(call("wire", amount=amount, to=to), say("Done"))
    turn = await lab.send(user_id=user_id, tenant_id="acme")
    return turn, await lab.approval(turn)


def vote(lab, approval, by, role="finance", **options):
    return lab.client.approve(approval.id, by=by, roles=[role], **options)


def needs(holder):
    return [(need.role, need.count) for need in holder.needs]


async def audited(lab):
    return [(event.decision, event.by, event.roles) for event in (await lab.client.audit(lab.name)).items]


@pytest.mark.parametrize("crew", [AGENTS["llm"], AGENTS["graph"]], ids=["llm", "graph"])
async def test_it_takes_two_people_in_finance_who_did_not_ask(lab, provider, crew):
    await lab.serve(crew + RULES, CODE)
    turn, approval = await ask_for(lab, "25000")
    assert needs(approval) == [("finance", 2)]
    refused = {
        "made this request": vote(lab, approval, " ASKER"),
        "takes the role finance, and the decision came with finanse": vote(lab, approval, "one", "finanse"),
        "came with none": lab.client.reject(approval.id, by="one"),
        "`by` must": vote(lab, approval, None),
    }
    for cause, decision in refused.items():
        with pytest.raises(DecisionError, match=cause):
            await decision
    assert needs(await vote(lab, approval, "one")) == [("finance", 1)]
    for same in ("one", "ONE ", "ｏｎｅ"):
        with pytest.raises(DecisionError, match="has approved this already"):
            await vote(lab, approval, same)

    async def ui_is_up_to_date():
        return "Still needs 1 person in finance" in await details_of(lab, turn)

    await eventually(ui_is_up_to_date)
    assert lab.ledger() == [] and [one.by for one in (await lab.approval(turn)).votes] == ["one"]
    assert needs(await vote(lab, approval, "two")) == []
    await turn.result()
    assert [entry["approver"] for entry in lab.ledger()] == ["one, two"]
    assert await audited(lab) == [
        ("approve", "one", ["finance"]),
        ("approve", "two", ["finance"]),
        ("allow", "one, two", []),
    ]
    assert [event.by for event in await lab.events(turn, "vote", "approval_resolved")] == ["one", "two"]


async def test_an_edit_voids_the_votes_and_has_the_rules_applied_anew(lab, provider):
    await lab.serve(CLERK + RULES, CODE)
    turn, approval = await ask_for(lab, 25000, "Beta")
    await vote(lab, approval, "one")
    assert needs(await vote(lab, approval, "two", args={"amount": 90000})) == [("finance", 1)]
    edited = await lab.approval(turn)
    assert (edited.args, edited.defaults, edited.revision) == ({"amount": 90000}, {"to": "Acme"}, 1)
    with pytest.raises(DecisionError, match="has been edited"):
        await vote(lab, approval, "one", revision=approval.revision)
    with pytest.raises(DecisionError, match="made this request"):
        await vote(lab, approval, "asker", args={"amount": 5})
    assert lab.ledger() == []
    await vote(lab, approval, "one", revision=1)
    await turn.result()
    assert [(entry["amount"], entry["to"]) for entry in lab.ledger()] == [("90000", "Acme")]
    assert "changed the arguments" in results(provider.requests[1])[0]
    assert [row[:2] for row in await audited(lab)][:3] == [
        ("approve", "one"),
        ("edit", "two"),
        ("approve", "one"),
    ]


async def test_an_edit_upwards_needs_more_people_and_one_downwards_fewer(lab):
    await lab.serve(CLERK + RULES, CODE)
    turn, approval = await ask_for(lab, 2000)
    up = await vote(lab, approval, "one", args={"amount": "20000", "to": "Abroad"})
    assert needs(up) == [("finance", 1), ("legal", 1)]
    await vote(lab, approval, "one", args={"amount": 500})
    await turn.result()
    assert [entry["amount"] for entry in lab.ledger()] == ["500"]


async def test_a_vote_that_was_sent_before_an_edit_took_effect_does_not_count_for_it(lab):
    await lab.serve(CLERK + RULES, CODE)
    turn, approval = await ask_for(lab, 25000)
    await lab.stop()
    editing = asyncio.create_task(vote(lab, approval, "one", args={"amount": 90000}))
    await eventually(lambda: has_a_signal(lab, turn))
    assert not any(one.confirmed for one in await asyncio.gather(editing, vote(lab, approval, "two")))
    await lab.serve()

    async def both_were_handled():
        return b"has been edited" in await lab.history_bytes(turn)

    await eventually(both_were_handled)
    assert [one.by for one in (await lab.approval(turn)).votes] == ["one"] and lab.ledger() == []


async def has_a_signal(lab, turn):
    return b"request_id" in b"".join(
        event.workflow_execution_signaled_event_attributes.SerializeToString()
        for event in (await lab.histories(turn))[-1].events
    )


async def test_the_inbox_filters_by_the_roles_still_needed_and_one_rejection_ends_it(lab, provider):
    await lab.serve(CLERK + RULES, CODE)
    turn, approval = await ask_for(lab, 2000, "Abroad")

    async def listed():
        roles = ("finance", "legal", "sales")
        return [role for role in roles if (await lab.client.approvals(lab.name, role=role)).items]

    assert await listed() == ["finance", "legal"]
    await vote(lab, approval, "one")
    assert await listed() == ["legal"]
    with pytest.raises(DecisionError, match="none of the roles that are still needed"):
        await vote(lab, approval, "two")
    await lab.client.reject(approval.id, by="three", roles=["legal"], reason="Sanctions")
    await turn.result()
    assert lab.ledger() == [] and "rejected by three: Sanctions" in results(provider.requests[1])[0]


async def test_votes_at_the_same_time_by_signal_and_across_a_retry_all_count(lab):
    rules = "policy: {tools: {wire: {approval: [{count: 4}]}}}\ntimeout: {total_request_seconds: 4}"
    await lab.serve(CLERK + rules, CODE)
    turn, approval = await ask_for(lab, 1)
    await asyncio.gather(*(lab.client.approve(approval.id, by=name) for name in ("one", "two", "three")))
    with pytest.raises(TurnTimeoutError):
        await turn.result()
    await lab.client.retry(turn.turn_id)
    assert needs(await lab.approval(turn)) == [(None, 1)]
    signal = {"approval_id": approval.id, "decision": "approve", "by": "four", "roles": []}
    await lab.temporal.get_workflow_handle(turn.turn_id).signal("decide", signal)
    await turn.result()
    assert len(lab.ledger()) == 1 and len(await audited(lab)) == 5


async def test_after_a_retry_the_votes_are_still_for_the_call_that_was_shown(lab):
    crew = CLERK + RULES + "timeout: {total_request_seconds: 3}"
    await lab.serve(crew, CODE)
    lab.provider.queue(call("wire", amount=25000), say("Done"))
    turn = await lab.send(user_id="asker")
    await vote(lab, await lab.approval(turn), "one")
    with pytest.raises(TurnTimeoutError):
        await turn.result()
    await lab.stop()
    lab.write(crew, {"bank.py": CODE["bank.py"].replace('"Acme"', '"Somebody else"')})
    await lab.spawn()
    await vote(lab, await lab.approval(await lab.client.retry(turn.turn_id)), "two")
    await turn.result()
    assert [entry["to"] for entry in lab.ledger()] == ["Acme"]


async def test_the_vote_of_an_approver_whom_a_deploy_has_removed_no_longer_counts(lab):
    await lab.serve(CLERK + RULES + "      approvers: [one, two, three]", CODE)
    _, approval = await ask_for(lab, 25000)
    await vote(lab, approval, "one")
    await lab.serve(CLERK + RULES + "      approvers: [two, three]", CODE)
    assert needs(await vote(lab, approval, "two")) == [("finance", 1)] and lab.ledger() == []


async def test_the_rules_govern_a_call_that_was_cut_off(lab, provider):
    await lab.serve(CLERK + RULES, CODE)
    turn, approval = await ask_for(lab, 25000, "Slow")
    await vote(lab, approval, "one")
    await vote(lab, approval, "two")
    try:
        doubt = await lab.approval(turn)
        assert (doubt.kind, needs(doubt)) == ("unknown_outcome", [("finance", 2)])
        await vote(lab, doubt, "one")
        assert needs(await vote(lab, doubt, "two", value="It went through")) == [("finance", 1)]
        assert (await lab.approval(turn)).payload == {"result": "It went through"}
        await vote(lab, doubt, "one")
        await turn.result()
    finally:
        lab.open_gate("finish")
    assert results(provider.requests[1]) == ["It went through"] and len(lab.ledger()) == 1


async def test_a_call_that_nobody_could_approve_is_refused_with_the_reason(lab, provider):
    await lab.serve(CLERK + RULES + "      approvers: [asker, one]", CODE)
    for user_id, cause in ((None, "has no user_id"), ("asker", "only 1 of its approvers")):
        provider.queue(call("wire", amount=25000), say("Refused"))
        await lab.run(user_id=user_id)
        assert cause in results(provider.requests[-1])[0]
    provider.queue(call("wire", amount=10), say("Done"))
    await lab.run()
    assert [entry["amount"] for entry in lab.ledger()] == ["10"]


async def test_a_rule_matches_if_it_cant_be_evaluated(lab):
    await lab.serve(
        CLERK + "policy: {tools: {wire: {approval: [{when: args.amount > context.limit, role: a}]}}}", CODE
    )
    _, approval = await ask_for(lab, 1)
    assert needs(approval) == [("a", 1)] and "can't be evaluated" in approval.reason


async def test_a_deploys_new_rules_hold_for_a_call_that_already_waits(lab):
    await lab.serve(CLERK + "policy: {tools: {wire: {approval: always}}}", CODE)
    _, approval = await ask_for(lab, 25000)
    lab.provider.reset()
    _, second = await ask_for(lab, 30000)
    await lab.serve(CLERK + RULES, CODE)
    with pytest.raises(DecisionError, match="takes the role finance"):
        await lab.client.approve(approval.id, by="one")

    async def both_are_listed():
        return len((await lab.client.approvals(lab.name, role="finance")).items) == 2

    await eventually(both_are_listed)
    assert needs(await vote(lab, second, "one")) == [("finance", 1)] and lab.ledger() == []


async def test_a_signal_has_roles_only_under_rules(lab):
    await lab.serve(CLERK + "policy: {tools: {wire: {approval: always}}}", CODE)
    turn, approval = await ask_for(lab, 1)
    await vote(lab, approval, "one", revision=0)
    await turn.result()
    signals = [
        event.workflow_execution_signaled_event_attributes for event in (await lab.histories(turn))[0].events
    ]
    (sent,) = [json.loads(one.input.payloads[0].data) for one in signals if one.signal_name == "decide"]
    assert set(sent) == {"approval_id", "decision", "by", "request_id"}


async def test_rules_are_refused_while_a_worker_of_the_first_release_is_live(lab):
    await lab.redis.zadd(f"sc1:{{crew:{lab.name}}}:workers", {"old-worker": 2**40})
    with pytest.raises(OldWorkerError, match="uses approval rules.*old-worker"):
        await lab.serve(CLERK + RULES, CODE)


def test_a_pattern_adds_its_gate_to_the_rules_of_an_earlier_table(lab):
    policy = """policy:
      tools: {wire: {approval: [{role: a}]}}
      agents: {clerk: {tools: {'w*': {approval: args.amount > 5}}}}"""
    rule = load_crew(lab.write(CLERK + policy, CODE)).plan.policy.rule("clerk", "wire")
    assert [(one.when, one.role) for one in rule.rules] == [("always", "a"), ("args.amount > 5", None)]


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("{approval: [{count: 0}]}", r"approval\[0\].count: this must be greater"),
        ("{approval: [{count: 3}], approvers: [a, b, B]}", r"count: this needs 3 different people.*only 2"),
        ("{approval: [{roles: [a]}]}", 'unknown key "roles". Did you mean "role"'),
        ("{approval: [{role: 'a, b'}]}", "is no role"),
        ("{approval: [{when: 'amount > 5'}]}", r"approval\[0\].when: .*amount"),
        ("{approval: []}", "approval: this list is empty"),
        ("{approval: {role: a}}", "approval: this must be a list"),
    ],
)
def test_a_bad_rule_is_an_error_with_its_line(lab, entry, message):
    with pytest.raises(CrewError, match=f"crew.yaml:4: policy.tools.wire.*{message}"):
        load_crew(lab.write(f"{CLERK}policy:\n  tools:\n    wire: {entry}", CODE))
