"""Interrupts in the shape of LangChain's Agent Inbox."""

import json

import pytest

from steadycrew.activities.langgraph import pauses
from steadycrew.errors import DecisionError
from tests.support.graphs import approve_next, crew, noted
from tests.support.lab import eventually
from tests.support.provider import calls, say

# The turn's input is the interrupt's value, and the reply is what `interrupt` returned.
ECHO = """
    import json

    class Asked(MessagesState):
        value: object

    def review(state):
        return said(json.dumps(interrupt(state["value"])))

    graph = line(review, state=Asked)
"""
ACCEPT, IGNORE = {"type": "accept", "args": None}, {"type": "ignore", "args": None}


def request(*allowed, order=1):
    config = {f"allow_{kind}": kind in allowed for kind in ("accept", "edit", "respond", "ignore")}
    return {
        "action_request": {"action": "refund", "args": {"order": order}},
        "config": config,
        "description": "Why",
    }


ANY = request("accept", "edit", "respond", "ignore")
EDITED = {"type": "edit", "args": {"action": "refund", "args": {"order": 2}}}
DECISIONS = [
    ([ANY], "approve", {}, [ACCEPT]),
    (ANY, "approve", {}, ACCEPT),
    ([ANY], "approve", {"args": {"order": 2}}, [EDITED]),
    ([ANY], "approve", {"value": "Be brief"}, [{"type": "response", "args": "Be brief"}]),
    ([ANY], "approve", {"value": 14}, [{"type": "response", "args": "14"}]),
    ([ANY], "reject", {"reason": "No"}, [IGNORE]),
    (
        request("respond"),
        "reject",
        {"reason": "No"},
        {"type": "response", "args": "It was rejected by ops: No"},
    ),
    ([request("accept")], "approve", {"value": [{"type": "accept"}]}, [{"type": "accept"}]),
    (ANY, "approve", {"value": {"own": "shape"}}, {"own": "shape"}),
]


async def returned(turn):
    return json.loads((await turn.result()).output)


async def test_each_decision_becomes_the_inboxs_response(lab):
    await lab.serve(*crew(ECHO))
    for value, decision, fields, response in DECISIONS:
        turn = await lab.send(input={"value": value})
        approval = await lab.approval(turn)
        assert (approval.kind, approval.tool, approval.args) == ("interrupt", "refund", {"order": 1})
        assert (approval.payload, approval.reason[:3]) == (value, "Why")
        await getattr(lab.client, decision)(approval.id, by="ops", **fields)
        assert await returned(turn) == response


async def test_what_the_config_forbids_is_refused_and_a_rejection_then_stops_the_agent(lab):
    await lab.serve(*crew(ECHO, "policy: {tools: {refund: {approvers: [ops]}}}", "tools: ['desk:refund']"))
    turn = await lab.send(input={"value": [request("edit")]})
    approval = await lab.approval(turn)
    assert approval.reason.endswith("isn't accepted here. Approve it with other args, or reject it.")
    for fields, fault in [
        ({}, r"takes only: edit, reject\."),
        ({"value": "Hm"}, "takes only"),
        ({"by": "x"}, "only ops"),
    ]:
        with pytest.raises(DecisionError, match=fault):
            await lab.client.approve(approval.id, **{"by": "ops", **fields})
    await lab.client.reject(approval.id, by="ops")
    assert (await turn.result()).output == "The work was stopped before refund. It was rejected by ops."


async def test_a_list_is_decided_one_by_one_or_all_at_once(lab):
    await lab.serve(*crew(ECHO))
    both = {"value": [ANY, request("accept", "ignore", order=2)]}
    turn = await lab.send(input=both)
    first, second = await lab.approvals(turn, 2)
    await lab.client.reject(second.id)
    await lab.client.approve(first.id)
    assert await returned(turn) == [ACCEPT, IGNORE]

    turn = await lab.send(input=both)
    await lab.client.approve((await lab.approvals(turn, 2))[0].id, value=[IGNORE, ACCEPT])
    assert await returned(turn) == [IGNORE, ACCEPT]
    assert [event.decision for event in await lab.events(turn, "approval_resolved")] == [
        "approve",
        "withdraw",
    ]


@pytest.mark.parametrize("is_rejected_first", [True, False])
async def test_an_answer_to_the_whole_list_covers_only_what_is_open_to_its_sender(lab, is_rejected_first):
    policy = "" if is_rejected_first else "policy: {tools: {refund: {approvers: [cfo]}}}"
    await lab.serve(*crew(ECHO, policy, "tools: ['desk:refund']"))
    turn = await lab.send(input={"value": [ANY | {"action_request": {"action": "look"}}, ANY]})
    asked = {approval.tool: approval.id for approval in await lab.approvals(turn, 2)}

    async def has_asked_again():
        """The step has seen the first answer, and still waits."""
        return sum("review" in str(one) for one in await lab.activities(turn)) > 1

    if is_rejected_first:
        await lab.client.reject(asked["refund"], by="cfo")
    await lab.client.approve(asked["look"], by="intern", value=[ACCEPT, ACCEPT])
    if not is_rejected_first:
        await eventually(has_asked_again)
        await lab.client.reject(asked["refund"], by="cfo")
    assert await returned(turn) == [ACCEPT, IGNORE]


async def test_a_turn_that_waits_on_one_plain_question_about_the_list_goes_on(lab, monkeypatch):
    await lab.serve(*crew(ECHO))
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(pauses, "inbox_requests", lambda value: [])
        turns = [await lab.send(input={"value": [ANY, ANY]}) for _ in range(3)]
        approvals = [await lab.approval(turn) for turn in turns]
    assert [approval.tool for approval in approvals] == [None] * 3
    await lab.client.approve(approvals[0].id)
    await lab.client.reject(approvals[1].id)
    await lab.client.approve(approvals[2].id, value=[IGNORE, ACCEPT])
    assert [await returned(turn) for turn in turns] == [[ACCEPT] * 2, [IGNORE] * 2, [IGNORE, ACCEPT]]


async def test_a_tool_can_ask_the_inbox_before_it_acts(lab, provider):
    source = f"""
        @tool
        def careful(order: int) -> str:
            "Refund, after a review."
            (answer,) = interrupt([{ANY!r}])
            return refund.invoke({{"order": order}}) if answer["type"] == "accept" else "skipped"

        graph = lambda model: tool_loop(model, [careful])
    """
    await lab.serve(*crew(source))
    provider.queue(calls(("careful", {"order": 1})), say("Done"))
    turn = await lab.send()
    await approve_next(lab, turn)
    assert (await turn.result()).output == "Done" and noted(lab) == ["refund"]
