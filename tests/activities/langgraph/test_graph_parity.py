"""Each kind of graph runs once on plain LangGraph and once as an agent, and must do the same."""

import json
import textwrap

import pytest
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.store.memory import InMemoryStore

from tests.support.graphs import STOCK_AGENT, TOOL_NODE, crew
from tests.support.provider import call, calls, say

MAPPING = """
class Log(TypedDict, total=False):
    log: Annotated[list, operator.add]
    n: int

def given(state):
    return {"messages": [HumanMessage(state["task"])]}

def logged(state):
    return {"log": [], "n": 0}

def shown(values):
    if not isinstance(values, dict):
        return {"value": values}
    plain = {key: repr(value) for key, value in values.items() if key in SHOWN}
    messages = [
        [type(one).__name__, one.text, [[c["name"], c["args"]] for c in getattr(one, "tool_calls", [])]]
        for one in values.get("messages", [])
    ]
    return {**plain, "messages": messages}

SHOWN = ("log", "n", "order", "structured_response")
"""

KINDS = {
    "create_agent": STOCK_AGENT,
    "tool_node": TOOL_NODE,
    "tool_call_limit": """
        limit = stock.ToolCallLimitMiddleware(run_limit=1)
        graph = lambda model: create_agent(model, TOOLS, middleware=[limit])
    """,
    "model_call_limit": """
        limit = stock.ModelCallLimitMiddleware(run_limit=2)
        graph = lambda model: create_agent(model, TOOLS, system_prompt="Be brief.", middleware=[limit])
    """,
    "tool_retry": """
        @tool("look")
        def flaky(order: int) -> str:
            "Look an order up."
            note("flaky")
            if count("flaky") == 1:
                raise ConnectionError("down")
            return "paid"

        retry = stock.ToolRetryMiddleware(initial_delay=0)
        graph = lambda model: create_agent(model, [flaky, refund, credit], middleware=[retry])
    """,
    "structured_response": """
        from langchain.agents.structured_output import ToolStrategy
        from pydantic import BaseModel

        class Verdict(BaseModel):
            ok: bool

        graph = lambda model: create_agent(model, TOOLS, response_format=ToolStrategy(Verdict))
    """,
    "tools_with_state_and_commands": """
        @tool("look")
        def counting(order: int, runtime: ToolRuntime) -> Command:
            "Look an order up."
            reply = ToolMessage(f"{len(runtime.state['messages'])} so far", tool_call_id=runtime.tool_call_id)
            return Command(update={"messages": [reply]})

        graph = lambda model: create_agent(model, [counting, refund, credit])
    """,
    "subgraphs": """
        def graph(model):
            def close(state):
                return said(len(state["messages"]))

            builder = StateGraph(MessagesState).add_node("inner", create_agent(model, TOOLS)).add_node(close)
            return builder.add_edge(START, "inner").add_edge("inner", "close")
    """,
    "send": """
        given = logged

        def work(item):
            return {"log": [look.invoke({"order": item["n"]})]}

        graph = StateGraph(Log).add_node(work)
        graph.add_conditional_edges(START, lambda state: [Send("work", {"n": n}) for n in (3, 1, 1, 2)])
    """,
    "command": """
        given = logged

        def jump(state):
            return Command(graph=Command.PARENT, goto="last", update={"log": ["jumped"]})

        graph = StateGraph(Log).add_node("first", lambda state: Command(goto="inner", update={"n": 4}))
        graph.add_node("inner", line(jump, state=Log).compile()).add_edge(START, "first")
        graph.add_node("last", lambda state: {"log": [state["n"]]})
    """,
    "remaining_steps": """
        from langgraph.managed import RemainingSteps
        given = logged

        class Counted(Log):
            left: RemainingSteps

        def spin(state: Counted):
            return {"log": [state["left"]]}

        def onward(state: Counted):
            return END if state["left"] <= 2 else "spin"

        builder = line(spin, state=Counted).add_conditional_edges("spin", onward)
        graph = builder.compile().with_config(recursion_limit=8)
    """,
    "sync_nodes_edges_and_closures": """
        given = logged

        def graph(model):
            limit = 3

            def ask(state):
                return {"n": state["n"] + 1, "log": [model.invoke("Count").text]}

            onward = lambda state: "ask" if state["n"] < limit else END
            return line(ask, state=Log).add_conditional_edges("ask", onward)
    """,
    "loop_on_the_same_input": """
        given = logged

        async def poll(state):
            await credit.ainvoke({"order": 1})
            await credit.ainvoke({"order": 1})

        onward = lambda state: "poll" if count("credit") < 6 else END
        graph = line(poll, state=Log).add_conditional_edges("poll", onward)
    """,
    "join_and_deferred_node": """
        given = logged
        graph = StateGraph(Log)
        for name in ("a", "b", "b2", "both", "end"):
            graph.add_node(name, lambda state, name=name: {"log": [name]}, defer=name == "end")
        graph.add_edge(START, "a").add_edge(START, "b").add_edge("b", "b2")
        graph.add_edge(["a", "b2"], "both").add_edge("a", "end")
    """,
    "pydantic_state": """
        from datetime import date
        from decimal import Decimal
        from pydantic import BaseModel

        class Order(BaseModel):
            total: Decimal
            due: date

        class Case(BaseModel):
            order: Order | None = None
            n: int = 0

        given = lambda state: Case(n=len(state["task"]))

        def fetch(state):
            return {"order": Order(total=Decimal("1.10"), due=date(2030, 1, 2))}

        def double(state):
            return {"order": state.order.model_copy(update={"total": state.order.total * state.n})}

        graph = line(fetch, double, state=Case)
    """,
    "functional_api": """
        from langgraph.func import entrypoint, task
        given = lambda state: state["task"]

        def graph(model):
            @task
            def check(order):
                return look.invoke({"order": order})

            @entrypoint()
            def main(text):
                checks = [check(order) for order in (1, 2)]
                return [model.invoke(text).text, *(one.result() for one in checks)]

            return main
    """,
    "store": """
        given = logged

        def put(state, *, store):
            store.put(("notes", "a/b"), "one", {"kind": "x"})
            store.put(("notes",), "two", {"kind": "y"})
            store.put(("notes",), "gone", {"kind": "y"})

        async def get(state, *, store):
            await store.adelete(("notes",), "gone")
            found = await store.asearch(("notes",), filter={"kind": "y"})
            one = await store.aget(("notes", "a/b"), "one")
            spaces = list(map(list, await store.alist_namespaces()))
            return {"log": [[item.key for item in found], one.value, spaces]}

        graph = line(put, get, state=Log)
    """,
    "node_retry_policy": """
        given = logged

        @tool
        def flaky() -> str:
            "Fails once."
            note("flaky")
            if count("flaky") == 1:
                raise ConnectionError("down")
            return "up"

        graph = StateGraph(Log).add_edge(START, "try")
        graph.add_node(
            "try", lambda state: {"log": [flaky.invoke({})]}, retry_policy=RetryPolicy(initial_interval=0.01)
        )
    """,
}


