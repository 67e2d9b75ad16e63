"""Deleting a session or a user for good. Indexes go last, so a delete that is cut off can be run again."""

from __future__ import annotations

import asyncio
import contextlib
import json
import time
from functools import partial

from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.workflowservice.v1 import DeleteWorkflowExecutionRequest
from temporalio.client import WorkflowFailureError
from temporalio.service import RPCError

from steadycrew.client.connections import Connections
from steadycrew.core.errors import UsageError
from steadycrew.core.wire import protocol
from steadycrew.core.wire.data import Deletion
from steadycrew.core.wire.records import CrewInfo, Owner
from steadycrew.store.session.trails import Trail

_CANCEL_SECONDS = 10
_LISTING_SECONDS = 5
_AT_ONCE = 20


async def delete_session(connections: Connections, owner: Owner) -> Deletion:
    """Of a session that has expired, or whose id has gone to another user, only `owner`'s turns are left."""
    store, session = connections.store, connections.store.session(owner)
    meta = await session.meta()
    senders = await Trail(store.connection, owner).senders()
    owned = ({meta.user_id} if meta else set(senders.values())) <= {owner.user_id}
    slots = await session.slots() if owned else []
    done = await _delete_turns(connections, owner, owned=owned)
    memories = []
    if owned or owner.user_id:
        memories = [one for one in await store.memories(owner).all() if one.session_id == owner.session_id]
        await store.memories(owner).delete(memories)
    forget = partial(_forget_in_own_store, connections, await connections.crew(owner.crew), owner.tenant_id)
    if meta is None and owner.user_id:  # Only the crew's own store still knows whose session it is.
        await forget(session_id=owner.session_id, user_id=owner.user_id)
    elif owned:
        await forget(session_id=owner.session_id)
    if owned:
        await store.ledger(owner.crew).forget("session", owner)
        await session.delete()
    if owner.user_id:
        await store.user(owner.crew, owner.tenant_id, owner.user_id).remove_session(owner.session_id)
    return done + Deletion(sessions=int(owned), slots=len(slots), memories=len(memories))


async def delete_user(connections: Connections, user_id: str, tenant_id: str | None) -> Deletion:
    """In every crew. The same id in another tenant is another person, and is left alone."""
    store, done = connections.store, Deletion()
    crews = await connections.crews()
    if tenant_id is None:
        await _check_no_tenant_is_needed(connections, list(crews), user_id)
    for crew, info in crews.items():
        user = store.user(crew, tenant_id, user_id)
        owner = partial(Owner, crew=crew, user_id=user_id, tenant_id=tenant_id)
        # A session may be begun while this runs.
        while sessions := await user.sessions():
            for session_id in sessions:
                done += await delete_session(connections, owner(session_id=session_id))
        memories = await store.memories(owner(session_id="")).all()
        done += Deletion(memories=len(memories), slots=len(await user.slots()))
        await store.ledger(crew).forget("user", owner(session_id=""))
        await _forget_in_own_store(connections, info, tenant_id, user_id=user_id)
        await user.delete()
    return done


async def _check_no_tenant_is_needed(connections: Connections, crews: list[str], user_id: str) -> None:
    """Or a forgotten tenant would look like a delete that had nothing left to do."""
    store = connections.store
    if any([await store.user(crew, None, user_id).exists() for crew in crews]):
        return
    tenants = {
        tenant
        for crew in crews
        for tenant in await store.crews.tenants(crew)
        if await store.user(crew, tenant, user_id).exists()
    }
    if tenants:
        named = ", ".join(sorted(tenants)[:20])
        raise UsageError(f'User "{user_id}" is known only within a tenant: {named}. Name the tenant.')


