"""A recorded case passes on the crew that made its turn, and an edit of it takes effect."""

import json

import pytest
from ruamel.yaml import YAML

from steadycrew.errors import AccessError, CrewError, GuardrailError, ModelError, TurnConflictError
from tests.evals.evaluating import evaluate, failures, recorded
from tests.support.payments import CODE as BANK
from tests.support.payments import WAITING_STEPS
from tests.support.provider import call, fail, say
from tests.turns.forks.shop import CREWS, GATE, MENDED, WRONG, approved, deploy, files, forked, received

PICTURE = {"type": "image", "mime_type": "image/png", "base64": "iVBORw0KGgo="}
CODE = """
import uuid
from typing import Annotated
from langchain.agents import create_agent
from langchain_core.messages import ToolMessage
from langchain_core.tools import InjectedToolCallId, tool
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, interrupt
from pydantic import BaseModel
from ledger import note

class Counted(MessagesState):
    count: int

class Declined(Exception):
    pass

class Receipt(BaseModel):
    number: int

@tool
def audit() -> str:
    "Audit."
    note("audit")
    return "audited"

@tool
def charge(amount: int) -> dict:
    "Charge."
    audit.invoke({})
    if amount < 0:
        raise Declined("negative")
    return {"charged": amount * 100}

@tool
def receipt() -> Receipt:
    "Print a receipt."
    return Receipt(number=int(interrupt("Which number?")))

def counter():
    def add(state):
        count = state.get("count", 0) + 1
        answer = interrupt({"go on with": state["messages"][-1].text})
        try:
            charge.invoke({"amount": -1})
        except Declined as error:
            said = f"{answer} {error} {charge.invoke({'amount': count})['charged'] + 1}"
        return {"count": count, "messages": [("ai", said)]}
    return StateGraph(Counted).add_node(add).add_edge(START, "add")

def printer():
    def show(state):
        return {"messages": [("ai", f"Number {receipt.invoke({}).number}")]}
    return StateGraph(MessagesState).add_node(show).add_edge(START, "show")

@tool
def switch(call_id: Annotated[str, InjectedToolCallId]) -> Command:
    "Switch."
    return Command(update={"messages": [ToolMessage("Switched", tool_call_id=call_id)]})

@tool
def read() -> dict:
    "Read."
    return {"text": "long " * 30_000, "end": "first"}

@tool
def ticket() -> str:
    "Draw a ticket."
    return uuid.uuid4().hex

def split(state):
    return ["a", "b", "c"]

def draw(state):
    return ticket.invoke({})

def looping(model):
    return create_agent(model, [switch, read])
"""


def load(text):
    return YAML(typ="safe").load(text)


@pytest.mark.parametrize("kind", ["llm", "graph", "pipeline"])
async def test_a_wrong_answer_becomes_a_case_that_fails_on_the_old_prompt_and_passes_on_the_new(lab, kind):
    await deploy(lab, kind)
    turn = await approved(lab)
    assert turn.output == f"Refunded 80 of order 7. {WRONG}"
    assert WRONG in (await lab.client.request(turn.turn_id, "last")).messages[0].text

    await deploy(lab, kind, MENDED)
    fork = await forked(lab, turn)
    assert fork.output == f"Refunded 80 of order 7. {MENDED}"
    case = await recorded(lab, fork)
    assert await failures(lab, case) == [""]

    lab.write(CREWS[kind] + GATE, files(WRONG))
    (failure,) = await failures(lab, case)
    assert f"expected: {fork.output}\n    got:      {turn.output}" in failure
    assert "gets from refund(order=7, amount=80): Refunded 80 of order 7." in failure
    assert [(one["what"], one["amount"]) for one in lab.ledger()] == [("refund", 80)]


