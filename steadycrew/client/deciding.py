"""Sending a decision on an approval, and finding out whether it took effect.

A decision is a signal to the turn's workflow, and a signal has no reply. A worker checks the decision and
stores the outcome in Redis, where the sender polls for it. The first valid decision wins.
"""

from __future__ import annotations

import asyncio
import json
import secrets
import time
from typing import Literal

from temporalio.service import RPCError

from steadycrew.client.access import Viewer
from steadycrew.client.connections import Connections
from steadycrew.core import limits
from steadycrew.core.base import Json, changed, jsonable, sentence
from steadycrew.core.errors import DecisionError, LimitError, NotFoundError, UsageError
from steadycrew.core.wire import protocol
from steadycrew.core.wire.data import Approval, Receipt
from steadycrew.core.wire.protocol import Decision
from steadycrew.core.wire.stored import Pending
from steadycrew.store.turn.head import Head
from steadycrew.store.turn.journal import lost
from steadycrew.turns.commit import plan_of
from steadycrew.turns.versions import newest_plan, rule_entries

_CONFIRM_SECONDS = 30.0
# With no live worker, nobody will confirm. But a busy worker may be late with its report, so wait this long.
_GRACE_SECONDS = 2.5
_PAST = {"approve": "approved", "reject": "rejected", "expire": "left to expire", "withdraw": "withdrawn"}


async def decide(
    connections: Connections, viewer: Viewer, choice: Literal["approve", "reject", "answer"], fields: Json
) -> Receipt:
    """`fields` are the other fields of the `Decision`, as the user passed them and not yet checked."""
    decision = _build_decision({"decision": "approve" if choice == "answer" else choice, **fields})
    turn = connections.store.turn(protocol.turn_of(decision.approval_id))
    await connections.store.key_use.before_reading()
    head = await turn.find()
    pending, earlier = await turn.approvals.find(decision.approval_id)
    if head and pending:
        viewer.check_access(head.ticket, "The approval")
        await connections.namespaces.check_turn(head)
        if (decision.reason, decision.args, decision.value) != (None, None, None):
            await connections.crew_to_send_to(head.ticket.crew)
    elif head or not await _may_signal_lost_turn(connections, viewer, turn.id):
        raise NotFoundError(
            f'There is no approval "{decision.approval_id}". `steadycrew approvals` lists those that wait.'
        )
    if earlier:
        raise _already_decided(earlier)
    if pending and pending.approval.expires_at.timestamp() <= time.time():
        raise _already_decided(Decision(approval_id=decision.approval_id, decision="expire"))

    if choice == "answer" and pending and not _is_question(pending.approval):
        raise DecisionError("That is no question, so an answer doesn't decide it. Approve it or reject it.")

    if head is None or not head.ended:
        await _signal(connections, turn.id, head, await _as_signal(connections, head, pending, decision))
    if head is None:
        raise lost(turn.id, "its state")
    confirmed = await _wait_for_outcome(connections, head.ticket.crew, decision)
    pending, winner = await turn.approvals.find(decision.approval_id)
    return Receipt(
        approval_id=decision.approval_id,
        turn_id=turn.id,
        decision=decision.decision,
        by=decision.by,
        confirmed=confirmed,
        needs=pending.approval.needs if pending and not winner else [],
    )


def _is_question(approval: Approval) -> bool:
    """A graph's `interrupt()` is one too, unless it is about a tool call."""
    return approval.kind == "question" or (approval.kind == "interrupt" and approval.tool is None)


