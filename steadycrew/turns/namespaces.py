"""Keeping a crew's data in Redis together with the one Temporal namespace that runs its turns.

From any other namespace a live turn's workflow can't be found, and would be taken for one that is gone.
"""

from __future__ import annotations

import time

from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
from temporalio.client import Client
from temporalio.service import RPCError

from steadycrew.core.errors import UsageError
from steadycrew.core.wire.plan import Plan
from steadycrew.core.wire.records import Namespace
from steadycrew.store import Store
from steadycrew.store.turn.head import Head
from steadycrew.turns.workflows import SHORT_TIMEOUT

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

    async def own(self) -> Namespace:
        """Asks Temporal. If that is away, or doesn't let this account see the id, what is known stands."""
        try:
            described = await self._temporal.workflow_service.describe_namespace(
                DescribeNamespaceRequest(namespace=self.name), timeout=SHORT_TIMEOUT
            )
        except RPCError:
            return self._own
        self._own = Namespace(name=self.name, id=described.namespace_info.id or None)
        return self._own

    async def _is_own(self, other: Namespace) -> bool:
        known = self._own.id is not None and self._own.is_same(other)
        return known or (other.name == self.name and (await self.own()).is_same(other))

    async def other_of(self, crew: str) -> Namespace | None:
        """The namespace that the crew runs in, if that is not ours."""
        if crew in self._agreed_at and time.monotonic() - self._agreed_at[crew] < _TRUSTED_SECONDS:
            return None
        workers = self._store.workers(crew)
        theirs = await workers.namespace()
        if theirs is None or await self._is_own(theirs):
            self._agreed_at[crew] = time.monotonic()
            return None
        # A development server that was started afresh has a new id, and its workers may not be back yet.
        return theirs if theirs.name != self.name or await workers.live() else None

    async def check_crew(self, crew: str) -> None:
        if theirs := await self.other_of(crew):
            raise self._mismatch(f'Crew "{crew}"', theirs.name)

    async def check_turn(self, head: Head) -> None:
        if head.namespace not in (None, self.name):
            raise self._mismatch(f'Turn "{head.ticket.turn_id}"', str(head.namespace))
        await self.check_crew(head.ticket.crew)

    async def is_foreign(self, head: Head) -> bool:
        return head.namespace not in (None, self.name) or await self.other_of(head.ticket.crew) is not None

    async def surely_runs(self, head: Head) -> bool:
        """Whether the turn is known to be ours, so that a workflow which we can't find is really gone."""
        theirs = await self._store.workers(head.ticket.crew).namespace()
        return head.namespace in (None, self.name) and theirs is not None and await self._is_own(theirs)

    async def check_worker(self, plan: Plan) -> None:
        """A crew can move to another namespace once it has no worker, and no approval waits, in the old."""
        workers = self._store.workers(plan.name)
        if theirs := await self.other_of(plan.name):
            asked_at = await self._store.crews.last_posted_at(plan.name)
            if time.time() < asked_at + plan.policy.approval_timeout_seconds or await workers.live():
                raise self._mismatch(f'Crew "{plan.name}"', theirs.name)

    def _mismatch(self, subject: str, theirs: str) -> UsageError:
        address = self._temporal.service_client.config.target_host
        where = f'the namespace "{theirs}"' + (" of another server" if theirs == self.name else "")
        return UsageError(
            f'{subject} runs in {where}, and this process uses "{self.name}" at {address}. Nothing was'
            " changed. Correct TEMPORAL_NAMESPACE and TEMPORAL_ADDRESS, or give this namespace a Redis of"
            " its own."
        )
