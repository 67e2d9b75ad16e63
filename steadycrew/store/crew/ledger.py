"""A crew's spend. Money is reserved before a call and settled after it, each in one atomic write."""

from __future__ import annotations

import json
from dataclasses import dataclass
from datetime import datetime
from typing import Literal, TypedDict
from zoneinfo import ZoneInfo

from steadycrew.core.settings.policy import BudgetSettings
from steadycrew.core.wire.data import AuditEvent, BudgetReport
from steadycrew.core.wire.money import dollars
from steadycrew.core.wire.stored import Owner, Ticket
from steadycrew.store.connection import NOW, Connection
from steadycrew.store.crew.accounts import IDLE_SECONDS, account_key, by_window, reserved_in
from steadycrew.store.crew.audit import AUDIT, audit_arguments, audit_keys
from steadycrew.store.crew.reports import Reports, amounts_by, is_day
from steadycrew.store.crew.tenant_limits import TenantLimits, limits_key
from steadycrew.store.sealing.arguments import Clear

# Reserves, releases or pays an amount in all of a call's accounts, or in none of them.
# KEYS: the four of `audit_keys`, the tenants' own limits, the periods that have reports, the tenant's
# reports for the day and for the month, then each account, then each report that a payment is added to.
# ARGV: the three of `audit_arguments`, then a `_Move` as JSON.
# Returns nothing on success. If a limit is in the way it returns the scope, the window, the limit and the
# sum spent, followed by 'held' if the amount would fit were it not for other calls' holds.
#
# A call is paid for only once: after its payment, every move for that call does nothing.
# `spent` is nil once an account's sum is for a past period. `held` adds up the holds of other calls, and
# deletes those that have expired. An account counts only while it has a limit, so a tenant's reports stand
# in for what it spent before.
_MOVE = (
    NOW
    + AUDIT
    + """
local move = cjson.decode(ARGV[4])
local amount, hold = tonumber(move.amount), 'hold:' .. move.turn .. ':' .. move.call
local own_limits, periods, tenant_reports = KEYS[5], KEYS[6], {daily = KEYS[7], monthly = KEYS[8]}
if redis.call('HEXISTS', KEYS[1], 'paid:' .. move.call) == 1 then return end

for i, account in ipairs(move.accounts) do
  account.key = KEYS[8 + i]
  local own = account.scope == 'tenant' and redis.call('HGET', own_limits, move.tenant)
  for window, limit in pairs(own and cjson.decode(own).windows or {}) do
    account.limits[window] = limit
    if window == 'total' then account.ttl = false end
  end
end

local function spent(account, window)
  local period, sum = unpack(redis.call('HMGET', account, window .. ':period', window))
  if period and tonumber(period) >= move.periods[window] then return tonumber(sum) end
  return nil
end

local function reported(account, window)
  local report = account.scope == 'tenant' and tenant_reports[window]
  return tonumber(report and redis.call('HGET', report, 'total') or 0)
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
  local blocked_by_holds = nil
  for _, account in ipairs(move.accounts) do
    for window, limit in pairs(account.limits) do
      local sum = math.max(spent(account.key, window) or 0, reported(account, window))
      local refusal = {account.scope, window, limit, string.format('%.0f', sum)}
      if sum + amount > tonumber(limit) then return refusal end
      if sum + held(account.key) + amount > tonumber(limit) then blocked_by_holds = refusal end
    end
  end
  if blocked_by_holds then table.insert(blocked_by_holds, 'held'); return blocked_by_holds end
end

for _, account in ipairs(move.accounts) do
  local key, counts = account.key, account.scope == 'crew' or next(account.limits)
  if move.kind == 'reserve' and counts then
    redis.call('HSET', key, hold, move.amount .. ' ' .. (now + move.seconds))
  else
    redis.call('HDEL', key, hold)
  end
  if counts then
    if move.kind == 'pay' and amount > 0 then
      for window, period in pairs(move.periods) do
        if not spent(key, window) then redis.call('HSET', key, window .. ':period', period, window, 0) end
        redis.call('HINCRBY', key, window, move.amount)
      end
    end
    if account.ttl then redis.call('EXPIRE', key, account.ttl) else redis.call('PERSIST', key) end
  end
end
if move.kind == 'pay' then
  if amount > 0 then
    redis.call('HSET', KEYS[1], 'paid:' .. move.call, 1)
    redis.call('SADD', periods, unpack(move.report_periods))
    for i, fields in ipairs(move.reports) do
      local report = KEYS[8 + #move.accounts + i]
      for _, field in ipairs(fields) do redis.call('HINCRBY', report, field, move.amount) end
    end
  end
  audit()
end
"""
)


_MoveKind = Literal["reserve", "release", "pay"]


class _Account(TypedDict):
    scope: str
    limits: dict[str, str]
    # In seconds, or False for an account that never expires. JSON's null would count as true in Lua.
    ttl: int | Literal[False]


class _Move(TypedDict):
    kind: _MoveKind
    # Whether to refuse an amount that would exceed a limit.
    check: bool
    tenant: str
    turn: str
    call: str
    amount: str
    # How long a reservation lasts.
    seconds: float
    # The current period of each window.
    periods: dict[str, int]
    # The day and the month, as reports name them.
    report_periods: list[str]
    # The accounts, and the fields of each report that a payment is added to, in the order of their keys.
    accounts: list[_Account]
    reports: list[list[str]]


