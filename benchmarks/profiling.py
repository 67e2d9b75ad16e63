"""Where a turn's time goes."""

import cProfile
import pstats
import re
import time
from collections import Counter
from statistics import mean

import redis.asyncio

from benchmarks.contestants import Contestant
from benchmarks.redis_requests import MOST_REQUESTS, requests_of

_PACKAGES = {
    "steadycrew": "steadycrew",
    "redis": "redis-py",
    "temporalio": "Temporal's SDK",
    "langchain_core": "LangChain",
    "langgraph": "LangChain",
    "pydantic": "Pydantic",
    "pydantic_core": "Pydantic",
    "asyncio": "asyncio",
}


async def profile_turns(contestant: Contestant, earlier: int, runs: int, redis_url: str) -> str:
    """The event loop's CPU time, which every step waits for, and its shares by package."""
    turns = [await contestant.prepare(earlier) for _ in range(3 * runs + 1)]
    await turns.pop()()
    async with redis.asyncio.from_url(redis_url) as server:
        reads, began = (await server.info("stats"))["total_reads_processed"], time.thread_time()
        for turn in turns[:runs]:
            await turn()
        milliseconds = (time.thread_time() - began) * 1000 / runs
        reads = ((await server.info("stats"))["total_reads_processed"] - reads) / runs
    requests = mean([await requests_of(turn) for turn in turns[runs : 2 * runs]])
    with cProfile.Profile(time.thread_time) as profiler:
        for turn in turns[2 * runs :]:
            await turn()
    shares: Counter[str] = Counter()
    for (file, _, function), (_, _, seconds, *_) in pstats.Stats(profiler).stats.items():
        words = re.findall(r"\w+", function if file == "~" else file.rpartition("site-packages")[2])
        shares[next((_PACKAGES[word] for word in words if word in _PACKAGES), "other")] += seconds
    listed = ", ".join(f"{name} {seconds / shares.total():.0%}" for name, seconds in shares.most_common())
    found = f"{milliseconds:.0f} ms of the loop's CPU: {listed}"
    if requests:
        found += (
            f"\n    requests to Redis ({reads:.0f} reads by Redis, with the workers' chores): {requests:.1f}"
        )
    if requests and not earlier:
        found += f" (target ≤ {MOST_REQUESTS}): {'met' if requests <= MOST_REQUESTS else 'MISSED'}"
    return found
