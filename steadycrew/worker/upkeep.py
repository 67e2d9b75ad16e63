"""The chores that a worker does for each of its crews, outside any turn."""

from __future__ import annotations

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from weakref import WeakSet

import structlog
from temporalio.client import Client

from steadycrew.activities.runtime import Runtime
from steadycrew.activities.sessions.own_store import OwnStore, StoreFailed
from steadycrew.core.keyring import CLEAR
from steadycrew.core.secrets import describe
from steadycrew.core.tasks import BackgroundTasks
from steadycrew.core.wire.protocol import turn_of
from steadycrew.crew.crew import Crew
from steadycrew.store.index.entries import Span
from steadycrew.store.index.index import Search, merged
from steadycrew.turns import features
from steadycrew.turns.deliveries import pass_on_overdue
from steadycrew.turns.schedules import Schedules
from steadycrew.turns.versions import rule_entries
from steadycrew.worker.trimming.passes import trim_if_due

log = structlog.get_logger("steadycrew")

_EVERY_SECONDS = 2.0
# A worker that is starting waits this long for its schedules. After that it serves, and goes on trying.
_START_SECONDS = 10.0

Chore = Callable[[Crew], Awaitable[None]]


class Upkeep:
    def __init__(self, runtime: Runtime, temporal: Client) -> None:
        self._runtime = runtime
        self._temporal = temporal
        self._schedules = Schedules(runtime.store, temporal)
        # The crews for which this worker has done each of the newest version's chores. One that is reloaded
        # is another object, and has them done again.
        self._has_scheduled: WeakSet[Crew] = WeakSet()
        self._has_applied_rules: WeakSet[Crew] = WeakSet()
        # The crews whose open turns this worker has verified since it last saw an older release's worker.
        self._has_verified_turns: set[str] = set()

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        await self._once(self._watch_tenant_limits)
        await self._once(self._watch_old_workers)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._once(self._keep_schedules), _START_SECONDS)
        tasks = BackgroundTasks(logging.ERROR)
        # Each has a task of its own, so that one that is held up delays no other.
        for chore in (
            self._keep_schedules,
            self._apply_rules,
            self._pass_on_deliveries,
            self._pass_on_deletions,
            self._keep_lists,
            self._notice_clear_writers,
            self._watch_tenant_limits,
            self._watch_old_workers,
            self._trim,
        ):
            tasks.start(self._repeat(chore))
        try:
            yield
        finally:
            tasks.cancel()
            await tasks.wait(2)

    async def _repeat(self, chore: Chore) -> None:
        while True:
            await asyncio.sleep(_EVERY_SECONDS)
            await self._once(chore)

    async def _once(self, chore: Chore) -> None:
        for crew in self._runtime.crews.values():
            try:
                await chore(crew)
            except Exception as error:
                cause = str(error) if isinstance(error, StoreFailed) else describe(error)
                log.warning("upkeep failed", crew=crew.name, error=cause)

    def _is_newest(self, crew: Crew) -> bool:
        newest = self._runtime.newest.get(crew.name)
        return newest is not None and newest.version == crew.version

    async def _keep_schedules(self, crew: Crew) -> None:
        """Bring the schedules into step with the file: once, and again if another version has done so."""
        store = self._runtime.store
        if not self._is_newest(crew):
            return
        if crew in self._has_scheduled and await store.schedules(crew.name).version() == crew.version:
            return
        if await store.workers(crew.name).newest() == crew.version:  # What this worker knew may be stale.
            await self._schedules.follow_file(crew.plan)
            self._has_scheduled.add(crew)

    async def _apply_rules(self, crew: Crew) -> None:
        """Have the calls that wait under other versions take on this one's rules, for the inbox to show.

        The rules hold without this, since each decision is checked against them.
        """
        store = self._runtime.store
        if crew in self._has_applied_rules or not (self._is_newest(crew) and crew.plan.policy.approval_rules):
            return
        inbox = store.lists(crew.name).inbox
        await inbox.catch_up()
        async for batch in merged([Search(inbox, {})], None, 100, newest_first=False):
            for entry in batch:
                turn = store.turn(turn_of(entry.id))
                (pending, decision), head = await turn.approvals.find(entry.id), await turn.find()
                is_older = head is not None and head.plan != crew.version
                if is_older and pending and not decision and rule_entries(pending.approval, [crew.plan]):
                    await self._runtime.workflows.ask_to_recheck(turn.id, entry.id)
        self._has_applied_rules.add(crew)

    async def _keep_lists(self, crew: Crew) -> None:
        """File what has changed, so that little is left for the next reader to file."""
        store = self._runtime.store
        lists = store.lists(crew.name)
        await lists.catch_up()
        # Such workers don't note when a turn starts to run or to wait. While one is live, readers check.
        if await store.workers(crew.name).lacking(features.LISTS):
            self._has_verified_turns.discard(crew.name)
        elif crew.name not in self._has_verified_turns:
            async for turn_ids in lists.turns.open_turns({}, Span(), 100):
                await lists.turns.verify(turn_ids)
            self._has_verified_turns.add(crew.name)

    async def _watch_tenant_limits(self, crew: Crew) -> None:
        await self._runtime.store.tenant_limits(crew.name).refresh()

    async def _watch_old_workers(self, crew: Crew) -> None:
        if await self._runtime.store.workers(crew.name).lacking(features.QUICK_STARTS):
            self._runtime.crews_with_old_workers.add(crew.name)
        else:
            self._runtime.crews_with_old_workers.discard(crew.name)

    async def _trim(self, crew: Crew) -> None:
        if self._is_newest(crew):
            await trim_if_due(self._runtime.store, self._temporal, crew)

    async def _notice_clear_writers(self, crew: Crew) -> None:
        """Nothing can stop a worker of an earlier release from starting, and it stores its plan in clear."""
        store = self._runtime.store
        if store.connection.keyring.current == CLEAR:
            return
        old = await store.workers(crew.name).lacking(features.ENCRYPTION)
        if old and await store.key_use.note_data_in_clear():
            log.error("stop the workers that predate encryption, then run `keys rotate`", workers=old)

    async def _pass_on_deliveries(self, crew: Crew) -> None:
        await pass_on_overdue(self._runtime.store, self._runtime.workflows, crew.name)

    async def _pass_on_deletions(self, crew: Crew) -> None:
        """To the crew's own `session.store`, which clients can't reach."""
        await OwnStore(self._runtime.store, crew).forget_deleted()
