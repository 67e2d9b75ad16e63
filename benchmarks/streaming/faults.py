"""What becomes of streaming turns when their worker dies, or is too busy to show that it is alive."""

import asyncio
import ctypes
import json
import random
import time
from statistics import median
from typing import Any

from benchmarks.measures import Bench, show, verdict
from benchmarks.streaming.model import asking_for
from benchmarks.streaming.rig import Rig, new_rig
from steadycrew import TurnHandle

_TURNS = 10
_BUSY_SECONDS = 8
# A reply this long streams for a minute.
_ENDLESS = 3000


async def recovery(bench: Bench) -> None:
    """From kill -9 until all of a worker's ten streaming turns have asked the model again"""
    async with new_rig(bench) as rig:
        crew = rig.write_crew("llm", routed=False)
        await rig.start_worker()
        for title, with_deputy in (("the process", False), ("its deputy too", True)):
            seconds = [await _kill(bench, rig, crew, with_deputy) for _ in range(bench.size(5))]
            show({f"{title}, median": median(seconds), f"{title}, longest": max(seconds)}, "s")
            verdict("median", median(seconds), 5.7)


async def _kill(bench: Bench, rig: Rig, crew: str, with_deputy: bool) -> float:
    victim, turns = rig.workers[-1].process, await _streaming_turns(bench, crew)
    await rig.start_worker()
    await asyncio.sleep(random.uniform(1, 2))
    calls, began = await rig.model_calls(), time.monotonic()
    for process in [*(victim.children() if with_deputy else ()), victim]:
        process.kill()
    while await rig.model_calls() < calls + len(turns):
        await asyncio.sleep(0.05)
    seconds = time.monotonic() - began
    await _cancel(turns)
    return seconds


async def busy(bench: Bench) -> None:
    """Ten streaming turns on a worker that is busy for 8 s, with an idle worker beside it"""
    for handler in (block_the_loop, keep_the_gil):
        hog, file = f"busy-{handler.__name__}".replace("_", "-"), bench.folder / "busy.yaml"
        agent = {"type": "custom", "handler": f"{__name__}:{handler.__name__}"}
        file.write_text(json.dumps({"name": hog, "agents": {"hog": agent}}))
        async with new_rig(bench) as rig:
            crew = rig.write_crew("llm", routed=False)
            await rig.start_worker(file)
            turns = await _streaming_turns(bench, crew)
            await rig.start_worker()
            await (await bench.client.send(hog, "Go")).result()
            await asyncio.sleep(_BUSY_SECONDS)
            # A reply that has ended meanwhile leads to a tool call, and to one more model call.
            events = [event.type for turn in turns async for event in turn.events(follow=False)]
            due = len(turns) + events.count("tool_result")
            verdict(f"repeated calls, {handler.__name__}", await rig.model_calls() - due, 0)
            await _cancel(turns)


async def block_the_loop(state: Any) -> str:
    time.sleep(_BUSY_SECONDS)
    return "Done"


async def keep_the_gil(state: Any) -> str:
    ctypes.PyDLL(None).sleep(_BUSY_SECONDS)
    return "Done"


async def _streaming_turns(bench: Bench, crew: str) -> list[TurnHandle]:
    turns = [await bench.client.send(crew, asking_for(_ENDLESS)) for _ in range(_TURNS)]
    for turn in turns:
        await anext(event async for event in turn.events() if event.type == "text")
    return turns


async def _cancel(turns: list[TurnHandle]) -> None:
    await asyncio.gather(*(turn.cancel() for turn in turns))
    await asyncio.gather(*(turn.result() for turn in turns), return_exceptions=True)
