"""A turn's approvals, with their votes and their decisions."""

from __future__ import annotations

from typing import NamedTuple

from steadycrew.core.base import Stored, changed
from steadycrew.core.wire.ballots import Ballot
from steadycrew.core.wire.data import Event
from steadycrew.core.wire.protocol import Decision
from steadycrew.core.wire.stored import Pending
from steadycrew.store import keys
from steadycrew.store.connection import Connection
from steadycrew.store.sealing.arguments import Clear, clear
from steadycrew.store.turn.leases import Lease, Mode

# The prefixes of the fields in a turn's hash of approvals. `waits.py` keeps its own in the same hash.
_ASKED = "asked:"  # Followed by an approval's id. The value is a `Pending`.
_BALLOT = "ballot:"  # Followed by an approval's id. The value is `writes|Ballot`. It outlasts a retry.
_DECIDED = "decided:"  # Followed by an approval's id. The value is a `Decision`.
_REFUSED = "refused:"  # Followed by a decision's request id. The value says why it was invalid.
_COUNTED = "counted:"  # Followed by a decision's request id, if it was counted as a vote.
_HELD = "held:"  # Followed by a decision's request id. The value is an answer that has yet to be guarded.

# A body for `Lease.write`. It sets a field and publishes its event, unless the field is set already, so the
# first value always wins. If the turn has ended, the hash is set to expire with the rest of it.
# KEYS[5]: the approvals. args: the field, its value, the event or ''. Returns the value that is stored.
_SET_ONCE = """
if redis.call('HSETNX', KEYS[5], args[1], args[2]) == 1 and args[3] ~= '' then
  append({{args[1], 1, args[3]}})
end
local left = redis.call('PTTL', head)
if left > 0 then redis.call('PEXPIRE', KEYS[5], left) end
return redis.call('HGET', KEYS[5], args[1])
"""

# A body for `Lease.write`. It replaces a ballot, if that is still the one which was read, and is undecided.
# KEYS[5]: the approvals. args: named in its first line, and then further fields, each with a value and an
# event or ''. Returns 1 if it wrote.
_AMEND = """
local field, decided, writes, ballot, event = unpack(args)
local stored = string.match(redis.call('HGET', KEYS[5], field) or '0|', '(.-)|')
if stored + 1 ~= tonumber(writes) or redis.call('HEXISTS', KEYS[5], decided) == 1 then return 0 end
redis.call('HSET', KEYS[5], field, writes .. '|' .. ballot)
if event ~= '' then append({{field, tonumber(writes), event}}) end
for i = 6, #args, 3 do
  redis.call('HSET', KEYS[5], args[i], args[i + 1])
  if args[i + 2] ~= '' then append({{args[i], 1, args[i + 2]}}) end
end
return 1
"""

# KEYS: the approvals. ARGV: a field, its value. It never recreates the hash of a turn that was deleted.
HOLD = "if redis.call('EXISTS', KEYS[1]) == 1 then redis.call('HSET', KEYS[1], unpack(ARGV)) end"


async def set_once(
    redis: Connection,
    lease: Lease,
    field: str,
    value: Stored | str,
    event: Event | None,
    mode: Mode = "write",
) -> str:
    """Set a field of the turn's hash of approvals and publish `event`. Returns the value that stands."""
    return str(
        await lease.write(redis, _SET_ONCE, ["approvals"], Clear(field), value, event or "", mode=mode)
    )


class Verdict(NamedTuple):
    """What has become of one decision that was sent, short of settling its approval."""

    counted: bool
    refusal: str | None


