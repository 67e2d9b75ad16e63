"""Keeping a user's own store in step with Redis."""

from __future__ import annotations

import asyncio
import json
from typing import Any

from pydantic import TypeAdapter

from steadycrew.authoring.plugins import Commit, SessionKey, UserKey
from steadycrew.core.base import cut
from steadycrew.core.secrets import describe
from steadycrew.core.wire.data import Slot
from steadycrew.core.wire.stored import Exchange, Owner, Summary, is_fork_session
from steadycrew.crew.code.calling import call_user_code
from steadycrew.crew.crew import Crew
from steadycrew.store import Store
from steadycrew.store.session.sessions import wrong_user_error

_RETURNS: dict[str, TypeAdapter[Any]] = {
    "load": TypeAdapter(list[Commit]),
    "load_user_slots": TypeAdapter(list[Slot]),
}


class StoreFailed(Exception):
    pass


class OwnStore:
    """Does nothing for a crew that has no `session.store`, and nothing for a fork's session."""

    def __init__(self, store: Store, crew: Crew) -> None:
        self._store = store
        self._crew = crew
        self._own = crew.plugins.store

    async def _call(self, method: str, *args: Any) -> Any:
        seconds = self._crew.plan.timeout.persistence_seconds
        try:
            async with asyncio.timeout(seconds) as limit:
                returned = await call_user_code(getattr(self._own, method), *args)
            return _RETURNS[method].validate_python(returned) if method in _RETURNS else returned
        except Exception as error:
            late = f"it took over {seconds} s (timeout.persistence_seconds)" if limit.expired() else None
            raise StoreFailed(
                f"The crew's session.store failed in {method}(): {late or cut(describe(error), 500)}"
            ) from None

    async def healthy(self) -> bool:
        try:
            return not hasattr(self._own, "health_check") or bool(await self._call("health_check"))
        except StoreFailed:
            return False

    async def fill(self, owner: Owner) -> None:
        """Give Redis the session, and the user's slots, if it doesn't have them."""
        if self._own is None or is_fork_session(owner.session_id):
            return
        await self.forget_deleted()
        await self._fill_session(owner)
        if owner.user_id:
            user = self._store.user(owner.crew, owner.tenant_id, owner.user_id)
            if not await user.knows_slots():
                await user.fill_slots(await self._call("load_user_slots", _user_key(owner)))

    async def _fill_session(self, owner: Owner) -> None:
        session = self._store.session(owner)
        meta = await session.meta()
        if meta is None or meta.length:
            return
        commits = {commit.position: commit for commit in await self._call("load", _session_key(owner))}
        if not commits:
            return
        last: Commit = commits[max(commits)]
        if last.user_id != owner.user_id:
            await session.set_owner(last.user_id)
            raise wrong_user_error(owner)
        # A store may have pruned old commits. Their places stay, or new commits would sort before the rest.
        exchanges = [Exchange(turn_id="", status="completed", messages=[])] * (last.position + 1)
        for position, one in commits.items():
            exchanges[position] = Exchange(turn_id=one.turn_id, status=one.status, messages=one.messages)
        summary = Summary(text=last.summary, through=last.summary_through) if last.summary else None
        await session.fill(exchanges, last.slots, summary)

    async def export(self, owner: Owner) -> None:
        """Send all that the store hasn't confirmed, so that nothing is skipped after an outage."""
        if self._own is None or is_fork_session(owner.session_id):
            return
        await self.forget_deleted()
        await self._export_session(owner)
        if owner.user_id:
            user = self._store.user(owner.crew, owner.tenant_id, owner.user_id)
            # Again until nothing differs: another session of the user may be exporting at the same time.
            while version := await user.unexported_version():
                await self._call("save_user_slots", _user_key(owner), await user.slots())
                await user.mark_exported(version)

    async def _export_session(self, owner: Owner) -> None:
        session = self._store.session(owner)
        meta, slots = await session.meta(), await session.slots()
        if meta is None:
            return
        for position in range(meta.exported, meta.length):
            exchange = await session.with_full_texts((await session.exchanges(position, position + 1))[0])
            commit = Commit(
                key=_session_key(owner),
                user_id=meta.user_id,
                position=position,
                turn_id=exchange.turn_id,
                status=exchange.status,
                messages=exchange.messages,
                slots=slots,
                summary=meta.summary.text if meta.summary else None,
                summary_through=meta.summary.through if meta.summary else 0,
            )
            await self._call("save", commit)
            await session.mark_exported(position + 1)

    async def forget_deleted(self) -> None:
        """Carry out the deletes that clients have asked for. Only a worker has the store's code."""
        if self._own is None:
            return
        for order in await self._store.crews.pending_deletions(self._crew.name):
            key = json.loads(order)
            if "session_id" not in key:
                await self._call("save_user_slots", UserKey.model_validate(key), [])
            elif "user_id" not in key or await self._owns(key["user_id"], SessionKey.model_validate(key)):
                await self._call("delete", SessionKey.model_validate(key))
            await self._store.crews.finish_deletion(self._crew.name, order)

    async def _owns(self, user_id: str, key: SessionKey) -> bool:
        """Once a session has expired from Redis, only the store knows whose it is."""
        return any(commit.user_id == user_id for commit in await self._call("load", key))


def _session_key(owner: Owner) -> SessionKey:
    return SessionKey(crew=owner.crew, tenant_id=owner.tenant_id, session_id=owner.session_id)


def _user_key(owner: Owner) -> UserKey:
    return UserKey(crew=owner.crew, tenant_id=owner.tenant_id, user_id=str(owner.user_id))
