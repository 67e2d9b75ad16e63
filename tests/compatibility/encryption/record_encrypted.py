"""Record encrypted data: python -m tests.compatibility.encryption.record_encrypted NAME

encrypted.json          a key that is used for nothing else, a dump of Redis, and what a client read from it
TURN.encrypted.json     each turn's history
"""

import asyncio
import json
import sys
import tempfile
from pathlib import Path
from unittest import mock

from steadycrew import local_servers
from steadycrew.core.keyring import new_key
from tests.compatibility.dump import dump
from tests.compatibility.record import HERE
from tests.compatibility.record_waiting import save
from tests.encryption.every_feature import TURNS, read_everything, use_every_feature
from tests.encryption.keyed import use_keys
from tests.support.lab import Lab
from tests.support.provider import Provider


async def record(lab, folder):
    lab.name, key = "encrypted", new_key()
    lab.folder = lab.folder.with_name(lab.name)
    await (await use_keys(lab, earlier := new_key())).rotate_keys()
    await (await use_keys(lab, key, earlier)).rotate_keys()  # Leaves the note of a retired key.
    await use_keys(lab, key)
    await use_every_feature(lab)
    await lab.stop()
    read = await read_everything(lab.client, lab.name)
    save(folder / "encrypted.json", {"key": key, "redis": await dump(lab.redis), "read": read})
    for name in TURNS:
        history = await lab.temporal.get_workflow_handle(name).fetch_history()
        save(folder / f"{name}.encrypted.json", json.loads(history.to_json()))


async def main(folder):
    folder.mkdir(exist_ok=True)
    with (
        tempfile.TemporaryDirectory() as home,
        Provider() as provider,
        # Neither this machine's name nor its paths belong in a recording, even encrypted.
        mock.patch("socket.gethostname", lambda: "recorder"),
        mock.patch("traceback.format_tb", lambda _: []),
    ):
        async with (
            local_servers(home) as servers,
            Lab(servers.temporal_address, servers.redis_url, provider, Path(home)) as lab,
        ):
            await record(lab, folder)


if __name__ == "__main__":
    asyncio.run(main(HERE / sys.argv[1]))
