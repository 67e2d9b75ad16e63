"""The indexes that outlast a crew's sessions, in batches, for `worker.trimming` to go through.

They are found by their keys' names. So a turn pays nothing for being found later, and what an earlier
release has written is found too.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from itertools import compress
from typing import NamedTuple
from urllib.parse import unquote

from steadycrew.core.wire.stored import Owner, Ticket
from steadycrew.store import keys
from steadycrew.store.connection import Connection
from steadycrew.store.crew.accounts import account_key, accounts_of
from steadycrew.store.index.entries import session_of
from steadycrew.store.scanning import in_batches, scan
from steadycrew.store.session.turn_index import FORKS, turn_index_key, turn_indexes_of


class Share(NamedTuple):
    """One user's part of a session's turn index. Several users may have had the session's id in turn."""

    key: str
    # Empty for turns that have no user.
    user_id: str

    @classmethod
    def of(cls, owner: Owner) -> Share:
        return cls(turn_index_key(owner.crew, owner.tenant_id, owner.session_id), owner.user_id or "")


class Leftovers:
    def __init__(self, connection: Connection, crew: str) -> None:
        self._redis = connection
        self._crew = crew
        self._prefix = keys.crew(crew)

    async def user_keys(self) -> AsyncIterator[tuple[Owner, str]]:
        """The user of each key that one has, as an owner with no session, and the end of the key's name."""
        async for names in scan(self._redis, keys.users_of(self._crew)):
            for name in names:
                ids, _, part = name.partition("}:")
                tenant_id, user_id = map(unquote, ids.split(":"))
                yield (
                    Owner(crew=self._crew, tenant_id=tenant_id or None, user_id=user_id, session_id=""),
                    part,
                )

    async def sessions(self) -> AsyncIterator[tuple[Owner, bool]]:
        """Each session that Redis has, without its user, and whether it is set to expire."""
        start, end = keys.sessions_of(self._crew), "}:meta"
        async for ids in scan(self._redis, start, end):
            ttls = await self._redis.many([("TTL", start + one + end) for one in ids])
            for one, ttl in zip(ids, ttls, strict=True):
                yield session_of(self._crew, one), ttl != -1

    async def shares(self, *, of_forks: bool = False) -> AsyncIterator[dict[Share, list[str]]]:
        """The ids of the turns in each share, or else those of the sessions that were forked from it."""
        start, end = turn_indexes_of(self._crew), FORKS if of_forks else ""
        async for digests in scan(self._redis, start, end):
            names = [start + one for one in digests if not one.endswith(FORKS)]
            stored = await self._redis.many([("HGETALL", name + end) for name in names])
            found = defaultdict(list)
            for name, entries in zip(names, stored, strict=True):
                for entry, user_id in entries.items():
                    found[Share(name, user_id)].append(entry)
            yield found

    async def with_account(self, shares: Sequence[Share]) -> set[Share]:
        """Those whose session has an account. Its key ends in the same digest as that of the turn index."""
        start, accounts = turn_indexes_of(self._crew), accounts_of(self._crew, "session")
        lookups = [("EXISTS", accounts + share.key.removeprefix(start)) for share in shares]
        return set(compress(shares, await self._redis.many(lookups)))

    async def without_data(self, turn_ids: Sequence[str]) -> list[str]:
        """Those of the turns that have expired, and whose audit events have no personal fields."""
        names = [(keys.turn(one) + "head", f"{self._prefix}audit:{one}") for one in turn_ids]
        exist = await self._redis.many([("EXISTS", name) for pair in names for name in pair])
        return [one for index, one in enumerate(turn_ids) if not any(exist[2 * index : 2 * index + 2])]

    async def forget_turns(self, turns: Sequence[tuple[Share, str]]) -> None:
        """With them go a turn's account, and idempotency keys that a late write has left with no expiry."""
        crew = Owner(crew=self._crew, session_id="")
        others = [("DEL", account_key("turn", crew, one), f"{self._prefix}once:{one}") for _, one in turns]
        await self._redis.many([*others, *(("HDEL", share.key, one) for share, one in turns)])

    async def forget_fork_if_gone(self, share: Share, session_id: str, tenants: Sequence[str]) -> bool:
        """A key's name doesn't say whose a turn index is, so the fork's is looked for in every tenant."""
        for batch in in_batches([turn_index_key(self._crew, one, session_id) for one in (None, *tenants)]):
            if await self._redis.do("EXISTS", *batch):
                return False
        await self._redis.do("HDEL", share.key + FORKS, session_id)
        return True

    async def without_trace(self, sessions: Sequence[Owner]) -> list[Owner]:
        """Those of the sessions of which their user has nothing left: no messages, no turn and no fork."""
        commands: list[tuple[str, ...]] = []
        for owner in sessions:
            index = Share.of(owner).key
            commands += [
                ("HMGET", keys.session(owner) + "meta", "user"),
                ("HVALS", index),
                ("HVALS", index + FORKS),
            ]
        users = await self._redis.many(commands)
        return [
            owner
            for index, owner in enumerate(sessions)
            if not any(owner.user_id in found for found in users[3 * index : 3 * index + 3])
        ]

    async def versions_in_use(self) -> set[str]:
        """The versions that the crew's turns run on, for as long as those are kept."""
        found: set[str] = set()
        cursor = None
        while cursor != 0:
            cursor, turns = await self._redis.do("ZSCAN", self._prefix + "turns", cursor or 0, "COUNT", 200)
            lookups = [("HMGET", keys.turn(turn_id) + "head", "ticket", "plan") for turn_id, _ in turns]
            for ticket, version in await self._redis.many(lookups):
                fork = Ticket.model_validate_json(ticket).fork if ticket else None
                found.add(fork.version if fork else version or "")
        return found
