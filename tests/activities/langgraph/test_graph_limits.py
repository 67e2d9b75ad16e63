"""What does change a graph's run: a limit that the crew file sets, a refusal by a person, half a call."""

import json

import pytest

from steadycrew import load_crew
from steadycrew.errors import AgentError, ModelOutputError, StepLimitError
from tests.support.graphs import STOCK_AGENT, approve_next, crew, gate, noted
from tests.support.provider import call, calls, fail, say

LONG_RESULT = """
    @tool
    def dump(rows: int) -> str:
        "List some rows."
        return "x" * rows

    graph = lambda model: create_agent(model, [dump])
"""
SPINNING = """
    def spin(state):
        note("spin")

    graph = line(spin).add_edge("spin", "spin").compile()
"""
OWN_TOOL_NODE = """
    def graph(model):
        def think(state):
            return {"messages": [model.bind_tools(TOOLS).invoke(state["messages"])]}

        def act(state):
            tools = {one.name: one for one in TOOLS}
            return {"messages": [
                ToolMessage(tools[one["name"]].invoke(one["args"]), tool_call_id=one["id"])
                for one in state["messages"][-1].tool_calls
            ]}

        onward = lambda state: "act" if state["messages"][-1].tool_calls else END
        return line(think).add_node(act).add_conditional_edges("think", onward).add_edge("act", "think")
"""
STRUCTURED = """
    from pydantic import BaseModel

    class Route(BaseModel):
        to: str

    def graph(model):
        async def route(state):
            chosen = await model.with_structured_output(Route, include_raw=True).ainvoke(state["messages"])
            return said(chosen["parsed"].to if chosen["parsed"] else type(chosen["parsing_error"]).__name__)
        return line(route)
"""


@pytest.mark.parametrize("limit", [1000, 32_000])
async def test_a_stated_limit_cuts_a_result_even_if_it_equals_the_default(lab, provider, limit):
    await lab.serve(*crew(LONG_RESULT, f"limits: {{max_tool_result_chars: {limit}}}"))
    provider.queue(call("dump", rows=50_000), say("Done"))
    await lab.run()
    assert provider.requests[-1].last == "x" * limit + f"… [cut: {limit:,} of 50,000 characters shown]"


async def test_an_edited_call_tells_of_the_edit_and_keeps_its_whole_result(lab, provider):
    await lab.serve(*crew(LONG_RESULT, gate("dump")))
    provider.queue(call("dump", rows=1), say("Done"))
    turn = await lab.send()
    await approve_next(lab, turn, args={"rows": 50_000})
    await turn.result()
    told, result = provider.requests[-1].last.split("\n")
    assert "changed the arguments" in told and result == "x" * 50_000


async def test_a_stated_window_leaves_old_turns_out(lab, provider):
    await lab.serve(*crew(STOCK_AGENT, "session: {max_tokens: 1500}"))
    provider.respond = lambda request: say("Noted")
    for letter in "abc":
        await lab.run(letter * 2400, session_id="s")
    assert [one["content"][0] for one in provider.requests[-1].messages] == ["b", "N", "c"]


@pytest.mark.parametrize(
    ("yaml", "sent", "steps"), [("limits: {max_steps: 100}", None, 100), ("", 7, 7)], ids=["file", "request"]
)
async def test_stated_steps_stop_a_graph(lab, yaml, sent, steps):
    await lab.serve(*crew(SPINNING, yaml))
    with pytest.raises(StepLimitError, match="limits.max_steps"):
        await lab.run(max_steps=sent)
    assert len(lab.ledger()) == steps


async def test_with_no_stated_steps_its_own_recursion_limit_stops_a_graph(lab):
    await lab.serve(*crew(SPINNING + "    graph = graph.with_config(recursion_limit=105)"))
    with pytest.raises(StepLimitError, match="its graph's recursion_limit"):
        await lab.run()
    assert len(lab.ledger()) == 105


