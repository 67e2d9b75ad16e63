"""Record a session with attachments: python -m tests.compatibility.attachments.record NAME

attachments.json    Redis after one turn that was sent `FILES`
"""

import asyncio
import sys
import tempfile
from pathlib import Path
from unittest import mock

from steadycrew import local_servers
from tests.compatibility import dump
from tests.compatibility.record import HERE
from tests.compatibility.record_waiting import save
from tests.support.lab import Lab

CREW = "name: filing\nmodel: scripted\nagents: {clerk: {type: custom, handler: clerk:read_all}}"
CODE = {
    "script.yaml": "clerk: [{say: Hi}]",
    "clerk.py": """
    from steadycrew import tool_context

    def read_all(state):
        return " ".join(f"{one.id}:{one.name}:{one.read().hex()}" for one in tool_context().attachments)
    """,
}
FILES = [("Größe.txt", b"42"), ("scan.bin", bytes(range(16)))]
OWNER = {"session_id": "filed", "user_id": "ann"}


async def first_turn(lab):
    await lab.serve(CREW, CODE, scripted=True)
    turn = await lab.client.send("filing", "Keep these", turn_id="filed-1", attachments=FILES, **OWNER)
    return (await turn.result()).output


async def main(folder):
    folder.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as home:
        async with (
            local_servers(home) as servers,
            Lab(servers.temporal_address, servers.redis_url, mock.Mock(), Path(home)) as lab,
        ):
            output = await first_turn(lab)
            await lab.stop()
            kept = ("sc1:{session:filing:", "sc1:{turn:filed-1}", "sc1:{crew:filing}:plan:")
            stored = {key: one for key, one in (await dump.dump(lab.redis)).items() if key.startswith(kept)}
            save(folder / "attachments.json", {"redis": stored, "output": output})


if __name__ == "__main__":
    asyncio.run(main(HERE / sys.argv[1]))
