"""Record a set of histories and a dump of Redis: python -m tests.compatibility.record NAME"""

import asyncio
import contextlib
import json
import os
import re
import sys
import tempfile
from pathlib import Path

from steadycrew import SteadycrewError, Worker, load_crew, local_servers
from tests.compatibility.dump import dump
from tests.support.lab import Lab

HERE = Path(__file__).parent
OWNER = {"session_id": "s", "user_id": "u", "tenant_id": "t"}


async def run_turns(lab):
    async def turn(name, message, decide=None, **owner):
        handle = await lab.send(message, turn_id=name, **owner)
        if decide:
            await decide(handle, await lab.approval(handle))
        with contextlib.suppress(SteadycrewError):
            await handle.result()
        return handle

    def approve(**answer):
        return lambda _, approval: lab.client.approve(approval.id, by="ops", **answer)

    async def queue_another_and_cancel(handle, _):
        await lab.send("hello", turn_id="queued", session_id="busy")
        await asyncio.sleep(1.5)
        await handle.cancel()
        await lab.client.turn("queued").result()

    async def stir_and_approve(handle, approval):
        """A decision that no step waits for, a call to check Redis, and one to look at the approval again."""
        workflow, stray = lab.temporal.get_workflow_handle("stirred"), "stirred.unknown"
        await handle._catch_up()
        await workflow.signal("decide", {"approval_id": stray, "decision": "approve"})
        for argument in ({}, {"approval_id": approval.id}):
            await asyncio.sleep(0.3)
            await workflow.signal("wake", argument)
        await lab.client.approve(approval.id, by="ops")

    await turn("stirred", "refund", stir_and_approve)
    await turn("edited", "refund", approve(args={"order": 8}), **OWNER)
    await turn("graph", "count", approve(value=5), **OWNER)
    await turn("map", "map", **OWNER)
    await turn("team", "team", **OWNER)
    await turn("summarised", "hello", **OWNER)
    await turn("rejected", "refund", lambda _, approval: lab.client.reject(approval.id, reason="No"))
    await turn("expired", "refund")
    await turn("cancelled", "refund", queue_another_and_cancel, session_id="busy")
    os.environ["FRAGILE_IS_BROKEN"] = "yes"
    await turn("failed", "break")
    await turn("retried", "break")
    del os.environ["FRAGILE_IS_BROKEN"]
    await (await lab.client.retry("retried")).result()
    for name, at in {"edited": "last", "graph": None, "rejected": None}.items():
        await (await lab.client.fork(name, at=at, fork_id=f"{name}-fork")).result()
    await (await lab.client.fork("summarised", message="refund", fork_id="withheld")).result()
    await lab.approval(await lab.send("refund", turn_id="waiting"))
    await lab.client.turn("waiting")._catch_up()


def without_machine(text):
    history = json.dumps(json.loads(text), separators=(",", ":"))
    return re.sub(
        r'"(identity|stackTrace|name)":"(?:[^"\\]|\\.)*(?:@|File )(?:[^"\\]|\\.)*"', r'"\1":""', history
    )


async def main(folder):
    folder.mkdir()
    with tempfile.TemporaryDirectory() as home:
        async with (
            local_servers(home) as servers,
            Lab(servers.temporal_address, servers.redis_url, None, Path(home)) as lab,
        ):
            lab.name = "compatibility"
            async with Worker(load_crew(HERE / "crew", scripted=True), **lab.addresses):
                await run_turns(lab)
            turns = {
                turn.turn_id: await lab.client.turn(turn.turn_id).state()
                for turn in (await lab.client.turns()).items
            }
            for name in turns:
                for number, history in enumerate(await lab.histories(lab.client.turn(name)), 1):
                    (folder / f"{name}.{number}.history.json").write_text(
                        without_machine(history.to_json()) + "\n"
                    )
            read = {
                "turns": {
                    name: turn.model_dump(mode="json") for name, turn in turns.items() if turn.ended_at
                },
                "requests": [
                    (await lab.client.request(name, step.id)).model_dump(mode="json")
                    for name, turn in turns.items()
                    for step in turn.steps
                    if step.kind == "model"
                ],
                "session": (await lab.client.session(lab.name, **OWNER)).model_dump(mode="json"),
                "audit": (await lab.client.audit(lab.name)).model_dump(mode="json"),
                "budget": (await lab.client.budget(lab.name)).model_dump(mode="json"),
            }
            (folder / "as-read.json").write_text(json.dumps(read) + "\n")
            (folder / "redis.json").write_text(json.dumps(await dump(lab.redis)) + "\n")


if __name__ == "__main__":
    asyncio.run(main(HERE / sys.argv[1]))