async def _delete_turns(connections: Connections, owner: Owner, *, owned: bool) -> Deletion:
    session, trail = connections.store.session(owner), Trail(connections.store.connection, owner)
    gate, done = asyncio.Semaphore(_AT_ONCE), Deletion()
    deleted: set[str] = set()

    async def remaining() -> set[str]:
        sent = {turn for turn, user in (await trail.senders()).items() if user == owner.user_id}
        return sent.union(await session.turns() if owned else ()) - deleted

    async def delete(turn_id: str) -> Deletion:
        async with gate:
            removed = await _delete_turn(connections, owner, turn_id)
            await trail.remove(turn_id)
            return removed

    # A turn may be sent while this runs.
    while turns := await remaining():
        line = [turn for turn in await session.queue() if turn in turns]
        done += Deletion(cancelled=await _stop_all(connections, line))
        done = sum(await asyncio.gather(*map(delete, turns)), done)
        deleted |= turns
    return done


async def _stop_all(connections: Connections, line: list[str]) -> int:
    """Cancel from the back of the queue, so that no turn starts meanwhile. Terminate what doesn't stop."""
    for turn_id in reversed(line):
        with contextlib.suppress(RPCError):
            await connections.rpc(connections.workflow(turn_id).cancel)

    async def wait_out(turn_id: str) -> None:
        workflow, head = connections.workflow(turn_id), await connections.store.turn(turn_id).find()
        seconds = _CANCEL_SECONDS if head and await connections.store.crews.workers(head.ticket.crew) else 0.1
        with contextlib.suppress(WorkflowFailureError, RPCError):
            try:
                await asyncio.wait_for(workflow.result(), seconds)
            except TimeoutError:
                await connections.rpc(lambda: workflow.terminate(reason="its session was deleted"))

    await asyncio.gather(*map(wait_out, line))
    return len(line)


async def _delete_turn(connections: Connections, owner: Owner, turn_id: str) -> Deletion:
    store, turn = connections.store, connections.store.turn(turn_id)
    head = await turn.find()
    if head and head.ticket.owner != owner:  # Its id has since gone to another turn.
        return Deletion()
    for pending in await turn.approvals.undecided():
        await store.crews.unpost(owner.crew, pending.approval.id)
    runs = await _runs(connections, owner.crew, turn_id)
    for run_id in runs:
        execution = WorkflowExecution(workflow_id=turn_id, run_id=run_id)
        request = DeleteWorkflowExecutionRequest(
            namespace=connections.temporal.namespace, workflow_execution=execution
        )
        with contextlib.suppress(RPCError):
            await connections.rpc(
                partial(connections.temporal.workflow_service.delete_workflow_execution, request)
            )
    # The head first: without it, a step that is still running writes nothing more.
    await turn.delete()
    stripped = await store.audit(owner.crew).strip(turn_id)
    await store.ledger(owner.crew).forget("turn", owner, turn_id)
    await store.crews.forget_turn(owner.crew, turn_id)
    return Deletion(turns=1, histories=len(runs), audit_events_stripped=stripped)


async def _runs(connections: Connections, crew: str, turn_id: str) -> set[str]:
    """A turn has one more run for each retry, and each time that it continued as new.

    Once its history has expired, its id may be taken by a workflow that isn't ours to delete.
    """
    ours = (protocol.WORKFLOW, protocol.task_queue(crew))
    query = f"WorkflowId = {json.dumps(turn_id, ensure_ascii=False)}"

    async def listed() -> set[str]:
        runs = connections.temporal.list_workflows(query)
        return {run.run_id async for run in runs if (run.workflow_type, run.task_queue) == ours}

    newest: set[str] = set()
    with contextlib.suppress(RPCError):
        run = await connections.rpc(connections.workflow(turn_id).describe)
        newest = {run.run_id} if (run.workflow_type, run.task_queue) == ours else set()
    # The list lags. Once it has the newest run, it has those before it.
    deadline = time.monotonic() + _LISTING_SECONDS
    while not newest <= (runs := await connections.rpc(listed)) and time.monotonic() < deadline:
        await asyncio.sleep(0.2)
    return runs | newest


async def _forget_in_own_store(
    connections: Connections, info: CrewInfo, tenant_id: str | None, **key: str
) -> None:
    if info.has_store:
        await connections.store.crews.order_forgetting(
            info.name, json.dumps({"crew": info.name, "tenant_id": tenant_id, **key})
        )
