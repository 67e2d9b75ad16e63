"""A turn in Redis. Its head is the hash that says whose it is, what state it is in, and how it ended."""

from __future__ import annotations

import asyncio
import json
import time
from collections.abc import Iterable, Mapping, Sequence

from steadycrew.core.base import Frozen, Json
from steadycrew.core.wire.data import ENDED, ErrorInfo, Event
from steadycrew.core.wire.facts import Fact, V
from steadycrew.core.wire.money import Spend
from steadycrew.core.wire.protocol import CommitRequest
from steadycrew.core.wire.records import Record
from steadycrew.core.wire.step_ids import INPUT, StepId
from steadycrew.core.wire.stored import Pin, SlotWrite, Ticket
from steadycrew.store import keys
from steadycrew.store.batches import one_request
from steadycrew.store.connection import Connection
from steadycrew.store.parsing import hash_fields
from steadycrew.store.sealing.arguments import Clear, Stamped, clear, pairs
from steadycrew.store.turn import head_scripts
from steadycrew.store.turn.approvals import Approvals
from steadycrew.store.turn.events import EventStream
from steadycrew.store.turn.journal import FACT, Journal, lost, rolled_back
from steadycrew.store.turn.kept import MEMORIES, SLOT, Kept
from steadycrew.store.turn.leases import Lease
from steadycrew.store.turn.ordered import Fence, OrderedHash
from steadycrew.store.turn.recording import StoredRecording
from steadycrew.store.turn.step_journal import StepJournal
from steadycrew.store.turn.waits import PostedWaits

# Stores a fact, but only while the turn is running.
# KEYS: head, journal, marks. ARGV: the fact's field, its value. Returns nothing.
_KEEP = (
    "if redis.call('HGET', KEYS[1], 'status') == 'running' then redis.call('HSET', KEYS[3], unpack(ARGV)) end"
)


class Head(Frozen):
    ticket: Ticket
    # One of queued, running, completed, failed and cancelled. A turn that waits is running.
    status: str
    # The version of the crew that the turn runs on. It is None until a worker has opened the turn.
    plan: str | None = None
    # The id of the workflow run that last claimed the turn.
    run: str | None = None
    # How often the whole turn has been retried. It tells a delayed write from before a retry from a new one.
    epoch: int = 0
    # What the turn inherited from its session. It is None until the turn has been first in the queue.
    pin: Pin | None = None
    spend: Spend = Spend()
    # The id of the step whose record is the turn's result.
    output: StepId | None = None
    error: ErrorInfo | None = None
    ended_at: float | None = None
    # The Temporal namespace that runs the turn.
    namespace: str | None = None
    # Whether Redis is known to have lost some of the turn's writes, as it can in a failover.
    rolled_back: bool = False
    # The latest live fork that descends from it.
    live_fork: str | None = None
    # "1" after a cancel, or else "commit" once that has begun. With either, no tool call starts.
    stopping: str = ""

    @property
    def is_being_cancelled(self) -> bool:
        return self.stopping == "1" and not self.ended

    @property
    def ended(self) -> bool:
        return self.status in ENDED

    @classmethod
    def parse(cls, fields: dict[str, str]) -> Head:
        parsed: Json = {
            name: json.loads(fields[name]) for name in ("ticket", "pin", "error") if name in fields
        }
        spend = {name: fields.get(f"spend:{name}", 0) for name in Spend.model_fields}
        if fork := parsed["ticket"].get("fork"):
            parsed["plan"] = fork["version"]
        return cls.model_validate({**fields, **parsed, "spend": spend})


def _stamped(write: SlotWrite) -> Stamped:
    """A slot that no step has written has an empty stamp."""
    return Stamped(write.stamp, write)


