"""Record steps that outlast their quick start: python -m tests.compatibility.record_takeovers NAME

*.history.json    turns whose slow step ended, failed or was cancelled
in-flight.json    the turns and the pulses in Redis, with one more turn whose activity is running
"""

import asyncio
import contextlib
import json
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

from steadycrew import SteadycrewError, local_servers
from steadycrew.store import keys
from tests.compatibility.dump import dump
from tests.compatibility.record import HERE, without_machine
from tests.support.lab import Lab, eventually

CREW_NAME = "takeovers"
CREW = "model: openai:gpt-5-mini\nagents: {a: {type: custom, handler: 'slow:work'}}"
SLOW = """
    import asyncio
    from ledger import is_open
    from steadycrew import tool_context

    async def work(state):
        while not is_open(tool_context().turn_id):
            await asyncio.sleep(0.02)
        if tool_context().turn_id == "failed":
            raise ValueError("no good")
        return "Done"
"""


async def taken_over(lab, name):
    turn = await lab.send(turn_id=name)

    async def is_listed():
        return any(
            one.endswith(name) for one in await lab.redis.hkeys(keys.crew(lab.name) + "pulses:activities")
        )

    await eventually(is_listed)
    return turn


async def record(lab, folder):
    for name in ("completed", "failed", "cancelled"):
        turn = await taken_over(lab, name)
        if name == "cancelled":
            await turn.cancel()
        else:
            lab.open_gate(name)
        with contextlib.suppress(SteadycrewError):
            await turn.result()
        (history,) = await lab.histories(turn)
        (folder / f"{name}-after-takeover.1.history.json").write_text(
            without_machine(history.to_json()) + "\n"
        )
    await taken_over(lab, "running")
    kept = {
        key: value for key, value in (await dump(lab.redis)).items() if "{turn:" in key or "pulses" in key
    }
    (folder / "in-flight.json").write_text(json.dumps(kept) + "\n")


async def main(folder):
    folder.mkdir()
    with tempfile.TemporaryDirectory() as home:
        async with (
            local_servers(home) as servers,
            Lab(servers.temporal_address, servers.redis_url, SimpleNamespace(url=""), Path(home)) as lab,
        ):
            lab.name = CREW_NAME
            await lab.serve(f"name: {CREW_NAME}\n{CREW}", {"slow.py": SLOW})
            await record(lab, folder)


if __name__ == "__main__":
    asyncio.run(main(HERE / sys.argv[1]))
