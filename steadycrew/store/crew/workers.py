"""What each worker of a crew reports of itself, and which version of the crew is therefore the newest.

Versions are ordered by when each was first registered, or last reloaded. The *newest* is the latest that a
live worker serves, not counting trials such as `steadycrew run --scripted`. Its policy holds for the turns of
every version.
"""

from __future__ import annotations

from dataclasses import dataclass

from steadycrew.core.wire.plan import Plan
from steadycrew.core.wire.stored import Namespace, WorkerReport
from steadycrew.store import keys
from steadycrew.store.connection import NOW, Connection
from steadycrew.store.scanning import scan
from steadycrew.store.sealing.arguments import Clear, clear

# A worker counts as live for this long after each report.
PRESENT_SECONDS = 6.0
# How long the last report of a worker that fell silent is kept, for `doctor` to show.
_SILENT_SECONDS = 300
# The ends of the names of the crew's keys, in the order in which `_ELECT` takes them.
_KEY_PARTS = (
    "workers",  # sorted set: worker ids, scored by when they stop counting as live
    "workers:reports",  # hash: each worker's last report, as `time|version|JSON`, with no version for a trial
    "versions",  # sorted set: versions, scored by when each was first registered
    "versions:served",  # hash: when a worker last reported each version
    "newest",  # string: the newest version
    "namespace",  # string: the Temporal namespace of the worker that reported last
)

# Defines the Lua function `elect(may_go_back)`, which updates the newest version. The script's KEYS must
# start with _KEY_PARTS. Without `may_go_back`, only a later version can replace the current one. The
# current one wins a tie, and also stays if no worker is live.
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

# Stores a plan, and gives its version a place in the order unless it has one.
# KEYS: versions, the plan's key. ARGV: the version, the plan, the time of its first registration or ''.
# Returns the time of its first registration.
#
# A plan that is stored already but has no place was stored by an older release of steadycrew, which kept no
# order. It gets the time 0, so that it sorts before all others.
_REGISTER = (
    NOW
    + """
local place = ARGV[3] ~= '' and ARGV[3] or (redis.call('EXISTS', KEYS[2]) == 1 and 0 or now)
redis.call('ZADD', KEYS[1], 'NX', place, ARGV[1])
redis.call('SET', KEYS[2], ARGV[2])
return redis.call('ZSCORE', KEYS[1], ARGV[1])
"""
)

# Moves a registered version to the end of the order. KEYS: versions. ARGV: the version. Returns its new time.
_MAKE_LATEST = NOW + "redis.call('ZADD', KEYS[1], now, ARGV[1]); return tostring(now)"

# Stores a worker's report, clears out those of long-silent workers, and elects the newest version.
# KEYS: _KEY_PARTS, then the key of the worker's plan. ARGV: named in the script's first line.
# Returns the fields of `Acknowledged`. If Redis lacks the plan it writes nothing and returns nil, so the
# newest version is always one whose plan can be read.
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

# Removes a worker that is stopping, and elects the newest version without it.
# KEYS: _KEY_PARTS. ARGV: the worker's id. Returns nothing.
_LEAVE = NOW + _ELECT + "redis.call('ZREM', live, ARGV[1]); redis.call('HDEL', reports, ARGV[1]); elect(true)"

# KEYS: workers:reports. Returns Redis's time and all reports, so that their ages go by one clock.
_REPORTS = NOW + "return {tostring(now), redis.call('HVALS', KEYS[1])}"

# KEYS: workers, workers:reports. Returns each live worker's id, with its report or ''.
_LIVE = (
    NOW
    + """
local found = {}
for i, worker in ipairs(redis.call('ZRANGEBYSCORE', KEYS[1], now, '+inf')) do
  found[i] = {worker, redis.call('HGET', KEYS[2], worker) or ''}
end
return found
"""
)

# KEYS: versions, versions:served. ARGV: a version, another version, a number of seconds.
# Returns 1 if the first was registered after the second, and was served within those seconds.
_SERVED_LATER = (
    NOW
    + """
local places = redis.call('ZMSCORE', KEYS[1], ARGV[1], ARGV[2])
local later = (tonumber(places[1]) or 0) > (tonumber(places[2]) or 0)
return later and (redis.call('HGET', KEYS[2], ARGV[1]) or 0) + ARGV[3] > now
"""
)

