"""What reading a list asks of Redis in the awkward cases."""

import asyncio
from functools import partial

from benchmarks.list_data import Made
from steadycrew.store import keys
from steadycrew.store.index.index import Index
from tests.client.lists.reading import commands_so_far, every_page, store_of


async def commands_for(lab, reading):
    before = await commands_so_far(lab)
    await reading
    return await commands_so_far(lab) - before


async def test_sessions_that_share_an_estimated_time_are_read_a_page_at_a_time(lab):
    made = Made(lab.name)
    await made.add(store_of(lab), 600)
    expired = [turn.ticket.turn_id for turn in made.turns[:-1]]
    await lab.redis.delete(*(keys.turn(turn_id) + "head" for turn_id in expired))
    await lab.redis.zrem(keys.crew(lab.name) + "turns", *expired)

    found = await every_page(partial(lab.client.sessions, lab.name), 40)
    assert len({one.updated_at for one in found}) == 2
    expected = {(turn.ticket.tenant_id or "", turn.ticket.session_id) for turn in made.turns}
    assert sorted((one.tenant_id or "", one.session_id) for one in found) == sorted(expected)
    assert await commands_for(lab, lab.client.sessions(lab.name, limit=3)) < len(found)


async def test_a_blank_id_matches_nothing_and_reads_nothing(lab):
    await Made(lab.name).add(store_of(lab), 100)
    await store_of(lab).lists(lab.name).catch_up()
    for read, name in [(lab.client.turns, "session_id"), (lab.client.audit, "turn_id")]:
        assert not (await read(lab.name, **{name: ""})).items
        unknown = await commands_for(lab, read(lab.name, **{name: "unknown"}))
        assert await commands_for(lab, read(lab.name, **{name: ""})) < unknown + 100


async def test_readers_that_wait_for_an_index_build_it_once(lab):
    async def work(readers):
        made = Made(f"{lab.name}-{readers}")
        await made.add(store_of(lab), 450)
        pages = asyncio.gather(*(lab.client.sessions(made.crew, limit=1) for _ in range(readers)))
        before = (await lab.redis.info("commandstats")).get("cmdstat_hmget", {"calls": 0})["calls"]
        await pages
        return (await lab.redis.info("commandstats"))["cmdstat_hmget"]["calls"] - before

    assert await work(8) < 1.5 * await work(1)


async def test_a_reader_that_is_cancelled_while_it_builds_an_index_leaves_the_rest_to_the_next(
    lab, monkeypatch
):
    made = Made(lab.name)
    await made.add(store_of(lab), 1000)
    settle, is_halfway = Index._settle, asyncio.Event()

    async def held_once(*arguments, **options):
        if not is_halfway.is_set():
            is_halfway.set()
            await asyncio.Future()
        await settle(*arguments, **options)

    monkeypatch.setattr(Index, "_settle", held_once)
    first = asyncio.create_task(lab.client.audit(lab.name))
    await is_halfway.wait()
    assert await lab.redis.exists(keys.crew(lab.name) + "index:audit:due")
    second = asyncio.create_task(lab.client.audit(lab.name))
    first.cancel()
    assert (await second).items == made.events
