"""The files that were sent with a session's turns.

They share the hash `whole` with the full texts of messages, since every release expires and deletes that
hash with its session. For a crew that keeps no sessions, the content is in the turn's `whole`. The fields:

    attachments      the files of the turns that have been committed, as a JSON list of `AttachmentInfo`
    file:DIGEST:N    a piece of a file's content, in base64

The session's `meta` has a field `attachments` too, once any was sent, so that other sessions cost no request.
"""

from __future__ import annotations

import base64
from collections.abc import Sequence

from pydantic import TypeAdapter

from steadycrew.core.base import digest
from steadycrew.core.errors import NotFoundError, StateLostError
from steadycrew.core.wire.stored import AttachmentInfo, Owner
from steadycrew.store import keys
from steadycrew.store.connection import Connection
from steadycrew.store.sealing.arguments import Clear, clear

LISTED = "attachments"
# Each piece is a command of its own, so a large file holds up neither Redis nor the event loop. The size is
# part of the stored format.
_PIECE_BYTES = 384 * 1024
_LIST = TypeAdapter(list[AttachmentInfo])

# Notes that the session has attachments, if the turn has joined it. One that has expired since, and is now
# somebody else's, doesn't have the turn.
# KEYS: meta, turns. ARGV: the turn's id. Returns 1 if it has joined.
_BEGIN = """
if redis.call('SISMEMBER', KEYS[2], ARGV[1]) == 0 then return 0 end
redis.call('HSET', KEYS[1], 'attachments', 1)
return 1
"""

# Stores a field, unless its session or turn is gone, and has it expire with that.
# KEYS: the session's `turns` or the turn's head, whole. ARGV: the turn's id, the field, its value.
# Returns 1 unless it is gone.
_PUT = """
local kind = redis.call('TYPE', KEYS[1]).ok
if kind == 'none' or (kind == 'set' and redis.call('SISMEMBER', KEYS[1], ARGV[1]) == 0) then return 0 end
redis.call('HSET', KEYS[2], ARGV[2], ARGV[3])
local ttl = redis.call('PTTL', KEYS[1])
if ttl >= 0 then redis.call('PEXPIRE', KEYS[2], ttl) end
return 1
"""

# Deletes fields, unless the session has another turn in its queue, which may have been sent the same file.
# KEYS: queue, whole. ARGV: the fields. Returns nothing.
_DISCARD = "if redis.call('LLEN', KEYS[1]) <= 1 then redis.call('HDEL', KEYS[2], unpack(ARGV)) end"


def as_listed(files: Sequence[AttachmentInfo]) -> str:
    return _LIST.dump_json([*files], exclude_defaults=True).decode()


class StoredAttachments:
    def __init__(self, connection: Connection, owner: Owner) -> None:
        self._redis = connection
        self._owner = owner
        self._prefix = keys.session(owner)

    async def begin(self, turn_id: str) -> bool:
        """Call this before `put`. Returns False if the turn isn't one of this session's."""
        names = [self._prefix + "meta", self._prefix + "turns"]
        return bool(await self._redis.lua(_BEGIN, names, Clear(turn_id)))

    async def put(self, turn_id: str, info: AttachmentInfo, data: bytes) -> list[str]:
        """Store the pieces that aren't there yet, and return their fields."""
        missing = await self._missing(info)
        for field, start in missing.items():
            piece = base64.b64encode(data[start : start + _PIECE_BYTES]).decode()
            await self._put(turn_id, self._keys_of(info), field, piece)
        return list(missing)

    async def discard(self, fields: Sequence[str]) -> None:
        """Take back what `put` stored for a turn that is refused after all, and is still in the queue."""
        if fields:
            await self._redis.lua(_DISCARD, [self._prefix + "queue", self._prefix + "whole"], *clear(*fields))

    async def has(self, info: AttachmentInfo) -> bool:
        return not await self._missing(info)

    async def read(self, info: AttachmentInfo) -> bytes:
        _, whole = self._keys_of(info)
        pieces = []
        for field in self._pieces(info):
            piece = await self._redis.do("HGET", whole, field)
            if piece is None:
                raise StateLostError(
                    f"Redis doesn't hold the attachment {info.id}. Its sending was cut off, or it has expired"
                    " or was lost. Send it again."
                )
            pieces.append(base64.b64decode(piece))
        return b"".join(pieces)

    async def listed(self) -> list[AttachmentInfo]:
        """Oldest first. A turn's files are added by its commit."""
        stored = await self._redis.do("HGET", self._prefix + "whole", LISTED)
        return _LIST.validate_json(stored) if stored else []

    async def list_for_fork(self, turn_id: str, files: Sequence[AttachmentInfo]) -> None:
        await self._put(turn_id, [self._prefix + "turns", self._prefix + "whole"], LISTED, as_listed(files))

    async def _put(self, turn_id: str, hashes: Sequence[str], field: str, value: str) -> None:
        if not await self._redis.lua(_PUT, hashes, *clear(turn_id, field), value):
            raise NotFoundError(
                f'Session "{self._owner.session_id}" was deleted while its attachments were being stored.'
                " Send the turn anew."
            )

    async def _missing(self, info: AttachmentInfo) -> dict[str, int]:
        (_, whole), pieces = self._keys_of(info), self._pieces(info)
        found = await self._redis.many([("HEXISTS", whole, field) for field in pieces])
        return {field: pieces[field] for field, is_there in zip(pieces, found, strict=True) if not is_there}

    def _keys_of(self, info: AttachmentInfo) -> tuple[str, str]:
        """The key that the file must not outlast, and the hash that holds it."""
        if info.expires_with_turn:
            return keys.turn(info.turn_id) + "head", keys.turn(info.turn_id) + "whole"
        return self._prefix + "turns", self._prefix + "whole"

    def _pieces(self, info: AttachmentInfo) -> dict[str, int]:
        """Each piece's field, and where it starts. Fields don't show that two sessions have the same file."""
        name = digest(self._prefix, info.sha256, length=40)
        return {f"file:{name}:{n}": start for n, start in enumerate(range(0, info.size, _PIECE_BYTES))}
