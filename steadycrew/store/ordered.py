"""A hash whose fields can be listed in order, by prefix. Checkpoints and a graph's store are kept in it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from steadycrew.store.connection import Connection

_PUT = """
if KEYS[3] and redis.call('EXISTS', KEYS[3]) == 0 then return end
for i = 1, #ARGV, 3 do
  redis.call(ARGV[i], KEYS[1], ARGV[i + 1], ARGV[i + 2])
  redis.call('ZADD', KEYS[2], 0, ARGV[i + 1])
end
local left = KEYS[3] and redis.call('PTTL', KEYS[3]) or 0
if left > 0 then redis.call('PEXPIRE', KEYS[1], left); redis.call('PEXPIRE', KEYS[2], left) end
"""

_DELETE = """
for _, field in ipairs(ARGV) do
  redis.call('HDEL', KEYS[1], field)
  redis.call('ZREM', KEYS[2], field)
end
"""

_LAST_CHARACTER = "\U0010ffff"


class OrderedHash:
    """With `while_exists`, writes stop once that key is gone, so that a straggler leaves nothing behind."""

    def __init__(self, connection: Connection, key: str, while_exists: str | None = None) -> None:
        self._redis = connection
        self._keys = [key, f"{key}:index", *([while_exists] if while_exists else [])]

    async def put(self, values: Mapping[str, str], unless_set: Mapping[str, str] | None = None) -> None:
        writes = [("HSET", *pair) for pair in values.items()]
        writes += [("HSETNX", *pair) for pair in (unless_set or {}).items()]
        if writes:
            await self._redis.lua(_PUT, self._keys, *(part for write in writes for part in write))

    async def get(self, fields: Sequence[str]) -> list[str | None]:
        return list(await self._redis.do("HMGET", self._keys[0], *fields)) if fields else []

    async def fields(self, prefix: str) -> list[str]:
        return list(
            await self._redis.do("ZRANGEBYLEX", self._keys[1], f"[{prefix}", f"({prefix}{_LAST_CHARACTER}")
        )

    async def last(self, prefix: str) -> str | None:
        bounds = (f"({prefix}{_LAST_CHARACTER}", f"[{prefix}")
        found = await self._redis.do("ZREVRANGEBYLEX", self._keys[1], *bounds, "LIMIT", 0, 1)
        return str(found[0]) if found else None

    async def items(self, prefix: str) -> dict[str, str]:
        fields = await self.fields(prefix)
        return {field: value for field, value in zip(fields, await self.get(fields), strict=True) if value}

    async def delete(self, fields: Sequence[str]) -> None:
        if fields:
            await self._redis.lua(_DELETE, self._keys, *fields)
