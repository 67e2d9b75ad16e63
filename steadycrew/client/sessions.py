"""Reading a session, and deleting a session or a user for good."""

from __future__ import annotations

import asyncio
import contextlib
import json
from functools import partial

from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.workflowservice.v1 import DeleteWorkflowExecutionRequest
from temporalio.client import WorkflowFailureError
from temporalio.service import RPCError

from steadycrew.activities.closing import slot_values
from steadycrew.client.links import Links, check_access
from steadycrew.core.data import Deletion, Session
from steadycrew.core.errors import NotFoundError, UsageError
from steadycrew.core.records import CrewInfo, Owner
from steadycrew.store.paging import message_page

_CANCEL_SECONDS = 10
_AT_ONCE = 20


async def find_owner(
    links: Links, crew: str, session_id: str, user_id: str | None, tenant_id: str | None
) -> Owner:
    """An operator needn't name the tenant, unless several have a session of this id."""
    await links.crew(crew)

    async def owner_in(tenant: str | None) -> Owner | None:
        scope = Owner(crew=crew, session_id=session_id, tenant_id=tenant)
        meta = await links.store.session(scope).meta()
        return scope.model_copy(update={"user_id": meta.user_id}) if meta else None

    owners = [await owner_in(tenant_id)]
    if owners == [None] and user_id is None and tenant_id is None:
        owners = await asyncio.gather(*map(owner_in, await links.store.crews.tenants(crew)))
    found = [owner for owner in owners if owner]
    if not found:
        raise NotFoundError(
            f'Crew "{crew}" has no session "{session_id}". `steadycrew turns` shows each turn\'s session.'
        )
    if len(found) > 1:
        raise UsageError(f'{len(found)} tenants have a session "{session_id}". Name the tenant.')
    check_access(found[0], user_id, tenant_id, f'Session "{session_id}"')
    return found[0]


async def read_session(links: Links, owner: Owner, limit: int, cursor: str | None) -> Session:
    session = links.store.session(owner)
    meta, page = await session.meta(), await message_page(session, limit, cursor)
    lasting = (
        await links.store.user(owner.crew, owner.tenant_id, owner.user_id).slots() if owner.user_id else []
    )
    return Session(
        **owner.model_dump(),
        turns=meta.length if meta else 0,
        messages=page.items,
        next_cursor=page.next_cursor,
        summary=meta.summary.text if meta and meta.summary else None,
        slots=slot_values(sorted([*lasting, *await session.slots()], key=lambda slot: slot.updated_at)),
        memories=await links.store.memories(owner).all(),
    )


async def delete_session(links: Links, owner: Owner) -> Deletion:
    """The session's own keys go last, so that a delete which is cut off can be run again."""
    store, session = links.store, links.store.session(owner)
    done = Deletion(sessions=1, slots=len(await session.slots()))
    deleted: set[str] = set()
    gate = asyncio.Semaphore(_AT_ONCE)

    async def delete_turn(turn_id: str) -> Deletion:
        async with gate:
            return await _delete_turn(links, owner, turn_id)

    # A turn may be sent while this runs.
    while turns := [turn_id for turn_id in await session.turns() if turn_id not in deleted]:
        done += Deletion(cancelled=await _stop_all(links, await session.queue()))
        done = sum(await asyncio.gather(*map(delete_turn, turns)), done)
        deleted.update(turns)
    memories = [one for one in await store.memories(owner).all() if one.session_id == owner.session_id]
    await store.memories(owner).delete(memories)
    await store.ledger(owner.crew).forget("session", owner)
    await _forget_in_own_store(
        links, await links.crew(owner.crew), owner.tenant_id, session_id=owner.session_id
    )
    await session.delete()
    if owner.user_id:
        await store.user(owner.crew, owner.tenant_id, owner.user_id).remove_session(owner.session_id)
    return done + Deletion(memories=len(memories))


