"""A hash whose fields can be listed in order, by prefix. LangGraph's checkpoints and store are kept in it.

It is two keys: the hash itself, and an index, which is a sorted set of the names of its fields.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from steadycrew.store.connection import Connection
from steadycrew.store.sealing.arguments import clear
from steadycrew.store.turn.leases import Lease

# The start of both scripts below, which checks the `Fence`.
# KEYS: the hash, its index, the fence's key. ARGV: the fence's field, the holder that it must name.
# With no fence there is no third key, and both arguments are ''.
# A script returns 0, having written nothing, if the fence names another holder. Otherwise it returns 1.
_GUARD = """
if KEYS[3] and redis.call('EXISTS', KEYS[3]) == 0 then return 1 end
if ARGV[1] ~= '' and string.match(redis.call('HGET', KEYS[3], ARGV[1]) or '', '%S*') ~= ARGV[2] then
  return 0
end
"""

# Further ARGV, for each field: HSET or HSETNX, its name, its value.
# The hash and its index are set to expire together with the fence's key.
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

# Further ARGV: the names of the fields to delete.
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

# It sorts after every other character, so it makes the upper bound of a range of names with one prefix.
_LAST_CHARACTER = "\U0010ffff"


@dataclass(frozen=True)
class Fence:
    """Lets writes through only while `field` of the hash `key` holds the fencing token of `lease`.

    Once that hash is gone, writes are silently dropped. A step that is still running therefore can't bring
    back the data of a turn or a session that was deleted.
    """

    key: str
    field: str
    lease: Lease


class OrderedHash:
    def __init__(self, connection: Connection, key: str, fence: Fence | None = None) -> None:
        self._redis = connection
        self._fence = fence
        self._hash = key
        self._index = f"{key}:index"

    async def _write(self, script: str, *args: str) -> None:
        fence = self._fence
        if fence is None:
            await self._redis.lua(script, [self._hash, self._index], "", "", *args)
            return
        names = [self._hash, self._index, fence.key]
        if not await self._redis.lua(script, names, *clear(fence.field, fence.lease.holder), *args):
            raise fence.lease.give_up()

    async def put(self, values: Mapping[str, str], unless_set: Mapping[str, str] | None = None) -> None:
        """Set `values`, and those fields of `unless_set` that don't exist yet, in one atomic write."""
        arguments: list[str] = []
        for field, value in values.items():
            arguments += [*clear("HSET", field), value]
        for field, value in (unless_set or {}).items():
            arguments += [*clear("HSETNX", field), value]
        if arguments:
            await self._write(_PUT, *arguments)

    async def get(self, fields: Sequence[str]) -> list[str | None]:
        return list(await self._redis.do("HMGET", self._hash, *fields)) if fields else []

    async def fields(self, prefix: str) -> list[str]:
        bounds = (f"[{prefix}", f"({prefix}{_LAST_CHARACTER}")
        return list(await self._redis.do("ZRANGEBYLEX", self._index, *bounds))

    async def last(self, prefix: str) -> str | None:
        bounds = (f"({prefix}{_LAST_CHARACTER}", f"[{prefix}")
        found = await self._redis.do("ZREVRANGEBYLEX", self._index, *bounds, "LIMIT", 0, 1)
        return str(found[0]) if found else None

    async def items(self, prefix: str) -> dict[str, str]:
        fields = await self.fields(prefix)
        return {field: value for field, value in zip(fields, await self.get(fields), strict=True) if value}

    async def delete(self, fields: Sequence[str]) -> None:
        if fields:
            await self._write(_DELETE, *clear(*fields))
