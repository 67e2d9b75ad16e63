"""Record the indexes that are built for stored data: python -m tests.compatibility.record_lists NAME"""

import asyncio
import json
import sys
import tempfile
from pathlib import Path

from steadycrew import local_servers
from tests.compatibility.dump import dump, restore
from tests.compatibility.record import HERE, OWNER
from tests.support.lab import Lab

CREW = "compatibility"


async def restore_unindexed(lab):
    """What a release with no indexes stored. Its turns are made to last, as all of a dump's keys do."""
    stored = json.loads((HERE / "v1-receipts" / "redis.json").read_text())
    for entry in stored[f"sc1:{{crew:{CREW}}}:expiring"][1]:
        entry[1] += 2**32
    await restore(lab.redis, stored)


async def built_indexes(lab):
    await lab.client._connections.store.lists(CREW).catch_up()
    return json.loads(
        json.dumps({key: one for key, one in (await dump(lab.redis)).items() if ":index:" in key})
    )


async def pages(client):
    user = {name: OWNER[name] for name in ("user_id", "tenant_id")}
    found = {
        "completed turns": await client.turns(CREW, status="completed", limit=4),
        "a session's turns": await client.turns(CREW, **OWNER),
        "a user's sessions": await client.sessions(CREW, **user),
        "all sessions": await client.sessions(CREW),
        "refunds": await client.audit(CREW, tool="refund", newest_first=True),
        "a user's edits": await client.audit(CREW, decision="edit", **user),
    }
    return {name: page.model_dump(mode="json") for name, page in found.items()}


async def main(folder):
    folder.mkdir()
    with tempfile.TemporaryDirectory() as home:
        async with (
            local_servers(home) as servers,
            Lab(servers.temporal_address, servers.redis_url, None, Path(home)) as lab,
        ):
            await restore_unindexed(lab)
            recorded = {"indexes": await built_indexes(lab), "pages": await pages(lab.client)}
    (folder / "lists.json").write_text(json.dumps(recorded) + "\n")


if __name__ == "__main__":
    asyncio.run(main(HERE / sys.argv[1]))
