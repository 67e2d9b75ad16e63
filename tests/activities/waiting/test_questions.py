"""`ask_user`."""

import pytest

from steadycrew.errors import AccessError, DecisionError
from tests.support.desk import results
from tests.support.payments import AGENTS, CLERK, CODE
from tests.support.provider import call, calls, say


@pytest.mark.parametrize("crew", AGENTS.values(), ids=AGENTS)
async def test_the_answer_is_the_tools_result(lab, provider, crew):
    await lab.serve(crew + "policy: {tools: {'*': {approvers: [boss]}}}", CODE)
    provider.queue(call("ask_user", question="Which invoice?"), say("Thanks"))
    turn = await lab.send(user_id="u")
    question = await lab.approval(turn)
    assert (question.kind, question.reason, question.user_id) == ("question", "Which invoice?", "u")
    with pytest.raises(AccessError):
        await lab.client.answer(question.id, "Mine", user_id="another")
    with pytest.raises(DecisionError, match="takes an answer"):
        await lab.client.approve(question.id)
    with pytest.raises(DecisionError, match="the answer is empty"):
        await lab.client.answer(question.id, " ")
    assert (await lab.client.answer(question.id, "007", by="u", user_id="u")).confirmed
    await turn.result()
    assert results(provider.requests[1]) == ["007"]


async def test_a_custom_agent_gets_one_of_its_choices(lab):
    await lab.serve("agents: {asker: {type: custom, handler: bank:asker}}", CODE)
    turn = await lab.send()
    question = await lab.approval(turn)
    assert question.payload == {"question": "Which invoice?", "choices": ["Old", "New"]}
    with pytest.raises(DecisionError, match="one of: Old, New"):
        await lab.client.answer(question.id, "Both")
    await lab.client.answer(question.id, " new")
    assert (await turn.result()).output == "You said New"


async def test_a_question_can_be_declined_or_expire(lab, provider):
    await lab.serve(CLERK + "policy: {approval_timeout_seconds: 3}", CODE)
    provider.queue(
        calls(("ask_user", {"question": "A?"}), ("ask_user", {"question": "B?"})), say("Never mind")
    )
    turn = await lab.send()
    first = next(one for one in await lab.approvals(turn, 2) if one.reason == "A?")
    await lab.client.reject(first.id, reason="Not now")
    await turn.result()
    assert results(provider.requests[1]) == [
        "The user declined to answer: Not now",
        "The user didn't answer in time.",
    ]


async def test_an_answer_approves_no_call(lab, provider):
    await lab.serve(CLERK + "policy: {tools: {wire: {approval: always}}}", CODE)
    provider.queue(call("wire", amount=5))
    approval = await lab.approval(await lab.send())
    with pytest.raises(DecisionError, match="no question"):
        await lab.client.answer(approval.id, None)
    assert lab.ledger() == []


async def test_guardrails_see_the_question_and_the_answer_before_anyone_else(lab, provider):
    guardrails = """guardrails:
      input: [{type: pii, action: redact}, {type: banned_words, words: [hunter2]}]
      output: [{type: pii, action: redact}]"""
    await lab.serve(CLERK + guardrails, CODE)
    provider.queue(call("ask_user", question="Is it a@example.com?"), say("Thanks"))
    turn = await lab.send()
    question = await lab.approval(turn)
    assert "a@example.com" not in question.model_dump_json()
    with pytest.raises(DecisionError, match=r"banned_words guardrail blocked the answer.*Change the text\."):
        await lab.client.answer(question.id, "hunter2")
    await lab.client.answer(question.id, "No, b@example.com")
    await turn.result()
    assert results(provider.requests[1])[0].startswith("No, [")
    stored = str(await lab.redis_contents(f"*{turn.turn_id}*")) + str(await lab.history_bytes(turn))
    assert "b@example.com" not in stored and "hunter2" not in stored
