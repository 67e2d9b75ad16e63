"""A crew's spend. Money is reserved before a call and settled after it, each in one atomic step."""

from __future__ import annotations

import json
import time
from dataclasses import dataclass
from datetime import datetime
from zoneinfo import ZoneInfo

from steadycrew.core.base import digest
from steadycrew.core.settings.policy import BudgetSettings
from steadycrew.core.wire.data import AuditEvent, BudgetReport
from steadycrew.core.wire.money import dollars, nanos
from steadycrew.core.wire.records import Owner, Ticket
from steadycrew.store import keys
from steadycrew.store.connection import NOW, Connection
from steadycrew.store.crew.audit import AUDIT, audit_arguments, audit_keys

_WINDOWS = {"total": "limit_usd", "daily": "daily_limit_usd", "monthly": "monthly_limit_usd"}
_IDLE_ACCOUNT_SECONDS = 60 * 86400

# Keys: the audit's four, the day's and the month's report, then the accounts.
# An account holds, for each window, the period that it is counting and the sum so far; and the holds.
_MOVE = (
    NOW
    + AUDIT
    + """
local move = cjson.decode(ARGV[4])
local amount, hold = tonumber(move.amount), 'hold:' .. move.turn .. ':' .. move.call
if redis.call('HEXISTS', KEYS[1], 'paid:' .. move.call) == 1 then return end

local function spent(account, window)
  local period, sum = unpack(redis.call('HMGET', account, window .. ':period', window))
  if period and tonumber(period) >= move.periods[window] then return tonumber(sum) end
  return nil
end

local function held(account)
  local sum, fields = 0, redis.call('HGETALL', account)
  for i = 1, #fields, 2 do
    if string.sub(fields[i], 1, 5) == 'hold:' and fields[i] ~= hold then
      local size, expiry = string.match(fields[i + 1], '(.*) (.*)')
      if tonumber(expiry) > now then sum = sum + size else redis.call('HDEL', account, fields[i]) end
    end
  end
  return sum
end

if move.check and amount > 0 then
  local crowded = nil
  for i, account in ipairs(move.accounts) do
    local key = KEYS[6 + i]
    for window, limit in pairs(account.limits) do
      local sum = spent(key, window) or 0
      local refusal = {account.scope, window, limit, string.format('%.0f', sum)}
      if sum + amount > tonumber(limit) then return refusal end
      if sum + held(key) + amount > tonumber(limit) then crowded = refusal end
    end
  end
  if crowded then table.insert(crowded, 'held'); return crowded end
end

for i, account in ipairs(move.accounts) do
  local key = KEYS[6 + i]
  if move.kind == 'reserve' then
    redis.call('HSET', key, hold, move.amount .. ' ' .. (now + move.seconds))
  else
    redis.call('HDEL', key, hold)
  end
  if move.kind == 'pay' and amount > 0 then
    for window, period in pairs(move.periods) do
      if not spent(key, window) then redis.call('HSET', key, window .. ':period', period, window, 0) end
      redis.call('HINCRBY', key, window, move.amount)
    end
  end
  if account.ttl then redis.call('EXPIRE', key, account.ttl) else redis.call('PERSIST', key) end
end
if move.kind == 'pay' then
  if amount > 0 then
    redis.call('HSET', KEYS[1], 'paid:' .. move.call, 1)
    for _, field in ipairs(move.labels) do
      redis.call('HINCRBY', KEYS[5], field, move.amount)
      redis.call('HINCRBY', KEYS[6], field, move.amount)
    end
  end
  audit()
end
"""
)


@dataclass(frozen=True)
class Charge:
    """`what` is `tool:<name>` or `model:<name>`."""

    ticket: Ticket
    budget: BudgetSettings
    call: str
    agent: str
    what: str
    amount: int


@dataclass(frozen=True)
class Refusal:
    """`for_now` means that only reservations are in the way, and they may yet come back."""

    scope: str
    window: str
    limit: int
    spent: int
    for_now: bool


