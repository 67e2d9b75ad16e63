"""The measures. Each prints its figures, then its ratio beside the target."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

import temporalio.client

from benchmarks.contestants import Contestant, Steadycrew, SteadycrewGraph
from benchmarks.profiling import profile_turns
from steadycrew import Client

OURS, LOCAL, PLUGIN = "steadycrew", "steadycrew, local steps", "temporalio-langgraph"
_AT_ONCE = 20


@dataclass
class Bench:
    """`scale` shrinks every size, for a quick look."""

    contestants: Sequence[Contestant]
    ours: Steadycrew
    client: Client
    temporal: temporalio.client.Client
    folder: Path
    environment: dict[str, str]
    scale: float

    def size(self, full: int) -> int:
        return max(2, round(full * self.scale))


def show(figures: dict[str, float], unit: str) -> None:
    for name, figure in figures.items():
        print(f"  {name:<28}{figure:>10,.1f} {unit}")


def verdict(what: str, ratio: float, target: float, *, at_least: bool = False) -> None:
    met = ratio >= target if at_least else ratio <= target
    print(
        f"  {what}: {ratio:.3g} (target {'≥' if at_least else '≤'} {target:.3g}):"
        f" {'met' if met else 'MISSED'}"
    )


async def timed(work: Callable[[], Awaitable[Any]]) -> float:
    began = time.perf_counter()
    await work()
    return (time.perf_counter() - began) * 1000


async def medians(
    measures: dict[str, Callable[[], Awaitable[float]]], runs: int, warm_up: int = 0
) -> dict[str, float]:
    """The median figure of each. They take turns, so that they share the machine's moods.

    The order is random, since each leaves the servers some work that slows the next.
    """
    samples: dict[str, list[float]] = {name: [] for name in measures}
    for _ in range(warm_up + runs):
        for name, measure in random.sample(list(measures.items()), len(measures)):
            samples[name].append(await measure())
    return {name: median(figures[warm_up:]) for name, figures in samples.items()}


async def interleaved(
    makers: dict[str, Callable[[], Awaitable[Any]]], runs: int, warm_up: int = 3
) -> dict[str, float]:
    """The median milliseconds of the work that each maker prepares."""

    async def time_one(make: Callable[[], Awaitable[Any]]) -> float:
        return await timed(await make())

    return await medians({name: partial(time_one, make) for name, make in makers.items()}, runs, warm_up)


async def _latency(
    contestants: Sequence[Contestant], earlier: int, runs: int, target: float
) -> dict[str, float]:
    figures = await interleaved({one.name: partial(one.prepare, earlier) for one in contestants}, runs)
    show(figures, "ms")
    verdict("steadycrew / plugin", figures[OURS] / figures[PLUGIN], target)
    print(f"  with local steps: {figures[LOCAL] / figures[PLUGIN]:.3g}")
    return figures


async def latency(bench: Bench) -> None:
    """Turn latency, new session"""
    graph, servers = SteadycrewGraph(bench.client), bench.environment
    async with AsyncExitStack() as stack:
        await graph.start(stack, bench.folder, servers["TEMPORAL_ADDRESS"], servers["REDIS_URL"])
        figures = await _latency([*bench.contestants, graph], 0, bench.size(40), 0.75)
    verdict("graph agent / plugin", figures[graph.name] / figures[PLUGIN], 1.1)


async def long_session(bench: Bench) -> None:
    """Turn latency, 200 earlier messages of 1 kB"""
    await _latency(bench.contestants, 200, bench.size(40), 0.6)


async def run_all(turns: Sequence[Callable[[], Awaitable[Any]]]) -> None:
    gate = asyncio.Semaphore(_AT_ONCE)

    async def one(turn: Callable[[], Awaitable[Any]]) -> None:
        async with gate:
            await turn()

    await asyncio.gather(*map(one, turns))


async def throughput(bench: Bench) -> None:
    """Turns a second, new sessions, 20 at a time"""
    count = bench.size(100)

    async def batch(one: Contestant) -> Callable[[], Awaitable[None]]:
        return partial(run_all, [await one.prepare() for _ in range(count)])

    times = await interleaved({one.name: partial(batch, one) for one in bench.contestants}, 5, warm_up=1)
    figures = {name: 1000 * count / milliseconds for name, milliseconds in times.items()}
    show(figures, "/s")
    verdict("steadycrew / plugin", figures[OURS] / figures[PLUGIN], 1.2, at_least=True)
    print(f"  with local steps: {figures[LOCAL] / figures[PLUGIN]:.3g}")


async def history(bench: Bench) -> None:
    """History after 100 steps of 1 kB"""
    sizes = {}
    for one in bench.contestants:
        if one.name in (OURS, PLUGIN):
            workflow = bench.temporal.get_workflow_handle(await (await one.prepare(rounds=49))())
            events = (await workflow.fetch_history()).events
            assert not events[0].workflow_execution_started_event_attributes.continued_execution_run_id
            sizes[one.name] = sum(event.ByteSize() for event in events) / 1000
    show(sizes, "kB")
    verdict("steadycrew / plugin", sizes[OURS] / sizes[PLUGIN], 1 / 20)


async def long_turn(bench: Bench) -> None:
    """A turn of 5,000 steps, by tenths"""
    turn_id = await bench.ours.turn(None, bench.size(2500) - 1)
    events = [event async for event in bench.client.turn(turn_id).events() if event.type == "tool_result"]
    times, tenth = [int(event.id.partition("-")[0]) for event in events], len(events) // 10
    per_step = [
        (later - earlier) / (2 * tenth) for earlier, later in pairwise([*times[::tenth][:10], times[-1]])
    ]
    print("  ms a step:", " ".join(f"{figure:.0f}" for figure in per_step))
    verdict("slowest / fastest", max(per_step) / min(per_step), 1.5)


async def old_session(bench: Bench) -> None:
    """Turn 2,000 of a session against turn 20"""
    old = await bench.ours.session_of(bench.size(2000) - 1)

    async def on_old() -> Any:
        return partial(bench.ours.turn, old, 1)

    async def on_young() -> Any:
        return partial(bench.ours.turn, await bench.ours.session_of(19), 1)

    figures = await interleaved({"turn 20": on_young, "turn 2,000": on_old}, bench.size(15))
    show(figures, "ms")
    verdict("old / young", figures["turn 2,000"] / figures["turn 20"], 1.2)


async def profile(bench: Bench) -> None:
    """Where a turn's time goes"""
    for earlier in (0, 200):
        for one in (one for one in bench.contestants if one.name in (OURS, PLUGIN)):
            found = await profile_turns(one, earlier, bench.size(15), bench.environment["REDIS_URL"])
            print(f"  {one.name}, {earlier} earlier messages: {found}")
