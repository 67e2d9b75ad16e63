"""All readers of events share a few connections, are woken by notices, and poll where there are none."""

import asyncio
import time
from contextlib import asynccontextmanager

import pytest
from redis.exceptions import ResponseError

from steadycrew import Event
from steadycrew.errors import UsageError
from steadycrew.store import keys
from steadycrew.store.connection import Connection
from steadycrew.store.streams import notices, readers
from steadycrew.store.turn.events import Emission, EventStream
from tests.support.lab import eventually
from tests.support.proxy import Proxy
from tests.support.redises import most_connections, own_redis, redis_cluster, subscriptions


@pytest.fixture
async def redis(tmp_path):
    async with own_redis(tmp_path / "redis", "--appendfsync", "no") as server:
        yield server


@pytest.fixture
def no_polls(monkeypatch):
    monkeypatch.setattr(readers, "_POLLS_PER_TICK", 0)


@asynccontextmanager
async def connected(url):
    connection = await Connection.open(url, outage_timeout=10)
    try:
        yield connection
    finally:
        await connection.close()


async def publish(connection, turn, *texts):
    await connection.do("HSET", keys.turn(turn) + "head", "status", "running")
    await EventStream(connection, turn).publish([Emission(t, Event(type="text", text=t)) for t in texts])


async def next_texts(connection, turn):
    with EventStream(connection, turn).follow("0") as read:
        return [event.text for event in await read(600)]


async def waiting_reader(connection, turn):
    """A task that has found the stream empty, both before and after its subscription began."""
    reading = asyncio.create_task(next_texts(connection, turn))
    await eventually(lambda: connection.do("PUBSUB", "CHANNELS", keys.turn(turn) + "events"))
    await asyncio.sleep(0.1)
    return reading


async def check_that_notices_wake_readers(nodes):
    turns = [f"turn-{number}" for number in range(300)]
    async with connected(nodes[0].url) as connection:
        reading = [asyncio.create_task(next_texts(connection, turn)) for turn in turns]
        await eventually(lambda: subscriptions(nodes, 300))
        for turn in turns:
            await publish(connection, turn, turn)
        assert await asyncio.wait_for(asyncio.gather(*reading), 30) == [[turn] for turn in turns]
        assert await most_connections(nodes) <= 3  # The subscriber, the pipeline and the writer.
        await eventually(lambda: subscriptions(nodes, 0))


async def test_notices_wake_many_readers_on_few_connections(redis, no_polls):
    await check_that_notices_wake_readers([redis])


async def test_notices_reach_readers_from_every_node_of_a_cluster(tmp_path, no_polls):
    async with redis_cluster(tmp_path, size=2) as nodes:
        await check_that_notices_wake_readers(nodes)


async def test_events_of_a_worker_that_sends_no_notices_are_found(redis):
    async with connected(redis.url) as connection:
        reading = await waiting_reader(connection, "old")
        await redis.do("XADD", keys.turn("old") + "events", "*", "event", '{"type": "text", "text": "Hi"}')
        assert await reading == ["Hi"]


async def test_events_are_written_and_found_where_pub_sub_is_refused(redis):
    await redis.do("ACL", "SETUSER", "app", "on", ">for-tests", "~*", "+@all", "-@pubsub")
    async with connected(redis.url.replace("//:", "//app:")) as connection:
        reading = asyncio.create_task(next_texts(connection, "turn"))
        await eventually(lambda: redis.do("ACL", "LOG"))
        await publish(connection, "turn", "Hi")
        assert await reading == ["Hi"]


@pytest.mark.parametrize("fault", ["cut", "black_hole"])
async def test_a_broken_subscription_is_renewed_and_misses_nothing(redis, no_polls, monkeypatch, fault):
    monkeypatch.setattr(notices, "_SILENCE_SECONDS", 0.2)
    monkeypatch.setattr(notices, "_RECONNECT_SECONDS", 0.05)
    async with (
        Proxy(redis.port) as proxy,
        connected(redis.url.replace(f":{redis.port}/", f":{proxy.port}/")) as connection,
        connected(redis.url) as writer,
    ):
        reading = await waiting_reader(connection, "turn")
        links = set(proxy.links)
        getattr(proxy, fault)()
        await publish(writer, "turn", "Hi")
        if fault == "black_hole":
            await eventually(lambda: proxy.links - links)
            for link in links:
                link.drop()
        proxy.heal()
        assert await reading == ["Hi"]


async def test_a_reader_that_stops_reading_is_fetched_nothing_and_delays_no_other(redis):
    texts = [str(number) for number in range(2 * readers.PAGE + 1)]
    async with connected(redis.url) as connection:
        stream = EventStream(connection, "turn")
        with stream.follow("0") as slow, stream.follow("0") as quick:
            await publish(connection, "turn", *texts)
            assert [event.text for _ in range(3) for event in await quick(600)] == texts
            await redis.do("CONFIG", "RESETSTAT")
            await publish(connection, "turn", "last")
            await asyncio.sleep(0.2)
            assert "cmdstat_xrange" not in await redis.do("INFO", "commandstats")
            assert [event.text for _ in range(3) for event in await slow(600)] == [*texts, "last"]


async def test_idle_readers_poll_and_time_out_at_a_bounded_rate(redis):
    timed_out = []

    async def idle(turn):
        with EventStream(connection, turn).follow("0") as read:
            while not await read(0.01):
                timed_out.append(turn)

    async with connected(redis.url) as connection:
        began = time.monotonic()
        reading = [asyncio.create_task(idle(f"turn-{number}")) for number in range(1000)]
        await eventually(lambda: len(timed_out) >= 10)
        fetches = (await redis.do("INFO", "commandstats"))["cmdstat_xrange"]["calls"]
        seconds = time.monotonic() - began + 0.1
        # Each reader fetches once when it joins, and once when its subscription begins.
        assert fetches <= 2000 + 400 * seconds
        assert len(set(timed_out)) == len(timed_out) <= 10 * seconds
        for reader in reading:
            reader.cancel()
        await asyncio.wait(reading)


async def test_a_stream_that_cant_be_read_fails_only_its_own_reader(redis):
    await redis.do("SET", keys.turn("bad") + "events", "no stream")
    async with connected(redis.url) as connection:
        await publish(connection, "good", "Hi")
        bad, good = await asyncio.gather(
            next_texts(connection, "bad"), next_texts(connection, "good"), return_exceptions=True
        )
        assert isinstance(bad, ResponseError) and good == ["Hi"]


async def test_a_reader_cancelled_at_any_moment_leaves_nothing_behind(redis):
    async with connected(redis.url) as connection:
        before = asyncio.all_tasks()
        for ticks in range(40):
            reading = asyncio.create_task(next_texts(connection, "turn"))
            for _ in range(ticks):
                await asyncio.sleep(0)
            reading.cancel()
            await asyncio.wait([reading])
            assert reading.cancelled()
        await eventually(lambda: asyncio.all_tasks() <= before)
        assert await subscriptions([redis], 0)
        await publish(connection, "turn", "Hi")
        assert await next_texts(connection, "turn") == ["Hi"]


async def test_closing_the_connection_ends_its_readers_with_an_error(redis):
    before = asyncio.all_tasks()
    async with connected(redis.url) as connection:
        reading = await waiting_reader(connection, "turn")
    with pytest.raises(UsageError, match="client was closed"):
        await reading
    assert asyncio.all_tasks() <= before
