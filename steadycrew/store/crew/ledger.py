"""A crew's spend. Money is reserved before a call and settled after it, each in one atomic write.

Amounts are whole numbers of nanodollars. A budget has *scopes* (the crew, a tenant, a user, a session, a
turn), each with limits for some *windows* (total, daily, monthly). Each crew, tenant and so on has an
*account*, which is a hash with these fields:

    WINDOW           the sum spent in the window
    WINDOW:period    the day or month that this sum is for, such as 20300131
    hold:TURN:CALL   an amount that is reserved for a call, and when that expires, with a space between
"""

from __future__ import annotations

import json
import time
from dataclasses import dataclass
from datetime import datetime
from typing import Literal, TypedDict
from zoneinfo import ZoneInfo

from steadycrew.core.base import digest
from steadycrew.core.settings.policy import BudgetSettings
from steadycrew.core.wire.data import AuditEvent, BudgetReport
from steadycrew.core.wire.money import dollars, nanos
from steadycrew.core.wire.stored import Owner, Ticket
from steadycrew.store import keys
from steadycrew.store.connection import NOW, Connection
from steadycrew.store.crew.audit import AUDIT, audit_arguments, audit_keys
from steadycrew.store.sealing.arguments import Clear

# The setting that holds each window's limit.
_WINDOWS = {"total": "limit_usd", "daily": "daily_limit_usd", "monthly": "monthly_limit_usd"}
_IDLE_ACCOUNT_SECONDS = 60 * 86400

# Reserves, releases or pays an amount in all of a call's accounts, or in none of them.
# KEYS: the four of `audit_keys`, the day's report, the month's report, then each account.
# ARGV: the three of `audit_arguments`, then a `_Move` as JSON.
# Returns nothing on success. If a limit is in the way it returns the scope, the window, the limit and the
# sum spent, followed by 'held' if the amount would fit were it not for other calls' holds.
#
# A call is paid for only once: after its payment, every move for that call does nothing.
# `spent` is nil once an account's sum is for a past period. `held` adds up the holds of other calls, and
# deletes those that have expired.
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
  local blocked_by_holds = nil
  for i, account in ipairs(move.accounts) do
    local key = KEYS[6 + i]
    for window, limit in pairs(account.limits) do
      local sum = spent(key, window) or 0
      local refusal = {account.scope, window, limit, string.format('%.0f', sum)}
      if sum + amount > tonumber(limit) then return refusal end
      if sum + held(key) + amount > tonumber(limit) then blocked_by_holds = refusal end
    end
  end
  if blocked_by_holds then table.insert(blocked_by_holds, 'held'); return blocked_by_holds end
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


_MoveKind = Literal["reserve", "release", "pay"]


class _Account(TypedDict):
    scope: str
    # By window. Amounts are passed as text, because Lua would write a large number with an exponent.
    limits: dict[str, str]
    # In seconds, or False for an account that never expires. JSON's null would count as true in Lua.
    ttl: int | Literal[False]


class _Move(TypedDict):
    kind: _MoveKind
    # Whether to refuse an amount that would exceed a limit.
    check: bool
    turn: str
    call: str
    amount: str
    # How long a reservation lasts.
    seconds: float
    # The current period of each window.
    periods: dict[str, int]
    # The fields of the reports that a payment is added to.
    labels: list[str]
    # In the same order as their keys.
    accounts: list[_Account]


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
        self._prefix = keys.crew(crew)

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
        accounts = self._accounts_for(charge)
        move = _Move(
            kind=kind,
            check=check,
            turn=charge.ticket.turn_id,
            call=charge.call,
            amount=str(charge.amount),
            seconds=seconds,
            periods={"total": 0, "daily": int(f"{today:%Y%m%d}"), "monthly": int(f"{today:%Y%m}")},
            labels=["total", f"agent:{charge.agent}", charge.what],
            accounts=list(accounts.values()),
        )
        reports = [f"{self._prefix}report:{today:%Y-%m-%d}", f"{self._prefix}report:{today:%Y-%m}"]
        answer = await self._redis.lua(
            _MOVE,
            [*audit_keys(charge.ticket), *reports, *accounts.keys()],
            *audit_arguments(f"allow:{charge.call}", event),
            Clear(json.dumps(move)),
        )
        if not answer:
            return None
        scope, window, limit, spent, *flags = answer
        return Refusal(scope, window, int(limit), int(spent), is_temporary="held" in flags)

    def _accounts_for(self, charge: Charge) -> dict[str, _Account]:
        """The accounts to charge, by key: the crew's, and that of each other scope that has a limit."""
        accounts = {}
        for scope, settings in charge.budget.scopes().items():
            amounts = {window: getattr(settings, field) for window, field in _WINDOWS.items()}
            limits = {window: str(nanos(usd)) for window, usd in amounts.items() if usd is not None}
            if limits or scope == "crew":
                # If an account with a total limit expired, its owner could spend that total again.
                is_permanent = scope == "crew" or (scope != "turn" and "total" in limits)
                key = self._account_key(scope, charge.ticket, charge.ticket.turn_id)
                accounts[key] = _Account(
                    scope=scope, limits=limits, ttl=False if is_permanent else _IDLE_ACCOUNT_SECONDS
                )
        return accounts

    def _account_key(self, scope: str, owner: Owner, turn_id: str = "") -> str:
        """All turns with no user id share one user account, so that leaving the id out avoids no limit."""
        holders = {
            "crew": (),
            "tenant": (owner.tenant_id,),
            "user": (owner.tenant_id, owner.user_id),
            "session": (owner.tenant_id, owner.session_id),
            "turn": (turn_id,),
        }
        return f"{self._prefix}account:{scope}:{digest(*holders[scope])}"

    async def forget(self, scope: str, owner: Owner, turn_id: str = "") -> None:
        """Delete the account of a turn, a session or a user that is being deleted."""
        await self._redis.do("DEL", self._account_key(scope, owner, turn_id))

    async def report(self, budget: BudgetSettings, period: str) -> BudgetReport:
        """`period` is a day, as 2030-01-31, or a month, as 2030-01."""
        account = self._account_key("crew", Owner(crew=self._crew, session_id=""))
        sums, fields = await self._redis.many(
            [("HGETALL", f"{self._prefix}report:{period}"), ("HGETALL", account)]
        )
        holds = [value.split() for name, value in fields.items() if name.startswith("hold:")]
        reserved = sum(int(size) for size, expiry in holds if float(expiry) > time.time())
        is_day = period.count("-") == 2
        limit = budget.daily_limit_usd if is_day else budget.monthly_limit_usd

        def by(kind: str) -> dict[str, float]:
            return {
                label.removeprefix(f"{kind}:"): dollars(int(amount))
                for label, amount in sorted(sums.items())
                if label.startswith(f"{kind}:")
            }

        return BudgetReport(
            crew=self._crew,
            period=period,
            timezone=budget.timezone,
            limit_usd=None if limit is None else float(limit),
            spent_usd=dollars(int(sums.get("total", 0))),
            reserved_usd=dollars(reserved),
            by_agent=by("agent"),
            by_model=by("model"),
            by_tool=by("tool"),
        )