class Approvals:
    def __init__(self, connection: Connection, turn_id: str) -> None:
        self._redis = connection
        self._hash = keys.turn(turn_id) + "approvals"

    async def ask(self, lease: Lease, pending: Pending) -> Pending:
        """Store the approval and publish its event. If it was asked before, return that earlier one."""
        ballot = await self._redis.do("HGET", self._hash, _BALLOT + pending.approval.id)
        event = _event("approval", _parsed(pending.dumps(), ballot))
        stored = await set_once(self._redis, lease, _ASKED + pending.approval.id, pending, event)
        return _parsed(stored, ballot)

    async def decide(
        self, lease: Lease, pending: Pending, decision: Decision, mode: Mode = "write"
    ) -> Decision:
        """Store the decision and publish its event. If another came first, return that one."""
        event, field = _event("approval_resolved", pending, decision), _DECIDED + decision.approval_id
        return Decision.model_validate_json(await set_once(self._redis, lease, field, decision, event, mode))

    async def amend(
        self, lease: Lease, pending: Pending, ballot: Ballot, vote: Decision | None = None
    ) -> Pending | None:
        """Replace the ballot. If `vote` leaves nothing needed, it is the approval's decision too.

        Returns None, having written nothing, if the approval has changed since `pending` was read.
        """
        name, ballot = pending.approval.id, changed(ballot, writes=pending.ballot.writes + 1)
        amended, event = pending.with_ballot(ballot), None
        further: list[object] = []
        if vote and vote.request_id:
            further += [Clear(_COUNTED + vote.request_id), 1, ""]
        if vote and amended.approval.needs:
            event = _event("vote", amended, vote)
        elif vote:
            final = changed(vote, args=ballot.args if ballot.has_new_args else None, value=ballot.value)
            further += [Clear(_DECIDED + name), final, _event("approval_resolved", amended, final)]
        arguments = (*clear(_BALLOT + name, _DECIDED + name), ballot.writes, ballot, event or "", *further)
        return amended if await lease.write(self._redis, _AMEND, ["approvals"], *arguments) else None

    async def refuse(self, lease: Lease, request_id: str, reason: str) -> None:
        """Store why a decision is invalid. A signal has no reply, so its sender polls `verdict`."""
        await set_once(self._redis, lease, _REFUSED + request_id, reason, None)

    async def verdict(self, request_id: str) -> Verdict:
        counted, refusal = await self._redis.do(
            "HMGET", self._hash, _COUNTED + request_id, _REFUSED + request_id
        )
        return Verdict(bool(counted), refusal)

    async def hold_answer(self, request_id: str, answer: str) -> None:
        await self._redis.lua(HOLD, [self._hash], Clear(_HELD + request_id), answer)

    async def held_answer(self, request_id: str) -> str | None:
        answer: str | None = await self._redis.do("HGET", self._hash, _HELD + request_id)
        return answer

    async def drop_answer(self, request_id: str) -> None:
        await self._redis.do("HDEL", self._hash, _HELD + request_id)

    async def find(self, approval_id: str) -> tuple[Pending | None, Decision | None]:
        fields = (prefix + approval_id for prefix in (_ASKED, _BALLOT, _DECIDED))
        asked, ballot, decided = await self._redis.do("HMGET", self._hash, *fields)
        return (
            _parsed(asked, ballot) if asked else None,
            Decision.model_validate_json(decided) if decided else None,
        )

    async def as_first_asked(self, approval_id: str) -> Pending | None:
        """Without its votes and its edits."""
        asked = await self._redis.do("HGET", self._hash, _ASKED + approval_id)
        return _parsed(asked, None) if asked else None

    async def decided(self) -> list[tuple[Pending, Decision]]:
        """Each as it was first asked, oldest first, with its decision."""
        stored = await self._redis.do("HGETALL", self._hash)
        found = [
            (_parsed(asked, None), Decision.model_validate_json(decision))
            for field, asked in stored.items()
            if field.startswith(_ASKED) and (decision := stored.get(_DECIDED + field.removeprefix(_ASKED)))
        ]
        return sorted(found, key=lambda pair: pair[0].approval.created_at)

    async def undecided(self) -> list[Pending]:
        stored = await self._redis.do("HGETALL", self._hash)
        names = [field.removeprefix(_ASKED) for field in stored if field.startswith(_ASKED)]
        found = [
            _parsed(stored[_ASKED + name], stored.get(_BALLOT + name))
            for name in names
            if _DECIDED + name not in stored
        ]
        return sorted(found, key=lambda pending: pending.approval.created_at)


def _parsed(asked: str, ballot: str | None) -> Pending:
    pending = Pending.model_validate_json(asked)
    return pending.with_ballot(Ballot.model_validate_json(ballot.partition("|")[2])) if ballot else pending


def _event(event_type: str, pending: Pending, decision: Decision | None = None) -> Event:
    approval = pending.approval
    decided = decision.model_dump(include={"decision", "by", "reason", "args"}) if decision else {}
    return Event(type=event_type, agent=approval.agent, step=pending.step, approval=approval, **decided)
