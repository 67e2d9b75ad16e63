"""Whole turns through each provider's real LangChain package."""

import pytest

from steadycrew.errors import ModelError, ModelOutputError, ModelUnavailableError
from tests.support.desk import TOOLS, results
from tests.support.provider import WIRES, call, calls, fail, say

pytestmark = pytest.mark.usefixtures("no_cloud_credentials")

THINKING = {"anthropic": {"thinking": {"type": "enabled", "budget_tokens": 1024}}}
HALF, WHOLE = "The dose is 1", "The dose is 10 mg"
# For a reply that has only text. Besides these, a stream may stop short, or give a word that nobody knows.
BAD_ENDINGS = {
    "openai": ["abort", "error", "tool_calls"],
    "anthropic": ["pause_turn", "tool_use"],
    "gemini": ["MALFORMED_FUNCTION_CALL", "OTHER"],
    "bedrock": ["malformed_model_output"],
    "ollama": ["unload"],
    "deepseek": ["insufficient_system_resource"],
    "openrouter": ["error"],
}


@pytest.fixture(params=WIRES)
def wire(request):
    return request.param


def crew(provider, wire):
    fallback = provider.model(wire, WIRES[wire].example.partition(":")[2] + "-2", THINKING.get(wire))
    model = provider.model(wire, params=THINKING.get(wire))[:-1] + f', "fallbacks": [{fallback}]}}'
    return f"model: {model}\nagents: {{a: {{system_prompt: Be brief., tools: [tools:refund, tools:lookup]}}}}"


async def shown(lab, turn):
    text = ""
    for event in await lab.events(turn, "text", "reset"):
        text = "" if event.type == "reset" else text + event.text
    return text


async def test_tools_are_called_and_reasoning_goes_back_to_its_model_alone(lab, provider, wire):
    await lab.serve(crew(provider, wire), TOOLS)
    both = calls(
        ("lookup", {"order": 7}), ("lookup", {"order": 8}), reasoning="Look at both", signature="b25l"
    )
    refund = call("refund", order=7, amount=12.5).but(
        text="Now the refund.", reasoning="It is due", signature="dHdv"
    )
    provider.queue(both, refund, say("It is refunded", reasoning="All done", signature="dGhyZWU="))
    turn = await lab.send(session_id="s")
    assert (await turn.result()).output == "It is refunded"
    assert await shown(lab, turn) == "Now the refund.It is refunded"
    assert sorted(entry["order"] for entry in lab.ledger("lookup")) == [7, 8]
    assert [entry["amount"] for entry in lab.ledger("refund")] == [12.5]
    last = provider.requests[-1]
    assert len(provider.requests) == 3 and last.system.startswith("Be brief.") and len(results(last)) == 3
    # The mock has checked that these are what it sent.
    assert sum(bool(one.get("proof")) for one in last.messages if one.get("tool_calls")) == (
        0 if wire in ("openai", "azure") else 2
    )

    provider.queue(fail(404), say("You're welcome"))
    assert (await lab.run("Thanks", session_id="s")).output == "You're welcome"
    same, other = (str(request.body) for request in provider.requests[3:])
    assert "Look at both" in same or "b25l" in same
    assert not [secret for secret in ("Look at both", "b25l", "All done", "dGhyZWU=") if secret in other]


async def test_only_a_good_ending_completes_a_turn(lab, provider, wire):
    await lab.serve(f"model: {provider.model(wire)}\nagents: {{a: {{tools: [tools:refund]}}}}", TOOLS)
    tried_again = [
        *(say(HALF, finish=ending) for ending in [*BAD_ENDINGS.get(wire, ()), "unheard_of", "length", None]),
        say(HALF, cut_after=2),
        say(HALF, cut_after=2, drop=True),
        say(HALF, cut_after=2, error=fail(503)),
        call("refund", order=7, amount=1).but(finish="abort"),
        fail(429),
    ]
    for first, second in zip(tried_again[::2], [*tried_again[1::2], fail(500)], strict=False):
        provider.queue(first, second, say(WHOLE))
        turn = await lab.send()
        assert ((await turn.result()).output, await shown(lab, turn)) == (WHOLE, WHOLE), (first, second)
    assert lab.ledger() == [] and not provider.pending

    provider.queue(*[say(HALF, finish="abort")] * 3)
    with pytest.raises(ModelUnavailableError, match="failed 3 times"):
        await lab.run()
    provider.queue(say(HALF, finish="content_filter"))
    with pytest.raises(ModelOutputError, match="refused to answer"):
        await lab.run()
    provider.queue(fail(400, message="top_k is out of range"))
    with pytest.raises(ModelError, match="top_k is out of range") as raised:
        await lab.run()
    assert raised.value.details["status"] == 400
