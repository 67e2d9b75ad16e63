"""The methods of `Client` that report what a crew has spent, and that set one tenant's limits."""

from __future__ import annotations

import asyncio
import math
import re
from datetime import date, datetime
from decimal import Decimal
from typing import get_args, overload
from zoneinfo import ZoneInfo

from pydantic import ValidationError

from steadycrew.client.access import Viewer
from steadycrew.client.connections import Connections
from steadycrew.core.costs import CostReport, Grouping, TenantLimit
from steadycrew.core.errors import NotFoundError, UsageError
from steadycrew.core.requests import check_id
from steadycrew.core.settings.policy import SpendLimits
from steadycrew.core.wire.data import BudgetReport, Page
from steadycrew.core.wire.stored import CrewInfo
from steadycrew.turns import features

Amount = Decimal | float | str


class BudgetMethods:
    _connections: Connections

    @overload
    async def budget(
        self, crew: str, period: str | None = None, *, by: None = None, tenant_id: str | None = None
    ) -> BudgetReport: ...

    @overload
    async def budget(
        self, crew: str, period: str | None = None, *, by: Grouping, tenant_id: str | None = None
    ) -> CostReport: ...

    async def budget(
        self,
        crew: str,
        period: str | None = None,
        *,
        by: Grouping | None = None,
        tenant_id: str | None = None,
    ) -> BudgetReport | CostReport:
        """What the crew, or one tenant, has spent in a day, given as 2030-01-31, or in a month, as 2030-01.

        The default is today, in the budget's time zone. With `by`, the answer has a row for each tenant,
        user, agent, model or tool.
        """
        viewer = Viewer(tenant_id=tenant_id)
        tenant = None if viewer.is_operator else viewer.tenant_id or ""
        if by is not None and by not in get_args(Grouping):
            raise UsageError(
                f"Spend can't be shown by {by!r:.40}. Use one of {', '.join(get_args(Grouping))}."
            )
        store, settings = self._connections.store, (await self._connections.crew(crew)).budget
        period = _checked(period) if period else f"{datetime.now(ZoneInfo(settings.timezone)):%Y-%m-%d}"
        if await store.reports(crew).was_trimmed(period):
            raise NotFoundError(
                f"The spend of {period} is no longer kept. To keep later reports for longer, raise the crew's"
                " retention.spend_seconds."
            )
        if by is None:
            return await store.ledger(crew).report(settings, period, tenant)
        rows = await store.reports(crew).rows(period, by, tenant)
        rows.sort(key=lambda row: (-row.spent_usd, row.tenant_id or "", row.user_id or row.name or ""))
        total = round(math.fsum(row.spent_usd for row in rows), 9)
        return CostReport(
            crew=crew, period=period, timezone=settings.timezone, by=by, spent_usd=total, rows=rows
        )

    async def tenant_limit(self, crew: str, tenant_id: str) -> TenantLimit:
        """The limits that hold for the tenant: its own, and otherwise the crew file's for every tenant."""
        check_id("tenant id", tenant_id or "")
        info = await self._connections.crew(crew)
        return _holding(info, tenant_id, await self._connections.store.tenant_limits(crew).find(tenant_id))

    async def tenant_limits(self, crew: str) -> Page[TenantLimit]:
        """List the tenants that have limits of their own, by id."""
        info = await self._connections.crew(crew)
        stored = await self._connections.store.tenant_limits(crew).all()
        return Page(items=[_holding(info, tenant_id, own) for tenant_id, own in stored.items()])

    async def set_tenant_limit(
        self,
        crew: str,
        tenant_id: str,
        *,
        daily_limit_usd: Amount | None = None,
        monthly_limit_usd: Amount | None = None,
        limit_usd: Amount | None = None,
    ) -> TenantLimit:
        """Give the tenant these limits of its own, and no others. For one that is left out, the crew's holds.

        Once this returns they hold for every call, in turns that are under way too.
        """
        from steadycrew.providers.prices import unpriced_models  # It imports LangChain, which is slow.

        check_id("tenant id", tenant_id or "")
        own = _limits(
            daily_limit_usd=daily_limit_usd, monthly_limit_usd=monthly_limit_usd, limit_usd=limit_usd
        )
        store, info = self._connections.store, await self._connections.crew(crew)
        await features.check_workers_know(store, crew, features.TENANT_LIMITS, "set the limit again")
        for _, model in unpriced_models(await store.crews.plan(crew, info.version)):
            raise UsageError(
                f'The price of "{model}" isn\'t known, so no limit could be kept. In the crew file, give the'
                " model `price: {input_per_million_usd: ..., output_per_million_usd: ...}`."
            )
        await asyncio.sleep(await store.tenant_limits(crew).put(tenant_id, own, info.budget.tenant))
        return _holding(info, tenant_id, own)

    async def clear_tenant_limit(self, crew: str, tenant_id: str) -> TenantLimit:
        """Put the tenant back under the crew file's limits for every tenant, and return those."""
        check_id("tenant id", tenant_id or "")
        info = await self._connections.crew(crew)
        await self._connections.store.tenant_limits(crew).put(tenant_id, SpendLimits(), info.budget.tenant)
        return _holding(info, tenant_id, None)


def _checked(period: str) -> str:
    try:
        if re.fullmatch(r"\d{4}-\d\d(-\d\d)?", period):
            date.fromisoformat(f"{period}-01"[:10])
            return period
    except ValueError:
        pass
    raise UsageError(f'"{period:.40}" is no period. Give a day, as 2030-01-31, or a month, as 2030-01.')


def _limits(**amounts: Amount | None) -> SpendLimits:
    try:
        limits = SpendLimits.model_validate(amounts)
    except ValidationError as error:
        given = error.errors()[0]["input"]
        raise UsageError(
            f"{given!r:.40} is no limit. Give dollars from 0 to 9000000, such as 12.50."
        ) from None
    if limits == SpendLimits():
        raise UsageError(
            "Give a daily, a monthly or a total limit. To remove the tenant's limits, clear them."
        )
    return limits


def _holding(info: CrewInfo, tenant_id: str, own: SpendLimits | None) -> TenantLimit:
    stated = own.model_dump(exclude_none=True) if own else {}
    return TenantLimit(
        crew=info.name, tenant_id=tenant_id, own=sorted(stated), **(info.budget.tenant.model_dump() | stated)
    )
