"""Keeping a user's own store in step with Redis."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Awaitable, Callable
from typing import Any

from steadycrew.core.records import Exchange, Owner, Summary
from steadycrew.core.secrets import describe
from steadycrew.crew.calling import call_user_code
from steadycrew.crew.crew import Crew
from steadycrew.crew.plugins import Commit, SessionKey, UserKey
from steadycrew.store import Store
from steadycrew.store.sessions import foreign


class StoreFailed(Exception):
    pass


class OwnStore:
    """Does nothing for a crew that has no `session.store`."""

    def __init__(self, store: Store, crew: Crew) -> None:
        self._store = store
        self._crew = crew
        self._own = crew.plugins.store

    async def _call(self, method: Callable[..., Awaitable[Any]], *args: Any) -> Any:
        try:
            return await asyncio.wait_for(
                call_user_code(method, *args), self._crew.plan.timeout.persistence_seconds
            )
        except Exception as error:
            raise StoreFailed(
                f"The crew's session.store failed in {method.__name__}(): {describe(error)}"
            ) from None

    async def fill(self, owner: Owner) -> None:
        """Give Redis the session, and the user's slots, if it doesn't have them."""
        if self._own is None:
            return
        await self.forget_deleted()
        session = self._store.session(owner)
        meta = await session.meta()
        if meta and not meta.length and (commits := await self._call(self._own.load, _session_key(owner))):
            last: Commit = commits[-1]
            if last.user_id != owner.user_id:
                await session.hand_to(last.user_id)
                raise foreign(owner)
            exchanges = [
                Exchange(turn_id=one.turn_id, status=one.status, messages=one.messages) for one in commits
            ]
            summary = Summary(text=last.summary, through=last.summary_through) if last.summary else None
            await session.fill(exchanges, last.slots, summary)
        if owner.user_id:
            user = self._store.user(owner.crew, owner.tenant_id, owner.user_id)
            if not await user.slots():
                await user.merge_slots(await self._call(self._own.load_user_slots, _user_key(owner)))

    async def export(self, owner: Owner) -> None:
        """Send every commit that the store hasn't confirmed, so that none is skipped after an outage."""
        if self._own is None:
            return
        await self.forget_deleted()
        session = self._store.session(owner)
        meta, slots = await session.meta(), await session.slots()
        for position in range(meta.exported, meta.length) if meta else ():
            assert meta is not None
            exchange = await session.uncut((await session.exchanges(position, position + 1))[0])
            summary = (
                {"summary": meta.summary.text, "summary_through": meta.summary.through}
                if meta.summary
                else {}
            )
            fields = {
                "key": _session_key(owner),
                "user_id": meta.user_id,
                "position": position,
                "slots": slots,
            }
            await self._call(self._own.save, Commit.model_validate({**fields, **summary, **dict(exchange)}))
            await session.mark_exported(position + 1)
        if owner.user_id and meta:
            user = self._store.user(owner.crew, owner.tenant_id, owner.user_id)
            await self._call(self._own.save_user_slots, _user_key(owner), await user.slots())

    async def forget_deleted(self) -> None:
        """Pass on the deletes that clients have made, which don't have the store's code."""
        for order in await self._store.crews.to_forget(self._crew.name) if self._own else ():
            assert self._own is not None
            key = json.loads(order)
            if "session_id" in key:
                await self._call(self._own.delete, SessionKey.model_validate(key))
            else:
                await self._call(self._own.save_user_slots, UserKey.model_validate(key), [])
            await self._store.crews.forgotten(self._crew.name, order)


def _session_key(owner: Owner) -> SessionKey:
    return SessionKey(crew=owner.crew, tenant_id=owner.tenant_id, session_id=owner.session_id)


def _user_key(owner: Owner) -> UserKey:
    return UserKey(crew=owner.crew, tenant_id=owner.tenant_id, user_id=str(owner.user_id))
