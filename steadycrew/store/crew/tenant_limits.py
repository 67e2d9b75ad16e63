"""The limits that single tenants have in place of the crew file's.

The ledger reads them in the script that moves money. A model call in a crew with no budget reserves nothing,
though, and would find its limit only when it pays. So workers keep a list of the tenants that have one.
"""

from __future__ import annotations

import json
import math
import secrets
import time
from decimal import Decimal

from steadycrew.core.settings.policy import SpendLimits
from steadycrew.core.wire.stored import Owner
from steadycrew.store import keys
from steadycrew.store.connection import NOW, Connection
from steadycrew.store.crew.accounts import IDLE_SECONDS, WINDOWS, account_key, by_window
from steadycrew.store.crew.reports import Reports
from steadycrew.store.sealing.arguments import Clear, clear

# A worker goes by its list for this long after it asked for it.
TRUSTED_SECONDS = 3.0

# Sets or clears a tenant's limits. A total starts from what the kept reports show, if that is more than the
# account has counted.
# KEYS: the limits, their revision, the tenant's account, then the tenant's report for each month.
# ARGV: the tenant, its limits by window as JSON or '' to clear them, a new revision, the account's time to
# live or '' for none. Returns for how many seconds the tenant has had limits of its own.
_SET = (
    NOW
    + """
local limits, revision, account = unpack(KEYS, 1, 3)
local tenant, windows, new_revision, ttl = unpack(ARGV)
local before = redis.call('HGET', limits, tenant)
local since = before and cjson.decode(before).since or now
if windows == '' then
  redis.call('HDEL', limits, tenant)
else
  windows = cjson.decode(windows)
  redis.call('HSET', limits, tenant, cjson.encode({windows = windows, since = since}))
  local reported = 0
  for i = 4, #KEYS do reported = reported + (redis.call('HGET', KEYS[i], 'total') or 0) end
  if windows.total and reported > tonumber(redis.call('HGET', account, 'total') or 0) then
    redis.call('HSET', account, 'total:period', 0, 'total', string.format('%.0f', reported))
  end
end
redis.call('SET', revision, new_revision)
if ttl == '' then redis.call('PERSIST', account) else redis.call('EXPIRE', account, ttl) end
return tostring(now - since)
"""
)

# KEYS: the limits, their revision. ARGV: the revision that the caller has.
# Returns nil if that is current, and otherwise the revision and the tenants.
_CHANGED = """
local revision = redis.call('GET', KEYS[2]) or ''
return revision ~= ARGV[1] and {revision, redis.call('HKEYS', KEYS[1])}
"""


def limits_key(crew: str) -> str:
    """A hash with, for each tenant, JSON of its limits in `windows`, and `since` when it has had any."""
    return keys.crew(crew) + "tenant-limits"


def _parsed(stored: str) -> SpendLimits:
    windows = json.loads(stored)["windows"]
    return SpendLimits(**{WINDOWS[window]: Decimal(amount).scaleb(-9) for window, amount in windows.items()})


class TenantLimits:
    def __init__(self, connection: Connection, crew: str) -> None:
        self._redis = connection
        self._crew = crew
        self._keys = [limits_key(crew), f"{limits_key(crew)}:revision"]
        # The tenants that have limits of their own, as of the last `refresh`.
        self.known: frozenset[str] = frozenset()
        self._revision = ""
        self._asked_at = -math.inf

    async def find(self, tenant_id: str) -> SpendLimits | None:
        stored = await self._redis.do("HGET", self._keys[0], tenant_id)
        return _parsed(stored) if stored else None

    async def all(self) -> dict[str, SpendLimits]:
        stored = await self._redis.do("HGETALL", self._keys[0])
        return {tenant_id: _parsed(stored[tenant_id]) for tenant_id in sorted(stored)}

    async def put(self, tenant_id: str, own: SpendLimits, shared: SpendLimits) -> float:
        """With no limit in `own`, this clears them. `shared` are the crew file's, for every tenant.

        Returns the seconds until every worker is sure to know that the tenant has limits of its own.
        """
        reports, windows = Reports(self._redis, self._crew), by_window(own)
        account = account_key("tenant", Owner(crew=self._crew, session_id="", tenant_id=tenant_id))
        months = [reports.key(month, tenant_id) for month in await reports.months()]
        ttl = "" if "total" in by_window(shared) | windows else IDLE_SECONDS
        arguments = clear(tenant_id, json.dumps(windows) if windows else "", secrets.token_hex(8), ttl)
        age = await self._redis.lua(_SET, [*self._keys, account, *months], *arguments)
        return max(0.0, TRUSTED_SECONDS - float(age)) if windows else 0.0

    async def refresh(self) -> None:
        asked_at, had = time.monotonic(), (self._revision, self.known)
        revision, tenants = await self._redis.lua(_CHANGED, self._keys, Clear(self._revision)) or had
        if asked_at > self._asked_at:  # Answers may overtake each other.
            self._asked_at, self._revision, self.known = asked_at, revision, frozenset(tenants)

    async def has(self, tenant_id: str) -> bool:
        """A worker's upkeep refreshes the list in time, so this seldom has to ask Redis."""
        if time.monotonic() - self._asked_at >= TRUSTED_SECONDS:
            await self.refresh()
        return tenant_id in self.known
