"""The Lua that keeps and reads an index, and the keys that it works on."""

from __future__ import annotations

from typing import Literal

from steadycrew.store import keys
from steadycrew.store.connection import NOW
from steadycrew.store.index.entries import TIME_DIGITS

ListName = Literal["turns", "sessions", "inbox", "audit"]

# The crew's sorted sets that every release of steadycrew writes, and that an index follows. The first holds
# all of the list's items. Earlier releases note nothing as due, so the index keeps a copy of each set, and
# finds their writes by comparing the two.
_SOURCES = {"turns": ("turns", "expiring"), "inbox": ("inbox",)}


def index_keys(crew: str, name: ListName) -> list[str]:
    prefix = keys.crew(crew)
    index = f"{prefix}index:{name}"
    return [
        index,  # sorted set: the entries
        f"{index}:rows",  # hash: each item's entries, by its id
        f"{index}:due",  # sorted set: the ids of the items to read again, scored by when
        *(key for source in _SOURCES.get(name, ()) for key in (prefix + source, f"{index}:seen:{source}")),
    ]


def progress_key(crew: str) -> str:
    """A hash that says how far the crew's indexes have followed what isn't a sorted set."""
    return keys.crew(crew) + "index:progress"


# Defines `index_at(first, sources)`, the index whose `index_keys` start at KEYS[first], and what can be done
# to one. Call `changed` after each write to an item, or to its place in a source.
#
# An item that has changed is due at minus the time. That is always in the past, and differs for each change,
# so that SETTLE can tell whether the item has changed again since it was taken.
INDEX = (
    NOW
    + """
local function index_at(first, sources)
  local index = {entries = KEYS[first], rows = KEYS[first + 1], due = KEYS[first + 2], sources = {}}
  for i = 1, sources do index.sources[i] = {KEYS[first + 2 * i + 1], KEYS[first + 2 * i + 2]} end
  return index
end

-- When Redis is full, it refuses a script only if the script's first write could take memory. This one can't.
-- It is for small amounts of work, so that an operator can still find what to delete, and delete it.
local function go_on_if_full(index)
  redis.call('ZREM', index.due, '')
end

local function file(index, id, row)
  local old = redis.call('HGET', index.rows, id) or ''
  if old == row then return end
  local prefixes, position = string.match(old, '^([^|]*)|?(.*)$')
  for prefix in string.gmatch(prefixes, '[^ ]+') do redis.call('ZREM', index.entries, prefix .. position) end
  prefixes, position = string.match(row, '^([^|]*)|?(.*)$')
  for prefix in string.gmatch(prefixes, '[^ ]+') do
    redis.call('ZADD', index.entries, 0, prefix .. position)
  end
  if row == '' then redis.call('HDEL', index.rows, id) else redis.call('HSET', index.rows, id, row) end
end

local function changed(index, id)
  local is_listed = true
  for i, pair in ipairs(index.sources) do
    local score = redis.call('ZSCORE', pair[1], id)
    if score then redis.call('ZADD', pair[2], score, id) else redis.call('ZREM', pair[2], id) end
    if i == 1 then is_listed = score end
  end
  if is_listed then
    redis.call('ZADD', index.due, -now, id)
  else
    file(index, id, '')
    redis.call('ZREM', index.due, id)
  end
end
"""
)

# Defines `sweep(turns, count)`, which takes up to `count` turns whose data has expired out of their list,
# and returns how many it took. Members of a sorted set can't expire by themselves.
SWEEP = """
local function sweep(turns, count)
  local listed, expiring = turns.sources[1][1], turns.sources[2][1]
  local expired = redis.call('ZRANGEBYSCORE', expiring, '-inf', now, 'LIMIT', 0, count)
  for _, turn in ipairs(expired) do
    redis.call('ZREM', listed, turn)
    redis.call('ZREM', expiring, turn)
    changed(turns, turn)
  end
  return #expired
end
"""

# Defines `follow(index, count)`, which notes about `count` of the changes that an earlier release has made
# to the index's sources, and returns how many it noted.
#
# It compares a source with its copy at a fixed number of ranks, counted from the newest. A member that only
# one of them has shifts every rank behind it. From a rank that differs, a binary search leads to that member.
FOLLOW = """
local function rank_of_difference(source, copy)
  local function differs(rank)
    local one = redis.call('ZREVRANGE', source, rank, rank, 'WITHSCORES')
    local other = redis.call('ZREVRANGE', copy, rank, rank, 'WITHSCORES')
    return one[1] ~= other[1] or one[2] ~= other[2]
  end
  local last = math.max(redis.call('ZCARD', source), redis.call('ZCARD', copy)) - 1
  local same = -1
  for probe = 0, 23 do
    local rank = math.min(last, probe < 16 and probe or math.ceil(last * (probe - 15) / 8))
    if rank > same then
      if differs(rank) then
        while rank - same > 1 do
          local middle = math.floor((same + rank) / 2)
          if differs(middle) then rank = middle else same = middle end
        end
        return rank
      end
      same = rank
    end
  end
end

local function follow(index, count)
  local noted = 0
  for _, pair in ipairs(index.sources) do
    while noted < count do
      local rank, noted_before = rank_of_difference(unpack(pair)), noted
      if not rank then break end
      for _, key in ipairs(pair) do
        for _, id in ipairs(redis.call('ZREVRANGE', key, rank, rank + 49)) do
          if redis.call('ZSCORE', pair[1], id) ~= redis.call('ZSCORE', pair[2], id) then
            changed(index, id)
            noted = noted + 1
          end
        end
      end
      if noted == noted_before then break end
    end
  end
  return noted
end
"""

