"""A graph among the crew's features: steps, events, usage, limits, input and output, and its own models."""

import json

import pytest

from steadycrew import load_crew
from steadycrew.errors import AgentError, CrewError, ModelError, ModelOutputError, StepLimitError
from tests.support.docs import example
from tests.support.graphs import STOCK_AGENT, approve_next, crew, gate, noted
from tests.support.provider import call, calls, fail, say


def shown(events):
    """The text that a reader ends up with."""
    texts = {}
    for event in events:
        if event.type == "reset":
            texts.pop(event.step, None)
        elif event.type == "text" and event.visible:
            texts[event.step] = texts.get(event.step, "") + event.text
    return "".join(texts.values())


async def test_steps_are_named_after_nodes_and_the_result_has_transcript_trace_and_usage(lab, provider):
    await lab.serve(*crew(STOCK_AGENT))
    provider.queue(call("look", order=1).but(input_tokens=10), say("It is paid", input_tokens=20))
    turn = await lab.send("Order 1?")
    result = await turn.result()

    assert [summary for _, summary in await lab.activities(turn)] == [
        "desk: model",
        "desk: tools",
        "desk: model",
    ]
    assert [message.role for message in result.messages] == ["user", "assistant", "tool", "assistant"]
    made = [(step.kind, step.node, step.usage.input_tokens) for step in result.steps if step.kind == "model"]
    assert made == [("model", "model", 10), ("model", "model", 20)]
    assert (result.usage.input_tokens, result.usage.tool_calls) == (30, 1)
    assert result.latency_ms > 0
    assert shown(await lab.events(turn)) == "It is paid"


def own_model(provider, wire, body):
    made = {
        "openai": f"ChatOpenAI(model='gpt-5-mini', base_url='{provider.url}', api_key='k', max_retries=0)",
        "anthropic": f"ChatAnthropic(model='claude', base_url='{provider.anthropic_url}', api_key='k')",
    }[wire]
    imports = "from langchain_anthropic import ChatAnthropic\nfrom langchain_openai import ChatOpenAI\n"
    return f"{imports}own = {made}\n{body}"


@pytest.mark.parametrize("wire", ["openai", "anthropic"])
async def test_a_graphs_own_model_streams_is_counted_and_is_retried(lab, provider, wire):
    await lab.serve(*crew(own_model(provider, wire, "graph = create_agent(own, TOOLS)"), gate("refund")))
    provider.queue(call("refund", order=1), say("one two three four", cut_after=3), say("All done now"))
    turn = await lab.send()
    await approve_next(lab, turn)
    result = await turn.result()
    assert (result.output, noted(lab)) == ("All done now", ["refund"])
    assert (result.usage.model_calls, result.usage.estimated) == (2, False)
    assert shown(await lab.events(turn)) == "All done now"


USES = {
    "invoke": "def ask(): return own.invoke('Hi').text",
    "stream": "def ask(): return ''.join(chunk.text for chunk in own.stream('Hi'))",
    "astream": "async def ask(): return ''.join([chunk.text async for chunk in own.astream('Hi')])",
    "batch": "def ask(): return own.batch(['Hi', 'Ho'])[1].text",
    "structured": """
from pydantic import BaseModel
class Reply(BaseModel):
    n: int
async def ask(): return (await own.with_structured_output(Reply).ainvoke('Hi')).model_dump_json()
""",
}


@pytest.mark.parametrize("use", USES)
async def test_a_node_that_runs_again_gets_its_models_reply_back(lab, provider, use):
    node = """
async def act(state):
    text = await (ask() if asyncio.iscoroutinefunction(ask) else asyncio.to_thread(ask))
    note("heard", text=text)
    interrupt("Go on?")
    return said(text)
graph = line(act)
"""
    await lab.serve(*crew(own_model(provider, "openai", USES[use] + node)))
    provider.respond = lambda request: '{"n":1}'
    turn = await lab.send()
    await approve_next(lab, turn)
    await turn.result()
    assert [entry["text"] for entry in lab.ledger()] == ['{"n":1}'] * 2
    assert len(provider.requests) == (2 if use == "batch" else 1)


