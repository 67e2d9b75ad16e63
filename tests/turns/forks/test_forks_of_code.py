"""Forks of graphs, custom agents and pipelines, whose code runs again, and what they may leave behind."""

import pytest

from steadycrew.errors import AgentError
from steadycrew.testing import InMemorySessionStore
from tests.support.payments import CODE as BANK
from tests.support.payments import WAITING_STEPS
from tests.support.provider import call, say
from tests.turns.forks.shop import deploy, forked

CODE = """
import threading
from typing import Annotated
from langchain.agents import create_agent
from langchain_core.messages import ToolMessage
from langchain_core.tools import InjectedToolCallId, tool
from langgraph.config import get_store
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, interrupt
from ledger import note
from steadycrew import tool_context

class Counted(MessagesState):
    count: int

@tool
def charge(amount: int) -> dict:
    "Charge."
    note("charge")
    if amount < 0:
        raise KeyError("negative")
    return {"charged": amount}

def counter():
    def add(state):
        count = state.get("count", 0) + 1
        answer = interrupt(f"Go on with {state['messages'][-1].text}?")
        try:
            charge.invoke({"amount": -1})
        except KeyError as error:
            assert error.args == ("negative",)
            charged = charge.invoke({"amount": count})["charged"]
        return {"count": count, "messages": [("ai", f"{answer} {charged}")]}
    return StateGraph(Counted).add_node(add).add_edge(START, "add")

@tool
def switch(call_id: Annotated[str, InjectedToolCallId]) -> Command:
    "Switch."
    note("switch")
    return Command(update={"messages": [ToolMessage("Switched", tool_call_id=call_id)]})

def looping(model):
    return create_agent(model, [switch])

async def hoarder(state):
    call, said = tool_context(), state["messages"][-1].text
    found = [await call.session.recall_memory("said"), await get_store().aget(("notes",), "said")]
    seen = [found[0] and found[0].value, found[1] and found[1].value["text"], call.slots.get("said")]
    await call.session.store_memory("said", said)
    await get_store().aput(("notes",), "said", {"text": said})
    call.slots.set("said", said, tier="long_term")
    if said == "second":
        await call.send("sent", session_id="other")
    return {"seen": seen}

def in_a_thread(state):
    said = []
    thread = threading.Thread(target=lambda: said.append(outcome()))
    thread.start()
    thread.join()
    return said[0]

def outcome():
    try:
        return str(charge.invoke({"amount": 1}))
    except Exception as error:
        return type(error).__name__

@tool
def inner() -> str:
    "Inner."
    tool_context().slots.set("inner", 1)
    return "in"

@tool
def outer() -> dict:
    "Outer."
    tool_context().slots.set("before", 1)
    inner.invoke({})
    tool_context().slots.set("after", 1)
    return {"out": 1}

def topical(state):
    tool_context().slots.set("topic", state["messages"][-1].text)
    return {"got": outer.invoke({}), "topic": tool_context().slots["topic"]}

def tally():
    def add(state):
        count = state.get("count", 0) + 1
        return {"count": count, "messages": [("ai", f"count {count}")]}
    return StateGraph(Counted).add_node(add).add_edge(START, "add")

def insistent(state):
    while not interrupt("Sure?"):
        note("again")

def split(state):
    note("split")
    return ["a", "b", "c"]

def tell(message):
    note("told")
"""


async def test_a_graph_begins_with_the_state_that_it_had_and_gets_its_answers_and_exceptions(lab):
    await lab.serve("agents: {a: {type: graph, graph: parts:counter}}", {"parts.py": CODE})
    turns = []
    for number in range(3):
        turn = await lab.send(f"m{number}", session_id="s")
        await lab.client.approve((await lab.approval(turn)).id, value=f"yes{number}")
        turns.append(await turn.result())

    forks = [await forked(lab, turn) for turn in turns]
    assert [one.output for one in forks] == ["yes0 1", "yes1 2", "yes2 3"]
    assert (await forked(lab, forks[1])).output == "yes1 2"
    # Nobody has answered this other question, and the inbox doesn't get it.
    assert (await forked(lab, turns[1], message="other")).output == "False 2"
    assert len(lab.ledger()) == 6 and not (await lab.client.approvals()).items

    # The fork's session goes on from the fork, as an ordinary one.
    turn = await lab.send("more", session_id=forks[0].session_id)
    await lab.client.approve((await lab.approval(turn)).id, value="yes")
    assert ((await turn.result()).output, len(lab.ledger())) == ("yes 2", 8)


async def test_a_recorded_command_answers_the_forks_own_call(lab):
    await lab.serve("agents: {a: {type: graph, graph: parts:looping}}", {"parts.py": CODE})
    lab.provider.respond = lambda request: say("Done") if request.last == "Switched" else call("switch")
    assert (await forked(lab, await lab.run())).output == "Done" and len(lab.ledger()) == 1


