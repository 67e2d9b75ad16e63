import asyncio
import threading
import time

import pytest
from langchain_anthropic import ChatAnthropic
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, ToolMessage
from langchain_openai import ChatOpenAI

from tests.support.provider import Provider, call, calls, fail, say

REFUND = {"name": "refund", "description": "Refunds", "parameters": {"type": "object", "properties": {}}}


@pytest.fixture
def mock():
    with Provider() as provider:
        yield provider


def client(mock, wire, **settings):
    settings |= {"model": "m", "api_key": "k", "max_retries": 0, "max_tokens": 100}
    if wire == "openai":
        return ChatOpenAI(base_url=mock.url, stream_usage=True, **settings)
    return ChatAnthropic(base_url=mock.anthropic_url, **settings)


@pytest.fixture(params=["openai", "anthropic"])
def wire(request):
    return request.param


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def model(request, mock, wire):
    return client(mock, wire, streaming=request.param)


def finish_reason(message):
    return message.response_metadata.get("finish_reason") or message.response_metadata.get("stop_reason")


async def test_a_tool_round_trip_reads_the_same_on_both_wires(mock, model):
    mock.queue(calls(("refund", {"order": 7}), ("refund", {"order": 8}), id=["a", "b"], text="On it"))
    mock.respond = lambda request: say(f"Got {request.last}", input_tokens=30, output_tokens=4)
    model = model.bind_tools([REFUND])
    history = [SystemMessage("Be brief"), HumanMessage("Refund both")]

    asked = await model.ainvoke(history)
    assert [(made["id"], made["args"]["order"]) for made in asked.tool_calls] == [("a", 7), ("b", 8)]
    results = [ToolMessage(f"result {call_id}", tool_call_id=call_id) for call_id in "ab"]
    answer = await model.ainvoke([*history, asked, *results])

    assert (asked.text, answer.text) == ("On it", "Got result b")
    assert (answer.usage_metadata["input_tokens"], answer.usage_metadata["output_tokens"]) == (30, 4)
    seen = mock.requests[1]
    assert [message["role"] for message in seen.messages] == ["system", "user", "assistant", "tool", "tool"]
    assert (seen.model, seen.system, seen.tools) == ("m", "Be brief", ["refund"])
    assert '{"order": 8}' in seen.text
    assert not mock.violations


async def test_errors_reach_the_client_as_the_providers_own(mock, model):
    mock.queue(fail(429, message="Slow down", retry_after=3))
    with pytest.raises(Exception, match="Slow down") as raised:
        await model.ainvoke("Hi")
    assert (raised.value.status_code, raised.value.response.headers["retry-after"]) == (429, "3")

    mock.context_limit = 10
    with pytest.raises(Exception, match="maximum context length is 10 |25 tokens > 10 maximum"):
        await model.ainvoke("long " * 20)
    assert not mock.violations


async def test_replies_can_end_badly(mock, model):
    mock.queue(calls(("refund", '{"amount":12'), finish="length"), say("Hm", finish=None))
    mock.queue(say("", usage="missing"), say("No", refusal=True))
    cut, unfinished, empty, refused = [await model.bind_tools([REFUND]).ainvoke("Hi") for _ in range(4)]
    assert finish_reason(cut) in ("length", "max_tokens")
    assert finish_reason(unfinished) is None
    assert not empty.text
    assert not (empty.usage_metadata or {}).get("total_tokens")
    assert refused.response_metadata["normalized_finish_reason"] == "refusal"


async def test_a_reply_can_be_late_held_or_stalled(mock, model):
    release = threading.Event()
    mock.queue(say("Late", delay=0.1), say("Held up", hold=release, hold_after=1), say(stall=True))
    await model.ainvoke("Hi")
    assert time.monotonic() - mock.requests[0].at >= 0.1

    held = asyncio.create_task(model.ainvoke("Hi"))
    assert not (await asyncio.wait([held], timeout=0.15))[0]
    release.set()
    assert (await held).text == "Held up"
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(model.ainvoke("Hi"), 0.25)


async def test_a_stream_can_be_cut_dropped_or_carry_an_error(mock, wire):
    async def read(reply):
        mock.queue(reply)
        text = ""
        try:
            async for chunk in client(mock, wire).astream("Hi"):
                assert not finish_reason(chunk)
                text += chunk.text
        except Exception as error:
            return text, error
        return text, None

    cut = say("one two three", cut_after=2)
    assert (await read(cut))[0] == "one two "
    text, error = await read(cut.but(drop=True))
    assert text == "one two " and error and not isinstance(error, AssertionError)
    text, error = await read(cut.but(error=fail(529)))
    assert text == "one two " and "Overloaded" in str(error)


async def test_cumulative_usage_is_on_every_chunk(mock, wire):
    mock.queue(say("one two three", usage="cumulative", output_tokens=9))
    chunks = [chunk async for chunk in client(mock, wire).astream("Hi")]
    counts = [chunk.usage_metadata["output_tokens"] for chunk in chunks if chunk.usage_metadata]
    assert counts[-1] == 9 and sum(counts) > 9


@pytest.mark.parametrize("streaming", [False, True])
async def test_signed_reasoning_comes_back_unchanged(mock, streaming):
    model = client(mock, "anthropic", streaming=streaming).bind_tools([REFUND])
    mock.queue(call("refund", order=7).but(id="a", reasoning="Let me think", signature="sig"), "Done")
    asked = await model.ainvoke("Hi")
    await model.ainvoke(["Hi", asked, ToolMessage("ok", tool_call_id="a")])
    signed = {"type": "thinking", "thinking": "Let me think", "signature": "sig"}
    assert mock.requests[1].messages[1]["thinking"] == [signed]


def asks(name="refund"):
    return AIMessage("", tool_calls=[{"name": name, "args": {}, "id": "a"}])


RESULT = ToolMessage("ok", tool_call_id="a")


@pytest.mark.parametrize(
    ("wire", "messages", "fault"),
    [
        ("openai", ["Hi", asks(), "Well?"], "call a has no result"),
        ("openai", ["Hi", RESULT], "result a has no call"),
        ("openai", ["Hi", asks(), RESULT, asks(), RESULT], "id a is used 2 times"),
        ("openai", ["Hi", SystemMessage("Late"), "Well?"], "a system message comes after"),
        ("openai", [HumanMessage("Hi", name="ann")], "name field"),
        ("openai", ["Hi", AIMessage("Hello")], "ends in an assistant turn"),
        ("openai", [AIMessage("Hello"), "Hi"], "does not start with a user turn"),
        ("openai", ["Hi", AIMessage(""), "Well?"], "empty content"),
        ("openai", ["Hi", asks("re fund"), RESULT], "tool name 're fund'"),
        ("anthropic", ["Hi", RESULT], "result a has no call"),
        ("anthropic", ["Hi", asks(), RESULT], "no tools are defined"),
    ],
)
async def test_a_malformed_conversation_is_refused_and_uses_no_reply(mock, wire, messages, fault):
    mock.queue("Unused")
    with pytest.raises(Exception, match="400"):
        await client(mock, wire).ainvoke(messages)
    assert [fault in violation for violation in mock.violations] == [True]
    assert mock.pending == 1
