"""A session: its owner, its queue of turns, its exchanges, its summary and its slots."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence

from steadycrew.core.base import Frozen
from steadycrew.core.errors import AccessError, StateLostError
from steadycrew.core.wire.data import Slot
from steadycrew.core.wire.records import Exchange, Owner, Summary
from steadycrew.store import keys
from steadycrew.store.connection import Connection
from steadycrew.store.ordered import Fence, OrderedHash
from steadycrew.store.parsing import parse_shared
from steadycrew.store.turn.leases import Lease

_PARTS = ("meta", "queue", "turns", "exchanges", "slots", "whole", "graph", "graph:index")
_ANONYMOUS_PARTS = ("memories", "memories:rank", "memories:vectors", "items", "items:index")
_WRITER = "writer:"

_JOIN = """
local owner = redis.call('HGET', KEYS[1], 'user')
if owner and owner ~= ARGV[2] then return 'foreign' end
if not redis.call('LPOS', KEYS[2], ARGV[1]) then
  local busy = redis.call('LLEN', KEYS[2]) > 0
  if ARGV[3] == 'resume' and (busy or redis.call('HGET', KEYS[1], 'last') ~= ARGV[1]) then return 'moved' end
  if ARGV[3] ~= 'reject' or not busy then
    redis.call('HSET', KEYS[1], 'user', ARGV[2])
    redis.call('RPUSH', KEYS[2], ARGV[1])
    redis.call('SADD', KEYS[3], ARGV[1])
    if redis.call('PTTL', KEYS[1]) > 0 then
      for _, key in ipairs(KEYS) do redis.call('PERSIST', key) end
    end
  end
end
if ARGV[4] ~= '0' and redis.call('EXISTS', KEYS[1]) == 1 then
  redis.call('HSET', KEYS[1], 'retried', ARGV[1], 'retries', ARGV[4])
