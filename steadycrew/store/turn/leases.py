"""The lease that lets one attempt work on a step, and fences every other attempt out.

An attempt makes up a random *holder* id, which is its fencing token. Each of its writes runs inside one Lua
script, which first checks two things:

- The attempt still holds the lease. A worker that was frozen or cut off may not, and then writes nothing.
- Redis still has the attempt's earlier writes. They are counted, and the count is the attempt's *receipt*.
  The workflow hands each receipt to later steps, so a Redis that has lost writes can't pass unnoticed.
"""

from __future__ import annotations

import math
import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from steadycrew.core.errors import EncryptionError, SteadycrewError, TurnCancelledError
from steadycrew.core.wire.records import Record, parse_record
from steadycrew.store import keys
from steadycrew.store.connection import Connection
from steadycrew.store.deputy.cover import Cover
from steadycrew.store.parsing import hash_fields
from steadycrew.store.sealing.arguments import clear
from steadycrew.store.turn import lease_scripts
from steadycrew.store.turn.events import Emission, encoded
from steadycrew.store.turn.journal import lost, rolled_back
from steadycrew.store.turn.read_ahead import ReadAhead, Wanted

LEASE_SECONDS = 4.0
# An attempt trusts its lease for this long without asking Redis. The rest is a safety margin.
_FRESH_SECONDS = 0.75 * LEASE_SECONDS
_CONFIRM_TRIES = 3
STOPPED = "stopped"
# The ends of the names of the keys that a lease's scripts get first.
_FENCE_PARTS = ("head", "events", "seen", "marks")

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


async def request_stop(redis: Connection, turn_id: str, step: str, epoch: int) -> None:
    """The step's attempt learns of this when it next renews its lease, and no other begins."""
    await redis.lua(
        lease_scripts.REQUEST_STOP,
        [keys.turn(turn_id) + part for part in ("head", "marks")],
        *clear(step, epoch),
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
        # That of the attempt which it has waited for. That one may have no activity to pass it on.
        self.awaited_receipt = ""
        self.read_ahead = ReadAhead()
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

    async def take(
        self,
        redis: Connection,
        receipts: Sequence[str],
        events: Sequence[Emission] = (),
        wanted: Wanted | None = None,
        *,
        takes_over: bool = True,
    ) -> Granted | None:
        """Take the lease, or return None if another attempt holds it.

        Without `takes_over`, a lease that has run out counts as held.
        If the step is recorded already, or its turn has ended, this reads its state and takes no lease.
        In the same request it publishes `events`, and fills `read_ahead` with what is `wanted`.
        """
        names = [self._prefix + part for part in (*_FENCE_PARTS, "journal", "whole", "slots")]
        checked = " ".join([*receipts, self.awaited_receipt])
        claim = clear(self.step, self.holder, LEASE_SECONDS, checked, self._epoch, int(takes_over))
        ask = partial(redis.lua, lease_scripts.TAKE, names, *claim, encoded(events))
        wanted, sent_at = wanted or Wanted(), time.monotonic()
        try:
            verdict, *found = await ask(wanted.argument)
        except EncryptionError:  # A slot's name may look encrypted, or a value that isn't needed be damaged.
            wanted = Wanted()
            verdict, *found = await ask(wanted.argument)
        if verdict == "busy":
            (self.awaited_receipt,) = found
            return None
        if verdict == STOPPED:
            raise TurnCancelledError("The step was cancelled.")
        self._raise_unless_held(verdict)
        written, head_reply, record, losses, ahead = found
        self.read_ahead.fill(wanted, *ahead)
        head = hash_fields(head_reply)
        self._written = written
        self._run = head.get("run", "")
        self._extended_at = sent_at
        return Granted(head, parse_record(record) if record else None, int(losses or 0))

    async def write(
        self, redis: Connection, body: str, parts: Sequence[str], *args: Any, mode: Mode = "write"
    ) -> Any:
        """Run the Lua `body` inside the fence, and return its result. Raises if the attempt may not write.

        `parts` are the ends of the names of the turn's keys that the body gets, from KEYS[5] on.
        """
        names = [self._prefix + part for part in (*_FENCE_PARTS, *parts)]
        self.read_ahead.expire()
        claim = clear(self.step, self.holder, self._written, self._run, LEASE_SECONDS, mode)
        verdict, *outcome = await redis.lua(lease_scripts.fenced(body), names, *claim, *args)
        # A late write has an outcome even if the lease is lost. Only a rollback makes it raise then.
        if not outcome or verdict == "rolled back":
            self._raise_unless_held(verdict)
        written, result = outcome
        self._written = max(self._written, written)
        return result

    async def renew(self, redis: Connection) -> str:
        """Extend the lease, and return the turn's status or `STOPPED`. Raises if the lease is lost."""
        sent_at = time.monotonic()
        status: str = await self.write(redis, lease_scripts.RENEW, (), self._epoch, mode="check")
        self._extended_at = max(self._extended_at, sent_at)
        return status

    def cover(self, redis: Connection, busy_seconds: float) -> Cover:
        key, claim = self._prefix + "marks", [self.step, self.holder]
        return Cover(
            redis, lease_scripts.PROLONG, key, claim, seconds=LEASE_SECONDS, busy_seconds=busy_seconds
        )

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
        await self.write(redis, lease_scripts.RELEASE, (), int(forget_losses), mode="late check")

    async def release(self, redis: Connection, *, forget_losses: bool) -> None:
        """Give the lease back after a success. This counts as a write, so there is always a receipt."""
        self._extended_at = -math.inf
        await self.write(redis, lease_scripts.RELEASE, (), int(forget_losses), mode="late")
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
