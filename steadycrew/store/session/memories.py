"""A user's memories, by key. With no user, they are the session's."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Sequence
from datetime import UTC, datetime

from steadycrew.core import limits
from steadycrew.core.errors import LimitError
from steadycrew.core.wire.data import Memory
from steadycrew.core.wire.records import Owner
from steadycrew.store import keys
from steadycrew.store.connection import Connection

_PUT = """
if redis.call('HLEN', KEYS[1]) >= tonumber(ARGV[5]) and redis.call('HEXISTS', KEYS[1], ARGV[1]) == 0 then
  return 0
end
redis.call('HSET', KEYS[1], ARGV[1], ARGV[2])
redis.call('ZADD', KEYS[2], ARGV[3], ARGV[1])
redis.call('HDEL', KEYS[3], ARGV[1])
if ARGV[4] ~= '' then redis.call('HSET', KEYS[3], ARGV[1], ARGV[4]) end
return 1
"""

_ADD_VECTOR = """
if redis.call('HGET', KEYS[1], ARGV[1]) == ARGV[2] then redis.call('HSET', KEYS[3], ARGV[1], ARGV[3]) end
"""

# Only the version that was seen goes, so that dropping an expired memory never takes its successor.
_DELETE = """
for i = 1, #ARGV, 2 do
  local stored = redis.call('HGET', KEYS[1], ARGV[i])
  if stored and cjson.decode(stored).created_at == ARGV[i + 1] then
    redis.call('HDEL', KEYS[1], ARGV[i])
    redis.call('ZREM', KEYS[2], ARGV[i])
    redis.call('HDEL', KEYS[3], ARGV[i])
  end
end
"""


class Memories:
    def __init__(self, connection: Connection, owner: Owner) -> None:
        self._redis = connection
        self._keys = [
            keys.long_term(owner) + part for part in ("memories", "memories:rank", "memories:vectors")
        ]

    async def put(self, memory: Memory, vector: Sequence[float] | None = None) -> None:
        # By importance, and among equals the newest first.
        rank = round(memory.importance * 1000) * 1e10 + memory.created_at.timestamp()
        arguments = (memory.key, memory.dumps(), rank, json.dumps(vector) if vector else "", limits.MEMORIES)
        if not await self._redis.lua(_PUT, self._keys, *arguments):
            if len(await self.all()) >= limits.MEMORIES:
                raise LimitError(f"There are {limits.MEMORIES:,} memories already. Delete some first.")
            await self._redis.lua(_PUT, self._keys, *arguments)

    async def get(self, key: str) -> Memory | None:
        return next(iter(await self._live([await self._redis.do("HGET", self._keys[0], key)])), None)

    async def all(self) -> list[Memory]:
        """The most important first."""
        memories = await self._live(await self._redis.do("HVALS", self._keys[0]))
        return sorted(memories, key=lambda memory: (memory.importance, memory.created_at), reverse=True)

    async def top(self, count: int) -> list[Memory]:
        names = await self._redis.do("ZREVRANGE", self._keys[1], 0, count - 1) if count else []
        memories = await self._live(await self._redis.do("HMGET", self._keys[0], *names)) if names else []
        return memories if len(memories) == len(names) else (await self.all())[:count]

    async def add_vector(self, memory: Memory, vector: Sequence[float]) -> None:
        await self._redis.lua(_ADD_VECTOR, self._keys, memory.key, memory.dumps(), json.dumps(vector))

    async def vectors(self) -> dict[str, list[float]]:
        stored = await self._redis.do("HGETALL", self._keys[2])
        return await asyncio.to_thread(lambda: {key: json.loads(vector) for key, vector in stored.items()})

    async def delete(self, memories: Sequence[Memory]) -> None:
        if memories:
            pairs = [part for memory in memories for part in (memory.key, memory.wire()["created_at"])]
            await self._redis.lua(_DELETE, self._keys, *pairs)

    async def _live(self, stored: Sequence[str | None]) -> list[Memory]:
        now = datetime.now(UTC)
        memories = [Memory.model_validate_json(text) for text in stored if text]
        expired = {
            memory.key: memory for memory in memories if memory.expires_at and memory.expires_at <= now
        }
        await self.delete(list(expired.values()))
        return [memory for memory in memories if memory.key not in expired]
