"""The lease that lets one attempt work on a step, and fences every other attempt out.

Each write of an attempt runs inside one Lua script, which first checks two things:

- The attempt still holds the lease. A worker that was frozen or cut off may not, and then writes nothing.
- Redis still has the attempt's earlier writes. They are counted, and the count is the attempt's *receipt*.
  The workflow hands each receipt to later steps, so a Redis that has gone back in time can't pass unnoticed.
"""

from __future__ import annotations

import math
import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

from steadycrew.core.errors import SteadycrewError
from steadycrew.core.wire.journal import Record, parse_record
from steadycrew.store import keys
from steadycrew.store.connection import NOW, Connection
from steadycrew.store.turn.events import APPEND
from steadycrew.store.turn.journal import lost, rolled_back

# Shorter than the heartbeat timeout, so a dead worker's lease has run out when the next attempt starts.
LEASE_SECONDS = 4.0

# `receipts` has them with spaces between.
HAS_RECEIPTS = """
local function has_receipts(marks, receipts)
  for receipt in string.gmatch(receipts, '%S+') do
    local holder, count = string.match(receipt, '(.*):(.*)')
    if tonumber(redis.call('HGET', marks, 'receipt:' .. holder) or 0) < tonumber(count) then return false end
  end
  return true
end
"""

_TAKE = (
    NOW
    + HAS_RECEIPTS
    + """
local head, marks, journal = KEYS[1], KEYS[2], KEYS[3]
local step, holder, seconds, receipts = unpack(ARGV)
local status, went_back = unpack(redis.call('HMGET', head, 'status', 'rolled_back'))
if not status then return {'gone'} end
if went_back or status == 'queued' or not has_receipts(marks, receipts) then return {'rolled back'} end
local record, written = redis.call('HGET', journal, step) or '', 0
if status == 'running' and record ~= '' then
  written = redis.call('HINCRBY', marks, 'receipt:' .. holder, 1)
elseif status == 'running' then
  local other, expiry = string.match(redis.call('HGET', marks, 'lease:' .. step) or '', '(.*) (.*)')
  if other and other ~= holder then
    if tonumber(expiry) > now then return {'busy'} end
    redis.call('HINCRBY', marks, 'losses:' .. step, 1)
  end
  redis.call('HSET', marks, 'lease:' .. step, holder .. ' ' .. (now + seconds))
  redis.call('HSETNX', marks, 'receipt:' .. holder, 0)
end
return {'held', written, redis.call('HGETALL', head), record, redis.call('HGET', marks, 'losses:' .. step)}
"""
)

# A script's own keys start at KEYS[5], and its own arguments are `args`.
_FENCE = """
local head, marks = KEYS[1], KEYS[4]
local step, holder, known, run, seconds, mode = unpack(ARGV, 1, 6)
local args = {}
for i = 7, #ARGV do args[i - 6] = ARGV[i] end
local status, stopping, current_run, went_back =
  unpack(redis.call('HMGET', head, 'status', 'stopping', 'run', 'rolled_back'))
if not status then return {'gone'} end
local written = tonumber(redis.call('HGET', marks, 'receipt:' .. holder))
local holds = string.match(redis.call('HGET', marks, 'lease:' .. step) or '', '(.*) ') == holder
local verdict = holds and 'held' or 'taken'
if went_back or (written or 0) < tonumber(known) then
  verdict = 'rolled back'
  -- Temporal may have given up on this attempt, so the one after it has to learn of this from Redis.
  if run == current_run then redis.call('HSET', head, 'rolled_back', 1) end
end
if verdict ~= 'held' and not string.find(mode, 'late') then return {verdict} end
local function extend() redis.call('HSET', marks, 'lease:' .. step, holder .. ' ' .. (now + seconds)) end
local answer = (function() %s end)() or false
if written and not string.find(mode, 'check') and verdict ~= 'rolled back' then
  written = redis.call('HINCRBY', marks, 'receipt:' .. holder, 1)
end
return {verdict, written or 0, answer}
"""

_RENEW = "extend(); return status"

_RELEASE = """
if holds then
  redis.call('HDEL', marks, 'lease:' .. step)
  if args[1] == '1' then redis.call('HDEL', marks, 'losses:' .. step) end
end
if written == 0 and mode == 'late check' then redis.call('HDEL', marks, 'receipt:' .. holder) end
"""

