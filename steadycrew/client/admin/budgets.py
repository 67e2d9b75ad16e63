"""The methods of `Client` that report what a crew has spent."""

from __future__ import annotations

import re
from datetime import datetime
from zoneinfo import ZoneInfo

from steadycrew.client.connections import Connections
from steadycrew.core.errors import UsageError
from steadycrew.core.wire.data import BudgetReport


class BudgetMethods:
    _connections: Connections

    async def budget(self, crew: str, period: str | None = None) -> BudgetReport:
        """What the crew has spent in a day, given as 2030-01-31, or in a month, given as 2030-01.

        The default is today, in the budget's time zone.
        """
        settings = (await self._connections.crew(crew)).budget
        if period and not re.fullmatch(r"\d{4}-(0[1-9]|1[0-2])(-(0[1-9]|[12]\d|3[01]))?", period):
            raise UsageError(
                f'"{period:.40}" is no period. Give a day, as 2030-01-31, or a month, as 2030-01.'
            )
        today = f"{datetime.now(ZoneInfo(settings.timezone)):%Y-%m-%d}"
        return await self._connections.store.ledger(crew).report(settings, period or today)
