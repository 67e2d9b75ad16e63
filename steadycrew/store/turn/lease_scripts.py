"""The Lua scripts that take, keep and give back a step's lease. `leases` says what it is for.

Their state is kept in the turn's `marks` hash:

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

from functools import cache

from steadycrew.store.connection import NOW
from steadycrew.store.turn.events import APPEND
from steadycrew.store.turn.read_ahead import READ_AHEAD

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
REQUEST_STOP = (
    _EPOCHS
    + """
if redis.call('HGET', KEYS[1], 'status') ~= 'running' then return end
redis.call('HSET', KEYS[2], 'stop:' .. ARGV[1], epochs(KEYS[1], ARGV[2]))
"""
)

# Takes a step's lease, if it is free or has run out. Taking over one that ran out counts as a loss.
# KEYS: head, events, seen, marks, journal, whole, slots. ARGV: the step, the holder, the lease's length in
# seconds, the receipts of the steps before, the step's epoch, '0' to leave even a lease that has run out,
# events to publish whatever the verdict, and what to read ahead.
# Returns the verdict. After 'held' come the count of the holder's writes, the head's fields, the step's
# record or '', the step's losses, and what was read ahead. After 'busy' comes the other attempt's receipt.
#
# A step that is recorded already needs no lease. Its attempt still gets a receipt, so that later steps
# notice if Redis loses the record. Steps start only after their turn was admitted, so a turn that is
# 'queued' means that Redis has lost the admission.
TAKE = (
    NOW
    + HAS_RECEIPTS
    + _EPOCHS
    + APPEND
    + READ_AHEAD
    + """
local head, _, _, marks, journal, whole, slots = unpack(KEYS)
local step, holder, seconds, receipts, epoch, takes_over, events, wanted = unpack(ARGV)
append(cjson.decode(events))
local status, went_back = unpack(redis.call('HMGET', head, 'status', 'rolled_back'))
if not status then return {'gone'} end
if went_back or status == 'queued' or not has_receipts(marks, receipts) then return {'rolled back'} end
local record, written = redis.call('HGET', journal, step) or '', 0
if status == 'running' and record ~= '' then
  written = redis.call('HINCRBY', marks, 'receipt:' .. holder, 1)
elseif status == 'running' then
  local other, expiry = string.match(redis.call('HGET', marks, 'lease:' .. step) or '', '(.*) (.*)')
  local had_another = other and other ~= holder
  if had_another and (tonumber(expiry) > now or takes_over == '0') then
    return {'busy', other .. ':' .. (redis.call('HGET', marks, 'receipt:' .. other) or 0)}
  end
  if redis.call('HGET', marks, 'stop:' .. step) == epochs(head, epoch) then return {'stopped'} end
  if had_another then redis.call('HINCRBY', marks, 'losses:' .. step, 1) end
  redis.call('HSET', marks, 'lease:' .. step, holder .. ' ' .. (now + seconds))
  redis.call('HSETNX', marks, 'receipt:' .. holder, 0)
end
local losses = redis.call('HGET', marks, 'losses:' .. step)
local ahead = read_ahead({marks = marks, journal = journal, whole = whole, slots = slots}, wanted)
return {'held', written, redis.call('HGETALL', head), record, losses, ahead}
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
RENEW = (
    _EPOCHS
    + """
extend()
local is_stopped = redis.call('HGET', marks, 'stop:' .. step) == epochs(head, args[1])
return status == 'running' and is_stopped and 'stopped' or status
"""
)

# For the deputy. KEYS: marks. ARGV: the step, the holder, the lease's length in seconds.
PROLONG = (
    NOW
    + """
local field, holder = 'lease:' .. ARGV[1], ARGV[2]
if string.match(redis.call('HGET', KEYS[1], field) or '', '(.*) ') ~= holder then return end
redis.call('HSET', KEYS[1], field, holder .. ' ' .. (now + ARGV[3]))
"""
)

# A body that frees the lease if the attempt still holds it. args: '1' to reset the step's losses too.
# An attempt that failed before it wrote anything hands out no receipt, so its counter is removed.
RELEASE = """
if holds then
  redis.call('HDEL', marks, 'lease:' .. step)
  if args[1] == '1' then redis.call('HDEL', marks, 'losses:' .. step) end
end
if written == 0 and mode == 'late check' then redis.call('HDEL', marks, 'receipt:' .. holder) end
"""


@cache
def fenced(body: str) -> str:
    return NOW + APPEND + _FENCE.replace("%s", body)
