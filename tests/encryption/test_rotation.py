"""Changing the key while turns run."""

import asyncio
import itertools
from urllib.parse import urlsplit

import pytest

from steadycrew.core.keyring import VARIABLE
from steadycrew.errors import WrongKeyError
from steadycrew.store import keys
from steadycrew.turns.codec import key_of
from tests.encryption.keyed import NEW, OLD, id_of, keys_in_redis, use_keys
from tests.support.desk import DESK, TOOLS, results
from tests.support.forks import start_steadycrew
from tests.support.lab import Lab, eventually
from tests.support.provider import call, say
from tests.support.proxy import Proxy
from tests.support.redises import redis_cluster

CREW = "agents: {a: {tools: [tools:add]}}"
CODE = {
    "tools.py": """
    from ledger import note
    from steadycrew import tool_context

    def add(number: int) -> int:
        "Add to the user's sum."
        slots = tool_context().slots
        note("add", number=number)
        slots.set("sum", slots.get("sum", 0) + number, tier="long_term")
        return slots["sum"]
    """
}


def adding(request):
    return (
        say(results(request)[-1])
        if request.messages[-1]["role"] == "tool"
        else call("add", number=int(request.last))
    )


async def copy_turn(lab, turn_id, count):
    """Copies of a turn's keys, as a quick way to much data."""
    parts = [key.removeprefix(keys.turn(turn_id)) for key in await lab.redis.keys(keys.turn(turn_id) + "*")]
    async with lab.redis.pipeline(transaction=False) as pipeline:
        for number, part in itertools.product(range(count), parts):
            pipeline.copy(keys.turn(turn_id) + part, keys.turn(f"copy-{number}") + part)
        await pipeline.execute()


async def kill_a_rotation_among_the_copies(lab):
    """Its way to Redis is blocked after some writes, so that it can't finish before the signal comes."""
    url, writes = urlsplit(lab.env["REDIS_URL"]), itertools.count()

    def block_in_time(data):
        if b"copy-" in data and id_of(NEW).encode() in data and next(writes) == 200:
            proxy.black_hole()

    async with Proxy(url.port, block_in_time) as proxy:
        env = lab.env | {"REDIS_URL": url.geturl().replace(f":{url.port}", f":{proxy.port}")}
        rotating = await start_steadycrew("keys", "rotate", env=env)
        await eventually(lambda: proxy.state == "holding")
        await lab.kill(rotating)


async def test_a_rotation_that_is_killed_halfway_under_load_resumes_and_loses_nothing(lab, provider):
    provider.respond = adding
    await use_keys(lab, OLD)
    await lab.serve(CREW, CODE)
    numbers, sent = itertools.count(1), {user: [] for user in "abc"}

    async def add(user):
        sent[user].append(number := next(numbers))
        turn = await lab.run(str(number), session_id=user, user_id=user)
        assert turn.output == str(sum(sent[user]))
        return turn

    first, *_ = [await add(user) for user in sent]
    await copy_turn(lab, first.turn_id, 300)
    await lab.stop()
    client = await use_keys(lab, NEW, OLD)
    await lab.serve()
    over = asyncio.Event()

    async def keep_adding(user):
        while not over.is_set():
            await add(user)

    async def copies_by_key():
        tickets = [
            await lab.redis.hget(keys.turn(f"copy-{number}") + "head", "ticket") for number in range(300)
        ]
        return [sum(id_of(key) in ticket for ticket in tickets) for key in (OLD, NEW)]

    async with asyncio.TaskGroup() as tasks:
        for user in sent:
            tasks.create_task(keep_adding(user))
        await kill_a_rotation_among_the_copies(lab)
        assert all(await copies_by_key()) and id_of(OLD) in await lab.redis.hkeys(keys.KEYS_IN_USE)
        resumed = await lab.cli("keys", "rotate", "--json")
        over.set()
    assert resumed.code == 0 and (resumed.json["retired"], resumed.json["unreadable"]) == ([id_of(OLD)], [])
    assert await keys_in_redis(lab) == {id_of(NEW)}

    await lab.stop()
    client = await use_keys(lab, NEW)
    await lab.serve()
    for user, own in sent.items():
        await add(user)
        session = await client.session(lab.name, user, limit=10_000)
        assert [message.content for message in session.messages if message.role == "user"] == [*map(str, own)]
    assert sorted(entry["number"] for entry in lab.ledger("add")) == sorted(sum(sent.values(), []))
    assert (await client.turn(first.turn_id).result()).messages == first.messages
    assert (await lab.events(client.turn(first.turn_id)))[-1].type == "done"


async def test_a_key_stays_in_use_while_some_client_writes_with_it(lab, provider):
    provider.respond = lambda request: say("Hello")
    behind = await use_keys(lab, OLD, NEW)
    client = await use_keys(lab, NEW, OLD)
    await lab.serve("agents: {a: {}}")
    await behind.deliver(lab.name, "key", 1)

    async def keep_writing():
        while True:
            await asyncio.sleep(0.3)
            await behind.deliver(lab.name, "key", 1)

    writing = asyncio.create_task(keep_writing())
    with pytest.raises(WrongKeyError, match=f"still has {id_of(OLD)} first in {VARIABLE}"):
        await client.rotate_keys()
    writing.cancel()
    assert id_of(OLD) in await lab.redis.hkeys(keys.KEYS_IN_USE)


async def test_a_schedule_takes_the_new_key_when_it_is_made_again(lab):
    async def keys_of_schedules():
        found = [
            await lab.temporal.get_schedule_handle(one.id).describe()
            for one in (await lab.client.schedules()).items
        ]
        return [key_of(one.schedule.action.args[0]) for one in found]

    for ring in ([OLD], [NEW, OLD]):
        client = await use_keys(lab, *ring)
        await lab.serve("agents: {a: {}}\nschedules: {filed: {cron: '@yearly', message: Hello}}")
        await client.schedule(lab.name, "own", "Hello", cron="@yearly")
        assert await keys_of_schedules() == [id_of(ring[0])] * 2
        await lab.stop()


async def test_on_a_cluster_a_waiting_turn_and_its_reader_go_on_after_a_rotation(servers, provider, tmp_path):
    async with (
        redis_cluster(tmp_path) as nodes,
        Lab(servers.temporal_address, nodes[0].url, provider, tmp_path) as lab,
    ):
        await use_keys(lab, "clear", NEW)
        await lab.serve(DESK, TOOLS)
        provider.queue(call("refund", order=1, amount=5), say("Done"))
        turn = await lab.send()
        approval, reading = await lab.approval(turn), asyncio.create_task(lab.events(turn))
        await lab.stop()
        client = await use_keys(lab, NEW)
        await lab.serve()
        assert (await client.rotate_keys()).rewritten > 5
        assert (await client.rotate_keys()).rewritten == 0
        await client.approve(approval.id)
        assert await reading == await lab.events(client.turn(turn.turn_id))
        assert (await turn.result()).output == "Done"
