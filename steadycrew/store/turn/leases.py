"""The lease that lets one attempt work on a step, and fences every other attempt out.

An attempt makes up a random *holder* id, which is its fencing token. Each of its writes runs inside one Lua
script, which first checks two things:

- The attempt still holds the lease. A worker that was frozen or cut off may not, and then writes nothing.
- Redis still has the attempt's earlier writes. They are counted, and the count is the attempt's *receipt*.
  The workflow hands each receipt to later steps, so a Redis that has lost writes can't pass unnoticed.

All this is kept in the turn's `marks` hash:

    lease:STEP       the holder and the time when its lease runs out, with a space between
    receipt:HOLDER   how many writes the holder has made
    losses:STEP      how many attempts at the step have let their lease run out
    stop:STEP        the turn's epoch and the step's, if the workflow has cancelled the step in those

Every script answers with a *verdict* first:

    held             this attempt holds the lease
    busy             another attempt holds the lease, so this one can't take it yet
    taken            this attempt has lost the lease
    stopped          the workflow has cancelled the step, so no attempt may begin
    rolled back      Redis has lost some of the turn's writes
    gone             Redis has no such turn
"""

from __future__ import annotations

import math
import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

from steadycrew.core.errors import SteadycrewError, TurnCancelledError
from steadycrew.core.wire.records import Record, parse_record
from steadycrew.store import keys
from steadycrew.store.connection import NOW, Connection
from steadycrew.store.deputy.cover import Cover
from steadycrew.store.parsing import hash_fields
from steadycrew.store.sealing.arguments import clear
from steadycrew.store.turn.events import APPEND
from steadycrew.store.turn.journal import lost, rolled_back

LEASE_SECONDS = 4.0
# An attempt trusts its lease for this long without asking Redis. The rest is a safety margin.
_FRESH_SECONDS = 0.75 * LEASE_SECONDS
_CONFIRM_TRIES = 3
STOPPED = "stopped"

# Defines the Lua function `has_receipts(marks, receipts)`: whether Redis has counted at least as many writes
# as each receipt says. A receipt is `holder:count`, and `receipts` is one string with spaces between them.
HAS_RECEIPTS = """
local function has_receipts(marks, receipts)
  for receipt in string.gmatch(receipts, '%S+') do
    local holder, count = string.match(receipt, '(.*):(.*)')
    if tonumber(redis.call('HGET', marks, 'receipt:' .. holder) or 0) < tonumber(count) then return false end
  end
  return true
end
"""

# Defines the Lua function `epochs(head, step_epoch)`, which gives the value of a `stop:` field.
_EPOCHS = """
local function epochs(head, step_epoch)
  return (redis.call('HGET', head, 'epoch') or 0) .. ' ' .. step_epoch
end
"""

# KEYS: head, marks. ARGV: the step, its epoch. Returns nothing.
_REQUEST_STOP = (
    _EPOCHS
    + """
if redis.call('HGET', KEYS[1], 'status') ~= 'running' then return end
redis.call('HSET', KEYS[2], 'stop:' .. ARGV[1], epochs(KEYS[1], ARGV[2]))
"""
)

# Takes a step's lease, if it is free or has run out. Taking over one that ran out counts as a loss.
# KEYS: head, marks, journal. ARGV: the step, the holder, the lease's length in seconds, the receipts of the
# steps before, the step's epoch.
# Returns the verdict. After 'held' come the count of the holder's writes, the head's fields, the step's
# record or '', and the step's losses.
#
# A step that is recorded already needs no lease. Its attempt still gets a receipt, so that later steps
# notice if Redis loses the record. Steps start only after their turn was admitted, so a turn that is
# 'queued' means that Redis has lost the admission.
_TAKE = (
    NOW
    + HAS_RECEIPTS
    + _EPOCHS
    + """
local head, marks, journal = KEYS[1], KEYS[2], KEYS[3]
local step, holder, seconds, receipts, epoch = unpack(ARGV)
local status, went_back = unpack(redis.call('HMGET', head, 'status', 'rolled_back'))
if not status then return {'gone'} end
if went_back or status == 'queued' or not has_receipts(marks, receipts) then return {'rolled back'} end
local record, written = redis.call('HGET', journal, step) or '', 0
if status == 'running' and record ~= '' then
  written = redis.call('HINCRBY', marks, 'receipt:' .. holder, 1)
elseif status == 'running' then
  local other, expiry = string.match(redis.call('HGET', marks, 'lease:' .. step) or '', '(.*) (.*)')
  local had_another = other and other ~= holder
  if had_another and tonumber(expiry) > now then return {'busy'} end
  if redis.call('HGET', marks, 'stop:' .. step) == epochs(head, epoch) then return {'stopped'} end
  if had_another then redis.call('HINCRBY', marks, 'losses:' .. step, 1) end
  redis.call('HSET', marks, 'lease:' .. step, holder .. ' ' .. (now + seconds))
  redis.call('HSETNX', marks, 'receipt:' .. holder, 0)
end
return {'held', written, redis.call('HGETALL', head), record, redis.call('HGET', marks, 'losses:' .. step)}
"""
)

