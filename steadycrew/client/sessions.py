"""Finding a session's owner, and reading the session."""

from __future__ import annotations

import asyncio

from steadycrew.client.access import Viewer
from steadycrew.client.connections import Connections
from steadycrew.core.errors import NotFoundError, StateLostError, UsageError
from steadycrew.core.requests import check_id
from steadycrew.core.wire.data import Session, Slot
from steadycrew.core.wire.stored import Owner
from steadycrew.store.session.paging import message_page
from steadycrew.turns.commit import slot_values


def _not_found(crew: str, session_id: str) -> NotFoundError:
    return NotFoundError(
        f'Crew "{crew}" has no session "{session_id}". `steadycrew turns` shows each turn\'s session.'
    )


async def find_owner(connections: Connections, crew: str, session_id: str, viewer: Viewer) -> Owner:
    """Find whose session it is, and check that the caller may see it.

    An operator needn't name the tenant, unless several tenants have a session with this id. A session that
    has expired is found too, for as long as it has left something to delete.
    """
    check_id("session id", session_id)
    await connections.crew(crew)

    async def owner_in(tenant: str | None) -> Owner | None:
        scope = Owner(crew=crew, session_id=session_id, tenant_id=tenant)
        if meta := await connections.store.session(scope).meta():
            return scope.model_copy(update={"user_id": meta.user_id})
        senders = list((await connections.store.turn_index(scope).senders()).values())
        if not senders:
            return None
        # An expired session may have had several users in turn. The caller means their own part of it.
        user_id = viewer.user_id if viewer.user_id in senders else senders[0]
        return scope.model_copy(update={"user_id": user_id})

    found: list[Owner] = []
    if owner := await owner_in(viewer.tenant_id):
        found = [owner]
    elif viewer.is_operator:
        tenants = await connections.store.crews.tenants(crew)
        found = [owner for owner in await asyncio.gather(*map(owner_in, tenants)) if owner]
    if not found:
        raise _not_found(crew, session_id)
    if len(found) > 1:
        raise UsageError(f'{len(found)} tenants have a session "{session_id}". Name the tenant.')
    viewer.check_access(found[0], f'Session "{session_id}"')
    return found[0]


async def read_session(connections: Connections, owner: Owner, limit: int, cursor: str | None) -> Session:
    session = connections.store.session(owner)
    meta = await session.meta()
    try:
        page = await message_page(session, limit, cursor)
    except StateLostError:
        if await session.meta() is None:  # It expired, or was deleted, between two of these reads.
            raise _not_found(owner.crew, owner.session_id) from None
        raise
    if meta is None:
        raise _not_found(owner.crew, owner.session_id)
    user_slots: list[Slot] = []
    if owner.user_id:
        user_slots = await connections.store.user(owner.crew, owner.tenant_id, owner.user_id).slots()
    # If the user and the session each have a slot of one name, the newer comes later and wins.
    slots = sorted([*user_slots, *await session.slots()], key=lambda slot: slot.updated_at)
    return Session(
        **owner.model_dump(),
        turns=meta.length,
        messages=page.items,
        next_cursor=page.next_cursor,
        summary=meta.summary.text if meta.summary else None,
        slots=slot_values(slots),
        memories=await connections.store.memories(owner).all(),
    )