async def test_a_fork_writes_nothing_beyond_its_session(lab):
    crew = """
    agents: {a: {type: custom, handler: parts:hoarder}}
    session: {store: 'steadycrew.testing:InMemorySessionStore'}
    """
    served = await lab.serve(crew, {"parts.py": CODE})
    await lab.run("first", user_id="ana")
    turn = await lab.run("second", user_id="ana")
    await lab.client.turn((await lab.events(lab.client.turn(turn.turn_id), "turn_sent"))[0].name).result()
    store, before = served.plugins.store, await lab.redis_contents("*{user:*")
    assert isinstance(store, InMemorySessionStore)
    saved = repr(vars(store))

    for live in (False, True):
        handle = await lab.client.fork(turn.turn_id, live=live)
        # Slots are as the turn found them. Memories and the store are as they are now.
        assert (await handle.result()).data == {"seen": ["sent", "sent", "first"]}
        assert [one.text for one in await lab.events(handle, "warning", "turn_sent")] == [
            "send() started no turn, since this is a fork."
        ]
    await lab.run("more", user_id="ana", session_id=(await handle.state()).session_id)
    after = await lab.redis_contents("*{user:*")
    assert {key for key in after if after[key] != before[key]} == {key for key in after if "sessions" in key}
    assert repr(vars(store)) == saved


async def test_waits_and_questions_end_as_they_did(lab):
    await lab.serve(WAITING_STEPS, BANK)
    await lab.client.deliver(lab.name, "payment:7", {"paid": True})
    handle = await lab.send()
    await lab.client.answer((await lab.approval(handle)).id, "Old")
    turn = await handle.result()
    await lab.redis.delete(*await lab.redis.keys("*deliver*"))

    fork = await forked(lab, turn)
    assert [one.text for one in fork.messages] == [one.text for one in turn.messages]
    assert (fork.data, fork.slots, len(lab.ledger("pay"))) == ({"bank": {"paid": True}}, {"paying": 7}, 1)
    assert (await forked(lab, turn, at=len(turn.steps))).data == turn.data
    assert len(lab.ledger("waiter")) == 2


async def test_a_map_is_forked_at_one_item_and_nothing_is_delivered_again(lab):
    crew = """
    agents:
      split: {type: custom, handler: parts:split}
      each: {connections: [{type: callable, callable: parts:tell}]}
      last: {}
    graph:
      steps: [{id: split}, {id: each}, {id: last}]
      edges: [{from: split, to: each, map: true}, {from: each, to: last, join: true}]
    """
    await lab.serve(crew, {"parts.py": CODE})
    lab.provider.respond = lambda request: f"old({request.last})"
    turn = await lab.run()
    told = len(lab.ledger("told"))
    lab.provider.respond = lambda request: f"new({request.last})"

    fork = await forked(lab, turn, at=3)
    assert fork.output == 'new(["old(a)", "new(b)", "new(c)"])'
    assert (len(lab.ledger("split")), len(lab.ledger("told"))) == (1, told) and told


async def test_the_summary_is_the_one_that_the_turn_saw(lab):
    await deploy(lab, "llm", extra="session: {memory: summary, max_turns: 1}")
    lab.provider.respond = lambda request: f"reply {len(lab.provider.requests)}"
    turns = [await lab.run(f"m{number}", session_id="s") for number in range(5)]
    fork = await forked(lab, turns[2])
    requests = [await lab.client.request(one.turn_id, "last") for one in (turns[2], fork)]
    assert "reply 3" in requests[0].messages[0].text and requests[0].messages == requests[1].messages


async def test_a_tool_that_is_called_where_nothing_is_recorded_does_not_run_in_a_fork(lab):
    await lab.serve("agents: {a: {type: custom, handler: parts:in_a_thread}}", {"parts.py": CODE})
    turn = await lab.run()
    assert (turn.output, (await forked(lab, turn)).output) == ("{'charged': 1}", "AgentError")
    assert len(lab.ledger()) == 1


async def test_a_replayed_call_writes_the_slots_that_it_wrote_and_no_others(lab):
    await lab.serve("agents: {a: {tools: [parts:outer]}}", {"parts.py": CODE})
    lab.provider.queue(*[call("outer"), "Done"] * 2)
    by_model = await lab.run("old")
    assert (await forked(lab, by_model)).slots == by_model.slots == {"before": 1, "inner": 1, "after": 1}

    await lab.stop()
    await lab.serve("agents: {a: {type: custom, handler: parts:topical}}")
    for turn in (by_model, await lab.run("old")):
        fork = await forked(lab, turn, message="new")
        assert (fork.data, fork.slots) == (
            {"got": {"out": 1}, "topic": "new"},
            by_model.slots | {"topic": "new"},
        )


async def test_a_fork_of_a_fork_has_the_first_state_of_a_graph_that_was_copied(lab):
    await lab.serve(
        "agents: {boss: {type: supervisor}, g: {type: graph, graph: parts:tally}}", {"parts.py": CODE}
    )
    lab.provider.respond = lambda asked: (
        asked.last if "count" in asked.last else call("transfer_to_g", task="Go")
    )
    turns = [await lab.run(session_id="s") for _ in range(2)]
    middle = await forked(lab, turns[1], at="last")
    assert (await forked(lab, middle)).output == middle.output == "count 2"


async def test_a_node_that_asks_until_it_is_answered_does_not_spin(lab):
    await lab.serve("agents: {a: {type: custom, handler: parts:insistent}}", {"parts.py": CODE})
    await lab.approval(turn := await lab.send())
    with pytest.raises(AgentError, match="has asked over 20 times"):
        await forked(lab, turn)
