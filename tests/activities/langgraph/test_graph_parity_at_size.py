"""At ten times the usual sizes, a graph sends the same requests and ends in the same state as on LangGraph.

No limit is set in these crews. Requests are compared whole, apart from whether they ask for a stream.
"""

import json
import textwrap

import pytest
from langchain_anthropic import ChatAnthropic
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver

from tests.support.graphs import crew
from tests.support.provider import call, calls, fail, say

SHARED = """
from langchain_core.messages import SystemMessage
from langchain_openai import ChatOpenAI
from pydantic import BaseModel

@tool
def dump(rows: int) -> str:
    "List some rows."
    note("dump")
    return "\\n".join(f"row {number:07} is fine" for number in range(rows))

class Verdict(BaseModel):
    "How it went."
    ok: bool
    why: str

def given(state):
    return {"messages": [HumanMessage(state["task"])]}

def shown(values):
    messages = [
        [one.type, one.text, [[c["id"], c["name"], c["args"]] for c in getattr(one, "tool_calls", [])]]
        for one in values["messages"]
    ]
    files = {path: file["content"] for path, file in values.get("files", {}).items()}
    return {"messages": messages, "files": files, "data": repr(values.get("structured_response"))}
"""
AGENT = "graph = lambda model: create_agent(model, [dump, look])"
DEEP_AGENT = """
    from deepagents import create_deep_agent

    graph = lambda model: create_deep_agent(model, [dump], system_prompt="Be thorough.")
"""
STRUCTURED = """
    def graph(model):
        async def judge(state):
            return said(repr(await model.with_structured_output(Verdict).ainvoke(state["messages"])))
        return line(judge)
"""
ROWS_IN_200_KB = 10_000
VERDICT = {"ok": True, "why": "It is paid"}


def results(request):
    return sum(message["role"] == "tool" for message in request.messages)


def in_turn(*replies):
    """One reply for each result that a request has, and then the size of the last one."""
    return lambda request: (
        replies[results(request)].but(id=f"call_{results(request)}")
        if results(request) < len(replies)
        else say(f"The last result has {len(request.last)} characters: {request.last[-60:]}")
    )


def ten_at_a_time(request):
    done = results(request)
    asked = [("look", {"order": done + number}) for number in range(10)]
    return calls(*asked, id=[f"call_{done + n}" for n in range(10)]) if done < 150 else say("All done")


def verdict(request):
    return call("Verdict", **VERDICT).but(id="call_1") if request.tools else say(json.dumps(VERDICT))


def delegate(request):
    if "Count the rows" in request.messages[1]["content"]:
        return in_turn(call("dump", rows=3))(request)
    return in_turn(call("task", description="Count the rows", subagent_type="general-purpose"))(request)


# The graph's source, what the provider answers, and the user's messages.
KINDS = {
    "a result of 200 kB": (AGENT, in_turn(call("dump", rows=ROWS_IN_200_KB)), ["Go"]),
    "a history past the window": (
        AGENT,
        lambda request: say(f"{len(request.text)} read"),
        [f"Part {number}: {'word ' * 40_000}" for number in range(4)],
    ),
    "a reply at the token limit": (
        """
        def graph(model):
            async def write(state):
                return {"messages": [await model.bind(max_tokens=500).ainvoke(state["messages"])]}

            def onward(state):
                metadata = state["messages"][-1].response_metadata
                return "nudge" if {"length", "max_tokens"} & {*map(str, metadata.values())} else END

            builder = line(write).add_node("nudge", lambda state: {"messages": [HumanMessage("Go on")]})
            return builder.add_conditional_edges("write", onward).add_edge("nudge", "write")
        """,
        lambda request: say("word " * 400, finish="length" if len(request.messages) < 5 else "stop"),
        ["Go"],
    ),
    "150 calls": (AGENT, ten_at_a_time, ["Go"]),
    "150 supersteps": (
        """
        def graph(model):
            builder = StateGraph(MessagesState).add_node("count", lambda state: said(len(state["messages"])))
            onward = lambda state: "count" if len(state["messages"]) <= 150 else END
            return builder.add_edge(START, "count").add_conditional_edges("count", onward)
        """,
        None,
        ["Go"],
    ),
    "structured output": (STRUCTURED, verdict, ["Go"]),
    "deepagents with a result that it saves to a file": (
        DEEP_AGENT,
        in_turn(
            call("dump", rows=ROWS_IN_200_KB), call("grep", pattern="row 0009876", output_mode="content")
        ),
        ["Go"],
    ),
    "deepagents with a sub-agent": (DEEP_AGENT, delegate, ["Go"]),
}
ON_ANTHROPIC = ("a result of 200 kB", "a reply at the token limit", "structured output")


