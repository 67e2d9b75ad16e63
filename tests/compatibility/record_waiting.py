"""Record Temporal and Redis with turns that wait: python -m tests.compatibility.record_waiting NAME

After NAME, list the cases to record, or none for all of them.

To record an earlier release, unpack it, install it in a virtual environment of its own, copy this folder over
its tests/compatibility, and run the command there. Then copy the new folder back.

    waiting.redis.json, waiting.temporal.json.gz    both servers' data, while the turns wait
    waiting.as-read.json                            what the release's client read from that data
    finished.json, *.history.json                   how the release itself then finished the turns

An approval can wait for ten years at most. After that a recording's turns expire, and it must be made anew.
"""

import asyncio
import contextlib
import json
import os
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from unittest import mock

from steadycrew import SteadycrewError, Worker, load_crew
from tests.compatibility import dump, temporal_dump
from tests.compatibility.record import HERE, without_machine
from tests.compatibility.waiting import (
    AS_READ,
    CASES,
    CREW_FILES,
    FINISHED,
    REDIS,
    TEMPORAL,
    WRONG_DRAFT,
    as_read,
    crews_lab,
    finish,
    restored,
    serve,
)
from tests.support.lab import ROOT, eventually
from tests.support.payments import details_of, waits_of


def worker(lab):
    os.environ["MOCK_PROVIDER_URL"] = lab.provider.url
    return Worker(*(load_crew(lab.folder / file) for file in CREW_FILES.values()), **lab.addresses)


async def begin(lab, name, case):
    lab.provider.queue(*case.before)
    turn = await lab.client.send(case.crew, case.message, turn_id=name, session_id=name, user_id="u")
    if case.fails:
        with contextlib.suppress(SteadycrewError):
            await turn.result()
    elif case.key:
        await waits_of(turn)
    else:
        approval = await lab.approval(turn)
        if case.first_vote:
            await lab.client.approve(approval.id, **case.first_vote)
            await eventually(lambda: shows_a_vote(lab, turn))
    if case.early_key:
        await lab.client.deliver(case.crew, case.early_key, "early")
    assert not lab.provider.pending and not lab.provider.violations, name


async def shows_a_vote(lab, turn):
    return "Still needs" in await details_of(lab, turn)


async def save_histories(lab, name, folder, suffix=""):
    for number, history in enumerate(await lab.histories(lab.client.turn(name)), 1):
        file = folder / f"{name}.{number}{suffix}.history.json"
        file.write_text(without_machine(history.to_json()) + "\n")


def save(file, value):
    text = json.dumps(value)
    for place in (ROOT, Path.home(), tempfile.gettempdir(), sys.prefix):
        assert f"{place}/" not in text, f"{file.name} would hold a path of this machine"
    file.write_text(text + "\n")


async def end_turns(folder, home, cases):
    """Temporal deletes an ended workflow after 30 days. So these get a Temporal that is thrown away."""
    failing = {name: case for name, case in cases.items() if case.fails}
    if "task-failed" in cases:
        failing["ended-task-unverified"] = replace(cases["task-failed"], before=[*WRONG_DRAFT, "4 APPLES"])
    async with crews_lab(home) as lab:
        async with worker(lab):
            for name in sorted({"local-steps", "task-verifying"} & cases.keys()):
                await begin(lab, f"ended-{name}", CASES[name])
                await finish(lab, f"ended-{name}", CASES[name])
            for name, case in failing.items():
                await begin(lab, name, case)
                await save_histories(lab, name, folder, "-failed")
        return await dump.dump(lab.redis)


async def leave_turns_waiting(folder, home, cases, ended):
    async with crews_lab(home) as lab:
        await dump.restore(lab.redis, ended)
        async with worker(lab):
            for name, case in cases.items():
                if not case.fails:
                    await begin(lab, name, case)
                    await eventually(lambda name=name: is_at_rest(lab, name))
        save(
            folder / AS_READ, await as_read(lab, [turn.turn_id for turn in (await lab.client.turns()).items])
        )
        save(folder / REDIS, await dump.dump(lab.redis))
    temporal_dump.dump(home, folder / TEMPORAL)


async def is_at_rest(lab, name):
    """Whether the workflow has set the timer of its wait, and has nothing else to do."""
    *earlier, last = (await lab.histories(lab.client.turn(name)))[-1].events
    timer = "timer_started_event_attributes"
    # After a vote, the timer of the first wait still stands.
    is_idle = last.HasField("workflow_task_completed_event_attributes") and any(
        one.HasField(timer) for one in earlier
    )
    return last.HasField(timer) or is_idle


async def finish_turns(folder, home, cases):
    finished = {}
    async with restored(folder, home) as lab:
        await serve(lab)
        for name, case in cases.items():
            finished[name] = await finish(lab, name, case)
            await lab.temporal.get_workflow_handle(name).result()
            await save_histories(lab, name, folder)
    save(folder / FINISHED, finished)


async def main(folder, names):
    cases = {name: CASES[name] for name in names or CASES}
    folder.mkdir()
    # Workers and clients tell Temporal their machine's name.
    with tempfile.TemporaryDirectory() as homes, mock.patch("socket.gethostname", lambda: "recorder"):
        ended = await end_turns(folder, Path(homes, "ended"), cases)
        await leave_turns_waiting(folder, Path(homes, "waiting"), cases, ended)
        await finish_turns(folder, Path(homes, "finished"), cases)


if __name__ == "__main__":
    asyncio.run(main(HERE / sys.argv[1], sys.argv[2:]))
