"""What a streaming turn costs, and how a worker bears many of them."""

import time
from functools import partial
from statistics import median

from benchmarks.measures import Bench, medians, show, verdict
from benchmarks.streaming.histories import tally
from benchmarks.streaming.model import CALLS_A_TURN, own_seconds
from benchmarks.streaming.rig import AGENTS, Outcome, Rig, new_rig

_TOKENS = 250
_PLAIN = "plain LangGraph"


async def streaming(bench: Bench) -> None:
    """Streaming turns: three replies of 250 tokens, at 50 a second"""
    count, tokens = bench.size(10), bench.size(_TOKENS)
    async with new_rig(bench) as rig:
        plain = await rig.plain_figures(1, 1)
        routed = {kind: rig.write_crew(kind) for kind in AGENTS}
        alone = {kind: rig.write_crew(kind, routed=False) for kind in AGENTS}
        await rig.start_worker()
        for crew in routed.values():
            await _warm_up(rig, crew)

        print("  Added before the first token, for one agent on an idle worker")
        show({_PLAIN: plain["first_token"]}, "ms")
        for kind, crew in alone.items():
            waits = [await rig.first_token_ms(crew) for _ in range(1 + bench.size(9))]
            show({f"{kind} agent": median(waits[1:])}, "ms")

        await _cpu(rig, routed, count, tokens, bench.size(5))
        for kind, crew in routed.items():
            print(f"  A turn of the {kind} agent, {count} at once")
            await _cost(bench, rig, crew, count, tokens)
        await _crowd(rig, routed["llm"], bench.size(50), tokens)


async def overload(bench: Bench) -> None:
    """400 streaming turns at once"""
    for workers, title in ((1, "One worker"), (2, "Two workers")):
        async with new_rig(bench) as rig:
            crew = rig.write_crew("llm")
            for _ in range(workers):
                await rig.start_worker()
            await _warm_up(rig, crew)
            print(f"  {title}")
            await _flood(bench, rig, crew, bench.size(400), bench.size(_TOKENS))


async def _checked_turns(rig: Rig, crew: str, count: int, tokens: int) -> list[Outcome]:
    outcomes = await rig.turns(crew, count, tokens)
    assert all(one.is_right for one in outcomes)
    return outcomes


async def _warm_up(rig: Rig, crew: str) -> None:
    await _checked_turns(rig, crew, 4 * len(rig.workers), 2)


async def _cpu(rig: Rig, crews: dict[str, str], count: int, tokens: int, batches: int) -> None:
    """One batch's figure varies by a quarter, so the systems take turns at several."""
    [worker] = rig.workers

    async def plain() -> float:
        return float((await rig.plain_figures(count, tokens))["cpu"])

    async def ours(crew: str) -> float:
        before = worker.cpu_ms()
        await _checked_turns(rig, crew, count, tokens)
        return (worker.cpu_ms() - before) / count

    print(f"  CPU for a turn, {count} at once")
    cpu = await medians({_PLAIN: plain, **{kind: partial(ours, crews[kind]) for kind in crews}}, batches)
    show(cpu, "ms")
    for kind in crews:
        verdict(f"{kind} agent / {_PLAIN}", cpu[kind] / cpu[_PLAIN], 0.6)


async def _cost(bench: Bench, rig: Rig, crew: str, count: int, tokens: int) -> None:
    [worker] = rig.workers
    heartbeats, requests = await worker.heartbeats(), await rig.redis_requests()
    outcomes = await _checked_turns(rig, crew, count, tokens)
    requests, heartbeats = await rig.redis_requests() - requests, await worker.heartbeats() - heartbeats

    found = await tally(bench.temporal, [one.turn_id for one in outcomes])
    show({"Redis requests": requests / count, "local activities": found.local_activities / count}, "")
    actions = {**found.actions, "activity heartbeats": heartbeats}
    show({name: number / count for name, number in actions.items()}, "actions")
    verdict("billable actions", sum(actions.values()) / count, 10)


async def _crowd(rig: Rig, crew: str, count: int, tokens: int) -> None:
    print(f"  {count} turns at once")
    outcomes = await _checked_turns(rig, crew, count, tokens)
    seconds, own = [one.seconds for one in outcomes], own_seconds(tokens)
    show({"the model's own time": own, "median": median(seconds), "slowest": max(seconds)}, "s")
    verdict("median / the model's own time", median(seconds) / own, 1.25)


async def _flood(bench: Bench, rig: Rig, crew: str, count: int, tokens: int) -> None:
    calls, earlier = await rig.model_calls(), [await one.model_calls() for one in rig.workers]
    began = time.monotonic()
    outcomes = await rig.turns(crew, count, tokens)
    elapsed, finished = time.monotonic() - began, sum(one.is_right for one in outcomes)
    calls = await rig.model_calls() - calls

    seconds = [one.seconds for one in outcomes]
    show({"median": median(seconds), "slowest": max(seconds)}, "s")
    show({"turns": finished / elapsed}, "/s")
    for number, (worker, before) in enumerate(zip(rig.workers, earlier, strict=True), 1):
        show(
            {f"worker {number}": 100 * (await worker.model_calls() - before) / calls}, "% of the model calls"
        )
        show({f"worker {number}": worker.megabytes()}, "MB")
    found = await tally(bench.temporal, [one.turn_id for one in outcomes])
    show({"workflow task timeouts": found.task_timeouts}, "")
    verdict("turns that finished", finished, count, at_least=True)
    verdict("retries", found.retries, 0)
    verdict("repeated model calls", max(0, calls - CALLS_A_TURN * count), 0)
