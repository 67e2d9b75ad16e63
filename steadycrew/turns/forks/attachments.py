"""A fork's own copy of the files that its original could read. It expires and is deleted with the fork."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from steadycrew.core.wire.stored import AttachmentInfo, Ticket
from steadycrew.store import Store
from steadycrew.store.turn.head import Head
from steadycrew.turns.forks.past import cannot_rerun


@dataclass(frozen=True)
class Files:
    """Those of the session's earlier turns, those of the turn itself, and how to get the content of one."""

    earlier: Sequence[AttachmentInfo]
    own: Sequence[AttachmentInfo]
    read: Callable[[AttachmentInfo], Awaitable[bytes]]

    @property
    def all(self) -> list[AttachmentInfo]:
        return [*self.earlier, *self.own]


async def files_of(store: Store, head: Head) -> Files | None:
    stored = store.session(head.ticket).attachments
    files = Files(head.pin.attachments if head.pin else [], head.ticket.attachments, stored.read)
    for info in files.all:
        if not await stored.has(info):
            raise cannot_rerun(
                head, "its attachments are gone, as they expire with its session. Send it anew."
            )
    return files if files.all else None


async def copy_files(store: Store, fork: Ticket, files: Files) -> None:
    stored = store.session(fork).attachments
    await stored.begin(fork.turn_id)
    for original, copy in zip(files.all, [*files.earlier, *fork.attachments], strict=True):
        if not await stored.has(copy):
            await stored.put(fork.turn_id, copy, await files.read(original))
    await stored.list_for_fork(fork.turn_id, files.earlier)
