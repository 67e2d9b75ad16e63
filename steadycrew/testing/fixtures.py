"""Pytest fixtures that run crews on real servers."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, closing
from pathlib import Path
from typing import Any

import pytest

from steadycrew.client.client import Client
from steadycrew.core.errors import UsageError
from steadycrew.crew.crew import Crew
from steadycrew.crew.loader import load_crew
from steadycrew.worker.local.servers import Servers, local_servers
from steadycrew.worker.worker import Worker


@pytest.fixture(scope="session")
def steadycrew_servers(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Servers]:
    """Temporal and Redis, with no data but that of this test run."""
    stack = AsyncExitStack()
    # The servers are started on a separate loop and thread, so this works with any async plugin, or none.
    with closing(asyncio.new_event_loop()) as loop, ThreadPoolExecutor(1) as thread:
        starting = stack.enter_async_context(local_servers(tmp_path_factory.mktemp("steadycrew")))
        yield thread.submit(loop.run_until_complete, starting).result()
        thread.submit(loop.run_until_complete, stack.aclose()).result()


@pytest.fixture
def serve_crew(steadycrew_servers: Servers) -> Callable[..., AbstractAsyncContextManager[Client]]:
    """Use it as `async with serve_crew(path, scripted=True) as client:`.

    It takes a `Crew` or the arguments of `load_crew`, and the worker's `lifespan` and `callbacks`.
    """

    @asynccontextmanager
    async def serve(crew: Crew | str | Path, **options: Any) -> AsyncIterator[Client]:
        temporal, redis = steadycrew_servers.temporal_address, steadycrew_servers.redis_url
        lifespan = options.pop("lifespan", None)
        callbacks = options.pop("callbacks", ())
        if isinstance(crew, Crew) and options:
            raise UsageError(f"The crew is loaded already. Pass {', '.join(options)} to load_crew.")
        loaded = crew if isinstance(crew, Crew) else load_crew(crew, **options)
        async with (
            Worker(loaded, temporal=temporal, redis=redis, lifespan=lifespan, callbacks=callbacks),
            await Client.connect(temporal, redis) as client,
        ):
            yield client

    return serve
