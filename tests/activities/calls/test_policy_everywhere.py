"""The policy holds in every kind of agent, for every way to make or call a LangChain tool."""

import asyncio
import re
from collections import Counter
from pathlib import Path

import pytest

from tests.support.graphs import approve_next
from tests.support.provider import call, calls, say

WAYS_SOURCE = (Path(__file__).parents[2] / "support" / "ways.py").read_text()
SYNC, ASYNC = (
    re.findall(r'^    "(\w+)": ', table, re.M) for table in re.split(r"\nA?SYNC = ", WAYS_SOURCE)[1:]
)
pytestmark = pytest.mark.filterwarnings("ignore:This API is in beta")
POLICY = """
policy:
  tools: {banned: {allow: false}, gated: {approval: always}, priced: {cost_usd: 0.01}}
limits: {max_steps: 500}
"""
PLACES = """
from langchain.agents import create_agent
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from ways import ASYNC, SYNC, TOOLS, async_attempt, attempt, graph_of

from steadycrew import AgentMiddleware

def one_way(place):
    for name in TOOLS:
        attempt(place, "invoke", name)

def every_sync_way(place, names):
    for way in SYNC:
        for name in names:
            attempt(place, way, name)

async def every_async_way(place, names):
    for way in ASYNC:
        for name in names:
            await async_attempt(place, way, name)
"""


async def serve(lab, yaml, source):
    await lab.serve(yaml + POLICY, {"ways.py": WAYS_SOURCE, "places.py": PLACES + source})


def orders(place, ways):
    return [f"{place}/{way}" for way in ways]


def paid(lab, tool):
    return Counter(entry["order"] for entry in lab.ledger("paid") if entry["tool"] == tool)


def outcomes_without(lab, tool, words):
    found = [entry for entry in lab.ledger("outcome") if entry["tool"] == tool]
    return {entry["order"]: entry["text"] for entry in found if words not in entry["text"]}


async def audited(lab, tool, decision):
    events = (await lab.client.audit(lab.name, tool=tool, decision=decision)).items
    return Counter(next(iter(event.args.values())) for event in events)


async def assert_refused(lab, tool, expected, reason):
    assert not paid(lab, tool)
    assert outcomes_without(lab, tool, reason) == {}
    assert await audited(lab, tool, "deny") == Counter(expected)


async def assert_charged_once(lab, expected):
    assert outcomes_without(lab, "priced", "paid ") == {}
    assert paid(lab, "priced") == await audited(lab, "priced", "allow") == Counter(expected)
    assert (await lab.client.budget(lab.name)).by_tool["priced"] == pytest.approx(0.01 * len(expected))


async def assert_policy_held_without_waiting(lab, expected):
    await assert_refused(lab, "banned", expected, "doesn't allow")
    await assert_refused(lab, "gated", expected, "can't wait")
    await assert_charged_once(lab, expected)


async def test_every_way_is_governed_inside_the_tool_of_an_llm_agent(lab, provider):
    source = """
def sync_tool() -> str:
    every_sync_way("tool", TOOLS)
    return "tried"

async def async_tool() -> str:
    await every_async_way("tool", TOOLS)
    return "tried"
"""
    tools = "places:sync_tool, places:async_tool, ways:banned, ways:gated, ways:priced"
    await serve(lab, f"agents: {{desk: {{tools: [{tools}]}}}}", source)
    provider.queue(calls(("sync_tool", {}), ("async_tool", {})), say("Done"))
    turn = await lab.run()

    await assert_policy_held_without_waiting(lab, orders("tool", SYNC + ASYNC))
    assert turn.usage.cost_usd >= 0.01 * len(SYNC + ASYNC)
    assert "priced" in {result.tool for step in turn.steps for result in step.tool_results}
    assert not any("paid" in str(message.content) for message in turn.messages)
    assert "paid" not in provider.requests[1].text


async def test_calls_are_governed_in_all_other_code_that_a_turn_runs(lab, provider):
    yaml = """
agents:
  desk:
    tools: [places:delegate, places:blocking, places:ask_own_model, ways:banned, ways:gated, ways:priced]
    middleware: [places:Hooks]
    guardrails: {output: [{type: callable, check: "places:check"}]}
    connections: [{type: callable, callable: "places:connection"}]
  mapped: {type: graph, graph: places:graph, map_input: places:map_input, map_output: places:map_output}
graph:
  steps: [{id: desk}, {id: mapped}]
  edges:
    - from: desk
      to: mapped
      transform: places:transform
      condition: {type: callable, predicate: places:predicate}
  joins: [{id: joined, inputs: [mapped], reducer: places:reducer, initial: x}]
"""
    source = f"""
from langchain_openai import ChatOpenAI

def place(name, result):
    return lambda *given: one_way(name) or result

check, connection = place("check", None), place("connection", None)
transform, predicate, reducer = place("transform", "x"), place("predicate", True), place("reducer", "x")
map_input, map_output = place("map_input", {{"messages": ["Hi"]}}), place("map_output", "x")
graph = graph_of(lambda state: state)

class Hooks(AgentMiddleware):
    def before_invoke(self, agent_name, state, config):
        return one_way("before_invoke") or state

    async def after_invoke(self, agent_name, state, response, config):
        return one_way("after_invoke") or response

class OwnModel(BaseChatModel):
    _llm_type = "own"

    def _generate(self, messages, stop=None, run_manager=None, **options):
        one_way("model")
        return ChatResult(generations=[ChatGeneration(message=AIMessage("Hi"))])

def ask_own_model() -> str:
    return OwnModel().invoke("Hi").text

async def blocking() -> str:
    return one_way("blocked_loop") or "tried"

async def delegate() -> str:
    model = ChatOpenAI(model="clerk", base_url="{provider.url}", api_key="k")
    state = await create_agent(model, list(TOOLS.values())).ainvoke({{"messages": ["Pay"]}})
    return state["messages"][-1].text
"""

    def respond(request):
        if request.messages[-1]["role"] == "tool":
            return "Done"
        if request.model == "clerk":
            return calls(*((name, {"order": "sub_agent/invoke"}) for name in request.tools))
        return calls(("delegate", {}), ("blocking", {}), ("ask_own_model", {}))

    await serve(lab, yaml, source)
    provider.respond = respond
    await lab.run()

    places = "check connection transform predicate reducer map_input map_output before_invoke after_invoke"
    places += " model blocked_loop sub_agent"
    await assert_policy_held_without_waiting(lab, [f"{place}/invoke" for place in places.split()])


