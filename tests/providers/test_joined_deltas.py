"""Joining a stream's events changes nothing that comes of it, through the real SDK and LangChain."""

import json

import httpx2
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from steadycrew.providers.clients import make_client
from steadycrew.providers.openai_deltas import DeltaJoiner
from steadycrew.providers.streams import ChunkReader

USAGE = {"prompt_tokens": 3, "completion_tokens": 2, "total_tokens": 5}
LOGPROBS = {"content": [{"token": "a", "logprob": -1.0, "bytes": None, "top_logprobs": []}]}
PIECES = ["a ", "é", "😀", "\n\n", '"', "\\", "\u2028", "<think>", "</think>", "{}", "", "\ud83d", "\ude00"]


def chunk(delta, choice=None, **more):
    choices = [{"index": 0, "delta": delta, "finish_reason": None, **(choice or {})}]
    return {
        "id": "c",
        "object": "chat.completion.chunk",
        "created": 1,
        "model": "m",
        "choices": choices,
    } | more


def arguments(text, index=0, name=None, **more):
    return {"tool_calls": [{"index": index, "function": {"name": name, "arguments": text}, **more}]}


def event(data, ending="\n\n"):
    text = data if isinstance(data, str) else "data: " + json.dumps(data, ensure_ascii=False)
    return (text + ending).encode(errors="backslashreplace")


JOINABLE = [
    lambda text: chunk({"content": text}),
    lambda text: chunk({"content": text, "role": "assistant", "refusal": None}, {"logprobs": None}),
    lambda text: chunk({"content": text}, obfuscation=ascii(text), created=len(text), usage=None),
    lambda text: chunk({"content": text}, {"index": 1}),
    lambda text: chunk({"content": None, "reasoning_content": text}),
    lambda text: chunk({"content": "", "reasoning": text}),
    lambda text: chunk(arguments(text)),
    lambda text: chunk(arguments(text, 1)),
]
OTHERS = [
    lambda text: chunk({"content": text}, {"logprobs": LOGPROBS}),
    lambda text: chunk({"content": text}, {"finish_reason": "stop"}),
    lambda text: chunk({"content": text}, usage=USAGE),
    lambda text: chunk({"content": text, "reasoning_content": text}),
    lambda text: chunk({"content": text, "extra_content": {"signature": "s"}}),
    lambda text: chunk({"reasoning": text, "reasoning_details": [{"type": "reasoning.text", "text": text}]}),
    lambda text: chunk({"refusal": text}),
    lambda text: chunk(arguments(text, name="look", id="call_1", type="function")),
    lambda text: chunk(arguments(text, name="look")),
    lambda text: chunk(arguments(text, None)),
    lambda text: chunk({}, choices=chunk({"content": text})["choices"] * 2),
    lambda text: chunk(None),
    lambda text: ": keep-alive",
    lambda text: ": a comment\ndata: " + json.dumps(chunk({"content": text})),
    lambda text: "event: message\ndata:" + json.dumps(chunk({"content": text})),
]
ENDINGS = [
    [chunk({}, {"finish_reason": "stop"}), chunk({}, choices=[], usage=USAGE), "data: [DONE]"],
    [],
    [chunk({"content": "a"}, error={"message": "Overloaded"})],
    ["data: {broken"],
    ["data: [DONE]", chunk({"content": "late"}), chunk({"content": "later"})],
    ["data: 1\ndata: " + json.dumps(chunk({"content": "a"})), chunk({"content": "b"})],
]


@st.composite
def batches(draw):
    """Runs of events of one kind, cut anywhere."""
    blank_line = draw(st.sampled_from(["\n\n", "\n\n", "\r\n\r\n", "\r\r", "\n\r\n", "\n\n\n"]))
    kinds = st.sampled_from(JOINABLE) | st.sampled_from(OTHERS)
    runs = draw(
        st.lists(st.tuples(kinds, st.lists(st.sampled_from(PIECES), min_size=2, max_size=4)), max_size=4)
    )
    said = [make(piece) for make, pieces in runs for piece in pieces]
    ending = draw(st.just(ENDINGS[0]) | st.sampled_from(ENDINGS))
    body = b"".join(event(one, blank_line) for one in [chunk({"role": "assistant"}), *said, *ending])
    cuts = sorted(draw(st.lists(st.integers(0, len(body)), max_size=4)))
    end = draw(st.just(len(body)) | st.integers(max(cuts, default=0), len(body)))
    return [body[start:stop] for start, stop in zip([0, *cuts], [*cuts, end], strict=True)]


class Model:
    """A real client, whose server sends the bytes that it is told to."""

    def __init__(self, provider):
        http = httpx2.AsyncClient(transport=httpx2.MockTransport(self._respond))
        params = {"http_async_client": http}
        self._client = make_client(provider, "m", base_url="http://127.0.0.1/v1", key=None, params=params)

    def _respond(self, request):
        async def body():
            for batch in self._batches:
                yield batch

        return httpx2.Response(200, content=body(), headers={"content-type": "text/event-stream"})

    async def outcome(self, batches, options):
        self._batches, answer, text = batches, [], []
        reader = ChunkReader(answer.append, text.append)
        try:
            message = await reader.read(self._client.astream("Hello", **options))
            end = message.model_dump(exclude={"id"}), reader.tool_calls(message), reader.finish(message)
        except Exception as error:
            end = type(error), str(error)
        return "".join(answer), "".join(text), end


@pytest.fixture(scope="module")
def models():
    return {provider: Model(provider) for provider in ("openai", "deepseek")}


@settings(max_examples=60, deadline=None)
@given(
    batches=batches(),
    provider=st.sampled_from(["openai", "deepseek"]),
    options=st.sampled_from([{}, {}, {"response_format": {"type": "json_object"}}]),
)
async def test_a_joined_stream_gives_what_the_plain_one_gives(models, batches, provider, options):
    joined = list(map(DeltaJoiner().join, batches))
    assert await models[provider].outcome(joined, options) == await models[provider].outcome(batches, options)


@pytest.mark.parametrize("blank_line", ["\n\n", "\r\n\r\n"])
def test_pieces_of_one_text_become_one_event(blank_line):
    for make in JOINABLE:
        joiner = DeltaJoiner()
        joined = joiner.join(b"".join(event(make(piece), blank_line) for piece in ("a", "é", "😀")))
        assert json.loads(joined.removeprefix(b"data:"))["choices"] == make("aé😀")["choices"]
        assert joiner.is_in_text


def test_events_that_say_more_go_on_byte_for_byte():
    for make in OTHERS:
        joiner, batch = DeltaJoiner(), event(make("a")) + event(make("b"))
        assert joiner.join(batch) == batch
        assert not joiner.is_in_text


def test_the_second_line_of_an_event_is_not_taken_for_an_event():
    joiner, rest = DeltaJoiner(), event(chunk({"content": "a"})) + event(chunk({"content": "b"}))
    assert joiner.join(b": a comm") == b": a comm"
    assert joiner.join(rest).count(b"data:") == 2