# The end of a script that has defined `index`, and `find_changes(count)`, which returns how many it found.
# Returns items that are due, and leaves them so until they are settled.
# ARGV: how many to take, and the time at which the caller began to catch up, or '' for now.
# Returns that time, 1 if there may be more, and each item's id and score.
TAKE = """
local count, began = tonumber(ARGV[1]), ARGV[2] == '' and string.format('%.6f', now) or ARGV[2]
local function take()
  return redis.call('ZRANGEBYSCORE', index.due, '-inf', began, 'WITHSCORES', 'LIMIT', 0, count)
end
local due, found = take(), 0
if #due < 2 * count then
  found = find_changes(count)
  if found > 0 then due = take() end
end
return {began, (#due == 2 * count or found >= count) and 1 or 0, due}
"""

# Files items that were taken and read.
# KEYS: the `index_keys` of the sessions, then those of the list. ARGV: a JSON list with, for each item, its
# id, the score with which it was taken, and the fields of its `Reading`. Then 1 if they are part of a
# backlog, which has to wait while Redis is full. Returns nothing.
#
# An item that is no longer due has left its list, or was settled by someone who read it no earlier than its
# last change. One that has changed again is filed for now, and stays due.
SETTLE = (
    INDEX
    + """
local sessions, index = index_at(1, 0), index_at(4, 0)
if ARGV[2] ~= '1' then go_on_if_full(index) end
for _, item in ipairs(cjson.decode(ARGV[1])) do
  local id, taken, row, again_in, session = unpack(item)
  local score = tonumber(redis.call('ZSCORE', index.due, id) or '')
  if score then
    file(index, id, row)
    if session ~= '' then changed(sessions, session) end
    if score ~= tonumber(taken) then
      if score > now then redis.call('ZADD', index.due, now, id) end
    elseif again_in == cjson.null then
      redis.call('ZREM', index.due, id)
    else
      redis.call('ZADD', index.due, now + again_in, id)
    end
  end
end
"""
)

# KEYS: the `index_keys`. ARGV: the ids of items that have changed. Returns nothing.
CHANGED = (
    INDEX
    + """
local index = index_at(1, (#KEYS - 3) / 2)
go_on_if_full(index)
for _, id in ipairs(ARGV) do changed(index, id) end
"""
)

# Reads positions in order. Its work depends on how many it returns, and on how many prefixes match.
# KEYS: the entries. ARGV: a JSON pattern from `pattern_of`, the two ends of a `Span`, 1 for newest first,
# and a count. Returns at least that many positions, or all if there are fewer.
#
# Lua compares text by the server's locale, so the merge goes by the positions' times alone. It includes those
# that tie with the last, up to the count from each prefix, and the caller sorts them.
QUERY = (
    f"local time_digits = {TIME_DIGITS}"
    + """
local entries, pattern = KEYS[1], cjson.decode(ARGV[1])
local after, before, newest_first, count = ARGV[2], ARGV[3], ARGV[4] == '1', tonumber(ARGV[5])

local function first_between(low, high, backwards)
  low, high = '(' .. low, '(' .. high
  if backwards then return redis.call('ZREVRANGEBYLEX', entries, high, low, 'LIMIT', 0, 1)[1] end
  return redis.call('ZRANGEBYLEX', entries, low, high, 'LIMIT', 0, 1)[1]
end

-- A run is the unread entries of one prefix. The run with the lowest `order` has the next position.
local function advance(run)
  local entry = first_between(run.low, run.high, newest_first)
  if not entry then return false end
  run[newest_first and 'high' or 'low'] = entry
  run.position = string.sub(entry, run.start)
  run.order = tonumber(string.sub(run.position, 1, time_digits), 16) * (newest_first and -1 or 1)
  return true
end

local runs = {}
local function find_runs(prefix, depth)
  local allowed = pattern[depth]
  if not allowed then
    local run = {low = prefix .. after, high = prefix .. before, start = #prefix + 1, taken = 0}
    if advance(run) then table.insert(runs, run) end
  elseif #allowed > 0 then
    for _, code in ipairs(allowed) do find_runs(prefix .. code, depth + 1) end
  else
    -- Any code matches, so jump from each one that is in use to the next.
    local entry = first_between(prefix, prefix .. '~')
    while entry do
      local longer = string.sub(entry, 1, (string.find(entry, '.', #prefix + 1, true)))
      find_runs(longer, depth + 1)
      entry = first_between(longer .. '~', prefix .. '~')
    end
  end
end
find_runs('', 1)

local found, last_order = {}, nil
while #runs > 0 do
  local best = 1
  for i = 2, #runs do
    if runs[i].order < runs[best].order then best = i end
  end
  local run = runs[best]
  if #found >= count and run.order ~= last_order then break end
  table.insert(found, run.position)
  last_order, run.taken = run.order, run.taken + 1
  if run.taken == count or not advance(run) then table.remove(runs, best) end
end
return found
"""
)