@pytest.mark.parametrize("kind", ["supervisor", "graph"])
async def test_the_model_is_sent_what_it_was_sent_in_the_turn(lab, kind):
    await deploy(lab, kind)
    owner = {"session_id": "s", "user_id": "007", "tenant_id": "no"}
    await lab.run([{"type": "text", "text": "Refund 1 for 10"}, PICTURE], **owner)
    await lab.run("Find 1", **owner)
    message = [("user", "Hello"), ("assistant", "Yes?"), ("user", "Refund 7 for 80")]
    edit = {"args": {"order": 7, "amount": 60}}
    turn = await approved(lab, message, edit, context={"plan": "gold"}, **owner)
    sent = lab.provider.requests[-1]

    text = await recorded(lab, turn)
    ((run,),) = [one.runs for one in await evaluate(lab, text)]
    assert run.differences == [] and len(lab.ledger()) == 3
    assert (run.turn.user_id, run.turn.tenant_id, run.turn.slots) == ("007", "no", {"refunded": [1, 7]})
    assert [one[:3] for one in received(lab.provider.requests[-1])] == [one[:3] for one in received(sent)]
    assert PICTURE["base64"] in str(lab.provider.requests[-1].messages)
    (case,) = load(text)
    assert (case["context"], case["history"][1]["steps"][0]["calls"][0]["result"]) == (
        {"plan": "gold"},
        {"order": 1},
    )
    with pytest.raises(AccessError):
        await lab.client.record(turn.turn_id, user_id="ben", tenant_id="no")


async def test_rejections_cancels_failures_unknown_tools_and_withheld_calls_are_expected_again(lab):
    await deploy(lab, "llm")
    handle = await lab.send("Refund 7 for 80")
    approval = await lab.approval(handle)
    with pytest.raises(TurnConflictError, match="hasn't ended"):
        await lab.client.record(handle.turn_id)
    await lab.client.reject(approval.id, by="dana", reason="Too much")
    rejected = await handle.result()
    fork = await forked(lab, await lab.run("Find 1"), message="Refund 2 for 90")

    cancelled = await lab.send("Refund 3 for 70")
    await lab.approval(cancelled)
    await cancelled.cancel()
    await lab.events(cancelled)

    shop = lab.provider.respond
    odd = {"Break": fail(400), "Invent": call("invented")}
    lab.provider.respond = lambda request: odd.get(request.last) or shop(request)
    with pytest.raises(ModelError) as failed:
        await lab.run("Break")
    text = await recorded(lab, rejected, fork, failed.value.turn, await lab.run("Invent"), cancelled)
    assert await failures(lab, text) == [""] * 5
    expected = [case["expect"] for case in load(text)]
    assert "Too much" in expected[0]["text"] and "tools" not in load(text)[1]
    assert expected[1]["withheld"] == [{"tool": "refund", "args": {"order": 2, "amount": 90}}]
    assert expected[2] == {"error": "ModelError"}


async def test_a_graph_gets_its_state_its_answers_and_its_exceptions(lab):
    await lab.serve("agents: {a: {type: graph, graph: parts:counter}}", {"parts.py": CODE})
    for number in range(2):
        handle = await lab.send(f"m{number}", session_id="s")
        await lab.client.approve((await lab.approval(handle)).id, value="yes")
        turn = await handle.result()
    text, audits = await recorded(lab, turn), len(lab.ledger())
    assert [one["tool"] for one in load(text)[0]["tools"]] == ["charge", "charge"]

    edited = text.replace("{charged: 200}", "{charged: 7}").replace("error: negative", "error: frozen")
    passed, changed = await evaluate(lab, text + edited.replace("name: ", "name: edited "))
    assert (passed.passed, turn.output, len(lab.ledger())) == (True, "yes negative 201", audits)
    assert changed.runs[0].turn.output == "yes frozen 8"
    with pytest.raises(CrewError, match=r"cases.yaml:\d+: \[0\].graph_states.a: `history` has been edited"):
        await evaluate(lab, text.replace("user: m0", "user: other"))


