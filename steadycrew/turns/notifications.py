"""Announcing what has happened in a turn. Each notification gets a workflow of its own, which posts it."""

from __future__ import annotations

import contextlib
from datetime import UTC, datetime, timedelta

import structlog
from temporalio.client import Client
from temporalio.common import WorkflowIDReusePolicy
from temporalio.exceptions import WorkflowAlreadyStartedError
from temporalio.service import RPCError, RPCStatusCode

from steadycrew.core.base import Json, changed, digest
from steadycrew.core.display import summary
from steadycrew.core.settings.notify import EventType
from steadycrew.core.wire.data import Approval
from steadycrew.core.wire.notifications import TRIED_FOR_SECONDS, WORKFLOW, Notification, task_queue
from steadycrew.core.wire.plan import Plan
from steadycrew.core.wire.protocol import WORKFLOW_TASK_SECONDS
from steadycrew.core.wire.stored import Ticket
from steadycrew.store.turn.head import Head
from steadycrew.turns.workflows import SHORT_TIMEOUT

log = structlog.get_logger("steadycrew")
# With these, another try would be refused too, and must not hold the turn up.
_REFUSED = (RPCStatusCode.PERMISSION_DENIED, RPCStatusCode.INVALID_ARGUMENT, RPCStatusCode.NOT_FOUND)


def notifying_plan(ticket: Ticket, pinned: Plan | None, newest: Plan | None) -> Plan | None:
    """The newest version says who is told, except of a trial's turns. Nobody is told of a fork."""
    if ticket.fork:
        return None
    return pinned if pinned and pinned.trial else newest or pinned


def of_approval(event_type: EventType, head: Head, approval: Approval, decision: str = "") -> Notification:
    data: Json = {"approval_id": approval.id, "kind": approval.kind}
    if decision:
        return _notification(event_type, head, data | {"decision": decision}, approval.id)
    roles = list(dict.fromkeys(need.role for need in approval.needs if need.role))
    data |= {"status": "waiting", "roles": roles, "revision": approval.revision}
    data["expires_at"] = approval.expires_at.isoformat()
    # It is announced anew after an edit, which voids the votes, and when other roles are needed than before.
    return _notification(event_type, head, data, approval.id, approval.created_at, approval.revision, roles)


def of_ending(head: Head) -> Notification:
    data = {"status": head.status, "error": head.error.type if head.error else None}
    return _notification("done", head, data, head.epoch)


def _notification(event_type: EventType, head: Head, data: Json, *occasion: object) -> Notification:
    ticket = head.ticket
    return Notification(
        id=digest(ticket.turn_id, ticket.created_at, event_type, *occasion),
        type=event_type,
        time=datetime.now(UTC),
        crew=ticket.crew,
        turn_id=ticket.turn_id,
        sent_at=ticket.created_at,
        data={"tenant_id": ticket.tenant_id, **data},
    )


class Notifier:
    def __init__(self, temporal: Client) -> None:
        self._temporal = temporal

    async def announce(self, plan: Plan | None, notification: Notification) -> bool:
        """Returns false if Temporal is down. This is safe to repeat: each webhook is told once."""
        if plan is None:
            return True
        webhooks = [name for name, events in plan.notify.items() if notification.type in events]
        try:
            for webhook in webhooks:
                name = f"msg_{digest(notification.id, webhook, length=32)}"
                await self._start(changed(notification, id=name, webhook=webhook), task_queue(plan))
        except RPCError as error:
            log.warning(
                "a notification was not started", request_id=notification.turn_id, error=error.message
            )
            return error.status in _REFUSED
        return True

    async def _start(self, notification: Notification, queue: str) -> None:
        with contextlib.suppress(WorkflowAlreadyStartedError):
            await self._temporal.start_workflow(
                WORKFLOW,
                notification.wire(),
                id=notification.id,
                task_queue=queue,
                id_reuse_policy=WorkflowIDReusePolicy.REJECT_DUPLICATE,
                task_timeout=timedelta(seconds=WORKFLOW_TASK_SECONDS),
                # This also ends one that no worker takes up, as after its webhook is removed from the crew.
                execution_timeout=timedelta(seconds=2 * TRIED_FOR_SECONDS),
                static_summary=summary(f"{notification.type}: {notification.turn_id}"),
                rpc_timeout=SHORT_TIMEOUT,
            )