async def _as_signal(
    connections: Connections, head: Head | None, pending: Pending | None, decision: Decision
) -> Decision:
    if head is None or pending is None:
        return changed(decision, roles=[], revision=None)
    store = connections.store
    if pending.guards_answer:
        said = json.dumps({"value": decision.value, "reason": decision.reason})
        await store.turn(head.ticket.turn_id).approvals.hold_answer(str(decision.request_id), said)
        decision = changed(decision, value=None, reason=None)
    plans = [await plan_of(store, head), await newest_plan(store, head.ticket.crew)]
    if not (pending.ballot.rules or rule_entries(pending.approval, plans)):
        return changed(decision, roles=[], revision=None)
    # An edit that is still on its way must not gain this vote.
    revision = pending.approval.revision if decision.revision is None else decision.revision
    return changed(decision, revision=revision)


def _build_decision(fields: Json) -> Decision:
    roles = fields.get("roles") or []
    fields = {**fields, "roles": [roles] if isinstance(roles, str) else roles}
    try:
        size = len(json.dumps(fields, allow_nan=False, default=str))
        # By the request id, the sender later tells its own decision from anyone else's.
        decision = Decision.model_validate({**jsonable(fields), "request_id": secrets.token_hex(8)})
    except ValueError:
        raise UsageError(
            "A decision's args must be a JSON object, its value JSON, its by and reason text, and its"
            " roles a list of text."
        ) from None
    if size > limits.DECISION_BYTES - 1024:
        raise LimitError(
            f"The decision is over {limits.DECISION_BYTES // 1024} kB. Send a reference to the content."
        )
    return decision


async def _may_signal_lost_turn(connections: Connections, viewer: Viewer, turn_id: str) -> bool:
    """Whether to send the decision to a turn that Redis no longer has.

    Its workflow may still be waiting. The signal wakes it, so that it notices the loss and ends. Only an
    operator may do this, because nothing is left that says whose turn it is.
    """
    return viewer.is_operator and bool(turn_id) and await connections.is_running_turn(turn_id)


async def _signal(connections: Connections, turn_id: str, head: Head | None, decision: Decision) -> None:
    try:
        await connections.rpc(lambda: connections.workflow(turn_id).signal(protocol.DECIDE, decision.wire()))
    except RPCError:
        # No such workflow is running. If the turn has ended, the wait for the outcome will say so.
        if head and not (await connections.session_queue.commit_if_abandoned(head)).ended:
            raise DecisionError(
                f'The namespace "{connections.temporal.namespace}" has no workflow for turn "{turn_id}", so'
                " the decision was not sent. Check TEMPORAL_NAMESPACE and TEMPORAL_ADDRESS."
            ) from None


def _already_decided(earlier: Decision) -> DecisionError:
    by = f" by {earlier.by}" if earlier.by else ""
    return DecisionError(
        f"The approval was already {_PAST[earlier.decision]}{by}, so this decision has no effect.",
        decision=earlier.decision,
        by=earlier.by,
    )


async def _wait_for_outcome(connections: Connections, crew: str, decision: Decision) -> bool:
    """Returns True once the decision has taken effect or been counted, or False if no worker saw it in time.

    Raises `DecisionError` if it is invalid, another came first, or the turn has ended.
    """
    turn = connections.store.turn(protocol.turn_of(decision.approval_id))
    began = time.monotonic()
    while True:
        # The head is read first. Otherwise the decision could take effect, and the turn end, between the
        # two reads, and that would look like a turn that ended without it.
        head = await turn.head()
        _, winner = await turn.approvals.find(decision.approval_id)
        counted, refusal = await turn.approvals.verdict(str(decision.request_id))
        if counted or (winner and winner.request_id == decision.request_id):
            return True
        if winner:
            raise _already_decided(winner)
        if refusal:
            raise DecisionError(f"The decision was refused: {sentence(refusal)} The approval still waits.")
        if head.ended:
            raise DecisionError(
                f'Turn "{turn.id}" has ended ({head.status}), so this decision has no effect.'
            )
        waited = time.monotonic() - began
        if waited > _CONFIRM_SECONDS:
            return False
        if waited > _GRACE_SECONDS and not await connections.store.crews.workers(crew):
            return False
        await asyncio.sleep(min(0.01 + waited / 5, 0.5))
