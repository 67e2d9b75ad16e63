"""One Pub/Sub connection, which hears when a stream has a new entry.

Whoever adds to a stream publishes an empty message, a notice, on the channel of the same name. A cluster
passes it on to all of its nodes, so one connection to any of them hears of every stream.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from contextvars import Context

import structlog
from redis.asyncio import Redis
from redis.asyncio.client import PubSub

from steadycrew.core.secrets import describe
from steadycrew.store.cancels import keeping_cancels
from steadycrew.store.transient import is_transient

log = structlog.get_logger("steadycrew")

# After this much silence we send a PING. After as much again, the connection counts as broken.
_SILENCE_SECONDS = 10.0
_RECONNECT_SECONDS = 1.0
_RETRY_REFUSED_SECONDS = 300.0


class Notices:
    """Calls `on_notice(stream)` when a watched stream may have grown. A notice can be lost."""

    def __init__(self, client: Redis, on_notice: Callable[[str], None]) -> None:
        self._client = client
        self._on_notice = on_notice
        self._watched: set[str] = set()
        self._changed = asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    def watch(self, stream: str) -> None:
        self._watched.add(stream)
        self._changed.set()
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._stay_connected(), context=Context())

    def forget(self, stream: str) -> None:
        """The connection is closed when the last stream is forgotten."""
        self._watched.discard(stream)
        self._changed.set()

    async def close(self) -> None:
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])
        await self._client.aclose()

    async def _stay_connected(self) -> None:
        while self._watched:
            try:
                async with self._client.pubsub() as pubsub:
                    await self._keep_subscribed(pubsub)
            except Exception as error:
                if is_transient(error):
                    await asyncio.sleep(_RECONNECT_SECONDS)
                    continue
                log.warning(
                    "Redis refuses Pub/Sub, so events are polled for and come later."
                    " Allow its user +@pubsub and the channels &sc1:*",
                    cause=describe(error),
                )
                await asyncio.sleep(_RETRY_REFUSED_SECONDS)

    async def _keep_subscribed(self, pubsub: PubSub) -> None:
        """Subscribe and unsubscribe as the watched streams change, until there are none."""
        with keeping_cancels():
            await pubsub.connect()  # type: ignore[no-untyped-call]
        receiving = asyncio.create_task(self._receive(pubsub))
        receiving.add_done_callback(lambda _: self._changed.set())
        subscribed: set[str] = set()
        try:
            while self._watched and not receiving.done():
                self._changed.clear()
                added, removed = self._watched - subscribed, subscribed - self._watched
                subscribed = set(self._watched)
                with keeping_cancels():
                    if added:
                        await pubsub.subscribe(*added)
                    if removed:
                        await pubsub.unsubscribe(*removed)
                await self._changed.wait()
        finally:
            receiving.cancel()
            (outcome,) = await asyncio.gather(receiving, return_exceptions=True)
        if isinstance(outcome, Exception):
            raise outcome

    async def _receive(self, pubsub: PubSub) -> None:
        has_pinged = False
        while True:
            with keeping_cancels():
                message = await pubsub.get_message(timeout=_SILENCE_SECONDS)
                if message is None:
                    if has_pinged:
                        raise TimeoutError
                    await pubsub.ping()
            has_pinged = message is None
            # A subscription that has just begun counts as a notice, since one may have been missed before it.
            if message and message["type"] in ("message", "subscribe"):
                self._on_notice(message["channel"])
