"""A session as a list shows it. Its title is read from the session each time, and is stored nowhere else."""

from __future__ import annotations

from datetime import UTC, datetime

from steadycrew.core.attachments.inline import LABEL_START, labelled_file
from steadycrew.core.display import one_line
from steadycrew.core.errors import StateLostError
from steadycrew.core.wire.data import Message
from steadycrew.core.wire.listed import SessionSummary
from steadycrew.core.wire.stored import Owner
from steadycrew.store import Store
from steadycrew.store.session.sessions import SessionMeta
from steadycrew.turns.commit import plan_of
from steadycrew.turns.transcript import transcript

_TITLE_CHARS = 80


async def summarize(store: Store, owner: Owner, meta: SessionMeta, updated_at: float) -> SessionSummary:
    messages = await _first_messages(store, owner, meta)
    first = next((_words_of(message) for message in messages if message.role == "user"), "")
    return SessionSummary(
        crew=owner.crew,
        session_id=owner.session_id,
        user_id=meta.user_id,
        tenant_id=owner.tenant_id,
        title=one_line(first.strip(), _TITLE_CHARS),
        turns=meta.length,
        updated_at=datetime.fromtimestamp(updated_at, UTC),
    )


def _words_of(message: Message) -> str:
    """What the user typed, or if they only attached files, the name of the first."""
    typed, label, rest = message.text.partition(LABEL_START)
    file = labelled_file(label + rest)
    return typed if typed.strip() or not file else file[0]


async def _first_messages(store: Store, owner: Owner, meta: SessionMeta) -> list[Message]:
    session = store.session(owner)
    if meta.length:
        try:
            return (await session.exchanges(0, 1))[0].messages
        except StateLostError:  # It has expired, or was deleted, since `meta` was read.
            return []
    # The first turn is under way, or ended before it ran, or the crew keeps no messages in its sessions.
    turn_ids = await session.queue() or ([meta.last] if meta.last else await session.turns())
    head = await store.turn(turn_ids[0]).find() if turn_ids else None
    if head is None or head.ticket.owner != owner.model_copy(update={"user_id": meta.user_id}):
        return []
    # A turn has no plan until a worker opens it.
    rules = await plan_of(store, head) if head.plan else await store.crews.find(owner.crew)
    records = (await store.turn(head.ticket.turn_id).journal.everything()).records
    lines = transcript(records, {}, output=None, ended=False, guards_input=not rules or rules.guards_input)
    return [message for _, message in lines]
