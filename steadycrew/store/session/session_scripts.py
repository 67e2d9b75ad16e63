"""The Lua scripts that change a session, and the keys that they work on."""

from __future__ import annotations

from steadycrew.store.sealing.sealed import READABLE

# The ends of a session's key names. Every script here but SET_META takes all of these keys, in this order.
KEY_PARTS = (
    "meta",  # hash: the fields of `SessionMeta`, and the fencing token of each graph's writer
    "queue",  # list: the turn that holds the session, and then those that wait for it
    "turns",  # set: every turn that has joined
    "exchanges",  # list: one `Exchange` for each turn that was committed
    "slots",  # hash: the session's slots
    "whole",  # hash: the full text of each message that was truncated, and the session's attachments
    "graph",  # with the next, an `OrderedHash` of LangGraph checkpoints
    "graph:index",
    # These normally belong to the user. A session with no user has its own: see `keys.long_term`.
    "memories",
    "memories:rank",
    "memories:vectors",
    "items",
    "items:index",
)
_NAMED_KEYS = "local meta, queue, turns, exchanges, slots, full_texts = unpack(KEYS)\n"

_MESSAGES_IN = (
    READABLE
    + """
local function messages_in(exchange)
  local fields = readable(exchange)
  return fields.count or #fields.messages
end
"""
)

# The rule for retries. A retried turn replaces its own exchange, which is safe only while nothing has built
# on that. So it must be the turn that committed last, and no other turn may be in the queue.
_MOVED_ON = """
local function moved_on(turn)
  local others = redis.call('LLEN', queue) - (redis.call('LPOS', queue, turn) and 1 or 0)
  return others > 0 or redis.call('HGET', meta, 'last') ~= turn
end
"""

# Applies that rule, and writes nothing. ARGV: the turn's id. Returns 1 if the session has moved on.
HAS_MOVED_ON = _NAMED_KEYS + _MOVED_ON + "return moved_on(ARGV[1])"

# Adds a turn to the queue, unless it is there already. The first user to join owns the session, and a
# session with turns in its queue has no time to live.
# ARGV: the turn's id, its user's id or '', the mode (see `SessionData.join`), the turn's epoch.
# Returns 'foreign' if the session is another user's, and 'moved' if a retry comes too late. Otherwise it
# returns the queue, which lacks the turn if the mode is 'reject' and the session is busy.
#
# For a retried turn it also notes the epoch, by which COMMIT recognises a stale commit.
JOIN = (
    _NAMED_KEYS
    + _MOVED_ON
    + """
local turn, user, mode, epoch = unpack(ARGV)
local owner = redis.call('HGET', meta, 'user')
if owner and owner ~= user then return 'foreign' end
if not redis.call('LPOS', queue, turn) then
  if mode == 'resume' and moved_on(turn) then return 'moved' end
  if mode ~= 'reject' or redis.call('LLEN', queue) == 0 then
    redis.call('HSET', meta, 'user', user)
    redis.call('RPUSH', queue, turn)
    redis.call('SADD', turns, turn)
    if redis.call('PTTL', meta) > 0 then
      for _, key in ipairs(KEYS) do redis.call('PERSIST', key) end
    end
  end
end
if epoch ~= '0' and redis.call('EXISTS', meta) == 1 then
  redis.call('HSET', meta, 'retried', turn, 'retries', epoch)
end
return redis.call('LRANGE', queue, 0, -1)
"""
)

# Saves a turn's exchange and slots, and takes the turn out of the queue.
# ARGV: the turn's id, the exchange's position, the exchange, the slots as JSON, the session's time to live
# in milliseconds, the turn's epoch, then the name and the text of each full text. All of position, exchange,
# time to live and epoch may be ''.
# Returns the turn that is now first in the queue, if there is one.
#
# A turn is saved only once, because only the first turn in the queue may save, and it leaves the queue in
# the same script. A retry puts the turn first in the queue again, where a delayed commit from before the
# retry would pass that test. Such a commit has an older epoch than JOIN noted, and is ignored.
COMMIT = (
    _NAMED_KEYS
    + _MESSAGES_IN
    + """
local turn, position, exchange, new_slots, ttl, epoch = unpack(ARGV, 1, 6)
local retried_turn, retry_epoch = unpack(redis.call('HMGET', meta, 'retried', 'retries'))
if retried_turn == turn and epoch ~= '' and tonumber(retry_epoch) > tonumber(epoch) then return false end
if redis.call('LINDEX', queue, 0) == turn and position ~= '' then
  position = tonumber(position)
  redis.call('HSET', meta, 'last', turn)
  if exchange ~= '' then
    redis.call('HINCRBY', meta, 'messages', messages_in(exchange))
    if redis.call('LLEN', exchanges) > position then
      -- A retried turn replaces the exchange of its failure.
      redis.call('HINCRBY', meta, 'messages', -messages_in(redis.call('LINDEX', exchanges, position)))
      redis.call('LSET', exchanges, position, exchange)
    else
      redis.call('RPUSH', exchanges, exchange)
    end
    if tonumber(redis.call('HGET', meta, 'exported') or 0) > position then
      redis.call('HSET', meta, 'exported', position)
    end
    redis.call('DEL', slots)
    for name, slot in pairs(cjson.decode(new_slots)) do redis.call('HSET', slots, name, slot) end
    for i = 7, #ARGV, 2 do redis.call('HSET', full_texts, ARGV[i], ARGV[i + 1]) end
  end
end
redis.call('LREM', queue, 0, turn)
if retried_turn == turn then redis.call('HDEL', meta, 'retried', 'retries') end
local next_turn = redis.call('LINDEX', queue, 0)
if not next_turn and ttl ~= '' then
  for _, key in ipairs(KEYS) do redis.call('PEXPIRE', key, ttl) end
end
return next_turn
"""
)

# Loads a session's past into Redis. It never overwrites exchanges, or recreates a session that was deleted.
# ARGV: the slots as JSON, the summary or '', then each exchange. Returns nothing.
FILL = (
    _NAMED_KEYS
    + _MESSAGES_IN
    + """
if redis.call('EXISTS', exchanges) == 1 or redis.call('EXISTS', meta) == 0 then return end
for i = 3, #ARGV do
  redis.call('RPUSH', exchanges, ARGV[i])
  redis.call('HINCRBY', meta, 'messages', messages_in(ARGV[i]))
end
for name, slot in pairs(cjson.decode(ARGV[1])) do redis.call('HSET', slots, name, slot) end
if ARGV[2] ~= '' then redis.call('HSET', meta, 'summary', ARGV[2]) end
redis.call('HSET', meta, 'exported', #ARGV - 2)
"""
)

# Sets one field of `meta`, but never recreates a session that was deleted.
# KEYS: meta. ARGV: the field, its value. Returns nothing.
SET_META = "if redis.call('EXISTS', KEYS[1]) == 1 then redis.call('HSET', KEYS[1], ARGV[1], ARGV[2]) end"
