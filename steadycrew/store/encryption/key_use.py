"""Which keys Redis's data is encrypted with, and refusing a process whose keys don't fit."""

from __future__ import annotations

import math
import time
from collections.abc import Mapping

from steadycrew.core.errors import OldWorkerError, WrongKeyError
from steadycrew.core.keyring import CLEAR, VARIABLE
from steadycrew.core.wire.stored import WorkerReport
from steadycrew.store import keys
from steadycrew.store.connection import NOW, Connection
from steadycrew.store.crew.workers import Workers
from steadycrew.store.sealing.arguments import clear

# What workers call this feature in their reports.
FEATURE = "encryption"
# A process that writes asks Redis again after this long.
FRESH_SECONDS = 1.0

# KEYS: the keys in use. ARGV: a key's id. Notes that it is being written with.
_TOUCH = NOW + "redis.call('HSET', KEYS[1], ARGV[1], now)"

# Takes a key out of use, unless it was written with again. Returns 1 if it is out of use.
# KEYS: the keys in use, the retired ones. ARGV: the key's id, the time of its last use as the caller saw it.
_RETIRE = """
if (redis.call('HGET', KEYS[1], ARGV[1]) or ARGV[2]) ~= ARGV[2] then return 0 end
redis.call('HDEL', KEYS[1], ARGV[1])
if ARGV[1] ~= 'clear' then redis.call('HSET', KEYS[2], ARGV[1], ARGV[2]) end
return 1
"""


class KeyUse:
    def __init__(self, connection: Connection) -> None:
        self._redis = connection
        self.keyring = connection.keyring
        self._checked_at = self._touched_at = -math.inf

    async def in_use(self) -> dict[str, str]:
        """When each key was last written with, by its id. `clear` is listed if some data may be in clear."""
        return dict(await self._redis.do("HGETALL", keys.KEYS_IN_USE))

    async def check(self) -> dict[str, str]:
        """Raise unless this process has every key that is in use. Returns those."""
        asked_at, in_use = time.monotonic(), await self.in_use()
        if missing := sorted(in_use.keys() - self.keyring.ids):
            self._checked_at = self._touched_at = -math.inf
            ours = ", ".join(one for one in self.keyring.ids if one != CLEAR)
            raise WrongKeyError(
                f"The data in Redis at {self._redis.address} is encrypted with the key {', '.join(missing)},"
                f" and {VARIABLE} {f'has only {ours}' if ours else 'is not set'} here. Add the key there."
                f" If it is lost for good, `steadycrew keys forget {missing[0]}` gives that data up."
            )
        self._checked_at = asked_at
        return in_use

    async def before_reading(self) -> None:
        if time.monotonic() - self._checked_at > FRESH_SECONDS:
            await self.check()

    async def before_writing(self) -> None:
        """Raise unless this process may write content. Its first key is in use from then on."""
        if not self.keyring.has_keys:
            return await self.before_reading()
        if (asked_at := time.monotonic()) - self._touched_at <= FRESH_SECONDS:
            return None
        if self.keyring.current not in (in_use := await self.check()):
            await self.check_workers()
            if not in_use and await self._crews():
                await self.note_data_in_clear()
        await self._redis.lua(_TOUCH, [keys.KEYS_IN_USE], *clear(self.keyring.current))
        self._touched_at = asked_at
        return None

    async def note_data_in_clear(self) -> bool:
        """Until the next rotation, `doctor` says that there may be some. Returns whether that is news."""
        return bool(await self._redis.do("HSETNX", keys.KEYS_IN_USE, CLEAR, 0))

    async def check_workers(self) -> None:
        """Raise unless every live worker, of any crew, can read what this process writes."""
        if self.keyring.current == CLEAR:
            return
        if old := await self.old_workers():
            raise OldWorkerError(
                f"{VARIABLE} turns on encryption, and there are live workers of a steadycrew that predates"
                f" it: {', '.join(old[:10])}. Upgrade or stop those first."
            )
        current = self.keyring.current
        if lacking := [one.process for one in await self.live_workers() if current not in one.keys]:
            raise WrongKeyError(
                f"{VARIABLE} has the key {current} first here, and these live workers lack it:"
                f" {', '.join(lacking[:10])}. Give every process the key before any puts it first. To add the"
                f" very first key without a stop, begin with {VARIABLE}={CLEAR},KEY."
            )

    async def old_workers(self) -> list[str]:
        found = [await Workers(self._redis, crew).lacking(FEATURE) for crew in await self._crews()]
        return sorted({process for processes in found for process in processes})

    async def live_workers(self) -> list[WorkerReport]:
        """One report for each worker that knows of encryption, however many crews it serves."""
        found = [await Workers(self._redis, crew).live() for crew in await self._crews()]
        return [*{one.id: one for reports in found for one in reports if FEATURE in one.features}.values()]

    async def retire(self, last_used: Mapping[str, str]) -> list[str]:
        """Take keys, as `in_use` gave them, out of use. Returns those that were written with since."""
        return [
            key_id
            for key_id, at in last_used.items()
            if not await self._redis.lua(_RETIRE, [keys.KEYS_IN_USE, keys.KEYS_RETIRED], *clear(key_id, at))
        ]

    async def retired(self) -> dict[str, float]:
        """For each key that was taken out of use, the time from which nothing was written with it."""
        stored = await self._redis.do("HGETALL", keys.KEYS_RETIRED)
        return {key_id: float(at) + FRESH_SECONDS for key_id, at in sorted(stored.items())}

    async def _crews(self) -> list[str]:
        return list(await self._redis.do("HKEYS", keys.REGISTRY))