end
return redis.call('LRANGE', KEYS[2], 0, -1)
"""

# Only the turn at the head of the queue writes, and it leaves in the same instant. So it writes once.
# A retried turn is at the head once more, where a commit that is left over from before must not count.
_COMMIT = """
local retried, retries = unpack(redis.call('HMGET', KEYS[1], 'retried', 'retries'))
if retried == ARGV[1] and ARGV[6] ~= '' and tonumber(retries) > tonumber(ARGV[6]) then return false end
if redis.call('LINDEX', KEYS[2], 0) == ARGV[1] and ARGV[2] ~= '' then
  local position = tonumber(ARGV[2])
  redis.call('HSET', KEYS[1], 'last', ARGV[1])
  if ARGV[3] ~= '' then
    redis.call('HINCRBY', KEYS[1], 'messages', #cjson.decode(ARGV[3]).messages)
    if redis.call('LLEN', KEYS[4]) > position then
      local replaced = cjson.decode(redis.call('LINDEX', KEYS[4], position))
      redis.call('HINCRBY', KEYS[1], 'messages', -#replaced.messages)
      redis.call('LSET', KEYS[4], position, ARGV[3])
    else
      redis.call('RPUSH', KEYS[4], ARGV[3])
    end
    if tonumber(redis.call('HGET', KEYS[1], 'exported') or 0) > position then
      redis.call('HSET', KEYS[1], 'exported', position)
    end
    redis.call('DEL', KEYS[5])
    for name, slot in pairs(cjson.decode(ARGV[4])) do redis.call('HSET', KEYS[5], name, slot) end
    for i = 7, #ARGV, 2 do redis.call('HSET', KEYS[6], ARGV[i], ARGV[i + 1]) end
  end
end
redis.call('LREM', KEYS[2], 0, ARGV[1])
if retried == ARGV[1] then redis.call('HDEL', KEYS[1], 'retried', 'retries') end
local following = redis.call('LINDEX', KEYS[2], 0)
if not following and ARGV[5] ~= '' then
  for _, key in ipairs(KEYS) do redis.call('PEXPIRE', key, ARGV[5]) end
end
return following
"""

_FILL = """
if redis.call('EXISTS', KEYS[4]) == 1 or redis.call('EXISTS', KEYS[1]) == 0 then return end
for i = 3, #ARGV do
  redis.call('RPUSH', KEYS[4], ARGV[i])
  redis.call('HINCRBY', KEYS[1], 'messages', #cjson.decode(ARGV[i]).messages)
end
for name, slot in pairs(cjson.decode(ARGV[1])) do redis.call('HSET', KEYS[5], name, slot) end
if ARGV[2] ~= '' then redis.call('HSET', KEYS[1], 'summary', ARGV[2]) end
redis.call('HSET', KEYS[1], 'exported', #ARGV - 2)
"""

_SET = "if redis.call('EXISTS', KEYS[1]) == 1 then redis.call('HSET', KEYS[1], ARGV[1], ARGV[2]) end"


class SessionMeta(Frozen):
    """`last` is the turn that committed last. `exported` counts the exchanges that a user's store has."""

    user_id: str | None = None
    length: int = 0
    messages: int = 0
    last: str | None = None
    summary: Summary | None = None
    exported: int = 0


class MovedOn(Exception):
    """The session has had another turn since the one that is being retried."""


def foreign(owner: Owner) -> AccessError:
    return AccessError(
        f'Session "{owner.session_id}" belongs to another user. Pass its own user id, or use another session.'
    )


class SessionData:
    def __init__(self, connection: Connection, owner: Owner) -> None:
        self._redis = connection
        self._owner = owner
        self._prefix = keys.session(owner)
        self._keys = [self._prefix + part for part in (*_PARTS, *_ANONYMOUS_PARTS)]
        self.items = OrderedHash(connection, keys.long_term(owner) + "items")

    async def claim_checkpoints(self, agent: str, lease: Lease) -> None:
        """Become the one attempt that may write the state of the agent's graph.

        In a cluster a session is not on its turn's node, so no script here can see the lease. The lease is
        checked after the claim instead: whoever takes the step later then also claims later, and wins.
        """
        await self._redis.lua(_SET, self._keys[:1], _WRITER + agent, lease.holder)
        await lease.renew(self._redis)

    def checkpoints(self, agent: str, lease: Lease) -> OrderedHash:
        return OrderedHash(self._redis, self._prefix + "graph", Fence(self._keys[0], _WRITER + agent, lease))

    async def join(self, turn_id: str, how: str, epoch: int = 0) -> list[str]:
        """Queue the turn, unless `how` is reject and another is there. Returns the queue."""
        answer = await self._redis.lua(_JOIN, self._keys, turn_id, self._owner.user_id or "", how, epoch)
        if answer == "foreign":
            raise foreign(self._owner)
        if answer == "moved":
            raise MovedOn
        return list(answer)

    async def commit(
        self,
        turn_id: str,
        position: int | None = None,
        exchange: Exchange | None = None,
        slots: Sequence[Slot] = (),
        whole: Mapping[str, str] | None = None,
        ttl: float | None = None,
        epoch: int | None = None,
    ) -> str | None:
        """Leave the queue, saving the exchange of a turn that was admitted. Returns the next turn."""
        following: str | None = await self._redis.lua(
            _COMMIT,
            self._keys,
            turn_id,
            "" if position is None else position,
            exchange.dumps() if exchange else "",
            _slots_json(slots),
            int(ttl * 1000) if ttl else "",
            "" if epoch is None else epoch,
            *(part for pair in (whole or {}).items() for part in pair),
        )
        return following

    async def fill(
        self, exchanges: Sequence[Exchange], slots: Sequence[Slot], summary: Summary | None
    ) -> None:
        """Take the session's past from a user's own store, if Redis has none."""
        stored = [exchange.dumps() for exchange in exchanges]
        await self._redis.lua(
            _FILL, self._keys, _slots_json(slots), summary.dumps() if summary else "", *stored
        )

    async def meta(self) -> SessionMeta | None:
        fields, length = await self._redis.many([("HGETALL", self._keys[0]), ("LLEN", self._keys[3])])
        if "user" not in fields:
            return None
        return SessionMeta(
            user_id=fields["user"] or None,
            length=length,
            messages=int(fields.get("messages", 0)),
            last=fields.get("last"),
            summary=Summary.model_validate_json(fields["summary"]) if "summary" in fields else None,
            exported=int(fields.get("exported", 0)),
        )

    async def exchanges(self, start: int, stop: int) -> list[Exchange]:
        stored = await self._redis.do("LRANGE", self._keys[3], start, stop - 1) if stop > start else []
        if len(stored) < stop - start:
            raise StateLostError(
                f'Redis no longer holds the messages of session "{self._owner.session_id}".'
                " Restore Redis from"
                " a backup, or start a new session. `steadycrew doctor` checks persistence and eviction."
            )
        return [parse_shared(Exchange.model_validate_json, exchange) for exchange in stored]

    async def uncut(self, exchange: Exchange) -> Exchange:
        """The exchange with its large tool results whole."""
        if not exchange.cut:
            return exchange
        texts = await self._redis.do("HMGET", self._prefix + "whole", *exchange.cut.values())
        messages = list(exchange.messages)
        for index, text in zip(exchange.cut, texts, strict=True):
            messages[index] = messages[index].model_copy(update={"content": text or messages[index].content})
        return exchange.model_copy(update={"messages": messages, "cut": {}})

    async def slots(self) -> list[Slot]:
        return [Slot.model_validate_json(slot) for slot in await self._redis.do("HVALS", self._keys[4])]

    async def save_summary(self, summary: Summary) -> None:
        await self._redis.lua(_SET, self._keys[:1], "summary", summary.dumps())

    async def hand_to(self, user_id: str | None) -> None:
        """Give the session to the owner that a user's own store knows it by."""
        await self._redis.lua(_SET, self._keys[:1], "user", user_id or "")

    async def mark_exported(self, count: int) -> None:
        await self._redis.lua(_SET, self._keys[:1], "exported", count)

    async def queue(self) -> list[str]:
        return list(await self._redis.do("LRANGE", self._keys[1], 0, -1))

    async def turns(self) -> list[str]:
        return sorted(await self._redis.do("SMEMBERS", self._keys[2]))

    async def delete(self) -> None:
        await self._redis.do("DEL", *self._keys)


def _slots_json(slots: Sequence[Slot]) -> str:
    return json.dumps({slot.name: slot.dumps() for slot in slots})
