"""Tools that yield, and tools that were written for a graph, on an `llm` agent."""

import json

import pytest

from steadycrew import load_crew
from steadycrew.errors import CrewError
from tests.support.desk import results
from tests.support.provider import call, calls, say

# The worker filters this warning of LangChain's check out, but pytest resets the filters for each test.
pytestmark = pytest.mark.filterwarnings(r"ignore:Pydantic serializer warnings.\s+.*field_name='context'")

GENERATORS = """
import asyncio, functools
from langchain.agents import create_agent
from langchain_core.tools import BaseTool, tool
from ledger import note
from steadycrew import tool_context

def plain():
    yield "a"
    yield tool_context().agent
    return "end"

async def awaited():
    note("awaited")
    yield {"step": 1}

async def any_names(config: str = "c"):
    yield config

@tool
async def decorated():
    "Yield."
    yield "a"

@tool
def handled():
    "Yield."
    yield "a"
    yield "b"
handled.handle_tool_error = True

class Classy(BaseTool):
    name: str = "classy"
    description: str = "Yield."
    def _run(self):
        yield "a"

def handed_on():
    return awaited()

@functools.wraps(awaited, assigned=())
def wrapped():
    async def gather():
        return [len([step async for step in any_names()])]
    return asyncio.run(gather())

def _logged(function):
    return functools.wraps(function)(lambda: function())

@_logged
async def passed_on():
    yield "a"

async def _later():
    return "awaited"

def unawaited():
    return _later()

def breaks():
    yield "started"
    raise OSError("the disk is full")

async def breaks_async():
    yield "started"
    raise OSError("the disk is full")

async def endless():
    try:
        while True:
            yield "x" * 1_000_000
    finally:
        note("closed")

def graph(model, tools):
    return create_agent(model, tools)
"""
YIELDED = {
    "plain": '["a", "a", "end"]',
    "awaited": '[{"step": 1}]',
    "any_names": '["c"]',
    "decorated": '["a"]',
    "handled": "a\nb",
    "Classy": '["a"]',
    "handed_on": '[{"step": 1}]',
    "wrapped": "[1]",
    "passed_on": '["a"]',
    "unawaited": "awaited",
    "breaks": "OSError: the disk is full",
    "breaks_async": "OSError: the disk is full",
    "endless": "ValueError: the tool yielded more than the limit of 16 MB, and was stopped",
}


def crew(names, agent=""):
    return f"agents: {{a: {{tools: [{', '.join(f'tools:{name}' for name in names)}], {agent}}}}}\n"


async def test_a_tool_that_yields_runs_to_its_end(lab, provider):
    loaded = await lab.serve(crew(YIELDED), {"tools.py": GENERATORS})
    provider.queue(calls(*[(name.lower(), {}) for name in YIELDED]), say("Done"))
    await lab.run()
    assert dict(zip(YIELDED, results(provider.requests[1]), strict=True)) == YIELDED
    assert (len(lab.ledger("awaited")), len(lab.ledger("closed")), loaded.warnings) == (2, 1, [])


@pytest.mark.parametrize("agent", ["", "type: graph, graph: 'tools:graph'"])
async def test_a_gated_tool_that_yields_has_its_effect_once_and_only_after_approval(lab, provider, agent):
    gate = "policy: {tools: {awaited: {approval: always}}}"
    await lab.serve(crew(["awaited"], agent) + gate, {"tools.py": GENERATORS})
    provider.queue(call("awaited"), say("Done"))
    turn = await lab.send()
    approval = await lab.approval(turn)
    assert not lab.ledger()
    await lab.client.approve(approval.id)
    await turn.result()
    assert results(provider.requests[1]) == ['[{"step": 1}]'] and len(lab.ledger("awaited")) == 1


async def test_a_graph_runs_an_async_generator_behind_a_synchronous_decorator(lab, provider):
    await lab.serve(
        crew(["wrapped", "passed_on"], "type: graph, graph: 'tools:graph'"), {"tools.py": GENERATORS}
    )
    provider.queue(calls(("wrapped", {}), ("passed_on", {})), say("Done"))
    await lab.run()
    assert results(provider.requests[1]) == ["[1]", '["a"]']