async def test_a_wait_for_the_provider_does_not_give_a_graph_its_recursion_limit_anew(lab, provider):
    await lab.serve(*crew(STOCK_AGENT + ".with_config(recursion_limit=8)", "retry: {initial_interval: 0.01}"))
    provider.respond = lambda request: call("look", order=1) if len(provider.requests) % 2 else fail(429)
    with pytest.raises(StepLimitError):
        await lab.run()
    assert noted(lab) == ["look"] * 4


async def test_its_own_interrupt_does_as_on_plain_langgraph(lab):
    source = """
        def work(state): note("work")
        def ask(state): return Command(goto="work") if interrupt("More?") else said("Done")
        graph = line(work, ask).compile().with_config(recursion_limit=4)
    """
    await lab.serve(*crew(source))
    turn = await lab.send()
    for _ in range(3):
        await approve_next(lab, turn)
    await lab.client.reject((await lab.approval(turn)).id)
    assert (await turn.result()).output == "Done" and noted(lab) == ["work"] * 4


def test_stating_a_default_makes_a_new_version_only_where_it_changes_something(lab):
    def version(agents, yaml):
        return load_crew(lab.write(agents + yaml, files)).version

    graph, files = crew(STOCK_AGENT)
    assert version(graph, "") != version(graph, "limits: {max_steps: 100}")
    assert version("agents: {a: {}}\n", "") == version("agents: {a: {}}\n", "limits: {max_steps: 100}")


@pytest.mark.parametrize("arguments", ['{"order": 1, "amount": 1', "", '{"order": 1}'])
async def test_the_call_at_which_a_reply_was_cut_off_never_runs(lab, provider, arguments):
    await lab.serve(*crew(STOCK_AGENT))
    provider.queue(calls(("look", {"order": 1}), ("refund", arguments), finish="length"), say("Done"))
    turn = await lab.send()
    assert (await turn.result()).output == "Done" and noted(lab) == ["look"]
    (warning,) = await lab.events(turn, "warning")
    assert "refund was not made" in warning.text


@pytest.mark.parametrize(
    ("reply", "error"),
    [
        (
            say("The dose is 1", finish="content_filter"),
            "refused.*is 1 .content_filter",
        ),
        (say("", finish="length"), "cut off"),
        (say("<think>The dose is", finish="length"), "cut off"),
    ],
)
async def test_a_graph_that_ends_on_a_filtered_or_empty_reply_fails_its_turn(lab, provider, reply, error):
    await lab.serve(*crew(STOCK_AGENT))
    provider.queue(reply)
    with pytest.raises(ModelOutputError, match=error):
        await lab.run()


async def test_reasoning_in_think_tags_stays_in_the_state_and_out_of_the_reply(lab, provider):
    await lab.serve(*crew(STOCK_AGENT))
    provider.queue(say("<think>Is it paid?</think>\nIt is paid"), say("Yes"))
    turn = await lab.send(session_id="s")
    assert (await turn.result()).output == "It is paid"
    assert "".join(event.text for event in await lab.events(turn, "text")) == "It is paid"
    await lab.run("Sure?", session_id="s")
    assert "<think>Is it paid?</think>" in provider.requests[-1].text


async def test_a_graph_can_deal_with_a_filtered_reply(lab, provider):
    source = """
        def graph(model):
            def answer(state):
                return said(model.invoke(state["messages"]).response_metadata["finish_reason"])
            return line(answer)
    """
    await lab.serve(*crew(source))
    provider.queue(say("The dose is 1", finish="content_filter"))
    assert (await lab.run()).output == "content_filter"


