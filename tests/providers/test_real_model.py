"""A real model behind a real server. The model may be weak: each turn must still end, and end cleanly.

STEADYCREW_TEST_BASE_URL is the server's OpenAI-compatible address. docs/reliability.md has the commands.
"""

import os
import shutil

import pytest

from steadycrew.errors import ModelOutputError, StepLimitError, VerificationError
from tests.support.lab import ROOT

BASE_URL = os.environ.get("STEADYCREW_TEST_BASE_URL")
NAME = os.environ.get("STEADYCREW_TEST_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")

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


async def test_a_verified_task_ends_in_a_report_or_a_typed_error(lab):
    source = ROOT / "configs" / "weekly-review"
    shutil.copytree(source, lab.folder)
    shutil.copytree(source.with_name("crm"), lab.folder.with_name("crm"))
    task = (source / "crew.yaml").read_text().replace("model: openai:gpt-5-mini\n", "")
    await lab.serve(SETTINGS + task.replace("max_retries: 3", "max_retries: 1"))
    await outcome(lab, await lab.send(""))
