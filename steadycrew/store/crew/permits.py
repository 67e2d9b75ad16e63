"""Rate limits that hold across all workers.

A *bucket* is one named rate limit, and a request needs a *permit* in each bucket that applies to it. Every
script here takes three KEYS for each bucket:

    permits    a sorted set of the requests in flight, scored by when their permit expires. A permit is a
               lease, so that a dead worker doesn't use up `max_concurrent` for ever.
    requests   a sorted set of the requests of the last minute, scored by when they began
    tokens     a hash with the tokens of each of those requests, and their `sum`
"""

from __future__ import annotations

import json
from collections.abc import Mapping

from steadycrew.core.settings.policy import RateLimit
from steadycrew.store import keys
from steadycrew.store.connection import NOW, Connection
from steadycrew.store.sealing.arguments import Clear, clear

# Takes a permit in every bucket, or in none. A repeat with the same id succeeds, and is not counted again.
# ARGV: the permit's id, the estimated tokens, the lease in seconds, a JSON list of each bucket's limits.
# Returns '0' on success, or the seconds to wait. It is text, because Redis would cut a number to an integer.
_ACQUIRE = (
    NOW
    + """
local id, tokens, lease = ARGV[1], tonumber(ARGV[2]), tonumber(ARGV[3])
local wait = 0
for i, limit in ipairs(cjson.decode(ARGV[4])) do
  local permits, requests, sizes = KEYS[3 * i - 2], KEYS[3 * i - 1], KEYS[3 * i]
  local function size(field) return tonumber(redis.call('HGET', sizes, field) or 0) end
  if redis.call('ZSCORE', requests, id) then return '0' end
  redis.call('ZREMRANGEBYSCORE', permits, '-inf', now)
  for _, old in ipairs(redis.call('ZRANGEBYSCORE', requests, '-inf', now - 60)) do
    redis.call('HSET', sizes, 'sum', size('sum') - size(old))
    redis.call('HDEL', sizes, old)
    redis.call('ZREM', requests, old)
  end
  if limit.max_concurrent and redis.call('ZCARD', permits) >= limit.max_concurrent then
    wait = math.max(wait, 0.05)
  end
  local excess = limit.requests_per_minute and redis.call('ZCARD', requests) - limit.requests_per_minute or -1
  if excess >= 0 then
    wait = math.max(wait, redis.call('ZRANGE', requests, excess, excess, 'WITHSCORES')[2] + 60 - now)
  end
  local over = limit.tokens_per_minute and size('sum') + tokens - limit.tokens_per_minute or 0
  if over > 0 and redis.call('ZCARD', permits) > 0 then
    -- Look again soon. Requests in flight count at their estimate, and most turn out to need less.
    wait = math.max(wait, 0.2)
  elseif over > 0 then
    -- Wait until enough tokens have left the window. A request that is larger than the whole limit
    -- goes through once the window is empty.
    local entries = redis.call('ZRANGE', requests, 0, -1, 'WITHSCORES')
    for j = 1, #entries, 2 do
      if over <= 0 then break end
      over = over - size(entries[j])
      wait = math.max(wait, entries[j + 1] + 60 - now)
    end
  end
end
if wait > 0 then return tostring(wait) end
for i = 1, #KEYS, 3 do
  redis.call('ZADD', KEYS[i], now + lease, id)
  redis.call('ZADD', KEYS[i + 1], now, id)
  redis.call('HSET', KEYS[i + 2], id, tokens)
  redis.call('HINCRBY', KEYS[i + 2], 'sum', tokens)
  for j = 0, 2 do redis.call('EXPIRE', KEYS[i + j], 120) end
end
return '0'
"""
)

# Extends a permit in every bucket. ARGV: the permit's id, the lease in seconds. Returns nothing.
_RENEW = (
    NOW
    + """
for i = 1, #KEYS, 3 do
  redis.call('ZADD', KEYS[i], now + ARGV[2], ARGV[1])
  redis.call('EXPIRE', KEYS[i], 120)
end
"""
)

# Frees a permit in every bucket. Its request goes on counting until it is a minute old.
# ARGV: the permit's id, the true count of tokens or '' to keep the estimate. Returns nothing.
_RELEASE = """
for i = 1, #KEYS, 3 do
  redis.call('ZREM', KEYS[i], ARGV[1])
  local estimate = redis.call('HGET', KEYS[i + 2], ARGV[1])
  if estimate and ARGV[2] ~= '' then
    redis.call('HINCRBY', KEYS[i + 2], 'sum', ARGV[2] - estimate)
    redis.call('HSET', KEYS[i + 2], ARGV[1], ARGV[2])
  end
end
"""

Buckets = Mapping[str, RateLimit]


def _keys(buckets: Buckets) -> list[str]:
    return [f"{keys.LIMITS}{name}:{part}" for name in buckets for part in ("permits", "requests", "tokens")]


class Permits:
    def __init__(self, connection: Connection) -> None:
        self._redis = connection

    async def acquire(self, buckets: Buckets, permit: str, tokens: int, lease: float) -> float:
        """Take a place in every bucket and return 0, or take none and return the seconds to wait."""
        limits = json.dumps([limit.model_dump(exclude_none=True) for limit in buckets.values()])
        return float(await self._redis.lua(_ACQUIRE, _keys(buckets), *clear(permit, tokens, lease, limits)))

    async def renew(self, buckets: Buckets, permit: str, lease: float) -> None:
        await self._redis.lua(_RENEW, _keys(buckets), Clear(permit), lease)

    async def release(self, buckets: Buckets, permit: str, tokens: int | None) -> None:
        """`tokens` is the true count, where it is known, to replace the estimate."""
        await self._redis.lua(_RELEASE, _keys(buckets), Clear(permit), "" if tokens is None else tokens)
