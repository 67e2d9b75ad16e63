"""A crew's schedules, as Temporal Schedules that start its turns. Each method is safe to repeat.

The methods raise `RPCError` if Temporal is down.
"""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Iterator
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from typing import TypeGuard

import structlog
from temporalio import client as sdk
from temporalio.api.common.v1 import Payload
from temporalio.service import RPCError, RPCStatusCode

from steadycrew.core.base import Json
from steadycrew.core.display import summary
from steadycrew.core.errors import EncryptionError, TurnConflictError
from steadycrew.core.fairness import fair_share
from steadycrew.core.requests import unstored_request
from steadycrew.core.settings.schedules import SENT, ScheduleSettings
from steadycrew.core.wire import protocol
from steadycrew.core.wire.plan import Plan
from steadycrew.core.wire.schedules import Schedule, ScheduleEntry
from steadycrew.store import Store
from steadycrew.turns.codec import decoding, key_of
from steadycrew.turns.schedule_times import spec_of

log = structlog.get_logger("steadycrew")

# Of the times that were missed within this window, the overlap rule lets one run and skips the others.
_POLICY = sdk.SchedulePolicy(overlap=sdk.ScheduleOverlapPolicy.SKIP, catchup_window=timedelta(days=1))
_TIMING = {"cron", "every_seconds", "timezone"}


class Schedules:
    def __init__(self, store: Store, temporal: sdk.Client) -> None:
        self._store = store
        self._temporal = temporal

    def handle(self, entry: ScheduleEntry) -> sdk.ScheduleHandle:
        return self._temporal.get_schedule_handle(entry.id)

    async def put(self, entry: ScheduleEntry, settings: ScheduleSettings, version: str | None = None) -> None:
        """Make the schedule, or change it and keep its pause. Raises if its name is somebody else's.

        Its turns run on `version`, if that is given, whichever worker opens them.
        """
        index = self._store.schedules(entry.crew)
        # The index comes first, so that Temporal never has a schedule that a deletion wouldn't find.
        standing = await index.claim(entry)
        if standing != entry and not (entry.from_file and standing.from_file):
            owner = (
                "the crew file"
                if standing.from_file
                else "another user"
                if standing.user_id
                else "an operator"
            )
            raise TurnConflictError(f'The schedule "{entry.name}" was made by {owner}. Use another name.')
        if standing != entry:
            await index.replace(entry)
        wanted = await asyncio.to_thread(_schedule_of, entry, settings, version)
        paused = entry.from_file and await index.was_paused(entry)
        try:
            await self._temporal.create_schedule(
                entry.id, replace(wanted, state=sdk.ScheduleState(paused=paused))
            )
        except sdk.ScheduleAlreadyRunningError:
            # An update replaces the pause too, so one that changes nothing could only undo a pause.
            if not await self._is_as_wanted(await self.handle(entry).describe(), wanted):
                await self.handle(entry).update(
                    lambda given: sdk.ScheduleUpdate(replace(wanted, state=given.description.schedule.state))
                )

    async def describe(self, entry: ScheduleEntry) -> Schedule | None:
        """None if Temporal doesn't have it."""
        with _unless_missing():
            described = await self.handle(entry).describe()
            (request, timing), info = await self._written(described), described.info
            running = [run.workflow_id for run in info.running_actions if _is_start(run)]
            paused = described.schedule.state.paused
            return Schedule(
                **entry.model_dump(),
                **timing,
                message=request.get("message", ""),
                session_id=request.get("session_id"),
                paused=paused,
                next_runs=[] if paused else list(info.next_action_times),
                turns=[one.action.workflow_id for one in info.recent_actions if _is_start(one.action)],
                running=next(iter(running), None),
                runs=info.num_actions,
                skipped=info.num_actions_skipped_overlap,
                missed=info.num_actions_missed_catchup_window,
            )
        return None

    async def key_of(self, entry: ScheduleEntry) -> str | None:
        """The id of the key that it is encrypted with. None if Temporal doesn't have it."""
        with _unless_missing():
            return _key_of(await self.handle(entry).describe())
        return None

    async def _is_as_wanted(self, described: sdk.ScheduleDescription, wanted: sdk.Schedule) -> bool:
        """One that is under an earlier key isn't, so that the key can be given up."""
        has_key = _key_of(described) == self._store.connection.keyring.current
        return has_key and await self._written(described) == _as_written(wanted)

    async def _written(self, described: sdk.ScheduleDescription) -> tuple[Json, Json]:
        """The request that the schedule sends, and its timing as it was written.

        Both are empty if they can't be decoded, so that the schedule can still be listed and deleted.
        """
        action = described.schedule.action
        assert isinstance(action, sdk.ScheduleActionStartWorkflow)
        memo = (action.memo or {}).get("schedule")
        payloads: list[Payload] = [*action.args[:1], *([memo] if memo else [])]
        try:
            with decoding("It"):
                request, *timing = await self._temporal.data_converter.decode(payloads)
        except EncryptionError as error:
            log.error("can't read a schedule", schedule=described.id, error=error.message)
            return {}, {}
        return request, timing[0] if timing else {}

    async def delete(self, entry: ScheduleEntry) -> None:
        with _unless_missing():
            await self.handle(entry).delete()
        await self._store.schedules(entry.crew).remove(entry)

    async def follow_file(self, plan: Plan) -> None:
        """Make the crew file's schedules those of `plan`. Schedules from `Client.schedule` are left alone."""
        index = self._store.schedules(plan.name)
        wanted = {
            ScheduleEntry(
                crew=plan.name, name=name, tenant_id=one.tenant_id, user_id=one.user_id, from_file=True
            ): one
            for name, one in plan.schedules.items()
        }
        await index.set_version("")  # If this is cut off, whichever version is the newest then does it again.
        for entry in await index.all():
            if entry.from_file and entry.id not in {one.id for one in wanted}:
                # An older version is the newest again while a later one's only worker restarts.
                if found := await self.describe(entry):
                    await index.keep_pause(entry, found.paused)
                await self.delete(entry)
        for entry, settings in wanted.items():
            try:
                await self.put(entry, settings, plan.version)
            except TurnConflictError as error:
                log.error("a schedule of the crew file is not in force", crew=plan.name, error=error.message)
            await index.keep_pause(entry, False)
        await index.set_version(plan.version)


