"""What encryption adds to a turn's time."""

import os
from contextlib import AsyncExitStack
from functools import partial
from unittest import mock
from urllib.parse import urlsplit

from benchmarks.contestants import Steadycrew
from benchmarks.measures import Bench, interleaved, show, verdict
from steadycrew import Client
from steadycrew.core.keyring import VARIABLE, new_key


async def _contestant(stack: AsyncExitStack, bench: Bench, database: int, keys: str) -> Steadycrew:
    """Each has a database of its own, since all processes on one need the same keys."""
    temporal = bench.environment["TEMPORAL_ADDRESS"]
    redis = urlsplit(bench.environment["REDIS_URL"])._replace(path=f"/{database}").geturl()
    with mock.patch.dict(os.environ, {VARIABLE: keys}):
        crew = Steadycrew(await stack.enter_async_context(await Client.connect(temporal, redis)), local=False)
        crew.crew = f"bench-{database}"
        await crew.start(stack, bench.folder, temporal, redis)
    return crew


async def encryption(bench: Bench) -> None:
    """Turn latency with a key, against none"""
    async with AsyncExitStack() as stack:
        crews = {
            "in clear": await _contestant(stack, bench, 11, ""),
            "encrypted": await _contestant(stack, bench, 12, new_key()),
        }
        for earlier in (0, 200):
            makers = {name: partial(crew.prepare, earlier) for name, crew in crews.items()}
            figures = await interleaved(makers, bench.size(150))
            show(figures, "ms")
            verdict(f"with {earlier} earlier messages", figures["encrypted"] / figures["in clear"], 1.1)