FOR_GRAPHS = """
from dataclasses import dataclass
from typing import Annotated
from langchain.agents import AgentState
from langchain_core.messages import ToolMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool, InjectedToolArg, InjectedToolCallId, tool
from langgraph.config import get_store, get_stream_writer
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import InjectedState, InjectedStore, ToolRuntime
from langgraph.store.base import BaseStore
from langgraph.types import Command, interrupt
from ledger import note

@dataclass
class Plan:
    tier: str

class Shop(AgentState):
    cart: list

def remember(fact: str, runtime: ToolRuntime):
    runtime.stream_writer("working")
    runtime.store.put(("facts",), "last", {"fact": fact})
    return [runtime.tool_call_id, runtime.context, runtime.config["configurable"]["user_id"]]

@tool
async def typed(runtime: ToolRuntime[Plan, AgentState]):
    "Read the context."
    return runtime.context.tier

class Classy(BaseTool):
    name: str = "classy"
    description: str = "Read the state."
    def _run(self, n: int, runtime: ToolRuntime):
        return runtime.state["current_agent"] * n

async def recall(store: Annotated[BaseStore, InjectedStore()]):
    return (await store.aget(("facts",), "last")).value

def said(state: Annotated[AgentState, InjectedState]):
    return [message.type for message in state["messages"]]

def field(user: Annotated[str, InjectedState("user_id")], cart: Annotated[str, InjectedState("cart")] = "-"):
    return user + cart

def configured(config: RunnableConfig, runtime: str = "python"):
    return [config["configurable"]["session_id"], runtime]

def commands(call_id: Annotated[str, InjectedToolCallId]):
    return Command(update={"messages": [ToolMessage(f"for {call_id}", tool_call_id=call_id)]})

def asks():
    return interrupt("Sure?")

def _ask():
    return interrupt("Sure?")

async def asks_within():
    return _ask()

def asks_late():
    from langgraph import types
    return [types.interrupt(question) for question in ["Sure?"]]

HOOKS = [_ask]

def asks_unseen():
    return HOOKS[0]()

def goes(runtime: ToolRuntime):
    said = ToolMessage("Added", tool_call_id=runtime.tool_call_id)
    return Command(goto="pay", update={"cart": [1], "messages": [said]})

def own_key(cart: Annotated[list, InjectedState("cart")]):
    note("ran")

def own_state(state: Annotated[Shop, InjectedState]):
    note("ran")

def reads_key(runtime: ToolRuntime):
    return runtime.state["cart"]

def own_argument(user: Annotated[str, InjectedToolArg]):
    note("ran")

def finds_store():
    return get_store()

def streams():
    get_stream_writer()("working")

class Lazy(BaseTool):
    name: str = "lazy"
    description: str = "Yield."
    handle_tool_error: bool = True
    def _run(self):
        yield "a"

def graph():
    def reply(state, store: BaseStore):
        return {"messages": [("ai", store.get(("facts",), "last").value["fact"])]}
    return StateGraph(MessagesState).add_node(reply).add_edge(START, "reply")
"""


async def test_a_tool_gets_what_a_graph_would_inject(lab, provider):
    second = {
        "typed": "gold",
        "Classy": "aa",
        "recall": '{"fact": "tea"}',
        "said": '["human", "ai", "tool", "ai"]',
        "field": "ann-",
        "configured": '["s", "python"]',
        "commands": "for same",
    }
    gate = "policy: {tools: {remember: {approval: \"args.fact == 'tea'\"}}}"
    await lab.serve(crew(["remember", *second]) + gate, {"tools.py": FOR_GRAPHS})
    later = [(name.lower(), {"n": 2} if name == "Classy" else {}) for name in second]
    provider.queue(call("remember", fact="tea").but(id="first"), calls(*later, id="same"), say("Done"))
    turn = await lab.send(session_id="s", user_id="ann", context={"tier": "gold", "other": 1})
    approval = await lab.approval(turn)
    assert approval.args == {"fact": "tea"}
    await lab.client.approve(approval.id)
    await turn.result()
    first, *rest = results(provider.requests[2])
    assert json.loads(first) == ["first", {"tier": "gold", "other": 1}, "ann"]
    assert dict(zip(second, rest, strict=True)) == second

    await lab.stop()
    await lab.serve("agents: {a: {type: graph, graph: 'tools:graph'}}")
    assert (await lab.run(user_id="ann")).output == "tea"


async def test_a_model_cant_give_an_injected_argument(lab, provider):
    await lab.serve(crew(["field"]), {"tools.py": FOR_GRAPHS})
    provider.queue(call("field", user="root"), call("field", cart="full"), say("Done"))
    await lab.run()
    assert all("it has no argument" in result for result in results(provider.requests[2]))


