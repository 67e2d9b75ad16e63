"""The limits on the time that Redis may take, and on how many sockets are opened to it."""

import asyncio

import pytest
from redis.asyncio.connection import Connection as Socket

from steadycrew.errors import ServerError
from steadycrew.store import clients
from steadycrew.store.connection import Connection
from tests.support.proxy import Proxy
from tests.support.redises import most_connections, own_redis


@pytest.fixture
async def server(tmp_path):
    async with own_redis(tmp_path / "redis") as server:
        yield server


@pytest.mark.parametrize("is_plain", [False, True], ids=["in place", "as redis-py sends"])
@pytest.mark.parametrize("stage", ["sending", "reading"])
async def test_a_silent_server_fails_a_request_and_its_late_reply_reaches_no_other(
    server, monkeypatch, is_plain, stage
):
    if is_plain:
        monkeypatch.setattr(clients, "_sending_in_place", lambda kind: kind)
    async with Proxy(server.port) as proxy:
        url = server.url.replace(f":{server.port}/", f":{proxy.port}/")
        redis = await Connection.open(f"{url}?socket_timeout=1", outage_timeout=0)
        await redis.many([("SET", "early", "1"), ("SET", "late", "2")])
        proxy.black_hole()
        with monkeypatch.context() as patch, pytest.raises(ServerError, match="TimeoutError"):
            if stage == "sending":  # As when the system's buffers are full.
                patch.setattr(Socket, "_send_packed_command", lambda *_: asyncio.Event().wait())
            await redis.do("GET", "early")
        proxy.heal()
        assert await redis.do("GET", "late") == "2"
        await redis.close()


async def test_requests_in_line_for_a_silent_server_give_up_without_each_trying_it(server, monkeypatch):
    monkeypatch.setattr(clients, "REPLY_SECONDS", 0.5)
    async with Proxy(server.port) as proxy:
        url = server.url.replace(f":{server.port}/", f":{proxy.port}/")
        redis = await Connection.open(f"{url}?max_connections=1", outage_timeout=0)
        proxy.black_hole()
        errors = await asyncio.gather(*(redis.do("GET", "key") for _ in range(20)), return_exceptions=True)
        assert {type(one) for one in errors} == {ServerError}
        assert sum("No connection available" in str(one) for one in errors) >= 15
        await redis.close()


@pytest.mark.parametrize(("options", "sockets"), [("", 64), ("?max_connections=5&timeout=60", 5)])
async def test_many_requests_take_turns_on_a_limited_number_of_sockets(server, options, sockets):
    redis = await Connection.open(server.url + options, outage_timeout=0)
    counts = await asyncio.gather(*(redis.do("INCR", "count") for _ in range(300)))
    assert sorted(counts) == [*range(1, 301)]
    assert await most_connections([server]) == sockets
    await redis.close()
