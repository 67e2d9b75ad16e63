"""Rewriting all that Redis holds under the current key, while workers run.

Each value is replaced only if it is still as it was read, and keeps its meaning and its time to live. So a
rotation needs no lock and no note of its progress: run again, it passes over what is done.
"""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable
from itertools import chain

from steadycrew.core.base import Frozen
from steadycrew.core.errors import EncryptionError, UsageError, WrongKeyError
from steadycrew.core.keyring import CLEAR, VARIABLE
from steadycrew.store import keys
from steadycrew.store.connection import Connection
from steadycrew.store.encryption.key_use import FRESH_SECONDS, KeyUse
from steadycrew.store.encryption.places import Place, place_of, places_in
from steadycrew.store.scanning import scan
from steadycrew.store.sealing.arguments import clear, readable_part
from steadycrew.store.sealing.sealed import Sealed, parts_of, seal

_PREFIX = f"{keys.FORMAT}:"
_MOST_PASSES = 10
_KEYS_AT_ONCE = 8
_VALUES_AT_ONCE = 20
_CHARS_AT_ONCE = 1_000_000

# Each takes one key. ARGV, for each value: where it is, what it was, what it is to be.
_REPLACE = {
    "string": """
if redis.call('GET', KEYS[1]) == ARGV[2] then redis.call('SET', KEYS[1], ARGV[3], 'KEEPTTL') end
""",
    **{
        kind: f"""
for i = 1, #ARGV, 3 do
  if redis.call('{read}', KEYS[1], ARGV[i]) == ARGV[i + 1] then
    redis.call('{write}', KEYS[1], ARGV[i], ARGV[i + 2])
  end
end
"""
        for kind, read, write in (("hash", "HGET", "HSET"), ("list", "LINDEX", "LSET"))
    },
    # An entry can't be changed, so the stream is made anew with the same ids. No reader can tell.
    "stream": """
local wanted, entries, left = {}, redis.call('XRANGE', KEYS[1], '-', '+'), redis.call('PTTL', KEYS[1])
for i = 1, #ARGV, 3 do wanted[ARGV[i + 1]] = ARGV[i + 2] end
if #entries > 0 then redis.call('DEL', KEYS[1]) end
for _, entry in ipairs(entries) do
  local field, value = unpack(entry[2])
  redis.call('XADD', KEYS[1], entry[1], field, wanted[value] or value)
end
if left > 0 then redis.call('PEXPIRE', KEYS[1], left) end
""",
}


class Rotation(Frozen):
    """What `Client.rotate_keys` did."""

    # The id of the key that all is now encrypted with.
    key: str
    rewritten: int = 0
    # The ids of the keys that Redis no longer needs.
    retired: list[str] = []
    # Keys of Redis with a value that is damaged, or whose key is lost. Those values were left as they are.
    unreadable: list[str] = []


