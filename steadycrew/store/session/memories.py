"""A user's memories. With no user, they are the session's.

They are kept in three keys, which are the KEYS of every script here: a hash of the memories, a sorted set
that ranks them, and a hash of their embedding vectors. In all three, a memory goes by its own `key`.
"""

from __future__ import annotations

import asyncio
import json
from collections.abc import Sequence
from datetime import UTC, datetime

from steadycrew.core import limits
from steadycrew.core.base import as_text
from steadycrew.core.errors import LimitError
from steadycrew.core.wire.data import Memory
from steadycrew.core.wire.stored import Owner
from steadycrew.core.words import search_by_words
from steadycrew.store import keys
from steadycrew.store.connection import Connection
from steadycrew.store.sealing.arguments import Clear, clear
from steadycrew.store.sealing.sealed import READABLE

# Adds or replaces a memory, together with its rank and its vector.
# ARGV: the memory's key, the memory, its rank, its vector or '', the most memories allowed.
# Returns 1, or 0 if a new memory would exceed the limit, in which case nothing is written.
_PUT = """
local memories, ranks, vectors = unpack(KEYS)
local key, memory, rank, vector, limit = unpack(ARGV)
if redis.call('HLEN', memories) >= tonumber(limit) and redis.call('HEXISTS', memories, key) == 0 then
  return 0
end
redis.call('HSET', memories, key, memory)
redis.call('ZADD', ranks, rank, key)
redis.call('HDEL', vectors, key)
if vector ~= '' then redis.call('HSET', vectors, key, vector) end
return 1
"""

# Stores a vector, unless its memory was changed or deleted while the vector was being computed.
# ARGV: the key and the `created_at` of the memory that was embedded, the vector. Returns nothing.
_ADD_VECTOR = (
    READABLE
    + """
local stored = redis.call('HGET', KEYS[1], ARGV[1])
if stored and readable(stored).created_at == ARGV[2] then redis.call('HSET', KEYS[3], ARGV[1], ARGV[3]) end
"""
)

# Deletes memories, but only the versions that the caller saw. Otherwise a reader that drops an expired
# memory could delete a new one that was just stored under the same key.
# ARGV: the key and the `created_at` of each memory. Returns nothing.
_DELETE = (
    READABLE
    + """
for i = 1, #ARGV, 2 do
  local stored = redis.call('HGET', KEYS[1], ARGV[i])
  if stored and readable(stored).created_at == ARGV[i + 1] then
    redis.call('HDEL', KEYS[1], ARGV[i])
    redis.call('ZREM', KEYS[2], ARGV[i])
    redis.call('HDEL', KEYS[3], ARGV[i])
  end
end
"""
)


def matching_memories(memories: Sequence[Memory], query: str) -> list[Memory]:
    """Those whose key, value or categories have words of `query`, with the best first."""
    return search_by_words(
        memories, query, lambda memory: " ".join([memory.key, as_text(memory.value), *memory.categories])
    )


def _version_of(memory: Memory) -> list[Clear]:
    return clear(memory.key, memory.wire()["created_at"])


class Memories:
    def __init__(self, connection: Connection, owner: Owner) -> None:
        self._redis = connection
        self._memories = keys.long_term(owner) + "memories"
        self._ranks = f"{self._memories}:rank"
        self._vectors = f"{self._memories}:vectors"
        self._keys = [self._memories, self._ranks, self._vectors]

    async def put(self, memory: Memory, vector: Sequence[float] | None = None) -> None:
        # Importance fills the high digits and time the low ones, so the newer of two equals ranks higher.
        rank = round(memory.importance * 1000) * 1e10 + memory.created_at.timestamp()
        arguments = (Clear(memory.key), memory, rank, json.dumps(vector) if vector else "", limits.MEMORIES)
        if not await self._redis.lua(_PUT, self._keys, *arguments):
            # Reading all memories deletes the expired ones, which may make room.
            if len(await self.all()) >= limits.MEMORIES:
                raise LimitError(f"There are {limits.MEMORIES:,} memories already. Delete some first.")
            await self._redis.lua(_PUT, self._keys, *arguments)

    async def get(self, key: str) -> Memory | None:
        found = await self._drop_expired([await self._redis.do("HGET", self._memories, key)])
        return found[0] if found else None

    async def all(self) -> list[Memory]:
        """Every memory, with the most important first."""
        memories = await self._drop_expired(await self._redis.do("HVALS", self._memories))
        return sorted(memories, key=lambda memory: (memory.importance, memory.created_at), reverse=True)

    async def top(self, count: int) -> list[Memory]:
        """The `count` most important memories. It reads only those, unless one of them has expired."""
        names = await self._redis.do("ZREVRANGE", self._ranks, 0, count - 1) if count else []
        if not names:
            return []
        memories = await self._drop_expired(await self._redis.do("HMGET", self._memories, *names))
        return memories if len(memories) == len(names) else (await self.all())[:count]

    async def add_vector(self, memory: Memory, vector: Sequence[float]) -> None:
        await self._redis.lua(_ADD_VECTOR, self._keys, *_version_of(memory), json.dumps(vector))

    async def vectors(self) -> dict[str, list[float]]:
        stored = await self._redis.do("HGETALL", self._vectors)
        return await asyncio.to_thread(lambda: {key: json.loads(vector) for key, vector in stored.items()})

    async def delete(self, memories: Sequence[Memory]) -> None:
        if memories:
            versions = [part for memory in memories for part in _version_of(memory)]
            await self._redis.lua(_DELETE, self._keys, *versions)

    async def _drop_expired(self, stored: Sequence[str | None]) -> list[Memory]:
        """Parse the memories, delete from Redis those that have expired, and return the others."""
        now = datetime.now(UTC)
        memories = [Memory.model_validate_json(text) for text in stored if text]
        expired = {
            memory.key: memory for memory in memories if memory.expires_at and memory.expires_at <= now
        }
        await self.delete(list(expired.values()))
        return [memory for memory in memories if memory.key not in expired]