async def test_a_rejection_stops_a_hand_written_tool_node_and_the_next_turn_knows_what_ran(lab, provider):
    await lab.serve(*crew(OWN_TOOL_NODE, gate("refund")))
    provider.queue(calls(("look", {"order": 1}), ("refund", {"order": 1})), say("Sorry"))
    turn = await lab.send(session_id="s")
    await lab.client.reject((await lab.approval(turn)).id, by="ops", reason="Too late")
    output = (await turn.result()).output
    assert (
        output
        == "The work was stopped before refund. The call was not made. It was rejected by ops: Too late"
    )

    await lab.run("Why not?", session_id="s")
    looked, refunded = (one["content"] for one in provider.requests[-1].messages if one["role"] == "tool")
    assert (looked, "Too late" in refunded, noted(lab)) == ("order 1 is paid", True, ["look"])


async def test_a_pipeline_does_not_go_on_from_a_rejection_that_its_step_did_not_catch(lab):
    _, files = crew("""
        def pay(state): return said(refund.invoke({"order": 7}))
        def close(state): return said(note("closed"))
        paying, closing = line(pay), line(close)
    """)
    agents = "agents: {a: {type: graph, graph: 'desk:paying'}, b: {type: graph, graph: 'desk:closing'}}"
    await lab.serve(f"{agents}\ngraph: {{steps: [{{id: a}}, {{id: b}}]}}\n{gate('refund')}", files)
    turn = await lab.send()
    await lab.client.reject((await lab.approval(turn)).id, by="ops")
    with pytest.raises(AgentError, match="stopped before refund.*rejected by ops"):
        await turn.result()
    assert noted(lab) == []


async def test_an_agent_with_a_guardrail_still_tells_of_a_rejection(lab, provider):
    await lab.serve(*crew(OWN_TOOL_NODE, gate("refund"), "guardrails: {output: [{type: secrets}]}"))
    provider.queue(call("refund", order=1))
    turn = await lab.send()
    await lab.client.reject((await lab.approval(turn)).id)
    assert "stopped before refund" in (await turn.result()).output


async def test_a_ban_stops_it_too_but_wrong_arguments_are_the_graphs_own_fault(lab, provider):
    await lab.serve(*crew(OWN_TOOL_NODE, "policy: {tools: {refund: {allow: false}}}"))
    provider.queue(call("refund", order=1), call("look", order="many"))
    assert "The policy doesn't allow desk to use refund" in (await lab.run()).output
    with pytest.raises(AgentError, match="can't take these arguments"):
        await lab.run()


async def test_a_server_that_takes_no_schema_is_asked_for_a_tool_call(lab, provider):
    await lab.serve(*crew(STRUCTURED))
    provider.queue(fail(400, message="Unknown field: response_format"), call("Route", to="billing"))
    assert (await lab.run()).output == "billing"
    assert [("response_format" in one.body, one.tools) for one in provider.requests] == [
        (True, []),
        (False, ["Route"]),
    ]


@pytest.mark.parametrize(
    ("reply", "error"),
    [(say('{"from": 1}'), "ValidationError"), (say('{"to": "bil', finish="length"), "OutputParserException")],
)
async def test_a_structured_reply_that_does_not_fit_is_the_graphs_to_deal_with(lab, provider, reply, error):
    await lab.serve(*crew(STRUCTURED))
    provider.queue(reply)
    result = await lab.run()
    assert (result.output, result.usage.model_calls) == (error, 1)


async def test_only_the_answer_streams_as_visible(lab, provider):
    source = """
        def graph(model):
            @tool
            def research(topic: str) -> str:
                "Ask a sub-agent."
                return model.invoke(topic).text

            def work(state):
                model.with_structured_output({"title": "Route", "properties": {}}).invoke("a")
                model.invoke("b")
                research.invoke({"topic": "c"})
                return {"messages": [model.invoke("d")]}
            return line(work)
    """
    await lab.serve(*crew(source))
    inner = json.dumps({"to": "billing"})
    provider.queue(say(inner), say(inner), say("Some notes"), say("The answer"))
    turn = await lab.send()
    texts = await lab.events(turn, "text")
    assert "".join(event.text for event in texts if event.visible) == "The answer"
    assert "".join(event.text for event in texts if not event.visible) == f"{inner}{inner}Some notes"