class Rotator:
    def __init__(self, connection: Connection, use: KeyUse, on_progress: Callable[[int], object]) -> None:
        self._redis = connection
        self._use = use
        self._keyring = connection.keyring
        self._on_progress = on_progress
        self._rewritten = 0
        self._unreadable: set[str] = set()

    async def rotate(self) -> Rotation:
        others = await self._begin()
        # A value that was changed while it was being rewritten is left for the next pass.
        for _ in range(_MOST_PASSES):
            if not await self._pass_over_redis():
                break
            in_use = await self._use.check()
            self._refuse_if_written([one for one in in_use if in_use[one] != others.get(one)])
        else:
            raise WrongKeyError(
                "Something goes on writing to Redis in clear, probably a client of a steadycrew that predates"
                " encryption. Upgrade or stop it, then rotate again."
            )
        self._refuse_if_written(await self._use.retire(others))
        return Rotation(
            key=self._keyring.current,
            rewritten=self._rewritten,
            retired=sorted(others.keys() - {CLEAR}),
            unreadable=sorted(self._unreadable),
        )

    async def _begin(self) -> dict[str, str]:
        """Returns the other keys that are in use, once no process can still be writing with one unnoticed."""
        current = self._keyring.current
        if not self._keyring.has_keys:
            raise UsageError(f"{VARIABLE} is not set. Set it, with the key to encrypt with first.")
        await self._use.check()
        await self._use.check_workers()
        if behind := [one.process for one in await self._use.live_workers() if one.keys[0] != current]:
            raise WrongKeyError(
                f"{VARIABLE} has {current} first here, but not on these live workers:"
                f" {', '.join(behind[:10])}. Put the same key first everywhere, then rotate."
            )
        await self._use.before_writing()
        others = {one: at for one, at in (await self._use.in_use()).items() if one != current}
        await asyncio.sleep(2 * FRESH_SECONDS if others else 0)
        return others

    def _refuse_if_written(self, key_ids: list[str]) -> None:
        if others := [one for one in key_ids if one != self._keyring.current]:
            raise WrongKeyError(
                f"Some client or server still has {', '.join(others)} first in {VARIABLE}, and has just"
                f" written with it. Put {self._keyring.current} first there too, then rotate again."
            )

    async def _pass_over_redis(self) -> bool:
        """Returns whether anything was left to do."""
        before, limiter = self._rewritten, asyncio.Semaphore(_KEYS_AT_ONCE)

        async def rewrite(key: str, kind: str) -> None:
            async with limiter:
                await self._rewrite(key, kind)

        self._unreadable.clear()
        async for ends in scan(self._redis, _PREFIX):
            names = [_PREFIX + end for end in ends]
            kinds = await self._redis.many([("TYPE", name) for name in names])
            found = [(name, kind) for name, kind in zip(names, kinds, strict=True) if kind in _REPLACE]
            await asyncio.gather(*(rewrite(*one) for one in found))
            self._on_progress(self._rewritten)
        return self._rewritten > before

    async def _rewrite(self, key: str, kind: str) -> None:
        places = places_in(key)
        if kind == "stream" and not places:  # The audit log can be very long, and its content is kept apart.
            return
        async for values in self._values(key, kind):
            changes: list[tuple[str | int, str, str]] = []
            for where, old in values.items():
                try:
                    if (new := self._renewed(old, place_of(str(where), places))) != old:
                        changes.append((where, old, new))
                except (EncryptionError, ValueError):
                    self._unreadable.add(key)
            # Large values, such as an attachment's pieces, go one by one, so that Redis isn't held up.
            is_large = kind != "stream" and sum(len(old) for _, old, _ in changes) > _CHARS_AT_ONCE
            for batch in [[one] for one in changes] if is_large else filter(None, [changes]):
                await self._use.before_writing()
                await self._redis.lua(_REPLACE[kind], [key], *clear(*chain(*batch)))
                self._rewritten += len(batch)

    async def _values(self, key: str, kind: str) -> AsyncIterator[dict[str | int, str]]:
        """Batches of the key's values as they are stored, each by its field, its index or its id."""
        read, at = self._redis.as_stored, 0
        if kind == "string":
            yield {"": await read("GET", key) or ""}
        elif kind == "stream":
            yield {entry: fields["event"] for entry, fields in await read("XRANGE", key, "-", "+")}
        elif kind == "list":
            while values := await read("LRANGE", key, at, at + _VALUES_AT_ONCE - 1):
                yield dict(enumerate(values, at))
                at += len(values)
        else:
            while True:
                at, fields = await read("HSCAN", key, at, "COUNT", _VALUES_AT_ONCE)
                yield fields
                if not at:
                    return

    def _renewed(self, stored: str, place: Place | None) -> str:
        stamp = ""
        first, *rest = parts_of(stored)
        assert isinstance(first, str)
        if place and place.is_stamped:
            head, bar, first = first.partition("|")
            stamp = head + bar
        return stamp + "".join(self._renewed_part(part, place) for part in (first, *rest))

    def _renewed_part(self, part: str | Sealed, place: Place | None) -> str:
        if isinstance(part, Sealed):
            text = part.opened(self._keyring)  # Even under the current key, so that damage is reported.
            is_done = part.key_id == self._keyring.current
            return part.stored if is_done else seal(self._keyring, text, part.readable)
        if not (part and place):
            return part
        readable = readable_part(place.model.model_validate_json(part)) if place.model else ""
        return seal(self._keyring, part, readable)
