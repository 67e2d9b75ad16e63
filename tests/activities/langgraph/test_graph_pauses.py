"""Interrupts, breakpoints and LangChain's human-in-the-loop middleware, as approvals."""

import pytest

from steadycrew.errors import AgentError, DecisionError
from tests.support.graphs import approve_next, crew, gate, noted
from tests.support.provider import call, calls, say

TWO_QUESTIONS = """
    def first(state):
        note("first")

    def ask(state):
        one = interrupt({"question": 1})
        look.invoke({"order": 1})
        if not is_open("mended"):
            raise ValueError("broken")
        return said([one, interrupt({"question": 2})])

    inner = line(first, ask).compile()
    hidden = {"inner": inner}
"""
NESTINGS = {
    "node": "graph = inner",
    "subgraph": "graph = StateGraph(MessagesState).add_node('sub', inner).add_edge(START, 'sub')",
    "subgraph_out_of_sight": "graph = line(lambda state: hidden['inner'].invoke(state))",
}


@pytest.mark.parametrize("nesting", NESTINGS)
async def test_two_interrupts_in_a_node_get_their_own_answers_across_a_failure(lab, nesting):
    await lab.serve(*crew(f"{TWO_QUESTIONS}\n    {NESTINGS[nesting]}"))
    turn = await lab.send()
    asked = await approve_next(lab, turn, value={"a": [1, None]})
    assert (asked.kind, asked.payload) == ("interrupt", {"question": 1})
    with pytest.raises(AgentError, match="broken"):
        await turn.result()

    lab.open_gate("mended")
    turn = await lab.client.retry(turn.turn_id)

    assert (await approve_next(lab, turn, value=0)).payload == {"question": 2}
    assert (await turn.result()).output == "[{'a': [1, None]}, 0]"
    assert noted(lab) == ["first", "look"]


async def test_parallel_interrupts_wait_at_once_and_each_branch_goes_on_when_answered(lab):
    source = """
        def ask(item):
            answer = interrupt(item["n"])
            note("answered", n=item["n"], answer=answer)
            return said("ok")

        graph = StateGraph(MessagesState).add_node(ask)
        graph.add_conditional_edges(START, lambda state: [Send("ask", {"n": n}) for n in (1, 2, 3)])
    """
    await lab.serve(*crew(source))
    turn = await lab.send()
    waiting = {approval.payload: approval.id for approval in await lab.approvals(turn, 3)}
    await lab.client.approve(waiting[3], value="three")
    await lab.client.reject(waiting[1])
    await lab.client.approve(waiting[2])
    await turn.result()
    assert sorted((one["n"], one["answer"]) for one in lab.ledger()) == [(1, False), (2, True), (3, "three")]


async def test_one_tools_answer_is_never_given_to_the_next_tool(lab, provider):
    source = """
        @tool
        def pay(order: int) -> str:
            "Pay, if a person agrees."
            if interrupt(order):
                note("paid", order=order)
            return "seen"

        graph = lambda model: tool_loop(model, [pay])
    """
    await lab.serve(*crew(source))
    provider.queue(calls(*(("pay", {"order": order}) for order in (1, 2, 3))), say("Done"))
    turn, asked = await lab.send(), []
    async for event in turn.events():
        if event.type == "approval":
            asked.append(event.approval.payload)
            await lab.client.approve(event.approval.id, value=event.approval.payload != 2)
    assert (await turn.result()).output == "Done"
    assert sorted(asked) == [1, 2, 3]
    assert sorted(entry["order"] for entry in lab.ledger()) == [1, 3]


async def test_an_answer_must_fit_the_interrupts_schema(lab):
    await lab.serve(
        *crew("graph = line(lambda state: said(interrupt('How many?', response_schema=int) + 1))")
    )
    turn = await lab.send()
    with pytest.raises(DecisionError, match="integer"):
        await approve_next(lab, turn, value="many")
    await approve_next(lab, turn, value=4)
    assert (await turn.result()).output == "5"


