"""Where a turn's time goes."""

import cProfile
import pstats
import re
import time
from collections import Counter

import redis.asyncio

from benchmarks.contestants import Contestant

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
    turns = [await contestant.prepare(earlier) for _ in range(2 * runs + 1)]
    await turns.pop()()
    async with redis.asyncio.from_url(redis_url) as server:
        requests, began = (await server.info("stats"))["total_reads_processed"], time.thread_time()
        for turn in turns[:runs]:
            await turn()
        milliseconds = (time.thread_time() - began) * 1000 / runs
        requests = ((await server.info("stats"))["total_reads_processed"] - requests) / runs
    with cProfile.Profile(time.thread_time) as profiler:
        for turn in turns[runs:]:
            await turn()
    shares: Counter[str] = Counter()
    for (file, _, function), (_, _, seconds, *_) in pstats.Stats(profiler).stats.items():
        words = re.findall(r"\w+", function if file == "~" else file.rpartition("site-packages")[2])
        shares[next((_PACKAGES[word] for word in words if word in _PACKAGES), "other")] += seconds
    listed = ", ".join(f"{name} {seconds / shares.total():.0%}" for name, seconds in shares.most_common())
    return f"{milliseconds:.0f} ms of the loop's CPU, and {requests:.0f} requests to Redis: {listed}"
