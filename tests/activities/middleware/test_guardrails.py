"""Guardrails in a running crew. The rules themselves are in test_guardrail_rules.py."""

import pytest

from steadycrew.errors import GuardrailError
from tests.support.docs import example
from tests.support.graphs import SHOP, STOCK_AGENT
from tests.support.provider import call, say

EMAIL = "someone@example.com"
STREAMER = """
from steadycrew import BaseAgent

class Streamer(BaseAgent):
    async def process(self, state, config=None):
        raise NotImplementedError

    async def astream_process(self, state, config=None):
        for word in ("Write to ", "someone@example.com"):
            yield {"chunk_type": "token", "delta": word}, None
"""
FILES = {"desk.py": SHOP + STREAMER + STOCK_AGENT}
AGENTS = {
    "llm": "tools: ['desk:look']",
    "graph": "type: graph, graph: 'desk:graph'",
    "custom": "type: custom, handler: 'desk:Streamer'",
}


def guarded(kind, side, action, *, whole_crew):
    rules = f"guardrails: {{{side}: [{{type: pii, action: {action}}}]}}"
    if whole_crew:
        return f"agents: {{desk: {{{AGENTS[kind]}}}}}\n{rules}"
    return f"agents: {{desk: {{{AGENTS[kind]}, {rules}}}}}"


async def all_that_is_shown(lab, turn):
    state = await turn.state()
    return f"{await lab.events(turn)} {state} {await lab.client.session(lab.name, state.session_id)}"


@pytest.mark.parametrize("whole_crew", [True, False], ids=["crew", "agent"])
@pytest.mark.parametrize("kind", AGENTS)
async def test_no_text_is_shown_before_the_output_guardrail_has_seen_it(lab, provider, kind, whole_crew):
    await lab.serve(guarded(kind, "output", "redact", whole_crew=whole_crew), FILES)
    provider.queue(call("look", order=1).but(text=f"Looking for {EMAIL}"), say(f"Write to {EMAIL}"))
    turn = await lab.send()
    assert (await turn.result()).output == "Write to [REDACTED:email]"
    assert EMAIL not in await all_that_is_shown(lab, turn)
    assert EMAIL.encode() not in await lab.history_bytes(turn)
    assert "".join(event.text for event in await lab.events(turn, "text")) == "Write to [REDACTED:email]"


@pytest.mark.parametrize("kind", ["llm", "graph"])
async def test_a_blocked_output_fails_the_turn_and_is_shown_nowhere(lab, provider, kind):
    await lab.serve(guarded(kind, "output", "block", whole_crew=True), FILES)
    provider.queue(say(f"Write to {EMAIL}"))
    turn = await lab.send()
    with pytest.raises(GuardrailError, match="found email"):
        await turn.result()
    assert EMAIL not in await all_that_is_shown(lab, turn)


@pytest.mark.parametrize("kind", ["llm", "graph"])
@pytest.mark.parametrize("action", ["redact", "block"])
async def test_what_an_input_guardrail_finds_reaches_no_model_now_or_later(lab, provider, kind, action):
    await lab.serve(guarded(kind, "input", action, whole_crew=True), FILES)
    provider.respond = lambda request: "Fine"
    turn = await lab.send(f"I am {EMAIL}", session_id="s")
    await lab.run("Hello", session_id="s")
    assert (await turn.state()).status == ("failed" if action == "block" else "completed")
    assert len(provider.requests) == (1 if action == "block" else 2)
    assert not any(EMAIL in request.text for request in provider.requests)
    assert EMAIL not in await all_that_is_shown(lab, turn)
    assert EMAIL.encode() not in await lab.history_bytes(turn)


async def test_the_manuals_guardrails(lab, provider):
    await lab.serve(example("guardrails.md", "crew"), {"checks.py": example("guardrails.md", "check")})
    provider.queue(say("We guarantee it"))
    turn = await lab.send("My card is 4111 1111 1111 1111")
    assert (await turn.result()).output == "We guarantee it"
    assert provider.requests[0].last == "My card is [REDACTED:credit_card]"
    assert "it makes a promise" in (await lab.events(turn, "warning"))[-1].text
