"""redis-py's clients, set up for `Connection`."""

from __future__ import annotations

import asyncio
from typing import Any

from redis.asyncio import BlockingConnectionPool, Redis, RedisCluster
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

REPLY_SECONDS = 15
_COMMAND_CONNECTIONS = 64
_UNLIMITED_CONNECTIONS = 100_000


def for_commands(url: str, *, cluster: bool) -> Any:
    if cluster:
        return RedisCluster.from_url(url, max_connections=_UNLIMITED_CONNECTIONS, **_options())
    pool = _pool(url, _COMMAND_CONNECTIONS)
    pool.connection_class = _sending_in_place(pool.connection_class)
    return Redis.from_pool(pool)


def for_notices(url: str) -> Redis:
    return Redis.from_pool(_pool(url, 1))


async def close_idle(client: Any) -> None:
    if isinstance(client, RedisCluster):
        await asyncio.gather(*(node.disconnect_free_connections() for node in client.get_nodes()))
    else:
        await client.connection_pool.disconnect(inuse_connections=False)


def _pool(url: str, connections: int) -> BlockingConnectionPool:
    # The wait in line has a limit too, since a silent server would make it very long.
    return BlockingConnectionPool.from_url(
        url, max_connections=connections, timeout=REPLY_SECONDS, **_options()
    )


def _options() -> dict[str, Any]:
    return {
        "decode_responses": True,
        "encoding_errors": "replace",  # So that a damaged value fails its own check, and not the whole reply.
        "protocol": 2,
        "socket_timeout": REPLY_SECONDS,
        "socket_connect_timeout": 3,
        "retry": Retry(NoBackoff(), 0),  # `Connection` does the retrying.
    }


def _sending_in_place(kind: type) -> type:
    """redis-py limits a send with `wait_for`. Before Python 3.12 that makes a task, which is slow."""

    class SendingInPlace(kind):  # type: ignore[misc]
        socket_timeout: float | None

        async def send_packed_command(self, *args: Any, **options: Any) -> None:
            seconds, self.socket_timeout = self.socket_timeout, None
            try:
                async with asyncio.timeout(seconds):
                    await super().send_packed_command(*args, **options)
            finally:
                self.socket_timeout = seconds

    return SendingInPlace
