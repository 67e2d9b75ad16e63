"""A hash whose fields can be listed in order, by prefix. LangGraph's checkpoints and store are kept in it.

It is two keys: the hash itself, and an index, which is a sorted set of the names of its fields.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from steadycrew.store.connection import Connection
from steadycrew.store.sealing.arguments import clear
from steadycrew.store.turn.leases import Lease

# The start of the two scripts that write, which checks the `Fence`.
# KEYS: the hash, its index, the fence's key. ARGV: the fence's field, the holder that it must name.
# With no fence there is no third key, and both arguments are ''.
# A script returns 'written', or else 'gone' if the fence's key is, or 'taken' if it names another holder.
_GUARD = """
if KEYS[3] and redis.call('EXISTS', KEYS[3]) == 0 then return 'gone' end
if ARGV[1] ~= '' and string.match(redis.call('HGET', KEYS[3], ARGV[1]) or '', '%S*') ~= ARGV[2] then
  return 'taken'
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
return 'written'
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
return 'written'
"""
)

# KEYS: as above. ARGV: the fence's field or '', the holder to put there, then the bounds of ranges of names.
# Returns the last name in the first range and its value, or '' twice, and then the names in each other range.
_SURVEY = """
if ARGV[1] ~= '' and redis.call('EXISTS', KEYS[3]) == 1 then redis.call('HSET', KEYS[3], ARGV[1], ARGV[2]) end
local last = redis.call('ZREVRANGEBYLEX', KEYS[2], ARGV[4], ARGV[3], 'LIMIT', 0, 1)[1]
local found = {last or '', last and redis.call('HGET', KEYS[1], last) or ''}
for i = 5, #ARGV, 2 do table.insert(found, redis.call('ZRANGEBYLEX', KEYS[2], ARGV[i], ARGV[i + 1])) end
return found
"""

# It sorts after every other character, so it makes the upper bound of a range of names with one prefix.
LAST_CHARACTER = "\U0010ffff"


def _bounds(prefix: str) -> tuple[str, str]:
    return f"[{prefix}", f"({prefix}{LAST_CHARACTER}"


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
        self.connection = connection
        self._fence = fence
        self._hash = key
        self._index = f"{key}:index"

    async def _write(self, script: str, *args: str) -> bool:
        """False if the write was dropped, since its turn or session is gone."""
        outcome = await self._run(script, self._fence, *args)
        if self._fence and outcome == "taken":
            raise self._fence.lease.give_up()
        return bool(outcome == "written")

    async def _run(self, script: str, fence: Fence | None, *args: str) -> Any:
        if fence is None:
            return await self.connection.lua(script, [self._hash, self._index], "", "", *args)
        names = [self._hash, self._index, fence.key]
        return await self.connection.lua(script, names, *clear(fence.field, fence.lease.holder), *args)

    async def survey(
        self, prefixes: Sequence[str], newest: str, *, claim: bool = False
    ) -> tuple[list[str], dict[str, str]]:
        """In one request: the names with any of `prefixes`, and the last field with the prefix `newest`.

        `claim` is for a fence that isn't the lease itself, since a session's keys may be on another node of a
        cluster than its turn's. The attempt stores its token in the fence first, and checks its lease second.
        If that check passes, an attempt that takes the step later also claims later, and fences this one out.
        """
        fence = self._fence if claim else None
        bounds = [bound for prefix in (newest, *prefixes) for bound in _bounds(prefix)]
        last, value, *ranges = await self._run(_SURVEY, fence, *clear(*bounds))
        if fence:
            await fence.lease.confirm(self.connection)
        return sorted(name for names in ranges for name in names), {last: value} if value else {}

    async def put(self, values: Mapping[str, str], unless_set: Mapping[str, str] | None = None) -> bool:
        """Set `values`, and those fields of `unless_set` that don't exist yet, in one atomic write."""
        arguments: list[str] = []
        for field, value in values.items():
            arguments += [*clear("HSET", field), value]
        for field, value in (unless_set or {}).items():
            arguments += [*clear("HSETNX", field), value]
        return not arguments or await self._write(_PUT, *arguments)

    async def get(self, fields: Sequence[str]) -> list[str | None]:
        return list(await self.connection.do("HMGET", self._hash, *fields)) if fields else []

    async def fields(self, prefix: str) -> list[str]:
        return list(await self.connection.do("ZRANGEBYLEX", self._index, *_bounds(prefix)))

    async def last(self, prefix: str) -> str | None:
        bounds = reversed(_bounds(prefix))
        found = await self.connection.do("ZREVRANGEBYLEX", self._index, *bounds, "LIMIT", 0, 1)
        return str(found[0]) if found else None

    async def items(self, prefix: str) -> dict[str, str]:
        fields = await self.fields(prefix)
        return {field: value for field, value in zip(fields, await self.get(fields), strict=True) if value}

    async def delete(self, fields: Sequence[str]) -> bool:
        return not fields or await self._write(_DELETE, *clear(*fields))
