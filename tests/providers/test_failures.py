"""What is read from each SDK's exceptions, and from each provider's refusals."""

import pytest

from steadycrew.providers.errors import classify
from steadycrew.providers.finish_reasons import refusal_reason, was_refused, was_truncated
from steadycrew.providers.refusals import refusal_in
from tests.support.provider import WIRES, Provider, fail, say


@pytest.fixture
def failure_of(ask, provider):
    async def failure_of(wire, reply, **options):
        provider.queue(reply)
        sent = len(provider.requests)
        try:
            await ask(provider.model(wire), **options)
        except Exception as error:
            assert len(provider.requests) == sent + 1, "the client tried again by itself"
            return classify(wire, error)
        pytest.fail(f"{reply} was no failure")

    return failure_of


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("wire", WIRES)
async def test_a_failure_has_its_status_and_the_servers_reason(failure_of, wire, stream):
    for status in (400, 401, 402, 403, 404, 408, 413, 422, 429, 500, 503):
        failure = await failure_of(wire, fail(status, message="the server's own words"), stream=stream)
        assert (failure.status, failure.transient) == (status, status in (408, 429, 500, 503))
        assert failure.cause.count("own words") == 1 and not failure.overflow, failure.cause


@pytest.mark.parametrize("wire", [one for one in WIRES if one != "ollama"])
async def test_a_rate_limit_says_how_long_to_wait(failure_of, wire):
    failure = await failure_of(wire, fail(429, message="Over the token limit for a minute", retry_after=3000))
    assert failure.transient and not failure.overflow
    assert failure.retry_after == pytest.approx(3000, abs=180)
    assert (await failure_of(wire, fail(429))).retry_after is None


async def test_openrouter_may_say_it_in_a_header(failure_of):
    assert (await failure_of("openrouter", fail(503, retry_after=30))).retry_after == 30


@pytest.mark.parametrize("wire", WIRES)
async def test_a_prompt_that_is_too_long_is_a_refusal_in_any_words(failure_of, wire):
    # Ollama cuts the prompt for most models, and refuses it for some.
    ollamas = fail(400, message="the input length exceeds the context length")
    failure = await failure_of(wire, ollamas if wire == "ollama" else WIRES[wire].overflow(9000, 8000))
    assert (refusal_in(failure).kind, failure.transient, failure.status) == ("too_long", False, 400)
    assert refusal_in(await failure_of(wire, fail(413, message="Zu lang"))).kind == "unexplained"


async def test_a_prompt_that_openrouter_flags_is_a_refusal(failure_of):
    refusal = refusal_in(await failure_of("openrouter", fail(403, message="Flagged for violence")))
    assert refusal.kind == "unexplained" and "Flagged for violence" in refusal.cause


@pytest.mark.parametrize(
    ("wire", "error", "status", "transient"),
    [
        ("openai", fail(400), 400, False),
        ("openai", fail(500), None, True),
        ("responses", fail(400), 400, False),
        ("responses", fail(500), None, True),
        ("anthropic", fail(400), 400, False),
        ("anthropic", fail(529), 529, True),
        ("gemini", fail(400), 400, False),
        ("gemini", fail(503), 503, True),
        ("bedrock", fail(400), 400, False),
        ("bedrock", fail(429), 429, True),
        ("bedrock", fail(424, "ModelStreamErrorException"), 502, True),
        ("ollama", fail(500), None, True),
        ("openrouter", fail(400), 400, False),
        ("openrouter", fail(502), 502, True),
    ],
)
async def test_an_error_inside_a_stream_is_told_by_its_name(failure_of, wire, error, status, transient):
    failure = await failure_of(wire, say("one two three", cut_after=2, error=error))
    assert (failure.status, failure.transient) == (status, transient)
    assert error.failure.message in failure.cause


@pytest.mark.parametrize(
    ("wire", "reply", "status", "transient"),
    [
        ("gemini", fail(400, "API_KEY_INVALID"), 401, False),
        ("bedrock", fail(400, "ThrottlingException"), 429, True),
        ("bedrock", fail(400, "ServiceQuotaExceededException"), 429, True),
        ("openai", fail(402, retry_after=5), 402, True),
    ],
)
async def test_a_status_that_misleads_is_corrected(failure_of, wire, reply, status, transient):
    failure = await failure_of(wire, reply)
    assert (failure.status, failure.transient) == (status, transient)


@pytest.mark.parametrize("wire", WIRES)
async def test_a_server_that_is_down_is_worth_another_try(ask, wire):
    with Provider() as stopped:
        model = stopped.model(wire)
    with pytest.raises(Exception, match="(?i)connect") as raised:
        await ask(model)
    assert classify(wire, raised.value).transient


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize(
    ("wire", "reply", "reason"),
    [
        ("openai", say("Not that", refusal=True), "Not that"),
        ("openai", say("", finish="content_filter"), "content_filter"),
        ("responses", say("Not that", refusal=True), "Not that"),
        ("responses", say("", finish="content_filter"), "content_filter"),
        ("azure", say("", finish="content_filter"), "content_filter"),
        ("anthropic", say("", refusal=True), "refusal"),
        ("gemini", say(blocked=True), "PROHIBITED_CONTENT"),
        ("gemini", say("To be or", finish="RECITATION"), "RECITATION"),
        ("bedrock", say("That is blocked", blocked=True), "guardrail_intervened"),
        ("gemini-as-openai", say("", finish="content_filter"), "content_filter"),
        ("deepseek", say("", finish="content_filter"), "content_filter"),
        ("openrouter", say("", finish="content_filter"), "content_filter"),
    ],
)
async def test_a_refusal_that_comes_with_a_200_keeps_its_reason(ask, provider, wire, reply, reason, stream):
    provider.queue(reply)
    message = (await ask(provider.model(wire), stream=stream)).message
    assert (was_refused(message), was_truncated(message), refusal_reason(message)) == (True, False, reason)