def _schedule_of(entry: ScheduleEntry, settings: ScheduleSettings, version: str | None) -> sdk.Schedule:
    action = sdk.ScheduleActionStartWorkflow(
        protocol.WORKFLOW,
        unstored_request(settings.model_dump(include=SENT) | {"crew_version": version}).wire(),
        id=entry.id,
        task_queue=protocol.task_queue(entry.crew),
        task_timeout=timedelta(seconds=protocol.WORKFLOW_TASK_SECONDS),
        priority=fair_share(entry.tenant_id),
        memo={"schedule": settings.model_dump(include=_TIMING)},
        static_summary=summary(f"{entry.crew}: the schedule {entry.name}"),
    )
    return sdk.Schedule(action=action, spec=spec_of(settings, datetime.now(UTC)), policy=_POLICY)


def _key_of(described: sdk.ScheduleDescription) -> str:
    assert isinstance(described.schedule.action, sdk.ScheduleActionStartWorkflow)
    return key_of(described.schedule.action.args[0])


def _as_written(schedule: sdk.Schedule) -> tuple[object, object]:
    assert isinstance(schedule.action, sdk.ScheduleActionStartWorkflow) and schedule.action.memo
    return schedule.action.args[0], schedule.action.memo["schedule"]


def _is_start(action: sdk.ScheduleActionExecution) -> TypeGuard[sdk.ScheduleActionExecutionStartWorkflow]:
    return isinstance(action, sdk.ScheduleActionExecutionStartWorkflow)


@contextlib.contextmanager
def _unless_missing() -> Iterator[None]:
    try:
        yield
    except RPCError as error:
        if error.status != RPCStatusCode.NOT_FOUND:
            raise