class TurnData:
    """All that Redis holds for one turn. `head_scripts` describes its keys and its changes of state."""

    def __init__(self, connection: Connection, turn_id: str) -> None:
        self.id = turn_id
        self._redis = connection
        self._prefix = keys.turn(turn_id)
        self._keys = [self._prefix + part for part in head_scripts.KEY_PARTS]
        self.journal = Journal(connection, turn_id)
        self.kept = Kept(connection, turn_id)
        self.recording = StoredRecording(connection, turn_id, self.kept)
        self.events = EventStream(connection, turn_id)
        self.approvals = Approvals(connection, turn_id)
        self.waits = PostedWaits(connection, turn_id)

    def _keys_of(self, *parts: str) -> list[str]:
        return [self._prefix + part for part in parts]

    def step_journal(self, lease: Lease) -> StepJournal:
        return StepJournal(self._redis, self.id, lease)

    def checkpoints(self, lease: Lease) -> OrderedHash:
        """The graph checkpoints that last only for this turn. Only the holder of `lease` can write."""
        fence = Fence(self._prefix + "marks", f"lease:{lease.step}", lease)
        return OrderedHash(self._redis, self._prefix + "graph", fence)

    async def create(self, ticket: Ticket, message: Record) -> Ticket:
        """Store a new, queued turn and return its ticket. If the id is taken, return the earlier ticket."""
        stored = await self._redis.lua(
            head_scripts.CREATE, self._keys_of("head", "journal"), ticket, INPUT, message
        )
        return Ticket.model_validate_json(stored)

    async def begin_as_fork(
        self, records: Mapping[StepId, Record], memories: str, writes: Sequence[SlotWrite]
    ) -> None:
        """Give a queued fork the records that it copies, and each value that its slots have had so far."""
        last = {write.slot.name: write for write in writes}
        replaced = {
            f"{SLOT}{write.slot.name}:copied-{index}": _stamped(write)
            for index, write in enumerate(writes)
            if write is not last[write.slot.name]
        }
        await self.kept.put({MEMORIES: memories, **replaced})
        await self._redis.lua(
            head_scripts.BEGIN_AS_FORK,
            self._keys_of("head", "journal", "slots"),
            records,
            {name: _stamped(write) for name, write in last.items()},
        )

    async def find(self) -> Head | None:
        fields = await self._redis.do("HGETALL", self._prefix + "head")
        return Head.parse(fields) if "ticket" in fields else None

    async def head(self) -> Head:
        """Like `find`, for a turn that must exist. Raises `StateLostError` if it doesn't."""
        head = await self.find()
        if head is None:
            raise lost(self.id, "its state")
        return head

    async def reopen(self, epoch: int) -> None:
        """Queue the turn again if it failed in `epoch`. Decisions stay, and open approvals are dropped."""
        await self._redis.lua(head_scripts.REOPEN, self._keys, epoch)

    async def claim(self, run_id: str, plan: str, namespace: str) -> Head:
        """Give the turn to a run of its workflow, unless it has ended. The first claim pins its plan."""
        reply = await self._redis.lua(
            head_scripts.CLAIM, self._keys_of("head"), *clear(run_id, plan, namespace)
        )
        if not reply:
            raise lost(self.id, "its state")
        return Head.parse(hash_fields(reply))

    async def admit(self, pin: Pin, inherited: Iterable[SlotWrite]) -> None:
        """Set the turn running, now that it is first in its session's queue."""
        slots = pairs({write.slot.name: _stamped(write) for write in inherited})
        await self._redis.lua(head_scripts.ADMIT, self._keys_of("head", "slots"), pin, *slots)

    async def mark_stopping(self) -> None:
        """Let no more tool calls start. Call this after cancelling the turn's workflow.

        Temporal may hand a worker a tool call that was already scheduled before it tells it of the cancel.
        """
        await self._redis.lua(head_scripts.SET_FIELD, self._keys_of("head"), Clear("stopping"), 1)

    async def note_live_fork(self, fork_id: str) -> None:
        await self._redis.lua(head_scripts.SET_FIELD, self._keys_of("head"), *clear("live_fork", fork_id))

    async def snapshot(self) -> Json | None:
        """The interpreter's state when the turn last failed."""
        stored = await self._redis.do("HGET", self._prefix + "marks", "snapshot")
        return dict(json.loads(stored)) if stored else None

    async def begin_commit(self, request: CommitRequest) -> Head | None:
        """The first step of a commit: let no more calls start, so that the commit reads a final journal.

        The head that is returned has `rolled_back` set if Redis lacks any of the workflow's receipts.
        Returns None if the turn is gone, or has been retried since `request` was made.
        """
        reply = await self._redis.lua(
            head_scripts.BEGIN_COMMIT,
            self._keys_of("head", "journal", "marks"),
            Clear(" ".join(request.receipts)),
            ErrorInfo.of(rolled_back(self.id)),
            "" if request.epoch is None else request.epoch,
        )
        return Head.parse(hash_fields(reply)) if reply else None

    async def keep_fact(self, fact: Fact[V], value: V) -> None:
        """Store a fact without a lease, as the commit must. Does nothing unless the turn is running."""
        await self._redis.lua(_KEEP, self._keys[:3], Clear(FACT + fact.key), fact.encode(value))

    async def end(self, request: CommitRequest, retention: float, epoch: int) -> tuple[bool, Head | None]:
        """The last step of a commit: store the outcome, and let the turn expire in `retention` seconds.

        Returns False, having written nothing, if Redis has lost writes since the commit began. The head as
        it now is comes with that.
        """
        outcome: Json = {"status": Clear(request.status), "ended_at": Clear(repr(time.time()))}
        if request.output:
            outcome["output"] = request.output
        if request.error:
            outcome["error"] = request.error
        ending = self._redis.lua(
            head_scripts.END,
            self._keys,
            outcome,
            Event(type="done", status=request.status, error=request.error),
            int(retention * 1000),
            Clear(" ".join(request.receipts)),
            json.dumps(request.snapshot) if request.snapshot else "",
            epoch,
        )
        with one_request():
            has_all_writes, head = await asyncio.gather(ending, self.find())
        return bool(has_all_writes), head

    async def delete(self) -> bool:
        return bool(await self._redis.do("DEL", *self._keys))
