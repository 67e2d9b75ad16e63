"""The accounts by which spending is held to its limits. Amounts are whole numbers of nanodollars.

A budget has *scopes* (the crew, a tenant, a user, a session, a turn), each with limits for some *windows*
(total, daily, monthly). Each crew, tenant and so on has an *account*, which is a hash with these fields:

    WINDOW           the sum spent in the window
    WINDOW:period    the day or month that this sum is for, such as 20300131
    hold:TURN:CALL   an amount that is reserved for a call, and when that expires, with a space between
"""

from __future__ import annotations

import time
from collections.abc import Mapping

from steadycrew.core.base import digest
from steadycrew.core.settings.policy import SpendLimits
from steadycrew.core.wire.money import nanos
from steadycrew.core.wire.stored import Owner
from steadycrew.store import keys

# The setting that holds each window's limit.
WINDOWS = {"total": "limit_usd", "daily": "daily_limit_usd", "monthly": "monthly_limit_usd"}
# An account with no total limit expires once it has been idle for this long.
IDLE_SECONDS = 60 * 86400


def accounts_of(crew: str, scope: str) -> str:
    """How the key of each of the scope's accounts starts."""
    return f"{keys.crew(crew)}account:{scope}:"


def account_key(scope: str, owner: Owner, turn_id: str = "") -> str:
    """All turns with no user id share one user account, so that leaving the id out avoids no limit."""
    holders = {
        "crew": (),
        "tenant": (owner.tenant_id,),
        "user": (owner.tenant_id, owner.user_id),
        "session": (owner.tenant_id, owner.session_id),
        "turn": (turn_id,),
    }
    return accounts_of(owner.crew, scope) + digest(*holders[scope])


def by_window(limits: SpendLimits) -> dict[str, str]:
    """The limits that are set. Amounts go to Lua as text, since it writes a large number with an exponent."""
    amounts = {window: getattr(limits, field) for window, field in WINDOWS.items()}
    return {window: str(nanos(usd)) for window, usd in amounts.items() if usd is not None}


def reserved_in(account: Mapping[str, str]) -> int:
    holds = [value.split() for name, value in account.items() if name.startswith("hold:")]
    return sum(int(size) for size, expiry in holds if float(expiry) > time.time())
