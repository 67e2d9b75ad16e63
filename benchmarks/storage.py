"""The room that a turn takes in Redis while it is kept, and what is left of it afterwards."""

import asyncio
import re
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import redis.asyncio

from benchmarks.kept import CountingModel
from benchmarks.measures import Bench, show, verdict
from steadycrew import Worker, load_crew

_CREW = "agents: {a: {tools: [benchmarks.kept:fetch]}}\npolicy: {tools: {fetch: {cost_usd: 0.01}}}\n"
_BRIEF = "limits: {retention_seconds: 5}\nsession: {ttl_seconds: 5}\n"
_EVERY = "retention: {audit_seconds: 5, spend_seconds: 5, history_seconds: 5, version_seconds: 5}\n"
_AT_ONCE = 10
_TENANTS, _TURNS_PER_USER = 10, 5
# Redis counts as settled once it hasn't shrunk for this long, which covers several passes of trimming.
_QUIET_SECONDS = 40
# What each key is counted as: the first whose pattern it matches.
_KINDS = {
    "the turn": r"\{turn:|:(once:|turns$|expiring$|index:turns)",
    "its session": r"\{session:|:index:sessions",
    "its audit event": r"\}:(audit|index:audit)",
    "indexes for deleting": r"\{user:|:trail:|\}:tenants",
    "spend reports": r"\}:report",
    "the crew": "",
}


async def _sizes(server: redis.asyncio.Redis, others: set[str]) -> Counter[str]:
    sizes = Counter(dict.fromkeys(_KINDS, 0))
    for key in set(await server.keys()) - others:
        kind = next(kind for kind, pattern in _KINDS.items() if re.search(pattern, key))
        sizes[kind] += await server.memory_usage(key, samples=0) or 0
    return sizes


@asynccontextmanager
async def _after_turns(bench: Bench, name: str, settings: str, turns: int) -> AsyncIterator[None]:
    """Each turn has a session of its own, a tool's result of 1 kB and a reply of 1 kB."""
    folder = bench.folder / f"storage-{name}"
    folder.mkdir()
    (folder / "crew.yaml").write_text(_CREW + settings)
    limiter = asyncio.Semaphore(_AT_ONCE)

    async def run(number: int) -> None:
        user = number // _TURNS_PER_USER
        ids = {"user_id": f"customer-{user}", "tenant_id": f"tenant-{user % _TENANTS}"}
        async with limiter:
            sent = await bench.client.send(folder.name, "1", context={"result": 1000, "slot": 0}, **ids)
            await sent.result()

    crew = load_crew(folder, model=CountingModel())
    async with Worker(crew, temporal=bench.temporal, redis=bench.environment["REDIS_URL"]):
        await asyncio.gather(*map(run, range(turns)))
        await asyncio.sleep(5)  # For the lists to catch up.
        yield


async def _settled(server: redis.asyncio.Redis, others: set[str]) -> Counter[str]:
    sizes, shrank_at = await _sizes(server, others), time.monotonic()
    while time.monotonic() - shrank_at < _QUIET_SECONDS:
        await asyncio.sleep(2)
        before, sizes = sizes, await _sizes(server, others)
        if sizes.total() < before.total() - 200:
            shrank_at = time.monotonic()
    return sizes


async def storage(bench: Bench) -> None:
    """Redis's memory for each turn: while it is kept, and afterwards"""
    turns, totals = bench.size(1000), {}
    runs = {
        "kept": ("While all is kept", ""),
        "expired": ("Once turns and sessions have expired, with no `retention`", _BRIEF),
        "trimmed": ("With every retention set", _BRIEF + _EVERY),
    }
    async with redis.asyncio.from_url(bench.environment["REDIS_URL"], decode_responses=True) as server:
        for name, (title, settings) in runs.items():
            others = set(await server.keys())
            async with _after_turns(bench, name, settings, turns):
                sizes = await (_settled if settings else _sizes)(server, others)
            totals[name] = sizes.total()
            print(f" {title}: {totals[name]:,} B in all, after {turns:,} turns")
            show({kind: size / turns for kind, size in sizes.items()}, "B a turn")
    verdict("left with every retention set, relative to all kept", totals["trimmed"] / totals["kept"], 0.01)