async def test_a_functional_graph_resumes_without_repeating_its_tasks(lab):
    source = """
        from langgraph.func import entrypoint, task

        @task
        def prepare():
            note("prepare")
            return 5

        @task
        def pay(order, amount):
            return refund.invoke({"order": order, "amount": amount})

        @entrypoint()
        def graph(text):
            return pay(prepare().result(), interrupt(text)).result()
    """
    await lab.serve(*crew(source, gate("refund")))
    turn = await lab.send("How much?")
    assert (await approve_next(lab, turn, value=2)).payload == "How much?"
    assert (await approve_next(lab, turn)).tool == "refund"
    assert (await turn.result()).output == "refunded 2 of 5"
    assert noted(lab) == ["prepare", "refund"]


STEPS = """
    def a(state): note("a")
    def b(state): note("b")
    def c(state): return note("c") or said("Done")
    def around(inner):
        return StateGraph(MessagesState).add_sequence([("sub", inner), c]).add_edge(START, "sub")
"""
BREAKPOINTS = {
    "before_the_first_node": ("line(a, b, c).compile(interrupt_before=['a'])", "before", []),
    "before": ("line(a, b, c).compile(interrupt_before=['b'])", "before", ["a"]),
    "after": ("line(a, b, c).compile(interrupt_after=['a'])", "after", ["a"]),
    "in_an_unstepped_graph": (
        "line(a, b, c).compile(interrupt_after=['b']).with_config(recursion_limit=9)",
        "after",
        ["a", "b"],
    ),
    "in_a_subgraph": ("around(line(a, b).compile(interrupt_before=['b']))", "before", ["a"]),
    "after_a_subgraphs_last_node": ("around(line(a, b).compile(interrupt_after=['b']))", "after", ["a", "b"]),
    "in_a_subgraph_out_of_sight": (
        "around(lambda state, kept=[line(a, b).compile(interrupt_before=['b'])]: kept[0].invoke(state))",
        "inside",
        ["a"],
    ),
}


@pytest.mark.parametrize("place", BREAKPOINTS)
async def test_a_static_breakpoint_is_an_approval(lab, place):
    graph, when, ran = BREAKPOINTS[place]
    await lab.serve(*crew(f"{STEPS}\n    graph = {graph}"))
    turn = await lab.send()
    approval = await lab.approval(turn)
    assert (approval.payload["breakpoint"], noted(lab)) == (when, ran)
    await lab.client.approve(approval.id)
    assert (await turn.result()).output == "Done"
    assert noted(lab) == ["a", "b", "c"]


async def test_a_rejected_breakpoint_stops_the_graph_and_leaves_the_session_usable(lab, provider):
    await lab.serve(*crew("graph = lambda model: create_agent(model, TOOLS, interrupt_before=['tools'])"))
    provider.queue(call("refund", order=1), say("Hello"))
    turn = await lab.send(session_id="s")
    await lab.client.reject((await lab.approval(turn)).id, by="ops", reason="too soon")
    assert "too soon" in (await turn.result()).output
    assert (await lab.run("Hi", session_id="s")).output == "Hello"
    assert noted(lab) == []


@pytest.mark.parametrize("mode", ["batched", "per_call"])
async def test_human_in_the_loop_middleware_maps_onto_approve_edit_and_reject(lab, provider, mode):
    source = f"""
        review = stock.HumanInTheLoopMiddleware({{"refund": True}}, interrupt_mode="{mode}")
        graph = lambda model: create_agent(model, TOOLS, middleware=[review])
    """
    await lab.serve(*crew(source))
    provider.queue(calls(*(("refund", {"order": order}) for order in (1, 2, 3, 4))), say("Done"))
    turn = await lab.send()
    waiting = {approval.args["order"]: approval.id for approval in await lab.approvals(turn, 4)}

    with pytest.raises(DecisionError):
        await lab.client.approve(waiting[2], args={"order": 2, "amount": "lots"})
    await lab.client.approve(waiting[4], value={"done": "by hand"})
    await lab.client.reject(waiting[3], reason="fraud")
    await lab.client.approve(waiting[2], args={"order": 2, "amount": 1})
    await lab.client.approve(waiting[1])

    assert (await turn.result()).output == "Done"
    assert sorted((one["order"], one["amount"]) for one in lab.ledger()) == [(1, 10), (2, 1)]
    assert "fraud" in provider.requests[1].text
    assert '{"done": "by hand"}' in provider.requests[1].text
