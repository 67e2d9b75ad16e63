"""ReAct agents and structured output, on models with no tool calling."""

import json

import pytest

from steadycrew.errors import AgentError, ModelOutputError, ReactMaxPassesError, TurnCancelledError
from tests.support.docs import example
from tests.support.lab import eventually
from tests.support.provider import fail, say

FILES = {
    "tools.py": """
        from datetime import date
        from ledger import note
        from pydantic import BaseModel, ConfigDict, field_validator

        def pay(amount: int) -> str:
            "Pay."
            if amount < 0:
                raise ValueError("nothing to pay")
            note("pay", amount=amount)
            return f"paid {amount} " + "in full " * 20

        class Due(BaseModel):
            model_config = ConfigDict(strict=True)
            day: date

            @field_validator("day")
            def known(cls, day):
                return {2030: day}[day.year]

        def echo(state):
            return state["turn_input"]
    """
}


def act(action, **params):
    return f'<thought>I will {action}</thought><action type="{action}">{json.dumps(params)}</action>'


def payer(settings="", reply_format="tags"):
    return f"agents: {{a: {{reply_format: {reply_format}, tools: [tools:pay], {settings}}}}}\n"


async def test_a_supervisor_with_knowledge_routes_by_tags_and_its_agent_passes_the_policy(lab, provider):
    core = 'I am {agent_name} in {request_id}.\n{allowed_targets}\n{available_slots}\nSay {"a": {"b": 1}}'
    await lab.serve(
        """
        agents:
          boss: {type: supervisor}
          finish: {description: Pays, reply_format: tags, tools: [tools:pay]}
        policy: {tools: {pay: {approval: always}}}
        """,
        {
            **FILES,
            "llm_resources/boss/react_core.md": core,
            "llm_resources/boss/react_config.yaml": "slots: {routes: {description: Payers, modules: [r.md]}}",
            "llm_resources/boss/r.md": "Bills go to finish.",
        },
    )
    provider.queue(act("request_slot", slot="routes"), act("decide", next_agent="finish", content="Pay 5"))
    provider.queue(act("pay", amount=5), act("complete", content="| paid |"), act("decide"))
    turn = await lab.send()
    approval = await lab.approval(turn)
    assert not lab.ledger()
    await lab.client.approve(approval.id, args={"amount": 4})
    result = await turn.result()
    assert (result.output, lab.ledger()) == ("| paid |", [{"what": "pay", "amount": 4}])
    assert provider.requests[0].system.startswith(
        f'I am boss in {turn.turn_id}.\n- finish: Pays\n- routes: Payers\nSay {{"a": {{"b": 1}}}}'
    )
    assert "Bills go to finish." in provider.requests[1].system
    assert not any(request.tools for request in provider.requests)
    assert result.steps[0].thought == "I will request_slot"
    assert [event.text for event in await lab.events(turn, "text")] == ["| paid |"]


async def test_complete_can_write_slots_and_end_the_turn(lab, provider):
    await lab.serve("agents: {boss: {type: supervisor, reply_format: tags}, a: {reply_format: tags}}")
    provider.queue(
        act("decide", next_agent="a"), act("complete", content="x", slots_update={"k": 1}, next_agent="b")
    )
    provider.queue(act("complete", content="Bye", slots_update={"n": 2}, next_agent="__end__"))
    turn = await lab.run()
    assert "no such edge" in provider.requests[-1].last
    assert (turn.output, turn.slots) == ("Bye", {"n": 2})


async def test_bad_replies_and_failed_actions_are_observed_and_count_only_in_a_row(lab, provider):
    await lab.serve(payer(), FILES)
    provider.queue("Just words", act("pya"), act("pay", amount=1))
    provider.queue(act("pay"), '<action type="pay">{"amount": 1</action>', act("pay", amount=-1))
    with pytest.raises(ModelOutputError, match="3 replies in a row.*nothing to pay"):
        await lab.run()
    assert provider.requests[1].last.startswith("<observation>Your reply can't be used: it has no action")
    assert 'Did you mean "pay"' in provider.requests[2].last
    assert (len(provider.requests), len(lab.ledger())) == (6, 1)


async def test_max_passes_ends_the_loop_and_the_oldest_passes_leave_the_request(lab, provider):
    await lab.serve(payer("max_passes: 4, max_history_tokens: 180"), FILES)
    provider.queue(*[act("pay", amount=amount) for amount in range(4)])
    with pytest.raises(ReactMaxPassesError) as stopped:
        await lab.run("The task")
    assert stopped.value.details == {"agent": "a", "max_passes": 4}
    last = provider.requests[-1].text
    assert [words in last for words in ("The task", "paid 0", "paid 1", "paid 2")] == [
        True,
        False,
        True,
        True,
    ]
    assert [step.kind for step in stopped.value.turn.steps] == ["model", "tool"] * 4


async def test_structured_replies_fall_back_to_tags_when_the_provider_refuses_the_schema(lab, provider):
    await lab.serve(payer(reply_format="structured"), FILES)
    provider.queue(json.dumps({"thought": "t", "action": "pay", "action_params": {"amount": 2}}))
    provider.queue(fail(400, message="response_format is not supported"), act("complete", content="Paid"))
    assert (await lab.run()).output == "Paid"
    assert ["response_format" in request.body for request in provider.requests] == [True, True, False]
    assert "<action" in provider.requests[-1].system
    assert len(lab.ledger()) == 1


async def test_a_cancel_stops_the_loop_in_a_model_call(lab, provider):
    await lab.serve(payer(), FILES)
    provider.queue(act("pay", amount=1), say("never", stall=True))
    turn = await lab.send()
    await eventually(lambda: len(provider.requests) == 2)
    await turn.cancel()
    with pytest.raises(TurnCancelledError):
        await turn.result()
    assert len(provider.requests) == 2


async def test_a_model_is_corrected_until_its_output_fits_the_schema(lab, provider):
    await lab.serve(example("knowledge.md", "output_type"))
    provider.queue("It is urgent", '{"urgency": "very"}', '```json\n{"urgency": "high"}\n```')
    turn = await lab.run()
    assert (turn.data, turn.output) == ({"urgency": "high"}, '{"urgency": "high"}')
    assert "'very' is not one of" in provider.requests[-1].last


async def test_a_react_agent_fills_a_strict_pydantic_class(lab, provider):
    await lab.serve(payer("output_type: tools:Due"), FILES)
    provider.queue(act("complete", content={"day": "soon"}), act("complete", content={"day": "2030-01-31"}))
    assert (await lab.run()).data == {"day": "2030-01-31"}


async def test_a_custom_agents_output_is_checked_too(lab):
    await lab.serve("agents: {a: {type: custom, handler: tools:echo, output_type: tools:Due}}", FILES)
    assert (await lab.run(input={"day": "2030-01-31"})).data == {"day": "2030-01-31"}
    with pytest.raises(AgentError, match="doesn't fit its output_type: day"):
        await lab.run(input={})
    with pytest.raises(AgentError, match=r'output_type of "a" raised KeyError.*tools.py'):
        await lab.run(input={"day": "1999-01-31"})


async def test_an_action_drafted_while_reasoning_is_not_taken(lab, provider):
    await lab.serve("agents: {a: {reply_format: tags}}")
    action = '<action type="complete">{"content": "%s"}</action>'
    provider.queue(f"<think>Perhaps {action % 'Yes'}? No.</think>{action % 'No'}")
    assert (await lab.run()).output == "No"
