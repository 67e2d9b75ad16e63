"""The methods of `Client` that describe one thing for people: the crews, an approval, a conversation."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime

from temporalio.service import RPCError

from steadycrew.client import sessions
from steadycrew.client.access import Viewer
from steadycrew.client.connections import TRANSIENT_STATUSES, Connections
from steadycrew.core.errors import NotFoundError, ServerError, StateLostError
from steadycrew.core.wire.data import Page
from steadycrew.core.wire.plan import Plan
from steadycrew.core.wire.protocol import turn_of
from steadycrew.core.wire.stored import CrewInfo
from steadycrew.core.wire.views import ApprovalState, ChatTurn, CrewVersion, ServedCrew
from steadycrew.store import Store
from steadycrew.turns.commit import plan_of
from steadycrew.turns.versions import newest_plan, with_current_approvers

_VERSIONS_SHOWN = 10
_ANSWERS = ("approve", "edit", "value", "reject")
_PROBE_SECONDS = 2.0


class CatalogMethods:
    _connections: Connections

    async def crews(self) -> Page[ServedCrew]:
        """List every crew that has been served, by name."""
        store, infos = self._connections.store, await self._connections.crews()
        return Page(items=await asyncio.gather(*(_served(store, info) for info in infos.values())))

    async def approval(
        self, approval_id: str, *, user_id: str | None = None, tenant_id: str | None = None
    ) -> ApprovalState:
        """Read one approval, open or decided, for as long as its turn is kept."""
        store = self._connections.store
        head = await self._connections.head(turn_of(approval_id), Viewer(user_id, tenant_id))
        approvals = store.turn(head.ticket.turn_id).approvals
        pending, decision = await approvals.find(approval_id)
        if pending is None:
            raise NotFoundError(
                f'There is no approval "{approval_id}". `steadycrew approvals` lists those that wait.'
            )
        approval = with_current_approvers(pending.approval, await newest_plan(store, head.ticket.crew))
        outcome = (
            decision.model_dump(include={"decision", "by", "reason", "args", "value"}) if decision else {}
        )
        if not decision and head.ended:
            outcome = {"decision": "withdraw"}
        elif not decision and approval.expires_at <= datetime.now(UTC):
            outcome = {"decision": "expire"}
        first = (await approvals.as_first_asked(approval_id) or pending).approval
        plan = await plan_of(store, head)
        node = plan.nodes.get(pending.node) if plan else None
        described = {tool.name: tool.description for tool in node.tools} if node else {}
        return ApprovalState(
            approval=approval,
            asked_args=None if first.args is None else first.defaults | first.args,
            allowed=[answer for answer in pending.allowed if answer in _ANSWERS],
            rules=pending.ballot.rules,
            description=described.get(approval.tool or "", ""),
            json_schema=pending.schema_,
            **outcome,
        )

    async def conversation(
        self,
        crew: str,
        session_id: str,
        *,
        user_id: str | None = None,
        tenant_id: str | None = None,
        limit: int = 20,
        cursor: str | None = None,
    ) -> Page[ChatTurn]:
        """A session as its user sees it, oldest first: its last `limit` turns, and then any under way."""
        owner = await sessions.find_owner(self._connections, crew, session_id, Viewer(user_id, tenant_id))
        return await sessions.read_conversation(self._connections, owner, limit, cursor)

    async def health(self) -> dict[str, bool]:
        """Whether `temporal` and `redis` each answer. It takes four seconds to say no."""
        connections = self._connections

        async def ask_temporal() -> None:
            try:
                await connections.temporal.service_client.check_health(retry=True)
            except RPCError as error:
                if error.status in TRANSIENT_STATUSES:  # Any other refusal is an answer.
                    raise

        temporal, redis = await asyncio.gather(
            _answers(ask_temporal), _answers(lambda: connections.store.connection.do("PING"))
        )
        return {"temporal": temporal, "redis": redis}


async def _answers(probe: Callable[[], Awaitable[object]]) -> bool:
    # Twice, since a busy spell of our own event loop can use up the time of one try.
    for _ in range(2):
        with contextlib.suppress(TimeoutError, RPCError, ServerError):
            await asyncio.wait_for(probe(), _PROBE_SECONDS)
            return True
    return False


async def _served(store: Store, info: CrewInfo) -> ServedCrew:
    workers = store.workers(info.name)
    count, live, versions, newest = await asyncio.gather(
        store.crews.workers(info.name), workers.live(), workers.versions(), workers.newest()
    )
    newest = newest or info.version
    listed = [
        CrewVersion(
            version=version,
            registered_at=datetime.fromtimestamp(at, UTC) if at else None,
            workers=sorted(report.process for report in live if report.version == version),
        )
        for version, at in versions
    ]
    shown = [one for place, one in enumerate(listed) if place < _VERSIONS_SHOWN or one.workers]
    plans: dict[str, Plan] = {}
    for version in {newest, *(one.version for one in shown)}:
        with contextlib.suppress(StateLostError):
            plans[version] = await store.crews.plan(info.name, version)
    nodes = plans[newest].nodes if newest in plans else {}
    return ServedCrew(
        name=info.name,
        description=plans[newest].description if newest in plans else "",
        agents=[
            name for name, node in nodes.items() if name == node.name and name not in plans[newest].pipelines
        ],
        roles=sorted(
            {rule.role for plan in plans.values() for rule in plan.policy.approval_rules if rule.role}
        ),
        version=newest,
        workers=count,
        versions=shown,
    )
