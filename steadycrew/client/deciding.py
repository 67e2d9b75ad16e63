"""Sending a decision, and finding out whether it won."""

from __future__ import annotations

import asyncio
import json
import secrets
import time
from typing import Any

from temporalio.service import RPCError

from steadycrew.client.connections import Connections, check_access, check_reader
from steadycrew.core import limits
from steadycrew.core.base import jsonable, sentence
from steadycrew.core.errors import DecisionError, LimitError, NotFoundError, UsageError
from steadycrew.core.wire import protocol
from steadycrew.core.wire.data import Receipt
from steadycrew.core.wire.protocol import Decision
from steadycrew.store.turn.journal import lost

_CONFIRM_SECONDS = 30.0
# A busy worker may be late in reporting that it lives.
_GRACE_SECONDS = 2.5
_PAST = {"approve": "approved", "reject": "rejected", "expire": "left to expire", "withdraw": "withdrawn"}


async def decide(
    connections: Connections, user_id: str | None, tenant_id: str | None, **fields: Any
) -> Receipt:
    check_reader(user_id, tenant_id)
    decision = _checked(fields)
    turn = connections.store.turn(protocol.turn_of(decision.approval_id))
    head, (pending, standing) = await turn.find(), await turn.approvals.find(decision.approval_id)
    if head and pending:
        check_access(head.ticket, user_id, tenant_id, "The approval")
        await connections.namespaces.check_turn(head)
    elif head or user_id or tenant_id or not turn.id or not await connections.is_running_turn(turn.id):
        raise NotFoundError(
            f'There is no approval "{decision.approval_id}". `steadycrew approvals` lists those that wait.'
        )
    if standing:
        raise _lost_to(standing)
    if pending and pending.approval.expires_at.timestamp() <= time.time():
        raise _lost_to(Decision(approval_id=decision.approval_id, decision="expire"))
    try:
        if not (head and head.ended):
            await connections.rpc(
                lambda: connections.workflow(turn.id).signal(protocol.DECIDE, decision.wire())
            )
    except RPCError:
        head = head and await connections.session_queue.commit_if_abandoned(head)
        if head and not head.ended:
            raise DecisionError(
                f'The namespace "{connections.temporal.namespace}" has no workflow for turn "{turn.id}", so'
                " the decision was not sent. Check TEMPORAL_NAMESPACE and TEMPORAL_ADDRESS."
            ) from None
    if head is None:  # The signal has woken the turn, which will find the same and end.
        raise lost(turn.id, "its state")
    confirmed = await _confirmation(connections, head.ticket.crew, decision)
    return Receipt(
        approval_id=decision.approval_id,
        turn_id=turn.id,
        decision=decision.decision,
        by=decision.by,
        confirmed=confirmed,
    )


def _checked(fields: dict[str, Any]) -> Decision:
    try:
        size = len(json.dumps(fields, allow_nan=False, default=str))
        decision = Decision.model_validate({**jsonable(fields), "request_id": secrets.token_hex(8)})
    except ValueError:
        raise UsageError(
            "A decision's args must be a JSON object, its value JSON, and its by and reason text."
        ) from None
    if size > limits.DECISION_BYTES - 1024:
        raise LimitError(
            f"The decision is over {limits.DECISION_BYTES // 1024} kB. Send a reference to the content."
        )
    return decision


def _lost_to(standing: Decision) -> DecisionError:
    by = f" by {standing.by}" if standing.by else ""
    return DecisionError(
        f"The approval was already {_PAST[standing.decision]}{by}, so this decision has no effect.",
        decision=standing.decision,
        by=standing.by,
    )


async def _confirmation(connections: Connections, crew: str, decision: Decision) -> bool:
    turn, began = connections.store.turn(protocol.turn_of(decision.approval_id)), time.monotonic()
    while True:
        head = await turn.head()
        _, standing = await turn.approvals.find(decision.approval_id)
        if standing and standing.request_id != decision.request_id:
            raise _lost_to(standing)
        if standing:
            return True
        if refusal := await turn.approvals.refusal(str(decision.request_id)):
            raise DecisionError(f"The decision was refused: {sentence(refusal)} The approval still waits.")
        if head.ended:
            raise DecisionError(
                f'Turn "{turn.id}" has ended ({head.status}), so this decision has no effect.'
            )
        waited = time.monotonic() - began
        if waited > _CONFIRM_SECONDS or (
            waited > _GRACE_SECONDS and not await connections.store.crews.workers(crew)
        ):
            return False
        await asyncio.sleep(min(0.01 + waited / 5, 0.5))
