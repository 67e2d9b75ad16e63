"""The operator's pages: crews, their workers, schedules and spend, and the audit log."""

from __future__ import annotations

import asyncio
import math
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date, timedelta
from typing import Literal

from fastapi import APIRouter, Request, Response

from steadycrew.client.client import Client
from steadycrew.core.costs import CostReport, CostRow
from steadycrew.core.errors import NotFoundError, UsageError
from steadycrew.core.wire.data import BudgetReport
from steadycrew.server.access.acting import Acting, AsOperator
from steadycrew.server.api.costs import tenant_limits
from steadycrew.server.api.schedules import steer_schedule
from steadycrew.server.console.pages import page, then_show, url
from steadycrew.server.console.turns import AGES, filters_of, since
from steadycrew.server.errors import not_found

router = APIRouter()

_DAYS = 30
_LOWEST_TOP = 0.001
_PAGE = 50


@dataclass(frozen=True)
class Spend:
    # Oldest first, ending with today.
    days: list[BudgetReport]
    month: BudgetReport

    @property
    def top(self) -> float:
        """The round amount at the top of the chart. A limit far above the spend is left off it."""
        most = max(day.spent_usd for day in self.days)
        limit = self.days[-1].limit_usd or 0
        most = max(most, limit if limit <= 10 * most else 0, _LOWEST_TOP)
        unit = 10.0 ** math.floor(math.log10(most))
        return next(step * unit for step in (1, 2, 4, 6, 8, 10) if step * unit >= most * 0.999999)


@dataclass(frozen=True)
class Costs:
    """What was asked for, and its report or else why there is none."""

    by: Literal["tenant", "user"]
    period: str
    tenant_id: str | None
    report: CostReport | None = None
    problem: str = ""

    @property
    def shown(self) -> list[CostRow]:
        return self.report.rows[:_PAGE] if self.report else []


async def _spend(client: Client, crew: str, tenant_id: str | None) -> Spend:
    async def if_kept(period: str) -> BudgetReport | None:
        with suppress(NotFoundError):
            return await client.budget(crew, period, tenant_id=tenant_id)
        return None

    today = await client.budget(crew, tenant_id=tenant_id)
    earlier = [str(date.fromisoformat(today.period) - timedelta(back)) for back in range(_DAYS - 1, 0, -1)]
    days = await asyncio.gather(*map(if_kept, earlier))
    return Spend(
        [*filter(None, days), today], await client.budget(crew, today.period[:7], tenant_id=tenant_id)
    )


async def _costs(request: Request, acting: Acting, crew: str, month: str) -> Costs:
    given = filters_of(request, "by", "period", "tenant_id")
    asked = Costs(
        "tenant" if acting.rights.spans_tenants and given["by"] != "user" else "user",
        given["period"] or month,
        acting.rights.tenant(given["tenant_id"]),
    )
    try:
        report = await acting.client.budget(crew, asked.period, by=asked.by, tenant_id=asked.tenant_id)
    except (UsageError, NotFoundError) as error:
        return replace(asked, problem=error.message)
    return replace(asked, report=report)


@router.get("/crews")
async def crews_page(request: Request, acting: AsOperator) -> Response:
    crews, tenant_id = (await acting.client.crews()).items, acting.rights.tenant()
    today = {one.name: await acting.client.budget(one.name, tenant_id=tenant_id) for one in crews}
    return await page(request, "crews", acting, crews=crews, today=today)


@router.get("/crews/{name}")
async def crew_page(request: Request, name: str, acting: AsOperator, cursor: str = "") -> Response:
    client, rights = acting.client, acting.rights
    crew = next((one for one in (await client.crews()).items if one.name == name), None)
    if crew is None:
        raise not_found()
    spend = await _spend(client, name, rights.tenant())
    return await page(
        request,
        "crew",
        acting,
        crew=crew,
        schedules=await client.schedules(name, limit=_PAGE, cursor=cursor or None, **rights.ids()),
        spend=spend,
        costs=await _costs(request, acting, name, spend.month.period),
        limits=(await tenant_limits(name, acting)).items,
    )


@router.get("/crews/{name}/audit")
async def audit_page(request: Request, name: str, acting: AsOperator, age: str = "") -> Response:
    given = filters_of(request, "decision", "tool", "agent", "turn_id", "user_id", "tenant_id", "cursor")
    events = await acting.client.audit(
        name,
        decision=given["decision"],
        tool=given["tool"],
        agent=given["agent"],
        turn_id=given["turn_id"],
        since=since(age),
        newest_first=True,
        limit=_PAGE,
        cursor=given["cursor"],
        **acting.rights.ids(given["user_id"], given["tenant_id"]),
    )
    return await page(request, "audit", acting, name=name, events=events, ages=AGES)


@router.post("/crews/{name}/schedules/{schedule}/{action}")
async def steer_schedule_by_form(
    request: Request,
    name: str,
    schedule: str,
    action: Literal["trigger", "pause", "resume"],
    acting: AsOperator,
    tenant_id: str | None = None,
) -> Response:
    await steer_schedule(name, schedule, action, acting, tenant_id)
    return then_show(request, url(request, "crews", name))
