"""What a crew has spent in each *period*: a day, as 2030-01-31, or a month, as 2030-01.

The ledger adds each payment to four hashes for each of its two periods:

    report:PERIOD                       `total`, `agent:NAME`, `model:NAME` and `tool:NAME`
    report:PERIOD:tenants               the total of each tenant, by its id, or by '' for turns that have none
    report:PERIOD:tenant:DIGEST         like the first, for one tenant
    report:PERIOD:tenant:DIGEST:users   `user:ID`, `user:` for turns with no user, and `deleted`

Earlier releases write only the first. What that has beyond the tenants' totals is *not attributed*.
"""

from __future__ import annotations

import calendar
from collections.abc import Mapping
from datetime import date

from steadycrew.core.base import digest
from steadycrew.core.costs import CostRow, Grouping
from steadycrew.core.wire.money import dollars
from steadycrew.core.wire.stored import Owner
from steadycrew.store import keys
from steadycrew.store.connection import Connection
from steadycrew.store.parsing import hash_fields
from steadycrew.store.scanning import scan
from steadycrew.store.sealing.arguments import Clear

# Reads both at one moment, so that a payment in between can't pass for spend that isn't attributed.
# KEYS: a period's report, its tenants. Returns the total, and the fields of the second.
_TENANTS = "return {redis.call('HGET', KEYS[1], 'total') or '0', redis.call('HGETALL', KEYS[2])}"

# Moves a user's spend to that of deleted users. KEYS: reports of users. ARGV: the user's field.
_FORGET_USER = """
for _, users in ipairs(KEYS) do
  local amount = redis.call('HGET', users, ARGV[1])
  if amount then
    redis.call('HDEL', users, ARGV[1])
    redis.call('HINCRBY', users, 'deleted', amount)
  end
end
"""


def is_day(period: str) -> bool:
    return period.count("-") == 2


def _last_day(period: str) -> str:
    return period if is_day(period) else f"{period}-{calendar.monthrange(*map(int, period.split('-')))[1]}"


def amounts_by(kind: str, sums: Mapping[str, str]) -> dict[str, float]:
    return {
        label.removeprefix(f"{kind}:"): dollars(int(amount))
        for label, amount in sorted(sums.items())
        if label.startswith(f"{kind}:")
    }


class Reports:
    """Here a tenant is its id, or '' for the turns that have none. None stands for the whole crew."""

    def __init__(self, connection: Connection, crew: str) -> None:
        self._redis = connection
        self._prefix = keys.crew(crew) + "report:"
        # A set: the periods that have reports of tenants.
        self.periods_key = keys.crew(crew) + "reports"
        # The last day whose report is no longer kept.
        self._trimmed_through = keys.crew(crew) + "reports:trimmed"

    def key(self, period: str, tenant: str | None = None) -> str:
        return self._prefix + period + ("" if tenant is None else f":tenant:{digest(tenant)}")

    def _tenants_key(self, period: str) -> str:
        return f"{self.key(period)}:tenants"

    def _users_key(self, period: str, tenant: str) -> str:
        return f"{self.key(period, tenant)}:users"

    def fields_for(self, period: str, owner: Owner, agent: str, what: str) -> dict[str, list[str]]:
        """The fields that a payment is added to, by key."""
        tenant, labels = owner.tenant_id or "", ["total", f"agent:{agent}", what]
        return {
            self.key(period): labels,
            self._tenants_key(period): [tenant],
            self.key(period, tenant): labels,
            self._users_key(period, tenant): [f"user:{owner.user_id or ''}"],
        }

    async def sums(self, period: str, tenant: str | None) -> dict[str, str]:
        return dict(await self._redis.do("HGETALL", self.key(period, tenant)))

    async def rows(self, period: str, by: Grouping, tenant: str | None) -> list[CostRow]:
        """They add up to all that was spent."""
        if by not in ("tenant", "user"):
            sums = await self.sums(period, tenant)
            rows = [CostRow(name=name, spent_usd=usd) for name, usd in amounts_by(by, sums).items()]
            others = {"model": "tool", "tool": "model"}.get(by)
            if rest := sum(int(amount) for label, amount in sums.items() if label.startswith(f"{others}:")):
                rows.append(CostRow(note=f"{others}s", spent_usd=dollars(rest)))
            return rows
        totals, unattributed = await self._totals(period, tenant)
        if by == "user":
            users = await self._redis.many([("HGETALL", self._users_key(period, one)) for one in totals])
            by_tenant = zip(totals, users, strict=True)
            rows = [_user_row(one, *pair) for one, sums in by_tenant for pair in sums.items()]
        else:
            rows = [
                CostRow(tenant_id=one or None, note=None if one else "no tenant", spent_usd=dollars(amount))
                for one, amount in totals.items()
            ]
        if unattributed:
            rows.append(CostRow(note="not attributed", spent_usd=dollars(unattributed)))
        return rows

    async def _totals(self, period: str, tenant: str | None) -> tuple[dict[str, int], int]:
        """The spend of each tenant, or of the one, and how much isn't attributed."""
        if tenant is not None:
            own = await self._redis.do("HGET", self._tenants_key(period), tenant)
            return {tenant: int(own)} if own else {}, 0
        total, fields = await self._redis.lua(_TENANTS, [self.key(period), self._tenants_key(period)])
        totals = {one: int(amount) for one, amount in hash_fields(fields).items()}
        return totals, int(total) - sum(totals.values())

    async def _periods(self) -> list[str]:
        return list(await self._redis.do("SMEMBERS", self.periods_key))

    async def months(self) -> list[str]:
        """Those that have reports of tenants. A month's is kept for as long as that of any of its days."""
        return [period for period in await self._periods() if not is_day(period)]

    async def tenants_of(self, user_id: str) -> set[str]:
        """The tenants in whose reports the user is named."""
        found: set[str] = set()
        for month in await self.months():
            tenants = await self._redis.do("HKEYS", self._tenants_key(month))
            lookups = [("HEXISTS", self._users_key(month, one), f"user:{user_id}") for one in tenants]
            found.update(
                one for one, has in zip(tenants, await self._redis.many(lookups), strict=True) if has
            )
        return found

    async def forget_user(self, tenant: str, user_id: str) -> None:
        """Take the user's id out of every report. What they spent stays in their tenant's total."""
        if names := [self._users_key(period, tenant) for period in await self._periods()]:
            await self._redis.lua(_FORGET_USER, names, Clear(f"user:{user_id}"))

    async def was_trimmed(self, period: str) -> bool:
        return _last_day(period) <= (await self._redis.do("GET", self._trimmed_through) or "")

    async def trim(self, through: date) -> None:
        """Delete the reports of the periods that ended with that day, or before."""
        last = max(through.isoformat(), await self._redis.do("GET", self._trimmed_through) or "")
        # First, so that nobody is shown a report of which a part is gone.
        await self._redis.do("SET", self._trimmed_through, Clear(last))
        async for names in scan(self._redis, self._prefix):
            if old := [self._prefix + name for name in names if _last_day(name.partition(":")[0]) <= last]:
                await self._redis.do("UNLINK", *old)
        if periods := [period for period in await self._periods() if _last_day(period) <= last]:
            await self._redis.do("SREM", self.periods_key, *periods)


def _user_row(tenant: str, field: str, amount: str) -> CostRow:
    user_id = field.partition(":")[2] or None
    note = None if user_id else "deleted users" if field == "deleted" else "no user"
    return CostRow(tenant_id=tenant or None, user_id=user_id, note=note, spent_usd=dollars(int(amount)))
