"""Provider faults, through the real OpenAI and Anthropic clients."""

import logging
from itertools import pairwise

import pytest

from steadycrew.errors import MissingKeyError, ModelError, ModelOutputError, ModelUnavailableError
from tests.support.desk import TOOLS
from tests.support.provider import call, fail, say


@pytest.fixture(params=["openai", "anthropic"])
def wire(request):
    return request.param


def model(provider, wire, name="first", more=""):
    url = provider.url if wire == "openai" else provider.anthropic_url
    return f"{{name: '{wire}:{name}', base_url: '{url}', {more}}}"


def crew(provider, wire, more="", rest=""):
    return f"model: {model(provider, wire, more=more)}\nagents: {{a: {{tools: [tools:refund]}}}}\n{rest}"


def reader_sees(events):
    text = ""
    for event in events:
        text = "" if event.type == "reset" else text + (event.text if event.type == "text" else "")
    return text


async def test_a_constant_429_is_tried_as_often_as_set_and_spaced_as_asked(lab, provider, wire):
    await lab.serve(crew(provider, wire), TOOLS)
    provider.respond = lambda request: fail(429, retry_after=1)
    with pytest.raises(ModelUnavailableError, match="failed 3 times") as raised:
        await lab.run()
    assert len(provider.requests) == 3
    assert all(later.at - earlier.at >= 1 for earlier, later in pairwise(provider.requests))
    assert raised.value.retryable and raised.value.turn.error.type == "ModelUnavailableError"


async def test_a_refusal_that_would_repeat_is_one_request_and_names_its_cause(lab, provider, wire):
    await lab.serve(crew(provider, wire), TOOLS)
    refusals = {
        "no key unless api_key_env": fail(401),
        "temperature is too high": fail(400, message="temperature is too high"),
        "Add credit": fail(429, code="insufficient_quota"),
        "402": fail(402),
        "422": fail(422),
    }
    for cause, refusal in refusals.items():
        provider.queue(refusal)
        with pytest.raises(ModelError, match=cause) as raised:
            await lab.run()
        assert type(raised.value) is ModelError and not raised.value.retryable
    assert len(provider.requests) == len(refusals)


async def test_a_fallback_is_tried_and_a_model_that_refused_is_not_asked_again(lab, provider, wire):
    await lab.serve(crew(provider, wire, f"fallbacks: [{model(provider, 'openai', 'second')}]"), TOOLS)
    provider.queue(fail(401), fail(408), say("From the second"))
    assert (await lab.run()).output == "From the second"
    assert [request.model for request in provider.requests] == ["first", "second", "second"]


@pytest.mark.parametrize(
    "fault", [{"cut_after": 4}, {"cut_after": 4, "drop": True}, {"cut_after": 4, "error": fail(529)}]
)
async def test_a_broken_stream_is_retried_and_readers_see_no_text_twice(lab, provider, wire, fault):
    await lab.serve(crew(provider, wire), TOOLS)
    text = "one two three four five six seven"
    provider.queue(say(text, chunk_delay=0.05, **fault), say(text))
    turn = await lab.send(session_id="s")
    assert (await turn.result()).output == text
    events = await lab.events(turn, "text", "reset", "retry")
    assert [event.type for event in events if event.type != "text"] == ["reset", "retry"]
    assert reader_sees(events) == text and (events[0].attempt, events[-1].attempt) == (1, 2)
    assert [message.text for message in (await lab.client.session(lab.name, "s")).messages] == ["Hello", text]


async def test_text_is_published_in_far_fewer_events_than_it_came_in(lab, provider, wire):
    await lab.serve(crew(provider, wire), TOOLS)
    text = " ".join(map(str, range(100)))
    provider.queue(say(text, chunk_delay=0.002))
    turn = await lab.send()
    assert (await turn.result()).output == text
    events = await lab.events(turn, "text")
    assert reader_sees(events) == text and len(events) < 50


async def test_no_call_runs_from_a_reply_with_no_finish_reason(lab, provider, wire):
    await lab.serve(crew(provider, wire), TOOLS)
    provider.queue(call("refund", order=7, amount=120).but(finish=None), say("Done"))
    assert (await lab.run()).output == "Done" and lab.ledger() == []


async def test_a_first_token_that_comes_after_the_heartbeat_timeout_is_waited_for(lab, provider):
    await lab.serve(
        f"agents: {{a: {{model: {model(provider, 'anthropic')}}}, b: {{}}}}\nteams:"
        f" {{t: {{mode: parallel, members: [a, b]}}}}"
    )
    provider.respond = lambda request: say("At last", delay=7)
    assert (await lab.run()).data == ["At last"] * 2 and len(provider.requests) == 2