async def _stop_all(links: Links, line: list[str]) -> int:
    """Cancel from the back of the queue, so that no turn starts meanwhile. Terminate what doesn't stop."""
    for turn_id in reversed(line):
        with contextlib.suppress(RPCError):
            await links.rpc(links.workflow(turn_id).cancel)

    async def wait_out(turn_id: str) -> None:
        workflow, head = links.workflow(turn_id), await links.store.turn(turn_id).find()
        seconds = _CANCEL_SECONDS if head and await links.store.crews.workers(head.ticket.crew) else 0.1
        with contextlib.suppress(WorkflowFailureError, RPCError):
            try:
                await asyncio.wait_for(workflow.result(), seconds)
            except TimeoutError:
                await links.rpc(lambda: workflow.terminate(reason="its session was deleted"))

    await asyncio.gather(*map(wait_out, line))
    return len(line)


async def _delete_turn(links: Links, owner: Owner, turn_id: str) -> Deletion:
    store, turn = links.store, links.store.turn(turn_id)
    head = await turn.find()
    if head and head.ticket.owner != owner:  # Its id has since gone to another turn.
        return Deletion()
    for pending in await turn.approvals.undecided():
        await store.crews.unpost(owner.crew, pending.approval.id)
    histories = await _delete_histories(links, turn_id)
    stripped = await store.audit(owner.crew).strip(turn_id)
    await store.ledger(owner.crew).forget("turn", owner, turn_id)
    await store.crews.forget_turn(owner.crew, turn_id)
    await turn.delete()
    return Deletion(turns=1, histories=histories, audit_events_stripped=stripped)


async def _delete_histories(links: Links, turn_id: str) -> int:
    """Every run: a turn has one more for each retry, and each time that it continued as new."""
    temporal, deleted = links.temporal, 0

    async def listed() -> list[str]:
        return [
            run.run_id
            async for run in temporal.list_workflows(
                f"WorkflowId = {json.dumps(turn_id, ensure_ascii=False)}"
            )
        ]

    runs = set(await links.rpc(listed))
    # The list lags a little, so the newest run is asked for by itself.
    with contextlib.suppress(RPCError):
        runs.add((await links.rpc(links.workflow(turn_id).describe)).run_id)
    for run_id in runs:
        execution = WorkflowExecution(workflow_id=turn_id, run_id=run_id)
        request = DeleteWorkflowExecutionRequest(namespace=temporal.namespace, workflow_execution=execution)
        with contextlib.suppress(RPCError):
            await links.rpc(partial(temporal.workflow_service.delete_workflow_execution, request))
            deleted += 1
    return deleted


async def _forget_in_own_store(links: Links, info: CrewInfo, tenant_id: str | None, **key: str) -> None:
    if info.has_store:
        await links.store.crews.order_forgetting(
            info.name, json.dumps({"crew": info.name, "tenant_id": tenant_id, **key})
        )


async def delete_user(links: Links, user_id: str, tenant_id: str | None) -> Deletion:
    """In every crew. The same id in another tenant is another person, and is left alone."""
    store, done, found, elsewhere = links.store, Deletion(), False, set()
    for crew, info in (await store.crews.all()).items():
        user = store.user(crew, tenant_id, user_id)
        found |= await user.exists()
        for session_id in await user.sessions():
            owner = Owner(crew=crew, session_id=session_id, user_id=user_id, tenant_id=tenant_id)
            meta = await store.session(owner).meta()
            if meta and meta.user_id == user_id:
                done += await delete_session(links, owner)
        scope = Owner(crew=crew, session_id="", user_id=user_id, tenant_id=tenant_id)
        done += Deletion(memories=len(await store.memories(scope).all()), slots=len(await user.slots()))
        await store.ledger(crew).forget("user", scope)
        await _forget_in_own_store(links, info, tenant_id, user_id=user_id)
        await user.delete()
        for tenant in await store.crews.tenants(crew) if tenant_id is None and not found else ():
            elsewhere |= {tenant} if await store.user(crew, tenant, user_id).exists() else set()
    if elsewhere and not found:
        raise UsageError(
            f'User "{user_id}" is known only within a tenant: {", ".join(sorted(elsewhere)[:20])}. Name the tenant.'
        )
    return done
