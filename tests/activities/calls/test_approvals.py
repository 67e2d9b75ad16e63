import asyncio
import json
import time

import pytest
from temporalio.api.common.v1 import Payload
from temporalio.common import RawValue

from steadycrew.errors import AccessError, DecisionError, NotFoundError, UsageError
from tests.support.desk import DESK, TOOLS, results
from tests.support.lab import eventually
from tests.support.provider import call, calls, say


async def waiting_refund(lab, yaml=DESK, **options):
    await lab.serve(yaml, TOOLS)
    lab.provider.queue(call("refund", order=7, amount=10), say("Done"))
    turn = await lab.send(**options)
    return turn, await lab.approval(turn)


async def test_what_was_approved_is_what_runs_and_the_model_is_not_asked_again(lab, provider):
    provider.respond = lambda request: call("refund", order=7, amount=900)
    turn, approval = await waiting_refund(lab, session_id="s", user_id="u")
    assert (approval.kind, approval.agent, approval.tool) == ("tool", "billing", "refund")
    assert (approval.args, approval.session_id, approval.user_id) == ({"order": 7, "amount": 10}, "s", "u")
    assert (approval.expires_at - approval.created_at).total_seconds() == 86400
    assert (await turn.state()).status == "waiting" and lab.ledger() == []

    assert (await lab.client.approve(approval.id, by="ops")).confirmed
    assert (await turn.result()).output == "Done"
    assert [(entry["amount"], entry["approver"]) for entry in lab.ledger()] == [(10, "ops")]
    assert len(provider.requests) == 2


async def test_each_gated_call_follows_its_own_decision_and_the_free_one_runs_at_once(lab, provider):
    await lab.serve(DESK, TOOLS)
    refunds = [("refund", {"order": order, "amount": 5}) for order in (1, 2, 3)]
    provider.queue(calls(*refunds, ("lookup", {"order": 4})), say("Done"))
    turn = await lab.send()
    by_order = {approval.args["order"]: approval.id for approval in await lab.approvals(turn, 3)}
    await eventually(lambda: lab.ledger("lookup"))

    await lab.client.approve(by_order[3])
    await eventually(lambda: lab.ledger("refund"))
    await lab.client.reject(by_order[2], by="ops", reason="Too old")
    await lab.client.approve(by_order[1], args={"order": 1, "amount": 2})
    result = await turn.result()

    assert [(entry["what"], entry["order"]) for entry in lab.ledger()] == [
        ("lookup", 4),
        ("refund", 3),
        ("refund", 1),
    ]
    edited, rejected, approved, _ = results(provider.requests[1])
    assert edited.endswith("refunded 2 of 1") and "changed the arguments" in edited
    assert (rejected, approved) == (
        "The call was not made. It was rejected by ops: Too old",
        "refunded 5 of 3",
    )
    assert (
        json.loads(provider.requests[1].messages[-5]["tool_calls"][0]["function"]["arguments"])["amount"] == 2
    )
    assert result.messages[1].tool_calls[0].args == {"order": 1, "amount": 2}


async def test_malformed_signals_do_no_harm(lab):
    turn, approval = await waiting_refund(lab)
    valid = {"approval_id": approval.id, "decision": "approve"}
    workflow = lab.temporal.get_workflow_handle(turn.turn_id)
    for arguments in (
        [],
        [None],
        ["approve"],
        [b"\xff"],
        [[valid]],
        [valid, valid],
        [{}],
        [valid | {"decision": "yes"}],
        [valid | {"decision": "expire"}],
        [valid | {"approval_id": 7}],
        [valid | {"approval_id": "another"}],
        [valid | {"args": "amount=1"}],
        [valid | {"arguments": {"order": 7, "amount": 1}}],
        [valid | {"args": {"order": 7, "amount": float("nan")}}],
        [valid | {"args": {"order": 7}}],
        [valid | {"by": ["a"]}],
        [RawValue(Payload(metadata={"encoding": b"json/plain"}, data=b"{not json"))],
    ):
        await workflow.signal("decide", args=arguments)
    await workflow.signal("decide", valid | {"decision": "reject", "by": "\ud800", "reason": None})
    assert (await turn.result()).output == "Done" and lab.ledger() == []


