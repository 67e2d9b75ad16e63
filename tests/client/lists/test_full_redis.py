"""A full Redis tells its operator to delete sessions, so listing and deleting have to work."""

import pytest

from benchmarks.list_data import Made
from steadycrew.errors import ServerError
from steadycrew.store import Store, keys
from tests.client.lists.reading import store_of
from tests.support.desk import DESK, TOOLS
from tests.support.lab import Lab
from tests.support.provider import call, say
from tests.support.redises import own_redis


async def test_a_user_can_be_found_and_deleted_while_redis_is_full(servers, provider, tmp_path):
    async with (
        own_redis(tmp_path / "redis") as redis,
        Lab(servers.temporal_address, redis.url, provider, tmp_path) as lab,
    ):
        await lab.serve(DESK, TOOLS)
        await store_of(lab).lists(lab.name).catch_up()
        provider.queue(call("lookup", order=1), say("Done"))
        await lab.run(session_id="s", user_id="ann")
        await lab.stop()
        await redis.do("CONFIG", "SET", "maxmemory", 1)

        for read in (lab.client.turns, lab.client.sessions, lab.client.audit):
            assert len((await read(lab.name, user_id="ann")).items) == 1
        deleted = await lab.client.delete_user("ann")
        assert (deleted.sessions, deleted.turns, deleted.audit_events_stripped) == (1, 1, 1)
        assert not await lab.redis_contents(keys.crew(lab.name) + "index:[st]*")


async def test_an_index_is_not_built_while_redis_is_full(tmp_path):
    async with own_redis(tmp_path / "redis") as redis:
        store = await Store.connect(redis.url, outage_timeout=0)
        try:
            await Made("crew").add(store, 600)
            await redis.do("CONFIG", "SET", "maxmemory", 1)
            lists = store.lists("crew")
            for index in (lists.turns, lists.sessions, lists.audit):
                with pytest.raises(ServerError, match="It is full"):
                    await index.catch_up()
                assert not await redis.do("EXISTS", f"{keys.crew('crew')}index:{index.name}")
        finally:
            await store.close()