# A `late` write happens whoever holds the lease. A `check` is not counted in the receipt.
Mode = Literal["write", "late", "check", "late check"]


class LeaseLost(SteadycrewError):
    """Another attempt has taken the step over, or this one has ended. It never fails a turn."""

    def __init__(self) -> None:
        super().__init__("This attempt no longer holds its step, so it may start nothing more.")


@dataclass(frozen=True)
class Taken:
    """`losses` counts the attempts at the step whose lease ran out, as it does when a worker dies."""

    head: dict[str, str]
    record: Record | None
    losses: int


@cache
def _fenced(body: str) -> str:
    return NOW + APPEND + _FENCE.replace("%s", body)


class Lease:
    """One attempt's claim on one step. Once `failure` is set, the attempt has to stop."""

    def __init__(self, turn_id: str, step: str) -> None:
        self.step = step
        self.holder = secrets.token_hex(5)
        self.failure: SteadycrewError | None = None
        self._turn = turn_id
        self._prefix = keys.turn(turn_id)
        self._run = ""
        self._written = 0
        self._extended_at = -math.inf

    @property
    def receipt(self) -> str:
        return f"{self.holder}:{self._written}" if self._written else ""

    @property
    def is_fresh(self) -> bool:
        """Whether it was extended so lately that no other attempt can have taken it, by our own clock."""
        return self.failure is None and time.monotonic() - self._extended_at < 0.75 * LEASE_SECONDS

    async def take(self, redis: Connection, receipts: Sequence[str]) -> Taken | None:
        """None while another attempt holds the step. A step that is over is only read."""
        names, sent_at = [self._prefix + part for part in ("head", "marks", "journal")], time.monotonic()
        verdict, *found = await redis.lua(
            _TAKE, names, self.step, self.holder, LEASE_SECONDS, " ".join(receipts)
        )
        if verdict == "busy":
            return None
        self._heed(verdict)
        self._written, head, record, losses = found
        fields = dict(zip(head[::2], head[1::2], strict=True))
        self._run, self._extended_at = fields.get("run", ""), sent_at
        return Taken(fields, parse_record(record) if record else None, int(losses or 0))

    async def write(
        self, redis: Connection, body: str, parts: Sequence[str], *args: Any, mode: Mode = "write"
    ) -> Any:
        """Run the Lua `body` on the turn's keys `parts`. Raises if this attempt may no longer write."""
        names = [self._prefix + part for part in ("head", "events", "seen", "marks", *parts)]
        claim = (self.step, self.holder, self._written, self._run, LEASE_SECONDS, mode)
        verdict, *found = await redis.lua(_fenced(body), names, *claim, *args)
        if not found or verdict == "rolled back":
            self._heed(verdict)
        self._written = max(self._written, found[0])
        return found[1]

    async def renew(self, redis: Connection) -> str:
        """Returns the turn's status."""
        sent_at = time.monotonic()
        status: str = await self.write(redis, _RENEW, (), mode="check")
        self._extended_at = max(self._extended_at, sent_at)
        return status

    async def confirm(self, redis: Connection) -> None:
        """Raise unless the lease is ours now. Call this just before an effect that Redis can't fence.

        It asks Redis only after a stall. An answer that was itself held up proves nothing, so it asks again.
        """
        for _ in range(3):
            if self.is_fresh:
                return
            await self.renew(redis)
        if not self.is_fresh:
            raise self.give_up()

    async def abandon(self, redis: Connection, *, forget_losses: bool) -> None:
        """Give the lease back after a failure."""
        self._extended_at = -math.inf
        await self.write(redis, _RELEASE, (), int(forget_losses), mode="late check")

    async def release(self, redis: Connection, *, forget_losses: bool) -> None:
        """Give the lease back, and get a receipt even if nothing else was written."""
        self._extended_at = -math.inf
        await self.write(redis, _RELEASE, (), int(forget_losses), mode="late")
        if not self._written:  # Redis has lost the very taking of the lease, so nothing has been checked.
            self._heed("taken")

    def give_up(self) -> SteadycrewError:
        """For a write that was refused by other means than the lease. Returns what to raise."""
        self.failure = self.failure or LeaseLost()
        return self.failure

    def _heed(self, verdict: str) -> None:
        if verdict == "gone":
            self.failure = lost(self._turn, "its state")
        elif verdict == "rolled back":
            self.failure = rolled_back(self._turn)
        if verdict != "held":
            raise self.give_up()