async def test_a_result_with_no_plain_form_is_kept_and_never_hides_an_edit(lab):
    crew = """
    agents: {a: {type: graph, graph: parts:looping}, b: {type: graph, graph: parts:printer}}
    graph: {steps: [{id: b}, {id: a}]}
    """
    await lab.serve(crew, {"parts.py": CODE})
    calls = {"Number 5": call("switch"), "Switched": call("read")}
    lab.provider.respond = lambda request: calls.get(request.last) or say(request.last[-10:])
    handle = await lab.send()
    await lab.client.approve((await lab.approval(handle)).id, value="5")
    text = await recorded(lab, await handle.result())
    assert ["exact" in one for one in load(text)[0]["tools"]] == [True, True, False]

    edited = text.replace("end: first", "end: second").replace("name: ", "name: edited ")
    passed, changed = await evaluate(lab, text + edited)
    assert (passed.passed, changed.runs[0].turn.output) == (True, ' "second"}')
    with pytest.raises(CrewError, match=r"tools\[0\].exact: the result has been edited"):
        await evaluate(lab, text.replace("{number: 5}", "{number: 6}"))


async def test_each_item_of_a_map_gets_its_own_result_of_a_call_that_all_make(lab):
    crew = """
    agents: {split: {type: custom, handler: parts:split}, draw: {type: custom, handler: parts:draw}}
    graph: {steps: [{id: split}, {id: draw}], edges: [{from: split, to: draw, map: true}]}
    """
    await lab.serve(crew, {"parts.py": CODE})
    (case,) = load(await recorded(lab, await lab.run()))
    case["tools"].reverse()
    assert await failures(lab, json.dumps([case])) == [""] and len(set(case["expect"]["data"])) == 3


async def test_waits_and_questions_end_as_they_did(lab):
    await lab.serve(WAITING_STEPS, BANK)
    await lab.client.deliver(lab.name, "payment:7", {"paid": True})
    handle = await lab.send(input={"invoice": "007"})
    await lab.client.answer((await lab.approval(handle)).id, "Old")
    text = await recorded(lab, await handle.result())
    await lab.redis.flushall()

    assert await failures(lab, text) == [""] and len(lab.ledger("pay")) == 1
    (case,) = load(text)
    assert (case["input"], case["expect"]["data"]) == ({"invoice": "007"}, {"bank": {"paid": True}})
    assert case["waits"] == [{"key": "payment:7", "value": {"paid": True}}] and "exact" not in text


async def test_a_case_has_the_summary_the_memories_and_the_message_as_the_guardrails_left_it(lab):
    extra = """
    agents: {a: {tools: [store_memory]}}
    session: {memory: summary, max_turns: 1}
    guardrails: {input: [{type: pii, action: redact}, {type: length, max_chars: 100}]}
    """
    await lab.serve(extra)
    memory = call("store_memory", key="pet", value="cat")
    lab.provider.respond = lambda request: (
        memory if request.last == "m0" else say(f"{len(request.text)} long")
    )
    for message in ("m0", "m1", "m2", "I am ana@example.com"):
        turn = await lab.run(message, session_id="s", user_id="ana")
    sent, text = lab.provider.requests[-1], await recorded(lab, turn)
    with pytest.raises(GuardrailError) as refused:
        await lab.run("long " * 100)
    with pytest.raises(TurnConflictError, match="never passed the input guardrails"):
        await recorded(lab, refused.value.turn)

    assert await failures(lab, text) == [""]
    assert received(lab.provider.requests[-1]) == received(sent) and "pet: cat" in sent.text
    assert "ana@example.com" not in text and load(text)[0]["summary"]["through"]


async def test_a_graphs_state_is_left_out_if_the_history_gives_the_same(lab):
    await deploy(lab, "graph")
    turns = [await lab.run(message, session_id="s") for message in ("Hello", "Find 1", "Thanks")]
    assert ["graph_states" in case for case in load(await recorded(lab, *turns))] == [False, False, True]
