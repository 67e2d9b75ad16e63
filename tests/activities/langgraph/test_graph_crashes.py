"""Graphs whose worker is killed."""

from functools import partial

import pytest

from tests.support.graphs import GATED, approve_next, crew, noted
from tests.support.lab import eventually
from tests.support.provider import calls, say

HELD = """
    def hold(*_):
        note("held")
        wait_for("go")
"""
LOOPS = {
    "create_agent": """
    @stock.after_model
    def check(state, runtime):
        hold()

    graph = lambda model: create_agent(model, TOOLS, middleware=[check])
    """,
    "tool_node": """
    def graph(model):
        async def think(state):
            return {"messages": [await model.bind_tools(TOOLS).ainvoke(state["messages"])]}

        builder = line(think, hold).add_node("tools", ToolNode(TOOLS))
        return builder.add_conditional_edges("hold", tools_condition).add_edge("tools", "think")
    """,
}


async def test_three_calls_are_each_made_once_with_kills_between_steps_and_during_the_wait(side_by_side):
    await side_by_side(*(partial(three_calls_with_kills, loop=loop) for loop in LOOPS))


async def three_calls_with_kills(lab, loop):
    provider = lab.provider
    lab.write(*crew(HELD + LOOPS[loop], GATED))
    provider.queue(
        calls(("look", {"order": 1}), ("refund", {"order": 2}), ("credit", {"order": 3})), say("Done")
    )
    worker = await lab.spawn()
    turn = await lab.send()

    async def recorded(tool_calls):
        return (await turn.state()).usage.tool_calls == tool_calls

    await eventually(lambda: lab.ledger("held"))  # The model has answered, and no tool has begun.
    await lab.kill(worker)
    lab.open_gate("go")
    worker = await lab.spawn()
    waiting = {approval.tool: approval.id for approval in await lab.approvals(turn, 2)}
    await eventually(lambda: recorded(1))

    await lab.client.approve(waiting["credit"], by="ops")
    await eventually(lambda: recorded(2))
    await lab.kill(worker)
    assert not lab.ledger("refund")
    await lab.serve()
    await lab.client.approve(waiting["refund"], by="ops")

    result = await turn.result()
    assert result.output == "Done"
    assert [what for what in noted(lab) if what != "held"] == ["look", "credit", "refund"]
    assert len(provider.requests) == result.usage.model_calls == 2


@pytest.mark.timeout(180)
async def test_a_crash_in_a_subgraph_repeats_no_finished_node_and_asks_about_the_call_in_flight(
    lab, provider
):
    source = """
    @tool("refund")
    def slow(order: int) -> str:
        "Refund an order."
        hold()
        return "refunded"

    def graph(model):
        def first(state):
            note("first")

        async def pay(state):
            order = interrupt((await model.ainvoke("Ask for the order")).text)
            done = await slow.ainvoke({"order": order})
            return said(f"{done}, {interrupt('Anything else?')}")

        return StateGraph(MessagesState).add_node("sub", line(first, pay).compile()).add_edge(START, "sub")
    """
    lab.write(*crew(HELD + source, "policy: {tools: {refund: {approval: always}}}"))
    provider.queue(say("Which order?"))
    worker = await lab.spawn()
    turn = await lab.send()
    await approve_next(lab, turn, value=7)
    await approve_next(lab, turn)
    await eventually(lambda: lab.ledger("held"))
    await lab.kill(worker)
    await lab.serve()

    unknown = await approve_next(lab, turn, value="refunded by hand")
    assert (unknown.kind, unknown.args) == ("unknown_outcome", {"order": 7})
    assert (await approve_next(lab, turn, value="no")).payload == "Anything else?"
    assert (await turn.result()).output == "refunded by hand, no"
    assert (noted(lab), len(provider.requests)) == (["first", "held"], 1)