@dataclass(frozen=True)
class Charge:
    ticket: Ticket
    budget: BudgetSettings
    # The call's id, which is the idempotency key of its payment.
    call: str
    agent: str
    # What is paid for: `tool:<name>` or `model:<name>`.
    what: str
    amount: int


@dataclass(frozen=True)
class Refusal:
    """The limit that a charge would exceed."""

    scope: str
    window: str
    limit: int
    spent: int
    # True if only other calls' reservations are in the way. They may yet be released or cost less.
    is_temporary: bool


class Ledger:
    def __init__(self, connection: Connection, crew: str) -> None:
        self._redis = connection
        self._crew = crew
        self._reports = Reports(connection, crew)

    async def reserve(self, charge: Charge, seconds: float, *, force: bool = False) -> Refusal | None:
        """Hold the amount until it is settled or released, or `seconds` pass. A repeat renews the hold."""
        return await self._move("reserve", charge, check=not force, seconds=seconds)

    async def release(self, charge: Charge) -> None:
        await self._move("release", charge, check=False)

    async def settle(self, charge: Charge) -> None:
        """Replace the call's hold with its true cost. A call is only ever paid for once."""
        await self._move("pay", charge, check=False)

    async def pay(self, charge: Charge, event: AuditEvent) -> Refusal | None:
        """Charge a price that is known beforehand and write its audit event, both or neither."""
        return await self._move("pay", charge, check=True, event=event)

    async def _move(
        self,
        kind: _MoveKind,
        charge: Charge,
        *,
        check: bool,
        seconds: float = 0,
        event: AuditEvent | None = None,
    ) -> Refusal | None:
        today = datetime.now(ZoneInfo(charge.budget.timezone))
        accounts, tenant = self._accounts_for(charge), charge.ticket.tenant_id or ""
        periods = [f"{today:%Y-%m-%d}", f"{today:%Y-%m}"]
        reports: dict[str, list[str]] = {}
        for period in periods if kind == "pay" else ():
            reports |= self._reports.fields_for(period, charge.ticket, charge.agent, charge.what)
        move = _Move(
            kind=kind,
            check=check,
            tenant=tenant,
            turn=charge.ticket.turn_id,
            call=charge.call,
            amount=str(charge.amount),
            seconds=seconds,
            periods={"total": 0, "daily": int(f"{today:%Y%m%d}"), "monthly": int(f"{today:%Y%m}")},
            report_periods=periods,
            accounts=list(accounts.values()),
            reports=list(reports.values()),
        )
        names = [*audit_keys(charge.ticket), limits_key(self._crew), self._reports.periods_key]
        names += [self._reports.key(period, tenant) for period in periods]
        answer = await self._redis.lua(
            _MOVE,
            [*names, *accounts, *reports],
            *audit_arguments(f"allow:{charge.call}", event),
            Clear(json.dumps(move)),
        )
        if not answer:
            return None
        scope, window, limit, spent, *flags = answer
        return Refusal(scope, window, int(limit), int(spent), is_temporary="held" in flags)

    def _accounts_for(self, charge: Charge) -> dict[str, _Account]:
        """By key: the crew's, that of each scope with a limit, and the tenant's, which may have its own."""
        accounts = {}
        for scope, settings in charge.budget.scopes().items():
            limits = by_window(settings)
            if limits or scope in ("crew", "tenant"):
                # If an account with a total limit expired, its owner could spend that total again.
                is_permanent = scope == "crew" or (scope != "turn" and "total" in limits)
                key = account_key(scope, charge.ticket, charge.ticket.turn_id)
                accounts[key] = _Account(
                    scope=scope, limits=limits, ttl=False if is_permanent else IDLE_SECONDS
                )
        return accounts

    async def forget(self, scope: str, owner: Owner, turn_id: str = "") -> None:
        """Delete the account of a turn, a session or a user that is being deleted."""
        await self._redis.do("DEL", account_key(scope, owner, turn_id))

    async def report(self, budget: BudgetSettings, period: str, tenant: str | None) -> BudgetReport:
        """`period` and `tenant` are as in `Reports`."""
        scope = "crew" if tenant is None else "tenant"
        owner = Owner(crew=self._crew, session_id="", tenant_id=tenant or None)
        sums = await self._reports.sums(period, tenant)
        account = await self._redis.do("HGETALL", account_key(scope, owner))
        own = await TenantLimits(self._redis, self._crew).find(tenant) if tenant else None
        limits = by_window(budget.scopes()[scope]) | (by_window(own) if own else {})
        limit = limits.get("daily" if is_day(period) else "monthly")
        return BudgetReport(
            crew=self._crew,
            period=period,
            timezone=budget.timezone,
            limit_usd=None if limit is None else dollars(int(limit)),
            spent_usd=dollars(int(sums.get("total", 0))),
            reserved_usd=dollars(reserved_in(account)),
            by_agent=amounts_by("agent", sums),
            by_model=amounts_by("model", sums),
            by_tool=amounts_by("tool", sums),
        )
