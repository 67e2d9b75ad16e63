"""Turns that send a marker through every feature that stores something."""

import json

import pytest

from steadycrew.errors import AgentError, DecisionError
from tests.support.lab import eventually
from tests.support.payments import waits_of
from tests.support.provider import call, calls, fail, say

MARKER = "DE89370400440532013000"
FILE = f"{MARKER}.txt"
OWNER = {"session_id": "s", "user_id": "u", "tenant_id": "acme"}
TURNS = ("paying", "counting", "failing", "forked")
CREW = f"""
agents:
  clerk:
    type: supervisor
    system_prompt: The account is {MARKER}.
    tools: [bank:note_down, bank:pay, bank:wire, bank:crash, ask_user, store_memory, read_attachment]
  counter: {{type: graph, graph: bank:counter}}
  broken: {{type: custom, handler: bank:broken}}
policy:
  tools:
    wire: {{approval: [{{count: 2}}]}}
session: {{memory: summary, max_turns: 1}}
limits: {{max_tool_result_chars: 500}}
schedules:
  from-file: {{cron: "@yearly", message: {MARKER}}}
"""
CODE = {
    "bank.py": f"""
    from langchain_core.messages import AIMessage
    from langgraph.config import get_store
    from langgraph.graph import START, MessagesState, StateGraph
    from langgraph.types import interrupt
    from steadycrew import Wait, tool_context

    def note_down(text: str) -> str:
        "Keep a note."
        context = tool_context()
        for tier in ("turn", "session", "long_term"):
            context.slots.set(tier, text + context.context.get("account", ""), tier=tier)
        return text * 100

    def pay(to: str) -> Wait:
        "Pay."
        return Wait("paid", timeout_seconds=600, note=to)

    def wire(to: str) -> str:
        "Wire."
        return to

    def crash(why: str) -> str:
        "Fail."
        raise ValueError(why)

    def broken(state):
        raise ValueError("{MARKER}")

    def count(state):
        get_store().put(("notes",), "last", {{"said": state["messages"][-1].text}})
        return {{"messages": [AIMessage(interrupt("{MARKER}?"))]}}

    counter = StateGraph(MessagesState).add_node(count).add_edge(START, "count").compile()
    """
}


def _replies(provider, *replies):
    queued = list(replies)
    provider.respond = lambda request: (
        say(f"Summary of {MARKER}") if "running summary" in request.system else queued.pop(0)
    )


async def _calls_and_waits(lab):
    client = lab.client
    _replies(
        lab.provider,
        fail(500, message=MARKER),
        calls(("note_down", {"text": MARKER}), ("crash", {"why": MARKER})),
        calls(("note_down", {"text": f"{MARKER}!"}), ("store_memory", {"key": "iban", "value": MARKER})),
        call("read_attachment", name=FILE),
        call("ask_user", question=f"{MARKER}?"),
        call("wire", to=MARKER),
        call("wire", to=f"{MARKER}!"),
        call("pay", to=MARKER),
        say(f"Paid {MARKER}"),
    )
    sent = {"context": {"account": MARKER}, "attachments": [(FILE, f"Pay to {MARKER}".encode())]}
    turn = await lab.send(f"Pay {MARKER}", turn_id="paying", **sent, **OWNER)
    await client.answer((await lab.approval(turn)).id, MARKER)
    wire = await lab.approval(turn)
    with pytest.raises(DecisionError):
        await client.approve(wire.id, by="one", args={"to": [MARKER]})
    await client.approve(wire.id, by="one", args={"to": f"{MARKER}."}, reason=MARKER)
    await client.approve(wire.id, by="two", reason=MARKER)
    await client.reject((await lab.approval(turn)).id, by="one", reason=f"Not to {MARKER}")
    await waits_of(turn)
    await client.deliver(lab.name, "paid", {"to": MARKER}, tenant_id="acme")
    assert (await turn.result()).output == f"Paid {MARKER}"


async def _graph_and_failure(lab):
    _replies(lab.provider, call("transfer_to_counter", task=MARKER), say(MARKER))
    turn = await lab.send(MARKER, turn_id="counting", **OWNER)
    await lab.client.answer((await lab.approval(turn)).id, MARKER)
    await turn.result()
    _replies(lab.provider, call("transfer_to_broken", task=MARKER))
    with pytest.raises(AgentError, match=MARKER):
        await lab.run(MARKER, turn_id="failing", **OWNER)


async def _fork_and_schedule(lab):
    _replies(lab.provider, say(f"Forked {MARKER}"), say(f"Scheduled {MARKER}"))
    fork = await lab.client.fork("paying", at="last", fork_id="forked")
    assert (await fork.result()).output == f"Forked {MARKER}"
    await lab.client.schedule(lab.name, "yearly", MARKER, cron="@yearly", context={"account": MARKER})
    await lab.client.trigger_schedule(lab.name, "yearly")

    async def has_run():
        turns = (await lab.client.turns(lab.name, status="completed")).items
        return any(turn.output == f"Scheduled {MARKER}" for turn in turns)

    await eventually(has_run)


async def use_every_feature(lab, crew=CREW):
    await lab.serve(crew, CODE)
    for part in (_calls_and_waits, _graph_and_failure, _fork_and_schedule):
        await part(lab)


async def read_everything(client, crew):
    """All that those turns left, as a user reads it."""
    turns = [client.turn(name) for name in TURNS]
    read = {
        "turns": [await turn.state() for turn in turns],
        "events": [event for turn in turns async for event in turn.events()],
        "request": [await client.request("paying", "last")],
        "session": [await client.session(crew, **OWNER)],
        "audit": (await client.audit(crew)).items,
    }
    file = await client.attachment(crew, "s", FILE)
    assert file.data == f"Pay to {MARKER}".encode()
    return {name: [json.loads(one.model_dump_json()) for one in found] for name, found in read.items()}