# The wrapper around each write of an attempt. The write itself, called the body, takes the place of `%s`.
# It runs only if the verdict is 'held', or the mode is a late one.
# KEYS: head, events, seen, marks, and from KEYS[5] on those of the body.
# ARGV: the step, the holder, how many writes the attempt knows that it has made, the workflow's run id, the
# lease's length in seconds, the `Mode`, and then the body's arguments.
# Returns the verdict. If the body ran, the count of the holder's writes and the body's result follow.
#
# A body finds its arguments in `args`. It can use every other local here too, such as `head`, `marks`,
# `status`, `stopping` and `now`, and can call `extend()` to renew the lease and `append(events)` to publish.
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
  -- If Temporal has given up on this attempt, nobody sees its error. The flag tells the next attempt.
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

# A body that renews the lease, and returns the turn's status or 'stopped'. args: the step's epoch.
_RENEW = (
    _EPOCHS
    + """
extend()
local is_stopped = redis.call('HGET', marks, 'stop:' .. step) == epochs(head, args[1])
return status == 'running' and is_stopped and 'stopped' or status
"""
)

# For the deputy. KEYS: marks. ARGV: the step, the holder, the lease's length in seconds.
_PROLONG = (
    NOW
    + """
local field, holder = 'lease:' .. ARGV[1], ARGV[2]
if string.match(redis.call('HGET', KEYS[1], field) or '', '(.*) ') ~= holder then return end
redis.call('HSET', KEYS[1], field, holder .. ' ' .. (now + ARGV[3]))
"""
)

# A body that frees the lease if the attempt still holds it. args: '1' to reset the step's losses too.
# An attempt that failed before it wrote anything hands out no receipt, so its counter is removed.
_RELEASE = """
if holds then
  redis.call('HDEL', marks, 'lease:' .. step)
  if args[1] == '1' then redis.call('HDEL', marks, 'losses:' .. step) end
end
if written == 0 and mode == 'late check' then redis.call('HDEL', marks, 'receipt:' .. holder) end
"""

# How a write is fenced and counted:
#   write        It needs the lease, and is counted in the receipt.
#   late         It goes through even if the lease is lost, as the result of a call that was made must.
#   check        It needs the lease, and is not counted, since it would do no harm if Redis lost it.
#   late check   It goes through even if the lease is lost, and is not counted.
Mode = Literal["write", "late", "check", "late check"]


class LeaseLost(SteadycrewError):
    """Another attempt has taken the step over, or this one has ended. It never fails a turn."""

    def __init__(self) -> None:
        super().__init__("This attempt no longer holds its step, so it may start nothing more.")


@dataclass(frozen=True)
class Granted:
    """What an attempt learns as it takes its lease."""

    # The fields of the turn's head, for `Head.parse`.
    head: dict[str, str]
    # The step's outcome, if an earlier attempt has recorded it.
    record: Record | None
    # How many attempts at the step have let their lease run out, as happens when a worker dies.
    losses: int


@cache
def _fenced(body: str) -> str:
    return NOW + APPEND + _FENCE.replace("%s", body)


async def request_stop(redis: Connection, turn_id: str, step: str, epoch: int) -> None:
    """The step's attempt learns of this when it next renews its lease, and no other begins."""
    await redis.lua(
        _REQUEST_STOP, [keys.turn(turn_id) + part for part in ("head", "marks")], *clear(step, epoch)
    )


