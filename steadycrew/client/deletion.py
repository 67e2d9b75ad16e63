"""Deleting a session or a user for good.

The indexes that lead to the data are deleted last. So a delete that was cut off can be run again, and finds
what is left.
"""

from __future__ import annotations

import asyncio
import contextlib
import json
import time
from functools import partial

from temporalio.service import RPCError

from steadycrew.client.connections import Connections
from steadycrew.core.base import changed
from steadycrew.core.errors import UsageError
from steadycrew.core.wire.data import Deletion
from steadycrew.core.wire.stored import CrewInfo, Owner
from steadycrew.store.crew.deliveries import EventKey
from steadycrew.store.index.entries import session_item
from steadycrew.turns.histories import delete_history, is_turn_of
from steadycrew.turns.workflows import query_text

_CANCEL_SECONDS = 10
_LISTING_SECONDS = 5
_MAX_CONCURRENT_DELETES = 20


async def delete_session(connections: Connections, owner: Owner) -> Deletion:
    """Delete all that `owner` has under the session's id.

    When a session expires, its turns' histories and audit events remain, and another user may then take its
    id. In that case only `owner`'s turns and memories are deleted, and the other user's session stays.
    """
    store = connections.store
    session = store.session(owner)
    meta = await session.meta()
    senders = await store.turn_index(owner).senders()
    if meta:
        owns_session = meta.user_id == owner.user_id
    else:
        owns_session = all(user_id == owner.user_id for user_id in senders.values())
    slots = await session.slots() if owns_session else []
    done = await _delete_turns(connections, owner, owns_session=owns_session)
    for session_id in await store.turn_index(owner).forks(owner.user_id):
        done += await delete_session(connections, changed(owner, session_id=session_id))
        await store.turn_index(owner).remove_fork(session_id)

    memories = []
    if owns_session or owner.user_id:  # With no user, the memories belong to whoever has the session.
        memories = [one for one in await store.memories(owner).all() if one.session_id == owner.session_id]
        await store.memories(owner).delete(memories)

    info = await connections.crew(owner.crew)
    if meta is None and owner.user_id:
        # The session has expired from Redis, so only the crew's own store still knows whose it is. With the
        # user's id, the worker deletes it there only if it is that user's.
        await _delete_in_own_store(
            connections, info, owner.tenant_id, session_id=owner.session_id, user_id=owner.user_id
        )
    elif owns_session:
        await _delete_in_own_store(connections, info, owner.tenant_id, session_id=owner.session_id)

    if owns_session:
        await store.ledger(owner.crew).forget("session", owner)
        await session.delete()
    await store.lists(owner.crew).sessions.refile([session_item(owner)])
    if owner.user_id:
        await store.user(owner.crew, owner.tenant_id, owner.user_id).remove_session(owner.session_id)
    return done + Deletion(sessions=1 if owns_session else 0, slots=len(slots), memories=len(memories))


async def delete_user(connections: Connections, user_id: str, tenant_id: str | None) -> Deletion:
    """Delete the user in every crew. The same id in another tenant is another person, and is left alone."""
    store = connections.store
    done = Deletion()
    crews = await connections.crews()
    if tenant_id is None:
        await _check_no_tenant_is_needed(connections, list(crews), user_id)
    for crew, info in crews.items():
        done += await _delete_schedules(connections, crew, user_id, tenant_id)
        user = store.user(crew, tenant_id, user_id)
        owner = partial(Owner, crew=crew, user_id=user_id, tenant_id=tenant_id)
        # The user may begin a new session meanwhile, so go on until none is left.
        while sessions := await user.sessions():
            for session_id in sessions:
                done += await delete_session(connections, owner(session_id=session_id))
        memories = await store.memories(owner(session_id="")).all()
        done += Deletion(memories=len(memories), slots=len(await user.slots()))
        await store.ledger(crew).forget("user", owner(session_id=""))
        await store.reports(crew).forget_user(tenant_id or "", user_id)
        await _delete_in_own_store(connections, info, tenant_id, user_id=user_id)
        await user.delete()
    return done


async def _delete_schedules(
    connections: Connections, crew: str, user_id: str, tenant_id: str | None
) -> Deletion:
    """These go before the sessions, since they would begin new ones."""
    schedules, done = connections.schedules, Deletion()
    for entry in await connections.store.schedules(crew).all():
        if (entry.user_id, entry.tenant_id) != (user_id, tenant_id):
            continue
        with contextlib.suppress(RPCError):
            await connections.rpc(schedules.handle(entry).pause)
        last = await connections.rpc(partial(schedules.describe, entry))
        # A turn that no worker has opened yet is in no session, and would run after its user had gone.
        if last and last.running and not await connections.store.turn(last.running).find():
            done += Deletion(histories=await _delete_histories(connections, crew, last.running))
        if entry.from_file:  # The next worker brings it back, and it must not run then.
            await connections.store.schedules(crew).keep_pause(entry, True)
        await connections.rpc(partial(schedules.delete, entry))
        done += Deletion(schedules=1)
    return done