# Notes that a sweep begins now, unless one has begun since the given time.
# KEYS: the time of the last sweep. ARGV: the given time. Returns OK if the caller is to sweep, or else nil.
_CLAIM_SWEEP = (
    NOW
    + """
if tonumber(redis.call('GET', KEYS[1]) or 0) > tonumber(ARGV[1]) then return false end
return redis.call('SET', KEYS[1], now, 'EX', 600)
"""
)

# Gives a worker the lease for a pass of trimming, if its version is the newest and no later one has been
# served lately. A version's pass is due when the lease, or the pause after its last pass, has run out.
# KEYS: the lease, versions, versions:served, newest. ARGV: named in the script's first line.
# Returns OK or nil. The DEL comes first, so that a full Redis doesn't refuse the script.
_CLAIM_TRIMMING = (
    NOW
    + """
local version, lease_ms, lately = unpack(ARGV)
if redis.call('GET', KEYS[1]) == version or redis.call('GET', KEYS[4]) ~= version then return false end
local rank = redis.call('ZRANK', KEYS[2], version) or -1
for _, later in ipairs(redis.call('ZRANGE', KEYS[2], rank + 1, -1)) do
  if (redis.call('HGET', KEYS[3], later) or 0) + lately > now then return false end
end
redis.call('DEL', KEYS[1])
return redis.call('SET', KEYS[1], version, 'PX', lease_ms)
"""
)

# KEYS: the lease. ARGV: the version that claimed it, milliseconds.
_PUT_OFF_TRIMMING = (
    "if redis.call('GET', KEYS[1]) == ARGV[1] then redis.call('PEXPIRE', KEYS[1], ARGV[2]) end"
)

# KEYS: versions, versions:served, newest. ARGV: a number of seconds, then versions.
# Returns those that aren't the newest, and have been neither registered nor served in that time.
_UNSERVED = (
    NOW
    + """
local found = {}
for i = 2, #ARGV do
  local registered, served = redis.call('ZSCORE', KEYS[1], ARGV[i]), redis.call('HGET', KEYS[2], ARGV[i])
  local last = math.max(registered or 0, served or 0)
  if last + ARGV[1] < now and ARGV[i] ~= redis.call('GET', KEYS[3]) then table.insert(found, ARGV[i]) end
end
return found
"""
)

# KEYS: versions, versions:served, newest, the version's plan. ARGV: the version.
_FORGET_VERSION = """
if redis.call('GET', KEYS[3]) == ARGV[1] then return end
redis.call('ZREM', KEYS[1], ARGV[1])
redis.call('HDEL', KEYS[2], ARGV[1])
redis.call('DEL', KEYS[4])
"""


@dataclass(frozen=True)
class Acknowledged:
    """Redis's answer to a worker's report. The times are by Redis's clock."""

    at: float
    # When this worker reported before, as far as Redis knows, or 0. If that is earlier than the `at` of the
    # last answer, Redis has lost writes.
    previous: float
    # The crew's newest version.
    newest: str | None