class Ledger:
    def __init__(self, connection: Connection, crew: str) -> None:
        self._redis = connection
        self._crew = crew
        self._prefix = keys.crew(crew)

    async def reserve(self, charge: Charge, seconds: float, *, force: bool = False) -> Refusal | None:
        """Hold the amount until it is settled or released, or `seconds` pass. Repeating it renews it."""
        return await self._move("reserve", charge, check=not force, seconds=seconds)

    async def release(self, charge: Charge) -> None:
        await self._move("release", charge, check=False)

    async def settle(self, charge: Charge) -> None:
        """Replace the call's hold with its true cost. A call is only ever paid for once."""
        await self._move("pay", charge, check=False)

    async def pay(self, charge: Charge, event: AuditEvent) -> Refusal | None:
        """Charge a price that is known beforehand, and audit it, or do neither."""
        return await self._move("pay", charge, check=True, event=event)

    async def _move(
        self, kind: str, charge: Charge, *, check: bool, seconds: float = 0, event: AuditEvent | None = None
    ) -> Refusal | None:
        today = datetime.now(ZoneInfo(charge.budget.timezone))
        accounts, names = [], []
        for scope, settings in charge.budget.scopes().items():
            amounts = {window: getattr(settings, field) for window, field in _WINDOWS.items()}
            limits = {window: str(nanos(usd)) for window, usd in amounts.items() if usd is not None}
            if limits or scope == "crew":
                names.append(self._account(scope, charge.ticket, charge.ticket.turn_id))
                lasting = scope == "crew" or (scope != "turn" and "total" in limits)
                ttl = not lasting and _IDLE_ACCOUNT_SECONDS
                accounts.append({"scope": scope, "limits": limits, "ttl": ttl})
        move = {
            "kind": kind,
            "check": check,
            "turn": charge.ticket.turn_id,
            "call": charge.call,
            "amount": str(charge.amount),
            "seconds": seconds,
            "periods": {"total": 0, "daily": int(f"{today:%Y%m%d}"), "monthly": int(f"{today:%Y%m}")},
            "labels": ["total", f"agent:{charge.agent}", charge.what],
            "accounts": accounts,
        }
        reports = [f"{self._prefix}report:{today:%Y-%m-%d}", f"{self._prefix}report:{today:%Y-%m}"]
        all_keys = [*audit_keys(charge.ticket), *reports, *names]
        answer = await self._redis.lua(
            _MOVE, all_keys, *audit_arguments(f"allow:{charge.call}", event), json.dumps(move)
        )
        return answer and Refusal(
            answer[0], answer[1], int(answer[2]), int(answer[3]), for_now=len(answer) > 4
        )

    def _account(self, scope: str, owner: Owner, turn_id: str = "") -> str:
        """Turns with no user share one user's account, so that leaving the id out gets round no limit."""
        holders = {
            "crew": (),
            "tenant": (owner.tenant_id,),
            "user": (owner.tenant_id, owner.user_id),
            "session": (owner.tenant_id, owner.session_id),
            "turn": (turn_id,),
        }
        return f"{self._prefix}account:{scope}:{digest(*holders[scope])}"

    async def forget(self, scope: str, owner: Owner, turn_id: str = "") -> None:
        await self._redis.do("DEL", self._account(scope, owner, turn_id))

    async def report(self, budget: BudgetSettings, period: str) -> BudgetReport:
        """`period` is a day, as 2030-01-31, or a month, as 2030-01."""
        account = self._account("crew", Owner(crew=self._crew, session_id=""))
        sums, fields = await self._redis.many(
            [("HGETALL", f"{self._prefix}report:{period}"), ("HGETALL", account)]
        )
        holds = [value.split() for name, value in fields.items() if name.startswith("hold:")]
        limit = budget.daily_limit_usd if period.count("-") == 2 else budget.monthly_limit_usd

        def by(kind: str) -> dict[str, float]:
            labelled = (label.partition(":") + (amount,) for label, amount in sorted(sums.items()))
            return {name: dollars(int(amount)) for label, _, name, amount in labelled if label == kind}

        return BudgetReport(
            crew=self._crew,
            period=period,
            timezone=budget.timezone,
            limit_usd=None if limit is None else float(limit),
            spent_usd=dollars(int(sums.get("total", 0))),
            reserved_usd=dollars(sum(int(size) for size, expiry in holds if float(expiry) > time.time())),
            by_agent=by("agent"),
            by_model=by("model"),
            by_tool=by("tool"),
        )
