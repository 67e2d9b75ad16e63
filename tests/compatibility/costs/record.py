"""Record spend by tenant and user, and a tenant's limit: python -m tests.compatibility.costs.record NAME

NAME.json       Redis after some turns, and the reports as they were read
"""

import asyncio
import sys
import tempfile
from pathlib import Path
from unittest import mock

from steadycrew import local_servers
from tests.client.costs.spending import CREW, FILES
from tests.compatibility import dump
from tests.compatibility.record_waiting import save
from tests.support.lab import Lab

HERE = Path(__file__).parent
NAME = "costs"


async def serve(lab):
    settings = f"name: {NAME}\nretention: {{audit_seconds: P3000D}}"
    await lab.serve(CREW % "{}" + settings, FILES, scripted=True)


async def as_read(client, month):
    reports = [await client.budget(NAME, month, by=by) for by in ("tenant", "user")]
    reports += [await client.budget(NAME, month, tenant_id="acme"), await client.tenant_limits(NAME)]
    return [one.model_dump(mode="json") for one in reports]


async def record(lab):
    await serve(lab)
    for tenant, user in (("acme", "ann"), ("acme", "bo"), ("acme", None), (None, "cy")):
        await (await lab.client.send(NAME, "search", tenant_id=tenant, user_id=user)).result()
    await lab.client.delete_user("bo", tenant_id="acme")
    await lab.client.set_tenant_limit(NAME, "acme", monthly_limit_usd=50, limit_usd=0.8)
    await lab.stop()
    month = (await lab.client.budget(NAME)).period[:7]
    stored = {key: value for key, value in (await dump.dump(lab.redis)).items() if "{crew" in key}
    return {"redis": stored, "month": month, "as_read": await as_read(lab.client, month)}


async def main(name):
    provider = mock.Mock(url="http://127.0.0.1")
    with tempfile.TemporaryDirectory() as home:
        async with (
            local_servers(home) as servers,
            Lab(servers.temporal_address, servers.redis_url, provider, Path(home)) as lab,
        ):
            save(HERE / f"{name}.json", await record(lab))


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
