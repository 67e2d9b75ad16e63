"""The Lua scripts that move a turn through its life, and the keys that they work on.

    CREATE -> queued -> CLAIM, ADMIT -> running -> BEGIN_COMMIT, END -> completed, failed or cancelled

A turn that is still queued can be committed too. REOPEN takes a failed turn back to queued, in a new epoch.
Each script checks the turn's state before it writes, so it is safe to repeat.
"""

from __future__ import annotations

from steadycrew.store.turn.lease_scripts import HAS_RECEIPTS

# The ends of a turn's key names. The scripts that take all of a turn's keys take them in this order.
KEY_PARTS = (
    "head",  # hash: the fields of `Head`
    "journal",  # hash: each step's record
    "marks",  # hash: leases, receipts, the state of unfinished calls, and small facts about steps
    "whole",  # hash: the full text of each record that was truncated, and all that `Kept` holds
    "slots",  # hash: the slots that the turn inherited or wrote
    "approvals",  # hash: approvals and other waits, and how they ended
    "events",  # stream: the events that clients follow
    "seen",  # hash: the idempotency keys of the events published so far
    "graph",  # with the next, an `OrderedHash` of the LangGraph checkpoints that last only for this turn
    "graph:index",
)

# Creates a queued turn with its input. The first ticket stored under a turn id is never replaced.
# KEYS: head, journal. ARGV: the ticket, the input's step id, the input's record.
# Returns the ticket that is stored.
CREATE = """
local head, journal = unpack(KEYS)
local ticket, input_step, input_record = unpack(ARGV)
if redis.call('HSETNX', head, 'ticket', ticket) == 1 then
  redis.call('HSET', head, 'status', 'queued')
  redis.call('HSET', journal, input_step, input_record)
end
return redis.call('HGET', head, 'ticket')
"""

# Gives a fork its first records and slots, unless a worker has opened it.
# KEYS: head, journal, slots. ARGV: the records and the slots, each as a JSON object. Returns nothing.
#
# A fork's version is in its ticket. A worker that knows nothing of forks would run its tools, so the head
# names a plan that doesn't exist, and such a worker fails the turn instead.
BEGIN_AS_FORK = """
local head, journal, slots = unpack(KEYS)
if redis.call('HGET', head, 'status') ~= 'queued' or redis.call('HEXISTS', head, 'run') == 1 then return end
redis.call('HSET', head, 'plan', '(a fork, which needs a newer steadycrew)')
for step, record in pairs(cjson.decode(ARGV[1])) do redis.call('HSET', journal, step, record) end
for name, write in pairs(cjson.decode(ARGV[2])) do redis.call('HSET', slots, name, write) end
"""

# Records which workflow run has a turn that has not ended. The first claim pins the plan for good.
# KEYS: head. ARGV: the run id, the plan's version, the Temporal namespace.
# Returns the head's fields, of which there are none if the turn is gone.
CLAIM = """
local head = KEYS[1]
local run, plan, namespace = unpack(ARGV)
local status, current_run = unpack(redis.call('HMGET', head, 'status', 'run'))
if current_run ~= run and (status == 'queued' or status == 'running') then
  redis.call('HSETNX', head, 'plan', plan)
  redis.call('HSET', head, 'run', run, 'namespace', namespace)
end
return redis.call('HGETALL', head)
"""

# Sets a queued turn running. Only the first admission stores the pin and the inherited slots, so a turn
# that is retried goes on with those that it had.
# KEYS: head, slots. ARGV: the pin, then the name and the value of each inherited slot. Returns nothing.
ADMIT = """
local head, slots = unpack(KEYS)
if redis.call('HGET', head, 'status') ~= 'queued' then return end
redis.call('HSET', head, 'status', 'running')
if redis.call('HSETNX', head, 'pin', ARGV[1]) == 1 then
  for i = 2, #ARGV, 2 do redis.call('HSET', slots, ARGV[i], ARGV[i + 1]) end
end
"""

# Sets one field of the head. It never recreates the head of a turn that was deleted.
# KEYS: head. ARGV: the field, its value. Returns nothing.
SET_FIELD = "if redis.call('EXISTS', KEYS[1]) == 1 then redis.call('HSET', KEYS[1], ARGV[1], ARGV[2]) end"