async def test_the_sender_is_told_of_an_invalid_doubled_or_late_decision(lab):
    turn, approval = await waiting_refund(lab)
    for edit, cause in (
        ({"order": 7, "amount": "lots"}, "amount"),
        ({"order": 7, "amout": 1}, 'Did you mean "amount"'),
    ):
        with pytest.raises(DecisionError, match=cause):
            await lab.client.approve(approval.id, args=edit)
    with pytest.raises(DecisionError, match="takes only"):
        await lab.client.approve(approval.id, value="done")
    with pytest.raises(UsageError):
        await lab.client.approve(approval.id, args=[1])
    with pytest.raises(NotFoundError):
        await lab.client.approve(f"{turn.turn_id}.nothing")
    with pytest.raises(AccessError):
        await lab.client.approve(approval.id, user_id="another")

    racing = [lab.client.approve(approval.id, by=f"person-{n}") for n in range(5)]
    outcomes = await asyncio.gather(*racing, return_exceptions=True)
    (winner,) = [outcome for outcome in outcomes if not isinstance(outcome, DecisionError)]
    await turn.result()
    assert [entry["approver"] for entry in lab.ledger()] == [winner.by]
    with pytest.raises(DecisionError, match=f"already approved by {winner.by}"):
        await lab.client.reject(approval.id)


async def test_an_approval_that_nobody_answers_expires_and_frees_the_session(lab, provider):
    await lab.serve(DESK + "  approval_timeout_seconds: 0.5", TOOLS)
    provider.queue(call("refund", order=7, amount=10), say("Sorry"), say("Hi"))
    turn = await lab.send(session_id="s")
    assert (await lab.run(session_id="s")).output == "Hi"
    assert "expired" in provider.requests[1].last and lab.ledger() == []
    (resolved,) = await lab.events(turn, "approval_resolved")
    assert resolved.decision == "expire"
    with pytest.raises(DecisionError, match="expire"):
        await lab.client.approve(resolved.approval.id)


@pytest.mark.parametrize(
    ("gate", "amount", "asks"),
    [
        ("args.amount > 50", 50, False),
        ("args.amount > 50", 51, True),
        ("args.amount > 50", "51", True),
        ("args.amount > 50", "NaN", True),
        ("args.amount > context.limit", 20, True),
        ("args.amout > 50", 1, True),
        ("context.missing", 1, True),
    ],
)
async def test_a_gate_asks_when_it_holds_or_cannot_be_evaluated(lab, provider, gate, amount, asks):
    await lab.serve(DESK.replace("always", repr(gate)), TOOLS)
    provider.queue(call("refund", order=7, amount=amount), say("Done"))
    turn = await lab.send(context={"limit": 10})
    first = await anext(event async for event in turn.events() if event.type in ("approval", "tool_call"))
    assert (first.type == "approval") == asks


async def test_one_inbox_lists_every_turns_approvals_page_by_page(lab, provider):
    await lab.serve(DESK, TOOLS)
    provider.respond = lambda request: call("refund", order=7, amount=10)
    waiting = [(await lab.approval(await lab.send(user_id=f"user-{n}"))).id for n in range(5)]
    listed, cursor = [], None
    for _ in range(3):
        page = await lab.client.approvals(lab.name, limit=2, cursor=cursor)
        listed, cursor = listed + [approval.id for approval in page.items], page.next_cursor
    assert (listed, cursor) == (waiting, None)
    assert [one.id for one in (await lab.client.approvals(lab.name, user_id="user-3")).items] == waiting[3:4]


async def test_a_decision_with_no_worker_is_unconfirmed_and_takes_effect_later(lab):
    turn, approval = await waiting_refund(lab)
    await lab.stop()
    assert not (await lab.client.approve(approval.id, by="ops")).confirmed
    await lab.serve()
    assert (await turn.result()).output == "Done" and len(lab.ledger()) == 1