async def test_a_stream_of_keep_alives_times_out(lab, provider, wire):
    await lab.serve(
        crew(provider, wire, rest="timeout: {llm_call_seconds: 1}\nretry: {max_attempts: 1}"), TOOLS
    )
    provider.queue(say("", stall=True))
    with pytest.raises(ModelUnavailableError, match="no complete reply in 1 s"):
        await lab.run()


async def test_an_empty_refused_or_cut_answer_is_never_a_success(lab, provider, wire):
    await lab.serve(crew(provider, wire), TOOLS)
    for reply in (say(""), say("I can't", refusal=True), say("The total is 12", finish="length")):
        provider.respond = lambda request, reply=reply: reply
        turn = await lab.send(session_id="s")
        with pytest.raises(ModelOutputError):
            await turn.result()
        assert reader_sees(await lab.events(turn)) == ""
    messages = (await lab.client.session(lab.name, "s")).messages
    assert all(message.text and "12" not in message.text for message in messages)


async def test_signed_reasoning_returns_unchanged_to_its_model_and_to_no_other(lab, provider):
    await lab.serve(
        crew(provider, "anthropic", f"fallbacks: [{model(provider, 'anthropic', 'second')}]"), TOOLS
    )
    thinking = {"type": "thinking", "thinking": "Let me think", "signature": "c2lnbmVkLWJ5LWZpcnN0"}
    provider.queue(
        call("refund", order=7, amount=1).but(reasoning=thinking["thinking"], signature=thinking["signature"])
    )
    provider.queue(fail(400), say("Done"))
    assert (await lab.run()).output == "Done"
    _, same, other = provider.requests
    assert same.body["messages"][1]["content"][0] == thinking
    assert [block["type"] for block in same.body["messages"][1]["content"]] == ["thinking", "tool_use"]
    assert "think" not in str(other.body["messages"])


async def test_usage_that_is_missing_is_estimated_and_running_totals_are_not_summed(lab, provider, wire):
    await lab.serve(crew(provider, wire), TOOLS)
    counted = {"input_tokens": 100, "output_tokens": 20}
    provider.queue(
        *[say("one two three four", usage=usage, **counted) for usage in ("final", "cumulative", "missing")]
    )
    for _ in range(2):
        usage = (await lab.run()).usage
        assert (usage.input_tokens, usage.output_tokens, usage.estimated) == (100, 20, False)
    usage = (await lab.run()).usage
    assert usage.estimated and usage.input_tokens and usage.output_tokens


async def test_a_missing_key_fails_the_turn_and_a_providers_key_goes_to_no_other_address(
    lab, provider, monkeypatch
):
    monkeypatch.setenv("OPENAI_API_KEY", "only-for-openai")
    await lab.serve(crew(provider, "openai", "api_key_env: UNSET_KEY"), TOOLS)
    with pytest.raises(MissingKeyError, match="UNSET_KEY is not set"):
        await lab.run()
    await lab.stop()
    await lab.serve(crew(provider, "openai"), TOOLS)
    provider.queue(say("Hi"))
    await lab.run()
    assert "only-for-openai" not in str(provider.requests[0].headers)


async def test_secrets_reach_no_history_store_log_or_audit(lab, provider, wire, monkeypatch, caplog, capsys):
    caplog.set_level(logging.INFO)
    secrets = {
        "CREW_CREDS": "marker-key-0001",
        "GATEWAY_PASS": "marker-header-0002",
        "SHOP_TOKEN": "marker-tool-0003",
    }
    for name, value in secrets.items():
        monkeypatch.setenv(name, value)
    leaky = """
    import os
    def refund(order: int):
        raise ConnectionError(f"postgres://shop:marker-url-0005@db refused {os.environ['SHOP_TOKEN']}")
    """
    headers = "params: {default_headers: {X-Gateway: '${GATEWAY_PASS}', X-Team: marker-literal-0004}}"
    await lab.serve(crew(provider, wire, f"api_key_env: CREW_CREDS, {headers}"), {"tools.py": leaky})
    echo = "bad marker-key-0001, marker-header-0002, marker-literal-0004"
    provider.queue(call("refund", order=7), fail(500, message=echo), fail(401, message=echo))
    turn = await lab.send()
    with pytest.raises(ModelError) as raised:
        await turn.result()
    sent = str(dict(provider.requests[0].headers))
    assert all(secret in sent for secret in ("marker-key", "marker-header", "marker-literal"))
    stored = [
        await lab.history_bytes(turn),
        await lab.redis_contents(f"*{lab.name}*"),
        await lab.redis_contents(f"*{turn.turn_id}*"),
    ]
    for place in (*stored, raised.value, await lab.client.audit(lab.name), caplog.text, capsys.readouterr()):
        assert "marker-" not in str(place)
