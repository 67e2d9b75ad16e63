import json

import pytest

from tests.compatibility.dump import holds, restore
from tests.compatibility.record import HERE
from tests.compatibility.record_lists import built_indexes, pages, restore_unindexed
from tests.support.lab import Lab
from tests.support.redises import own_redis


@pytest.mark.parametrize("file", sorted(HERE.glob("*/lists.json")), ids=lambda file: file.parent.name)
@pytest.mark.parametrize("has_indexes", [True, False], ids=["indexes as stored", "indexes built anew"])
async def test_stored_data_lists_whole(file, has_indexes, servers, tmp_path):
    recorded = json.loads(file.read_text())
    async with (
        own_redis(tmp_path / "redis") as redis,
        Lab(servers.temporal_address, redis.url, None, tmp_path) as lab,
    ):
        await restore_unindexed(lab)
        if has_indexes:
            await restore(lab.redis, recorded["indexes"])
        # Workers of two releases share an index during an upgrade, so both must file an item alike.
        assert holds(await built_indexes(lab), recorded["indexes"])
        assert all(page["items"] for page in recorded["pages"].values())
        assert holds(await pages(lab.client), recorded["pages"])
