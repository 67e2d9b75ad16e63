"""What several coroutines ask of Redis goes as one request, and is answered as if each had gone alone."""

import asyncio
from contextlib import nullcontext

import pytest
from redis.exceptions import ConnectionError, ResponseError

from steadycrew.store.batches import Request, one_request, submit
from steadycrew.store.connection import Connection
from tests.support.redises import own_redis

WRITE = "return redis.call('INCR', KEYS[1])"


@pytest.fixture
async def redis(tmp_path):
    async with own_redis(tmp_path / "redis") as server:
        connection = await Connection.open(server.url, outage_timeout=10)
        yield connection
        await connection.close()


async def requests_so_far(redis):
    return (await redis.report("INFO", "stats"))["total_reads_processed"]


@pytest.mark.parametrize(("block", "requests"), [(nullcontext, 3), (one_request, 1)])
async def test_each_caller_gets_its_own_answers(redis, block, requests):
    await asyncio.gather(*(redis.lua(WRITE, [key]) for key in "abb"))  # This opens three connections too.
    before = await requests_so_far(redis)
    with block():
        answers = await asyncio.gather(
            redis.lua(WRITE, ["c"]), redis.many([("GET", "a"), ("GET", "b")]), redis.do("GET", "d")
        )
    assert answers == [1, ["1", "2"], None]
    assert await requests_so_far(redis) - before - 1 == requests


async def test_a_read_sees_the_write_before_it_though_redis_had_forgotten_the_script(redis):
    await redis.lua(WRITE, ["a"])
    await redis.do("SCRIPT", "FLUSH")
    with one_request():
        assert await asyncio.gather(redis.lua(WRITE, ["a"]), redis.do("GET", "a")) == [2, "2"]
    assert redis.interruptions == 1


async def test_a_later_request_goes_by_itself(redis):
    async def twice():
        return [await redis.do("INCR", "a"), await redis.do("INCR", "a")]

    with one_request():
        assert await asyncio.gather(twice(), redis.do("GET", "a")) == [[1, 2], "1"]


async def test_a_command_that_fails_raises(redis):
    await redis.do("SET", "a", "text")
    with one_request(), pytest.raises(ResponseError, match="WRONGTYPE"):
        await asyncio.gather(redis.do("GET", "a"), redis.do("LLEN", "a"))


async def test_a_refused_command_has_the_write_before_it_sent_again(redis):
    with one_request(), pytest.raises(ResponseError, match="WRONGTYPE"):
        await asyncio.gather(redis.do("INCR", "a"), redis.do("LLEN", "a"))
    assert await redis.do("GET", "a") == "2"


async def test_a_batch_whose_reply_is_lost_is_sent_again_in_order(redis, monkeypatch):
    pipeline = redis._pipeline

    async def without_reply(commands, **options):
        monkeypatch.setattr(redis, "_pipeline", pipeline)
        await pipeline(commands, **options)
        raise ConnectionError("Connection closed by server.")

    monkeypatch.setattr(redis, "_pipeline", without_reply)
    with one_request():
        answers = await asyncio.gather(redis.do("INCR", "a"), redis.do("GET", "a"), redis.do("GET", "b"))
    assert answers == [2, "2", None]
    assert redis.interruptions == 1


@pytest.mark.skipif(not hasattr(asyncio, "eager_task_factory"), reason="needs Python 3.12")
async def test_tasks_that_start_eagerly_share_a_request_too():
    sent, loop = [], asyncio.get_running_loop()

    async def send(requests):
        sent.append(list(requests))
        return [request.commands for request in requests]

    requests, factory = [Request([("GET", key)], False) for key in "abc"], loop.get_task_factory()
    loop.set_task_factory(asyncio.eager_task_factory)
    try:
        with one_request():
            answers = await asyncio.gather(*(submit(request, send) for request in requests))
    finally:
        loop.set_task_factory(factory)
    assert sent == [requests]
    assert answers == [request.commands for request in requests]
