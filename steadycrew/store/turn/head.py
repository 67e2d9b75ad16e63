"""A turn's head: who it belongs to, what it is pinned to, and how it ended."""

from __future__ import annotations

import json
import time
from collections.abc import Iterable

from steadycrew.core.base import Frozen, Json
from steadycrew.core.wire.data import ENDED, ErrorInfo, Event
from steadycrew.core.wire.facts import Fact, V
from steadycrew.core.wire.journal import Record
from steadycrew.core.wire.money import Spend
from steadycrew.core.wire.protocol import CommitRequest
from steadycrew.core.wire.records import Pin, SlotWrite, Ticket
from steadycrew.core.wire.step_ids import INPUT, StepId
from steadycrew.store import keys
from steadycrew.store.connection import Connection
from steadycrew.store.ordered import Fence, OrderedHash
from steadycrew.store.turn.approvals import Approvals
from steadycrew.store.turn.events import EventStream
from steadycrew.store.turn.journal import FACT, Journal, lost, rolled_back
from steadycrew.store.turn.leases import HAS_RECEIPTS, Lease
from steadycrew.store.turn.step_journal import StepJournal

_PARTS = ("head", "journal", "marks", "whole", "slots", "approvals", "events", "seen", "graph", "graph:index")

_CREATE = """
if redis.call('HSETNX', KEYS[1], 'ticket', ARGV[1]) == 1 then
  redis.call('HSET', KEYS[1], 'status', 'queued')
  redis.call('HSET', KEYS[2], ARGV[2], ARGV[3])
end
return redis.call('HGET', KEYS[1], 'ticket')
"""

_REOPEN = """
local status, epoch, ending = unpack(redis.call('HMGET', KEYS[1], 'status', 'epoch', 'ending_id'))
if status ~= 'failed' or (epoch or '0') ~= ARGV[1] then return end
redis.call('HSET', KEYS[1], 'status', 'queued', 'epoch', ARGV[1] + 1)
redis.call('XDEL', KEYS[7], ending)
redis.call('HDEL', KEYS[1], 'ended_at', 'error', 'output', 'ending_id', 'stopping')
for _, key in ipairs(KEYS) do redis.call('PERSIST', key) end
for _, field in ipairs(redis.call('HKEYS', KEYS[6])) do
  local id = string.match(field, '^asked:(.*)')
  if id and redis.call('HEXISTS', KEYS[6], 'decided:' .. id) == 0 then
    redis.call('HDEL', KEYS[6], field)
    redis.call('HDEL', KEYS[8], field)
  end
end
"""

_CLAIM = """
local status, run = unpack(redis.call('HMGET', KEYS[1], 'status', 'run'))
if run ~= ARGV[1] and (status == 'queued' or status == 'running') then
  redis.call('HSETNX', KEYS[1], 'plan', ARGV[2])
  redis.call('HSET', KEYS[1], 'run', ARGV[1], 'namespace', ARGV[3])
end
return redis.call('HGETALL', KEYS[1])
"""

_STOPPING = "if redis.call('EXISTS', KEYS[1]) == 1 then redis.call('HSET', KEYS[1], 'stopping', 1) end"

_ADMIT = """
if redis.call('HGET', KEYS[1], 'status') ~= 'queued' then return end
redis.call('HSET', KEYS[1], 'status', 'running')
if redis.call('HSETNX', KEYS[1], 'pin', ARGV[1]) == 1 then
  for i = 2, #ARGV, 2 do redis.call('HSET', KEYS[2], ARGV[i], ARGV[i + 1]) end
end
"""

# A retried turn that Redis has taken back to its earlier failure gets the error here, as it won't end again.
_SEAL = (
    HAS_RECEIPTS
    + """
local status, epoch = unpack(redis.call('HMGET', KEYS[1], 'status', 'epoch'))
if not status or (ARGV[3] ~= '' and tonumber(epoch or 0) > tonumber(ARGV[3])) then return {} end
if not has_receipts(KEYS[3], ARGV[1]) then
  redis.call('HSET', KEYS[1], 'rolled_back', 1)
  if status == 'failed' then redis.call('HSET', KEYS[1], 'error', ARGV[2]) end
end
if status == 'running' then redis.call('HSET', KEYS[1], 'stopping', 1) end
return redis.call('HGETALL', KEYS[1])
"""
)

_KEEP = (
    "if redis.call('HGET', KEYS[1], 'status') == 'running' then redis.call('HSET', KEYS[3], unpack(ARGV)) end"
)

_END = (
    HAS_RECEIPTS
    + """
local status, epoch = unpack(redis.call('HMGET', KEYS[1], 'status', 'epoch'))
if (status ~= 'queued' and status ~= 'running') or tonumber(epoch or 0) > tonumber(ARGV[6]) then return 1 end
if not has_receipts(KEYS[3], ARGV[4]) then return 0 end
if ARGV[5] ~= '' then redis.call('HSET', KEYS[3], 'snapshot', ARGV[5]) end
for field, value in pairs(cjson.decode(ARGV[1])) do redis.call('HSET', KEYS[1], field, value) end
redis.call('HSET', KEYS[1], 'ending_id', redis.call('XADD', KEYS[7], '*', 'event', ARGV[2]))
for _, key in ipairs(KEYS) do redis.call('PEXPIRE', key, ARGV[3]) end
return 1
"""
)


