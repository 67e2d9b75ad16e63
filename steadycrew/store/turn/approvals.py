"""A turn's approvals, and their decisions."""

from __future__ import annotations

from steadycrew.core.wire.data import Event
from steadycrew.core.wire.protocol import Decision
from steadycrew.core.wire.stored import Pending
from steadycrew.store import keys
from steadycrew.store.connection import Connection
from steadycrew.store.turn.leases import Lease, Mode

# The prefixes of the fields in a turn's hash of approvals.
_ASKED = "asked:"  # Followed by an approval's id. The value is a `Pending`.
_DECIDED = "decided:"  # Followed by an approval's id. The value is a `Decision`.
_REFUSED = "refused:"  # Followed by a decision's request id. The value says why it was invalid.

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


class Approvals:
    def __init__(self, connection: Connection, turn_id: str) -> None:
        self._redis = connection
        self._hash = keys.turn(turn_id) + "approvals"

    async def _set_once(
        self, lease: Lease, field: str, value: str, event: Event | None, mode: Mode = "write"
    ) -> str:
        arguments = (field, value, event.dumps() if event else "")
        return str(await lease.write(self._redis, _SET_ONCE, ["approvals"], *arguments, mode=mode))

    async def ask(self, lease: Lease, pending: Pending) -> Pending:
        """Store the approval and publish its event. If it was asked before, return that earlier one."""
        approval = pending.approval
        event = Event(type="approval", agent=approval.agent, step=pending.step, approval=approval)
        stored = await self._set_once(lease, _ASKED + approval.id, pending.dumps(), event)
        return Pending.model_validate_json(stored)

    async def decide(
        self, lease: Lease, pending: Pending, decision: Decision, mode: Mode = "write"
    ) -> Decision:
        """Store the decision and publish its event. If another came first, return that one."""
        event = Event(
            type="approval_resolved",
            agent=pending.approval.agent,
            step=pending.step,
            approval=pending.approval,
            decision=decision.decision,
            by=decision.by,
            reason=decision.reason,
            args=decision.args,
        )
        stored = await self._set_once(lease, _DECIDED + decision.approval_id, decision.dumps(), event, mode)
        return Decision.model_validate_json(stored)

    async def refuse(self, lease: Lease, request_id: str, reason: str) -> None:
        """Store why a decision is invalid. A signal has no reply, so its sender polls `refusal`."""
        await self._set_once(lease, _REFUSED + request_id, reason, None)

    async def refusal(self, request_id: str) -> str | None:
        reason: str | None = await self._redis.do("HGET", self._hash, _REFUSED + request_id)
        return reason

    async def find(self, approval_id: str) -> tuple[Pending | None, Decision | None]:
        asked, decided = await self._redis.do(
            "HMGET", self._hash, _ASKED + approval_id, _DECIDED + approval_id
        )
        return (
            Pending.model_validate_json(asked) if asked else None,
            Decision.model_validate_json(decided) if decided else None,
        )

    async def undecided(self) -> list[Pending]:
        stored = await self._redis.do("HGETALL", self._hash)
        found = [
            Pending.model_validate_json(value)
            for field, value in stored.items()
            if field.startswith(_ASKED) and _DECIDED + field.removeprefix(_ASKED) not in stored
        ]
        return sorted(found, key=lambda pending: pending.approval.created_at)