@pytest.mark.parametrize("own", [False, True], ids=["crew_model", "own_model"])
async def test_a_call_that_was_cut_off_is_not_made_and_provider_errors_are_typed(lab, provider, own):
    source = own_model(provider, "openai", "graph = create_agent(own, TOOLS)") if own else STOCK_AGENT
    await lab.serve(*crew(source))
    provider.queue(calls(("refund", '{"order":7,"amount":12'), finish="length"), fail(401))
    with pytest.raises(ModelOutputError):
        await lab.run()
    with pytest.raises(ModelError):
        await lab.run()
    assert (noted(lab), len(provider.requests)) == ([], 2)


async def test_a_graph_that_never_ends_meets_the_turns_step_limit(lab):
    await lab.serve(*crew("def spin(state): note('spin')\ngraph = line(spin).add_edge('spin', 'spin')"))
    with pytest.raises(StepLimitError):
        await lab.run(max_steps=4)
    assert noted(lab) == ["spin"] * 4


async def test_nodes_and_tools_know_their_turn(lab):
    source = """
        from dataclasses import dataclass

        @dataclass
        class Context:
            plan: str

        @tool
        def whose() -> str:
            "Who asks."
            tool_context().slots.set("asked", True)
            return tool_context().user_id

        def act(state, runtime):
            return said([whose.invoke({}), tool_context().session_id, runtime.context.plan])

        graph = StateGraph(MessagesState, Context).add_node(act).add_edge(START, "act")
    """
    await lab.serve(*crew(source))
    result = await lab.run(user_id="u", session_id="s", context={"plan": "gold", "other": 1})
    assert (result.output, result.slots) == ("['u', 's', 'gold']", {"asked": True})


async def test_a_graph_with_no_messages_takes_its_keys_from_the_input_and_gives_data(lab):
    source = """
        class Sum(TypedDict):
            n: int

        graph = line(lambda state: {"n": state["n"] + 1}, state=Sum)
    """
    await lab.serve(*crew(source))
    assert (await lab.run("", input={"n": 1})).data == {"n": 2}
    with pytest.raises(AgentError, match="map_input"):
        await lab.run("Hello")


async def test_a_transcript_is_taken_as_input(lab, provider):
    await lab.serve(*crew(STOCK_AGENT))
    provider.queue(say("Blue"))
    said = [("user", "I like blue"), ("assistant", "Noted"), ("user", "Which colour?")]
    await lab.run([{"role": role, "content": content} for role, content in said])
    assert [(one["role"], one["content"]) for one in provider.requests[0].messages] == said


@pytest.mark.parametrize(
    ("source", "problem"),
    [("graph = 5", "Give a StateGraph"), ("graph = lambda llm: 1", "A factory may take: model, tools")],
)
def test_something_that_is_no_graph_is_refused_at_load(lab, source, problem):
    with pytest.raises(CrewError, match=problem):
        load_crew(lab.write(*crew(source)))


async def test_the_manuals_graph(lab, provider):
    await lab.serve(
        example("graphs.md", "crew"), {"graphs.py": example("graphs.md", "agent")}, **mock(provider)
    )
    provider.queue(call("refund", order=7, amount=80), say("Refunded"))
    turn = await lab.send()
    assert (await approve_next(lab, turn)).tool == "refund"
    assert (await turn.result()).output == "Refunded"


async def test_the_manuals_mapping(lab):
    await lab.serve(example("graphs.md", "mapped-crew"), {"graphs.py": example("graphs.md", "mapped")})
    assert (await lab.run("one two three")).output == "3 words"


async def test_an_llm_agent_is_extended_as_a_native_graph(lab, provider):
    page = "moving/windlass.md"
    files = {"graphs.py": example(page, "graph"), "tools.py": example(page, "tools")}
    loaded = await lab.serve(example(page, "crew"), files, **mock(provider))
    provider.queue(call("search", query="tides"), say("The moon"))
    result = await lab.run("What makes tides?")

    assert (result.output, result.slots) == ("The moon", {"searches": 1})
    assert "You answer from" in provider.requests[0].system
    assert sorted(loaded.native_graph("researcher").nodes) == ["agent", "tools"]
    assert json.loads(json.dumps(loaded.describe()))["agents"]["audited"]["nodes"] == [
        "agent",
        "audit",
        "tools",
    ]
    assert loaded.draw().startswith("flowchart TD")
    assert '"audit"' in loaded.draw()


def mock(provider):
    return {"base_url": provider.url}
