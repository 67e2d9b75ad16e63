"""What the parts of the client share: its connections, and finding a turn or a crew."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable
from difflib import get_close_matches
from typing import TypeVar

from temporalio.client import WorkflowExecutionStatus, WorkflowHandle
from temporalio.service import RPCError, RPCStatusCode

from steadycrew.core.errors import AccessError, NotFoundError, ServerError, UnknownCrewError
from steadycrew.core.requests import check_id
from steadycrew.core.secrets import describe
from steadycrew.core.wire.data import Approval, AuditEvent, Turn
from steadycrew.core.wire.protocol import WORKFLOW
from steadycrew.core.wire.records import CrewInfo, Owner
from steadycrew.store.turn.head import Head
from steadycrew.turns.namespaces import NamespaceGuard
from steadycrew.turns.queue import SessionQueue
from steadycrew.turns.workflows import TurnWorkflows
from steadycrew.worker.connecting import Backends

T = TypeVar("T")
Owned = Owner | Turn | Approval | AuditEvent

PASSING = (
    RPCStatusCode.UNAVAILABLE,
    RPCStatusCode.DEADLINE_EXCEEDED,
    RPCStatusCode.CANCELLED,
    RPCStatusCode.UNKNOWN,
    RPCStatusCode.RESOURCE_EXHAUSTED,
    RPCStatusCode.INTERNAL,
    RPCStatusCode.ABORTED,
)
PATIENCE_SECONDS = 15.0


class Connections:
    def __init__(self, backends: Backends) -> None:
        self.backends = backends
        self.store = backends.store
        self.temporal = backends.temporal
        self.workflows = TurnWorkflows(self.temporal)
        self.namespaces = NamespaceGuard(self.store, self.temporal)
        self.session_queue = SessionQueue(self.store, self.workflows, self.namespaces)

    def workflow(self, turn_id: str) -> WorkflowHandle[object, object]:
        return self.temporal.get_workflow_handle(turn_id)

    async def rpc(self, request: Callable[[], Awaitable[T]]) -> T:
        """Make a request that is safe to repeat. NOT_FOUND is left for the caller."""
        began = time.monotonic()
        while True:
            try:
                return await request()
            except RPCError as error:
                if error.status == RPCStatusCode.NOT_FOUND:
                    raise
                if error.status not in PASSING or time.monotonic() - began > PATIENCE_SECONDS:
                    address = self.temporal.service_client.config.target_host
                    raise ServerError(
                        f"Temporal at {address} failed ({describe(error):.300}). Check it, then try again."
                    ) from None
            await asyncio.sleep(0.5)

    async def is_running_turn(self, turn_id: str) -> bool:
        """Whether an open workflow has that id, and is a turn. Any other is not ours to touch."""
        try:
            described = await self.rpc(self.workflow(turn_id).describe)
        except RPCError:
            return False
        return described.workflow_type == WORKFLOW and described.status == WorkflowExecutionStatus.RUNNING

    async def crew(self, name: str) -> CrewInfo:
        check_id("crew name", name)
        if info := await self.store.crews.find(name):
            await self.namespaces.check_crew(name)
            return info
        known = list(await self.store.crews.all())
        close = get_close_matches(name.rstrip("/").rpartition("/")[2], known, n=1)
        hint = (
            f' Did you mean "{close[0]}"?' if close else f" Known crews: {', '.join(known)}." if known else ""
        )
        raise UnknownCrewError(
            f'No worker has ever served a crew "{name}".{hint} `steadycrew worker CREW` starts one.'
        )

    async def crews(self) -> dict[str, CrewInfo]:
        """Those of our Temporal namespace. If all run in others, that is a mistake, and is refused."""
        known, guard = await self.store.crews.all(), self.namespaces
        others = await asyncio.gather(*map(guard.other_of, known))
        if known and all(others):
            await guard.check_crew(next(iter(known)))
        return {name: info for (name, info), other in zip(known.items(), others, strict=True) if not other}

    async def head(self, turn_id: str, user_id: str | None = None, tenant_id: str | None = None) -> Head:
        check_reader(user_id, tenant_id)
        head = await self.store.turn(turn_id).find()
        if head is None:
            raise NotFoundError(
                f'There is no turn "{turn_id}", or its data has expired. `steadycrew turns` lists them.'
            )
        check_access(head.ticket, user_id, tenant_id, f'Turn "{turn_id}"')
        if not head.ended:
            await self.namespaces.check_turn(head)
        return head


def check_reader(user_id: str | None, tenant_id: str | None) -> None:
    """A blank id, as a missing header gives, must not pass for the absent one of an operator."""
    check_id("user id", user_id)
    check_id("tenant id", tenant_id)


def may_see(owner: Owned, user_id: str | None, tenant_id: str | None) -> bool:
    """No ids is an operator, and a tenant alone is that tenant's. A user is known only within a tenant."""
    if user_id is not None:
        return (owner.user_id, owner.tenant_id) == (user_id, tenant_id)
    return tenant_id in (None, owner.tenant_id)


def check_access(owner: Owned, user_id: str | None, tenant_id: str | None, what: str) -> None:
    if not may_see(owner, user_id, tenant_id):
        raise AccessError(f"{what} belongs to another user or tenant. Pass the ids that it was sent with.")
