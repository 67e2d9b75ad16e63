"""A connection's own limits: on the time for a reply, and on how many sockets it opens."""

import asyncio

import pytest

from steadycrew.errors import ServerError
from steadycrew.store import connection
from tests.support.proxy import Proxy
from tests.support.redises import most_connections, own_redis


@pytest.fixture
async def server(tmp_path):
    async with own_redis(tmp_path / "redis") as server:
        yield server


@pytest.fixture
async def proxy(server):
    async with Proxy(server.port) as proxy:
        yield proxy


@pytest.fixture
async def redis(server, proxy):
    url = server.url.replace(f":{server.port}/", f":{proxy.port}/")
    opened = await connection.Connection.open(url, outage_timeout=0)
    yield opened
    await opened.close()


async def test_a_silent_server_fails_every_request_and_its_late_replies_reach_no_other(redis, proxy):
    await redis.many([("SET", "early", "1"), ("SET", "late", "2")])
    proxy.black_hole()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(connection, "_REPLY_SECONDS", 0.2)
        waiting = [redis.do("GET", "early") for _ in range(200)]
        outcomes = await asyncio.gather(*waiting, return_exceptions=True)
    assert {type(one) for one in outcomes} == {ServerError}
    proxy.heal()
    assert set(await asyncio.gather(*(redis.do("GET", "late") for _ in range(200)))) == {"2"}


async def test_many_requests_take_turns_on_a_limited_number_of_sockets(redis, server):
    counts = await asyncio.gather(*(redis.do("INCR", "count") for _ in range(500)))
    assert sorted(counts) == [*range(1, 501)]
    assert await most_connections([server]) == connection._COMMAND_CONNECTIONS
