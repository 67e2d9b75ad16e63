"""Circuit breakers that all workers share, one for each agent of a crew.

A breaker opens after a number of failures in a row, and then refuses to run its agent. After a recovery time
it is half open, and admits a few trial runs, called probes. A success closes it, and a failure opens it anew.

Every script here takes the same KEYS:

    state      a hash, whose field `opened` is the time when the breaker last opened
    failures   a set with the ids of the failures since the last success
    probes     a sorted set of the visits that are probing, scored by when their place expires
"""

from __future__ import annotations

from steadycrew.store import keys
from steadycrew.store.connection import NOW, Connection
from steadycrew.store.sealing.arguments import Clear, clear

_NAMED_KEYS = "local state, failures, probes = unpack(KEYS)\n"

# Decides whether a visit may run. A probe's place expires like a lease, so that a probe which is lost with
# its worker can't keep the breaker open for ever.
# ARGV: the visit's id, the recovery time in seconds, the most probes at once.
# Returns the seconds to wait, or '0' to run. It is text, because Redis would cut a number to an integer.
_ADMIT = (
    NOW
    + _NAMED_KEYS
    + """
local visit, recovery, max_probes = unpack(ARGV)
local opened = redis.call('HGET', state, 'opened')
if not opened then return '0' end
if opened + recovery > now then return tostring(opened + recovery - now) end
redis.call('ZREMRANGEBYSCORE', probes, '-inf', now)
if not redis.call('ZSCORE', probes, visit) and redis.call('ZCARD', probes) >= tonumber(max_probes) then
  return tostring(redis.call('ZRANGE', probes, 0, 0, 'WITHSCORES')[2] - now)
end
redis.call('ZADD', probes, now + recovery, visit)
return '0'
"""
)

# Counts a failure once, and opens the breaker if it was a probe's or reaches the threshold.
# ARGV: the visit's id, the failure's id, the threshold. Returns nothing.
_FAILED = (
    NOW
    + _NAMED_KEYS
    + """
local visit, failure, threshold = unpack(ARGV)
local was_probe = redis.call('ZREM', probes, visit) == 1
if redis.call('SADD', failures, failure) == 0 then return end
if was_probe or redis.call('SCARD', failures) >= tonumber(threshold) then
  redis.call('HSET', state, 'opened', now)
end
"""
)

# Closes the breaker and forgets its failures. A success during the recovery time is ignored: that run must
# have begun before the breaker opened, so it doesn't show that the agent has recovered.
# ARGV: the recovery time in seconds. Returns nothing.
_SUCCEEDED = (
    NOW
    + _NAMED_KEYS
    + """
local opened = redis.call('HGET', state, 'opened')
if not opened or opened + ARGV[1] <= now then redis.call('DEL', state, failures, probes) end
"""
)


def _keys(crew: str, agent: str) -> list[str]:
    return [f"{keys.crew(crew)}breaker:{agent}:{part}" for part in ("state", "failures", "probes")]


class Breakers:
    def __init__(self, connection: Connection) -> None:
        self._redis = connection

    async def admit(self, crew: str, agent: str, visit: str, recovery: float, probes: int) -> float:
        """Returns 0 if the agent may run, and else the seconds until it may be tried again."""
        return float(await self._redis.lua(_ADMIT, _keys(crew, agent), Clear(visit), recovery, probes))

    async def succeeded(self, crew: str, agent: str, recovery: float) -> None:
        await self._redis.lua(_SUCCEEDED, _keys(crew, agent), recovery)

    async def failed(self, crew: str, agent: str, visit: str, failure: str, threshold: int) -> None:
        """`failure` is an idempotency key, so that a failure which is reported twice counts once."""
        await self._redis.lua(_FAILED, _keys(crew, agent), *clear(visit, failure), threshold)

    async def abandoned(self, crew: str, agent: str, visit: str) -> None:
        """Free the probe's place, if the visit has one, and count neither a success nor a failure."""
        _, _, probes = _keys(crew, agent)
        await self._redis.do("ZREM", probes, visit)