def respond(request):
    results = sum(message["role"] == "tool" for message in request.messages)
    if not request.tools:
        return say(f"{len(request.messages)} read")
    if results == 0:
        return calls(("look", {"order": 1}), ("credit", {"order": 2}))
    if results == 2:
        return call("refund", order=1, amount=5)
    return call("Verdict", ok=True) if "Verdict" in request.tools else say("All done")


def take_calls(lab, provider):
    # The crew's model sends a reply's results in the order of its calls, whatever their order in the state.
    requests = [(sorted(one.text.splitlines()), one.tools) for one in provider.requests]
    made = sorted(map(json.dumps, lab.ledger())), requests
    (lab.folder / "ledger.jsonl").unlink(missing_ok=True)
    provider.requests.clear()
    return made


@pytest.mark.parametrize("kind", KINDS)
async def test_a_graph_ends_in_the_same_state_after_the_same_calls_as_on_plain_langgraph(lab, provider, kind):
    mapping = "map_input: 'desk:given', map_output: 'desk:shown'"
    loaded = await lab.serve(*crew(MAPPING + textwrap.dedent(KINDS[kind]), agent=mapping))
    graph, given, shown = (loaded.code.resolve(f"desk:{name}") for name in ("graph", "given", "shown"))
    provider.respond = respond

    graph = graph(ChatOpenAI(model="m", base_url=provider.url, api_key="k")) if callable(graph) else graph
    graph = graph.compile() if hasattr(graph, "compile") else graph
    plain = graph.copy({"checkpointer": InMemorySaver(), "store": InMemoryStore()})
    expected = shown(await plain.ainvoke(given({"task": "Go"}), {"configurable": {"thread_id": "t"}}))
    expected_calls = take_calls(lab, provider)

    result = await lab.run("Go")

    assert result.data == expected
    assert take_calls(lab, provider) == expected_calls
    assert result.usage.model_calls == len(expected_calls[1])
