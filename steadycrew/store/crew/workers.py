"""What each worker of a crew reports of itself, and which version of the crew is therefore the newest."""

from __future__ import annotations

from dataclasses import dataclass

from steadycrew.core.wire.plan import Plan
from steadycrew.core.wire.records import Namespace, WorkerReport
from steadycrew.store import keys
from steadycrew.store.connection import NOW, Connection

PRESENT_SECONDS = 6.0
# How long the last report of a worker that fell silent is kept, for `doctor` to show.
_SILENT_SECONDS = 300
_PARTS = ("workers", "workers:reports", "versions", "versions:served", "newest", "namespace")

# A report is stored as `time|version|JSON`. A trial's version is left empty.
_ELECT = """
local live, reports, versions, served, newest, namespace = unpack(KEYS)
local function elect(may_go_back)
  local function place(version) return tonumber(redis.call('ZSCORE', versions, version)) or -1 end
  local current = redis.call('GET', newest)
  local best = not may_go_back and current
  for _, worker in ipairs(redis.call('ZRANGEBYSCORE', live, now, '+inf')) do
    local version = string.match(redis.call('HGET', reports, worker) or '', '|(.-)|') or ''
    local lead = best and place(version) - place(best) or 1
    if version ~= '' and (lead > 0 or (lead == 0 and version == current)) then best = version end
  end
  if best and best ~= current then redis.call('SET', newest, best) end
end
"""

# A plan that is stored already and has no place was registered by a release that kept no order.
_REGISTER = (
    NOW
    + """
local place = ARGV[3] ~= '' and ARGV[3] or (redis.call('EXISTS', KEYS[2]) == 1 and 0 or now)
redis.call('ZADD', KEYS[1], 'NX', place, ARGV[1])
redis.call('SET', KEYS[2], ARGV[2])
return redis.call('ZSCORE', KEYS[1], ARGV[1])
"""
)

_REPORT = (
    NOW
    + _ELECT
    + """
local worker, version, report, own_namespace, may_go_back, present_for, kept_for = unpack(ARGV)
local before = string.match(redis.call('HGET', reports, worker) or '', '(.-)|')
if redis.call('EXISTS', KEYS[7]) == 0 then return false end
redis.call('ZREMRANGEBYSCORE', live, '-inf', now)
redis.call('ZADD', live, now + present_for, worker)
redis.call('HSET', reports, worker, now .. '|' .. version .. '|' .. report)
local all = redis.call('HGETALL', reports)
for i = 1, #all, 2 do
  if string.match(all[i + 1], '(.-)|') + kept_for < now then redis.call('HDEL', reports, all[i]) end
end
if version ~= '' then redis.call('HSET', served, version, now) end
redis.call('SET', namespace, own_namespace)
elect(may_go_back == '1')
return {tostring(now), before or '0', redis.call('GET', newest)}
"""
)

_LEAVE = NOW + _ELECT + "redis.call('ZREM', live, ARGV[1]); redis.call('HDEL', reports, ARGV[1]); elect(true)"
_REPORTS = NOW + "return {tostring(now), redis.call('HVALS', KEYS[1])}"

_SERVED_LATER = (
    NOW
    + """
local places = redis.call('ZMSCORE', KEYS[1], ARGV[1], ARGV[2])
local later = (tonumber(places[1]) or 0) > (tonumber(places[2]) or 0)
return later and (redis.call('HGET', KEYS[2], ARGV[1]) or 0) + ARGV[3] > now
"""
)

_CLAIM_SWEEP = (
    NOW
    + """
if tonumber(redis.call('GET', KEYS[1]) or 0) > tonumber(ARGV[1]) then return false end
return redis.call('SET', KEYS[1], now, 'EX', 600)
"""
)


@dataclass(frozen=True)
class Acknowledged:
    """Times are by Redis's clock. `previous` is that of the last report which Redis has from this worker."""

    at: float
    previous: float
    newest: str | None


class Workers:
    def __init__(self, connection: Connection, crew: str) -> None:
        self._redis = connection
        self._prefix = keys.crew(crew)
        self._keys = [self._prefix + part for part in _PARTS]

    async def register(self, plan: Plan, first_at: float | None) -> float:
        """Store a version, and return when it was first registered. Pass that back if Redis loses it."""
        names = [self._keys[2], f"{self._prefix}plan:{plan.version}"]
        # In full, defaults too: a pinned plan must not change when a later release changes a default.
        arguments = (plan.version, plan.model_dump_json(), "" if first_at is None else first_at)
        return float(await self._redis.lua(_REGISTER, names, *arguments))

    async def report(self, report: WorkerReport, *, may_go_back: bool) -> Acknowledged | None:
        """None if the worker's version has to be registered first.

        Only with `may_go_back` can an earlier version become the newest, as a later one's workers are gone.
        """
        answer = await self._redis.lua(
            _REPORT,
            [*self._keys, f"{self._prefix}plan:{report.version}"],
            *(report.id, "" if report.trial else report.version, report.dumps(), report.namespace.dumps()),
            *(int(may_go_back), PRESENT_SECONDS, _SILENT_SECONDS),
        )
        return answer and Acknowledged(float(answer[0]), float(answer[1]), answer[2])

    async def leave(self, worker: str) -> None:
        await self._redis.lua(_LEAVE, self._keys, worker)

    async def reports(self) -> list[tuple[WorkerReport, float]]:
        """Each worker's last report, with its age in seconds. One that stopped in good order has none."""
        now, stored = await self._redis.lua(_REPORTS, self._keys[1:2])
        parts = (value.split("|", 2) for value in stored)
        found = [(WorkerReport.model_validate_json(text), float(now) - float(at)) for at, _, text in parts]
        return [(report, age) for report, age in found if age < _SILENT_SECONDS]

    async def live(self) -> list[WorkerReport]:
        return [report for report, age in await self.reports() if age < PRESENT_SECONDS]

    async def newest(self) -> str | None:
        """Of the versions that live workers serve, the last to be registered. With none live, it stays."""
        version: str | None = await self._redis.do("GET", self._keys[4])
        return version

    async def namespace(self) -> Namespace | None:
        """Where the crew's workers run its turns. None if only the first release has served it."""
        stored = await self._redis.do("GET", self._keys[5])
        return Namespace.model_validate_json(stored) if stored else None

    async def served_lately(self, version: str, *, later_than: str, seconds: float) -> bool:
        """Whether `version` came after the other, and has had a worker within that many seconds."""
        return bool(await self._redis.lua(_SERVED_LATER, self._keys[2:4], version, later_than, seconds))

    async def claim_sweep(self, needed_since: float) -> bool:
        """False if another worker has begun a sweep of the crew's turns since then."""
        return bool(await self._redis.lua(_CLAIM_SWEEP, [self._prefix + "swept"], needed_since))
