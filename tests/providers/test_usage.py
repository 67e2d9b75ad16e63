"""Token counts, what they cost, and what they show about a prompt that a server has cut."""

import pytest
from genai_prices import Usage, calc_price
from langchain_core.messages import AIMessage, HumanMessage
from structlog.testing import capture_logs

from steadycrew.core.settings.sections import ModelSettings
from steadycrew.core.wire.money import nanos
from steadycrew.providers.prices import cost_of_counts
from steadycrew.providers.usage import TokenCounts, prompt_was_cut, reported_counts
from tests.support.provider import say

READ, WRITTEN = {"cache_read": 6000}, {"cache_read": 6000, "cache_write": 3000}


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize(
    ("wire", "name", "price_list", "counted"),
    [
        ("openai", None, "openai", READ),
        ("openai", "gpt-5.4", "openai", READ | {"service_tier": "priority"}),
        ("openai", "gpt-5.4", "openai", READ | {"service_tier": "flex"}),
        ("responses", "gpt-5.4", "openai", READ | {"service_tier": "priority"}),
        ("azure", None, "azure", READ),
        ("anthropic", None, "anthropic", WRITTEN),
        ("gemini", None, "google", READ),
        ("gemini-as-openai", None, "google", READ),
        ("bedrock", None, "aws", WRITTEN),
        ("deepseek", None, "deepseek", READ),
        ("openrouter", None, "openrouter", WRITTEN),
    ],
)
async def test_a_reply_costs_what_the_price_list_gives(
    ask, provider, wire, name, price_list, counted, stream
):
    provider.queue(say("one two three four", input_tokens=10_000, output_tokens=400, **counted))
    answer = await ask(provider.model(wire, name), stream=stream)
    assert (answer.counts.input, answer.counts.output) == (10_000, 400)
    usage = Usage(
        input_tokens=10_000,
        output_tokens=400,
        cache_read_tokens=6000,
        cache_write_tokens=counted.get("cache_write"),
    )
    tier = {"service_tier": counted["service_tier"]} if "service_tier" in counted else None
    model = answer.settings.name.partition(":")[2]
    listed = calc_price(usage, model, provider_id=price_list, price_context=tier).total_price
    assert cost_of_counts(answer.settings, answer.counts) == nanos(listed)
    assert not tier or listed != calc_price(usage, model, provider_id=price_list).total_price


@pytest.mark.parametrize("stream", [True, False])
async def test_ollamas_counts_cost_what_the_crew_file_says(ask, provider, stream):
    provider.queue(say("one two three four", input_tokens=10_000, output_tokens=400))
    price = {"input_per_million_usd": 1, "output_per_million_usd": 5}
    answer = await ask(provider.model("ollama", price=price), stream=stream)
    assert answer.counts == TokenCounts(10_000, 400)
    assert cost_of_counts(answer.settings, answer.counts) == 10_000_000 + 2_000_000


def test_a_cache_that_is_kept_for_an_hour_costs_more():
    details = {"cache_creation": 0, "ephemeral_5m_input_tokens": 1000, "ephemeral_1h_input_tokens": 2000}
    usage = {"input_tokens": 3000, "output_tokens": 0, "total_tokens": 3000, "input_token_details": details}
    counts = reported_counts([AIMessage("", usage_metadata=usage)])
    # $3.75 and $6 for a million.
    assert cost_of_counts(ModelSettings(name="anthropic:claude-sonnet-4-5"), counts) == 3_750_000 + 12_000_000


@pytest.mark.parametrize("model", ["gpt-audio", "gpt-realtime"])
@pytest.mark.parametrize(("cached", "cached_audio"), [(0, 0), (50, 0), (500, 400)])
def test_audio_costs_what_the_price_list_gives(model, cached, cached_audio):
    totals = {"input_tokens": 1000, "output_tokens": 100}
    usage = totals | {
        "total_tokens": 1100,
        "input_token_details": {"audio": 900, "cache_read": cached},
        "output_token_details": {"audio": 80},
    }
    counts = reported_counts([AIMessage("", usage_metadata=usage)])
    audio = {"input_audio_tokens": 900, "output_audio_tokens": 80, "cache_audio_read_tokens": cached_audio}
    listed = calc_price(Usage(**totals, **audio, cache_read_tokens=cached), model, provider_id="openai")
    assert cost_of_counts(ModelSettings(name=f"openai:{model}"), counts) == nanos(listed.total_price)


async def test_a_turn_is_charged_for_its_cache_writes(lab, provider):
    await lab.serve(f"model: {provider.model('anthropic')}\nagents: {{a: {{}}}}")
    provider.queue(say("Hi", input_tokens=10_000, output_tokens=1000, **WRITTEN))
    # A thousand plain tokens at $3 for a million, then $0.30, $3.75 and $15.
    assert float((await lab.run()).usage.cost_usd) == pytest.approx(0.003 + 0.0018 + 0.01125 + 0.015)


async def test_a_prompt_that_the_server_cuts_is_a_warning(lab, provider, no_cloud_credentials):
    await lab.serve(f"model: {provider.model('ollama')}\nagents: {{a: {{}}}}")
    provider.context_limit = 4096
    provider.queue(say("Fine"))
    with capture_logs() as logged:
        whole, cut = [await lab.send("some plain words " * times) for times in (900, 5000)]
        assert (await whole.result()).usage.output_tokens and (await cut.result()).usage.input_tokens == 2048
    (warning,) = await lab.events(cut, "warning")
    assert (
        "ollama:qwen3 counted 2,048 input tokens of about 21," in warning.text and "num_ctx" in warning.text
    )
    assert [line["event"] for line in logged if "counted" in line["event"]] == [warning.text]
    assert await lab.events(whole, "warning") == []


WORDS = HumanMessage("some plain words " * 5000)
PICTURE = {"type": "image", "base64": "QUJD" * 100_000, "mime_type": "image/png"}


@pytest.mark.parametrize(
    ("messages", "counts", "was_cut"),
    [
        ([WORDS], TokenCounts(2048), True),
        ([WORDS], TokenCounts(8194), True),
        ([WORDS], TokenCounts(2048, cache_read=2000), True),
        ([HumanMessage("这是一个很长的问题，请认真回答。" * 1500)], TokenCounts(2048), True),
        ([WORDS], TokenCounts(15_000), False),
        ([WORDS], TokenCounts(10), False),
        ([WORDS], TokenCounts(1000, cache_read=14_000), False),
        ([HumanMessage("这是一个很长的问题，请认真回答。" * 1000)], TokenCounts(7000), False),
        ([HumanMessage("Пожалуйста, проверьте состояние заказа. " * 1000)], TokenCounts(7000), False),
        ([HumanMessage("कृपया मेरे आदेश की स्थिति बताइए " * 1000)], TokenCounts(7000), False),
        ([HumanMessage(("name" + " " * 60 + "-" * 80 + "\n") * 500)], TokenCounts(1500), False),
        (
            [HumanMessage([{"type": "text", "text": "What are these?"}, *[PICTURE] * 10])],
            TokenCounts(900),
            False,
        ),
        (
            [AIMessage(f"<think>{WORDS.text}</think>Yes"), HumanMessage("Why? " * 200)],
            TokenCounts(410),
            False,
        ),
    ],
    ids=lambda value: "" if isinstance(value, list) else None,
)
def test_only_a_count_that_no_tokenizer_could_give_shows_a_cut(messages, counts, was_cut):
    assert prompt_was_cut(messages, counts) is was_cut