class Workers:
    def __init__(self, connection: Connection, crew: str) -> None:
        self._redis = connection
        self._prefix = keys.crew(crew)
        self._keys = [self._prefix + part for part in _KEY_PARTS]
        self._version_keys = [self._prefix + part for part in ("versions", "versions:served", "newest")]

    async def register(self, plan: Plan, first_at: float | None) -> float:
        """Store a version, and return the time when it was first registered.

        If Redis loses the version, pass that time back as `first_at`, so that it gets its old place again.
        """
        names = [self._prefix + "versions", f"{self._prefix}plan:{plan.version}"]
        # Defaults are stored too, so that a pinned plan doesn't change when a later release changes one.
        arguments = (Clear(plan.version), plan.model_dump_json(), "" if first_at is None else first_at)
        return float(await self._redis.lua(_REGISTER, names, *arguments))

    async def register_as_latest(self, plan: Plan) -> float:
        """Store a version as if it had never been registered before, and return the time."""
        await self.register(plan, None)
        return float(await self._redis.lua(_MAKE_LATEST, [self._prefix + "versions"], Clear(plan.version)))

    async def report(self, report: WorkerReport, *, may_go_back: bool) -> Acknowledged | None:
        """Store the report. Returns None, having stored nothing, if its version has to be registered first.

        With `may_go_back`, an earlier version becomes the newest if the later ones have no live worker.
        """
        answer = await self._redis.lua(
            _REPORT,
            [*self._keys, f"{self._prefix}plan:{report.version}"],
            *clear(
                report.id, "" if report.trial else report.version, report.dumps(), report.namespace.dumps()
            ),
            int(may_go_back),
            PRESENT_SECONDS,
            _SILENT_SECONDS,
        )
        if not answer:
            return None
        at, previous, newest = answer
        return Acknowledged(float(at), float(previous), newest)

    async def leave(self, worker: str) -> None:
        await self._redis.lua(_LEAVE, self._keys, Clear(worker))

    async def reports(self) -> list[tuple[WorkerReport, float]]:
        """Each worker's last report, with its age in seconds. One that stopped in good order has none."""
        now, stored = await self._redis.lua(_REPORTS, [self._prefix + "workers:reports"])
        found = []
        for value in stored:
            reported_at, _version, report = value.split("|", 2)
            age = float(now) - float(reported_at)
            if age < _SILENT_SECONDS:
                found.append((WorkerReport.model_validate_json(report), age))
        return found

    async def live(self) -> list[WorkerReport]:
        return [report for report, age in await self.reports() if age < PRESENT_SECONDS]

    async def lacking(self, feature: str) -> list[str]:
        """The live workers whose steadycrew predates `feature`. The first release's make no report."""
        found = []
        for worker, stored in await self._redis.lua(_LIVE, self._keys[:2]):
            report = WorkerReport.model_validate_json(stored.split("|", 2)[2]) if stored else None
            if report is None or feature not in report.features:
                found.append(report.process if report else worker)
        return found

    async def versions(self) -> list[tuple[str, float]]:
        """Each version, latest first, with when it was first registered. That is 0 if it isn't known."""
        found = await self._redis.do("ZREVRANGE", self._prefix + "versions", 0, -1, "WITHSCORES")
        return list(zip(found[::2], map(float, found[1::2]), strict=True))

    async def newest(self) -> str | None:
        """The crew's newest version. While no worker is live, it stays as it was."""
        version: str | None = await self._redis.do("GET", self._prefix + "newest")
        return version

    async def namespace(self) -> Namespace | None:
        """The Temporal namespace in which the crew's workers run its turns.

        It is None if only steadycrew's first release, which didn't report it, has served the crew.
        """
        stored = await self._redis.do("GET", self._prefix + "namespace")
        return Namespace.model_validate_json(stored) if stored else None

    async def served_lately(self, version: str, *, later_than: str, seconds: float) -> bool:
        """Whether `version` was registered after `later_than`, and had a worker in the last `seconds`."""
        names = [self._prefix + "versions", self._prefix + "versions:served"]
        return bool(await self._redis.lua(_SERVED_LATER, names, *clear(version, later_than), seconds))

    async def claim_sweep(self, needed_since: float) -> bool:
        """Whether this worker is to sweep the crew's turns. It isn't if another has begun since then."""
        return bool(await self._redis.lua(_CLAIM_SWEEP, [self._prefix + "swept"], needed_since))

    async def claim_trimming(self, version: str, lease: float, lately: float) -> bool:
        """Whether this worker is to trim the crew's data now. Both times are in seconds."""
        names = [self._prefix + "trimmed", *self._version_keys]
        return bool(await self._redis.lua(_CLAIM_TRIMMING, names, Clear(version), int(lease * 1000), lately))

    async def put_off_trimming(self, version: str, seconds: float) -> None:
        await self._redis.lua(
            _PUT_OFF_TRIMMING, [self._prefix + "trimmed"], Clear(version), int(seconds * 1000)
        )

    async def unserved_for(self, seconds: float) -> set[str]:
        """The stored versions that no worker has served for this long. The newest is never one."""
        found: set[str] = set()
        async for versions in scan(self._redis, self._prefix + "plan:"):
            found.update(await self._redis.lua(_UNSERVED, self._version_keys, seconds, *clear(*versions)))
        return found - {report.version for report in await self.live()}

    async def forget_version(self, version: str) -> None:
        """A worker that comes to serve it stores it again."""
        await self._redis.lua(
            _FORGET_VERSION, [*self._version_keys, f"{self._prefix}plan:{version}"], Clear(version)
        )
