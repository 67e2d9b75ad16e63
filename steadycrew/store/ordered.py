"""A hash whose fields can be listed in order, by prefix. Checkpoints and a graph's store are kept in it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from steadycrew.store.connection import Connection
from steadycrew.store.turn.leases import Lease

# ARGV[1] and ARGV[2] are a field of KEYS[3], and the holder that it must start with.
_GUARD = """
if KEYS[3] and redis.call('EXISTS', KEYS[3]) == 0 then return 1 end
if ARGV[1] ~= '' and string.match(redis.call('HGET', KEYS[3], ARGV[1]) or '', '%S*') ~= ARGV[2] then
  return 0
end
"""

_PUT = (
    _GUARD
    + """
for i = 3, #ARGV, 3 do
  redis.call(ARGV[i], KEYS[1], ARGV[i + 1], ARGV[i + 2])
  redis.call('ZADD', KEYS[2], 0, ARGV[i + 1])
end
local left = KEYS[3] and redis.call('PTTL', KEYS[3]) or 0
if left > 0 then redis.call('PEXPIRE', KEYS[1], left); redis.call('PEXPIRE', KEYS[2], left) end
return 1
"""
)

_DELETE = (
    _GUARD
    + """
for i = 3, #ARGV do
  redis.call('HDEL', KEYS[1], ARGV[i])
  redis.call('ZREM', KEYS[2], ARGV[i])
end
return 1
"""
)

_LAST_CHARACTER = "\U0010ffff"


@dataclass(frozen=True)
class Fence:
    """Writes go through only while `field` of the hash `key` names the holder of `lease`.

    Once that hash is gone they are dropped, so that a straggler leaves nothing behind a deletion.
    """

    key: str
    field: str
    lease: Lease


class OrderedHash:
    def __init__(self, connection: Connection, key: str, fence: Fence | None = None) -> None:
        self._redis = connection
        self._fence = fence
        self._keys = [key, f"{key}:index", *([fence.key] if fence else [])]

    async def _write(self, script: str, *args: str) -> None:
        fence = self._fence
        guard = (fence.field, fence.lease.holder) if fence else ("", "")
        if not await self._redis.lua(script, self._keys, *guard, *args) and fence:
            raise fence.lease.give_up()

    async def put(self, values: Mapping[str, str], unless_set: Mapping[str, str] | None = None) -> None:
        writes = [("HSET", *pair) for pair in values.items()]
        writes += [("HSETNX", *pair) for pair in (unless_set or {}).items()]
        if writes:
            await self._write(_PUT, *(part for write in writes for part in write))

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
            await self._write(_DELETE, *fields)
