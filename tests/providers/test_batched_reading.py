"""Reading a stream in batches, from a real socket."""

import asyncio
import socket
import threading

import httpx2
import pytest

from steadycrew import compat
from steadycrew.providers import batched_reading
from steadycrew.providers.batched_reading import batch_interval, read_in_batches
from steadycrew.providers.clients import make_client
from steadycrew.providers.streams import ChunkReader
from tests.providers.tls import tls_front
from tests.support.provider import call, fail, say

WORDS = 30
TEXT = " ".join(f"wörd{number}" for number in range(WORDS))
SLOWLY = say(TEXT, chunk_delay=0.001)


@pytest.fixture(autouse=True)
def short_pauses_from_the_first_text_on(monkeypatch):
    monkeypatch.setattr(batched_reading, "batch_interval", lambda age, lateness: 0.02)


def client(url, *, plain=False, **params):
    made = make_client("openai", "m", base_url=url, key=None, params=params)
    if plain:
        compat.async_http_client(made).event_hooks["response"].remove(read_in_batches)
    return made


async def outcome(model):
    """The pieces of text, and the reply or the error."""
    pieces = []
    reader = ChunkReader(lambda text: None, pieces.append)
    try:
        return pieces, (await reader.read(model.astream("Hello"))).model_dump(exclude={"id"})
    except Exception as error:
        return pieces, (type(error), str(error), type(error.__cause__))


@pytest.mark.parametrize(
    "reply",
    [
        SLOWLY,
        call("look", query=TEXT).but(id="call_1", text=TEXT, reasoning=TEXT, chunk_delay=0.001),
        SLOWLY.but(cut_after=20),
        SLOWLY.but(cut_after=20, drop=True),
        SLOWLY.but(cut_after=20, error=fail(500)),
    ],
    ids=["text", "reasoning and a call", "cut", "dropped", "error"],
)
async def test_batches_give_what_the_plain_path_gives_in_fewer_pieces(provider, reply):
    provider.queue(reply, reply)
    pieces, end = await outcome(client(provider.url))
    plain_pieces, plain_end = await outcome(client(provider.url, plain=True))
    assert ("".join(pieces), end) == ("".join(plain_pieces), plain_end)
    assert len(pieces) < len(plain_pieces)


async def test_a_connection_serves_the_next_request(provider):
    model, connections = client(provider.url), []

    async def note(response):
        connections.append(response.extensions["network_stream"])

    compat.async_http_client(model).event_hooks["response"].append(note)
    provider.queue(SLOWLY, SLOWLY)
    assert ["".join((await outcome(model))[0]) for _ in range(2)] == [TEXT, TEXT]
    assert connections[0] is connections[1]


@pytest.mark.parametrize("sent", [1, 10])
async def test_text_is_not_held_while_the_model_is_silent_and_a_cancel_hangs_up(provider, sent):
    provider.queue(SLOWLY.but(hold=threading.Event(), hold_after=sent))
    model, sockets, words, has_all = client(provider.url), [], [], asyncio.Event()

    async def note(response):
        sockets.append(response.extensions["network_stream"].get_extra_info("socket"))

    async def read():
        async for piece in model.astream("Hello"):
            words.extend(piece.text.split())
            if len(words) == sent:
                has_all.set()

    compat.async_http_client(model).event_hooks["response"].append(note)
    reading = asyncio.create_task(read())
    await has_all.wait()
    reading.cancel()
    with pytest.raises(asyncio.CancelledError):
        await reading
    await asyncio.sleep(0)
    assert words == TEXT.split()[:sent]
    assert sockets[0].fileno() == -1


async def test_a_proxy_from_the_environment_is_used(provider, monkeypatch):
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("http_proxy", provider.root_url)
    provider.queue(SLOWLY)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        pieces, _ = await outcome(client(f"http://127.0.0.1:{deaf.getsockname()[1]}/v1"))
    assert "".join(pieces) == TEXT and len(pieces) < WORDS


async def test_a_stream_over_tls_is_read_in_batches(provider, tmp_path):
    provider.queue(SLOWLY)
    async with (
        tls_front(httpx2.URL(provider.url).port, tmp_path) as (port, trust),
        httpx2.AsyncClient(
            verify=trust, trust_env=False, event_hooks={"response": [read_in_batches]}
        ) as http,
    ):
        pieces, _ = await outcome(client(f"https://127.0.0.1:{port}/v1", http_async_client=http))
    assert "".join(pieces) == TEXT and len(pieces) < WORDS


async def test_a_users_own_http_client_is_left_as_it_is(provider):
    provider.queue(SLOWLY)
    async with httpx2.AsyncClient() as http:
        pieces, _ = await outcome(client(provider.url, http_async_client=http))
    assert len(pieces) == WORDS and not http.event_hooks["response"]


async def test_a_read_timeout_that_a_pause_could_use_up_keeps_the_plain_path(provider):
    provider.queue(SLOWLY)
    pieces, _ = await outcome(client(provider.url, timeout=1.5))
    assert len(pieces) == WORDS


def test_a_young_reply_has_no_pause_and_a_busy_worker_makes_longer_ones():
    assert [batch_interval(age, 0) for age in (0, 0.19, 0.2, 0.5, 1, 60)] == [None, None, 0.05, 0.1, 0.2, 0.2]
    assert [batch_interval(60, lateness) for lateness in (0.002, 0.01, 0.03, 5)] == [0.2, 0.4, 0.8, 0.8]
    assert batch_interval(0.3, 5) == 0.2
