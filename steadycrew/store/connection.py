"""A connection to Redis or Redis Cluster that waits out outages."""

from __future__ import annotations

import asyncio
import hashlib
import math
import re
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from contextvars import ContextVar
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
# Refusals that pass with time. Words may come before the error's code: redis-py's own in a pipeline, and
# before Redis 7 the place in a script. Redis refuses only a script's first write, so none is left half done.
_PASSING_REPLY = re.compile(
    r"(^|caused error: \W*|@user_script: ?\d+: -)(BUSY|MISCONF|MASTERDOWN|NOREPLICAS|OOM|READONLY) "
)
_COMMAND_CONNECTIONS = 64
_UNBOUNDED = 100_000
_LONGEST_PAUSE = 1.0
_WARN_AFTER, _WARN_EVERY = 1.0, 15.0
# Time for every command that was waiting, in any process, to have been sent again.
_HEAD_START = 3 * _LONGEST_PAUSE

_last_after_outage: ContextVar[bool] = ContextVar("steadycrew_last_after_outage", default=False)


@contextmanager
def last_after_outage() -> Iterator[None]:
    """After an outage, commands in this block wait until those that it held up have gone through."""
    token = _last_after_outage.set(True)
    try:
        yield
    finally:
        _last_after_outage.reset(token)


@contextmanager
def _keeping_cancels() -> Iterator[None]:
    """redis-py sends under `asyncio.wait_for`, which before Python 3.12 can swallow a cancel."""
    task = asyncio.current_task()
    assert task is not None
    before = task.cancelling()
    try:
        yield
    finally:
        if task.cancelling() > before:
            raise asyncio.CancelledError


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


async def _close_idle(client: Any) -> None:
    if isinstance(client, RedisCluster):
        await asyncio.gather(*(node.disconnect_free_connections() for node in client.get_nodes()))
    else:
        await client.connection_pool.disconnect(inuse_connections=False)


def _remedy(cause: str) -> str:
    if "maxmemory" in cause:
        return "It is full: raise its maxmemory, or delete sessions that you no longer need."
    return "Start it, or correct REDIS_URL. `steadycrew up` runs local servers."


class Connection:
    def __init__(self, url: str, *, cluster: bool, patience: float | None) -> None:
        self.address = urlsplit(url).netloc.rpartition("@")[2]
        self._url = url
        self._cluster = cluster
        self._patience = patience
        self._redis = _client(url, cluster=cluster, connections=_COMMAND_CONNECTIONS)
        # Blocking reads have their own pool, so that readers can never starve a turn.
        self._readers = _client(url, cluster=cluster, connections=_UNBOUNDED)
        self._reading = self._most_reading = 0
        # Rises whenever Redis may have restarted or failed over, and so may have lost its newest writes.
        self.interruptions = 0
        self._scripts_run: set[str] = set()
        self._away = False
        self._back_at = self._warned_at = -math.inf

    @classmethod
    async def open(cls, url: str, *, patience: float | None) -> Connection:
        try:
            probe = cls(url, cluster=False, patience=0)
        except ValueError as error:
            raise UsageError(f"REDIS_URL must look like redis://host:6379/0 ({describe(error)}).") from None
        try:
            cluster = await probe._is_cluster()
        finally:
            await probe.close()
        try:
            return cls(url, cluster=cluster, patience=patience)
        except exceptions.RedisClusterException as error:
            raise UsageError(
                f"REDIS_URL is a Redis Cluster, so it must look like redis://host:6379/0 ({describe(error)})."
            ) from None

    async def _is_cluster(self) -> bool:
        if info := await self.report("INFO", "cluster"):
            return bool(info.get("cluster_enabled"))
        try:  # Some hosts refuse INFO.
            return bool(await self.do("CLUSTER", "SLOTS"))
        except exceptions.ResponseError:
            return False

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
        ran_before = script in self._scripts_run
        try:
            answer = await self.do("EVALSHA", _sha(script), len(keys), *keys, *args)
        except exceptions.NoScriptError:
            self.interruptions += ran_before  # A restart empties the script cache.
            answer = await self.do("EVAL", script, len(keys), *keys, *args)
        self._scripts_run.add(script)
        return answer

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
        """Hold this around `wait_for_entries`. Idle connections close each time half the readers leave."""
        self._reading += 1
        self._most_reading = max(self._most_reading, self._reading)
        try:
            yield
        finally:
            self._reading -= 1
            if self._reading <= self._most_reading // 2:
                self._most_reading = self._reading
                await _close_idle(self._readers)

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
                with _keeping_cancels():
                    if _last_after_outage.get():
                        await self._wait_for_delayed_commands()
                    answer = await attempt()
            except (*_PASSING, exceptions.ResponseError) as error:
                if not isinstance(error, _PASSING) and not _PASSING_REPLY.search(str(error)):
                    raise
                cause = describe(error)
                if isinstance(error, exceptions.ReadOnlyError) or "READONLY " in cause:
                    # After a failover the address leads to the new primary, but open connections don't.
                    await _close_idle(self._redis)
            else:
                self._note_answer()
                return answer
            self._away = True
            self.interruptions += 1
            if time.monotonic() > max(began + _WARN_AFTER, self._warned_at + _WARN_EVERY):
                self._warned_at = time.monotonic()
                log.warning("waiting for Redis", address=self.address, cause=cause)
            if patience is not None and time.monotonic() - began >= patience:
                raise ServerError(f"Can't use Redis at {self.address} ({cause}). {_remedy(cause)}")
            await asyncio.sleep(pause)
            pause = min(2 * pause or 0.05, _LONGEST_PAUSE)

    async def _wait_for_delayed_commands(self) -> None:
        while self._away or time.monotonic() < self._back_at + _HEAD_START:
            await self._redis.ping()
            self._note_answer()
            await asyncio.sleep(self._back_at + _HEAD_START - time.monotonic())

    def note_outage(self) -> None:
        """For one that was seen on another connection, while this one may have been idle."""
        self._back_at = time.monotonic()

    def _note_answer(self) -> None:
        if self._away:
            self._away, self._back_at = False, time.monotonic()
