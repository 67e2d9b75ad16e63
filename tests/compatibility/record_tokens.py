"""Record the server's tokens: python -m tests.compatibility.record_tokens NAME

tokens.json     the tokens in Redis, their secrets, and the id of a turn that one of them sent with a key
"""

import asyncio
import sys
import tempfile
from pathlib import Path
from unittest import mock

from steadycrew import local_servers
from steadycrew.core.limits import WAIT_SECONDS
from steadycrew.server import create_app
from tests.compatibility import dump
from tests.compatibility.record import HERE
from tests.compatibility.record_waiting import save
from tests.support.lab import Lab
from tests.support.web import ok, serving


async def turn_sent_with_a_key(lab, secret):
    await lab.serve(
        "name: tokens\nmodel: scripted\nagents: {a: {}}", {"script.yaml": "a: [{say: Hi}]"}, scripted=True
    )
    async with serving(create_app(lab.client), lab.client) as web:
        http = await web.http(secret)
        sent = await http.post(
            "/v1/crews/tokens/turns", json={"message": "Hi"}, headers={"Idempotency-Key": "k"}
        )
        return ok(sent)["turn_id"]


async def record(lab):
    clerk = await lab.client.new_token("clerk", tenant_id="acme", roles=["approver", "finance"])
    browser = await lab.client.new_token(
        "clerk", tenant_id="acme", expires_seconds=WAIT_SECONDS, parent=clerk.key
    )
    return {
        "redis": await dump.dump(lab.redis),
        "tokens": [one.model_dump(mode="json") for one in (clerk, browser)],
        "turn_id": await turn_sent_with_a_key(lab, clerk.token),
    }


async def main(folder):
    folder.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as home:
        async with (
            local_servers(home) as servers,
            Lab(servers.temporal_address, servers.redis_url, mock.Mock(), Path(home)) as lab,
        ):
            save(folder / "tokens.json", await record(lab))


if __name__ == "__main__":
    asyncio.run(main(HERE / sys.argv[1]))
