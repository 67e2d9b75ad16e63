"""A connection to Redis or Redis Cluster that waits out outages."""

from __future__ import annotations

import asyncio
import hashlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from functools import cache
from typing import Any
from urllib.parse import urlsplit

import structlog
from redis import exceptions
from redis.asyncio import BlockingConnectionPool, Redis, RedisCluster
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from steadycrew.core.errors import ServerError, UsageError
from steadycrew.core.secrets import describe

log = structlog.get_logger("steadycrew")

# Lua that many scripts start with: the server's clock, in seconds.
NOW = "local clock = redis.call('TIME'); local now = clock[1] + clock[2] / 1e6\n"

_PASSING = (
    exceptions.ConnectionError,
    exceptions.TimeoutError,
    exceptions.ReadOnlyError,
    exceptions.OutOfMemoryError,
    exceptions.TryAgainError,
    exceptions.ClusterError,
    exceptions.RedisClusterException,
    OSError,
)
_PASSING_REPLIES = ("BUSY", "MISCONF", "MASTERDOWN", "NOREPLICAS", "OOM", "READONLY")
_COMMAND_CONNECTIONS = 64
_UNBOUNDED = 100_000


@cache
def _sha(script: str) -> str:
    return hashlib.sha1(script.encode(), usedforsecurity=False).hexdigest()


def _client(url: str, *, cluster: bool, connections: int) -> Any:
    options: dict[str, Any] = {
        "decode_responses": True,
        "protocol": 2,
        "socket_timeout": 15,
        "socket_connect_timeout": 3,
        "retry": Retry(NoBackoff(), 0),
    }
    if cluster:
        return RedisCluster.from_url(url, max_connections=_UNBOUNDED, **options)
    pool = BlockingConnectionPool.from_url(url, max_connections=connections, timeout=None, **options)
    return Redis.from_pool(pool)


class Connection:
    def __init__(self, url: str, *, cluster: bool, patience: float | None) -> None:
        self.address = urlsplit(url).netloc.rpartition("@")[2]
        self._url = url
        self._cluster = cluster
        self._patience = patience
        self._redis = _client(url, cluster=cluster, connections=_COMMAND_CONNECTIONS)
        # Blocking reads have their own pool, so that readers can never starve a turn.
        self._readers = _client(url, cluster=cluster, connections=_UNBOUNDED)
        self._reading = 0

    @classmethod
    async def open(cls, url: str, *, patience: float | None) -> Connection:
        try:
            probe = cls(url, cluster=False, patience=0)
        except ValueError as error:
            raise UsageError(f"REDIS_URL must look like redis://host:6379/0 ({describe(error)}).") from None
        try:
            cluster = bool((await probe.do("INFO", "cluster")).get("cluster_enabled"))
        except exceptions.ResponseError:  # Some hosts refuse INFO.
            cluster = False
        finally:
            await probe.close()
        return cls(url, cluster=cluster, patience=patience)

    def twin(self) -> Connection:
        """The same server, for use on another event loop."""
        return Connection(self._url, cluster=self._cluster, patience=self._patience)

    async def close(self) -> None:
        await self._redis.aclose()
        await self._readers.aclose()

    async def do(self, *command: Any) -> Any:
        return await self._patiently(lambda: self._redis.execute_command(*command), self._patience)

    async def many(self, commands: Sequence[Sequence[Any]]) -> list[Any]:
        """Send the commands together. They are not one transaction."""

        async def send() -> Any:
            pipeline = self._redis.pipeline(transaction=False)
            for command in commands:
                pipeline.execute_command(*command)
            return await pipeline.execute()

        return list(await self._patiently(send, self._patience)) if commands else []

    async def lua(self, script: str, keys: Sequence[str], *args: Any) -> Any:
        try:
            return await self.do("EVALSHA", _sha(script), len(keys), *keys, *args)
        except exceptions.NoScriptError:
            return await self.do("EVAL", script, len(keys), *keys, *args)

    async def report(self, *command: str) -> dict[str, Any]:
        """The answer to INFO or CONFIG GET, or nothing where the host refuses the command."""
        try:
            answer = await self.do(*command)
        except exceptions.ResponseError:
            return {}
        nodes = [value for value in answer.values() if isinstance(value, dict)] if self._cluster else []
        return dict(nodes[0] if nodes and len(nodes) == len(answer) else answer)

    @asynccontextmanager
    async def reading(self) -> AsyncIterator[None]:
        """Hold this around `wait_for_entries`. The last reader to leave closes the idle connections."""
        self._reading += 1
        try:
            yield
        finally:
            self._reading -= 1
            if not self._reading and not self._cluster:
                await self._readers.connection_pool.disconnect(inuse_connections=False)

    async def wait_for_entries(
        self, stream: str, after: str, seconds: float
    ) -> list[tuple[str, dict[str, str]]]:
        block = max(1, int(seconds * 1000))
        found = await self._patiently(lambda: self._readers.xread({stream: after}, 500, block), None)
        return list(found[0][1]) if found else []

    async def _patiently(self, attempt: Callable[[], Awaitable[Any]], patience: float | None) -> Any:
        began, pause = time.monotonic(), 0.0
        while True:
            try:
                return await attempt()
            except (*_PASSING, exceptions.ResponseError) as error:
                if not isinstance(error, _PASSING) and not str(error).startswith(_PASSING_REPLIES):
                    raise
                cause = describe(error)
            if patience is not None and time.monotonic() - began >= patience:
                raise ServerError(
                    f"Can't use Redis at {self.address} ({cause}). Start it, or correct REDIS_URL."
                    " `steadycrew up` runs local servers."
                )
            if pause == 0.8:
                log.warning("waiting for Redis", address=self.address, cause=cause)
            await asyncio.sleep(pause)
            pause = min(2 * pause or 0.05, 1.0)
