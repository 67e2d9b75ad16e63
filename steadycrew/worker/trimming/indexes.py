"""Trimming the indexes by which a delete finds things: from a tenant to its users, sessions and turns.

An entry goes only once all that it leads to has gone, so that a delete never misses anything.
"""

from __future__ import annotations

from steadycrew.core.base import changed
from steadycrew.core.settings.sections import Retention
from steadycrew.core.wire.stored import Owner, is_fork_session
from steadycrew.crew.crew import Crew
from steadycrew.store import Store
from steadycrew.store.index.entries import session_item
from steadycrew.store.leftovers import Share
from steadycrew.store.scanning import in_batches
from steadycrew.turns.histories import Histories


class IndexTrimmer:
    """One pass through one crew's indexes."""

    def __init__(self, store: Store, crew: Crew, histories: Histories) -> None:
        self._store = store
        self._crew = crew
        self._histories = histories
        self._leftovers = store.leftovers(crew.name)
        self._tenants_in_use: set[str | None] = set()
        # A delete finds an expired session by its turns. Each of these shares therefore keeps one, since
        # its session has left memories or forks.
        self._needed: set[Share] = set()
        self._has_turns_with_no_user = False

    async def run(self) -> None:
        crews, name = self._store.crews, self._crew.name
        watch = await crews.watch_tenants(name)
        tenants = await crews.tenants(name)
        await self._trim_sessions()
        await self._trim_users()
        # A client of an earlier release doesn't end a watch, so an earlier pass may have removed its tenant.
        await crews.add_tenants(name, [*filter(None, self._tenants_in_use.difference(tenants))])
        await self._trim_forks()
        async for shares in self._leftovers.shares():
            await self._trim_turns(shares)
        # Nothing says which tenant such a turn is in.
        idle = [] if self._has_turns_with_no_user else sorted(set(tenants) - self._tenants_in_use)
        await crews.forget_tenants(name, watch, idle)

    async def _trim_sessions(self) -> None:
        """Give an expiry to the sessions that lack one, such as those from before `session.ttl_seconds`."""
        plan = self._crew.plan
        ttl = plan.session.ttl_seconds if plan.session.enabled else plan.limits.retention_seconds
        if plan.retention == Retention():  # The crew hasn't asked for any of its older data to be removed.
            ttl = None
        async for owner, expires in self._leftovers.sessions():
            self._tenants_in_use.add(owner.tenant_id)
            seconds = plan.limits.retention_seconds if is_fork_session(owner.session_id) else ttl
            if seconds and not expires:
                # The commit of no turn. It leaves a session alone that has turns in its queue.
                await self._store.session(owner).commit("", ttl=seconds)
                await self._store.lists(owner.crew).sessions.note_changed(session_item(owner))

    async def _trim_users(self) -> None:
        async for user, part in self._leftovers.user_keys():
            self._tenants_in_use.add(user.tenant_id)
            if part == "memories":
                memories = await self._store.memories(user).all()  # This deletes those that have expired.
                self._needed |= {Share.of(changed(user, session_id=one.session_id)) for one in memories}
            elif part == "sessions" and not self._crew.plugins.store:
                await self._trim_sessions_of(user)

    async def _trim_sessions_of(self, user: Owner) -> None:
        data = self._store.user(user.crew, user.tenant_id, str(user.user_id))
        for ids in in_batches(await data.sessions()):
            if gone := await self._leftovers.without_trace([changed(user, session_id=one) for one in ids]):
                await data.remove_session(*(one.session_id for one in gone))
                # A turn may have been sent to one since we looked, and have found it listed still.
                for one in set(gone).difference(await self._leftovers.without_trace(gone)):
                    await data.add_session(one.session_id)

    async def _trim_forks(self) -> None:
        async for shares in self._leftovers.shares(of_forks=True):
            # Read after the forks, so that it has the tenant of each.
            tenants = await self._store.crews.tenants(self._crew.name)
            for share, sessions in shares.items():
                for session_id in sessions:
                    if not await self._leftovers.forget_fork_if_gone(share, session_id, tenants):
                        self._needed.add(share)

    async def _trim_turns(self, shares: dict[Share, list[str]]) -> None:
        candidates = []
        # Only deleting a session resets what it has spent against its limit.
        with_account = await self._leftovers.with_account([*shares])
        for share, turn_ids in shares.items():
            # The crew's own `session.store` may keep any session for ever.
            keeps_one = share in self._needed or share in with_account or self._crew.plugins.store is not None
            candidates += [(share, one) for one in sorted(turn_ids)[int(keeps_one) :]]
        with_no_user = sum(len(turn_ids) for share, turn_ids in shares.items() if not share.user_id)
        for batch in in_batches(candidates):
            gone = await self._histories.let_go(await self._leftovers.without_data([one for _, one in batch]))
            forgotten = [(share, one) for share, one in batch if one in gone]
            await self._leftovers.forget_turns(forgotten)
            with_no_user -= sum(not share.user_id for share, _ in forgotten)
        self._has_turns_with_no_user |= with_no_user > 0
