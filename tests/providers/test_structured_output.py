"""Replies that are held to a schema, in each provider's own way."""

import json

import pytest
from pydantic import BaseModel

from steadycrew.activities.llm.react import RESPONSE_FORMAT
from steadycrew.crew.code.structured import StructuredOutput
from steadycrew.errors import ModelOutputError
from steadycrew.providers.finish_reasons import was_refused, was_truncated
from tests.support.provider import WIRES, call, say


class Route(BaseModel):
    department: str


AS_JSON = json.dumps({"department": "billing"})


@pytest.mark.parametrize("wire", WIRES)
async def test_a_schema_is_sent_and_its_reply_is_parsed(ask, provider, wire):
    provider.respond = lambda request: call("Route", department="billing") if request.tools else say(AS_JSON)
    output = StructuredOutput(Route, {})
    answer = await ask(provider.model(wire), structured_output=output)
    assert output.parse(answer.message) == Route(department="billing")
    assert "department" in json.dumps(provider.requests[0].body)


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("wire", ["openai", "azure", "responses"])
async def test_a_reply_that_is_stopped_keeps_its_text_its_ending_and_its_counts(ask, provider, wire, stream):
    for finish, has_ending in (("length", was_truncated), ("content_filter", was_refused)):
        provider.queue(say(AS_JSON[:20], finish=finish, input_tokens=900, output_tokens=300, cache_read=600))
        answer = await ask(provider.model(wire), stream=stream, response_format=RESPONSE_FORMAT)
        assert has_ending(answer.message) and answer.message.text == AS_JSON[:20]
        assert (answer.counts.input, answer.counts.output, answer.counts.cache_read) == (900, 300, 600)


async def test_so_does_one_whose_last_chunk_the_sdk_withholds(ask, provider):
    provider.queue(say(AS_JSON[:20], finish="length"))
    message = (await ask(provider.model("openai"), response_format=Route)).message
    assert was_truncated(message) and message.text == AS_JSON[:20]


async def test_an_agents_stopped_replies_are_paid_for_and_are_no_failures_of_the_provider(lab, provider):
    await lab.serve("agents: {a: {reply_format: structured}}\nretry: {max_attempts: 1}")
    done = json.dumps({"thought": "Easy", "action": "complete", "action_params": {"content": "Whole"}})
    provider.queue(say(done[:20], finish="length", output_tokens=300), say(done, output_tokens=20))
    result = await lab.run()
    assert (result.output, result.usage.output_tokens) == ("Whole", 320)
    assert "token limit" in provider.requests[-1].last

    provider.queue(say("", finish="content_filter", input_tokens=900))
    with pytest.raises(ModelOutputError, match="refused to answer") as raised:
        await lab.run()
    assert raised.value.turn.usage.input_tokens == 900
    assert all("response_format" in request.body for request in provider.requests)
