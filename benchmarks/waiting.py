"""What waiting turns cost: a worker's memory, and the time to list approvals or to deliver an event."""

import asyncio
import json
import sys
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from benchmarks.measures import Bench, interleaved, run_all, show, verdict
from steadycrew import TurnHandle

# For each event that a turn waits at: its tool, and its policy.
_WAITS = {"approval": ("fetch", "{tools: {fetch: {approval: always}}}"), "wait": ("order", "{}")}
_FEW = 50

# The turns that wait in each crew, oldest first.
Crews = dict[str, deque[TurnHandle]]


async def _leave_waiting(bench: Bench, crews: Crews, crew: str) -> None:
    turn = await bench.client.send(crew, "Fetch")
    await anext(event async for event in turn.events() if event.type in _WAITS)
    crews[crew].append(turn)


def write_crew(bench: Bench, name: str, event: str) -> Path:
    """A crew with a script, whose turns each wait once, at that event."""
    tool, policy = _WAITS[event]
    folder = bench.folder / name
    folder.mkdir()
    (folder / "crew.yaml").write_text(f"agents: {{a: {{tools: [benchmarks.job:{tool}]}}}}\npolicy: {policy}")
    script = f"a: [{{call: {{{tool}: {{rounds_left: 1}}}}}}, {{after: {tool}, say: Done}}]"
    (folder / "script.yaml").write_text(script)
    return folder


@asynccontextmanager
async def running(bench: Bench, *arguments: str) -> AsyncIterator[tuple[psutil.Process, Any]]:
    """A command in a process of its own. Yields the process, and the JSON that it prints when it is ready."""
    command = [sys.executable, "-m", "steadycrew", *arguments, "--json"]
    process = await asyncio.create_subprocess_exec(
        *command, env=bench.environment, stdout=asyncio.subprocess.PIPE
    )
    try:
        assert process.stdout
        yield psutil.Process(process.pid), json.loads(await process.stdout.readline())
    finally:
        if process.returncode is None:
            process.kill()
        await process.wait()


@asynccontextmanager
async def _waiting_turns(bench: Bench, event: str) -> AsyncIterator[tuple[Crews, float]]:
    """A new worker with a crew of few waiting turns and one of many. Yields them, and its memory in MB."""
    counts = {f"few-{event}": _FEW, f"many-{event}": bench.size(5000)}
    folders = [str(write_crew(bench, name, event)) for name in counts]
    async with running(bench, "worker", "--scripted", *folders) as (worker, _):
        crews: Crews = {name: deque() for name in counts}
        for crew, count in counts.items():
            await run_all([partial(_leave_waiting, bench, crews, crew)] * count)
        yield crews, worker.memory_info().rss / 1e6


async def _compare(what: str, crews: Crews, prepare: Callable[[str], Awaitable[Any]], runs: int) -> None:
    figures = await interleaved(
        {f"{what}, of {len(turns):,}": partial(prepare, crew) for crew, turns in crews.items()}, runs
    )
    show(figures, "ms")
    few, many = figures.values()
    verdict("many / few", many / few, 1.1)


async def waiting(bench: Bench) -> None:
    """5,000 turns waiting for approval, and 5,000 for an event"""

    async def page(crew: str) -> Any:
        return partial(bench.client.approvals, crew, limit=_FEW)

    async def delivery(crew: str, *, oldest: bool) -> Any:
        """Timed until the tool has its result. The oldest of many has left the worker's cache."""
        await _leave_waiting(bench, crews, crew)
        await asyncio.sleep(0.2)  # Lets the worker finish with this turn and the one before.
        turn = crews[crew].popleft() if oldest else crews[crew].pop()

        async def deliver() -> None:
            await bench.client.deliver(crew, turn.turn_id, "A page")
            await anext(event async for event in turn.events() if event.type == "tool_result")

        return deliver

    async with _waiting_turns(bench, "approval") as (crews, for_approvals):
        await _compare("a page", crews, page, 20)
    async with _waiting_turns(bench, "wait") as (crews, for_events):
        await _compare("to the newest", crews, partial(delivery, oldest=False), 100)
        await _compare("to the oldest", crews, partial(delivery, oldest=True), 100)
    show({"waiting for approvals": for_approvals, "waiting for events": for_events}, "MB")
    verdict("worker's memory, MB", max(for_approvals, for_events), 500)
    verdict("events / approvals", for_events / for_approvals, 1.0)