class Head(Frozen):
    """`epoch` counts retries of the whole turn. `output` names the record that is its result.

    `namespace` is the Temporal namespace that runs it. If `rolled_back`, Redis has lost some of its writes.
    """

    ticket: Ticket
    status: str
    plan: str | None = None
    run: str | None = None
    epoch: int = 0
    pin: Pin | None = None
    spend: Spend = Spend()
    output: StepId | None = None
    error: ErrorInfo | None = None
    ended_at: float | None = None
    namespace: str | None = None
    rolled_back: bool = False

    @property
    def ended(self) -> bool:
        return self.status in ENDED

    @classmethod
    def parse(cls, fields: dict[str, str]) -> Head:
        parsed = {name: json.loads(fields[name]) for name in ("ticket", "pin", "error") if name in fields}
        spend = {name: fields.get(f"spend:{name}", 0) for name in Spend.model_fields}
        return cls.model_validate({**fields, **parsed, "spend": spend})


def _head_of(fields: list[str]) -> Head:
    return Head.parse(dict(zip(fields[::2], fields[1::2], strict=True)))


class TurnData:
    def __init__(self, connection: Connection, turn_id: str) -> None:
        self.id = turn_id
        self._redis = connection
        self._prefix = keys.turn(turn_id)
        self._keys = [self._prefix + part for part in _PARTS]
        self.journal = Journal(connection, turn_id)
        self.events = EventStream(connection, turn_id)
        self.approvals = Approvals(connection, turn_id)

    def step_journal(self, lease: Lease) -> StepJournal:
        return StepJournal(self._redis, self.id, lease)

    def checkpoints(self, lease: Lease) -> OrderedHash:
        fence = Fence(self._prefix + "marks", f"lease:{lease.step}", lease)
        return OrderedHash(self._redis, self._prefix + "graph", fence)

    async def create(self, ticket: Ticket, message: Record) -> Ticket:
        """Returns the ticket that holds the id, which is an earlier one if there is any."""
        stored = await self._redis.lua(_CREATE, self._keys[:2], ticket.dumps(), INPUT, message.dumps())
        return Ticket.model_validate_json(stored)

    async def find(self) -> Head | None:
        fields = await self._redis.do("HGETALL", self._keys[0])
        return Head.parse(fields) if "ticket" in fields else None

    async def head(self) -> Head:
        head = await self.find()
        if head is None:
            raise lost(self.id, "its state")
        return head

    async def reopen(self, epoch: int) -> None:
        """Queue a turn that failed in `epoch` again. Its open questions are asked afresh; decisions stay."""
        await self._redis.lua(_REOPEN, self._keys, epoch)

    async def claim(self, run_id: str, plan: str, namespace: str) -> Head:
        """Give the turn to a run of its workflow, and pin its plan, unless it has ended."""
        fields = await self._redis.lua(_CLAIM, self._keys[:1], run_id, plan, namespace)
        if not fields:
            raise lost(self.id, "its state")
        return _head_of(fields)

    async def admit(self, pin: Pin, inherited: Iterable[SlotWrite]) -> None:
        pairs = [part for write in inherited for part in (write.slot.name, f"|{write.dumps()}")]
        await self._redis.lua(_ADMIT, [self._keys[0], self._prefix + "slots"], pin.dumps(), *pairs)

    async def mark_stopping(self) -> None:
        """After a cancel. A worker may be handed a waiting tool call before it hears of the cancel."""
        await self._redis.lua(_STOPPING, self._keys[:1])

    async def snapshot(self) -> Json | None:
        """The interpreter's state when the turn last failed."""
        stored = await self._redis.do("HGET", self._prefix + "marks", "snapshot")
        return dict(json.loads(stored)) if stored else None

    async def seal(self, closing: CommitRequest) -> Head | None:
        """Let no more calls start, so that the commit reads a final record. Check its receipts.

        None if the turn is gone, or has been retried since `closing`.
        """
        epoch = "" if closing.epoch is None else closing.epoch
        error = ErrorInfo.of(rolled_back(self.id)).dumps()
        fields = await self._redis.lua(_SEAL, self._keys[:3], " ".join(closing.receipts), error, epoch)
        return _head_of(fields) if fields else None

    async def keep_fact(self, fact: Fact[V], value: V) -> None:
        """For the commit, which holds no lease."""
        await self._redis.lua(_KEEP, self._keys[:3], FACT + fact.key, fact.encode(value))

    async def end(self, closing: CommitRequest, retention: float, epoch: int) -> bool:
        """False, with nothing written, if Redis has gone back since the turn was sealed."""
        fields = {"status": closing.status, "ended_at": repr(time.time()), "output": closing.output}
        fields["error"] = closing.error.dumps() if closing.error else None
        done = Event(type="done", status=closing.status, error=closing.error)
        stored = json.dumps({name: value for name, value in fields.items() if value})
        snapshot = json.dumps(closing.snapshot) if closing.snapshot else ""
        arguments = (stored, done.dumps(), int(retention * 1000), " ".join(closing.receipts), snapshot, epoch)
        return bool(await self._redis.lua(_END, self._keys, *arguments))

    async def delete(self) -> bool:
        return bool(await self._redis.do("DEL", *self._keys))