# Lets no more tool calls start, and marks the turn as rolled back if Redis lacks any of the receipts.
# KEYS: head, journal, marks. ARGV: the receipts, the error for a rollback, the commit's epoch or '' for any.
# Returns the head's fields, or none if the turn is gone or is in a later epoch.
#
# A rollback can take a retried turn back to its earlier failure. END ignores a turn that has ended, so in
# that case the error has to be replaced here.
BEGIN_COMMIT = (
    HAS_RECEIPTS
    + """
local head, marks = KEYS[1], KEYS[3]
local receipts, rollback_error, commit_epoch = unpack(ARGV)
local status, epoch = unpack(redis.call('HMGET', head, 'status', 'epoch'))
if not status or (commit_epoch ~= '' and tonumber(epoch or 0) > tonumber(commit_epoch)) then return {} end
if not has_receipts(marks, receipts) then
  redis.call('HSET', head, 'rolled_back', 1)
  if status == 'failed' then redis.call('HSET', head, 'error', rollback_error) end
end
if status == 'running' then redis.call('HSETNX', head, 'stopping', 'commit') end
return redis.call('HGETALL', head)
"""
)

# Stores the outcome, publishes the `done` event, and gives all of the turn's keys their time to live.
# A turn ends once in each epoch: nothing is written if it has ended, is gone, or is in a later epoch.
# KEYS: all of KEY_PARTS. ARGV: the head's new fields as JSON, the `done` event, the time to live in
# milliseconds, the receipts, the interpreter's snapshot or '', the commit's epoch.
# Returns 0 if Redis lacks one of the receipts, in which case nothing is written. Otherwise returns 1.
END = (
    HAS_RECEIPTS
    + """
local head, marks, events = KEYS[1], KEYS[3], KEYS[7]
local outcome, done_event, ttl, receipts, snapshot, commit_epoch = unpack(ARGV)
local status, epoch = unpack(redis.call('HMGET', head, 'status', 'epoch'))
if status ~= 'queued' and status ~= 'running' then return 1 end
if tonumber(epoch or 0) > tonumber(commit_epoch) then return 1 end
if not has_receipts(marks, receipts) then return 0 end
if snapshot ~= '' then redis.call('HSET', marks, 'snapshot', snapshot) end
for field, value in pairs(cjson.decode(outcome)) do redis.call('HSET', head, field, value) end
redis.call('HSET', head, 'ending_id', redis.call('XADD', events, '*', 'event', done_event))
redis.pcall('PUBLISH', events, '')
for _, key in ipairs(KEYS) do redis.call('PEXPIRE', key, ttl) end
return 1
"""
)

# Undoes END for a turn that failed in the given epoch, and starts the next epoch. Both the client and the
# workflow run this for one retry, and the check of the epoch lets only the first take effect.
# Undecided approvals are removed, with their events' idempotency keys, so that they can be asked again.
# KEYS: all of KEY_PARTS. ARGV: the epoch in which the turn failed. Returns nothing.
REOPEN = """
local head, approvals, events, seen = KEYS[1], KEYS[6], KEYS[7], KEYS[8]
local failed_epoch = ARGV[1]
local status, epoch, done_event_id = unpack(redis.call('HMGET', head, 'status', 'epoch', 'ending_id'))
if status ~= 'failed' or (epoch or '0') ~= failed_epoch then return end
redis.call('HSET', head, 'status', 'queued', 'epoch', failed_epoch + 1)
redis.call('XDEL', events, done_event_id)
redis.call('HDEL', head, 'ended_at', 'error', 'output', 'ending_id', 'stopping')
for _, key in ipairs(KEYS) do redis.call('PERSIST', key) end
for _, field in ipairs(redis.call('HKEYS', approvals)) do
  local id = string.match(field, '^asked:(.*)')
  if id and redis.call('HEXISTS', approvals, 'decided:' .. id) == 0 then
    redis.call('HDEL', approvals, field)
    redis.call('HDEL', seen, field)
  end
end
"""
