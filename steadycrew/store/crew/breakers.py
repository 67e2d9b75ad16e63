"""Circuit breakers that all workers share, one for each agent of a crew."""

from __future__ import annotations

from steadycrew.store import keys
from steadycrew.store.connection import NOW, Connection

# A probe is a lease, so one that is lost with its worker can't keep the breaker open.
_ADMIT = (
    NOW
    + """
local opened = redis.call('HGET', KEYS[1], 'opened')
if not opened then return '0' end
if opened + ARGV[2] > now then return tostring(opened + ARGV[2] - now) end
redis.call('ZREMRANGEBYSCORE', KEYS[3], '-inf', now)
if not redis.call('ZSCORE', KEYS[3], ARGV[1]) and redis.call('ZCARD', KEYS[3]) >= tonumber(ARGV[3]) then
  return tostring(redis.call('ZRANGE', KEYS[3], 0, 0, 'WITHSCORES')[2] - now)
end
redis.call('ZADD', KEYS[3], now + ARGV[2], ARGV[1])
return '0'
"""
)

_FAILED = (
    NOW
    + """
local probe = redis.call('ZREM', KEYS[3], ARGV[1]) == 1
if redis.call('SADD', KEYS[2], ARGV[2]) == 0 then return end
if probe or redis.call('SCARD', KEYS[2]) >= tonumber(ARGV[3]) then
  redis.call('HSET', KEYS[1], 'opened', now)
end
"""
)

# A run that began before the breaker opened is no probe, and doesn't close it.
_SUCCEEDED = (
    NOW
    + """
local opened = redis.call('HGET', KEYS[1], 'opened')
if not opened or opened + ARGV[1] <= now then redis.call('DEL', KEYS[1], KEYS[2], KEYS[3]) end
"""
)


def _keys(crew: str, agent: str) -> list[str]:
    return [f"{keys.crew(crew)}breaker:{agent}:{part}" for part in ("state", "failures", "probes")]


class Breakers:
    def __init__(self, connection: Connection) -> None:
        self._redis = connection

    async def admit(self, crew: str, agent: str, visit: str, recovery: float, probes: int) -> float:
        """Returns 0 if the agent may run, and else the seconds until it may be tried again."""
        return float(await self._redis.lua(_ADMIT, _keys(crew, agent), visit, recovery, probes))

    async def succeeded(self, crew: str, agent: str, recovery: float) -> None:
        await self._redis.lua(_SUCCEEDED, _keys(crew, agent), recovery)

    async def failed(self, crew: str, agent: str, visit: str, failure: str, threshold: int) -> None:
        """`failure` is an id, so that a report which is repeated counts once."""
        await self._redis.lua(_FAILED, _keys(crew, agent), visit, failure, threshold)

    async def abandoned(self, crew: str, agent: str, visit: str) -> None:
        await self._redis.do("ZREM", _keys(crew, agent)[2], visit)
