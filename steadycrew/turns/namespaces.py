"""Keeping a crew's data in Redis together with the one Temporal namespace that runs its turns.

A process that is set to another namespace can't find a live turn's workflow. It would conclude that the
workflow is gone, and fail the turn. So workers record their namespace in Redis, and everyone checks theirs
against it. Namespaces are compared by name and by id, since two servers can both have one called "default".
"""

from __future__ import annotations

import time

from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
from temporalio.client import Client
from temporalio.service import RPCError

from steadycrew.core.errors import UsageError
from steadycrew.core.wire.plan import Plan
from steadycrew.core.wire.stored import Namespace
from steadycrew.store import Store
from steadycrew.store.turn.head import Head
from steadycrew.turns.workflows import SHORT_TIMEOUT

# Once a crew was found to be in our namespace, it is not checked again for this long.
_TRUSTED_SECONDS = 10.0


class NamespaceGuard:
    def __init__(self, store: Store, temporal: Client) -> None:
        self._store = store
        self._temporal = temporal
        self._own = Namespace(name=temporal.namespace)
        self._agreed_at: dict[str, float] = {}

    @property
    def name(self) -> str:
        return self._own.name

    async def refresh_own(self) -> Namespace:
        """Our namespace, with its id fetched anew from Temporal.

        If Temporal is down, or doesn't let this account describe the namespace, this returns what was known
        before, which may have no id.
        """
        try:
            described = await self._temporal.workflow_service.describe_namespace(
                DescribeNamespaceRequest(namespace=self.name), timeout=SHORT_TIMEOUT
            )
        except RPCError:
            return self._own
        self._own = Namespace(name=self.name, id=described.namespace_info.id or None)
        return self._own

    async def _is_own(self, other: Namespace) -> bool:
        if other.name != self.name:
            return False
        if self._own.id is not None and self._own.is_same(other):
            return True
        # We don't know our id yet, or the one that we know may be out of date.
        return (await self.refresh_own()).is_same(other)

    async def other_namespace_of(self, crew: str) -> Namespace | None:
        """The namespace that the crew runs in, if that is not ours."""
        if crew in self._agreed_at and time.monotonic() - self._agreed_at[crew] < _TRUSTED_SECONDS:
            return None
        workers = self._store.workers(crew)
        theirs = await workers.namespace()
        if theirs is None or await self._is_own(theirs):
            self._agreed_at[crew] = time.monotonic()
            return None
        # If only the id differs, a development server may have been started afresh, and the stored id be
        # that of its predecessor. So that counts as another namespace only while a live worker reports it.
        if theirs.name != self.name or await workers.live():
            return theirs
        return None

    async def check_crew(self, crew: str) -> None:
        """Raise `UsageError` if the crew runs in another namespace."""
        if theirs := await self.other_namespace_of(crew):
            raise self._mismatch(f'Crew "{crew}"', theirs.name)

    async def check_turn(self, head: Head) -> None:
        """Raise `UsageError` if the turn, or its crew, runs in another namespace."""
        if head.namespace not in (None, self.name):
            raise self._mismatch(f'Turn "{head.ticket.turn_id}"', str(head.namespace))
        await self.check_crew(head.ticket.crew)

    async def is_foreign(self, head: Head) -> bool:
        """Whether the turn, or its crew, is known to run in another namespace."""
        if head.namespace not in (None, self.name):
            return True
        return await self.other_namespace_of(head.ticket.crew) is not None

    async def is_surely_ours(self, head: Head) -> bool:
        """Whether the turn is known to run in our namespace. If so, a workflow that we can't find is gone.

        This is stricter than `not is_foreign`: a crew whose namespace was never recorded is neither.
        """
        theirs = await self._store.workers(head.ticket.crew).namespace()
        return head.namespace in (None, self.name) and theirs is not None and await self._is_own(theirs)

    async def check_worker(self, plan: Plan) -> None:
        """Raise `UsageError` if a worker that is starting would take the crew from another namespace.

        A crew may move once the old namespace has no live worker, and no approval can still be waiting there.
        """
        workers = self._store.workers(plan.name)
        if theirs := await self.other_namespace_of(plan.name):
            asked_at = await self._store.crews.last_asked_at(plan.name)
            approval_may_wait = time.time() < asked_at + plan.policy.approval_timeout_seconds
            if approval_may_wait or await workers.live():
                raise self._mismatch(f'Crew "{plan.name}"', theirs.name)

    def _mismatch(self, subject: str, theirs: str) -> UsageError:
        address = self._temporal.service_client.config.target_host
        where = f'the namespace "{theirs}"' + (" of another server" if theirs == self.name else "")
        return UsageError(
            f'{subject} runs in {where}, and this process uses "{self.name}" at {address}. Nothing was'
            " changed. Correct TEMPORAL_NAMESPACE and TEMPORAL_ADDRESS, or give this namespace a Redis of"
            " its own."
        )
