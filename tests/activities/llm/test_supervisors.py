import threading

import pytest

from steadycrew.errors import RoutingError, StepLimitError, TurnTimeoutError
from tests.support.desk import TOOLS, results
from tests.support.provider import call, calls, say

TEAM = """
agents:
  - {name: supervisor, type: supervisor, system_prompt: supervisor}
  - {name: billing, description: Orders and refunds, system_prompt: billing, tools: [tools:lookup]}
  - {name: shipping, description: Parcels, system_prompt: shipping}
"""
TABLE = "| Order | Total |\n|---|---:|\n| 7 |  $120 |\n"


def agent_of(request):
    return request.system.split()[0]


async def test_finish_delivers_the_agents_reply_word_for_word(lab, provider):
    await lab.serve(TEAM, TOOLS)
    provider.queue(
        call("transfer_to_billing", task="List order 7"), call("lookup", order=7), say(TABLE), call("finish")
    )
    turn = await lab.send("What did I buy?")
    assert (await turn.result()).output == TABLE
    assert provider.requests[0].tools == ["transfer_to_billing", "transfer_to_shipping", "finish"]
    assert provider.requests[1].last == "What did I buy?\n\n[Task from supervisor]\nList order 7"
    events = await lab.events(turn)
    assert "".join(event.text for event in events if event.type == "text" and event.visible) == TABLE
    assert [(event.agent, event.to_agent) for event in events if event.type == "handoff"] == [
        ("supervisor", "billing")
    ]
    assert await lab.activities(turn) == [
        ("call_model", "supervisor: model"),
        ("call_model", "billing: model"),
        ("call_tool", "billing: lookup(order=7)"),
        ("call_model", "billing: model"),
        ("call_model", "supervisor: model"),
    ]


async def test_plain_text_is_the_supervisors_own_answer_and_finishing_early_is_declined(lab, provider):
    await lab.serve(TEAM, TOOLS)
    provider.queue(call("finish"), say("Hello to you"))
    assert (await lab.run()).output == "Hello to you"
    assert "no reply to deliver" in provider.requests[1].last


async def test_two_transfers_run_side_by_side_and_an_unknown_one_is_declined(lab, provider):
    await lab.serve(TEAM, TOOLS)
    both = threading.Barrier(2)

    def respond(request):
        if agent_of(request) != "supervisor":
            both.wait(30)
            return say(f"from {agent_of(request)}")
        targets = [(f"transfer_to_{name}", {"task": "Go"}) for name in ("shipping", "legal", "billing")]
        return call("finish") if results(request) else calls(*targets)

    provider.respond = respond
    assert (await lab.run()).output == "from billing"
    shipping, legal, billing = results(provider.requests[-1])
    assert (shipping, billing) == ("from shipping", "from billing") and 'can\'t hand work to "legal"' in legal


async def test_endless_delegation_ends_at_the_turns_limit_with_what_it_had(lab, provider):
    await lab.serve(TEAM + "limits: {max_steps: 7}", TOOLS)
    provider.respond = lambda request: (
        call("transfer_to_billing", task="Again")
        if agent_of(request) == "supervisor"
        else say(f"draft {len(provider.requests)}")
    )
    with pytest.raises(StepLimitError, match="all of its 7 steps") as raised:
        await lab.run()
    assert (len(provider.requests), raised.value.turn.output, raised.value.turn.status) == (
        7,
        "draft 6",
        "failed",
    )
    with pytest.raises(StepLimitError, match="all of its 2 steps"):
        await lab.run(max_steps=2)


async def test_the_topology_is_checked_on_every_hop_and_the_chain_is_carried(lab, provider):
    edges = (
        "topology: {edges: [{from_agent: supervisor, to_agent: shipping}, {from_agent: shipping,"
        " to_agent: billing}]}"
    )
    await lab.serve(TEAM + edges, TOOLS)
    provider.queue(call("transfer_to_billing", task="Skip ahead"), call("transfer_to_shipping", task="Go"))
    provider.queue(
        call("transfer_to_billing", task="Look"),
        call("transfer_to_shipping", task="Back"),
        call("lookup", order=7),
    )
    provider.queue(say("Found"), say("Shipped"), call("finish"))
    assert (await lab.run()).output == "Shipped"
    assert (
        "can't hand work" in provider.requests[1].last
        and "waiting for your reply" in provider.requests[4].last
    )
    (event,) = (await lab.client.audit(lab.name)).items
    assert event.chain == ["supervisor", "shipping", "billing", "lookup"]


async def test_a_direct_reply_ends_the_turn_and_streams_to_the_user_once(lab, provider):
    await lab.serve(
        TEAM.replace("system_prompt: shipping", "system_prompt: shipping, return_direct: true"), TOOLS
    )
    provider.queue(call("transfer_to_shipping", task="Go"), say("It is on its way", chunk_delay=0.1))
    turn = await lab.send()
    texts = await lab.events(turn, "text")
    assert "".join(event.text for event in texts) == (await turn.result()).output == "It is on its way"
    assert len(texts) > 1 and {(event.agent, event.visible) for event in texts} == {("shipping", True)}


async def test_a_custom_agent_names_the_next_only_along_an_edge(lab):
    code = """
    from steadycrew import AgentResponse
    def first(state):
        return AgentResponse("first", "passed on", next_agent=state["task"])
    def second(state):
        return f"second got: {state['task']}"
    """
    yaml = """
    agents:
      first: {type: custom, handler: code_:first}
      second: {type: custom, handler: code_:second}
      third: {type: custom, handler: code_:second}
    topology: {edges: [{from_agent: first, to_agent: second}]}
    """
    await lab.serve(yaml, {"code_.py": code})
    assert (await lab.run("second")).output == "second got: passed on"
    with pytest.raises(RoutingError, match='"third"'):
        await lab.run("third")


async def test_a_turn_that_outlasts_its_total_time_fails_by_type(lab, provider):
    await lab.serve(TEAM + "timeout: {total_request_seconds: 1}", TOOLS)
    provider.queue(say("", stall=True))
    with pytest.raises(TurnTimeoutError, match="total_request_seconds"):
        await lab.run()
