"""A session: its owner, its queue of turns, its exchanges, its summary and its slots."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from steadycrew.core.base import Frozen, attachments_of, changed, with_attachments
from steadycrew.core.errors import AccessError, StateLostError
from steadycrew.core.wire.data import Slot
from steadycrew.core.wire.stored import Exchange, Owner, Summary
from steadycrew.store import keys
from steadycrew.store.connection import Connection
from steadycrew.store.parsing import parse_shared
from steadycrew.store.sealing.arguments import Clear, clear, pairs
from steadycrew.store.session import session_scripts
from steadycrew.store.session.attachments import LISTED, StoredAttachments
from steadycrew.store.session.graph_states import GraphStates
from steadycrew.store.session.memories import Memories
from steadycrew.store.turn.leases import Lease
from steadycrew.store.turn.ordered import Fence, OrderedHash

# With an agent's name, the field of `meta` that holds the fencing token of the writer of its checkpoints.
_WRITER = "writer:"


class SessionMeta(Frozen):
    user_id: str | None = None
    # How many exchanges the session has, and how many messages they hold in all.
    length: int = 0
    messages: int = 0
    # The id of the turn that committed last.
    last: str | None = None
    summary: Summary | None = None
    # How many of the exchanges the crew's own `session.store` has received.
    exported: int = 0
    has_attachments: bool = False


class MovedOn(Exception):
    """The session has had another turn since the one that is being retried."""


def wrong_user_error(owner: Owner) -> AccessError:
    return AccessError(
        f'Session "{owner.session_id}" belongs to another user. Pass its own user id, or use another session.'
    )


class SessionData:
    """All that Redis holds for one session. `session_scripts` describes its keys."""

    def __init__(self, connection: Connection, owner: Owner) -> None:
        self._redis = connection
        self._owner = owner
        self._prefix = keys.session(owner)
        self._keys = [self._prefix + part for part in session_scripts.KEY_PARTS]
        # The contents of LangGraph's store, which all sessions of a user share.
        self.items = OrderedHash(connection, keys.long_term(owner) + "items")

    @property
    def graphs(self) -> GraphStates:
        return GraphStates(self._redis, self._owner)

    @property
    def attachments(self) -> StoredAttachments:
        return StoredAttachments(self._redis, self._owner)

    async def copy_long_term(self, source: Owner) -> None:
        """Give a fork's session its own copy of the memories and the store that `source` has now."""
        own = self._owner.long_term_owner
        await SessionData(self._redis, own).items.put(await SessionData(self._redis, source).items.items(""))
        theirs = Memories(self._redis, source)
        vectors = await theirs.vectors()
        for memory in await theirs.all():
            is_of_session = memory.session_id == source.session_id
            copy = changed(memory, session_id=own.session_id) if is_of_session else memory
            await Memories(self._redis, own).put(copy, vectors.get(memory.key))

    def checkpoints(self, agent: str, lease: Lease) -> OrderedHash:
        """The graph checkpoints that last for the session. Claim them with `survey` before writing."""
        fence = Fence(self._prefix + "meta", _WRITER + agent, lease)
        return OrderedHash(self._redis, self._prefix + "graph", fence)

    async def join(self, turn_id: str, mode: str, epoch: int = 0) -> list[str]:
        """Add the turn to the session's queue, and return the queue.

        `mode` is the crew's `on_busy`, or `resume` for a turn that is being retried. With `reject`, the turn
        is left out if the session is busy. With `resume`, this raises `MovedOn` if the retry comes too late.
        """
        user_id = self._owner.user_id or ""
        answer = await self._redis.lua(
            session_scripts.JOIN, self._keys, *clear(turn_id, user_id, mode, epoch)
        )
        if answer == "foreign":
            raise wrong_user_error(self._owner)
        if answer == "moved":
            raise MovedOn
        return list(answer)

    async def has_moved_on(self, turn_id: str) -> bool:
        """Whether it is too late to retry the turn, by the same rule as in `join`. This changes nothing."""
        return bool(await self._redis.lua(session_scripts.HAS_MOVED_ON, self._keys, Clear(turn_id)))

    async def commit(
        self,
        turn_id: str,
        position: int | None = None,
        exchange: Exchange | None = None,
        slots: Sequence[Slot] = (),
        full_texts: Mapping[str, str] | None = None,
        ttl: float | None = None,
        epoch: int | None = None,
    ) -> str | None:
        """Take the turn out of the queue, and return the turn that is now first in it.

        A turn that has run passes the `position` at which to save its `exchange`, the session's new `slots`,
        and the `full_texts` of the messages that were truncated. If the queue is left empty, the session
        expires in `ttl` seconds. Nothing happens if the turn has been retried since `epoch`.
        """
        next_turn: str | None = await self._redis.lua(
            session_scripts.COMMIT,
            self._keys,
            Clear(turn_id),
            "" if position is None else position,
            exchange or "",
            _by_name(slots),
            int(ttl * 1000) if ttl else "",
            "" if epoch is None else epoch,
            *pairs(full_texts or {}),
        )
        return next_turn

    async def fill(
        self, exchanges: Sequence[Exchange], slots: Sequence[Slot], summary: Summary | None
    ) -> None:
        """Take the session's past from the crew's own `session.store`, if Redis has none."""
        await self._redis.lua(session_scripts.FILL, self._keys, _by_name(slots), summary or "", *exchanges)

    async def meta(self) -> SessionMeta | None:
        fields, length = await self._redis.many(
            [("HGETALL", self._prefix + "meta"), ("LLEN", self._prefix + "exchanges")]
        )
        if "user" not in fields:
            return None
        return SessionMeta(
            user_id=fields["user"] or None,
            length=length,
            messages=int(fields.get("messages", 0)),
            last=fields.get("last"),
            summary=Summary.model_validate_json(fields["summary"]) if "summary" in fields else None,
            exported=int(fields.get("exported", 0)),
            has_attachments=LISTED in fields,
        )

    async def exchanges(self, start: int, stop: int) -> list[Exchange]:
        """The exchanges from `start` up to, but not including, `stop`. All of them must exist."""
        if stop <= start:
            return []
        stored = await self._redis.do("LRANGE", self._prefix + "exchanges", start, stop - 1)
        if len(stored) < stop - start:
            raise StateLostError(
                f'Redis no longer holds the messages of session "{self._owner.session_id}".'
                " Restore Redis from a backup, or start a new session."
                " `steadycrew doctor` checks persistence and eviction."
            )
        return [parse_shared(Exchange.model_validate_json, exchange) for exchange in stored]

    async def with_full_texts(self, exchange: Exchange) -> Exchange:
        """The exchange with the full text of each tool result that was truncated."""
        if not exchange.cut:
            return exchange
        texts = await self._redis.do("HMGET", self._prefix + "whole", *exchange.cut.values())
        messages = list(exchange.messages)
        for index, text in zip(exchange.cut, texts, strict=True):
            shown = messages[index].content
            whole = with_attachments(text, attachments_of(shown)) if text else shown
            messages[index] = messages[index].model_copy(update={"content": whole})
        return exchange.model_copy(update={"messages": messages, "cut": {}})

    async def slots(self) -> list[Slot]:
        stored = await self._redis.do("HVALS", self._prefix + "slots")
        return [Slot.model_validate_json(slot) for slot in stored if slot]

    async def save_summary(self, summary: Summary) -> None:
        await self._set_meta("summary", summary)

    async def set_owner(self, user_id: str | None) -> None:
        """Correct the session's owner, when the crew's own `session.store` knows it as another user's.

        The session has no exchanges yet, so all that `whole` can hold is the files of the wrong user.
        """
        await self._redis.do("DEL", self._prefix + "whole")
        await self._set_meta("user", Clear(user_id or ""))

    async def mark_exported(self, count: int) -> None:
        await self._set_meta("exported", count)

    async def queue(self) -> list[str]:
        return list(await self._redis.do("LRANGE", self._prefix + "queue", 0, -1))

    async def holder(self) -> str | None:
        """The turn that is first in the queue."""
        turn_id: str | None = await self._redis.do("LINDEX", self._prefix + "queue", 0)
        return turn_id

    async def turns(self) -> list[str]:
        return sorted(await self._redis.do("SMEMBERS", self._prefix + "turns"))

    async def delete(self) -> None:
        await self._redis.do("DEL", *self._keys)

    async def _set_meta(self, field: str, value: Clear | Summary | int) -> None:
        await self._redis.lua(session_scripts.SET_META, [self._prefix + "meta"], Clear(field), value)


def _by_name(slots: Sequence[Slot]) -> dict[str, Slot]:
    return {slot.name: slot for slot in slots}
