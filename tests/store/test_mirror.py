"""A mirror gives what a plain read of Redis gives."""

import asyncio
import random
import secrets

import pytest

from steadycrew.store.connection import Connection
from steadycrew.store.turn import mirror as mirror_module
from steadycrew.store.turn.leases import Lease, LeaseLost
from steadycrew.store.turn.mirror import Mirror
from steadycrew.store.turn.ordered import Fence, OrderedHash

NAMES = [f"{kind}/{thread}/{number}/" for kind in "cw" for thread in ("ours", "other") for number in range(3)]
PREFIXES = ["", "c/ours/", "w/ours/", "w/ours/1/", "c/other/"]


class Hashes:
    """One hash, as `plain` and as the attempts that `claim` it."""

    def __init__(self, connection):
        self.connection, self.key = connection, f"mirror:{{{secrets.token_hex(4)}}}"
        self.meta, self.plain = f"{self.key}:meta", OrderedHash(connection, self.key)

    async def claim(self, *, holds_lease=True):
        lease = Lease("turn", "step")

        async def confirm(_):
            if not holds_lease:
                raise LeaseLost

        lease.confirm = confirm
        source = OrderedHash(self.connection, self.key, Fence(self.meta, "writer", lease))
        mirror = Mirror(lambda: source)
        await mirror.load(["c/ours/", "w/ours/"], newest="c/ours/", claim=True)
        return mirror

    async def assert_mirrored_by(self, mirror):
        for prefix in PREFIXES:
            names = await self.plain.fields(prefix)
            assert await mirror.fields(prefix) == names
            assert await mirror.last(prefix) == await self.plain.last(prefix)
        assert [(await mirror.get([name]))[0] for name in NAMES] == await self.plain.get(NAMES)


@pytest.fixture
async def hashes(servers):
    made = Hashes(await Connection.open(servers.redis_url, outage_timeout=10))
    await made.connection.do("HSET", made.meta, "user", "")
    await made.plain.put({"c/ours/0/": "first"})
    yield made
    await made.connection.do("DEL", made.meta, made.key, f"{made.key}:index")
    await made.connection.close()


async def test_it_agrees_with_redis_after_any_series_of_writes(hashes, monkeypatch):
    monkeypatch.setattr(mirror_module, "_MAX_CHARS", 40)
    dice, mirror = random.Random(0), await hashes.claim()

    def values():
        return {name: dice.randbytes(4).hex() for name in dice.sample(NAMES, dice.randrange(3))}

    for _ in range(60):
        match dice.choice(["put", "put", "put", "delete", "claim"]):
            case "put":
                overwritten = values()
                await mirror.put(overwritten, {n: v for n, v in values().items() if n not in overwritten})
            case "delete":
                await mirror.delete(list(values()))
            case "claim":
                mirror = await hashes.claim()
        await hashes.assert_mirrored_by(mirror)


async def test_an_attempt_that_was_fenced_out_reads_what_its_successor_wrote(hashes):
    old, new = await hashes.claim(), await hashes.claim()
    await new.put({"c/ours/1/": "new"})
    with pytest.raises(LeaseLost):
        await old.put({"c/ours/2/": "old"})
    assert await hashes.plain.last("c/ours/") == "c/ours/1/"
    await hashes.assert_mirrored_by(old)


async def test_a_claim_fails_without_the_lease(hashes):
    with pytest.raises(LeaseLost):
        await hashes.claim(holds_lease=False)


async def test_it_notices_that_redis_may_have_gone_back(hashes):
    mirror = await hashes.claim()
    await mirror.put({"c/ours/1/": "lost"})
    await hashes.plain.delete(["c/ours/1/"])
    hashes.connection.interruptions += 1
    await hashes.assert_mirrored_by(mirror)


async def test_it_keeps_no_write_to_a_session_that_was_deleted(hashes):
    mirror = await hashes.claim()
    await hashes.connection.do("DEL", hashes.meta, hashes.key, f"{hashes.key}:index")
    await mirror.put({"c/ours/1/": "dropped"})
    await hashes.assert_mirrored_by(mirror)
    assert await (await hashes.claim()).fields("") == []
    assert not await hashes.connection.do("EXISTS", hashes.meta)


@pytest.mark.parametrize("then", ["cancelled", "overtaken"])
async def test_a_write_whose_reply_is_held_up(hashes, monkeypatch, then):
    mirror, written, reply = await hashes.claim(), asyncio.Event(), asyncio.Event()

    async def held_up(*arguments):
        monkeypatch.undo()
        answer = await hashes.connection.lua(*arguments)
        written.set()
        await reply.wait()
        return answer

    monkeypatch.setattr(hashes.connection, "lua", held_up)
    slow = asyncio.create_task(mirror.put({"c/ours/1/": "slow"}))
    await written.wait()
    if then == "cancelled":
        slow.cancel()
    else:
        await mirror.put({"c/ours/1/": "fast"})
        reply.set()
    await asyncio.wait([slow])
    await hashes.assert_mirrored_by(mirror)
