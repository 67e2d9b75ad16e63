"""Which of a crew's workers are alive, and which Temporal activities each of them is running."""

from __future__ import annotations

import math
import time
from collections.abc import Collection
from typing import NamedTuple

from steadycrew.store import keys
from steadycrew.store.connection import NOW, Connection
from steadycrew.store.deputy.cover import BUSY_SECONDS, Cover
from steadycrew.store.sealing.arguments import clear

# A worker counts as dead this long after its last pulse.
PULSE_SECONDS = 3.0
_HELD_UP_SECONDS = 1.0

# KEYS: `pulses`, a sorted set of workers by when their pulse runs out, and `pulses:activities`, a hash that
# gives the worker of each activity.
# ARGV: the worker, the pulse's length, '1' if it may judge others, how many activities it has begun, those,
# and those that it has ended.
# Removes the dead workers, and returns their activities.
#
# After an outage of Redis every pulse has run out. So a worker judges others only while its own holds.
_BEAT = (
    NOW
    + """
local pulses, activities = unpack(KEYS)
local worker, seconds, is_calm, begun = unpack(ARGV, 1, 4)
local may_judge = is_calm == '1' and tonumber(redis.call('ZSCORE', pulses, worker) or 0) > now
redis.call('ZADD', pulses, now + seconds, worker)
for i = 5, 4 + begun do redis.call('HSET', activities, ARGV[i], worker) end
for i = 5 + begun, #ARGV do redis.call('HDEL', activities, ARGV[i]) end
local orphans = {}
if may_judge and redis.call('ZREMRANGEBYSCORE', pulses, '-inf', now) > 0 then
  local all = redis.call('HGETALL', activities)
  for i = 1, #all, 2 do
    if not redis.call('ZSCORE', pulses, all[i + 1]) then
      table.insert(orphans, all[i])
      redis.call('HDEL', activities, all[i])
    end
  end
end
for _, key in ipairs(KEYS) do redis.call('EXPIRE', key, 600) end
return orphans
"""
)

# For the deputy. KEYS: pulses. ARGV: the worker, the pulse's length.
_PROLONG = NOW + "redis.call('ZADD', KEYS[1], 'XX', now + ARGV[2], ARGV[1])"


class RunningActivity(NamedTuple):
    """Is stored as `TOKEN TURN`, with the token in hex. Temporal gives each attempt a token of its own."""

    token: bytes
    turn_id: str

    def __str__(self) -> str:
        return f"{self.token.hex()} {self.turn_id}"

    @classmethod
    def parse(cls, stored: str) -> RunningActivity:
        token, _, turn_id = stored.partition(" ")
        return cls(bytes.fromhex(token), turn_id)


class Pulse:
    """One worker's pulse for one crew."""

    def __init__(self, connection: Connection, crew: str, worker: str) -> None:
        self._redis = connection
        self._worker = worker
        self._keys = [keys.crew(crew) + part for part in ("pulses", "pulses:activities")]
        self._held_up_at = -math.inf

    async def beat(
        self, begun: Collection[RunningActivity], ended: Collection[RunningActivity]
    ) -> list[RunningActivity]:
        """Returns the activities of the workers that have died. Only one worker is given each."""
        sent_at = time.monotonic()
        # After an outage, the other workers need a moment to reach Redis too.
        is_calm = sent_at - self._held_up_at > PULSE_SECONDS
        arguments = clear(self._worker, PULSE_SECONDS, int(is_calm), len(begun), *map(str, (*begun, *ended)))
        orphans = await self._redis.lua(_BEAT, self._keys, *arguments)
        if time.monotonic() - sent_at > _HELD_UP_SECONDS:
            self._held_up_at = time.monotonic()
        return [*map(RunningActivity.parse, orphans)]

    def cover(self) -> Cover:
        key, worker = self._keys[0], [self._worker]
        return Cover(self._redis, _PROLONG, key, worker, seconds=PULSE_SECONDS, busy_seconds=BUSY_SECONDS)
