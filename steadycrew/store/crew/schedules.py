"""An index of a crew's schedules. Temporal's own list lags behind, and can't be searched by user."""

from __future__ import annotations

from steadycrew.core.wire.schedules import ScheduleEntry
from steadycrew.store import keys
from steadycrew.store.connection import Connection
from steadycrew.store.sealing.arguments import Clear


class ScheduleIndex:
    def __init__(self, connection: Connection, crew: str) -> None:
        self._redis = connection
        # A hash of `ScheduleEntry` by id.
        self._entries = keys.crew(crew) + "schedules"
        # A set: the ids of the crew file's schedules that were paused when a version without them came.
        self._paused = f"{self._entries}:paused"
        # The version of the crew whose file the schedules were last brought into step with.
        self._version = f"{self._entries}:version"

    async def claim(self, entry: ScheduleEntry) -> ScheduleEntry:
        """Add the entry unless its name is taken, and return the one that stands."""
        adding = ("HSETNX", self._entries, entry.id, Clear(entry.dumps()))
        _, stored = await self._redis.many([adding, ("HGET", self._entries, entry.id)])
        return ScheduleEntry.model_validate_json(stored) if stored else entry

    async def replace(self, entry: ScheduleEntry) -> None:
        await self._redis.do("HSET", self._entries, entry.id, Clear(entry.dumps()))

    async def all(self) -> list[ScheduleEntry]:
        stored = await self._redis.do("HGETALL", self._entries)
        return [ScheduleEntry.model_validate_json(stored[name]) for name in sorted(stored)]

    async def remove(self, entry: ScheduleEntry) -> None:
        await self._redis.do("HDEL", self._entries, entry.id)

    async def keep_pause(self, entry: ScheduleEntry, paused: bool) -> None:
        await self._redis.do("SADD" if paused else "SREM", self._paused, entry.id)

    async def was_paused(self, entry: ScheduleEntry) -> bool:
        return bool(await self._redis.do("SISMEMBER", self._paused, entry.id))

    async def version(self) -> str | None:
        version: str | None = await self._redis.do("GET", self._version)
        return version

    async def set_version(self, version: str) -> None:
        await self._redis.do("SET", self._version, Clear(version))