class Lease:
    """One attempt's claim on one step."""

    def __init__(self, turn_id: str, step: str, epoch: int = 0) -> None:
        self.step = step
        self.holder = secrets.token_hex(5)
        # Why the attempt has to stop. It is kept here because the step's code may catch the exception.
        self.failure: SteadycrewError | None = None
        # The tool calls that it has started, other than those that a quick start's receipt has covered.
        self.untold_tool_calls = 0
        self._epoch = epoch
        self._turn = turn_id
        self._prefix = keys.turn(turn_id)
        self._run = ""
        self._written = 0
        # When the last successful renewal was sent. Redis received it later, so this errs on the safe side.
        self._extended_at = -math.inf

    @property
    def receipt(self) -> str:
        return f"{self.holder}:{self._written}" if self._written else ""

    @property
    def is_fresh(self) -> bool:
        """Whether the lease was renewed so recently that, by our own clock, it can't have run out."""
        return self.failure is None and time.monotonic() - self._extended_at < _FRESH_SECONDS

    async def take(self, redis: Connection, receipts: Sequence[str]) -> Granted | None:
        """Take the lease, or return None if another attempt holds it.

        If the step is recorded already, or its turn has ended, this reads its state and takes no lease.
        """
        names = [self._prefix + part for part in ("head", "marks", "journal")]
        sent_at = time.monotonic()
        verdict, *found = await redis.lua(
            _TAKE, names, *clear(self.step, self.holder, LEASE_SECONDS, " ".join(receipts), self._epoch)
        )
        if verdict == "busy":
            return None
        if verdict == STOPPED:
            raise TurnCancelledError("The step was cancelled.")
        self._raise_unless_held(verdict)
        written, head_reply, record, losses = found
        head = hash_fields(head_reply)
        self._written = written
        self._run = head.get("run", "")
        self._extended_at = sent_at
        return Granted(head, parse_record(record) if record else None, int(losses or 0))

    async def write(
        self, redis: Connection, body: str, parts: Sequence[str], *args: Any, mode: Mode = "write"
    ) -> Any:
        """Run the Lua `body` inside `_FENCE`, and return its result. Raises if the attempt may not write.

        `parts` are the ends of the names of the turn's keys that the body gets, from KEYS[5] on.
        """
        names = [self._prefix + part for part in ("head", "events", "seen", "marks", *parts)]
        claim = clear(self.step, self.holder, self._written, self._run, LEASE_SECONDS, mode)
        verdict, *outcome = await redis.lua(_fenced(body), names, *claim, *args)
        # A late write has an outcome even if the lease is lost. Only a rollback makes it raise then.
        if not outcome or verdict == "rolled back":
            self._raise_unless_held(verdict)
        written, result = outcome
        self._written = max(self._written, written)
        return result

    async def renew(self, redis: Connection) -> str:
        """Extend the lease, and return the turn's status or `STOPPED`. Raises if the lease is lost."""
        sent_at = time.monotonic()
        status: str = await self.write(redis, _RENEW, (), self._epoch, mode="check")
        self._extended_at = max(self._extended_at, sent_at)
        return status

    def cover(self, redis: Connection, busy_seconds: float) -> Cover:
        key, claim = self._prefix + "marks", [self.step, self.holder]
        return Cover(redis, _PROLONG, key, claim, seconds=LEASE_SECONDS, busy_seconds=busy_seconds)

    async def confirm(self, redis: Connection) -> None:
        """Raise unless the lease is ours now. Call this just before an effect that Redis can't fence.

        A fresh lease needs no request. A stale one is renewed. If the reply to that was itself delayed, the
        lease may have run out again meanwhile, so it is renewed once more.
        """
        for _ in range(_CONFIRM_TRIES):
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
        """Give the lease back after a success. This counts as a write, so there is always a receipt."""
        self._extended_at = -math.inf
        await self.write(redis, _RELEASE, (), int(forget_losses), mode="late")
        if not self._written:
            # Redis has no counter for this holder, so it has lost even the write that took the lease. The
            # attempt's result has no receipt to vouch for it, and the step has to be tried again.
            raise self.give_up()

    def give_up(self) -> SteadycrewError:
        """Note that the attempt has lost its step, and return the error for the caller to raise."""
        self.failure = self.failure or LeaseLost()
        return self.failure

    def _raise_unless_held(self, verdict: str) -> None:
        if verdict == "gone":
            self.failure = lost(self._turn, "its state")
        elif verdict == "rolled back":
            self.failure = rolled_back(self._turn)
        if verdict != "held":
            raise self.give_up()
