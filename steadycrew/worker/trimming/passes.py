"""A pass applies the crew's `retention` to all of its data, whenever and by whom that was stored.

One worker of the newest version makes it. Each step is safe to cut off and to repeat.
"""

from __future__ import annotations

import time
from datetime import datetime, timedelta
from functools import partial
from zoneinfo import ZoneInfo

from temporalio.client import Client

from steadycrew.activities.calls.renewal import renewing
from steadycrew.core.wire.plan import Plan
from steadycrew.crew.crew import Crew
from steadycrew.store import Store
from steadycrew.store.sealing.replies import passing_over_damage
from steadycrew.turns import features
from steadycrew.turns.histories import Histories
from steadycrew.worker.trimming.indexes import IndexTrimmer

_LEASE_SECONDS = 60.0
_LONGEST_PAUSE_SECONDS = 86400.0
# The pause is at least this many times as long as the pass took.
_PAUSE_PER_WORK = 5
# While a later version's workers restart, an earlier one is the newest. It must not trim what they keep.
_RESTART_SECONDS = 300


async def trim_if_due(store: Store, temporal: Client, crew: Crew) -> None:
    """Call this only for what is, as far as the worker knows, the newest version."""
    workers = store.workers(crew.name)
    if not await workers.claim_trimming(crew.version, _LEASE_SECONDS, _RESTART_SECONDS):
        return
    began, put_off = time.monotonic(), partial(workers.put_off_trimming, crew.version)
    async with renewing(partial(put_off, _LEASE_SECONDS), _LEASE_SECONDS):
        with passing_over_damage():
            await trim(store, temporal, crew)
    pause = max(_shortest_retention(crew.plan) / 10, _PAUSE_PER_WORK * (time.monotonic() - began))
    await put_off(min(pause, _LONGEST_PAUSE_SECONDS))


def _shortest_retention(plan: Plan) -> float:
    periods = [plan.limits.retention_seconds, plan.session.ttl_seconds, *dict(plan.retention).values()]
    return float(min(filter(None, periods)))


async def trim(store: Store, temporal: Client, crew: Crew) -> None:
    retention = crew.plan.retention
    if retention.audit_seconds:
        await store.audit(crew.name).trim(retention.audit_seconds)
    if retention.spend_seconds:
        cutoff = datetime.fromtimestamp(
            time.time() - retention.spend_seconds, ZoneInfo(crew.plan.policy.budget.timezone)
        )
        await store.reports(crew.name).trim(cutoff.date() - timedelta(days=1))
    if retention.version_seconds:
        await _trim_versions(store, crew.name, retention.version_seconds)
    histories = Histories(temporal, crew.name, retention.history_seconds)
    await IndexTrimmer(store, crew, histories).run()
    async for run in histories.overdue():
        if not await store.turn(run.id).find():  # A retry needs the history, for as long as the turn is kept.
            await histories.delete(run)


async def _trim_versions(store: Store, crew: str, seconds: float) -> None:
    workers = store.workers(crew)
    if await workers.lacking(features.LISTS):  # Such a worker may not say which version it serves.
        return
    unserved = await workers.unserved_for(seconds)
    # Clients read this one's plan. It isn't the newest if a worker of the first release announced it.
    if announced := await store.crews.find(crew):
        unserved.discard(announced.version)
    if unserved:
        for version in unserved - await store.leftovers(crew).versions_in_use():
            await workers.forget_version(version)