async def _check_no_tenant_is_needed(connections: Connections, crews: list[str], user_id: str) -> None:
    """Refuse if the user exists only within tenants.

    Otherwise a caller who forgot to name the tenant would see a delete succeed that had deleted nothing.
    """
    store = connections.store
    known_in: set[str] = set()
    for crew in crews:
        known_in |= {
            one.tenant_id or "" for one in await store.schedules(crew).all() if one.user_id == user_id
        }
        known_in |= await store.reports(crew).tenants_of(user_id)
    if "" in known_in or any([await store.user(crew, None, user_id).exists() for crew in crews]):
        return
    tenants = known_in | {
        tenant
        for crew in crews
        for tenant in await store.crews.tenants(crew)
        if await store.user(crew, tenant, user_id).exists()
    }
    if tenants:
        named = ", ".join(sorted(tenants)[:20])
        raise UsageError(f'User "{user_id}" is known only within a tenant: {named}. Name the tenant.')


async def _delete_turns(connections: Connections, owner: Owner, *, owns_session: bool) -> Deletion:
    session = connections.store.session(owner)
    index = connections.store.turn_index(owner)
    limiter = asyncio.Semaphore(_MAX_CONCURRENT_DELETES)
    done = Deletion()
    deleted: set[str] = set()

    async def remaining() -> set[str]:
        turns = {turn for turn, user in (await index.senders()).items() if user == owner.user_id}
        if owns_session:
            turns.update(await session.turns())
        return turns - deleted

    async def delete(turn_id: str) -> Deletion:
        async with limiter:
            removed = await _delete_turn(connections, owner, turn_id)
            await index.remove(turn_id)
            return removed

    # A new turn may be sent meanwhile, so go on until none is left.
    while turns := await remaining():
        live = [turn for turn in await session.queue() if turn in turns]
        await _stop_all(connections, live)
        done += Deletion(cancelled=len(live))
        for removed in await asyncio.gather(*map(delete, turns)):
            done += removed
        deleted |= turns
    return done


async def _stop_all(connections: Connections, queue: list[str]) -> None:
    """Cancel the turns, and terminate those that don't stop in time."""
    # Last first, or cancelling the running turn would let the next one start.
    for turn_id in reversed(queue):
        with contextlib.suppress(RPCError):
            await connections.rpc(connections.workflow(turn_id).cancel)

    async def wait_or_terminate(turn_id: str) -> None:
        workflow = connections.workflow(turn_id)
        head = await connections.store.turn(turn_id).find()
        # It takes a worker to act on a cancel, so with none there is no point in waiting.
        has_worker = head is not None and await connections.store.crews.workers(head.ticket.crew) > 0
        with contextlib.suppress(RPCError):
            try:
                closed = connections.workflows.until_closed(turn_id)
                await asyncio.wait_for(closed, _CANCEL_SECONDS if has_worker else 0.1)
            except TimeoutError:
                await connections.rpc(lambda: workflow.terminate(reason="its session was deleted"))

    await asyncio.gather(*map(wait_or_terminate, queue))


async def _delete_turn(connections: Connections, owner: Owner, turn_id: str) -> Deletion:
    store = connections.store
    turn = store.turn(turn_id)
    head = await turn.find()
    if head and head.ticket.owner != owner:  # The turn has expired, and someone else has reused its id.
        return Deletion()
    for pending in await turn.approvals.undecided():
        await store.crews.remove_from_inbox(owner.crew, pending.approval.id)
    for key in filter(None, {posted.wait.key for posted in await turn.waits.all()}):
        await store.deliveries(owner.crew).leave(EventKey(owner.tenant_id, key), turn_id)
    histories = await _delete_histories(connections, owner.crew, turn_id)
    # The turn's own keys go first. Without its head, a step that is still running can write nothing more.
    await turn.delete()
    stripped = await store.lists(owner.crew).audit.strip(turn_id)
    await store.ledger(owner.crew).forget("turn", owner, turn_id)
    await store.crews.forget_turn(owner.crew, turn_id)
    return Deletion(turns=1, histories=histories, audit_events_stripped=stripped)


async def _delete_histories(connections: Connections, crew: str, turn_id: str) -> int:
    """Temporal also terminates a run that is still open."""
    runs = await _runs(connections, crew, turn_id)
    for run_id in runs:
        with contextlib.suppress(RPCError):
            await connections.rpc(partial(delete_history, connections.temporal, turn_id, run_id))
    return len(runs)


async def _runs(connections: Connections, crew: str, turn_id: str) -> set[str]:
    """The ids of the turn's workflow runs. Each retry, and each continue-as-new, adds one."""
    query = f"WorkflowId = {query_text(turn_id)}"

    async def listed() -> set[str]:
        runs = connections.temporal.list_workflows(query)
        return {run.run_id async for run in runs if is_turn_of(crew, run)}

    newest: set[str] = set()
    with contextlib.suppress(RPCError):
        run = await connections.rpc(connections.workflow(turn_id).describe)
        newest = {run.run_id} if is_turn_of(crew, run) else set()
    # Temporal's list of workflows lags behind. Once it shows the newest run, it shows the earlier ones too.
    deadline = time.monotonic() + _LISTING_SECONDS
    while not newest <= (runs := await connections.rpc(listed)) and time.monotonic() < deadline:
        await asyncio.sleep(0.2)
    return runs | newest


async def _delete_in_own_store(
    connections: Connections, info: CrewInfo, tenant_id: str | None, **ids: str
) -> None:
    """Have a worker delete from the crew's own `session.store`. `ids` are `session_id`, `user_id` or both."""
    if info.has_store:
        key = json.dumps({"crew": info.name, "tenant_id": tenant_id, **ids})
        await connections.store.crews.queue_deletion(info.name, key)
