"""Checking that some facts are absent, writing others and reading ahead, all in one request."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from steadycrew.core.wire.facts import Fact
from steadycrew.store.connection import Connection
from steadycrew.store.sealing.arguments import Clear
from steadycrew.store.turn.journal import FACT
from steadycrew.store.turn.leases import Lease
from steadycrew.store.turn.read_ahead import READ_AHEAD, Wanted

# A body for `Lease.write`. args, each as JSON: the fields that must be absent, those to set, and `Wanted`.
# Returns what it has read ahead, or nothing if it has written nothing.
_REMEMBER_IF_NEW = (
    READ_AHEAD
    + """
if status ~= 'running' then return end
for _, name in ipairs(cjson.decode(args[1])) do
  if redis.call('HEXISTS', marks, name) == 1 then return end
end
for name, text in pairs(cjson.decode(args[2])) do redis.call('HSET', marks, name, text) end
return read_ahead({marks = marks, journal = KEYS[5], whole = KEYS[6], slots = KEYS[7]}, args[3])
"""
)


async def remember_if_new(
    redis: Connection,
    lease: Lease,
    values: Sequence[tuple[Fact[Any], Any]],
    *,
    absent: Sequence[Fact[Any]],
    wanted: Wanted,
) -> bool:
    """Write `values` and fill the lease's `read_ahead`, unless any fact in `absent` is set.

    A request that had to be sent twice may return False though it has written them.
    """
    names = [Clear(FACT + fact.key) for fact in absent]
    texts = {FACT + fact.key: fact.encode(value) for fact, value in values}
    ahead = await lease.write(
        redis, _REMEMBER_IF_NEW, ["journal", "whole", "slots"], names, texts, wanted.argument
    )
    if ahead:
        lease.read_ahead.fill(wanted, *ahead)
    return bool(ahead)
