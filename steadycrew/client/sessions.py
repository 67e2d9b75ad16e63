"""Finding a session's owner, and reading the session."""

from __future__ import annotations

import asyncio

from steadycrew.client.connections import Connections, check_access, check_reader
from steadycrew.core.errors import NotFoundError, UsageError
from steadycrew.core.requests import check_id
from steadycrew.core.wire.data import Session
from steadycrew.core.wire.records import Owner
from steadycrew.store.session.paging import message_page
from steadycrew.store.session.trails import Trail
from steadycrew.turns.commit import slot_values


def _not_found(crew: str, session_id: str) -> NotFoundError:
    return NotFoundError(
        f'Crew "{crew}" has no session "{session_id}". `steadycrew turns` shows each turn\'s session.'
    )


async def find_owner(
    connections: Connections, crew: str, session_id: str, user_id: str | None, tenant_id: str | None
) -> Owner:
    """An operator needn't name the tenant, unless several have a session of this id.

    A session that has expired is found too, for as long as it has left something to delete.
    """
    check_reader(user_id, tenant_id)
    check_id("session id", session_id)
    await connections.crew(crew)

    async def owner_in(tenant: str | None) -> Owner | None:
        scope = Owner(crew=crew, session_id=session_id, tenant_id=tenant)
        if meta := await connections.store.session(scope).meta():
            return scope.model_copy(update={"user_id": meta.user_id})
        senders = list((await Trail(connections.store.connection, scope).senders()).values())
        if not senders:
            return None
        return scope.model_copy(update={"user_id": user_id if user_id in senders else senders[0]})

    owners = [await owner_in(tenant_id)]
    if owners == [None] and user_id is None and tenant_id is None:
        owners = await asyncio.gather(*map(owner_in, await connections.store.crews.tenants(crew)))
    found = [owner for owner in owners if owner]
    if not found:
        raise _not_found(crew, session_id)
    if len(found) > 1:
        raise UsageError(f'{len(found)} tenants have a session "{session_id}". Name the tenant.')
    check_access(found[0], user_id, tenant_id, f'Session "{session_id}"')
    return found[0]


async def read_session(connections: Connections, owner: Owner, limit: int, cursor: str | None) -> Session:
    session = connections.store.session(owner)
    meta, page = await session.meta(), await message_page(session, limit, cursor)
    if meta is None:
        raise _not_found(owner.crew, owner.session_id)
    lasting = (
        await connections.store.user(owner.crew, owner.tenant_id, owner.user_id).slots()
        if owner.user_id
        else []
    )
    return Session(
        **owner.model_dump(),
        turns=meta.length,
        messages=page.items,
        next_cursor=page.next_cursor,
        summary=meta.summary.text if meta.summary else None,
        slots=slot_values(sorted([*lasting, *await session.slots()], key=lambda slot: slot.updated_at)),
        memories=await connections.store.memories(owner).all(),
    )