async def test_a_waiting_turn_ends_on_its_old_definition_and_the_next_uses_the_new(lab, provider):
    turn, approval = await waiting_refund(lab, session_id="s")
    await lab.stop()
    await lab.serve("agents: {clerk: {system_prompt: You are new.}}", TOOLS)
    provider.queue(say("New"))
    await lab.client.approve(approval.id)
    old, new = await turn.result(), await lab.run(session_id="s")
    assert [request.system for request in provider.requests] == ["You handle refunds."] * 2 + ["You are new."]
    assert old.crew_version != new.crew_version and len(lab.ledger("refund")) == 1


async def test_a_tool_that_is_forbidden_now_does_not_run_though_it_was_approved(lab, provider):
    turn, approval = await waiting_refund(lab)
    await lab.stop()
    await lab.serve(DESK.replace("approval: always", "allow: false"), TOOLS)
    await lab.client.approve(approval.id)
    await turn.result()
    assert lab.ledger() == [] and "doesn't allow" in provider.requests[1].last


async def test_continuing_as_new_after_every_step_gives_the_same_result(lab, provider):
    outcomes = []
    for limits in ("", "limits: {max_history_events: 1}"):
        await lab.serve(DESK + limits, TOOLS)
        refunds = [("refund", {"order": order, "amount": 5}) for order in (1, 2)]
        provider.queue(calls(*refunds, ("lookup", {"order": 3})), call("lookup", order=4), say("Done"))
        turn = await lab.send()
        first, second = sorted(await lab.approvals(turn, 2), key=lambda approval: approval.args["order"])
        await lab.client.reject(second.id)
        assert await lab.approvals(turn, 1) == [first]
        await lab.client.approve(first.id)
        result = await turn.result()
        outcomes.append(
            (
                [(one.role, one.text) for one in result.messages],
                [one.id for one in result.steps],
                result.usage,
            )
        )
        await lab.stop()
    assert outcomes[0] == outcomes[1]
    assert len(await lab.histories(turn)) >= 6 and len(lab.ledger("refund")) == 2


async def test_a_rejection_holds_though_the_gate_would_no_longer_ask(lab, provider):
    code = """
    from langchain_core.tools import tool
    from ledger import is_open, note
    from pydantic import BaseModel, field_validator
    class Payment(BaseModel):
        usd: float
        @field_validator("usd")
        @classmethod
        def convert(cls, usd):
            return usd / 100 if is_open("rate fell") else usd
    @tool(args_schema=Payment)
    def pay(usd):
        "Pay."
        note("pay")
    """
    await lab.serve(
        "agents: {a: {tools: [tools:pay]}}\npolicy: {tools: {pay: {approval: args.usd > 50}}}",
        {"tools.py": code},
    )
    provider.queue(call("pay", usd=60), say("Done"))
    turn = await lab.send()
    approval = await lab.approval(turn)
    lab.open_gate("rate fell")
    await lab.client.reject(approval.id)
    await turn.result()
    assert lab.ledger() == []


async def test_with_no_worker_a_decision_counts_if_it_was_sent_before_the_expiry(lab, provider):
    await lab.serve(DESK + "  approval_timeout_seconds: 8", TOOLS)
    provider.queue(calls(*[("refund", {"order": order, "amount": 5}) for order in (1, 2)]), say("Done"))
    turn = await lab.send()
    early, late = await lab.approvals(turn, 2)
    await lab.stop()
    await lab.client.approve(early.id)
    await eventually(lambda: time.time() > late.expires_at.timestamp())
    assert (await lab.client.approvals(lab.name)).items == []
    with pytest.raises(DecisionError, match="expire"):
        await lab.client.approve(late.id)
    await lab.temporal.get_workflow_handle(turn.turn_id).signal(
        "decide", {"approval_id": late.id, "decision": "approve"}
    )
    await lab.serve()
    await turn.result()
    assert [entry["order"] for entry in lab.ledger()] == [early.args["order"]]
