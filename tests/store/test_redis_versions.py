"""Old versions of Redis, and Valkey. The tests that download them are marked `long`."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from steadycrew.client.doctor import _version
from steadycrew.errors import ServerError
from steadycrew.store.connection import Connection
from steadycrew.store.streams import readers
from steadycrew.worker.local import binaries
from steadycrew.worker.local.processes import free_ports
from tests.store.test_redis_faults import use_everything, waiting_turn
from tests.store.test_stream_readers import check_that_notices_wake_readers
from tests.support.lab import Lab
from tests.support.payments import use_waits
from tests.support.redises import OwnRedis, own_redis


@pytest.mark.parametrize(
    ("info", "status", "words"),
    [
        ({"redis_version": "6.0.20"}, "failed", "Upgrade to Redis 6.2"),
        ({"redis_version": "6.2.6"}, "ok", "Redis 6.2.6"),
        ({"redis_version": 7.1}, "ok", "Redis 7.1"),
        ({"redis_version": "10.0.0"}, "ok", "Redis 10.0.0"),
        ({"redis_version": "7.2.4", "valkey_version": "9.1.0"}, "ok", "Valkey 9.1.0"),
        ({}, "warning", "doesn't say"),
    ],
)
def test_doctor_judges_the_version(info, status, words):
    found, detail = _version("host:6379", info)
    assert found == status and words in detail


@pytest.mark.parametrize("code", ["OOM", "READONLY", "MISCONF"])
async def test_a_scripts_refusal_in_the_words_of_redis_6_is_waited_out(lab, code):
    words = f"ERR Error running script (call to f_0): @user_script:1: @user_script: 1: -{code} not now"
    script = "if redis.call('INCR', KEYS[1]) < 3 then return redis.error_reply(ARGV[1]) end return 'done'"
    connection = await Connection.open(lab.addresses["redis"], outage_timeout=10)
    try:
        assert await connection.lua(script, [lab.name], words) == "done"
    finally:
        await connection.close()


async def test_a_client_that_gives_up_on_a_full_redis_says_so(tmp_path):
    async with own_redis(tmp_path / "redis", "--maxmemory", 1) as redis:
        connection = await Connection.open(redis.url, outage_timeout=0)
        with pytest.raises(ServerError, match="raise its maxmemory"):
            await connection.do("SET", "key", "value")
        await connection.close()


@pytest.fixture
def lab_with(servers, provider, tmp_path, monkeypatch):
    @asynccontextmanager
    async def start(package):
        monkeypatch.setitem(binaries.PACKAGES, "redis-server", package)
        await binaries._install("redis-server", tmp_path / "program", tmp_path / "partial")
        with OwnRedis(tmp_path / "program/bin/redis-server", tmp_path / "redis", *free_ports(1), ()) as redis:
            async with Lab(servers.temporal_address, redis.url, provider, tmp_path) as lab:
                yield lab, redis

    return start


@pytest.mark.long
@pytest.mark.parametrize(
    "package", ["redis-server 6.2.*", "redis-server 7.0.*", "redis-server 7.2.*", "valkey-server"]
)
async def test_everything_works_and_full_memory_is_a_wait(lab_with, package):
    async with lab_with(package) as (lab, redis):
        await use_everything(lab)
        assert "failed" not in {check.status for check in await lab.client.doctor()}

        turn, approval = await waiting_turn(lab, "analyst", 7, session_id="other", user_id="bob")
        await redis.do("CONFIG", "SET", "maxmemory", 1)
        decision = {"approval_id": approval.id, "decision": "approve"}
        await lab.temporal.get_workflow_handle(turn.turn_id).signal("decide", decision)
        sending = asyncio.create_task(lab.send(session_id="other", user_id="bob"))
        await asyncio.sleep(3)
        assert (await turn.state()).ended_at is None
        lab.provider.queue("Hello")
        await redis.do("CONFIG", "SET", "maxmemory", 0)

        assert (await turn.result()).output == "The analyst is done"
        assert (await (await sending).result()).output == "Hello"
        assert [entry["amount"] for entry in lab.ledger("pay")] == [0, 1, 7]
        await use_waits(lab)


@pytest.mark.long
@pytest.mark.parametrize("package", ["redis-server 6.2.*", "valkey-server"])
async def test_notices_wake_readers(lab_with, package, monkeypatch):
    monkeypatch.setattr(readers, "_POLLS_PER_TICK", 0)
    async with lab_with(package) as (lab, redis):
        await lab.client.close()
        await check_that_notices_wake_readers([redis])