WAITING_AGENTS = {
    kind: f"agents: {{desk: {{type: {kind}, {code}, tools: [ways:banned, ways:gated, ways:priced]}}}}"
    for kind, code in (("graph", "graph: places:graph"), ("custom", "handler: places:act"))
}
ACT = """
import asyncio

def said(state, text):
    return text if "task" in state else {"messages": [AIMessage(text)]}

async def act(state):
    way = state["messages"][-1].text
    if way == "all":
        await asyncio.to_thread(every_sync_way, "node", ["banned", "priced"])
        await every_async_way("node", ["banned", "priced"])
        return said(state, "tried")
    arguments = TOOLS["gated"], f"node/{way}"
    result = await (ASYNC[way](*arguments) if way in ASYNC else asyncio.to_thread(SYNC[way], *arguments))
    return said(state, result)

graph = graph_of(act)
"""


@pytest.mark.parametrize("kind", WAITING_AGENTS)
async def test_every_way_is_banned_or_charged_in_an_agent_that_can_wait(lab, kind):
    await serve(lab, WAITING_AGENTS[kind], ACT)
    await lab.run("all")
    await assert_refused(lab, "banned", orders("node", SYNC + ASYNC), "doesn't allow")
    await assert_charged_once(lab, orders("node", SYNC + ASYNC))


@pytest.mark.parametrize(
    ("kind", "ways"),
    [
        pytest.param("graph", SYNC + ASYNC, id="graph"),
        pytest.param("custom", ["invoke", "own_invoke", "inside_a_tool", "ainvoke"], id="custom"),
        pytest.param("custom", SYNC + ASYNC, id="custom-every-way", marks=pytest.mark.long),
    ],
)
async def test_a_gated_call_waits_and_then_runs_once_in_every_way(lab, kind, ways):
    await serve(lab, WAITING_AGENTS[kind], ACT)
    few_at_once = asyncio.Semaphore(6)

    async def outcome(way):
        async with few_at_once:
            turn = await lab.send(way)
            approval = await lab.approval(turn)
            assert f"node/{way}" not in paid(lab, "gated")
            await lab.client.approve(approval.id, by="ops")
            return (await turn.result()).output

    assert await asyncio.gather(*map(outcome, ways)) == [f"paid node/{way}" for way in ways]
    assert paid(lab, "gated") == await audited(lab, "gated", "allow") == Counter(orders("node", ways))


async def test_an_approved_call_covers_its_own_work_and_no_further_call(lab, provider):
    source = """
import threading
from langchain_core.tools import tool
from ways import Pays, pay

@tool("gated")
def wrapper(order: str = "a", again: dict | None = None) -> str:
    "Passes its call on to a tool of the same name, and then tries for more."
    results = []
    for target, given in [(TOOLS["gated"], {"order": "b"}), (wrapper, {}), (wrapper, {"order": "c"})]:
        try:
            results.append(target.invoke(given))
        except Exception as error:
            results.append("refused" if "can't wait" in str(error) else repr(error))
    return " ".join(results)

@tool("gated_twin")
def twin(order: str) -> str:
    "Passes its call on to a tool of the same name, twice."
    inner = Pays(name="gated_twin")
    return inner.invoke({"order": order}) + inner.invoke({"order": order})

class Threaded(Pays):
    name: str = "gated_threaded"

    def run(self, *args, **options):
        results, run = [], super().run
        thread = threading.Thread(target=lambda: results.append(run(*args, **options)))
        thread.start()
        thread.join()
        return results[0]
"""
    yaml = """
        agents: {desk: {tools: [places:wrapper, places:twin, places:Threaded]}}
        policy: {tools: {"gated*": {approval: always}}}
    """
    await lab.serve(yaml, {"ways.py": WAYS_SOURCE, "places.py": PLACES + source})
    provider.queue(call("gated"), call("gated_twin", order="t"), call("gated_threaded", order="u"), "Done")
    turn = await lab.send()
    async for event in turn.events():
        if event.type == "approval":
            await approve_next(lab, turn)

    assert provider.requests[1].last == "refused refused refused"
    assert "can't wait" in provider.requests[2].last
    assert [entry["order"] for entry in lab.ledger("paid")] == ["t", "u"]
