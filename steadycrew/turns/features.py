"""Refusing what a worker of an earlier steadycrew would get wrong, for as long as one is live.

Such a worker would take one vote for a whole approval, or run a tool again that has returned a `Wait`.
"""

from __future__ import annotations

from steadycrew.core.errors import OldWorkerError
from steadycrew.store import Store
from steadycrew.store.encryption import key_use

RULES, WAITS, LISTS, FORKS = "approval rules", "waits", "indexed lists", "forks"
ATTACHMENTS, TENANT_LIMITS = "stored attachments", "tenants' own limits"
QUICK_STARTS = "quick starts"
ENCRYPTION = key_use.FEATURE
# Workers report these names, so they are stored data.
KNOWN = [WAITS, RULES, LISTS, FORKS, ATTACHMENTS, TENANT_LIMITS, ENCRYPTION, QUICK_STARTS]
# A worker that lacks `LISTS` only makes some lists slower to read.
REFUSED_WITHOUT = [WAITS, RULES]


async def check_workers_know(store: Store, crew: str, feature: str, then: str) -> None:
    """`then` says what to do once the old workers are gone."""
    if old := await store.workers(crew).lacking(feature):
        raise OldWorkerError(
            f'Crew "{crew}" uses {feature}, and has live workers of a steadycrew that predates them:'
            f" {', '.join(old[:10])}. Upgrade or stop those, then {then}."
        )