OWN_SCHEMAS = """
from pydantic import create_model
from langchain_core.tools import StructuredTool

def _pay(
    amount: int,
    user: Annotated[str, InjectedState("user_id")],
    call_id: Annotated[str, InjectedToolCallId],
    account: Annotated[str, InjectedToolArg] = "own",
):
    return [amount, user, call_id, account]

def _with(schema):
    return StructuredTool(name="pay", description="Pay.", func=_pay, args_schema=schema)

pay = _with({"type": "object", "properties": {"amount": {"type": "integer"}}})
shown = _with({"type": "object", "properties": {"account": {"type": "string"}}})
by_class = _with(create_model("Pay", amount=(int, ...), account=(str, "own")))

def open_ended(user: Annotated[str, InjectedState("user_id")], **more): ...
def own_config(config: str, user: Annotated[str, InjectedToolArg] = "me"): ...
def own_args(args: list, runtime: ToolRuntime): ...
def configured_too(config: RunnableConfig, **more): ...
"""


async def test_a_tool_with_a_json_schema_gets_its_injected_arguments_and_never_the_models(lab, provider):
    await lab.serve(crew(["pay"]), {"tools.py": FOR_GRAPHS + OWN_SCHEMAS})
    sent = [{}, {"account": "bank"}, {"user": "root"}, {"call_id": "old"}]
    provider.queue(calls(*[("pay", {"amount": 1, **more}) for more in sent], id="c"), say("Done"))
    await lab.run(user_id="ann")
    paid, *refused = results(provider.requests[1])
    assert json.loads(paid) == [1, "ann", "c", "own"]
    assert ["it has no argument" in result for result in refused] == [True] * 3


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("shown", '"account" of "pay" is injected, .* Take it out'),
        ("by_class", '"account" of "pay" is injected'),
        ("open_ended", '"user" can\'t be injected .* tool_context'),
        ("own_config", '"user" can\'t be injected'),
        ("own_args", '"runtime" can\'t be injected'),
        ("configured_too", '"config" can\'t be injected'),
    ],
)
def test_a_tool_that_would_show_a_model_an_injected_argument_does_not_load(tmp_path, name, cause):
    (tmp_path / "tools.py").write_text(FOR_GRAPHS.replace("from ledger import note", "") + OWN_SCHEMAS)
    (tmp_path / "crew.yaml").write_text(crew([name]))
    with pytest.raises(CrewError, match=cause):
        load_crew(tmp_path)


# What the call says, and whether loading can say it too.
REFUSED = {
    "asks": ("calls interrupt(), which works only in a graph", True),
    "asks_within": ("calls interrupt(), which works only in a graph", True),
    "asks_late": ("calls interrupt(), which works only in a graph", True),
    "asks_unseen": ("calls interrupt(), which works only in a graph", False),
    "goes": (
        "Added\ngoes ran, but an llm agent can't carry out its Command's update of \"cart\" or `goto`",
        True,
    ),
    "own_key": ('reads "cart" from a graph\'s state', True),
    "own_state": ('reads "cart" from a graph\'s state', True),
    "reads_key": ('reads "cart" from a graph\'s state', False),
    "own_argument": ('needs its caller to inject "user"', True),
    "finds_store": ("calls get_store(), which works only in a graph", True),
    "streams": ("calls get_stream_writer(), which works only in a graph", True),
    "Lazy": ("yields, and LangChain would never run its code", True),
    "typed": ("the `context` sent with the turn makes no Plan", False),
}


async def test_what_needs_a_graph_is_named_at_loading_and_in_the_calls_result(lab, provider):
    loaded = await lab.serve(crew(REFUSED), {"tools.py": FOR_GRAPHS})
    provider.queue(calls(*[(name.lower(), {}) for name in REFUSED]), say("Done"))
    told = [message for message in (await lab.run()).messages if message.role == "tool"]
    for (name, (reason, is_foreseen)), result in zip(REFUSED.items(), told, strict=True):
        assert result.is_error and reason in result.text
        assert sum(f" {name.lower()} " in warning for warning in loaded.warnings) == is_foreseen, name
    assert loaded.warnings[0].startswith(f"{loaded.problems.file}:1: agents.a.tools: asks calls interrupt()")
    assert not lab.ledger()
