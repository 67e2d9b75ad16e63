"""A real model behind a real server. It must make a refund, and end every other turn cleanly.

STEADYCREW_TEST_BASE_URL is the server's OpenAI-compatible address. docs/reliability.md has the commands.
"""

import os
import shutil
import sqlite3
from contextlib import closing

import pytest

from steadycrew.errors import ModelOutputError, StepLimitError, VerificationError
from tests.support.lab import ROOT

BASE_URL = os.environ.get("STEADYCREW_TEST_BASE_URL")
NAME = os.environ.get("STEADYCREW_TEST_MODEL", "HuggingFaceTB/SmolLM2-360M-Instruct")

pytestmark = [
    pytest.mark.long,
    pytest.mark.timeout(900),
    pytest.mark.skipif(not BASE_URL, reason="STEADYCREW_TEST_BASE_URL names no model server"),
]

SETTINGS = f"""
model:
  name: openai:{NAME}
  base_url: {BASE_URL}
  params: {{max_tokens: 48, temperature: 0}}
timeout: {{llm_call_seconds: 300}}
"""
FILES = {
    "tools.py": '''
    from langchain.agents import create_agent
    from ledger import note

    def refund(order: int):
        """Refund an order."""
        note("refund")
        return "refunded"

    def graph(model, tools):
        return create_agent(model, tools)
    '''
}
CREWS = {
    "tools": "agents: {a: {tools: [tools:refund]}}",
    "supervisor": "agents: {boss: {type: supervisor}, a: {description: Refunds, tools: [tools:refund]}}",
    "react": "agents: {a: {reply_format: tags, max_passes: 3, tools: [tools:refund]}}",
    "structured react": "agents: {a: {reply_format: structured, max_passes: 3, tools: [tools:refund]}}",
    "typed output": "agents: {a: {output_type: {type: object, required: [order]}, tools: [tools:refund]}}",
    "graph": "agents: {a: {type: graph, graph: tools:graph, tools: [tools:refund]}}",
}


async def outcome(lab, turn):
    """Reject whatever asks, and return the turn. Only the model's own faults may fail it."""
    async for event in turn.events():
        if event.type == "approval":
            await lab.client.reject(event.approval.id, by="test")
    try:
        result = await turn.result()
        assert result.output.strip()
    except (ModelOutputError, StepLimitError, VerificationError) as error:
        result = error.turn
    print(f"{result.status}, {result.usage.model_calls} model calls: {result.error or result.output!r}")
    assert result.usage.input_tokens and result.usage.output_tokens
    return result


def calls_in(turn):
    return [(call.name, call.args) for message in turn.messages for call in message.tool_calls]


async def test_a_chat_streams_its_answers_and_keeps_them(lab):
    await lab.serve(SETTINGS + "agents: {a: {system_prompt: Answer in one short sentence.}}")
    outputs = []
    for question in ("What is the capital of France?", "What is the capital of Italy?"):
        turn = await lab.send(question, session_id="s")
        result = await outcome(lab, turn)
        assert result.status == "completed"
        assert "".join(event.text for event in await lab.events(turn, "text")) == result.output
        outputs += [question, result.output]
    assert [message.text for message in (await lab.client.session(lab.name, "s")).messages] == outputs


@pytest.mark.parametrize("kind", CREWS)
async def test_a_turn_ends_in_an_answer_or_a_typed_error(lab, kind):
    rules = "limits: {max_steps: 8}\npolicy: {tools: {refund: {approval: always}}}"
    await lab.serve(f"{SETTINGS}{CREWS[kind]}\n{rules}", FILES)
    await outcome(lab, await lab.send("Refund order 7. Reply in five words."))
    assert not lab.ledger("refund")


async def test_the_billing_agent_looks_an_order_up_and_refunds_it_once_a_person_approves(lab, monkeypatch):
    shutil.copytree(ROOT / "configs" / "support", lab.folder)
    support = (lab.folder / "crew.yaml").read_text().replace("model: openai:gpt-5-mini\n", "")
    monkeypatch.setenv("SUPPORT_DB", str(lab.folder / "shop.db"))
    await lab.serve(f"{SETTINGS}entry: billing\n{support}")

    def refunds():
        with closing(sqlite3.connect(lab.folder / "shop.db")) as shop:
            return shop.execute("SELECT order_id, cents, approved_by FROM refunds").fetchall()

    looked = await lab.run("How much of order 1042 can be refunded?", session_id="s")
    assert calls_in(looked) == [("lookup_order", {"order": 1042})]
    assert "129" in looked.output  # Only the tool's result has this figure.

    turn = await lab.send("Now use refund to pay back 129 dollars of order 1042.", session_id="s")
    approval = await anext(event.approval async for event in turn.events() if event.type == "approval")
    assert (approval.agent, approval.tool) == ("billing", "refund")
    assert approval.args == {"order": 1042, "amount": 129} and refunds() == []

    await lab.client.approve(approval.id, by="ops")
    result = await turn.result()
    assert refunds() == [(1042, 12900, "ops")]
    assert calls_in(result) == [("refund", approval.args)]
    *_, told, answer = result.messages
    assert (told.text, told.is_error) == ("Refunded $129.00 of order 1042.", False)
    assert result.status == "completed" and answer.final and "refund" in answer.text.lower()
    assert not result.usage.estimated
    audit = (await lab.client.audit(lab.name, tool="refund")).items
    assert [event.by for event in audit if event.decision == "allow"] == ["ops"]


async def test_a_verified_task_ends_in_a_report_or_a_typed_error(lab):
    source = ROOT / "configs" / "weekly-review"
    shutil.copytree(source, lab.folder)
    shutil.copytree(source.with_name("crm"), lab.folder.with_name("crm"))
    task = (source / "crew.yaml").read_text().replace("model: openai:gpt-5-mini\n", "")
    await lab.serve(SETTINGS + task.replace("max_retries: 3", "max_retries: 1"))
    await outcome(lab, await lab.send(""))