def take_requests(provider):
    bodies = [
        {key: value for key, value in request.body.items() if key not in ("stream", "stream_options")}
        for request in provider.requests
    ]
    provider.requests.clear()
    return bodies


async def compare(lab, provider, source, respond, messages, *, wire="openai", own_model=False):
    """Runs the turns both ways, and returns the last state."""
    if wire == "openai":
        name, url, model = "openai:gpt-4.1", provider.url, ChatOpenAI
    else:
        name, url, model = "anthropic:claude-sonnet-4-5", provider.anthropic_url, ChatAnthropic
    arguments = {"model": name.partition(":")[2], "base_url": url, "api_key": "k", "max_retries": 0}
    source = SHARED + textwrap.dedent(source)
    if own_model:
        source += f"\nbuild = graph\ngraph = lambda model: build(ChatOpenAI(**{arguments!r}))"
    mapping, yaml = (
        "map_input: 'desk:given', map_output: 'desk:shown'",
        f"model: {{name: '{name}', base_url: '{url}'}}",
    )
    loaded = await lab.serve(*crew(source, yaml, agent=mapping))
    graph, given, shown = (loaded.code.resolve(f"desk:{name}") for name in ("graph", "given", "shown"))
    provider.respond = respond

    graph = graph(model(**arguments))
    plain = (graph.compile() if hasattr(graph, "compile") else graph).copy({"checkpointer": InMemorySaver()})
    thread = {"configurable": {"thread_id": "t"}}
    expected = [shown(await plain.ainvoke(given({"task": message}), thread)) for message in messages]
    expected_requests = take_requests(provider)

    states = [(await lab.run(message, session_id="s")).data for message in messages]

    assert take_requests(provider) == expected_requests
    assert states == expected
    return states[-1]


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=pytest.mark.long) if "150" in kind else kind for kind in KINDS]
)
async def test_with_the_crews_model(lab, provider, kind):
    provider.takes_names = True  # deepagents puts them on its messages.
    await compare(lab, provider, *KINDS[kind])


@pytest.mark.parametrize("kind", ON_ANTHROPIC)
async def test_with_the_crews_model_on_anthropic(lab, provider, kind):
    await compare(lab, provider, *KINDS[kind], wire="anthropic")


@pytest.mark.parametrize(
    "kind", ["a history past the window", "a reply at the token limit", "structured output"]
)
async def test_with_a_model_of_its_own(lab, provider, kind):
    await compare(lab, provider, *KINDS[kind], own_model=True)


async def test_a_graph_gets_an_overflow_to_deal_with(lab, provider):
    source = """
        from langchain_core.exceptions import ContextOverflowError

        def graph(model):
            async def answer(state):
                try:
                    return {"messages": [await model.ainvoke(state["messages"])]}
                except ContextOverflowError:
                    return {"messages": [await model.ainvoke(state["messages"][-1].text[:10])]}
            return line(answer)
    """

    def respond(request):
        return (
            fail(400, message="context_length_exceeded")
            if len(request.text) > 9000
            else say(request.last[:20])
        )

    state = await compare(lab, provider, source, respond, ["a" * 8000, "b" * 8000])
    assert state["messages"][-1][1] == "b" * 10


async def test_create_agent_asks_for_its_response_format_as_the_real_model_would(lab, provider):
    source = "graph = lambda model: create_agent(model, [look], response_format=Verdict)"
    state = await compare(
        lab, provider, source, lambda request: say(json.dumps(VERDICT)), ["Go"], wire="anthropic"
    )
    assert state["data"] == "Verdict(ok=True, why='It is paid')"


async def test_messages_that_only_strict_providers_refuse_are_rebuilt_only_for_those(lab, provider):
    source = """
        def graph(model):
            async def answer(state):
                return {"messages": [await model.ainvoke([*state["messages"], SystemMessage("Be brief.")])]}
            return line(answer)
    """
    await lab.serve(*crew(SHARED + textwrap.dedent(source)))
    provider.queue(say("Hi"))
    assert (await lab.run("Go")).output == "Hi"
    roles = [[message["role"] for message in request.messages] for request in provider.requests]
    assert roles == [["user", "system"], ["system", "user"]]
    provider.violations.clear()
