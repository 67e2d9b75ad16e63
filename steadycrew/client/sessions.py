"""Finding a session's owner, and reading the session."""

from __future__ import annotations

import asyncio

from steadycrew.client import attachments
from steadycrew.client.access import Viewer
from steadycrew.client.connections import Connections
from steadycrew.core.base import Content, changed
from steadycrew.core.errors import NotFoundError, StateLostError, UsageError
from steadycrew.core.requests import check_id
from steadycrew.core.wire.data import Message, Page, Session, Slot, Turn
from steadycrew.core.wire.stored import Exchange, Owner
from steadycrew.core.wire.views import ChatTurn
from steadycrew.store.session.paging import check_limit, message_page
from steadycrew.store.turn.head import Head
from steadycrew.turns.commit import slot_values
from steadycrew.turns.reading import read_turn
from steadycrew.turns.transcript import shown_in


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
    under_way = [] if cursor else await _turns_in_queue(connections, owner)
    meta = await session.meta()
    try:
        page = await message_page(session, limit, cursor, meta.length if meta else 0)
    except StateLostError:
        if await session.meta() is None:  # It expired, or was deleted, between two of these reads.
            raise _not_found(owner.crew, owner.session_id) from None
        raise
    if meta is None:
        raise _not_found(owner.crew, owner.session_id)
    last = await session.exchanges(max(0, meta.length - len(under_way)), meta.length)
    user_slots: list[Slot] = []
    if user_id := owner.long_term_owner.user_id:
        user_slots = await connections.store.user(owner.crew, owner.tenant_id, user_id).slots()
    # If the user and the session each have a slot of one name, the newer comes later and wins.
    slots = sorted([*user_slots, *await session.slots()], key=lambda slot: slot.updated_at)
    return Session(
        **owner.model_dump(),
        turns=meta.length,
        messages=page.items,
        next_cursor=page.next_cursor,
        open_turns=_not_among(last, under_way),
        summary=meta.summary.text if meta.summary else None,
        slots=slot_values(slots),
        memories=await connections.store.memories(owner.long_term_owner).all(),
    )


async def read_conversation(
    connections: Connections, owner: Owner, limit: int, cursor: str | None
) -> Page[ChatTurn]:
    """The cursor is the number of turns that come before the page that gave it."""
    check_limit(limit)
    if cursor is not None and not (cursor.isascii() and cursor.isdecimal() and len(cursor) < 13):
        raise UsageError(f"{cursor!r:.80} is no cursor. Pass the `next_cursor` of the page before.")
    session = connections.store.session(owner)
    under_way = [] if cursor else await _turns_in_queue(connections, owner)
    meta = await session.meta()
    if meta is None:
        raise _not_found(owner.crew, owner.session_id)
    # A crew may keep no messages in its sessions. Its user still sees them, for as long as their turns last.
    ended = await _ended_turns(connections, owner) if meta.last and not meta.length else []
    length = meta.length or len(ended)
    stop = min(int(cursor), length) if cursor else length
    start = max(0, stop - limit)
    if meta.length:
        exchanges = await session.exchanges(start, stop)
    else:
        read = [await read_turn(connections.store, head, full=True) for head in ended[start:stop]]
        exchanges = [Exchange(turn_id=one.turn_id, status=one.status, messages=one.messages) for one in read]
    turns = {exchange.turn_id: _as_chat(exchange) for exchange in exchanges if exchange.messages}
    for turn in _not_among(exchanges, under_way):  # A retried turn takes the place of its failure.
        turns[turn.turn_id] = ChatTurn(
            turn_id=turn.turn_id, status=turn.status, message=_asked(turn.messages)
        )
    for file in await attachments.of_session(connections.store, owner) if meta.has_attachments else ():
        if sent := turns.get(file.turn_id):
            turns[file.turn_id] = changed(sent, attachments=[*sent.attachments, file])
    return Page(items=list(turns.values()), next_cursor=str(start) if start else None)


async def _ended_turns(connections: Connections, owner: Owner) -> list[Head]:
    store = connections.store
    heads = await asyncio.gather(*(store.turn(one).find() for one in await store.session(owner).turns()))
    ended = [head for head in heads if head and head.ended and head.ticket.owner == owner]
    return sorted(ended, key=lambda head: head.ticket.created_at)


async def _turns_in_queue(connections: Connections, owner: Owner) -> list[Turn]:
    """Read these before the exchanges. A turn that commits in between is then in both, and not in neither."""
    store, turns = connections.store, []
    for turn_id in await store.session(owner).queue():
        head = await store.turn(turn_id).find()
        if head and head.ticket.owner == owner:
            head = await connections.session_queue.commit_if_abandoned(head)
            turns.append(await read_turn(store, head, full=True))
    return turns


def _not_among(exchanges: list[Exchange], turns: list[Turn]) -> list[Turn]:
    """The turns that are still under way. One that is being retried has the exchange of its failure."""
    saved = {exchange.turn_id for exchange in exchanges if exchange.status != "failed"}
    return [turn for turn in turns if turn.ended_at is None and turn.turn_id not in saved]


def _as_chat(exchange: Exchange) -> ChatTurn:
    last, reply = exchange.messages[-1], ""
    if last.final:
        # The note that closes an unfinished turn goes on to list its calls, which are for agents to read.
        reply = last.text if exchange.status == "completed" else shown_in(last)
    return ChatTurn(
        turn_id=exchange.turn_id, status=exchange.status, message=_asked(exchange.messages), reply=reply
    )


def _asked(messages: list[Message]) -> Content:
    return next((message.content for message in reversed(messages) if message.role == "user"), "")
